"""The task that cuts each document into chunks, and encodes those."""

from collections.abc import Callable
from typing import Any

from tokcli.calls.chunks import Chunk, Chunker
from tokcli.calls.encoding import TextEncoder
from tokcli.corpus.blocks import ParsedBlock
from tokcli.corpus.totals import Totals
from tokcli.errors import InputError
from tokcli.kernels.strings import join_texts
from tokcli.tasks.columns import Columns, ColumnTask
from tokcli.tasks.text import TextTask


class ChunkTask(ColumnTask):
    """Gives a row for each chunk of a document, with its text and its place."""

    holds_gil = True

    def __init__(self, text_task: TextTask, max_tokens: int, overlap: int) -> None:
        """`text_task` encodes the chunks."""
        super().__init__(text_task.pipeline, text_task.template, None, text_task.rows)
        self._text_task, self._size = text_task, {"chunk": max_tokens, "overlap": overlap}
        encoder = TextEncoder(self.pipeline)
        encoder.plan = self.plan = text_task.plan
        self._chunker = Chunker(encoder, max_tokens, len(self.template.head) + len(self.template.tail), overlap)

    def described_kind(self) -> dict[str, Any]:
        return self._size

    def new_encoder(self) -> Callable[[ParsedBlock], Columns]:
        encode_chunks = self._text_task.new_encoder()

        def encode(block: ParsedBlock) -> Columns:
            chunks, owners = list[Chunk](), list[int]()
            for index, data in enumerate(block.documents.texts()):
                try:
                    chunks += self._chunker.chunks(data.decode())
                except InputError as error:
                    raise InputError(f"{block.locate(index)}: {error}") from None
                owners += [index] * (len(chunks) - len(owners))
            columns = encode_chunks(block.of_pieces(join_texts([chunk.text for chunk in chunks]), owners))
            if columns.kept is not None:
                chunks, owners = [chunks[at] for at in columns.kept], [owners[at] for at in columns.kept]
            totals = Totals.of(block, columns.ids.ends, owners)
            totals.losses.update(columns.totals.losses)
            details = {name: [getattr(chunk, name) for chunk in chunks] for name in Chunk._fields}
            return Columns(columns.ids, totals, columns.labels, details | (columns.details or {}), owners)

        return encode
