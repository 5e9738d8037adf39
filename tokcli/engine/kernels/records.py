"""Where the records of a JSON, CSV or TSV file end, and the text of their fields."""

import re
from array import array
from collections.abc import Sequence

from tokcli.engine.kernels.backend import is_native, native
from tokcli.engine.kernels.blocks import Documents
from tokcli.engine.text.byte_alphabet import to_bytes

_QUOTED = rb'"(?:[^"]++|"")*+"'


def field_texts(lines: bytes, field: str) -> Documents | None:
    """Return each line's text in this field. None leaves the lines to corpus/readers/json_values.py."""
    found = native.field_texts(lines, to_bytes(field)) if is_native() else None
    return found and Documents(*found)


def records_end(data: bytes, in_array: bool) -> tuple[int, bool]:
    """Return where the last whole record ends, or 0, and whether that is inside a top-level array.

    The data starts between records. Inside an array, a record's end includes its comma.
    """
    if is_native():
        return native.records_end(data, in_array)
    depth, end = int(in_array), (0, in_array)
    for match in re.finditer(rb'(?s)"(?:[^"\\]++|\\.)*+"|["\[\]{},]', data):
        mark = match[0]
        if mark == b'"':  # a string that does not end yet
            break
        if mark in (b"[", b"{"):
            depth, in_array = depth + 1, in_array if depth else mark == b"["
        elif mark == b",":
            end = (match.end(), True) if depth == 1 and in_array else end
        else:
            depth = max(depth - (mark in (b"]", b"}")), 0)
            end = end if depth else (match.end(), False)
    return end


def value_texts(
    data: bytes, field: str, in_array: bool, ends_in_array: bool, line: int
) -> tuple[Documents, Sequence[int]] | None:
    """Return that field of each record between two of `records_end`'s places, and the line of each.

    This is a short cut through corpus/readers/json_values.py, which defines it. None leaves the block to that.
    """
    found = native.value_texts(data, to_bytes(field), in_array, ends_in_array, line) if is_native() else None
    return found and (Documents(found[0], found[1]), array("Q", found[2]))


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
