"""Sharing work among threads while keeping its order."""

import os
import threading
import time
from collections.abc import Callable, Generator, Iterable
from queue import SimpleQueue
from typing import Generic, TypeVar

from tokcli.errors import UsageError, warn
from tokcli.kernels import backend

Item = TypeVar("Item")
Result = TypeVar("Result")

_LARGE_INPUT = 4 << 20
_PATIENCE = 0.25  # seconds to wait for threads after a failure; one may be stuck reading a pipe


def thread_count(jobs: int | None, *, is_compiled: bool) -> int:
    if jobs is not None and jobs < 1:
        raise UsageError(f"cannot run {jobs} jobs; give 1 or more")
    if not is_compiled:
        return 1  # Python threads would only take turns
    return jobs or (len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)


class SlowBackendWarning:
    """Says once, when the input has grown large, that the kernels are missing."""

    def __init__(self, place: str = "here") -> None:
        self._place = place
        self._is_due = not backend.is_native() and not backend.is_forced()

    def note(self, total_bytes: int) -> None:
        if self._is_due and total_bytes >= _LARGE_INPUT:
            self._is_due = False
            warn(f"tokcli has no compiled kernels {self._place}, which is very slow; {backend.HOW_TO_GET_NATIVE}")


def ordered_map(
    new_worker: Callable[[], Callable[[Item], Result]], items: Iterable[Item], threads: int
) -> Generator[Result, None, None]:
    """Results in the order of the items, each as soon as it is ready. Each thread has a worker of its own."""
    if threads == 1:
        yield from map(new_worker(), items)
        return
    pool = _Pool(new_worker, items, threads)
    try:
        while (outcome := pool.outcomes.get()) is not None:
            result = outcome.get()
            if isinstance(result, BaseException):
                raise result
            yield result
            pool.room.release()
    finally:
        pool.stop()


class _Pool(Generic[Item, Result]):
    """Threads take turns at reading, so a block is worked on by the core that has it in cache.

    They are daemons, unlike those of concurrent.futures, so that one waiting for input cannot delay an exit.
    """

    def __init__(self, new_worker: Callable[[], Callable[[Item], Result]], items: Iterable[Item], threads: int) -> None:
        self.outcomes: SimpleQueue[SimpleQueue[Result | BaseException] | None] = SimpleQueue()
        self.room = threading.Semaphore(2 * threads + 2)  # bounds memory when results are taken slowly
        self._new_worker = new_worker
        self._items = iter(items)
        self._limit = threads
        self._reading = threading.Lock()
        self._is_over = False
        self._threads: list[threading.Thread] = []
        self._start_thread()

    def stop(self) -> None:
        self._is_over = True
        self.room.release(self._limit)
        deadline = time.monotonic() + _PATIENCE
        for thread in list(self._threads):
            if thread.is_alive():
                thread.join(max(0.0, deadline - time.monotonic()))

    def _start_thread(self) -> None:
        self._threads.append(threading.Thread(target=self._work, daemon=True))
        self._threads[-1].start()

    def _work(self) -> None:
        worker = None
        while True:
            outcome: SimpleQueue[Result | BaseException] = SimpleQueue()
            with self._reading:
                if not self._is_over:
                    self.room.acquire()
                if self._is_over:
                    return
                try:
                    item = next(self._items)
                    if len(self._threads) < self._limit:  # so a short input starts few threads
                        self._start_thread()
                except BaseException as error:
                    self._is_over = True
                    outcome.put(error)
                    self.outcomes.put(None if isinstance(error, StopIteration) else outcome)
                    return
                self.outcomes.put(outcome)
            try:
                worker = worker or self._new_worker()
                outcome.put(worker(item))
            except BaseException as error:
                outcome.put(error)
