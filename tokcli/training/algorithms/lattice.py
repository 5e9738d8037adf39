"""The inner loops of Unigram training: frequent substrings, and all the ways to split each word."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from tokcli.kernels.backend import is_native, native
from tokcli.runtime.counter import WordCounter
from tokcli.text.charset import CharSet

MAX_PIECE_LENGTH = 32
# With that length, this least probability of a character keeps every ratio within a double's range.
MIN_PROBABILITY = 1e-9


class Words:
    """The counted words that Unigram is trained on."""

    def __init__(self, words: list[tuple[str, int]]) -> None:
        self.words = words

    def frequent_substrings(self, max_length: int, min_count: int, limit: int) -> list[tuple[str, int]]:
        """Return the substrings that cover the most text, with their counts. Any that only occur inside a longer one
        come last.
        """
        found: dict[str, int] = {}
        enclosed = set()
        for length in range(2, max_length + 1):
            counts: Counter[str] = Counter()
            for word, count in self.words:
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
        self._words = [([ending_at(word, end + 1) for end in range(len(word))], count) for word, count in words.words]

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


def piece_words(pieces: list[str]) -> "Words | native.Words":
    return native.Words(pieces) if is_native() else Words([(piece, 1) for piece in pieces])


def new_lattice(words: "Words | native.Words", pieces: list[str]) -> "Lattice | native.Lattice":
    return Lattice(words, pieces) if isinstance(words, Words) else native.Lattice(words, native.Words(pieces))
