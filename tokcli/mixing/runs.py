"""A run is some megabytes of rows in a file, divided into bins that can be read by themselves.

It is a directory, then the rows' entries, then their data. The directory has three numbers for the start of each bin,
and for the end of the last: the bytes of entries before it, the bytes of data, and the tokens.
"""

import struct
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tokcli.errors import OutputError
from tokcli.mixing.rows import RowBatch
from tokcli.storage.background import Pending, in_background
from tokcli.storage.checksums import Bytes, new_hash

RUN_SIZE = 16 << 20

_EDGE = struct.Struct("=3Q")
_PIECE_SIZE = 4 << 20
_MOST_UNFINISHED = 4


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
        where, step = self.ranges(file, bins)[0], _PIECE_SIZE // kind.itemsize * kind.itemsize
        return (np.frombuffer(read_all(file, where[at : at + step]), kind) for at in range(0, len(where), step))

    def batches(self, file: Readable, bins: range, kind: np.dtype[Any]) -> Iterator[RowBatch]:
        """Read the rows of some bins, a few megabytes at a time."""
        offset = self.ranges(file, bins)[1].start
        for entries in self.entries(file, bins, kind):
            ends, start = np.cumsum(entries["size"], dtype=np.int64) + offset, 0
            while start < len(entries):
                stop = max(int(ends.searchsorted(offset + _PIECE_SIZE, "right")), start + 1)
                yield RowBatch(entries[start:stop], read_all(file, range(offset, int(ends[stop - 1]))))
                start, offset = stop, int(ends[stop - 1])


def read_all(file: Readable, where: range) -> bytes:
    data = file.read(where.start, where.stop) if where else b""
    if len(data) != len(where):
        raise OutputError("a temporary file has been cut short; run the command again")
    return data


def checksum_of(file: Readable, start: int, end: int) -> str:
    state = new_hash("xxh3")
    for at in range(start, end, _PIECE_SIZE):
        state.update(file.read(at, min(at + _PIECE_SIZE, end)))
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
        return self._size >= RUN_SIZE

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
