"""A new vocabulary, by the algorithm that the recipe names, or as a dictionary of another tokenizer's tokens."""

from array import array
from collections import Counter
from collections.abc import Iterable

from tokcli.core.errors import UsageError, flag, plural, warn
from tokcli.engine.models.base import Model, WordLevel, byte_token
from tokcli.engine.models.bpe import Bpe, FastBpe
from tokcli.engine.models.unigram import Unigram
from tokcli.engine.models.wordpiece import WordPiece
from tokcli.engine.pipeline.added_tokens import AddedToken
from tokcli.engine.pipeline.definition import DICTIONARY_LANGUAGE, Definition
from tokcli.engine.pipeline.moses import Moses
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.engine.text.byte_alphabet import ALPHABET
from tokcli.training.bpe import grow_bpe
from tokcli.training.goal import NO_LIMIT, CharacterCount, Trained, TrainingGoal, affixes, covered_characters, symbols
from tokcli.training.recipe import Recipe, numbered
from tokcli.training.unigram import learn_pieces
from tokcli.training.wordpiece import grow_wordpiece

ROLES = {"pad": "<pad>", "unk": "<unk>", "bos": "<s>", "eos": "</s>"}
_BYTES = dict.fromkeys(ALPHABET, CharacterCount(0, True))


def train_fresh(recipe: Recipe, goal: TrainingGoal) -> Trained:
    empty = recipe.skeleton.definition.model
    if recipe.algorithm in ("char", "word"):
        return _most_frequent(recipe, goal, _reserved(empty))
    if isinstance(empty, Unigram):
        return _unigram(recipe, goal, empty, _reserved(empty))
    assert isinstance(empty, Bpe | WordPiece)
    alphabet = _BYTES if recipe.skeleton.is_byte_level else covered_characters(goal)
    vocab = numbered(_first_tokens(recipe, goal, symbols(alphabet, *affixes(empty))))
    count, frozen = goal.vocab_size - len(vocab), set(_reserved(empty))
    if isinstance(empty, WordPiece):
        splitter = Bpe(vocab, array("I"), unk_token=empty.unk_token, prefix=empty.prefix)
        return grow_wordpiece(goal, empty.with_vocab(vocab), splitter, frozen, count)
    trained = grow_bpe(goal, empty.with_vocab(vocab), frozen, count)
    if recipe.skeleton.definition.segmenter and isinstance(trained.model, Bpe):
        return trained._replace(model=FastBpe(trained.model.vocab, trained.model.merges, empty.unk_token or ""))
    return trained


def check_size(recipe: Recipe, goal: TrainingGoal) -> None:
    """Check the size as far as that can be done before any text is read."""
    if recipe.skeleton.is_byte_level and isinstance(recipe.skeleton.model, Bpe):
        _first_tokens(recipe, goal, symbols(_BYTES, *affixes(recipe.skeleton.model)))


def _reserved(empty: Model) -> list[str]:
    return list(dict.fromkeys((*empty.vocab, *map(byte_token, range(256 if empty.byte_fallback else 0)))))


def _first_tokens(recipe: Recipe, goal: TrainingGoal, alphabet: Iterable[str]) -> list[str]:
    reserved = _reserved(recipe.skeleton.model)
    tokens = list(dict.fromkeys((*reserved, *alphabet)))
    what = f"the {len(reserved)} reserved tokens and the alphabet of {len(tokens) - len(reserved)}"
    remedy = "" if recipe.skeleton.is_byte_level else f", or lower {flag('--character-coverage')}"
    goal.require_room(len(tokens), what, remedy)
    return tokens


def _unigram(recipe: Recipe, goal: TrainingGoal, empty: Unigram, reserved: list[str]) -> Trained:
    alphabet = (_BYTES if recipe.skeleton.is_byte_level else {}) | covered_characters(goal)
    alphabet = {char: count for char, count in alphabet.items() if char not in reserved}
    count = goal.vocab_size - len(_first_tokens(recipe, goal, alphabet))
    scores = learn_pieces(goal, alphabet, {}, set(reserved), count)
    # Text that happens to spell "<0x41>" must come out as its six characters, not as that byte.
    byte_score = 6 * min(scores.values(), default=0.0) - 1
    scores = {token: 0.0 if token in empty.vocab else byte_score for token in reserved} | scores
    decimals = [f"{score:.6f}" for score in scores.values()]
    return Trained(Unigram(list(scores), decimals, unk_id=empty.unk_id, byte_fallback=empty.byte_fallback))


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
    model: Model = recipe.skeleton.definition.model.with_vocab(numbered(reserved + ranked[:room]))
    if isinstance(model, Bpe) and not model.byte_fallback and len(ranked) > room:
        warn(
            f"the {plural(len(ranked) - room, 'rarest character')} will be unknown; {flag('--vocab-size')} "
            f"{len(reserved) + len(ranked)} holds them all"
        )
    return Trained(model)


def special_tokens(more: Iterable[str], size: int) -> list[str]:
    specials = list(dict.fromkeys((*ROLES.values(), *more)))
    if size <= len(specials):
        raise UsageError(
            f"a dictionary of {size} holds only special tokens; give {flag('--vocab-size')} {len(specials) + 1} or more"
        )
    return specials


def make_dictionary(
    base: Pipeline, counts: dict[int, float], specials: list[str], size: int, min_count: int
) -> Definition:
    """`counts` are in order of first appearance, which settles ties."""
    ranked = sorted((id_ for id_ in counts if counts[id_] >= min_count), key=lambda id_: -counts[id_])
    common = (base.tokens[id_] for id_ in ranked if id_ != base.model.unk_id)
    tokens = list(dict.fromkeys((*specials, *common)))[:size]
    model = WordLevel(numbered(tokens), ROLES["unk"])
    # By itself, the file reads the base's tokens with spaces between them.
    components = {"pre_tokenizer": {"type": "WhitespaceSplit"}, "decoder": base.components["decoder"]}
    moses = base.definition.segmenter
    settings = {DICTIONARY_LANGUAGE: moses.lang} if isinstance(moses, Moses) else {}
    return Definition(model, components, tuple(map(AddedToken, specials)), {**ROLES}, settings)
