"""The formats of tokenizer files: the module that reads and writes each, its names, and how it is recognised.

A file's content says which format it is in. A name settles only what the content leaves open.
"""

import os
import re
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import NamedTuple, NoReturn

from tokcli.core.errors import TokenizerError, UsageError, flag, quote
from tokcli.engine.models.base import Model
from tokcli.engine.models.bpe import Bpe, FastBpe
from tokcli.engine.models.unigram import Unigram
from tokcli.engine.pipeline.definition import Definition
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.storage import files
from tokcli.storage.compression import compression_of
from tokcli.storage.output import names_directory
from tokcli.storage.text import BOM

FILE_SUFFIXES = (".json", ".txt", ".model", ".gguf", ".tiktoken", ".spm")  # A name with one is a path, and no Hub name.

_SAMPLE_LINES, _SAMPLE_BYTES = 200, 1 << 14
_PIECE = re.compile(rb"\n[\x02-\x7f]\n[\x01-\x7f].{1,127}?[\x15\x18]", re.DOTALL)  # protobuf: a list's first text
_RANK = rb"(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{4}|[A-Za-z0-9+/]{3}=|[A-Za-z0-9+/]{2}==)[ \t]+[0-9]+"
_COUNTED = rb"\S+[ \t]+[0-9]+(?: #fairseq:overwrite)?"
_MERGE = rb"#version|\S+ \S+( [0-9]+)?[ \t]*(\r|\n|\Z)"
_JSON_START = re.compile(rb'\s*\{\s*"')
_TEKKEN_RANK = rb'"token_bytes"\s*:\s*"AA=="'
# Files that users may take for a tokenizer, by how they start.
_FOREIGN = {
    rb"(?s).{4}\0{4}\{\s*\"": "a safetensors file of weights",
    rb"PK\x03\x04": "a zip archive, such as PyTorch's weights",
    rb"\x80[\x02-\x05]": "a Python pickle",
    rb"\x1f\x8b": "a gzip archive",
    rb"lmgg|fmgg|tjgg": "a GGML file, from before GGUF",
    rb"[01] b?'\\x00' 1\s": "an RWKV vocabulary",
    rb"<\w+>\t-?0\r?\n\S+\t-?[0-9]": "SentencePiece's listing of a model's pieces",
}


class Export(NamedTuple):
    """The files of a converted tokenizer, and what the conversion could not keep."""

    files: dict[str, bytes]  # by name; the first is the one to load
    losses: Sequence[str] = ()  # what the format cannot express, which may change ids
    notes: Sequence[str] = ()  # what only the format's own library does differently


class Format(NamedTuple):
    """How one format is read and written. Files that have no reader here are read as those of another format."""

    read: Callable[..., Definition] | None = None
    write: Callable[[Pipeline, str], Export] | None = None
    takes: tuple[str, ...] = ("data",)  # the reader's parameters, of path, data, preset, pattern and vocab
    holds_settings: bool = True  # a chat template
    # These two judge what shows before a vocabulary is trained: the kind of model, and whatever else has no place.
    holds_model: Callable[[Pipeline], bool] = lambda pipeline: True
    obstacle: Callable[[Pipeline], str | None] = lambda pipeline: None


def kind_of(model: Model) -> str:
    return "BPE" if isinstance(model, Bpe | FastBpe) else type(model).__name__


def is_plain_bpe(model: Model) -> bool:
    return isinstance(model, Bpe) and not (model.prefix or model.suffix)


def is_bpe_of_bytes(pipeline: Pipeline) -> bool:
    return pipeline.is_byte_level and is_plain_bpe(pipeline.definition.model)


def is_scored(pipeline: Pipeline) -> bool:
    """Tell whether SentencePiece's pieces and scores can spell the model."""
    model = pipeline.definition.model
    return not pipeline.is_byte_level and (is_plain_bpe(model) or isinstance(model, Unigram))


def normalizer_of_bytes(pipeline: Pipeline) -> str | None:
    has_one = pipeline.is_byte_level and pipeline.components["normalizer"]
    return "the normalizer of a byte-level model" if has_one else None


def cannot_hold(format_: str, what: str) -> NoReturn:
    """Not even with a loss."""
    raise TokenizerError(f"{format_} cannot hold {what}; choose another format, such as {flag('--to', 'hf')}")


def tokens_by_id(pipeline: Pipeline) -> list[str]:
    if pipeline.vocab_size > 2 * len(pipeline.tokens) + (1 << 16):
        cannot_hold("a format that lists every id", "ids that are mostly gaps")
    return [pipeline.tokens[id_] if id_ in pipeline.tokens else filler(id_) for id_ in range(pipeline.vocab_size)]


def filler(id_: int) -> str:
    """Return what stands for an id with no token, in a format that cannot skip one."""
    return f"[PAD{id_}]"


def splittable_merges(merges: list[tuple[str, str]], format_: str) -> tuple[list[str], list[str]]:
    """Return the merges as `left right`, less those that could not be read back, and what that loses."""
    lines = [f"{left} {right}" for left, right in merges]
    unfit = {line for line in lines if line.count(" ") > 1 or "\n" in line or "\r" in line}
    first = next((merge for merge, line in zip(merges, lines, strict=True) if line in unfit), None)
    loss = f"{format_} cannot hold a merge with a space or a line end in it, such as {quote(first)}"
    return [line for line in lines if line not in unfit], [loss] * bool(unfit)


def template_note(pipeline: Pipeline, library: str) -> list[str]:
    before, after = (" ".join(pipeline.tokens.get(id_, "?") for id_ in ids) for ids in pipeline.template.around(True))
    template = f"{before} TEXT {after}".strip()
    return [f"{library} has no place for the post-processor `{template}`; add those tokens yourself"] * bool(
        before or after
    )


class _Entry(NamedTuple):
    """Where a format is defined, and how its files are named."""

    module: str  # It has a Format under the format's name in capitals, and is imported on use.
    usual_name: str | None = None  # None for a format that is only read
    implied_by: tuple[str, ...] = ()  # the suffixes and the whole names that choose it for writing


# `format_of` tells a file's format by its content.
_FORMATS = {
    "hf": _Entry("tokenizer_json", "tokenizer.json", (".json",)),
    "hf2": _Entry("tokenizer_json", "tokenizer.json"),
    "dir": _Entry("model_directory", ""),
    "vocab-merges": _Entry("bare_files", "merges.txt", ("vocab.json", "merges.txt")),
    "vocab-json": _Entry("bare_files"),
    "vocab-txt": _Entry("bare_files", "vocab.txt", ("vocab.txt",)),
    "tiktoken": _Entry("tiktoken", "tokenizer.tiktoken", (".tiktoken",)),
    "tekken": _Entry("tiktoken"),
    "sentencepiece": _Entry("sentencepiece", "tokenizer.model", (".model",)),
    "gguf": _Entry("gguf", "tokenizer.gguf", (".gguf",)),
    "fastbpe": _Entry("bare_files", "codes"),
    "subword-nmt": _Entry("bare_files", "codes"),
    "fairseq": _Entry("fairseq", "dict.txt", ("dict.txt",)),
}
WRITABLE = {name: entry.usual_name for name, entry in _FORMATS.items() if entry.usual_name is not None}
_IMPLIED = {hint: name for name, entry in _FORMATS.items() for hint in entry.implied_by}


def tokenizer_format(name: str) -> Format:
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
            raise UsageError(f"{path} does not say which format to write; give {flag('--to')} {'|'.join(WRITABLE)}")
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
        write = tokenizer_format(self.format).write
        assert write
        return write(pipeline, self.name)


def is_gguf(path: str) -> bool:
    """Asked before the file is read, since the weights come with it."""
    return re.match(rb"GGUF(?:[^\0]\0\0\0|\0\0\0[^\0])", files.read_start(path, 8)) is not None


def is_json(name: str, data: bytes) -> bool:
    return name.lower().endswith(".json") or bool(_JSON_START.match(data))


def foreign_format(path: str) -> str | None:
    """Return what a file is, if it is of a known kind that tokcli does not read."""
    start = b"" if compression_of(path) else files.read_start(path, 64)  # such a file is read through its compression
    return next((name for pattern, name in _FOREIGN.items() if re.match(pattern, start)), None)


def format_of_file(path: str) -> str | None:
    """This is like `format_of`, but goes by the file's start alone, and knows GGUF too."""
    if is_gguf(path):
        return "gguf"
    start = files.read_start(path, _SAMPLE_BYTES + 1).removeprefix(BOM)
    return format_of(os.path.basename(path), start) if start and not foreign_format(path) else None


def _is_tekken(data: bytes) -> bool:
    at = data.find(b'"token_bytes"', 0, _SAMPLE_BYTES * 64)
    return at >= 0 and bool(re.search(_TEKKEN_RANK, data[at : _SAMPLE_BYTES * 64]))


def format_of(name: str, data: bytes) -> str:
    """Return the name of a format in the registry."""
    if _PIECE.match(data):
        return "sentencepiece"
    if _JSON_START.match(data) and _is_tekken(data):
        return "tekken"
    if re.search(rb'"model"\s*:\s*\{', data):
        return "hf"
    lines = [line.strip() for line in data[:_SAMPLE_BYTES].splitlines()[:_SAMPLE_LINES] if line.strip()]
    lines = lines[:-1] if len(data) > _SAMPLE_BYTES else lines  # the last may be cut
    has_ranks = lines and all(re.fullmatch(_RANK, line) for line in lines[:20]) and any(b"=" in line for line in lines)
    if has_ranks or (name.lower().endswith(".tiktoken") and not _JSON_START.match(data)):
        return "tiktoken"
    if is_json(name, data):
        return "vocab-json" if re.fullmatch(r".*vocab.*\.json|encoder\.json", name) else "hf"
    if lines and all(re.fullmatch(_COUNTED, line) for line in lines) and not re.search("merges|codes", name):
        return "fairseq"
    return "vocab-merges" if re.match(_MERGE, data) else "vocab-txt"
