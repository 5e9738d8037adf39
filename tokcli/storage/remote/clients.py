"""A client for each protocol, on fsspec's file systems. Credentials are left to those, which know the usual places.

A web server's file is read over fsspec's session. fsspec's own reads do not notice a file that has changed or a server
that ignores ranges, and they start again after a dropped connection. So the requests are made here.
"""

import contextlib
import os
import posixpath
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import unquote

import aiohttp
import fsspec
from fsspec.asyn import sync

from tokcli.core.background import Value, in_advance
from tokcli.core.errors import UsageError
from tokcli.storage.remote.failures import Backoff, ChangedError, StatusError, retrying, shielded
from tokcli.storage.urls import WEB_PROTOCOLS, protocol_of, shown

_READ_SIZE = 4 << 20
_SILENCE = 60  # seconds
_EXTRAS = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}
_VERSION_KEYS = ("ETag", "generation", "blob_id", "etag", "mtime")
_CONNECTIONS = 64
_OPEN_FILES = 256
_FRESH_SECONDS = 2.0  # The Hub's listings are dropped after such a pause, so that a later job sees what has changed.
_FOLDERS_SINGLY = 8


class _Version(NamedTuple):
    """What a server's headers say about one state of a file."""

    size: int | None  # None if the server gives no ranges, so that the file can be read only like a pipe
    tag: str


class _WebFile:
    """Sends the requests for one URL, and checks that each answer is of the same version."""

    def __init__(self, filesystem: Any, url: str, version: _Version | None, headers: Mapping[str, str] = {}) -> None:
        """If the `version` has no tag, that of the first response is taken."""
        self._filesystem, self._url, self._version = filesystem, url, version
        self._headers = {**headers, "Accept-Encoding": "identity"}
        # The Hub counts each request against a limit and then redirects it, so later ones go there directly.
        self._redirected: Any = None
        self._may_skip_redirect = True

    def look(self) -> _Version:
        """A GET is used, since a signed address does not allow HEAD."""

        def ask() -> _Version:
            with self._response(0, 1) as response:
                return _version_of(response)

        return retrying(ask)

    def chunks(self, start: int, end: int | None) -> Iterator[bytes]:
        """Yield a range, or with no `end` all that follows. After a failure, go on from the byte that was reached."""
        backoff = Backoff(has_connected=self._version is not None)
        while end is None or start < end:
            try:
                with self._response(start, end) as response:
                    self._require_unchanged(_version_of(response))
                    at = start if response.status == 206 else 0
                    while (end is None or at < end) and (parts := self._run(_read_some, response)):
                        for part in parts:
                            wanted, at = part[max(start - at, 0) : end and max(end - at, 0)], at + len(part)
                            if wanted:
                                backoff.note_progress()
                                start += len(wanted)
                                yield wanted
                if end is None:
                    return
                if start < end:
                    raise ConnectionError("the response was cut short")
            except Exception as error:
                backoff.wait_or_raise(error)

    def _require_unchanged(self, found: _Version) -> None:
        known = self._version
        if known and ((known.tag and found.tag and known.tag != found.tag) or found.size not in (None, known.size)):
            raise ChangedError
        if not (known and known.tag):
            self._version = _Version(known.size if known else found.size, found.tag)

    @contextlib.contextmanager
    def _response(self, start: int, end: int | None) -> Iterator[Any]:
        response = self._run(self._request, {} if end is None else {"Range": f"bytes={start}-{end - 1}"})
        try:
            if response.status in (404, 410):
                raise FileNotFoundError(self._url) if self._version is None else ChangedError()
            if response.status >= 400 and response.status != 416:
                raise StatusError(response.status, response.headers)
            yield response
        finally:
            self._filesystem.loop.call_soon_threadsafe(response.release)

    async def _request(self, range_: dict[str, str]) -> Any:
        session = await self._filesystem.set_session()
        if redirected := self._redirected:
            response = await session.get(redirected, headers={"Accept-Encoding": "identity", **range_})
            if response.status == 206:
                return response
            response.release()  # The signed address has expired, or was good for one range only.
            self._redirected, self._may_skip_redirect = None, False
        response = await session.get(self._filesystem.encode_url(self._url), headers=self._headers | range_)
        if response.status == 206 and self._may_skip_redirect and response.history:
            self._redirected = response.url
        return response

    def _run(self, function: Any, argument: Any) -> Any:
        return shielded(sync, self._filesystem.loop, function, argument)


async def _read_some(response: Any) -> list[bytes]:
    """Read a few megabytes at most. What has arrived before a failure is returned, and the next call raises it."""
    parts, size = list[bytes](), 0
    try:
        while size < _READ_SIZE and (part := await response.content.readany()):
            parts.append(part)
            size += len(part)
    except (aiohttp.ClientError, TimeoutError):
        # aiohttp raises the error ahead of the bytes that came before it, and has no public way to get those.
        parts += filter(None, [getattr(response.content, "_read_nowait", lambda size: b"")(-1)])
        if not parts:
            raise
    return parts


def _version_of(response: Any) -> _Version:
    headers = response.headers
    total = headers.get("Content-Range", "").rpartition("/")[2]
    is_empty = (response.status == 416 and not total) or (response.status == 200 and response.content_length == 0)
    size = int(total) if total.isdecimal() else 0 if is_empty else None
    return _Version(size, headers.get("ETag") or headers.get("Last-Modified") or "")


class Entry(NamedTuple):
    """One version of an object, or a directory."""

    url: str
    size: int | None = None  # None for a directory, and for a file that can be read only in order
    version: str = ""
    is_directory: bool = False


class Client:
    """The client for buckets, and for any other protocol that fsspec knows."""

    def __init__(self, filesystem: Any, protocol: str) -> None:
        self.filesystem, self._prefix = filesystem, f"{protocol}://"
        self._reader = lru_cache(_OPEN_FILES)(self._open)
        self._has_answered = False

    def look(self, url: str) -> Entry | None:
        try:
            return self._entry(self.ask(lambda: self.filesystem.info(url)))._replace(url=url)
        except FileNotFoundError:
            return None

    def names_in(self, url: str) -> list[str]:
        """A bucket has no empty directories, so one that is not there has no names."""
        with contextlib.suppress(FileNotFoundError):
            found = self.ask(lambda: self.filesystem.ls(url, detail=False))
            own = self.filesystem._strip_protocol(url).rstrip("/")
            return sorted({os.path.basename(name.rstrip("/")) for name in found if name.rstrip("/") != own})
        return []

    def files_under(self, url: str) -> list[Entry]:
        """Each file's URL starts with the directory's, as that is spelled."""
        root = self.ask(lambda: self.filesystem.info(url))["name"].rstrip("/")
        found = self.ask(lambda: self.filesystem.find(url, detail=True))
        return _in_order(
            self._entry(info)._replace(url=url.rstrip("/") + name[len(root) :])
            for name, info in found.items()
            if not name.endswith("/")  # Some tools mark a directory with an empty object.
        )

    def matching(self, pattern: str) -> list[Entry]:
        return _in_order(map(self._entry, self.ask(lambda: self.filesystem.glob(pattern, detail=True)).values()))

    def read(self, entry: Entry, start: int, end: int) -> list[bytes]:
        """Return a range in the parts in which it has arrived."""
        try:
            data: bytes = retrying(lambda: self._reader(entry)(start, end), has_connected=True)
        except OSError as error:
            if isinstance(error, FileNotFoundError) or type(error).__name__ == "FileExpired":
                raise ChangedError from None
            raise
        if len(data) != end - start:
            raise ChangedError
        return [data]

    def stream(self, entry: Entry) -> Iterator[bytes]:
        """Read a file whose size is not known."""
        with self.filesystem.open(entry.url, "rb") as file:
            yield from iter(lambda: file.read(1 << 20), b"")

    def _open(self, entry: Entry) -> Any:
        """Return a function that reads ranges of this version only, and that threads may share."""
        if self._prefix.startswith("s3"):  # An open file makes each request on the condition of its ETag.
            file = self.filesystem.open(entry.url, "rb", cache_type="none")
            if self._entry(file.details)[1:] != entry[1:]:
                raise ChangedError
            return file.cache.fetcher
        pinned = {"generation": entry.version} if _EXTRAS.get(self._prefix[:-3]) == "gcsfs" and entry.version else {}
        return lambda start, end: self.filesystem.cat_file(entry.url, start=start, end=end, **pinned)

    def ask(self, request: Callable[[], Value]) -> Value:
        value = retrying(request, has_connected=self._has_answered)
        self._has_answered = True
        return value

    def _entry(self, info: dict[str, Any]) -> Entry:
        url = info["name"] if "://" in info["name"] else self._prefix + info["name"]
        if info["type"] == "directory":
            return Entry(url, is_directory=True)
        version = next((info[key] for key in _VERSION_KEYS if info.get(key)), "")
        return Entry(url, info["size"], str(version).strip('"'))


class _HttpClient(Client):
    """A client that opens a file as a `_WebFile`."""

    def read(self, entry: Entry, start: int, end: int) -> list[bytes]:
        return list(self._reader(entry).chunks(start, end))

    def stream(self, entry: Entry) -> Iterator[bytes]:
        yield from self._reader(entry).chunks(0, None)


class _WebClient(_HttpClient):
    """A directory is an address that ends with a slash, and its files are the links on its page."""

    def look(self, url: str) -> Entry | None:
        if shown(url).endswith("/"):
            return Entry(url, is_directory=True)
        try:
            return Entry(url, *_WebFile(self.filesystem, url, None).look())
        except FileNotFoundError:
            return None

    def names_in(self, url: str) -> list[str]:
        return [name for name in super().names_in(os.path.join(url, "")) if "?" not in name]

    def files_under(self, url: str) -> list[Entry]:
        return self._looked_at(self.ask(lambda: self.filesystem.find(url)))

    def matching(self, pattern: str) -> list[Entry]:
        return self._looked_at(self.ask(lambda: self.filesystem.glob(pattern)))

    def _open(self, entry: Entry) -> _WebFile:
        is_known = entry.size is not None or entry.version
        return _WebFile(self.filesystem, entry.url, _Version(entry.size, entry.version) if is_known else None)

    def _looked_at(self, urls: list[str]) -> list[Entry]:
        """A page gives no sizes. A link with a query only sorts the page."""

        def look(url: str) -> Entry:
            if not (entry := self.look(url)):
                raise FileNotFoundError(url)
            return entry

        return _in_order(in_advance(look, [url for url in urls if "?" not in url], _CONNECTIONS // 4), unquote)


class _HubClient(_HttpClient):
    """The Hub is listed through its API, and its files are read as any web server's are."""

    def __init__(self, filesystem: Any, protocol: str) -> None:
        super().__init__(filesystem, protocol)
        self._asking, self._last_asked = threading.Lock(), 0.0
        self._folders: dict[str, list[str]] = {}  # that each repository has been asked about

    def look(self, url: str) -> Entry | None:
        with contextlib.suppress(FileNotFoundError):
            self.ask(lambda: self._list_ahead(url))
        return super().look(url)

    def ask(self, request: Callable[[], Value]) -> Value:
        """The Hub allows few calls to its API. They are made in turn, so that each finds the listings of the others."""

        def in_turn() -> Value:
            with self._asking:
                if time.monotonic() - self._last_asked > _FRESH_SECONDS:
                    self.filesystem.invalidate_cache()
                    self._folders.clear()
                try:
                    return request()
                finally:
                    self._last_asked = time.monotonic()

        return super().ask(in_turn)

    def _list_ahead(self, url: str) -> None:
        """Files in many folders cost one listing of the folder above them all."""
        found = self.filesystem.resolve_path(url)
        path, inside = found.unresolve(), getattr(found, "path_in_repo", "")
        if inside and posixpath.dirname(path) not in self.filesystem.dircache:
            (folders := self._folders.setdefault(path.removesuffix(inside), [])).append(posixpath.dirname(path))
            if len(folders) % _FOLDERS_SINGLY == 0:
                self.filesystem.find(posixpath.commonpath(folders))

    def _open(self, entry: Entry) -> Any:
        from huggingface_hub import hf_hub_url
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        found = retrying(lambda: self.filesystem.resolve_path(entry.url))  # Its answer is kept from the listing.
        if hasattr(found, "repo_id"):  # This asks the Hub nothing more.
            address = hf_hub_url(found.repo_id, found.path_in_repo, repo_type=found.repo_type, revision=found.revision)
        else:
            address = retrying(lambda: self.filesystem.url(entry.url))
        # The listing's version is a Git object's id, which is not the ETag that the file is served with.
        return _WebFile(client_for("https://").filesystem, address, _Version(entry.size, ""), build_hf_headers())


_clients: dict[tuple[str, int], Client] = {}


def client_for(url: str) -> Client:
    """Threads that come at once get the same client. A forked process cannot use its parent's connections."""
    key = protocol_of(url) or "", os.getpid()
    return _clients.get(key) or _clients.setdefault(key, _new_client(key[0]))


def _new_client(protocol: str) -> Client:
    if protocol in WEB_PROTOCOLS:
        # Proxies and ~/.netrc count, and the bytes arrive as they are stored.
        timeout = aiohttp.ClientTimeout(sock_connect=_SILENCE, sock_read=_SILENCE)
        session = {"trust_env": True, "timeout": timeout, "auto_decompress": False, "read_bufsize": _READ_SIZE}
        return _WebClient(_filesystem(protocol, client_kwargs=session), protocol)
    if protocol == "hf":
        return _HubClient(_filesystem(protocol), protocol)
    # A listing that was kept would hide what another run has written.
    options: dict[str, Any] = {"use_listings_cache": False}
    if _EXTRAS.get(protocol) == "s3fs":
        own = fsspec.config.conf.get(protocol, {}).get("config_kwargs", {})
        options["config_kwargs"] = {"max_pool_connections": _CONNECTIONS, **own}
    return Client(_filesystem(protocol, **options), protocol)


def _filesystem(protocol: str, **options: Any) -> Any:
    try:
        kind = fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        remedy = f"run: pip install {_EXTRAS[protocol]}" if protocol in _EXTRAS else str(error).rstrip(".")
        raise UsageError(f"{protocol}:// needs a package that is not installed; {remedy}") from None
    except ValueError:
        raise UsageError(f"unknown protocol {protocol}://; give an s3://, gs://, hf:// or https:// address") from None
    return kind(skip_instance_cache=True, **options)


def _in_order(entries: Any, spelling: Callable[[str], str] = str) -> list[Entry]:
    """Sort entries as a directory on a disk is read."""
    return sorted(entries, key=lambda entry: spelling(entry.url).split("/"))
