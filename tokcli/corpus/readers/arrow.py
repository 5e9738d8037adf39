"""Parquet and Arrow files, through pyarrow. Only the columns that are needed are read."""

import contextlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import IO, Any

from tokcli.corpus.blocks import Block, Place, Stream
from tokcli.corpus.members import seekable
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.sources import Source
from tokcli.errors import InputError
from tokcli.storage.chunks import peek

# The size of a row is not known until it is read, so a batch has many rows only where none of them can be long.
_FEW_ROWS, _MANY_ROWS = 32, 16384
_SHORT_ROW = 2048
_SAFE_BYTES = 16 << 20
_LARGEST_GAP, _SHARED_REQUEST = 4096, 4 << 20
_HASHED_AT_ONCE = 2 << 20


def require_pyarrow(name: str, verb: str = "reading") -> None:
    from importlib.util import find_spec

    try:
        is_there = find_spec("pyarrow.parquet") is not None
    except ImportError:
        is_there = False
    if not is_there:
        raise InputError(f"{name}: {verb} Parquet or Arrow needs pyarrow; run: pip install pyarrow")


def parquet_places(source: Source, options: ReadOptions) -> Iterator[Stream]:
    """Yield a place for each row group, or for each run of small ones."""
    file = source.file
    assert file
    with file.opened() as stream, reporting_damage(source.name, "Parquet", [0]):
        opened = open_parquet(stream)
    metadata = opened.metadata

    def place(groups: range, first_row: int) -> Stream:
        downloads = _downloads(source, opened, groups, options) if file.is_remote else []

        def blocks() -> Iterator[Block]:
            with file.opened(downloads) as stream:
                yield from _parquet_blocks(source, stream, metadata, groups, first_row, options)

        return Stream(blocks(), downloads=downloads)

    if source.checksum and file.is_remote:
        yield Stream(block for _ in source.chunks(options.block_size) for block in list[Block]())
    first = first_row = row = size = 0
    for group in range(metadata.num_row_groups):
        row, size = row + metadata.row_group(group).num_rows, size + metadata.row_group(group).total_byte_size
        if size >= options.block_size and group + 1 < metadata.num_row_groups:
            yield place(range(first, group + 1), first_row)
            first, first_row, size = group + 1, row, 0
    yield place(range(first, metadata.num_row_groups), first_row)


def checksum_places(source: Source) -> Iterator[Place]:
    """Arrow reads only some columns, so the input's checksum needs a pass of its own. These places give no blocks."""
    file, checksum = source.file, source.checksum
    if not (file and checksum) or file.is_remote:
        return

    def hashed(start: int) -> Iterator[Block]:
        checksum.add(start, file.read(start, start + _HASHED_AT_ONCE))
        yield from ()

    yield from map(hashed, range(0, file.size or 0, _HASHED_AT_ONCE))


def parquet_rows(source: Source, options: ReadOptions, start: int, end: int) -> tuple[range, Iterator[Block]]:
    """Return the rows that fall to a range of the file's bytes, and the blocks of the row groups that hold them."""
    file, size = source.file, max(source.size or 0, 1)
    assert file
    with file.opened() as stream, reporting_damage(source.name, "Parquet", [0]):
        opened = open_parquet(stream)
    metadata = opened.metadata
    rows = range(metadata.num_rows * start // size, metadata.num_rows * end // size)
    firsts = [0, *accumulate(metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))]
    groups = range(bisect_right(firsts, rows.start) - 1, bisect_left(firsts, rows.stop)) if rows else range(0)

    def blocks() -> Iterator[Block]:
        for group in (range(number, number + 1) for number in groups):
            with file.opened(_downloads(source, opened, group, options) if file.is_remote else ()) as stream:
                yield from _parquet_blocks(source, stream, metadata, group, firsts[group.start], options)

    return rows, blocks()


def _downloads(source: Source, opened: Any, groups: range, options: ReadOptions) -> list[Any]:
    """Return a download for each range of the file that holds the wanted columns of these row groups."""
    from tokcli.corpus.readers.columns import ColumnReader
    from tokcli.storage.remote.input import RemoteFile

    assert isinstance(source.file, RemoteFile)
    paths, ranges = ColumnReader(source, opened.schema_arrow, options).paths, list[list[int]]()
    for column in (column for group in groups for column in _columns_of(opened.metadata.row_group(group), paths)):
        start = min(column.dictionary_page_offset or column.data_page_offset, column.data_page_offset)
        end = start + column.total_compressed_size
        # Small columns share a request. Large ones are read side by side, so each has a download of its own.
        if ranges and 0 <= start - ranges[-1][1] <= _LARGEST_GAP and end - ranges[-1][0] <= _SHARED_REQUEST:
            ranges[-1][1] = end
        else:
            ranges.append([start, end])
    return source.file.downloads(ranges)


def _columns_of(row_group: Any, paths: list[str]) -> list[Any]:
    columns, prefixes = map(row_group.column, range(row_group.num_columns)), tuple(f"{path}." for path in paths)
    return [column for column in columns if f"{column.path_in_schema}.".startswith(prefixes)]


def columnar_blocks(source: Source, chunks: Iterator[bytes], kind: str, options: ReadOptions) -> Iterator[Block]:
    require_pyarrow(source.name)
    head, chunks = peek(chunks, lambda head: len(head) >= 8)
    with seekable(source, head, chunks) as stream:
        if kind == "parquet":
            yield from _parquet_blocks(source, stream, None, None, 0, options)
            return
        import pyarrow.ipc

        from tokcli.corpus.readers.columns import ColumnReader

        with reporting_damage(source.name, "Arrow", row := [0]):
            if head.startswith(b"ARROW1"):
                reader = pyarrow.ipc.open_file(stream)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = reader = pyarrow.ipc.open_stream(stream)
            yield from ColumnReader(source, reader.schema, options).blocks(map(_validated, batches), row)


def _validated(batch: Any) -> Any:
    """An Arrow file's offsets are used as they are stored, so they are checked first."""
    batch.validate()
    return batch


def open_parquet(stream: IO[bytes], metadata: Any = None, dictionaries: list[str] | None = None) -> Any:
    import pyarrow.parquet

    return pyarrow.parquet.ParquetFile(
        stream,
        metadata=metadata,
        read_dictionary=dictionaries,
        buffer_size=1 << 20,
        pre_buffer=False,
        page_checksum_verification=True,
    )


def _parquet_blocks(
    source: Source, stream: IO[bytes], metadata: Any, groups: range | None, first_row: int, options: ReadOptions
) -> Iterator[Block]:
    from tokcli.corpus.readers.columns import ColumnReader

    with reporting_damage(source.name, "Parquet", row := [first_row]):
        file = open_parquet(stream, metadata)
        reader = ColumnReader(source, file.schema_arrow, options)
        chosen = range(file.num_row_groups) if groups is None else groups
        yield from reader.blocks(parquet_batches(stream, file, chosen, reader.paths, options.block_size), row)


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
    import numpy as np

    from tokcli.corpus.readers.columns import text_offsets

    offsets = text_offsets(values)
    return 0 if offsets is None else int(np.diff(offsets).max(initial=0))


@contextlib.contextmanager
def reporting_damage(name: str, kind: str, rows_read: list[int]) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, MemoryError):
            raise
        problem = str(error).partition("\n")[0].rstrip(".")
        raise InputError(
            f"{name}: row {rows_read[0] + 1}: cannot read it as {kind} ({problem}); copy it again"
        ) from None
