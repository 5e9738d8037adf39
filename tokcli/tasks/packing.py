"""Packing sequences into rows by best fit. It knows only their lengths.

Lengths 2, 5, 4, 3 in rows of 7: the 5 opens a row, the 4 opens another, the 3 fills the 4's, and the 2 fills the 5's.
"""

from bisect import bisect_left, insort
from collections.abc import Sequence
from typing import Generic, TypeVar

Item = TypeVar("Item")

# Stored rows depend on these, so they can never change.
_WINDOW_ROWS, _LEAST_WINDOW_ROWS = 1024, 16
_WINDOW_TOKENS = 1 << 21
_WINDOW_ITEMS = 1 << 15


def best_fit(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Put each sequence, longest first, into the fullest row that has room for it. None may be over the capacity.

    A row is a list of indexes in rising order, and the rows are in the order of their first ones.
    """
    rows: list[list[int]] = []
    spaces: list[int] = []  # each amount of room that some row has left, in rising order
    rows_with: dict[int, list[list[int]]] = {}
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        length = lengths[index]
        if (at := bisect_left(spaces, length)) == len(spaces):
            space, row = capacity, list[int]()
            rows.append(row)
        else:
            row = rows_with[space := spaces[at]].pop()
            if not rows_with[space]:
                del rows_with[space], spaces[at]
        row.append(index)
        if (space := space - length) not in rows_with:
            insort(spaces, space)
        rows_with.setdefault(space, []).append(row)
    return sorted(map(sorted, rows))


class Packer(Generic[Item]):
    """Packs a stream, a window at a time. The rows depend only on the capacity and the sequence of lengths."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._most_tokens = max(min(_WINDOW_ROWS * capacity, _WINDOW_TOKENS), _LEAST_WINDOW_ROWS * capacity)
        self._most_items = max(_WINDOW_ITEMS, 2 * capacity)
        self._lengths: list[int] = []
        self._tokens = 0
        self.held: list[Item] = []  # in the order they came; a new Packer that is given them is in the same state

    def add(self, item: Item, length: int) -> list[list[Item]]:
        """Take an item, and return the rows that are finished, if it completes a window."""
        self.held.append(item)
        self._lengths.append(length)
        self._tokens += length
        if self._tokens < self._most_tokens and len(self.held) < self._most_items:
            return []
        rows = best_fit(self._lengths, self._capacity)
        return self._take(rows, self._worth_holding(rows))

    def finish(self) -> list[list[Item]]:
        """Return the rows of all that is still held."""
        return self._take(best_fit(self._lengths, self._capacity), set())

    def _worth_holding(self, rows: list[list[int]]) -> set[int]:
        """The emptiest rows get another chance in the next window, of which they may take up half."""
        sizes = [sum(map(self._lengths.__getitem__, row)) for row in rows]
        chosen, tokens, items = set(), 0, 0
        for number in sorted(range(len(rows)), key=sizes.__getitem__):
            tokens, items = tokens + sizes[number], items + len(rows[number])
            if sizes[number] == self._capacity or 2 * tokens > self._most_tokens or 2 * items > self._most_items:
                break
            chosen.add(number)
        return chosen

    def _take(self, rows: list[list[int]], staying: set[int]) -> list[list[Item]]:
        finished = [[self.held[index] for index in row] for number, row in enumerate(rows) if number not in staying]
        indexes = sorted(index for number in staying for index in rows[number])
        self.held, self._lengths = [self.held[at] for at in indexes], [self._lengths[at] for at in indexes]
        self._tokens = sum(self._lengths)
        return finished
