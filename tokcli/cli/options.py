"""Options, declared once as the attributes of each command's class."""

import re
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any, ClassVar, NamedTuple, TypeVar

from tokcli.errors import quote, warn

Settings = TypeVar("Settings")

MACHINES = "Many machines"
_SHARED_GROUPS = ("Tokenizer", "Special tokens", "Input", MACHINES)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "0": "\0", "\\": "\\"}
_FOR_REPEATED_FIELD = r"to join several fields, use --template '{question}\n{answer}'"


class Option(NamedTuple):
    flags: tuple[str, ...]  # none for the positional arguments
    kind: type
    help: str
    metavar: str | None
    choices: Sequence[str]
    is_repeatable: bool
    group: str | None
    default: Any

    @property
    def placeholder(self) -> str:
        return self.metavar or (self.flags[0].rpartition("-")[2].upper() if self.choices else "")

    @property
    def description(self) -> str:
        choices = f"One of: {', '.join(self.choices)}." if self.choices else ""
        default = "" if self.default in (None, (), False) else f"Default: {self.default}."
        return " ".join(
            filter(None, (self.help, choices, default, "Repeatable." * (self.is_repeatable and bool(self.flags))))
        )


def option(
    *flags: str,
    help: str,
    kind: type = str,
    default: Any = None,
    metavar: str | None = None,
    choices: Sequence[str] = (),
    repeatable: bool = False,
    group: str | None = None,
) -> Any:
    default = () if repeatable else False if kind is bool and default is None else default
    return Option(flags, kind, help, metavar, choices, repeatable, group, default)


class Command:
    """A subclass's docstring is its help."""

    examples: ClassVar[Sequence[str]] = ()

    jobs: int | None = option(
        "-j", "--jobs", kind=int, metavar="N", help="Threads or processes. Default: the usable CPUs."
    )
    quiet: bool = option("-q", "--quiet", kind=bool, help="Print only warnings and errors.")
    strict: bool = option("--strict", kind=bool, help="Fail at any warning, and replace no output.")
    summary: str | None = option("--summary", metavar="FILE", help="Write the figures and warnings as JSON.")

    def __init__(self, **values: Any) -> None:
        vars(self).update({name: spec.default for name, spec in self.declared().items()} | values)

    def run(self) -> None:
        raise NotImplementedError

    def settings(self, kind: Callable[..., Settings], **others: Any) -> Settings:
        """Make a job's settings of the options that have its fields' names, and of `others`."""
        names = {entry.name for entry in fields(kind)}  # type: ignore[arg-type]
        values = {name: value for name, value in vars(self).items() if name in names}
        for name in values.keys() & {"separator", "delimiter", "template"}:
            values[name] = values[name] and re.sub(r"\\[nrt0\\]", lambda match: _ESCAPES[match[0][1]], values[name])
        return kind(**values | others)

    @classmethod
    def declared(cls) -> dict[str, Option]:
        attributes = (entry for base in reversed(cls.__mro__) for entry in vars(base).items())
        return {name: value for name, value in attributes if isinstance(value, Option)}

    @classmethod
    def documented(cls) -> dict[str, Option]:
        """What is particular to the command comes first, and what it shares with others last."""
        groups = [spec.group for spec in cls.declared().values() if spec.group not in (None, *_SHARED_GROUPS)]
        order = [None, *dict.fromkeys(groups), *_SHARED_GROUPS]
        return dict(
            sorted(cls.declared().items(), key=lambda entry: (order.index(entry[1].group), "-t" not in entry[1].flags))
        )

    @classmethod
    def parse(cls, arguments: Sequence[str]) -> "Command | None":
        """An ordinary command line, without typer, which takes 0.3 s to start. None leaves it to typer."""
        by_flag = {flag: (name, spec) for name, spec in cls.declared().items() for flag in spec.flags or ("",)}
        values: dict[str, Any] = {}
        repeats: dict[str, str] = {}
        remaining = iter(arguments)
        for argument in remaining:
            is_flag = argument.startswith("-") and argument != "-"
            flag, attached, text = argument.partition("=") if argument.startswith("--") else (argument, "", "")
            if is_flag and not argument.startswith("--") and len(argument) > 2:  # as in -j4
                flag, attached, text = argument[:2], "=", argument[2:]
            name, spec = by_flag.get(flag if is_flag else "", ("", None))
            if spec is None or (attached and spec.kind is bool):
                return None
            try:
                value = spec.kind is bool or spec.kind(text if attached else next(remaining) if is_flag else argument)
            except (StopIteration, ValueError):
                return None
            if spec.choices and value not in spec.choices:
                return None
            if not spec.is_repeatable and values.get(name, value) != value:
                repeats[name] = f"{flag} is given more than once, and only the last, {quote(value)}, counts; "
                repeats[name] += _FOR_REPEATED_FIELD if name == "field" else "give it once"
            values[name] = (*values.get(name, ()), value) if spec.is_repeatable else value
        for message in repeats.values():
            warn(message)
        return cls(**values)
