"""The task that gives each token's text, offsets and word id beside its id."""

from collections.abc import Callable
from functools import cached_property, partial
from io import BytesIO
from itertools import pairwise
from typing import Any

import numpy as np

from tokcli.core.errors import flag
from tokcli.core.limits import LIMITS
from tokcli.corpus.blocks import ParsedBlock
from tokcli.engine.aligner import Aligned, Aligner, AlignerPlan
from tokcli.engine.encoder import UnencodableError
from tokcli.engine.kernels.blocks import Documents, pack, unpack
from tokcli.engine.kernels.rows import STRING_END, Column, Kind, lengths_of
from tokcli.engine.models.bpe import Dropout
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.rows.fit import Rule, fit
from tokcli.rows.stages import Shape
from tokcli.rows.table import IDS, Table
from tokcli.rows.tasks import TextTask, encode_block

_COLUMNS = {"tokens": Kind.STRINGS, "offsets": Kind.SPANS, "word_ids": Kind.OPTIONAL}


class OffsetsTask(TextTask):
    """Encodes documents, and adds the columns of `--offsets`."""

    def __init__(self, pipeline: Pipeline, rule: Rule, dropout: Dropout | None = None) -> None:
        super().__init__(pipeline, rule, dropout)
        self._aligner_plan = AlignerPlan(self.plan)
        self.holds_gil = True  # Spelling the tokens is most of the work.

    @cached_property
    def shape(self) -> Shape:
        columns = self.rule.schema({IDS: Kind.INTEGERS} | _COLUMNS)
        return super().shape._replace(
            columns=columns, asked_by=(flag("--offsets", True),), has_text=True, takes_parts=False
        )

    def described_kind(self) -> dict[str, Any]:
        return {"offsets": True, "word_ids": True}

    def new_encoder(self) -> Callable[[ParsedBlock], Table]:
        return partial(self._encode, self._aligner_plan.new_aligner(self.dropout))

    def _encode(self, aligner: Aligner, block: ParsedBlock) -> Table:
        """Strings cannot be fitted, so their ids are. A token that is spelled as its text gets an id for that."""
        aligned = encode_block(partial(self._align, aligner), block)
        encoded, own_spellings, (ids, ends) = aligned.encoded, list(aligned.spellings.values()), aligned.encoded.rows
        places = ids
        if own_spellings:
            numbers = np.frombuffer(ids, np.uint32).copy()
            numbers[list(aligned.spellings)] = self.pipeline.vocab_size + np.arange(len(own_spellings))
            places = numbers.tobytes()
        table = Table.of(
            encoded.rows,
            tokens=Column(Kind.INTEGERS, places, ends),
            offsets=Column(Kind.SPANS, aligned.row_offsets(), ends),
            word_ids=Column(Kind.OPTIONAL, aligned.word_ids, ends),
        )
        del aligned, places  # A long document's columns are then freed one by one.
        table = fit(table, self.rule, block.locate, ids=(IDS, "tokens"))
        table.columns["tokens"] = self._spelled(table.columns["tokens"], own_spellings)
        return self._counted(table, block, encoded)

    def _align(self, aligner: Aligner, documents: Documents, first_number: int) -> Aligned:
        if self.dropout or lengths_of(documents.ends).max(initial=0) <= LIMITS.offsets_part * 4:
            return aligner.align(documents, first_number)
        rows: list[Aligned] = []
        try:
            for text in documents.texts():
                rows.append(self._aligner_plan.align_long(aligner, text, LIMITS.offsets_part))
        except UnencodableError as error:
            raise UnencodableError(str(error), len(rows)) from None
        return Aligned.joined(rows)

    def _spelled(self, column: Column, own_spellings: list[str]) -> Column:
        places, strings, ends = np.frombuffer(column.data, np.uint32), BytesIO(), []
        own = dict(enumerate((text.encode() + STRING_END for text in own_spellings), self.pipeline.vocab_size))
        for start, end in pairwise((0, *unpack(column.ends))):
            for some in (
                places[at : min(at + LIMITS.offsets_part, end)].tolist()
                for at in range(start, end, LIMITS.offsets_part)
            ):
                known = self._spellings
                strings.write(b"".join([known.get(place) or own.get(place, STRING_END) for place in some]))
            ends.append(strings.tell())
        return Column(Kind.STRINGS, strings.getvalue(), pack(ends))

    @cached_property
    def _spellings(self) -> dict[int, bytes]:
        return {id_: token.encode() + STRING_END for id_, token in self.pipeline.tokens.items()}
