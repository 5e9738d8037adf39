"""Parquet, which `datasets` loads. Its arrays are made straight from the table's columns."""

import io
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import orjson

from tokcli.core.background import Background, Pending
from tokcli.core.errors import InputError, flag, quote
from tokcli.corpus.blocks import Totals
from tokcli.corpus.formats import require_pyarrow
from tokcli.corpus.members import seekable
from tokcli.corpus.sources import Source, refuse_lfs_pointer
from tokcli.dataset.formats import jsonl
from tokcli.dataset.formats.base import Contents, Format, IdBlock, RowWriter
from tokcli.engine.kernels.rows import STRING_END, Column, Kind, json_rows, lengths_of
from tokcli.rows.table import IDS, PREFERENCE_IDS, Table
from tokcli.storage.compression import decompressed, peek
from tokcli.storage.local import PendingFile
from tokcli.storage.output import Writer

_ROW_GROUP_SIZE = 4 << 20  # bytes, or about a million ids
_REMEDY = f"write jsonl, or leave that field out of {flag('--keep')}"


class Parquet(Format):
    """Its rows cannot be spelled one by one, so the writer takes tables as they are."""

    suffixes = (".parquet", ".pq")
    holds_columns = True

    def check_output(self, path: str) -> None:
        super().check_output(path)
        require_pyarrow(path, "writing")

    def writer(
        self, out: Writer, contents: Contents, others: Sequence[PendingFile], background: Background
    ) -> RowWriter:
        return _Writer(out, contents, background)

    def blocks(self, source: Source, number: int, size: int, *, keeps_records: bool) -> Iterator[IdBlock]:
        row = 1
        for batch in _record_batches(source, None if keeps_records else [IDS], size):
            if keeps_records or IDS not in batch.schema.names:
                data = b"".join(orjson.dumps(one, option=orjson.OPT_APPEND_NEWLINE) for one in batch.to_pylist())
                yield IdBlock(source.name, number, jsonl.FORMAT, data=data, line=row)
            else:
                ids, ends = _ids_and_ends(batch.column(0), f"{source.name}: the rows from {row} on")
                yield IdBlock(source.name, number, self, ids.dtype.str, ids.tobytes(), 0, ends, line=row)
            row += len(batch)


class _Writer(RowWriter):
    """Where a row group ends depends only on the rows, so the file is the same for any block size."""

    def __init__(self, out: Writer, contents: Contents, background: Background) -> None:
        super().__init__(out)
        self._contents, self._background = contents, background
        self._held, self._size = list[Table](), 0
        self._unfinished: deque[Pending[bytes]] = deque()
        self._sink, self._file = io.BytesIO(), None
        self._types: dict[str, Any] = {}

    def write(self, table: Table) -> None:
        self._held.append(table)
        self._size += sum(len(column.data) + 4 * (table.size - table.continues) for column in table.columns.values())
        if self._size >= _ROW_GROUP_SIZE and not table.continues:
            self._divide()

    def flush(self) -> None:
        if self._held or not self._types:
            no_rows = Table(
                {name: Column(kind, b"", b"") for name, kind in self._contents.columns.items()}, b"", Totals()
            )
            self._submit(Table.joined(self._held or [no_rows]))
        while self._unfinished:
            self._out.write(self._unfinished.popleft().result())
        assert self._file
        self._file.close()
        self._out.write(self._sink.getvalue())
        super().flush()

    def _divide(self) -> None:
        """Only the last table can hold the end of a row group, since those before it fell short of one."""
        *earlier, last = self._held
        if last.resumes:
            earlier, last = [], Table.joined(self._held)
        ends: Any = sum(lengths_of(one.ends).astype("int64") * one.kind.size + 4 for one in last.columns.values())
        ends, start, done = ends.cumsum() + self._size - ends.sum(), 0, 0
        while (stop := int(ends.searchsorted(done + _ROW_GROUP_SIZE)) + 1) <= last.size:
            self._submit(*earlier, last.take(slice(start, stop)))
            earlier, start, done = [], stop, int(ends[stop - 1])
        self._held = earlier + [last.take(slice(start, None))] * (start < last.size)
        self._size = int(ends[-1]) - done

    def _submit(self, *tables: Table) -> None:
        if not self._types:
            self._open(Table.joined(tables))
        previous = self._unfinished[-1] if self._unfinished else None
        self._unfinished.append(self._background.submit(self._row_group, tables, previous))
        while self._unfinished and (self._unfinished[0].is_done or len(self._unfinished) > self._background.backlog):
            self._out.write(self._unfinished.popleft().result())

    def _open(self, first: Table) -> None:
        """A kept field gets the type that it has in the file's first row group."""
        import pyarrow.parquet

        self._types = {name: _storable(_array(name, column).type) for name, column in first.columns.items()}
        # For ids, a dictionary and statistics nearly triple the time of writing, and save 8% of the size.
        fields = [name for name, column in first.columns.items() if column.kind is Kind.JSON]
        self._file = pyarrow.parquet.ParquetWriter(
            self._sink,
            pyarrow.schema(self._types),
            use_dictionary=fields,
            write_statistics=fields,
            write_page_checksum=True,
        )

    def _row_group(self, tables: Sequence[Table], previous: Pending[bytes] | None) -> bytes:
        """Groups are made side by side, and then take turns at the file."""
        import pyarrow

        table = Table.joined(tables)
        arrays = {name: _array(name, column, self._types[name]) for name, column in table.columns.items()}
        if previous:
            previous.result()
        assert self._file
        if table.size:
            self._file.write_table(pyarrow.Table.from_arrays([*arrays.values()], [*arrays]), table.size)
        data = self._sink.getvalue()
        self._sink.seek(0)
        self._sink.truncate()
        return data


def _array(name: str, column: Column, type_: Any = None) -> Any:
    import numpy as np
    import pyarrow

    def integers(numbers: Any, is_valid: Any = None) -> Any:
        """`pyarrow.array` would import pandas where that is installed, which takes 0.3 s."""
        bits = None if is_valid is None else pyarrow.py_buffer(np.packbits(is_valid, bitorder="little"))
        return pyarrow.Array.from_buffers(pyarrow.int32(), len(numbers), [bits, pyarrow.py_buffer(numbers)])

    def lists(offsets: Any, values: Any) -> Any:
        return pyarrow.ListArray.from_arrays(integers(offsets.astype(np.int32)), values)

    if column.kind is Kind.JSON:
        return _typed(name, orjson.loads(b"[%b]" % json_rows([(b"", column)], b",")[:-1]), type_)
    offsets = np.frombuffer(bytes(4) + column.ends, np.uint32)
    if column.kind is Kind.STRINGS:
        marks = np.flatnonzero(np.frombuffer(column.data, np.uint8) == ord(STRING_END))
        ends = np.append(0, marks - np.arange(len(marks))).astype(np.int32)
        buffers = map(pyarrow.py_buffer, (ends, column.data.replace(STRING_END, b"")))
        return lists(marks.searchsorted(offsets), pyarrow.StringArray.from_buffers(len(marks), *buffers))
    numbers = np.frombuffer(column.data, np.int32)
    values = integers(numbers, numbers >= 0 if column.kind is Kind.OPTIONAL else None)
    return lists(offsets, lists(np.arange(0, len(numbers) + 1, 2), values) if column.kind is Kind.SPANS else values)


def _typed(name: str, values: list[Any], type_: Any) -> Any:
    """Arrow would silently drop a struct's new member, or a number's fraction, so the types are compared first."""
    import pyarrow

    try:
        array = pyarrow.array(values)
        if type_ is None or array.type == type_:
            return array
        schemas = [pyarrow.schema({name: one}) for one in (type_, array.type)]
        if pyarrow.unify_schemas(schemas, promote_options="permissive") == schemas[0]:
            return pyarrow.array(values, type_)
    except (pyarrow.ArrowException, OverflowError):
        pass
    raise InputError(f"the field {quote(name)} does not have one type, as Parquet needs; {_REMEDY}")


def _storable(type_: Any) -> Any:
    """What has been only null so far is taken to be text. Parquet has no struct without members."""
    import pyarrow

    if pyarrow.types.is_list(type_):
        return pyarrow.list_(_storable(type_.value_type))
    if pyarrow.types.is_struct(type_):
        return pyarrow.struct([(member.name, _storable(member.type)) for member in type_] or [("_", pyarrow.string())])
    return pyarrow.string() if pyarrow.types.is_null(type_) else type_


def _record_batches(source: Source, columns: list[str] | None, size: int) -> Iterator[Any]:
    """Read batches of about `size` bytes of ids."""
    require_pyarrow(source.name)
    from tokcli.corpus.readers.arrow import open_parquet, reporting_damage

    head, chunks = peek(decompressed(source.chunks(size), source.name, size), lambda head: len(head) >= 64)
    refuse_lfs_pointer(source.name, head)
    with seekable(source, head, chunks) as stream, reporting_damage(source.name, "Parquet", row := [0]):
        file = open_parquet(stream)
        if {IDS, PREFERENCE_IDS[0]} & {*file.schema_arrow.names} == {PREFERENCE_IDS[0]}:
            columns = columns and [*PREFERENCE_IDS]
        elif IDS not in file.schema_arrow.names:
            raise InputError(f'{source.name} has no column "{IDS}"; give a file of ids')
        for number in range(file.num_row_groups):
            group = file.metadata.row_group(number)
            values = max(group.column(at).num_values for at in range(group.num_columns))
            for batch in file.iter_batches(1 + group.num_rows * size // (4 * values + 1), [number], columns, False):
                yield batch
                row[0] += len(batch)


def _ids_and_ends(rows: Any, place: str) -> tuple[Any, bytes]:
    from pyarrow import types

    is_list = types.is_list(rows.type) or types.is_large_list(rows.type) or types.is_fixed_size_list(rows.type)
    if not (is_list and types.is_integer(rows.type.value_type)) or rows.null_count or rows.flatten().null_count:
        raise InputError(f'{place} do not all have a list of ids as "{IDS}"; mend them')
    return rows.flatten().to_numpy(), rows.value_lengths().to_numpy().cumsum().astype("uint32").tobytes()


FORMAT = Parquet()
