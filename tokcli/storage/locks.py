"""A lock that the operating system releases when its process dies, so that a killed run never leaves it stuck."""

import contextlib
import os
from collections.abc import Callable, Iterator

from tokcli.errors import OutputError, warn
from tokcli.storage.files import exists, identity
from tokcli.storage.output import reporting_failure
from tokcli.storage.urls import is_url


@contextlib.contextmanager
def locked(path: str, output: str, *, waits: bool = False) -> Iterator[Callable[[], None]]:
    """Hold the lock file at `path` while `output` is written, and remove it afterwards.

    This yields a function that fails if the lock has been lost, which can happen only in a bucket.
    It calls flock itself, since importing the filelock package would add a tenth to a short job.
    """
    if is_url(path):
        from tokcli.storage.remote.lease import leased

        with leased(path, output, waits=waits) as require_held:
            yield require_held
        return
    while True:
        with reporting_failure(output):
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            _lock(descriptor, output, waits)
            if identity(path) == identity(descriptor):  # else the holder before has removed the file meanwhile
                try:
                    yield lambda: None
                finally:
                    with contextlib.suppress(OSError):
                        os.unlink(path)
                return
        finally:
            os.close(descriptor)


def refuse_if_locked(path: str, output: str) -> None:
    if exists(path):
        with locked(path, output):
            pass


def taken_error(output: str) -> OutputError:
    return OutputError(f"another run is writing {output}; wait for it to end, or choose another place")


def _lock(descriptor: int, output: str, waits: bool) -> None:
    try:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
    except BlockingIOError:
        raise taken_error(output) from None
    except (OSError, ImportError):
        warn(f"{output} cannot be locked on this file system; make sure that no other run writes it")
