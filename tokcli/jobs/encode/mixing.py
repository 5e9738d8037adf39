"""The steps of a mixture, put together: on one machine here, and slice by slice in `cluster_mixing`."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import numpy as np

from tokcli.core.progress import Progress, no_progress
from tokcli.corpus.blocks import Totals
from tokcli.dataset.writer import DatasetWriter
from tokcli.execution.meter import Meter
from tokcli.execution.threads import map_on_threads
from tokcli.rows.mixing.intake import Checkpoints, Intake
from tokcli.rows.mixing.mixture import Mixture
from tokcli.rows.mixing.numbering import HELD_OUT, Numbering, RowBatch, SourceCounts, as_tables
from tokcli.rows.mixing.quotas import Copier, Log, entries_in, in_order, quotas_for
from tokcli.rows.mixing.sorter import Pile, Run, UnsortedRows, new_sorter
from tokcli.rows.table import PREFERENCE_IDS, TRAIN, Schema, Table
from tokcli.storage.files import store_of
from tokcli.storage.output import make_directories
from tokcli.storage.scratch import Scratch

Tables = Generator[Table, None, None]

_MOST_SORTING_THREADS = 8  # Each holds some tens of megabytes, and so many outrun a disk.


class Mixer(NamedTuple):
    """Takes a plan's tables through a mixture."""

    mixture: Mixture
    schemas: Sequence[Schema]
    may_cut: bool
    workers: int
    progress: Progress = no_progress

    def tables(
        self, encoded: Callable[[int], Tables], directory: str | None, resumed: DatasetWriter | None, job: Any
    ) -> Tables:
        """`encoded` skips so many blocks. With the writer of a `resumed` run, rows are kept for the job's next run."""
        mixture = self.mixture
        if mixture.is_head:
            yield from self._first_tokens(encoded(0))
            return
        with ExitStack() as files:
            checkpoints = None
            if resumed and not store_of(kept := resumed.target.slices_directory).is_remote:
                make_directories(kept)
                checkpoints = Checkpoints(kept, job, resumed.inputs)
            file = files.enter_context(Scratch(kept, "rows") if checkpoints else Scratch(directory))
            intake = Intake(mixture, self.schemas, file, self.workers, checkpoints=checkpoints)
            with closing(encoded(intake.blocks)) as tables:
                intake.take(tables)
            runs, counts = intake.runs, intake.counts
            if mixture.has_quotas:
                quotas = quotas_for(mixture, counts, intake.bands, lambda bands: [entries_in(intake.log, bands)])
                copier = Copier(quotas, [seen.tokens for seen in counts], [0] * len(counts), shuffles=mixture.shuffle)
                log, file = file, files.enter_context(Scratch(directory))
                runs = self.sorted_copies(intake.log, copier, file)
                log.close()
            yield Table.empty(totals_of_reading(intake.totals, counts))
            yield from self.in_key_order(Pile([(file, run) for run in runs], directory), None, mixture.max_tokens)

    def sorted_copies(self, log: Log, copier: Copier, file: Scratch) -> list[Run]:
        sorter, meter = new_sorter(file, self.workers), Meter(self.progress, "mixing", log.runs[-1].end)
        try:
            for batch in log.batches():
                for copies in copier.copies(batch):
                    if sorter.is_full:
                        sorter.flush()
                    sorter.add(copies)
                meter.advance(batch.entries.nbytes + len(batch.data))
            sorter.flush()
            sorter.wait()
        finally:
            sorter.stop()
        return sorter.runs

    def in_key_order(self, pile: Pile, bins: range | None, max_tokens: int | None) -> Tables:
        def sort(unsorted: UnsortedRows) -> tuple[RowBatch, list[Table]]:
            return (rows := unsorted.sorted()), as_tables(rows, self.schemas)

        left, meter = max_tokens, Meter(self.progress, "writing", int(pile.edges[-1, 1]))
        with closing(
            map_on_threads(lambda: sort, pile.places(bins), min(self.workers, _MOST_SORTING_THREADS))
        ) as found:
            for rows, tables in found:
                if left is not None:
                    own = [table for table in tables if table.split == TRAIN]
                    if (tokens := sum(table.tokens for table in own)) >= left:
                        tables[: len(own)] = self._within(rows.between(0, sum(table.size for table in own)), left)
                    left -= tokens
                yield from tables
                meter.advance(len(rows.data))

    def _first_tokens(self, encoded: Tables) -> Iterator[Table]:
        numbering, left = Numbering(self.mixture, self.schemas), self.mixture.max_tokens or 0
        with closing(encoded):
            for table in encoded:
                yield Table.empty(totals_of_reading(table.totals))
                if table.size:
                    yield from self._within(rows := in_order(numbering.add(table)), left)
                    if (left := left - int(_for_training(rows).sum())) <= 0:
                        return
        yield Table.empty(totals_of_reading(Totals(), numbering.counts))

    def _within(self, batch: RowBatch, tokens: int) -> list[Table]:
        """Return the rows up to so many tokens for training. A row that may not be cut is left out."""
        ends = _for_training(batch).cumsum()
        if tokens <= 0 or (last := int(ends.searchsorted(tokens))) == len(ends):
            return as_tables(batch, self.schemas) if tokens > 0 else []
        tables, (row,) = (as_tables(batch.between(*edges), self.schemas) for edges in ((0, last), (last, last + 1)))
        if (excess := int(ends[last]) - tokens) or row.continues:
            if not self.may_cut or PREFERENCE_IDS[0] in row.columns:
                return tables
            row = row.head(row.tokens - excess)
            row.totals.set_tokens(row.tokens)
        return [*tables, row]


def _for_training(batch: RowBatch) -> Any:
    return batch.entries["tokens"].astype(np.int64) * (batch.entries["key"] < np.uint64(HELD_OUT))


def totals_of_reading(read: Totals, counts: Sequence[SourceCounts] = ()) -> Totals:
    """Keep the bytes and the losses. A mixture's documents and tokens are counted as they are written."""
    totals = Totals(read.bytes_read)
    totals.losses, totals.whole_inputs = read.losses, [seen.tokens for seen in counts]
    for source, (_, text_bytes, _) in read.by_input.items():
        totals.count(source, 0, text_bytes, 0)
    return totals
