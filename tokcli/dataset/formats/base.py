"""What a format of ids has to say of itself, and the two families that most are of: binary ids, and lines."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from tokcli.core.background import Background
from tokcli.core.errors import InputError, TokenizerError, UsageError, flag, require_choice
from tokcli.corpus.sources import Source
from tokcli.engine.kernels.id_formatter import IdFormatter, UnknownIdError
from tokcli.engine.kernels.rows import Column, Kind, Rows, json_rows, to_binary
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.rows.table import LENGTHS, SPELLED_ROWS, Schema, Table
from tokcli.storage import files
from tokcli.storage.checksums import Bytes
from tokcli.storage.compression import compression_of, without_compression
from tokcli.storage.local import PendingFile, reporting_failure
from tokcli.storage.output import STDOUT, Writer, is_stream

WIDTHS = {"uint16": 2, "uint32": 4}
_COPY_SIZE = 1 << 20

Speller = Callable[[Table], Table]
Parse = Callable[[bytes], Rows]  # It takes lines that each end with LF, and gives a row for each.


class Contents(NamedTuple):
    """What a writer knows of its file before there are any rows."""

    width: int  # of a binary id
    columns: Schema
    tokenizer_name: str | None = None
    is_told: bool = False  # A separator stands at each document's start or end, and nowhere else.


class Header(NamedTuple):
    """What a binary file's header or index says about its ids."""

    size: int
    dtype: str  # in NumPy's spelling, such as "<u2"
    tokens: int | None = None  # if it says
    row_ends: Iterator[Any] | None = None  # as arrays, if it has rows


class IdBlock(NamedTuple):
    """Some bytes of a file of ids, with what a worker needs to parse them."""

    name: str
    file: int  # its place among the files
    format: "Format"
    dtype: str = ""  # in NumPy's spelling; none for lines of text
    data: bytes = b""
    offset: int = 0
    ends: bytes | None = None  # of binary rows, in tokens; None where the format does not mark them
    resumes: bool = False
    continues: bool = False
    line: int = 1
    lines_before: Callable[[], int] = int

    def parse(self) -> "IdBlock":
        return self


class BadLineError(InputError):
    """A line of a block cannot be read as a row of ids."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(problem)
        self.index = index


class RowWriter:
    """Writes one file's tables, which come in order and have passed the format's speller."""

    def __init__(self, out: Writer) -> None:
        self._out = out

    def write(self, table: Table) -> None:
        self._out.write(table.columns[SPELLED_ROWS].data)

    def flush(self) -> None:
        self._out.flush()

    def complete(self, tokens: int) -> None:
        """Write the shard's other files. This runs in the background, after `flush`."""


class Format:
    """One way to store rows. A subclass sets what differs from these defaults."""

    suffixes: tuple[str, ...] = ()  # that stand for it
    other_suffixes: tuple[str, ...] = ()  # that its files may have too
    is_binary = False  # Its ids have a fixed width.
    is_flat = False  # It is one run of ids, which does not say where documents end.
    is_text = False  # It is lines, which a terminal can show.
    holds_columns = False  # It has a place for labels and other columns.
    is_read_in_python = False
    is_for_training = True  # It is for a model to learn from, and not for a look at a text's ids.
    separator = "eos"  # This role parts joined documents.
    keeps_empty = False  # A document with no ids gets no separator either.
    held_out_folder = ""
    names_tokenizer = False

    @property
    def name(self) -> str:
        return type(self).__module__.rpartition(".")[2]

    @property
    def suffix(self) -> str:
        return self.suffixes[0] if self.suffixes else f".{self.name}"

    @property
    def content(self) -> str:
        return f"the format {self.name}"

    def __reduce__(self) -> str:
        return "FORMAT"

    def file_names(self, name: str) -> tuple[str, ...]:
        """Return the names of a shard's files, given that of its ids. The second is the index, if it has one."""
        return (name,)

    @property
    def is_indexed(self) -> bool:
        return len(self.file_names("")) > 1

    def stem_and_suffix(self, name: str) -> tuple[str, str]:
        """The suffix includes that of a compression, as in .jsonl.gz."""
        stem = os.path.splitext(without_compression(name))[0]
        return stem, name[len(stem) :]

    def check_output(self, path: str) -> None:
        """Refuse, before any work, an output that cannot hold the format."""
        if self.is_indexed and is_stream(path):
            raise UsageError(
                f"the format {self.name} is {len(self.file_names(''))} files; add {flag('-o')} DIR/ or {flag('-o')} "
                "PREFIX"
            )
        if self.is_indexed and compression_of(path):
            raise UsageError(
                f"trainers map the files of {self.name}, so they cannot be compressed; leave out that suffix"
            )
        if not self.is_text and path == STDOUT and os.isatty(1):
            raise UsageError(f"binary ids would garble the terminal; add {flag('-o')} FILE or a pipe")

    def width(self, dtype: str | None, vocab_size: int) -> int:
        if dtype:
            raise UsageError(
                f"{flag('--dtype')} is for binary output; add {flag('--format', 'bin')}, or write to a .bin file"
            )
        return 0

    def dtype(self, width: int) -> str | None:
        return f"uint{8 * width}" if width else None

    def speller(self, pipeline: Pipeline | None, width: int) -> Speller:
        """Return the function with which workers turn a table into the file's bytes, as far as they can."""
        return lambda table: table

    def header(self, tokens: int, width: int) -> bytes:
        """Its size must not depend on `tokens`, so that it can be written last."""
        return b""

    def writer(
        self, out: Writer, contents: Contents, others: Sequence[PendingFile], background: Background
    ) -> RowWriter:
        """`others` are the shard's further files."""
        return RowWriter(out)

    def advice(self, least_tokens: int, shard_tokens: int | None) -> str | None:
        """Return a note on a dataset whose smallest shard has so many tokens."""
        return None

    def recognises(self, head: bytes) -> bool:
        return False

    def read_header(self, source: Source, head: bytes, width: int) -> Header:
        """A binary format has this. `width` is what the manifest or the user says."""
        raise NotImplementedError

    def parser(self, pipeline: Pipeline | None) -> Parse:
        """A format of lines has this."""
        raise NotImplementedError

    def blocks(self, source: Source, number: int, size: int, *, keeps_records: bool) -> Iterator[IdBlock]:
        """Any other format has this. With `keeps_records`, it gives all columns as JSON Lines."""
        raise NotImplementedError


class BinaryFormat(Format):
    """Each id is a little-endian number of two or four bytes."""

    is_binary = True
    most_narrow = 1 << 16  # The vocabulary may be so large for ids to have two bytes by default.

    def width(self, dtype: str | None, vocab_size: int) -> int:
        if dtype is None:
            return 2 if vocab_size <= self.most_narrow else 4
        require_choice("dtype", dtype, WIDTHS)
        if dtype == "uint16" and vocab_size > 1 << 16:
            raise UsageError(
                f"this tokenizer's ids go up to {vocab_size - 1}, past uint16's 65535; use {flag('--dtype', 'uint32')}"
            )
        return WIDTHS[dtype]

    def speller(self, pipeline: Pipeline | None, width: int) -> Speller:
        kind = Kind.UINT16 if width == 2 else Kind.UINT32

        def spell(table: Table) -> Table:
            """The sidecar needs the lengths of a packed row's documents."""
            spelled = table.spelled_as(kind, to_binary(table.rows().ids, width))
            spelled.columns.update({LENGTHS: table.columns[LENGTHS]} if LENGTHS in table.columns else {})
            return spelled

        return spell

    def require_header(self, source: Source, head: bytes) -> None:
        if not self.recognises(head):
            raise InputError(
                f"{source.name}: it does not start with the header of {self.name}; check {flag('--input-format')}"
            )

    def index_path(self, source: Source) -> str:
        if not (source.file and source.path):
            raise UsageError(f"{self.name} cannot come from a pipe, since it needs its index; name the file")
        return self.file_names(without_compression(source.path))[1]


class LineFormat(Format):
    """Each row is a line."""

    is_text = True
    other_suffixes: tuple[str, ...] = (".txt",)
    opening, between, closing = b"", b" ", b"\n"

    def text_of(self, pipeline: Pipeline, id_: int) -> bytes | None:
        return b"%d" % id_

    def speller(self, pipeline: Pipeline | None, width: int) -> Speller:
        """Numbers can be spelled without a tokenizer, though not as quickly."""

        def numbers(rows: Rows, opening: bytes, closing: bytes) -> bytes:
            return json_rows([(opening, Column(Kind.INTEGERS, *rows))], closing).replace(b",", self.between)

        spelled: Callable[[Rows, bytes, bytes], bytes] = numbers
        if pipeline:
            text_of = partial(self.text_of, pipeline)
            spelled = IdFormatter(lambda id_, *_: text_of(id_), pipeline.vocab_size, self.between.decode()).spell

        def spell(table: Table) -> Table:
            opening = self.between * bool(table.tokens) if table.resumes else self.opening
            try:
                data = spelled(table.rows(), opening, b"" if table.continues else self.closing)
            except UnknownIdError:
                raise TokenizerError(
                    f"this tokenizer gives an id that has no token; use {flag('--format', 'ids')}"
                ) from None
            return table.spelled_as(Kind.LINES, data)

        return spell

    def writer(
        self, out: Writer, contents: Contents, others: Sequence[PendingFile], background: Background
    ) -> RowWriter:
        return LineWriter(out, self.between)


class LineWriter(RowWriter):
    """A part of a long row starts with what stands between ids, which is one too many if none came before it."""

    def __init__(self, out: Writer, between: bytes) -> None:
        super().__init__(out)
        self._between, self._has_ids = between, False

    def write(self, table: Table) -> None:
        data = table.columns[SPELLED_ROWS].data
        self._out.write(data.removeprefix(self._between) if table.resumes and not self._has_ids else data)
        self._has_ids = table.tokens > 0 or (table.resumes and self._has_ids)


def in_order(
    format_: Format, out: Writer, contents: Contents, others: Sequence[PendingFile], background: Background
) -> RowWriter:
    """Return the format's writer for a pipe or a compressed file, which cannot be rewound."""
    has_header = format_.header(0, contents.width)
    return format_.writer(
        _HeaderWriter(out, format_, contents.width) if has_header else out, contents, others, background
    )


class _HeaderWriter:
    """The ids wait in a temporary file until they are counted."""

    def __init__(self, inner: Writer, format_: Format, width: int) -> None:
        self._inner, self._format, self._width = inner, format_, width
        self._place = files.temporary_place()
        with reporting_failure(self._place):
            self._held = files.temporary_file()

    def write(self, data: Bytes) -> None:
        with reporting_failure(self._place):
            self._held.write(data)

    def flush(self) -> None:
        with reporting_failure(self._place), self._held:
            self._inner.write(self._format.header(self._held.tell() // self._width, self._width))
            self._held.seek(0)
            for data in iter(partial(self._held.read, _COPY_SIZE), b""):
                self._inner.write(data)
        self._inner.flush()
