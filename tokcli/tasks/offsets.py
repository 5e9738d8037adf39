"""The task that gives each token's text and offsets beside its id. It runs in Python, on whole documents."""

from collections.abc import Callable
from typing import Any

from tokcli.corpus.blocks import ParsedBlock
from tokcli.corpus.losses import Losses
from tokcli.corpus.totals import Totals
from tokcli.errors import InputError
from tokcli.kernels.rows import Rows
from tokcli.models.dropout import Dropout
from tokcli.pipeline.encoding import Entry, entries, trimmed
from tokcli.tasks.columns import CUT_OFF, DROPPED, SPELLED, Columns, ColumnTask


class OffsetsTask(ColumnTask):
    holds_gil = True

    def described_kind(self) -> dict[str, Any]:
        return {"offsets": True}

    def new_encoder(self) -> Callable[[ParsedBlock], Columns]:
        dropout = self.dropout and self.dropout.copy()

        def encode(block: ParsedBlock) -> Columns:
            losses = Losses()
            rows = [
                self._row(block, index, text, dropout, losses) for index, text in enumerate(block.documents.texts())
            ]
            ids = Rows.of([[entry.id for entry in row] for row in rows])
            details: dict[str, list[list[Any]]] = {
                "tokens": [[entry.token for entry in row] for row in rows],
                "offsets": [[entry.offsets for entry in row] for row in rows],
            }
            totals = Totals.of(block, ids.ends)
            totals.losses.update(losses)
            return Columns(ids, totals, details=details)

        return encode

    def _row(self, block: ParsedBlock, index: int, text: bytes, dropout: Dropout | None, losses: Losses) -> list[Entry]:
        pipeline, template, place = self.pipeline, self.template, block.locate(index)
        if dropout:
            dropout.begin_document(block.first_number + index)
        try:
            found, dropped = entries(pipeline, text.decode(), dropout)
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        ids = [entry.id for entry in found]
        row, cut_off = template.arrange(
            ids, trimmed(pipeline, found), lambda id_: Entry(id_, pipeline.tokens.get(id_, ""))
        )
        inner = ids[ids[:1] == [template.bos] : len(ids) - (ids[-1:] == [template.eos])]
        losses.add(SPELLED, sum(id_ in pipeline.special_ids and id_ != pipeline.model.unk_id for id_ in inner), place)
        losses.add(DROPPED, dropped, place)
        losses.add(CUT_OFF, cut_off, place)
        return row
