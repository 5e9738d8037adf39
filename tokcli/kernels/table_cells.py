"""The rows of a CSV or TSV file: where they end, and the cells of some columns."""

import re
from array import array
from collections.abc import Sequence

from tokcli.kernels.backend import is_native, native
from tokcli.kernels.blocks import Documents, is_utf8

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

    None says that a row is not regular: valid UTF-8 and RFC 4180, with `width` cells that are not all left empty.
    """
    if is_native():
        found = native.cell_texts(data, ord(delimiter), columns, width, line)
        return found and (Documents(found[0], found[1]), array("Q", found[2]))
    mark = re.escape(delimiter.encode())
    cell = rb'(%b|(?!")(?:[^\r\n%b]++|\r(?!\n))*+)' % (_QUOTED, mark)
    row, texts, lines, at = re.compile(mark.join([cell] * width) + rb"(?:\r?\n|\Z)"), list[bytes](), [], 0
    while at < len(data):
        match = row.match(data, at)
        if not match or not any(match.groups()):
            return None
        cells = (match[column + 1] for column in columns)
        texts += [text[1:-1].replace(b'""', b'"') if text.startswith(b'"') else text for text in cells]
        lines += [line] * len(columns)
        line, at = line + match[0].count(b"\n"), match.end()
    return (Documents.of(texts), lines) if is_utf8(data) else None
