"""The task that cuts each document into chunks, and encodes those."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from tokcli.calls.chunks import Chunk, Chunker
from tokcli.calls.encoding import TextEncoder
from tokcli.corpus.blocks import ParsedBlock
from tokcli.corpus.totals import Totals
from tokcli.errors import InputError
from tokcli.kernels.columns import Column, Kind
from tokcli.kernels.strings import join_texts
from tokcli.rows.stages import Shape
from tokcli.rows.table import IDS, Table
from tokcli.tasks.columns import ColumnTask
from tokcli.tasks.text import TextTask


class ChunkTask(ColumnTask):
    """Gives a row for each chunk of a document, with its text and its place."""

    holds_gil = True

    def __init__(self, text_task: TextTask, max_tokens: int, overlap: int) -> None:
        """`text_task` encodes the chunks."""
        super().__init__(text_task.pipeline, text_task.rule)
        self._text_task, self._size = text_task, {"chunk": max_tokens, "overlap": overlap}
        encoder = TextEncoder(self.pipeline)
        encoder.plan = self.plan = text_task.plan
        self._chunker = Chunker(encoder, max_tokens, len(self.template.head) + len(self.template.tail), overlap)

    @cached_property
    def shape(self) -> Shape:
        """A chunk that lost its end would not be its text."""
        shape = Shape({IDS: Kind.INTEGERS}, keeps_documents=False, takes_parts=False, may_cut=False)
        shape = shape.plus("--chunk", dict.fromkeys(Chunk._fields, Kind.JSON))
        return shape._replace(columns=self.rule.schema(shape.columns), has_text=True)

    def described_kind(self) -> dict[str, Any]:
        return self._size

    def new_encoder(self) -> Callable[[ParsedBlock], Table]:
        encode_chunks = self._text_task.new_encoder()

        def encode(block: ParsedBlock) -> Table:
            chunks, owners = list[Chunk](), list[int]()
            for index, data in enumerate(block.documents.texts()):
                try:
                    chunks += self._chunker.chunks(data.decode())
                except InputError as error:
                    raise InputError(f"{block.locate(index)}: {error}") from None
                owners += [index] * (len(chunks) - len(owners))
            table = encode_chunks(block.of_pieces(join_texts([chunk.text for chunk in chunks]), owners))
            if table.documents is not None:
                chunks, owners = [chunks[at] for at in table.documents], [owners[at] for at in table.documents]
            totals = Totals.of(block, table.ends, owners)
            totals.losses.update(table.totals.losses)
            own = {name: Column.of_values(Kind.JSON, [getattr(one, name) for one in chunks]) for name in Chunk._fields}
            return Table({IDS: table.columns[IDS]} | own | table.columns, table.ends, totals, owners)

        return encode
