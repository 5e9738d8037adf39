"""The one way to files, wherever they are: a path chooses its `Store`.

The rest of tokcli calls a store or these functions, and never `open` or `os`. Reading raises OSError, which each caller
words for its own kind of file. Writing raises OutputError.
"""

import contextlib
import io
import mmap
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import IO, Protocol

from tokcli.core.background import Item, Value
from tokcli.storage.input import Folder, Identity, InputFile, reporting
from tokcli.storage.local import DISK, PendingFile
from tokcli.storage.urls import is_url

StrPath = str | os.PathLike[str]


class Store(Protocol):
    """A place that holds files: this machine's disks, or all that URLs name."""

    is_remote: bool

    def exists(self, path: str, /) -> bool: ...
    def is_file(self, path: str, /) -> bool: ...
    def is_directory(self, path: str, /) -> bool: ...
    def size(self, path: str, /) -> int: ...
    def identity(self, path: str, /) -> Identity | None: ...
    def file_at(self, path: str, /) -> InputFile: ...
    def names_in(self, directory: str, /) -> list[str]: ...
    def folder(self, directory: str, globs: Sequence[str], /, *, honours_gitignore: bool) -> Folder: ...
    def open_binary(self, path: str, /) -> io.BufferedReader: ...
    def open_on_disk(self, path: str, needed: int | None, /) -> AbstractContextManager[IO[bytes]]: ...
    def read_start(self, path: str, size: int, /) -> bytes: ...
    def pending_file(self, name: str, tag: str | None, /, *, syncs: bool) -> PendingFile: ...
    def try_writing(self, path: str, /, *, is_directory: bool) -> None: ...
    def append(self, path: str, data: bytes, /, *, syncs: bool) -> None: ...
    def move(self, path: str, name: str, /) -> None: ...
    def remove(self, path: str, /) -> None: ...
    def make_directories(self, path: str, /) -> None: ...
    def remove_directory(self, path: str, /, *, only_if_empty: bool) -> None: ...

    def named_by(self, path: str, /) -> Sequence[InputFile | str]:
        """Return the files that a path or a pattern stands for. A directory comes as its path."""

    def each(self, function: Callable[[Item], Value], items: Iterable[Item], /) -> Iterator[Value]:
        """Map a function that calls this store, several items at a time where that gains."""

    def sync_directory(self, path: str, /) -> None:
        """Make the renames and removals in a directory survive a power loss."""

    def locked(self, path: str, output: str, /, *, waits: bool = False) -> AbstractContextManager[Callable[[], None]]:
        """Hold the lock at `path` while `output` is written. This yields a function that fails if it has been lost."""


def store_of(path: str) -> Store:
    if not is_url(path):
        return DISK
    from tokcli.storage.remote.store import RemoteStore

    return RemoteStore()


def exists(path: str) -> bool:
    return store_of(path).exists(path)


def is_file(path: str) -> bool:
    return store_of(path).is_file(path)


def is_directory(path: str) -> bool:
    return store_of(path).is_directory(path)


def size(path: str) -> int:
    return store_of(path).size(path)


def identity(file: str | int) -> Identity | None:
    """Return what tells whether two names are one regular file."""
    return DISK.identity(file) if isinstance(file, int) else store_of(file).identity(file)


def file_at(path: str) -> InputFile:
    with reporting(path):
        return store_of(path).file_at(path)


def list_directory(path: str) -> list[str]:
    """Return the names in a directory, sorted. An empty path is the working directory."""
    return store_of(path).names_in(path)


def names_under(directory: str) -> list[str]:
    """Return the paths from a directory to the files at any depth in it, with slashes, except for hidden ones."""
    paths = store_of(directory).folder(directory, (), honours_gitignore=False).files
    return [path.removeprefix(directory).replace(os.sep, "/").lstrip("/") for path in paths]


def open_binary(path: str) -> io.BufferedReader:
    return store_of(path).open_binary(path)


def read_start(path: str, size: int) -> bytes:
    """Return the first bytes of a regular file, or nothing for any other path, so that no pipe is used up."""
    with contextlib.suppress(OSError):
        return store_of(path).read_start(path, size)
    return b""


def mapped(path: str, needed: int | None = None) -> mmap.mmap:
    """Map a file into memory, until the result is closed or dropped. An empty file raises ValueError.

    A URL is copied to a temporary file first, as far as it is `needed`.
    """
    with store_of(path).open_on_disk(path, needed) as stream:
        return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)


def temporary_place() -> str:
    import tempfile

    return tempfile.gettempdir()


def free_temporary_space() -> int:
    import shutil

    return shutil.disk_usage(temporary_place()).free


def temporary_file(directory: str | None = None) -> IO[bytes]:
    """Open a file with no name, which disappears when it is closed or the process dies."""
    import tempfile

    return tempfile.TemporaryFile(dir=None if directory and store_of(directory).is_remote else directory)


def temporary_directory() -> AbstractContextManager[str]:
    import tempfile

    return tempfile.TemporaryDirectory()
