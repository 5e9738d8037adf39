"""Rows of ids to bytes, where each id has a text: as decimals, as tokens, or decoded."""

import threading
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise

from tokcli.kernels.backend import is_native, native
from tokcli.kernels.blocks import unpack
from tokcli.kernels.lowering import lower_steps
from tokcli.kernels.rows import Rows
from tokcli.pipeline.piece import Piece
from tokcli.pipeline.steps import Replace, run_steps
from tokcli.text.byte_alphabet import to_bytes, to_text

# An id's text, given whether it is the first of its row and whether it is the last; None if it has none.
TextOf = Callable[[int, bool, bool], bytes | None]

_WORTH_A_TABLE = 4096  # ids; for fewer, asking about each is quicker than asking about the whole vocabulary


class UnknownIdError(Exception):
    """The caller knows where the rows came from, and words the error."""


def _lower_replacements(steps: tuple[Replace, ...]) -> "list[native.Stage] | None":
    # A deletion can bring raw bytes together, which a later stage would read as one character, unlike Python.
    return lower_steps(list(steps)) if all(step.content for step in steps[:-1]) else None


class IdFormatter:
    """Spells rows of ids from a function that gives each id's text, or from a table of its results."""

    def __init__(
        self,
        text_of: TextOf,
        vocab_size: int,
        separator: str = "",
        *,
        depends_on_first: bool = False,
        depends_on_last: bool = False,
    ) -> None:
        self._text_of = text_of
        self._remembered = cache(text_of)
        self._vocab_size = vocab_size
        self._separator = separator
        self._tables = 4 if depends_on_last else 2 if depends_on_first else 1
        self._native: native.IdFormatter | None = None
        self._ids_seen = 0
        self._building = threading.Lock()
        self.lowered = cache(_lower_replacements)

    def spell(
        self,
        rows: Rows,
        opening: bytes = b"",
        closing: bytes = b"",
        *,
        has_first: bool = True,
        has_last: bool = True,
    ) -> bytes:
        """`has_first` and `has_last` are false for a part from inside a row."""
        if self.is_worth_compiling(rows.total):
            try:
                return self.compiled().spell(*rows, opening, closing, has_first, has_last)
            except native.UnknownIdError:
                raise UnknownIdError from None
        parts: list[bytes] = []
        for row in rows.lists():
            first, last = 0 if has_first else -1, len(row) - 1 if has_last else -1
            texts = [self._remembered(id_, at == first, at == last) for at, id_ in enumerate(row)]
            if None in texts:
                raise UnknownIdError
            parts += (opening, self._separator.encode().join(text or b"" for text in texts), closing)
        return b"".join(parts)

    def spell_through(
        self, steps: Sequence[Replace], rows: Rows, closing: bytes, *, has_first: bool, has_last: bool
    ) -> bytes:
        """Spell each row, and make these replacements in its text before it is closed."""
        if self.is_worth_compiling(rows.total) and (stages := self.lowered(tuple(steps))) is not None:
            try:
                return self.compiled().spell_through(stages, *rows, closing, has_first, has_last)
            except native.UnknownIdError:
                raise UnknownIdError from None
        parts: list[bytes] = []
        for start, end in pairwise((0, *unpack(rows.ends))):
            data = self.spell(Rows.single(rows.ids[4 * start : 4 * end]), has_first=has_first, has_last=has_last)
            parts += (*(to_bytes(piece.text) for piece in run_steps(steps, Piece(to_text(data)))), closing)
        return b"".join(parts)

    def is_worth_compiling(self, more_ids: int) -> bool:
        self._ids_seen += more_ids
        return is_native() and self._ids_seen >= _WORTH_A_TABLE

    def compiled(self) -> "native.IdFormatter":
        with self._building:
            if not self._native:
                id_formatter = native.IdFormatter(self._separator)
                for table in range(self._tables):
                    first, last = bool(table & 1), bool(table & 2)
                    id_formatter.add_table([self._text_of(id_, first, last) for id_ in range(self._vocab_size)])
                self._native = id_formatter
            return self._native
