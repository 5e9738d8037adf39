"""The task that encodes pairs of a source and its target."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

from tokcli.corpus.blocks import ParsedBlock
from tokcli.corpus.losses import Losses
from tokcli.corpus.totals import Totals
from tokcli.kernels.blocks import Documents, pack
from tokcli.kernels.rows import Rows
from tokcli.tasks.columns import Columns, ColumnTask
from tokcli.tasks.lengths import UNFIT_PAIRS
from tokcli.tasks.text import TextTask


class PairTask(ColumnTask):
    """A pair is left out if either side is outside the lengths, since half a sentence teaches the wrong thing."""

    documents_each = 2

    def __init__(self, source: TextTask, target: TextTask, min_length: int, max_length: int | None) -> None:
        """The two sides' own templates have no maximum length, unless they are to be cut."""
        self.source, self.target, self._min_length = source, target, min_length
        self.pipeline, self.dropout, self.plan = source.pipeline, source.dropout, source.plan
        self.template = source.template._replace(max_length=max_length)
        self.located = target.located = source.located
        self.rows, self.marked = source.rows, source.marked
        self.holds_gil = source.holds_gil or target.holds_gil

    @property
    def largest_vocab_size(self) -> int:
        return max(self.source.largest_vocab_size, self.target.largest_vocab_size)

    @property
    def text_only_tokens(self) -> frozenset[str]:
        return self.source.text_only_tokens | self.target.text_only_tokens

    def described_kind(self) -> dict[str, Any]:
        from tokcli.formats.fingerprint import fingerprint

        target = fingerprint(self.target.pipeline) | self.target.described()
        target["around"]["max_length"] = self.template.max_length
        cuts = {"overflow": "cut"} if self.source.template.max_length else {}
        return {"target": target, "min_length": self._min_length, **cuts}

    def new_encoder(self) -> Callable[[ParsedBlock], Columns]:
        encoders = self.source.new_encoder(), self.target.new_encoder()

        def encode(block: ParsedBlock) -> Columns:
            texts = list(block.documents.texts())
            origins = [origin._replace(lines=origin.lines[::2], first=origin.first // 2) for origin in block.origins]
            source, target = (
                encode_side(ParsedBlock(Documents.of(texts[side::2]), origins, 0, Losses(), block.first_number // 2))
                for side, encode_side in enumerate(encoders)
            )
            fits = list(map(min, self._fits(source.ids, self.source), self._fits(target.ids, self.target)))
            kept = [index for index, fit in enumerate(fits) if fit]
            ids, labels = source.ids.select(kept), target.ids.select(kept)
            ends = pack(accumulate(map(int.__add__, ids.lengths(), labels.lengths())))
            totals = Totals.of(block, ends, [2 * index for index in kept])
            totals.losses.update(source.totals.losses)
            totals.losses.update(target.totals.losses)
            if len(kept) < len(fits):
                totals.losses.add(UNFIT_PAIRS, len(fits) - len(kept), block.locate(2 * fits.index(False)))
            return Columns(ids, totals, labels, kept=kept, token_ends=ends)

        return encode

    def _fits(self, rows: Rows, side: TextTask) -> list[bool]:
        least = self._min_length + len(side.template.head) + len(side.template.tail) if self._min_length else 0
        return [least <= length <= (self.template.max_length or length) for length in rows.lengths()]
