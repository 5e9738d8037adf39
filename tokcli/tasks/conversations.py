"""What the tasks for conversations share: cutting ids and labels together, and leaving out what cannot be used."""

from abc import abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from tokcli.chat.conversation import BadConversationError
from tokcli.corpus.blocks import ParsedBlock
from tokcli.corpus.losses import Location, Loss, Losses
from tokcli.corpus.totals import Totals
from tokcli.errors import InputError, TokenizerError
from tokcli.kernels.rows import IGNORED, Rows, RowTemplate
from tokcli.pipeline.pipeline import Pipeline
from tokcli.tasks.columns import CUT_OFF, Columns, ColumnTask

_UNUSABLE = Loss("skipped {}", "unusable conversation")
_NO_ANSWER = Loss("found nothing to learn from in {}", "conversation")


class LabelledIds(NamedTuple):
    ids: list[int]
    labels: list[int]
    lacks_answer: bool = False


class ConversationTask(ColumnTask):
    holds_gil = True

    def __init__(self, pipeline: Pipeline, template: RowTemplate, *, skips: bool, with_labels: bool = True) -> None:
        super().__init__(pipeline, template)
        self._skips, self._with_labels = skips, with_labels

    @abstractmethod
    def new_labeller(self) -> Callable[[bytes], LabelledIds]: ...

    def new_encoder(self) -> Callable[[ParsedBlock], Columns]:
        label = self.new_labeller()

        def encode(block: ParsedBlock) -> Columns:
            losses, rows, kept = Losses(), [], []
            for index, data in enumerate(block.documents.texts()):
                place = block.locate(index)
                try:
                    rows.append(self._row(label(data), place, losses))
                    kept.append(index)
                except BadConversationError as error:
                    if not self._skips:
                        raise InputError(f"{place}: {error}; mend it, or use --errors skip") from None
                    losses.add(_UNUSABLE, 1, place)
                except (InputError, TokenizerError) as error:
                    raise type(error)(f"{place}: {error}") from None
            ids = Rows.of([row[0] for row in rows])
            labels = Rows.of([row[1] for row in rows], signed=True) if self._with_labels else None
            totals = Totals.of(block, ids.ends, kept)
            totals.losses.update(losses)
            return Columns(ids, totals, labels, kept=kept)

        return encode

    def _row(self, encoded: LabelledIds, place: Location, losses: Losses) -> tuple[list[int], list[int]]:
        ids, cut_off = self.template.arrange(encoded.ids, encoded.ids, int)
        # An answer that has lost its end must not teach the model to stop there.
        wanted = [*encoded.labels[:-1], IGNORED] if cut_off else encoded.labels
        labels, _ = self.template.arrange(encoded.ids, wanted, lambda id_: IGNORED)
        if cut_off and max(encoded.labels) != IGNORED and max(labels, default=IGNORED) == IGNORED:
            raise BadConversationError(f"there is nothing to learn from in its first {self.template.max_length} tokens")
        losses.add(_NO_ANSWER, encoded.lacks_answer, place)
        losses.add(CUT_OFF, cut_off, place)
        return ids, labels
