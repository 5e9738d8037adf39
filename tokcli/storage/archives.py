"""The members of tar and zip archives, each as a stream of chunks."""

import contextlib
import io
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any, NamedTuple

from tokcli.core.errors import InputError
from tokcli.storage.compression import SUFFIXES

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tbz2", ".txz", ".tzst", *(f".tar{suffix}" for suffix in SUFFIXES))
ZIP_MARKS = (b"PK\x03\x04", b"PK\x05\x06")
TAR_HEAD_SIZE = 265


class Member(NamedTuple):
    """One file in an archive."""

    parts: tuple[str, ...]  # of its path
    size: int
    chunks: Callable[[int], Iterator[bytes]] | None  # None for a link or a device. A tar's last until the next one


def is_tar(head: bytes) -> bool:
    return head[257:TAR_HEAD_SIZE] in (b"ustar\x0000", b"ustar  \0")


def tar_members(chunks: Iterator[bytes], name: str) -> Iterator[Member]:
    """Yield the files in the archive's own order, since a stream cannot be sorted."""
    import tarfile

    has_end_mark = False

    class Header(tarfile.TarInfo):
        """A tar header that raises an error if it is damaged or missing."""

        @classmethod
        def fromtarfile(cls, archive: Any) -> Any:
            """tarfile takes a damaged or missing header for the archive's end, which would lose the rest."""
            nonlocal has_end_mark
            try:
                header = super().fromtarfile(archive)
            except tarfile.HeaderError as error:
                kind = type(error).__name__
                has_end_mark = kind == "EOFHeaderError" or (has_end_mark and kind == "EmptyHeaderError")
                raise (error if has_end_mark else _damaged(name, error)) from None
            has_end_mark = False
            return header

    # With ignore_zeros, archives that were joined end to end are all read.
    options: dict[str, Any] = {"tarinfo": Header, "ignore_zeros": True, "encoding": "utf-8"}
    with _reporting_damage(name), tarfile.open(fileobj=_ChunkStream(chunks), mode="r|", **options) as archive:
        while info := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # tarfile would keep every header
            if not info.isdir():
                content = archive.extractfile(info) if info.isfile() else None
                yield Member(_parts(info.name), info.size, partial(_chunks, content, name) if content else None)


def zip_members(stream: IO[bytes], name: str) -> list[Member]:
    """List the files in the order in which a directory's are read."""
    import zipfile

    def chunks(info: zipfile.ZipInfo, size: int) -> Iterator[bytes]:
        if info.flag_bits & 1:
            raise InputError(f"{name}: {info.filename} is encrypted; unpack the archive first")
        with _reporting_damage(name), archive.open(info) as content:
            yield from _chunks(content, name, size)

    with _reporting_damage(name):
        archive = zipfile.ZipFile(stream)
    if {"[Content_Types].xml", "mimetype"} & set(archive.namelist()):
        raise InputError(f"{name} is an office document or an e-book, not text; export it as text or CSV")
    members = (
        Member(
            _parts(info.filename), info.file_size, None if info.external_attr >> 28 == 0o12 else partial(chunks, info)
        )
        for info in archive.infolist()
        if not info.is_dir()
    )
    return sorted(members, key=lambda member: member.parts)


def _parts(path: str) -> tuple[str, ...]:
    return tuple(part for part in path.split("/") if part not in ("", ".", ".."))


def _chunks(content: IO[bytes], name: str, size: int) -> Iterator[bytes]:
    with _reporting_damage(name):
        while chunk := content.read(size):
            yield chunk


class _ChunkStream(io.RawIOBase):
    """Presents an iterator of chunks as a file, for the library that reads an archive."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = filter(None, chunks), memoryview(b"")

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


@contextlib.contextmanager
def _reporting_damage(name: str) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except NotImplementedError as error:
        raise InputError(f"{name}: {error}; unpack the archive first") from None
    except Exception as error:  # tarfile, zipfile and each decompressor have kinds of their own
        raise _damaged(name, error) from None


def _damaged(name: str, problem: object) -> InputError:
    return InputError(f"{name}: the archive is cut short or damaged ({problem}); copy or download it again")
