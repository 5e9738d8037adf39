"""A tokenizer as plain data: what the file formats read and write, and what gets pickled."""

from dataclasses import dataclass, field

from tokcli.models.base import Model
from tokcli.pipeline.added_tokens import AddedToken
from tokcli.pipeline.dialect import Dialect
from tokcli.pipeline.spec import Json
from tokcli.pipeline.steps import Step

COMPONENTS = ("normalizer", "pre_tokenizer", "post_processor", "decoder")


@dataclass(frozen=True)
class Definition:
    model: Model
    # The keys of COMPONENTS, with "truncation" and "padding", spelled as in a version 1.0 tokenizer.json.
    components: Json
    added_tokens: tuple[AddedToken, ...] = ()
    # "bos", "eos" and so on. None says that there is no such token; a missing key leaves it to convention.
    roles: dict[str, str | None] = field(default_factory=dict)
    # The rest of tokenizer_config.json, such as the chat template, kept to be saved again.
    settings: Json = field(default_factory=dict)
    # A last pre-tokenizer that tokenizer.json has no spelling for: XLM's Moses.
    segmenter: Step | None = None
    dialect: Dialect | None = None  # how another library runs it, if the file was that library's
    # For a dictionary: the tokenizer that finds the tokens, to which `model` then gives other ids.
    base: "Definition | None" = None
    renumbering: dict[int, int] = field(default_factory=dict)  # from the base's ids; the rest are unknown
