"""Unigram: start from many frequent substrings; fit their probabilities by EM; drop those whose loss would
cost least; and repeat until few enough are left.
"""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import groupby

from tokcli.engine.counter import WordCounter
from tokcli.engine.kernels.backend import is_native, native
from tokcli.engine.text.unicode import CharSet
from tokcli.training.goal import CharacterCount, TrainingGoal

MAX_PIECE_LENGTH = 32
# With that length, this least probability of a character keeps every ratio within a double's range.
MIN_PROBABILITY = 1e-9

DEFAULT_PIECE_LENGTH = 16

_SEEDS_PER_PIECE = 10
_SHRINKING = 0.75
_EM_STEPS = 2
# No piece that lasts is rarer than this share of the text's characters for each id.
_RAREST_SHARE = 1 / 256


class Words(list[tuple[str, int]]):
    """The counted words that Unigram is trained on."""

    def frequent_substrings(self, max_length: int, min_count: int, limit: int) -> list[tuple[str, int]]:
        """Return the substrings that cover the most text, with their counts. Any that only occur inside a longer one
        come last.
        """
        found: dict[str, int] = {}
        enclosed = set()
        for length in range(2, max_length + 1):
            counts: Counter[str] = Counter()
            for word, count in self:
                for start in range(len(word) - length + 1):
                    text = word[start : start + length]
                    if length == 2 or (text[:-1] in found and text[1:] in found):
                        counts[text] += count
            frequent = {text: count for text, count in counts.items() if count >= min_count}
            enclosed |= {part for text, n in frequent.items() for part in (text[:-1], text[1:]) if found.get(part) == n}
            found |= frequent
        return sorted(found.items(), key=lambda item: (item[0] in enclosed, -item[1] * len(item[0]), item[0]))[:limit]


class Lattice:
    """Holds, for each position of each word, the pieces that end there, shortest first."""

    def __init__(self, words: Words, pieces: list[str]) -> None:
        numbers = {piece: number for number, piece in enumerate(pieces)}
        longest = max(map(len, pieces), default=0)

        def ending_at(word: str, end: int) -> list[int]:
            texts = (word[end - length : end] for length in range(1, min(end, longest) + 1))
            return [numbers[text] for text in texts if text in numbers]

        self._lengths = list(map(len, pieces))
        self._words = [([ending_at(word, end + 1) for end in range(len(word))], count) for word, count in words]

    def keep(self, kept: Sequence[int]) -> None:
        numbers = {old: new for new, old in enumerate(kept)}
        self._lengths = [self._lengths[old] for old in kept]
        for endings, _ in self._words:
            endings[:] = [[numbers[piece] for piece in pieces if piece in numbers] for pieces in endings]

    def expected_counts(self, probabilities: Sequence[float]) -> list[float]:
        """This is the E-step, by the forward-backward algorithm.

        A long word's probability would underflow, so only ratios are kept: `shrink[end]` is the probability
        of the text before `end - 1` over that of the text before `end`.
        """
        expected = [0.0] * len(self._lengths)
        for endings, count in self._words:
            shrink, shares = [0.0], []
            for end, pieces in enumerate(endings, 1):
                total, scale, length = 0.0, 1.0, 1
                for piece in pieces:
                    while length < self._lengths[piece]:
                        scale, length = scale * shrink[end - length], length + 1
                    shares.append(probabilities[piece] * scale)
                    total += shares[-1]
                shrink.append(1 / total)
            mass = [0.0] * len(endings) + [float(count)]  # how often a piece ends at each position
            for end in range(len(endings), 0, -1):
                unit = mass[end] * shrink[end]
                for piece in reversed(endings[end - 1]):
                    share = unit * shares.pop()
                    expected[piece] += share
                    mass[end - self._lengths[piece]] += share
        return expected

    def best_splits(self, scores: Sequence[float]) -> list[float]:
        """Return for each word the total score of its best split into two or more pieces."""
        splits = []
        for endings, _ in self._words:
            best = [0.0] + [-math.inf] * len(endings)
            for end, pieces in enumerate(endings, 1):
                for piece in pieces:
                    if self._lengths[piece] < len(endings):
                        best[end] = max(best[end], best[end - self._lengths[piece]] + scores[piece])
            splits.append(best[-1])
        return splits


def corpus_words(counter: WordCounter, alphabet: CharSet) -> "Words | native.Words":
    """A character outside the alphabet ends a word."""
    if compiled := counter.compiled():
        return native.Words(*compiled, alphabet.edges)
    runs = ((groupby(word, alphabet.__contains__), count) for word, count in counter.words())
    return Words([("".join(run), count) for parts, count in runs for is_known, run in parts if is_known])


def new_lattice(words: "Words | native.Words", pieces: list[str]) -> "Lattice | native.Lattice":
    return Lattice(words, pieces) if isinstance(words, Words) else native.Lattice(words, native.Words(pieces))


def learn_pieces(
    goal: TrainingGoal,
    alphabet: dict[str, CharacterCount],
    fixed: dict[str, float],
    barred: Collection[str],
    count: int,
) -> dict[str, float]:
    """Score the alphabet and up to `count` longer pieces, best first. `fixed` pieces keep theirs and are left out."""
    characters = {char: float(seen.total) for char, seen in alphabet.items() if char not in fixed}
    known = CharSet.of([*characters, *(piece for piece in fixed if len(piece) == 1)])
    fixed = {piece: score for piece, score in fixed.items() if 0 < len(piece) <= MAX_PIECE_LENGTH}
    goal.progress("seeding", 0, None)
    words = corpus_words(goal.counter, known)
    length = min(goal.max_token_length or DEFAULT_PIECE_LENGTH, MAX_PIECE_LENGTH)
    text_size = sum(seen.total for seen in alphabet.values())
    for min_count in (max(int(text_size * _RAREST_SHARE / goal.vocab_size), goal.min_count), goal.min_count):
        found = words.frequent_substrings(length, min_count, count * _SEEDS_PER_PIECE + len(fixed) + len(barred))
        seeds = {
            text: float(seen) for text, seen in found if text not in fixed and text not in barred and goal.allows(text)
        }
        if len(seeds) >= count or min_count == goal.min_count:
            break

    pieces = [*fixed, *characters, *seeds]
    first_seed, seed_count = len(pieces) - len(seeds), len(seeds)
    expected = [0.0] * len(fixed) + [*characters.values(), *seeds.values()]
    fixed_probabilities = [max(math.exp(min(score, 0)), MIN_PROBABILITY) for score in fixed.values()]
    lattice = new_lattice(words, pieces)
    splitter = new_lattice(native.Words(list(seeds)) if is_native() else Words([(seed, 1) for seed in seeds]), pieces)
    seed_numbers = list(range(len(seeds)))  # the place among the splitter's words of each seed that is left
    while True:
        goal.progress("pruning", seed_count - len(seed_numbers), seed_count - min(count, seed_count))
        for _ in range(_EM_STEPS):
            expected = lattice.expected_counts(_probabilities(expected, fixed_probabilities))
        scores = list(map(math.log, _probabilities(expected, fixed_probabilities)))
        splits = splitter.best_splits(scores)
        splits = [splits[number] for number in seed_numbers]
        if len(seed_numbers) <= count:
            break
        # Without a piece, each of its uses would be its best split, and the corpus so much less likely.
        figures = zip(expected[first_seed:], scores[first_seed:], splits, strict=True)
        losses = [uses * (score - split) for uses, score, split in figures]
        ranked = sorted(range(len(losses)), key=losses.__getitem__, reverse=True)
        survivors = sorted(ranked[: max(count, int(len(ranked) * _SHRINKING))])
        kept = [*range(first_seed), *(first_seed + index for index in survivors)]
        lattice.keep(kept)
        splitter.keep(kept)
        pieces, expected = [pieces[index] for index in kept], [expected[index] for index in kept]
        seed_numbers = [seed_numbers[index] for index in survivors]

    # A piece that scores below its own best split would never be used. Raising one may outbid a longer one.
    for _ in range(length):
        raised = [max(score, total + 0.01) for score, total in zip(scores[first_seed:], splits, strict=True)]
        if raised == scores[first_seed:]:
            break
        scores[first_seed:] = raised
        every_split = splitter.best_splits(scores)
        splits = [every_split[number] for number in seed_numbers]
    learned = zip(pieces[len(fixed) :], scores[len(fixed) :], strict=True)
    return dict(sorted(learned, key=lambda entry: (-entry[1], entry[0])))


def _probabilities(expected: list[float], fixed: list[float]) -> list[float]:
    """This is the M-step."""
    total = math.fsum(expected) or 1.0  # `sum` rounds differently from Python 3.12 on
    return fixed + [max(count / total, MIN_PROBABILITY) for count in expected[len(fixed) :]]
