"""Sets of code points, and Unicode data as tokenizers 0.23.3 sees it, which mixes versions 8 to 17.

scripts/generate_unicode_tables.py writes the tables, so no result moves with Python's version.
"""

import os
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any

import orjson

CODE_POINTS = 0x110000

TABLES_PATH = os.path.join(os.path.dirname(__file__), "unicode_tables.json")


class CharSet:
    """An immutable set. Membership flips at each of `edges`: (97, 100) is a, b and c."""

    __slots__ = ("edges",)

    def __init__(self, edges: Iterable[int] = ()) -> None:
        self.edges = tuple(edges)

    @classmethod
    def of(cls, chars: Iterable[str]) -> "CharSet":
        return cls.of_ranges((ord(char), ord(char)) for char in chars)

    @classmethod
    def of_ranges(cls, ranges: Iterable[tuple[int, int]]) -> "CharSet":
        """Return the union of ranges that include both of their ends."""
        edges: list[int] = []
        for first, last in sorted(ranges):
            if not edges or first > edges[-1]:
                edges += (first, last + 1)
            elif last >= edges[-1]:
                edges[-1] = last + 1
        return cls(edges)

    def ranges(self) -> list[tuple[int, int]]:
        return [(first, end - 1) for first, end in zip(self.edges[::2], self.edges[1::2], strict=True)]

    def __contains__(self, char: str) -> bool:
        return bisect_right(self.edges, ord(char)) % 2 == 1

    def __iter__(self) -> Iterator[str]:
        for first, last in self.ranges():
            yield from map(chr, range(first, last + 1))

    def __bool__(self) -> bool:
        return bool(self.edges)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CharSet) and self.edges == other.edges

    def __hash__(self) -> int:
        return hash(self.edges)

    def __or__(self, other: "CharSet") -> "CharSet":
        few, many = sorted((self.edges, other.edges), key=len)
        edges = list(many)
        for first, end in zip(few[::2], few[1::2], strict=True):
            # The range swallows the edges that it touches. Each of its ends is a new edge only if it lies in a gap.
            start, stop = bisect_left(edges, first), bisect_right(edges, end)
            edges[start:stop] = (first, end)[start % 2 : 2 - stop % 2]
        return CharSet(edges)

    def __invert__(self) -> "CharSet":
        edges = self.edges[1:] if self.edges[:1] == (0,) else (0, *self.edges)
        return CharSet(edges[:-1] if edges[-1:] == (CODE_POINTS,) else (*edges, CODE_POINTS))

    def __and__(self, other: "CharSet") -> "CharSet":
        return ~(~self | ~other)

    def __sub__(self, other: "CharSet") -> "CharSet":
        return ~(~self | other)


NOTHING = CharSet()
EVERYTHING = ~NOTHING


class Partition(dict[int, int]):
    """Code points grouped into the fewest classes that the given sets can tell apart.

    `partition[code_point]` is the class, so `str.translate` turns text into a string of classes.
    """

    def __init__(self, sets: Sequence[CharSet]) -> None:
        flips = {0: 0}
        for index, chars in enumerate(sets):
            for edge in chars.edges:
                flips[edge] = flips.get(edge, 0) ^ (1 << index)
        flips.pop(CODE_POINTS, None)
        class_of_membership: dict[int, int] = {}
        membership = 0
        self.starts = sorted(flips)
        self.classes = []
        for start in self.starts:
            membership ^= flips[start]
            self.classes.append(class_of_membership.setdefault(membership, len(class_of_membership)))
        self.size = len(class_of_membership)
        self.members = {
            chars: frozenset(number for bits, number in class_of_membership.items() if bits >> index & 1)
            for index, chars in enumerate(sets)
        }

    def __missing__(self, code_point: int) -> int:
        number = self[code_point] = self.classes[bisect_right(self.starts, code_point) - 1]
        return number


class Renumbering(dict[int, int]):
    """Gives the code points new numbers, one each, so that every class of a partition is a single range."""

    def __init__(self, partition: Partition) -> None:
        self._starts = partition.starts
        self._shifts = [0] * len(self._starts)
        self.ranges: dict[int, tuple[int, int]] = {}  # Each class has its first number and its last.
        ends, taken = [*self._starts[1:], CODE_POINTS], 0
        for index in sorted(range(len(ends)), key=partition.classes.__getitem__):
            number, first = partition.classes[index], taken
            self._shifts[index] = first - self._starts[index]
            taken += ends[index] - self._starts[index]
            self.ranges[number] = self.ranges.get(number, (first,))[0], taken - 1

    def __missing__(self, code_point: int) -> int:
        number = self[code_point] = code_point + self._shifts[bisect_right(self._starts, code_point) - 1]
        return number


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
