r"""Automata for patterns that look far ahead, as those do that group digits from the right.

A first machine reads the text backwards, and so knows at each character which lookaheads hold there. The pattern's
own automaton then reads that knowledge along with the character's class. Both take linear time, where backtracking
reads a run of n digits n / 3 times over for `\d{1,3}(?=(?:\d{3})*(?!\d))`.
"""

from collections.abc import Callable, Iterator
from functools import cache, reduce
from operator import or_
from typing import NamedTuple

from tokcli.text.automaton import MAX_CLASSES, Builder, Move, NeedsBacktrackingError, matches_in
from tokcli.text.charset import NOTHING, CharSet, Partition
from tokcli.text.pattern_tree import (
    Backreference,
    Chars,
    Concat,
    Either,
    Look,
    Repeat,
    Tree,
    can_be_empty,
    char_sets,
    subtrees,
)

_MAX_POSITIONS = 200
_MAX_STATES = 256


class LookaheadAutomaton(NamedTuple):
    """An automaton with a second table, which reads the text backwards first to settle the lookaheads."""

    partition: Partition
    moves: list[list[Move]]  # They go by state, then by column. The last column is the end of the text.
    # The backward machine starts in state 0. By state and then by class, this gives its next state and the column.
    backward: list[list[tuple[int, int]]]

    def spans(self, text: str, start: int) -> Iterator[tuple[int, int]]:
        columns, state = [len(self.moves[0]) - 1], 0
        for number in map(ord, text[start:].translate(self.partition)[::-1]):
            state, column = self.backward[state][number]
            columns.append(column)
        columns.reverse()
        return matches_in(self.moves, columns, start)


def compile_with_lookahead(tree: Tree) -> LookaheadAutomaton | None:
    """Return None where the pattern must look behind its match, refers back, may match nothing, or is very large."""
    if can_be_empty(tree) or not any(isinstance(node, Look) for node in subtrees(tree)):
        return None
    try:
        tree = _without_lookbehind(tree, None)
        partition = Partition(list(dict.fromkeys(char_sets(tree))))
        looks = [node for node in subtrees(tree) if isinstance(node, Look)]
        backward, columns = _Lookaheads(partition).determinize_backward(looks)
        return LookaheadAutomaton(partition, _ColumnBuilder(partition, looks, columns).determinize(tree), backward)
    except NeedsBacktrackingError:
        return None


_Column = tuple[int, tuple[int, ...]]  # A column is a class, and whether each lookahead holds.


class _Lookaheads(Builder):
    """A state of the backward machine is the set of positions from which the rest of the text completes a match."""

    def __init__(self, partition: Partition) -> None:
        super().__init__(partition, partition.size)
        self._conditions: dict[int, tuple[int, bool]] = {}  # A lookahead has a first position, and may be negated.

    def determinize_backward(self, looks: list[Look]) -> tuple[list[list[tuple[int, int]]], list[_Column]]:
        entries = [self._add(look, 0) for look in looks]
        targets = {position.following[0] for position in self._positions if position.consumes}
        if len(self._positions) > _MAX_POSITIONS:
            raise NeedsBacktrackingError

        def before(completing: Callable[[int], int], number: int) -> tuple[frozenset[int], _Column]:
            state = frozenset(target for target in targets if completing(target) >> number & 1)
            return state, (number, tuple(completing(entry) >> number & 1 for entry in entries))

        at_end, last_column = before(self._completing(frozenset()), self._columns)
        states, numbers, rows = [at_end], {at_end: 0}, []
        columns: dict[_Column, int] = {}
        for later in states:
            completing, row = self._completing(later), []
            for number in range(self._columns):
                state, column = before(completing, number)
                if numbers.setdefault(state, len(states)) == len(states):
                    states.append(state)
                row.append((numbers[state], columns.setdefault(column, len(columns))))
            rows.append(row)
            if len(states) > _MAX_STATES or len(columns) > MAX_CLASSES:
                raise NeedsBacktrackingError
        return rows, [*columns, last_column]

    def _completing(self, later: frozenset[int]) -> Callable[[int], int]:
        """Give each position the classes before which it completes a match, where `later` does so after them."""

        @cache
        def classes(index: int) -> int:
            position = self._positions[index]
            if position.consumes:
                return position.classes if position.following[0] in later else 0
            found = reduce(or_, map(classes, position.following)) if position.following else self._anything
            if index in self._conditions:
                entry, negated = self._conditions[index]
                found &= ~classes(entry) if negated else classes(entry)
            return found

        return classes

    def _add(self, tree: Tree, following: int) -> int:
        if not isinstance(tree, Look):
            return super()._add(tree, following)
        entry, index = self._add(tree.item, 0), self._new([following])
        self._conditions[index] = entry, tree.negated
        return index


class _ColumnBuilder(Builder):
    """Builds the automaton whose columns are a class of character and the lookaheads that hold there."""

    def __init__(self, partition: Partition, looks: list[Look], columns: list[_Column]) -> None:
        super().__init__(partition, len(columns) - 1)
        self._classes = [number for number, _ in columns]
        # Trees are tuples, and unlike ones may be equal, so a lookahead is known by its identity.
        self._holding = {
            id(look): sum(holds[index] << at for at, (_, holds) in enumerate(columns))
            for index, look in enumerate(looks)
        }

    def _next_classes(self, tree: Tree) -> int:
        if isinstance(tree, Chars):
            members = self._partition.members[tree.chars]
            return sum(1 << at for at, number in enumerate(self._classes) if number in members)
        return self._holding[id(tree)] if id(tree) in self._holding else super()._next_classes(tree)


def _without_lookbehind(tree: Tree, before: CharSet | None) -> Tree:
    r"""Settle each lookbehind by what the pattern has just matched, as in `\d\b`. `before` holds that character."""
    if isinstance(tree, Backreference):
        raise NeedsBacktrackingError
    if isinstance(tree, Chars):
        return tree
    if isinstance(tree, Concat):
        items = []
        for item in tree.items:
            items.append(_without_lookbehind(item, before))
            before = _last_character(item, before)
        return Concat(tuple(items))
    if isinstance(tree, Either):
        return Either(tuple(_without_lookbehind(item, before) for item in tree.items))
    if isinstance(tree, Repeat):
        return tree._replace(item=_without_lookbehind(tree.item, _union(before, _last_character(tree.item, before))))
    if not (isinstance(tree, Look) and tree.behind):
        return tree._replace(item=_without_lookbehind(tree.item, before))
    if before is None or not isinstance(tree.item, Chars) or (before & tree.item.chars and before - tree.item.chars):
        raise NeedsBacktrackingError
    return Concat(()) if bool(before & tree.item.chars) != tree.negated else Chars(NOTHING)


def _last_character(tree: Tree, before: CharSet | None) -> CharSet | None:
    """Return what the latest character may be once the tree has matched, or None if there may be none."""
    if isinstance(tree, Chars):
        return tree.chars
    if isinstance(tree, Backreference):
        return None
    if isinstance(tree, Look):
        return before
    if isinstance(tree, Concat):
        return reduce(lambda last, item: _last_character(item, last), tree.items, before)
    if isinstance(tree, Either):
        return reduce(_union, (_last_character(item, before) for item in tree.items))
    last = _last_character(tree.item, before)
    return _union(before, last) if isinstance(tree, Repeat) and not tree.least else last


def _union(left: CharSet | None, right: CharSet | None) -> CharSet | None:
    return None if left is None or right is None else left | right
