"""More tokens for an existing vocabulary. No old id changes its meaning."""

from dataclasses import replace

from tokcli.errors import UsageError
from tokcli.models.base import byte_token
from tokcli.models.bpe import Bpe
from tokcli.models.unigram import Unigram
from tokcli.models.wordpiece import WordPiece
from tokcli.pipeline.definition import Definition
from tokcli.pipeline.pipeline import Pipeline
from tokcli.training.algorithms.alphabet import covered_characters, symbols
from tokcli.training.algorithms.bpe import grow_bpe
from tokcli.training.algorithms.unigram import learn_pieces
from tokcli.training.algorithms.wordpiece import grow_wordpiece
from tokcli.training.counts.statistics import CharacterCount, count_tokens
from tokcli.training.goal import Trained, TrainingGoal


def check_extensible(base: Pipeline) -> None:
    if not isinstance(base.model, Bpe | WordPiece | Unigram):
        raise UsageError("only BPE, WordPiece and Unigram models from tokenizer.json can be extended; use --like")


def extend(base: Pipeline, goal: TrainingGoal) -> tuple[Definition, Trained]:
    """Add tokens up to `goal.vocab_size`, counting from the base's largest id."""
    count = goal.vocab_size - base.vocab_size
    model = base.model
    # HF numbers added tokens from the model's size, so they keep their ids only by joining its vocabulary.
    added = {token.content: id_ for id_, token in base.added.items() if token.content not in model.vocab}
    reserved = {token.content for token in base.added.values() if token.special} | set(added)
    reserved |= {model.unk_token or "", *map(byte_token, range(256))}
    alphabet = covered_characters(goal)
    if isinstance(model, Unigram):
        trained = _extend_unigram(goal, model, added, reserved, alphabet, count)
    else:
        assert isinstance(model, Bpe | WordPiece)
        vocab = model.vocab | added
        new = _missing_symbols(goal, model, alphabet, vocab, count)
        start = model.with_vocab(vocab | {token: id_ for id_, token in enumerate(new, base.vocab_size)})
        if isinstance(start, Bpe):
            trained = grow_bpe(goal, start, reserved, count - len(new))
        else:
            trained = grow_wordpiece(goal, start, start, reserved, count - len(new))
    return replace(base.definition, model=trained.model), trained


def _missing_symbols(
    goal: TrainingGoal, model: Bpe | WordPiece, alphabet: dict[str, CharacterCount], vocab: dict[str, int], count: int
) -> list[str]:
    """Return the forms of characters that the corpus uses and the vocabulary lacks; at most half of the new ids."""
    suffix = model.suffix if isinstance(model, Bpe) else ""
    missing = [form for form in symbols(alphabet, model.prefix, suffix) if form not in vocab]
    missing = [form for form in missing if goal.allows(form.removeprefix(model.prefix).removesuffix(suffix))]
    if not missing:
        return []
    first_id = max(vocab.values()) + 1
    trial = model.with_vocab(vocab | {form: id_ for id_, form in enumerate(missing, first_id)})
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
    missing = [
        c for c, seen in alphabet.items() if c not in model.vocab and c not in reserved and seen.total >= goal.min_count
    ]
    missing = list(filter(goal.allows, missing))
    chosen = set(missing[: (count + 1) // 2])
    alphabet = {char: seen for char, seen in alphabet.items() if char in model.vocab or char in chosen}
    fixed = {piece: model.scores[id_] for piece, id_ in model.vocab.items() if piece not in reserved or len(piece) == 1}
    scores = learn_pieces(goal, alphabet, fixed, reserved, count - len(chosen))
    # The lowest score sets that of unknown characters, so none goes below it.
    lowest = min(model.scores)
    lowest_decimal = model.decimals[model.scores.index(lowest)]
    pieces = sorted(scores, key=lambda piece: (-scores[piece], piece))
    entries = [*model.entries, *sorted(added, key=added.__getitem__), *pieces]
    decimals = model.decimals + [lowest_decimal] * len(added)
    decimals += [f"{scores[piece]:.6f}" if scores[piece] > lowest + 1e-6 else lowest_decimal for piece in pieces]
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
