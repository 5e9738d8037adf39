"""Writing files so that a reader finds the old content or the whole new one, never a part."""

import contextlib
import io
import os
import stat
from collections.abc import Callable, Iterator

from tokcli.errors import OutputError
from tokcli.storage.files import StrPath

Write = Callable[[bytes], None]


class PendingFile:
    """A file under a hidden name, until `publish`. The `tag` lets a later run find what a killed one left."""

    def __init__(self, name: str, tag: str = "") -> None:
        require_file_name(name)
        self.name = name
        self._target = os.path.realpath(name)  # through a symbolic link, replace the file and keep the link
        _require_replaceable(self._target, name)
        self._temporary = _temporary_name(os.path.dirname(self._target), tag)
        self.stream = _open(self._temporary, "xb+", name)
        self.write = writer(self.stream, name)

    def close(self) -> None:
        with reporting_failure(self.name):
            self.stream.close()  # a network file system may report a full disk only now

    def publish(self) -> None:
        self.close()
        with reporting_failure(self.name):
            if os.path.exists(self._target):
                os.chmod(self._temporary, stat.S_IMODE(os.stat(self._target).st_mode))
            os.replace(self._temporary, self._target)

    def discard(self) -> None:
        """It does nothing once the file is published."""
        with contextlib.suppress(OSError):
            self.stream.close()
        with contextlib.suppress(OSError):
            os.unlink(self._temporary)


@contextlib.contextmanager
def atomic_output(path: StrPath) -> Iterator[Write]:
    """Yield a write function; the file takes its name only if the block ends without an error.

    Devices and pipes cannot be renamed over, so they are written in place.
    """
    name = os.fspath(path)
    require_file_name(name)
    if is_stream(name):
        with _open(name, "ab", name) as stream:
            yield writer(stream, name)
        return
    file = PendingFile(name)
    try:
        yield file.write
        file.publish()
    finally:
        file.discard()


def remove_partial_files(directory: str, tag: str) -> None:
    for name in os.listdir(directory or "."):
        if name.startswith(f".tokcli-{tag}") and name.endswith(".partial"):
            remove(os.path.join(directory, name))


def remove(path: str) -> None:
    with reporting_failure(path), contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def make_directories(path: str) -> None:
    with reporting_failure(path):
        os.makedirs(path, exist_ok=True)


def move(path: str, name: str) -> None:
    _require_replaceable(name, name)
    with reporting_failure(name):
        os.replace(path, name)


def names_directory(path: str) -> bool:
    return path.endswith(("/", os.sep)) or os.path.isdir(path)


def is_stream(name: str) -> bool:
    if name in ("/dev/stdout", "/dev/stderr") or name.startswith("/dev/fd/"):
        return True  # even where the shell has pointed them at a regular file
    return os.path.exists(name) and not os.path.isfile(name) and not os.path.isdir(name)


def check_writable(path: str, *, makes_directories: bool = False) -> None:
    if is_stream(path) and not makes_directories:
        return
    directory = os.path.realpath(path) if makes_directories else os.path.dirname(os.path.realpath(path))
    while makes_directories and not os.path.exists(directory):
        directory = os.path.dirname(directory)
    if not makes_directories:
        _require_replaceable(path, path)
    trial = _temporary_name(directory)
    _open(trial, "xb", path).close()
    os.unlink(trial)


def _require_replaceable(path: str, name: str) -> None:
    """A rename would get past the file's own permissions."""
    if os.path.exists(path) and not os.access(path, os.W_OK):
        raise OutputError(f"cannot write {name}: it is read-only; change its permissions, or choose another place")


def require_file_name(name: str) -> None:
    if names_directory(name):
        raise OutputError(f"cannot write {name}: it is a directory; name a file")


def _temporary_name(directory: str, tag: str = "") -> str:
    return os.path.join(directory, f".tokcli-{tag}{os.urandom(6).hex()}.partial")


def writer(stream: io.FileIO, name: str) -> Write:
    """A function that writes all of its argument to an unbuffered stream."""

    def write(data: bytes) -> None:
        rest = memoryview(data)
        with reporting_failure(name):
            while rest:
                written = stream.write(rest)
                if written is None:  # a non-blocking pipe is full
                    import select

                    select.select([], [stream], [])
                rest = rest[written:]

    return write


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


def _open(path: str, mode: str, name: str) -> io.FileIO:
    with reporting_failure(name):
        return io.FileIO(path, mode)
