"""Bits per byte of held-out text, under a bigram model of its tokens with interpolated modified Kneser-Ney smoothing.

Unlike a count of tokens, this also says how hard the tokens are to predict, and it needs no GPU.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.int64]

_LEAST_WAITING = 1 << 22
# These stand in for the discounts of counts 1, 2 and more where the text is too small to estimate them, as in KenLM.
_FALLBACK_DISCOUNTS = (0.5, 1.0, 1.5)


class PairCounts:
    """How often each pair of ids occurs. A pair is one number, with the first id in its upper half."""

    def __init__(self) -> None:
        self._pairs, self._counts = np.zeros(0, np.int64), np.zeros(0, np.int64)
        self._waiting: list[Numbers] = []
        self._waiting_size = 0

    def add(self, pairs: Numbers) -> None:
        self._waiting.append(pairs)
        self._waiting_size += len(pairs)
        if self._waiting_size > max(_LEAST_WAITING, len(self._pairs)):
            self.totals()

    def totals(self) -> tuple[Numbers, Numbers]:
        """Return the distinct pairs in order, and their counts."""
        if self._waiting:
            new, counts = np.unique(np.concatenate(self._waiting), return_counts=True)
            self._pairs, places = np.unique(np.concatenate([self._pairs, new]), return_inverse=True)
            self._counts = np.bincount(places, np.concatenate([self._counts, counts])).astype(np.int64)
            self._waiting, self._waiting_size = [], 0
        return self._pairs, self._counts


class BigramCounts:
    """The pairs of one corpus under one tokenizer. The id `vocab_size` stands before each document."""

    def __init__(self, vocab_size: int) -> None:
        self._size = self._latest = vocab_size
        self._training, self._held_out = PairCounts(), PairCounts()

    def add(self, packed_ids: bytes, packed_ends: bytes, is_held_out: NDArray[np.bool_], *, resumes: bool) -> None:
        ids, ends = np.frombuffer(packed_ids, np.uint32).astype(np.int64), np.frombuffer(packed_ends, np.uint32)
        before = np.concatenate([[self._latest if resumes else self._size], ids])
        self._latest = int(before[-1])
        before[ends] = self._size
        pairs, held = before[:-1] << 32 | ids, np.repeat(is_held_out, np.diff(ends, prepend=np.uint32(0)))
        self._training.add(pairs[~held])
        self._held_out.add(pairs[held])

    def held_out_bits(self) -> float | None:
        """Return None if either part of the corpus has no tokens."""
        (pairs, counts), (asked, times) = self._training.totals(), self._held_out.totals()
        if not (len(pairs) and len(asked)):
            return None
        return float(-(times * np.log2(probabilities(pairs, counts, asked, self._size))).sum())


def probabilities(pairs: Numbers, counts: Numbers, asked: Numbers, vocab_size: int) -> NDArray[np.float64]:
    """Return the probability of each asked pair's second id after its first."""
    firsts, seconds = pairs >> 32, pairs & 0xFFFFFFFF
    # A token is likely in a new context if it has followed many different ones.
    ids, contexts = np.unique(seconds, return_counts=True)
    taken = _discounts(contexts)
    lower = (_looked_up(ids, contexts - taken, asked & 0xFFFFFFFF) + taken.sum() / vocab_size) / contexts.sum()
    ids, places = np.unique(firsts, return_inverse=True)
    taken = _discounts(counts)
    totals, spared = (_looked_up(ids, np.bincount(places, weights), asked >> 32) for weights in (counts, taken))
    seen = _looked_up(pairs, counts - taken, asked)
    return np.where(totals > 0, (seen + spared * lower) / np.maximum(totals, 1), lower)


def _looked_up(keys: Numbers, values: NDArray[Any], asked: Numbers) -> NDArray[np.float64]:
    """The keys are in order, and one that is not among them has the value 0."""
    places = keys.searchsorted(asked).clip(max=len(keys) - 1)
    return np.where(keys[places] == asked, values[places], 0.0)


def _discounts(counts: Numbers) -> NDArray[np.float64]:
    """Return what is taken from each count, by Chen and Goodman's estimate from the counts of counts."""
    often = np.bincount(counts.clip(max=5), minlength=6).tolist()
    discounts = _FALLBACK_DISCOUNTS
    if all(often[1:5]):
        share = often[1] / (often[1] + 2 * often[2])
        one, two, more = (count - (count + 1) * share * often[count + 1] / often[count] for count in (1, 2, 3))
        discounts = (one, two, more) if min(one, two, more) > 0 else discounts
    taken: NDArray[np.float64] = np.array([0, *discounts])[counts.clip(max=3)]
    return taken
