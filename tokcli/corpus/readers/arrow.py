"""Parquet and Arrow files, through pyarrow. Only the columns that are needed are read.

A column of strings is already laid out as a block's documents are.
"""

import contextlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import accumulate
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow
import pyarrow.ipc
import pyarrow.parquet
from numpy.typing import NDArray

from tokcli.core.errors import InputError, flag, quote
from tokcli.corpus.blocks import Block, Origin, ParsedBlock, Place, RawBlock, Stream, blocks_in
from tokcli.corpus.losses import Losses
from tokcli.corpus.members import seekable
from tokcli.corpus.options import BOTH_SIDES, CONVERSATION_FIELDS, DEFAULT_FIELD, ReadOptions
from tokcli.corpus.ranges import overlaps
from tokcli.corpus.readers.base import FormatReader
from tokcli.corpus.readers.records import BadRecordError, RecordCollector, column_number, find_name, missing_field
from tokcli.corpus.sources import Source
from tokcli.engine.kernels.blocks import Documents, is_utf8
from tokcli.engine.text.byte_alphabet import to_text
from tokcli.storage.compression import peek

_OFFSET_TYPES = {"string": np.int32, "binary": np.int32, "large_string": np.int64, "large_binary": np.int64}
_ROW_COST = 8  # bytes that each row counts for beyond its own, so that a block of empty ones ends too

# The size of a row is not known until it is read, so a batch has many rows only where none of them can be long.
_FEW_ROWS, _MANY_ROWS = 32, 16384
_SHORT_ROW = 2048
_SAFE_BYTES = 16 << 20
_LARGEST_GAP, _SHARED_REQUEST = 4096, 4 << 20
_HASHED_AT_ONCE = 2 << 20


class _Column(NamedTuple):
    """Where a field's path leads in an Arrow schema."""

    names: tuple[str, ...]  # of a column, and of the structs' members that lead from it to the field
    namesakes_before: int
    rest: str  # of the field's path, which goes through lists or maps

    @property
    def key(self) -> str:
        return ".".join(self.names) + "'" * self.namesakes_before

    def of(self, batch: Any) -> Any:
        array = batch.column(batch.schema.get_all_field_indices(self.names[0])[self.namesakes_before])
        for name in self.names[1:]:
            array = array.flatten()[array.type.get_field_index(name)]
        return array


class _ColumnReader:
    """Makes blocks of documents from the record batches of one source."""

    def __init__(self, source: Source, schema: Any, options: ReadOptions) -> None:
        self._source, self._size = source, options.block_size
        fields = [field or DEFAULT_FIELD for field in options.fields]
        if options.whole_records:
            present = [name for name in CONVERSATION_FIELDS if find_name(schema.names, name)]
            fields = [*fields, *present] if options.field else present or [CONVERSATION_FIELDS[0]]
        try:
            self._columns = [_find_column(schema, field) for field in fields]
            self._others = [_find_column(schema, field, options) for field in options.other_fields]
        except BadRecordError as error:
            raise InputError(f"{source.name}: {error}") from None
        self._columns += self._others
        self.paths = list(dict.fromkeys(".".join(column.names) for column in self._columns))
        self._options = options

    def blocks(self, batches: Iterable[Any], rows_read: list[int]) -> Iterator[Block]:
        """Join small batches and divide large ones. The number in `rows_read` moves on, for errors to name."""
        held, size = [], 0
        for batch in batches:
            held.append([column.of(batch) for column in self._columns])
            if (size := size + sum(array.nbytes for array in held[-1]) + _ROW_COST * len(batch)) >= self._size * 3 // 4:
                yield from self._divided(held, rows_read)
                held, size = [], 0
        if held:
            yield from self._divided(held, rows_read)

    def _divided(self, held: list[list[Any]], rows_read: list[int]) -> Iterator[Block]:
        arrays = held[0] if len(held) == 1 else list(map(pyarrow.concat_arrays, zip(*held, strict=True)))
        ends = np.cumsum(sum(map(_row_sizes, arrays)) + _ROW_COST)
        start = 0
        while start < len(ends):
            done = int(ends[start - 1]) if start else 0
            is_last = ends[-1] - done <= self._size * 3 // 2
            stop = len(ends) if is_last else max(int(np.searchsorted(ends, done + self._size)), start + 1)
            rows = [_unwrapped(array.slice(start, stop - start)) for array in arrays]
            lines = range(rows_read[0] + 1, rows_read[0] + 1 + stop - start)
            size = int(ends[stop - 1]) - done - _ROW_COST * len(lines)
            yield self._as_they_are(rows, lines) or self._row_by_row(rows, lines, size)
            rows_read[0], start = lines[-1], stop

    def _as_they_are(self, arrays: list[Any], lines: range) -> ParsedBlock | None:
        """Take one column of valid text with no work for each row."""
        offsets = _text_offsets(arrays[0])
        is_plain = len(arrays) == 1 and not (self._options.whole_records or self._columns[0].rest)
        if not is_plain or offsets is None or arrays[0].null_count:
            return None
        data = (arrays[0].buffers()[2] or pyarrow.py_buffer(b""))[int(offsets[0]) : int(offsets[-1])].to_pybytes()
        offsets = offsets - offsets[0]
        if offsets[-1] != len(data) or (np.diff(offsets) < 0).any():
            raise pyarrow.ArrowInvalid("its offsets are out of order")
        first_bytes = np.frombuffer(data, np.uint8)[offsets[offsets < len(data)]]
        if not is_utf8(data) or (first_bytes & 0xC0 == 0x80).any():
            return None
        origin = Origin(self._source.name, lines, self._source.input, noun="row")
        return ParsedBlock(Documents(data, offsets[1:].astype(np.uint32).tobytes()), (origin,), len(data), Losses())

    def _row_by_row(self, arrays: list[Any], lines: range, size: int) -> "_Records":
        options, own = self._options, len(arrays) - len(self._others)
        keys = [column.key for column in self._columns]
        values = [_values(array, key, self._source.name) for array, key in zip(arrays, keys, strict=True)]
        if options.whole_records:
            values[:own] = [[_as_stored(value, arrays[at].type) for value in values[at]] for at in range(own)]
            # A column may be both kept and part of a conversation, which reads it in another way.
            keys[own:] = [f"kept{number}" for number in range(len(self._others))]
        paths = [key + column.rest for key, column in zip(keys, self._columns, strict=True)]
        field = paths[0] if options.field or not options.whole_records else None
        options = replace(
            options,
            field=options.field if options.template or options.field == BOTH_SIDES else field,
            target_field=options.target_field and paths[1],
            other_paths=tuple(paths[own:]),
        )
        columns = dict(zip(keys, values, strict=True))
        return _Records(self._source.name, self._source.input, columns, lines, size, options)


class _Records(NamedTuple):
    """A block of rows that have to be looked at one by one."""

    name: str
    input: int
    columns: dict[str, list[Any]]
    lines: range
    size: int
    options: ReadOptions

    def parse(self) -> ParsedBlock:
        collector = RecordCollector(RawBlock(self.name, id, self.input), self.options.errors, "row")
        for row, values in zip(self.lines, zip(*self.columns.values(), strict=True), strict=True):
            record = {
                key: self._decoded(value, row, collector) for key, value in zip(self.columns, values, strict=True)
            }
            try:
                collector.add_record(record, self.options, row)
            except BadRecordError as error:
                collector.reject(error, row, None)
        return collector.finish()._replace(bytes_read=self.size)

    def _decoded(self, value: Any, row: int, collector: RecordCollector) -> Any:
        if not isinstance(value, bytes):
            return value
        if self.options.errors == "strict" and not is_utf8(value):
            raise InputError(
                f"{self.name}: row {row}: the text is not UTF-8; use {flag('--errors', 'replace')}, skip or bytes"
            )
        return to_text(collector.mend(RawBlock(self.name, id, data=value, line=row)))


def _text_offsets(array: Any) -> NDArray[np.int64] | None:
    """Return where each value of a column of strings or bytes starts, and where the last ends."""
    kind = _OFFSET_TYPES.get(str(array.type))
    if kind is None or not len(array):
        return None
    return np.frombuffer(array.buffers()[1], kind)[array.offset : array.offset + len(array) + 1].astype(np.int64)


def _row_sizes(array: Any) -> NDArray[np.int64]:
    if pyarrow.types.is_dictionary(array.type) and len(array.dictionary):
        sizes: NDArray[np.int64] = _row_sizes(array.dictionary)[array.indices.fill_null(0).to_numpy()]
        return sizes
    offsets = _text_offsets(array)
    return np.full(len(array), array.nbytes // max(len(array), 1)) if offsets is None else np.diff(offsets)


def _unwrapped(array: Any) -> Any:
    array = array.dictionary_decode() if pyarrow.types.is_dictionary(array.type) else array
    return array.cast(pyarrow.large_binary()) if str(array.type) in ("string_view", "binary_view") else array


def _values(array: Any, key: str, name: str) -> list[Any]:
    """Text comes as bytes, since nothing stops a writer from putting any in a column of strings."""
    if str(array.type) in _OFFSET_TYPES:
        array = array.view(pyarrow.large_binary() if "large" in str(array.type) else pyarrow.binary())
    try:
        array.validate(full=True)
        values: list[Any] = array.to_pylist()
    except (ValueError, OverflowError) as error:
        problem = str(error).partition("\n")[0].rstrip(".")
        raise InputError(f"{name}: cannot read the column {quote(key)} ({problem}); check {flag('--field')}") from None
    return list(map(_with_dicts, values)) if "map<" in str(array.type) else values


def _with_dicts(value: Any) -> Any:
    """pyarrow gives a map as a list of pairs."""
    if isinstance(value, list) and not (value and isinstance(value[0], tuple)):
        return list(map(_with_dicts, value))
    return (
        {str(key): _with_dicts(item) for key, item in dict(value).items()} if isinstance(value, list | dict) else value
    )


def _as_stored(value: Any, kind: Any) -> Any:
    """Return a conversation's value as it was before it was put in a column.

    A struct has every member that any row has, with null where this row had none. `datasets` stores JSON as text.
    """
    if value is None:
        return None
    if getattr(kind, "extension_name", "") == "arrow.json":
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    elif pyarrow.types.is_struct(kind):
        members = ((member, value[member.name]) for member in kind)
        return {member.name: _as_stored(item, member.type) for member, item in members if item is not None}
    elif isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_stored(item, kind.value_type) for item in value]
    return value


def _find_column(schema: Any, field: str, other_of: ReadOptions | None = None) -> _Column:
    """`field` is a name, a number from 1, or a dotted path that starts with either. It may be one of `other_fields`."""
    names = schema.names
    root, *rest = [field] if find_name(names, field) is not None else field.split(".")
    number = None if root in names else column_number(root)
    name = names[number - 1] if number and number <= len(names) else find_name(names, root)
    if name is None:
        named = (
            flag("--field") if other_of is None else flag("--keep") if field in other_of.keep else flag("--template")
        )
        raise missing_field(field, names, f"name one with {named}")
    if not number and names.count(name) > 1:
        raise BadRecordError(f"the name {quote(name)} is ambiguous, as several columns have it", "give a column number")
    index = number - 1 if number else names.index(name)
    path, kind = [name], schema.field(index).type
    while rest and pyarrow.types.is_struct(kind) and (member := find_name([one.name for one in kind], rest[0])):
        path, kind, rest = [*path, member], kind.field(member).type, rest[1:]
    return _Column(tuple(path), names[:index].count(name), "".join(f".{key}" for key in rest))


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
            yield from _ColumnReader(source, reader.schema, self._options).blocks(map(_validated, batches), row)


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
        paths, ranges = _ColumnReader(self._source, opened.schema_arrow, self._options).paths, list[list[int]]()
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
            reader = _ColumnReader(self._source, file.schema_arrow, self._options)
            chosen = range(file.num_row_groups) if groups is None else groups
            yield from reader.blocks(_batches(stream, file, chosen, reader.paths, self._options.block_size), row)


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


def _batches(stream: IO[bytes], file: Any, groups: Iterable[int], paths: list[str], size: int) -> Iterator[Any]:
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
    offsets = _text_offsets(values)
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
