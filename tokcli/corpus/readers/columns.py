"""Arrow's record batches to blocks. A column of strings is already laid out as a block's documents are."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow
from numpy.typing import NDArray

from tokcli.corpus.blocks import Block, Origin, ParsedBlock, RawBlock
from tokcli.corpus.losses import Losses
from tokcli.corpus.options import BOTH_SIDES, CONVERSATION_FIELDS, DEFAULT_FIELD, ReadOptions
from tokcli.corpus.readers.records import (
    BadRecordError,
    RecordCollector,
    column_number,
    find_name,
    missing_field,
)
from tokcli.corpus.sources import Source
from tokcli.errors import InputError, quote
from tokcli.kernels.blocks import Documents, is_utf8
from tokcli.text.byte_alphabet import to_text

_OFFSET_TYPES = {"string": np.int32, "binary": np.int32, "large_string": np.int64, "large_binary": np.int64}
_ROW_COST = 8  # bytes that each row counts for beyond its own, so that a block of empty ones ends too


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


class ColumnReader:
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
        offsets = text_offsets(arrays[0])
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
        options, keys = self._options, [column.key for column in self._columns]
        paths = [column.key + column.rest for column in self._columns]
        field = paths[0] if options.field or not options.whole_records else None
        options = replace(
            options,
            field=options.field if options.template or options.field == BOTH_SIDES else field,
            target_field=options.target_field and paths[1],
            other_paths=tuple(column.key + column.rest for column in self._others),
        )
        values = [_values(array, key, self._source.name) for array, key in zip(arrays, keys, strict=True)]
        for at in range(len(arrays) - len(self._others)) if options.whole_records else ():
            values[at] = [_as_stored(value, arrays[at].type) for value in values[at]]
        # A column may be both kept and part of a conversation, which reads it in another way.
        if options.whole_records and self._others:
            keys[-len(self._others) :] = [f"kept{number}" for number in range(len(self._others))]
            kept = zip(keys[-len(self._others) :], self._others, strict=True)
            options = replace(options, other_paths=tuple(key + column.rest for key, column in kept))
        return _Records(
            self._source.name, self._source.input, dict(zip(keys, values, strict=True)), lines, size, options
        )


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
            raise InputError(f"{self.name}: row {row}: the text is not UTF-8; use --errors replace, skip or bytes")
        return to_text(collector.mend(RawBlock(self.name, id, data=value, line=row)))


def text_offsets(array: Any) -> NDArray[np.int64] | None:
    """Return where each value of a column of strings or bytes starts, and where the last ends."""
    kind = _OFFSET_TYPES.get(str(array.type))
    if kind is None or not len(array):
        return None
    return np.frombuffer(array.buffers()[1], kind)[array.offset : array.offset + len(array) + 1].astype(np.int64)


def _row_sizes(array: Any) -> NDArray[np.int64]:
    if pyarrow.types.is_dictionary(array.type) and len(array.dictionary):
        sizes: NDArray[np.int64] = _row_sizes(array.dictionary)[array.indices.fill_null(0).to_numpy()]
        return sizes
    offsets = text_offsets(array)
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
        raise InputError(f"{name}: cannot read the column {quote(key)} ({problem}); check --field") from None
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
        flag = "--field" if other_of is None else "--keep" if field in other_of.keep else "--template"
        raise missing_field(field, names, f"name one with {flag}")
    if not number and names.count(name) > 1:
        raise BadRecordError(f"the name {quote(name)} is ambiguous, as several columns have it", "give a column number")
    index = number - 1 if number else names.index(name)
    path, kind = [name], schema.field(index).type
    while rest and pyarrow.types.is_struct(kind) and (member := find_name([one.name for one in kind], rest[0])):
        path, kind, rest = [*path, member], kind.field(member).type, rest[1:]
    return _Column(tuple(path), names[:index].count(name), "".join(f".{key}" for key in rest))
