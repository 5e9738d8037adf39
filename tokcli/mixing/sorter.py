"""Sorting more rows than memory holds.

A run is as many rows as fit in memory at once. Each run is sorted into bins by its keys' leading bits. A bin is then
read from all runs and sorted in memory, or, if it is too large for that, divided into finer bins in the same way.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokcli.corpus.blocks import Place, Stream, blocks_in
from tokcli.kernels.row_sort import sort_rows
from tokcli.mixing.rows import KEYED, PLACE_SHIFT, RowBatch
from tokcli.mixing.runs import Readable, Run, RunWriter, Writable, read_all
from tokcli.storage.scratch import Scratch

_BIN_BITS = 8
_LEAST_SORTED, _MOST_SORTED = 2 << 20, 12 << 20  # bytes that are sorted in memory at a time


class Bins(NamedTuple):
    """A key's bin is its bits from `shift` up, less `first`."""

    shift: int
    first: int
    size: int


# The training rows fill one half, and the held-out rows the other.
ALL_KEYS = Bins(63 - _BIN_BITS, 0, 2 << _BIN_BITS)


class UnsortedRows(NamedTuple):
    """All the rows of some range of keys, or a stretch of those with one key."""

    entries: list[bytes]
    datas: list[bytes]

    def sorted(self) -> RowBatch:
        entries, data = sort_rows(self.entries, self.datas, PLACE_SHIFT)
        return RowBatch(np.frombuffer(entries, KEYED), data)


def new_sorter(file: Writable, threads: int, bins: Bins = ALL_KEYS, *, is_checked: bool = False) -> RunWriter:
    return RunWriter(file, bins.size, partial(_into_bins, bins), threads, is_checked=is_checked)


def _into_bins(bins: Bins, all_entries: list[bytes], datas: list[bytes]) -> Sequence[bytes]:
    packed, data = sort_rows(all_entries, datas, bins.shift)
    entries, directory = np.frombuffer(packed, KEYED), np.zeros((bins.size + 1, 3), np.int64)
    least_keys = (np.arange(bins.size, dtype=np.uint64) + np.uint64(bins.first)) << np.uint64(bins.shift)
    firsts = np.append(np.ascontiguousarray(entries["key"]).searchsorted(least_keys), len(entries))
    filled = np.flatnonzero(np.diff(firsts))
    directory[:, 0] = firsts * KEYED.itemsize
    for column, name in ((1, "size"), (2, "tokens")):
        directory[filled + 1, column] = np.add.reduceat(entries[name], firsts[filled], dtype=np.int64)
    directory[:, 1:] = np.cumsum(directory[:, 1:], axis=0)
    return directory.tobytes(), packed, data


class Pile:
    """Runs whose bins are alike. Rows with the same key stay in the order of the runs."""

    def __init__(
        self, runs: Sequence[tuple[Readable, Run]], folder: str | None, edges: NDArray[np.int64] | None = None
    ) -> None:
        """Temporary files go in `folder`. `edges` say how much lies before each bin in all runs, if that is known."""
        self._runs, self._folder = runs, folder
        self.edges = reduce(np.add, (run.directory(file) for file, run in runs)) if edges is None else edges

    def places(self, bins: range | None = None) -> Iterator[Place]:
        """Yield places whose blocks, once each is sorted, are these bins' rows in order."""
        for group, size in self._groups(bins or range(len(self.edges) - 1)):
            yield self._read(group) if size <= _MOST_SORTED else Stream(self._divided(group))

    def write_as_one_run(self, file: Writable) -> Run:
        """Join each bin's rows, so that another machine can read them with one request."""
        run = Run.at(0, len(self.edges) - 1, *self.edges[-1, :2].tolist())
        file.write_at(0, self.edges.tobytes())
        entries_at, data_at = run.entries_at, run.data_at
        for number in np.flatnonzero(np.diff(self.edges[:, 0])).tolist():
            for batch in self._batches(range(number, number + 1)):
                file.write_at(entries_at, batch.entries.tobytes())
                file.write_at(data_at, batch.data)
                entries_at, data_at = entries_at + batch.entries.nbytes, data_at + len(batch.data)
        return run

    def _groups(self, bins: range) -> Iterator[tuple[range, int]]:
        """Small bins are sorted together."""
        sizes, first = (self.edges[:, 0] + self.edges[:, 1]).tolist(), bins.start
        for last in bins:
            size = sizes[last + 1] - sizes[first]
            if last + 1 == bins.stop or size >= _LEAST_SORTED or sizes[last + 2] - sizes[first] > _MOST_SORTED:
                if size:
                    yield range(first, last + 1), size
                first = last + 1

    def _read(self, bins: range) -> Iterator[UnsortedRows]:
        """This is a generator, so the worker that takes the place does the reading."""
        found = [(file, *run.ranges(file, bins)) for file, run in self._runs]
        entries = [read_all(file, where) for file, where, _ in found]
        yield UnsortedRows(entries, [read_all(file, where) for file, _, where in found])

    def _batches(self, bins: range) -> Iterable[RowBatch]:
        return (batch for file, run in self._runs for batch in run.batches(file, bins, KEYED))

    def _divided(self, bins: range) -> Iterator[UnsortedRows]:
        keys = (entries["key"] for file, run in self._runs for entries in run.entries(file, bins, KEYED))
        extremes = [int(extreme) for some in keys for extreme in (some.min(), some.max())]
        least, most = min(extremes), max(extremes)
        if least >> PLACE_SHIFT == most >> PLACE_SHIFT:  # This is one long document.
            yield from (UnsortedRows([batch.entries.tobytes()], [batch.data]) for batch in self._batches(bins))
            return
        shift = max((most - least).bit_length() - _BIN_BITS, PLACE_SHIFT)
        with Scratch(self._folder) as scratch:
            sorter = new_sorter(scratch, 1, Bins(shift, least >> shift, (most >> shift) - (least >> shift) + 1))
            for batch in self._batches(bins):
                if sorter.is_full:
                    sorter.flush()
                sorter.add(batch)
            sorter.flush()
            yield from blocks_in(Pile([(scratch, run) for run in sorter.runs], self._folder).places())
