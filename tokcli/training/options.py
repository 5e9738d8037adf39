"""What a user can ask of training, and which of it can go together."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from tokcli.core.errors import UsageError, flag, quote
from tokcli.core.options import SPECIAL, Roles, amount, declared, number, option, repeated, switch
from tokcli.engine.pipeline.presets import DEFAULTS, PRESETS
from tokcli.engine.pipeline.spec import MAX_ID

MODELS = tuple(DEFAULTS)
DEFAULT_SUPERWORD_SAMPLE = "256MB"
DEFAULT_VOCAB_SIZE = 32000
DEFAULT_MIN_FREQUENCY = 2
RECIPE, VOCABULARY, ADAPTING = "Recipe", "Vocabulary", "Adapting a tokenizer"
METHODS, _TEXT = "Superwords and language parity", "Text rules"


@dataclass(frozen=True, init=False, eq=False, repr=False)
class TrainingOptions(Roles):
    """None, False or () leaves a setting to the preset. Saved counts and training.json hold these by their names."""

    model: str | None = option("Default: byte-level bpe.", RECIPE, choices=MODELS)
    _: KW_ONLY
    preset: str | None = option("A well-known recipe.", RECIPE, choices=PRESETS)
    min_frequency: int | None = number(
        "Learn nothing rarer. Default: 2; 1 in a dictionary.", VOCABULARY, within=(0, 1 << 40)
    )
    special_tokens: Iterable[str] = repeated("One more, after the defaults.", SPECIAL, "TOKEN", flags=("--special",))
    no_default_specials: bool = switch("Leave out the recipe's own.", SPECIAL)
    normalize: str | None = option(
        "The Unicode normal form.", _TEXT, "FORM", choices=("none", "nfc", "nfd", "nfkc", "nfkd")
    )
    lowercase: bool = switch("Lower-case the text.", _TEXT)
    pattern: str | None = option("Split into words with this.", _TEXT, "REGEX")
    split_digits: bool = switch("Make each digit a word.", _TEXT)
    byte_fallback: bool = switch("Spell unknown characters as bytes.", VOCABULARY)
    max_token_length: int | None = number("In characters, or bytes if byte-level.", VOCABULARY, within=(1, 1 << 30))
    character_coverage: float | None = option("The alphabet's share of the text.", VOCABULARY, "F", kind=float)
    lang: str | None = option("The language, for xlm. Default: en.", _TEXT, "CODE")
    digits: str | int | None = option(
        "Group digits; 3r counts from the right.", _TEXT, choices=("1", "2", "3", "3r"), also=(int,)
    )
    whole_characters: bool = switch("Let no token straddle a character.", VOCABULARY)
    specials_last: bool = switch("Put them after the learned tokens.", SPECIAL)
    reserve: int | None = number("End with N placeholders, to claim later.", SPECIAL, within=(0, MAX_ID))
    script: str | Sequence[str] = repeated("Add only tokens of this script.", ADAPTING, "NAME")
    superwords: int | None = number("Let the last N tokens span spaces.", METHODS, within=(0, MAX_ID))
    superword_sample: str | None = option(
        f"Learn those from so much text. Default: {DEFAULT_SUPERWORD_SAMPLE}.", METHODS, "SIZE"
    )
    global_merges: int | None = number("Choose the first N from all languages.", METHODS, within=(0, MAX_ID))
    parity_window: int | None = number("Limit a language's share of N merges in a row.", METHODS, within=(1, MAX_ID))

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "digits", None if self.digits is None else str(self.digits))
        object.__setattr__(self, "script", (self.script,) if isinstance(self.script, str) else self.script)
        object.__setattr__(self, "special_tokens", () if self.special_tokens is None else self.special_tokens)

    def require_valid(self) -> None:
        super().require_valid()
        if self.digits is not None:
            self.refuse(["split_digits"], f"together with {flag('--digits')}; leave it out")
        if self.character_coverage is not None and not 0 < self.character_coverage <= 1:
            raise UsageError(
                f"{flag('--character-coverage')} cannot be {self.character_coverage}; give a share such as 0.9995"
            )
        if isinstance(self.special_tokens, str):
            raise UsageError("special_tokens is a list of tokens, not one token; put it in a list")
        for token in (*self.special_tokens, *self.roles.values()):
            if not token or any("\ud800" <= char <= "\udfff" for char in token):
                raise UsageError(f"{quote(token)} cannot be a special token; give text that is not empty")

    def chosen(self) -> dict[str, Any]:
        """Return the options of this class that were given, without those of a subclass."""
        specs = declared(TrainingOptions)
        return {name: getattr(self, name) for name, spec in specs.items() if getattr(self, name) != spec.default}

    @property
    def sample_size(self) -> int:
        """This is the most text, in bytes, that superwords are learned from."""
        size = amount(flag("--superword-sample"), self.superword_sample or DEFAULT_SUPERWORD_SAMPLE)
        if size.unit != "bytes":
            raise UsageError(
                f"{flag('--superword-sample')} is an amount of text; give one such as {DEFAULT_SUPERWORD_SAMPLE}"
            )
        return size.size

    def refuse(self, names: Collection[str], reason: str) -> None:
        """An option that cannot apply is an error, never ignored."""
        for name in self.chosen():
            if name in names:
                raise UsageError(f"{declared(TrainingOptions)[name].named} does not apply {reason}")

    def allow_only(self, names: Collection[str], reason: str) -> None:
        self.refuse(self.chosen().keys() - names, reason)
