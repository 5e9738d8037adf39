"""The one interface of the tasks that encode: text, offsets, conversations and pairs all give columns."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import asdict
from functools import cached_property, partial
from typing import Any, NamedTuple

from tokcli.corpus.blocks import Block, ParsedBlock
from tokcli.corpus.framing import FindBoundary, no_boundary
from tokcli.corpus.losses import Location, Loss
from tokcli.corpus.totals import Totals
from tokcli.errors import InputError
from tokcli.execution.task import Task
from tokcli.kernels.rows import Rows, RowTemplate
from tokcli.models.dropout import Dropout
from tokcli.pipeline.pipeline import Pipeline
from tokcli.runtime.encoder import EncoderPlan
from tokcli.tasks.lengths import Arrangement, LengthRule
from tokcli.tasks.special_text import text_only_tokens

# Raise this whenever the same input and flags come to give other rows, so that --resume encodes them again.
REVISION = 1

UNKNOWN = Loss(
    "{} of the text became UNK", "piece", "the vocabulary has no token for them; use one that covers the text"
)
SPELLED = Loss(
    "The text spells out {}", "special token", "--literal-special would keep them as plain text", is_figure=True
)


class Columns(NamedTuple):
    """One block's rows, cut and padded. Or one part of a long document's row."""

    ids: Rows
    totals: Totals
    labels: Rows | None = None  # a conversation's labels, or a pair's target
    details: dict[str, list[Any]] | None = None  # more columns, with a value for each row
    kept: list[int] | None = None  # which of the block's examples each row is from, unless each gave one
    token_ends: bytes | None = None  # where a row counts for more tokens than its ids
    is_blank: bool = False  # the text gave no ids of its own
    is_preference: bool = False  # the details are the whole row, and `token_ends` count its tokens


class RowOptions(NamedTuple):
    """What is asked of the rows, besides their template."""

    lengths: LengthRule = LengthRule()
    with_mask: bool = False
    with_labels: bool = False  # A trainer that drops the mask would learn the padding.

    def details(self, arrangement: Arrangement) -> dict[str, list[Any]]:
        return {"attention_mask": arrangement.attention_masks()} if self.with_mask else {}


PLAIN_ROWS = RowOptions()


class ColumnTask(Task[Columns]):
    """A task that encodes a block's documents into rows, with ids and any other columns."""

    documents_each = 1  # that make one row
    marked: frozenset[str] = frozenset()  # The tokens that a `--template` spells, which the reader has to mark.

    def __init__(
        self, pipeline: Pipeline, template: RowTemplate, dropout: Dropout | None = None, rows: RowOptions = PLAIN_ROWS
    ) -> None:
        rows.lengths.check(template)
        self.pipeline, self.template, self.dropout, self.rows = pipeline, template, dropout, rows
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
    def largest_vocab_size(self) -> int:
        """No id or label reaches this."""
        return self.pipeline.vocab_size

    @property
    def text_only_tokens(self) -> frozenset[str]:
        """These special tokens stay text where a document spells them."""
        return text_only_tokens(self.pipeline)

    @property
    def keeps_documents(self) -> bool:
        """This says whether each document is sure to give exactly one row."""
        return False

    @abstractmethod
    def new_encoder(self) -> Callable[[ParsedBlock], Columns]: ...

    def new_worker(self) -> Callable[[Block], Columns]:
        encode = self.new_encoder()
        return lambda block: encode(block.parse())

    def boundary_finder(self, errors: str) -> FindBoundary:
        """Return the function that says where a long document may be parted."""
        return no_boundary

    def described(self) -> dict[str, Any]:
        """Return what the ids depend on besides the tokenizer, as a manifest stores it."""
        segmenter: Any = self.pipeline.splitter.definition.segmenter
        newer = self.rows.lengths.described() | ({"attention_mask": True} if self.rows.with_mask else {})
        newer |= {"labels": True} if self.rows.with_labels else {}
        newer |= {"allow_special": sorted(self.pipeline.allowed)} if self.pipeline.allowed else {}
        return {"around": self.template._asdict(), "moses": segmenter and asdict(segmenter), **newer}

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
