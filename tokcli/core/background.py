"""The one way to start threads, and the calls that run on them while a job's ordered stage goes on.

concurrent.futures would do, but it takes 10 ms to import, fails where the system allows no more threads, and waits on
Conditions. The main thread must not: a signal raises its exception there between any two calls, such as inside
`Condition.__enter__`, which would leave the lock held for good.
"""

import contextvars
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from itertools import islice
from queue import SimpleQueue
from typing import Any, Generic, Self, TypeVar

Item = TypeVar("Item")
Value = TypeVar("Value")

_MOST_THREADS = 16


class Threads:
    """Up to `limit` threads, which share the caller's warning log. They are daemons, so none can delay an exit."""

    def __init__(self, limit: int = 1) -> None:
        self._limit = limit
        self._all: list[threading.Thread] = []

    def add(self, work: Callable[[], None]) -> bool:
        """Start a thread. Return False at the limit, or if the system has no room for one."""
        if len(self._all) >= self._limit:
            return False
        thread = threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True)
        self._all.append(thread)  # It is listed first, since a signal may land inside `start`.
        handled = sys.exception()
        try:
            thread.start()
        except RuntimeError as error:
            # `start` waits on a Condition, which turns a signal's exception into a complaint about its lock.
            if error.__context__ and error.__context__ is not handled:
                raise error.__context__ from None
            self._limit = 0
            return False
        return True

    def join(self, patience: float | None = None, but: Container[threading.Thread] = ()) -> bool:
        """Wait for the threads, for so many seconds at most, and tell whether all have ended."""
        deadline = None if patience is None else time.monotonic() + patience
        for thread in self._all:
            if thread.is_alive() and thread is not threading.current_thread() and thread not in but:
                thread.join(deadline and max(deadline - time.monotonic(), 0))
        return not any(thread.is_alive() for thread in self._all)


class Pending(Generic[Value]):
    """A call that has been submitted, and later its result."""

    __slots__ = ("_call", "_error", "_running", "_value", "is_done")

    def __init__(self, function: Callable[..., Value], arguments: tuple[Any, ...]) -> None:
        self._call = function, arguments
        self._error: BaseException | None = None
        self.is_done = False
        self._running = threading.Lock()
        self._running.acquire()

    def run(self, *, is_cancelled: bool = False) -> None:
        function, arguments = self._call
        del self._call  # the arguments may be large
        try:
            if is_cancelled:
                raise InterruptedError
            self._value = function(*arguments)
        except BaseException as error:
            self._error = error
        self.is_done = True
        self._running.release()

    def wait(self) -> None:
        if not self.is_done:
            with self._running:
                pass

    def result(self) -> Value:
        self.wait()
        if self._error:
            raise self._error
        return self._value


def in_background(function: Callable[..., Value], *arguments: object) -> Pending[Value]:
    """Run a call that mostly waits, such as a request, on a thread of its own."""
    pending = Pending(function, arguments)
    if not Threads().add(pending.run):
        pending.run()
    return pending


def in_advance(function: Callable[[Item], Value], items: Iterable[Item], count: int) -> Iterator[Value]:
    """Map a function that mostly waits over the items, `count` at a time, and yield the results in order."""
    started = (in_background(function, item) for item in items)
    ahead = deque(islice(started, count))
    while ahead:
        value = ahead.popleft().result()
        ahead.extend(islice(started, 1))
        yield value


class Background:
    """Runs calls in the order in which they were submitted, several at a time.

    A call may wait for an earlier one, but must not submit another. With one thread, calls run at once.
    """

    def __init__(self, threads: int = 1) -> None:
        limit = min(threads, _MOST_THREADS) if threads > 1 else 0
        self._threads, self.backlog = Threads(limit), 2 * limit + 2
        self._calls: SimpleQueue[Pending[Any] | None] = SimpleQueue()
        self._started, self._is_closed = 0, False
        # A queue of tickets bounds the backlog, as a semaphore would at several times the cost.
        self._tickets: SimpleQueue[None] = SimpleQueue()
        for _ in range(self.backlog):
            self._tickets.put(None)

    def submit(self, function: Callable[..., Value], *arguments: object) -> Pending[Value]:
        """Queue a call. This waits while the backlog is full, which bounds memory when a disk is slow."""
        pending, unfinished = Pending(function, arguments), self.backlog - self._tickets.qsize()
        if self._started <= unfinished and not self._is_closed:
            self._started += self._threads.add(self._serve)
        self._tickets.get()
        if self._started and not self._is_closed:
            self._calls.put(pending)
        else:
            self._tickets.put(None)
            pending.run(is_cancelled=self._is_closed)
            pending.result()
        return pending

    def stop(self) -> None:
        """Drop the calls that have not begun, and wait for the others, so that their files can be closed."""
        self._is_closed = True
        self._calls.put(None)
        self._threads.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    def _serve(self) -> None:
        while pending := self._calls.get():
            pending.run(is_cancelled=self._is_closed)
            self._tickets.put(None)
        self._calls.put(None)
