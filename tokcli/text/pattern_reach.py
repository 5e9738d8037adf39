"""How far an attempt at a match can read, which says when a few characters settle the matches among them.

A *barrier* is a place between two characters that no part of the pattern can match in a row. No attempt gets past one,
so the scan starts afresh there, whatever came before. Only a short lookaround sees across it, by a known margin.
"""

from functools import reduce
from math import inf
from operator import or_
from typing import NamedTuple

from tokcli.text.charset import Partition
from tokcli.text.pattern_tree import Backreference, Chars, Concat, Either, Look, Repeat, Tree

_LONGEST_MARGIN = 8  # A lookaround that may read more characters is held back by barriers, as a match is.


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
