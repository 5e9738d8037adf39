"""The task that gives each token's text, offsets and word id beside its id."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from io import BytesIO
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from tokcli.corpus.blocks import ParsedBlock
from tokcli.corpus.framing import FindBoundary, no_boundary
from tokcli.corpus.totals import Totals
from tokcli.kernels.blocks import Documents, pack, unpack
from tokcli.kernels.rows import Rows, RowTemplate
from tokcli.models.dropout import Dropout
from tokcli.pipeline.pipeline import Pipeline
from tokcli.runtime.aligner import Aligned, Aligner, AlignerPlan
from tokcli.runtime.encoder import Encoded, UnencodableError
from tokcli.tasks.columns import PLAIN_ROWS, Columns, RowOptions
from tokcli.tasks.lengths import Arrangement
from tokcli.tasks.long_rows import Pieces, Spill
from tokcli.tasks.text import TextTask, encode_block

_PART_SIZE = 1 << 17
_LONG = 4 * _PART_SIZE


class OffsetsTask(TextTask):
    """Encodes documents, and adds the columns of `--offsets`."""

    def __init__(
        self, pipeline: Pipeline, template: RowTemplate, dropout: Dropout | None = None, rows: RowOptions = PLAIN_ROWS
    ) -> None:
        super().__init__(pipeline, template, dropout, rows)
        self._aligner_plan = AlignerPlan(self.plan)
        self.holds_gil = True  # Spelling the rows as JSON is most of the work.

    def boundary_finder(self, errors: str) -> FindBoundary:
        return no_boundary

    def described_kind(self) -> dict[str, Any]:
        return {"offsets": True, "word_ids": True}

    def new_encoder(self) -> Callable[[ParsedBlock], Columns]:
        aligner = self._aligner_plan.new_aligner(self.dropout)
        may_part = self.template.max_length is None and self.rows == PLAIN_ROWS and not self.dropout

        def encode(block: ParsedBlock) -> Columns:
            if may_part and np.diff(unpack(block.documents.ends), prepend=0).max(initial=0) > _LONG:
                return encode_block(partial(self._in_parts, aligner, block), block)
            aligned, totals = encode_block(aligner.align, block), Totals()
            arrangement, details = self._arranged(aligned, self.template, block, totals)
            finished = Columns(arrangement.ids, totals, details=details, kept=arrangement.documents)
            return self._counted(finished, block, aligned.encoded)

        return encode

    @cached_property
    def _spellings(self) -> NDArray[np.object_]:
        return np.array([self.pipeline.tokens.get(id_, "") for id_ in range(self.pipeline.vocab_size)], object)

    def _in_parts(self, aligner: Aligner, block: ParsedBlock, documents: Documents, first_number: int) -> Columns:
        """Spell the columns of long documents a part at a time, into a temporary file."""
        details: dict[str, list[Pieces]] = {name: [] for name in ("input_ids", "tokens", "offsets", "word_ids")}
        spill, ids, own_ids, ends, own_ends = Spill(), BytesIO(), BytesIO(), list[int](), list[int]()
        special_tokens = dropped = 0
        for text in documents.texts():
            for cells in details.values():
                cells.append(Pieces([b"["]))
            for aligned, template in self._parts(aligner, text, len(ends)):
                arrangement, columns = self._arranged(aligned, template, block, Totals())
                columns["input_ids"] = [np.frombuffer(arrangement.ids.ids, np.uint32)]
                for name, (values,) in columns.items():
                    if len(values):
                        cell, spelled = details[name][-1], orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY)
                        cell.append(spill.keep(b"," * (len(cell) > 1) + spelled[1:-1]))
                ids.write(arrangement.ids.ids)
                own_ids.write(aligned.encoded.rows.ids)
                special_tokens, dropped = (
                    special_tokens + aligned.encoded.special_tokens,
                    dropped + aligned.encoded.dropped,
                )
            for cells in details.values():
                cells[-1].append(b"]")
            ends.append(ids.tell() // 4)
            own_ends.append(own_ids.tell() // 4)
        finished = Columns(Rows(ids.getvalue(), pack(ends)), Totals(), details=details, kept=list(range(len(ends))))
        return self._counted(
            finished, block, Encoded(Rows(own_ids.getvalue(), pack(own_ends)), special_tokens, dropped)
        )

    def _parts(self, aligner: Aligner, text: bytes, number: int) -> Iterator[tuple[Aligned, RowTemplate]]:
        """The template closes the last part that has tokens, since that one may end in an EOS of its own."""
        try:
            parts, opens = self._aligner_plan.in_parts(aligner, text, _PART_SIZE), True
            held = next(parts)
            for part in parts:
                if part.encoded.rows.ids:
                    yield held, self.template.for_part(opens=opens, closes=False)
                    held, opens = part, False
                else:
                    held = held._replace(
                        encoded=held.encoded._replace(dropped=held.encoded.dropped + part.encoded.dropped)
                    )
            yield held, self.template.for_part(opens=opens, closes=True)
        except UnencodableError as error:
            raise UnencodableError(str(error), number) from None

    def _arranged(
        self, aligned: Aligned, template: RowTemplate, block: ParsedBlock, totals: Totals
    ) -> tuple[Arrangement, dict[str, list[Any]]]:
        rows = aligned.encoded.rows
        arrangement = Arrangement(rows, template, self.rows.lengths, totals.losses, block.locate)
        tokens = self._spellings[np.frombuffer(rows.ids, np.uint32)]
        tokens[list(aligned.spellings)] = np.array(list(aligned.spellings.values()), object)
        offsets = np.frombuffer(aligned.offsets, np.uint32).reshape(-1, 2).copy()
        if aligned.first_offsets:
            ends = np.frombuffer(rows.ends, np.uint32)
            firsts = [start for start in (0, *ends.tolist()) if start < rows.total]
            offsets[firsts] = np.frombuffer(aligned.first_offsets, np.uint32).reshape(-1, 2)[firsts]
        inserted = arrangement.inserted
        columns = {
            "tokens": arrangement.column(tokens, self._spellings[inserted].tolist()).tolist(),
            "offsets": arrangement.column(offsets, [(0, 0)] * len(inserted)),
            "word_ids": arrangement.column(
                np.frombuffer(aligned.word_ids, np.uint32).astype(object), [None] * len(inserted)
            ).tolist(),
        }
        details = {name: arrangement.by_row(column) for name, column in columns.items()}
        return arrangement, details | self.rows.details(arrangement)
