"""The task that encodes pairs of a source and its target."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from tokcli.core.errors import flag
from tokcli.corpus.blocks import ParsedBlock, Totals
from tokcli.corpus.losses import Losses
from tokcli.engine.kernels.blocks import Documents
from tokcli.engine.kernels.rows import Kind, RowTemplate, ends_of, lengths_of
from tokcli.formats.fingerprint import fingerprint
from tokcli.rows.fit import NO_LABEL, UNFIT_PAIRS, Rule, fit
from tokcli.rows.stages import Shape
from tokcli.rows.table import IDS, LABELS, Table
from tokcli.rows.tasks import ColumnTask, TextTask


class PairTask(ColumnTask):
    """A pair is left out if either side is outside the lengths, since half a sentence teaches the wrong thing."""

    documents_each = 2

    def __init__(
        self, source: TextTask, target: TextTask, min_length: int, max_length: int | None, pad_id: int | None = None
    ) -> None:
        """The two sides' own templates have no maximum length, unless they are to be cut."""
        template = source.template._replace(max_length=max_length, pad=pad_id)
        super().__init__(source.pipeline, Rule(template, with_mask=pad_id is not None), source.dropout)
        self.source, self.target, self._min_length = source, target, min_length
        self.plan, self.marked, self.holds_gil = source.plan, source.marked, source.holds_gil or target.holds_gil
        self.located = target.located = source.located

    @cached_property
    def shape(self) -> Shape:
        shape = super().shape.plus(flag("--target"), {LABELS: Kind.INTEGERS})
        return shape._replace(is_one_sequence=False, keeps_documents=False, may_cut=False)

    @property
    def text_only_tokens(self) -> frozenset[str]:
        return self.source.text_only_tokens | self.target.text_only_tokens

    def described_kind(self) -> dict[str, Any]:
        target = fingerprint(self.target.pipeline) | self.target.described()
        target["around"] |= {
            "pad": None if self.template.pad is None else NO_LABEL,
            "max_length": self.template.max_length,
        }
        cuts = {"overflow": "cut"} if self.source.template.max_length else {}
        return {"target": target, "min_length": self._min_length, **cuts}

    def new_encoder(self) -> Callable[[ParsedBlock], Table]:
        encoders = self.source.new_encoder(), self.target.new_encoder()

        def encode(block: ParsedBlock) -> Table:
            texts = list(block.documents.texts())
            origins = [origin._replace(lines=origin.lines[::2], first=origin.first // 2) for origin in block.origins]
            source, target = (
                encode_side(ParsedBlock(Documents.of(texts[side::2]), origins, 0, Losses(), block.first_number // 2))
                for side, encode_side in enumerate(encoders)
            )
            fits = self._fits(source, self.source) & self._fits(target, self.target)
            kept, losses = fits.nonzero()[0], (source.totals.losses, target.totals.losses)
            source = self._padded(source.take(kept), self.rule, self.template.pad, block)
            target = self._padded(target.take(kept), Rule(self.template), NO_LABEL, block)
            ends = ends_of(lengths_of(source.ends) + lengths_of(target.ends))
            totals = Totals.of(block, ends, (2 * kept).tolist())
            for side in losses:
                totals.losses.update(side)
            if len(kept) < len(fits):
                totals.losses.add(UNFIT_PAIRS, len(fits) - len(kept), block.locate(2 * int(fits.argmin())))
            return Table(source.columns | {LABELS: target.columns[IDS]}, ends, totals, kept.tolist())

        return encode

    def _fits(self, table: Table, side: TextTask) -> Any:
        least = self._min_length + len(side.template.head) + len(side.template.tail) if self._min_length else 0
        lengths = lengths_of(table.ends)
        return (least <= lengths) & (lengths <= (self.template.max_length or lengths))

    def _padded(self, table: Table, rule: Rule, pad: int | None, block: ParsedBlock) -> Table:
        template = RowTemplate([], [], pad=pad, max_length=self.template.max_length)
        return table if self.template.pad is None else fit(table, rule._replace(template=template), block.locate)
