"""What the tasks for conversations share: cutting ids and labels together, and leaving out what cannot be used."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tokcli.chat.conversation import BadConversationError
from tokcli.corpus.blocks import ParsedBlock
from tokcli.corpus.losses import Location, Loss, Losses
from tokcli.corpus.totals import Totals
from tokcli.dataset.formats import PREFERENCE_IDS
from tokcli.errors import InputError, TokcliError
from tokcli.kernels.blocks import pack
from tokcli.kernels.rows import IGNORED, Rows, RowTemplate
from tokcli.pipeline.pipeline import Pipeline
from tokcli.tasks.columns import PLAIN_ROWS, Columns, ColumnTask, RowOptions, mixed_layouts
from tokcli.tasks.lengths import UNFIT_PAIRS, Arrangement

_UNLABELLED_PIECES = Loss(
    "splitting left nothing to learn from in {}", "row", "--overflow drop leaves such conversations out"
)


class Labelled(NamedTuple):
    """The ids and labels of one conversation, before it is cut or padded."""

    ids: bytes
    labels: bytes
    losses: Sequence[tuple[Loss, int]] = ()
    pair: dict[str, Any] | None = None  # A preference pair has its columns here, and no ids or labels.


Result = TypeVar("Result")


def attempt(step: Callable[..., Result], *arguments: Any) -> Result | TokcliError:
    try:
        return step(*arguments)
    except TokcliError as error:
        return error


class ConversationTask(ColumnTask):
    """The base of the tasks whose rows have labels. A subclass says how a record is labelled."""

    holds_gil = True
    threads_that_gain = 2  # One encodes while the other renders. Two processes gain no more, in three times the memory.

    def __init__(
        self, pipeline: Pipeline, template: RowTemplate, rows: RowOptions, *, skips: bool, with_labels: bool = True
    ) -> None:
        super().__init__(pipeline, template, None, rows)
        self._skips, self._with_labels = skips, with_labels

    @abstractmethod
    def label(self, records: list[bytes]) -> Sequence[Labelled | TokcliError]:
        """Give each record's ids and labels, or the error that it met."""

    def new_encoder(self) -> Callable[[ParsedBlock], Columns]:
        return self._encode

    def _encode(self, block: ParsedBlock) -> Columns:
        losses, examples, kept = Losses(), list[Labelled](), list[int]()
        may_cut = self.template.max_length and self.rows.lengths.overflow == "cut"
        for index, result in enumerate(self.label(list(block.documents.texts()))):
            example = attempt(self._checked, result) if may_cut and isinstance(result, Labelled) else result
            if isinstance(example, BadConversationError):
                if not self._skips:
                    raise InputError(f"{block.locate(index)}: {example}; mend it, or use --errors skip")
                losses.add(Loss("skipped {}", "unusable conversation", example.cause), 1, block.locate(index))
                continue
            if isinstance(example, TokcliError):
                raise type(example)(f"{block.locate(index)}: {example}")
            if examples and bool(example.pair) != bool(examples[0].pair):
                raise mixed_layouts(block.locate(index))
            for loss, count in example.losses:
                losses.add(loss, count, block.locate(index))
            examples.append(example)
            kept.append(index)
        arrange = self._pair_columns if examples and examples[0].pair else self._columns
        columns = arrange(examples, losses, lambda at: block.locate(kept[at]))
        kept = [kept[at] for at in columns.kept or ()]
        totals = Totals.of(block, columns.token_ends or columns.ids.ends, kept)
        totals.losses.update(losses)
        return columns._replace(totals=totals, kept=kept)

    def _checked(self, example: Labelled) -> Labelled:
        template = self.template
        if len(example.ids) // 4 + len(template.head) + len(template.tail) > (template.max_length or 0):
            own, cut_off = template.kept(memoryview(example.ids).cast("I").tolist())
            labels = memoryview(example.labels).cast("i")
            if cut_off and max(labels) != IGNORED and max(labels[: own.stop], default=IGNORED) == IGNORED:
                problem = f"there is nothing to learn from in its first {template.max_length} tokens"
                raise BadConversationError(f"{problem}, so --overflow drop suits it better", problem)
        return example

    def _columns(self, examples: list[Labelled], losses: Losses, locate: Callable[[int], Location]) -> Columns:
        ends = pack(accumulate(len(example.ids) // 4 for example in examples))
        rows = Rows(b"".join(example.ids for example in examples), ends)
        own = b"".join(example.labels for example in examples)
        if self.rows == PLAIN_ROWS and self.template == RowTemplate([], []):
            return Columns(
                rows, Totals(), Rows(own, ends) if self._with_labels else None, kept=list(range(len(examples)))
            )
        arrangement = Arrangement(rows, self.template, self.rows.lengths, losses, locate)
        columns = Columns(arrangement.ids, Totals(), None, self.rows.details(arrangement), arrangement.documents)
        if not self._with_labels:
            return columns
        labels = arrangement.column(np.frombuffer(own, np.int32), [IGNORED] * len(arrangement.inserted))
        if self.template.eos is not None:  # An answer that has lost its end must not teach the model to stop there.
            labels[arrangement.last_places[arrangement.is_cut]] = IGNORED
        if len(set(arrangement.documents)) < len(arrangement.documents):
            for document, row in zip(arrangement.documents, arrangement.by_row(labels), strict=True):
                losses.add(_UNLABELLED_PIECES, int(row.max(initial=IGNORED) == IGNORED), locate(document))
        return columns._replace(labels=arrangement.as_rows(labels))

    def _pair_columns(self, examples: list[Labelled], losses: Losses, locate: Callable[[int], Location]) -> Columns:
        """A pair is left out, never cut, since what is left of its two sides may no longer be in that order."""
        pairs, kept, sizes = [example.pair or {} for example in examples], [], []
        for at, pair in enumerate(pairs):
            prompt, *sides = (len(pair[name]) for name in PREFERENCE_IDS)
            longest = prompt + max(sides)
            if self.rows.lengths.min_length <= prompt + min(sides) and longest <= (self.template.max_length or longest):
                kept.append(at)
                sizes.append(prompt + sum(sides))
            else:
                losses.add(UNFIT_PAIRS, 1, locate(at))
        details = {name: [pairs[at][name] for at in kept] for name in pairs[0]}
        return Columns(Rows(b"", b""), Totals(), None, details, kept, pack(accumulate(sizes)), is_preference=True)
