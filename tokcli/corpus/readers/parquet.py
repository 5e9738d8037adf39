"""Parquet, through pyarrow: only the columns that are needed, a part of a row group at a time."""

import contextlib
import tempfile
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import IO, Any

from tokcli.corpus.batch import Batch
from tokcli.corpus.framing import Block
from tokcli.corpus.options import DEFAULT_FIELD, ReadOptions
from tokcli.corpus.readers.records import (
    BadRecordError,
    BatchBuilder,
    column_number,
    documents_of,
    find_name,
    missing_field,
)
from tokcli.corpus.sources import Source
from tokcli.errors import InputError
from tokcli.storage.compression import decompressed
from tokcli.text.byte_alphabet import to_text

_MAX_ROWS = 8192


def require_pyarrow(name: str) -> None:
    try:
        import pyarrow.parquet  # noqa: F401
    except ImportError:
        raise InputError(f"{name}: reading Parquet needs pyarrow; run: pip install pyarrow") from None


def parquet_batches(source: Source, options: ReadOptions) -> Iterator[Batch]:
    import pyarrow
    import pyarrow.parquet

    builder = BatchBuilder(source.name, options.errors, "row")
    row = 0
    try:
        with _seekable(source, options.block_size) as stream:
            file = pyarrow.parquet.ParquetFile(stream, buffer_size=options.block_size, pre_buffer=False)
            columns, options = _columns(file.schema_arrow.names, options, source.name)
            for group in range(file.num_row_groups):
                stats = file.metadata.row_group(group)
                rows = min(_MAX_ROWS, 1 + stats.num_rows * options.block_size // max(stats.total_byte_size, 1))
                for part in file.iter_batches(rows, [group], columns, use_threads=False):
                    for values in zip(*(_values(part.column(name)) for name in columns), strict=True):
                        _add(builder, dict(zip(columns, values, strict=True)), options, row := row + 1, source.name)
                    yield builder.finish(part.nbytes)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        problem = str(error).partition("\n")[0].rstrip(".")
        raise InputError(
            f"{source.name}: row {row + 1}: cannot read it as Parquet ({problem}); copy it again"
        ) from None


def _values(column: Any) -> Any:
    """Text comes as bytes, since nothing stops a writer from putting any in a column of strings."""
    import pyarrow

    is_text = column.type in (pyarrow.string(), pyarrow.large_string())
    return (column.cast(pyarrow.large_binary()) if is_text else column).to_pylist()


def _add(builder: BatchBuilder, record: dict[str, Any], options: ReadOptions, row: int, name: str) -> None:
    try:
        for column, value in record.items():
            if isinstance(value, bytes):
                record[column] = to_text(builder.mend(Block(name, row, 0, value)))
    except InputError:
        raise InputError(f"{name}: row {row}: the text is not UTF-8; use --errors replace, skip or bytes") from None
    try:
        builder.add(documents_of(record, options), row)
    except BadRecordError as error:
        builder.reject(error, row, None)


def _columns(names: list[str], options: ReadOptions, source_name: str) -> tuple[list[str], ReadOptions]:
    """Those to read, and the options with fields that start with their names."""
    if options.whole_records:
        return names, replace(options, field=options.field and _column(names, options.field, source_name)[1])
    found = [_column(names, field or DEFAULT_FIELD, source_name) for field in options.fields]
    target = found[1][1] if options.target_field else None
    return list(dict(found)), replace(options, field=found[0][1], target_field=target)


def _column(names: list[str], field: str, source_name: str) -> tuple[str, str]:
    """The column to read, and the field as a path that starts with it."""
    if name := find_name(names, field):
        return name, name
    root, dot, rest = field.partition(".")
    number = column_number(root)
    if name := names[number - 1] if number and number <= len(names) else find_name(names, root):
        return name, name + dot + rest
    raise InputError(f"{source_name}: {missing_field(field, names)}")


@contextlib.contextmanager
def _seekable(source: Source, size: int) -> Iterator[IO[bytes]]:
    """Parquet's index is at its end, so a pipe or an archive goes through a temporary file."""
    if source.path and source.size is not None and not source.has_archive_suffix:
        if source.is_checksummed:
            deque(source.chunks(size), maxlen=0)
        with open(source.path, "rb") as stream:
            yield stream
        return
    with tempfile.TemporaryFile() as copy:
        copy.writelines(decompressed(source.chunks(size), source.name, size))
        yield copy
