"""Taking examples, or tokens, from encoded groups, and knowing at any time where that leaves off."""

from bisect import bisect_left
from collections.abc import Generator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokcli.batches.collate import Ids
from tokcli.batches.feed import FeedPosition
from tokcli.batches.task import EncodedGroup
from tokcli.kernels.rows import Rows
from tokcli.rows.table import LABELS

NO_IDS: Ids = np.zeros(0, np.int32)


class Position(NamedTuple):
    """How far one worker has got in an epoch, exactly enough to go on from there."""

    place: FeedPosition = FeedPosition()
    # The unused ids of a document that has been begun. They are kept, since the tokenizer may change.
    rest: Ids = NO_IDS
    pieces: int = 0  # So many rows of the next document, which is split, have been used.
    # Where rows are regrouped, the place is that of a pool of them, and `rest` has those left from the pool before.
    batches: int = 0  # So many of the pool's batches have been used.


class Cursor:
    """Hands out rows or tokens from encoded groups, and keeps track of its position."""

    def __init__(self, groups: Generator[EncodedGroup, None, None], start: Position) -> None:
        self._groups = groups
        self._place = start.place
        self._kept: list[int] | None = None
        self._ids, self._ends = start.rest, np.zeros(0, np.int64)
        self._labels, self._label_ends = NO_IDS, self._ends
        self._starts, self._is_first = list[int](), np.zeros(len(start.rest), np.bool_)
        self._row = self._token = 0
        self._skipped = start.pieces

    def close(self) -> None:
        self._groups.close()

    @property
    def position(self) -> Position:
        used, pieces = self._row, self._skipped
        if self._kept is not None and self._row:
            used = self._kept[self._row - 1] + 1
            if self._kept[self._row : self._row + 1] == [used - 1]:
                used, pieces = used - 1, self._row - bisect_left(self._kept, used - 1)
        end = self._ends[self._row - 1] if self._row else 0 if len(self._ends) else len(self._ids)
        return Position(self._place._replace(taken=self._place.taken + used), self._ids[self._token : end], pieces)

    def take_rows(self, count: int) -> tuple[list[Ids], list[Ids]]:
        """So many examples, or all that are left, and their labels if they have any."""
        rows: list[Ids] = []
        labels: list[Ids] = []
        while len(rows) < count and (self._row < len(self._ends) or self._advance()):
            stop = min(self._row + count - len(rows), len(self._ends))
            rows += _slices(self._ids, self._ends, self._row, stop)
            labels += _slices(self._labels, self._label_ends, self._row, stop)
            self._row, self._token = stop, int(self._ends[stop - 1])
        return rows, labels

    def take_tokens(self, count: int) -> tuple[bytes, bytes]:
        """So many, or all that are left, and which of them start a document."""
        ids, flags = [], []
        while count and (self._token < len(self._ids) or self._advance()):
            stop = min(self._token + count, len(self._ids))
            ids.append(self._ids[self._token : stop].data)
            flags.append(self._is_first[self._token : stop].data)
            count, self._token = count - (stop - self._token), stop
            self._row = bisect_left(self._starts, stop, self._row)
        return b"".join(ids), b"".join(flags)

    def _advance(self) -> bool:
        for start, table in self._groups:
            if not table.size:
                continue
            self._place, self._kept, self._row, self._token = start, table.documents, 0, 0
            self._ids, self._ends = _arrays(table.rows())
            self._labels, self._label_ends = _arrays(table.rows(LABELS))
            self._starts = [0, *self._ends[:-1].tolist()]
            self._is_first = np.zeros(len(self._ids) + 1, np.bool_)
            self._is_first[self._starts] = not table.resumes
            if self._skipped:  # A tokenizer that was swapped in may give the document fewer pieces.
                self._row, self._skipped = min(self._skipped, (self._kept or []).count(0)), 0
                self._token = int(self._ends[self._row - 1]) if self._row else 0
                if self._row == len(self._ends):
                    continue
            return True
        return False


def _arrays(rows: Rows) -> tuple[Ids, NDArray[np.int64]]:
    return np.frombuffer(rows.ids, np.int32), np.frombuffer(rows.ends, np.uint32).astype(np.int64)


def _slices(ids: Ids, ends: NDArray[np.int64], first: int, stop: int) -> list[Ids]:
    edges = ends[max(first - 1, 0) : stop].tolist()
    edges = edges if first else [0, *edges]
    return [ids[start:end] for start, end in pairwise(edges)]
