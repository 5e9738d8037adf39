"""Places where a long document can be parted without changing its ids.

A few characters on each side of a candidate go through the steps. Each step keeps only what it can
vouch for whatever the wider context is, until a cut shows that it always parts words there.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice, takewhile

from tokcli.pipeline.added_tokens import FindTokens
from tokcli.pipeline.piece import Piece
from tokcli.pipeline.rewrites import Rewrite
from tokcli.pipeline.steps import GAP, MATCH, ByteLevel, Prefix, Replace, Split, Step, Strip, white_space
from tokcli.text import byte_alphabet
from tokcli.text.automaton import DEAD, START, Automaton

_CONTEXT = 24
_SEARCHED_BYTES = (1 << 8, 1 << 14)
_TRIES = 64
_UNKNOWN = ("", "")
_RAW_BYTE = re.compile("[\udc80-\udcff]")
# Sought in reversed text: a space after a word, any change between kinds of character, anywhere.
_CANDIDATES = [re.compile(kind) for kind in (r"(?<=\s)(?=\S)", r"\b|(?<=\d)(?=\D)", "")]


def find_boundary(before_cache: list[Step], data: bytes, *, errors: str) -> int:
    """A byte offset near the end of `data`, or 0 where none is known to be safe."""
    return find_common_boundary([before_cache], data, errors=errors)


def find_common_boundary(step_lists: list[list[Step]], data: bytes, *, errors: str) -> int:
    for size in _SEARCHED_BYTES:
        text = byte_alphabet.to_text(data[-size:])
        for at in _candidates(text):
            left, right = text[max(at - _CONTEXT, 3) : at], text[at : min(at + _CONTEXT, len(text) - 3)]
            will_change = errors in ("replace", "skip") and _RAW_BYTE.search(left + right)
            if not will_change and all(is_safe_boundary(before_cache, left, right) for before_cache in step_lists):
                return len(data) - len(byte_alphabet.to_bytes(text[at:]))
    return 0


def _candidates(text: str) -> Iterator[int]:
    backwards = text[::-1]
    for kind in _CANDIDATES:
        for match in islice(kind.finditer(backwards), _TRIES):
            yield len(text) - match.start()


def is_safe_boundary(before_cache: list[Step], left: str, right: str) -> bool:
    for at, step in enumerate(before_cache):
        if not (left and right):
            return False
        automaton = step.pattern.automaton if isinstance(step, Split) else None
        if isinstance(step, Split) and automaton and _always_parts(step, automaton, left[-1], right):
            # The second part is encoded as resuming a piece, which only steps that mind that can tell.
            return not any(isinstance(later, Prefix | Strip) for later in before_cache[at:])
        left, right = _carry_through(step, left, right)
    return False


def _carry_through(step: Step, left: str, right: str) -> tuple[str, str]:
    if isinstance(step, FindTokens):
        return _clear_of_tokens(step, left, right)
    if isinstance(step, Rewrite):
        starts = list(step.cluster_starts(left + right))
        if len(left) not in starts:
            return _UNKNOWN
        end = starts[-1] - len(left) if step.joiners else len(right)
        return step.rewrite(left[starts[0] :]), step.rewrite(right[:end])
    if isinstance(step, ByteLevel):
        return byte_alphabet.spell(left), byte_alphabet.spell(right)
    if isinstance(step, Prefix):
        return left, right
    if isinstance(step, Strip) and left[-1] not in white_space():
        return left.lstrip(white_space()), right.rstrip(white_space())
    if isinstance(step, Replace | Split) and (automaton := step.pattern.automaton):
        left = _unmatchable_start(automaton, left[::-1])[::-1]
        if isinstance(step, Split):
            return (left, _unmatchable_start(automaton, right)) if GAP in step.kept else _UNKNOWN
        while right and automaton.states_after(right[-1]):
            right = right[:-1]
        return left, next(step.apply(Piece(right))).text
    return _UNKNOWN


def _unmatchable_start(automaton: Automaton, text: str) -> str:
    return "".join(takewhile(lambda char: not automaton.states_after(char), text))


def _always_parts(cut: Split, automaton: Automaton, last: str, right: str) -> bool:
    states = automaton.states_after(last)
    for state in states:
        # Every attempt must end here, just as it would at the end of the text.
        if automaton.move(state, right[0]) != (DEAD, automaton.moves[state][-1].accepts):
            return False
    if automaton.move(automaton.move(START, last).state, right[0]).accepts:
        left_kinds = [MATCH]
    else:
        left_kinds = [GAP, MATCH] if states else [GAP]
    pairs = {(left, kind) for left in left_kinds for kind in _first_kinds(automaton, right)}
    if GAP not in cut.kept:
        pairs.discard((GAP, GAP))
    return not pairs & (cut.joined | {(GAP, GAP)})


def _first_kinds(automaton: Automaton, text: str) -> list[bool]:
    state = START
    for char in text:
        state, accepts = automaton.move(state, char)
        if accepts or state == DEAD:
            return [accepts]
    return [GAP, MATCH]


def _clear_of_tokens(step: FindTokens, left: str, right: str) -> tuple[str, str]:
    """The context that no added token can overlap, not even one that is partly out of sight."""
    text, boundary = left + right, len(left)
    heads, tails = _heads_and_tails(step)
    if any(text in spelling for spelling in step.tokens):
        return _UNKNOWN
    first, last = 0, len(text)
    for start in range(len(text)):
        for end in range(start + 1, len(text) + 1):
            part = text[start:end]
            if part in step.tokens or (start == 0 and part in tails) or (end == len(text) and part in heads):
                first = max(first, end) if start < boundary else first
                last = min(last, start) if end > boundary else last
            if start and part not in heads:
                break
    left, right = text[first:boundary], text[boundary:last]
    if any(token.lstrip or token.rstrip for _, token in step.tokens.values()):
        return left.lstrip(white_space()), right.rstrip(white_space())
    return left, right


@lru_cache(maxsize=8)
def _heads_and_tails(step: FindTokens) -> tuple[set[str], set[str]]:
    cuts = [(spelling, at) for spelling in step.tokens for at in range(1, len(spelling))]
    return {spelling[:at] for spelling, at in cuts}, {spelling[at:] for spelling, at in cuts}
