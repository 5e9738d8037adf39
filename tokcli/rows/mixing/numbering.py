"""Numbering the documents of a mixture as they are encoded, and holding some out before any is repeated.

Rows become records, in batches that can be sorted. A row's key has, from the top: a bit that is set if it is held out,
47 bits that give its place in the output, 13 for its source, and three flags. All rows of one copy of a document have
the same place, so they stay together.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokcli.corpus.blocks import Totals
from tokcli.engine.kernels.blocks import take_ranges
from tokcli.engine.kernels.rows import lengths_of
from tokcli.engine.models.bpe import mix
from tokcli.rows.mixing.mixture import Mixture, held_out_input
from tokcli.rows.stages import Holdout
from tokcli.rows.table import TRAIN, VAL, Schema, Table

Numbers = NDArray[np.uint64]

KEYED = np.dtype([("key", "u8"), ("size", "u4"), ("tokens", "u4")])
HELD_OUT, PLACE_BITS, PLACE_SHIFT, SOURCE_SHIFT = 1 << 63, 47, 16, 3
RESUMES, CONTINUES, FOLLOWS = 1, 2, 4  # A row follows if an earlier one is of the same document.

_GOLDEN = 0x9E3779B97F4A7C15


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


class SourceCounts(NamedTuple):
    """How much of one source has been seen. Tokens and bytes of text are those for training."""

    documents: int = 0
    tokens: int = 0
    bytes: int = 0
    start: int = 0  # the tokens before the latest document

    def plus(self, later: "SourceCounts") -> "SourceCounts":
        return SourceCounts(self.documents + later.documents, self.tokens + later.tokens, self.bytes + later.bytes)


class NumberedRows(NamedTuple):
    """One block's rows, all of one source."""

    source: int
    keys: Numbers  # with no place yet
    draws: Numbers  # a random number for each row's document
    sizes: NDArray[np.uint32]
    tokens: NDArray[np.uint32]
    data: bytes
    text_sizes: NDArray[Any] | None = None  # These two are there only if the mixture has quotas.
    starts: NDArray[Any] | None = None  # the source's tokens before each row's document


class Numbering:
    """Gives each document of a mixture its split, and a random number that follows from its position."""

    def __init__(self, mixture: Mixture, schemas: Sequence[Schema], firsts: Sequence[int] = ()) -> None:
        """`firsts` are each source's documents before this slice."""
        self._mixture, self._schemas = mixture, schemas
        self._holdout = Holdout(mixture.val_fraction, mixture.seed) if mixture.val_fraction else None
        self._firsts = firsts or [0] * len(mixture.portions)
        self.counts = [SourceCounts()] * len(mixture.portions)

    def add(self, table: Table) -> NumberedRows:
        """The table has at least one row."""
        source = next(iter(table.totals.by_input))
        seen, tokens = self.counts[source], lengths_of(table.ends)
        flags = source << SOURCE_SHIFT | RESUMES * table.resumes | CONTINUES * table.continues
        keys, owners = np.full(table.size, flags, np.uint64), np.arange(table.size, dtype=np.uint64)
        opens = None
        if table.documents is not None:
            opens = np.diff(table.documents, prepend=-1) > 0
            keys[~opens] |= np.uint64(FOLLOWS)
            owners = np.cumsum(opens, dtype=np.uint64) - np.uint64(1)
        count, is_for_training = int(owners[-1]) + 1, None
        # The held-out documents are those that the same command holds out with no mixing.
        number = sum(self._firsts) + sum(counts.documents for counts in self.counts) if self._holdout else 0
        if held := self._holdout and self._holdout.among(number, count):
            is_for_training = ~np.isin(owners, np.array(held, np.uint64))
            keys[~is_for_training] |= np.uint64(HELD_OUT)
        stream = mix(mix(self._mixture.seed + _GOLDEN) + source) + (self._firsts[source] + seen.documents) * _GOLDEN
        draws = mixed(owners * np.uint64(_GOLDEN) + np.uint64(stream % (1 << 64)))
        data, record_sizes = table.to_records(self._schemas)
        rows = NumberedRows(source, keys, draws, record_sizes, tokens, data)
        trained = tokens if is_for_training is None else tokens * is_for_training
        text, start = 0, 0
        if table.text_sizes is not None:
            sizes = np.frombuffer(table.text_sizes, np.uint32)
            sizes = sizes if opens is None else sizes[table.documents] * opens
            starts = np.cumsum(trained, dtype=np.int64) - trained + seen.tokens
            starts = np.full(1, seen.start) if table.resumes else starts if opens is None else starts[opens][owners]
            rows, start = rows._replace(text_sizes=sizes, starts=starts), int(starts[-1])
            text = int((sizes if is_for_training is None else sizes[is_for_training]).sum())
        added = SourceCounts(count - table.continues, int(trained.sum()), text)
        self.counts[source] = seen.plus(added)._replace(start=start)
        return rows
