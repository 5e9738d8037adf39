"""The store of all that URLs name, through fsspec.

The ranges of an object are fetched before they are read, several at a time, so that latency costs little.
"""

import contextlib
import errno
import io
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import IO, Any, cast

from tokcli.core.background import Item, Pending, Threads, Value, in_advance, in_background
from tokcli.core.errors import InputError, OutputError, TokcliError, UsageError, flag, stop_if_strict
from tokcli.core.limits import LIMITS
from tokcli.storage.directories import matches_any
from tokcli.storage.input import Folder, InputFile
from tokcli.storage.local import PendingFile, partial_path, reporting_failure, taken_error
from tokcli.storage.remote.clients import Entry, client_for
from tokcli.storage.remote.failures import cause_of, is_forbidden, reporting
from tokcli.storage.urls import WEB_PROTOCOLS, is_pattern, protocol_of, shown

# It returns a range in parts. Joining them on each fetching thread would leave megabytes in each of malloc's arenas.
_Fetch = Callable[[int, int], list[bytes]]

_FIRST_DEPTH, _MOST_DEPTH = 2, 8  # pieces on their way, for one range that is being read
_LEAST_FETCH = 1 << 16
_BUFFER_SIZE = 1 << 20
_REQUESTS_AT_ONCE = 32
_BEATS_MISSED = 5
_HEADS_KEPT = 128


class _Download:
    """One range, which is read about in order. It fetches further ahead each time that its reader has had to wait."""

    def __init__(self, fetch: _Fetch, start: int, end: int) -> None:
        self._fetch, self.start, self.end = fetch, start, end
        self._pieces: dict[int, Pending[list[bytes]]] = {}  # by their starts
        self._depth = _FIRST_DEPTH

    def begin(self, at: int | None = None) -> int:
        """Start fetching, and return the number of bytes that are held or on their way."""
        at = self.start if at is None else at
        stop = min(at + self._depth * LIMITS.remote_piece, self.end)
        for start in range(at, stop, LIMITS.remote_piece):
            if start not in self._pieces:
                self._pieces[start] = in_background(self._fetch, start, min(start + LIMITS.remote_piece, self.end))
        return stop - at

    def read(self, start: int, end: int) -> bytes:
        first, parts = start - (start - self.start) % LIMITS.remote_piece, []
        # One piece stays behind the reader, since the first page of a Parquet column is read twice.
        self._pieces = {at: piece for at, piece in self._pieces.items() if at >= first - LIMITS.remote_piece}
        for at in range(first, min(end, self.end), LIMITS.remote_piece):
            self.begin(at)
            if not self._pieces[at].is_done and self._depth < _MOST_DEPTH:
                self._depth += 1
            offset = at
            for part in self._pieces[at].result():
                if start < offset + len(part) and offset < end:
                    parts.append(memoryview(part)[max(start - offset, 0) : end - offset])
                offset += len(part)
        return b"".join(parts)

    def chunks(self, size: int) -> Iterator[bytes]:
        for at in range(self.start, self.end, size):
            yield self.read(at, at + size)
        self.drop()

    def drop(self) -> None:
        self._pieces = {}


class _RemoteStream(io.RawIOBase):
    """An object as a file that a library can seek in. It reads ahead in the given ranges, and in sequential reads."""

    def __init__(self, fetch: _Fetch, size: int, downloads: Sequence[_Download] = ()) -> None:
        self._fetch, self._size, self._downloads = fetch, size, downloads
        self._other, self._at = _Download(fetch, 0, 0), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(offset + (0, self._at, self._size)[whence], 0)
        return self._at

    def read(self, size: int = -1) -> bytes:
        end, parts = self._size if size < 0 else min(self._at + size, self._size), []
        while self._at < end:
            download = self._download_at(end)
            parts.append(download.read(self._at, min(end, download.end)))
            self._at += len(parts[-1])
        return b"".join(parts)

    def close(self) -> None:
        for download in (*self._downloads, self._other):
            download.drop()
        super().close()

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _download_at(self, end: int) -> _Download:
        for download in (*self._downloads, self._other):
            if download.start <= self._at < download.end:
                return download
        last = self._other
        size = 4 * (last.end - last.start) if last.end == self._at else 0
        self._other = _Download(self._fetch, self._at, min(max(end, self._at + max(size, _LEAST_FETCH)), self._size))
        return self._other


class _RemoteFile(InputFile):
    """One version of an object. It is read as it was when the job listed it, or the read fails."""

    __slots__ = ()

    @classmethod
    def of(cls, entry: Entry) -> "_RemoteFile":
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
        return _head(self)[start:end] if end <= LIMITS.remote_head and self.modified else self.fetch(start, end)

    def fetch(self, start: int, end: int) -> bytes:
        return b"".join(self.fetch_parts(start, end))

    def fetch_parts(self, start: int, end: int) -> list[bytes]:
        end = min(end, self.size or 0)
        with _reading(self.name):
            return client_for(self.name).read(self._entry(), start, end) if start < end else []

    def downloads(self, ranges: Iterable[Sequence[int]]) -> list[_Download]:
        return [_Download(self.fetch_parts, start, min(end, self.size or 0)) for start, end in ranges]

    def chunks_of_range(self, start: int, end: int, size: int) -> Iterator[bytes]:
        download = _Download(self.fetch_parts, start, end)
        for at in range(start, end, size):
            stop = min(at + size, end)
            yield self.read(at, stop) if stop <= LIMITS.remote_head else download.read(at, stop)

    def chunks(self, size: int) -> Iterator[bytes]:
        if self.size is not None:
            yield from self.chunks_of_range(0, self.size, size)
            return
        with _reading(self.name):
            for chunk in client_for(self.name).stream(self._entry()):
                yield from (chunk[at : at + size] for at in range(0, len(chunk), size))

    @contextlib.contextmanager
    def opened(self, downloads: Sequence[_Download] = ()) -> Iterator[IO[bytes]]:
        with _RemoteStream(self.fetch_parts, self.size or 0, downloads) as stream:
            yield cast(IO[bytes], stream)

    def _entry(self) -> Entry:
        return Entry(self.path or "", self.size, str(self.modified))


@lru_cache(_HEADS_KEPT)
def _head(file: _RemoteFile) -> bytes:
    return file.fetch(0, LIMITS.remote_head)


@contextlib.contextmanager
def _reading(url: str) -> Iterator[None]:
    try:
        with reporting(url, "read", InputError):
            yield
    except FileNotFoundError:
        raise InputError(f"{shown(url)}: no such file; check the address") from None


class RemoteStore:
    """The `Store` for buckets, the Hugging Face Hub and web servers."""

    is_remote = True

    def exists(self, url: str) -> bool:
        return _look(url) is not None

    def is_file(self, url: str) -> bool:
        return bool((entry := _look(url)) and not entry.is_directory)

    def is_directory(self, url: str) -> bool:
        return bool((entry := _look(url)) and entry.is_directory)

    def size(self, url: str) -> int:
        return self.file_at(url).size or 0

    def identity(self, url: str) -> str | None:
        return shown(url) if self.is_file(url) else None

    def file_at(self, url: str) -> _RemoteFile:
        entry = _look(url)
        if entry is None or entry.is_directory:
            code = errno.EISDIR if entry else errno.ENOENT
            raise OSError(code, os.strerror(code))
        return _RemoteFile.of(entry)

    def named_by(self, url: str) -> list[_RemoteFile | str]:
        with _reading(url):
            client = client_for(url)
            entries = client.matching(url) if is_pattern(url) else []
            # As in a shell, a wildcard does not stand for a hidden name.
            entries = [entry for entry in entries if entry.url.count("/.") <= url.count("/.")]
            if not entries and "*" not in shown(url) and (entry := client.look(url)):
                entries = [entry]
        if not entries:
            problem = "nothing matches this pattern" if is_pattern(url) else "no such file"
            raise InputError(
                f"{shown(url)}: {problem}; check the address" + ", and HF_TOKEN" * (protocol_of(url) == "hf")
            )
        return [entry.url if entry.is_directory else _RemoteFile.of(entry) for entry in entries]

    def names_in(self, url: str) -> list[str]:
        with reporting(url, "list", TokcliError):
            return client_for(url).names_in(url)

    def folder(self, url: str, globs: Sequence[str], *, honours_gitignore: bool) -> Folder:
        if honours_gitignore:
            raise UsageError(
                f"{flag('--gitignore', True)} is for a directory on a disk, and {url} is not one; use {flag('--glob')}"
            )
        with _reading(url):
            entries = client_for(url).files_under(url)
        found, hidden = {}, []
        for entry in entries:
            parts = entry.url[len(url) :].strip("/").split("/")
            if any(part.startswith(".") for part in parts):
                hidden.append(entry.url)
            elif not entry.is_directory and (not globs or matches_any(parts, globs)):
                found[entry.url] = _RemoteFile.of(entry)

        def with_heads(
            urls: list[str], size: int, needs_head: Callable[[InputFile], bool]
        ) -> Iterator[tuple[InputFile, bytes | None]]:
            files = (found[url] for url in urls)
            return self.each(lambda file: (file, file.read(0, size) if needs_head(file) else None), files)

        return Folder(list(found), [], hidden, with_heads)

    def open_binary(self, url: str) -> io.BufferedReader:
        file = self.file_at(url)
        if file.size is not None:
            return io.BufferedReader(_RemoteStream(file.fetch_parts, file.size), _BUFFER_SIZE)
        # The server gives no ranges, so the file is read now, to just past the limit.
        return io.BufferedReader(io.BytesIO(_start_of(file.chunks(_BUFFER_SIZE), LIMITS.whole_file + 1)))

    @contextlib.contextmanager
    def open_on_disk(self, url: str, needed: int | None) -> Iterator[IO[bytes]]:
        with tempfile.TemporaryFile() as copy:
            for chunk in self.file_at(url).chunks(_BUFFER_SIZE):
                copy.write(chunk)
                if needed is not None and copy.tell() >= needed:
                    break
            copy.flush()
            yield copy

    def read_start(self, url: str, size: int) -> bytes:
        file = self.file_at(url)
        return _start_of(file.chunks(_BUFFER_SIZE), size) if file.size is None else file.read(0, size)

    def each(self, function: Callable[[Item], Value], items: Iterable[Item]) -> Iterator[Value]:
        return in_advance(function, items, _REQUESTS_AT_ONCE)

    def pending_file(self, url: str, tag: str | None, *, syncs: bool) -> PendingFile:
        return _PendingObject(url, tag)

    def try_writing(self, url: str, *, is_directory: bool) -> None:
        _write(trial := partial_path(os.path.join(url, "trial") if is_directory else url, "trial"), b"", url)
        _remove(trial)

    def append(self, url: str, data: bytes, *, syncs: bool) -> None:
        """An object can only be written again."""
        with reporting_failure(url), self.open_binary(url) as earlier:
            _write(url, earlier.read() + data)

    def move(self, url: str, name: str) -> None:
        """A bucket cannot rename, so its server copies the object."""
        _change(name, lambda filesystem: filesystem.cp_file(url, name))
        _remove(url)

    def remove(self, url: str) -> None:
        _remove(url)

    def remove_directory(self, url: str, *, only_if_empty: bool) -> None:
        if not only_if_empty:
            _remove(url, is_directory=True)

    def make_directories(self, url: str) -> None:
        """A bucket has no directories but in the names of its objects."""

    def sync_directory(self, url: str) -> None:
        """A request that has been answered is safe already."""

    @contextlib.contextmanager
    def locked(self, url: str, output: str, *, waits: bool = False) -> Iterator[Callable[[], None]]:
        """No system releases this lock when its process dies, so its holder keeps writing it again.

        Another run watches the object, so no clocks are compared. If it does not change, its holder is taken for dead.
        So a process that was stopped for long can lose the lock.
        """
        _require_writable(output)
        token, has_ended = os.urandom(16).hex().encode(), threading.Event()

        def require_held() -> None:
            if not _content(url, output).startswith(token):
                raise taken_error(output)

        def keep_alive() -> None:
            beats = 0
            while not has_ended.wait(LIMITS.lock_beat):
                with contextlib.suppress(TokcliError):
                    require_held()
                    _write(url, b"%b %d" % (token, beats := beats + 1))

        while _is_alive(url, output):
            if not waits:
                raise taken_error(output)
        _write(url, token, output)
        require_held()
        (threads := Threads()).add(keep_alive)
        try:
            yield require_held
        finally:
            has_ended.set()
            threads.join()
            with contextlib.suppress(TokcliError):
                require_held()
                _remove(url)


class _PendingObject(PendingFile):
    """An object that is written to a temporary file, since threads write at any position, and then uploaded.

    An upload is atomic. So `publish` needs no hidden name, and `close` has one only for a transaction's sake.
    """

    def __init__(self, url: str, tag: str | None) -> None:
        _require_writable(url)
        super().__init__(
            os.path.join(tempfile.gettempdir(), f"upload-{os.urandom(6).hex()}"), syncs=False, is_private=True
        )
        self.name, self.destination = url, partial_path(url, tag or os.urandom(6).hex())
        self._is_uploaded = False

    def close(self) -> None:
        self._upload(self.destination)
        self._is_uploaded = True

    def publish(self) -> None:
        stop_if_strict()
        self._upload(self.name)

    def discard(self) -> None:
        super().discard()
        if self._is_uploaded:
            with contextlib.suppress(TokcliError):
                _remove(self.destination)

    def _upload(self, url: str) -> None:
        _change(url, lambda filesystem: filesystem.put_file(self.path, url), self.name)
        super().discard()


def download(url: str, limit: int) -> bytes:
    """Return at most `limit` bytes of a small file, with one request. Any failure is an OSError."""
    try:
        return _start_of(client_for(url).stream(Entry(url)), limit)
    except Exception as error:  # Each client has kinds of its own.
        raise OSError("Not Found" if isinstance(error, FileNotFoundError) else cause_of(error)) from None


def _look(url: str) -> Entry | None:
    """A failure is not taken for a missing file, since a run would then replace what it cannot see."""
    with reporting(url, "read", TokcliError):
        try:
            return client_for(url).look(url)
        except Exception as error:
            # Many web servers forbid what they do not have, such as a config beside a signed tokenizer.json.
            if is_forbidden(error) and protocol_of(url) in WEB_PROTOCOLS:
                return None
            raise


def _start_of(chunks: Iterator[bytes], size: int) -> bytes:
    data = bytearray()
    for chunk in chunks:
        data += chunk
        if len(data) >= size:
            break
    return bytes(data[:size])


def _change(url: str, request: Callable[[Any], Any], name: str | None = None) -> None:
    """Make a request of the file system. `name` is the output that a hidden object is for."""
    try:
        with reporting(name or url, "write", OutputError):
            _require_writable(url)
            client = client_for(url)
            client.ask(lambda: request(client.filesystem))
    except FileNotFoundError:
        raise OutputError(f"cannot write {shown(name or url)}: its bucket does not exist; create it first") from None


def _require_writable(url: str) -> None:
    if protocol_of(url) in (*WEB_PROTOCOLS, "hf", "file"):
        raise OutputError(f"cannot write {shown(url)}: tokcli only reads such addresses; name a path or a bucket")


def _write(url: str, data: bytes, name: str | None = None) -> None:
    _change(url, lambda filesystem: filesystem.pipe_file(url, data), name)


def _remove(url: str, *, is_directory: bool = False) -> None:
    def request(filesystem: Any) -> None:
        with contextlib.suppress(FileNotFoundError):
            for name in filesystem.find(url) if is_directory else [url]:
                filesystem.rm_file(name)

    _change(url, request)


def _is_alive(url: str, output: str) -> bool:
    first = now = _content(url, output)
    deadline = time.monotonic() + _BEATS_MISSED * LIMITS.lock_beat
    while now and now == first and time.monotonic() < deadline:
        time.sleep(LIMITS.lock_beat / 4)
        now = _content(url, output)
    return bool(now) and now != first


def _content(url: str, output: str) -> bytes:
    """One request reads it, since it may change at any moment."""
    with contextlib.suppress(FileNotFoundError), reporting(output, "write", OutputError):
        client = client_for(url)
        return bytes(client.ask(lambda: client.filesystem.cat_file(url, start=0, end=64)))
    return b""
