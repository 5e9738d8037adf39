"""Rows as records, in batches that can be sorted, and their way back to tables.

A row's key has, from the top: a bit that is set if it is held out, 47 bits that give its place in the output, 13 for
its source, and three flags. All rows of one copy of a document have the same place, so they stay together.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokcli.corpus.totals import Totals
from tokcli.kernels.row_sort import take_ranges
from tokcli.mixing.mixture import held_out_input
from tokcli.rows.table import TRAIN, VAL, Schema, Table

Numbers = NDArray[np.uint64]

KEYED = np.dtype([("key", "u8"), ("size", "u4"), ("tokens", "u4")])
HELD_OUT, PLACE_BITS, PLACE_SHIFT, SOURCE_SHIFT = 1 << 63, 47, 16, 3
RESUMES, CONTINUES, FOLLOWS = 1, 2, 4  # A row follows if an earlier one is of the same document.


class RowBatch(NamedTuple):
    """Finished rows end to end, with an entry that describes each."""

    entries: NDArray[Any]  # They have a key, a size and tokens, and maybe more.
    data: bytes

    def take(self, rows: NDArray[Any]) -> "RowBatch":
        """Return these rows, which are given as a mask or as their numbers."""
        if rows.dtype == bool and rows.all():
            return self
        sizes = self.entries["size"]
        starts = (np.cumsum(sizes, dtype=np.uint32) - sizes)[rows]
        return RowBatch(self.entries[rows], take_ranges(self.data, starts.tobytes(), sizes[rows].tobytes()))

    def between(self, start: int, stop: int) -> "RowBatch":
        if (start, stop) == (0, len(self.entries)):
            return self
        offset, size = (int(self.entries["size"][part].sum()) for part in (slice(start), slice(start, stop)))
        return RowBatch(self.entries[start:stop], self.data[offset : offset + size])


def mixed(values: Numbers) -> Numbers:
    """Return `dropout.mix` of each value."""
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)


def sources_of(keys: Numbers) -> NDArray[np.uint16]:
    return keys.astype(np.uint16) >> np.uint16(SOURCE_SHIFT)


def as_tables(batch: RowBatch, schemas: Sequence[Schema]) -> list[Table]:
    """Each table has rows of one split, or one part of a long row."""
    keys = batch.entries["key"]
    is_part, is_held = keys.astype(np.uint8) & np.uint8(RESUMES | CONTINUES) > 0, keys >= np.uint64(HELD_OUT)
    cuts = np.flatnonzero(is_part[1:] | is_part[:-1] | (is_held[1:] != is_held[:-1])) + 1
    edges = [0, *cuts.tolist(), len(keys)] if len(keys) else []
    offsets = (
        [0, *np.cumsum(np.add.reduceat(batch.entries["size"], edges[:-1], dtype=np.int64)).tolist()] if edges else []
    )
    return [
        _table(batch.entries[start:stop], batch.data[first:last], schemas)
        for (start, stop), (first, last) in zip(pairwise(edges), pairwise(offsets), strict=True)
    ]


def _table(entries: NDArray[Any], data: bytes, schemas: Sequence[Schema]) -> Table:
    low_bits, first, totals = entries["key"].astype(np.uint16), int(entries["key"][0]), Totals()
    ends, opens = np.cumsum(entries["tokens"], dtype=np.uint32), low_bits & np.uint16(RESUMES | FOLLOWS) == 0
    sources = low_bits >> np.uint16(SOURCE_SHIFT)
    if sources.min() == sources.max():
        figures = [(int(sources[0]), int(np.count_nonzero(opens)), int(ends[-1]))]
    else:
        documents, tokens = np.bincount(sources, opens), np.bincount(sources, entries["tokens"])
        figures = [(int(at), int(documents[at]), int(tokens[at])) for at in np.flatnonzero(documents + tokens)]
    for source, count, size in figures:
        totals.count(held_out_input(source) if first & HELD_OUT else source, count, 0, size)
    table, split = Table.of_records(data, entries["size"], ends.tobytes(), schemas), VAL if first & HELD_OUT else TRAIN
    return table._replace(totals=totals, split=split, resumes=bool(first & RESUMES), continues=bool(first & CONTINUES))
