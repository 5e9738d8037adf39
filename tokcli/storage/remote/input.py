"""An input that a URL names. It is read as it was when the job listed it, or the read fails."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import IO, cast

from tokcli.errors import InputError
from tokcli.storage.input import InputFile
from tokcli.storage.remote.clients import Entry, client_for
from tokcli.storage.remote.failures import reporting
from tokcli.storage.remote.read_ahead import Download, RemoteStream
from tokcli.storage.urls import WEB_PROTOCOLS, protocol_of, shown

_HEAD_SIZE = 1 << 16
_HEADS_KEPT = 128


class RemoteFile(InputFile):
    """One version of an object on a server or in a bucket."""

    __slots__ = ()

    @classmethod
    def of(cls, entry: Entry) -> "RemoteFile":
        return cls(entry.url, entry.size, None if entry.size is None else shown(entry.url), entry.version)

    @property
    def is_remote(self) -> bool:
        return True

    @property
    def name(self) -> str:
        return shown(self.path or "")

    @property
    def version(self) -> str:
        """Return what the server calls this content, such as its ETag. A time does not count."""
        is_time = " " in str(self.modified) or protocol_of(self.name) not in (*WEB_PROTOCOLS, "s3", "gs", "gcs", "hf")
        return "" if is_time else str(self.modified).strip('"')

    def read(self, start: int, end: int) -> bytes:
        # A file's kind is told from its first bytes, which are asked for several times.
        return _head(self)[start:end] if end <= _HEAD_SIZE and self.modified else self.fetch(start, end)

    def fetch(self, start: int, end: int) -> bytes:
        return b"".join(self.fetch_parts(start, end))

    def fetch_parts(self, start: int, end: int) -> list[bytes]:
        end = min(end, self.size or 0)
        with reading(self.name):
            return client_for(self.name).read(self._entry(), start, end) if start < end else []

    def downloads(self, ranges: Iterable[Sequence[int]]) -> list[Download]:
        return [Download(self.fetch_parts, start, min(end, self.size or 0)) for start, end in ranges]

    def chunks_of_range(self, start: int, end: int, size: int) -> Iterator[bytes]:
        download = Download(self.fetch_parts, start, end)
        for at in range(start, end, size):
            stop = min(at + size, end)
            yield self.read(at, stop) if stop <= _HEAD_SIZE else download.read(at, stop)

    def chunks(self, size: int) -> Iterator[bytes]:
        if self.size is not None:
            yield from self.chunks_of_range(0, self.size, size)
            return
        with reading(self.name):
            for chunk in client_for(self.name).stream(self._entry()):
                yield from (chunk[at : at + size] for at in range(0, len(chunk), size))

    @contextlib.contextmanager
    def opened(self, downloads: Sequence[Download] = ()) -> Iterator[IO[bytes]]:
        with RemoteStream(self.fetch_parts, self.size or 0, downloads) as stream:
            yield cast(IO[bytes], stream)

    def _entry(self) -> Entry:
        return Entry(self.path or "", self.size, str(self.modified))


@lru_cache(_HEADS_KEPT)
def _head(file: RemoteFile) -> bytes:
    return file.fetch(0, _HEAD_SIZE)


@contextlib.contextmanager
def reading(url: str) -> Iterator[None]:
    try:
        with reporting(url, "read", InputError):
            yield
    except FileNotFoundError:
        raise InputError(f"{shown(url)}: no such file; check the address") from None
