"""Looking at files and directories, and opening them for reading.

The rest of tokcli calls these functions and never `open` or `os`, so that every kind of storage is handled here.
They raise OSError, which each caller words for its own kind of file.
"""

import contextlib
import io
import os
import stat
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


def size(path: str) -> int:
    return os.path.getsize(path)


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


def mapped(path: str) -> "mmap.mmap":
    """Map a file into memory, until the result is closed or dropped. An empty file raises ValueError."""
    import mmap

    with open_binary(path) as stream:
        return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)


def identity(file: str | int) -> tuple[int, int] | None:
    """Return the device and inode of a regular file, which tell whether two names are one file."""
    try:
        status = os.stat(file)
    except OSError:
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


def temporary_place() -> str:
    import tempfile

    return tempfile.gettempdir()


def free_temporary_space() -> int:
    import shutil

    return shutil.disk_usage(temporary_place()).free


def temporary_file(directory: str | None = None) -> IO[bytes]:
    """Open a file with no name, which disappears when it is closed or the process dies."""
    import tempfile

    return tempfile.TemporaryFile(dir=directory)


def temporary_directory() -> contextlib.AbstractContextManager[str]:
    import tempfile

    return tempfile.TemporaryDirectory()
