"""Dividing the input into slices of about equal size, which between them hold each document once.

The files' sizes alone say which bytes fall to a slice. Whoever reads it then moves both ends on to where a document
starts, by a rule that its neighbours apply too.
"""

import re
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from tokcli.core.errors import InputError, UsageError, flag, quote
from tokcli.corpus.framing import NO_DELIMITER, FindBoundary, no_boundary
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.ranges import overlaps, span_between
from tokcli.corpus.reader import reader_of
from tokcli.corpus.sources import Source
from tokcli.storage.input import InputFile

_FILE_COST = 256  # bytes that each file counts for beyond its own, so that empty ones have a place too


class Slice(NamedTuple):
    """One machine's share of the input, as `--slice I/N` names it."""

    number: int
    of: int

    @classmethod
    def parse(cls, text: str) -> "Slice":
        match = re.fullmatch("([0-9]{1,9})/([0-9]{1,9})", text)
        if not match or int(match[1]) >= int(match[2]):
            raise UsageError(f"{flag('--slice')} cannot be {quote(text)}; give I/N with I from 0 to N-1, such as 0/8")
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
    input: int
    globs: Sequence[str]
    options: ReadOptions | None
    is_incidental: bool
    remote: InputFile | None  # A URL has the same version on every machine, unlike a file's inode.

    @classmethod
    def of(cls, index: int, source: Source, start: int = 0, end: int | None = None) -> "Share":
        size, reading = source.size or 0, (source.globs, source.options, source.is_incidental)
        remote = source.file if source.is_remote else None
        return cls(index, source.path or "", size, start, size if end is None else end, source.input, *reading, remote)


class Division:
    """Works out which bytes of which sources each slice gets."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources = sources
        self._starts = [0, *accumulate((source.size or 0) + _FILE_COST for source in sources)]

    def shares(self, slice_: Slice) -> list[Share]:
        first, last = (self._starts[-1] * number // slice_.of for number in (slice_.number, slice_.number + 1))
        return [
            Share.of(index, source, start, min(end, source.size or 0))
            for index, start, end in overlaps(self._starts, first, last)
            if start < ((source := self._sources[index]).size or 1)
        ]


def whole_files(shares: Sequence[Share]) -> list[Share]:
    """Return the files that start in the shares."""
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


def reopened(share: Share) -> Source:
    """Open the file of a share that another process has listed."""
    source = Source.of(share.remote, share.input) if share.remote else Source.of_file(share.path, share.input)
    source = source._replace(globs=share.globs, options=share.options, is_incidental=share.is_incidental)
    if source.size != share.size:
        problem = f"no longer has {share.size:,} bytes, or is another file here"
        raise InputError(f"{share.path} {problem}; run again when it is the same")
    return source


def documents_of(share: Share, options: ReadOptions, find_boundary: FindBoundary = no_boundary) -> Source | None:
    """Open the documents that start in the share. With `find_boundary`, a file that is one document is divided too."""
    source, options = reopened(share), share.options or options
    if (share.start, share.end) == (0, share.size):
        return source
    delimiter = reader_of(source, options).delimiter()
    if not source.file or not delimiter or (delimiter is NO_DELIMITER and find_boundary is no_boundary):
        return None if share.start else source
    span = span_between(source.file, delimiter, share.start, share.end, find_boundary)
    if span.start == span.end:
        return None
    return source if span[:2] == (0, share.size) else source._replace(size=span.end - span.start, span=span)


def is_divisible(source: Source, options: ReadOptions) -> bool:
    """Tell whether a file has many documents, and can be read from the start of any."""
    return not source.has_compression_suffix and reader_of(source, options).delimiter() not in (None, NO_DELIMITER)
