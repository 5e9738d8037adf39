"""The exceptions and the warning that tokcli raises."""

import warnings
from collections.abc import Iterable
from numbers import Integral


class TokcliError(Exception):
    """Base of every tokcli error. The message names the place, the value and the remedy."""


class UsageError(TokcliError, ValueError):
    """An option is out of range, or does not fit the others."""


class InputError(TokcliError, ValueError):
    """Text or ids cannot be read, encoded or decoded."""


class TokenizerError(TokcliError):
    """A tokenizer cannot be found, is broken, or cannot be run exactly."""


class OutputError(TokcliError):
    """A result cannot be written."""


class TokcliWarning(UserWarning):
    """The work was done, but the result is not quite what was asked for."""


def warn(message: str) -> None:
    warnings.warn(message, TokcliWarning, stacklevel=3)


def quote(value: object, limit: int = 60) -> str:
    """A value as it appears in a message: on one line, harmless in a terminal, and short."""
    shown = repr(value)
    return shown if len(shown) <= limit else shown[: limit - 3] + "..."


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def require_range(name: str, value: object, least: int, most: int) -> None:
    """None passes, as an option that was not given."""
    if value is not None and not (isinstance(value, Integral) and least <= int(value) <= most):
        raise UsageError(f"{name} cannot be {quote(value)}; give a whole number from {least} to {most:,}")


def require_choice(name: str, value: object, choices: Iterable[str]) -> None:
    names = list(choices)
    if value not in names:
        raise UsageError(f"unknown {name} {quote(value)}; choose one of {', '.join(names)}")
