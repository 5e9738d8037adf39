"""A tokenizer as a version 2.0 tokenizer.json, which only tokenizers 1.x reads."""

from itertools import groupby
from typing import Any

import orjson

from tokcli.formats.export import Export, cannot_hold
from tokcli.formats.hf.tokenizer_json import tokenizer_document
from tokcli.pipeline.pipeline import ROLES, Pipeline
from tokcli.pipeline.post_processors import Inserted
from tokcli.pipeline.pre_tokenizers import GPT2_PATTERN
from tokcli.pipeline.presets import sequence, split, stages
from tokcli.pipeline.spec import Json

_FORMAT = "version 2.0"


def write_version_2(pipeline: Pipeline, name: str) -> Export:
    document = tokenizer_document(pipeline)
    splitters, piece_normalizer = _without_metaspace(stages(document["pre_tokenizer"], "pretokenizers"))
    if splitters and splitters[-1]["type"] == "ByteLevel" and document["model"]["type"] == "BPE":
        spelling = splitters.pop()
        if spelling["add_prefix_space"]:
            if splitters or piece_normalizer:
                cannot_hold(_FORMAT, "a prefix space after another pre-tokenizer")
            piece_normalizer = {"type": "PrefixSpace"}
        splitters += [split(GPT2_PATTERN)] * spelling["use_regex"]
        document["model"]["byte_level"] = True
    for stage in splitters:
        if stage["type"] in ("ByteLevel", "Metaspace"):
            cannot_hold(_FORMAT, f"{stage['type']} at this place among the pre-tokenizers")
    document["pre_tokenizer"] = sequence("pretokenizers", splitters)
    roles = {role: pipeline.role_id(role) for role in (*ROLES, *pipeline.definition.roles)}
    document |= {
        "version": "2.0",
        **{key: _with_syntax(document[key]) for key in ("normalizer", "pre_tokenizer", "decoder")},
        "piece_normalizer": piece_normalizer,
        "post_processor": _template(pipeline) if document["post_processor"] else None,
        "added_tokens": [token | {"control": False} for token in document["added_tokens"]],
        "role_to_token": {f"{role}_token": pipeline.tokens[id_] for role, id_ in roles.items() if id_ is not None}
        or None,
    }
    return Export({name: orjson.dumps(document, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)})


def _without_metaspace(splitters: list[Json]) -> tuple[list[Json], Json | None]:
    """A leading Metaspace becomes the piece normalizer, and a split if it has one."""
    is_any_space = [stage["type"] for stage in splitters[:2]] == ["WhitespaceSplit", "Metaspace"]
    first, *rest = splitters[is_any_space:] or [{"type": ""}]
    if first["type"] != "Metaspace" or (is_any_space and not (first["prepend_scheme"] == "always" and first["split"])):
        return splitters, None
    normalizer = {
        "type": "Metaspace",
        "replacement": first["replacement"],
        "prepend": first["prepend_scheme"],
        "whitespace_match": "any_unicode" if is_any_space else "only_space",
    }
    cut = {"type": "Split", "pattern": {"String": first["replacement"]}, "behavior": "MergedWithNext", "invert": False}
    return [cut] * first["split"] + rest, normalizer


def _with_syntax(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_with_syntax, value))
    if not isinstance(value, dict):
        return value
    if "Regex" in value:
        return {"Regex": {"pattern": value["Regex"], "syntax": "oniguruma"}}
    return {key: _with_syntax(item) for key, item in value.items()}


def _template(pipeline: Pipeline) -> Json:
    template: Json = {"type": "TemplateProcessing", "single": [], "pair": []}
    for count, layout in enumerate(("single", "pair"), 1):
        items = pipeline.template.items(count, True)
        for (is_inserted, type_id), run in groupby(items, lambda item: (isinstance(item, Inserted), item.type_id)):
            firsts = [item[0] for item in run]  # ids, or the numbers of texts
            parts = [{"ids": firsts}] if is_inserted else [{"seq": "AB"[number]} for number in firsts]
            template[layout] += [part | {"type_id": type_id} for part in parts]
    return template
