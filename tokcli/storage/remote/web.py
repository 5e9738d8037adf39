"""Reading one version of a file from a web server, over fsspec's session.

fsspec's own reads do not notice a file that has changed or a server that ignores ranges, and they start again after a
dropped connection. So the requests are made here.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import aiohttp
from fsspec.asyn import sync

from tokcli.storage.remote.failures import Backoff, ChangedError, StatusError, retrying, shielded

_READ_SIZE = 4 << 20
_SILENCE = 60  # seconds


class Version(NamedTuple):
    """What a server's headers say about one state of a file."""

    size: int | None  # None if the server gives no ranges, so that the file can be read only like a pipe
    tag: str


def session_options() -> dict[str, Any]:
    """Proxies and ~/.netrc count, and the bytes arrive as they are stored."""
    timeout = aiohttp.ClientTimeout(sock_connect=_SILENCE, sock_read=_SILENCE)
    return {"trust_env": True, "timeout": timeout, "auto_decompress": False, "read_bufsize": _READ_SIZE}


class WebFile:
    """Sends the requests for one URL, and checks that each answer is of the same version."""

    def __init__(self, filesystem: Any, url: str, version: Version | None, headers: Mapping[str, str] = {}) -> None:
        """If the `version` has no tag, that of the first response is taken."""
        self._filesystem, self._url, self._version = filesystem, url, version
        self._headers = {**headers, "Accept-Encoding": "identity"}
        # The Hub counts each request against a limit and then redirects it, so later ones go there directly.
        self._redirected: Any = None
        self._may_skip_redirect = True

    def look(self) -> Version:
        """A GET is used, since a signed address does not allow HEAD."""

        def ask() -> Version:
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

    def _require_unchanged(self, found: Version) -> None:
        known = self._version
        if known and ((known.tag and found.tag and known.tag != found.tag) or found.size not in (None, known.size)):
            raise ChangedError
        if not (known and known.tag):
            self._version = Version(known.size if known else found.size, found.tag)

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


def _version_of(response: Any) -> Version:
    headers = response.headers
    total = headers.get("Content-Range", "").rpartition("/")[2]
    is_empty = (response.status == 416 and not total) or (response.status == 200 and response.content_length == 0)
    size = int(total) if total.isdecimal() else 0 if is_empty else None
    return Version(size, headers.get("ETag") or headers.get("Last-Modified") or "")
