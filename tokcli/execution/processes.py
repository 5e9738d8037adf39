"""Running a task that holds the GIL in worker processes.

Threads still read the blocks and keep the order. The task runs in this process until it has shown that enough work is
left to pay for starting others, and until those are ready.

Each process has a pair of pipes to itself. The libraries' pools share one queue, which a worker that is killed while it
writes leaves blocked, and their workers print tracebacks if Ctrl-C finds them starting.

Ray's workers run a task, and send its warnings and errors back, as these processes do.
"""

import atexit
import contextlib
import hashlib
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Generic, NamedTuple, NoReturn

from tokcli.core.background import Threads
from tokcli.core.errors import (
    Remarks,
    TokcliError,
    allowing_lossy,
    allows_lossy,
    flag,
    logging_warnings,
    note,
    spelling_options,
    warn,
)
from tokcli.core.progress import announce, announcing_to
from tokcli.corpus.blocks import Place
from tokcli.execution.threads import NewWorker, Result, map_on_threads

_MAX_WARNINGS = 20
_TRIAL_SECONDS = 0.2
_SECONDS_TO_PAY = 1.0  # of work for each process, which takes about half as long to start
# A worker is a fresh interpreter with this one's path, and never imports the caller's script.
_PROGRAM = "import sys; sys.path[:] = sys.argv[1:]; from tokcli.execution.processes import serve; serve()"

_workers: dict[str, Callable[[Any], Any]] = {}  # the latest only; its tables and its word cache serve many blocks


class _Outcome(NamedTuple):
    """What comes back from another process: a value or an error, and the remarks."""

    value: Any
    remarks: Remarks
    notices: list[str]
    error: TokcliError | None = None


def _capture(function: Callable[[], Any]) -> _Outcome:
    notices: list[str] = []
    with spelling_options("later"), logging_warnings(is_shown=False) as remarks, announcing_to(notices.append):
        try:
            return _Outcome(function(), remarks, notices)
        except TokcliError as error:
            return _Outcome(None, remarks, notices, error)


def perform(key: str, task: bytes, block: Any, allows_lossy: bool | None = None) -> _Outcome:
    """Run a task's pickled `new_worker` on a block, or with no block only build its tables. `key` names the task."""

    def work() -> Any:
        if key not in _workers:
            _workers.clear()
            _workers[key] = pickle.loads(task)()
        return None if block is None else _workers[key](block)

    with allowing_lossy(allows_lossy):
        return _capture(work)


def serve() -> NoReturn:
    """Take a task and then its blocks from stdin, and answer each on stdout, until the parent has gone."""
    with open(0, "rb") as requests, open(os.dup(1), "wb") as answers:
        os.dup2(2, 1)  # Whatever a library prints must not get among the answers.
        try:
            task, block, allows_lossy = pickle.load(requests), None, None
            while True:
                try:
                    answer = pickle.dumps(perform("", task, block, allows_lossy))
                except Exception as error:
                    answer = pickle.dumps(error)
                answers.write(answer)
                answers.flush()
                block, allows_lossy = pickle.load(requests)
        except (EOFError, OSError, pickle.UnpicklingError):
            os._exit(0)


class Relay:
    """Repeats in this process what workers had to say. Each of them gives the same warnings, which are shown once."""

    def __init__(self) -> None:
        self._said: set[str] = set()
        self._announced: set[str] = set()

    def value_of(self, outcome: _Outcome, place: str = "") -> Any:
        for message in outcome.remarks.warnings:
            self.warn(message)
        for message in outcome.remarks.notes:
            note(message)
        for message in outcome.notices:
            self.announce(message)
        if outcome.error:
            raise type(outcome.error)(f"{place}{outcome.error}")
        return outcome.value

    def announce(self, message: str) -> None:
        if message not in self._announced:
            self._announced.add(message)
            announce(message)

    def warn(self, message: str) -> None:
        if message not in self._said and len(self._said) <= _MAX_WARNINGS:
            self._said.add(message)
            warn(message if len(self._said) <= _MAX_WARNINGS else "the workers have more warnings than are shown")


@cache
def build() -> str:
    """Name this build of tokcli. Installs from different commits may have the same version, so the code is hashed."""
    import tokcli

    digest = hashlib.sha256()
    for path in sorted(Path(tokcli.__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes().replace(b"\r", b""))
    return f"{tokcli.__version__} (build {digest.hexdigest()[:8]})"


def map_in_processes(
    new_worker: NewWorker[Result], places: Iterable[Place], limit: int, expected_blocks: int | None
) -> Generator[Result, None, None]:
    """`new_worker` is pickled for each process."""
    workers, relay = _Workers(new_worker, limit, expected_blocks), Relay()
    outcomes = map_on_threads(lambda: workers.work, places, limit + 1)  # one more, so that no process waits for a block
    try:
        atexit.register(workers.stop)  # A loop may still be open when its script ends.
        for outcome in outcomes:
            yield relay.value_of(outcome)
    finally:
        workers.stop()
        outcomes.close()
        atexit.unregister(workers.stop)


class _Process:
    """A worker, which answers one request at a time."""

    def __init__(self) -> None:
        self._popen = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # Ctrl-C does not reach it, but only its parent, which then stops it.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )

    def ask(self, request: bytes) -> Any:
        assert self._popen.stdin and self._popen.stdout
        try:
            self._popen.stdin.write(request)
            self._popen.stdin.flush()
            return pickle.load(self._popen.stdout)
        except (OSError, ValueError, EOFError, pickle.UnpicklingError):
            return TokcliError(f"a worker process was killed, perhaps for lack of memory; use fewer {flag('--jobs')}")

    def kill(self) -> None:
        with contextlib.suppress(OSError), self._popen:
            self._popen.kill()


class _Workers(Generic[Result]):
    """Runs blocks in this process, and moves to a pool of processes once that would pay."""

    def __init__(self, new_worker: NewWorker[Result], limit: int, expected_blocks: int | None) -> None:
        self._new_worker, self._limit, self._expected_blocks = new_worker, limit, expected_blocks
        self._local: Callable[[Any], Result] | None = None
        self._working_here = threading.Lock()
        self._seconds, self._blocks = 0.0, 0
        self._all: list[_Process] = []
        self._idle: SimpleQueue[_Process] = SimpleQueue()
        self._may_start, self._has_moved, self._is_stopped, self._parent = True, False, False, os.getpid()

    def work(self, block: Any) -> _Outcome:
        with self._working_here:
            if not (self._has_moved or self._is_stopped):
                return self._work_here(block)
        if self._is_stopped:
            raise InterruptedError
        import cloudpickle  # A block may hold a closure.

        request, process = cloudpickle.dumps((block, allows_lossy())), self._idle.get()
        try:
            answer: _Outcome | Exception = process.ask(request)
        finally:
            self._idle.put(process)
        if isinstance(answer, Exception):
            raise answer
        return answer

    def stop(self) -> None:
        if os.getpid() == self._parent:
            self._is_stopped = True
            while self._all:
                self._all.pop().kill()

    def _work_here(self, block: Any) -> _Outcome:
        local = self._local = self._local or self._new_worker()
        started = time.thread_time()
        outcome = _capture(lambda: local(block))
        self._seconds, self._blocks = self._seconds + time.thread_time() - started, self._blocks + 1
        # Where the size is not known, as much work is taken to be left as has been done.
        blocks_left = self._blocks if self._expected_blocks is None else self._expected_blocks - self._blocks
        worth = int(self._seconds / self._blocks * blocks_left / _SECONDS_TO_PAY)
        if self._may_start and self._seconds >= _TRIAL_SECONDS and worth >= 2:
            self._start(self._limit if self._expected_blocks is None else min(worth, self._limit))
        return outcome

    def _start(self, count: int) -> None:
        """If the system allows no processes, or this is a daemon such as a DataLoader's worker, the work stays here."""
        self._may_start = False
        if not multiprocessing.current_process().daemon:
            request = pickle.dumps(pickle.dumps(self._new_worker))
            for _ in range(count):
                Threads().add(lambda: self._add_process(request))

    def _add_process(self, request: bytes) -> None:
        try:
            self._all.append(process := _Process())
        except (OSError, RuntimeError):
            return
        if self._is_stopped:
            process.kill()
        elif isinstance(process.ask(request), _Outcome):  # It has built the task's tables.
            self._idle.put(process)
            self._has_moved = True
