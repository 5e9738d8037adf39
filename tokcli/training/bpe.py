"""Growing a vocabulary by merges, for BPE and for WordPiece.

The most frequent pair of neighbours is joined, again and again. From "aaab" and "ab": (a, a) and (a, b) each occur
twice, the smaller ids win, and "aaab" becomes aa a b. These are the rules of HF's BpeTrainer, with counts that cannot
overflow.

In language-parity BPE, each merge is chosen for the language that is compressed worst. Every language has its own
training text, and its side of a parallel text. The language whose side takes the most tokens gets its commonest pair
merged, in the text of all languages. These are the rules of HF's ParityBpeTrainer.
"""

from array import array
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from heapq import heappop, heappush
from typing import Any

from tokcli.core.background import Background
from tokcli.engine.counter import WordCounter
from tokcli.engine.kernels.backend import native
from tokcli.engine.kernels.lowering import lower_model, lower_steps
from tokcli.engine.models.base import Model
from tokcli.engine.models.bpe import Bpe
from tokcli.engine.pipeline.stages import split_for
from tokcli.training.goal import NEVER, NO_LIMIT, Parity, Trained, TrainingGoal, affixes, bare

_NONE = -1
_Pair = tuple[int, int]

# In the window form, a language is passed over once it has had more than this many times its equal share of the window.
_ALPHA = 2

_PROGRESS_STEP = 256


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
        self._start, self._merges = start, expected_merges
        self._lengths, self._max_length = lengths, max_length
        self._compiled = lower_model(start)
        self._finer = (has_chunks and isinstance(start, Bpe) and lower_steps([split_for(start)])) or []
        self.spellings: Any = None

    def share_merges(self, tokens: list[str]) -> None:
        """Let each learner apply merges that another chose, and break ties by text. Each merge adds to `spellings`."""
        self.spellings = native.Spellings() if self._compiled else []
        for token in tokens:
            self.spellings.append(token)

    def of(self, counter: WordCounter, min_count: int) -> "MergeLearner | native.MergeLearner":
        limits = self._lengths, self._max_length, min_count
        if self._compiled and (counts := counter.compiled()):
            table, after_cache = counts
            finer = self._finer if after_cache else []  # Without a later step, the counted words are spelled already.
            return native.MergeLearner(table, after_cache, finer, self._compiled, *limits, self._merges, self.spellings)
        words = (([token[0] for token in self._start.tokenize(word)], count) for word, count in counter.words())
        return MergeLearner(words, *limits, self.spellings)

    def merge_in_all(self, learners: list[Any], left: int, right: int) -> list[int]:
        """Apply one merge in each of these learners, and return how many tokens each one's text then takes."""
        if self._compiled:
            return native.merge_in_all(learners, left, right)
        for learner in learners:
            learner.merge(left, right)
        return [learner.tokens for learner in learners]


class ParityLearner:
    """Stands in for one MergeLearner, and holds one for each text."""

    def __init__(self, goal: TrainingGoal, parity: Parity, learners: Learners) -> None:
        self._learners, self._window, self._global_merges = learners, parity.window, parity.global_merges
        texts = [(language.training, goal.min_count) for language in parity.languages]
        # No pair is ever chosen from a parallel text, which is only there to be measured.
        texts += [(language.parallel, NEVER) for language in parity.languages]
        texts += [(goal.counter, goal.min_count)] * bool(parity.global_merges)
        with Background(parity.threads) as background:
            self._all = [pending.result() for pending in [background.submit(learners.of, *text) for text in texts]]
        count = len(parity.languages)
        self._training, self._parallel = self._all[:count], slice(count, 2 * count)
        self._lengths = [learner.tokens for learner in self._all[self._parallel]]  # of the parallel text
        self._active = list(range(count))  # A language retires when it has no pair left that is frequent enough.
        self._chosen: int | None = None  # It stays chosen until the caller merges one of its pairs.
        self._recent, self._turns = deque[int](), Counter[int]()

    @property
    def tokens(self) -> int:
        return sum(learner.tokens for learner in self._training)

    def take_best(self) -> tuple[int, int, int]:
        if self._global_merges:
            return self._all[-1].take_best()
        while self._active:
            if self._chosen is None:
                self._chosen = self._choose()
            left, right, count = self._training[self._chosen].take_best()
            if count:
                return left, right, count
            self._active.remove(self._chosen)
            self._chosen = None
        return 0, 0, 0

    def merge(self, left: int, right: int) -> None:
        self._lengths = self._learners.merge_in_all(self._all, left, right)[self._parallel]
        self._chosen = None
        if self._global_merges == 1:
            self._all.pop()  # The learner for all languages together is the last, and has done its work.
        self._global_merges = max(self._global_merges - 1, 0)

    def _choose(self) -> int:
        """Of languages that take equally many tokens, the first is chosen."""
        tokens = self._lengths
        if not self._window:
            return max(self._active, key=tokens.__getitem__)
        ranked = sorted(self._active, key=tokens.__getitem__, reverse=True)
        most = _ALPHA / len(tokens)
        chosen = next((language for language in ranked if self._turns[language] / self._window <= most), ranked[-1])
        self._recent.append(chosen)
        self._turns[chosen] += 1
        if len(self._recent) > self._window:
            self._turns[self._recent.popleft()] -= 1
        return chosen


def grow(goal: TrainingGoal, start: Model, frozen: set[str], count: int) -> "tuple[dict[str, int], array[int], int]":
    """Add up to `count` tokens. Return the vocabulary, the new merges, and the tokens that the text then takes.

    Those in `frozen` take part in no merge.
    """
    vocab, (prefix, suffix) = dict(start.vocab), affixes(start)
    tokens = [start.tokens.get(id_, "") for id_ in range(max(vocab.values()) + 1)]
    lengths = [2 * NO_LIMIT if token in frozen else max(len(bare(token, prefix, suffix)), 1) for token in tokens]
    expected = count // 4 if goal.has_chunks else count  # The counts of superwords fall off more slowly.
    learners = Learners(start, lengths, goal.max_token_length or NO_LIMIT, expected, has_chunks=goal.has_chunks)
    if goal.parity:
        learners.share_merges(tokens)
    learner = ParityLearner(goal, goal.parity, learners) if goal.parity else learners.of(goal.counter, goal.min_count)
    merge_ids = array("I")
    while len(merge_ids) < 3 * count:
        if len(merge_ids) % (3 * _PROGRESS_STEP) == 0:
            goal.progress("merging", len(merge_ids) // 3, count)
        left, right, frequency = learner.take_best()
        if not frequency:
            break
        token = tokens[left] + tokens[right][len(prefix) :]
        # Text may spell a reserved token or an affix, and one id must not have two meanings.
        is_new = token not in vocab and token.endswith(suffix) == tokens[right].endswith(suffix)
        if is_new and (not goal.rules or goal.allows(bare(token, prefix, suffix))):
            if goal.parity:
                learners.spellings.append(token)
            learner.merge(left, right)
            merge_ids.extend((left, right, len(tokens)))
            vocab[token] = len(tokens)
            tokens.append(token)
    return vocab, merge_ids, learner.tokens


def grow_bpe(goal: TrainingGoal, start: Bpe, frozen: set[str], count: int) -> Trained:
    vocab, merge_ids, tokens = grow(goal, start, frozen, count)
    return Trained(start.with_merges(vocab, start.merge_ids + merge_ids), tokens)
