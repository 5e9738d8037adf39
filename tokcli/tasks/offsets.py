"""The task that gives each token's text, offsets and word id beside its id."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokcli.corpus.blocks import ParsedBlock
from tokcli.corpus.framing import FindBoundary, no_boundary
from tokcli.corpus.totals import Totals
from tokcli.kernels.rows import RowTemplate
from tokcli.models.dropout import Dropout
from tokcli.pipeline.pipeline import Pipeline
from tokcli.runtime.aligner import Aligned, AlignerPlan
from tokcli.tasks.columns import PLAIN_ROWS, Columns, RowOptions
from tokcli.tasks.lengths import Arrangement
from tokcli.tasks.text import TextTask, encode_block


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
        return lambda block: self._with_offsets(block, encode_block(aligner.align, block))

    @cached_property
    def _spellings(self) -> NDArray[np.object_]:
        return np.array([self.pipeline.tokens.get(id_, "") for id_ in range(self.pipeline.vocab_size)], object)

    def _with_offsets(self, block: ParsedBlock, aligned: Aligned) -> Columns:
        rows, totals = aligned.encoded.rows, Totals()
        arrangement = Arrangement(rows, self.template, self.rows.lengths, totals.losses, block.locate)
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
        details |= self.rows.details(arrangement)
        finished = Columns(arrangement.ids, totals, details=details, kept=arrangement.documents)
        return self._counted(finished, block, aligned.encoded)
