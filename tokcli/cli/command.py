"""A command: the flags that its settings declare, their parser, and their order and words in the help.

A flag that was typed from memory of another tool gets an error that says what tokcli calls the same thing.
"""

import os
import re
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import fields
from typing import Any, ClassVar, Generic, TypeVar

from tokcli.core.errors import InputError, UsageError, quote
from tokcli.core.options import RARE_GROUPS, SHARED_GROUPS, Option, declared, whole_number
from tokcli.jobs.settings import JobSettings

HELP_FLAGS = ("-h", "--help")

_COMMANDS = {
    "encode --count": "count wc",
    "encode": "tokenize tokenise apply segment preprocess",
    "decode": "detokenize detokenise",
    "train": "learn fit build",
    "inspect": "info show stats compare diff eval check vocab",
    "convert": "export import merge join",
    "--help": "help",
    "--version": "version",
}
# These are the words of tokenizers, SentencePiece and Megatron. A word may stand for another flag in each command.
_FLAGS = {
    "--max-length": "truncate truncation max-len seq-len seq-length",
    "--pad": "padding",
    "--tokenizer": "model tokenizer-model tokenizer-path",
    "--model": "model-type algorithm",
    "--output": "out model-prefix output-prefix output-dir",
    "--format": "output-format",
    "--jobs": "workers threads num-threads num-proc num-workers",
    "--eos": "append-eod add-eos",
    "--bos": "add-bos",
    "--field": "json-keys key column text-key",
    "--special": "special-tokens control-symbols",
    "--skip-special": "skip-special-tokens",
    "--vocab-size": "size",
    "--corpus": "input",
}
_FOR_REPEATED_FIELD = r"to join several fields, use --template '{question}\n{answer}'"

Settings = TypeVar("Settings", bound=JobSettings)


def refuse_foreign_command(name: str) -> None:
    for ours, theirs in _COMMANDS.items():
        if name in theirs.split():
            raise UsageError(f"there is no command {quote(name)}; use tokcli {ours}")


def _unknown_flag(command: str, flag: str, known: Collection[str]) -> UsageError:
    import difflib

    word = flag.lstrip("-").replace("_", "-")
    meant = [ours for ours, theirs in _FLAGS.items() if word in theirs.split() and ours in known]
    meant += difflib.get_close_matches(f"--{word}", known, n=1, cutoff=0.8)
    remedy = f"did you mean {meant[0]}?" if meant else f"see tokcli {command} --help"
    if word == "input" and not meant:
        remedy = "name the files with no flag before them"
    return UsageError(f"{command} has no flag {flag}; {remedy}")


def refuse_text_as_files(verb: str, inputs: Sequence[object]) -> None:
    """Point to --text where the arguments are no files, and read like words to encode or ids to decode."""
    text = " ".join(name if isinstance(name, str) else "/" for name in inputs)
    is_like_text = re.fullmatch(r"[][\d, ]+", text) if verb == "decode" else not re.search(r"/|\.\w|^-?$", text)
    if is_like_text and not any(os.path.lexists(str(name)) for name in inputs):
        import shlex

        raise InputError(
            f"{inputs[0]}: no such file; check the path, or to {verb} this itself give --text {shlex.quote(text)}"
        )


def _flags_and_texts(arguments: Sequence[str], take_values: Collection[str]) -> Iterator[tuple[str, str | None]]:
    """Yield each flag with its value, if it has one. An argument that stands alone has an empty flag."""
    rest = deque(arguments)
    while rest and (argument := rest.popleft()) != "--":
        if argument == "-" or not argument.startswith("-"):
            yield "", argument
            continue
        is_long = argument.startswith("--")
        flag, attached, text = argument.partition("=") if is_long else (argument[:2], argument[2:], argument[2:])
        if attached and not (is_long or flag in take_values):  # Short flags may share a hyphen, as in -qj4.
            rest.appendleft(f"-{text}")
            attached = ""
        yield flag, text if attached else rest.popleft() if rest and flag in take_values else None
    yield from (("", argument) for argument in rest)


def _read_value(spec: Option, text: str) -> Any:
    try:
        value = whole_number(text) if spec.kind is int else spec.kind(spec.unescaped(text))
    except ValueError:
        example = "a whole number, such as 32000, 32k or 1e6" if spec.kind is int else "a number, such as 0.1"
        raise UsageError(f"{spec.flags[-1]} cannot be {quote(text)}; give {example}") from None
    if spec.choices:
        spec.require_choice(spec.flags[0], value)
    return value


def placeholder(spec: Option) -> str:
    return spec.metavar or (spec.flags[0].rpartition("-")[2].upper() if spec.choices else "")


def description(spec: Option) -> str:
    choices = f"One of: {', '.join(spec.choices)}." if spec.choices else ""
    default = f"Default: {spec.default}." if spec.default else ""
    repeatable = "Repeatable." if spec.is_repeatable and spec.flags else ""
    return " ".join(filter(None, (spec.help, choices, default, repeatable)))


class Command(Generic[Settings]):
    """A subclass's docstring is its help."""

    kind: type[Settings]
    examples: ClassVar[Sequence[str]] = ()  # The help opens with the first three, and ends with the rest.
    common: ClassVar[Sequence[str]] = ()  # The help opens with these flags, which are all that most people need.
    arguments: ClassVar[Option | None] = None  # the positional ones, where they are not one field of the settings

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values  # of the options that were given, by their fields' names

    def read_config(self) -> None:
        """Take from the config file the options that the command line did not give."""
        if "config" in self.values:
            from tokcli.jobs.config import read_config

            self.values |= read_config(self.values["config"], type(self).__name__.lower(), self.kind, self.values)

    def run(self) -> None:
        raise NotImplementedError

    @property
    def quiet(self) -> bool:
        return bool(self.values.get("quiet"))

    def settings(self, **others: Any) -> Settings:
        names = {entry.name for entry in fields(self.kind)}
        return self.kind(**{name: value for name, value in self.values.items() if name in names} | others)

    @classmethod
    def declared(cls) -> dict[str, Option]:
        if cls.arguments is None:
            return declared(cls.kind)
        return {"arguments": cls.arguments} | {name: spec for name, spec in declared(cls.kind).items() if spec.flags}

    @classmethod
    def documented(cls) -> dict[str, Option]:
        """Return the options as the help lists them: the common ones, the command's own, and then the shared ones."""
        specs = cls.declared()
        places = {name: at for at, flag in enumerate(cls.common) for name, spec in specs.items() if flag in spec.flags}
        groups = [spec.group for spec in specs.values() if spec.group not in (None, *SHARED_GROUPS, *RARE_GROUPS)]
        order = [None, *dict.fromkeys(groups), *SHARED_GROUPS, *RARE_GROUPS]
        specs = {name: spec._replace(group=None) if name in places else spec for name, spec in specs.items()}
        return dict(sorted(specs.items(), key=lambda entry: (order.index(entry[1].group), places.get(entry[0], -1))))

    @classmethod
    def parse(cls, arguments: Sequence[str]) -> "Command[Settings] | None":
        """None leaves the help to typer, which takes 0.3 s to start."""
        by_flag = {flag: (name, spec) for name, spec in cls.declared().items() for flag in spec.flags or ("",)}
        values: dict[str, Any] = {}
        for flag, text in _flags_and_texts(arguments, {flag for flag in by_flag if by_flag[flag][1].kind is not bool}):
            if flag in HELP_FLAGS:
                return None
            if flag not in by_flag:
                raise _unknown_flag(cls.__name__.lower(), flag, by_flag)
            name, spec = by_flag[flag]
            if (text is None) != (spec.kind is bool):
                problem = "needs a value" if text is None else "takes no value"
                raise UsageError(f"{flag} {problem}; see tokcli {cls.__name__.lower()} --help")
            value = text is None or _read_value(spec, text)
            if not spec.is_repeatable and values.get(name, value) != value:
                remedy = _FOR_REPEATED_FIELD if name == "field" else "give it once"
                raise UsageError(f"{flag} is given as {quote(values[name])} and as {quote(value)}; {remedy}")
            values[name] = (*values.get(name, ()), value) if spec.is_repeatable else value
        return cls(values)
