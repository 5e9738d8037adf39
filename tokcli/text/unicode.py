"""Unicode data as tokenizers 0.23.3 sees it, which mixes versions 8 to 17.

scripts/generate_unicode_tables.py writes the tables, so no result moves with Python's version.
"""

import os
from functools import cache
from typing import Any

import orjson

from tokcli.text.charset import CharSet

TABLES_PATH = os.path.join(os.path.dirname(__file__), "unicode_tables.json")


@cache
def _tables() -> Any:
    with open(TABLES_PATH, "rb") as stream:
        return orjson.loads(stream.read())


def _numbers(hexadecimal: str) -> list[int]:
    return [int(number, 16) for number in hexadecimal.split()]


@cache
def chars(name: str) -> CharSet:
    """One of the sets that the pipeline's components test for."""
    return CharSet(_numbers(_tables()["sets"][name]))


@cache
def pattern_class(name: str) -> CharSet | None:
    r"""What `\p{name}` matches. Escapes and POSIX classes go by their spelling: `\w`, `[:alpha:]`."""
    name = "".join(char for char in name.lower() if char not in " _-")
    edges = _tables()["classes"].get(_tables()["class_aliases"].get(name, name))
    return None if edges is None else CharSet(_numbers(edges))


@cache
def scripts() -> list[CharSet]:
    """The groups of characters that the UnicodeScripts pre-tokenizer keeps together."""
    return [CharSet(_numbers(edges)) for edges in _tables()["scripts"]]


@cache
def lowercase() -> dict[str, str]:
    return {entry[0]: entry[1:] for entry in _tables()["lowercase"].split()}


@cache
def _case_groups() -> dict[str, str]:
    return {char: group for group in _tables()["case_groups"].split() for char in group}


def with_all_cases(letters: CharSet) -> CharSet:
    """The set, and all that matches one of its members when case is ignored."""
    groups = _case_groups()
    few = sum(last - first for first, last in letters.ranges()) < len(groups)
    members = letters if few else (char for char in groups if char in letters)
    return letters | CharSet.of("".join(groups.get(char, "") for char in members))


@cache
def long_case_folds() -> dict[str, str]:
    """Characters that match several when case is ignored: ß matches ss."""
    return {entry[0]: entry[1:] for entry in _tables()["long_case_folds"].split()}
