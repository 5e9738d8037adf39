"""What the first lines of a CSV or TSV file say about the rest: its delimiter, its header and its columns.

A file that is valid by RFC 4180 is read by it. Only for the others are a delimiter and title rows guessed.
"""

import csv
import re
from collections import Counter
from typing import NamedTuple

from tokcli.corpus.options import CONVERSATION_FIELDS, DEFAULT_FIELD, LEADING_FIELDS, ReadOptions
from tokcli.corpus.readers.records import BadRecordError, column_number, find_name, missing_field
from tokcli.errors import InputError, plural, quote, warn

CR = "\ud800"  # stands in for a lone CR, which is text to us and a line end to the csv module

_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 10
_ENOUGH_ROWS = 4  # that agree on another delimiter, for it not to be chance
_ALL_QUOTED = r'(?:"(?:[^"]++|"")*+"(?:\t|\r?\n|\Z))++(?:"(?:[^"]++|"")*+)?'  # a sample may end inside a cell
_NUMBER = re.compile(r"\s*[-+]?[0-9][0-9.,]*\s*")


class Layout(NamedTuple):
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


class _Row(NamedTuple):
    """One of a table's first rows, as parsed to work out the layout."""

    cells: list[str]
    end: int  # the index of the line after it

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


class _Sample(NamedTuple):
    """The first rows, as one delimiter divides them."""

    delimiter: str
    rows: list[_Row]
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


def for_csv_module(line: str) -> str:
    return line[:-2].replace("\r", CR) + "\r\n" if line.endswith("\r\n") else line.replace("\r", CR)


def find_layout(lines: list[str], name: str, options: ReadOptions, *, is_tsv: bool) -> Layout | None:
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
            top = _header_row(sample, options.header)
        header = None if top is None else sample.rows[top]
        width = len(header.cells) if names and header else sample.usual_width[0]
        columns = tuple(_column(field, header, width, options) for field in fields)
    except BadRecordError as error:
        raise InputError(f"{name}: line 1, byte 0: {error}") from None
    if titles := sum(row.filled > 0 for row in sample.rows[: top or 0]):
        warn(f"{name}: left out {plural(titles, 'row')} above the header")
    if header and options.header is None and not names:
        warn(f"{name}: took line {header.end} for a header; --header no reads it as data")
    first_line = header.end if header else int(bool(hint))
    pads_cells = bool(header) and not is_tsv and _is_padded(lines[first_line - 1 :], sample.delimiter, fields)
    is_regular = sample.is_valid or (is_tsv and sample.usual_width[1] == len(sample.rows))
    is_valid = is_regular and not top and not _has_blank_lines(lines, sample, bool(hint))
    named = [name.strip().casefold() for name in header.cells] if header and options.whole_records else []
    record = {name: named.index(name) for name in CONVERSATION_FIELDS if name in named}
    if options.whole_records:
        record[fields[0]] = columns[0]
    style = is_tsv, pads_cells, trusts_quotes, is_valid
    return Layout(sample.delimiter, columns[:count], width, first_line, *style, columns[count:], options, record)


def _leading_field(lines: list[str]) -> str:
    """Return the column that shows which layout a table of conversations has."""
    rows = ({cell.strip(' "\r\n').casefold() for cell in re.split("[,;|\t]", line)} for line in lines[:_MAX_TITLE_ROWS])
    return next((name for cells in rows for name in LEADING_FIELDS if name in cells), LEADING_FIELDS[0])


def _sample(lines: list[str], delimiter: str, skip: int) -> _Sample:
    def read(*, strict: bool) -> list[_Row]:
        reader = csv.reader(
            map(for_csv_module, lines[skip:]), delimiter=delimiter, strict=strict, skipinitialspace=not strict
        )
        rows = []
        try:
            for cells in reader:
                rows += [_Row([cell.replace(CR, "\r") for cell in cells], skip + reader.line_num)] * bool(cells)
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
    rows = (_Row([cell.strip('"') for cell in cells], end) for end, cells in split)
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
    header = next((row for row in rows[:_MAX_TITLE_ROWS] if row.filled > 1), rows[0] if rows else _Row([], 0))
    raise missing_field(field, header.cells, "give --field a name, or a column number from 1 if there is no header")


def _by_number(samples: list[_Sample], number: int, name: str) -> _Sample:
    standard, best = samples[0], max(samples, key=lambda sample: sample.regularity)
    width = standard.usual_width[0]
    if not standard.is_valid or width < number:
        return best
    rivals = [sample for sample in samples[1:] if sample.regularity[:2] > (True, 0.8) and not sample.splits_quotes]
    rival = max(rivals, key=lambda sample: sample.regularity, default=None)
    if rival is None or (width > 1 and not rival.is_valid):
        return standard
    choice = f"commas or {quote(rival.delimiter)} may divide its columns"
    if width > 1:
        warn(f"{name}: {choice}, and commas are taken, as the standard says; --delimiter settles it")
        return standard
    if len(rival.rows) < _ENOUGH_ROWS:
        raise BadRecordError(f"the table is ambiguous, since {choice}", "name one with --delimiter")
    warn(f"{name}: {choice}, and it has no commas, so {quote(rival.delimiter)} is taken; --delimiter settles it")
    return rival


def _header_row(sample: _Sample, has_header: bool | None) -> int | None:
    """Return the header's index where no name shows it. It holds the default field, or stands above numbers."""
    rows = sample.rows
    if not rows or has_header is False:
        return None
    is_title = (len(row.cells) < 2 or not any(row.cells[1:]) for row in rows[:_MAX_TITLE_ROWS])
    top = next((index for index, title in enumerate(is_title) if not title), 0)

    def is_number(row: _Row, column: int) -> bool:
        return column < len(row.cells) and bool(_NUMBER.fullmatch(row.cells[column]))

    below = [row for row in rows[top + 1 :] if row.filled]
    is_above_numbers = len(below) > 1 and any(
        not is_number(rows[top], column) and all(is_number(row, column) for row in below)
        for column in range(len(rows[top].cells))
    )
    return top if has_header or is_above_numbers or find_name(rows[top].cells, DEFAULT_FIELD) is not None else None


def _column(field: str, header: _Row | None, width: int, options: ReadOptions) -> int:
    number, cells = column_number(field), header.cells if header else []
    if number and not (options.header and field in cells):
        if number > width:
            raise BadRecordError(f"there is no column {number}, only {width}", "give --field one of them")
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
