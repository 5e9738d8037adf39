"""The commands as a typer application, which gives the help and the completion, and runs none of them."""

import inspect
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal

import typer
from typer.core import TyperCommand, TyperGroup

import tokcli
from tokcli.cli.command import HELP_FLAGS, Command, description, placeholder
from tokcli.core.errors import UsageError
from tokcli.core.options import Option
from tokcli.engine.kernels.backend import backend_name


def _without_types(parameters: list[Any]) -> list[Any]:
    """typer would show <bool> beside --help and its other switches, as if they took a value."""
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    return parameters


class _Group(TyperGroup):
    """The application, whose help shows no type beside a switch."""

    def get_params(self, ctx: Any) -> list[Any]:
        return _without_types(super().get_params(ctx))


class _Command(TyperCommand):
    """One command, whose help shows no type beside a switch."""

    def get_params(self, ctx: Any) -> list[Any]:
        return _without_types(super().get_params(ctx))


def answer(commands: dict[str, type[Command[Any]]], arguments: list[str]) -> int:
    """Deal with a command line that has no command to run, and return the exit status."""
    app = typer.Typer(
        cls=_Group,
        help="Train and apply tokenizers: exact, lossless and fast.",
        epilog=_listed([command.examples[0] for command in commands.values()]),
        no_args_is_help=True,
        context_settings={"help_option_names": list(HELP_FLAGS)},
    )
    app.callback()(_top_level)
    for name, command in commands.items():
        (inputs,) = (spec for spec in command.declared().values() if not spec.flags)
        text = f"{command.__doc__}\n\n{inputs.metavar}: {description(inputs)}\n\n{_listed(command.examples[:3])}"
        epilog = _listed(command.examples[3:], "More examples:")
        app.command(name, cls=_Command, help=text, epilog=epilog)(_function_for(command))
    try:
        app(arguments, prog_name="tokcli")
    except SystemExit as exit_:
        return int(exit_.code or 0)
    return 0


def _listed(examples: Sequence[str], heading: str = "Examples:") -> str:
    return "\n".join((heading, *examples))


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"tokcli {tokcli.__version__} ({backend_name()})")
        raise typer.Exit


def _top_level(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_show_version, is_eager=True, metavar="", help="Show the version and the backend."
        ),
    ] = False,
) -> None:
    pass


def _function_for(command: type[Command[Any]]) -> Callable[..., None]:
    def function(**values: Any) -> None:
        raise UsageError(f"the command has to come first, as in tokcli {command.__name__.lower()} --help")

    parameters = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=False if spec.kind is bool else None,
            annotation=_annotation(spec),
        )
        for name, spec in command.documented().items()
    ]
    function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    function.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return function


def _annotation(spec: Option) -> Any:
    kind: Any = Literal[tuple(spec.choices)] if spec.choices else bool if spec.kind is bool else str
    shared: dict[str, Any] = {"help": description(spec), "metavar": placeholder(spec), "show_default": False}
    info = (
        typer.Option(*spec.flags, rich_help_panel=spec.group, **shared)
        if spec.flags
        else typer.Argument(hidden=True, **shared)
    )
    return Annotated[(list[kind] if spec.is_repeatable else kind) | None, info]
