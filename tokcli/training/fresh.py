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
from tokcli.training.goal import NO_LIMIT, Task, Trained
from tokcli.training.recipe import Recipe


def train_fresh(recipe: Recipe, task: Task) -> tuple[Definition, Trained]:
    empty = recipe.skeleton.definition.model
    reserved = reserved_tokens(empty.vocab, byte_fallback=empty.byte_fallback)
    if recipe.algorithm in ("char", "word"):
        trained = _most_frequent(recipe, task, reserved)
    elif isinstance(empty, Unigram):
        trained = _unigram(recipe, task, empty, reserved)
    else:
        assert isinstance(empty, Bpe | WordPiece)
        trained = _by_merging(recipe, task, empty, reserved)
    return replace(recipe.skeleton.definition, model=trained.model), trained


def check_size(recipe: Recipe, task: Task) -> None:
    """What can be known of the least size before any text is read."""
    empty = recipe.skeleton.model
    reserved = reserved_tokens(empty.vocab, byte_fallback=empty.byte_fallback)
    if recipe.is_byte_level and isinstance(empty, Bpe):
        forms = symbols(alphabet_of(task, is_byte_level=True), empty.prefix, empty.suffix)
        require_room(task, reserved, forms, is_byte_level=True)


def _numbered(tokens: list[str]) -> dict[str, int]:
    return {token: id_ for id_, token in enumerate(tokens)}


def _by_merging(recipe: Recipe, task: Task, empty: Bpe | WordPiece, reserved: list[str]) -> Trained:
    alphabet = alphabet_of(task, is_byte_level=recipe.is_byte_level)
    forms = symbols(alphabet, empty.prefix, empty.suffix if isinstance(empty, Bpe) else "")
    vocab = _numbered(require_room(task, reserved, forms, is_byte_level=recipe.is_byte_level))
    count, frozen = task.vocab_size - len(vocab), set(reserved)
    if isinstance(empty, WordPiece):
        speller = Bpe(vocab, array("I"), unk_token=empty.unk_token, prefix=empty.prefix)
        return grow_wordpiece(task, empty.with_vocab(vocab), speller, frozen, count)
    trained = grow_bpe(task, empty.with_vocab(vocab), frozen, count)
    if recipe.skeleton.definition.segmenter and isinstance(trained.model, Bpe):
        return trained._replace(model=FastBpe(trained.model.vocab, trained.model.merges, empty.unk_token or ""))
    return trained


def _unigram(recipe: Recipe, task: Task, empty: Unigram, reserved: list[str]) -> Trained:
    alphabet = alphabet_of(task, is_byte_level=False)
    if recipe.is_byte_level:
        alphabet = alphabet_of(task, is_byte_level=True) | alphabet
    alphabet = {char: count for char, count in alphabet.items() if char not in reserved}
    least = len(require_room(task, reserved, list(alphabet), is_byte_level=recipe.is_byte_level))
    scores = learn_pieces(task, alphabet, {}, set(reserved), task.vocab_size - least)
    pieces = sorted(scores, key=lambda piece: (-scores[piece], piece))
    # Text that happens to spell "<0x41>" must come out as its six characters, not as that byte.
    byte_score = 6 * min(scores.values(), default=0.0) - 1
    reserved_scores = [0.0 if token in empty.vocab else byte_score for token in reserved]
    decimals = [f"{score:.6f}" for score in (*reserved_scores, *map(scores.__getitem__, pieces))]
    return Trained(Unigram(reserved + pieces, decimals, unk_id=empty.unk_id, byte_fallback=empty.byte_fallback))


def _most_frequent(recipe: Recipe, task: Task, reserved: list[str]) -> Trained:
    task.require_room(len(reserved) + 1, f"the {len(reserved)} reserved tokens and a {recipe.algorithm}")
    counts: Counter[str] = Counter()
    if recipe.algorithm == "char":
        counts.update({char: count.total for char, count in covered_characters(task).items()})
    else:
        for word, count in task.counter.words():
            counts[word] += count
    longest = task.max_token_length or NO_LIMIT
    eligible = (token for token, count in counts.items() if count >= task.min_count and len(token) <= longest)
    ranked = sorted(set(eligible) - set(reserved), key=lambda token: (-counts[token], token))
    room = task.vocab_size - len(reserved)
    model: Model = recipe.skeleton.definition.model.with_vocab(_numbered(reserved + ranked[:room]))
    if isinstance(model, Bpe) and not model.byte_fallback and len(ranked) > room:
        warn(
            f"the {plural(len(ranked) - room, 'rarest character')} will be unknown; "
            f"--vocab-size {len(reserved) + len(ranked)} holds them all"
        )
    return Trained(model)
