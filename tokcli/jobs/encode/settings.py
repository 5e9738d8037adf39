"""The settings of the encode job."""

from dataclasses import dataclass

from tokcli.core.errors import UsageError, flag, require_range
from tokcli.core.options import DICTIONARIES, INPUT, PAIRS, SEEDS, SPECIAL, Roles, number, option, repeated, switch
from tokcli.dataset.formats import FORMATS
from tokcli.dataset.formats.base import WIDTHS
from tokcli.engine.kernels.rows import MAX_LENGTH
from tokcli.jobs.inputs import INPUT_FLAGS, tables_in
from tokcli.jobs.settings import (
    OUTPUT,
    TURNS,
    ByPath,
    CodingSettings,
    DividedSettings,
    Paths,
    Texts,
    TokenizerName,
    listed,
    optional_path,
    output_option,
)
from tokcli.rows.fit import OVERFLOWS
from tokcli.storage.checksums import CHECKSUM_KEYS
from tokcli.storage.files import StrPath
from tokcli.storage.output import STDOUT, is_stream

_SHARDS, _MIXING, _LENGTH, _CHAT = "Shards", "Mixing", "Length and dropout", "Chat"
_FOR_CHAT, _FOR_PAIRS, _NOT_FOR_CHAT = ("chat", "chat_template"), ("target", "target_field"), ("dropout", "template")
_MIXES = ("shuffle", "weight", "budget", "max_tokens")
_READS_FILES = ("glob", "input_format", "separator", "field", "template", "delimiter", "encoding", "keep", "per_file")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class EncodeSettings(Roles, DividedSettings, CodingSettings):
    """The flags of `tokcli encode`."""

    text: Texts = repeated("Encode this, not files.", INPUT, "STR", excludes=(*_READS_FILES, *_FOR_PAIRS, *_MIXES))

    output: StrPath | None = output_option("A file, or a DIR/ for a dataset. Default: stdout.")
    format: str | None = option("Default: by suffix; bin for a DIR/; else ids.", OUTPUT, choices=FORMATS)
    dtype: str | None = option("For binary formats. Default: uint16 if every id fits.", OUTPUT, choices=WIDTHS)
    count: bool = switch(
        "Print only the number of tokens.",
        OUTPUT,
        excludes=("format", "offsets", "keep", "shard_tokens", "resume", "checksum"),
    )
    per_file: bool = switch("With --count, a line for each file, like wc.", OUTPUT, needs=("count",), excludes=("ray",))
    offsets: bool = switch("Write jsonl with tokens, offsets and word ids.", OUTPUT)
    keep: Texts = repeated("Copy this field into each row.", OUTPUT, "FIELD")

    shard_tokens: int | None = number("Start a new file every N tokens.", _SHARDS, within=(1, 1 << 60))
    val_fraction: float | None = option("Hold out this share of the documents.", _SHARDS, "F", kind=float)
    resume: bool = switch("Keep what is finished and up to date.", _SHARDS)
    append: bool = switch(
        "Add the inputs to the dataset at -o.", _SHARDS, excludes=("resume", "slice", "ray", "count", "max_tokens")
    )
    from_tokenizer: "TokenizerName | None" = option(
        "The input is a dataset of this tokenizer. Its documents and splits stay.",
        _SHARDS,
        "OLD",
        flags=("--from", "--from-tokenizer"),
        names="tokenizer",
        excludes=(
            "text",
            "unit",
            "val_fraction",
            "resume",
            "append",
            "slice",
            "ray",
            *_FOR_CHAT,
            *_FOR_PAIRS,
            *_MIXES,
            *_READS_FILES,
        ),
    )
    checksum: str | None = option("Of shards, in the manifest. Default: xxh3.", _SHARDS, choices=CHECKSUM_KEYS)

    shuffle: bool = switch("Shuffle all documents.", _MIXING)
    weight: ByPath = repeated("Take each of its documents W times on average.", _MIXING, "PATH=W", names="path=value")
    budget: ByPath = repeated(
        "Sample 60M tokens of it, 2GB of text, or 70% of the mixture.", _MIXING, "PATH=AMOUNT", names="path=value"
    )
    max_tokens: int | None = number("Write exactly N tokens for training.", _MIXING, within=(1, 1 << 46))
    seed: int = number("For every random choice. Default: 0.", _MIXING, default=0, within=SEEDS)

    bos: bool = switch("Start each document with one BOS.", SPECIAL)
    eos: bool | None = switch(
        "End each document with one EOS. It is the default where they are joined.", SPECIAL, default=None
    )
    no_add_special: bool = switch("Add neither the post-processor's tokens nor an EOS.", SPECIAL)
    allow_special: Texts = repeated("Text may spell this token, or all.", SPECIAL, "TOKEN")
    literal_special: bool = switch("Keep special tokens as text, as training data does.", SPECIAL)

    max_length: int | None = number(
        "Cut each document to N tokens; drop longer pairs.", _LENGTH, within=(1, MAX_LENGTH)
    )
    min_length: int | None = number("Drop documents and pairs with fewer tokens of text.", _LENGTH)
    overflow: str | None = option(
        "For longer documents. Default: cut; with --pack, split; with --chat, drop.",
        _LENGTH,
        choices=OVERFLOWS,
        needs=("max_length", "pack"),
    )
    pad: bool = switch("Pad each row to its limit.", _LENGTH, needs=("max_length", "pack", "chunk"))
    pack: int | None = number("Put whole documents into rows of at most N tokens.", _LENGTH)
    chunk: int | None = number(
        "Cut the text into chunks of at most N tokens.",
        _LENGTH,
        within=(1, MAX_LENGTH),
        excludes=("max_length", "dropout"),
    )
    overlap: int = number("A chunk repeats up to K tokens of the last.", _LENGTH, "K", default=0, needs=("chunk",))
    dropout: float | None = option("Skip each BPE merge with probability P.", _LENGTH, "P", kind=float)

    chat: bool = switch("Each record is a conversation; jsonl and parquet get labels.", _CHAT, excludes=_NOT_FOR_CHAT)
    chat_template: StrPath | None = option(
        "A Jinja chat template, in place of the model's own.", _CHAT, "FILE", names="path", excludes=_NOT_FOR_CHAT
    )
    tools: StrPath | None = option(
        "JSON tools, for records that have none.", _CHAT, "FILE", names="path", needs=_FOR_CHAT
    )
    turns: str | None = option(
        "auto learns each answer after its own prompt; each gives it a row; last learns one; all renders once.",
        _CHAT,
        choices=TURNS,
        needs=_FOR_CHAT,
    )
    chat_var: ByPath = repeated(
        "A variable for the chat template: JSON, else a string.", _CHAT, "NAME=VALUE", needs=_FOR_CHAT
    )
    add_generation_prompt: bool = switch(
        "End with the start of the assistant's turn.", _CHAT, needs=_FOR_CHAT, excludes=("eos", "turns")
    )

    target: Paths = repeated("The other side, line by line.", PAIRS, "FILE", names="path")
    target_field: str | int | None = option("The other side's field or column.", PAIRS, "NAME", also=(int,))
    target_tokenizer: "TokenizerName | None" = option(
        "Default: the same as -t.", PAIRS, "NAME", names="tokenizer", needs=_FOR_PAIRS
    )
    target_dictionary: "TokenizerName | None" = option(
        "Default: the same as --dictionary.", DICTIONARIES, "FILE", names="tokenizer", needs=_FOR_PAIRS
    )
    target_lang: str | None = option("The targets' language.", PAIRS, "CODE", needs=_FOR_PAIRS)

    @property
    def is_chat(self) -> bool:
        return self.chat or self.chat_template is not None

    @property
    def has_pairs(self) -> bool:
        return bool(self.target) or self.target_field is not None

    @property
    def has_budget(self) -> bool:
        return bool(self.budget) or any("budget" in table for table in tables_in(self.inputs))

    @property
    def changes_amounts(self) -> bool:
        """This says whether some documents may be repeated or left out, so that the output is not the whole input."""
        has_weight = self.weight or any("weight" in table for table in tables_in(self.inputs))
        return bool(has_weight or self.has_budget or self.max_tokens is not None)

    @property
    def is_mixed(self) -> bool:
        return bool(self.shuffle) or self.changes_amounts

    @property
    def output_path(self) -> str | None:
        return optional_path(self.output)

    @property
    def writes_to_stream(self) -> bool:
        return is_stream(self.output_path or STDOUT)

    @property
    def row_limit(self) -> int | None:
        """A document has to fit in this many tokens."""
        return self.max_length or self.pack or (self.chunk if self.pad else None)

    def require_valid(self) -> None:
        super().require_valid()
        require_range(flag("--min-length"), self.min_length, 0, self.max_length or self.chunk or MAX_LENGTH)
        require_range(flag("--pack"), self.pack, self.max_length or 1, MAX_LENGTH)
        if self.val_fraction is not None and not 0 <= self.val_fraction < 1:
            raise UsageError(f"{flag('--val-fraction')} cannot be {self.val_fraction}; give a share such as 0.001")
        if bool(self.text) == bool(self.inputs):
            raise UsageError(
                f"give {flag('--text')} or files, not both"
                if self.text
                else 'there is no input; name its files, or "-" for stdin'
            )
        if not (self.output or self.count):
            raise UsageError(f'the ids have no place to go; give {flag("-o")} a file, or "-" for stdout')
        if self.literal_special and "all" in listed(self.allow_special):
            raise UsageError(
                f"{flag('--literal-special', True)} and {flag('--allow-special', 'all')} say the opposite; give one"
            )
        if self.target and any(table.keys() & INPUT_FLAGS for table in tables_in(self.inputs)):
            raise UsageError(
                f"with {flag('--target')}, the input flags hold for all files; set them outside the sources"
            )
