"""Normalizations that act on each small cluster of characters alone.

The kernel holds none of their rules. It finds the clusters that may change, asks `rewrite` about each
distinct one, and remembers the answer.
"""

import unicodedata
from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import groupby, pairwise
from os.path import commonprefix
from typing import Literal

from tokcli.engine.pipeline.steps import Edit, Piece, Step
from tokcli.engine.text import unicode
from tokcli.engine.text.unicode import NOTHING, CharSet

_Form = Literal["NFC", "NFD", "NFKC", "NFKD"]


class Rewrite(Step):
    """A cluster goes on over `joiners`, and over one more character once it holds one of `leaders`.

    A cluster of one character stays as it is unless that is in `changes`.
    """

    changes: CharSet
    joiners = NOTHING
    leaders = NOTHING

    @abstractmethod
    def rewrite(self, text: str) -> str: ...

    @abstractmethod
    def track(self, piece: Piece) -> Piece:
        """Return the same as `rewrite`, keeping each character's source."""

    def apply(self, piece: Piece) -> Iterator[Piece]:
        yield self.track(piece) if piece.is_tracked else piece.with_text(self.rewrite(piece.text))

    @cached_property
    def ascii_leaders(self) -> frozenset[str]:
        """No ASCII character is a joiner, so in ASCII text without these each character is a cluster."""
        return frozenset(filter(self.leaders.__contains__, map(chr, range(128))))

    def cluster_starts(self, text: str) -> Iterator[int]:
        """Return where a cluster starts, whatever stands before the text."""
        led = bool(self.leaders)
        for index, char in enumerate(text):
            if char not in self.joiners:
                if not led:
                    yield index
                led = False
            led = led or char in self.leaders


class _Translation(dict[int, str]):
    """A table for `str.translate` that works out each character's entry when it is first met."""

    def __init__(self, changes: CharSet, replace: Callable[[str], str]) -> None:
        self._changes = changes
        self._replace = replace

    def __missing__(self, code_point: int) -> str:
        char = chr(code_point)
        result = self[code_point] = self._replace(char) if char in self._changes else char
        return result


class CharMap(Rewrite):
    """A rewrite in which each character of `changes` becomes what `replace` makes of it."""

    def __init__(self, changes: CharSet, replace: Callable[[str], str]) -> None:
        self.changes = changes
        self._translation = _Translation(changes, replace)

    def rewrite(self, text: str) -> str:
        return text.translate(self._translation)

    def edits(self, text: str, start: int, end: int) -> Iterator[Edit]:
        for index in range(start, end):
            if (result := self._translation[ord(text[index])]) != text[index]:
                yield index, index + 1, result

    def track(self, piece: Piece) -> Piece:
        return piece.edited(self.edits(piece.text, 0, len(piece.text)))


class NormalForm(Rewrite):
    """A normal form of Unicode 9, the version that HF uses."""

    def __init__(self, form: _Form) -> None:
        self._form = form
        self.changes = unicode.chars(f"{form}_changes")
        self.joiners = unicode.chars(f"{form}_joiners")
        self._alone = CharMap(self.changes, self.rewrite)

    def rewrite(self, text: str) -> str:
        if unicodedata.is_normalized(self._form, text):
            return text
        # Normalization is stable across versions, so Python's is right for all that version 9 knew.
        runs = groupby(text, unicode.chars("normalizable").__contains__)
        return "".join(
            unicodedata.normalize(self._form, "".join(run)) if known else "".join(run) for known, run in runs
        )

    def track(self, piece: Piece) -> Piece:
        if unicodedata.is_normalized(self._form, piece.text):
            return piece
        piece = self._alone.track(piece)
        return piece.edited(self._reorderings_and_compositions(piece.text))

    def _reorderings_and_compositions(self, text: str) -> Iterator[Edit]:
        for start, end in pairwise((0, *self.cluster_starts(text), len(text))):
            if end - start > 1 and (new := self.rewrite(old := text[start:end])) != old:
                head = len(commonprefix((old, new)))
                tail = len(commonprefix((old[:head:-1], new[:head:-1])))
                yield start + head, end - tail, new[head : len(new) - tail]
