"""Parquet and Arrow files, through pyarrow. Only the columns that are needed are read."""

import contextlib
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import IO, Any

import numpy as np
import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from tokcli.corpus.blocks import Block, Place, Stream, blocks_in
from tokcli.corpus.members import seekable
from tokcli.corpus.ranges import overlaps
from tokcli.corpus.readers.base import FormatReader
from tokcli.corpus.readers.columns import ColumnReader, text_offsets
from tokcli.errors import InputError
from tokcli.storage.chunks import peek

# The size of a row is not known until it is read, so a batch has many rows only where none of them can be long.
_FEW_ROWS, _MANY_ROWS = 32, 16384
_SHORT_ROW = 2048
_SAFE_BYTES = 16 << 20
_LARGEST_GAP, _SHARED_REQUEST = 4096, 4 << 20
_HASHED_AT_ONCE = 2 << 20


class ArrowReader(FormatReader):
    """Reads Arrow's file format and its stream format."""

    def blocks(self, chunks: Iterator[bytes]) -> Iterator[Block]:
        source = self._source
        head, chunks = peek(chunks, lambda head: len(head) >= 8)
        with seekable(source, head, chunks) as stream, reporting_damage(source.name, "Arrow", row := [0]):
            if head.startswith(b"ARROW1"):
                reader = pyarrow.ipc.open_file(stream)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = reader = pyarrow.ipc.open_stream(stream)
            yield from ColumnReader(source, reader.schema, self._options).blocks(map(_validated, batches), row)


class ParquetReader(FormatReader):
    """Reads Parquet, whose row groups can be read each by itself."""

    def blocks(self, chunks: Iterator[bytes]) -> Iterator[Block]:
        with seekable(self._source, *peek(chunks, lambda head: len(head) >= 8)) as stream:
            yield from self._blocks(stream, None, None, 0)

    def places(self) -> Iterable[Place] | None:
        file = self._source.file
        return self._places() if file and self._source.is_repeatable and file.fetch(0, 4) == b"PAR1" else None

    def rows_between(self, start: int, end: int) -> tuple[range, Iterator[Block]]:
        (opened, firsts), size = self._footer(), self._source.size or 1
        rows = range(opened.metadata.num_rows * start // size, opened.metadata.num_rows * end // size)
        places = (
            self._place(opened, range(at, at + 1), firsts[at]) for at, _, _ in overlaps(firsts, rows.start, rows.stop)
        )
        return rows, blocks_in(places)

    def _places(self) -> Iterator[Place]:
        """Yield a place for each row group, or for each run of small ones."""
        yield from self._checksum_places()
        (opened, firsts), first, size = self._footer(), 0, 0
        count = opened.metadata.num_row_groups
        for group in range(count - 1):
            if (size := size + opened.metadata.row_group(group).total_byte_size) >= self._options.block_size:
                yield self._place(opened, range(first, group + 1), firsts[first])
                first, size = group + 1, 0
        yield self._place(opened, range(first, count), firsts[first])

    def _checksum_places(self) -> Iterable[Place]:
        """Arrow reads only some columns, so the input's checksum needs a pass of its own. These give no blocks."""
        source, file, checksum = self._source, self._source.file, self._source.checksum
        if not (file and checksum):
            return ()
        if file.is_remote:
            return [Stream(block for _ in source.chunks(self._options.block_size) for block in list[Block]())]

        def hashed(start: int) -> Iterator[Block]:
            checksum.add(start, file.read(start, start + _HASHED_AT_ONCE))
            yield from ()

        return map(hashed, range(0, file.size or 0, _HASHED_AT_ONCE))

    def _footer(self) -> tuple[Any, list[int]]:
        """Return the file as its footer describes it, and the first row of each row group."""
        assert self._source.file
        with self._source.file.opened() as stream, reporting_damage(self._source.name, "Parquet", [0]):
            opened = open_parquet(stream)
        groups = map(opened.metadata.row_group, range(opened.metadata.num_row_groups))
        return opened, [0, *accumulate(group.num_rows for group in groups)]

    def _place(self, opened: Any, groups: range, first_row: int) -> Stream:
        file = self._source.file
        assert file
        downloads = file.downloads(self._ranges(opened, groups))

        def blocks() -> Iterator[Block]:
            with file.opened(downloads) as stream:
                yield from self._blocks(stream, opened.metadata, groups, first_row)

        return Stream(blocks(), downloads=downloads)

    def _ranges(self, opened: Any, groups: range) -> Iterator[list[int]]:
        """Yield each range of the file that holds the wanted columns of these row groups."""
        paths, ranges = ColumnReader(self._source, opened.schema_arrow, self._options).paths, list[list[int]]()
        for column in (column for group in groups for column in _columns_of(opened.metadata.row_group(group), paths)):
            start = min(column.dictionary_page_offset or column.data_page_offset, column.data_page_offset)
            end = start + column.total_compressed_size
            # Small columns share a request. Large ones are read side by side, so each has a download of its own.
            if ranges and 0 <= start - ranges[-1][1] <= _LARGEST_GAP and end - ranges[-1][0] <= _SHARED_REQUEST:
                ranges[-1][1] = end
            else:
                ranges.append([start, end])
        yield from ranges

    def _blocks(self, stream: IO[bytes], metadata: Any, groups: range | None, first_row: int) -> Iterator[Block]:
        with reporting_damage(self._source.name, "Parquet", row := [first_row]):
            file = open_parquet(stream, metadata)
            reader = ColumnReader(self._source, file.schema_arrow, self._options)
            chosen = range(file.num_row_groups) if groups is None else groups
            yield from reader.blocks(parquet_batches(stream, file, chosen, reader.paths, self._options.block_size), row)


def _columns_of(row_group: Any, paths: list[str]) -> list[Any]:
    columns, prefixes = map(row_group.column, range(row_group.num_columns)), tuple(f"{path}." for path in paths)
    return [column for column in columns if f"{column.path_in_schema}.".startswith(prefixes)]


def _validated(batch: Any) -> Any:
    """An Arrow file's offsets are used as they are stored, so they are checked first."""
    batch.validate()
    return batch


def open_parquet(stream: IO[bytes], metadata: Any = None, dictionaries: list[str] | None = None) -> Any:
    return pyarrow.parquet.ParquetFile(
        stream,
        metadata=metadata,
        read_dictionary=dictionaries,
        buffer_size=1 << 20,
        pre_buffer=False,
        page_checksum_verification=True,
    )


def parquet_batches(stream: IO[bytes], file: Any, groups: Iterable[int], paths: list[str], size: int) -> Iterator[Any]:
    """Read these columns in batches of about `size` bytes, and of a bounded size even where rows differ widely."""
    for group in groups:
        rows = _batch_rows(stream, file.metadata, group, paths, size)
        yield from file.iter_batches(rows, [group], paths, use_threads=False)


def _batch_rows(stream: IO[bytes], metadata: Any, group: int, paths: list[str], size: int) -> int:
    row_group = metadata.row_group(group)
    columns_read = _columns_of(row_group, paths)
    stored = sum(column.total_uncompressed_size for column in columns_read)
    average = max(stored // max(row_group.num_rows, 1), 1)
    is_flat = all(
        column.path_in_schema in paths and "DELTA_BYTE_ARRAY" not in column.encodings for column in columns_read
    )
    if average > _SHORT_ROW or not is_flat or row_group.num_rows <= _FEW_ROWS:
        return max(min(size // average, _FEW_ROWS), 1)
    # A dictionary stores a value once, however many rows repeat it.
    first = next(open_parquet(stream, metadata, paths).iter_batches(1, [group], paths, use_threads=False))
    longest = sum(_longest(column.dictionary) for column in first.columns if hasattr(column, "dictionary"))
    rows = _MANY_ROWS if stored <= _SAFE_BYTES else min(_FEW_ROWS * _SHORT_ROW // average, 512)
    return max(min(rows, size // average, _SAFE_BYTES // max(longest, 1)), 1)


def _longest(values: Any) -> int:
    offsets = text_offsets(values)
    return 0 if offsets is None else int(np.diff(offsets).max(initial=0))


@contextlib.contextmanager
def reporting_damage(name: str, kind: str, rows_read: list[int]) -> Iterator[None]:
    try:
        yield
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, MemoryError):
            raise
        problem = str(error).partition("\n")[0].rstrip(".")
        raise InputError(
            f"{name}: row {rows_read[0] + 1}: cannot read it as {kind} ({problem}); copy it again"
        ) from None
