"""A temporary file that threads write and read at any position."""

import contextlib
import io
import os
import threading
from collections.abc import Iterator
from typing import Self

from tokcli.core.errors import OutputError
from tokcli.storage import files
from tokcli.storage.checksums import Bytes
from tokcli.storage.local import write_at


class Scratch:
    """A temporary file whose errors say where it lies and how to make room."""

    def __init__(self, directory: str | None = None, name: str | None = None) -> None:
        """With a `name`, the file outlives the run, and keeps what an earlier run has left in it."""
        is_elsewhere = directory is None or files.store_of(directory).is_remote
        self._place = files.temporary_place() if is_elsewhere else directory or "."
        self._seeking = threading.Lock()
        with self._reporting():
            if name is None:
                self._stream = files.temporary_file(self._place)
            else:
                path = os.path.join(self._place, name)
                self._stream = io.FileIO(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "rb+")

    def write_at(self, offset: int, data: Bytes) -> None:
        with self._reporting():
            write_at(self._stream.fileno(), self._seeking, offset, data)

    def read(self, start: int, end: int) -> bytes:
        try:
            if hasattr(os, "pread"):
                return os.pread(self._stream.fileno(), end - start, start)
            with self._seeking:
                os.lseek(self._stream.fileno(), start, os.SEEK_SET)
                return os.read(self._stream.fileno(), end - start)
        except OSError as error:
            raise self._failure(error) from None

    def close(self) -> None:
        self._stream.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._failure(error) from None

    def _failure(self, error: OSError) -> OutputError:
        remedy = "set TMPDIR to another place" if self._place == files.temporary_place() else "choose another place"
        return OutputError(f"cannot keep a temporary file in {self._place}: {error.strerror}; make room, or {remedy}")
