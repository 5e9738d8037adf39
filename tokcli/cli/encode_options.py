"""The flags of tokcli encode."""

from collections.abc import Sequence

from tokcli.cli.options import option
from tokcli.cli.shared_options import Distributes, ReadsText, SetsRoles, SyncsOutput, UsesTokenizer
from tokcli.dataset.formats import FORMATS, WIDTHS
from tokcli.storage.checksums import CHECKSUM_KEYS
from tokcli.tasks.lengths import OVERFLOWS

_OUTPUT, _SHARDS, _SPECIAL, _LENGTH = "Output", "Shards", "Special tokens", "Length and dropout"
_MIXING, _CHAT, _PAIRS = "Mixing", "Chat", "Translation pairs"


class EncodeOptions(SyncsOutput, Distributes, SetsRoles, UsesTokenizer, ReadsText):
    """Declares the flags of `tokcli encode`."""

    text: Sequence[str] = option(
        "--text", repeatable=True, metavar="STR", group="Input", help="Encode this, not files."
    )
    output: str | None = option(
        "-o", "--output", metavar="FILE", group=_OUTPUT, help="A file, or a DIR/ for a dataset. Default: stdout."
    )
    format: str | None = option("--format", choices=FORMATS, group=_OUTPUT, help="Default: by suffix, else ids.")
    dtype: str | None = option(
        "--dtype", choices=tuple(WIDTHS), group=_OUTPUT, help="For binary formats. Default: uint16 if every id fits."
    )
    count: bool = option("--count", kind=bool, group=_OUTPUT, help="Print only the number of tokens.")
    per_file: bool = option("--per-file", kind=bool, group=_OUTPUT, help="With --count, a line for each file, like wc.")
    offsets: bool = option("--offsets", kind=bool, group=_OUTPUT, help="Write jsonl with tokens, offsets and word ids.")
    keep: Sequence[str] = option(
        "--keep", repeatable=True, metavar="FIELD", group=_OUTPUT, help="Copy this field into each row."
    )
    shard_tokens: int | None = option(
        "--shard-tokens", kind=int, metavar="N", group=_SHARDS, help="Start a new file every N tokens."
    )
    val_fraction: float | None = option(
        "--val-fraction", kind=float, metavar="F", group=_SHARDS, help="Hold out this share of the documents."
    )
    resume: bool = option("--resume", kind=bool, group=_SHARDS, help="Keep what is finished and up to date.")
    checksum: str | None = option(
        "--checksum", choices=tuple(CHECKSUM_KEYS), group=_SHARDS, help="Of shards, in the manifest. Default: sha256."
    )
    shuffle: bool = option("--shuffle", kind=bool, group=_MIXING, help="Shuffle all documents.")
    weight: Sequence[str] = option(
        "--weight",
        repeatable=True,
        metavar="PATH=W",
        group=_MIXING,
        help="Take each of its documents W times on average.",
    )
    budget: Sequence[str] = option(
        "--budget",
        repeatable=True,
        metavar="PATH=AMOUNT",
        group=_MIXING,
        help="Sample 60M tokens of it, or 2GB of text.",
    )
    max_tokens: int | None = option(
        "--max-tokens", kind=int, metavar="N", group=_MIXING, help="Write exactly N tokens for training."
    )
    seed: int = option(
        "--seed", kind=int, default=0, metavar="N", group=_MIXING, help="For every random choice. Default: 0."
    )
    bos: bool = option("--bos", kind=bool, group=_SPECIAL, help="Start each document with one BOS.")
    eos: bool | None = option(
        "--eos",
        kind=bool,
        group=_SPECIAL,
        help="End each document with one EOS. It is the default where they are joined.",
    )._replace(default=None)
    no_add_special: bool = option(
        "--no-add-special", kind=bool, group=_SPECIAL, help="Add neither the tokenizer's own tokens nor a separator."
    )
    allow_special: Sequence[str] = option(
        "--allow-special", repeatable=True, metavar="TOKEN", group=_SPECIAL, help="Text may spell this token, or all."
    )
    literal_special: bool = option(
        "--literal-special", kind=bool, group=_SPECIAL, help="Keep special tokens as text, as training data does."
    )

    max_length: int | None = option(
        "--max-length", kind=int, metavar="N", group=_LENGTH, help="Cut each document to N tokens; drop longer pairs."
    )
    min_length: int | None = option(
        "--min-length", kind=int, metavar="N", group=_LENGTH, help="Drop documents and pairs with fewer tokens of text."
    )
    overflow: str | None = option(
        "--overflow", choices=OVERFLOWS, group=_LENGTH, help="For longer documents. Default: cut; with --pack, split."
    )
    pad: bool = option("--pad", kind=bool, group=_LENGTH, help="Pad each document to --max-length.")
    pack: int | None = option(
        "--pack", kind=int, metavar="N", group=_LENGTH, help="Put whole documents into rows of at most N tokens."
    )
    chunk: int | None = option(
        "--chunk", kind=int, metavar="N", group=_LENGTH, help="Cut the text into chunks of at most N tokens."
    )
    overlap: int = option(
        "--overlap", kind=int, default=0, metavar="K", group=_LENGTH, help="A chunk repeats up to K tokens of the last."
    )
    dropout: float | None = option(
        "--dropout", kind=float, metavar="P", group=_LENGTH, help="Skip each BPE merge with probability P."
    )
    chat: bool = option("--chat", kind=bool, group=_CHAT, help="Each record is a conversation; jsonl gets labels.")
    chat_template: str | None = option(
        "--chat-template", metavar="FILE", group=_CHAT, help="A Jinja template, in place of the model's own."
    )
    tools: str | None = option("--tools", metavar="FILE", group=_CHAT, help="JSON tools, for records that have none.")
    add_generation_prompt: bool = option(
        "--add-generation-prompt", kind=bool, group=_CHAT, help="End with the start of the assistant's turn."
    )
    target: Sequence[str] = option(
        "--target", repeatable=True, metavar="FILE", group=_PAIRS, help="The other side, line by line."
    )
    target_field: str | None = option(
        "--target-field", metavar="NAME", group=_PAIRS, help="The other side's field or column."
    )
    target_tokenizer: str | None = option(
        "--target-tokenizer", metavar="NAME", group=_PAIRS, help="Default: the same as -t."
    )
    target_dictionary: str | None = option(
        "--target-dictionary", metavar="FILE", group=_PAIRS, help="Default: the same as --dictionary."
    )
    target_lang: str | None = option("--target-lang", metavar="CODE", group=_PAIRS, help="The targets' language.")
