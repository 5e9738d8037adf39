"""Shrinking a WordPiece, Unigram or word vocabulary to the tokens that save the most."""

from bisect import bisect_left
from collections.abc import Iterator
from heapq import heappop, heappush
from itertools import islice

from tokcli.models.base import Model
from tokcli.training.counts.statistics import count_tokens
from tokcli.training.goal import TrainingGoal

_LEAST_STEP = 0.03


def least_useful(goal: TrainingGoal, model: Model, removable: set[str], count: int) -> set[str]:
    """Tokens go in rounds, since taking one away sends its text to others."""
    removed: set[str] = set()
    candidates = [(token, model.vocab[token]) for token in removable]
    while len(removed) < count:
        goal.progress("selecting", len(removed), count)
        current = model.hiding(removed)
        uses = count_tokens(goal.counter, current)
        ranked = sorted((uses[id_], -id_, token) for token, id_ in candidates if token not in removed)
        unused, remaining = bisect_left(ranked, (1,)), count - len(removed)
        step = min(remaining, max(unused, remaining // 2, int(goal.vocab_size * _LEAST_STEP), 1))
        removed.update(islice(_by_saving(ranked, current), step))
    return removed


def _by_saving(ranked: list[tuple[int, int, str]], model: Model) -> Iterator[str]:
    """Each use saves a token at least, so the common tokens never have to be asked how many."""
    known: list[tuple[int, int, str]] = []
    for uses, order, token in ranked:
        while known and known[0] < (uses, order):
            yield heappop(known)[2]
        heappush(known, (uses and uses * max(model.saving(token), 1), order, token))
    yield from (token for _, _, token in sorted(known))
