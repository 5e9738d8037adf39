"""Options. One dataclass field gives the flag, the Python keyword, the config key, the help and the check.

A field that is a ClassVar is for a terminal only: it is a flag and a config key, and no keyword.
"""

import contextlib
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

from tokcli.amounts import whole_number
from tokcli.errors import UsageError, quote, require_range

# The help lists these groups last, since several commands have them.
SHARED_GROUPS = ("Tokenizer", "Special tokens", "Input", "Many machines", "Every command")
TOKENIZER, SPECIAL, INPUT, MACHINES, RUNNING = SHARED_GROUPS
SEEDS = (-(1 << 63), (1 << 64) - 1)

_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "0": "\0", "\\": "\\"}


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
                require_range(spec.flags[-1], value, *spec.within)
            if spec.choices:
                spec.require_choice(spec.flags[0], value)
            if value and spec.needs and not any(getattr(self, other) for other in spec.needs):
                needed = " or ".join(specs[other].flags[-1] for other in spec.needs)
                raise UsageError(f"{spec.flags[-1]} needs {needed}; add that, or leave it out")
            for other in (other for other in spec.excludes if value and getattr(self, other)):
                raise UsageError(f"{spec.flags[-1]} does not go with {specs[other].flags[-1]}; leave out one of them")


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
