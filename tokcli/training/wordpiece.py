"""WordPiece: learn more merges than are needed, then keep the pieces that greedy matching gains most from.

BPE needs every step on the way to a long token; WordPiece does not, and can spend those ids better.

The same choice of tokens shrinks a Unigram or a word vocabulary.
"""

from bisect import bisect_left
from collections.abc import Iterator
from heapq import heappop, heappush
from itertools import islice

from tokcli.engine.models.base import Model
from tokcli.engine.models.wordpiece import WordPiece
from tokcli.training.bpe import grow
from tokcli.training.goal import Trained, TrainingGoal, count_tokens

_SURPLUS = 1.3
_LEAST_STEP = 0.03


def grow_wordpiece(goal: TrainingGoal, start: WordPiece, splitter: Model, frozen: set[str], count: int) -> Trained:
    """`splitter` has the vocabulary of `start`, and gives the tokens that merging begins from."""
    grown = grow(goal, splitter, frozen, int(count * _SURPLUS))[0]
    new = [token for token in grown if token not in start.vocab]
    removed = least_useful(goal, start.with_vocab(grown), set(new), len(new) - count)
    kept = (token for token in new if token not in removed)
    first_id = max(start.vocab.values()) + 1
    return Trained(start.with_vocab(start.vocab | {token: id_ for id_, token in enumerate(kept, first_id)}))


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
