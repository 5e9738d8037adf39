"""What the convert job takes and gives, for a tokenizer and for a dataset alike."""

from dataclasses import KW_ONLY, MISSING, dataclass

from tokcli.formats.registry import WRITABLE
from tokcli.jobs.running import Summary
from tokcli.jobs.settings import (
    CorpusSettings,
    Inputs,
    LoadSettings,
    Texts,
    TokenizerName,
)
from tokcli.options import (
    Roles,
    number,
    option,
    repeated,
    switch,
)
from tokcli.storage.files import StrPath

_EDITS = "Edits, which move no id"


@dataclass(frozen=True, eq=False, repr=False)
class ConvertSettings(Roles, CorpusSettings, LoadSettings):
    """The flags of the convert job."""

    source: "TokenizerName" = option(default=MISSING, is_positional=True, names="tokenizer")
    dest: StrPath = option(default=MISSING, is_positional=True, names="path")
    _: KW_ONLY
    to: str | None = option("Default: by DEST's name, suffix or final /.", None, "FORMAT", choices=WRITABLE)
    verify: Inputs = repeated("Compare on this text too.", None, "CORPUS", names="path")
    add_token: Texts = repeated("One more ordinary token.", _EDITS, "TOKEN")
    special: Texts = repeated("One more special token.", _EDITS, "TOKEN")
    claim: Texts = repeated("Give the first free placeholder this name.", _EDITS, "TOKEN")
    chat_template: StrPath | None = option("A Jinja template.", _EDITS, "FILE", names="path")
    bos: bool = switch("Have the tokenizer start each text with BOS.", _EDITS)
    eos: bool = switch("Have the tokenizer end each text with EOS.", _EDITS)
    pad_to_multiple_of: int | None = number("Fill the vocabulary with unused tokens.", _EDITS)


@dataclass(kw_only=True, eq=False)
class ConvertSummary(Summary):
    """What `convert` returns. Joining a dataset compares no texts, and a tokenizer has no documents."""

    output_format: str
    vocab_size: int
    is_exact: bool  # nothing was lost, and no id changed
    same_texts: int = 0  # that were compared, and give the same ids
    excused_texts: int = 0  # on which the formats' own libraries differ
    documents: int | None = None
    tokens: int | None = None
