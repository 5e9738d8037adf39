"""Unigram: start from many frequent substrings; fit their probabilities by EM; drop those whose loss would
cost least; and repeat until few enough are left.
"""

import math
from collections.abc import Collection

from tokcli.text.charset import CharSet
from tokcli.training.algorithms.lattice import MAX_PIECE_LENGTH, MIN_PROBABILITY, corpus_words, new_lattice, piece_words
from tokcli.training.counts.statistics import CharacterCount
from tokcli.training.goal import TrainingGoal

DEFAULT_PIECE_LENGTH = 16

_SEEDS_PER_PIECE = 10
_SHRINKING = 0.75
_EM_STEPS = 2
# No piece that lasts is rarer than this share of the text's characters for each id.
_RAREST_SHARE = 1 / 256


def learn_pieces(
    goal: TrainingGoal,
    alphabet: dict[str, CharacterCount],
    fixed: dict[str, float],
    barred: Collection[str],
    count: int,
) -> dict[str, float]:
    """Scores for the alphabet and for up to `count` longer pieces. `fixed` pieces keep theirs and are left out."""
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
    splitter = new_lattice(piece_words(list(seeds)), pieces)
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
        losses = [
            _loss(uses, score, split)
            for uses, score, split in zip(expected[first_seed:], scores[first_seed:], splits, strict=True)
        ]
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
    return dict(zip(pieces[len(fixed) :], scores[len(fixed) :], strict=True))


def _probabilities(expected: list[float], fixed: list[float]) -> list[float]:
    """This is the M-step."""
    total = math.fsum(expected) or 1.0  # `sum` rounds differently from Python 3.12 on
    return fixed + [max(count / total, MIN_PROBABILITY) for count in expected[len(fixed) :]]


def _loss(uses: float, score: float, split: float) -> float:
    """Return how much less likely the corpus would be if each use of a piece were its best split instead."""
    return uses * (score - split)
