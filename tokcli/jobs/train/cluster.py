"""Counting words on a Ray cluster."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tokcli.core.progress import no_progress
from tokcli.corpus.blocks import Totals
from tokcli.corpus.checksums import InputChecksums
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.slices import Share, documents_of
from tokcli.execution.ray_cluster import connected
from tokcli.execution.task import Task
from tokcli.jobs.cluster import NodeCheck, bytes_of, plan_slices, require_visible, sample_of
from tokcli.jobs.train.counts import Counts
from tokcli.jobs.train.training import Training, WeightedSource
from tokcli.training.counting import WordRules


class CountedSlice(NamedTuple):
    """The block that a Ray task gets."""

    shares: list[Share]
    weights: list[float]
    hashes: bool  # its files, for the record of a trained directory


Entries = list[tuple[int, dict[str, Any]]]  # Each has a file's number, and the size and checksum of a part of it.
_Counted = tuple[tuple[Totals, Entries], bytes]


class _SliceTask(Task[_Counted]):
    """Counts a slice, or combines the tables of several."""

    def __init__(self, rules: WordRules, options: ReadOptions, threads: int) -> None:
        self._rules, self._options, self._threads = rules, options, threads

    def new_worker(self) -> Callable[[CountedSlice | tuple[bytes, ...]], _Counted]:
        return self._count

    def _count(self, block: CountedSlice | tuple[bytes, ...]) -> _Counted:
        counts, totals = Counts(self._rules, None, self._threads, no_progress), Totals()
        entries: Entries = []
        if isinstance(block, CountedSlice):
            require_visible(block.shares)
            finder = counts.boundary_finder(self._options)
            opened = (documents_of(share, self._options, finder) for share in block.shares)
            found = {at: source for at, source in enumerate(opened) if source}
            inputs = InputChecksums(list(found.values()))
            sources = inputs.sources if block.hashes else inputs.originals
            totals = counts.add_weighted(
                list(zip(sources, (block.weights[at] for at in found), strict=True)), self._options
            )
            if block.hashes:
                entries = list(zip((block.shares[at].file for at in found), inputs.entries(), strict=True))
            totals.losses.fix_places()
        else:
            for table in block:
                counts.add_packed(*pickle.loads(table))
        return (totals, entries), pickle.dumps((counts.counter.table.packed(False), counts.amounts))


def count_on_cluster(
    address: str, training: Training, weighted: Sequence[WeightedSource], options: ReadOptions
) -> Totals:
    counts, record, threads = training.portable_counts(), training.record, training.settings.jobs or 1
    slices = plan_slices([one.source for one in weighted])
    total, done, results = sum(map(bytes_of, slices)), 0, dict[int, tuple[Totals, Entries]]()

    def on_done(number: int, found: tuple[Totals, Entries]) -> None:
        nonlocal done
        results[number] = found
        training.progress("counting", done := done + bytes_of(slices[number]), total)

    blocks = [
        CountedSlice(shares, [weighted[share.file].weight for share in shares], record.hashes_files)
        for shares in slices
    ]
    with connected(address, threads) as executor:
        executor.check_nodes(NodeCheck(None), sample_of(slices))
        table = executor.reduce(_SliceTask(counts.rules, options, threads), blocks, on_done)
    counts.add_packed(*pickle.loads(table))
    totals = Totals()
    for _, (found, entries) in sorted(results.items()):
        totals.add(found)
        for file, entry in entries:
            record.add_file(weighted[file].source, entry, options, weighted[file].described())
    return totals
