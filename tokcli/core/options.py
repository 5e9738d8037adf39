"""Options. One dataclass field gives the flag, the Python keyword, the config key, the help and the check.

A field that is a ClassVar is for a terminal only: it is a flag and a config key, and no keyword.

Numbers are read as people write them: 32k, 1e6 or 100M, and sizes such as 2GB.
"""

import contextlib
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral
from typing import Any, Literal, NamedTuple

from tokcli.core.errors import UsageError, flag, quote, require_range

_NUMBER = r"([0-9][0-9_]{0,30}(?:\.[0-9]{1,30})?(?:e\+?[0-9]{1,2})?) ?([a-z]*)"
_COUNTS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_SIZES = {
    **{f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", 1)},
    **{f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgt", 1)},
    "bytes": 1,
}

# The help lists these groups after a command's own, and the rare ones last of all.
SHARED_GROUPS = ("Tokenizer", "Special tokens", "Input", "Every command")
RARE_GROUPS = ("CSV and TSV tables", "Translation pairs", "Dictionaries", "Many machines")
TOKENIZER, SPECIAL, INPUT, RUNNING = SHARED_GROUPS
TABLES, PAIRS, DICTIONARIES, MACHINES = RARE_GROUPS
SEEDS = (-(1 << 63), (1 << 64) - 1)

_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "0": "\0", "\\": "\\"}


class Amount(NamedTuple):
    """So many tokens, or so many bytes of text."""

    size: int
    unit: str  # "tokens" or "bytes"


def whole_number(value: object) -> int:
    """Read a count. A value that is none raises ValueError, which the caller words."""
    if isinstance(value, Integral) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    try:
        return int(str(value))
    except ValueError:
        return _scaled(str(value), _COUNTS)


def amount(named: str, value: object) -> Amount:
    text = str(value).strip()
    if re.fullmatch(r"[0-9.]+ ?[bB]", text):
        number = text[:-1].strip()
        raise UsageError(f"{named} {text} could be tokens or bytes; write {number}G for tokens, or {number}GB for text")
    try:
        is_size = text.lower().endswith(tuple(_SIZES))
        found = Amount(_scaled(text, _SIZES), "bytes") if is_size else Amount(whole_number(value), "tokens")
    except ValueError:
        found = Amount(0, "")
    if isinstance(value, bool) or not 0 < found.size < 1 << 60:
        raise UsageError(
            f"{named} cannot be {quote(value)}; give an amount of text such as 2GB, or of tokens such as 60M"
        )
    return found


def _scaled(text: str, units: dict[str, int]) -> int:
    from fractions import Fraction

    match = re.fullmatch(_NUMBER, text.strip().lower())
    exact = Fraction(match[1]) * units[match[2]] if match and match[2] in units else None
    if exact is None or (exact.denominator != 1 and units is _COUNTS):
        raise ValueError(f"{quote(text)} is not a whole number, such as 32000, 32k or 1e6")
    return int(exact)


class Option(NamedTuple):
    """All that is declared about an option."""

    help: str = ""
    group: str | None = None
    metavar: str | None = None
    default: Any = None
    kind: type = str  # of one value on a command line
    also: tuple[type, ...] = ()  # the other types that a config file may give
    flags: tuple[str, ...] = ()  # They are needed only where the field's name is not the one flag.
    is_positional: bool = False
    is_repeatable: bool = False
    choices: Collection[str] = ()
    within: tuple[int, int] | None = None
    needs: tuple[str, ...] = ()  # It means nothing without one of these fields.
    excludes: tuple[str, ...] = ()  # It contradicts each of these.
    has_escapes: bool = False  # In a shell and in a config file, \n stands for a line end.
    # In a config file, the paths in such a value start from the file's directory.
    names: Literal["path", "tokenizer", "path=value", "path=path"] | None = None

    @property
    def named(self) -> str:
        """The option as a message names it."""
        return flag(next(name for name in self.flags if name.startswith("--")), True if self.kind is bool else None)

    def unescaped(self, text: str) -> str:
        return re.sub(r"\\[nrt0\\]", lambda match: _ESCAPES[match[0][1]], text) if self.has_escapes else text

    def require_choice(self, place: str, value: object) -> None:
        if self.choices and str(value) not in self.choices and not (isinstance(value, bool) and bool in self.also):
            raise UsageError(f"{place} cannot be {quote(value)}; choose one of {', '.join(self.choices)}")


def option(help: str = "", group: str | None = None, metavar: str | None = None, **details: Any) -> Any:
    """Declare a field. The `details` are those of `Option`."""
    spec = Option(help, group, metavar, **details)
    return field(default=spec.default, metadata={"option": spec})


def switch(help: str, group: str | None = None, *, default: bool | None = False, **details: Any) -> Any:
    return option(help, group, kind=bool, default=default, **details)


def number(help: str, group: str | None = None, metavar: str = "N", **details: Any) -> Any:
    return option(help, group, metavar, kind=int, **details)


def repeated(help: str, group: str | None, metavar: str, **details: Any) -> Any:
    return option(help, group, metavar, default=(), is_repeatable=True, **details)


def declared(kind: type) -> dict[str, Option]:
    """Return a dataclass's options by their fields' names."""
    entries = vars(kind)["__dataclass_fields__"]
    specs = {name: entry.metadata["option"] for name, entry in entries.items() if entry.metadata}
    return {
        name: spec if spec.flags or spec.is_positional else spec._replace(flags=(f"--{name.replace('_', '-')}",))
        for name, spec in specs.items()
    }


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Options:
    """The base of a dataclass whose fields are declared with `option`."""

    def __post_init__(self) -> None:
        for name, spec in ((entry.name, entry.metadata["option"]) for entry in fields(self) if entry.metadata):
            value = getattr(self, name)
            if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
                object.__setattr__(self, name, tuple(value))  # A generator, such as Path.glob's, is read once.
            elif isinstance(value, str | float) and spec.kind is int and not spec.is_repeatable:
                with contextlib.suppress(ValueError):  # The check then names the range.
                    object.__setattr__(self, name, whole_number(value))

    def require_valid(self) -> None:
        """Check the ranges, the choices and which options go together. A subclass adds what its fields cannot say."""
        for name, spec in (specs := declared(type(self))).items():
            if (value := getattr(self, name)) is spec.default:
                continue
            if spec.within:
                require_range(spec.named, value, *spec.within)
            if spec.choices:
                spec.require_choice(spec.named, value)
            if value and spec.needs and not any(getattr(self, other) for other in spec.needs):
                needed = " or ".join(specs[other].named for other in spec.needs)
                raise UsageError(f"{spec.named} needs {needed}; add that, or leave it out")
            for other in (other for other in spec.excludes if value and getattr(self, other)):
                raise UsageError(f"{spec.named} does not go with {specs[other].named}; leave out one of them")


@dataclass(frozen=True, kw_only=True, init=False, eq=False, repr=False)
class Roles(Options):
    """The options that say which tokens are BOS, EOS and padding."""

    bos_token: str | None = option("The BOS token.", SPECIAL, "TOKEN")
    eos_token: str | None = option("The EOS token.", SPECIAL, "TOKEN")
    pad_token: str | None = option("The PAD token.", SPECIAL, "TOKEN")

    @property
    def roles(self) -> dict[str, str]:
        named = {"bos": self.bos_token, "eos": self.eos_token, "pad": self.pad_token}
        return {role: token for role, token in named.items() if token is not None}
