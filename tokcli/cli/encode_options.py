"""The flags of tokcli encode, and which of them go together."""

import os
from collections.abc import Sequence

from tokcli.cli import console
from tokcli.cli.options import option
from tokcli.cli.shared_options import Distributes, ReadsText, SetsRoles, UsesTokenizer
from tokcli.dataset.formats import BINARY_FORMATS, FORMATS, WIDTHS, format_for
from tokcli.errors import UsageError, require_range
from tokcli.kernels.rows import MAX_LENGTH
from tokcli.storage.output import is_stream

_OUTPUT, _SHARDS, _SPECIAL, _LENGTH = "Output", "Shards", "Special tokens", "Length and dropout"
_CHAT, _PAIRS = "Chat", "Translation pairs"


class EncodeOptions(Distributes, SetsRoles, UsesTokenizer, ReadsText):
    text: Sequence[str] = option(
        "--text", repeatable=True, metavar="STR", group="Input", help="Encode this, not files."
    )
    output: str | None = option(
        "-o", "--output", metavar="FILE", group=_OUTPUT, help="Default: stdout. Shards can go to a DIR/."
    )
    format: str | None = option("--format", choices=FORMATS, group=_OUTPUT, help="Default: by suffix, else ids.")
    dtype: str | None = option(
        "--dtype", choices=tuple(WIDTHS), group=_OUTPUT, help="For binary formats. Default: uint16 if every id fits."
    )
    count: bool = option("--count", kind=bool, group=_OUTPUT, help="Print only the number of tokens.")
    offsets: bool = option("--offsets", kind=bool, group=_OUTPUT, help="Write jsonl with tokens and offsets.")
    shard_tokens: int | None = option(
        "--shard-tokens", kind=int, metavar="N", group=_SHARDS, help="Start a new file every N tokens."
    )
    val_fraction: float | None = option(
        "--val-fraction", kind=float, metavar="F", group=_SHARDS, help="Hold out this share of the documents."
    )
    resume: bool = option("--resume", kind=bool, group=_SHARDS, help="Keep what is finished and up to date.")
    bos: bool = option("--bos", kind=bool, group=_SPECIAL, help="Start each document with one BOS.")
    eos: bool = option("--eos", kind=bool, group=_SPECIAL, help="End each document with one EOS.")
    no_add_special: bool = option(
        "--no-add-special", kind=bool, group=_SPECIAL, help="Leave out the tokenizer's own template."
    )
    literal_special: bool = option(
        "--literal-special", kind=bool, group=_SPECIAL, help="Treat special tokens in the text as plain text."
    )
    max_length: int | None = option(
        "--max-length", kind=int, metavar="N", group=_LENGTH, help="Cut each document to N tokens; drop longer pairs."
    )
    pad: bool = option("--pad", kind=bool, group=_LENGTH, help="Pad each document to --max-length.")
    dropout: float | None = option(
        "--dropout", kind=float, metavar="P", group=_LENGTH, help="Skip each BPE merge with probability P."
    )
    seed: int = option(
        "--seed", kind=int, default=0, metavar="N", group=_LENGTH, help="For --dropout and --val-fraction. Default: 0."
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
    target_lang: str | None = option("--target-lang", metavar="CODE", group=_PAIRS, help="Default: the same as --lang.")
    min_length: int | None = option(
        "--min-length", kind=int, metavar="N", group=_PAIRS, help="Drop pairs with a side of fewer tokens of text."
    )

    @property
    def is_chat(self) -> bool:
        return self.chat or self.chat_template is not None

    @property
    def has_pairs(self) -> bool:
        return bool(self.target) or self.target_field is not None

    @property
    def is_divided(self) -> bool:
        return bool(self.shard_tokens or self.val_fraction or (self.ray is not None and not self.count))

    @property
    def writes_to_stream(self) -> bool:
        return self.output is None or console.is_stdout(self.output) or is_stream(self.output)

    def checked_format(self) -> str:
        is_implied = (self.offsets and not self.output) or (self.has_pairs and not self.count)
        format_ = format_for(self.output, self.format)
        format_ = "jsonl" if is_implied and not self.format and format_ == "ids" else format_
        require_range("--shard-tokens", self.shard_tokens, 1, 1 << 60)
        require_range("--seed", self.seed, -(1 << 63), (1 << 64) - 1)
        require_range("--min-length", self.min_length, 0, self.max_length or MAX_LENGTH)
        if self.val_fraction is not None and not 0 <= self.val_fraction < 1:
            raise UsageError(f"--val-fraction cannot be {self.val_fraction}; give a share such as 0.001")
        for conflicts in (self._input_conflicts(), self._output_conflicts(format_), self._example_conflicts(format_)):
            for is_present, message in conflicts:
                if is_present:
                    raise UsageError(message)
        return format_

    def _input_conflicts(self) -> list[tuple[object, str]]:
        reads_files = self.field or self.input_format or self.encoding or self.separator or self.glob or self.has_pairs
        return [
            (self.text and self.inputs, "give --text or files, not both"),
            (self.text and reads_files, "--text is taken as it is; leave out the options for reading files"),
        ]

    def _output_conflicts(self, format_: str) -> list[tuple[object, str]]:
        needs_files = self.is_divided or self.resume
        return [
            (
                self.count and (self.format or self.offsets or format_ != "ids"),
                "--count writes no ids; leave out --format and --offsets",
            ),
            (
                self.count and needs_files,
                "--count writes no ids; leave out --shard-tokens, --val-fraction and --resume",
            ),
            (self.offsets and format_ != "jsonl", "--offsets needs jsonl; add --format jsonl"),
            (self.offsets and self.errors == "bytes", "JSON cannot hold raw bytes; use --errors replace"),
            (self.pad and self.max_length is None, "--pad needs a length; add --max-length N"),
            (self.ray is not None and needs_files and self.writes_to_stream, "--ray writes shards; add -o DIR/"),
            (
                needs_files and self.writes_to_stream,
                "--shard-tokens, --val-fraction and --resume need files; add -o FILE",
            ),
            (format_ == "megatron" and self.writes_to_stream, "Megatron's format is two files; add -o PREFIX"),
            (
                format_ in BINARY_FORMATS and console.is_stdout(self.output) and os.isatty(1),
                "binary ids would garble the terminal; add -o FILE or a pipe",
            ),
        ]

    def _example_conflicts(self, format_: str) -> list[tuple[object, str]]:
        for_pairs = self.target_tokenizer or self.target_dictionary or self.target_lang or self.min_length is not None
        return [
            (
                (self.tools or self.add_generation_prompt) and not self.is_chat,
                "--tools and --add-generation-prompt are for conversations; add --chat",
            ),
            (
                self.is_chat and (self.has_pairs or self.offsets or self.dropout or self.errors == "bytes"),
                "--chat does not go with pairs, --offsets, --dropout or --errors bytes; leave those out",
            ),
            (for_pairs and not self.has_pairs, "there are no pairs; add --target FILE or --target-field NAME"),
            (
                self.has_pairs and (self.offsets or self.pad or (format_ != "jsonl" and not self.count)),
                "pairs are written as plain jsonl; leave out --format, --offsets and --pad",
            ),
        ]
