"""The one place where the parts of a long document are put together again, as ids or as text.

Workers do all that they can on each part alone. What is left for the ordered stage is a few bytes at each joint.
"""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from tokcli.corpus import framing
from tokcli.corpus.losses import Location
from tokcli.dataset.encoded import EncodedBlock
from tokcli.errors import InputError
from tokcli.kernels.blocks import pack
from tokcli.kernels.rows import Rows

if TYPE_CHECKING:
    from tokcli.runtime.decoder import RowDecoder
    from tokcli.tasks.formatting import FormattingTask


def join_encoded(blocks: Iterable[EncodedBlock], task: "FormattingTask") -> Iterator[EncodedBlock]:
    """Yield a block for each block, such that their bytes end to end are those of whole rows."""
    row = None
    for block in blocks:
        if block.resumes or block.continues:
            row = row if row and block.resumes else _EncodedRow(task)
            block = row.add(block)
        yield block


class _EncodedRow:
    """The row of a long document, while its encoded parts are coming in."""

    def __init__(self, task: "FormattingTask") -> None:
        from tokcli.tasks.text import TextTask

        assert isinstance(task.columns, TextTask)  # no other task takes a document in parts
        self._task, self._formatting, self._formatter = task.columns, task, task.formatter
        self._has_ids = False
        self._uncut, self._cut_off, self._text_size = b"", 0, 0
        self._start: Location | None = None

    def add(self, part: EncodedBlock) -> EncodedBlock:
        if part.uncut:
            return self._cut(part, *part.uncut)
        if self._has_ids:
            return part
        if self._task.keeps_empty and part.is_blank:
            part.totals.set_tokens(0)
            return part._replace(data=b"", ends=Rows.single(b"").ends)
        self._has_ids = part.tokens > 0
        # A part starts with the separator from the ids before it, and here there are none.
        is_first = part.resumes and self._has_ids
        return part._replace(data=part.data.removeprefix(self._formatter.separator)) if is_first else part

    def _cut(self, part: EncodedBlock, ids: bytes, place: Location) -> EncodedBlock:
        """Keep more ids than the template has room for, and the last, which may be an EOS that is not to be cut."""
        from tokcli.tasks.lengths import CUT_OFF

        ids, size = self._uncut + ids, 4 * ((self._task.template.max_length or 0) + 3)
        self._uncut = ids if len(ids) <= size else ids[: size - 4] + ids[-4:]
        self._cut_off += (len(ids) - len(self._uncut)) // 4
        self._text_size += part.totals.text_bytes
        start = self._start = self._start or place
        if part.continues:
            part.totals.set_tokens(0)
            return EncodedBlock(b"", b"", part.totals)
        columns = self._task.finish_rows(Rows.single(self._uncut), part.totals, lambda row: start)
        part.totals.set_tokens(columns.ids.total)
        part.totals.losses.add(CUT_OFF, self._cut_off, start)
        text_sizes = part.text_sizes and pack([min(self._text_size, (1 << 32) - 1)])
        return self._formatting.whole_rows(columns)._replace(text_sizes=text_sizes)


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
        elif len(self._held) > framing.MAX_RECORD_BYTES:
            raise InputError(
                f"{self._name}: this tokenizer's decoder needs a row whole, and one has over "
                f"{framing.MAX_RECORD_BYTES // 4:,} ids; encode smaller documents, in a format that marks their ends"
            )
        return [*texts, self._take(is_last=True)] if is_last else texts

    def _take(self, *, is_last: bool) -> bytes:
        ids, is_first, self._held, self._is_first = bytes(self._held), self._is_first, bytearray(), False
        return ids and self._decoder.decode(Rows.single(ids), b"", has_first=is_first, has_last=is_last)
