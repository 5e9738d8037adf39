"""An automaton as two machines that find its matches without ever backing up, for src/stages/scanner.hpp.

The first reads the text backwards, and so knows at each character which attempts can still end in a match. The
second reads those findings forwards, and ends a match as soon as its attempt has nothing more to gain.
"""

import sys
from collections.abc import Collection
from itertools import product
from typing import TYPE_CHECKING

from tokcli.kernels.backend import native
from tokcli.pipeline.steps import GAP, MATCH
from tokcli.text.automaton import DEAD, START, Automaton
from tokcli.text.charset import CharSet

if TYPE_CHECKING:
    from tokcli.text.lookahead import LookaheadAutomaton

_MAX_CLASSES, _MAX_BACKWARD_STATES = 127, 256
_CUT = 128  # added to a forward state where a part begins
# The forward states are 0 at the start, and else the automaton's plus one, so 1 is a gap.

# At one byte: a bit for each state that can still reach a match, and where each state goes if that is worthwhile.
# Inside a character nothing moves, which is None. Last comes the state of the machine that settles long lookaheads.
_Outlook = tuple[int, tuple[int, ...] | None, int]
_Table = list[bytes]  # by state, then by symbol


def scanner(
    automaton: "Automaton | LookaheadAutomaton | None", joined: Collection[tuple[bool, bool]] = ()
) -> "native.Scanner | None":
    """`joined` has the kinds of neighbours that make one part. None says that no scanner can run the pattern."""
    if automaton is None:
        return None
    partition = automaton.partition
    if found := _backward(automaton):
        outlooks, backward = found
        forward = _forward(outlooks, len(automaton.moves), {(GAP, GAP), *joined})
        return native.TwoWayScanner(partition.starts, partition.classes, backward, forward)
    return plain_scanner(automaton, joined) if isinstance(automaton, Automaton) else None


def run_scanner(runs: list[tuple[CharSet, bool]]) -> "native.Scanner | None":
    """In the kernel, class 0 matches nothing, class 1 matches a character at a time, and the others match runs."""
    if len(runs) > _MAX_CLASSES:
        return None
    classes = {0: 0} | {end: 0 for chars, _ in runs for end in chars.edges[1::2] if end <= sys.maxunicode}
    for number, (chars, is_run) in enumerate(runs, 2):
        classes |= dict.fromkeys(chars.edges[::2], number if is_run else 1)
    starts = sorted(classes)
    return native.RunScanner(starts, [classes[start] for start in starts])


def plain_scanner(automaton: Automaton, joined: Collection[tuple[bool, bool]] = ()) -> "native.PlainScanner":
    moves = [move.state * 2 + move.accepts for row in automaton.moves for move in row]
    is_joined = [pair in joined for pair in product((MATCH, GAP), repeat=2)]
    return native.PlainScanner(automaton.partition.starts, automaton.partition.classes, moves, is_joined)


def _backward(automaton: "Automaton | LookaheadAutomaton") -> tuple[list[_Outlook], _Table] | None:
    """Its symbols are the classes, and then one for the inside of a character. None if a byte cannot hold a state."""
    if automaton.partition.size > _MAX_CLASSES or len(automaton.moves) >= _CUT:
        return None
    *columns, at_end = (
        ([move.state for move in moves], sum(move.accepts << state for state, move in enumerate(moves)))
        for moves in zip(*automaton.moves, strict=True)
    )
    steps = [[(0, at) for at in range(len(columns))]] if isinstance(automaton, Automaton) else automaton.backward
    outlooks: list[_Outlook] = [(at_end[1], None, 0)]
    numbers = {outlooks[0]: 0}
    rows: dict[tuple[int, int], list[int]] = {}
    for hopeful, _, ahead in outlooks:
        if (hopeful, ahead) in rows:
            continue
        row: list[_Outlook] = [(*_before(hopeful, *columns[at]), state) for state, at in steps[ahead]]
        row.append((hopeful, None, ahead))
        for outlook in row:
            if numbers.setdefault(outlook, len(outlooks)) == len(outlooks):
                outlooks.append(outlook)
        if len(outlooks) > _MAX_BACKWARD_STATES:
            return None
        rows[hopeful, ahead] = [numbers[outlook] for outlook in row]
    return outlooks, [bytes(rows[hopeful, ahead]) for hopeful, _, ahead in outlooks]


def _before(hopeful: int, targets: list[int], accepting: int) -> tuple[int, tuple[int, ...]]:
    worthwhile = tuple([target if hopeful >> target & 1 else DEAD for target in targets])
    return accepting | sum([1 << state for state, target in enumerate(worthwhile) if target]), worthwhile


def _forward(outlooks: list[_Outlook], states: int, joined: set[tuple[bool, bool]]) -> _Table:
    """Its symbols are the backward machine's states. A state with `_CUT` added moves as it does without."""
    columns = []
    for _, targets, _ in outlooks:
        if targets is None:
            columns.append(list(range(states + 1)))
            continue
        begun, kind = targets[START] + 1, MATCH if targets[START] else GAP
        after_gap, after_match = (begun + _CUT * ((left, kind) not in joined) for left in (GAP, MATCH))
        columns.append([begun, after_gap, *(target + 1 if target else after_match for target in targets[1:])])
    return list(map(bytes, zip(*columns, strict=True)))
