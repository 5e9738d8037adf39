"""An automaton as the tables that src/scanner.hpp runs.

In the fused table, the move that ends one part also begins the next, so a scan never stops at a word's
end. It also covers backing up by one character, as `\\s+(?!\\S)` does before every indented word. Anything
more is left to the plain table.
"""

from tokcli.kernels.backend import native
from tokcli.text.automaton import DEAD, START, Automaton

_ENDS_BEFORE_LAST, _ENDS_HERE = 1 << 16, 1 << 17
_MAX_STATES = 1 << 14

# An attempt's state; and, if a match ended before its last character, the state of an attempt begun there.
_State = tuple[int, int]
_STUCK, _FRESH, _IN_GAP = (DEAD, DEAD), (START, DEAD), (-1, DEAD)


def scanner(automaton: Automaton) -> "native.Scanner":
    moves = [move.state * 2 + move.accepts for row in automaton.moves for move in row]
    return native.Scanner(automaton.partition.starts, automaton.partition.classes, moves, _fuse(automaton))


def _fuse(automaton: Automaton) -> list[int]:
    moves = automaton.moves
    may_fail = [(DEAD, False) in row for row in moves]

    def begin(column: int) -> _State:
        return (moves[START][column].state, DEAD) if moves[START][column].state != DEAD else _IN_GAP

    def advance(current: _State, column: int) -> tuple[_State, int]:
        if current in (_FRESH, _IN_GAP):
            is_last = column == automaton.partition.size
            return begin(column), _ENDS_HERE * (current == _IN_GAP and (is_last or begin(column) != _IN_GAP))
        state, accepts = moves[current[0]][column]
        if state != DEAD:
            return (state, moves[START][column].state if accepts and may_fail[state] else DEAD), 0
        if accepts:
            return begin(column), _ENDS_HERE
        following, flags = advance((current[1], DEAD), column) if current[1] != DEAD else (_STUCK, 0)
        return following, 0 if following == _STUCK else flags | _ENDS_BEFORE_LAST

    states = [_STUCK, _FRESH, _IN_GAP]
    numbers = {state: number for number, state in enumerate(states)}
    columns: list[list[int]] = [[] for _ in moves[START]]
    for current in states:
        for column, entries in enumerate(columns):
            following, flags = advance(current, column)
            if following not in numbers and len(states) < _MAX_STATES:
                numbers[following] = len(states)
                states.append(following)
            entries.append(numbers[following] | flags if following in numbers else numbers[_STUCK])
    return [entry for entries in columns for entry in entries]
