"""The exceptions and the warning that tokcli raises, and the helpers that word them."""

import contextlib
import re
import warnings
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from numbers import Integral
from typing import NamedTuple

from tokcli.keywords import respelled


class TokcliError(Exception):
    """Base of every tokcli error. The message names the place, the value and the remedy."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(respelled(without_credentials(arg)) if isinstance(arg, str) else arg for arg in args))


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


class _WarningLog(NamedTuple):
    """The warnings of the running job, and what is to be done with each new one."""

    messages: list[str]
    is_strict: bool
    is_shown: bool


_log: ContextVar[_WarningLog | None] = ContextVar("warnings", default=None)


def warn(message: str) -> None:
    message, log = respelled(without_credentials(message)), _log.get()
    if log:
        log.messages.append(message)
    if not log or log.is_shown:
        warnings.warn(message, TokcliWarning, stacklevel=3)


@contextlib.contextmanager
def logging_warnings(*, is_strict: bool = False, is_shown: bool = True) -> Iterator[list[str]]:
    """Collect the warnings that are given in this block, on this thread and on the threads that tokcli starts.

    Warnings that are shown share their list with an enclosing block. The others are kept from it.
    """
    outer = _log.get()
    log = _WarningLog(outer.messages if outer and is_shown else [], is_strict, is_shown)
    token = _log.set(log)
    try:
        yield log.messages
    finally:
        _log.reset(token)


def stop_if_strict() -> None:
    """Fail a strict run that has given a warning. Every output calls this before it replaces a file."""
    log = _log.get()
    if log and log.is_strict and log.messages:
        count = plural(len(log.messages), "warning")
        raise TokcliError(f"stopped after {count}, as --strict asks; mend the cause, or leave that option out")


def without_credentials(text: str) -> str:
    """Take the user, the password and the query out of each URL in a text, since any of them may be a secret."""
    if "://" not in text:
        return text
    text = re.sub(r"(?<=://)[^/\s]*@", "", text)
    return re.sub(r"(?i)(https?://[^\s?]*)\?\S*?(?=['\"]?[:;,]?(?:\s|$))", r"\1", text)


def quote(value: object, limit: int = 60) -> str:
    """Return a value as it appears in a message: on one line, harmless in a terminal, and short."""
    shown = without_credentials(repr(value))
    return shown if len(shown) <= limit else shown[: limit - 3] + "..."


def byte_size(count: int) -> str:
    for unit, scale in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} B"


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
