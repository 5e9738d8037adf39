"""HF's tokenizer.json. Versions 1.0 and 2.0 are read; 1.0, which every release reads, is written."""

import contextlib
import json
import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import orjson

from tokcli.core.errors import TokenizerError, note, quote
from tokcli.engine.kernels.model_tables import Tables, lift_tables, resolve_merges, split_merge
from tokcli.engine.models.base import Model, WordLevel
from tokcli.engine.models.bpe import WORD_END, Bpe, FastBpe
from tokcli.engine.models.unigram import Unigram
from tokcli.engine.models.wordpiece import WordPiece
from tokcli.engine.pipeline.added_tokens import AddedToken, assign_ids
from tokcli.engine.pipeline.definition import COMPONENTS, DICTIONARY_LANGUAGE, Definition
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.engine.pipeline.spec import MAX_ID, Json, Spec, checked_id, refuse
from tokcli.formats.cached_models import ModelCache
from tokcli.formats.registry import Export, Format
from tokcli.formats.text_files import parse_json

_OWN_KEY, _OWN_VERSION = "tokcli", 1
_KEPT = ("truncation", "padding")  # never applied, but saved again
_KEYS = {"version", "added_tokens", "model", *_KEPT, *COMPONENTS}
ESCAPED_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
SPLIT_SPECIALS = "tokenizer.json cannot hold the config's split_special_tokens"
_LAYOUT = orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE
_LIST_VOCAB = re.compile(rb'"vocab"\s*:\s*\[')


class _Decimal(str):
    """A JSON number with a fraction or an exponent, as it was written."""

    __slots__ = ()


def read_tokenizer_json(data: bytes) -> Definition:
    cache = ModelCache("tokenizer.json", data)
    if model := cache.find():  # Its note is the file without its tables.
        return _read_definition(parse_json(model.note.encode()), model=model)
    if lifted := lift_tables(data):
        with contextlib.suppress(TokenizerError):  # the long way names the right line
            document = parse_json(lifted[0])
            has_prefix = lifted[1].merge_ids and document["model"].get("continuing_subword_prefix")
            if document.get("version", "1.0") == "1.0" and not has_prefix:
                definition = _read_definition(document, lifted[1])
                if not isinstance(definition.model, Bpe):
                    return definition
                return replace(definition, model=cache.keep(definition.model, lifted[0].decode()))
    return _read_definition(_parse_document(data))


def _parse_document(data: bytes) -> Any:
    if _LIST_VOCAB.search(data):  # Unigram's scores have to be seen as they were written
        if ESCAPED_SURROGATE.search(data):
            parse_json(data)  # it refuses a lone one, which `json` lets through
        try:
            return json.loads(data.decode(), parse_float=_Decimal)
        except (ValueError, RecursionError):
            pass  # orjson words the error
    return parse_json(data)


def _read_definition(document: Any, tables: Tables | None = None, model: Model | None = None) -> Definition:
    spec = Spec(document, "")
    if "model" not in spec.value:
        raise TokenizerError('this JSON has no "model"; name a tokenizer.json or a model directory')
    roles: dict[str, str | None] = {}
    if spec.choice("version", ("1.0", "2.0"), "1.0") == "2.0":
        from tokcli.formats.version_2 import as_version_1

        document, roles = as_version_1(spec)
        spec = Spec(document, "")
    for key in spec.value.keys() - _KEYS:
        refuse(quote(key), "an unknown part of the tokenizer", "tokcli cannot run it exactly")
    model = model or read_model(spec.child("model"), tables)
    declared = [(token.optional("id", int), read_added_token(token)) for token in spec.children("added_tokens", [])]
    components = {name: spec.value.get(name) for name in (*_KEPT, *COMPONENTS)}
    definition = Definition(model, components, tuple(token for _, token in declared), roles, _own_settings(spec))
    note_moved_ids(definition, declared)
    return definition


def _own_settings(spec: Spec) -> Json:
    """A dictionary's language is kept inside "model", where HF passes over keys that it does not know."""
    model = spec.child("model")
    if _OWN_KEY not in model.value:
        return {}
    own = model.child(_OWN_KEY)
    if own.get("version", int) > _OWN_VERSION:
        refuse(own.path, f"it has version {own.get('version', int)}", "upgrade tokcli to read it")
    return {DICTIONARY_LANGUAGE: own.get("lang", str)}


def read_added_token(spec: Spec, *, special: bool = False) -> AddedToken:
    special = spec.get("special", bool, special)
    return AddedToken(
        spec.get("content", str),
        single_word=spec.get("single_word", bool, False),
        lstrip=spec.get("lstrip", bool, False),
        rstrip=spec.get("rstrip", bool, False),
        normalized=spec.get("normalized", bool, not special),
        special=special,
    )


def note_moved_ids(definition: Definition, declared: list[tuple[int | None, AddedToken]]) -> None:
    ids = {token.content: id_ for id_, token in assign_ids(definition.added_tokens, definition.model).items()}
    for id_, token in declared:
        if id_ is not None and ids.get(token.content, id_) != id_:
            note(
                f"the added token {quote(token.content)} is listed with id {id_} but gets {ids[token.content]}, "
                "as in HF; put it in the model's vocabulary to fix its id"
            )
            return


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


_SCORE_TYPES = (_Decimal, float, int)
_READERS: dict[str, Callable[[Spec, Tables | None], Model]] = {
    "BPE": _bpe,
    "Unigram": _unigram,
    "WordLevel": lambda spec, tables: WordLevel(_vocab(spec, tables), spec.get("unk_token", str, "<unk>")),
    "WordPiece": _wordpiece,
}


def write_json(pipeline: Pipeline, name: str) -> Export:
    losses = ["tokenizer.json cannot hold XLM's Moses rules"] * bool(pipeline.definition.segmenter)
    return Export({name: tokenizer_json(pipeline)}, losses + [SPLIT_SPECIALS] * pipeline.definition.literal_special)


def _write_version_2(pipeline: Pipeline, name: str) -> Export:
    from tokcli.formats.version_2 import as_version_2

    return Export({name: orjson.dumps(as_version_2(_tokenizer_document(pipeline), pipeline), option=_LAYOUT)})


def tokenizer_json(pipeline: Pipeline) -> bytes:
    return orjson.dumps(_tokenizer_document(pipeline), option=_LAYOUT)


def _tokenizer_document(pipeline: Pipeline) -> Json:
    definition = pipeline.definition
    # In the order given, which the ids depend on. A token whose id another has taken still uses up a number.
    ids = {token.content: id_ for id_, token in pipeline.added.items()}
    added = [{"id": ids.get(token.content, 0), **token._asdict()} for token in definition.added_tokens]
    lang = definition.settings.get(DICTIONARY_LANGUAGE)
    own = {_OWN_KEY: {"version": _OWN_VERSION, "lang": lang}} if lang else {}
    return {
        "version": "1.0",
        **{name: definition.components.get(name) for name in _KEPT},
        "added_tokens": added,
        **pipeline.components,
        "model": model_json(definition.model) | own,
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


HF = Format(read_tokenizer_json, write_json, holds_settings=False)
HF2 = Format(write=_write_version_2, holds_settings=False)
