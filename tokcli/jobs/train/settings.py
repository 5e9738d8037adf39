"""The settings of the Trainer and of the train job. Those that clash are refused before any text is read."""

from dataclasses import KW_ONLY, dataclass, field

from tokcli.core.errors import UsageError, flag, note, stop
from tokcli.core.options import INPUT, MACHINES, SEEDS, SPECIAL, number, option, repeated, switch
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.engine.pipeline.spec import MAX_ID
from tokcli.engine.text.byte_alphabet import ALPHABET
from tokcli.jobs.settings import (
    ByPath,
    DividedSettings,
    Inputs,
    TokenizerName,
    WorkSettings,
    inputs_option,
    output_option,
)
from tokcli.storage.files import StrPath
from tokcli.training import superwords
from tokcli.training.options import ADAPTING, METHODS, RECIPE, VOCABULARY, TrainingOptions

FOR_PRUNING = ("bos_token", "eos_token", "pad_token")
_FOR_BPE = ("superwords", "superword_sample", "global_merges", "parity_window", "whole_characters")
FOR_EXTENDING = (
    *FOR_PRUNING,
    *_FOR_BPE,
    *("special_tokens", "min_frequency", "max_token_length", "character_coverage", "reserve", "script"),
)


@dataclass(frozen=True, init=False, eq=False, repr=False)
class LearningSettings(TrainingOptions, WorkSettings):
    """The settings that the command and the Trainer share."""

    vocab_size: int | None = number("Every token included. Default: 32000.", VOCABULARY, within=(1, MAX_ID))
    _: KW_ONLY
    like: "TokenizerName | None" = option("Use this tokenizer's recipe.", RECIPE, "NAME", names="tokenizer")
    extend: "TokenizerName | None" = option("Add tokens to this tokenizer.", ADAPTING, "NAME", names="tokenizer")
    add: int | None = number("How many tokens to add.", ADAPTING, within=(1, MAX_ID))
    prune: "TokenizerName | None" = option("Shrink this one to --vocab-size.", ADAPTING, "NAME", names="tokenizer")
    with_weights: bool = switch("Write the whole model, with embeddings that fit.", ADAPTING, needs=("extend", "prune"))
    dictionary_for: "TokenizerName | None" = option(
        "Number this one's tokens by their counts.", ADAPTING, "NAME", names="tokenizer"
    )
    chat_template: StrPath | None = option("Save this Jinja template too.", SPECIAL, "FILE", names="path")
    seed: int = number("For samples. Default: 0.", INPUT, default=0, within=SEEDS)
    max_words: int | None = number("Bound memory: keep only the N commonest words.", INPUT, within=(1, 1 << 32))


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class TrainerSettings(LearningSettings):
    """The keywords of the Trainer, which has a word of its own for one flag."""

    default_specials: bool = True
    no_default_specials: bool = field(init=False, default=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "no_default_specials", not self.default_specials)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class TrainSettings(LearningSettings, DividedSettings):
    """The flags of `tokcli train`."""

    inputs: Inputs = inputs_option()
    output: StrPath | None = output_option("DIR/ is what AutoTokenizer loads. Default: ./tokenizer.json.", "FILE|DIR/")
    weight: ByPath = repeated("Multiply one input's counts by W.", INPUT, "PATH=W", names="path=value")
    budget: ByPath = repeated("Sample so much of its text, as in 2GB.", INPUT, "PATH=AMOUNT", names="path=value")
    parity: ByPath = repeated(
        "Favour the language whose parallel text DEV takes the most tokens.", METHODS, "PATH=DEV", names="path=path"
    )
    save_counts: StrPath | None = option(
        "Stop after counting; train takes FILE as its input.",
        MACHINES,
        "FILE",
        names="path",
        excludes=("with_weights",),
    )

    def require_valid(self) -> None:
        super().require_valid()
        if self.max_words is not None and (self.slice is not None or self.ray is not None):
            raise UsageError(
                f"{flag('--max-words')} drops words by their counts in the whole corpus; leave it out with "
                f"{flag('--slice')} and {flag('--ray')}"
            )
        if self.save_counts is not None and self.parity:
            raise UsageError(
                f"saved counts have no languages; save each language's own, and give those to {flag('--parity')}"
            )
        if self.save_counts is not None and self.chat_template is not None:
            raise UsageError(
                f"{flag('--save-counts')} writes no tokenizer; give {flag('--chat-template')} when you train on the "
                "counts"
            )
        if self.dictionary_for is not None and (self.parity or self.chat_template is not None):
            raise UsageError(
                f"{flag('--dictionary-for')} does not go with {flag('--parity')} or {flag('--chat-template')}; leave "
                "them out"
            )
        if self.save_counts is not None and self.output is not None:
            raise UsageError(f"{flag('--save-counts')} writes no tokenizer; leave out {flag('-o')}")


def check_method(
    options: TrainingOptions, pipeline: Pipeline, *, is_bpe: bool, extends: bool, learns_superwords: bool
) -> None:
    if not is_bpe:
        options.refuse(_FOR_BPE, "to this model, only to BPE; leave it out")
    if not pipeline.is_byte_level:
        options.refuse(["whole_characters"], "to a model on characters, whose tokens are whole ones; leave it out")
    if not extends:
        options.refuse(["script"], f"to a new vocabulary, only with {flag('--extend')}; leave it out")
    if learns_superwords:
        superwords.check_superwords(pipeline, is_new=not extends)
        if options.script and not superwords.spans_words(pipeline):
            stop(
                f"{flag('--superwords')} replaces the split, which changes some ids of every script, whatever "
                f"{flag('--script')} says; leave out one of the two",
                UsageError,
            )
    elif options.superwords is None:
        options.refuse(["superword_sample"], f"without {flag('--superwords')}; add that, or leave it out")
        if extends and superwords.count_superwords(pipeline):
            note(
                f"The new tokens stay within words; {flag('--superwords')} N lets the last N span spaces, as old ones "
                "do"
            )


def check_room(options: TrainingOptions, pipeline: Pipeline, size: int, *, extends: bool) -> None:
    """Refuse more superwords and placeholders than a vocabulary of this size has room for."""
    later = (options.superwords or 0) + (options.reserve or 0)
    first = pipeline.vocab_size + len(ALPHABET) * (pipeline.is_byte_level and not extends)
    if later and size - later < first + (not (extends or pipeline.is_byte_level)):
        flags = " and ".join(flag(f"--{name}") for name in ("superwords", "reserve") if getattr(options, name))
        raise UsageError(
            f"a vocabulary of {size:,} has room for {max(size - first, 0):,} new tokens, and not for the {later:,} "
            f"of {flags}; ask for fewer of those, or for a larger vocabulary"
        )
