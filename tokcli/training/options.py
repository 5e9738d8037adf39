"""What a user can ask of training, and which of it can go together."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokcli.amounts import amount
from tokcli.errors import UsageError, quote, require_choice, require_range
from tokcli.pipeline.presets import DEFAULTS, PRESETS
from tokcli.pipeline.spec import MAX_ID

MODELS = tuple(DEFAULTS)
NORMAL_FORMS = ("none", "nfc", "nfd", "nfkc", "nfkd")
DIGITS = ("1", "2", "3", "3r")
DEFAULT_SUPERWORD_SAMPLE = "256MB"
DEFAULT_VOCAB_SIZE = 32000
DEFAULT_MIN_FREQUENCY = 2


@dataclass(frozen=True)
class TrainingOptions:
    """None, False or () leaves a setting to the preset."""

    model: str | None = None
    preset: str | None = None
    min_frequency: int | None = None
    special_tokens: Sequence[str] = ()
    no_default_specials: bool = False
    bos_token: str | None = None
    eos_token: str | None = None
    pad_token: str | None = None
    normalize: str | None = None
    lowercase: bool = False
    pattern: str | None = None
    split_digits: bool = False
    byte_fallback: bool = False
    max_token_length: int | None = None
    character_coverage: float | None = None
    lang: str | None = None
    digits: str | int | None = None
    whole_characters: bool = False
    specials_last: bool = False
    reserve: int | None = None
    script: Sequence[str] = ()
    superwords: int | None = None
    superword_sample: str | None = None
    global_merges: int | None = None
    parity_window: int | None = None

    def __post_init__(self) -> None:
        for name, choices in (("model", MODELS), ("preset", PRESETS), ("normalize", NORMAL_FORMS)):
            if getattr(self, name) is not None:
                require_choice(name, getattr(self, name), choices)
        require_range("--min-frequency", self.min_frequency, 0, 1 << 40)
        require_range("--max-token-length", self.max_token_length, 1, 1 << 30)
        for name, least in (("reserve", 0), ("superwords", 0), ("global_merges", 0), ("parity_window", 1)):
            require_range(f"--{name.replace('_', '-')}", getattr(self, name), least, MAX_ID)
        if self.digits is not None:
            object.__setattr__(self, "digits", str(self.digits))
            require_choice("--digits", self.digits, DIGITS)
            self.refuse(["split_digits"], "together with --digits; leave it out")
        object.__setattr__(self, "script", (self.script,) if isinstance(self.script, str) else tuple(self.script))
        if self.character_coverage is not None and not 0 < self.character_coverage <= 1:
            raise UsageError(f"--character-coverage cannot be {self.character_coverage}; give a share such as 0.9995")
        if isinstance(self.special_tokens, str):
            raise UsageError("special_tokens is a list of tokens, not one token; put it in a list")
        for token in (*self.special_tokens, *self.roles.values()):
            if not token or any("\ud800" <= char <= "\udfff" for char in token):
                raise UsageError(f"{quote(token)} cannot be a special token; give text that is not empty")

    @property
    def roles(self) -> dict[str, str]:
        named = {"bos": self.bos_token, "eos": self.eos_token, "pad": self.pad_token}
        return {role: token for role, token in named.items() if token is not None}

    @property
    def sample_size(self) -> int:
        """This is the most text, in bytes, that superwords are learned from."""
        size = amount("--superword-sample", self.superword_sample or DEFAULT_SUPERWORD_SAMPLE)
        if size.unit != "bytes":
            raise UsageError(f"--superword-sample is an amount of text; give one such as {DEFAULT_SUPERWORD_SAMPLE}")
        return size.size

    def refuse(self, names: Sequence[str], reason: str) -> None:
        """An option that cannot apply is an error, never ignored."""
        for name in names:
            value = getattr(self, name)
            if value is not None and value is not False and value not in ((), []):
                flag = "--special" if name == "special_tokens" else "--" + name.replace("_", "-")
                raise UsageError(f"{flag} does not apply {reason}")
