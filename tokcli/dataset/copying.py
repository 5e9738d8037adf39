"""Stored rows as tables for a writer, which is how datasets are converted and appended to."""

from collections.abc import Callable, Collection, Iterator
from contextlib import closing
from itertools import accumulate
from typing import Any

import orjson

from tokcli.core.errors import InputError
from tokcli.corpus.blocks import Totals
from tokcli.dataset.blocks import IdReader
from tokcli.dataset.formats.base import Format, IdBlock
from tokcli.dataset.reader import Dataset
from tokcli.dataset.target import Target
from tokcli.engine.kernels.blocks import pack, unpack
from tokcli.engine.kernels.rows import Column, Kind
from tokcli.execution.task import LocalExecutor, Task
from tokcli.rows.table import IDS, LABELS, LENGTHS, PREFERENCE, PREFERENCE_IDS, Schema, Table

# Pairs that were stored before 0.3 have their prompt apart.
_PAIR_IDS, _PAIR_COLUMNS = {"prompt_ids", *PREFERENCE_IDS}, {"prompt_ids": Kind.INTEGERS, **PREFERENCE}


def keeps_rows(old: Format, new: Format) -> bool:
    """Tell whether rows are copied as they are, with all their columns. If not, their documents' ids are."""
    return (old.holds_columns and new.holds_columns) or (old.is_text and old is new)


def copied(dataset: Dataset, shards: Collection[int], target: Target, jobs: int | None) -> Iterator[Table]:
    """Yield some shards as tables for the target's writer, with their splits and origins."""
    files = [dataset.files[at] for at in shards]
    if not keeps_rows(files[0].format, target.format):
        spell = target.format.speller(dataset.pipeline, target.contents.width)
        for _, table in dataset.tables(shards):
            yield spell(table._replace(columns={IDS: table.columns[IDS]}))
        return
    counted = (IDS, LABELS) if "target" in files[0].settings else (IDS,)
    task, numbers, done = _CopyTask(target.format, target.contents.columns, counted), list(shards), [0] * len(files)
    files = [file.checksummed(None) for file in files]
    places = IdReader(lambda file: 0, task.block_size, keeps_records=True).places(files)
    with closing(LocalExecutor(jobs).map(task, places)) as tables:
        for at, table, ends in tables:
            first, done[at] = done[at], done[at] + (unpack(ends)[-1] if ends else 0)
            origins = Column(Kind.SPANS, dataset.origins(numbers[at], first, done[at]).tobytes(), ends)
            yield table._replace(split=files[at].split, origins=origins)
    for file in files:
        file.check_checksums()


class _CopyTask(Task[tuple[int, Table, bytes]]):
    """Gives each block as a table, with its file's number and its rows' ends in documents. Lines stay as they are."""

    def __init__(self, format_: Format, columns: Schema, counted: tuple[str, ...]) -> None:
        self._format, self._columns, self._counted = format_, columns, counted

    def new_worker(self) -> Callable[[Any], tuple[int, Table, bytes]]:
        return lambda block: self._copy(block.parse())

    def _copy(self, block: IdBlock) -> tuple[int, Table, bytes]:
        lines = block.data.split(b"\n")[:-1]
        try:
            rows = list(map(orjson.loads, lines)) if block.format.holds_columns else []
            sizes = map(self._tokens, rows) if rows else (len(line.split()) for line in lines)
            table = Table({}, pack(accumulate(sizes)), Totals())
            ends = pack(accumulate([len(row.get(LENGTHS, [0])) for row in rows] or [1] * len(lines)))
            if self._format.is_text or not rows:
                return block.file, table.spelled_as(Kind.LINES, block.data), ends
            kinds = self._columns if IDS in rows[0] else _PAIR_COLUMNS
            columns = {
                name: Column.of_values(kinds.get(name, Kind.JSON), [row[name] for row in rows]) for name in rows[0]
            }
        except (ValueError, LookupError, TypeError, AttributeError):
            raise InputError(f"{block.name}: a line is not a row of ids; encode that slice again") from None
        return block.file, table._replace(columns=columns), ends

    def _tokens(self, row: dict[str, Any]) -> int:
        return sum(len(row[name]) for name in (self._counted if IDS in row else _PAIR_IDS & row.keys()))
