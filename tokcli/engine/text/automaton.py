r"""A pattern as a deterministic automaton over character classes.

A state is a list of pattern positions in order of priority, so the first alternative wins as it does
in a backtracking engine. One character of lookahead is settled by the class that comes next.

Some patterns look far ahead, as those do that group digits from the right. A first machine reads the text backwards,
and so knows at each character which lookaheads hold there. The pattern's own automaton then reads that knowledge along
with the character's class. Both take linear time, where backtracking reads a run of n digits n / 3 times over for
`\d{1,3}(?=(?:\d{3})*(?!\d))`.
"""

from collections.abc import Callable, Iterator
from functools import cache, reduce
from operator import or_
from typing import NamedTuple

from tokcli.engine.text.pattern_tree import (
    Atomic,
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
from tokcli.engine.text.unicode import NOTHING, CharSet, Partition

DEAD, START = 0, 1

_MAX_CLASSES = 255
_MAX_STATES = 1000
_MAX_POSITIONS = 5000
_MAX_WORK = 3_000_000  # choices weighed, which is about a second
_MAX_BACKWARD_POSITIONS = 200
_MAX_BACKWARD_STATES = 256


class _Move(NamedTuple):
    """What the automaton does on one class of character in one state."""

    state: int
    accepts: bool  # a match ends just before the character that makes this move


class Automaton(NamedTuple):
    """A table of moves that finds a pattern's matches without backtracking."""

    partition: Partition
    moves: list[list[_Move]]  # by state, then by class; the last column is the end of the text
    arrivals: list[frozenset[int]]  # Each class has the live states that it leads to.

    def move(self, state: int, char: str) -> _Move:
        return self.moves[state][self.partition[ord(char)]]

    def spans(self, text: str, start: int) -> Iterator[tuple[int, int]]:
        columns = [*map(ord, text[start:].translate(self.partition)), self.partition.size]
        return _matches_in(self.moves, columns, start)

    def states_after(self, char: str) -> frozenset[int]:
        """Tell where an attempt that has just taken `char` can be, whatever came before."""
        return self.arrivals[self.partition[ord(char)]]


def _matches_in(moves: list[list[_Move]], columns: list[int], offset: int) -> Iterator[tuple[int, int]]:
    """Yield the matches in a text, given its columns. An attempt that meets an earlier one's trail fails too."""
    trail = [DEAD] * (len(columns) + 1)
    start = 0
    while start < len(columns) - 1:
        state, at, end = START, start, start
        while state != DEAD:
            state, accepts = moves[state][columns[at]]
            end, at = at if accepts else end, at + 1
            state, trail[at] = DEAD if trail[at] == state else state, state or trail[at]
        if end > start:
            yield offset + start, offset + end
        start = max(end, start + 1)


class _NeedsBacktrackingError(Exception):
    """The pattern has a feature or a size that no automaton can run."""


class _Position(NamedTuple):
    """One state of the nondeterministic automaton that a pattern is first turned into."""

    classes: int  # a bit for each class that may come next
    consumes: bool
    following: list[int]  # in order of priority; empty where the pattern has matched


def compile_automaton(tree: Tree, partition: Partition) -> Automaton | None:
    """Return None where the pattern looks behind or far ahead, refers back, may match nothing, or is very large."""
    if partition.size > _MAX_CLASSES or can_be_empty(tree):
        return None
    try:
        moves = _Builder(partition, partition.size).determinize(tree)
    except _NeedsBacktrackingError:
        return None
    arrivals = [frozenset(move.state for move in column) - {DEAD} for column in zip(*moves, strict=True)]
    return Automaton(partition, moves, arrivals)


class _Builder:
    """Turns the tree of a pattern into an automaton, by the subset construction."""

    def __init__(self, partition: Partition, columns: int) -> None:
        """The automaton has so many columns, and then one for the end of the text. Here each is a class."""
        self._partition = partition
        self._columns = columns
        self._anything = (2 << columns) - 1
        self._positions = [_Position(self._anything, False, [])]

    def determinize(self, tree: Tree) -> list[list[_Move]]:
        states: list[tuple[int, ...]] = [(), (self._add(tree, 0),)]
        numbers = {state: number for number, state in enumerate(states)}
        moves, work = [], 0
        for state in states:
            choices = self._choices(state)
            work += len(choices) * self._columns + len(self._positions)
            row = []
            for column in range(self._columns + 1):
                targets, accepts = _targets(choices, column)
                if targets not in numbers:
                    numbers[targets] = len(states)
                    states.append(targets)
                row.append(_Move(numbers[targets], accepts))
            moves.append(row)
            if len(states) > _MAX_STATES or work > _MAX_WORK:
                raise _NeedsBacktrackingError
        return moves

    def _choices(self, state: tuple[int, ...]) -> list[tuple[int, int | None]]:
        """Return the classes that allow each move, and its target or None for a match, in order of priority."""
        choices: list[tuple[int, int | None]] = []
        seen: dict[int, int] = {}
        stack = [(index, self._anything) for index in reversed(state)]
        while stack:
            index, classes = stack.pop()
            position = self._positions[index]
            classes &= position.classes & ~seen.get(index, 0)
            if not classes:
                continue
            seen[index] = seen.get(index, 0) | classes
            if position.consumes or not position.following:
                choices.append((classes, position.following[0] if position.consumes else None))
            else:
                stack += [(following, classes) for following in reversed(position.following)]
        return choices

    def _new(self, following: list[int], classes: int | None = None, *, consumes: bool = False) -> int:
        if len(self._positions) > _MAX_POSITIONS:
            raise _NeedsBacktrackingError
        self._positions.append(_Position(self._anything if classes is None else classes, consumes, following))
        return len(self._positions) - 1

    def _add(self, tree: Tree, following: int) -> int:
        if isinstance(tree, Chars):
            return self._new([following], self._next_classes(tree), consumes=True)
        if isinstance(tree, Look):
            return self._new([following], self._next_classes(tree))
        if isinstance(tree, Either):
            return self._new([self._add(item, following) for item in tree.items])
        if isinstance(tree, Concat):
            for item in reversed(tree.items):
                following = self._add(item, following)
            return following
        if isinstance(tree, Repeat):
            return self._add_repeat(tree, following, following)
        if isinstance(tree, Atomic):
            return self._add_possessive(tree, following)
        raise _NeedsBacktrackingError

    def _add_possessive(self, tree: Atomic, following: int) -> int:
        """A possessive repeat of one class stops early only before a character outside the class."""
        repeat = tree.item
        if not (isinstance(repeat, Repeat) and isinstance(repeat.item, Chars)) or repeat.lazy:
            raise _NeedsBacktrackingError
        return self._add_repeat(repeat, following, self._add(Look(repeat.item, negated=True), following))

    def _add_repeat(self, repeat: Repeat, following: int, early_exit: int) -> int:
        def choice(again: int) -> list[int]:
            return [early_exit, again] if repeat.lazy else [again, early_exit]

        if repeat.most != 1 and can_be_empty(repeat.item):
            raise _NeedsBacktrackingError  # An empty round ends the repeat, which positions cannot tell.
        if repeat.most is None:
            following = self._new([])
            self._positions[following].following.extend(choice(self._add(repeat.item, following)))
        else:
            for _ in range(repeat.most - repeat.least):
                following = self._new(choice(self._add(repeat.item, following)))
        for _ in range(repeat.least):
            following = self._add(repeat.item, following)
        return following

    def _next_classes(self, tree: Tree) -> int:
        """Return the classes before which `tree` matches, where one character decides that."""
        if isinstance(tree, Chars):
            return sum(1 << number for number in self._partition.members[tree.chars])
        if isinstance(tree, Look) and not tree.behind:
            classes = self._next_classes(tree.item)
            return self._anything & ~classes if tree.negated else classes
        if isinstance(tree, Either):
            classes = 0
            for item in tree.items:
                classes |= self._next_classes(item)
            return classes
        raise _NeedsBacktrackingError


def _targets(choices: list[tuple[int, int | None]], column: int) -> tuple[tuple[int, ...], bool]:
    targets: dict[int, None] = {}
    for classes, target in choices:
        if classes >> column & 1:
            if target is None:
                return tuple(targets), True  # a match rules out every choice of lower priority
            targets[target] = None
    return tuple(targets), False


class LookaheadAutomaton(NamedTuple):
    """An automaton with a second table, which reads the text backwards first to settle the lookaheads."""

    partition: Partition
    moves: list[list[_Move]]  # They go by state, then by column. The last column is the end of the text.
    # The backward machine starts in state 0. By state and then by class, this gives its next state and the column.
    backward: list[list[tuple[int, int]]]

    def spans(self, text: str, start: int) -> Iterator[tuple[int, int]]:
        columns, state = [len(self.moves[0]) - 1], 0
        for number in map(ord, text[start:].translate(self.partition)[::-1]):
            state, column = self.backward[state][number]
            columns.append(column)
        columns.reverse()
        return _matches_in(self.moves, columns, start)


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
    except _NeedsBacktrackingError:
        return None


_Column = tuple[int, tuple[int, ...]]  # A column is a class, and whether each lookahead holds.


class _Lookaheads(_Builder):
    """A state of the backward machine is the set of positions from which the rest of the text completes a match."""

    def __init__(self, partition: Partition) -> None:
        super().__init__(partition, partition.size)
        self._conditions: dict[int, tuple[int, bool]] = {}  # A lookahead has a first position, and may be negated.

    def determinize_backward(self, looks: list[Look]) -> tuple[list[list[tuple[int, int]]], list[_Column]]:
        entries = [self._add(look, 0) for look in looks]
        targets = {position.following[0] for position in self._positions if position.consumes}
        if len(self._positions) > _MAX_BACKWARD_POSITIONS:
            raise _NeedsBacktrackingError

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
            if len(states) > _MAX_BACKWARD_STATES or len(columns) > _MAX_CLASSES:
                raise _NeedsBacktrackingError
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


class _ColumnBuilder(_Builder):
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
        raise _NeedsBacktrackingError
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
        raise _NeedsBacktrackingError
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
