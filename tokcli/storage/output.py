"""A job's outputs: files that appear whole or not at all, streams, and the locks that keep other runs away.

The caller gives the bytes of a large output in order, and background threads do the work.
"""

import contextlib
import io
import os
import re
import select
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import NamedTuple, Protocol

from tokcli.core.background import Background, Pending
from tokcli.core.errors import OutputError, stop_if_strict
from tokcli.storage import files
from tokcli.storage.checksums import Bytes, Checksum
from tokcli.storage.compression import compress, compression_of
from tokcli.storage.files import StrPath, store_of
from tokcli.storage.local import PendingFile, reporting_failure, resolved

STDOUT = "-"
Write = Callable[[Bytes], None]

_STDOUT_NAMES = (STDOUT, "/dev/stdout")  # Windows has no such file, and a socket cannot be opened through it.
_LONGEST_NAME = 240  # bytes
_SYNC_STEP, _STEPS_CACHED = 2 << 20, 48
_MEMBER_SIZE = 2 << 20


class _Reservations(NamedTuple):
    """The locks that the running job holds until it ends, and their paths."""

    locks: contextlib.ExitStack
    paths: set[str]


_reservations: ContextVar[_Reservations | None] = ContextVar("reservations", default=None)


def _tag_of(name: str) -> str:
    """Return the tag for a file's sole writer, whose hidden file so replaces any that a killed run has left."""
    return f"{zlib.crc32(os.fsencode(os.path.basename(resolved(name)))):08x}-file"


def pending_file(name: str, tag: str | None = None, *, syncs: bool = True) -> PendingFile:
    require_file_name(name)
    return store_of(name).pending_file(name, tag, syncs=syncs)


@contextlib.contextmanager
def atomic_output(path: StrPath) -> Iterator[Write]:
    """Yield a write function for a small output. The file takes its name only if the block ends without an error.

    A suffix such as .gz compresses it. Devices and pipes cannot be renamed over, so they are written in place.
    """
    name, pieces = os.fspath(path), list[Bytes]()
    require_file_name(name)
    held = _reservations.get()
    is_sole = held and not held.paths.isdisjoint(map(os.path.abspath, (name, os.path.dirname(name))))
    file = None if is_stream(name) else pending_file(name, _tag_of(name) if is_sole else None)
    try:
        yield pieces.append
        data, kind = b"".join(pieces), compression_of(name)
        data = compress(data, kind) if kind else data
        if file:
            file.write_at(0, data)
            file.publish()
        else:
            stop_if_strict()
            with stream_output(name) as write:
                write(data)
    finally:
        if file:
            file.discard()


@contextlib.contextmanager
def stream_output(name: str, *, escapes: bool = True) -> Iterator[Write]:
    """Yield a write function for stdout, a pipe or a device. With `escapes`, text cannot drive a terminal."""
    shown = "<stdout>" if name in _STDOUT_NAMES else name
    with reporting_failure(shown):
        stream = io.FileIO(1, "wb", closefd=False) if name in _STDOUT_NAMES else io.FileIO(name, "ab")
    escapes = escapes and stream.isatty()

    def write(data: Bytes) -> None:
        rest = memoryview(_escaped(data) if escapes else data)
        with reporting_failure(shown):
            while rest:
                written = stream.write(rest)
                if written is None:  # a non-blocking pipe is full
                    select.select([], [stream], [])
                rest = rest[written:]

    with stream:
        yield write


def _escaped(data: Bytes) -> bytes:
    controls = rb"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]|\r(?!\n)|\xc2[\x80-\x9f]"
    return re.sub(controls, lambda match: b"\\x%02x" % match[0][-1], data)


def append(path: str, data: bytes, *, syncs: bool) -> None:
    store_of(path).append(path, data, syncs=syncs)


def remove(path: str) -> None:
    store_of(path).remove(path)


def remove_directory(path: str, *, only_if_empty: bool = False) -> None:
    store_of(path).remove_directory(path, only_if_empty=only_if_empty)


def make_directories(path: str) -> None:
    store_of(path).make_directories(path)


def remove_partial_files(directory: str, tag: str, *, but: frozenset[str] = frozenset()) -> None:
    with reporting_failure(directory):
        names = files.list_directory(directory)
    for name in names:
        if name.startswith(f".tokcli-{tag}") and name.endswith(".partial") and name not in but:
            remove(os.path.join(directory, name))


def names_directory(path: str) -> bool:
    return path.endswith(("/", os.sep)) or files.is_directory(path)


def is_stream(name: str) -> bool:
    if name in (*_STDOUT_NAMES, "/dev/stderr") or name.startswith("/dev/fd/"):
        return True  # even where the shell has pointed them at a regular file
    return os.path.exists(name) and not os.path.isfile(name) and not os.path.isdir(name)


def require_file_name(name: str) -> None:
    if names_directory(name):
        raise OutputError(f"cannot write {name}: it is a directory; name a file")


def check_writable(path: str, *, makes_directories: bool = False) -> None:
    """Find out before the work whether its result can be written, and reserve its place if a job is running."""
    if is_stream(path) and not makes_directories:
        return
    store_of(path).try_writing(path, is_directory=makes_directories)
    if (held := _reservations.get()) and os.path.abspath(path) not in held.paths:
        held.locks.enter_context(sole_writer(path, is_directory=makes_directories))
        held.paths.add(os.path.abspath(path))


@contextlib.contextmanager
def reserving_outputs() -> Iterator[None]:
    """Keep other runs from each output that `check_writable` passes in this block, until the block ends."""
    with contextlib.ExitStack() as locks:
        locks.callback(_reservations.reset, _reservations.set(_Reservations(locks, set())))
        yield


@contextlib.contextmanager
def sole_writer(path: str, *, is_directory: bool = False) -> Iterator[Callable[[], None]]:
    """Hold the lock that a dataset at this path would have. A new directory stays only if it is used."""
    store, made, directory = store_of(path), [], os.path.abspath(path)
    while is_directory and not store.is_remote and not store.exists(directory):
        made.append(directory)
        directory = os.path.dirname(directory)
    try:
        if made:
            store.make_directories(path)
        with store.locked(os.path.join(path, ".lock") if is_directory else _lock_beside(path), path) as require_held:
            yield require_held
    finally:
        for directory in made:
            store.remove_directory(directory, only_if_empty=True)


def _lock_beside(path: str) -> str:
    directory, name = os.path.split(resolved(path))
    return os.path.join(directory, f".{name if len(os.fsencode(name)) < _LONGEST_NAME else _tag_of(path)}.lock")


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

    def __init__(
        self,
        file: PendingFile,
        background: Background,
        checksum: Checksum | None = None,
        *,
        is_read_again: bool = False,
    ) -> None:
        self._file, self._background, self._checksum = file, background, checksum
        self._is_read_again = is_read_again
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
            # Asked again, the system drops the pages that the disk has by now. They are quicker to reuse than others.
            start = first if self._is_read_again else max(first - _STEPS_CACHED, 0)
            self._file.begin_sync(start * _SYNC_STEP, last * _SYNC_STEP)
        if self._checksum:
            self._checksum.add(offset, data)


class _CompressingWriter:
    """Cuts the bytes into members, which background threads compress, and hands those on in order.

    All members but the last have one size, so the output is the same for any block size and thread count.
    """

    def __init__(self, inner: Writer, background: Background, kind: str) -> None:
        self._inner, self._background, self._kind = inner, background, kind
        self._held = bytearray()
        self._unfinished: deque[Pending[bytes]] = deque()
        self._is_empty = True

    def write(self, data: Bytes) -> None:
        self._held += data
        while len(self._held) >= _MEMBER_SIZE:
            self._submit()

    def flush(self) -> None:
        if self._held or self._is_empty:
            self._submit()
        while self._unfinished:
            self._inner.write(self._unfinished.popleft().result())
        self._inner.flush()

    def _submit(self) -> None:
        member, self._is_empty = bytes(memoryview(self._held)[:_MEMBER_SIZE]), False
        del self._held[:_MEMBER_SIZE]
        self._unfinished.append(self._background.submit(compress, member, self._kind))
        while self._unfinished and (self._unfinished[0].is_done or len(self._unfinished) > self._background.backlog):
            self._inner.write(self._unfinished.popleft().result())


def compressed_by_suffix(name: str, writer: Writer, background: Background) -> Writer:
    kind = compression_of(name)
    return _CompressingWriter(writer, background, kind) if kind else writer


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
        file = pending_file(name, _tag_of(name), syncs=syncs)
        try:
            yield compressed_by_suffix(name, writer := FileWriter(file, background), background)
            writer.wait()
            require_lock()
            before_publishing()
            file.publish()
        finally:
            background.stop()
            file.discard()
