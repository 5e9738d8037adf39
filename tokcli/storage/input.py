"""Reading input. A regular file is read as it was when the job listed it, or the read fails."""

import contextlib
import errno
import os
import select
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

from tokcli.core.errors import InputError
from tokcli.engine.kernels.backend import is_native, native
from tokcli.engine.kernels.blocks import count_lines

STDIN_NAME = "<stdin>"
Identity = tuple[int, int] | str  # a device and an inode, or a URL

_READ_ONLY = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_CHUNK_SIZE = 1 << 20


class InputFile(NamedTuple):
    """One version of a file. It holds no open descriptor, so any thread or process can read from it."""

    path: str | None  # None is stdin
    size: int | None  # None for a pipe or a device
    identity: Identity | None  # of a regular file
    modified: int | str  # a time, or an object's version

    @classmethod
    def at(cls, path: str | None) -> "InputFile":
        """Look at a file now, so that a missing one stops a job before it starts."""
        try:
            file = cls.of_status(path, os.fstat(0) if path is None else os.stat(path))
        except OSError as error:
            raise _read_error(STDIN_NAME if path is None else path, error) from None
        if path and not os.access(path, os.R_OK):
            raise _read_error(path, PermissionError(errno.EACCES, os.strerror(errno.EACCES)))
        return file

    @classmethod
    def of_status(cls, path: str | None, status: os.stat_result) -> "InputFile":
        if not stat.S_ISREG(status.st_mode):
            return cls(path, None, None, 0)
        # The files of /proc have no size, and their times and inodes move by themselves.
        return cls(path, status.st_size, (status.st_dev, status.st_ino), status.st_mtime_ns * bool(status.st_size))

    @property
    def name(self) -> str:
        return self.path or STDIN_NAME

    @property
    def is_remote(self) -> bool:
        return False

    @property
    def version(self) -> str:
        """Return what stands for the content without reading it. A file on a disk has nothing of the kind."""
        return ""

    def read(self, start: int, end: int) -> bytes:
        """Read a range of a regular file. Less comes back only where the file ends."""
        assert self.path
        try:
            descriptor = os.open(self.path, _READ_ONLY)
            try:
                if start:
                    os.lseek(descriptor, start, os.SEEK_SET)
                data = os.read(descriptor, end - start)
                while len(data) < min(end, self.size or 0) - start and (
                    more := os.read(descriptor, end - start - len(data))
                ):
                    data += more
                self._require_unchanged(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise _read_error(self.name, error) from None
        return data

    def fetch(self, start: int, end: int) -> bytes:
        """Read a range, and ask a server for no more than that."""
        return self.read(start, end)

    def downloads(self, ranges: Iterable[Sequence[int]]) -> list[Any]:
        """Return a download for each range, which can begin before it is read. A disk needs none."""
        return []

    def chunks_of_range(self, start: int, end: int, size: int) -> Iterator[bytes]:
        return (self.read(at, min(at + size, end)) for at in range(start, end, size))

    def chunks(self, size: int) -> Iterator[bytes]:
        """Read from start to end. From a pipe or a terminal, whatever has arrived goes on at once."""
        with reporting(self.name), open(self.path or 0, "rb", buffering=0, closefd=bool(self.path)) as stream:
            descriptor = stream.fileno()
            if self.size is None:
                _enlarge_pipe(descriptor)
            while True:
                try:
                    chunk = os.read(descriptor, size)
                except BlockingIOError:
                    select.select([descriptor], [], [])
                    continue
                self._require_unchanged(descriptor)
                if not chunk:
                    return
                yield chunk

    @contextlib.contextmanager
    def opened(self, downloads: Sequence[Any] = ()) -> Iterator[IO[bytes]]:
        """Open a regular file for a library that seeks in it. A change is reported in place of what it caused."""
        assert self.path
        with reporting(self.name):
            stream = open(self.path, "rb")  # noqa: SIM115
        with stream:
            self._require_unchanged(stream.fileno())
            try:
                yield stream
            except Exception:
                self._require_unchanged(stream.fileno())
                raise
            self._require_unchanged(stream.fileno())

    def lines_before(self, offset: int) -> int:
        """Count the line ends before an offset. That reads the file up to there, so only messages ask."""
        return sum(map(count_lines, self.chunks_of_range(0, offset, _CHUNK_SIZE)))

    def _require_unchanged(self, descriptor: int) -> None:
        if self.size is None:
            return
        now = self.of_status(self.path, os.fstat(descriptor))
        if now != self and (self.size or now.size):
            how = "become shorter" if (now.size or 0) < self.size else "changed"
            how = how if now.identity == self.identity else "been replaced"
            raise InputError(f"{self.name} has {how} while it was read; run again when it is finished")


class Folder(NamedTuple):
    """The paths under a directory, in order."""

    files: list[str]
    special: list[str]  # such as pipes and broken links
    hidden: list[str]
    # It yields some of the files, each with so many of its first bytes. Those may be None where a test finds no need.
    with_heads: Callable[[list[str], int, Callable[[InputFile], bool]], Iterator[tuple[InputFile, bytes | None]]]


def file_starts(paths: list[str], limit: int) -> Sequence[tuple[tuple[int, Identity, int], bytes] | None]:
    """Return each file's version and up to `limit` bytes. None leaves a file to `InputFile`, which words any error.

    In Python each system call gives up the GIL, and threads that do little else spend their time on taking it back.
    """
    return native.file_starts(paths, limit) if is_native() else [None] * len(paths)


def read_files(files: Sequence[InputFile]) -> list[bytes]:
    """Read small regular files whole."""
    starts = file_starts([file.path or "" for file in files], max([file.size or 0 for file in files]))
    return [
        start[1] if start and start[0] == file[1:] else b"".join(file.chunks(_CHUNK_SIZE))
        for file, start in zip(files, starts, strict=True)
    ]


def _read_error(name: str, error: OSError) -> InputError:
    if isinstance(error, FileNotFoundError):
        return InputError(f"{name}: no such file; check the path")
    return InputError(f"cannot read {error.filename or name}: {error.strerror}; check the path and its permissions")


@contextlib.contextmanager
def reporting(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _read_error(name, error) from None


def _enlarge_pipe(descriptor: int) -> None:
    with contextlib.suppress(OSError, AttributeError, ImportError):  # only Linux can, and only for a pipe
        import fcntl

        fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, _CHUNK_SIZE)
