"""The settings of the encode job, and which of them go together."""

import os
from dataclasses import dataclass

from tokcli.dataset.formats import BINARY_FORMATS, FORMATS, INDEXED_FORMATS, RECORD_FORMATS, WIDTHS, format_for
from tokcli.errors import UsageError, require_range
from tokcli.jobs.inputs import INPUT_FLAGS, tables_in
from tokcli.jobs.settings import (
    OUTPUT,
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
from tokcli.kernels.rows import MAX_LENGTH
from tokcli.options import (
    INPUT,
    SEEDS,
    SPECIAL,
    Roles,
    number,
    option,
    repeated,
    switch,
)
from tokcli.storage.checksums import CHECKSUM_KEYS
from tokcli.storage.compression import compression_of
from tokcli.storage.files import StrPath
from tokcli.storage.output import STDOUT, is_stream, names_directory
from tokcli.tasks.lengths import OVERFLOWS

_SHARDS, _MIXING, _LENGTH, _CHAT, _PAIRS = "Shards", "Mixing", "Length and dropout", "Chat", "Translation pairs"


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class EncodeSettings(Roles, DividedSettings, CodingSettings):
    """The flags of `tokcli encode`."""

    text: Texts = repeated("Encode this, not files.", INPUT, "STR")

    output: StrPath | None = output_option("A file, or a DIR/ for a dataset. Default: stdout.")
    format: str | None = option("Default: by suffix, else ids.", OUTPUT, choices=FORMATS)
    dtype: str | None = option("For binary formats. Default: uint16 if every id fits.", OUTPUT, choices=WIDTHS)
    count: bool = switch("Print only the number of tokens.", OUTPUT)
    per_file: bool = switch("With --count, a line for each file, like wc.", OUTPUT)
    offsets: bool = switch("Write jsonl with tokens, offsets and word ids.", OUTPUT)
    keep: Texts = repeated("Copy this field into each row.", OUTPUT, "FIELD")

    shard_tokens: int | None = number("Start a new file every N tokens.", _SHARDS, within=(1, 1 << 60))
    val_fraction: float | None = option("Hold out this share of the documents.", _SHARDS, "F", kind=float)
    resume: bool = switch("Keep what is finished and up to date.", _SHARDS)
    checksum: str | None = option("Of shards, in the manifest. Default: sha256.", _SHARDS, choices=CHECKSUM_KEYS)

    shuffle: bool = switch("Shuffle all documents.", _MIXING)
    weight: ByPath = repeated("Take each of its documents W times on average.", _MIXING, "PATH=W", names="path=value")
    budget: ByPath = repeated("Sample 60M tokens of it, or 2GB of text.", _MIXING, "PATH=AMOUNT", names="path=value")
    max_tokens: int | None = number("Write exactly N tokens for training.", _MIXING, within=(1, 1 << 46))
    seed: int = number("For every random choice. Default: 0.", _MIXING, default=0, within=SEEDS)

    bos: bool = switch("Start each document with one BOS.", SPECIAL)
    eos: bool | None = switch(
        "End each document with one EOS. It is the default where they are joined.", SPECIAL, default=None
    )
    no_add_special: bool = switch("Add neither the tokenizer's own tokens nor a separator.", SPECIAL)
    allow_special: Texts = repeated("Text may spell this token, or all.", SPECIAL, "TOKEN")
    literal_special: bool = switch("Keep special tokens as text, as training data does.", SPECIAL)

    max_length: int | None = number(
        "Cut each document to N tokens; drop longer pairs.", _LENGTH, within=(1, MAX_LENGTH)
    )
    min_length: int | None = number("Drop documents and pairs with fewer tokens of text.", _LENGTH)
    overflow: str | None = option("For longer documents. Default: cut; with --pack, split.", _LENGTH, choices=OVERFLOWS)
    pad: bool = switch("Pad each document to --max-length.", _LENGTH)
    pack: int | None = number("Put whole documents into rows of at most N tokens.", _LENGTH)
    chunk: int | None = number("Cut the text into chunks of at most N tokens.", _LENGTH, within=(1, MAX_LENGTH))
    overlap: int = number("A chunk repeats up to K tokens of the last.", _LENGTH, "K", default=0)
    dropout: float | None = option("Skip each BPE merge with probability P.", _LENGTH, "P", kind=float)

    chat: bool = switch("Each record is a conversation; jsonl gets labels.", _CHAT)
    chat_template: StrPath | None = option(
        "A Jinja template, in place of the model's own.", _CHAT, "FILE", names="path"
    )
    tools: StrPath | None = option("JSON tools, for records that have none.", _CHAT, "FILE", names="path")
    add_generation_prompt: bool = switch("End with the start of the assistant's turn.", _CHAT)

    target: Paths = repeated("The other side, line by line.", _PAIRS, "FILE", names="path")
    target_field: str | int | None = option("The other side's field or column.", _PAIRS, "NAME", also=(int,))
    target_tokenizer: "TokenizerName | None" = option("Default: the same as -t.", _PAIRS, "NAME", names="tokenizer")
    target_dictionary: "TokenizerName | None" = option(
        "Default: the same as --dictionary.", _PAIRS, "FILE", names="tokenizer"
    )
    target_lang: str | None = option("The targets' language.", _PAIRS, "CODE")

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
    def is_divided(self) -> bool:
        return bool(self.shard_tokens or self.val_fraction or (self.ray is not None and not self.count))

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

    def makes_training_data(self, format_: str) -> bool:
        """Training data gets safe defaults. All else asks for a text's ids, and gets the model's library's."""
        asks_for_ids = format_ in ("ids", "tokens") or self.text or self.count or self.offsets
        return bool(self.is_chat or self.has_pairs or not asks_for_ids)

    def joins_documents(self, format_: str) -> bool:
        """Tell whether a model will read on from one document into the next."""
        is_joined = self.pack or (format_ in BINARY_FORMATS and not self.pad)
        return bool(is_joined) and self.makes_training_data(format_) and not self.is_chat

    def has_manifest(self, format_: str) -> bool:
        is_listed = names_directory(self.output_path or "") or (
            format_ in (*BINARY_FORMATS, "parquet") or self.is_divided or self.resume or self.slice or self.checksum
        )
        return bool(is_listed) and not (self.count or self.writes_to_stream)

    def checked_format(self) -> str:
        has_columns = self.keep or self.pack or self.chunk or self.has_pairs
        is_implied = has_columns or (self.offsets and self.writes_to_stream)
        format_ = format_for(self.output_path, self.format)
        format_ = "jsonl" if is_implied and not (self.format or self.count) and format_ == "ids" else format_
        require_range("--min-length", self.min_length, 0, self.max_length or self.chunk or MAX_LENGTH)
        require_range("--pack", self.pack, self.max_length or 1, MAX_LENGTH)
        if self.val_fraction is not None and not 0 <= self.val_fraction < 1:
            raise UsageError(f"--val-fraction cannot be {self.val_fraction}; give a share such as 0.001")
        conflicts = self._input_conflicts() + self._output_conflicts(format_)
        for is_present, message in conflicts + self._example_conflicts(format_) + self._row_conflicts(format_):
            if is_present:
                raise UsageError(message)
        return format_

    def _input_conflicts(self) -> list[tuple[object, str]]:
        reading = (self.field, self.input_format, self.encoding, self.separator, self.delimiter, self.glob)
        return [
            (self.text and self.inputs, "give --text or files, not both"),
            (not self.text and not self.inputs, 'there is no input; name its files, or "-" for stdin'),
            (
                self.text and (any(reading) or self.has_pairs or self.template or self.keep or self.per_file),
                "--text is taken as it is; leave out the options for reading files",
            ),
            (
                self.text and self.is_mixed,
                "--shuffle, --weight, --budget and --max-tokens are for files; leave out --text",
            ),
            (
                self.target and any(table.keys() & INPUT_FLAGS for table in tables_in(self.inputs)),
                "with --target, the input flags hold for all files; set them outside the sources",
            ),
            (
                self.count and self.is_mixed and self.ray is not None,
                "a mixture is counted on one machine; leave out --ray",
            ),
            (self.per_file and self.is_mixed, "--per-file counts each file once; leave it out, or the flags that mix"),
            (
                self.slice is not None and (self.has_budget or self.max_tokens),
                "--budget and --max-tokens are for the whole input, and a slice sees a part; use --ray, or --weight",
            ),
        ]

    def _output_conflicts(self, format_: str) -> list[tuple[object, str]]:
        needs_files, is_stream_ = self.is_divided or self.resume, self.writes_to_stream
        is_binary = format_ in (*BINARY_FORMATS, "parquet")
        return [
            (not self.output and not self.count, 'the ids have no place to go; give -o a file, or "-" for stdout'),
            (
                self.count and (self.format or self.offsets or format_ != "ids"),
                "--count writes no ids; leave out --format and --offsets",
            ),
            (
                self.count and needs_files,
                "--count writes no ids; leave out --shard-tokens, --val-fraction and --resume",
            ),
            (self.offsets and format_ not in RECORD_FORMATS, "--offsets needs jsonl or parquet; add --format jsonl"),
            (
                (self.offsets or self.chunk) and self.errors == "bytes",
                "JSON cannot hold raw bytes; use --errors replace",
            ),
            (self.pad and not (self.max_length or self.chunk or self.pack), "--pad needs a length; add --max-length N"),
            (self.ray is not None and needs_files and is_stream_, "--ray writes shards; add -o DIR/"),
            (needs_files and is_stream_, "--shard-tokens, --val-fraction and --resume need files; add -o FILE"),
            (self.checksum and (self.count or is_stream_), "--checksum is for the manifest of files; add -o FILE"),
            (format_ == "megatron" and is_stream_, "Megatron's format is two files; add -o PREFIX"),
            (format_ == "ds" and is_stream_, "datatrove's format is three files; add -o DIR/"),
            (
                format_ in INDEXED_FORMATS and compression_of(self.output_path or ""),
                f"trainers map the files of {format_}, so they cannot be compressed; give -o no such suffix",
            ),
            (
                is_binary and self.output == STDOUT and os.isatty(1),
                "binary ids would garble the terminal; add -o FILE or a pipe",
            ),
        ]

    def _example_conflicts(self, format_: str) -> list[tuple[object, str]]:
        for_pairs = self.target_tokenizer or self.target_dictionary or self.target_lang
        return [
            (
                (self.tools or self.add_generation_prompt) and not self.is_chat,
                "--tools and --add-generation-prompt are for conversations; add --chat",
            ),
            (
                self.is_chat and (self.has_pairs or self.offsets or self.dropout or self.errors == "bytes"),
                "--chat does not go with pairs, --offsets, --dropout or --errors bytes; leave those out",
            ),
            (
                self.literal_special and "all" in listed(self.allow_special),
                "--literal-special and --allow-special all say the opposite; give one",
            ),
            (for_pairs and not self.has_pairs, "there are no pairs; add --target FILE or --target-field NAME"),
            (
                self.has_pairs and (self.offsets or self.pad or (format_ not in RECORD_FORMATS and not self.count)),
                "pairs are written as plain jsonl or parquet; leave out --format, --offsets and --pad",
            ),
        ]

    def _row_conflicts(self, format_: str) -> list[tuple[object, str]]:
        is_text = not (self.is_chat or self.has_pairs)
        return [
            (self.per_file and not self.count, "--per-file gives each file's number of tokens; add --count"),
            (self.per_file and self.ray is not None, "--per-file counts on one machine; leave out --ray"),
            (self.count and (self.keep or self.pack), "--count writes no rows; leave out --keep and --pack"),
            (self.keep and format_ not in RECORD_FORMATS, "--keep needs jsonl or parquet; add --format jsonl"),
            (self.keep and self.errors == "bytes", "JSON cannot hold raw bytes; use --errors replace"),
            (self.template and self.is_chat, "--template makes plain documents; for --chat, use --chat-template"),
            (self.overflow and not (self.max_length or self.pack), "--overflow needs a limit; add --max-length N"),
            (self.overflow == "split" and self.has_pairs, "a pair cannot be split; use --overflow drop"),
            (self.pack and format_ not in RECORD_FORMATS, "--pack needs jsonl or parquet; add --format jsonl"),
            (
                self.pack and (self.pad or self.offsets or self.chunk or self.has_pairs),
                "--pack does not go with --pad, --offsets, --chunk or pairs; leave those out",
            ),
            (self.overlap and not self.chunk, "--overlap is for chunks; add --chunk N"),
            (
                self.chunk and (self.max_length or self.offsets or self.dropout or not is_text),
                "--chunk does not go with --max-length, --offsets, --dropout, --chat or pairs; leave those out",
            ),
        ]
