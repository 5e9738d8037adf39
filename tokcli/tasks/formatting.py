"""The task that turns another task's columns into the bytes of a file, so that workers do that too."""

from collections.abc import Callable

import orjson

from tokcli.corpus.blocks import Block
from tokcli.dataset.encoded import EncodedBlock
from tokcli.dataset.formatters import new_formatter
from tokcli.execution.task import Task
from tokcli.tasks.columns import Columns, ColumnTask


class FormattingTask(Task[EncodedBlock]):
    def __init__(self, columns: ColumnTask, format_: str | None, width: int) -> None:
        """With no format, the tokens are only counted."""
        self.columns, self.holds_gil = columns, columns.holds_gil
        self.formatter, self._has_format = new_formatter(format_, columns.pipeline, width), format_ is not None

    def new_worker(self) -> Callable[[Block], EncodedBlock]:
        encode = self.columns.new_encoder()

        def work(block: Block) -> EncodedBlock:
            parsed = block.parse()
            columns, resumes, continues = encode(parsed), parsed.documents.resumes, parsed.documents.continues
            if not (resumes or continues):
                return EncodedBlock(self._whole_rows(columns), columns.token_ends or columns.ids.ends, columns.totals)
            if self.columns.template.max_length is None:
                data = self.formatter.part(columns.ids, resumes=resumes, continues=continues)
                return EncodedBlock(data, columns.ids.ends, columns.totals, resumes, continues, columns.is_blank)
            return EncodedBlock(b"", b"", columns.totals, resumes, continues, uncut=(columns.ids.ids, parsed.locate(0)))

        return work

    def _whole_rows(self, columns: Columns) -> bytes:
        """Rows with more than ids are JSON Lines."""
        if not self._has_format or not (columns.labels or columns.details):
            return self.formatter.whole(columns.ids)
        named = {"input_ids": columns.ids.lists(), **(columns.details or {})}
        if columns.labels:
            named["labels"] = columns.labels.lists(signed=True)
        records = (dict(zip(named, row, strict=True)) for row in zip(*named.values(), strict=True))
        return b"".join(orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE) for record in records)
