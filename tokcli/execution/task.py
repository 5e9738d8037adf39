"""A task, and the choice between threads and processes to run it on this machine."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable
from functools import partial
from typing import Any, Generic, Self

from tokcli.core.errors import require_range
from tokcli.corpus.blocks import Place
from tokcli.corpus.options import BLOCK_SIZE
from tokcli.execution.threads import Result, map_on_threads, worker_count

_SLOW_BLOCK_SIZE = 1 << 17  # for work in Python, which needs smaller blocks to be shared evenly


class Task(ABC, Generic[Result]):
    """The work that a job does on each block.

    A task is pickled as the arguments that it was made with, so another process builds its tables for itself.
    """

    holds_gil = False  # so threads would only take turns at it
    threads_that_gain = 1  # A task that holds the GIL for only a part of its time keeps so many threads busy.

    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        task = super().__new__(cls)
        task._arguments = arguments, keywords
        return task

    def __reduce__(self) -> tuple[Callable[[], Self], tuple[()]]:
        return partial(type(self), *self._arguments[0], **self._arguments[1]), ()

    @abstractmethod
    def new_worker(self) -> Callable[[Any], Result]:
        """Return a function from a block to its result. Each thread and process gets one of its own."""

    @property
    def block_size(self) -> int:
        """No output depends on it, and the tests set TOKCLI_BLOCK_SIZE to show that."""
        if chosen := os.environ.get("TOKCLI_BLOCK_SIZE"):
            require_range("TOKCLI_BLOCK_SIZE", int(chosen) if chosen.isdecimal() else chosen, 1, 1 << 28)
            return int(chosen)
        return _SLOW_BLOCK_SIZE if self.holds_gil else BLOCK_SIZE


class LocalExecutor:
    """Runs a task on threads, or in processes if it holds the GIL and the input is large enough to pay for them."""

    def __init__(self, jobs: int | None, expected_bytes: int | None = None) -> None:
        self.workers, self._expected_bytes = worker_count(jobs), expected_bytes

    def map(self, task: Task[Result], places: Iterable[Place]) -> Generator[Result, None, None]:
        """Yield the result of each block of the places, in order. Closing the generator stops the workers."""
        blocks = None if self._expected_bytes is None else self._expected_bytes // task.block_size + 1
        if task.holds_gil and self.workers > task.threads_that_gain:
            from tokcli.execution.processes import map_in_processes

            return map_in_processes(task.new_worker, places, self.workers, blocks)
        return map_on_threads(task.new_worker, places, self.workers)
