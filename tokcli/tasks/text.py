"""The task that encodes plain documents."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, TypeVar

from tokcli.corpus.blocks import ParsedBlock
from tokcli.corpus.framing import FindBoundary, no_boundary
from tokcli.corpus.losses import DROPPED, Location, Loss, Losses
from tokcli.corpus.totals import Totals
from tokcli.errors import InputError
from tokcli.kernels.blocks import Documents, pack, unpack
from tokcli.kernels.rows import Rows, RowTemplate, apply_template, keep_empty
from tokcli.models.dropout import Dropout
from tokcli.pipeline.pipeline import Pipeline
from tokcli.runtime.encoder import Encoded, UnencodableError
from tokcli.tasks.columns import PLAIN_ROWS, SPELLED, UNKNOWN, Columns, ColumnTask, RowOptions, safe_boundaries
from tokcli.tasks.lengths import Arrangement, Overhang

Result = TypeVar("Result")

_FEW_ROWS = 2000  # A loop over so many costs less than importing NumPy, which stops every thread.

_TWO_BOS = Loss(
    "two BOS tokens start {}, one from the text and one from the tokenizer",
    "document",
    "for text that a chat template has rendered already, add --no-add-special",
)


class TextTask(ColumnTask):
    """Encodes each document to a row of ids in the template, and notes what was lost."""

    def __init__(
        self,
        pipeline: Pipeline,
        template: RowTemplate,
        dropout: Dropout | None = None,
        rows: RowOptions = PLAIN_ROWS,
        *,
        keeps_empty: bool = False,
    ) -> None:
        """With `keeps_empty`, a document with no ids gets no EOS either, as in Megatron."""
        super().__init__(pipeline, template, dropout, rows)
        self.holds_gil = not self.plan.is_compiled
        self.keeps_empty = keeps_empty and not template.head and not template.after and template.pad is None

    @property
    def keeps_documents(self) -> bool:
        return self.rows.lengths.keeps_documents

    def boundary_finder(self, errors: str) -> FindBoundary:
        return safe_boundaries([self.plan], errors) if self.keeps_documents else no_boundary

    def described_kind(self) -> dict[str, Any]:
        return {"offsets": False}

    def new_encoder(self) -> Callable[[ParsedBlock], Columns]:
        encoder = self.plan.new_encoder(self.dropout)
        return lambda block: self._columns(block, encode_block(encoder.encode, block))

    def finish_rows(self, rows: Rows, totals: Totals, locate: Callable[[int], Location]) -> Columns:
        """Make rows of whole documents' ids. Only the losses in `totals` are brought up to date."""
        details, kept = None, None
        if self.rows == PLAIN_ROWS:
            finished, cut_off = apply_template(rows, self.template)
            if cut_off:
                overhang = Overhang.of(rows, self.template)
                overhang.note_cuts(overhang.excess > 0, totals.losses, locate)
        else:
            arrangement = Arrangement(rows, self.template, self.rows.lengths, totals.losses, locate)
            finished, details, kept = arrangement.ids, self.rows.details(arrangement), arrangement.documents
        if self.keeps_empty:
            finished = keep_empty(finished, rows, kept)
        return Columns(finished, totals, details=details, kept=kept, is_blank=not rows.ids)

    def _columns(self, block: ParsedBlock, encoded: Encoded) -> Columns:
        documents, rows = block.documents, encoded.rows
        if not (documents.resumes or documents.continues):
            columns = self.finish_rows(rows, Totals(), block.locate)
        else:
            if self.template.max_length is None:  # Otherwise the row is cut where its parts are joined.
                template = self.template.for_part(opens=not documents.resumes, closes=not documents.continues)
                rows, _ = apply_template(rows, template)
            columns = Columns(rows, Totals(), is_blank=not encoded.rows.ids)
        return self._counted(columns, block, encoded)

    def _counted(self, columns: Columns, block: ParsedBlock, encoded: Encoded) -> Columns:
        totals = Totals.of(block, columns.ids.ends, columns.kept)
        totals.losses.update(columns.totals.losses)
        if encoded.special_tokens or encoded.dropped or encoded.unknown:
            self._note_losses(totals.losses, block, encoded)
        return columns._replace(totals=totals)

    def _note_losses(self, losses: Losses, block: ParsedBlock, encoded: Encoded) -> None:
        def note(loss: Loss, count: int, find_first: Callable[[], int]) -> None:
            losses.add(loss, count, None if not count or loss in self.located else block.locate(find_first()))

        def first_with(count_in: Callable[[Documents], int]) -> Callable[[], int]:
            return lambda: _first_document(block.documents, count_in)

        def again(documents: Documents) -> Encoded:
            return self.plan.new_encoder(self.dropout).encode(documents, block.first_number)

        def spelled(documents: Documents, found: Encoded) -> int:
            return found.special_tokens and found.special_tokens - self._expected_specials(documents, found.rows)

        note(DROPPED, encoded.dropped, first_with(lambda some: again(some).dropped))
        note(UNKNOWN, encoded.unknown, first_with(lambda some: again(some).unknown))
        note(SPELLED, spelled(block.documents, encoded), first_with(lambda some: spelled(some, again(some))))
        if encoded.special_tokens and not block.documents.resumes and (repeated := self._repeated_bos()) is not None:
            count = _count_at_edge(encoded.rows, repeated, 0)
            note(_TWO_BOS, count, first_with(lambda some: _count_at_edge(again(some).rows, repeated, 0)))

    def _repeated_bos(self) -> int | None:
        bos = self.pipeline.role_id("bos")
        return bos if self.template.before[:1] == [bos] else None

    def _expected_specials(self, documents: Documents, rows: Rows) -> int:
        """Count the BOS and EOS tokens at the rows' own ends, where the template has a place for one."""
        template, special_ids = self.template, self.pipeline.special_ids
        bos = None if documents.resumes else self._repeated_bos() if template.before else template.bos
        eos = None if documents.continues or template.after else template.eos
        count = sum(_count_at_edge(rows, id_, edge) for id_, edge in ((bos, 0), (eos, -1)) if id_ in special_ids)
        return count - (_count_at_edge(rows, bos, 0, only_alone=True) if bos == eos and count else 0)


def encode_block(encode: Callable[[Documents, int], Result], block: ParsedBlock) -> Result:
    try:
        return encode(block.documents, block.first_number)
    except UnencodableError as error:
        raise InputError(f"{block.locate(error.document)}: {error}") from None


def _count_at_edge(rows: Rows, id_: int | None, edge: int, *, only_alone: bool = False) -> int:
    """Count the rows whose first id (edge 0) or last id (edge -1) is this one."""
    longest = 1 if only_alone else rows.total
    if len(unpack(rows.ends)) <= _FEW_ROWS:
        ids, spans = unpack(rows.ids), pairwise((0, *unpack(rows.ends)))
        return sum(ids[end - 1 if edge else start] == id_ for start, end in spans if 0 < end - start <= longest)
    import numpy as np

    ends = np.frombuffer(rows.ends, np.uint32).astype(np.int64)
    lengths = np.diff(ends, prepend=0)
    places = (ends - 1 if edge else ends - lengths)[(lengths > 0) & (lengths <= longest)]
    return int((np.frombuffer(rows.ids, np.uint32)[places] == id_).sum())


def _first_document(documents: Documents, count_in: Callable[[Documents], int]) -> int:
    """The kernels count for a whole block, so the first document with a loss is found by halving."""
    ends, low, high = unpack(documents.ends), 0, documents.size - 1
    while low < high:
        middle = min((low + high) // 2, 2 * low + 1)  # a frequent loss is found near the start
        start = ends[low - 1] if low else 0
        some = Documents(documents.data[start : ends[middle]], pack(end - start for end in ends[low : middle + 1]))
        is_among = count_in(some._replace(terminator_size=documents.terminator_size))
        low, high = (low, middle) if is_among else (middle + 1, high)
    return low
