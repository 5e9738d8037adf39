"""The checksum of a file whose pieces are read or written by many threads, in any order."""

import heapq
import threading
from collections.abc import Callable
from itertools import count
from typing import Any

import xxhash

from tokcli.core.background import Background
from tokcli.engine.kernels.blocks import count_lines
from tokcli.storage.files import open_binary

# The algorithms by the name that a user gives, with the key that a manifest stores each under.
CHECKSUM_KEYS = {"sha256": "sha256", "xxh3": "xxh3_128"}

Bytes = bytes | memoryview

_MOST_HELD = 8 << 20


def new_hash(algorithm: str) -> Any:
    if algorithm == "xxh3":
        return xxhash.xxh3_128()
    import hashlib

    return hashlib.sha256()


def sha256_of(data: bytes) -> str:
    """OpenSSL takes 3 ms to load, which a short run need not pay."""
    state = new_hash("sha256")
    state.update(data)
    return str(state.hexdigest())


def hash_of_file(path: str, algorithm: str) -> str:
    state = new_hash(algorithm)
    with open_binary(path) as stream:
        while chunk := stream.read(1 << 20):
            state.update(chunk)
    return str(state.hexdigest())


class Checksum:
    """Whichever thread brings the next piece hashes it, and any that are waiting after it. No thread waits for another.

    Given `read`, pieces that would wait too long are dropped and read again. The hash can then fall behind the work
    without holding memory, so that the hashes of several files run at once.
    """

    __slots__ = (
        "_adding",
        "_background",
        "_hash",
        "_hashing",
        "_held",
        "_numbers",
        "_read",
        "_waiting",
        "lines",
        "size",
    )

    def __init__(
        self, algorithm: str, read: Callable[[int, int], bytes] | None = None, background: Background | None = None
    ) -> None:
        """With `background`, the threads that add pieces leave the hashing to it."""
        self._hash, self._read, self._background = new_hash(algorithm), read, background
        self._waiting: list[tuple[int, int, int, Bytes | None]] = []  # a heap of start, number, end and data
        self._numbers = count()
        self._adding, self._hashing = threading.Lock(), threading.Lock()
        self._held = 0
        self.lines: int | None = None  # Set to 0, it counts the line ends in what has been hashed.
        self.size = 0  # how much has been hashed

    def add(self, offset: int, data: Bytes) -> None:
        """Add the bytes at this offset. Those that have been added before are ignored."""
        with self._adding:
            is_kept = not self._read or self._held < _MOST_HELD
            self._held += len(data) * is_kept
            heapq.heappush(self._waiting, (offset, next(self._numbers), offset + len(data), data if is_kept else None))
        if not self._background:
            self._catch_up()
        elif offset <= self.size and not self._hashing.locked():
            self._background.submit(self._catch_up)

    def so_far(self) -> tuple[int, str]:
        """Return the size and the checksum of all that has been added with no gap before it."""
        with self._hashing:
            self._hash_waiting()
            return self.size, self._hash.hexdigest()

    def _catch_up(self) -> None:
        while self._has_next() and not self._hashing.locked():
            with self._hashing:
                self._hash_waiting()

    def _has_next(self) -> bool:
        with self._adding:
            return bool(self._waiting) and self._waiting[0][0] <= self.size

    def _hash_waiting(self) -> None:
        while self._waiting and self._has_next():
            with self._adding:
                start, _, end, data = heapq.heappop(self._waiting)
                self._held -= len(data or b"")
            if end > self.size:
                if data is None:
                    assert self._read
                    data = self._read(start, end)
                self._hash.update(memoryview(data)[self.size - start :])
                if self.lines is not None:
                    self.lines += count_lines(bytes(data[self.size - start :]))
                self.size = end


class InputChecksum:
    """The XXH3 checksum of an input, which costs next to nothing for a small file that is read in one piece."""

    __slots__ = ("_pieces", "_whole")

    _starting = threading.Lock()

    def __init__(self) -> None:
        self._pieces: Checksum | None = None
        self._whole: tuple[int, str] | None = None

    def add_whole(self, data: bytes) -> None:
        self._whole = len(data), xxhash.xxh3_128_hexdigest(data)

    def add(self, offset: int, data: Bytes) -> None:
        self._started().add(offset, data)

    def so_far(self) -> tuple[int, str]:
        return self._whole or self._started().so_far()

    def count_lines(self) -> None:
        self._started().lines = 0

    @property
    def lines(self) -> int | None:
        return self._started().lines

    def _started(self) -> Checksum:
        if not self._pieces:
            with self._starting:
                self._pieces = self._pieces or Checksum("xxh3")
        return self._pieces
