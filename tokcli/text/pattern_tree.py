"""The parsed form of a pattern. Anchors and word boundaries are spelled with `Look`."""

from collections.abc import Iterator
from typing import NamedTuple

from tokcli.text.charset import CharSet

_FEW = 8


class Chars(NamedTuple):
    chars: CharSet


class Concat(NamedTuple):
    items: tuple["Tree", ...]


class Either(NamedTuple):
    items: tuple["Tree", ...]


class Repeat(NamedTuple):
    item: "Tree"
    least: int
    most: int | None
    lazy: bool = False


class Atomic(NamedTuple):
    item: "Tree"


class Look(NamedTuple):
    item: "Tree"
    behind: bool = False
    negated: bool = False


Tree = Chars | Concat | Either | Repeat | Atomic | Look


def char_sets(tree: Tree) -> Iterator[CharSet]:
    if isinstance(tree, Chars):
        yield tree.chars
    elif isinstance(tree, Concat | Either):
        for item in tree.items:
            yield from char_sets(item)
    else:
        yield from char_sets(tree.item)


def backtracking_degree(tree: Tree) -> int:
    """A bound on the power of a text's length that one failing attempt may cost a backtracking engine."""
    if isinstance(tree, Chars):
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
    if isinstance(tree, Concat):
        return all(map(can_be_empty, tree.items))
    if isinstance(tree, Either):
        return any(map(can_be_empty, tree.items))
    if isinstance(tree, Repeat):
        return tree.least == 0 or can_be_empty(tree.item)
    return isinstance(tree, Look) or can_be_empty(tree.item)
