"""Options, declared once as the attributes of each command's class."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any, ClassVar, NamedTuple, TypeVar

from tokcli.amounts import whole_number
from tokcli.cli.hints import unknown_flag
from tokcli.errors import UsageError, quote
from tokcli.jobs.settings import unescaped

Settings = TypeVar("Settings")

MACHINES = "Many machines"
_RUNNING = "Every command"
_SHARED_GROUPS = ("Tokenizer", "Special tokens", "Input", MACHINES, _RUNNING)
_FOR_REPEATED_FIELD = r"to join several fields, use --template '{question}\n{answer}'"


class Option(NamedTuple):
    """The declaration of one flag, from which both the parser and the help are made."""

    flags: tuple[str, ...]  # none for the positional arguments
    kind: type
    help: str
    metavar: str | None
    choices: Sequence[str]
    is_repeatable: bool
    group: str | None
    default: Any

    @property
    def key(self) -> str:
        """This is the flag as a keyword, and as a config file's key. The positional arguments are the inputs."""
        return next((flag[2:].replace("-", "_") for flag in self.flags if flag.startswith("--")), "inputs")

    def read(self, text: str) -> Any:
        try:
            value = whole_number(text) if self.kind is int else self.kind(text)
        except ValueError:
            example = "a whole number, such as 32000, 32k or 1e6" if self.kind is int else "a number, such as 0.1"
            raise UsageError(f"{self.flags[-1]} cannot be {quote(text)}; give {example}") from None
        if self.choices and value not in self.choices:
            raise UsageError(f"{self.flags[0]} cannot be {quote(text)}; choose one of {', '.join(self.choices)}")
        return value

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
    common: ClassVar[Sequence[str]] = ()  # The help opens with these flags, which are all that most people need.
    settings_kinds: ClassVar[Sequence[type]] = ()  # whose fields are the keys of a config file

    config: str | None = option(
        "--config", metavar="FILE", group=_RUNNING, help="Take flags and inputs from this TOML file."
    )
    jobs: int | None = option(
        "-j", "--jobs", kind=int, metavar="N", group=_RUNNING, help="Threads or processes. Default: the usable CPUs."
    )
    quiet: bool = option("-q", "--quiet", kind=bool, group=_RUNNING, help="Print only warnings and errors.")
    strict: bool = option("--strict", kind=bool, group=_RUNNING, help="Fail at any warning, and replace no output.")
    allow_lossy: bool = option(
        "--allow-lossy", kind=bool, group=_RUNNING, help="Go on after a stop that protects the data, with a warning."
    )
    summary: str | None = option(
        "--summary", metavar="FILE", group=_RUNNING, help="Write the figures and warnings as JSON."
    )

    def __init__(self, **values: Any) -> None:
        given = {name: unescaped(name, value) for name, value in values.items()}
        vars(self).update({name: spec.default for name, spec in self.declared().items()} | given)
        self._given = {self.declared()[name].key for name in given}

    def read_config(self, path: str) -> None:
        """Take from a config file the options that the command line did not give."""
        from tokcli.jobs.config import read_config

        names = {spec.key: name for name, spec in self.declared().items()}
        values = read_config(path, type(self).__name__.lower(), self.settings_kinds, self.overruled(self._given))
        for key, value in self.from_config(values).items():
            choices = self.declared()[names[key]].choices
            if choices and not isinstance(value, bool) and str(value) not in choices:
                raise UsageError(f"{path}: {key} cannot be {quote(value)}; choose one of {', '.join(choices)}")
            setattr(self, names[key], value)

    def overruled(self, given: set[str]) -> set[str]:
        """Return the keys of a config file that these flags take the place of."""
        return given

    def from_config(self, values: dict[str, Any]) -> dict[str, Any]:
        """Return a config file's values in the form that the options have."""
        return values

    def run(self) -> None:
        raise NotImplementedError

    def settings(self, kind: Callable[..., Settings], **others: Any) -> Settings:
        """Make a job's settings of the options that have its fields' names, and of `others`."""
        names = {entry.name for entry in fields(kind)}  # type: ignore[arg-type]
        values = {name: value for name, value in vars(self).items() if name in names}
        return kind(**values | others)

    @classmethod
    def declared(cls) -> dict[str, Option]:
        attributes = (entry for base in reversed(cls.__mro__) for entry in vars(base).items())
        return {name: value for name, value in attributes if isinstance(value, Option)}

    @classmethod
    def documented(cls) -> dict[str, Option]:
        """Return the options as the help lists them: the common ones, the command's own, and then the shared ones."""
        places = {
            name: at
            for at, flag in enumerate(cls.common)
            for name, spec in cls.declared().items()
            if flag in spec.flags
        }
        specs = {name: spec._replace(group=None) if name in places else spec for name, spec in cls.declared().items()}
        groups = [spec.group for spec in cls.declared().values() if spec.group not in (None, *_SHARED_GROUPS)]
        order = [None, *dict.fromkeys(groups), *_SHARED_GROUPS]
        return dict(sorted(specs.items(), key=lambda entry: (order.index(entry[1].group), places.get(entry[0], -1))))

    @classmethod
    def parse(cls, arguments: Sequence[str]) -> "Command | None":
        """Parse an ordinary command line without typer, which takes 0.3 s to start. None leaves it to typer."""
        by_flag = {flag: (name, spec) for name, spec in cls.declared().items() for flag in spec.flags or ("",)}
        values: dict[str, Any] = {}
        remaining = iter(arguments)
        for argument in remaining:
            is_flag = argument.startswith("-") and argument != "-"
            flag, attached, text = argument.partition("=") if argument.startswith("--") else (argument, "", "")
            if is_flag and not argument.startswith("--") and len(argument) > 2:  # as in -j4
                flag, attached, text = argument[:2], "=", argument[2:]
            name, spec = by_flag.get(flag if is_flag else "", ("", None))
            if spec is None and flag.startswith("--") and flag not in ("--", "--help"):
                raise unknown_flag(cls.__name__.lower(), flag, by_flag)
            if spec is None or (attached and spec.kind is bool):
                return None
            try:
                value = spec.kind is bool or spec.read(text if attached else next(remaining) if is_flag else argument)
            except StopIteration:
                return None
            if not spec.is_repeatable and values.get(name, value) != value:
                remedy = _FOR_REPEATED_FIELD if name == "field" else "give it once"
                raise UsageError(f"{flag} is given as {quote(values[name])} and as {quote(value)}; {remedy}")
            values[name] = (*values.get(name, ()), value) if spec.is_repeatable else value
        return cls(**values)
