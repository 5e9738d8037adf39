"""The options of training that do not go together, which are refused before any text is read."""

from tokcli.errors import UsageError, note, stop
from tokcli.pipeline.pipeline import Pipeline
from tokcli.tasks.counting import MARKER
from tokcli.text.byte_alphabet import ALPHABET
from tokcli.training import superwords
from tokcli.training.options import TrainingOptions

_FOR_PRUNING = ("bos_token", "eos_token", "pad_token")
_FOR_BPE = ("superwords", "superword_sample", "global_merges", "parity_window", "whole_characters")
_FOR_EXTENDING = (
    *_FOR_PRUNING,
    *_FOR_BPE,
    *("special_tokens", "min_frequency", "max_token_length", "character_coverage", "reserve", "script"),
)


def check_adapting(options: TrainingOptions, *, prunes: bool) -> None:
    allowed = _FOR_PRUNING if prunes else _FOR_EXTENDING
    options.allow_only(allowed, "to an existing tokenizer, whose pipeline stays as it is; leave it out")


def check_method(
    options: TrainingOptions, pipeline: Pipeline, *, is_bpe: bool, extends: bool, learns_superwords: bool
) -> None:
    if not is_bpe:
        options.refuse(_FOR_BPE, "to this model, only to BPE; leave it out")
    if not pipeline.is_byte_level:
        options.refuse(["whole_characters"], "to a model on characters, whose tokens are whole ones; leave it out")
    if not extends:
        options.refuse(["script"], "to a new vocabulary, only with --extend; leave it out")
    if learns_superwords:
        superwords.check_superwords(pipeline, is_new=not extends)
        if options.script and not superwords.spans_words(pipeline):
            stop(
                "--superwords replaces the split, which changes some ids of every script, whatever --script says; "
                "leave out one of the two",
                UsageError,
            )
    elif options.superwords is None:
        options.refuse(["superword_sample"], "without --superwords; add that, or leave it out")
        if extends and superwords.has_superwords(pipeline):
            note("The new tokens stay within words; --superwords N lets the last N span spaces, as old ones do")


def check_template(pipeline: Pipeline, template: str) -> None:
    markers = dict.fromkeys(marker.decode() for marker in MARKER.findall(template.encode()))
    if missing := [marker for marker in markers if pipeline.token_to_id(marker) is None]:
        stop(
            f"the chat template spells {', '.join(missing)}, which would be encoded as ordinary text; "
            "name each with --special",
            UsageError,
        )


def check_room(options: TrainingOptions, pipeline: Pipeline, size: int, *, extends: bool) -> None:
    """Refuse more superwords and placeholders than a vocabulary of this size has room for."""
    later = (options.superwords or 0) + (options.reserve or 0)
    first = pipeline.vocab_size + len(ALPHABET) * (pipeline.is_byte_level and not extends)
    if later and size - later < first + (not (extends or pipeline.is_byte_level)):
        flags = " and ".join(f"--{name}" for name in ("superwords", "reserve") if getattr(options, name))
        raise UsageError(
            f"a vocabulary of {size:,} has room for {max(size - first, 0):,} new tokens, and not for the {later:,} "
            f"of {flags}; ask for fewer of those, or for a larger vocabulary"
        )
