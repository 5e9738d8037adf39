"""Which failures of a request are worth another try, and how the others are reported."""

import contextlib
import os
import random
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from tokcli.errors import TokcliError, require_range
from tokcli.storage.urls import protocol_of, shown

Value = TypeVar("Value")

_RETRIES = 8
_RETRIES_TO_CONNECT = 3  # A host that has never answered is more likely misspelled than busy.
_FIRST_WAIT, _LONGEST_WAIT = 0.25, 60.0
# Each client has exceptions of its own, and these words are in the names of those for a broken connection.
_BROKEN = ("Connect", "Timeout", "Payload", "Protocol", "ReadError", "ClientOSError")
_CREDENTIALS = {
    "s3": "check your AWS credentials, or set FSSPEC_S3_ANON=true for a public bucket",
    "gs": "check your Google Cloud credentials, or set FSSPEC_GS_TOKEN=anon for a public bucket",
    "hf": "set HF_TOKEN, and accept the repository's terms if it has any",
}


class ChangedError(Exception):
    """The object is no longer the version that was listed."""


class StatusError(Exception):
    """A web server has answered with an error."""

    def __init__(self, status: int, retry_after: str = "") -> None:
        self.status, self.retry_after = status, retry_after


class Backoff:
    """Counts the failures in a row of one transfer, and waits longer after each."""

    def __init__(self, *, has_connected: bool = True) -> None:
        chosen = os.environ.get("TOKCLI_RETRIES") or str(_RETRIES)
        require_range("TOKCLI_RETRIES", int(chosen) if chosen.isdecimal() else chosen, 0, 1000)
        self._most, self._has_connected, self._failures = int(chosen), has_connected, 0

    def note_progress(self) -> None:
        self._failures = 0

    def wait_or_raise(self, error: Exception) -> None:
        most = self._most if self._has_connected or _status(error) else min(self._most, _RETRIES_TO_CONNECT)
        if self._failures >= most or not _is_transient(error):
            raise error
        asked = getattr(error, "retry_after", "")
        # The waits vary, so that many workers do not come back at the same moment.
        usual = _FIRST_WAIT * 2**self._failures * (1 - random.SystemRandom().random() / 2)
        time.sleep(min(float(asked) if asked.isdecimal() else usual, _LONGEST_WAIT))
        self._failures += 1


def retrying(request: Callable[[], Value]) -> Value:
    backoff = Backoff(has_connected=False)
    while True:
        try:
            return request()
        except Exception as error:
            backoff.wait_or_raise(error)


@contextlib.contextmanager
def reporting(url: str, verb: str, kind: type[TokcliError]) -> Iterator[None]:
    """Word any failure but that of a missing file, which each caller deals with as it does on a disk."""
    try:
        yield
    except (TokcliError, FileNotFoundError, MemoryError):
        raise
    except ChangedError:
        raise kind(f"{shown(url)} has changed while it was read; run again when it is finished") from None
    except Exception as error:  # Each client has kinds of its own.
        raise kind(f"cannot {verb} {shown(url)}: {_explained(error, protocol_of(url) or '')}") from None


def is_forbidden(error: BaseException) -> bool:
    return _status(error) in (401, 403) or isinstance(error, PermissionError) or "Credential" in type(error).__name__


def _status(error: BaseException) -> int | None:
    found = (getattr(error, "status", None), getattr(getattr(error, "response", None), "status_code", None))
    return next((status for status in found if isinstance(status, int) and status), None)


def _is_transient(error: BaseException) -> bool:
    if status := _status(error):
        return status in (408, 429) or (status >= 500 and status != 501)
    names = " ".join(kind.__name__ for kind in type(error).__mro__)
    return any(word in names for word in _BROKEN) and "Certificate" not in names


def _explained(error: Exception, protocol: str) -> str:
    status = _status(error)
    cause = f"HTTP {status}" if status else (str(error).strip() or type(error).__name__).splitlines()[0][:200]
    cause = cause.rstrip(".")
    if is_forbidden(error):
        return f"access was refused ({cause}); {_CREDENTIALS.get(protocol, 'check the address and its credentials')}"
    if _is_transient(error) and status:
        return f"the server is still down or busy ({cause}); try again later, or raise TOKCLI_RETRIES"
    if _is_transient(error):
        return f"the connection keeps failing ({cause}); check the address and the network"
    return f"{cause}; check the address"
