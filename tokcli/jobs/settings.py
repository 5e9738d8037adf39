"""The settings that several jobs share. Each field is the flag of the same name."""

import contextlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, TypeAlias

from tokcli.amounts import whole_number
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.sources import Source
from tokcli.errors import TokenizerError, UsageError, quote
from tokcli.formats.hf.config import CONFIG_FILES
from tokcli.formats.loading import load_pipeline
from tokcli.kernels.blocks import utf8
from tokcli.pipeline.pipeline import Pipeline
from tokcli.storage import files
from tokcli.storage.files import StrPath

if TYPE_CHECKING:
    from tokcli.tokenizer import Tokenizer

DEFAULT_TOKENIZER = "tokenizer.json"
EXCLUSIVE_FLAGS = (("field", "template"), ("unit", "separator"))
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "0": "\0", "\\": "\\"}

Paths: TypeAlias = StrPath | Iterable[StrPath]
# An input is a path, or a table with a "path" and that source's own input flags, "weight" and "budget".
Inputs: TypeAlias = StrPath | Mapping[str, Any] | Iterable[StrPath | Mapping[str, Any]]
ByPath: TypeAlias = str | Sequence[str] | Mapping[Any, Any]  # PATH=VALUE, several of those, or a dict
Texts: TypeAlias = str | Sequence[str]
TokenizerName: TypeAlias = "Tokenizer | StrPath"


def listed(value: Any) -> tuple[Any, ...]:
    """A repeatable option takes one value or several."""
    if value is None:
        return ()
    is_one = isinstance(value, str | bytes | os.PathLike | Mapping) or not isinstance(value, Iterable)
    return (value,) if is_one else tuple(value)


def unescaped(flag: str, value: Any) -> Any:
    """In a shell and in a config file, \\n stands for a line end in the flags that need one."""
    if not (flag in ("separator", "delimiter", "template") and isinstance(value, str)):
        return value
    return re.sub(r"\\[nrt0\\]", lambda match: _ESCAPES[match[0][1]], value)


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


@dataclass(frozen=True, kw_only=True, init=False, eq=False, repr=False)
class JobSettings:
    """The settings that every job has."""

    config: StrPath | None = None
    jobs: int | None = None
    strict: bool = False
    allow_lossy: bool = False
    summary: StrPath | None = None
    preset: str | None = None
    pattern: str | None = None
    vocab: StrPath | None = None
    lang: str | None = None

    def __post_init__(self) -> None:
        for entry in fields(self):
            value = getattr(self, entry.name)
            if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
                object.__setattr__(self, entry.name, tuple(value))  # A generator, such as Path.glob's, is read once.
            elif isinstance(value, str | float) and entry.type in (int, int | None):
                with contextlib.suppress(ValueError):  # The job's own check then names the range.
                    object.__setattr__(self, entry.name, whole_number(value))

    def load(self, tokenizer: "TokenizerName | None", *, literal_special: bool = False) -> Pipeline:
        """Load the job's main tokenizer, to which the options for bare files apply."""
        hints = {"preset": self.preset, "pattern": self.pattern, "vocab": optional_path(self.vocab)}
        return load_tokenizer(tokenizer, self.lang, literal_special, as_target=False, **hints)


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
        raise TokenizerError("there is no ./tokenizer.json; name a tokenizer with -t, or make one with tokcli train")
    if name is not None:
        return load_pipeline(name, lang=lang, literal_special=literal_special, as_target=as_target, **hints)
    from tokcli.tokenizer import Tokenizer, pipeline_of

    if not isinstance(tokenizer, Tokenizer):
        raise UsageError(
            f"expected a tokcli.Tokenizer or its name, found {quote(tokenizer)}; give what tokcli.load takes"
        )
    if any(hints.values()):
        raise UsageError("this Tokenizer is whole; --preset, --pattern and --vocab are for bare merges and ranks")
    pipeline = pipeline_of(tokenizer, lang, as_target=as_target)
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

    glob: Texts = ()
    gitignore: bool = False
    input_format: str | None = None
    unit: str | None = None
    separator: str | None = None
    field: str | int | None = None
    template: str | None = None
    header: bool | str | None = None
    delimiter: str | None = None
    encoding: str | None = None
    errors: str = "strict"

    def read_options(self, default_unit: str = "line", *, for_training: bool = False) -> ReadOptions:
        if self.header not in (None, True, False, "yes", "no"):
            raise UsageError(f"--header cannot be {quote(self.header)}; give True or False")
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
        for entry in fields(CorpusSettings)[len(fields(JobSettings)) :]:
            if getattr(self, entry.name) != entry.default:
                flag = "--" + entry.name.replace("_", "-")
                raise UsageError(f"{flag} says how to read a corpus; add {needed}, or leave it out")


def chat_template_in(path: StrPath) -> str:
    """Read a template that is going to be saved, and refuse one that does not compile."""
    from tokcli.chat.sandbox import compile_template
    from tokcli.formats.hf.config import read_chat_template

    compile_template(template := read_chat_template(path_of(path)))
    return template


def roles_of(bos: str | None, eos: str | None, pad: str | None) -> dict[str, str]:
    return {role: token for role, token in {"bos": bos, "eos": eos, "pad": pad}.items() if token is not None}


def check_division(slice_: str | None, ray: str | None, sources: Sequence[Source]) -> None:
    if slice_ is not None and ray is not None:
        raise UsageError("--ray divides the input itself; leave out --slice")
    if slice_ is None and ray is None:
        return
    pipe = next((source for source in sources if not source.is_repeatable), None)
    if pipe or not sources:
        flag, name = "--ray" if slice_ is None else "--slice", pipe.name if pipe else "--text"
        raise UsageError(f"{flag} divides files, and {name} is not one; save it to a file")
