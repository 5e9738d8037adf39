"""Unicode data as tokenizers 0.23.3 sees it, which mixes versions 8 to 17.

scripts/generate_unicode_tables.py writes the tables, so no result moves with Python's version.
"""

import os
from functools import cache
from typing import Any

import orjson

from tokcli.text.charset import CharSet

TABLES_PATH = os.path.join(os.path.dirname(__file__), "unicode_tables.json")

ZERO_WIDTH_JOINER = CharSet.of("\u200d")
LEADING_JAMO = CharSet.of_ranges([(0x1100, 0x115F), (0xA960, 0xA97C)])
VOWEL_JAMO = CharSet.of_ranges([(0x1160, 0x11A7), (0xD7B0, 0xD7C6), (0x16D63, 0x16D63), (0x16D67, 0x16D6A)])
TRAILING_JAMO = CharSet.of_ranges([(0x11A8, 0x11FF), (0xD7CB, 0xD7FB)])
SYLLABLES = CharSet.of_ranges([(0xAC00, 0xD7A3)])
REGIONAL_INDICATORS = CharSet.of_ranges([(0x1F1E6, 0x1F1FF)])


def open_syllables() -> CharSet:
    """These Hangul syllables have no trailing consonant."""
    return CharSet.of(map(chr, range(0xAC00, 0xD7A4, 28)))


@cache
def _tables() -> Any:
    with open(TABLES_PATH, "rb") as stream:
        return orjson.loads(stream.read())


def _numbers(hexadecimal: str) -> list[int]:
    return [int(number, 16) for number in hexadecimal.split()]


@cache
def chars(name: str) -> CharSet:
    """Return one of the sets that the pipeline's components test for."""
    return CharSet(_numbers(_tables()["sets"][name]))


@cache
def pattern_class(name: str) -> CharSet | None:
    r"""Return what `\p{name}` matches. Escapes and POSIX classes go by their spelling: `\w`, `[:alpha:]`."""
    name = "".join(char for char in name.lower() if char not in " _-")
    edges = _tables()["classes"].get(_tables()["class_aliases"].get(name, name))
    return None if edges is None else CharSet(_numbers(edges))


@cache
def scripts() -> list[CharSet]:
    """Return the groups of characters that the UnicodeScripts pre-tokenizer keeps together."""
    return [CharSet(_numbers(edges)) for edges in _tables()["scripts"]]


@cache
def lowercase() -> dict[str, str]:
    return {entry[0]: entry[1:] for entry in _tables()["lowercase"].split()}


@cache
def _case_groups() -> dict[str, str]:
    return {char: group for group in _tables()["case_groups"].split() for char in group}


def with_all_cases(letters: CharSet) -> CharSet:
    """Return the set, and all that matches one of its members when case is ignored."""
    groups = _case_groups()
    few = sum(last - first for first, last in letters.ranges()) < len(groups)
    members = letters if few else (char for char in groups if char in letters)
    return letters | CharSet.of("".join(groups.get(char, "") for char in members))


@cache
def long_case_folds() -> dict[str, str]:
    """Characters that match several when case is ignored: ß matches ss."""
    return {entry[0]: entry[1:] for entry in _tables()["long_case_folds"].split()}
