"""How a corpus is cut into words for training, which may be finer than the tokenizer itself cuts."""

from tokcli.kernels.blocks import Documents
from tokcli.pipeline.pipeline import Pipeline
from tokcli.pipeline.stages import Stages, divide, unsplit_marker
from tokcli.pipeline.steps import Split
from tokcli.runtime.counter import CounterPlan, WordCounter
from tokcli.text.pattern import Pattern

# With _ for the space marker. SentencePiece's rules, roughly: letters, each digit and symbols stay apart.
_WORDS = r"_?[\p{L}\p{M}]+|\p{N}|_?[^_\s\p{L}\p{M}\p{N}]+|_+(?![^_])|_+|\s"
_SPELLED_WORDS = r"_?[^_]+|_+(?![^_])|_+"
_MANY_LINES, _LEAST_LINES = 0.1, 100


def training_stages(pipeline: Pipeline, *, has_own_pattern: bool, is_extending: bool, groups_digits: bool) -> Stages:
    """Where the pipeline leaves whole lines to the model, tokens are still learned within words."""
    marker = "" if has_own_pattern else unsplit_marker(pipeline.steps)
    if not marker:
        return divide(pipeline.steps, None)
    source = _SPELLED_WORDS if pipeline.is_byte_level else _WORDS
    if groups_digits:  # The pipeline has cut them into their groups already.
        source = source.replace(r"|\p{N}|", r"|\p{N}+|")
    if is_extending:  # the old merges may take a run's last space, and then a new token cannot have it
        source = source.replace("_?", "_*+")
    source = source.replace("_", rf"\x{{{ord(marker):x}}}")
    return divide([*pipeline.steps, Split(Pattern.parse(source))], None)


def lines_hide_words(plan: CounterPlan, text: bytes) -> bool:
    """Tell whether many line ends of this text are inside words, which reading it by lines would cut in two."""
    counter = WordCounter(plan)
    counter.count(Documents.of([text]))
    hidden = sum(word.count(b"\n", 0, -1) * count for word, count in counter.table.items())
    return hidden >= max(text.count(b"\n") * _MANY_LINES, _LEAST_LINES)
