"""How many tokens a corpus would take if BPE had stopped sooner, from one vocabulary's merge order.

Merges are applied in order of rank, so a smaller vocabulary gives the same tokens with the later merges undone.
Each use of a merge that is undone costs one more token.
"""

from collections import Counter
from collections.abc import Sequence

from tokcli.models.bpe import Bpe
from tokcli.pipeline.pipeline import Pipeline

_USUAL_SIZES = (500, 1000, 2000, 4000, 8000, 16_000, 24_000, 32_000, 48_000, 64_000, 96_000, 128_000, 200_000)
_LEAST_POINTS = 6


class Sweep:
    """Works out the tokens that a text takes at smaller sizes of one BPE vocabulary."""

    def __init__(self, pipeline: Pipeline) -> None:
        model = pipeline.model
        assert isinstance(model, Bpe)
        ways = Counter(model.merge_ids[2::3])
        used = {id_: model.last_merge(model.tokens[id_]) for id_, count in ways.items() if count > 1}
        # By result, in order of rank; of a token's several merges, the one that is really used.
        self._parts = {
            result: (left, right)
            for left, right, result in model.triples()
            if used.get(result, (left, right)) == (left, right)
        }
        self._order = self._parts_first()
        # Otherwise a smaller vocabulary is one that no trainer would have given, and the counts are estimates.
        self.is_exact = self._order == list(self._parts) and not model.ignore_merges
        self.largest = len(pipeline.tokens)
        self.smallest = self.largest - len(self._order)

    def usual_sizes(self) -> list[int]:
        sizes = [size for size in _USUAL_SIZES if self.smallest < size < self.largest]
        if len(sizes) < _LEAST_POINTS - 1:
            span = self.largest - self.smallest
            sizes = [self.smallest + span * step // _LEAST_POINTS for step in range(1, _LEAST_POINTS)]
        return sorted({*sizes, self.largest})

    def tokens(self, uses_by_id: Counter[int], sizes: Sequence[int]) -> list[int]:
        uses, totals = uses_by_id.copy(), [uses_by_id.total()]
        for result in reversed(self._order):
            for part in self._parts[result]:
                uses[part] += uses[result]
            totals.append(totals[-1] + uses[result])
        return [totals[self.largest - size] for size in sizes]

    def _parts_first(self) -> list[int]:
        """Return the merges' own order, but with no token before the tokens that it is made of."""
        order: dict[int, None] = {}
        for result in self._parts:
            waiting, seen = [result], {result}
            while waiting:
                due = [
                    part
                    for part in self._parts[waiting[-1]]
                    if part in self._parts and part not in order and part not in seen
                ]
                if due:
                    waiting.append(due[0])
                    seen.add(due[0])
                else:
                    order[waiting.pop()] = None
        return list(order)
