"""Documents packed into rows: whole ones by best fit, or end to end as a causal language model takes them."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokcli.core.errors import UsageError, flag
from tokcli.corpus.losses import Location
from tokcli.engine.kernels.backend import is_native, native
from tokcli.engine.kernels.blocks import unpack
from tokcli.engine.kernels.rows import IGNORED, STRING_END, Column, Kind, Rows, RowTemplate, ends_of, lengths_of
from tokcli.rows.fit import Rule, fit
from tokcli.rows.stages import Deferred, Shape, Stage
from tokcli.rows.table import LENGTHS, TRAIN, VAL, Table

NAMES = ("input_ids", "attention_mask", "labels", "position_ids", "document_ids")

# Stored rows depend on these, so they can never change.
_WINDOW_ROWS, _LEAST_WINDOW_ROWS = 1024, 16
_WINDOW_TOKENS = 1 << 21
_WINDOW_ITEMS = 1 << 15
_PADDING = -(1 << 20)  # Totals count the padding under this input, so that no source's figures have it.


def best_fit(lengths: bytes, capacity: int) -> Rows:
    """Put each sequence, longest first, into the fullest row that has room for it. None may be over the capacity.

    A row is a list of indexes in rising order, and the rows are in the order of their first ones. With lengths 2, 5, 4
    and 3 in rows of 7, the 5 opens a row, the 4 opens another, the 3 fills the 4's, and the 2 fills the 5's.
    """
    if is_native():
        return Rows(*native.best_fit(lengths, capacity))
    rows: list[list[int]] = []
    spaces: list[int] = []  # each amount of room that some row has left, in rising order
    rows_with: dict[int, list[list[int]]] = {}
    for index, length in sorted(enumerate(unpack(lengths)), key=lambda item: -item[1]):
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
    return Rows.of(sorted(map(sorted, rows)))


def pack_documents(ids: bytes, is_first: bytes, length: int, pad_id: int) -> NDArray[np.int64]:
    """Return an array of rows for each of NAMES. `is_first` has a byte for each id, which is set where a document
    starts.
    """
    count, size = len(is_first), len(is_first) + -len(is_first) % length
    if is_native():
        return np.frombuffer(native.pack_documents(ids, is_first, length, pad_id), np.int64).reshape(5, -1, length)
    arrays = np.zeros((5, size), np.int64)
    inputs, mask, labels, positions, documents = arrays
    inputs[:count], inputs[count:], mask[:count] = np.frombuffer(ids, np.uint32), pad_id, 1
    starts = np.frombuffer(is_first.ljust(size, b"\0"), np.bool_).copy()
    labels[:] = np.where(starts | (mask == 0), IGNORED, inputs)  # nothing before a document can predict its start
    starts[::length] = True
    positions[:] = (np.arange(size) - np.maximum.accumulate(np.arange(size) * starts)) * mask
    documents[:] = starts.reshape(-1, length).cumsum(axis=1).ravel() * mask
    return arrays.reshape(5, -1, length)


@dataclass
class Pack(Stage):
    """Packs each split by itself, a window at a time. The rows depend only on the capacity and the lengths."""

    capacity: int
    is_ordered = True

    def shape(self, before: Shape) -> Shape:
        if not before.is_one_sequence:
            raise UsageError(
                f"{flag('--pack')} needs rows of one sequence, and {before.asked_by[0]} gives two; leave out one of "
                "them"
            )
        columns = before.plus(flag("--pack"), {LENGTHS: Kind.INTEGERS}).columns
        return before._replace(columns=columns, keeps_documents=False, takes_parts=False)

    def described(self) -> dict[str, Any]:
        return {"pack": self.capacity}

    def in_order(self, tables: Iterable[Table]) -> Iterator[Deferred]:
        packers = {split: _Packer(self.capacity) for split in (TRAIN, VAL)}
        for table in tables:
            yield Table.empty(table.totals)
            if table.tokens:
                yield from packers[table.split].add(table)
        for packer in packers.values():
            yield from packer.windows(is_last=True)


class _Packer:
    """Holds one split's documents until they fill a window."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._held = capacity, list[Table]()
        self._most_tokens = max(min(_WINDOW_ROWS * capacity, _WINDOW_TOKENS), _LEAST_WINDOW_ROWS * capacity)
        self._most_items = max(_WINDOW_ITEMS, 2 * capacity)
        self._tokens = self._items = 0

    def add(self, table: Table) -> Iterator[Deferred]:
        self._held.append(table)
        self._tokens, self._items = self._tokens + table.tokens, self._items + table.size
        if self._tokens >= self._most_tokens or self._items >= self._most_items:
            yield from self.windows(is_last=False)

    def windows(self, *, is_last: bool) -> Iterator[Deferred]:
        if not self._items:
            return
        pool = Table.joined(self._held)
        lengths = lengths_of(pool.ends)
        waiting = np.flatnonzero(lengths)  # A sequence of no tokens would break the kernels that read its length.
        while len(waiting):
            ends = lengths[waiting[: self._most_items]].cumsum()
            is_full = ends[-1] >= self._most_tokens or len(ends) == self._most_items
            if not (is_full or is_last):
                break
            window = waiting[: min(int(ends.searchsorted(self._most_tokens)) + 1, len(ends))]
            rows = best_fit(lengths[window].tobytes(), self._capacity)
            order, counts = window[np.frombuffer(rows.ids, np.uint32)], lengths_of(rows.ends)
            stays = self._worth_holding(lengths[order], counts) if is_full else np.zeros(len(counts), np.bool_)
            is_staying = stays.repeat(counts)
            yield partial(_packed, pool, order[~is_staying], counts[~stays])
            waiting = np.concatenate((np.sort(order[is_staying]), waiting[len(window) :]))
        rest = pool.take(waiting)
        self._held, self._tokens, self._items = [rest] * bool(rest.size), rest.tokens, rest.size

    def _worth_holding(self, lengths: NDArray[Any], counts: NDArray[Any]) -> NDArray[np.bool_]:
        """The emptiest rows get another chance in the next window, of which they may take up half."""
        sizes = np.add.reduceat(lengths, counts.cumsum(dtype=np.int64) - counts)
        order, stays = sizes.argsort(kind="stable"), np.empty(len(sizes), np.bool_)
        has_room = (2 * sizes[order].cumsum() <= self._most_tokens) & (2 * counts[order].cumsum() <= self._most_items)
        stays[order] = has_room & (sizes[order] < self._capacity)
        return stays


def packed_rows(pool: Table, capacity: int) -> Table:
    """Pack all of a table's documents at once."""
    lengths = lengths_of(pool.ends)
    rows = best_fit(lengths[kept := np.flatnonzero(lengths)].tobytes(), capacity)
    return _packed(pool, kept[np.frombuffer(rows.ids, np.uint32)], lengths_of(rows.ends))


def _packed(pool: Table, order: NDArray[Any], counts: NDArray[Any]) -> Table:
    """Tokens are joined end to end, and a value for a whole sequence becomes an item of a list."""
    table, row_ends = pool.take(order), ends_of(counts)
    lasts = np.frombuffer(row_ends, np.uint32) - 1

    def joined(column: Column) -> Column:
        if column.kind is not Kind.JSON:
            return column._replace(ends=np.frombuffer(column.ends, np.uint32)[lasts].tobytes())
        cells = column.cells()
        return Column.of(Kind.JSON, [b"[%b]" % b",".join(cells[a:b]) for a, b in pairwise((0, *unpack(row_ends)))])

    columns = {name: joined(column) for name, column in table.columns.items()}
    columns[LENGTHS] = Column(Kind.INTEGERS, lengths_of(table.ends).tobytes(), row_ends)
    origins = None if table.origins is None else joined(table.origin_column())
    return table._replace(columns=columns, ends=np.frombuffer(table.ends, np.uint32)[lasts].tobytes(), origins=origins)


@dataclass
class Pad(Stage):
    """Pads packed rows. Their `seq_lengths` leave the padding out."""

    length: int
    id: int
    token: str
    with_mask: bool
    with_labels: bool

    @property
    def _rule(self) -> Rule:
        template = RowTemplate([], [], pad=self.id, max_length=self.length)
        return Rule(template, with_mask=self.with_mask, with_labels=self.with_labels)

    def shape(self, before: Shape) -> Shape:
        return before._replace(columns=self._rule.schema(before.columns))

    def described(self) -> dict[str, Any]:
        return {"pack_padding": self.id} | {key: True for key in self._rule.described() if key != "around"}

    def apply(self, table: Table) -> Table:
        if not table.size:
            return table
        schema, missing = self._rule.schema(table.schema), self.length - lengths_of(table.ends)
        others = {
            name: table.columns.pop(name) for name, kind in table.schema.items() if kind.size == 1 or name == LENGTHS
        }
        for name, column in others.items():
            if column.kind is Kind.STRINGS:
                padding = self.token.encode() + STRING_END
                cells = zip(column.cells(), missing.tolist(), strict=True)
                others[name] = Column.of(column.kind, [cell + padding * count for cell, count in cells])
        table.totals.count(_PADDING, 0, 0, int(missing.sum()))
        padded = fit(table, self._rule, lambda row: Location("", row))
        return padded._replace(columns={name: (others | padded.columns)[name] for name in schema})
