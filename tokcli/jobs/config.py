"""A config file holds a command's flags as TOML. Its keys and their types come from the job's settings.

seed = 1                # a flag, for whichever command reads the file
[encode]                # flags for one command only
shard-tokens = "100M"
[[source]]              # an input, with its own input flags, weight and budget
path = "code/"
"""

import contextlib
import os
import tomllib
from collections.abc import Collection
from typing import Any

from tokcli.core.errors import UsageError, quote
from tokcli.core.limits import LIMITS
from tokcli.core.options import Option, declared, whole_number
from tokcli.formats.registry import FILE_SUFFIXES
from tokcli.jobs.inputs import unknown_key
from tokcli.jobs.settings import EXCLUSIVE_FLAGS, INPUT_OPTIONS
from tokcli.storage import files
from tokcli.storage.input import reporting
from tokcli.storage.text import bom_encoding
from tokcli.storage.urls import is_url

# Each command has a field that its sources fill.
_SOURCES_ARE = {"train": "inputs", "encode": "inputs", "decode": "inputs", "inspect": "corpus", "convert": "verify"}
_OF_A_SOURCE = {"path": Option(names="path"), "weight": Option(kind=float), "budget": Option(also=(float,))}
_NOUNS = {bool: "true or false", int: "a whole number", float: "a number", str: "a string"}


def read_config(path: str, command: str, settings: type, given: Collection[str]) -> dict[str, Any]:
    """Return the file's values by field, in the form that Python gives them. Fields that are `given` are left out."""
    specs = declared(settings)
    names = {_key(name, spec): name for name, spec in specs.items() if name != "config"}
    document, directory = _parsed(path), os.path.dirname(path)
    own = document.get(command) if isinstance(document.get(command), dict) else {}
    shared = {key: value for key, value in document.items() if not (key in _SOURCES_ARE and isinstance(value, dict))}
    overruled = {*given, *(name for pair in EXCLUSIVE_FLAGS if {*pair} & {*given} for name in pair)}
    values: dict[str, Any] = {}
    for key, value in (*shared.items(), *(own or {}).items()):
        name = names.get(key.replace("-", "_"))
        if key == "source" and (name is None or isinstance(value, list)):
            tables = [_source(table, f"{path}: source {at}", directory) for at, table in enumerate(_listed(value), 1)]
            dropped = overruled - _OF_A_SOURCE.keys()
            values[_SOURCES_ARE[command]] = [
                {name: one for name, one in table.items() if name not in dropped} for table in tables
            ]
        elif name is None:
            raise unknown_key(path, key, [*names, "source"], command)
        else:
            values[name] = _value(specs[name], value, f"{path}: {key}", directory)
    return {name: value for name, value in values.items() if name not in overruled}


def _key(name: str, spec: Option) -> str:
    return next((flag[2:].replace("-", "_") for flag in spec.flags if flag.startswith("--")), name)


def _parsed(path: str) -> dict[str, Any]:
    with reporting(path), files.open_binary(path) as stream:
        data = stream.read(LIMITS.whole_file)
    try:
        return tomllib.loads(data.decode(bom_encoding(data) or "utf-8").removeprefix("\ufeff"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UsageError(f'{path}: this is not TOML ({error}); write lines such as: tokenizer = "my-model/"') from None


def _source(table: Any, place: str, directory: str) -> dict[str, Any]:
    table = {"path": table} if isinstance(table, str) else table
    if not isinstance(table, dict):
        raise UsageError(f'{place} cannot be {quote(table)}; write [[source]], and below it path = "..."')
    specs, values = _OF_A_SOURCE | INPUT_OPTIONS, {}
    for key, value in table.items():
        if (name := key.replace("-", "_")) not in specs:
            raise unknown_key(place, key, specs)
        values[name] = _value(specs[name], value, f"{place}: {key}", directory)
    if not values.get("path"):
        raise UsageError(f'{place} has no path; add path = "..."')
    return values


def _value(spec: Option, value: Any, place: str, directory: str) -> Any:
    if spec.names in ("path=value", "path=path"):
        texts = [f"{path}={one}" for path, one in value.items()] if isinstance(value, dict) else _listed(value)
        pairs = (str(text).rpartition("=") for text in texts)
        return [
            f"{_beside(directory, path)}={_beside(directory, one) if spec.names == 'path=path' else one}"
            if path
            else one
            for path, _, one in pairs
        ]
    if spec.is_repeatable:
        return [_one(spec, one, place, directory) for one in _listed(value)]
    return _one(spec, value, place, directory)


def _one(spec: Option, value: Any, place: str, directory: str) -> Any:
    kinds = (spec.kind, *spec.also)
    spec.require_choice(place, value)
    if isinstance(value, str) and spec.names == "tokenizer":  # It may be a Hub name, which no directory goes before.
        beside = _beside(directory, value)
        is_path = value.endswith(("/", *FILE_SUFFIXES)) or files.exists(beside) or files.exists(value)
        return beside if is_path else value
    if isinstance(value, str) and spec.kind is str:
        return _beside(directory, value) if spec.names == "path" else spec.unescaped(value)
    if type(value) in kinds or (type(value) is int and float in kinds):
        return value
    if int in kinds and isinstance(value, str | float):
        with contextlib.suppress(ValueError):
            return whole_number(value)
    wanted = " or ".join(noun for kind, noun in _NOUNS.items() if kind in kinds)
    raise UsageError(f"{place} cannot be {quote(value)}; give {wanted}")


def _beside(directory: str, path: str) -> str:
    return path if path in ("", "-") or is_url(path) else os.path.join(directory, os.path.expanduser(path))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
