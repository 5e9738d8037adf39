"""Fetching the ranges of an object before they are read, several at a time, so that latency costs little."""

import io
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tokcli.storage.background import Pending, in_background

# It returns a range in parts. Joining them on each fetching thread would leave megabytes in each of malloc's arenas.
Fetch = Callable[[int, int], list[bytes]]

_PIECE_SIZE = 4 << 20
_FIRST_DEPTH, _MOST_DEPTH = 2, 8  # pieces on their way, for one range that is being read
_LEAST_FETCH = 1 << 16


class Download:
    """One range, which is read about in order. It fetches further ahead each time that its reader has had to wait."""

    def __init__(self, fetch: Fetch, start: int, end: int) -> None:
        self._fetch, self.start, self.end = fetch, start, end
        self._pieces: dict[int, Pending[list[bytes]]] = {}  # by their starts
        self._depth = _FIRST_DEPTH

    def begin(self, at: int | None = None) -> int:
        """Start fetching, and return the number of bytes that are held or on their way."""
        at = self.start if at is None else at
        stop = min(at + self._depth * _PIECE_SIZE, self.end)
        for start in range(at, stop, _PIECE_SIZE):
            if start not in self._pieces:
                self._pieces[start] = in_background(self._fetch, start, min(start + _PIECE_SIZE, self.end))
        return stop - at

    def read(self, start: int, end: int) -> bytes:
        first, parts = start - (start - self.start) % _PIECE_SIZE, []
        # One piece stays behind the reader, since the first page of a Parquet column is read twice.
        self._pieces = {at: piece for at, piece in self._pieces.items() if at >= first - _PIECE_SIZE}
        for at in range(first, min(end, self.end), _PIECE_SIZE):
            self.begin(at)
            if not self._pieces[at].is_done and self._depth < _MOST_DEPTH:
                self._depth += 1
            offset = at
            for part in self._pieces[at].result():
                if start < offset + len(part) and offset < end:
                    parts.append(memoryview(part)[max(start - offset, 0) : end - offset])
                offset += len(part)
        return b"".join(parts)

    def chunks(self, size: int) -> Iterator[bytes]:
        for at in range(self.start, self.end, size):
            yield self.read(at, at + size)
        self.drop()

    def drop(self) -> None:
        self._pieces = {}


class RemoteStream(io.RawIOBase):
    """An object as a file that a library can seek in. It reads ahead in the given ranges, and in sequential reads."""

    def __init__(self, fetch: Fetch, size: int, downloads: Sequence[Download] = ()) -> None:
        self._fetch, self._size, self._downloads = fetch, size, downloads
        self._other, self._at = Download(fetch, 0, 0), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(offset + (0, self._at, self._size)[whence], 0)
        return self._at

    def read(self, size: int = -1) -> bytes:
        end, parts = self._size if size < 0 else min(self._at + size, self._size), []
        while self._at < end:
            download = self._download_at(end)
            parts.append(download.read(self._at, min(end, download.end)))
            self._at += len(parts[-1])
        return b"".join(parts)

    def close(self) -> None:
        for download in (*self._downloads, self._other):
            download.drop()
        super().close()

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _download_at(self, end: int) -> Download:
        for download in (*self._downloads, self._other):
            if download.start <= self._at < download.end:
                return download
        last = self._other
        size = 4 * (last.end - last.start) if last.end == self._at else 0
        self._other = Download(self._fetch, self._at, min(max(end, self._at + max(size, _LEAST_FETCH)), self._size))
        return self._other
