"""What a job tells its caller while it runs: how far it is, and why it waits or is slow.

Nothing is lost by a wait, so `--strict` does not count a notice.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

# The stage ("counting", "merging", ...), how much of it is done, and how much there is if that is known.
Progress = Callable[[str, int, int | None], None]

_listener: ContextVar[Callable[[str], None] | None] = ContextVar("listener", default=None)


def no_progress(stage: str, done: int, total: int | None) -> None:
    pass


def announce(message: str) -> None:
    if listener := _listener.get():
        listener(message)
    else:
        import logging

        logging.getLogger("tokcli").warning(message)


@contextlib.contextmanager
def announcing_to(listener: Callable[[str], None]) -> Iterator[None]:
    """Take the notices of this block, on this thread and on the threads that tokcli starts."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
