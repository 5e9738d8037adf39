"""CSV and TSV: a column of each row is a document."""

import csv
import io
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, count, islice
from typing import NamedTuple

from tokcli.corpus import framing
from tokcli.corpus.batch import Batch
from tokcli.corpus.framing import LINE_END, blocks, no_boundary, too_large
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.readers.records import BadRecordError, BatchBuilder, column_number
from tokcli.corpus.readers.table_layout import Layout, find_layout
from tokcli.errors import InputError, plural, warn
from tokcli.text.byte_alphabet import to_text

_SAMPLE_LINES = 200
_MAX_QUOTED_TSV_LINES = 10_000
_CR = "\ud800"  # stands in for a lone CR, which is text to us and a line end to the csv module


class _Line(NamedTuple):
    text: str
    number: int
    offset: int
    end: int


# A row's first line, where it ends, and its cells or what is wrong with it.
_Row = tuple[_Line, int, list[str] | BadRecordError]


def table_batches(
    chunks: Iterator[bytes], name: str, offset: int, options: ReadOptions, *, is_tsv: bool
) -> Iterator[Batch]:
    csv.field_size_limit(max(csv.field_size_limit(), framing.MAX_RECORD_BYTES))
    if options.whole_records:  # a cell holds the JSON
        options = replace(options, field=options.field or "messages")
    builder = BatchBuilder(name, options.errors)
    lines = _lines(chunks, name, offset, options, builder)
    sample = list(islice(lines, _SAMPLE_LINES))
    if not any(line.text.strip() for line in sample):
        return
    if not column_number(options.field) and re.fullmatch(r"[^\t]*[,;][^\t]*", sample[0].text):
        is_tsv = is_tsv and any("\t" in line.text for line in sample)  # a spreadsheet saved it as CSV
    layout = _layout([line.text for line in sample], name, options, is_tsv)
    columns = [layout.column]
    if options.target_field:
        other = _layout([line.text for line in sample], name, replace(options, field=options.target_field), is_tsv)
        layout = max(layout, other, key=lambda found: found.first_line)  # a name shows that there is a header
        columns.append(other.column)
    _warn_of_left_out(layout, name, options)
    data = chain(sample[layout.first_line :], lines)
    done = end = offset
    for line, end, cells in _tsv_rows(data, layout) if is_tsv else _csv_rows(data, layout, name):
        try:
            if isinstance(cells, BadRecordError):
                raise cells
            if "".join(cells).strip() or (layout.width == 1 and line.text.strip()):
                builder.add([_cell(cells, column, layout) for column in columns], line.number)
        except BadRecordError as error:
            builder.reject(error, line.number, line.offset)
        if end - done >= options.block_size:
            yield builder.finish(end - done)
            done = end
    yield builder.finish(end - done)


def _layout(sample: list[str], name: str, options: ReadOptions, is_tsv: bool) -> Layout:
    try:
        return find_layout(sample, options, is_tsv=is_tsv)
    except BadRecordError as error:
        raise InputError(f"{name}: line 1, byte 0: {error}") from None


def _warn_of_left_out(layout: Layout, name: str, options: ReadOptions) -> None:
    if layout.title_lines:
        warn(f"{name}: left out {plural(layout.title_lines, 'row')} above the header")
    if layout.has_header and options.header is None and all(map(column_number, options.fields)):
        warn(f"{name}: took line {layout.first_line} for a header; --header no reads it as data")


def _lines(
    chunks: Iterator[bytes], name: str, offset: int, options: ReadOptions, builder: BatchBuilder
) -> Iterator[_Line]:
    for block in blocks(chunks, name, offset, LINE_END, no_boundary, options.block_size):
        data = builder.mend(block)
        start = block.offset
        for number, line, source in zip(count(block.line), io.BytesIO(data), io.BytesIO(block.data)):
            text = to_text(line)
            yield _Line(
                text[:-2] + "\n" if text.endswith("\r\n") else text, number, start, start := start + len(source)
            )


def _cell(cells: list[str], column: int, layout: Layout) -> str:
    # With more cells than usual, a delimiter in the text has not been quoted, and part of the text would be lost.
    if len(cells) <= column or any(cells[layout.width :]):
        raise BadRecordError(f"the row has {plural(len(cells), 'cell')}, and the table {layout.width}")
    return cells[column].replace(_CR, "\r")


def _csv_rows(lines: Iterator[_Line], layout: Layout, name: str) -> Iterator[_Row]:
    taken: list[_Line] = []

    def feed() -> Iterator[str]:
        for line in lines:
            taken[1:] = [line]  # the first and the latest
            if line.end - taken[0].offset > framing.MAX_RECORD_BYTES:
                raise too_large(name, taken[0].number, taken[0].offset)
            yield line.text.replace("\r", _CR)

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
        yield taken[0], taken[-1].end, cells
        taken.clear()


def _tsv_rows(lines: Iterator[_Line], layout: Layout) -> Iterator[_Row]:
    """Some programs quote cells as in CSV; others leave quotes as text. Quotes count once one was needed."""
    ahead: deque[_Line] = deque()
    while line := ahead.popleft() if ahead else next(lines, None):
        cells, end = line.text.removesuffix("\n").split(layout.delimiter), line.end
        if any(cell.startswith('"') for cell in cells) and (quoted := _quoted_row(line, ahead, lines, layout)):
            unquoted, used = quoted
            if (
                used
                or layout.trusts_quotes
                or len(cells) != layout.width
                or ('"' in "".join(unquoted) and '""' in line.text)
            ):
                cells, layout = unquoted, layout._replace(trusts_quotes=True)
            for _ in range(used):
                end = ahead.popleft().end
        yield line, end, cells


def _quoted_row(
    first: _Line, ahead: deque[_Line], lines: Iterator[_Line], layout: Layout
) -> tuple[list[str], int] | None:
    """The row as CSV would read it and how many more lines that takes, unless plain rows fit as well."""

    def is_plain_row(line: _Line) -> bool:
        return layout.width > 1 and line.text.count(layout.delimiter) == layout.width - 1 and not layout.trusts_quotes

    def feed() -> Iterator[str]:
        yield first.text.replace("\r", _CR)
        for index in range(_MAX_QUOTED_TSV_LINES):
            ahead.extend(islice(lines, index >= len(ahead)))
            if index >= len(ahead) or (index == 0 and is_plain_row(first) and is_plain_row(ahead[0])):
                return
            yield ahead[index].text.replace("\r", _CR)

    reader = csv.reader(feed(), delimiter=layout.delimiter, strict=True)
    try:
        cells = next(reader)
    except csv.Error:
        return None
    return (cells, reader.line_num - 1) if len(cells) == layout.width else None
