"""The exceptions and the warning that tokcli raises, and the helpers that word them."""

import contextlib
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from numbers import Integral
from typing import Literal, NamedTuple

# "flags" is for a shell, and "keywords" for the jobs, whose keywords are the flags. "library" is for the Trainer, the
# Tokenizer and the batches, which keep HF's names for a few options. A worker process leaves the choice to its caller.
Spelling = Literal["flags", "keywords", "library", "later"]

_NAMED = re.compile("\0(--?[a-z-]+) ([^\0]*)\0")
_SHORT = {"-o": "output", "-t": "tokenizer", "-j": "jobs", "--from": "from_tokenizer"}
_IN_LIBRARY = {
    "special": "special_tokens",
    "no_add_special": "add_special_tokens=False",
    "no_default_specials": "default_specials=False",
}
_BETWEEN = ("tokcli", "contextlib", "functools")
_spelling: ContextVar[Spelling] = ContextVar("spelling", default="library")


def flag(name: str, value: object = None) -> str:
    """Name an option in a message, with True for a switch.

    The name stays apart from the text around it, between NULs, which no path or argument can hold. An error, a warning
    or a note then spells it for its reader: `--unit file` in a shell, and `unit="file"` in Python.
    """
    return f"\0{name} {'' if value is None else value}\0"


def spelled(message: str) -> str:
    message = without_credentials(message)
    return message if _spelling.get() == "later" else _NAMED.sub(lambda found: _spell(*found.groups()), message)


def _keyword(name: str) -> str:
    return _SHORT.get(name) or name[2:].replace("-", "_")


def _spell(name: str, value: str) -> str:
    if _spelling.get() == "flags":
        return name if value in ("", "True") else f"{name} {value}"
    keyword = _keyword(name)
    if _spelling.get() == "library" and "=" in (keyword := _IN_LIBRARY.get(keyword, keyword)):
        return keyword
    value = {"yes": "True", "no": "False"}.get(value, value)
    if value in ("True", "False") or value.replace(".", "", 1).isdigit():
        return f"{keyword}={value}"
    return f'{keyword}="{value}"' if value else keyword


@contextlib.contextmanager
def spelling_options(spelling: Spelling) -> Iterator[None]:
    """Choose the spelling for messages made in this block. Once it is "flags" or "later", it stays so."""
    token = _spelling.set(_spelling.get() if _spelling.get() in ("flags", "later") else spelling)
    try:
        yield
    finally:
        _spelling.reset(token)


class TokcliError(Exception):
    """Base of every tokcli error. The message names the place, the value and the remedy."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(spelled(arg) if isinstance(arg, str) else arg for arg in args))


class UsageError(TokcliError, ValueError):
    """An option is out of range, or does not fit the others."""


class InputError(TokcliError, ValueError):
    """Text or ids cannot be read, encoded or decoded."""


class TokenizerError(TokcliError):
    """A tokenizer cannot be found, is broken, or cannot be run exactly."""


class OutputError(TokcliError):
    """A result cannot be written."""


class TokcliWarning(UserWarning):
    """Something was lost, as the user's options or the model's own tokenizer chose."""


class Remarks(NamedTuple):
    """What a job has had to say so far."""

    warnings: list[str]
    notes: list[str]


class _Log(NamedTuple):
    """The remarks of the running job, and what is to be done with each new one."""

    remarks: Remarks
    is_strict: bool
    is_shown: bool


_log: ContextVar[_Log | None] = ContextVar("log", default=None)
_allows_lossy: ContextVar[bool | None] = ContextVar("allows_lossy", default=None)  # None where there is no such option


def warn(message: str) -> None:
    """Report a loss that the user or the model's tokenizer chose. A result that would be wrong takes `stop`."""
    message, log = spelled(message), _log.get()
    if log:
        log.remarks.warnings.append(message)
    if not log or log.is_shown:
        warnings.warn(message, TokcliWarning, stacklevel=_depth_of_caller())


def _depth_of_caller() -> int:
    """Count the frames up to the first that is not tokcli's, so that a warning points at the user's own line."""
    frame, depth = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _BETWEEN:
        frame, depth = frame.f_back, depth + 1
    return depth


def note(message: str) -> None:
    """Add a line to the running job's summary. Unlike a warning, it leaves `--strict` content."""
    message, log = spelled(message), _log.get()
    if log and message not in log.remarks.notes:
        log.remarks.notes.append(message)


def stop(message: str, kind: type[TokcliError] = InputError) -> None:
    """Refuse to make a wrong result, unless `--allow-lossy` asks for it. The message ends with the other remedies."""
    if not _allows_lossy.get():
        way_out = "" if _allows_lossy.get() is None else f". {flag('--allow-lossy', True)} goes on regardless"
        raise kind(message + way_out)
    if not ((log := _log.get()) and spelled(message) in log.remarks.warnings):
        warn(message)


def allows_lossy() -> bool | None:
    return _allows_lossy.get()


@contextlib.contextmanager
def allowing_lossy(is_allowed: bool | None) -> Iterator[None]:
    """Say whether a `stop` in this block goes on, on this thread and on the threads that tokcli starts."""
    token = _allows_lossy.set(is_allowed)
    try:
        yield
    finally:
        _allows_lossy.reset(token)


@contextlib.contextmanager
def logging_warnings(*, is_strict: bool = False, is_shown: bool = True) -> Iterator[Remarks]:
    """Collect the remarks that are made in this block, on this thread and on the threads that tokcli starts.

    Warnings that are shown share their lists with an enclosing block. The others are kept from it.
    """
    outer = _log.get()
    log = _Log(outer.remarks if outer and is_shown else Remarks([], []), is_strict, is_shown)
    token = _log.set(log)
    try:
        yield log.remarks
    finally:
        _log.reset(token)


def stop_if_strict() -> None:
    """Fail a strict run that has given a warning. Every output calls this before it replaces a file."""
    log = _log.get()
    if log and log.is_strict and log.remarks.warnings:
        count = plural(len(log.remarks.warnings), "warning")
        raise TokcliError(
            f"stopped after {count}, as {flag('--strict', True)} asks; mend the cause, or leave that option out"
        )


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
