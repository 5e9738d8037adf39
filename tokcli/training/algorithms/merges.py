"""Learning BPE merges: join the most frequent pair of neighbours, again and again.

From "aaab" and "ab": (a, a) and (a, b) each occur twice, the smaller ids win, and "aaab" becomes aa a b.
These are the rules of HF's BpeTrainer, with counts that cannot overflow.
"""

from collections import defaultdict
from collections.abc import Iterable
from heapq import heappop, heappush

from tokcli.kernels.backend import native
from tokcli.kernels.lowering import lower_model
from tokcli.models.base import Model
from tokcli.runtime.counter import WordCounter

_NONE = -1
_Pair = tuple[int, int]


class MergeLearner:
    """The definition of the compiled learner. Each merge visits only the places where its pair has stood."""

    def __init__(
        self, words: Iterable[tuple[list[int], int]], lengths: list[int], max_length: int, min_count: int
    ) -> None:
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
        self._queue: list[tuple[int, _Pair]] = []  # counts may be stale, but never too low
        for at in range(len(self._ids) - 1):
            self._note(at, +1)
        for pair in self._counts:
            self._offer(pair)

    def take_best(self) -> tuple[int, int, int]:
        """The next pair and its count, which is zero if none is left. It does not come again."""
        while self._queue:
            negated_count, pair = heappop(self._queue)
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
        for at in self._places.pop((left, right)):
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
            heappush(self._queue, (-count, pair))


def new_learner(
    counter: WordCounter, id_formatter: Model, lengths: list[int], max_length: int, min_count: int, expected_merges: int
) -> "MergeLearner | native.MergeLearner":
    """`id_formatter` turns each word into the tokens that learning starts from; `lengths` has one for each id."""
    if (model := lower_model(id_formatter)) and (compiled := counter.compiled()):
        return native.MergeLearner(*compiled, model, lengths, max_length, min_count, expected_merges)
    words = (([token[0] for token in id_formatter.tokenize(word)], count) for word, count in counter.words())
    return MergeLearner(words, lengths, max_length, min_count)
