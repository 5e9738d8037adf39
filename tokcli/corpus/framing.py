"""Cutting a stream into blocks that end where a document ends, or where a long one may be parted."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from tokcli.core.errors import InputError, flag
from tokcli.core.limits import LIMITS
from tokcli.corpus.blocks import ParsedBlock, RawBlock
from tokcli.corpus.losses import Loss, Losses
from tokcli.engine.kernels.blocks import Documents, count_lines
from tokcli.storage.compression import peek

# Where near its end this much of a document may be parted, or 0 for nowhere. It may take an error policy as `errors`.
FindBoundary = Callable[..., int]

LINE_END_SAMPLE = 1 << 16
_BOUNDARY_CONTEXT = 1 << 14


class Delimiter(NamedTuple):
    """What ends a document. With no pattern, nothing does."""

    pattern: re.Pattern[bytes] | None
    reach: int = 0  # how far before a chunk a match may begin
    may_overlap: bool = False  # A match ends a document even if it begins inside another.
    alignment: int = 1  # A match counts only at a multiple of this offset.

    def ends(self, data: bytes) -> tuple[int, int]:
        """Return where the first match and the last end, or zeros."""
        if self is LINE_END:
            return data.find(b"\n") + 1, data.rfind(b"\n") + 1
        ends = [match.end() for match in self.pattern.finditer(data)] if self.pattern else []
        return (ends[0], ends[-1]) if ends else (0, 0)


LINE_END = Delimiter(re.compile(b"\n"), may_overlap=True)
BLANK_LINE = Delimiter(re.compile(rb"\n[ \t\r]{0,1000}\n"), 1001, may_overlap=True)  # Further blank lines are dropped.
NO_DELIMITER = Delimiter(None)


def no_boundary(data: bytes) -> int:
    return 0


def too_large(name: str, line: int, offset: int) -> InputError:
    return InputError(
        f"{name}: line {line}, byte {offset}: a record or an unbroken stretch of text is over the limit of "
        f"{LIMITS.record >> 20} MiB; split it, and check {flag('--input-format')}"
    )


def with_line_feeds(chunks: Iterator[bytes], *, is_table: bool = False) -> Iterator[bytes]:
    """Where the first 64 KiB hold no LF, a lone CR ends a line too; it becomes an LF.

    A table whose rows end with CR may have LF in its quoted cells, as Excel for Mac writes it. Those do not count.
    """

    def has_line_feed(head: bytes) -> bool:
        sample = head[:LINE_END_SAMPLE]
        if is_table and b"\r" in (unquoted := b"".join(sample.split(b'"')[::2])):
            return b"\n" in unquoted
        return b"\n" in sample

    head, chunks = peek(chunks, lambda head: has_line_feed(head) or len(head) >= LINE_END_SAMPLE)
    if has_line_feed(head):
        yield from chunks
        return
    after_cr = False
    for chunk in filter(None, chunks):
        yield chunk[after_cr and chunk[0] == ord("\n") :].replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        after_cr = chunk.endswith(b"\r")


def blocks(
    chunks: Iterator[bytes],
    blank: RawBlock,
    delimiter: Delimiter,
    find_boundary: FindBoundary,
    size: int,
    *,
    skips_large: bool = False,
) -> Iterator[RawBlock]:
    """Yield documents as soon as they have come. `blank` is a block with no data, at the place of the first."""
    held = _Held(blank)
    next_try = size
    for chunk in chunks:
        overlap = held.tail(delimiter.reach)
        first, last = (end and end - len(overlap) for end in delimiter.ends(overlap + chunk))
        if skips_large and delimiter.pattern and held.size + (first or len(chunk)) > LIMITS.record:
            skipped, chunk = held.skip(
                chunk,
                chunks,
                lambda data: delimiter.ends(data)[0],
                lambda data: data[max(len(data) - delimiter.reach, 0) :],
                must_end=False,
            )
            yield skipped
            last = delimiter.ends(chunk)[1]
        if last and held.resumes:
            yield held.release(chunk[:first], first)
            chunk, last = chunk[first:], last - first
        if last:
            yield held.release(chunk, last)
            next_try = size
            continue
        if held.size + len(chunk) >= next_try:
            context = chunk if len(chunk) >= _BOUNDARY_CONTEXT else held.tail(_BOUNDARY_CONTEXT) + chunk
            # The last bytes may yet turn out to be the start of a delimiter.
            if boundary := find_boundary(context[: max(len(context) - delimiter.reach, 0)]):
                yield held.release(chunk, boundary - len(context) + len(chunk), continues=True)
                next_try = size
                continue
            next_try = held.size + len(chunk) + size
        held.add(chunk)
    if held.size or held.resumes or delimiter is NO_DELIMITER:
        yield held.release(b"", 0)


def scanned_blocks(
    chunks: Iterator[bytes], blank: RawBlock, find_end: Callable[[bytes], int], shorten: Callable[[bytes], bytes] | None
) -> Iterator[tuple[RawBlock, bool]]:
    """Yield blocks of records whose ends can be found only by scanning from a record's start, and which is the last.

    With `shorten`, a record over the limit is skipped. It turns a record's start into a few bytes that scan alike.
    """

    def first_end(data: bytes) -> int:
        if not find_end(data):
            return 0
        return find_end(data[: bisect_left(range(len(data)), True, key=lambda size: find_end(data[:size]) > 0)])

    held, next_try = _Held(blank), 0
    for chunk in chunks:
        # A long record is scanned again only when it has doubled, which keeps the cost linear.
        if held.size + len(chunk) >= min(next_try, LIMITS.record):
            data = held.tail(held.size) + chunk
            next_try = 2 * len(data) * (len(data) > _BOUNDARY_CONTEXT)
            if end := find_end(data[: LIMITS.record] if shorten else data):
                yield held.release(chunk, end - held.size), False
                next_try = 0
                continue
            if shorten and len(data) > LIMITS.record:
                del data
                skipped, chunk = held.skip(chunk, chunks, first_end, shorten, must_end=True)
                yield skipped, False
                next_try = 0
        held.add(chunk)
    yield held.release(b"", 0), True


def _skipped(block: RawBlock, size: int) -> ParsedBlock:
    losses = Losses()
    losses.add(Loss(f"skipped {{}} of over {LIMITS.record >> 20} MiB", "record"), 1, block.locate(block.line))
    return block.parsed(Documents.of([]), (), losses)._replace(bytes_read=size)


class _Held:
    """The bytes that have been read and not yet handed on."""

    def __init__(self, blank: RawBlock) -> None:
        self._blank, self._line, self._offset = blank, blank.line, blank.offset
        self._bytes = bytearray()
        self.resumes = False

    @property
    def size(self) -> int:
        return len(self._bytes)

    def tail(self, size: int) -> bytes:
        return bytes(self._bytes[max(self.size - size, 0) :])

    def add(self, chunk: bytes) -> None:
        self._bytes += chunk
        if self.size > LIMITS.record:
            raise too_large(self._blank.name, self._blank.lines_before() + self._line, self._offset)

    def skip(
        self,
        chunk: bytes,
        chunks: Iterator[bytes],
        first_end: Callable[[bytes], int],
        shorten: Callable[[bytes], bytes],
        *,
        must_end: bool,
    ) -> tuple[RawBlock, bytes]:
        """Pass over the held record, which goes on in these chunks. Return a block that counts it, and the rest."""
        start = self.release(chunk, LIMITS.record - self.size)
        data, start = shorten(start.data), start._replace(data=b"")
        chunk, self._bytes = bytes(self._bytes), bytearray()
        while not (end := first_end(data + chunk)):
            self._pass(chunk)
            data = shorten(data + chunk)
            if (following := next(chunks, None)) is None:
                # Only a line may end with the file. A quote or a bracket that never closes has swallowed other records.
                if must_end and not first_end(data + b"\n"):
                    raise too_large(start.name, start.lines_before() + start.line, start.offset)
                chunk, end = b"", len(data)
                break
            chunk = following
        self._pass(chunk[: end - len(data)])
        return start._replace(parser=partial(_skipped, size=self._offset - start.offset)), chunk[end - len(data) :]

    def _pass(self, data: bytes) -> None:
        self._line += count_lines(data)
        self._offset += len(data)

    def release(self, chunk: bytes, end: int, *, continues: bool = False) -> RawBlock:
        """Return all that is held and the chunk up to `end`, which is negative for a place among the held bytes."""
        if end < 0:
            chunk = self.tail(-end) + chunk
            del self._bytes[end:]
            end = 0
        data = b"".join((self._bytes, memoryview(chunk)[:end]))
        block = RawBlock(
            *self._blank[:3], data, self._offset, self._line, self._blank.lines_before, self.resumes, continues
        )
        self._pass(data)
        self._bytes = bytearray(memoryview(chunk)[end:])
        self.resumes = continues
        return block
