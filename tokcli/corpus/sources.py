"""Files and streams, as chunks of bytes."""

import contextlib
import errno
import os
import select
import stat
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, NamedTuple

from tokcli.dataset.target import is_manifest
from tokcli.errors import InputError, UsageError, plural, warn
from tokcli.storage.compression import SUFFIXES as ARCHIVE_SUFFIXES
from tokcli.storage.compression import decompressed
from tokcli.storage.directories import files_under
from tokcli.storage.text import bom_encoding

STDIN = "-"
COUNTS_MARK = b"\x89tokcli-counts\n"  # which no text starts with
_PIPE_SIZE = 1 << 20
_BINARY_SAMPLE = 8192
_NAMES_SHOWN = 20


class Span(NamedTuple):
    """Some of a plain file: whole documents, or a part of its only one."""

    start: int
    end: int
    resumes: bool = False
    continues: bool = False


class Source(NamedTuple):
    name: str
    chunks: Callable[[int], Iterator[bytes]]  # given a size to aim for
    size: int | None = None
    is_decoded: bool = False  # it was text already, so its bytes are UTF-8 whatever the options say
    path: str | None = None
    identity: tuple[int, int] | None = None  # the device and inode of a regular file
    is_checksummed: bool = False  # so every byte has to pass through `chunks`
    span: Span | None = None  # what `chunks` and `size` are of, if not all of the file

    @property
    def is_repeatable(self) -> bool:
        return self.path is not None and self.size is not None

    @property
    def has_archive_suffix(self) -> bool:
        return self.name.lower().endswith(ARCHIVE_SUFFIXES)

    @property
    def inner_name(self) -> str:
        """Without the suffix of its compression."""
        return os.path.splitext(self.name)[0] if self.has_archive_suffix else self.name

    @property
    def suffix(self) -> str:
        return os.path.splitext(self.inner_name)[1].lower()


def open_paths(
    paths: Sequence[str], globs: Sequence[str] = (), *, takes_binary: bool = False, takes_counts: bool = False
) -> list[Source]:
    """Every path is checked now, so that a missing one stops the job before it starts."""
    if globs and not any(map(os.path.isdir, paths)):
        raise UsageError("--glob narrows a directory, and no input is one; name the directory too")
    sources = []
    for path in paths or [STDIN]:
        if path != STDIN and os.path.isdir(path):
            sources += _directory(path, globs, takes_binary, takes_counts)
        else:
            sources.append(_standard_input() if path == STDIN else _file(path))
    return sources


def _directory(directory: str, globs: Sequence[str], takes_binary: bool, takes_counts: bool) -> list[Source]:
    with reporting(directory):
        paths = list(files_under(directory, globs))
        ours = _our_files(paths, with_shards=not takes_binary)
        sources = [_file(path) for path in paths if path not in ours]
    unread = (source for source in sources if source.size is None or (not takes_binary and _is_binary(source)))
    skipped = [source.name for source in unread if not (takes_counts and holds_counts(source))]
    if skipped:
        more = f" and {len(skipped) - _NAMES_SHOWN:,} more" * (len(skipped) > _NAMES_SHOWN)
        warn(f"skipped {plural(len(skipped), 'binary file')}: {', '.join(skipped[:_NAMES_SHOWN])}{more}")
    if len(skipped) == len(sources):
        raise InputError(
            f"{directory} holds no text files" + (" that match; check --glob" if globs else "; check the path")
        )
    names = set(skipped)
    return [source for source in sources if source.name not in names]


def _our_files(paths: list[str], *, with_shards: bool) -> set[str]:
    """What an earlier `encode` has written among its own input."""
    ours = set(filter(is_manifest, paths))
    for path in sorted(ours) if with_shards else ():
        from tokcli.dataset.manifest import read_manifest

        with contextlib.suppress(InputError):
            ours |= {os.path.join(os.path.dirname(path), file.name) for file in read_manifest(path).files}
    return ours


def _is_binary(source: Source) -> bool:
    if source.suffix in (".parquet", ".pq"):
        return False
    head = _head(source)
    return head.startswith((b"%PDF-", COUNTS_MARK)) or (b"\0" in head and not bom_encoding(head))


def holds_counts(source: Source) -> bool:
    """Whether it is a file of `train --save-counts`."""
    try:
        return source.is_repeatable and not source.span and _head(source).startswith(COUNTS_MARK)
    except InputError:
        return False  # it may be meant to be read raw


def _head(source: Source) -> bytes:
    return next(decompressed(source.chunks(_BINARY_SAMPLE), source.name, _BINARY_SAMPLE), b"")


def relative_names(sources: Sequence[Source]) -> list[str]:
    """From the directory that holds them all, so that an output does not depend on where it was made."""
    paths = [os.path.abspath(source.path) for source in sources if source.path]
    root = os.path.commonpath([os.path.dirname(path) for path in paths]) if paths else ""
    return [os.path.relpath(source.path, root) if source.path else source.name for source in sources]


def total_size(sources: Sequence[Source]) -> int | None:
    """The size of the text, where the files' own sizes tell it."""
    plain = (source for source in sources if not source.has_archive_suffix and source.suffix != ".parquet")
    sizes = [source.size for source in plain if source.size is not None]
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
        with reporting("<stdin>"):
            yield from _read(0, size)

    with reporting("<stdin>"):
        status = os.fstat(0)
    return Source("<stdin>", chunks, _size(status), identity=identity(status))


def _file(path: str) -> Source:
    def chunks(size: int) -> Iterator[bytes]:
        with reporting(path), open(path, "rb", buffering=0) as stream:
            yield from _read(stream.fileno(), size)

    with reporting(path):
        status = os.stat(path)
        if not os.access(path, os.R_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    return Source(path, chunks, _size(status), path=path, identity=identity(status))


def identity(status: os.stat_result) -> tuple[int, int] | None:
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


def _size(status: os.stat_result) -> int | None:
    return status.st_size if stat.S_ISREG(status.st_mode) else None


@contextlib.contextmanager
def reporting(name: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"{name}: no such file; check the path") from None
    except OSError as error:
        raise InputError(
            f"cannot read {error.filename or name}: {error.strerror}; check the path and its permissions"
        ) from None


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
