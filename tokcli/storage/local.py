"""The store of this machine's disks.

Files are written so that a reader finds the old content or the whole new one, even after a power loss.
"""

import contextlib
import errno
import io
import os
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO

from tokcli.core.background import Item, Pending, Value, in_advance, in_background
from tokcli.core.errors import InputError, OutputError, note, stop_if_strict
from tokcli.storage.directories import matching_paths, walk
from tokcli.storage.input import Folder, Identity, InputFile, file_starts
from tokcli.storage.urls import is_pattern

_FILES_AT_ONCE, _RUNS_AHEAD = 128, 4
_CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.ENOTTY)
_EARLY_SYNC_STEP = 8 << 20
# Windows cannot remove an open file, but with this flag it does so itself once the file is closed.
_LOCK_FLAGS = os.O_RDWR | os.O_CREAT | getattr(os, "O_TEMPORARY", 0)
_POLL_SECONDS = 0.1

# These files must not outlive the process. A signal may land between the making of one and the `try` that removes it.
transient: set[str] = set()


def _remove_transient(path: str) -> None:
    if path in transient:
        with contextlib.suppress(OSError):
            os.unlink(path)
        transient.discard(path)


def partial_path(name: str, tag: str) -> str:
    """Return the hidden path at which a file with this tag waits for its name."""
    directory, base = os.path.split(resolved(name))
    return os.path.join(directory, f".tokcli-{tag}-{base[-48:]}.partial")  # shards' names differ near their ends


class PendingFile:
    """A file under a hidden name, until `publish`. Threads may write to it at once, each at its own position."""

    def __init__(self, name: str, tag: str | None = None, *, syncs: bool = True, is_private: bool = False) -> None:
        """A writer that holds a lock gives a `tag`, by which a later run finds what a killed one left."""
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

    def write_at(self, offset: int, data: bytes | memoryview) -> None:
        with reporting_failure(self.name):
            write_at(self._stream.fileno(), self._seeking, offset, data)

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
        DISK.move(self.path, self.name)
        transient.discard(self.path)
        if self.syncs:
            DISK.sync_directory(os.path.dirname(self.path))

    def discard(self) -> None:
        """Remove the hidden file. This does nothing once it is published."""
        with contextlib.suppress(OSError):
            self._stream.close()
        with contextlib.suppress(OSError):
            os.unlink(self.path)
        transient.discard(self.path)


class LocalStore:
    """The `Store` for every path that is not a URL."""

    is_remote = False
    exists = staticmethod(os.path.exists)
    is_file = staticmethod(os.path.isfile)
    is_directory = staticmethod(os.path.isdir)
    size = staticmethod(os.path.getsize)

    def identity(self, path: str | int) -> Identity | None:
        try:
            return InputFile.of_status(None, os.stat(path)).identity
        except OSError:
            return None

    def file_at(self, path: str) -> InputFile:
        return InputFile.at(path)

    def named_by(self, path: str) -> Sequence[InputFile | str]:
        paths = matching_paths(path) if is_pattern(path) and not os.path.exists(path) else [path]
        if not paths and "*" in path:
            raise InputError(f"{path}: nothing matches this pattern; check the path")
        # A pattern that ends with ** matches the directories as well as their files.
        paths = list(filter(os.path.isfile, paths)) if path.endswith("**") else paths or [path]
        return [one if os.path.isdir(one) else InputFile.at(one) for one in paths]

    def names_in(self, directory: str) -> list[str]:
        return sorted(os.listdir(directory or "."))

    def folder(self, directory: str, globs: Sequence[str], *, honours_gitignore: bool) -> Folder:
        found, hidden = walk(directory, globs, honours_gitignore=honours_gitignore)
        regular = [entry.path for entry in found if entry.is_file()]
        return Folder(regular, [entry.path for entry in found if not entry.is_file()], hidden, _with_heads)

    def open_binary(self, path: str) -> io.BufferedReader:
        return open(path, "rb")

    def open_on_disk(self, path: str, needed: int | None) -> IO[bytes]:
        return open(path, "rb")

    def read_start(self, path: str, size: int) -> bytes:
        if not os.path.isfile(path):
            return b""
        with open(path, "rb") as stream:
            return stream.read(size)

    def each(self, function: Callable[[Item], Value], items: Iterable[Item]) -> Iterator[Value]:
        return map(function, items)

    def pending_file(self, name: str, tag: str | None, *, syncs: bool) -> PendingFile:
        return PendingFile(name, tag, syncs=syncs)

    def try_writing(self, path: str, *, is_directory: bool) -> None:
        with reporting_failure(path):
            directory = os.path.realpath(path) if is_directory else os.path.dirname(os.path.realpath(path))
        while is_directory and not os.path.exists(directory):
            directory = os.path.dirname(directory)
        if not is_directory:
            require_replaceable(path)
        trial = partial_path(os.path.join(directory, "trial"), os.urandom(6).hex())
        transient.add(trial)
        try:
            with reporting_failure(path):
                open(trial, "xb").close()
        finally:
            _remove_transient(trial)

    def append(self, path: str, data: bytes, *, syncs: bool) -> None:
        with reporting_failure(path), open(path, "ab") as stream:
            stream.write(data)
            stream.flush()
            if syncs:
                _sync(stream.fileno())

    def move(self, path: str, name: str) -> None:
        """Through a symbolic link, this replaces the file and keeps the link."""
        require_replaceable(name)
        with reporting_failure(name):
            os.replace(path, resolved(name))

    def remove(self, path: str) -> None:
        with reporting_failure(path), contextlib.suppress(FileNotFoundError):
            os.unlink(path)

    def make_directories(self, path: str) -> None:
        with reporting_failure(path):
            os.makedirs(path, exist_ok=True)

    def remove_directory(self, path: str, *, only_if_empty: bool) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(path)
        if not only_if_empty and os.path.isdir(path):
            import shutil

            shutil.rmtree(path, ignore_errors=True)

    def sync_directory(self, path: str) -> None:
        with reporting_failure(path), contextlib.suppress(PermissionError):  # it may be writable and not readable
            _sync_and_close(os.open(path or ".", os.O_RDONLY))

    @contextlib.contextmanager
    def locked(self, path: str, output: str, *, waits: bool = False) -> Iterator[Callable[[], None]]:
        """The system releases this lock when its process dies, so a killed run never leaves it stuck.

        It calls flock itself, since importing the filelock package would add a tenth to a short job.
        """
        while True:
            if not os.path.exists(path):
                transient.add(path)
            with reporting_failure(output):
                descriptor = os.open(path, _LOCK_FLAGS, 0o666)
            try:
                is_taken = not _lock(descriptor, output)
                # Its last holder may have just removed the file.
                if not is_taken and self.identity(path) == self.identity(descriptor):
                    try:
                        transient.add(path)
                        yield lambda: None
                    finally:
                        _remove_transient(path)
                    return
            finally:
                os.close(descriptor)
            transient.discard(path)
            if is_taken and not waits:
                raise taken_error(output)
            time.sleep(_POLL_SECONDS * is_taken)


DISK = LocalStore()


def _with_heads(
    paths: list[str], size: int, needs_head: Callable[[InputFile], bool]
) -> Iterator[tuple[InputFile, bytes | None]]:
    """In the kernel, a head costs little more than a look at its file, so there every file gets one."""
    runs = [paths[first : first + _FILES_AT_ONCE] for first in range(0, len(paths), _FILES_AT_ONCE)]
    for run, starts in zip(runs, in_advance(lambda run: file_starts(run, size), runs, _RUNS_AHEAD), strict=True):
        for path, start in zip(run, starts, strict=True):
            if start:
                yield InputFile(path, *start[0]), start[1]
            else:
                yield (file := InputFile.at(path)), file.read(0, size) if file.size and needs_head(file) else None


def write_at(descriptor: int, seeking: threading.Lock, offset: int, data: bytes | memoryview) -> None:
    """The lock is for Windows, which has no pwrite."""
    rest = memoryview(data)
    while rest:
        if hasattr(os, "pwrite"):
            written = os.pwrite(descriptor, rest, offset)
        else:
            with seeking:
                os.lseek(descriptor, offset, os.SEEK_SET)
                written = os.write(descriptor, rest)
        rest, offset = rest[written:], offset + written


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


def _lock(descriptor: int, output: str) -> bool:
    """Return False if another run has the lock."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except (OSError, ImportError):
        note(f"This file system has no locks, so a second run on {output} would not have been noticed")
    return True


def taken_error(output: str) -> OutputError:
    return OutputError(f"another run is writing {output}; wait for it to end, or choose another place")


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
