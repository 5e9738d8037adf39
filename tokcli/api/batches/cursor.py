"""Taking rows, or tokens, from encoded groups, and knowing at any time where that leaves off."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tokcli.api.batches.arrays import Arrays
from tokcli.api.batches.feed import FeedPosition, Group
from tokcli.corpus.blocks import Totals
from tokcli.engine.kernels.blocks import unpack
from tokcli.engine.kernels.rows import Rows
from tokcli.execution.task import Task
from tokcli.rows.table import Table
from tokcli.rows.tasks import ColumnTask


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


class Position(NamedTuple):
    """How far an epoch has got, exactly enough to go on from there."""

    place: FeedPosition = FeedPosition()
    pieces: int = 0  # So many rows of the next document, which has several, have been used.
    batches: int = 0  # Where rows are regrouped, the place is that of a pool, of which so many have been used.
    left: int = 0  # So many tokens of the document before the place have not been used.
    rest: bytes = b""  # These are their ids. They are saved only if another tokenizer has taken over since.

    @property
    def feed_start(self) -> FeedPosition:
        """A document that has been begun is encoded again, unless its ids are at hand."""
        return self.place._replace(taken=self.place.taken - bool(self.left and not self.rest))


class Step(NamedTuple):
    """One step of all ranks. Only the rows that a rank asks for are made into arrays."""

    rows: int
    arrays: Callable[[Sequence[int]], Arrays]
    position: Position  # after it
    is_full: bool = True


class Cursor:
    """Hands out rows or tokens from encoded groups, and keeps track of its position."""

    def __init__(self, groups: Iterator[EncodedGroup], start: Position) -> None:
        self._groups, self._start, self._place = groups, start, start.place
        self._table, self._ends = Table.of(Rows(start.rest, b"")), unpack(b"")
        self._is_first = bytes(len(start.rest) // 4)
        self._row = self._token = 0

    @property
    def position(self) -> Position:
        ids, kept, used, pieces = memoryview(self._table.rows().ids), self._table.documents, self._row, 0
        if not self._ends:
            return self._start._replace(batches=0, left=0, rest=bytes(ids[4 * self._token :]))
        if kept is not None and self._row:
            used = kept[self._row - 1] + 1
            if kept[self._row : self._row + 1] == [used - 1]:
                used, pieces = used - 1, self._row - bisect_left(kept, used - 1)
        rest = bytes(ids[4 * self._token : 4 * self._ends[self._row - 1]]) if self._is_first and self._row else b""
        return Position(self._place._replace(taken=self._place.taken + used), pieces, 0, len(rest) // 4, rest)

    def take_rows(self, count: int) -> Table:
        """Take so many rows, or all that are left."""
        tables = []
        while count and (self._row < len(self._ends) or self._advance()):
            stop = min(self._row + count, len(self._ends))
            tables.append(self._table.between(self._row, stop))
            count, self._row = count - (stop - self._row), stop
        return Table.joined(tables) if tables else Table.empty(Totals())

    def take_tokens(self, count: int) -> tuple[bytes, bytes]:
        """Take so many tokens, or all that are left, and tell which of them start a document."""
        ids, flags = [], []
        while count and (self._token < len(self._is_first) or self._advance(marks_starts=True)):
            stop = min(self._token + count, len(self._is_first))
            ids.append(memoryview(self._table.rows().ids)[4 * self._token : 4 * stop])
            flags.append(self._is_first[self._token : stop])
            count, self._token = count - (stop - self._token), stop
            self._row = max(self._row, min(bisect_left(self._ends, stop) + 1, len(self._ends)))
        return b"".join(ids), b"".join(flags)

    def _advance(self, *, marks_starts: bool = False) -> bool:
        for place, table in self._groups:
            if not table.size:
                continue
            start, self._start = self._start, Position()
            self._place, self._table, self._ends, self._token = place, table, unpack(table.ends), 0
            # A tokenizer that was swapped in may give the document fewer pieces, or fewer tokens.
            self._row = min(start.pieces, (table.documents or []).count(0))
            if start.feed_start != start.place:
                self._row, self._token = 1, max(self._ends[0] - start.left, 0)
            if marks_starts:
                is_first = np.zeros(table.tokens + 1, np.bool_)
                is_first[0], is_first[np.asarray(self._ends)] = not table.resumes, True
                self._is_first = is_first[:-1].tobytes()
            if marks_starts or self._row < table.size:
                return True
        return False
