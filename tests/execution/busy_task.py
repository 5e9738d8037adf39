"""A task for the tests of worker processes, which have to be able to import it."""

import os
import time
from contextlib import closing

from tokcli.core.errors import InputError, warn
from tokcli.execution.task import Task


class BusyTask(Task):
    """It gives each block with the process that took it. In a worker process it may complain, or die."""

    holds_gil = True

    def __init__(self, in_worker=None, parent=None):
        self.in_worker, self.parent = in_worker, parent

    def new_worker(self):
        def work(block):
            is_worker = os.getppid() == self.parent
            if is_worker and self.in_worker == "dies":
                os._exit(9)
            if is_worker and self.in_worker == "complains":
                warn("a word from a worker")
                raise InputError("a bad block")
            until = time.thread_time() + 0.02
            while time.thread_time() < until:
                pass
            return block, os.getpid()

        return work


def blocks_until_moved(executor, task):
    """Count the results, which must be in order, until ten have come from other processes."""
    moved = 0
    with closing(executor.map(task, ([number] for number in range(10_000)))) as results:
        for expected, (number, process) in enumerate(results):
            assert number == expected
            if (moved := moved + (process != os.getpid())) == 10:
                return number
    return 0
