"""How a corpus is cut into words for training, which may be finer than the tokenizer itself cuts."""

from tokcli.pipeline.pipeline import Pipeline
from tokcli.pipeline.stages import Stages, divide, unsplit_marker
from tokcli.pipeline.steps import Split
from tokcli.text.pattern import Pattern

# With _ for the space marker. SentencePiece's rules, roughly: letters, each digit and symbols stay apart.
_WORDS = r"_?[\p{L}\p{M}]+|\p{N}|_?[^_\s\p{L}\p{M}\p{N}]+|_+(?![^_])|_+|\s"
# Ċ spells a line end, which ends a word too. Text with no spaces would otherwise be one word.
_SPELLED_WORDS = r"_?(?:[^_Ċ]+Ċ*|Ċ+)|_+(?![^_])|_+"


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
