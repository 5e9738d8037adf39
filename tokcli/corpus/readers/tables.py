"""CSV and TSV: a column of each row is a document.

The first lines give the layout. A file that is valid by RFC 4180 is read by it, and only for the others are a delimiter
and title rows guessed. The stream then only finds where a row ends. Workers parse the blocks, in a kernel where the
rows are regular.
"""

import csv
import io
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, count, islice
from typing import NamedTuple

from tokcli.core.errors import InputError, flag, note, plural, quote, stop
from tokcli.core.limits import LIMITS
from tokcli.corpus.blocks import Block, ParsedBlock, RawBlock
from tokcli.corpus.framing import scanned_blocks, with_line_feeds
from tokcli.corpus.losses import Loss, Losses
from tokcli.corpus.options import CONVERSATION_FIELDS, DEFAULT_FIELD, LEADING_FIELDS, ReadOptions
from tokcli.corpus.readers.base import FormatReader
from tokcli.corpus.readers.records import (
    BadRecordError,
    RecordCollector,
    column_number,
    documents_of,
    find_name,
    missing_field,
)
from tokcli.corpus.readers.text import mend
from tokcli.engine.kernels.records import cell_texts, open_cell, rows_end
from tokcli.engine.text.byte_alphabet import to_text
from tokcli.storage.compression import peek
from tokcli.storage.text import drop_bom

_CR = "\ud800"  # stands in for a lone CR, which is text to us and a line end to the csv module

_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 10
_EVEN = 0.8  # A delimiter fits if it gives more than this share of the rows one width.
_ALL_QUOTED = r'(?:"(?:[^"]++|"")*+"(?:\t|\r?\n|\Z))++(?:"(?:[^"]++|"")*+)?'  # a sample may end inside a cell
_NUMBER = re.compile(r"\s*[-+]?[0-9][0-9.,]*\s*")
_SAMPLE_LINES = 200
_MAX_QUOTED_TSV_LINES = 10_000
# A spreadsheet saves its unused rows as rows of empty cells.
_EMPTY_ROWS = Loss("Left out {}", "empty row", is_figure=True)
_EMPTY_DOCUMENTS = Loss("Read {} as empty text", "empty row", is_figure=True)


class _Layout(NamedTuple):
    """How the rows of one CSV or TSV file are to be read."""

    delimiter: str
    columns: tuple[int, ...]
    width: int
    first_line: int  # the index of the first line of data
    is_tsv: bool
    pads_cells: bool  # a space follows each delimiter
    trusts_quotes: bool  # a TSV has shown that it quotes cells as CSV does
    is_valid: bool  # by the standard, so that a row of empty cells is a row
    other_columns: tuple[int, ...]  # of the options' other fields
    options: ReadOptions
    record: dict[str, int]  # the columns that make up a conversation, by name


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
        options, (offset, chunks) = self._options, drop_bom(self._as_utf8(chunks))
        blank = RawBlock(self._source.name, id, self._source.input, offset=offset)
        _allow_long_cells()
        head, chunks = peek(with_line_feeds(chunks, is_table=True), _is_sample)
        sample, skips = list(islice(io.BytesIO(head), _SAMPLE_LINES)), options.errors == "skip"
        if len(sample) > 1 and _ends_in_a_long_line(sample[-1]):
            sample.pop()
        mended = mend(blank._replace(data=b"".join(sample)), "bytes" if skips else options.errors)[0]
        layout = _find_layout(list(map(to_text, io.BytesIO(mended))), blank.name, options, is_tsv=self._is_tsv)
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
            found = scanned_blocks(
                chunks, blank, lambda data: data.rfind(b"\n") + 1, (lambda row: b"") if skips else None
            )
            yield from _TsvStream((block for block, _ in found), layout, options.errors).blocks()
        else:
            find_end = partial(rows_end, delimiter=layout.delimiter, skips_spaces=layout.pads_cells)
            shorten = partial(open_cell, delimiter=layout.delimiter, skips_spaces=layout.pads_cells) if skips else None
            yield from (block for block, _ in scanned_blocks(chunks, blank, find_end, shorten))


class TsvReader(CsvReader):
    """A table whose delimiter is a tab, and whose quotes may be text."""

    _is_tsv = True


def _is_sample(head: bytes) -> bool:
    return head.count(b"\n") >= _SAMPLE_LINES or _ends_in_a_long_line(head) or len(head) > LIMITS.record


def _ends_in_a_long_line(head: bytes) -> bool:
    return len(head) - head.rfind(b"\n") - 1 > LIMITS.record // 16


def _allow_long_cells() -> None:
    csv.field_size_limit(max(csv.field_size_limit(), 1 << 30))


def _parse(block: RawBlock, layout: _Layout, errors: str) -> ParsedBlock:
    """Parse a block of CSV, or one of TSV in which no cell starts with a quote."""
    if regular := _parse_regular(block, layout):
        return regular
    _allow_long_cells()
    collector = RecordCollector(block, errors)
    lines = _lines(block, collector.mend(block))
    plain = ((line, _plain_cells(line, layout)) for line in lines)
    return _collect(plain if layout.is_tsv else _csv_rows(lines, layout, block.name), layout, collector)


def _parse_regular(block: RawBlock, layout: _Layout) -> ParsedBlock | None:
    is_plain = not (layout.pads_cells or layout.other_columns or layout.record)
    found = is_plain and cell_texts(block.data, layout.delimiter, layout.columns, layout.width, block.line)
    return block.parsed(*found, Losses()) if found else None


def _lines(block: RawBlock, mended: bytes) -> Iterator[_Line]:
    offset = block.offset
    for number, line, source in zip(count(block.line), io.BytesIO(mended), io.BytesIO(block.data)):
        yield _Line(to_text(line), number, offset)
        offset += len(source)


def _collect(rows: Iterable[_Row], layout: _Layout, collector: RecordCollector) -> ParsedBlock:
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


def _cell(cells: list[str], column: int, layout: _Layout) -> str:
    # With more cells than usual, a delimiter in the text has not been quoted, and part of the text would be lost.
    if len(cells) <= column or any(cells[layout.width :]):
        raise BadRecordError(f"the row has {plural(len(cells), 'cell')}, and the table {layout.width}")
    return cells[column].replace(_CR, "\r")


def _plain_cells(line: _Line, layout: _Layout) -> list[str]:
    return line.text.removesuffix("\r\n").removesuffix("\n").split(layout.delimiter)


def _csv_rows(lines: Iterator[_Line], layout: _Layout, name: str) -> Iterator[_Row]:
    taken: list[_Line] = []

    def feed() -> Iterator[str]:
        for line in lines:
            taken[1:] = [line]  # the first and the latest
            yield _for_csv_module(line.text)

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

    def __init__(self, blocks: Iterator[RawBlock], layout: _Layout, errors: str) -> None:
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
            yield _for_csv_module(first.text)
            for index in range(_MAX_QUOTED_TSV_LINES):
                if index >= len(ahead) and (block := next(self._blocks, None)):
                    ahead.extend(_lines(block, self._collector.mend(block)))
                    self._size += len(block.data)
                    if not block.data:  # It may stand for a row that was too large.
                        self._collector.losses.update(block.parse().losses)
                if index >= len(ahead) or (index == 0 and is_plain_row(first) and is_plain_row(ahead[0])):
                    return
                yield _for_csv_module(ahead[index].text)

        reader = csv.reader(feed(), delimiter=layout.delimiter, strict=True)
        try:
            cells = next(reader)
        except csv.Error:
            return None
        return (cells, reader.line_num - 1) if len(cells) == layout.width else None


class _SampleRow(NamedTuple):
    """One of a table's first rows, as parsed to work out the layout."""

    cells: list[str]
    end: int  # the index of the line after it

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


class _Sample(NamedTuple):
    """The first rows, as one delimiter divides them."""

    delimiter: str
    rows: list[_SampleRow]
    is_valid: bool  # its quoting is strictly right, and all rows have one width

    @property
    def usual_width(self) -> tuple[int, int]:
        """This is the commonest number of cells, and how many rows have it."""
        widths = Counter(len(row.cells) for row in self.rows)
        return max(widths.items(), key=lambda item: item[::-1], default=(1, 0))

    @property
    def splits_quotes(self) -> bool:
        """This says whether a cell that is quoted between commas has been taken apart."""
        return any(re.search(',"|",', cell) for row in self.rows for cell in row.cells)

    @property
    def regularity(self) -> tuple[bool, float, int]:
        width, count = self.usual_width
        return width > 1, count / max(len(self.rows), 1), width


def _for_csv_module(line: str) -> str:
    return line[:-2].replace("\r", _CR) + "\r\n" if line.endswith("\r\n") else line.replace("\r", _CR)


def _find_layout(lines: list[str], name: str, options: ReadOptions, *, is_tsv: bool) -> _Layout | None:
    """Return None if the lines are all blank."""
    fields = [field or (_leading_field(lines) if options.whole_records else DEFAULT_FIELD) for field in options.fields]
    count, fields = len(fields), [*fields, *options.other_fields]
    names = [field for field in fields if not column_number(field)]
    if not any(line.strip(None if names else "\r\n") for line in lines):
        return None
    if names and re.fullmatch(r"[^\t]*[,;][^\t]*", lines[0]):
        is_tsv = is_tsv and any("\t" in line for line in lines)  # a spreadsheet saved it as CSV
    hint = re.fullmatch(r"sep=([!#-~\t])\r?\n", lines[0])  # Excel's
    delimiters = options.delimiter or (hint[1] if hint else "\t" if is_tsv else _DELIMITERS)
    samples = [_sample(lines, delimiter, bool(hint)) for delimiter in delimiters]
    trusts_quotes = is_tsv and _shows_quoting(lines[bool(hint) :], samples[0])
    if is_tsv and not trusts_quotes:
        samples = [_plain_sample(lines, delimiters, bool(hint))]
    top: int | None
    try:
        if names:
            sample, top = _by_name(samples, names[0])
        else:
            sample = _by_number(samples, max(map(int, fields)), name)
            top = _header_row(sample, options.header, int(fields[0]) - 1, name)
        header = None if top is None else sample.rows[top]
        width = len(header.cells) if names and header else sample.usual_width[0]
        columns = tuple(_column(field, header, width, options) for field in fields)
    except BadRecordError as error:
        raise InputError(f"{name}: line 1, byte 0: {error}") from None
    if titles := sum(row.filled > 0 for row in sample.rows[: top or 0]):
        problem = f"{plural(titles, 'row')} above the header"
        if names:
            note(f"{name}: left out {problem}")
        else:  # No name shows that the header is where it seems to be.
            stop(f"{name} seems to have {problem}, which would be left out; give {flag('--field')} the column's name")
    first_line = header.end if header else int(bool(hint))
    pads_cells = bool(header) and not is_tsv and _is_padded(lines[first_line - 1 :], sample.delimiter, fields)
    is_regular = sample.is_valid or (is_tsv and sample.usual_width[1] == len(sample.rows))
    is_valid = is_regular and not top and not _has_blank_lines(lines, sample, bool(hint))
    named = [name.strip().casefold() for name in header.cells] if header and options.whole_records else []
    record = {name: named.index(name) for name in CONVERSATION_FIELDS if name in named}
    if options.whole_records:
        record[fields[0]] = columns[0]
    style = is_tsv, pads_cells, trusts_quotes, is_valid
    return _Layout(sample.delimiter, columns[:count], width, first_line, *style, columns[count:], options, record)


def _leading_field(lines: list[str]) -> str:
    """Return the column that shows which layout a table of conversations has."""
    rows = ({cell.strip(' "\r\n').casefold() for cell in re.split("[,;|\t]", line)} for line in lines[:_MAX_TITLE_ROWS])
    return next((name for cells in rows for name in LEADING_FIELDS if name in cells), LEADING_FIELDS[0])


def _sample(lines: list[str], delimiter: str, skip: int) -> _Sample:
    def read(*, strict: bool) -> list[_SampleRow]:
        reader = csv.reader(
            map(_for_csv_module, lines[skip:]), delimiter=delimiter, strict=strict, skipinitialspace=not strict
        )
        rows = []
        try:
            for cells in reader:
                rows += [_SampleRow([cell.replace(_CR, "\r") for cell in cells], skip + reader.line_num)] * bool(cells)
        except csv.Error as error:
            if "end of data" not in str(error) or not rows:  # the sample may end inside a quoted cell
                raise
        return rows

    try:
        rows = read(strict=True)
        if len({len(row.cells) for row in rows}) == 1:
            return _Sample(delimiter, rows, True)
    except csv.Error:
        pass
    return _Sample(delimiter, [row for row in read(strict=False) if row.filled], False)


def _has_blank_lines(lines: list[str], sample: _Sample, skip: int) -> bool:
    starts = (skip, *(row.end for row in sample.rows))
    return any(start < len(lines) and not lines[start].strip("\r\n") for start in starts)


def _plain_sample(lines: list[str], delimiter: str, skip: int) -> _Sample:
    split = enumerate((line.rstrip("\r\n").split(delimiter) for line in lines[skip:]), skip + 1)
    rows = (_SampleRow([cell.strip('"') for cell in cells], end) for end, cells in split)
    return _Sample(delimiter, [row for row in rows if row.filled or len(row.cells) > 1], False)


def _shows_quoting(lines: list[str], sample: _Sample) -> bool:
    """Tell whether a TSV quotes as CSV does: its first row is all quoted, or a column is, or its rows need that."""
    rows = [line.rstrip("\r\n").split(sample.delimiter) for line in lines if line.strip("\r\n")]

    def are_quoted(cells: list[str] | tuple[str, ...]) -> bool:
        return all(len(cell) > 1 and cell[0] == cell[-1] == '"' for cell in cells)

    if not rows or (len(rows[0]) > 1 and are_quoted(rows[0])) or re.fullmatch(_ALL_QUOTED, "".join(lines)):
        return bool(rows)
    is_irregular = len(set(map(len, rows))) > 1 or len(rows[0]) != sample.usual_width[0]
    return sample.is_valid and (is_irregular or any(map(are_quoted, zip(*rows, strict=True))))


def _by_name(samples: list[_Sample], field: str) -> tuple[_Sample, int]:
    """Return the sample that has a header with this name, and that row's index."""
    if samples[0].is_valid and find_name(samples[0].rows[0].cells, field) is not None:
        return samples[0], 0
    found = []
    for sample in samples:
        for index, row in enumerate(sample.rows[:_MAX_TITLE_ROWS]):
            # A title is narrower than its table; a row of data that happens to hold the name is not.
            has_titles_only = all(above.filled < max(row.filled, 2) for above in sample.rows[:index])
            if has_titles_only and find_name(row.cells, field) is not None:
                fits = all(len(below.cells) <= len(row.cells) for below in sample.rows[index:])
                found.append(((len(row.cells), fits), (sample, index)))
                break
    if found:
        return max(found, key=lambda item: item[0])[1]
    rows = max(samples, key=lambda sample: sample.regularity).rows
    header = next((row for row in rows[:_MAX_TITLE_ROWS] if row.filled > 1), rows[0] if rows else _SampleRow([], 0))
    raise missing_field(
        field, header.cells, f"give {flag('--field')} a name, or a column number from 1 if there is no header"
    )


def _by_number(samples: list[_Sample], number: int, name: str) -> _Sample:
    """With no name to look for, a delimiter is known only if no other divides the rows as evenly."""
    standard = samples[0]
    fits = [
        sample
        for sample in sorted(samples, key=lambda sample: sample.regularity, reverse=True)
        if sample.regularity[:2] > (True, _EVEN) and sample.usual_width[0] >= number and not sample.splits_quotes
    ]
    if standard.is_valid and standard.usual_width[0] >= number:
        is_one_column = standard.usual_width[0] == 1
        fits = [standard, *(one for one in fits if one is not standard and (one.is_valid or is_one_column))]
    if len(fits) > 1:
        choice = " or ".join(quote(sample.delimiter) for sample in fits)
        stop(f"{name} is ambiguous, since {choice} may divide its columns; name one with {flag('--delimiter')}")
    if fits:
        return fits[0]
    best = max(samples, key=lambda sample: sample.regularity)
    if len(samples) > 1 and best.usual_width[0] > 1 and best.regularity[1] <= _EVEN:
        stop(
            f"{name} is ambiguous, since {quote(best.delimiter)} divides its rows unevenly; name a "
            f"{flag('--delimiter')}"
        )
    return best


def _header_row(sample: _Sample, has_header: bool | None, column: int, name: str) -> int | None:
    """Return the header's index where the field is a number. A row that only may be a header is a stop."""
    rows = sample.rows
    if not rows or has_header is False:
        return None
    top = next((index for index, row in enumerate(rows[:_MAX_TITLE_ROWS]) if any(row.cells[1:])), 0)
    cells, below = rows[top].cells, [row.cells for row in rows[top + 1 :] if row.filled]
    if has_header or find_name(cells[column : column + 1], DEFAULT_FIELD) is not None:
        return top

    def is_number(row: list[str], at: int) -> bool:
        return at < len(row) and bool(_NUMBER.fullmatch(row[at]))

    is_above_numbers = below and any(
        not is_number(cells, at) and all(is_number(row, at) for row in below) for at in range(len(cells))
    )
    if is_above_numbers or find_name(cells, DEFAULT_FIELD) is not None:
        stop(
            f"{name}: line {rows[top].end} may be a header or data: {quote(cells)}; add {flag('--header', 'yes')} or "
            f"{flag('--header', 'no')}"
        )
    elif rows[0].filled and top:
        stop(
            f"{name}: line {rows[0].end} may be a title or data: {quote(rows[0].cells)}; remove it, or add "
            f"{flag('--header', 'no')}"
        )
    return None


def _column(field: str, header: _SampleRow | None, width: int, options: ReadOptions) -> int:
    number, cells = column_number(field), header.cells if header else []
    if number and not (options.header and field in cells):
        if number > width:
            raise BadRecordError(f"there is no column {number}, only {width}", f"give {flag('--field')} one of them")
        return number - 1
    if (name := find_name(cells, field)) is None:
        raise missing_field(field, cells)
    if cells.count(name) > 1:
        raise BadRecordError(f"the name {quote(name)} is ambiguous, as several columns have it", "give a column number")
    return cells.index(name)


def _is_padded(lines: list[str], delimiter: str, fields: list[str]) -> bool:
    """Tell whether a person has typed a space after each delimiter. `lines` start with the header."""
    header = lines[0].rstrip("\r\n").split(delimiter)
    if len(header) < 2 or not all(cell.startswith(" ") and cell not in fields for cell in header[1:]):
        return False
    return all(delimiter + " " in line for line in [line for line in lines[1:] if delimiter in line][:1])
