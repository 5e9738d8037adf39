"""WordPiece: learn more merges than are needed, then keep the pieces that greedy matching gains most from.

BPE needs every step on the way to a long token; WordPiece does not, and can spend those ids better.
"""

from tokcli.models.base import Model
from tokcli.models.wordpiece import WordPiece
from tokcli.training.adapt.selection import least_useful
from tokcli.training.algorithms.bpe import grow
from tokcli.training.goal import Trained, TrainingGoal

_SURPLUS = 1.3


def grow_wordpiece(goal: TrainingGoal, start: WordPiece, splitter: Model, frozen: set[str], count: int) -> Trained:
    """`splitter` has the vocabulary of `start`, and gives the tokens that merging begins from."""
    grown = grow(goal, splitter, frozen, int(count * _SURPLUS), prefix=start.prefix, suffix="").vocab
    new = [token for token in grown if token not in start.vocab]
    removed = least_useful(goal, start.with_vocab(grown), set(new), len(new) - count)
    kept = (token for token in new if token not in removed)
    first_id = max(start.vocab.values()) + 1
    return Trained(start.with_vocab(start.vocab | {token: id_ for id_, token in enumerate(kept, first_id)}))
