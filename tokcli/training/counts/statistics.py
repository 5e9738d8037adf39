"""Totals over counted words."""

from typing import NamedTuple

from tokcli.kernels.backend import native
from tokcli.kernels.lowering import lower_model
from tokcli.models.base import Model
from tokcli.runtime.counter import WordCounter


class CharacterCount(NamedTuple):
    """How often one character occurs in the counted words."""

    total: int
    has_neighbours: bool  # it occurs in a word of several characters


def count_characters(counter: WordCounter) -> dict[str, CharacterCount]:
    if compiled := counter.compiled():
        seen = native.count_characters(*compiled)
        return {chr(point): CharacterCount(total, has_neighbours) for point, total, has_neighbours in seen}
    counts: dict[str, CharacterCount] = {}
    for word, count in counter.words():
        for char in word:
            total, has_neighbours = counts.get(char, (0, False))
            counts[char] = CharacterCount(total + count, has_neighbours or len(word) > 1)
    return counts


def count_tokens(counter: WordCounter, model: Model) -> list[int]:
    """Return how often the model uses each id."""
    vocab_size = max(max(model.vocab.values(), default=-1) + 1, model.size)
    if (lowered := lower_model(model)) and (compiled := counter.compiled()):
        try:
            return native.count_tokens(*compiled, lowered, vocab_size)
        except native.UnencodableError:
            pass  # the Python model says what is wrong
    counts = [0] * vocab_size
    for word, count in counter.words():
        for id_, _, _ in model.tokenize(word):
            counts[id_] += count
    return counts
