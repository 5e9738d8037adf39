"""The task that encodes plain documents."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

from tokcli.corpus.blocks import ParsedBlock
from tokcli.corpus.framing import FindBoundary, no_boundary
from tokcli.corpus.losses import DROPPED, Location
from tokcli.corpus.totals import Totals
from tokcli.errors import InputError
from tokcli.kernels.blocks import Documents, pack, unpack
from tokcli.kernels.rows import Rows, RowTemplate, apply_template, find_id, keep_empty
from tokcli.models.dropout import Dropout
from tokcli.pipeline.pipeline import Pipeline
from tokcli.runtime.encoder import Encoded, UnencodableError
from tokcli.tasks.columns import PLAIN_ROWS, SPELLED, UNKNOWN, Columns, ColumnTask, RowOptions, safe_boundaries
from tokcli.tasks.lengths import Arrangement, Overhang
from tokcli.tasks.special_text import MARK, MarkedEncoder, MarkedPlan, without_marks

Result = TypeVar("Result")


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
        marked: frozenset[str] = frozenset(),
    ) -> None:
        """With `keeps_empty`, a document with no ids gets no EOS either, as in Megatron."""
        super().__init__(pipeline, template, dropout, rows)
        self.holds_gil, self.marked = not self.plan.is_compiled, marked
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
        marked = MarkedEncoder(self._marked_plan, self.dropout) if self.marked else None

        def encode(block: ParsedBlock) -> Columns:
            if not (marked and MARK.encode() in block.documents.data):
                return self._columns(block, encode_block(encoder.encode, block))
            bare = block._replace(documents=without_marks(block.documents))
            return self._columns(bare, encode_block(marked.encode, block))

        return encode

    @cached_property
    def _marked_plan(self) -> MarkedPlan:
        return MarkedPlan(self.pipeline, self.marked, for_dropout=self.dropout is not None)

    def finish_rows(self, rows: Rows, totals: Totals, locate: Callable[[int], Location]) -> Columns:
        """Make rows of whole documents' ids. Only the losses in `totals` are brought up to date."""
        labels, details, kept = None, None, None
        if self.rows == PLAIN_ROWS:
            finished, cut_off = apply_template(rows, self.template)
            if cut_off:
                overhang = Overhang.of(rows, self.template)
                overhang.note_cuts(overhang.excess > 0, totals.losses, locate)
        else:
            arrangement = Arrangement(rows, self.template, self.rows.lengths, totals.losses, locate)
            finished, details, kept = arrangement.ids, self.rows.details(arrangement), arrangement.documents
            labels = arrangement.labels() if self.rows.with_labels else None
        if self.keeps_empty:
            finished = keep_empty(finished, rows, kept)
        return Columns(finished, totals, labels, details, kept, is_blank=not rows.ids)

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
        if not self.pipeline.literal_special:
            totals.losses.add(SPELLED, encoded.special_tokens, None)
        if encoded.dropped:
            place = None if DROPPED in self.located else block.locate(_first_document(block.documents, self._dropped))
            totals.losses.add(DROPPED, encoded.dropped, place)
        if self._unknown:
            id_, spelling = self._unknown
            count, first = find_id(encoded.rows, id_)
            if count and (count := count - (block.documents.data.count(spelling) if spelling else 0)) > 0:
                totals.losses.add(UNKNOWN, count, block.locate(first))
        return columns._replace(totals=totals)

    def _dropped(self, documents: Documents) -> int:
        return self.plan.new_encoder().encode(documents).dropped

    @cached_property
    def _unknown(self) -> tuple[int, bytes] | None:
        """This is the id that stands for text with no token, and the text that becomes it on purpose."""
        pipeline, id_ = self.pipeline, self.pipeline.model.unk_id
        if id_ is None or (not pipeline.base and pipeline.carries_bytes):
            return None
        token = pipeline.added.get(id_)
        return id_, token.content.encode() if token and token.content not in self.text_only_tokens else b""


def encode_block(encode: Callable[[Documents, int], Result], block: ParsedBlock) -> Result:
    try:
        return encode(block.documents, block.first_number)
    except UnencodableError as error:
        raise InputError(f"{block.locate(error.document)}: {error}") from None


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
