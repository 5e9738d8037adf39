"""The few operations that every normalizer and pre-tokenizer comes down to, and the pieces that they work on.

Each is the definition of a kernel stage in kernels/src/stages/stages.hpp. The rewrites are in rewrites.py,
and the search for added tokens in added_tokens.py.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain, starmap

from tokcli.engine.text import byte_alphabet, unicode
from tokcli.engine.text.pattern import Pattern

# The characters from a start to an end become this text.
Edit = tuple[int, int, str]
Span = tuple[int, int]

GAP, MATCH = False, True

# For each behaviour of a split, the neighbours that stay together, as (left, right) is a delimiter.
BEHAVIORS: dict[str, list[tuple[bool, bool]]] = {
    "Removed": [],
    "Isolated": [],
    "MergedWithPrevious": [(False, True)],
    "MergedWithNext": [(True, False)],
    "Contiguous": [(False, False), (True, True)],
}


class Piece:
    """Text, or an added token if `token_id` is set.

    `spans` gives each character's source in the document, and is None when only ids are wanted.
    `lead` counts the first characters that HF places at offset 0, which decides Metaspace's "first".
    `resumes` marks the start of a part of a long document, where no prefix is due.
    """

    __slots__ = ("lead", "resumes", "spans", "text", "token_id")

    def __init__(self, text: str, spans: list[Span] | None = None, lead: int = 0, *, resumes: bool = False) -> None:
        self.text = text
        self.spans = spans
        self.lead = lead
        self.resumes = resumes
        self.token_id: int | None = None

    @property
    def is_tracked(self) -> bool:
        return self.spans is not None or self.lead > 0

    def slice(self, start: int, end: int) -> "Piece":
        spans = self.spans and self.spans[start:end]
        lead = self.lead and max(0, min(self.lead, end) - start)
        return Piece(self.text[start:end], spans, lead, resumes=self.resumes and start == 0)

    def with_text(self, text: str) -> "Piece":
        """Return the piece with another text. This is for a piece whose sources are not tracked."""
        return Piece(text, resumes=self.resumes)

    def edited(self, edits: Iterable[Edit], *, anchor_at_end: bool = False) -> "Piece":
        """New text covers all that it replaces. HF, for `lead`, goes by position or by the last character."""
        parts: list[str] = []
        spans: list[Span] = []
        lead = done = 0
        for start, end, text in chain(edits, [(len(self.text), len(self.text), "")]):
            parts += (self.text[done:start], text)
            if done <= self.lead:
                anchors = (end - 1 if anchor_at_end else min(start + i, end - 1) for i in range(len(text)))
                lead += min(start, self.lead) - done + sum(max(at, 0) < self.lead for at in anchors)
            if self.spans is not None:
                spans += self.spans[done:start]
                spans += [self.source(start, end)] * len(text)
            done = end
        return Piece("".join(parts), None if self.spans is None else spans, lead, resumes=self.resumes)

    def source(self, start: int, end: int) -> Span:
        """Return the part of the document that these characters came from."""
        assert self.spans
        if start < end:
            return self.spans[start][0], self.spans[end - 1][1]
        return self.spans[start - 1] if start else (self.spans[0][0], self.spans[0][0])


class Step(ABC):
    """One operation of a normalizer or a pre-tokenizer, from a piece of text to pieces."""

    @abstractmethod
    def apply(self, piece: Piece) -> Iterable[Piece]: ...


def run_steps(steps: Sequence[Step], piece: Piece) -> list[Piece]:
    """Added tokens pass through untouched, and empty pieces are dropped."""
    return list(stream_steps(steps, piece))


def stream_steps(steps: Sequence[Step], piece: Piece) -> Iterable[Piece]:
    """Yield what `run_steps` returns. A long text's words, held all at once, would take some 40 times its size."""
    pieces: Iterable[Piece] = [piece] if piece.text else []
    for step in steps:
        pieces = _through(step, pieces)
    return pieces


def _through(step: Step, pieces: Iterable[Piece]) -> Iterator[Piece]:
    for piece in pieces:
        for result in (piece,) if piece.token_id is not None else step.apply(piece):
            if result.text:
                yield result


@cache
def white_space() -> str:
    return "".join(unicode.chars("white_space"))


class Split(Step):
    """Cut text into matches and the gaps between them; then join or drop some, by their kind."""

    def __init__(self, pattern: Pattern, behavior: str = "Isolated", *, invert: bool = False) -> None:
        self.pattern = pattern
        self.kept = {invert} if behavior == "Removed" else {GAP, MATCH}
        self.joined = {(left != invert, right != invert) for left, right in BEHAVIORS[behavior]}

    def apply(self, piece: Piece) -> Iterator[Piece]:
        return starmap(piece.slice, self.words(self.pattern.spans(piece.text), 0, len(piece.text)))

    def words(self, matches: Iterable[Span], start: int, stop: int) -> Iterator[Span]:
        """Yield the words of the text from `start` to `stop`, which has these matches. Some may be empty."""
        done, kind = start, None
        for end, next_kind in self._parts(matches, start, stop):
            if kind is not None and (kind, next_kind) not in self.joined:
                if kind in self.kept:
                    yield start, done
                start = done
            done, kind = end, next_kind
        if kind in self.kept:
            yield start, done

    def _parts(self, matches: Iterable[Span], done: int, stop: int) -> Iterator[tuple[int, bool]]:
        for start, end in matches:
            if start > done:
                yield start, GAP
            yield end, MATCH
            done = end
        if done < stop:
            yield stop, GAP


@dataclass(eq=False, repr=False)
class Replace(Step):
    """Put `content` in the place of each match."""

    pattern: Pattern
    content: str

    def apply(self, piece: Piece) -> Iterator[Piece]:
        if piece.resumes and self.pattern.matches_only_at_start:
            yield piece
            return
        edits = ((start, end, self.content) for start, end in self.pattern.spans(piece.text))
        yield piece.edited(edits, anchor_at_end=True)


@dataclass(eq=False, repr=False)
class Prefix(Step):
    """Put `text` before each piece, or before the document's first only."""

    text: str
    unless_before: tuple[str, ...] = ()
    only_first: bool = False

    def apply(self, piece: Piece) -> Iterator[Piece]:
        if piece.resumes or piece.text.startswith(self.unless_before) or (self.only_first and not piece.lead):
            yield piece
        elif piece.is_tracked:
            yield piece.edited([(0, 1, self.text + piece.text[0])])
        else:
            yield piece.with_text(self.text + piece.text)


@dataclass(eq=False, repr=False)
class Strip(Step):
    """Remove the white space at a piece's ends."""

    left: bool
    right: bool

    def apply(self, piece: Piece) -> Iterator[Piece]:
        text = piece.text
        start = len(text) - len(text.lstrip(white_space())) if self.left and not piece.resumes else 0
        yield piece.slice(start, len(text.rstrip(white_space())) if self.right else len(text))


class ByteLevel(Step):
    """Spells each byte of a piece as its character in the byte alphabet."""

    def apply(self, piece: Piece) -> Iterator[Piece]:
        if piece.is_tracked:
            yield piece.edited((at, at + 1, byte_alphabet.spell(char)) for at, char in enumerate(piece.text))
        else:
            yield piece.with_text(byte_alphabet.spell(piece.text))
