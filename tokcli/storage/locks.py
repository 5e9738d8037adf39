"""A lock that the operating system releases when its process dies, so that a killed run never leaves it stuck."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator

from tokcli.errors import OutputError, note
from tokcli.storage import output as outputs
from tokcli.storage.files import exists, identity
from tokcli.storage.urls import is_url

# Windows cannot remove an open file, but with this flag it does so itself once the file is closed.
_FLAGS = os.O_RDWR | os.O_CREAT | getattr(os, "O_TEMPORARY", 0)
_POLL_SECONDS = 0.1
_LONGEST_NAME = 240  # bytes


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
        if not exists(path):
            outputs.transient.add(path)
        with outputs.reporting_failure(output):
            descriptor = os.open(path, _FLAGS, 0o666)
        try:
            is_taken = not _lock(descriptor, output)
            if not is_taken and identity(path) == identity(descriptor):  # else its last holder has just removed it
                try:
                    outputs.transient.add(path)
                    yield lambda: None
                finally:
                    outputs.remove_transient(path)
                return
        finally:
            os.close(descriptor)
        outputs.transient.discard(path)
        if is_taken and not waits:
            raise taken_error(output)
        time.sleep(_POLL_SECONDS * is_taken)


@contextlib.contextmanager
def sole_writer(path: str, *, is_directory: bool = False) -> Iterator[Callable[[], None]]:
    """Hold the lock that a dataset at this path would have. A new directory stays only if it is used."""
    made, directory = [], os.path.abspath(path)
    while is_directory and not is_url(path) and not exists(directory):
        made.append(directory)
        directory = os.path.dirname(directory)
    try:
        if made:
            outputs.make_directories(path)
        with locked(os.path.join(path, ".lock") if is_directory else _lock_beside(path), path) as require_held:
            yield require_held
    finally:
        for directory in made:
            outputs.remove_directory(directory, only_if_empty=True)


@contextlib.contextmanager
def reserving_outputs() -> Iterator[None]:
    """Keep other runs from each output that `check_writable` passes in this block, until the block ends."""
    with contextlib.ExitStack() as held:

        def lock(path: str, is_directory: bool) -> None:
            held.enter_context(sole_writer(path, is_directory=is_directory))

        held.callback(outputs.reservations.reset, outputs.reservations.set(outputs.Reservations(lock, set())))
        yield


def taken_error(output: str) -> OutputError:
    return OutputError(f"another run is writing {output}; wait for it to end, or choose another place")


def _lock_beside(path: str) -> str:
    directory, name = os.path.split(outputs.resolved(path))
    return os.path.join(directory, f".{name if len(os.fsencode(name)) < _LONGEST_NAME else outputs.tag_of(path)}.lock")


def _lock(descriptor: int, output: str) -> bool:
    """Return False if another run has the lock."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except (OSError, ImportError):
        note(f"This file system has no locks, so a second run on {output} would not have been noticed")
    return True
