"""The file beside an extended or pruned tokenizer that relates its ids to the old one's."""

import os

import orjson

from tokcli.storage.output import names_directory

VERSION = 1


def id_map_path(tokenizer_path: str) -> str:
    if names_directory(tokenizer_path):
        return os.path.join(tokenizer_path, "id_map.json")
    return os.path.splitext(tokenizer_path)[0] + ".id_map.json"


def id_map_json(key: str, ids: dict[int, int] | dict[int, list[int]]) -> bytes:
    """`key` is "new_to_old" after extending, and "old_to_new" after pruning."""
    document = {"format": "tokcli-id-map", "version": VERSION, key: ids}
    return orjson.dumps(document, option=orjson.OPT_NON_STR_KEYS | orjson.OPT_APPEND_NEWLINE)
