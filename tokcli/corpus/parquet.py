"""Parquet, through pyarrow: one column, a part of a row group at a time."""

import contextlib
import tempfile
from collections.abc import Iterator
from typing import IO, Any

from tokcli.corpus.batch import Batch
from tokcli.corpus.compression import decompressed
from tokcli.corpus.framing import Block
from tokcli.corpus.options import DEFAULT_FIELD, ReadOptions
from tokcli.corpus.records import BadRecordError, BatchBuilder, column_number, find_name, missing_field, select
from tokcli.corpus.sources import Source
from tokcli.errors import InputError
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
            column, field = _column(file.schema_arrow.names, options.field or DEFAULT_FIELD, source.name)
            for group in range(file.num_row_groups):
                stats = file.metadata.row_group(group)
                rows = min(_MAX_ROWS, 1 + stats.num_rows * options.block_size // max(stats.total_byte_size, 1))
                for part in file.iter_batches(rows, [group], [column], use_threads=False):
                    values = part.column(0)
                    # As bytes, since nothing stops a writer from putting any in a column of strings.
                    is_text = values.type in (pyarrow.string(), pyarrow.large_string())
                    for value in (values.cast(pyarrow.large_binary()) if is_text else values).to_pylist():
                        _add(builder, value, column, field, row := row + 1, source.name)
                    yield builder.finish(values.nbytes)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        problem = str(error).partition("\n")[0].rstrip(".")
        raise InputError(
            f"{source.name}: row {row + 1}: cannot read it as Parquet ({problem}); copy it again"
        ) from None


def _add(builder: BatchBuilder, value: Any, column: str, field: str, row: int, name: str) -> None:
    if isinstance(value, bytes):
        try:
            value = to_text(builder.mend(Block(name, row, 0, value)))
        except InputError:
            raise InputError(f"{name}: row {row}: the text is not UTF-8; use --errors replace, skip or bytes") from None
    try:
        builder.add(value if isinstance(value, str) and field == column else select({column: value}, field), row)
    except BadRecordError as error:
        builder.reject(error, row, None)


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
        with open(source.path, "rb") as stream:
            yield stream
        return
    with tempfile.TemporaryFile() as copy:
        copy.writelines(decompressed(source.chunks(size), source.name, size))
        yield copy
