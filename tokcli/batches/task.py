"""The task that a stream of batches runs: a column task, on the groups of a feed."""

from collections.abc import Callable
from typing import NamedTuple

from tokcli.batches.feed import FeedPosition, Group
from tokcli.execution.task import Task
from tokcli.rows.table import Table
from tokcli.tasks.columns import ColumnTask


class EncodedGroup(NamedTuple):
    """The rows of one group of examples, with the place where the group starts."""

    start: FeedPosition
    table: Table


class GroupTask(Task[EncodedGroup]):
    """Encodes the groups of a feed with a column task."""

    def __init__(self, columns: ColumnTask) -> None:
        self._columns, self.holds_gil = columns, columns.holds_gil
        self.threads_that_gain = columns.threads_that_gain

    def new_worker(self) -> Callable[[Group], EncodedGroup]:
        encode, each = self._columns.new_encoder(), self._columns.documents_each
        return lambda group: EncodedGroup(group.start, encode(group.block(each)))
