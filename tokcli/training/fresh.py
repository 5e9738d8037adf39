"""A new vocabulary, by the algorithm that the recipe names."""

from array import array
from collections import Counter
from dataclasses import replace

from tokcli.errors import plural, warn
from tokcli.models.base import Model
from tokcli.models.bpe import Bpe
from tokcli.models.fastbpe import FastBpe
from tokcli.models.unigram import Unigram
from tokcli.models.wordpiece import WordPiece
from tokcli.pipeline.definition import Definition
from tokcli.training.algorithms.alphabet import alphabet_of, covered_characters, require_room, reserved_tokens, symbols
from tokcli.training.algorithms.bpe import grow_bpe
from tokcli.training.algorithms.unigram import learn_pieces
from tokcli.training.algorithms.wordpiece import grow_wordpiece
from tokcli.training.goal import NO_LIMIT, Trained, TrainingGoal
from tokcli.training.recipe import Recipe


def train_fresh(recipe: Recipe, goal: TrainingGoal) -> tuple[Definition, Trained]:
    empty = recipe.skeleton.definition.model
    reserved = reserved_tokens(empty.vocab, byte_fallback=empty.byte_fallback)
    if recipe.algorithm in ("char", "word"):
        trained = _most_frequent(recipe, goal, reserved)
    elif isinstance(empty, Unigram):
        trained = _unigram(recipe, goal, empty, reserved)
    else:
        assert isinstance(empty, Bpe | WordPiece)
        trained = _by_merging(recipe, goal, empty, reserved)
    return replace(recipe.skeleton.definition, model=trained.model), trained


def check_size(recipe: Recipe, goal: TrainingGoal) -> None:
    """Check the size as far as that can be done before any text is read."""
    empty = recipe.skeleton.model
    reserved = reserved_tokens(empty.vocab, byte_fallback=empty.byte_fallback)
    if recipe.is_byte_level and isinstance(empty, Bpe):
        forms = symbols(alphabet_of(goal, is_byte_level=True), empty.prefix, empty.suffix)
        require_room(goal, reserved, forms, is_byte_level=True)


def _numbered(tokens: list[str]) -> dict[str, int]:
    return {token: id_ for id_, token in enumerate(tokens)}


def _by_merging(recipe: Recipe, goal: TrainingGoal, empty: Bpe | WordPiece, reserved: list[str]) -> Trained:
    alphabet = alphabet_of(goal, is_byte_level=recipe.is_byte_level)
    forms = symbols(alphabet, empty.prefix, empty.suffix if isinstance(empty, Bpe) else "")
    vocab = _numbered(require_room(goal, reserved, forms, is_byte_level=recipe.is_byte_level))
    count, frozen = goal.vocab_size - len(vocab), set(reserved)
    if isinstance(empty, WordPiece):
        splitter = Bpe(vocab, array("I"), unk_token=empty.unk_token, prefix=empty.prefix)
        return grow_wordpiece(goal, empty.with_vocab(vocab), splitter, frozen, count)
    trained = grow_bpe(goal, empty.with_vocab(vocab), frozen, count)
    if recipe.skeleton.definition.segmenter and isinstance(trained.model, Bpe):
        return trained._replace(model=FastBpe(trained.model.vocab, trained.model.merges, empty.unk_token or ""))
    return trained


def _unigram(recipe: Recipe, goal: TrainingGoal, empty: Unigram, reserved: list[str]) -> Trained:
    alphabet = alphabet_of(goal, is_byte_level=False)
    if recipe.is_byte_level:
        alphabet = alphabet_of(goal, is_byte_level=True) | alphabet
    alphabet = {char: count for char, count in alphabet.items() if char not in reserved}
    least = len(require_room(goal, reserved, list(alphabet), is_byte_level=recipe.is_byte_level))
    scores = learn_pieces(goal, alphabet, {}, set(reserved), goal.vocab_size - least)
    pieces = sorted(scores, key=lambda piece: (-scores[piece], piece))
    # Text that happens to spell "<0x41>" must come out as its six characters, not as that byte.
    byte_score = 6 * min(scores.values(), default=0.0) - 1
    reserved_scores = [0.0 if token in empty.vocab else byte_score for token in reserved]
    decimals = [f"{score:.6f}" for score in (*reserved_scores, *map(scores.__getitem__, pieces))]
    return Trained(Unigram(reserved + pieces, decimals, unk_id=empty.unk_id, byte_fallback=empty.byte_fallback))


def _most_frequent(recipe: Recipe, goal: TrainingGoal, reserved: list[str]) -> Trained:
    goal.require_room(len(reserved) + 1, f"the {len(reserved)} reserved tokens and a {recipe.algorithm}")
    counts: Counter[str] = Counter()
    if recipe.algorithm == "char":
        counts.update({char: count.total for char, count in covered_characters(goal).items()})
    else:
        for word, count in goal.counter.words():
            counts[word] += count
    longest = goal.max_token_length or NO_LIMIT
    eligible = (token for token, count in counts.items() if count >= goal.min_count and len(token) <= longest)
    ranked = sorted(set(eligible) - set(reserved), key=lambda token: (-counts[token], token))
    room = goal.vocab_size - len(reserved)
    model: Model = recipe.skeleton.definition.model.with_vocab(_numbered(reserved + ranked[:room]))
    if isinstance(model, Bpe) and not model.byte_fallback and len(ranked) > room:
        warn(
            f"the {plural(len(ranked) - room, 'rarest character')} will be unknown; "
            f"--vocab-size {len(reserved) + len(ranked)} holds them all"
        )
    return Trained(model)
