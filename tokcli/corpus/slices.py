"""Dividing the input into slices of about equal size, which between them hold each document once.

The files' sizes alone say which bytes fall to a slice. Whoever reads it then moves both ends on to where a document
starts, by a rule that its neighbours apply too.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from tokcli.corpus.framing import BLANK_LINE, LINE_END, NO_DELIMITER, Delimiter, FindBoundary, drop_bom, no_boundary
from tokcli.corpus.options import BLOCK_SIZE, RECORD_FORMATS, ReadOptions
from tokcli.corpus.plain_files import PlainFile, plain_file
from tokcli.corpus.reader import delimiter_of, format_of
from tokcli.corpus.readers.json_records import has_json_lines
from tokcli.corpus.sources import Source, Span, holds_counts, open_paths
from tokcli.errors import InputError, UsageError, quote

_FILE_COST = 256  # bytes that each file counts for beyond its own, so that empty ones have a place too
_WINDOW = 1 << 14


class Slice(NamedTuple):
    number: int
    of: int

    @classmethod
    def parse(cls, text: str) -> "Slice":
        match = re.fullmatch("([0-9]{1,9})/([0-9]{1,9})", text)
        if not match or int(match[1]) >= int(match[2]):
            raise UsageError(f"--slice cannot be {quote(text)}; give I/N with I from 0 to N-1, such as 0/8")
        return cls(int(match[1]), int(match[2]))

    def __str__(self) -> str:
        return f"{self.number}/{self.of}"


class Share(NamedTuple):
    """The bytes of one file that fall to a slice."""

    file: int  # its place among the inputs
    path: str
    size: int
    start: int
    end: int


class Division:
    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources = sources
        self._starts = [0, *accumulate((source.size or 0) + _FILE_COST for source in sources)]

    def shares(self, slice_: Slice) -> list[Share]:
        first, last = (self._starts[-1] * number // slice_.of for number in (slice_.number, slice_.number + 1))
        shares = []
        for index in range(bisect_right(self._starts, first) - 1, bisect_right(self._starts, last - 1)):
            source, origin = self._sources[index], self._starts[index]
            size, start = source.size or 0, max(first - origin, 0)
            if first < last and start < max(size, 1):
                shares.append(Share(index, source.path or "", size, start, min(last - origin, size)))
        return shares


def whole_files(shares: Sequence[Share]) -> list[Share]:
    """Those that start in the shares."""
    return [share._replace(end=share.size) for share in shares if not share.start]


def slice_of(
    sources: Sequence[Source], options: ReadOptions, slice_: Slice, *, are_pairs: bool = False
) -> list[Source]:
    """With pairs, the second half of the sources are the targets, and no file is divided."""
    half = len(sources) // 2
    shares = Division(sources[:half] if are_pairs else sources).shares(slice_)
    if are_pairs:
        return [sources[share.file + side] for side in (0, half) for share in whole_files(shares)]
    return [source for share in shares if (source := documents_of(share, options))]


def reopened(path: str, size: int) -> Source:
    """A file that another process has listed."""
    (source,) = open_paths([path], takes_binary=True)
    if source.size != size:
        raise InputError(f"{path} no longer has {size:,} bytes, or is another file here; run again when it is the same")
    return source


def documents_of(share: Share, options: ReadOptions, find_boundary: FindBoundary = no_boundary) -> Source | None:
    """Those that start in the share, if any. With `find_boundary`, a file that is one document is divided too."""
    source = reopened(share.path, share.size)
    if (share.start, share.end) == (0, share.size):
        return source
    file = None if holds_counts(source) else plain_file(source, options)
    delimiter = file and _delimiter(source, options)
    if not file or not delimiter or (delimiter is NO_DELIMITER and find_boundary is no_boundary):
        return None if share.start else source
    find: Callable[[int], int] = (
        partial(_next_boundary, file, share.size, find_boundary)
        if delimiter is NO_DELIMITER
        else partial(_next_start, file, share.size, delimiter)
    )
    start, end = (offset and find(offset) for offset in (share.start, share.end))
    if start == end or (start, end) == (0, share.size):
        return source if end > start else None
    is_parted = delimiter is NO_DELIMITER
    span = Span(start, end, is_parted and start > 0, is_parted and end < share.size)
    return source._replace(chunks=partial(file.chunks, start, end), size=end - start, span=span)


def _delimiter(source: Source, options: ReadOptions) -> Delimiter | None:
    """None where a record's start cannot be told without reading all that comes before it."""
    kind = format_of(source, options)
    if kind not in RECORD_FORMATS:
        return delimiter_of(options, is_raw=kind == "raw")
    return LINE_END if kind in ("json", "jsonl") and has_json_lines(drop_bom(source.chunks(BLOCK_SIZE))[1])[0] else None


def _next_start(file: PlainFile, size: int, delimiter: Delimiter, offset: int) -> int:
    """The end of the first delimiter from `offset` on that a reader from the file's start is sure to take as one."""
    assert delimiter.pattern
    reach = delimiter.reach + 2
    for at in range(offset, size, _WINDOW):
        origin = max(at - reach, 0)
        data = file.read(origin, min(at + _WINDOW + reach, size))
        position = at - origin
        while (match := delimiter.pattern.search(data, position)) and origin + match.start() < at + _WINDOW:
            earlier = (
                delimiter.pattern.match(data, start) for start in range(max(match.start() - reach, 0), match.start())
            )
            # Blank lines may overlap, as any further ones are dropped.
            if delimiter is BLANK_LINE or not any(other and other.end() > match.start() for other in earlier):
                return origin + match.end()
            position = match.start() + 1
    return size


def _next_boundary(file: PlainFile, size: int, find_boundary: FindBoundary, offset: int) -> int:
    """The windows are the same for every offset, so a later offset never gives an earlier seam."""
    for at in range(offset + -offset % _WINDOW, size - _WINDOW, _WINDOW):
        if boundary := find_boundary(file.read(at, at + _WINDOW)):
            return at + boundary
    return size
