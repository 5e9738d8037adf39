"""A config file holds a command's flags as TOML. Its keys and their types come from the job's settings.

seed = 1                # a flag, for whichever command reads the file
[encode]                # flags for one command only
shard-tokens = "100M"
[[source]]              # an input, with its own input flags, weight and budget
path = "code/"
"""

import os
import tomllib
import types
import typing
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any

from tokcli.amounts import whole_number
from tokcli.errors import UsageError, quote
from tokcli.jobs.inputs import SOURCE_KEYS, unknown_key
from tokcli.jobs.settings import EXCLUSIVE_FLAGS, CorpusSettings, unescaped
from tokcli.storage import files
from tokcli.storage.input import reporting
from tokcli.storage.text import NotTextError, bom_encoding, decode_whole
from tokcli.storage.urls import is_url

COMMANDS = ("train", "encode", "decode", "inspect", "convert")

_SOURCES_ARE = {"train": "inputs", "encode": "inputs", "decode": "inputs", "inspect": "corpus", "convert": "verify"}
_BY_PATH = ("weight", "budget", "parity")  # Their values are PATH=VALUE.
_FOR_A_TERMINAL = {"quiet": {bool}, "json": {bool}}
_FLAG_OF_FIELD = {"special_tokens": "special"}
_NOT_KEYS = ("config", "options")
_TOKENIZER_SUFFIXES = ("/", ".json", ".txt", ".model", ".gguf", ".tiktoken", ".spm")
_NOUNS = {bool: "true or false", int: "a whole number", float: "a number", str: "a string"}


class _Tokenizer:
    """Stands for the Tokenizer class in the settings' annotations."""


def read_config(path: str, command: str, settings: Sequence[type], given: Collection[str]) -> dict[str, Any]:
    """Return the file's values by flag, in the form that Python gives them. Flags that are `given` are left out."""
    kinds = _kinds(settings) | {
        name: kind for name, kind in _FOR_A_TERMINAL.items() if name != "json" or command == "inspect"
    }
    document, directory = _parsed(path), os.path.dirname(path)
    own = document.get(command) if isinstance(document.get(command), dict) else {}
    shared = {key: value for key, value in document.items() if not (key in COMMANDS and isinstance(value, dict))}
    overruled = {*given, *(name for pair in EXCLUSIVE_FLAGS if {*pair} & {*given} for name in pair)}
    values: dict[str, Any] = {}
    for key, value in (*shared.items(), *(own or {}).items()):
        name, place = key.replace("-", "_"), f"{path}: {key}"
        if name == "source" and (command != "convert" or isinstance(value, list)):
            tables = [_source(table, f"{path}: source {at}", directory) for at, table in enumerate(_listed(value), 1)]
            kept = [
                {name: one for name, one in table.items() if name not in overruled - {*_BY_PATH}} for table in tables
            ]
            values[_SOURCES_ARE[command]] = kept
        elif name not in kinds:
            raise unknown_key(path, key, [*kinds, "source"], command)
        else:
            values[name] = _value(name, value, kinds[name], place, directory)
    return {name: value for name, value in values.items() if name not in overruled}


def _parsed(path: str) -> dict[str, Any]:
    with reporting(path), files.open_binary(path) as stream:
        data = stream.read(files.MAX_FILE_BYTES)
    try:
        return tomllib.loads(decode_whole(data, bom_encoding(data) or "utf-8").removeprefix("\ufeff"))
    except (tomllib.TOMLDecodeError, NotTextError, RecursionError) as error:
        raise UsageError(f'{path}: this is not TOML ({error}); write lines such as: tokenizer = "my-model/"') from None


def _source(table: Any, place: str, directory: str) -> dict[str, Any]:
    table = {"path": table} if isinstance(table, str) else table
    if not isinstance(table, dict):
        raise UsageError(f'{place} cannot be {quote(table)}; write [[source]], and below it path = "..."')
    kinds = _kinds([CorpusSettings])
    kinds |= {"path": {os.PathLike, str}, "weight": {float}, "budget": {str, float}}
    values = {}
    for key, value in table.items():
        if (name := key.replace("-", "_")) not in SOURCE_KEYS:
            raise unknown_key(place, key, SOURCE_KEYS)
        values[name] = _one(name, value, kinds[name], f"{place}: {key}", directory) if name != "glob" else value
    if not values.get("path"):
        raise UsageError(f'{place} has no path; add path = "..."')
    return values


def _value(name: str, value: Any, kinds: set[Any], place: str, directory: str) -> Any:
    if name in _BY_PATH:
        texts = [f"{path}={one}" for path, one in value.items()] if isinstance(value, dict) else _listed(value)
        pairs = (str(text).rpartition("=") for text in texts)
        return [
            f"{_beside(directory, path)}={_beside(directory, one) if name == 'parity' else one}" if path else one
            for path, _, one in pairs
        ]
    if kinds & {Iterable, Sequence}:
        return [_one(name, one, kinds, place, directory) for one in _listed(value)]
    return _one(name, value, kinds, place, directory)


def _one(name: str, value: Any, kinds: set[Any], place: str, directory: str) -> Any:
    if isinstance(value, str) and _Tokenizer in kinds:  # It may be a Hub name, which no directory goes before.
        beside = _beside(directory, value)
        return beside if value.endswith(_TOKENIZER_SUFFIXES) or files.exists(beside) or files.exists(value) else value
    if isinstance(value, str) and str in kinds:
        return _beside(directory, value) if os.PathLike in kinds else unescaped(name, value)
    if type(value) in kinds or (type(value) is int and float in kinds):
        return value
    if int in kinds and isinstance(value, str | float):
        try:
            return whole_number(value)
        except ValueError:
            pass
    wanted = " or ".join(noun for kind, noun in _NOUNS.items() if kind in kinds)
    raise UsageError(f"{place} cannot be {quote(value)}; give {wanted}")


def _beside(directory: str, path: str) -> str:
    return path if path in ("", "-") or is_url(path) else os.path.join(directory, os.path.expanduser(path))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _kinds(settings: Sequence[type]) -> dict[str, set[Any]]:
    """Return the types that each flag's annotation names."""
    kinds: dict[str, set[Any]] = {}
    for kind in settings:
        names = {"Tokenizer": _Tokenizer, "TokenizerName": _Tokenizer | str | os.PathLike[str]}
        hints = typing.get_type_hints(kind, localns=names)
        own = (entry.name for entry in fields(kind) if entry.name not in _NOT_KEYS)
        kinds |= {_FLAG_OF_FIELD.get(name, name): _types_in(hints[name]) for name in own}
    return kinds


def _types_in(hint: Any) -> set[Any]:
    origin = typing.get_origin(hint)
    if origin in (typing.Union, types.UnionType, Iterable, Sequence):
        return {origin}.union(*map(_types_in, typing.get_args(hint)))
    return {origin or hint} - {Mapping}
