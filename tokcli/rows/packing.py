"""The stages that pack whole documents into rows by best fit, and pad those rows."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokcli.corpus.losses import Location
from tokcli.errors import UsageError
from tokcli.kernels.blocks import unpack
from tokcli.kernels.columns import STRING_END, Column, Kind, ends_of, lengths_of
from tokcli.kernels.packing import best_fit
from tokcli.kernels.rows import RowTemplate
from tokcli.rows.fit import Rule, fit
from tokcli.rows.stages import Deferred, Shape, Stage
from tokcli.rows.table import TRAIN, VAL, Table

LENGTHS = "seq_lengths"

# Stored rows depend on these, so they can never change.
_WINDOW_ROWS, _LEAST_WINDOW_ROWS = 1024, 16
_WINDOW_TOKENS = 1 << 21
_WINDOW_ITEMS = 1 << 15
_PADDING = -(1 << 20)  # Totals count the padding under this input, so that no source's figures have it.


@dataclass
class Pack(Stage):
    """Packs each split by itself, a window at a time. The rows depend only on the capacity and the lengths."""

    capacity: int
    is_ordered = True

    def shape(self, before: Shape) -> Shape:
        if not before.is_one_sequence:
            raise UsageError(
                f"--pack needs rows of one sequence, and {before.asked_by[0]} gives two; leave out one of them"
            )
        columns = before.plus("--pack", {LENGTHS: Kind.INTEGERS}).columns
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
    return table._replace(columns=columns, ends=np.frombuffer(table.ends, np.uint32)[lasts].tobytes())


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
