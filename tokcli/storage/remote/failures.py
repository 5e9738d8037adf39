"""Which failures of a request are worth another try, and how the others are reported."""

import contextlib
import os
import random
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping

from tokcli.core.background import Value, in_background
from tokcli.core.errors import TokcliError, require_range
from tokcli.core.limits import LIMITS
from tokcli.core.progress import announce
from tokcli.storage.urls import protocol_of, shown

_RETRIES = 8
_RETRIES_TO_CONNECT = 3  # A host that has never answered is more likely misspelled than busy.
_LONGEST_ASKED = 900.0  # The Hub's windows last five minutes.
_WORTH_A_NOTICE = 2.0  # seconds
# Each client has exceptions of its own, and these words are in the names of those for a broken connection.
_BROKEN = ("Connect", "Timeout", "Payload", "Protocol", "ReadError", "ClientOSError", "Streaming", "IncompleteRead")
_CREDENTIALS = {
    "s3": "check your AWS credentials, or set FSSPEC_S3_ANON=true for a public bucket",
    "gs": "check your Google Cloud credentials, or set FSSPEC_GS_TOKEN=anon for a public bucket",
    "hf": "set HF_TOKEN, and accept the repository's terms if it has any",
}

_announced_until = 0.0


class ChangedError(Exception):
    """The object is no longer the version that was listed."""


class StatusError(Exception):
    """A web server has answered with an error."""

    def __init__(self, status: int, headers: Mapping[str, str]) -> None:
        self.status, self.headers = status, headers


class Backoff:
    """Counts the failures in a row of one transfer, and waits longer after each."""

    def __init__(self, *, has_connected: bool = True) -> None:
        chosen = os.environ.get("TOKCLI_RETRIES") or str(_RETRIES)
        require_range("TOKCLI_RETRIES", int(chosen) if chosen.isdecimal() else chosen, 0, 1000)
        self._most, self._has_connected, self._failures = int(chosen), has_connected, 0

    def note_progress(self) -> None:
        self._has_connected, self._failures = True, 0

    def may_retry(self, error: BaseException) -> bool:
        most = self._most if self._has_connected or _status(error) else min(self._most, _RETRIES_TO_CONNECT)
        return self._failures < most and _is_transient(error)

    def wait_or_raise(self, error: BaseException) -> None:
        if not self.may_retry(error):
            raise error
        usual = min(LIMITS.first_wait * 2 ** min(self._failures, 20), LIMITS.longest_wait)
        usual *= random.SystemRandom().uniform(0.5, 1)  # Many workers must not come back at the same moment.
        if (asked := _asked_wait(error)) is not None:
            announce_wait(asked)
        time.sleep(usual if asked is None else asked)
        self._failures += 1


def announce_wait(seconds: float) -> None:
    """Many requests meet a limit at once, and the user is told once."""
    global _announced_until
    if seconds >= _WORTH_A_NOTICE and (now := time.monotonic()) >= _announced_until:
        _announced_until = now + seconds
        announce(f"the server limits requests, and asks for a wait of {seconds:.0f} s")


def _asked_wait(error: BaseException) -> float | None:
    """The Hub sends `RateLimit: "resolvers";r=0;t=N`, which says that no request is left for N seconds."""
    headers = getattr(getattr(error, "response", error), "headers", {})
    waits = [int(after)] if (after := headers.get("Retry-After", "")).isdecimal() else []
    for limit in headers.get("RateLimit", "").split(","):
        values = dict(re.findall(r";\s*([rt])\s*=\s*(\d+)", limit))
        if values.get("r") == "0" and "t" in values:
            waits.append(int(values["t"]) + 1)  # The seconds may have been rounded down.
    return min(max(waits), _LONGEST_ASKED) if waits else None


def shielded(function: Callable[..., Value], *arguments: object) -> Value:
    """Call a library that waits on Conditions, whose locks a signal's exception can leave held, off the main thread."""
    is_main = threading.current_thread() is threading.main_thread()
    return in_background(function, *arguments).result() if is_main else function(*arguments)


def retrying(request: Callable[[], Value], *, has_connected: bool = False) -> Value:
    backoff = Backoff(has_connected=has_connected)
    while True:
        try:
            return shielded(request)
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
    """s3fs raises OSErrors, with botocore's error as their cause. Their own words serve, but for a busy server."""
    reply = getattr(error.__cause__, "response", None)
    of_s3 = reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0) if isinstance(reply, dict) else 0
    found = (
        getattr(error, "status", None),
        getattr(getattr(error, "response", None), "status_code", None),
        getattr(error, "code", None) if type(error).__name__ == "HttpError" else None,  # gcsfs
        of_s3 * _is_busy(of_s3),
    )
    return next((status for status in found if isinstance(status, int) and status), None)


def _is_busy(status: int) -> bool:
    return status in (408, 429) or (status >= 500 and status != 501)


def _is_transient(error: BaseException) -> bool:
    if status := _status(error):
        return _is_busy(status)
    names = " ".join(kind.__name__ for kind in type(error).__mro__)
    return any(word in names for word in _BROKEN) and "Certificate" not in names


def cause_of(error: Exception) -> str:
    status = _status(error)
    return (
        f"HTTP {status}" if status else (str(error).strip() or type(error).__name__).splitlines()[0][:200].rstrip(".")
    )


def _explained(error: Exception, protocol: str) -> str:
    status, cause = _status(error), cause_of(error)
    if is_forbidden(error):
        return f"access was refused ({cause}); {_CREDENTIALS.get(protocol, 'check the address and its credentials')}"
    if _is_transient(error) and status:
        return f"the server is still down or busy ({cause}); try again later, or raise TOKCLI_RETRIES"
    if _is_transient(error):
        return f"the connection keeps failing ({cause}); check the address and the network"
    return f"{cause}; check the address"
