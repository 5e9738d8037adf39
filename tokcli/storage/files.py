"""Looking at files and directories, and opening them for reading.

The rest of tokcli calls these functions and never `open` or `os`, so that every kind of storage is handled here.
They raise OSError, which each caller words for its own kind of file.
"""

import contextlib
import io
import os
import stat
from typing import IO, TYPE_CHECKING

from tokcli.storage.urls import is_url, shown

if TYPE_CHECKING:
    import mmap

    from tokcli.storage.remote.clients import Entry

StrPath = str | os.PathLike[str]
Identity = tuple[int, int] | str  # a device and an inode, or a URL

MAX_FILE_BYTES = 256 << 20  # of a file that is read whole, such as a tokenizer
_COPY_SIZE = 1 << 20


def exists(path: str) -> bool:
    return _look(path) is not None if is_url(path) else os.path.exists(path)


def is_file(path: str) -> bool:
    return bool((entry := _look(path)) and not entry.is_directory) if is_url(path) else os.path.isfile(path)


def is_directory(path: str) -> bool:
    return bool((entry := _look(path)) and entry.is_directory) if is_url(path) else os.path.isdir(path)


def size(path: str) -> int:
    if is_url(path):
        from tokcli.storage.remote.objects import file_at

        return file_at(path).size or 0
    return os.path.getsize(path)


def list_directory(path: str) -> list[str]:
    """Return the names in a directory, sorted. An empty path is the working directory."""
    if is_url(path):
        from tokcli.storage.remote.objects import names_in

        return names_in(path)
    return sorted(os.listdir(path or "."))


def open_binary(path: str) -> io.BufferedReader:
    if is_url(path):
        from tokcli.storage.remote import objects

        return objects.open_binary(path, MAX_FILE_BYTES)
    return open(path, "rb")


def read_start(path: str, size: int) -> bytes:
    """Return the first bytes of a regular file, or nothing for any other path, so that no pipe is used up."""
    with contextlib.suppress(OSError):
        if is_url(path):
            from tokcli.storage.remote.objects import file_at, start_of

            return start_of(file_at(path), size)
        if is_file(path):
            with open_binary(path) as stream:
                return stream.read(size)
    return b""


def mapped(path: str, needed: int | None = None) -> "mmap.mmap":
    """Map a file into memory, until the result is closed or dropped. An empty file raises ValueError.

    A URL is copied to a temporary file first, as far as it is `needed`.
    """
    import mmap

    with temporary_file() if is_url(path) else open_binary(path) as stream:
        if is_url(path):
            from tokcli.storage.remote.objects import file_at

            for chunk in file_at(path).chunks(_COPY_SIZE):
                stream.write(chunk)
                if needed is not None and stream.tell() >= needed:
                    break
            stream.flush()
        return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)


def identity(file: str | int) -> Identity | None:
    """Return what tells whether two names are one regular file."""
    if isinstance(file, str) and is_url(file):
        return shown(file) if is_file(file) else None
    try:
        status = os.stat(file)
    except OSError:
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


def _look(url: str) -> "Entry | None":
    from tokcli.storage.remote.objects import look

    return look(url)


def temporary_place() -> str:
    import tempfile

    return tempfile.gettempdir()


def free_temporary_space() -> int:
    import shutil

    return shutil.disk_usage(temporary_place()).free


def temporary_file(directory: str | None = None) -> IO[bytes]:
    """Open a file with no name, which disappears when it is closed or the process dies."""
    import tempfile

    return tempfile.TemporaryFile(dir=None if directory and is_url(directory) else directory)


def temporary_directory() -> contextlib.AbstractContextManager[str]:
    import tempfile

    return tempfile.TemporaryDirectory()
