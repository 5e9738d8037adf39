"""The formats of tokenizer files: the module that reads and writes each, and the names that go with it."""

import os
from importlib import import_module
from typing import NamedTuple

from tokcli.errors import UsageError
from tokcli.formats.export import Export, Format
from tokcli.pipeline.pipeline import Pipeline
from tokcli.storage.output import names_directory


class _Entry(NamedTuple):
    """Where a format is defined, and how its files are named."""

    module: str  # It has a Format under the format's name in capitals, and is imported on use.
    usual_name: str | None = None  # None for a format that is only read
    implied_by: tuple[str, ...] = ()  # the suffixes and the whole names that choose it for writing


# `detection.format_of` tells a file's format by its content.
_FORMATS = {
    "hf": _Entry("hf.tokenizer_json", "tokenizer.json", (".json",)),
    "hf2": _Entry("hf.tokenizer_json", "tokenizer.json"),
    "dir": _Entry("hf.model_directory", ""),
    "vocab-merges": _Entry("hf.vocab_files", "merges.txt", ("vocab.json", "merges.txt")),
    "vocab-json": _Entry("hf.vocab_files"),
    "vocab-txt": _Entry("hf.vocab_files", "vocab.txt", ("vocab.txt",)),
    "tiktoken": _Entry("tiktoken.ranks", "tokenizer.tiktoken", (".tiktoken",)),
    "tekken": _Entry("tiktoken.tekken"),
    "sentencepiece": _Entry("sentencepiece.model_file", "tokenizer.model", (".model",)),
    "gguf": _Entry("gguf.vocabulary", "tokenizer.gguf", (".gguf",)),
    "fastbpe": _Entry("codes.merges", "codes"),
    "subword-nmt": _Entry("codes.merges", "codes"),
    "fairseq": _Entry("codes.fairseq", "dict.txt", ("dict.txt",)),
}
WRITABLE = {name: entry.usual_name for name, entry in _FORMATS.items() if entry.usual_name is not None}
_IMPLIED = {hint: name for name, entry in _FORMATS.items() for hint in entry.implied_by}


def format_named(name: str) -> Format:
    found: Format = getattr(import_module(f"tokcli.formats.{_FORMATS[name].module}"), name.upper().replace("-", "_"))
    return found


def implied_format(path: str) -> str | None:
    name = os.path.basename(path)
    return "dir" if names_directory(path) else _IMPLIED.get(name) or _IMPLIED.get(os.path.splitext(name)[1].lower())


class Destination(NamedTuple):
    """The format and the place that `convert` or `save` writes to."""

    format: str
    directory: str
    name: str  # of the main file; empty for a model directory
    makes_directory: bool

    @classmethod
    def of(cls, path: str, chosen: str | None) -> "Destination":
        directory, name = os.path.split(path)
        implied = implied_format(path)
        format_ = chosen or implied
        if format_ is None:
            raise UsageError(f"{path} does not say which format to write; give --to {'|'.join(WRITABLE)}")
        if format_ == "vocab-merges" and implied == format_:
            return cls(format_, directory, WRITABLE[format_], True)
        if names_directory(path) or format_ in ("dir", "vocab-merges"):
            return cls(format_, path, WRITABLE[format_], True)
        return cls(format_, directory, name, False)

    def path(self, name: str) -> str:
        return os.path.join(self.directory, name)

    def export(self, pipeline: Pipeline) -> Export:
        if pipeline.base and self.format != "dir":
            raise UsageError("only a directory holds Marian's two SentencePiece models; name one, with a final /")
        write = format_named(self.format).write
        assert write
        return write(pipeline, self.name)
