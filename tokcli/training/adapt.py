"""An existing tokenizer as the start of a new one.

Extending adds tokens, and no old id changes its meaning. Pruning keeps the tokens that a corpus needs most.
"""

from collections import Counter
from dataclasses import replace
from heapq import heapify, heappop, heappush

from tokcli.core.errors import TokenizerError, UsageError, flag, quote
from tokcli.engine.models.base import Model, WordLevel, byte_token
from tokcli.engine.models.bpe import Bpe, FastBpe
from tokcli.engine.models.unigram import Unigram
from tokcli.engine.models.wordpiece import WordPiece
from tokcli.engine.pipeline.added_tokens import AddedToken
from tokcli.engine.pipeline.definition import Definition
from tokcli.engine.pipeline.pipeline import ROLES, Pipeline
from tokcli.training.bpe import grow_bpe
from tokcli.training.edits import template_ids, with_new_ids
from tokcli.training.goal import (
    CharacterCount,
    Trained,
    TrainingGoal,
    affixes,
    bare,
    count_tokens,
    covered_characters,
    symbols,
)
from tokcli.training.options import TrainingOptions
from tokcli.training.unigram import learn_pieces
from tokcli.training.wordpiece import grow_wordpiece, least_useful


def check_ids(base: Pipeline) -> None:
    """Such a tokenizer can encode, but nothing sound can be derived from it."""
    if base.base:
        raise UsageError(
            "a tokenizer with a dictionary, as Marian's are, cannot be trained further; give the one without it"
        )
    for id_ in template_ids(base.components):
        if id_ not in base.tokens:
            raise TokenizerError(f"the tokenizer's post_processor inserts the id {id_}, which no token has; mend it")
    for token, id_ in base.model.vocab.items():
        if base.tokens[id_] != token:
            raise TokenizerError(
                f"the tokenizer gives the id {id_} to both {quote(token)} and {quote(base.tokens[id_])}; mend it"
            )


def with_specials(base: Pipeline, options: TrainingOptions, *, may_add: bool) -> Pipeline:
    """Return the tokenizer with the special tokens and roles that the options name."""
    added = {token.content for token in base.added.values()}
    new = [token for token in dict.fromkeys((*options.special_tokens, *options.roles.values())) if token not in added]
    for token in new:
        if token in base.model.vocab:
            raise UsageError(f"{quote(token)} is an ordinary token, and would change as a special one; choose another")
        if not may_add:
            raise UsageError(f"{quote(token)} is not in the vocabulary; add it with {flag('--extend')} first")
    if new and base.vocab_size > len(base.tokens):
        raise UsageError("the vocabulary has gaps in its ids, so HF would renumber a new special token; leave it out")
    roles = base.definition.roles | options.roles
    if base.role_id("pad") is None and not roles.get("pad") and (eos := base.role_id("eos")) is not None:
        roles["pad"] = roles.get("eos") or base.tokens[eos]  # so that a batch can be padded
    added_tokens = (*base.definition.added_tokens, *map(AddedToken, new))
    settings = base.definition.with_listed(token for token in new if token not in options.roles.values())
    return Pipeline(replace(base.definition, added_tokens=added_tokens, roles=roles, settings=settings))


def extend(base: Pipeline, goal: TrainingGoal) -> Trained:
    """Add tokens up to `goal.vocab_size`, counting from the base's largest id."""
    count = goal.vocab_size - base.vocab_size
    model = base.model
    # HF numbers added tokens from the model's size, so they keep their ids only by joining its vocabulary.
    added = {token.content: id_ for id_, token in base.added.items() if token.content not in model.vocab}
    reserved = {token.content for token in base.added.values() if token.special} | set(added)
    reserved |= {model.unk_token or "", *map(byte_token, range(256))}
    alphabet = covered_characters(goal)
    if isinstance(model, Unigram):
        return _extend_unigram(goal, model, added, reserved, alphabet, count)
    assert isinstance(model, Bpe | WordPiece)
    model = model.with_tokens(added)
    new = _missing_symbols(goal, model, alphabet, count)
    start = model.with_tokens({token: id_ for id_, token in enumerate(new, base.vocab_size)})
    if isinstance(start, Bpe):
        return grow_bpe(goal, start, reserved, count - len(new))
    return grow_wordpiece(goal, start, start, reserved, count - len(new))


def _missing_symbols(goal: TrainingGoal, model: Model, alphabet: dict[str, CharacterCount], count: int) -> list[str]:
    """Return the forms of characters that the corpus uses and the vocabulary lacks; at most half of the new ids."""
    marks, first_id = affixes(model), max(model.vocab.values()) + 1
    missing = [
        form for form in symbols(alphabet, *marks) if form not in model.vocab and goal.allows(bare(form, *marks))
    ]
    if not missing:
        return []
    trial = model.with_tokens({form: id_ for id_, form in enumerate(missing, first_id)})
    uses = dict(zip(missing, count_tokens(goal.counter, trial)[first_id:], strict=True))
    used = [form for form in missing if uses[form] >= max(goal.min_count, 1)]
    return sorted(used, key=lambda form: -uses[form])[: (count + 1) // 2]


def _extend_unigram(
    goal: TrainingGoal,
    model: Unigram,
    added: dict[str, int],
    reserved: set[str],
    alphabet: dict[str, CharacterCount],
    count: int,
) -> Trained:
    missing = [char for char, seen in alphabet.items() if seen.total >= goal.min_count and goal.allows(char)]
    missing = [char for char in missing if char not in model.vocab and char not in reserved]
    chosen = set(missing[: (count + 1) // 2])
    alphabet = {char: seen for char, seen in alphabet.items() if char in model.vocab or char in chosen}
    fixed = {piece: model.scores[id_] for piece, id_ in model.vocab.items() if piece not in reserved or len(piece) == 1}
    scores = learn_pieces(goal, alphabet, fixed, reserved, count - len(chosen))
    # The lowest score sets that of unknown characters, so none goes below it.
    lowest = min(model.scores)
    lowest_decimal = model.decimals[model.scores.index(lowest)]
    entries = [*model.entries, *sorted(added, key=added.__getitem__), *scores]
    decimals = model.decimals + [lowest_decimal] * len(added)
    decimals += [f"{score:.6f}" if score > lowest + 1e-6 else lowest_decimal for score in scores.values()]
    return Trained(Unigram(entries, decimals, unk_id=model.unk_id, byte_fallback=model.byte_fallback))


def replaced_ids(base: Pipeline, extended: Pipeline) -> dict[int, list[int]]:
    """Return for each new id the old ids that spell its text."""
    model = extended.model
    new = {id_: token for id_, token in sorted(extended.tokens.items()) if id_ >= base.vocab_size}
    if not isinstance(model, Bpe):
        return {id_: base.model.ids_for(token) for id_, token in new.items()}
    parents = {result: (left, right) for left, right, result in model.triples() if result in new}
    replaced: dict[int, list[int]] = {}
    for id_, token in new.items():
        parts = [replaced.get(parent, [parent]) for parent in parents.get(id_, ())]
        replaced[id_] = parts[0] + parts[1] if parts else base.model.ids_for(token)
    return replaced


def essential_ids(base: Pipeline, goal: TrainingGoal) -> set[int]:
    """Return the added and special tokens and the alphabet, which stay whatever the corpus is."""
    model = base.model
    if isinstance(model, FastBpe):
        raise UsageError(f"an XLM tokenizer cannot be pruned; train a smaller one with {flag('--like')}")
    if goal.vocab_size > len(base.tokens):
        raise UsageError(
            f"the tokenizer has only {len(base.tokens)} tokens; give a smaller {flag('--vocab-size')}, or use "
            f"{flag('--extend')}"
        )
    ids = [*base.added, *template_ids(base.components), model.unk_id, *map(base.role_id, ROLES), *model.byte_ids()]
    marks = affixes(model)
    if not isinstance(model, WordLevel):
        ids += [id_ for token, id_ in model.vocab.items() if len(bare(token, *marks)) <= 1]
    essential = {id_ for id_ in ids if id_ is not None}
    needed, parents = goal.kept - essential, _parents(model) if goal.kept and isinstance(model, Bpe) else {}
    while needed:  # A merged token can be reached only through those that it is made from.
        essential |= needed
        needed = frozenset(parent for id_ in needed for parent in parents.get(id_, ())) - essential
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


def _parents(model: Bpe) -> dict[int, tuple[int, int]]:
    """Of several merges that give a token, the one counts that its own text takes."""
    ways = Counter(result for _, _, result in model.triples())
    parents = {result: (left, right) for left, right, result in model.triples()}
    for id_ in (id_ for id_, number in ways.items() if number > 1):
        parents[id_] = model.last_merge(model.tokens[id_]) or parents[id_]
    return parents


def _least_used_leaves(model: Bpe, uses: list[int], essential: set[int], count: int) -> set[int]:
    """A token can go only when none is made from it; its uses then fall to the two that it was made from."""
    parents = _parents(model)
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
