"""A stretch of a document on its way to the model, and where it came from."""

from collections.abc import Iterable
from itertools import chain

# The characters from a start to an end become this text.
Edit = tuple[int, int, str]
Span = tuple[int, int]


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
