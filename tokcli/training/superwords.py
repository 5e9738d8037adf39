"""The second stage of SuperBPE (arXiv 2503.13423), which learns tokens such as " of the".

The text is cut again, this time only around digits, runs of punctuation and spare spaces. BPE then goes on from the
merges of the first stage, on those long chunks.
"""

from dataclasses import replace

from tokcli.core.errors import UsageError, flag
from tokcli.engine.models.bpe import Bpe
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.engine.pipeline.presets import byte_level, sequence, split, stages
from tokcli.engine.pipeline.stages import spells_every_byte, unsplit_marker
from tokcli.engine.pipeline.steps import ByteLevel
from tokcli.engine.text.byte_alphabet import ALPHABET
from tokcli.training.bpe import grow
from tokcli.training.goal import Trained, TrainingGoal
from tokcli.training.recipe import DIGIT_PATTERNS, digit_groups

_AFTER_DIGITS = r"| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)"
_SPACE = ALPHABET[ord(" ")]
_MOST_WORDS = 4


def check_superwords(pipeline: Pipeline, *, is_new: bool) -> None:
    """A new model has no alphabet yet."""
    model = pipeline.model
    is_plain = isinstance(model, Bpe) and not (model.prefix or model.suffix)
    if not (is_plain and pipeline.is_byte_level and (is_new or spells_every_byte(model))):
        raise UsageError(
            f"{flag('--superwords')} needs byte-level BPE with a token for each byte, such as the default recipe"
        )
    if any(stage.get("add_prefix_space") for stage in stages(pipeline.components["pre_tokenizer"], "pretokenizers")):
        raise UsageError(
            f"{flag('--superwords')} cannot keep this tokenizer's add_prefix_space; start from one without it"
        )


def spans_words(pipeline: Pipeline) -> bool:
    """Tell whether the pipeline hands whole phrases to a byte-level model."""
    return bool(pipeline.steps and isinstance(pipeline.steps[-1], ByteLevel) and unsplit_marker(pipeline.steps))


def count_superwords(pipeline: Pipeline) -> int:
    return sum(_SPACE in token.strip(_SPACE) for token in pipeline.model.vocab) if spans_words(pipeline) else 0


def superword_share(pipeline: Pipeline) -> float:
    """Return the share of a tokenizer's merged tokens that its second stage learned: all from the first superword."""
    if not spans_words(pipeline):
        return 0
    ordered = sorted(pipeline.model.tokens.items())
    merged = [token for id_, token in ordered if len(token) > 1 and id_ not in pipeline.added]
    first = next((at for at, token in enumerate(merged) if _SPACE in token.strip(_SPACE)), len(merged))
    return (len(merged) - first) / max(len(merged), 1)


def with_superword_split(pipeline: Pipeline, digits: str | int | None) -> Pipeline:
    """Replace the word split. Digits that were single stay so, and a split that is for superwords stays as it is."""
    if spans_words(pipeline):
        return pipeline
    digits = digits or ("1" if digit_groups(pipeline) == list("1234567") else "3")
    splitters = stages(pipeline.components["pre_tokenizer"], "pretokenizers")
    spelling = next((stage for stage in splitters if stage["type"] == "ByteLevel"), byte_level())
    splitters = [split(DIGIT_PATTERNS[str(digits)] + _AFTER_DIGITS), spelling | {"use_regex": False}]
    components = pipeline.definition.components | {"pre_tokenizer": sequence("pretokenizers", splitters)}
    return Pipeline(replace(pipeline.definition, components=components, departs_from_class=True))


def learn_superwords(pipeline: Pipeline, goal: TrainingGoal) -> Trained:
    """Grow the model to the goal's size. The goal's counts are those of chunks."""
    model = pipeline.definition.model
    assert isinstance(model, Bpe)
    start = model.with_vocab(model.vocab)
    start.ignore_merges = False  # That rule is for a whole chunk, and the chunks are encoded in parts.
    goal = replace(goal, rules=(_is_superword, *goal.rules), has_chunks=True)
    frozen = {token.content for token in pipeline.added.values()} - set(ALPHABET)
    vocab, merge_ids, tokens = grow(goal, start, frozen, goal.vocab_size - pipeline.vocab_size)
    return Trained(model.with_merges(vocab, model.merge_ids + merge_ids), tokens)


def _is_superword(token: str) -> bool:
    """SuperBPE leaves out a colon before a space, since prompts end there, and tokens of more than four words."""
    return f":{_SPACE}" not in token and sum(map(bool, token.split(_SPACE))) <= _MOST_WORDS
