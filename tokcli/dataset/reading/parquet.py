"""Rows of ids from Parquet."""

from collections.abc import Iterator
from typing import Any

import orjson

from tokcli.corpus.formats import require_pyarrow
from tokcli.corpus.members import seekable
from tokcli.corpus.sources import Source, refuse_lfs_pointer
from tokcli.dataset.reading.blocks import IdBlock
from tokcli.errors import InputError
from tokcli.storage.chunks import peek
from tokcli.storage.compression import decompressed

_COLUMN = "input_ids"


def _record_batches(source: Source, columns: list[str] | None, size: int) -> Iterator[Any]:
    """Read batches of about `size` bytes of ids."""
    require_pyarrow(source.name)
    from tokcli.corpus.readers.arrow import open_parquet, reporting_damage

    head, chunks = peek(decompressed(source.chunks(size), source.name, size), lambda head: len(head) >= 64)
    refuse_lfs_pointer(source.name, head)
    with seekable(source, head, chunks) as stream, reporting_damage(source.name, "Parquet", row := [0]):
        file = open_parquet(stream)
        if _COLUMN not in file.schema_arrow.names:
            raise InputError(f'{source.name} has no column "{_COLUMN}"; give a file of ids')
        for number in range(file.num_row_groups):
            group = file.metadata.row_group(number)
            values = max(group.column(at).num_values for at in range(group.num_columns))
            for batch in file.iter_batches(1 + group.num_rows * size // (4 * values + 1), [number], columns, False):
                yield batch
                row[0] += len(batch)


def parquet_records(source: Source, number: int, size: int) -> Iterator[IdBlock]:
    """Read every column, as JSON Lines."""
    for batch in _record_batches(source, None, size):
        data = b"".join(orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE) for row in batch.to_pylist())
        yield IdBlock(source.name, number, "jsonl", data=data)


def parquet_ids(source: Source, number: int, size: int) -> Iterator[IdBlock]:
    import numpy as np
    from pyarrow import types

    row = 1
    for batch in _record_batches(source, [_COLUMN], size):
        rows = batch.column(0)
        is_list = types.is_list(rows.type) or types.is_large_list(rows.type) or types.is_fixed_size_list(rows.type)
        if not (is_list and types.is_integer(rows.type.value_type)) or rows.null_count or rows.flatten().null_count:
            raise InputError(
                f'{source.name}: the rows from {row} on do not all have a list of ids as "{_COLUMN}"; mend them'
            )
        ids, ends = rows.flatten().to_numpy(), np.cumsum(rows.value_lengths().to_numpy()).astype(np.uint32)
        yield IdBlock(source.name, number, "parquet", ids.dtype.str, ids.tobytes(), 0, ends.tobytes(), line=row)
        row += len(rows)
