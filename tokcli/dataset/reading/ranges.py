"""Finding the rows that start in a range of a dataset's bytes, by a rule that gives the next range the same answer."""

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate

from tokcli.corpus.framing import LINE_END, Delimiter
from tokcli.corpus.ranges import next_start, overlaps, span_between
from tokcli.corpus.sources import Span
from tokcli.dataset.reading.files import IdFile
from tokcli.kernels.rows import to_binary


def rows_between(
    run: Sequence[IdFile], start: int, end: int, separator: bytes, row_size: int, tail_size: int
) -> list[IdFile]:
    """Return the shards with the spans of those rows. The offsets count through all the shards of the run.

    In the flat formats, rows are `row_size` long, or else are told apart by the `separator`, whose first `tail_size`
    belongs to the row before. These three are of packed ids.
    """
    first, source = run[0], run[0].source
    assert source.file
    if first.format.is_flat:
        return _FlatRun(run).between(start, end, separator, row_size, tail_size)
    if not first.format.is_indexed:  # An index's reader moves the ends itself.
        start, end = span_between(source.file, LINE_END, start, end)[:2]
    return [first._replace(source=source._replace(span=Span(start, end)))] if start < end else []


class _FlatRun:
    """The ids of shards whose rows run on from one into the next. Its offsets leave out the headers."""

    def __init__(self, run: Sequence[IdFile]) -> None:
        self._run, self._width = run, run[0].width or 4
        self._header = len(run[0].format.header(0, self._width))
        self._starts = list(accumulate(((file.source.size or 0) - self._header for file in run), initial=0))

    def between(self, start: int, end: int, separator: bytes, row_size: int, tail_size: int) -> list[IdFile]:
        width, total = self._width, self._starts[-1]
        with_headers, step = total + len(self._run) * self._header, row_size // 4 * width

        def moved(offset: int) -> int:
            offset = offset * total // max(with_headers, 1) // width * width
            if step or offset in (0, total):
                return min(offset + -offset % (step or 1), total)
            mark = to_binary(separator, width)
            delimiter = Delimiter(re.compile(re.escape(mark)), len(mark), may_overlap=True, alignment=width)
            after = next_start(self._read, delimiter, offset, total)
            return total if after is None else min(after - len(mark) + tail_size // 4 * width, total)

        return [
            file._replace(source=file.source._replace(span=Span(first, last)))
            for file, first, last in self._spans(moved(start), moved(end))
        ]

    def _spans(self, start: int, end: int) -> Iterator[tuple[IdFile, int, int]]:
        for index, first, last in overlaps(self._starts, start, end):
            yield self._run[index], first + self._header, last + self._header

    def _read(self, start: int, end: int) -> bytes:
        spans = self._spans(start, end)
        return b"".join(file.source.file.read(first, last) for file, first, last in spans if file.source.file)
