"""Writers for large outputs. The caller gives the bytes in order, and background threads do the work."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Protocol

from tokcli.storage.background import Background, Pending
from tokcli.storage.checksums import Bytes, Checksum
from tokcli.storage.compression import compress, compression_of
from tokcli.storage.local import PendingFile
from tokcli.storage.output import Write, is_stream, pending_file, require_file_name, sole_writer, stream_output, tag_of

_SYNC_STEP = 2 << 20
_MEMBER_SIZE = 2 << 20


class Writer(Protocol):
    """Takes the bytes of one output in order."""

    def write(self, data: Bytes) -> None: ...

    def flush(self) -> None:
        """Hand on all that is still held. Nothing is written after this."""


class StreamWriter:
    """Writes to a pipe or a device, which takes bytes only in order."""

    def __init__(self, write: Write) -> None:
        self._write = write

    def write(self, data: Bytes) -> None:
        self._write(data)

    def flush(self) -> None:
        pass


class FileWriter:
    """Gives each piece its position in a file. Background threads write it there, and add it to the checksum."""

    def __init__(self, file: PendingFile, background: Background, checksum: Checksum | None = None) -> None:
        self._file, self._background, self._checksum = file, background, checksum
        self._unfinished: deque[Pending[None]] = deque()
        self.size = 0

    def write(self, data: Bytes) -> None:
        if data:
            self._unfinished.append(self._background.submit(self._write_at, self.size, data))
            self.size += len(data)
        while self._unfinished and self._unfinished[0].is_done:
            self._unfinished.popleft().result()

    def flush(self) -> None:
        pass

    def wait(self) -> None:
        while self._unfinished:
            self._unfinished.popleft().result()

    def _write_at(self, offset: int, data: Bytes) -> None:
        self._file.write_at(offset, data)
        first, last = offset // _SYNC_STEP, (offset + len(data)) // _SYNC_STEP
        if first < last:
            self._file.begin_sync(first * _SYNC_STEP, last * _SYNC_STEP)
        if self._checksum:
            self._checksum.add(offset, data)


class WindowWriter:
    """Cuts the bytes into windows, which background threads transform, and hands the results on in order.

    Where a window ends depends only on the bytes, so the output is the same for any block size and thread count.
    """

    def __init__(self, inner: Writer, background: Background, size: int, transform: Callable[[bytes], bytes]) -> None:
        self._inner, self._background, self._size, self._transform = inner, background, size, transform
        self._held = bytearray()
        self._unfinished: deque[Pending[bytes]] = deque()
        self._is_empty = True

    def write(self, data: Bytes) -> None:
        self._held += data
        while len(self._held) >= self._size and (end := self._window_end(len(self._held) - len(data))):
            self._submit(end)

    def flush(self) -> None:
        if self._held or self._is_empty:
            self._submit(len(self._held))
        while self._unfinished:
            self._inner.write(self._unfinished.popleft().result())
        self._inner.write(self._ending())
        self._inner.flush()

    def _window_end(self, searched: int) -> int:
        """Return where the first window ends, or 0 if it goes on. No end lies before `searched`."""
        return self._size

    def _ending(self) -> bytes:
        return b""

    def _start(self, window: bytes) -> Pending[bytes]:
        return self._background.submit(self._transform, window)

    def _submit(self, end: int) -> None:
        self._unfinished.append(self._start(bytes(memoryview(self._held)[:end])))
        self._is_empty = False
        del self._held[:end]
        while self._unfinished and (self._unfinished[0].is_done or len(self._unfinished) > self._background.backlog):
            self._inner.write(self._unfinished.popleft().result())


def compressed_by_suffix(name: str, writer: Writer, background: Background) -> Writer:
    kind = compression_of(name)
    return WindowWriter(writer, background, _MEMBER_SIZE, lambda data: compress(data, kind)) if kind else writer


@contextlib.contextmanager
def large_output(
    name: str, background: Background, *, syncs: bool, before_publishing: Callable[[], None]
) -> Iterator[Writer]:
    """Yield a writer, which the caller flushes. A file takes its name only if the block ends without an error."""
    if is_stream(name):
        with stream_output(name) as write:
            yield compressed_by_suffix(name, StreamWriter(write), background)
        return
    require_file_name(name)
    with sole_writer(name) as require_lock:
        file = pending_file(name, tag_of(name), syncs=syncs)
        try:
            yield compressed_by_suffix(name, writer := FileWriter(file, background), background)
            writer.wait()
            require_lock()
            before_publishing()
            file.publish()
        finally:
            background.stop()
            file.discard()
