"""The one place where the parts of a long document are put together again, as ids or as text.

Workers do all that they can on each part alone. What is left for the ordered stage is a few bytes at each joint.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from tokcli.core.errors import InputError
from tokcli.core.limits import LIMITS
from tokcli.engine.kernels.blocks import pack
from tokcli.engine.kernels.rows import Rows
from tokcli.rows.fit import CUT_OFF, Rule, fit
from tokcli.rows.table import Table

if TYPE_CHECKING:
    from tokcli.engine.decoder import RowDecoder


def join_encoded(tables: Iterable[Table], rule: Rule, finish: Callable[[Table], Table]) -> Iterator[Table]:
    """Yield a table for each table. `finish` does for a row that is cut here what the workers do for the others."""
    row = None
    for table in tables:
        if table.is_part:
            row = row if row and table.resumes else _EncodedRow(rule, finish, table)
            table = row.add(table)
        yield table


class _EncodedRow:
    """The row of a long document, while its encoded parts are coming in."""

    def __init__(self, rule: Rule, finish: Callable[[Table], Table], first: Table) -> None:
        self._rule, self._finish, self._start, self._origins = rule, finish, first.start, first.origins
        self._is_blank = rule.keeps_empty
        self._uncut, self._cut_off, self._text_size = b"", 0, 0

    def add(self, part: Table) -> Table:
        if part.is_uncut:
            return self._cut(part)
        self._is_blank = self._is_blank and part.is_blank
        if not self._is_blank:
            return part
        part.totals.set_tokens(0)
        return part.head(0)._replace(continues=part.continues)

    def _cut(self, part: Table) -> Table:
        """Keep more ids than the template has room for, and the last, which may be an EOS that is not to be cut."""
        ids, size = self._uncut + part.rows().ids, 4 * ((self._rule.template.max_length or 0) + 3)
        self._uncut = ids if len(ids) <= size else ids[: size - 4] + ids[-4:]
        self._cut_off += (len(ids) - len(self._uncut)) // 4
        self._text_size += part.totals.text_bytes
        if part.continues:
            part.totals.set_tokens(0)
            return Table.empty(part.totals)
        start = self._start
        assert start
        table = fit(Table.of(Rows.single(self._uncut), part.totals), self._rule, lambda row: start)
        table = table._replace(origins=self._origins)
        part.totals.set_tokens(table.tokens)
        part.totals.losses.add(CUT_OFF, self._cut_off, start)
        return self._finish(table._replace(text_sizes=part.text_sizes and pack([min(self._text_size, (1 << 32) - 1)])))


class DecodedPart(NamedTuple):
    """A part of a row: the text of its middle, and the ids on both sides, whose text depends on their neighbours."""

    before: bytes
    text: bytes | None  # None if the part has no safe place to be cut at, so that all its ids are in `before`
    after: bytes

    @classmethod
    def of(cls, ids: bytes, decoder: "RowDecoder") -> "DecodedPart":
        if decoder.takes_parts and not decoder.depends_on_place:
            return cls(b"", decoder.decode(Rows.single(ids), b""), b"")
        span = decoder.inner_span(ids)
        start, stop = (4 * span[0], 4 * span[1]) if span else (len(ids), len(ids))
        decoder.check(Rows.single(ids[:start] + ids[stop:]))
        text = decoder.decode(Rows.single(ids[start:stop]), b"", has_first=False, has_last=False)
        return cls(ids[:start], text if span else None, ids[stop:])


class DecodedRow:
    """Joins the decoded parts of one row."""

    def __init__(self, decoder: "RowDecoder", name: str) -> None:
        self._decoder, self._name = decoder, name
        self._held, self._is_first = bytearray(), True

    def add(self, part: DecodedPart, *, is_last: bool) -> list[bytes]:
        """Return the text that this part completes."""
        self._held += part.before
        texts = []
        if part.text is not None:
            texts += [self._take(is_last=False), part.text]
            self._held += part.after
        elif len(self._held) > LIMITS.record:
            raise InputError(
                f"{self._name}: this tokenizer's decoder needs a row whole, and one has over "
                f"{LIMITS.record // 4:,} ids; encode smaller documents, in a format that marks their ends"
            )
        return [*texts, self._take(is_last=True)] if is_last else texts

    def _take(self, *, is_last: bool) -> bytes:
        ids, is_first, self._held, self._is_first = bytes(self._held), self._is_first, bytearray(), False
        return ids and self._decoder.decode(Rows.single(ids), b"", has_first=is_first, has_last=is_last)
