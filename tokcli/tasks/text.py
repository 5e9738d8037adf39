"""The task that encodes plain documents."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

from tokcli.corpus.blocks import ParsedBlock
from tokcli.corpus.losses import DROPPED
from tokcli.corpus.totals import Totals
from tokcli.errors import InputError
from tokcli.kernels.blocks import Documents, pack, unpack
from tokcli.kernels.rows import find_id
from tokcli.kernels.windows import apply_template
from tokcli.models.dropout import Dropout
from tokcli.pipeline.pipeline import Pipeline
from tokcli.rows.fit import Rule, fit
from tokcli.rows.stages import Shape
from tokcli.rows.table import Table
from tokcli.runtime.encoder import Encoded, UnencodableError
from tokcli.tasks.columns import SPELLED, UNKNOWN, ColumnTask
from tokcli.tasks.special_text import MARK, MarkedEncoder, MarkedPlan, without_marks

Result = TypeVar("Result")


class TextTask(ColumnTask):
    """Encodes each document to a row of ids in the template, and notes what was lost."""

    def __init__(
        self, pipeline: Pipeline, rule: Rule, dropout: Dropout | None = None, *, marked: frozenset[str] = frozenset()
    ) -> None:
        super().__init__(pipeline, rule, dropout)
        self.holds_gil, self.marked = not self.plan.is_compiled, marked

    @cached_property
    def shape(self) -> Shape:
        return super().shape._replace(takes_parts=self.rule.keeps_documents)

    def described_kind(self) -> dict[str, Any]:
        return {"offsets": False}

    def new_encoder(self) -> Callable[[ParsedBlock], Table]:
        encoder = self.plan.new_encoder(self.dropout)
        marked = MarkedEncoder(self._marked_plan, self.dropout) if self.marked else None

        def encode(block: ParsedBlock) -> Table:
            if not (marked and MARK.encode() in block.documents.data):
                return self._table(block, encode_block(encoder.encode, block))
            bare = block._replace(documents=without_marks(block.documents))
            return self._table(bare, encode_block(marked.encode, block))

        return encode

    @cached_property
    def _marked_plan(self) -> MarkedPlan:
        return MarkedPlan(self.pipeline, self.marked, for_dropout=self.dropout is not None)

    def _table(self, block: ParsedBlock, encoded: Encoded) -> Table:
        resumes, continues, rows = block.documents.resumes, block.documents.continues, encoded.rows
        if not (resumes or continues):
            return self._counted(fit(Table.of(rows), self.rule, block.locate), block, encoded)
        is_uncut = self.template.max_length is not None  # The row is then fitted where its parts are joined.
        part = (
            rows if is_uncut else apply_template(rows, self.template.for_part(opens=not resumes, closes=not continues))
        )
        table = Table.of(part)._replace(resumes=resumes, continues=continues, is_blank=not rows.ids, is_uncut=is_uncut)
        return self._counted(table._replace(start=block.locate(0)) if is_uncut else table, block, encoded)

    def _counted(self, table: Table, block: ParsedBlock, encoded: Encoded) -> Table:
        totals = Totals.of(block, table.ends, table.documents)
        totals.losses.update(table.totals.losses)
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
        return table._replace(totals=totals)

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
