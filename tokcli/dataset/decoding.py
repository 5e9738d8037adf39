"""The task that decodes blocks of ids."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from tokcli.core.errors import InputError
from tokcli.dataset.formats.base import BadLineError, Format, IdBlock
from tokcli.engine.decoder import RowDecoder, unknown_id_message
from tokcli.engine.kernels.backend import is_native
from tokcli.engine.kernels.blocks import unpack
from tokcli.engine.kernels.id_formatter import UnknownIdError
from tokcli.engine.kernels.rows import Rows, drop_ids, from_binary
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.execution.task import Task
from tokcli.rows.parts import DecodedPart


class DecodedBlock(NamedTuple):
    """The text of one block of ids, and its figures."""

    text: bytes | DecodedPart
    closing: bytes  # what follows the row that this part ends
    continues: bool
    file: int
    rows: int  # that end in it, where the format marks their ends
    tokens: int
    bytes_read: int


class IdParser:
    """Parses a block of any id format into rows."""

    def __init__(self, pipeline: Pipeline | None) -> None:
        """Only a file of tokens needs the `pipeline`."""
        self._parser_for = cache(lambda format_: format_.parser(pipeline))

    def parse(self, block: IdBlock) -> Rows:
        if block.dtype:
            ids = from_binary(block.data, int(block.dtype[2])) if block.dtype in ("<u2", "<u4") else self._ids(block)
            return Rows.single(ids) if block.ends is None else Rows(ids, block.ends)
        try:
            rows: Rows = self._parser_for(block.format)(
                block.data if block.data.endswith(b"\n") else block.data + b"\n"
            )
        except BadLineError as error:
            raise InputError(f"{_place(block, error.index, 0)}: {error}") from None
        return rows

    def _ids(self, block: IdBlock) -> bytes:
        """Read integers of any of NumPy's types."""
        import numpy as np

        values = np.frombuffer(block.data, block.dtype)
        ids = values.astype(np.uint32)
        for index in np.flatnonzero(ids != values)[:1].tolist():
            raise InputError(
                f"{_place(block, 0, index)}: the id {values[index]} is no token; remove labels and padding"
            )
        return ids.tobytes()


class DecodeTask(Task[DecodedBlock]):
    """Parses a block of ids, and decodes its rows to text."""

    def __init__(self, pipeline: Pipeline, formats: frozenset[Format], *, ends_lines: bool, skip_special: bool) -> None:
        self._pipeline, self._ends_lines, self._skip_special = pipeline, ends_lines, skip_special
        self.decoder = RowDecoder(pipeline)
        self.holds_gil = not (is_native() and self.decoder.takes_parts) or any(one.is_read_in_python for one in formats)
        self._parser = IdParser(pipeline)

    def new_worker(self) -> Callable[[IdBlock], DecodedBlock]:
        return lambda block: self._decode(block.parse())

    def _decode(self, block: IdBlock) -> DecodedBlock:
        rows, marks_ends = self._parser.parse(block), not block.dtype or block.ends is not None
        kept = drop_ids(rows, self._pipeline.special_ids) if self._skip_special else rows
        closing = b"\n" * (self._ends_lines and marks_ends and not block.continues)
        try:
            is_part = block.resumes or block.continues
            text = DecodedPart.of(kept.ids, self.decoder) if is_part else self.decoder.decode(kept, closing)
        except UnknownIdError:
            known = self._pipeline.decoder_inputs
            ids = ((row, index, id_) for row, ids in enumerate(rows.lists()) for index, id_ in enumerate(ids))
            row, index, id_ = next(found for found in ids if found[2] not in known)
            raise InputError(f"{_place(block, row, index)}: {unknown_id_message(self._pipeline, id_)}") from None
        count = (len(rows.ends) // 4 - block.continues) * marks_ends
        return DecodedBlock(text, closing, block.continues, block.file, count, rows.total, len(block.data))


def _place(block: IdBlock, row: int, index: int) -> str:
    if not (block.format.is_binary or block.format.is_text):
        return f"{block.name}: the rows from {block.line} on"
    if not block.dtype:
        return f"{block.name}: line {block.lines_before() + block.line + row}"
    before = unpack(block.ends)[row - 1] if block.ends and row else 0
    return f"{block.name}: byte {block.offset + (before + index) * int(block.dtype[2:])}"
