"""Learning BPE merges: join the most frequent pair of neighbours, again and again.

From "aaab" and "ab": (a, a) and (a, b) each occur twice, the smaller ids win, and "aaab" becomes aa a b.
These are the rules of HF's BpeTrainer, with counts that cannot overflow.
"""

from collections import defaultdict
from collections.abc import Iterable
from heapq import heappop, heappush
from typing import Any

from tokcli.kernels.backend import native
from tokcli.kernels.lowering import lower_model, lower_steps
from tokcli.models.base import Model
from tokcli.models.bpe import Bpe
from tokcli.pipeline.superwords import split_for
from tokcli.runtime.counter import WordCounter

_NONE = -1
_Pair = tuple[int, int]


class MergeLearner:
    """The definition of the compiled learner. Each merge visits only the places where its pair has stood."""

    def __init__(
        self,
        words: Iterable[tuple[list[int], int]],
        lengths: list[int],
        max_length: int,
        min_count: int,
        spellings: list[str] | None = None,
    ) -> None:
        """With the tokens' `spellings`, ties go to the greatest pair of strings, and not to the smallest ids."""
        self._spellings = spellings
        self._lengths = list(lengths)
        self._max_length = max_length
        self._min_count = max(min_count, 1)
        self._ids, self._weights = [_NONE], [0]
        self.tokens = 0
        for ids, count in words:
            self._ids += (*ids, _NONE)
            self._weights += [count] * (len(ids) + 1)
            self.tokens += len(ids) * count
        self._after = list(range(1, len(self._ids) + 1))
        self._before = list(range(-1, len(self._ids)))
        self._counts: defaultdict[_Pair, int] = defaultdict(int)
        self._places: defaultdict[_Pair, list[int]] = defaultdict(list)
        self._queue: list[tuple[int, object, _Pair]] = []  # counts may be stale, but never too low
        for at in range(len(self._ids) - 1):
            self._note(at, +1)
        for pair in self._counts:
            self._offer(pair)

    def take_best(self) -> tuple[int, int, int]:
        """Return the next pair and its count, which is zero if none is left. It does not come again."""
        while self._queue:
            negated_count, _, pair = heappop(self._queue)
            if -negated_count == self._counts[pair]:
                return *pair, -negated_count
            self._offer(pair)
        return 0, 0, 0

    def merge(self, left: int, right: int) -> None:
        """The result gets the next id."""
        result = len(self._lengths)
        self._lengths.append(self._lengths[left] + self._lengths[right])
        ids, after, before = self._ids, self._after, self._before
        gained = set()
        for at in self._places.pop((left, right), ()):
            second = after[at]
            if ids[at] != left or ids[second] != right:
                continue
            for place in (before[at], at, second):
                self._note(place, -1)
            ids[at], ids[second] = result, _NONE
            after[at] = after[second]
            before[after[at]] = at
            gained |= {self._note(before[at], +1), self._note(at, +1)}
            self.tokens -= self._weights[at]
        for pair in gained:
            self._offer(pair)

    def _note(self, at: int, sign: int) -> _Pair:
        pair = self._ids[at], self._ids[self._after[at]]
        if _NONE not in pair:
            self._counts[pair] += sign * self._weights[at]
            if sign > 0:
                self._places[pair].append(at)
        return pair

    def _offer(self, pair: _Pair) -> None:
        count = self._counts.get(pair, 0)
        if count >= self._min_count and self._lengths[pair[0]] + self._lengths[pair[1]] <= self._max_length:
            tie = [_greatest_first(self._spellings[id_]) for id_ in pair] if self._spellings else None
            heappush(self._queue, (-count, tie, pair))


def _greatest_first(text: str) -> tuple[int, ...]:
    return (*(-ord(char) for char in text), 1)


class Learners:
    """Makes merge learners that start from the same tokens, on either backend."""

    def __init__(
        self, start: Model, lengths: list[int], max_length: int, expected_merges: int, *, has_chunks: bool = False
    ) -> None:
        """`start` turns each word into the tokens that learning starts from. `lengths` has one entry for each id."""
        self._start, self._lengths, self._max_length, self._expected_merges = (
            start,
            lengths,
            max_length,
            expected_merges,
        )
        self._compiled = lower_model(start)
        self._finer = (has_chunks and isinstance(start, Bpe) and lower_steps([split_for(start)])) or []
        self._spellings: list[str] | None = None
        self._compiled_spellings: native.Spellings | None = None

    def share_merges(self, tokens: list[str]) -> None:
        """Let each learner apply merges that another chose, and break ties by text. Call `add_token` for each merge."""
        self._spellings, self._compiled_spellings = [], native.Spellings() if self._compiled else None
        for token in tokens:
            self.add_token(token)

    def add_token(self, token: str) -> None:
        if self._compiled_spellings is not None:
            self._compiled_spellings.append(token)
        elif self._spellings is not None:
            self._spellings.append(token)

    def of(self, counter: WordCounter, min_count: int) -> "MergeLearner | native.MergeLearner":
        limits = self._lengths, self._max_length, min_count
        if self._compiled and (counts := counter.compiled()):
            table, after_cache = counts
            finer = self._finer if after_cache else []  # Without a later step, the counted words are spelled already.
            return native.MergeLearner(
                table, after_cache, finer, self._compiled, *limits, self._expected_merges, self._compiled_spellings
            )
        words = (([token[0] for token in self._start.tokenize(word)], count) for word, count in counter.words())
        return MergeLearner(words, *limits, self._spellings)

    def merge_in_all(self, learners: list[Any], left: int, right: int) -> list[int]:
        """Apply one merge in each of these learners, and return how many tokens each one's text then takes."""
        if self._compiled:
            return native.merge_in_all(learners, left, right)
        for learner in learners:
            learner.merge(left, right)
        return [learner.tokens for learner in learners]
