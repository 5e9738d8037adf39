"""What a pattern's step does on the two sides of a cut, as far as the text at hand can prove it.

Each function takes a little text from either side. It compares the matches in the two together with those in each
alone, between two barriers (see engine/text/pattern_tree.py), and returns the text that is known after the step.
"""

from collections.abc import Iterable
from itertools import takewhile
from typing import NamedTuple

from tokcli.engine.pipeline.steps import GAP, Piece, Replace, Span, Split
from tokcli.engine.text.pattern import Pattern

UNKNOWN = ("", "")


class _Matches(NamedTuple):
    """The matches that start between the two barriers, by their places in the two sides together."""

    start: int
    end: int
    together: list[Span]
    left: list[Span]
    right: list[Span]


def _matches(pattern: Pattern, left: str, right: str, *, resumes: bool, continues: bool) -> _Matches | None:
    """With `resumes` the right side's start is known not to be the text's, and with `continues` the left side's end."""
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


def through_split(step: Split, left: str, right: str) -> tuple[str, str] | None:
    """None says that words always end at the cut, and are the same with it as without."""
    at = len(left)
    if not (found := _matches(step.pattern, left, right, resumes=False, continues=False)):
        return UNKNOWN
    apart = found.left + found.right
    if [span for span in found.together if span != (at, at)] != [span for span in apart if span != (at, at)]:
        return UNKNOWN

    def words(spans: list[Span], start: int, end: int) -> list[Span]:
        return [(first, last) for first, last in step.words(spans, start, end) if last > first]

    whole = words(found.together, found.start, found.end)
    if whole == words(found.left, found.start, at) + words(found.right, at, found.end):
        return None
    edges = [edge for span in (*found.together, *apart) for edge in span]
    if at in edges or GAP not in step.kept:
        return UNKNOWN
    # The cut is inside a gap, which a later step may split.
    first = max((edge for edge in edges if edge < at), default=found.start)
    last = min((edge for edge in edges if edge > at), default=found.end)
    return left[first:], right[: last - at]
