"""Writing files so that a reader finds the old content or the whole new one, even after a power loss."""

import contextlib
import errno
import io
import os
import re
import stat
import threading
import zlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import NamedTuple

from tokcli.errors import OutputError, stop_if_strict
from tokcli.storage import files
from tokcli.storage.background import Pending, in_background
from tokcli.storage.checksums import Bytes
from tokcli.storage.compression import compress, compression_of
from tokcli.storage.files import StrPath
from tokcli.storage.urls import is_url

STDOUT = "-"
Write = Callable[[Bytes], None]

_STDOUT_NAMES = (STDOUT, "/dev/stdout")  # Windows has no such file, and a socket cannot be opened through it.
_CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.ENOTTY)
_EARLY_SYNC_STEP = 8 << 20


class Reservations(NamedTuple):
    """The function that locks a file or a directory until the running job ends, and the paths that it has locked."""

    lock: Callable[[str, bool], None]
    paths: set[str]


reservations: ContextVar[Reservations | None] = ContextVar("reservations", default=None)
# These files must not outlive the process. A signal may land between the making of one and the `try` that removes it.
transient: set[str] = set()


def remove_transient(path: str) -> None:
    if path in transient:
        with contextlib.suppress(OSError):
            os.unlink(path)
        transient.discard(path)


def tag_of(name: str) -> str:
    """Return the tag for a file's sole writer, whose hidden file so replaces any that a killed run has left."""
    return f"{zlib.crc32(os.fsencode(os.path.basename(resolved(name)))):08x}-file"


def partial_path(name: str, tag: str) -> str:
    """Return the hidden path at which a file with this tag waits for its name."""
    directory, base = os.path.split(resolved(name))
    return os.path.join(directory, f".tokcli-{tag}-{base[-48:]}.partial")  # shards' names differ near their ends


class PendingFile:
    """A file under a hidden name, until `publish`. Threads may write to it at once, each at its own position."""

    def __init__(self, name: str, tag: str | None = None, *, syncs: bool = True, is_private: bool = False) -> None:
        """A writer that holds a lock gives a `tag`, by which a later run finds what a killed one left."""
        require_file_name(name)
        require_replaceable(name)
        self.name, self.syncs = name, syncs
        self.path = partial_path(name, os.urandom(6).hex() if tag is None else tag)
        self.destination = self.path  # where it is once it is closed
        self._seeking, self._starting_sync = threading.Lock(), threading.Lock()
        self._early_sync: Pending[None] | None = None
        self._synced_to = 0
        transient.add(self.path)
        with reporting_failure(name):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self.path)
            # It is never more readable than the file that it replaces.
            mode = 0o600 if is_private or os.path.exists(name) else 0o666
            self._stream = io.FileIO(self.path, "xb+", opener=lambda path, flags: os.open(path, flags, mode))

    def write_at(self, offset: int, data: Bytes) -> None:
        rest = memoryview(data)
        with reporting_failure(self.name):
            while rest:
                if hasattr(os, "pwrite"):
                    written = os.pwrite(self._stream.fileno(), rest, offset)
                else:
                    with self._seeking:
                        self._stream.seek(offset)
                        written = self._stream.write(rest)
                rest, offset = rest[written:], offset + written

    def read(self, start: int, end: int) -> bytes:
        with reporting_failure(self.name), open(self.path, "rb") as stream:
            stream.seek(start)
            return stream.read(end - start)

    def begin_sync(self, start: int, end: int) -> None:
        """Have the disk start on a range now, so that the sync at the end has little left to wait for."""
        if not self.syncs:
            return
        if hasattr(os, "posix_fadvise"):
            with contextlib.suppress(OSError):
                os.posix_fadvise(self._stream.fileno(), start, end - start, os.POSIX_FADV_DONTNEED)
        # A disk has a cache of its own, which only a real sync empties.
        with self._starting_sync, reporting_failure(self.name):
            if end >= self._synced_to + _EARLY_SYNC_STEP and (not self._early_sync or self._early_sync.is_done):
                self._finish_early_sync()
                self._synced_to, self._early_sync = end, in_background(_sync_and_close, os.dup(self._stream.fileno()))

    def _finish_early_sync(self) -> None:
        """The system reports a failed write to one sync only, so an early one's error must not be dropped."""
        if self._early_sync:
            self._early_sync.result()

    def close(self) -> None:
        """Finish the file under its hidden name, where a later run may find it."""
        self._finish()
        transient.discard(self.path)

    def _finish(self) -> None:
        """Sync the file, and give it the permissions of the one that it will replace."""
        with reporting_failure(self.name):
            if os.path.exists(self.name):
                os.chmod(self.path, stat.S_IMODE(os.stat(self.name).st_mode))
            if self.syncs:
                _sync(self._stream.fileno())
                self._finish_early_sync()
            self._stream.close()  # a network file system may report a full disk only now

    def publish(self) -> None:
        self._finish()
        stop_if_strict()
        move(self.path, self.name)
        transient.discard(self.path)
        if self.syncs:
            sync_directory(os.path.dirname(self.path))

    def discard(self) -> None:
        """Remove the hidden file. This does nothing once it is published."""
        with contextlib.suppress(OSError):
            self._stream.close()
        with contextlib.suppress(OSError):
            os.unlink(self.path)
        transient.discard(self.path)


def pending_file(name: str, tag: str | None = None, *, syncs: bool = True) -> PendingFile:
    """Start a file on a disk or in a bucket."""
    if not is_url(name):
        return PendingFile(name, tag, syncs=syncs)
    from tokcli.storage.remote.output import PendingObject

    return PendingObject(name, tag)


@contextlib.contextmanager
def atomic_output(path: StrPath) -> Iterator[Write]:
    """Yield a write function for a small output. The file takes its name only if the block ends without an error.

    A suffix such as .gz compresses it. Devices and pipes cannot be renamed over, so they are written in place.
    """
    name, pieces = os.fspath(path), list[Bytes]()
    require_file_name(name)
    held = reservations.get()
    is_sole = held and not held.paths.isdisjoint(map(os.path.abspath, (name, os.path.dirname(name))))
    file = None if is_stream(name) else pending_file(name, tag_of(name) if is_sole else None)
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
                    import select

                    select.select([], [stream], [])
                rest = rest[written:]

    with stream:
        yield write


def _escaped(data: Bytes) -> bytes:
    controls = rb"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]|\r(?!\n)|\xc2[\x80-\x9f]"
    return re.sub(controls, lambda match: b"\\x%02x" % match[0][-1], data)


def append(path: str, data: bytes, *, syncs: bool) -> None:
    if is_url(path):  # An object can only be written again.
        from tokcli.storage.remote import objects

        with reporting_failure(path), files.open_binary(path) as earlier:
            objects.write(path, earlier.read() + data)
            return
    with reporting_failure(path), open(path, "ab") as stream:
        stream.write(data)
        stream.flush()
        if syncs:
            _sync(stream.fileno())


def sync_directory(directory: str) -> None:
    """Make the renames and removals in a directory survive a power loss."""
    if is_url(directory):
        return
    with reporting_failure(directory), contextlib.suppress(PermissionError):  # it may be writable and not readable
        _sync_and_close(os.open(directory or ".", os.O_RDONLY))


def _sync_and_close(descriptor: int) -> None:
    try:
        _sync(descriptor)
    finally:
        os.close(descriptor)


def _sync(descriptor: int) -> None:
    for sync in (_sync_fully, os.fsync):
        try:
            sync(descriptor)
            return
        except (ImportError, AttributeError):
            continue
        except OSError as error:
            if error.errno not in _CANNOT_SYNC:
                raise


def _sync_fully(descriptor: int) -> None:
    """Only macOS has this. Its fsync leaves the data in the disk's own cache."""
    import fcntl

    fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)  # type: ignore[attr-defined,unused-ignore]


def remove_partial_files(directory: str, tag: str, *, but: frozenset[str] = frozenset()) -> None:
    with reporting_failure(directory):
        names = files.list_directory(directory)
    for name in names:
        if name.startswith(f".tokcli-{tag}") and name.endswith(".partial") and name not in but:
            remove(os.path.join(directory, name))


def remove(path: str) -> None:
    if is_url(path):
        from tokcli.storage.remote import objects

        objects.remove(path)
        return
    with reporting_failure(path), contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def remove_directory(path: str, *, only_if_empty: bool = False) -> None:
    if is_url(path):
        from tokcli.storage.remote import objects

        if not only_if_empty:
            objects.remove(path, is_directory=True)
        return
    with contextlib.suppress(OSError):
        os.rmdir(path)
    if not only_if_empty and os.path.isdir(path):
        import shutil

        shutil.rmtree(path, ignore_errors=True)


def make_directories(path: str) -> None:
    if not is_url(path):
        with reporting_failure(path):
            os.makedirs(path, exist_ok=True)


def move(path: str, name: str) -> None:
    """Rename a file over another. Through a symbolic link, this replaces the file and keeps the link."""
    if is_url(name):
        from tokcli.storage.remote import objects

        objects.move(path, name)
        return
    require_replaceable(name)
    with reporting_failure(name):
        os.replace(path, resolved(name))


def names_directory(path: str) -> bool:
    return path.endswith(("/", os.sep)) or files.is_directory(path)


def is_stream(name: str) -> bool:
    if name in (*_STDOUT_NAMES, "/dev/stderr") or name.startswith("/dev/fd/"):
        return True  # even where the shell has pointed them at a regular file
    return os.path.exists(name) and not os.path.isfile(name) and not os.path.isdir(name)


def check_writable(path: str, *, makes_directories: bool = False) -> None:
    """Find out before the work whether its result can be written, and reserve its place if a job is running."""
    if is_stream(path) and not makes_directories:
        return
    _try_writing(path, makes_directories)
    if (held := reservations.get()) and os.path.abspath(path) not in held.paths:
        held.lock(path, makes_directories)
        held.paths.add(os.path.abspath(path))


def _try_writing(path: str, makes_directories: bool) -> None:
    if is_url(path):
        from tokcli.storage.remote import objects

        objects.write(
            trial := partial_path(os.path.join(path, "trial") if makes_directories else path, "trial"), b"", path
        )
        objects.remove(trial)
        return
    with reporting_failure(path):
        directory = os.path.realpath(path) if makes_directories else os.path.dirname(os.path.realpath(path))
    while makes_directories and not os.path.exists(directory):
        directory = os.path.dirname(directory)
    if not makes_directories:
        require_replaceable(path)
    trial = partial_path(os.path.join(directory, "trial"), os.urandom(6).hex())
    transient.add(trial)
    try:
        with reporting_failure(path):
            open(trial, "xb").close()
    finally:
        remove_transient(trial)


def require_file_name(name: str) -> None:
    if names_directory(name):
        raise OutputError(f"cannot write {name}: it is a directory; name a file")


def resolved(name: str) -> str:
    return os.path.realpath(name) if os.path.islink(name) else name


def require_replaceable(name: str) -> None:
    """A rename would get past the file's own permissions."""
    if os.path.exists(name) and not os.access(name, os.W_OK):
        raise OutputError(f"cannot write {name}: it is read-only; change its permissions, or choose another place")


@contextlib.contextmanager
def reporting_failure(name: str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except FileNotFoundError:
        raise OutputError(f"cannot write {name}: its directory does not exist; create it first") from None
    except OSError as error:
        raise OutputError(f"cannot write {name}: {error.strerror}; choose another place") from None
