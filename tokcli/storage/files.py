"""Looking at files and directories, and opening them for reading.

The rest of tokcli calls these functions and never `open` or `os`, so that every kind of storage is handled here.
They raise OSError, which each caller words for its own kind of file.
"""

import contextlib
import io
import os
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING

if TYPE_CHECKING:
    import mmap

StrPath = str | os.PathLike[str]


def exists(path: str) -> bool:
    return os.path.exists(path)


def is_file(path: str) -> bool:
    return os.path.isfile(path)


def is_directory(path: str) -> bool:
    return os.path.isdir(path)


def list_directory(path: str) -> list[str]:
    """Return the names in a directory, sorted. An empty path is the working directory."""
    return sorted(os.listdir(path or "."))


def open_binary(path: str) -> io.BufferedReader:
    return open(path, "rb")


def read_start(path: str, size: int) -> bytes:
    """Return the first bytes of a regular file, or nothing for any other path, so that no pipe is used up."""
    with contextlib.suppress(OSError):
        if is_file(path):
            with open_binary(path) as stream:
                return stream.read(size)
    return b""


@contextlib.contextmanager
def mapped(path: str) -> Iterator["mmap.mmap"]:
    """Map a file into memory. An empty file raises ValueError."""
    import mmap

    with open_binary(path) as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        yield data


def temporary_file(directory: str | None = None) -> IO[bytes]:
    """Open a file with no name, which disappears when it is closed or the process dies."""
    import tempfile

    return tempfile.TemporaryFile(dir=directory)


def temporary_directory() -> contextlib.AbstractContextManager[str]:
    import tempfile

    return tempfile.TemporaryDirectory()
