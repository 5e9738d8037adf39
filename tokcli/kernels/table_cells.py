"""The rows of a CSV or TSV file: where they end, and the cells of some columns."""

import re
from array import array
from collections.abc import Sequence

from tokcli.kernels.backend import is_native, native
from tokcli.kernels.blocks import Documents

_QUOTED = rb'"(?:[^"]++|"")*+"'


def rows_end(data: bytes, delimiter: str, skips_spaces: bool) -> int:
    """Return where the last whole row ends, as the csv module would read them, or 0 if there is none."""
    if is_native():
        return native.rows_end(data, ord(delimiter), skips_spaces)
    mark, start = re.escape(delimiter.encode()), b" *+" * skips_spaces
    # After a closing quote that no delimiter follows, the csv module drops the rest of the line.
    cell = rb'%b(?:%b(?>(?=%b)|[^\n]*+)|(?!")[^\n%b]*+)' % (start, _QUOTED, mark, mark)
    match = re.match(rb"(?:%b(?:%b%b)*+\n)*+" % (cell, mark, cell), data)
    return match.end() if match else 0


def open_cell(row: bytes, delimiter: str, skips_spaces: bool) -> bytes:
    """Reduce the start of a row to a few bytes after which `rows_end` finds the same end."""
    mark, start = re.escape(delimiter.encode()), b" *+" * skips_spaces
    whole_cells = rb'(?:%b(?:%b|(?!")[^%b]*+)%b)*+' % (start, _QUOTED, mark, mark)
    match = re.match(rb'(?s)%b%b(?:(")(?:[^"]++|"")*+(.{0,2})|(.?))' % (whole_cells, start), row)
    assert match
    return b"".join(match.groups(b""))


def cell_texts(
    data: bytes, delimiter: str, columns: Sequence[int], width: int, line: int
) -> tuple[Documents, Sequence[int]] | None:
    """Return each row's cells of these columns, and the line of each, counting from `line`.

    The kernel takes only regular rows: valid UTF-8 and RFC 4180, with `width` cells that are not all left empty.
    None leaves the rows to corpus/readers/tables.py.
    """
    found = native.cell_texts(data, ord(delimiter), columns, width, line) if is_native() else None
    return found and (Documents(found[0], found[1]), array("Q", found[2]))
