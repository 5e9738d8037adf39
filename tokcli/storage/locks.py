"""A lock that the operating system releases when its process dies, so that a killed run never leaves it stuck."""

import contextlib
import os
from collections.abc import Iterator

from tokcli.errors import OutputError, warn
from tokcli.storage.files import identity
from tokcli.storage.output import reporting_failure


@contextlib.contextmanager
def locked(path: str, output: str, *, waits: bool = False) -> Iterator[None]:
    """Hold the lock file at `path` while `output` is written, and remove it afterwards.

    This calls flock itself, since importing the filelock package would add a tenth to a short job.
    """
    while True:
        with reporting_failure(output):
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            _lock(descriptor, output, waits)
            if identity(path) == identity(descriptor):  # else the holder before has removed the file meanwhile
                try:
                    yield
                finally:
                    with contextlib.suppress(OSError):
                        os.unlink(path)
                return
        finally:
            os.close(descriptor)


def refuse_if_locked(path: str, output: str) -> None:
    if os.path.exists(path):
        with locked(path, output):
            pass


def _lock(descriptor: int, output: str, waits: bool) -> None:
    try:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
    except BlockingIOError:
        raise OutputError(f"another run is writing {output}; wait for it to end, or choose another place") from None
    except (OSError, ImportError):
        warn(f"{output} cannot be locked on this file system; make sure that no other run writes it")
