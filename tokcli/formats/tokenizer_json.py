"""HF's tokenizer.json. Versions 1.0 and 2.0 are read; 1.0, which every release reads, is written."""

import contextlib
import json
import re
from dataclasses import replace
from typing import Any

import orjson

from tokcli.core.errors import TokenizerError, note, quote
from tokcli.engine.kernels.model_tables import Tables, lift_tables
from tokcli.engine.models.base import Model
from tokcli.engine.models.bpe import Bpe
from tokcli.engine.pipeline.added_tokens import AddedToken, assign_ids
from tokcli.engine.pipeline.definition import COMPONENTS, DICTIONARY_LANGUAGE, Definition
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.engine.pipeline.spec import Json, Spec, refuse
from tokcli.formats.cached_models import ModelCache
from tokcli.formats.model_json import Decimal, model_json, read_model
from tokcli.formats.registry import Export, Format
from tokcli.formats.text_files import parse_json

_OWN_KEY, _OWN_VERSION = "tokcli", 1
_KEPT = ("truncation", "padding")  # never applied, but saved again
_KEYS = {"version", "added_tokens", "model", *_KEPT, *COMPONENTS}
ESCAPED_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
SPLIT_SPECIALS = "tokenizer.json cannot hold the config's split_special_tokens"
_LAYOUT = orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE
_LIST_VOCAB = re.compile(rb'"vocab"\s*:\s*\[')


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
            return json.loads(data.decode(), parse_float=Decimal)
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


def write_json(pipeline: Pipeline, name: str) -> Export:
    losses = ["tokenizer.json cannot hold XLM's Moses rules"] * bool(pipeline.definition.segmenter)
    return Export({name: tokenizer_json(pipeline)}, losses + [SPLIT_SPECIALS] * pipeline.definition.literal_special)


def write_version_2(pipeline: Pipeline, name: str) -> Export:
    from tokcli.formats.version_2 import as_version_2

    return Export({name: orjson.dumps(as_version_2(tokenizer_document(pipeline), pipeline), option=_LAYOUT)})


def tokenizer_json(pipeline: Pipeline) -> bytes:
    return orjson.dumps(tokenizer_document(pipeline), option=_LAYOUT)


def tokenizer_document(pipeline: Pipeline) -> Json:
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


HF = Format(read_tokenizer_json, write_json, holds_settings=False)
HF2 = Format(write=write_version_2, holds_settings=False)
