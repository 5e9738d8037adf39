"""Making the copies of each document that its quota asks for, and giving each copy its place in the output."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokcli.mixing.numbering import NumberedRows
from tokcli.mixing.quotas import Quota
from tokcli.mixing.rows import HELD_OUT, KEYED, PLACE_BITS, PLACE_SHIFT, Numbers, RowBatch, mixed, sources_of

_BATCH_SIZE = 4 << 20


def in_order(rows: NumberedRows) -> RowBatch:
    return _keyed(rows.keys, rows.sizes, rows.tokens, rows.data)


def shuffled(rows: NumberedRows) -> RowBatch:
    """Return the one copy of each row that a plain shuffle has."""
    return _keyed(rows.keys | _random_places(rows.draws, np.uint64(0)), rows.sizes, rows.tokens, rows.data)


class Copier:
    """Repeats or leaves out logged rows by their sources' quotas, and gives each copy a key to sort by."""

    def __init__(
        self, quotas: Sequence[Quota], tokens: Sequence[int], before: Sequence[int], *, shuffles: bool
    ) -> None:
        """`tokens` are each source's in all, and `before` those that earlier slices hold."""
        self._shuffles = shuffles
        self._whole = np.array([quota.whole for quota in quotas], np.int64)
        self._has_sample = np.array([quota.last_draw is not None for quota in quotas])
        self._last_draws = np.array([quota.last_draw or 0 for quota in quotas], np.uint64)
        self._epochs = np.array([quota.epochs for quota in quotas])
        self._tokens, self._before = np.maximum(np.array(tokens), 1), np.array(before, np.int64)

    def counts(self, entries: NDArray[Any]) -> NDArray[np.int64]:
        """Return the number of copies of each logged row. A held-out one is sampled too, but never repeated."""
        sources = sources_of(entries["key"])
        counts = self._whole[sources] + (self._has_sample[sources] & (entries["draw"] <= self._last_draws[sources]))
        return np.where(entries["key"] < np.uint64(HELD_OUT), counts, np.minimum(counts, 1))

    def copies(self, batch: RowBatch) -> Iterator[RowBatch]:
        """A batch of copies is a few megabytes, however often a row is repeated."""
        counts = self.counts(batch.entries)
        costs = batch.entries["size"].astype(np.int64) + 16 * KEYED.itemsize
        ends, cost_ends, first = np.cumsum(counts), np.cumsum(counts * costs), 0
        while first < ends[-1]:
            row = int(ends.searchsorted(first, "right"))
            limit = int(cost_ends[row] - (ends[row] - first) * costs[row]) + _BATCH_SIZE
            row = min(int(cost_ends.searchsorted(limit)), len(ends) - 1)
            stop = max(int(ends[row] - max(cost_ends[row] - limit, 0) // costs[row]), first + 1)
            numbers = np.arange(first, stop)
            rows = ends.searchsorted(numbers, "right")
            entries, data = batch.take(rows)
            keys = entries["key"] | self._places(entries, numbers - (ends - counts)[rows])
            yield _keyed(keys, entries["size"], entries["tokens"], data)
            first = stop

    def _places(self, entries: NDArray[Any], copies: NDArray[np.int64]) -> Numbers:
        """Unshuffled, each source keeps its order, epoch after epoch, and is spread evenly over the whole output."""
        if self._shuffles:
            return _random_places(entries["draw"], copies.astype(np.uint64))
        sources = sources_of(entries["key"])
        epochs, within = self._epochs[sources], (entries["start"] + self._before[sources]) / self._tokens[sources]
        shares = np.where(
            entries["key"] < np.uint64(HELD_OUT), (copies + within * np.minimum(epochs - copies, 1)) / epochs, within
        )
        places: Numbers = np.minimum(shares * (1 << PLACE_BITS), (1 << PLACE_BITS) - 1).astype(np.uint64)
        return places << np.uint64(PLACE_SHIFT)


def _random_places(draws: Numbers, copies: Numbers | np.uint64) -> Numbers:
    return mixed(draws + copies) >> np.uint64(64 - PLACE_BITS) << np.uint64(PLACE_SHIFT)


def _keyed(keys: Numbers, sizes: NDArray[Any], tokens: NDArray[Any], data: bytes) -> RowBatch:
    entries = np.empty(len(keys), KEYED)
    entries["key"], entries["size"], entries["tokens"] = keys, sizes, tokens
    return RowBatch(entries, data)
