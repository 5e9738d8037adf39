"""The formats that a tokenizer can be written in, and where each goes."""

import os
from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple

from tokcli.errors import UsageError
from tokcli.formats.export import Export
from tokcli.pipeline.pipeline import Pipeline
from tokcli.storage.output import names_directory


class _Format(NamedTuple):
    """How one tokenizer format is written and usually named."""

    writer: str  # a module and its function, imported on use
    usual_name: str
    holds_settings: bool = True  # a chat template


FORMATS = {
    "hf": _Format("saving.write_json", "tokenizer.json", holds_settings=False),
    "hf2": _Format("hf.version_2_writer.write_version_2", "tokenizer.json", holds_settings=False),
    "dir": _Format("saving.write_directory", ""),
    "vocab-merges": _Format("hf.vocab_files.write_vocab_merges", "merges.txt"),
    "vocab-txt": _Format("hf.vocab_files.write_vocab_txt", "vocab.txt"),
    "tiktoken": _Format("tiktoken.ranks.write_tiktoken", "tokenizer.tiktoken"),
    "sentencepiece": _Format("sentencepiece.model_file.write_sentencepiece", "tokenizer.model", holds_settings=False),
    "gguf": _Format("gguf.writer.write_gguf", "tokenizer.gguf"),
    "fastbpe": _Format("codes.merges.write_fastbpe", "codes"),
    "subword-nmt": _Format("codes.merges.write_subword_nmt", "codes"),
    "fairseq": _Format("codes.fairseq.write_fairseq", "dict.txt"),
}
_OF_NAME = {"vocab.json": "vocab-merges", "merges.txt": "vocab-merges", "vocab.txt": "vocab-txt", "dict.txt": "fairseq"}
_OF_SUFFIX = {".json": "hf", ".tiktoken": "tiktoken", ".model": "sentencepiece", ".gguf": "gguf"}


def implied_format(path: str) -> str | None:
    name = os.path.basename(path)
    return "dir" if names_directory(path) else _OF_NAME.get(name) or _OF_SUFFIX.get(os.path.splitext(name)[1].lower())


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
            raise UsageError(f"{path} does not say which format to write; give --to {'|'.join(FORMATS)}")
        if format_ == "vocab-merges" and implied == format_:
            return cls(format_, directory, FORMATS[format_].usual_name, True)
        if names_directory(path) or format_ in ("dir", "vocab-merges"):
            return cls(format_, path, FORMATS[format_].usual_name, True)
        return cls(format_, directory, name, False)

    def path(self, name: str) -> str:
        return os.path.join(self.directory, name)

    def export(self, pipeline: Pipeline) -> Export:
        if pipeline.base and self.format != "dir":
            raise UsageError("only a directory holds Marian's two SentencePiece models; name one, with a final /")
        module, _, function = FORMATS[self.format].writer.rpartition(".")
        write: Callable[[Pipeline, str], Export] = getattr(import_module(f"tokcli.formats.{module}"), function)
        return write(pipeline, self.name)
