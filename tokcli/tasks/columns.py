"""The one interface of the tasks that encode: text, offsets, conversations and pairs all give columns."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

from tokcli.corpus.blocks import Block, ParsedBlock
from tokcli.corpus.framing import FindBoundary, no_boundary
from tokcli.corpus.losses import Loss
from tokcli.corpus.totals import Totals
from tokcli.errors import UsageError, require_range
from tokcli.execution.task import Task
from tokcli.kernels.rows import MAX_LENGTH, Rows, RowTemplate
from tokcli.models.dropout import Dropout
from tokcli.pipeline.pipeline import Pipeline
from tokcli.runtime.encoder import EncoderPlan

CUT_OFF = Loss("--max-length cut off {}", "token")
DROPPED = Loss(
    "{} dropped, as in HF",
    "character",
    "the vocabulary has no token for them and no unknown token; use a tokenizer that covers this text",
)
UNKNOWN = Loss("the dictionary lacks {} of the text, which became UNK", "token")
SPELLED = Loss("the text spells out {}", "special token", "--literal-special would keep them as plain text")


class Columns(NamedTuple):
    """One block's rows, cut and padded. Or one part of a long document's row."""

    ids: Rows
    totals: Totals
    labels: Rows | None = None  # a conversation's labels, or a pair's target
    details: dict[str, list[list[Any]]] | None = None  # more columns, with a value for each token
    kept: list[int] | None = None  # which of the block's examples the rows are, if some were left out
    token_ends: bytes | None = None  # where a row counts for more tokens than its ids
    is_blank: bool = False  # the text gave no ids of its own


class ColumnTask(Task[Columns]):
    documents_each = 1  # that make one row

    def __init__(self, pipeline: Pipeline, template: RowTemplate, dropout: Dropout | None = None) -> None:
        self.pipeline, self.template, self.dropout = pipeline, template, dropout
        self.plan = EncoderPlan(pipeline, for_dropout=dropout is not None)
        # A job puts here the losses whose first place it knows, so that workers need not look for theirs.
        self.located: set[Loss] = set()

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
        return {"around": self.template._asdict(), "moses": segmenter and asdict(segmenter)}

    def described_kind(self) -> dict[str, Any]:
        """Return the manifest's settings that are particular to this kind of task."""
        return {}


def safe_boundaries(plans: list[EncoderPlan], errors: str, *, as_released: bool = False) -> FindBoundary:
    """Return the function that finds a place where all of these tokenizers may part a document."""
    return partial(_find_boundary, plans, errors, as_released)


def _find_boundary(plans: list[EncoderPlan], errors: str, as_released: bool, data: bytes) -> int:
    from tokcli.pipeline.safe_boundaries import find_common_boundary

    return find_common_boundary(
        [plan.stages.before_cache for plan in plans], data, errors=errors, as_released=as_released
    )


def row_template(
    pipeline: Pipeline, *, add_special: bool, bos: bool, eos: bool, max_length: int | None, pad_id: int | None = None
) -> RowTemplate:
    """With `bos` or `eos`, each document has one: the post-processor's, the text's own, or a new one."""
    require_range("--max-length", max_length, 1, MAX_LENGTH)
    before, after = pipeline.template.around(add_special)
    bos_id = pipeline.required_role("bos", "--bos") if bos else None
    eos_id = pipeline.required_role("eos", "--eos") if eos else None
    before = before[before[:1] == [bos_id] :]
    after = after[: len(after) - (after[-1:] == [eos_id])]
    bos_id, eos_id = None if bos_id in before else bos_id, None if eos_id in after else eos_id
    template = RowTemplate(before, after, bos_id, eos_id, pad_id, max_length)
    inserted = len(template.head) + len(template.tail)
    if max_length is not None and max_length < max(inserted, 1):
        raise UsageError(f"--max-length {max_length} leaves no room for text; give {inserted + 1} or more")
    return template
