"""Numbering the documents of a mixture as they are encoded, and holding some out before any is repeated."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokcli.kernels.columns import lengths_of
from tokcli.mixing.mixture import Mixture
from tokcli.mixing.rows import CONTINUES, FOLLOWS, HELD_OUT, RESUMES, SOURCE_SHIFT, Numbers, mixed
from tokcli.models.dropout import mix
from tokcli.rows.stages import Holdout
from tokcli.rows.table import Schema, Table

_GOLDEN = 0x9E3779B97F4A7C15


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
