"""Telling the user at once why a job waits or is slow. Nothing is lost, so `--strict` does not count a notice."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

_listener: ContextVar[Callable[[str], None] | None] = ContextVar("listener", default=None)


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
