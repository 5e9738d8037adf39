"""Rows of ids to bytes, where each id has a text: as decimals, as tokens, or decoded."""

import threading
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise

from tokcli.core.limits import LIMITS
from tokcli.engine.kernels.backend import is_native, native
from tokcli.engine.kernels.blocks import unpack
from tokcli.engine.kernels.lowering import lower_steps
from tokcli.engine.kernels.rows import Rows
from tokcli.engine.pipeline.steps import Piece, Replace, run_steps
from tokcli.engine.text.byte_alphabet import to_bytes, to_text

# An id's text, given whether it is the first of its row and whether it is the last; None if it has none.
TextOf = Callable[[int, bool, bool], bytes | None]

_MOST_IDS_A_TOKEN = 8  # A vocabulary with more is sparse, and a table of all its ids would be mostly gaps.
_USUAL_TOKENS = 1 << 17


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
        tokens: int = _USUAL_TOKENS,
        depends_on_first: bool = False,
        depends_on_last: bool = False,
    ) -> None:
        """`tokens` is the number of ids that have a text, where that is known."""
        self.is_sparse = vocab_size > max(_MOST_IDS_A_TOKEN * tokens, _USUAL_TOKENS)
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
                table, numbered = self._table_for(rows)
                return table.spell(*numbered, opening, closing, has_first, has_last)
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
                table, numbered = self._table_for(rows)
                return table.spell_through(stages, *numbered, closing, has_first, has_last)
            except native.UnknownIdError:
                raise UnknownIdError from None
        parts: list[bytes] = []
        for start, end in pairwise((0, *unpack(rows.ends))):
            data = self.spell(Rows.single(rows.ids[4 * start : 4 * end]), has_first=has_first, has_last=has_last)
            parts += (*(to_bytes(piece.text) for piece in run_steps(steps, Piece(to_text(data)))), closing)
        return b"".join(parts)

    def is_worth_compiling(self, more_ids: int) -> bool:
        self._ids_seen += more_ids
        return is_native() and self._ids_seen >= LIMITS.ids_worth_a_table

    def compiled(self) -> "native.IdFormatter":
        with self._building:
            self._native = self._native or self._table_of(range(self._vocab_size), self._text_of)
            return self._native

    def _table_for(self, rows: Rows) -> "tuple[native.IdFormatter, Rows]":
        """A sparse vocabulary gets a table of just these rows' ids, and the rows are numbered by that."""
        if not self.is_sparse:
            return self.compiled(), rows
        import numpy as np

        ids, places = np.unique(np.frombuffer(rows.ids, np.uint32), return_inverse=True)
        return self._table_of(ids.tolist(), self._remembered), Rows(places.astype(np.uint32).tobytes(), rows.ends)

    def _table_of(self, ids: Sequence[int], text_of: TextOf) -> "native.IdFormatter":
        id_formatter = native.IdFormatter(self._separator)
        for table in range(self._tables):
            first, last = bool(table & 1), bool(table & 2)
            id_formatter.add_table([text_of(id_, first, last) for id_ in ids])
        return id_formatter
