"""The one interface of the tasks that encode: text, offsets, chunks, conversations and pairs all give tables."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import asdict
from functools import cached_property, partial
from typing import Any

from tokcli.corpus.blocks import Block, ParsedBlock
from tokcli.corpus.framing import FindBoundary, no_boundary
from tokcli.corpus.losses import Location, Loss
from tokcli.errors import InputError
from tokcli.execution.task import Task
from tokcli.kernels.columns import Kind
from tokcli.models.dropout import Dropout
from tokcli.pipeline.pipeline import Pipeline
from tokcli.rows.fit import Rule
from tokcli.rows.stages import Shape
from tokcli.rows.table import IDS, Table
from tokcli.runtime.encoder import EncoderPlan
from tokcli.tasks.special_text import text_only_tokens

# Raise this whenever the same input and flags come to give other rows, so that --resume encodes them again.
REVISION = 1

UNKNOWN = Loss(
    "{} of the text became UNK", "piece", "the vocabulary has no token for them; use one that covers the text"
)
SPELLED = Loss(
    "The text spells out {}", "special token", "--literal-special would keep them as plain text", is_figure=True
)


class ColumnTask(Task[Table]):
    """The first stage of a plan. It encodes a block's documents, and fits their rows to the rule."""

    documents_each = 1  # that make one row
    marked: frozenset[str] = frozenset()  # The tokens that a `--template` spells, which the reader has to mark.

    def __init__(self, pipeline: Pipeline, rule: Rule, dropout: Dropout | None = None) -> None:
        rule.check()
        self.pipeline, self.rule, self.template, self.dropout = pipeline, rule, rule.template, dropout
        # A job puts here the losses whose first place it knows, so that workers need not look for theirs.
        self.located: set[Loss] = set()

    @cached_property
    def plan(self) -> EncoderPlan:
        return EncoderPlan(self.pipeline, for_dropout=self.dropout is not None)

    def forget_words(self) -> None:
        """Give up the word cache of the plan, if the task has made one."""
        if "plan" in vars(self):
            self.plan.forget_words()

    @property
    def text_only_tokens(self) -> frozenset[str]:
        """These special tokens stay text where a document spells them."""
        return text_only_tokens(self.pipeline)

    @cached_property
    def shape(self) -> Shape:
        """This is for whole documents that give only ids. A padded row that lost its end would be too short."""
        columns, keeps_documents = self.rule.schema({IDS: Kind.INTEGERS}), self.rule.keeps_documents
        return Shape(columns, keeps_documents=keeps_documents, takes_parts=False, may_cut=self.template.pad is None)

    @abstractmethod
    def new_encoder(self) -> Callable[[ParsedBlock], Table]: ...

    def new_worker(self) -> Callable[[Block], Table]:
        encode = self.new_encoder()
        return lambda block: encode(block.parse())

    def boundary_finder(self, errors: str) -> FindBoundary:
        """Return the function that says where a long document may be parted."""
        return safe_boundaries([self.plan], errors) if self.shape.takes_parts else no_boundary

    def described(self) -> dict[str, Any]:
        """Return what the ids depend on besides the tokenizer, as a manifest stores it."""
        segmenter: Any = self.pipeline.splitter.definition.segmenter
        allowed = {"allow_special": sorted(self.pipeline.allowed)} if self.pipeline.allowed else {}
        return {"around": None, "moses": segmenter and asdict(segmenter)} | self.rule.described() | allowed

    def described_kind(self) -> dict[str, Any]:
        """Return the manifest's settings that are particular to this kind of task."""
        return {}


def mixed_layouts(place: Location) -> InputError:
    return InputError(f"{place}: preference pairs and single conversations give different columns; encode them apart")


def safe_boundaries(plans: list[EncoderPlan], errors: str, *, as_released: bool = False) -> FindBoundary:
    """Return the function that finds a place where all of these tokenizers may part a document."""
    return partial(_find_boundary, plans, errors=errors, as_released=as_released)


def _find_boundary(plans: list[EncoderPlan], data: bytes, *, errors: str, as_released: bool) -> int:
    from tokcli.pipeline.safe_boundaries import find_common_boundary

    return find_common_boundary(
        [plan.stages.before_cache for plan in plans], data, errors=errors, as_released=as_released
    )
