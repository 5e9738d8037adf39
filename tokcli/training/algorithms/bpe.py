"""Growing a vocabulary by merges, for BPE and for WordPiece."""

from array import array
from typing import NamedTuple

from tokcli.models.base import Model
from tokcli.models.bpe import Bpe
from tokcli.training.algorithms.merges import Learners
from tokcli.training.algorithms.parity import ParityLearner
from tokcli.training.goal import NO_LIMIT, Trained, TrainingGoal

_PROGRESS_STEP = 256


class Growth(NamedTuple):
    """A vocabulary and its merges, after merges have been learned."""

    vocab: dict[str, int]
    merge_ids: "array[int]"
    tokens: int


def grow(goal: TrainingGoal, start: Model, frozen: set[str], count: int, *, prefix: str, suffix: str) -> Growth:
    """Return the vocabulary of `start` and up to `count` more tokens. Those in `frozen` take part in no merge."""
    vocab = dict(start.vocab)
    tokens = [start.tokens.get(id_, "") for id_ in range(max(vocab.values()) + 1)]
    lengths = [
        2 * NO_LIMIT if token in frozen else max(len(token.removeprefix(prefix).removesuffix(suffix)), 1)
        for token in tokens
    ]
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
        if is_new and goal.allows(token.removeprefix(prefix).removesuffix(suffix)):
            learners.add_token(token)
            learner.merge(left, right)
            merge_ids.extend((left, right, len(tokens)))
            vocab[token] = len(tokens)
            tokens.append(token)
    return Growth(vocab, merge_ids, learner.tokens)


def grow_bpe(goal: TrainingGoal, start: Bpe, frozen: set[str], count: int) -> Trained:
    growth = grow(goal, start, frozen, count, prefix=start.prefix, suffix=start.suffix)
    return Trained(start.with_merges(growth.vocab, start.merge_ids + growth.merge_ids), growth.tokens)
