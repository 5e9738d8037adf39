"""The flags of tokcli train."""

from collections.abc import Sequence

from tokcli.cli.options import MACHINES, option
from tokcli.cli.shared_options import Distributes, ReadsText, SetsRoles
from tokcli.pipeline.presets import PRESETS
from tokcli.training.options import DEFAULT_SUPERWORD_SAMPLE, DIGITS, MODELS, NORMAL_FORMS

_RECIPE, _VOCABULARY, _TEXT, _ADAPTING = "Recipe", "Vocabulary", "Text rules", "Adapting a tokenizer"
_METHODS = "Superwords and language parity"


class TrainOptions(Distributes, SetsRoles, ReadsText):
    """Declares the flags of `tokcli train`."""

    output: str | None = option(
        "-o",
        "--output",
        metavar="FILE|DIR/",
        help="DIR/ is what AutoTokenizer loads. Default: ./tokenizer.json.",
    )
    weight: Sequence[str] = option(
        "--weight", repeatable=True, metavar="PATH=W", group="Input", help="Multiply one input's counts by W."
    )
    budget: Sequence[str] = option(
        "--budget", repeatable=True, metavar="PATH=AMOUNT", group="Input", help="Sample so much of its text, as in 2GB."
    )
    seed: int = option("--seed", kind=int, default=0, metavar="N", group="Input", help="For samples. Default: 0.")
    max_words: int | None = option(
        "--max-words",
        kind=int,
        metavar="N",
        group="Input",
        help="Bound memory: keep only the N commonest words.",
    )
    model: str | None = option("--model", choices=MODELS, group=_RECIPE, help="Default: byte-level bpe.")
    preset: str | None = option("--preset", choices=tuple(PRESETS), group=_RECIPE, help="A well-known recipe.")
    like: str | None = option("--like", metavar="NAME", group=_RECIPE, help="Use this tokenizer's recipe.")
    vocab_size: int | None = option(
        "--vocab-size", kind=int, metavar="N", group=_VOCABULARY, help="Every token included. Default: 32000."
    )
    min_frequency: int | None = option(
        "--min-frequency",
        kind=int,
        metavar="N",
        group=_VOCABULARY,
        help="Learn nothing rarer. Default: 2; 1 in a dictionary.",
    )
    max_token_length: int | None = option(
        "--max-token-length",
        kind=int,
        metavar="N",
        group=_VOCABULARY,
        help="In characters, or bytes if byte-level.",
    )
    character_coverage: float | None = option(
        "--character-coverage",
        kind=float,
        metavar="F",
        group=_VOCABULARY,
        help="The alphabet's share of the text.",
    )
    byte_fallback: bool = option(
        "--byte-fallback", kind=bool, group=_VOCABULARY, help="Spell unknown characters as bytes."
    )
    whole_characters: bool = option(
        "--whole-characters", kind=bool, group=_VOCABULARY, help="Let no token straddle a character."
    )
    special_tokens: Sequence[str] = option(
        "--special",
        repeatable=True,
        metavar="TOKEN",
        group="Special tokens",
        help="One more, after the defaults.",
    )
    no_default_specials: bool = option(
        "--no-default-specials", kind=bool, group="Special tokens", help="Leave out the recipe's own."
    )
    specials_last: bool = option(
        "--specials-last", kind=bool, group="Special tokens", help="Put them after the learned tokens."
    )
    reserve: int | None = option(
        "--reserve", kind=int, metavar="N", group="Special tokens", help="End with N placeholders, to claim later."
    )
    chat_template: str | None = option(
        "--chat-template", metavar="FILE", group="Special tokens", help="Save this Jinja template too."
    )
    normalize: str | None = option(
        "--normalize", metavar="FORM", choices=NORMAL_FORMS, group=_TEXT, help="The Unicode normal form."
    )
    lowercase: bool = option("--lowercase", kind=bool, group=_TEXT, help="Lower-case the text.")
    pattern: str | None = option("--pattern", metavar="REGEX", group=_TEXT, help="Split into words with this.")
    split_digits: bool = option("--split-digits", kind=bool, group=_TEXT, help="Make each digit a word.")
    digits: str | None = option("--digits", choices=DIGITS, group=_TEXT, help="Group digits; 3r counts from the right.")
    lang: str | None = option("--lang", metavar="CODE", group=_TEXT, help="The language, for xlm. Default: en.")
    extend: str | None = option("--extend", metavar="NAME", group=_ADAPTING, help="Add tokens to this tokenizer.")
    add: int | None = option("--add", kind=int, metavar="N", group=_ADAPTING, help="How many tokens to add.")
    script: Sequence[str] = option(
        "--script", repeatable=True, metavar="NAME", group=_ADAPTING, help="Add only tokens of this script."
    )
    prune: str | None = option("--prune", metavar="NAME", group=_ADAPTING, help="Shrink this one to --vocab-size.")
    dictionary_for: str | None = option(
        "--dictionary-for", metavar="NAME", group=_ADAPTING, help="Number this one's tokens by their counts."
    )
    superwords: int | None = option(
        "--superwords", kind=int, metavar="N", group=_METHODS, help="Let the last N tokens span spaces."
    )
    superword_sample: str | None = option(
        "--superword-sample",
        metavar="SIZE",
        group=_METHODS,
        help=f"Learn those from so much text. Default: {DEFAULT_SUPERWORD_SAMPLE}.",
    )
    parity: Sequence[str] = option(
        "--parity",
        repeatable=True,
        metavar="PATH=DEV",
        group=_METHODS,
        help="Favour the language whose parallel text DEV takes the most tokens.",
    )
    global_merges: int | None = option(
        "--global-merges", kind=int, metavar="N", group=_METHODS, help="Choose the first N from all languages."
    )
    parity_window: int | None = option(
        "--parity-window", kind=int, metavar="N", group=_METHODS, help="Limit a language's share of N merges in a row."
    )
    save_counts: str | None = option(
        "--save-counts", metavar="FILE", group=MACHINES, help="Stop after counting; train takes FILE as its input."
    )
