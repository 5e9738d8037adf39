"""The parsed form of a pattern. Anchors and word boundaries are spelled with `Look`."""

from collections.abc import Iterator
from typing import NamedTuple

from tokcli.text.charset import CharSet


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
