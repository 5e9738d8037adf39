"""What a writer of a tokenizer format gives back."""

from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from tokcli.errors import TokenizerError
from tokcli.models.base import Model
from tokcli.models.bpe import Bpe
from tokcli.models.fastbpe import FastBpe
from tokcli.pipeline.pipeline import Pipeline


class Export(NamedTuple):
    """The files of a converted tokenizer, and what the conversion could not keep."""

    files: dict[str, bytes]  # by name; the first is the one to load
    losses: Sequence[str] = ()  # what the format cannot express, which may change ids
    notes: Sequence[str] = ()  # what only the format's own library does differently


def kind_of(model: Model) -> str:
    return "BPE" if isinstance(model, Bpe | FastBpe) else type(model).__name__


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
