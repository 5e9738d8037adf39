"""The options that several commands have."""

import os
import re
from collections.abc import Sequence
from typing import Any, Self

from tokcli.cli.options import MACHINES, Command, option
from tokcli.corpus.options import ERROR_POLICIES, INPUT_FORMATS, UNITS, ReadOptions
from tokcli.corpus.reader import open_sources
from tokcli.corpus.sources import Source
from tokcli.errors import TokenizerError, UsageError
from tokcli.execution.threads import thread_count
from tokcli.formats.hf.config import CONFIG_FILES
from tokcli.formats.loading import load_pipeline
from tokcli.pipeline.pipeline import Pipeline
from tokcli.pipeline.presets import READABLE

DEFAULT_TOKENIZER = "tokenizer.json"
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "0": "\0", "\\": "\\"}


class ChoosesDocuments(Command):
    glob: Sequence[str] = option(
        "--glob", repeatable=True, metavar="PATTERN", group="Input", help="Read only these files of a directory."
    )
    input_format: str | None = option(
        "--input-format",
        choices=INPUT_FORMATS,
        group="Input",
        help="Default: by suffix. raw detects nothing.",
    )
    unit: str | None = option("--unit", choices=UNITS, group="Input", help="What a document is, in plain text.")
    separator: str | None = option(
        "--separator", metavar="STR", group="Input", help=r"What stands between documents; \n is a line end."
    )
    field: str | None = option(
        "--field",
        metavar="NAME",
        group="Input",
        help="A name, a dotted path or a column number. Default: text.",
    )
    header: str | None = option(
        "--header",
        choices=("yes", "no"),
        metavar="ANSWER",
        group="Input",
        help="Whether a table has one, with a column number.",
    )
    encoding: str | None = option(
        "--encoding", metavar="CHARSET", group="Input", help="Default: UTF-8, or what a BOM says."
    )
    errors: str = option(
        "--errors",
        choices=ERROR_POLICIES,
        default="strict",
        metavar="POLICY",
        group="Input",
        help="For bad bytes and bad records.",
    )

    def refuse_input_flags(self, needed: str) -> None:
        for name, spec in ChoosesDocuments.declared().items():
            if spec.group == "Input" and getattr(self, name) != spec.default:
                raise UsageError(f"{spec.flags[0]} says how to read a corpus; add {needed}, or leave it out")

    def read_options(self, default_unit: str) -> ReadOptions:
        return ReadOptions.chosen(
            input_format=self.input_format,
            unit=self.unit,
            default_unit=default_unit,
            separator=self.separator and re.sub(r"\\[nrt0\\]", lambda match: _ESCAPES[match[0][1]], self.separator),
            field=self.field,
            header=None if self.header is None else self.header == "yes",
            encoding=self.encoding,
            errors=self.errors,
        )


class ReadsText(ChoosesDocuments):
    inputs: Sequence[str] = option(repeatable=True, metavar="FILE", help="Files or directories; - or none for stdin.")

    def sources(self, options: ReadOptions, *, takes_counts: bool = False) -> list[Source]:
        return open_sources(self.inputs, self.glob, options, takes_counts=takes_counts)


class Distributes(Command):
    slice: str | None = option(
        "--slice", metavar="I/N", group=MACHINES, help="Take only slice I of N of the input; I is from 0."
    )
    ray: str | None = option(
        "--ray",
        metavar="ADDRESS",
        group=MACHINES,
        help="Run on this Ray cluster: HOST:PORT, or auto. -j is then a task's CPUs.",
    )

    def check_division(self, sources: Sequence[Source]) -> None:
        if self.slice is not None and self.ray is not None:
            raise UsageError("--ray divides the input itself; leave out --slice")
        pipe = next((source for source in sources if not source.is_repeatable), None)
        if self.divides_input and (pipe or not sources):
            flag, name = "--ray" if self.slice is None else "--slice", pipe.name if pipe else "--text"
            raise UsageError(f"{flag} divides files, and {name} is not one; save it to a file")

    @property
    def divides_input(self) -> bool:
        return self.slice is not None or self.ray is not None

    def on_a_worker(self) -> Self:
        """A copy, to be pickled."""
        return type(self)(
            **vars(self) | {"jobs": thread_count(1 if self.jobs is None else self.jobs, is_compiled=True)}
        )


class ReadsBareFiles(Command):
    preset: str | None = option(
        "--preset", choices=READABLE, group="Tokenizer", help="The split rule for bare merges, ranks or vocab.txt."
    )
    pattern: str | None = option("--pattern", metavar="REGEX", group="Tokenizer", help="The same, as a pattern.")
    vocab: str | None = option("--vocab", metavar="FILE", group="Tokenizer", help="The vocabulary for bare merges.")
    lang: str | None = option("--lang", metavar="CODE", group="Tokenizer", help="The language, for XLM. Default: en.")

    def load_bare(self, name: str, *, lang: str | None = None, literal_special: bool = False) -> Pipeline:
        if name == DEFAULT_TOKENIZER and not os.path.exists(DEFAULT_TOKENIZER):
            raise TokenizerError(
                "there is no ./tokenizer.json; name a tokenizer with -t, or make one with tokcli train"
            )
        hints: dict[str, Any] = {"preset": self.preset, "pattern": self.pattern, "vocab": self.vocab}
        return load_pipeline(name, **hints, lang=lang or self.lang, literal_special=literal_special)


class UsesTokenizer(ReadsBareFiles):
    tokenizer: str | None = option(
        "-t",
        "--tokenizer",
        metavar="NAME",
        group="Tokenizer",
        help="A file, a model directory or a Hub name. Default: $TOKCLI_TOKENIZER, else ./tokenizer.json.",
    )
    dictionary: str | None = option(
        "--dictionary", metavar="FILE", group="Tokenizer", help="Use this dictionary's ids for the tokens."
    )

    @property
    def tokenizer_name(self) -> str:
        return default_tokenizer() if self.tokenizer is None else self.tokenizer

    @property
    def tokenizer_files(self) -> list[str]:
        return [*tokenizer_files(self.tokenizer_name), *filter(None, (self.vocab, self.dictionary))]

    def load(self, *, literal_special: bool = False) -> Pipeline:
        return self.load_with(self.tokenizer_name, self.lang, self.dictionary, literal_special)

    def load_with(self, name: str, lang: str | None, dictionary: str | None, literal_special: bool) -> Pipeline:
        load = self.load_bare if name == self.tokenizer_name else load_pipeline
        pipeline = load(name, lang=lang, literal_special=literal_special)
        if dictionary is None:
            return pipeline
        from tokcli.formats.dictionary import with_dictionary

        return with_dictionary(pipeline, dictionary)


def default_tokenizer() -> str:
    return os.environ.get("TOKCLI_TOKENIZER") or DEFAULT_TOKENIZER


def tokenizer_files(name: str) -> list[str]:
    directory = name if os.path.isdir(name) else os.path.dirname(name)
    companions = ("tokenizer.json", "vocab.json", "vocab.txt", "merges.txt", *CONFIG_FILES)
    return [name, *(os.path.join(directory, file) for file in companions)]


class SetsRoles(Command):
    bos_token: str | None = option("--bos-token", metavar="TOKEN", group="Special tokens", help="The BOS token.")
    eos_token: str | None = option("--eos-token", metavar="TOKEN", group="Special tokens", help="The EOS token.")
    pad_token: str | None = option("--pad-token", metavar="TOKEN", group="Special tokens", help="The PAD token.")

    @property
    def roles(self) -> dict[str, str]:
        chosen = {"bos": self.bos_token, "eos": self.eos_token, "pad": self.pad_token}
        return {role: token for role, token in chosen.items() if token is not None}
