"""The one interface of the tasks that encode, and the task for plain documents.

Text, offsets, chunks, conversations and pairs all give tables.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import asdict
from functools import cached_property, partial
from typing import Any, TypeVar

from tokcli.core.errors import InputError, UsageError, flag, stop
from tokcli.corpus.blocks import Block, ParsedBlock, Totals
from tokcli.corpus.framing import FindBoundary, no_boundary
from tokcli.corpus.losses import DROPPED, Location, Loss
from tokcli.engine.encoder import Encoded, EncoderPlan, UnencodableError
from tokcli.engine.kernels.blocks import Documents, pack, unpack
from tokcli.engine.kernels.rows import Kind, RowTemplate, find_id
from tokcli.engine.kernels.windows import apply_template
from tokcli.engine.models.bpe import Dropout
from tokcli.engine.pipeline.pipeline import Pipeline, role_flag
from tokcli.execution.task import Task
from tokcli.rows.fit import Rule, fit
from tokcli.rows.special_text import MARK, MarkedEncoder, MarkedPlan, text_only_tokens, without_marks
from tokcli.rows.stages import Shape
from tokcli.rows.table import IDS, Table

# Raise this whenever the same input and flags come to give other rows, so that --resume encodes them again.
REVISION = 2

UNKNOWN = Loss(
    "{} of the text became UNK", "piece", "the vocabulary has no token for them; use one that covers the text"
)
SPELLED = Loss(
    "The text spells out {}",
    "special token",
    f"{flag('--literal-special', True)} would keep them as plain text",
    is_figure=True,
)

Result = TypeVar("Result")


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
    from tokcli.engine.pipeline.safe_boundaries import find_common_boundary

    return find_common_boundary(
        [plan.stages.before_cache for plan in plans], data, errors=errors, as_released=as_released
    )


class TextTask(ColumnTask):
    """Encodes each document to a row of ids in the template, and notes what was lost."""

    def __init__(
        self, pipeline: Pipeline, rule: Rule, dropout: Dropout | None = None, *, marked: frozenset[str] = frozenset()
    ) -> None:
        super().__init__(pipeline, rule, dropout)
        self.holds_gil, self.marked = not self.plan.is_compiled, marked

    @cached_property
    def shape(self) -> Shape:
        return super().shape._replace(takes_parts=self.rule.keeps_documents)

    def described_kind(self) -> dict[str, Any]:
        return {"offsets": False}

    def new_encoder(self) -> Callable[[ParsedBlock], Table]:
        encoder = self.plan.new_encoder(self.dropout)
        marked = MarkedEncoder(self._marked_plan, self.dropout) if self.marked else None

        def encode(block: ParsedBlock) -> Table:
            if not (marked and MARK.encode() in block.documents.data):
                return self._table(block, encode_block(encoder.encode, block))
            bare = block._replace(documents=without_marks(block.documents))
            return self._table(bare, encode_block(marked.encode, block))

        return encode

    @cached_property
    def _marked_plan(self) -> MarkedPlan:
        return MarkedPlan(self.pipeline, self.marked, for_dropout=self.dropout is not None)

    def _table(self, block: ParsedBlock, encoded: Encoded) -> Table:
        resumes, continues, rows = block.documents.resumes, block.documents.continues, encoded.rows
        if not (resumes or continues):
            return self._counted(fit(Table.of(rows), self.rule, block.locate), block, encoded)
        is_uncut = self.template.max_length is not None  # The row is then fitted where its parts are joined.
        part = (
            rows if is_uncut else apply_template(rows, self.template.for_part(opens=not resumes, closes=not continues))
        )
        table = Table.of(part)._replace(resumes=resumes, continues=continues, is_blank=not rows.ids, is_uncut=is_uncut)
        return self._counted(table._replace(start=block.locate(0)) if is_uncut else table, block, encoded)

    def _counted(self, table: Table, block: ParsedBlock, encoded: Encoded) -> Table:
        totals = Totals.of(block, table.ends, table.documents)
        totals.losses.update(table.totals.losses)
        if not self.pipeline.literal_special:
            totals.losses.add(SPELLED, encoded.special_tokens, None)
        if encoded.dropped:
            place = None if DROPPED in self.located else block.locate(_first_document(block.documents, self._dropped))
            totals.losses.add(DROPPED, encoded.dropped, place)
        if self._unknown:
            id_, spelling = self._unknown
            count, first = find_id(encoded.rows, id_)
            if count and (count := count - (block.documents.data.count(spelling) if spelling else 0)) > 0:
                totals.losses.add(UNKNOWN, count, block.locate(first))
        return table._replace(totals=totals)

    def _dropped(self, documents: Documents) -> int:
        return self.plan.new_encoder().encode(documents).dropped

    @cached_property
    def _unknown(self) -> tuple[int, bytes] | None:
        """This is the id that stands for text with no token, and the text that becomes it on purpose."""
        pipeline, id_ = self.pipeline, self.pipeline.model.unk_id
        if id_ is None or (not pipeline.base and pipeline.carries_bytes):
            return None
        token = pipeline.added.get(id_)
        return id_, token.content.encode() if token and token.content not in self.text_only_tokens else b""


def encode_block(encode: Callable[[Documents, int], Result], block: ParsedBlock) -> Result:
    try:
        return encode(block.documents, block.first_number)
    except UnencodableError as error:
        raise InputError(f"{block.locate(error.document)}: {error}") from None


def _first_document(documents: Documents, count_in: Callable[[Documents], int]) -> int:
    """The kernels count for a whole block, so the first document with a loss is found by halving."""
    ends, low, high = unpack(documents.ends), 0, documents.size - 1
    while low < high:
        middle = min((low + high) // 2, 2 * low + 1)  # a frequent loss is found near the start
        start = ends[low - 1] if low else 0
        some = Documents(documents.data[start : ends[middle]], pack(end - start for end in ends[low : middle + 1]))
        is_among = count_in(some._replace(terminator_size=documents.terminator_size))
        low, high = (low, middle) if is_among else (middle + 1, high)
    return low


def with_separator(template: RowTemplate, pipeline: Pipeline, role: str) -> RowTemplate:
    """Have each document end in the EOS or start with the BOS, if the tokenizer has one and does not add it itself."""
    id_ = pipeline.role_id(role)
    if id_ is None or id_ in (template.tail if role == "eos" else template.head):
        return template
    if template.max_length is not None and template.max_length <= len(template.head) + len(template.tail):
        raise UsageError(f"rows of {template.max_length} tokens leave no room for text; allow more")
    return template._replace(eos=id_) if role == "eos" else template._replace(bos=id_)


def without_doubles(template: RowTemplate, pipeline: Pipeline) -> RowTemplate:
    """Let a BOS or an EOS that the text spells take the place of the one that the tokenizer adds."""
    if template.bos is None and template.before == [pipeline.role_id("bos")]:
        template = template._replace(before=[], bos=template.before[0])
    if template.eos is None and template.after == [pipeline.role_id("eos")]:
        template = template._replace(after=[], eos=template.after[0])
    return template


def stop_without_separator(role: str, purpose: str, other_way: str) -> None:
    problem = f"this tokenizer has no {role.upper()} token to {purpose}"
    stop(f"{problem}; name one with {role_flag(role)}, or {other_way}", UsageError)
