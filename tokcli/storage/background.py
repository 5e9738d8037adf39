"""Threads that write, hash, compress and sync, so that the ordered stage of a job only hands out positions.

concurrent.futures would do, but it takes 10 ms to import, and fails where the system allows no more threads.
"""

import contextvars
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from queue import SimpleQueue
from typing import Any, Generic, Self, TypeVar

Item = TypeVar("Item")
Value = TypeVar("Value")

_MOST_THREADS = 16


def start_thread(function: Callable[[], None]) -> threading.Thread | None:
    """Start a daemon thread that shares the caller's warning log. Return None if the system has no room for one."""
    thread = threading.Thread(target=contextvars.copy_context().run, args=(function,), daemon=True)
    handled = sys.exception()
    try:
        thread.start()
    except RuntimeError as error:
        # `start` waits on a Condition, which turns a signal's exception into a complaint about its lock.
        if error.__context__ and error.__context__ is not handled:
            raise error.__context__ from None
        return None
    return thread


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
    if not start_thread(pending.run):
        pending.run()
    return pending


def shielded(function: Callable[..., Value], *arguments: object) -> Value:
    """Call a library that waits on Conditions, whose locks a signal's exception can leave held, off the main thread."""
    is_main = threading.current_thread() is threading.main_thread()
    return in_background(function, *arguments).result() if is_main else function(*arguments)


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
        self._limit = min(threads, _MOST_THREADS) if threads > 1 else 0
        self.backlog = 2 * self._limit + 2
        self._calls: SimpleQueue[Pending[Any] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._started, self._is_closed = 0, False
        # A queue of tickets bounds the backlog, as a semaphore would at several times the cost.
        self._tickets: SimpleQueue[None] = SimpleQueue()
        for _ in range(self.backlog):
            self._tickets.put(None)

    def submit(self, function: Callable[..., Value], *arguments: object) -> Pending[Value]:
        """Queue a call. This waits while the backlog is full, which bounds memory when a disk is slow."""
        pending, unfinished = Pending(function, arguments), self.backlog - self._tickets.qsize()
        if self._started <= unfinished and self._started < self._limit:
            if start_thread(self._serve):
                self._started += 1
            else:
                self._limit = self._started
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
        self._is_closed, self._limit = True, 0
        self._calls.put(None)
        while self._threads:
            self._threads.pop().join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    def _serve(self) -> None:
        self._threads.append(threading.current_thread())  # Its starter may be interrupted before it could note this.
        while pending := self._calls.get():
            pending.run(is_cancelled=self._is_closed)
            self._tickets.put(None)
        self._calls.put(None)
