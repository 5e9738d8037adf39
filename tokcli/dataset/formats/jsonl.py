"""JSON Lines, with an object for each row and a key for each column."""

import contextlib
from collections.abc import Iterator, Sequence

import orjson

from tokcli.core.background import Background
from tokcli.core.errors import flag, quote
from tokcli.dataset.formats.base import BadLineError, Contents, LineFormat, LineWriter, Parse, RowWriter, Speller
from tokcli.engine.kernels.rows import IGNORED, STRING_END, Column, Kind, Rows, json_rows
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.engine.text.byte_alphabet import to_text
from tokcli.rows.table import IDS, LABELS, PREFERENCE_IDS, SPELLED_ROWS, Table
from tokcli.storage.local import PendingFile
from tokcli.storage.output import Writer

# Offsets in JSON are twenty times their text. So a row of more tokens is spelled in pieces, as it is written.
_LONG_ROW, _PIECE_SIZE = 1 << 19, 1 << 17


class JsonLines(LineFormat):
    """Rows that have only ids are spelled from a table of all ids, which is quicker."""

    suffixes = (".jsonl", ".ndjson")
    other_suffixes = (".txt", ".json")
    holds_columns = is_read_in_python = True
    opening, between, closing = b'{"input_ids":[', b",", b"]}\n"

    def speller(self, pipeline: Pipeline | None, width: int) -> Speller:
        spell_ids = super().speller(pipeline, width)

        def spell(table: Table) -> Table:
            if len(table.columns) < 2:
                return spell_ids(table)
            return table if table.tokens > _LONG_ROW * table.size else table.spelled_as(Kind.LINES, spelled(table))

        return spell

    def writer(
        self, out: Writer, contents: Contents, others: Sequence[PendingFile], background: Background
    ) -> RowWriter:
        return _Writer(out, self.between)

    def parser(self, pipeline: Pipeline | None) -> Parse:
        return parse


def spelled(table: Table) -> bytes:
    *openings, closing = _syntax(table)
    return json_rows(list(zip(openings, table.columns.values(), strict=True)), closing)


def _syntax(table: Table) -> Iterator[bytes]:
    """Yield what comes before each column's items, and then what ends a row."""
    before, closing = b"{", b""
    for name, kind in table.schema.items():
        yield closing + before + orjson.dumps(name) + (b":" if kind is Kind.JSON else b":[")
        before, closing = b",", b"" if kind is Kind.JSON else b"]"
    yield closing + b"}\n"


class _Writer(LineWriter):
    """Spells the long rows that the workers have left."""

    def write(self, table: Table) -> None:
        if SPELLED_ROWS in table.columns:
            super().write(table)
            return
        *openings, closing = _syntax(table)
        for cells in zip(*(column.cells() for column in table.columns.values()), strict=True):
            for opening, kind, cell in zip(openings, table.schema.values(), cells, strict=True):
                for at, piece in enumerate(_pieces(kind, cell)):
                    self._out.write(json_rows([(b"," if at else opening, Column.of(kind, [piece]))], b""))
            self._out.write(closing)


def _pieces(kind: Kind, cell: bytes) -> Iterator[bytes]:
    start = 0
    while kind is not Kind.JSON and start + _PIECE_SIZE < len(cell):
        end = cell.index(STRING_END, start + _PIECE_SIZE) + 1 if kind is Kind.STRINGS else start + _PIECE_SIZE
        yield cell[start:end]
        start = end
    if start < len(cell) or not cell:
        yield cell[start:]


def id_columns(data: bytes) -> Sequence[str]:
    """Return the columns that hold the ids of these lines, by the first of them."""
    with contextlib.suppress(ValueError, TypeError):  # `parse` names the line.
        record = orjson.loads(data.partition(b"\n")[0])
        if IDS not in record and PREFERENCE_IDS[0] in record:
            return PREFERENCE_IDS
    return [IDS]


def parse(data: bytes, columns: Sequence[str] = (IDS,)) -> Rows:
    """Return a row for each of these columns of each line. Labels come without those that the loss leaves out."""
    rows: list[list[int]] = []
    for index, line in enumerate(data.split(b"\n")[:-1]):
        name = columns[0]
        try:
            record = orjson.loads(line)
            for name in columns:
                if type(row := record[name]) is list and name.endswith(LABELS):
                    row = [id_ for id_ in row if id_ != IGNORED]
                if type(row) is not list or not all(type(id_) is int and 0 <= id_ < 1 << 32 for id_ in row):
                    raise TypeError
                rows.append(row)
        except (ValueError, KeyError, TypeError):
            problem = f'{quote(to_text(line))} is not a record with a list of "{name}"'
            raise BadLineError(index, f"{problem}; mend it, or choose another {flag('--input-format')}") from None
    return Rows.of(rows)


FORMAT = JsonLines()
