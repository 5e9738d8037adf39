"""CSV and TSV: a column of each row is a document.

The stream only finds where a row ends. Workers parse the blocks, in a kernel where the rows are regular.
"""

import csv
import io
import re
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, count, islice
from typing import NamedTuple

from tokcli.core.errors import InputError, plural
from tokcli.core.limits import LIMITS
from tokcli.corpus import framing
from tokcli.corpus.blocks import Block, ParsedBlock, RawBlock
from tokcli.corpus.framing import scanned_blocks
from tokcli.corpus.losses import Loss, Losses
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.readers.base import FormatReader
from tokcli.corpus.readers.records import BadRecordError, RecordCollector, documents_of
from tokcli.corpus.readers.table_layout import CR, Layout, find_layout, for_csv_module
from tokcli.corpus.readers.text import mend
from tokcli.engine.kernels.records import cell_texts, open_cell, rows_end
from tokcli.engine.text.byte_alphabet import to_text
from tokcli.storage.compression import peek
from tokcli.storage.text import drop_bom

_SAMPLE_LINES = 200
_MAX_QUOTED_TSV_LINES = 10_000
# A spreadsheet saves its unused rows as rows of empty cells.
_EMPTY_ROWS = Loss("Left out {}", "empty row", is_figure=True)
_EMPTY_DOCUMENTS = Loss("Read {} as empty text", "empty row", is_figure=True)


class _Line(NamedTuple):
    """One line of a table, with its place in the file."""

    text: str
    number: int
    offset: int


# A row is its first line, and its cells or what is wrong with it.
_Row = tuple[_Line, list[str] | BadRecordError]


class CsvReader(FormatReader):
    """A cell may hold line ends, so a table can be read only in order."""

    _is_tsv = False

    def blocks(self, chunks: Iterator[bytes]) -> Iterator[Block]:
        offset, chunks = drop_bom(self._as_utf8(chunks))
        blank = RawBlock(self._source.name, id, self._source.input, offset=offset)
        return _blocks(framing.with_line_feeds(chunks, is_table=True), blank, self._options, is_tsv=self._is_tsv)


class TsvReader(CsvReader):
    """A table whose delimiter is a tab, and whose quotes may be text."""

    _is_tsv = True


def _blocks(chunks: Iterator[bytes], blank: RawBlock, options: ReadOptions, *, is_tsv: bool) -> Iterator[Block]:
    _allow_long_cells()
    head, chunks = peek(chunks, _is_sample)
    sample, skips = list(islice(io.BytesIO(head), _SAMPLE_LINES)), options.errors == "skip"
    if len(sample) > 1 and _ends_in_a_long_line(sample[-1]):
        sample.pop()
    mended = mend(blank._replace(data=b"".join(sample)), "bytes" if skips else options.errors)[0]
    layout = find_layout(list(map(to_text, io.BytesIO(mended))), blank.name, options, is_tsv=is_tsv)
    if layout is None:
        if any(map(bytes.strip, chunks)):
            raise InputError(f"{blank.name}: its first {_SAMPLE_LINES} lines are blank; remove them")
        return
    skipped, size = sum(map(len, sample[: layout.first_line])), options.block_size
    rest = next(chunks)
    chunks = chain((rest[at : at + size] for at in range(skipped, len(rest), size)), chunks)
    parser = partial(_parse, layout=layout, errors=options.errors)
    blank = blank._replace(parser=parser, offset=blank.offset + skipped, line=layout.first_line + 1)
    if layout.is_tsv:
        found = scanned_blocks(chunks, blank, lambda data: data.rfind(b"\n") + 1, (lambda row: b"") if skips else None)
        yield from _TsvStream((block for block, _ in found), layout, options.errors).blocks()
    else:
        find_end = partial(rows_end, delimiter=layout.delimiter, skips_spaces=layout.pads_cells)
        shorten = partial(open_cell, delimiter=layout.delimiter, skips_spaces=layout.pads_cells) if skips else None
        yield from (block for block, _ in scanned_blocks(chunks, blank, find_end, shorten))


def _is_sample(head: bytes) -> bool:
    return head.count(b"\n") >= _SAMPLE_LINES or _ends_in_a_long_line(head) or len(head) > LIMITS.record


def _ends_in_a_long_line(head: bytes) -> bool:
    return len(head) - head.rfind(b"\n") - 1 > LIMITS.record // 16


def _allow_long_cells() -> None:
    csv.field_size_limit(max(csv.field_size_limit(), 1 << 30))


def _parse(block: RawBlock, layout: Layout, errors: str) -> ParsedBlock:
    """Parse a block of CSV, or one of TSV in which no cell starts with a quote."""
    if regular := _parse_regular(block, layout):
        return regular
    _allow_long_cells()
    collector = RecordCollector(block, errors)
    lines = _lines(block, collector.mend(block))
    plain = ((line, _plain_cells(line, layout)) for line in lines)
    return _collect(plain if layout.is_tsv else _csv_rows(lines, layout, block.name), layout, collector)


def _parse_regular(block: RawBlock, layout: Layout) -> ParsedBlock | None:
    is_plain = not (layout.pads_cells or layout.other_columns or layout.record)
    found = is_plain and cell_texts(block.data, layout.delimiter, layout.columns, layout.width, block.line)
    return block.parsed(*found, Losses()) if found else None


def _lines(block: RawBlock, mended: bytes) -> Iterator[_Line]:
    offset = block.offset
    for number, line, source in zip(count(block.line), io.BytesIO(mended), io.BytesIO(block.data)):
        yield _Line(to_text(line), number, offset)
        offset += len(source)


def _collect(rows: Iterable[_Row], layout: Layout, collector: RecordCollector) -> ParsedBlock:
    for line, cells in rows:
        try:
            if isinstance(cells, BadRecordError):
                raise cells
            if line.text in ("\n", "\r\n") or (len(cells) < 2 <= layout.width and not line.text.strip()):
                continue
            is_empty = len(cells) > 1 and not any(cells) and '"' not in line.text
            is_data = not is_empty or (layout.is_valid and len(cells) == layout.width)
            if is_empty:
                collector.note(_EMPTY_DOCUMENTS if is_data else _EMPTY_ROWS, 1, line.number)
            if not is_data:
                continue
            texts = [_cell(cells, column, layout) for column in layout.columns]
            if layout.record:
                record = {name: _cell(cells, column, layout) for name, column in layout.record.items()}
                texts = documents_of(
                    {name: cell for name, cell in record.items() if cell or name == layout.options.field},
                    layout.options,
                )
            if layout.other_columns:
                others = [_cell(cells, column, layout) for column in layout.other_columns]
                collector.add_with(texts, others, layout.options, line.number)
            else:
                collector.add(texts, line.number)
        except BadRecordError as error:
            collector.reject(error, line.number, line.offset)
    return collector.finish()


def _cell(cells: list[str], column: int, layout: Layout) -> str:
    # With more cells than usual, a delimiter in the text has not been quoted, and part of the text would be lost.
    if len(cells) <= column or any(cells[layout.width :]):
        raise BadRecordError(f"the row has {plural(len(cells), 'cell')}, and the table {layout.width}")
    return cells[column].replace(CR, "\r")


def _plain_cells(line: _Line, layout: Layout) -> list[str]:
    return line.text.removesuffix("\r\n").removesuffix("\n").split(layout.delimiter)


def _csv_rows(lines: Iterator[_Line], layout: Layout, name: str) -> Iterator[_Row]:
    taken: list[_Line] = []

    def feed() -> Iterator[str]:
        for line in lines:
            taken[1:] = [line]  # the first and the latest
            yield for_csv_module(line.text)

    reader = csv.reader(feed(), delimiter=layout.delimiter, skipinitialspace=layout.pads_cells, strict=True)
    while True:
        cells: list[str] | BadRecordError
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if len(taken) > 1 or "end of data" in str(error):  # to skip it would be to skip the rows after it
                place = f"line {taken[0].number}, byte {taken[0].offset}"
                raise InputError(f"{name}: {place}: a quote is never closed; mend the row") from None
            cells = BadRecordError("a quoted cell holds a quote that is not doubled")
        yield taken[0], cells
        taken.clear()


class _TsvStream:
    """Some programs quote cells as in CSV, and others leave quotes as text. Quotes count once one was needed.

    So a block in which a cell starts with a quote depends on those before it, and is parsed here, in order.
    """

    def __init__(self, blocks: Iterator[RawBlock], layout: Layout, errors: str) -> None:
        self._blocks, self._layout, self._errors = blocks, layout, errors
        self._trusts_quotes = layout.trusts_quotes
        self._ahead: deque[_Line] = deque()

    def blocks(self) -> Iterator[Block]:
        quoted_cell = re.compile(b'"(?<![^\n' + re.escape(self._layout.delimiter.encode()) + b']")')
        for block in self._blocks:
            if not quoted_cell.search(block.data):
                yield block
            elif self._trusts_quotes and (regular := _parse_regular(block, self._layout)):
                yield regular
            else:
                self._collector, self._size = RecordCollector(block, self._errors), len(block.data)
                self._ahead.extend(_lines(block, self._collector.mend(block)))
                yield _collect(self._rows(), self._layout, self._collector)._replace(bytes_read=self._size)

    def _rows(self) -> Iterator[_Row]:
        while self._ahead:
            line = self._ahead.popleft()
            cells = _plain_cells(line, self._layout)
            if '"' in line.text and any(cell.startswith('"') for cell in cells) and (quoted := self._quoted_row(line)):
                unquoted, more_lines = quoted
                has_doubled_quote = '"' in "".join(unquoted) and '""' in line.text
                if more_lines or self._trusts_quotes or len(cells) != self._layout.width or has_doubled_quote:
                    cells, self._trusts_quotes = unquoted, True
                for _ in range(more_lines):
                    self._ahead.popleft()
            yield line, cells

    def _quoted_row(self, first: _Line) -> tuple[list[str], int] | None:
        """Return the row as CSV would read it and how many more lines that takes, unless plain rows fit as well."""
        layout, ahead = self._layout, self._ahead

        def is_plain_row(line: _Line) -> bool:
            return (
                layout.width > 1 and line.text.count(layout.delimiter) == layout.width - 1 and not self._trusts_quotes
            )

        def feed() -> Iterator[str]:
            yield for_csv_module(first.text)
            for index in range(_MAX_QUOTED_TSV_LINES):
                if index >= len(ahead) and (block := next(self._blocks, None)):
                    ahead.extend(_lines(block, self._collector.mend(block)))
                    self._size += len(block.data)
                    if not block.data:  # It may stand for a row that was too large.
                        self._collector.losses.update(block.parse().losses)
                if index >= len(ahead) or (index == 0 and is_plain_row(first) and is_plain_row(ahead[0])):
                    return
                yield for_csv_module(ahead[index].text)

        reader = csv.reader(feed(), delimiter=layout.delimiter, strict=True)
        try:
            cells = next(reader)
        except csv.Error:
            return None
        return (cells, reader.line_num - 1) if len(cells) == layout.width else None
