"""Figures for judging a vocabulary: the ids that it wastes, its fairness to languages, and the formats that hold it.

A sweep tells how many tokens a corpus would take if BPE had stopped sooner. Merges are applied in order of rank, so a
smaller vocabulary gives the same tokens with the later merges undone. Each use of a merge that is undone costs one more
token.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from tokcli.core.errors import TokcliError, logging_warnings, spelled, stop
from tokcli.engine.kernels.blocks import is_utf8
from tokcli.engine.models.bpe import Bpe
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.engine.pipeline.spec import Json

if TYPE_CHECKING:
    from tokcli.analysis.tally import Tally
    from tokcli.analysis.vocabulary import Vocabulary

RARE_USES = 10

_USUAL_SIZES = (500, 1000, 2000, 4000, 8000, 16_000, 24_000, 32_000, 48_000, 64_000, 96_000, 128_000, 200_000)
_LEAST_POINTS = 6

_MOST_RATIO = 10  # In UTF-8, one script can take five times the bytes of another.


def waste(vocabulary: "Vocabulary", tally: "Tally | None") -> Json:
    """List learned tokens, the longest first. Special tokens and single bytes have their place in any vocabulary."""
    texts, pipeline = vocabulary.texts, vocabulary.pipeline
    learned = [id_ for id_, text in texts.items() if len(text) > 1 and id_ not in pipeline.added]
    learned.sort(key=lambda id_: (-len(texts[id_]), id_))
    kinds = {"partial": [id_ for id_ in learned if not is_utf8(texts[id_])]}
    if tally:
        uses = tally.uses_by_id()
        kinds["unused"] = [id_ for id_ in learned if not uses[id_]]
        kinds["rare"] = [id_ for id_ in learned if 0 < uses[id_] < RARE_USES]
    counts = {f"{kind}_tokens": len(ids) for kind, ids in kinds.items()}
    return counts | {kind: vocabulary.entries(ids) for kind, ids in kinds.items()}


def fairness(corpora: Sequence[Json]) -> Json:
    """The corpora are translations of one text, so a fair tokenizer gives each of them equally many tokens."""
    ranked = sorted(corpora, key=lambda corpus: corpus["tokens"])
    tokens = [corpus["tokens"] for corpus in ranked]
    spread = sum((2 * rank - len(tokens) - 1) * count for rank, count in enumerate(tokens, 1))
    return {
        "gini": spread / (len(tokens) * sum(tokens)) if any(tokens) else None,
        "worst_ratio": tokens[-1] / tokens[0] if tokens[0] else None,
        "best": ranked[0]["name"],
        "worst": ranked[-1]["name"],
    }


def conversions(pipeline: Pipeline) -> Json:
    """Try each format as `convert` would. `converts_to` says which lose nothing, and `conversion_losses` why not."""
    from tokcli.formats.registry import WRITABLE, Destination
    from tokcli.formats.saving import prove
    from tokcli.storage import files

    losses = {}
    with files.temporary_directory() as directory, logging_warnings(is_shown=False):
        for name in WRITABLE:
            try:
                proof = prove(pipeline, Destination.of(f"{directory}/", name))
                problems = [*map(spelled, (*proof.problems, *proof.notes[: bool(proof.excused)]))]
            except TokcliError as error:
                problems = [str(error).rpartition("; ")[0] or str(error)]
            if problems:
                losses[name] = problems[0]
    return {"converts_to": {name: name not in losses for name in WRITABLE}, "conversion_losses": losses}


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


def require_parallel(sizes: dict[str, int], say: Callable[[str], None] = stop) -> None:
    """`sizes` has the bytes of each text, by its name."""
    names = sorted(sizes, key=sizes.__getitem__)
    if names and sizes[names[-1]] > _MOST_RATIO * sizes[names[0]]:
        say(
            f"{names[-1]} is over {_MOST_RATIO} times as long as {names[0]}, so their tokens cannot be compared; "
            "give translations of the same text"
        )
