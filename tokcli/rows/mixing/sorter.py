"""Sorting more rows than memory holds.

A run is as many rows as fit in memory at once. Each run is sorted into bins by its keys' leading bits. A bin is then
read from all runs and sorted in memory, or, if it is too large for that, divided into finer bins in the same way.

In a file, a run's bins can be read by themselves. It is a directory, then the rows' entries, then their data. The
directory has three numbers for the start of each bin, and for the end of the last: the bytes of entries before it, the
bytes of data, and the tokens.
"""

import struct
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tokcli.core.background import Pending, in_background
from tokcli.core.errors import OutputError
from tokcli.core.limits import LIMITS
from tokcli.corpus.blocks import Place, Stream, blocks_in
from tokcli.engine.kernels.blocks import sort_rows
from tokcli.rows.mixing.numbering import KEYED, PLACE_SHIFT, RowBatch
from tokcli.storage.checksums import Bytes, new_hash
from tokcli.storage.scratch import Scratch

_EDGE = struct.Struct("=3Q")
_MOST_UNFINISHED = 4

_BIN_BITS = 8


class Readable(Protocol):
    """A file that can be read at any position."""

    def read(self, start: int, end: int) -> bytes: ...


class Writable(Readable, Protocol):
    """A file that can be read and written at any position."""

    def write_at(self, offset: int, data: Bytes) -> None: ...


class Run(NamedTuple):
    """The offsets at which a run's three parts start in its file, and at which it ends."""

    directory_at: int
    entries_at: int
    data_at: int
    end: int

    @classmethod
    def at(cls, offset: int, bins: int, entries_size: int, data_size: int) -> "Run":
        entries_at = offset + (bins + 1) * _EDGE.size
        return cls(offset, entries_at, entries_at + entries_size, entries_at + entries_size + data_size)

    def directory(self, file: Readable) -> NDArray[np.int64]:
        return np.frombuffer(file.read(self.directory_at, self.entries_at), np.int64).reshape(-1, 3)

    def ranges(self, file: Readable, bins: range) -> tuple[range, range]:
        """Return where in the file these bins' entries are, and their data."""
        edges = file.read(self.directory_at + bins.start * _EDGE.size, self.directory_at + (bins.stop + 1) * _EDGE.size)
        first, last = _EDGE.unpack_from(edges), _EDGE.unpack_from(edges, len(bins) * _EDGE.size)
        entries = range(self.entries_at + first[0], self.entries_at + last[0])
        return entries, range(self.data_at + first[1], self.data_at + last[1])

    def entries(self, file: Readable, bins: range, kind: np.dtype[Any]) -> Iterator[NDArray[Any]]:
        where, step = self.ranges(file, bins)[0], LIMITS.run_piece // kind.itemsize * kind.itemsize
        return (np.frombuffer(read_all(file, where[at : at + step]), kind) for at in range(0, len(where), step))

    def batches(self, file: Readable, bins: range, kind: np.dtype[Any]) -> Iterator[RowBatch]:
        """Read the rows of some bins, a few megabytes at a time."""
        offset = self.ranges(file, bins)[1].start
        for entries in self.entries(file, bins, kind):
            ends, start = np.cumsum(entries["size"], dtype=np.int64) + offset, 0
            while start < len(entries):
                stop = max(int(ends.searchsorted(offset + LIMITS.run_piece, "right")), start + 1)
                yield RowBatch(entries[start:stop], read_all(file, range(offset, int(ends[stop - 1]))))
                start, offset = stop, int(ends[stop - 1])


def read_all(file: Readable, where: range) -> bytes:
    data = file.read(where.start, where.stop) if where else b""
    if len(data) != len(where):
        raise OutputError("a temporary file has been cut short; run the command again")
    return data


def checksum_of(file: Readable, start: int, end: int) -> str:
    state = new_hash("xxh3")
    for at in range(start, end, LIMITS.run_piece):
        state.update(file.read(at, min(at + LIMITS.run_piece, end)))
    return str(state.hexdigest())


# It makes a run's directory, entries and data of the batches' entries and data.
Arrange = Callable[[list[bytes], list[bytes]], Sequence[bytes]]


class RunWriter:
    """Collects rows, and has other threads arrange and write them, a run at a time."""

    def __init__(self, file: Writable, bins: int, arrange: Arrange, threads: int, *, is_checked: bool = False) -> None:
        self.file, self._bins, self._arrange, self._is_checked = file, bins, arrange, is_checked
        self._most_unfinished = min(threads // 2, _MOST_UNFINISHED)
        self._entries, self._datas, self._size = list[bytes](), list[bytes](), 0
        self._unfinished: deque[tuple[Pending[str], Callable[[str], None] | None]] = deque()
        self.runs: list[Run] = []

    @property
    def is_full(self) -> bool:
        return self._size >= LIMITS.run

    def add(self, batch: RowBatch) -> None:
        self._entries.append(batch.entries.tobytes())
        self._datas.append(batch.data)
        self._size += batch.entries.nbytes + len(batch.data) + 128

    def flush(self, on_written: Callable[[str], None] | None = None) -> None:
        """Start on a run. A later call gives its checksum to `on_written`, on this thread and in order."""
        entries, datas, self._entries, self._datas, self._size = self._entries, self._datas, [], [], 0
        self.wait(max(self._most_unfinished - 1, 0))
        run = Run.at(self.runs[-1].end if self.runs else 0, self._bins, sum(map(len, entries)), sum(map(len, datas)))
        self.runs.append(run)
        self._unfinished.append((in_background(self._write, run, entries, datas), on_written))
        self.wait(self._most_unfinished)

    def wait(self, but: int = 0) -> None:
        while self._unfinished and (len(self._unfinished) > but or self._unfinished[0][0].is_done):
            pending, on_written = self._unfinished.popleft()
            checksum = pending.result()
            if on_written:
                on_written(checksum)

    def stop(self) -> None:
        """Wait for the threads after a failure, so that the file can be closed."""
        while self._unfinished:
            self._unfinished.popleft()[0].wait()

    def _write(self, run: Run, entries: list[bytes], datas: list[bytes]) -> str:
        parts, offset = self._arrange(entries, datas), run.directory_at
        entries.clear()
        datas.clear()
        state = new_hash("xxh3") if self._is_checked else None
        for part in parts:
            self.file.write_at(offset, part)
            offset += len(part)
            if state:
                state.update(part)
        return str(state.hexdigest()) if state else ""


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
            yield self._read(group) if size <= LIMITS.most_sorted else Stream(self._divided(group))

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
            if (
                last + 1 == bins.stop
                or size >= LIMITS.least_sorted
                or sizes[last + 2] - sizes[first] > LIMITS.most_sorted
            ):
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
