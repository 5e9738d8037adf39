"""Tasks whose documents are ids already, as a dataset holds them. They only cut and pad."""

from collections.abc import Callable

from tokcli.corpus.blocks import ParsedBlock
from tokcli.kernels.blocks import pack, unpack
from tokcli.kernels.rows import Rows
from tokcli.pipeline.pipeline import Pipeline
from tokcli.rows.fit import Rule
from tokcli.rows.table import Table
from tokcli.runtime.encoder import Encoded
from tokcli.tasks.conversations import ConversationTask, Labelled
from tokcli.tasks.text import TextTask


class StoredTask(TextTask):
    """Cuts and pads documents that are packed ids already."""

    def __init__(self, pipeline: Pipeline, rule: Rule) -> None:
        super().__init__(pipeline, rule)
        self.holds_gil, self._unknown = False, None  # What became UNK was counted when it was stored.

    def new_encoder(self) -> Callable[[ParsedBlock], Table]:
        def arrange(block: ParsedBlock) -> Table:
            rows = Rows(block.documents.data, pack(end // 4 for end in unpack(block.documents.ends)))
            return self._table(block, Encoded(rows, 0, 0))

        return arrange


class StoredChatTask(ConversationTask):
    """Cuts and pads documents that are packed ids, each followed by as many labels."""

    def label(self, records: list[bytes]) -> list[Labelled]:
        return [Labelled(data[: len(data) // 2], data[len(data) // 2 :]) for data in records]
