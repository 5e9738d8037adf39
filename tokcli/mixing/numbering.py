"""Numbering the documents of a mixture as they are encoded, and holding some out before any is repeated."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokcli.dataset.encoded import EncodedBlock
from tokcli.dataset.writing.holdout import Holdout
from tokcli.kernels.blocks import line_ends
from tokcli.mixing.mixture import Mixture
from tokcli.mixing.rows import CONTINUES, FOLLOWS, HELD_OUT, RESUMES, SOURCE_SHIFT, Numbers, mixed
from tokcli.models.dropout import mix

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

    def __init__(self, mixture: Mixture, width: int | None, firsts: Sequence[int] = ()) -> None:
        """`width` is that of a binary id, or 0 if no ids are written; with None, each row is a line.

        `firsts` are each source's documents before this slice.
        """
        self._mixture, self._width = mixture, width
        self._holdout = Holdout(mixture.val_fraction, mixture.seed) if mixture.val_fraction else None
        self._firsts = firsts or [0] * len(mixture.portions)
        self.counts = [SourceCounts()] * len(mixture.portions)

    def add(self, block: EncodedBlock) -> NumberedRows:
        """The block has at least one row."""
        source = next(iter(block.totals.by_input))
        seen, tokens = self.counts[source], _differences(np.frombuffer(block.ends, np.uint32))
        flags = source << SOURCE_SHIFT | RESUMES * block.resumes | CONTINUES * block.continues
        keys, owners = np.full(block.size, flags, np.uint64), np.arange(block.size, dtype=np.uint64)
        opens = None
        if block.documents is not None:
            opens = np.diff(block.documents, prepend=-1) > 0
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
        rows = NumberedRows(source, keys, draws, self._sizes(block, tokens), tokens, block.data)
        trained = tokens if is_for_training is None else tokens * is_for_training
        text, start = 0, 0
        if block.text_sizes is not None:
            sizes = np.frombuffer(block.text_sizes, np.uint32)
            sizes = sizes if opens is None else sizes[block.documents] * opens
            starts = np.cumsum(trained, dtype=np.int64) - trained + seen.tokens
            starts = np.full(1, seen.start) if block.resumes else starts if opens is None else starts[opens][owners]
            rows, start = rows._replace(text_sizes=sizes, starts=starts), int(starts[-1])
            text = int((sizes if is_for_training is None else sizes[is_for_training]).sum())
        added = SourceCounts(count - block.continues, int(trained.sum()), text)
        self.counts[source] = seen.plus(added)._replace(start=start)
        return rows

    def _sizes(self, block: EncodedBlock, tokens: NDArray[np.uint32]) -> NDArray[np.uint32]:
        if self._width is not None:
            return tokens * np.uint32(self._width)
        if block.size == 1:
            return np.full(1, len(block.data), np.uint32)
        return _differences(np.frombuffer(line_ends(block.data), np.uint32))


def _differences(ends: NDArray[np.uint32]) -> NDArray[np.uint32]:
    sizes = ends.copy()
    sizes[1:] -= ends[:-1]
    return sizes
