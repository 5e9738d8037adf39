"""The parsed form of a pattern. Anchors and word boundaries are spelled with `Look`."""

from collections.abc import Iterator
from typing import NamedTuple

from tokcli.text.charset import CharSet

_FEW = 8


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
