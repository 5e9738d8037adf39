"""The counterparts for URLs of the functions in `files` and `output`."""

import contextlib
import errno
import io
import os
from collections.abc import Callable
from typing import Any

from tokcli.errors import OutputError, TokcliError
from tokcli.storage.remote.clients import Entry, client_for
from tokcli.storage.remote.failures import is_forbidden, reporting
from tokcli.storage.remote.input import RemoteFile
from tokcli.storage.remote.read_ahead import RemoteStream
from tokcli.storage.urls import WEB_PROTOCOLS, protocol_of, shown

_BUFFER_SIZE = 1 << 20


def look(url: str) -> Entry | None:
    """A failure is not taken for a missing file, since a run would then replace what it cannot see."""
    with reporting(url, "read", TokcliError):
        try:
            return client_for(url).look(url)
        except Exception as error:
            # Many web servers forbid what they do not have, such as a config beside a signed tokenizer.json.
            if is_forbidden(error) and protocol_of(url) in WEB_PROTOCOLS:
                return None
            raise


def file_at(url: str) -> RemoteFile:
    entry = look(url)
    if entry is None or entry.is_directory:
        code = errno.EISDIR if entry else errno.ENOENT
        raise OSError(code, os.strerror(code))
    return RemoteFile.of(entry)


def names_in(url: str) -> list[str]:
    with reporting(url, "list", TokcliError):
        return client_for(url).names_in(url)


def open_binary(url: str, limit: int) -> io.BufferedReader:
    """A server that gives no ranges is read at once, to a little past the `limit`."""
    file = file_at(url)
    if file.size is not None:
        return io.BufferedReader(RemoteStream(file.fetch_parts, file.size), _BUFFER_SIZE)
    return io.BufferedReader(io.BytesIO(start_of(file, limit + 1)))


def start_of(file: RemoteFile, size: int) -> bytes:
    if file.size is not None:
        return file.read(0, size)
    data = bytearray()
    for chunk in file.chunks(_BUFFER_SIZE):
        data += chunk
        if len(data) >= size:
            break
    return bytes(data[:size])


def _change(url: str, request: Callable[[Any], Any], name: str | None = None) -> None:
    """Make a request of the file system. `name` is the output that a hidden object is for."""
    try:
        with reporting(name or url, "write", OutputError):
            require_writable(url)
            client = client_for(url)
            client.ask(lambda: request(client.filesystem))
    except FileNotFoundError:
        raise OutputError(f"cannot write {shown(name or url)}: its bucket does not exist; create it first") from None


def require_writable(url: str) -> None:
    if protocol_of(url) in (*WEB_PROTOCOLS, "hf", "file"):
        raise OutputError(f"cannot write {shown(url)}: tokcli only reads such addresses; name a path or a bucket")


def upload(path: str, url: str, name: str) -> None:
    _change(url, lambda filesystem: filesystem.put_file(path, url), name)


def write(url: str, data: bytes, name: str | None = None) -> None:
    _change(url, lambda filesystem: filesystem.pipe_file(url, data), name)


def move(url: str, name: str) -> None:
    """A bucket cannot rename, so its server copies the object."""
    _change(name, lambda filesystem: filesystem.cp_file(url, name))
    remove(url)


def remove(url: str, *, is_directory: bool = False) -> None:
    def request(filesystem: Any) -> None:
        with contextlib.suppress(FileNotFoundError):
            for name in filesystem.find(url) if is_directory else [url]:
                filesystem.rm_file(name)

    _change(url, request)
