"""Fewer tokens for an existing vocabulary: those that a corpus needs most."""

from collections import Counter
from heapq import heapify, heappop, heappush

from tokcli.errors import UsageError
from tokcli.models.bpe import Bpe
from tokcli.models.fastbpe import FastBpe
from tokcli.models.word_level import WordLevel
from tokcli.models.wordpiece import WordPiece
from tokcli.pipeline.definition import Definition
from tokcli.pipeline.pipeline import ROLES, Pipeline
from tokcli.training.adapt.renumber import template_ids, with_new_ids
from tokcli.training.adapt.selection import least_useful
from tokcli.training.counts.statistics import count_tokens
from tokcli.training.goal import TrainingGoal


def essential_ids(base: Pipeline, goal: TrainingGoal) -> set[int]:
    """Return the added and special tokens and the alphabet, which stay whatever the corpus is."""
    model = base.model
    if isinstance(model, FastBpe):
        raise UsageError("an XLM tokenizer cannot be pruned; train a smaller one with --like")
    if goal.vocab_size > len(base.tokens):
        raise UsageError(
            f"the tokenizer has only {len(base.tokens)} tokens; give a smaller --vocab-size, or use --extend"
        )
    prefix = model.prefix if isinstance(model, Bpe | WordPiece) else ""
    suffix = model.suffix if isinstance(model, Bpe) else ""
    ids = [
        *base.added,
        *template_ids(base.components),
        model.unk_id,
        *map(base.role_id, ROLES),
        *model.byte_ids(),
    ]
    if not isinstance(model, WordLevel):
        ids += [id_ for token, id_ in model.vocab.items() if len(token.removeprefix(prefix).removesuffix(suffix)) <= 1]
    essential = {id_ for id_ in ids if id_ is not None}
    goal.require_room(len(essential), "the special tokens and the alphabet")
    return essential


def prune(base: Pipeline, goal: TrainingGoal) -> tuple[Definition, dict[int, int]]:
    """Return the smaller tokenizer, and the new id of each old one that stays. Their order is unchanged."""
    model, essential = base.model, essential_ids(base, goal)
    excess = len(base.tokens) - goal.vocab_size
    if isinstance(model, Bpe):
        removed = _least_used_leaves(model, count_tokens(goal.counter, model), essential, excess)
    else:
        shadowed = model.tokens.keys() - model.vocab.values() - essential
        removable = {token for token, id_ in model.vocab.items() if id_ not in essential}
        removed = shadowed | {
            model.vocab[token] for token in least_useful(goal, model, removable, excess - len(shadowed))
        }
    new_ids = {old: new for new, old in enumerate(sorted(base.tokens.keys() - removed))}
    return with_new_ids(base, new_ids), new_ids


def _least_used_leaves(model: Bpe, uses: list[int], essential: set[int], count: int) -> set[int]:
    """A token can go only when none is made from it; its uses then fall to the two that it was made from."""
    ways = Counter(result for _, _, result in model.triples())
    parents = {result: (left, right) for left, right, result in model.triples()}
    for id_ in (id_ for id_, number in ways.items() if number > 1):
        parents[id_] = model.last_merge(model.tokens[id_]) or parents[id_]
    children = Counter(parent for id_, pair in parents.items() if id_ not in essential for parent in pair)
    leaves = [(uses[id_], -id_) for id_ in model.tokens if not children[id_] and id_ not in essential]
    heapify(leaves)
    removed: set[int] = set()
    while len(removed) < count:
        id_ = -heappop(leaves)[1]
        removed.add(id_)
        for parent in parents.get(id_, ()):
            uses[parent] += uses[id_]
            children[parent] -= 1
            if not children[parent] and parent not in essential:
                heappush(leaves, (uses[parent], -parent))
    return removed
