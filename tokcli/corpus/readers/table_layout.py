"""What the first lines of a CSV or TSV file say about the rest: its delimiter, its header and its columns.

A file that is valid by RFC 4180 is read by it. Only for the others are a delimiter and title rows guessed.
"""

import csv
import re
from collections import Counter
from typing import NamedTuple

from tokcli.core.errors import InputError, flag, note, plural, quote, stop
from tokcli.corpus.options import CONVERSATION_FIELDS, DEFAULT_FIELD, LEADING_FIELDS, ReadOptions
from tokcli.corpus.readers.records import BadRecordError, column_number, find_name, missing_field

CR = "\ud800"  # stands in for a lone CR, which is text to us and a line end to the csv module

_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 10
_EVEN = 0.8  # A delimiter fits if it gives more than this share of the rows one width.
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


def _column(field: str, header: _Row | None, width: int, options: ReadOptions) -> int:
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
