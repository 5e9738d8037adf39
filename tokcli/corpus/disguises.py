"""Records that come with no suffix to say so, as from a pipe, and that would be read as plain text."""

import re

from tokcli.corpus.sources import HEAD_SIZE, Source
from tokcli.storage.input import STDIN_NAME
from tokcli.storage.text import BOM

RECORD_STARTS = (b"{", b"\n{", b"\r\n{")  # Every file that `records_format` names has one, after any BOM.
_RECORD = rb'\{\s*"[^"\n]+"\s*:'


def records_format(source: Source, head: bytes) -> str | None:
    """Return the format that these first bytes of supposed text seem to be in."""
    head = head.removeprefix(BOM)
    first, _, rest = head[: 8 * HEAD_SIZE].lstrip().partition(b"\n")
    if source.size is None or source.name == STDIN_NAME:
        if re.match(rb"\s*(\[\s*)?" + _RECORD, head):
            return "jsonl"
        for kind, mark in (("csv", b"[,;]"), ("tsv", b"\t")):
            cells = [cell.strip(b'"\r') for cell in re.split(mark, first[:HEAD_SIZE])]
            if len(cells) > 1 and b"text" in cells and all(re.fullmatch(rb"[\w.-]*", cell) for cell in cells):
                return kind
    # A source tree has JSON under many suffixes, so a file has to show a text field or a second record.
    if head.startswith(RECORD_STARTS) and re.match(_RECORD, first):
        has_more = source.suffix != ".txt" and first.rstrip().endswith(b"}") and re.match(_RECORD, rest)
        return "jsonl" if has_more or re.match(rb'[^\[]*?"text"\s*:\s*"', first) else None
    return None
