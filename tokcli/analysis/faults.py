"""What is wrong with a tokenizer, though it loads."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import filterfalse, islice

from tokcli.analysis.vocabulary import Vocabulary
from tokcli.errors import InputError
from tokcli.kernels.blocks import Documents
from tokcli.models.base import byte_token
from tokcli.models.bpe import Bpe
from tokcli.models.fastbpe import FastBpe
from tokcli.models.unigram import Unigram
from tokcli.models.wordpiece import WordPiece
from tokcli.pipeline.definition import Definition
from tokcli.pipeline.piece import Piece
from tokcli.pipeline.pipeline import Pipeline
from tokcli.pipeline.spec import Json
from tokcli.pipeline.steps import run_steps
from tokcli.runtime.encoder import EncoderPlan, UnencodableError
from tokcli.text.byte_alphabet import ALPHABET, to_text
from tokcli.text.readable import quoted

KINDS = {
    "unreachable_tokens": "tokens that no text gives",
    "missing_bytes": "bytes with no token",
    "duplicate_tokens": "tokens listed twice",
    "clashing_ids": "ids with two tokens",
    "missing_ids": "ids with no token",
    "saved_truncation": "saved truncation, which HF applies and tokcli does not",
    "saved_padding": "saved padding, which HF applies and tokcli does not",
}
_EXAMPLES = 4


def find_faults(vocabulary: Vocabulary) -> Json:
    """Return the count of each kind as "faults", and a few of each as "fault_examples"."""
    pipeline, model = vocabulary.pipeline, vocabulary.pipeline.definition.model
    saved = {name: pipeline.definition.components.get(name) for name in ("truncation", "padding")}
    entries = Counter(model.entries) if isinstance(model, Unigram) and len(model.vocab) < model.size else {}
    found: dict[str, Sequence[object]] = {
        "unreachable_tokens": [f"{id_} {quoted(vocabulary.texts[id_], 20)}" for id_ in unreachable_ids(vocabulary)],
        "missing_bytes": [f"{byte:#04x}" for byte in _missing_bytes(pipeline)],
        "duplicate_tokens": [quoted(token) for token, count in entries.items() if count > 1],
        "clashing_ids": list(_clashes(pipeline)),
        "missing_ids": list(islice(filterfalse(pipeline.tokens.__contains__, range(pipeline.vocab_size)), _EXAMPLES)),
        **{f"saved_{name}": [_length_of(value)] * bool(value) for name, value in saved.items()},
    }
    examples = {kind: list(map(str, items[:_EXAMPLES])) for kind, items in found.items() if items}
    counts = {kind: len(items) for kind, items in found.items()}
    counts["missing_ids"] = pipeline.vocab_size - len(pipeline.tokens)
    return {"fault_count": sum(counts.values()), "faults": counts, "fault_examples": examples}


def unreachable_ids(vocabulary: Vocabulary) -> list[int]:
    """A model that does not make a token from the token's own text makes it from none."""
    pipeline, model = vocabulary.pipeline, vocabulary.pipeline.definition.model
    if pipeline.base:  # Marian's vocabulary also holds the tokens of the other side
        return []
    exempt = {*pipeline.added, *vocabulary.byte_ids, model.unk_id}
    tokens = {token: id_ for token, id_ in model.vocab.items() if id_ not in exempt}
    if isinstance(model, FastBpe):
        made = {"".join(pair) for pair in model.merges}
        return sorted(id_ for token, id_ in tokens.items() if len(token.removesuffix("</w>")) > 1 and token not in made)
    if isinstance(model, Bpe) and (model.prefix or model.suffix):
        letters = {token: token.removeprefix(model.prefix).removesuffix(model.suffix) for token in tokens}
        return sorted(id_ for token, id_ in tokens.items() if len(letters[token]) > 1 and not model.last_merge(token))
    if isinstance(model, Bpe | Unigram):
        rows = _encode(Pipeline(Definition(model, {})), [token.encode() for token in tokens])
        return sorted(id_ for id_, row in zip(tokens.values(), rows, strict=True) if row != [id_])
    # These take any word that they list, so it is the steps before them that can rule one out.
    texts = [vocabulary.texts[id_] for id_ in tokens.values()]
    rows = _encode(pipeline, texts)
    suspects = (item for item, row in zip(tokens.items(), rows, strict=True) if item[1] not in row)
    return sorted(id_ for token, id_ in suspects if not _can_continue_a_word(pipeline, token))


def _can_continue_a_word(pipeline: Pipeline, token: str) -> bool:
    model = pipeline.model
    if not isinstance(model, WordPiece) or not token.startswith(model.prefix):
        return False
    rest = token.removeprefix(model.prefix)
    return any(
        rest in word.text[1:] for first in ("a", rest[:1]) for word in run_steps(pipeline.steps, Piece(first + rest))
    )


def _encode(pipeline: Pipeline, texts: list[bytes]) -> list[list[int]]:
    encoder = EncoderPlan(pipeline, for_dropout=True).new_encoder()  # with no cut of our own between tokens
    try:
        return encoder.encode(Documents.of(texts)).rows.lists()
    except UnencodableError:
        rows = []
        for text in texts:
            try:
                rows.append(encoder.encode_text(text)[0])
            except InputError:
                rows.append([])
        return rows


def _missing_bytes(pipeline: Pipeline) -> list[int]:
    vocab = pipeline.model.vocab
    if pipeline.is_byte_level:
        return [byte for byte, char in enumerate(ALPHABET) if char not in vocab]
    if not pipeline.model.byte_fallback:
        return []
    return [byte for byte in range(256) if byte_token(byte) not in vocab and to_text(bytes([byte])) not in vocab]


def _clashes(pipeline: Pipeline) -> Iterator[str]:
    for token, id_ in pipeline.model.vocab.items():
        if pipeline.tokens[id_] != token:
            yield f"{id_} is {quoted(token, 20)} and {quoted(pipeline.tokens[id_], 20)}"


def _length_of(saved: object) -> str:
    """Nothing has checked what was saved, since it is never applied."""
    fields = saved if isinstance(saved, dict) else {}
    strategy = fields.get("strategy")
    length = fields.get("max_length", strategy.get("Fixed") if isinstance(strategy, dict) else None)
    return f"to {length} tokens" if isinstance(length, int) else "to the longest"
