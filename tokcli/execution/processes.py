"""Running a task that holds the GIL in worker processes.

Threads still read the blocks and keep the order. The task runs in this process until it has shown that enough work is
left to pay for starting others, and until those are ready.
"""

import os
import pickle
import signal
import threading
import time
from collections.abc import Callable, Generator, Iterable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from tokcli.corpus.blocks import Place
from tokcli.errors import TokcliError, allows_lossy
from tokcli.execution.threads import map_on_threads
from tokcli.execution.worker import Outcome, Relay, capture, perform

if TYPE_CHECKING:
    from tokcli.execution.task import Task

Result = TypeVar("Result")

_TRIAL_SECONDS = 0.2
_SECONDS_TO_PAY = 1.0  # of work for each process, which takes about half as long to start
_POLL_SECONDS = 1.0

_task = b""  # in a worker process, the pickled task


def map_in_processes(
    task: "Task[Result]", places: Iterable[Place], limit: int, expected_blocks: int | None
) -> Generator[Result, None, None]:
    workers, relay = _Workers(task, limit, expected_blocks), Relay()
    outcomes = map_on_threads(lambda: workers.work, places, limit + 1)  # one more, so that no process waits for a block
    try:
        for outcome in outcomes:
            yield relay.value_of(outcome)
    finally:
        workers.stop()
        outcomes.close()


class _Workers(Generic[Result]):
    """Runs blocks in this process, and moves to a pool of processes once that would pay."""

    def __init__(self, task: "Task[Result]", limit: int, expected_blocks: int | None) -> None:
        self._task, self._limit, self._expected_blocks = task, limit, expected_blocks
        self._local: Callable[[Any], Result] | None = None
        self._working_here, self._changing = threading.Lock(), threading.Lock()
        self._seconds, self._blocks = 0.0, 0
        self._pool: Any = None
        self._started: Any = None  # a future that is done once a process has built the task's tables
        self._may_start, self._process = True, os.getpid()

    def work(self, block: Any) -> Outcome:
        with self._working_here:
            if not (self._started and self._started.done() and not self._started.exception()):
                return self._work_here(block)
        from loky import BrokenProcessPool

        try:
            outcome: Outcome = self._pool.submit(_work_there, block, allows_lossy()).result()
        except BrokenProcessPool:
            raise TokcliError("a worker process was killed, perhaps for lack of memory; use fewer --jobs") from None
        return outcome

    def stop(self) -> None:
        if os.getpid() == self._process:
            with self._changing:
                self._may_start = False
                if self._pool:
                    self._pool.shutdown(kill_workers=True)

    def _work_here(self, block: Any) -> Outcome:
        local = self._local = self._local or self._task.new_worker()
        started = time.thread_time()
        outcome = capture(lambda: local(block))
        self._seconds, self._blocks = self._seconds + time.thread_time() - started, self._blocks + 1
        # Where the size is not known, as much work is taken to be left as has been done.
        blocks_left = self._blocks if self._expected_blocks is None else self._expected_blocks - self._blocks
        worth = int(self._seconds / self._blocks * blocks_left / _SECONDS_TO_PAY)
        if self._may_start and self._seconds >= _TRIAL_SECONDS and worth >= 2:
            self._start(self._limit if self._expected_blocks is None else min(worth, self._limit))
        return outcome

    def _start(self, count: int) -> None:
        """If the system allows no processes, or this is a daemon such as a DataLoader's worker, the work stays here."""
        import multiprocessing

        import loky

        with self._changing:
            may_start, self._may_start = self._may_start and not multiprocessing.current_process().daemon, False
            if not may_start:
                return
            try:
                # loky's processes are fresh interpreters that never import the caller's script.
                arguments = pickle.dumps(self._task), os.getpid()
                context = loky.backend.get_context("loky")
                self._pool = loky.ProcessPoolExecutor(count, context=context, initializer=_set_up, initargs=arguments)
                self._started = self._pool.submit(bool)
            except (OSError, RuntimeError, NotImplementedError):
                self._started = None


def _set_up(task: bytes, parent: int) -> None:
    global _task
    _task = task
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then stops the workers
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    perform("", task, None)


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_POLL_SECONDS)
    os._exit(1)


def _work_there(block: Any, is_lossy: bool | None) -> Outcome:
    return perform("", _task, block, is_lossy)
