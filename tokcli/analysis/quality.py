"""Figures for judging a vocabulary: the ids that it wastes, its fairness to languages, and the formats that hold it."""

from collections.abc import Sequence

from tokcli.analysis.tally import Tally
from tokcli.analysis.vocabulary import Vocabulary
from tokcli.errors import TokcliError, logging_warnings
from tokcli.kernels.blocks import is_utf8
from tokcli.pipeline.pipeline import Pipeline
from tokcli.pipeline.spec import Json

RARE_USES = 10


def waste(vocabulary: Vocabulary, tally: Tally | None) -> Json:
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
                problems = [*proof.problems, *proof.notes[: bool(proof.excused)]]
            except TokcliError as error:
                problems = [str(error).rpartition("; ")[0] or str(error)]
            if problems:
                losses[name] = problems[0]
    return {"converts_to": {name: name not in losses for name in WRITABLE}, "conversion_losses": losses}
