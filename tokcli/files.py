"""Writing files so that a reader finds the old content or the whole new one, never a part."""

import contextlib
import io
import os
import stat
from collections.abc import Callable, Iterator

from tokcli.errors import OutputError

StrPath = str | os.PathLike[str]
Write = Callable[[bytes], None]


@contextlib.contextmanager
def atomic_output(path: StrPath) -> Iterator[Write]:
    """Yield a write function; the file takes its name only if the block ends without an error.

    Devices and pipes cannot be renamed over, so they are written in place.
    """
    name = os.fspath(path)
    if os.path.isdir(name) or name.endswith(("/", os.sep)):
        raise OutputError(f"cannot write {name}: it is a directory; name a file")
    if _is_stream(name):
        with _open(name, "ab", name) as stream:
            yield writer(stream, name)
        return
    target = os.path.realpath(name)  # through a symbolic link, replace the file and keep the link
    temporary = _temporary_name(os.path.dirname(target))
    _require_replaceable(target, name)
    try:
        with _open(temporary, "xb", name) as stream:
            yield writer(stream, name)
            with reporting_failure(name):
                stream.close()  # a network file system may report a full disk only now
        with reporting_failure(name):
            if os.path.exists(target):
                os.chmod(temporary, stat.S_IMODE(os.stat(target).st_mode))
            os.replace(temporary, target)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(temporary)


def check_writable(path: str, *, makes_directories: bool = False) -> None:
    if _is_stream(path) and not makes_directories:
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


def _temporary_name(directory: str) -> str:
    return os.path.join(directory, f".tokcli-{os.urandom(6).hex()}.partial")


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


def _is_stream(name: str) -> bool:
    if name in ("/dev/stdout", "/dev/stderr") or name.startswith("/dev/fd/"):
        return True  # even where the shell has pointed them at a regular file
    return os.path.exists(name) and not os.path.isfile(name)


def _open(path: str, mode: str, name: str) -> io.FileIO:
    with reporting_failure(name):
        return io.FileIO(path, mode)
