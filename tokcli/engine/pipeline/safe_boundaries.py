"""Places where a long document can be cut into parts without changing its ids.

A few characters on each side of a candidate go through the steps. Each step keeps only what it can vouch for whatever
the wider context is, until a split shows that it always ends a word there.

Stored batch positions count a document's parts, so what is found `as_released` must never change. That search uses only
the rules that read a pattern's plain automaton.
"""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import islice, takewhile
from typing import NamedTuple

from tokcli.engine.pipeline.added_tokens import FindTokens
from tokcli.engine.pipeline.moses import Moses
from tokcli.engine.pipeline.rewrites import Rewrite
from tokcli.engine.pipeline.steps import (
    GAP,
    MATCH,
    ByteLevel,
    Piece,
    Prefix,
    Replace,
    Span,
    Split,
    Step,
    Strip,
    white_space,
)
from tokcli.engine.text import byte_alphabet
from tokcli.engine.text.automaton import DEAD, START, Automaton
from tokcli.engine.text.pattern import Pattern

_UNKNOWN = ("", "")  # Nothing is known of either side.
_RAW_BYTE = re.compile("[\udc80-\udcff]")


class _Search(NamedTuple):
    """How hard one round of the search for a safe boundary tries."""

    size: int  # So many of the last bytes are searched.
    kinds: tuple[str, ...]  # These patterns find the candidates, in the reversed text.
    tries: int  # Each kind gives at most so many.
    context: int  # The proof sees so many characters on each side.


# The candidates are the start of a space after a word, any change between kinds of character, and any place at all.
_ANYWHERE = (r"(?<=\s)(?=\S)", r"\b|(?<=\d)(?=\D)", "")
_AS_RELEASED = (_Search(1 << 8, _ANYWHERE, 64, 24), _Search(1 << 14, _ANYWHERE, 64, 24))
# A short context is as sure as a long one, and as a rule enough. A pattern of whole lines needs some in sight.
_SEARCHES = (_Search(64, _ANYWHERE[:1], 4, 6), *_AS_RELEASED, _Search(1 << 14, (r"(?<=\n)|(?=\n)",), 32, 512))


def find_boundary(before_cache: list[Step], data: bytes, *, errors: str, as_released: bool = False) -> int:
    """Return a byte offset near the end of `data`, or 0 where none is known to be safe."""
    return find_common_boundary([before_cache], data, errors=errors, as_released=as_released)


def find_common_boundary(step_lists: list[list[Step]], data: bytes, *, errors: str, as_released: bool = False) -> int:
    for size, kinds, tries, context in _AS_RELEASED if as_released else _SEARCHES:
        text = byte_alphabet.to_text(data[-size:])
        for at in _candidates(text, kinds, tries):
            # The three outermost characters may be the bytes of one that is partly out of sight.
            left, right = text[max(at - context, 3) : at], text[at : min(at + context, len(text) - 3)]
            if errors in ("replace", "skip") and _RAW_BYTE.search(left + right):
                continue
            if all(is_safe_boundary(steps, left, right, as_released=as_released) for steps in step_lists):
                return len(data) - len(byte_alphabet.to_bytes(text[at:]))
        if not all(any(isinstance(step, Split | Moses) for step in steps) for steps in step_lists):
            break
    return 0


def _candidates(text: str, kinds: tuple[str, ...], tries: int) -> Iterator[int]:
    backwards = text[::-1]
    for kind in kinds:
        for match in islice(re.finditer(kind, backwards), tries):
            yield len(text) - match.start()


def is_safe_boundary(before_cache: list[Step], left: str, right: str, *, as_released: bool = False) -> bool:
    for at, step in enumerate(before_cache):
        if not (left and right):
            return False
        sides = _carry_through(step, left, right)
        if sides is not None and not as_released and not all(sides):
            sides = _carry_further(step, left, right)
        if sides is None:
            # The second part is encoded as resuming a piece, so these steps would treat its first word wrongly.
            return not any(isinstance(later, Prefix | Strip) for later in before_cache[at + 1 :])
        left, right = sides
    return False


def _carry_through(step: Step, left: str, right: str) -> tuple[str, str] | None:
    """Return what is known of the two sides after the step, or None if the step always ends a word between them."""
    if isinstance(step, FindTokens):
        return _clear_of_tokens(step, left, right)
    if isinstance(step, Rewrite):
        text = left + right
        if text.isascii() and step.ascii_leaders.isdisjoint(text):
            first, last = int(bool(step.leaders)), len(text) - 1
        elif len(left) in (starts := list(step.cluster_starts(text))):
            first, last = starts[0], starts[-1]
        else:
            return _UNKNOWN
        return step.rewrite(left[first:]), step.rewrite(right[: last - len(left)] if step.joiners else right)
    if isinstance(step, Split) and (automaton := step.pattern.automaton):
        if _always_parts(step, automaton, left[-1], right):
            return None
        left, right = _unmatchable_start(automaton, left[::-1])[::-1], _unmatchable_start(automaton, right)
        return (left, right) if GAP in step.kept else _UNKNOWN
    if isinstance(step, Replace) and (automaton := step.pattern.automaton):
        while right and automaton.states_after(right[-1]):
            right = right[:-1]
        return _unmatchable_start(automaton, left[::-1])[::-1], next(step.apply(Piece(right))).text
    if isinstance(step, ByteLevel):
        return byte_alphabet.spell(left), byte_alphabet.spell(right)
    if isinstance(step, Prefix):
        return left, right
    if isinstance(step, Strip) and left[-1] not in white_space():
        return left.lstrip(white_space()), right.rstrip(white_space())
    return _UNKNOWN


def _carry_further(step: Step, left: str, right: str) -> tuple[str, str] | None:
    """These are the rules that the release lacked. They cost more, and are tried where the others know nothing."""
    if isinstance(step, Split):
        return _through_split(step, left, right)
    if isinstance(step, Replace):
        return through_replace(step, left, right) or _UNKNOWN
    return None if isinstance(step, Moses) and step.always_splits(left, right) else _UNKNOWN


def _unmatchable_start(automaton: Automaton, text: str) -> str:
    return "".join(takewhile(lambda char: not automaton.states_after(char), text))


def _always_parts(split: Split, automaton: Automaton, last: str, right: str) -> bool:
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
    if GAP not in split.kept:
        pairs.discard((GAP, GAP))
    return not pairs & (split.joined | {(GAP, GAP)})


def _first_kinds(automaton: Automaton, text: str) -> list[bool]:
    state = START
    for char in text:
        state, accepts = automaton.move(state, char)
        if accepts or state == DEAD:
            return [accepts]
    return [GAP, MATCH]


class _Spellings(NamedTuple):
    """What the search needs to know about the added tokens, so that it cuts none of them."""

    heads: set[str]
    tails: set[str]
    outermost: set[str]  # Each spelling starts and ends with one of these characters.
    characters: set[str]
    strips: bool  # Some token takes in the white space beside it.


def _clear_of_tokens(step: FindTokens, left: str, right: str) -> tuple[str, str]:
    """Return the context that no added token can overlap, not even one that is partly out of sight."""
    text, boundary = left + right, len(left)
    heads, tails, outermost, characters, strips = _spellings(step)
    if characters.issuperset(text) and any(text in spelling for spelling in step.tokens):
        return _UNKNOWN
    first, last = 0, len(text)
    for start in range(0 if outermost.isdisjoint(text) else len(text)):
        for end in range(start + 1, len(text) + 1):
            part = text[start:end]
            if part in step.tokens or (start == 0 and part in tails) or (end == len(text) and part in heads):
                first = max(first, end) if start < boundary else first
                last = min(last, start) if end > boundary else last
            if start and part not in heads:
                break
    left, right = text[first:boundary], text[boundary:last]
    return (left.lstrip(white_space()), right.rstrip(white_space())) if strips else (left, right)


@lru_cache(maxsize=8)
def _spellings(step: FindTokens) -> _Spellings:
    cuts = [(spelling, at) for spelling in step.tokens for at in range(1, len(spelling))]
    return _Spellings(
        {spelling[:at] for spelling, at in cuts},
        {spelling[at:] for spelling, at in cuts},
        {spelling[at] for spelling in step.tokens for at in (0, -1)},
        set("".join(step.tokens)),
        any(token.lstrip or token.rstrip for _, token in step.tokens.values()),
    )


class _Matches(NamedTuple):
    """The matches that start between the two barriers, by their places in the two sides together."""

    start: int
    end: int
    together: list[Span]
    left: list[Span]
    right: list[Span]


def _matches(pattern: Pattern, left: str, right: str, *, resumes: bool, continues: bool) -> _Matches | None:
    """Find the matches in the two sides together and in each alone, between two barriers (see `Reach`).

    With `resumes` the right side's start is known not to be the text's, and with `continues` the left side's end.
    """
    at = len(left)
    if not (settled := pattern.reach.settled(left + right, at)):
        return None
    start, end = settled

    def before_end(spans: Iterable[Span]) -> list[Span]:
        return list(takewhile(lambda span: span[0] < end, spans))

    on_left = () if continues and pattern.matches_only_at_end else pattern.spans(left, start)
    on_right = () if resumes and pattern.matches_only_at_start else pattern.spans(right)
    shifted = ((at + first, at + last) for first, last in on_right)
    return _Matches(start, end, before_end(pattern.spans(left + right, start)), list(on_left), before_end(shifted))


def through_replace(step: Replace, left: str, right: str, *, continues: bool = False) -> tuple[str, str] | None:
    """None says that the cut may change the text."""
    found = _matches(step.pattern, left, right, resumes=True, continues=continues)
    if not found or found.together != found.left + found.right:
        return None

    def replaced(start: int, end: int, spans: list[Span]) -> str:
        # An empty match at the first barrier counts only if no other ends there, which is out of sight.
        edits = ((first - start, last - start, step.content) for first, last in spans if last > found.start)
        return Piece((left + right)[start:end]).edited(edits).text

    return replaced(found.start, len(left), found.left), replaced(len(left), found.end, found.right)


def _through_split(step: Split, left: str, right: str) -> tuple[str, str] | None:
    """None says that words always end at the cut, and are the same with it as without."""
    at = len(left)
    if not (found := _matches(step.pattern, left, right, resumes=False, continues=False)):
        return _UNKNOWN
    apart = found.left + found.right
    if [span for span in found.together if span != (at, at)] != [span for span in apart if span != (at, at)]:
        return _UNKNOWN

    def words(spans: list[Span], start: int, end: int) -> list[Span]:
        return [(first, last) for first, last in step.words(spans, start, end) if last > first]

    whole = words(found.together, found.start, found.end)
    if whole == words(found.left, found.start, at) + words(found.right, at, found.end):
        return None
    edges = [edge for span in (*found.together, *apart) for edge in span]
    if at in edges or GAP not in step.kept:
        return _UNKNOWN
    # The cut is inside a gap, which a later step may split.
    first = max((edge for edge in edges if edge < at), default=found.start)
    last = min((edge for edge in edges if edge > at), default=found.end)
    return left[first:], right[: last - at]
