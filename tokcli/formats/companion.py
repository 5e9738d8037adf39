"""Our own files beside a tokenizer.

A companion holds what a bare vocabulary has no place for: the split rule, special tokens and roles. An id map relates
the ids of an extended or pruned tokenizer to the old one's.
"""

import os
import zlib
from collections.abc import Iterable
from dataclasses import replace

import orjson

from tokcli.core.errors import TokenizerError, stop
from tokcli.engine.models.base import Model
from tokcli.engine.pipeline.added_tokens import with_ids
from tokcli.engine.pipeline.definition import COMPONENTS, Definition
from tokcli.engine.pipeline.moses import Moses
from tokcli.engine.pipeline.pipeline import ROLES, Pipeline
from tokcli.engine.pipeline.spec import Json, Spec, checked_id
from tokcli.formats.text_files import naming, parse_json, read_utf8, split_lines
from tokcli.formats.tokenizer_json import read_added_token
from tokcli.storage import files
from tokcli.storage.output import names_directory

FORMAT, VERSION = "tokcli-companion", 1
SUFFIX = ".tokcli.json"

_ID_MAP_VERSION = 1


def companion_file(name: str, content: bytes, pipeline: Pipeline, **more: object) -> dict[str, bytes]:
    """Return the companion of the file with this name and content. `more` adds keys, or replaces them."""
    definition = pipeline.definition
    roles = {role: pipeline.role_id(role) for role in (*ROLES, *definition.roles)}
    segmenter = definition.segmenter
    document = {
        "format": FORMAT,
        "version": VERSION,
        "crc32": _checksum(content),
        **pipeline.components,
        "added_tokens": [{"id": id_, **token._asdict()} for id_, token in sorted(pipeline.added.items())],
        "roles": {role: None if id_ is None else pipeline.tokens[id_] for role, id_ in roles.items()},
        "chat_template": definition.settings.get("chat_template"),
        "moses": segmenter and vars(segmenter),
        **more,
    }
    return {name + SUFFIX: orjson.dumps(document, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)}


def read_companion(path: str, content: bytes) -> Spec | None:
    if not files.is_file(path + SUFFIX):
        return None
    with naming(path + SUFFIX):
        spec = Spec(parse_json(read_utf8(path + SUFFIX)), "")
        spec.choice("format", [FORMAT])
        if spec.get("version", int) > VERSION:
            raise TokenizerError(f"it has version {spec.get('version', int)}; upgrade tokcli to read it")
        is_for_it = spec.get("crc32", int) == _checksum(content)
    if not is_for_it:
        stop(
            f"{path} has changed since {path + SUFFIX} was written for it, so the special tokens and the split rule "
            "there may be another tokenizer's; write both again, or remove that file",
            TokenizerError,
        )
    return spec


def with_companion(model: Model, spec: Spec, components: Iterable[str] = COMPONENTS) -> Definition:
    added = {
        checked_id(item.get("id", int), item.path): read_added_token(item) for item in spec.children("added_tokens")
    }
    roles = spec.child("roles")
    settings: Json = {"chat_template": spec.value["chat_template"]} if spec.value.get("chat_template") else {}
    definition = Definition(
        with_ids(model, added),
        {name: spec.value.get(name) for name in components},
        tuple(token for _, token in sorted(added.items())),
        {role: roles.optional(role, str) for role in roles.value},
        settings,
    )
    if not spec.value.get("moses"):
        return definition
    moses = spec.child("moses")
    return replace(definition, segmenter=Moses(moses.get("lang", str), moses.get("lowercase", bool)))


def _checksum(content: bytes) -> int:
    """Hash the file's lines, so that the checksum survives other line ends."""
    return zlib.crc32("\n".join(split_lines(content)).rstrip().encode())


def id_map_path(tokenizer_path: str) -> str:
    if names_directory(tokenizer_path):
        return os.path.join(tokenizer_path, "id_map.json")
    return os.path.splitext(tokenizer_path)[0] + ".id_map.json"


def id_map_json(key: str, ids: dict[int, int] | dict[int, list[int]]) -> bytes:
    """`key` is "new_to_old" after extending, and "old_to_new" after pruning."""
    document = {"format": "tokcli-id-map", "version": _ID_MAP_VERSION, key: ids}
    return orjson.dumps(document, option=orjson.OPT_NON_STR_KEYS | orjson.OPT_APPEND_NEWLINE)
