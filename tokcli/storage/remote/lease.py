"""A lock in a bucket. No system releases it when its process dies, so its holder keeps writing it again.

Another run watches the object, so no clocks are compared. If it does not change, its holder is taken for dead.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator

from tokcli.errors import OutputError, TokcliError
from tokcli.storage.background import start_thread
from tokcli.storage.locks import taken_error
from tokcli.storage.remote import objects
from tokcli.storage.remote.clients import client_for
from tokcli.storage.remote.failures import reporting

_BEAT_SECONDS = 1.5  # Google Cloud Storage allows one write a second to an object.
_BEATS_MISSED = 5


@contextlib.contextmanager
def leased(url: str, output: str, *, waits: bool) -> Iterator[Callable[[], None]]:
    """Yield a function that fails if the lock has been lost, as it is when this process was stopped for long."""
    objects.require_writable(output)
    token, has_ended = os.urandom(16).hex().encode(), threading.Event()

    def require_held() -> None:
        if not _content(url, output).startswith(token):
            raise taken_error(output)

    def keep_alive() -> None:
        beats = 0
        while not has_ended.wait(_BEAT_SECONDS):
            with contextlib.suppress(TokcliError):
                require_held()
                objects.write(url, b"%b %d" % (token, beats := beats + 1))

    while _is_alive(url, output):
        if not waits:
            raise taken_error(output)
    objects.write(url, token, output)
    require_held()
    thread = start_thread(keep_alive)
    try:
        yield require_held
    finally:
        has_ended.set()
        if thread:
            thread.join()
        with contextlib.suppress(TokcliError):
            require_held()
            objects.remove(url)


def _is_alive(url: str, output: str) -> bool:
    first = now = _content(url, output)
    deadline = time.monotonic() + _BEATS_MISSED * _BEAT_SECONDS
    while now and now == first and time.monotonic() < deadline:
        time.sleep(_BEAT_SECONDS / 4)
        now = _content(url, output)
    return bool(now) and now != first


def _content(url: str, output: str) -> bytes:
    """One request reads it, since it may change at any moment."""
    with contextlib.suppress(FileNotFoundError), reporting(output, "write", OutputError):
        client = client_for(url)
        return bytes(client.ask(lambda: client.filesystem.cat_file(url, start=0, end=64)))
    return b""
