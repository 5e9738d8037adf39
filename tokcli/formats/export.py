"""What the module of a tokenizer format declares, and what its writer gives back."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

from tokcli.errors import TokenizerError
from tokcli.models.base import Model
from tokcli.models.bpe import Bpe
from tokcli.models.fastbpe import FastBpe
from tokcli.models.unigram import Unigram
from tokcli.pipeline.definition import Definition
from tokcli.pipeline.pipeline import Pipeline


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
    raise TokenizerError(f"{format_} cannot hold {what}; choose another format, such as --to hf")


def tokens_by_id(pipeline: Pipeline) -> list[str | None]:
    if pipeline.vocab_size > 2 * len(pipeline.tokens) + (1 << 16):
        cannot_hold("a format that lists every id", "ids that are mostly gaps")
    return [pipeline.tokens.get(id_) for id_ in range(pipeline.vocab_size)]


def filler(id_: int) -> str:
    """Return what stands for an id with no token, in a format that cannot skip one."""
    return f"[PAD{id_}]"


def template_note(pipeline: Pipeline, library: str) -> list[str]:
    before, after = (" ".join(pipeline.tokens.get(id_, "?") for id_ in ids) for ids in pipeline.template.around(True))
    template = f"{before} TEXT {after}".strip()
    return [f"{library} has no place for the template `{template}`; add those tokens yourself"] * bool(before or after)
