"""Tasks whose documents are ids already, as a dataset holds them. They only cut and pad."""

from collections.abc import Callable

from tokcli.corpus.blocks import ParsedBlock
from tokcli.corpus.totals import Totals
from tokcli.kernels.blocks import pack, unpack
from tokcli.kernels.rows import Rows, RowTemplate, apply_template
from tokcli.pipeline.pipeline import Pipeline
from tokcli.tasks.columns import CUT_OFF, Columns
from tokcli.tasks.conversations import ConversationTask, LabelledIds
from tokcli.tasks.text import TextTask


class StoredTask(TextTask):
    """Each document is its packed ids."""

    def __init__(self, pipeline: Pipeline, template: RowTemplate) -> None:
        super().__init__(pipeline, template)
        self.holds_gil = False

    def new_encoder(self) -> Callable[[ParsedBlock], Columns]:
        return self._arrange

    def _arrange(self, block: ParsedBlock) -> Columns:
        documents = block.documents
        rows = Rows(documents.data, pack(end // 4 for end in unpack(documents.ends)))
        template = self.template.for_part(opens=not documents.resumes, closes=not documents.continues)
        arranged, cut_off = apply_template(rows, template)
        totals = Totals.of(block, arranged.ends)
        if cut_off:
            first = next(at for at, row in enumerate(rows.lists()) if template.arrange(row, row, int)[1])
            totals.losses.add(CUT_OFF, cut_off, block.locate(first))
        return Columns(arranged, totals)


class StoredChatTask(ConversationTask):
    """Each document is its packed ids, and then as many labels."""

    def new_labeller(self) -> Callable[[bytes], LabelledIds]:
        def halves(data: bytes) -> LabelledIds:
            values = memoryview(data).cast("i").tolist()
            return LabelledIds(values[: len(values) // 2], values[len(values) // 2 :])

        return halves
