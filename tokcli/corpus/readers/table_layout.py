"""What the first lines of a CSV or TSV file say about the rest: its delimiter, header and column."""

import csv
import re
from collections import Counter
from typing import NamedTuple

from tokcli.corpus.options import DEFAULT_FIELD, ReadOptions
from tokcli.corpus.readers.records import BadRecordError, column_number, find_name, missing_field

_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 10
_NUMBER = re.compile(r"\s*[-+]?[0-9][0-9.,]*\s*")


class Layout(NamedTuple):
    delimiter: str
    column: int
    width: int
    first_line: int  # the index of the first line of data
    title_lines: int = 0
    has_header: bool = False
    pads_cells: bool = False  # a space follows each delimiter
    trusts_quotes: bool = False  # a TSV has shown that it quotes cells as CSV does


class _Row(NamedTuple):
    cells: list[str]
    start: int
    end: int

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def find_layout(lines: list[str], options: ReadOptions, *, is_tsv: bool) -> Layout:
    hint = re.fullmatch(r"sep=(.)\n", lines[0])  # Excel's
    delimiters = hint[1] if hint else "\t" if is_tsv else _DELIMITERS
    tables = {mark: _rows(lines, mark, bool(hint), is_tsv) for mark in delimiters}
    number = column_number(options.field)
    if number and not any(rows and str(number) in rows[0].cells and options.header for rows in tables.values()):
        delimiter = max(tables, key=lambda mark: _regularity(tables[mark]))
        layout = _by_number(tables[delimiter], delimiter, number, options.header)
    else:
        layout = _by_name(tables, options.field or DEFAULT_FIELD)
    top = lines[max(layout.first_line - 1, 0)].rstrip("\n").split(layout.delimiter)
    data = [line for line in lines[layout.first_line :] if layout.delimiter in line][:1]
    is_padded = len(top) > 1 and all(cell.startswith(" ") for cell in top[1:])
    return layout._replace(
        pads_cells=layout.has_header and is_padded and all(layout.delimiter + " " in line for line in data),
        trusts_quotes=all(len(cell) > 1 and cell[0] == cell[-1] == '"' for cell in top)
        and (layout.has_header or len(top) > 1),
    )


def _rows(lines: list[str], delimiter: str, skip: int, is_tsv: bool) -> list[_Row]:
    """Those that are not empty."""
    if is_tsv:
        split = (line.rstrip("\n").split(delimiter) for line in lines)
        rows = [_Row([cell.strip('"') for cell in cells], at, at + 1) for at, cells in enumerate(split)][skip:]
    else:
        reader = csv.reader(
            (line.replace("\r", " ") for line in lines[skip:]), delimiter=delimiter, skipinitialspace=True
        )
        rows = []
        for cells in reader:
            rows.append(_Row(cells, rows[-1].end if rows else skip, skip + reader.line_num))
    return [row for row in rows if row.filled]


def _usual_width(rows: list[_Row]) -> tuple[int, int]:
    """The commonest number of cells, and how many rows have it."""
    return max(Counter(len(row.cells) for row in rows).items(), key=lambda item: item[::-1], default=(1, 0))


def _regularity(rows: list[_Row]) -> tuple[bool, float, int]:
    width, count = _usual_width(rows)
    return width > 1, count / max(len(rows), 1), width


def _by_name(tables: dict[str, list[_Row]], field: str) -> Layout:
    found = []
    for delimiter, rows in tables.items():
        for index, row in enumerate(rows[:_MAX_TITLE_ROWS]):
            name = find_name(row.cells, field)
            # A title is narrower than its table; a row of data that happens to hold the name is not.
            if name is not None and all(above.filled < max(row.filled, 2) for above in rows[:index]):
                fits = all(len(below.cells) <= len(row.cells) for below in rows[index:])
                layout = Layout(delimiter, row.cells.index(name), len(row.cells), row.end, index, has_header=True)
                found.append(((layout.width, fits), layout))
                break
    if found:
        return max(found, key=lambda item: item[0])[1]
    rows = max(tables.values(), key=_regularity)
    header = next((row for row in rows[:_MAX_TITLE_ROWS] if row.filled > 1), rows[0] if rows else _Row([], 0, 0))
    raise missing_field(field, header.cells, "give --field a name, or a column number from 1 if there is no header")


def _by_number(rows: list[_Row], delimiter: str, number: int, has_header: bool | None) -> Layout:
    width = _usual_width(rows)[0]
    if number > width:
        raise BadRecordError(f"there is no column {number}, only {width}", "give --field one of them")
    top = next((index for index, row in enumerate(rows[:_MAX_TITLE_ROWS]) if row.filled > 1), 0) if width > 1 else 0
    if has_header is None:
        has_header = bool(rows) and _looks_like_header(rows[top], rows[top + 1 :])
    if not has_header or not rows:
        return Layout(delimiter, number - 1, width, rows[0].start if rows and width > 1 else 0)
    return Layout(delimiter, number - 1, width, rows[top].end, top, has_header=True)


def _looks_like_header(top: _Row, below: list[_Row]) -> bool:
    """It names the default field, or has a word above a column of numbers."""

    def is_number(row: _Row, column: int) -> bool:
        return column < len(row.cells) and bool(_NUMBER.fullmatch(row.cells[column]))

    return find_name(top.cells, DEFAULT_FIELD) is not None or any(
        not is_number(top, column) and len(below) > 1 and all(is_number(row, column) for row in below)
        for column in range(len(top.cells))
    )
