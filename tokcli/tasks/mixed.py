"""The tasks around a mixture's temporary files: sorting rows for the output, and reading text for a sample."""

from collections.abc import Callable
from typing import NamedTuple

from tokcli.corpus.blocks import Block
from tokcli.corpus.totals import Totals
from tokcli.dataset.encoded import EncodedBlock
from tokcli.execution.task import Task
from tokcli.kernels.blocks import Documents
from tokcli.mixing.rows import RowBatch, as_blocks
from tokcli.mixing.sorter import UnsortedRows


class SortedRows(NamedTuple):
    """Rows in the order of their keys, and the same rows as blocks for the output."""

    rows: RowBatch
    blocks: list[EncodedBlock]


class SortTask(Task[SortedRows]):
    """Sorts the rows of one range of keys in memory."""

    def new_worker(self) -> Callable[[UnsortedRows], SortedRows]:
        return lambda unsorted: SortedRows(rows := unsorted.sorted(), as_blocks(rows))


class TextRowsTask(Task[EncodedBlock]):
    """Gives each document's text as a row, in which a byte stands for a token."""

    def new_worker(self) -> Callable[[Block], EncodedBlock]:
        return self._rows

    def _rows(self, block: Block) -> EncodedBlock:
        parsed = block.parse()
        documents = parsed.documents
        data, ends, *_ = Documents.of(list(documents.texts())) if documents.terminator_size else documents
        flags = documents.resumes, documents.continues
        return EncodedBlock(data, ends, Totals.of(parsed), *flags, text_sizes=documents.sizes())
