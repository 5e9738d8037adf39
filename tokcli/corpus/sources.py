"""Files and streams, as chunks of bytes."""

import contextlib
import errno
import os
import select
import stat
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, NamedTuple

from tokcli.errors import InputError

STDIN = "-"
_PIPE_SIZE = 1 << 20


class Source(NamedTuple):
    name: str
    chunks: Callable[[int], Iterator[bytes]]  # given a size to aim for
    size: int | None = None
    is_decoded: bool = False  # it was text already, so its bytes are UTF-8 whatever the options say

    @property
    def suffix(self) -> str:
        return os.path.splitext(self.name)[1].lower()


def open_paths(paths: Sequence[str]) -> list[Source]:
    """Every path is checked now, so that a missing one stops the job before it starts."""
    return [_standard_input() if path == STDIN else _file(path) for path in paths or [STDIN]]


def total_size(sources: Sequence[Source]) -> int | None:
    sizes = [source.size for source in sources if source.size is not None]
    return sum(sizes) if len(sizes) == len(sources) else None


def in_even_chunks(source: Source) -> Source:
    """Blocks then fall at the same offsets however a pipe happens to deliver the bytes."""

    def chunks(size: int) -> Iterator[bytes]:
        held = bytearray()
        for chunk in source.chunks(size):
            held += chunk
            while len(held) >= size:
                yield bytes(held[:size])
                del held[:size]
        yield bytes(held)

    return source._replace(chunks=chunks)


def open_stream(stream: IO[Any]) -> Source:
    """A binary or text stream, which is read in pieces and left open."""

    def chunks(size: int) -> Iterator[bytes]:
        while chunk := stream.read(size):
            yield chunk.encode(errors="surrogatepass") if isinstance(chunk, str) else chunk

    name = getattr(stream, "name", None)
    return Source(name if isinstance(name, str) else "<stream>", chunks, is_decoded=isinstance(stream.read(0), str))


def _standard_input() -> Source:
    def chunks(size: int) -> Iterator[bytes]:
        with _reporting("<stdin>"):
            yield from _read(0, size)

    with _reporting("<stdin>"):
        return Source("<stdin>", chunks, _size(os.fstat(0)))


def _file(path: str) -> Source:
    def chunks(size: int) -> Iterator[bytes]:
        with _reporting(path), open(path, "rb", buffering=0) as stream:
            yield from _read(stream.fileno(), size)

    with _reporting(path):
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            raise InputError(f"{path} is a directory; name the files in it, as in {os.path.join(path, '*.txt')}")
        if not os.access(path, os.R_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    return Source(path, chunks, _size(status))


def _size(status: os.stat_result) -> int | None:
    return status.st_size if stat.S_ISREG(status.st_mode) else None


@contextlib.contextmanager
def _reporting(name: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"{name}: no such file; check the path") from None
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}; check the path and its permissions") from None


def _read(descriptor: int, size: int) -> Iterator[bytes]:
    """From a pipe or a terminal, whatever has arrived goes on at once."""
    may_wait = os.name == "posix" and _size(os.fstat(descriptor)) is None
    if may_wait:
        import fcntl

        with contextlib.suppress(OSError, AttributeError):  # only Linux, and only for a pipe
            fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, _PIPE_SIZE)
    while True:
        try:
            chunk = os.read(descriptor, size)
        except BlockingIOError:
            select.select([descriptor], [], [])
            continue
        if not chunk:
            return
        yield chunk
