"""Files whose bytes are their text, which workers can therefore read at any place, all at once.

A range's ends are plain arithmetic. The worker that takes it moves each end on to where a document starts, or to a
safe boundary inside a long one, by a rule that gives its neighbour the same answer.
"""

import codecs
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from tokcli.core.limits import LIMITS
from tokcli.corpus import framing
from tokcli.corpus.blocks import Place, RawBlock
from tokcli.corpus.framing import LINE_END_SAMPLE, NO_DELIMITER, Delimiter, FindBoundary
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.sources import COUNTS_MARK, Source, Span
from tokcli.storage.archives import ZIP_MARKS, is_tar
from tokcli.storage.compression import MAGIC_NUMBERS
from tokcli.storage.input import InputFile
from tokcli.storage.text import WIDE_BOMS


def plain_head(source: Source, options: ReadOptions) -> bytes | None:
    """Return a plain file's first bytes. None is for a pipe, an archive, another encoding, or lone CRs as line ends."""
    if not (source.file and source.path and source.size) or codecs.lookup(options.encoding or "utf-8").name != "utf-8":
        return None
    head = source.file.read(0, LINE_END_SAMPLE)
    is_packed = head.startswith((*MAGIC_NUMBERS, *WIDE_BOMS, *ZIP_MARKS, COUNTS_MARK)) or is_tar(head)
    return head if (b"\n" in head or options.reads_whole_files) and not is_packed else None


def overlaps(starts: Sequence[int], first: int, last: int) -> Iterator[tuple[int, int, int]]:
    """Yield the index of each file that a range overlaps, and its own offsets of that. `starts` ends with the total."""
    for index in range(bisect_right(starts, first) - 1, min(bisect_left(starts, last), len(starts) - 1)):
        start, end = max(first, starts[index]), min(last, starts[index + 1])
        if start < end:
            yield index, start - starts[index], end - starts[index]


def next_start(read: Callable[[int, int], bytes], delimiter: Delimiter, offset: int, limit: int) -> int | None:
    """Find the end of the first delimiter that starts between the two offsets.

    Only one counts that a reader from the file's start is sure to take as a delimiter too.
    """
    assert delimiter.pattern
    reach = delimiter.reach + 2
    for at in range(offset, limit, LIMITS.search_window):
        origin, stop = max(at - reach, 0), min(at + LIMITS.search_window, limit)
        data, position = read(origin, stop + reach), at - origin
        while (match := delimiter.pattern.search(data, position)) and origin + match.start() < stop:
            starts = range(max(match.start() - reach, 0), match.start())
            earlier = (delimiter.pattern.match(data, start) for start in starts)
            is_sure = delimiter.may_overlap or not any(other and other.end() > match.start() for other in earlier)
            if is_sure and not (origin + match.start()) % delimiter.alignment:
                return origin + match.end()
            position = match.start() + 1
    return None


def span_between(
    file: InputFile, delimiter: Delimiter, start: int, end: int, find_boundary: FindBoundary = framing.no_boundary
) -> Span:
    """Return the documents that start in a range. With no delimiter, that is a part between two safe boundaries."""
    size, is_parted = file.size or 0, delimiter is NO_DELIMITER

    def moved(offset: int) -> int:
        if not is_parted:
            return next_start(file.read, delimiter, offset, size) or size
        # The windows are the same for every offset, so a later offset never gives an earlier boundary.
        for at in range(offset + -offset % LIMITS.search_window, size - LIMITS.search_window, LIMITS.search_window):
            if boundary := find_boundary(file.read(at, at + LIMITS.search_window)):
                return at + boundary
        return size

    start, end = start and moved(start), end and moved(end)
    return Span(start, end, is_parted and start > 0, is_parted and end < size)


class _Cut(NamedTuple):
    """An offset at which one range ends and the next begins."""

    offset: int
    is_inside: bool  # of a document


class PlainFile:
    """Divides an uncompressed UTF-8 file into byte ranges, and reads the blocks of each."""

    def __init__(
        self, source: Source, blank: RawBlock, delimiter: Delimiter, find_boundary: FindBoundary, options: ReadOptions
    ) -> None:
        """`blank` is a block with no data, whose offset is where the text starts."""
        assert source.file
        self._source, self._file, self._blank = source, source.file, blank
        self._delimiter, self._find_boundary, self._size = delimiter, find_boundary, options.block_size
        self._skips_large = options.errors == "skip" and delimiter is not NO_DELIMITER
        self._span = source.span or Span(0, source.size or 0)
        self._cut_at = lru_cache(maxsize=512)(self._find_cut)

    def ranges(self) -> Iterator[Place]:
        """Each place is a generator, so it is read only by the worker that takes it."""
        return map(self._blocks_from, range(self._span.start, self._span.end, self._size))

    def _blocks_from(self, offset: int) -> Iterator[RawBlock]:
        first = self._cut_at(offset)
        if first is None:
            return  # an earlier range reads on over this one
        while (last := self._cut_at(offset := offset + self._size)) is None:
            if offset - first.offset > LIMITS.record and not self._skips_large:
                raise framing.too_large(self._blank.name, self._file.lines_before(first.offset) + 1, first.offset)
        start = max(first.offset, self._blank.offset)
        if self._skips_large and last.offset - start > LIMITS.record:
            self._read(first.offset, start)
            chunks = (self._read(at, min(at + self._size, last.offset)) for at in range(start, last.offset, self._size))
            blank = self._blank._replace(offset=start, lines_before=self._source.lines_before(start))
            yield from framing.blocks(chunks, blank, self._delimiter, framing.no_boundary, self._size, skips_large=True)
            return
        data = self._read(first.offset, max(last.offset, first.offset))[start - first.offset :]
        for begin, end, resumes, continues in self._parts(data, first.is_inside, last.is_inside):
            before = self._source.lines_before(start + begin)
            yield RawBlock(*self._blank[:3], data[begin:end], start + begin, 1, before, resumes, continues, True)

    def _read(self, start: int, end: int) -> bytes:
        data = self._file.read(start, end)
        if self._source.checksum:
            self._source.checksum.add(start - self._span.start, data)
        return data

    def _parts(self, data: bytes, resumes: bool, continues: bool) -> list[tuple[int, int, bool, bool]]:
        """A part of a long document has to be alone in its block."""
        first, last = self._delimiter.ends(data) if resumes or continues else (0, 0)
        if not last:
            return [(0, len(data), resumes, continues)] if data or self._delimiter is NO_DELIMITER else []
        first, last = first if resumes else 0, last if continues else len(data)
        parts = [(0, first, True, False), (first, last, False, False), (last, len(data), False, True)]
        return [part for part in parts if part[0] < part[1]]

    def _find_cut(self, offset: int) -> _Cut | None:
        """Find where the range that starts at this offset really starts. None says that it has no such place."""
        span, delimiter = self._span, self._delimiter
        if offset <= span.start or offset >= span.end:
            return _Cut(span.start, span.resumes) if offset <= span.start else _Cut(span.end, span.continues)
        limit = min(offset + self._size, span.end)
        if delimiter.pattern and (start := next_start(self._file.read, delimiter, offset, limit)):
            return _Cut(min(start, span.end), False)
        margin, stop = min(delimiter.reach, offset), min(offset + LIMITS.search_window, limit)
        data = self._file.read(offset - margin, stop + delimiter.reach)
        if delimiter.pattern and delimiter.pattern.search(data):
            return None
        boundary = self._find_boundary(data[margin : margin + stop - offset])
        return _Cut(offset + boundary, True) if boundary else None
