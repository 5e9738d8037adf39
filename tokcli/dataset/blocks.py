"""Files of ids, as places that workers read. A row too long for one block comes in parts, each alone in its block."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from tokcli.core.errors import InputError, flag
from tokcli.corpus.blocks import Place, RawBlock, Stream
from tokcli.corpus.framing import LINE_END, blocks, no_boundary, with_line_feeds
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.ranges import PlainFile, plain_head
from tokcli.corpus.sources import Source, Span, refuse_lfs_pointer
from tokcli.dataset.files import IdFile
from tokcli.dataset.formats import format_by_header
from tokcli.dataset.formats.base import Format, Header, IdBlock
from tokcli.engine.kernels.blocks import pack
from tokcli.storage.compression import decompressed, peek
from tokcli.storage.text import BOM, as_utf8, drop_bom

_HEADER_STARTS = (b"\x93", b"\x88", b"\xa1")  # none of which starts UTF-8 text
_TELLING_SIZE, _MAX_HEADER_SIZE = 1 << 10, 1 << 14


class _Extent(NamedTuple):
    """The tokens of one block."""

    start: int
    stop: int
    ends: bytes | None
    resumes: bool
    continues: bool


class IdReader:
    """Divides files of ids, in any of their formats, into places and blocks."""

    def __init__(self, width: Callable[[IdFile], int], size: int, *, keeps_records: bool = False) -> None:
        """`width` gives that of a file of bare ids. With `keeps_records`, lines are whole and Parquet is JSON Lines."""
        self._width, self._size, self._keeps_records = width, size, keeps_records

    def places(self, files: Iterable[IdFile]) -> Iterator[Place]:
        for number, file in enumerate(files):
            source = file.source
            if not (file.format.is_binary or file.format.is_text):
                read = file.format.blocks(source, number, self._size, keeps_records=self._keeps_records)
                yield Stream(read, is_live=not source.is_repeatable)
            elif source.file and (
                source.span or (source.is_repeatable and not (source.has_compression_suffix or source.is_remote))
            ):
                yield from self._ranges(file, number, source.file.read(0, _MAX_HEADER_SIZE))
            else:
                yield Stream(self._stream(file, number), is_live=not source.is_repeatable)

    def _ranges(self, file: IdFile, number: int, head: bytes) -> Iterable[Place]:
        source, file = file.source, with_format(file, head)
        if file.format.is_text:
            if not source.span and plain_head(source, ReadOptions()) is None:
                return [Stream(self._stream(file, number))]
            blank, find_boundary = self._lines(file, number, len(BOM) * head.startswith(BOM))
            return PlainFile(source, blank, LINE_END, find_boundary, ReadOptions(block_size=self._size)).ranges()
        header = checked_header(file, head, self._width(file))
        size, width = (source.size or 0) - header.size, int(header.dtype[2:])
        if source.checksum:
            source.checksum.add(0, head[: header.size])
        span = source.span or Span(header.size, header.size + size)
        tokens = range(-(-(span.start - header.size) // width), -(-(span.end - header.size) // width))
        if header.row_ends:
            extents = self._extents(header.row_ends, width, tokens if source.span else None)
        else:
            extents = self._flat_extents(tokens, width, file.continues)
        blank_ids = IdBlock(source.name, number, file.format, header.dtype, offset=header.size)
        return (_read_range(source, blank_ids, width, extent) for extent in extents)

    def _stream(self, file: IdFile, number: int) -> Iterator[Any]:
        source = file.source
        chunks = source.chunks(self._size)
        if source.has_compression_suffix:  # ids can spell any magic number, so for binary ids only the name counts
            chunks = decompressed(chunks, source.name, self._size)
        head, chunks = peek(chunks, lambda head: not head.startswith(_HEADER_STARTS) or len(head) >= _TELLING_SIZE)
        file = with_format(file, head)
        if file.format.is_text:
            chunks = chunks if source.has_compression_suffix else decompressed(chunks, source.name, self._size)
            offset, chunks = drop_bom(as_utf8(chunks, source.name, None, strict=True))
            blank, find_boundary = self._lines(file, number, offset)
            yield from blocks(with_line_feeds(chunks), blank, LINE_END, find_boundary, self._size)
            return
        head, chunks = peek(chunks, lambda head: not file.format.header(0, 2) or len(head) >= _MAX_HEADER_SIZE)
        header = file.format.read_header(source, head, self._width(file))
        chunks, width = chain([next(chunks)[header.size :]], chunks), int(header.dtype[2:])
        chunks = chunks if header.tokens is None else _counted(source, chunks, header)
        blank_ids = IdBlock(source.name, number, file.format, header.dtype, offset=header.size)
        if header.row_ends:
            yield from _take_extents(blank_ids, chunks, self._extents(header.row_ends, width))
        else:
            yield from _one_row(file, blank_ids, chunks)

    def _lines(self, file: IdFile, number: int, offset: int) -> tuple[RawBlock, Callable[[bytes], int]]:
        blank = RawBlock(file.source.name, partial(_lines_of_ids, format_=file.format), number, offset=offset)
        return blank, no_boundary if self._keeps_records or file.format.holds_columns else _after_space

    def _flat_extents(self, tokens: range, width: int, continues: bool) -> Iterator[_Extent]:
        room = max(self._size // width, 1)
        for start in tokens[::room] or [0]:
            yield _Extent(start, min(start + room, tokens.stop), None, True, continues or start + room < tokens.stop)

    def _extents(self, all_ends: Iterator[Any], width: int, within: range | None = None) -> Iterator[_Extent]:
        """Take all rows, or those whose last token is `within` a range. An empty row goes with the one before it."""
        room, done = max(self._size // width, 1), 0
        for ends in all_ends:
            if within is not None:
                first = int(ends.searchsorted(within.start, "right")) if within.start else 0
                done, ends = (
                    int(ends[first - 1]) if first else done,
                    ends[first : ends.searchsorted(within.stop, "right")],
                )
                ends = ends if within else ends[:0]
            while len(ends):
                count = int(ends[:room].searchsorted(done + room, "right"))
                stop = int(ends[max(count, 1) - 1])
                if count:
                    yield _Extent(done, stop, (ends[:count] - done).astype("uint32").tobytes(), False, False)
                for start in range(done, stop, room) if not count else ():
                    end = min(start + room, stop)
                    yield _Extent(start, end, pack([end - start]), start > done, end < stop)
                done, ends = stop, ends[max(count, 1) :]


def with_format(file: IdFile, head: bytes) -> IdFile:
    refuse_lfs_pointer(file.source.name, head)
    return file._replace(format=(file.may_have_header and format_by_header(head)) or file.format)


def checked_header(file: IdFile, head: bytes, width: int) -> Header:
    """Read the header or the index of a binary file, which has to agree with its size."""
    header = file.format.read_header(file.source, head, width)
    size, width = (file.source.size or 0) - header.size, int(header.dtype[2:])
    if header.tokens is None and size % width:
        raise _ragged(file.source, size, width)
    if header.tokens is not None and size != header.tokens * width:
        raise _wrong_length(file.source, header, size)
    return header


def _lines_of_ids(block: RawBlock, format_: Format) -> IdBlock:
    place = block.resumes, block.continues, block.line, block.lines_before
    return IdBlock(block.name, block.input, format_, "", block.data, block.offset, None, *place)


def _after_space(data: bytes) -> int:
    # Tokens may hold commas, but never spaces.
    return data.rfind(b" ") + 1


def _read_range(source: Source, blank: IdBlock, width: int, extent: _Extent) -> Iterator[IdBlock]:
    """This is a generator, so the worker that takes the place does the reading."""
    assert source.file
    offset = blank.offset + extent.start * width
    data = source.file.read(offset, blank.offset + extent.stop * width)
    if source.checksum:
        source.checksum.add(offset, data)
    yield IdBlock(*blank[:4], data, offset, *extent[2:])


def _take_extents(blank: IdBlock, chunks: Iterator[bytes], extents: Iterator[_Extent]) -> Iterator[IdBlock]:
    width, held = int(blank.dtype[2:]), bytearray()
    for extent in extents:
        size = (extent.stop - extent.start) * width
        while len(held) < size:
            held += next(chunks)
        yield IdBlock(*blank[:4], bytes(held[:size]), blank.offset + extent.start * width, *extent[2:])
        del held[:size]
    for _ in chunks:  # to its end, where its length is checked
        pass


def _one_row(file: IdFile, blank: IdBlock, chunks: Iterator[bytes]) -> Iterator[IdBlock]:
    width, offset, rest = int(blank.dtype[2:]), blank.offset, b""
    for chunk in chunks:
        data = rest + chunk
        end = len(data) - len(data) % width
        yield IdBlock(*blank[:4], data[:end], offset, None, True, True)
        offset, rest = offset + end, data[end:]
    if rest:
        raise _ragged(file.source, offset + len(rest), width)
    yield IdBlock(*blank[:4], b"", offset, None, True, file.continues)


def _counted(source: Source, chunks: Iterator[bytes], header: Header) -> Iterator[bytes]:
    """Pass the ids on, which have to be as many as the header or the index says."""
    found = 0
    for chunk in chunks:
        found += len(chunk)
        yield chunk
    if found != (header.tokens or 0) * int(header.dtype[2:]):
        raise _wrong_length(source, header, found)


def _wrong_length(source: Source, header: Header, found: int) -> InputError:
    expected = (header.tokens or 0) * int(header.dtype[2:])
    return InputError(
        f"{source.name}: it should hold {expected:,} bytes of ids, and has {found:,}; copy the file again"
    )


def _ragged(source: Source, size: int, width: int) -> InputError:
    return InputError(
        f"{source.name}: {size} bytes are not a whole number of {width}-byte ids; check {flag('--dtype')}, and that "
        "the file is complete"
    )
