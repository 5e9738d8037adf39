"""The settings that several jobs share. Each field is the flag of the same name."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Protocol, TypeAlias, runtime_checkable

from tokcli.core.errors import TokenizerError, UsageError, flag, quote
from tokcli.core.options import (
    DICTIONARIES,
    INPUT,
    MACHINES,
    RUNNING,
    TABLES,
    TOKENIZER,
    Options,
    declared,
    number,
    option,
    repeated,
    switch,
)
from tokcli.corpus.formats import INPUT_FORMATS
from tokcli.corpus.options import ERROR_POLICIES, UNITS, ReadOptions
from tokcli.corpus.sources import Source
from tokcli.engine.kernels.blocks import utf8
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.engine.pipeline.presets import READABLE
from tokcli.formats.hf_config import CONFIG_FILES, read_chat_template
from tokcli.formats.languages import target_side, with_language
from tokcli.formats.loading import load_pipeline
from tokcli.storage import files
from tokcli.storage.files import StrPath

DEFAULT_TOKENIZER = "tokenizer.json"
EXCLUSIVE_FLAGS = (("field", "template"), ("unit", "separator"))
OUTPUT = "Output"
TURNS = ("auto", "each", "last", "all")


@runtime_checkable
class HoldsPipeline(Protocol):
    """A `tokcli.Tokenizer`, as far as a job knows it."""

    _pipeline: Pipeline


class SavesPretrained(Protocol):
    """A tokenizer of transformers, as far as a job knows it."""

    def save_pretrained(self, save_directory: str, /) -> Any: ...


Paths: TypeAlias = StrPath | Iterable[StrPath]
# An input is a path, or a table with a "path" and that source's own input flags, "weight" and "budget".
Inputs: TypeAlias = StrPath | Mapping[str, Any] | Iterable[StrPath | Mapping[str, Any]]
ByPath: TypeAlias = str | Sequence[str] | Mapping[Any, Any]  # PATH=VALUE, several of those, or a dict
Texts: TypeAlias = str | Sequence[str]
TokenizerName: TypeAlias = HoldsPipeline | SavesPretrained | StrPath


def listed(value: Any) -> tuple[Any, ...]:
    """A repeatable option takes one value or several."""
    if value is None:
        return ()
    is_one = isinstance(value, str | bytes | os.PathLike | Mapping) or not isinstance(value, Iterable)
    return (value,) if is_one else tuple(value)


def paths_in(value: Inputs | None) -> list[str]:
    return list(map(path_of, listed(value)))


def path_of(value: object) -> str:
    value = value.get("path") if isinstance(value, Mapping) else value
    if not isinstance(value, str | os.PathLike):
        raise UsageError(f"expected a path, found {quote(value)}; give a string or a Path")
    return os.fspath(value)


def argument_bytes(text: str) -> bytes:
    """A shell passes bytes that are not UTF-8 as surrogates. They are kept, for the error policy to deal with."""
    try:
        return text.encode(errors="surrogateescape")
    except (UnicodeEncodeError, AttributeError):
        return utf8(text)  # it words the error


def optional_path(value: StrPath | None) -> str | None:
    return None if value is None else path_of(value)


def inputs_option(what: str = "Files, directories or URLs") -> Any:
    return repeated(f"{what}; - or none for stdin.", None, "FILE", is_positional=True, names="path")


def output_option(help: str, metavar: str = "FILE") -> Any:
    return option(help, OUTPUT, metavar, flags=("-o", "--output"), names="path")


@dataclass(frozen=True, kw_only=True, init=False, eq=False, repr=False)
class WorkSettings(Options):
    """The settings that every job has, and the Trainer too."""

    jobs: int | None = number("Threads or processes. Default: the usable CPUs.", RUNNING, flags=("-j", "--jobs"))
    allow_lossy: bool = switch("Go on after a stop that protects the data, with a warning.", RUNNING)


@dataclass(frozen=True, kw_only=True, init=False, eq=False, repr=False)
class JobSettings(WorkSettings):
    """The settings that every job has."""

    config: StrPath | None = option("Take flags and inputs from this TOML file.", RUNNING, "FILE")
    quiet: ClassVar[bool] = switch("Print only warnings and errors.", RUNNING, flags=("-q", "--quiet"))
    strict: bool = switch("Fail at any warning, and replace no output.", RUNNING)
    summary: StrPath | None = option("Write the figures and warnings as JSON.", RUNNING, "FILE", names="path")


@dataclass(frozen=True, kw_only=True, init=False, eq=False, repr=False)
class LoadSettings(JobSettings):
    """The settings that supply what a bare vocabulary file does not say."""

    preset: str | None = option("The split rule for bare merges, ranks or vocab.txt.", TOKENIZER, choices=READABLE)
    pattern: str | None = option("The same, as a pattern.", TOKENIZER, "REGEX")
    vocab: StrPath | None = option("The vocabulary for bare merges.", TOKENIZER, "FILE", names="path")
    lang: str | None = option("The language, for XLM, NLLB, mBART and Whisper.", TOKENIZER, "CODE")

    def load(self, tokenizer: "TokenizerName | None", *, literal_special: bool = False) -> Pipeline:
        """Load the job's main tokenizer, to which the options for bare files apply."""
        hints = {"preset": self.preset, "pattern": self.pattern, "vocab": optional_path(self.vocab)}
        return load_tokenizer(tokenizer, self.lang, literal_special, as_target=False, **hints)


@dataclass(frozen=True, init=False, eq=False, repr=False)
class CodingSettings(LoadSettings):
    """The settings that encode and decode share."""

    inputs: Inputs = inputs_option()
    tokenizer: "TokenizerName | None" = option(
        "A file, a model directory, a Hub name or a URL. Default: $TOKCLI_TOKENIZER, else ./tokenizer.json.",
        TOKENIZER,
        "NAME",
        flags=("-t", "--tokenizer"),
        names="tokenizer",
    )
    _: KW_ONLY
    dictionary: "TokenizerName | None" = option(
        "Use this dictionary's ids for the tokens.", DICTIONARIES, "FILE", names="tokenizer"
    )
    no_sync: bool = switch("Do not wait for the disk to have the output.", OUTPUT)


def load_tokenizer(
    tokenizer: "TokenizerName | None",
    lang: str | None = None,
    literal_special: bool = False,
    *,
    as_target: bool = False,
    **hints: str | None,
) -> Pipeline:
    name = tokenizer_name(tokenizer)
    if name == DEFAULT_TOKENIZER and not files.exists(name):
        raise TokenizerError(
            f"there is no ./tokenizer.json; name a tokenizer with {flag('-t')}, or make one with tokcli train"
        )
    if name is not None:
        return load_pipeline(name, lang=lang, literal_special=literal_special, as_target=as_target, **hints)
    if save := getattr(tokenizer, "save_pretrained", None):  # It is one of transformers'.
        with files.temporary_directory() as directory:
            save(directory)
            return load_pipeline(directory, lang=lang, literal_special=literal_special, as_target=as_target, **hints)
    if not isinstance(tokenizer, HoldsPipeline):
        raise UsageError(
            f"expected a tokenizer of tokcli or transformers, or its name, found {quote(tokenizer)}; give what "
            "tokcli.load takes"
        )
    if any(hints.values()):
        raise UsageError(
            f"this Tokenizer is whole; {flag('--preset')}, {flag('--pattern')} and {flag('--vocab')} are for bare "
            "merges and ranks"
        )
    pipeline = tokenizer._pipeline
    if as_target:
        pipeline = target_side(pipeline, lang)
    elif lang:
        pipeline = Pipeline(with_language(pipeline.definition, lang, "this"))
    return Pipeline(pipeline.definition, literal_special=True) if literal_special else pipeline


def with_dictionary(pipeline: Pipeline, dictionary: "TokenizerName | None") -> Pipeline:
    if dictionary is None:
        return pipeline
    from tokcli.formats import dictionary as dictionaries

    return dictionaries.with_dictionary(pipeline, tokenizer_name(dictionary) or load_tokenizer(dictionary))


def tokenizer_name(tokenizer: "TokenizerName | None") -> str | None:
    """Return a tokenizer's path or Hub name, or the default one. A Tokenizer object has none."""
    if tokenizer is None:
        return os.environ.get("TOKCLI_TOKENIZER") or DEFAULT_TOKENIZER
    return os.fspath(tokenizer) if isinstance(tokenizer, str | os.PathLike) else None


def tokenizer_files(*tokenizers: "TokenizerName | None") -> list[str]:
    """List the files that these tokenizers may be read from, which no output may replace."""
    paths = []
    for name in filter(None, (tokenizer_name(tokenizer) for tokenizer in tokenizers if tokenizer is not None)):
        directory = name if files.is_directory(name) else os.path.dirname(name)
        companions = ("tokenizer.json", "vocab.json", "vocab.txt", "merges.txt", *CONFIG_FILES)
        paths += [name, *(os.path.join(directory, file) for file in companions)]
    return paths


@dataclass(frozen=True, kw_only=True, init=False, eq=False, repr=False)
class CorpusSettings(JobSettings):
    """The settings of a job that reads text."""

    glob: Texts = repeated("Read only these files of a directory or archive.", INPUT, "PATTERN")
    gitignore: bool = switch("Leave out the files that Git ignores.", INPUT)
    input_format: str | None = option("Default: by suffix. raw detects nothing.", INPUT, choices=tuple(INPUT_FORMATS))
    unit: str | None = option("What a document is, in plain text.", INPUT, choices=UNITS)
    separator: str | None = option(r"What stands between documents; \n is a line end.", INPUT, "STR", has_escapes=True)
    field: str | int | None = option(
        "Where a record has its text: a name, a dotted path or a number. Default: text.", INPUT, "NAME", also=(int,)
    )
    template: str | None = option(
        r"Join several fields into a document: '{question}\n{answer}'.", INPUT, "STR", has_escapes=True
    )
    header: bool | str | None = option(
        "Whether the first row is one, if --field is a number.", TABLES, "ANSWER", choices=("yes", "no"), also=(bool,)
    )
    delimiter: str | None = option("Between a table's columns. Default: by content.", TABLES, "CHAR", has_escapes=True)
    encoding: str | None = option("Default: UTF-8, or what a BOM says.", INPUT, "CHARSET")
    errors: str = option("For bad bytes and bad records.", INPUT, "POLICY", choices=ERROR_POLICIES, default="strict")

    def read_options(self, default_unit: str = "line", *, for_training: bool = False) -> ReadOptions:
        if self.header not in (None, True, False, "yes", "no"):
            raise UsageError(f"{flag('--header')} cannot be {quote(self.header)}; give True or False")
        return ReadOptions.chosen(
            input_format=self.input_format,
            unit=self.unit,
            default_unit=default_unit,
            separator=self.separator,
            field=None if self.field is None else str(self.field),
            template=self.template,
            gitignore=bool(self.gitignore),
            header=None if self.header is None else self.header in (True, "yes"),
            delimiter=self.delimiter,
            encoding=self.encoding,
            errors=self.errors,
            for_training=for_training,
        )

    def refuse_input_options(self, needed: str) -> None:
        for name, spec in INPUT_OPTIONS.items():
            if getattr(self, name) != spec.default:
                raise UsageError(f"{spec.named} says how to read a corpus; add {needed}, or leave it out")


INPUT_OPTIONS = {name: spec for name, spec in declared(CorpusSettings).items() if spec.group in (INPUT, TABLES)}


@dataclass(frozen=True, kw_only=True, init=False, eq=False, repr=False)
class DividedSettings(CorpusSettings):
    """The settings of a job that can be divided among machines."""

    slice: str | None = option("Take only slice I of N of the input; I is from 0.", MACHINES, "I/N")
    ray: str | None = option(
        "Run on this Ray cluster: HOST:PORT, or auto. -j is then a task's CPUs.", MACHINES, "ADDRESS"
    )


def chat_template_in(path: StrPath) -> str:
    """Read a template that is going to be saved, and refuse one that does not compile."""
    from tokcli.rows.chat.template import compile_template

    compile_template(template := read_chat_template(path_of(path)))
    return template


def check_division(slice_: str | None, ray: str | None, sources: Sequence[Source]) -> None:
    if slice_ is not None and ray is not None:
        raise UsageError(f"{flag('--ray')} divides the input itself; leave out {flag('--slice')}")
    if slice_ is None and ray is None:
        return
    pipe = next((source for source in sources if not source.is_repeatable), None)
    if pipe or not sources:
        named, name = flag("--ray") if slice_ is None else flag("--slice"), pipe.name if pipe else flag("--text")
        raise UsageError(f"{named} divides files, and {name} is not one; save it to a file")
