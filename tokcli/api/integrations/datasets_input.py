"""A dataset of the `datasets` library as a job's input. It goes through a temporary Arrow file.

Its own cache files would not do: they know nothing of a `select`, a shuffle or a transform.
"""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

from tokcli.core.errors import InputError, UsageError
from tokcli.corpus.sources import COPY_OF_DATASET
from tokcli.storage import files
from tokcli.storage.local import reporting_failure

_ROWS_AT_ONCE = 1000


def is_dataset(value: object) -> bool:
    return any(kind.__module__.partition(".")[0] == "datasets" for kind in type(value).__mro__)


@contextlib.contextmanager
def as_file(dataset: Any) -> Iterator[str]:
    import pyarrow.ipc

    if isinstance(dataset, Mapping):
        raise UsageError(f'this dataset has the splits {", ".join(dataset)}; choose one, as in dataset["train"]')
    is_transformed = getattr(dataset, "format", {}).get("type") == "custom"
    batches = (dataset if is_transformed else dataset.with_format("arrow")).iter(_ROWS_AT_ONCE)
    tables = map(pyarrow.table, batches)
    if (first := next(tables, None)) is None:
        raise InputError("the dataset has no rows; check how it was made")
    with files.temporary_directory() as directory:
        path = os.path.join(directory, COPY_OF_DATASET)
        with reporting_failure(path), pyarrow.ipc.new_stream(path, first.schema) as writer:
            writer.write_table(first)
            for table in tables:
                writer.write_table(table.cast(first.schema))
        yield path
