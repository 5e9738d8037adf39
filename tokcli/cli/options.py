"""Options, declared once as the fields of each command's dataclass."""

from collections.abc import Sequence
from dataclasses import Field, dataclass, field, fields
from typing import Any, ClassVar, NamedTuple


class Option(NamedTuple):
    flags: tuple[str, ...]  # none for the positional arguments
    kind: type
    help: str
    metavar: str | None
    choices: Sequence[str]
    is_repeatable: bool
    group: str | None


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
    return field(default=default, metadata={"option": Option(flags, kind, help, metavar, choices, repeatable, group)})


@dataclass(kw_only=True, eq=False, repr=False)
class Command:
    """A subclass's docstring is its help."""

    examples: ClassVar[Sequence[str]] = ()

    jobs: int | None = option("-j", "--jobs", kind=int, metavar="N", help="Threads. Default: the usable CPUs.")
    quiet: bool = option("-q", "--quiet", kind=bool, help="Print only warnings and errors.")

    def run(self) -> None:
        raise NotImplementedError

    @classmethod
    def declared(cls) -> list[tuple["Field[Any]", Option]]:
        return [(entry, entry.metadata["option"]) for entry in fields(cls)]

    @classmethod
    def parse(cls, arguments: Sequence[str]) -> "Command | None":
        """An ordinary command line, without typer, which takes 0.3 s to start. None leaves it to typer."""
        by_flag = {flag: (entry.name, spec) for entry, spec in cls.declared() for flag in spec.flags or ("",)}
        values: dict[str, Any] = {}
        remaining = iter(arguments)
        for argument in remaining:
            is_flag = argument.startswith("-") and argument != "-"
            flag, attached, text = argument.partition("=") if argument.startswith("--") else (argument, "", "")
            name, spec = by_flag.get(flag if is_flag else "", ("", None))
            if spec is None or (attached and spec.kind is bool):
                return None
            try:
                value = spec.kind is bool or spec.kind(text if attached else next(remaining) if is_flag else argument)
            except (StopIteration, ValueError):
                return None
            if spec.choices and value not in spec.choices:
                return None
            values[name] = (*values.get(name, ()), value) if spec.is_repeatable else value
        return cls(**values)
