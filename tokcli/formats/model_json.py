"""The `model` object of tokenizer.json."""

import math
from collections.abc import Callable
from typing import Any

import orjson

from tokcli.core.errors import TokenizerError, quote
from tokcli.engine.kernels.model_tables import Tables, resolve_merges, split_merge
from tokcli.engine.models.base import Model, WordLevel
from tokcli.engine.models.bpe import WORD_END, Bpe, FastBpe
from tokcli.engine.models.unigram import Unigram
from tokcli.engine.models.wordpiece import WordPiece
from tokcli.engine.pipeline.spec import MAX_ID, Json, Spec, checked_id, refuse


class Decimal(str):
    """A JSON number with a fraction or an exponent, as it was written."""

    __slots__ = ()


def read_model(spec: Spec, tables: Tables | None = None) -> Model:
    """`tables` have been lifted out of the spec."""
    if "type" not in spec.value and "merges" not in spec.value and isinstance(spec.value.get("vocab"), list):
        return _unigram(spec, tables)
    kind = spec.kind(_READERS, {"merges": "BPE", "max_input_chars_per_word": "WordPiece", "vocab": "WordLevel"})
    return _READERS[kind](spec, tables)


def checked_vocab(vocab: Json, path: str) -> dict[str, int]:
    ids = vocab.values()
    if ids and not (set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) <= MAX_ID):
        for token, id_ in vocab.items():
            checked_id(id_, f"{path}[{quote(token)}]")
    return vocab


def checked_merge_ids(vocab: dict[str, int], merges: list[Any], prefix: str, place: Callable[[int], str]) -> Any:
    """`place` names the merge with a given index."""
    ids = resolve_merges(vocab, merges, prefix)
    index = len(ids) // 3
    if index < len(merges):
        left, right = split_merge(merges[index]) or refuse(place(index), f"{quote(merges[index])} is not two tokens")
        missing = next(token for token in (left, right, left + right[len(prefix) :]) if token not in vocab)
        refuse(place(index), f"the merge needs {quote(missing)}, which is not in the vocabulary")
    return ids


def _vocab(spec: Spec, tables: Tables | None) -> dict[str, int]:
    vocab = spec.get("vocab", dict)
    return tables.vocab if tables else checked_vocab(vocab, spec.path_of("vocab"))


def _bpe(spec: Spec, tables: Tables | None) -> Model:
    vocab, merges = _vocab(spec, tables), spec.get("merges", list)
    prefix = spec.get("continuing_subword_prefix", str, "")
    if merges and isinstance(merges[0], str):
        merges = [merge for merge in merges if not (isinstance(merge, str) and merge.startswith("#version"))]
    dropout = spec.get("dropout", float, 0.0)
    if not 0 <= dropout <= 1:
        refuse(spec.path_of("dropout"), f"{dropout} is not a probability")
    return Bpe(
        vocab,
        tables.merge_ids
        if tables
        else checked_merge_ids(vocab, merges, prefix, lambda index: f"{spec.path}.merges[{index}]"),
        unk_token=spec.optional("unk_token", str),
        prefix=prefix,
        suffix=spec.get("end_of_word_suffix", str, ""),
        fuse_unk=spec.get("fuse_unk", bool, False),
        byte_fallback=spec.get("byte_fallback", bool, False),
        ignore_merges=spec.get("ignore_merges", bool, False),
        dropout=dropout,
    )


def _wordpiece(spec: Spec, tables: Tables | None) -> Model:
    return WordPiece(
        _vocab(spec, tables),
        unk_token=spec.get("unk_token", str, "[UNK]"),
        prefix=spec.get("continuing_subword_prefix", str, "##"),
        max_word_length=spec.get("max_input_chars_per_word", int, 100),
    )


def _unigram(spec: Spec, tables: Tables | None) -> Model:
    pairs, unk_id = spec.get("vocab", list), spec.optional("unk_id", int)
    if unk_id is not None and unk_id >= len(tables.entries if tables else pairs):
        refuse(spec.path_of("unk_id"), f"{unk_id} is past the end of the vocabulary")
    for index, pair in enumerate(pairs):
        if not (type(pair) is list and len(pair) == 2 and type(pair[0]) is str and type(pair[1]) in _SCORE_TYPES):
            refuse(f"{spec.path}.vocab[{index}]", f"expected a piece and its score, found {quote(pair)}")
    entries, decimals, derived = [pair[0] for pair in pairs], [str(pair[1]) for pair in pairs], None
    try:
        "".join(entries).encode()
        if tables:
            entries, decimals, derived = tables.entries, tables.decimals, (tables.vocab, tables.scores)
        model = Unigram(
            entries, decimals, unk_id=unk_id, byte_fallback=spec.get("byte_fallback", bool, False), derived=derived
        )
    except (ValueError, IndexError):
        model = None
    if model is None or not math.isfinite(sum(model.scores)):
        refuse(spec.path_of("vocab"), "a piece is not text, or a score is out of range")
    return model


_SCORE_TYPES = (Decimal, float, int)
_READERS: dict[str, Callable[[Spec, Tables | None], Model]] = {
    "BPE": _bpe,
    "Unigram": _unigram,
    "WordLevel": lambda spec, tables: WordLevel(_vocab(spec, tables), spec.get("unk_token", str, "<unk>")),
    "WordPiece": _wordpiece,
}


def by_id(vocab: dict[str, int]) -> dict[str, int]:
    return dict(sorted(vocab.items(), key=lambda entry: entry[1]))


def _as_bpe(model: FastBpe) -> Bpe:
    """HF merges only tokens that have ids, so the other merges are left out."""
    if model.ends_apart:
        raise TokenizerError("tokenizer.json cannot hold codes of subword-nmt's version 0.1; keep them as they are")
    vocab = model.vocab
    merges: list[object] = [
        [left, right] for left, right in model.merges if {left, right, left + right} <= vocab.keys()
    ]
    return Bpe(vocab, resolve_merges(vocab, merges, ""), unk_token=model.unk_token, suffix=WORD_END)


def model_json(model: Model) -> Json:
    model = _as_bpe(model) if isinstance(model, FastBpe) else model
    if isinstance(model, Bpe):
        return {
            "type": "BPE",
            "dropout": model.dropout or None,
            "unk_token": model.unk_token,
            "continuing_subword_prefix": model.prefix or None,
            "end_of_word_suffix": model.suffix or None,
            "fuse_unk": model.fuse_unk,
            "byte_fallback": model.byte_fallback,
            "ignore_merges": model.ignore_merges,
            "vocab": by_id(model.vocab),
            "merges": model.merges,
        }
    if isinstance(model, WordPiece):
        return {
            "type": "WordPiece",
            "unk_token": model.unk_token,
            "continuing_subword_prefix": model.prefix,
            "max_input_chars_per_word": model.max_word_length,
            "vocab": by_id(model.vocab),
        }
    if isinstance(model, Unigram):
        pairs = list(zip(model.entries, map(orjson.Fragment, model.decimals), strict=True))
        return {
            "type": "Unigram",
            "unk_id": model.unk_id,
            "vocab": pairs,
            "byte_fallback": model.byte_fallback,
        }
    return {"type": "WordLevel", "vocab": by_id(model.vocab), "unk_token": model.unk_token}
