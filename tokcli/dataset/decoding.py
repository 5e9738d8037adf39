"""The task that decodes blocks of ids."""

import json
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from tokcli.core.errors import InputError
from tokcli.dataset.formats import jsonl
from tokcli.dataset.formats.base import BadLineError, Format, IdBlock, Parse
from tokcli.engine.decoder import RowDecoder, clean_up, unknown_id_message
from tokcli.engine.kernels.backend import is_native
from tokcli.engine.kernels.blocks import unpack
from tokcli.engine.kernels.id_formatter import UnknownIdError
from tokcli.engine.kernels.rows import Column, Kind, Rows, drop_ids, from_binary
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.execution.task import Task
from tokcli.rows.parts import DecodedPart
from tokcli.rows.table import IDS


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
        return _parsed(self._parser_for(block.format), block)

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


class Spelling(NamedTuple):
    """How decoded rows are written."""

    ends_lines: bool
    skip_special: bool
    as_records: bool = False  # Each row then has to be whole in its block.
    cleanup: bool = False  # Plain text is cleaned up later, across the blocks.


def as_record(texts: dict[str, bytes], others: dict[str, Any]) -> bytes:
    record = {name: text.decode(errors="replace") for name, text in texts.items()} | others
    return json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


class DecodeTask(Task[DecodedBlock]):
    """Parses a block of ids, and decodes its rows to text."""

    def __init__(self, pipeline: Pipeline, formats: frozenset[Format], spelling: Spelling, column: str | None) -> None:
        self._pipeline, self._spelling, self._column = pipeline, spelling, column
        self.decoder = RowDecoder(pipeline)
        is_in_python = spelling.as_records or bool(column) or any(one.is_read_in_python for one in formats)
        self.holds_gil = is_in_python or not (is_native() and self.decoder.takes_parts)
        self._parser = IdParser(pipeline)

    def new_worker(self) -> Callable[[IdBlock], DecodedBlock]:
        return lambda block: self._decode(block.parse())

    def _rows(self, block: IdBlock) -> tuple[Rows, Sequence[str]]:
        """Return the rows, and the columns that each line gives one for."""
        if block.format is not jsonl.FORMAT:
            return self._parser.parse(block), [IDS]
        columns = [self._column] if self._column else jsonl.id_columns(block.data)
        return _parsed(partial(jsonl.parse, columns=columns), block), columns

    def _records(self, rows: Rows, columns: Sequence[str]) -> bytes:
        names = [name.removesuffix("_ids") for name in columns] if len(columns) > 1 else ["text"]
        texts = [self.decoder.decode(Rows.single(ids), b"") for ids in Column(Kind.UINT32, *rows).cells()]
        texts = list(map(clean_up, texts)) if self._spelling.cleanup else texts
        starts = range(0, len(texts), len(names))
        return b"".join(as_record(dict(zip(names, texts[at : at + len(names)], strict=True)), {}) for at in starts)

    def _decode(self, block: IdBlock) -> DecodedBlock:
        (rows, columns), marks_ends = self._rows(block), not block.dtype or block.ends is not None
        kept = drop_ids(rows, self._pipeline.special_ids) if self._spelling.skip_special else rows
        closing = b"\n" * (self._spelling.ends_lines and marks_ends and not block.continues)
        try:
            text: bytes | DecodedPart
            if block.resumes or block.continues:
                text = DecodedPart.of(kept.ids, self.decoder)
            else:
                text = self._records(kept, columns) if self._spelling.as_records else self.decoder.decode(kept, closing)
        except UnknownIdError:
            known = self._pipeline.decoder_inputs
            ids = ((row, index, id_) for row, ids in enumerate(rows.lists()) for index, id_ in enumerate(ids))
            row, index, id_ = next(found for found in ids if found[2] not in known)
            raise InputError(
                f"{_place(block, row // len(columns), index)}: {unknown_id_message(self._pipeline, id_)}"
            ) from None
        count = (len(rows.ends) // 4 - block.continues) * marks_ends
        return DecodedBlock(text, closing, block.continues, block.file, count, rows.total, len(block.data))


def _parsed(parse: Parse, block: IdBlock) -> Rows:
    try:
        return parse(block.data if block.data.endswith(b"\n") else block.data + b"\n")
    except BadLineError as error:
        raise InputError(f"{_place(block, error.index, 0)}: {error}") from None


def _place(block: IdBlock, row: int, index: int) -> str:
    if not (block.format.is_binary or block.format.is_text):
        return f"{block.name}: the rows from {block.line} on"
    if not block.dtype:
        return f"{block.name}: line {block.lines_before() + block.line + row}"
    before = unpack(block.ends)[row - 1] if block.ends and row else 0
    return f"{block.name}: byte {block.offset + (before + index) * int(block.dtype[2:])}"
