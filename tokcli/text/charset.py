"""Sets of code points, held as sorted ranges."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence

CODE_POINTS = 0x110000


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
