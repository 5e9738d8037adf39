"""The parsed form of a pattern, in which `Look` spells anchors and word boundaries, and how far it can read.

Its reach says when a few characters settle the matches among them. A *barrier* is a place between two characters that
no part of the pattern can match in a row. No attempt gets past one, so the scan starts afresh there, whatever came
before. Only a short lookaround sees across it, by a known margin.
"""

from collections.abc import Iterator
from functools import reduce
from math import inf
from operator import or_
from typing import NamedTuple

from tokcli.engine.text.unicode import CharSet, Partition

_FEW = 8

_LONGEST_MARGIN = 8  # A lookaround that may read more characters is held back by barriers, as a match is.


class Chars(NamedTuple):
    """Matches one character of a set."""

    chars: CharSet


class Concat(NamedTuple):
    """Matches its items one after another."""

    items: tuple["Tree", ...]


class Either(NamedTuple):
    """Matches the first of its items that leads to a match."""

    items: tuple["Tree", ...]


class Repeat(NamedTuple):
    """Matches its item from `least` to `most` times."""

    item: "Tree"
    least: int
    most: int | None
    lazy: bool = False


class Atomic(NamedTuple):
    """Matches its item, and never backtracks into it."""

    item: "Tree"


class Look(NamedTuple):
    """A lookahead or a lookbehind, which consumes nothing."""

    item: "Tree"
    behind: bool = False
    negated: bool = False


class Group(NamedTuple):
    """Only a group that a backreference names is kept as one."""

    item: "Tree"
    number: int


class Backreference(NamedTuple):
    """Matches again what an earlier group has matched."""

    number: int
    sets: frozenset[CharSet]  # Each character that the group matches is in one of these.
    may_be_empty: bool


Tree = Chars | Concat | Either | Repeat | Atomic | Look | Group | Backreference


def subtrees(tree: Tree) -> Iterator[Tree]:
    """Yield the tree and all that is within it, in the order of the pattern."""
    waiting = [tree]
    while waiting:
        yield (tree := waiting.pop())
        if isinstance(tree, Concat | Either):
            waiting += reversed(tree.items)
        elif not isinstance(tree, Chars | Backreference):
            waiting.append(tree.item)


def char_sets(tree: Tree) -> Iterator[CharSet]:
    for node in subtrees(tree):
        if isinstance(node, Chars):
            yield node.chars
        elif isinstance(node, Backreference):
            yield from node.sets


def unrolled_size(tree: Tree) -> int:
    """Count the tree's items, with a repeat's once for each time that they must match."""
    if isinstance(tree, Chars | Backreference):
        return 1
    if isinstance(tree, Concat | Either):
        return sum(map(unrolled_size, tree.items)) or 1
    copies = tree.least + (tree.most != tree.least) if isinstance(tree, Repeat) else 1
    return max(copies, 1) * unrolled_size(tree.item)


def backtracking_degree(tree: Tree) -> int:
    """Return a bound on the power of a text's length that one failing attempt may cost a backtracking engine."""
    if isinstance(tree, Chars | Backreference):
        return 0
    if isinstance(tree, Concat):
        choices = sum(map(_has_choices, tree.items))
        return sum(map(backtracking_degree, tree.items)) + choices // _FEW
    if isinstance(tree, Either):
        return max(map(backtracking_degree, tree.items), default=0)
    if not isinstance(tree, Repeat) or tree.most in (0, 1):
        return backtracking_degree(tree.item)
    if _has_choices(tree.item):
        return _FEW if tree.most is None else tree.most * backtracking_degree(tree.item) + tree.most // 2
    return backtracking_degree(tree.item) + (tree.most is None or tree.most - tree.least > _FEW)


def _has_choices(tree: Tree) -> bool:
    if isinstance(tree, Concat):
        return any(map(_has_choices, tree.items))
    if isinstance(tree, Repeat):
        return tree.least != tree.most or _has_choices(tree.item)
    return isinstance(tree, Either) and not all(isinstance(item, Look) for item in tree.items)


def can_be_empty(tree: Tree) -> bool:
    if isinstance(tree, Chars):
        return False
    if isinstance(tree, Backreference):
        return tree.may_be_empty
    if isinstance(tree, Concat):
        return all(map(can_be_empty, tree.items))
    if isinstance(tree, Either):
        return any(map(can_be_empty, tree.items))
    if isinstance(tree, Repeat):
        return tree.least == 0 or can_be_empty(tree.item)
    return isinstance(tree, Look) or can_be_empty(tree.item)


class _Edges(NamedTuple):
    """The classes that a tree's match may start with and end with, as a bit for each."""

    first: int
    last: int
    may_be_empty: bool


class Reach:
    """Tells which matches in a short stretch of text cannot depend on what lies outside it."""

    def __init__(self, tree: Tree, partition: Partition) -> None:
        self._partition = partition
        self._followers = [0] * partition.size  # Each class has a bit for those that can be matched next.
        self._margin = 1
        self._looks_far_behind = False
        self._add(tree)

    def settled(self, text: str, at: int) -> tuple[int, int] | None:
        """Find two barriers around `at`, as far apart as can be, between which this text alone settles the matches.

        The matches outside them are the same whether or not the text is cut at `at`.
        """
        classes, margin = [self._partition[ord(char)] for char in text], self._margin

        def barriers(first: int, last: int) -> list[int]:
            found = [i for i in range(first, last + 1) if not self._followers[classes[i - 1]] >> classes[i] & 1]
            return found[self._looks_far_behind :]  # A long lookbehind reads on to the barrier before.

        starts, ends = barriers(margin, at - margin), barriers(at + margin, len(text) - margin)
        return (starts[0], ends[-1]) if starts and ends else None

    def _add(self, tree: Tree) -> _Edges:
        if isinstance(tree, Chars):
            classes = sum(1 << number for number in self._partition.members[tree.chars])
            return _Edges(classes, classes, False)
        if isinstance(tree, Backreference):
            classes = sum(1 << n for n in frozenset().union(*map(self._partition.members.__getitem__, tree.sets)))
            self._link(classes, classes)
            return _Edges(classes, classes, tree.may_be_empty)
        if isinstance(tree, Concat):
            return reduce(self._join, map(self._add, tree.items), _Edges(0, 0, True))
        if isinstance(tree, Either):
            firsts, lasts, empties = zip(*map(self._add, tree.items), strict=True)
            return _Edges(reduce(or_, firsts), reduce(or_, lasts), any(empties))
        if isinstance(tree, Look) and (extent := _extent(tree.item)) <= _LONGEST_MARGIN:
            self._margin = max(self._margin, int(extent))
            return _Edges(0, 0, True)
        edges = self._add(tree.item)
        if isinstance(tree, Look):
            self._looks_far_behind |= tree.behind
            return edges._replace(may_be_empty=True)
        if isinstance(tree, Repeat):
            if tree.most != 1:
                self._link(edges.last, edges.first)
            return edges._replace(may_be_empty=edges.may_be_empty or not tree.least)
        return edges

    def _join(self, left: _Edges, right: _Edges) -> _Edges:
        self._link(left.last, right.first)
        first = left.first | (right.first if left.may_be_empty else 0)
        last = right.last | (left.last if right.may_be_empty else 0)
        return _Edges(first, last, left.may_be_empty and right.may_be_empty)

    def _link(self, earlier: int, later: int) -> None:
        while earlier:
            number = earlier.bit_length() - 1
            self._followers[number] |= later
            earlier ^= 1 << number


def _extent(tree: Tree) -> float:
    """Bound the number of characters that the tree reads, in either direction."""
    if isinstance(tree, Chars):
        return 1
    if isinstance(tree, Backreference):
        return inf
    if isinstance(tree, Concat):
        return sum(map(_extent, tree.items))
    if isinstance(tree, Either):
        return max(map(_extent, tree.items))
    if isinstance(tree, Repeat):
        return inf if tree.most is None else max(tree.most, 1) * _extent(tree.item)
    return _extent(tree.item)
