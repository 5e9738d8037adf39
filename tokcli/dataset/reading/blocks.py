"""Files of ids, in blocks. A row too long for one block comes in parts, each alone in its block."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from tokcli.corpus.framing import LINE_END, Block, blocks, drop_bom, no_boundary, with_line_feeds
from tokcli.corpus.sources import Source
from tokcli.dataset.headers import LLMC_HEADER_SIZE, MAX_HEADER_SIZE, Header, format_by_header, read_header
from tokcli.dataset.reading.files import IdFile
from tokcli.dataset.target import index_name
from tokcli.errors import InputError, UsageError
from tokcli.kernels.blocks import pack
from tokcli.storage.chunks import peek
from tokcli.storage.compression import decompressed
from tokcli.storage.text import as_utf8

_HEADER_STARTS = (b"\x93", b"\x88", b"\xa1")  # none of which starts UTF-8 text


class BinaryBlock(NamedTuple):
    block: Block
    dtype: str
    ends: bytes | None = None  # of its documents, in tokens; None where the format has no documents


def detected(file: IdFile, size: int) -> IdFile:
    """With the format that its first bytes show. This begins to read it."""
    source = file.source
    if not file.may_have_header:
        return file
    chunks = source.chunks(size)
    head, chunks = peek(chunks, lambda head: not head.startswith(_HEADER_STARTS) or len(head) >= LLMC_HEADER_SIZE)
    return file._replace(
        source=source._replace(chunks=lambda size: chunks), format=format_by_header(head) or file.format
    )


def binary_blocks(file: IdFile, width: int, size: int) -> Iterator[BinaryBlock]:
    source = file.source
    chunks = source.chunks(size)
    if source.has_archive_suffix:  # ids can spell any magic number, so here only the name counts
        head, chunks = peek(decompressed(chunks, source.name, size), lambda head: len(head) >= LLMC_HEADER_SIZE)
        file = file._replace(format=(file.may_have_header and format_by_header(head)) or file.format)
    if file.format == "bin":
        if source.size is not None and source.size % width and not source.has_archive_suffix:
            raise _ragged(source, source.size, width)
        return _one_row(file, chunks, f"<u{width}", 0)
    if file.format == "megatron":
        from tokcli.dataset.megatron import Index

        if not source.path:
            raise UsageError("Megatron's ids cannot come from a pipe, since they need their .idx; name the file")
        index = Index(index_name(source.inner_name))
        chunks = _counted(source, chunks, Header(0, index.dtype, index.tokens))
        return _rows(source, chunks, index.dtype, 0, index.document_ends(), size)
    head, chunks = peek(chunks, lambda head: len(head) >= MAX_HEADER_SIZE)
    try:
        header = read_header(file.format, head)
    except InputError as error:
        raise InputError(f"{source.name}: {error}") from None
    chunks = _counted(source, chain([next(chunks)[header.size :]], chunks), header)
    if header.row_length is None:
        return _one_row(file, chunks, header.dtype, header.size)
    ends = range(header.row_length, header.tokens + 1, header.row_length)
    return _rows(source, chunks, header.dtype, header.size, ends, size)


def _counted(source: Source, chunks: Iterator[bytes], header: Header) -> Iterator[bytes]:
    """The ids, which have to be as many as the header or the index says."""
    expected = header.tokens * int(header.dtype[2:])
    found = expected if source.size is None or source.has_archive_suffix else source.size - header.size
    if found == expected:
        found = 0
        for chunk in chunks:
            found += len(chunk)
            yield chunk
    if found != expected:
        raise InputError(
            f"{source.name}: it should hold {expected:,} bytes of ids, and has {found:,}; copy the file again"
        )


def _one_row(file: IdFile, chunks: Iterator[bytes], dtype: str, offset: int) -> Iterator[BinaryBlock]:
    name, width, rest = file.source.name, int(dtype[2:]), b""
    for chunk in chunks:
        data = rest + chunk
        end = len(data) - len(data) % width
        yield BinaryBlock(Block(name, 1, offset, data[:end], resumes=True, continues=True), dtype)
        offset, rest = offset + end, data[end:]
    if rest:
        raise _ragged(file.source, offset + len(rest), width)
    yield BinaryBlock(Block(name, 1, offset, b"", resumes=True, continues=file.continues), dtype)


def _rows(
    source: Source, chunks: Iterator[bytes], dtype: str, offset: int, ends: Iterable[int], size: int
) -> Iterator[BinaryBlock]:
    width, held, done = int(dtype[2:]), bytearray(), 0
    room = max(size // width, 1)

    def take(row_ends: list[int], *, resumes: bool = False, continues: bool = False) -> BinaryBlock:
        nonlocal done
        count = (row_ends[-1] - done) * width
        while len(held) < count:
            held.extend(next(chunks))
        block = Block(source.name, 1, offset + done * width, bytes(held[:count]), resumes, continues)
        taken = BinaryBlock(block, dtype, pack(end - done for end in row_ends))
        del held[:count]
        done = row_ends[-1]
        return taken

    waiting: list[int] = []
    for end in ends:
        if waiting and (end - done > room or len(waiting) >= room):
            yield take(waiting)
            waiting = []
        if end - done <= room:
            waiting.append(end)
            continue
        start = done
        while done < end:
            yield take([min(done + room, end)], resumes=done > start, continues=done + room < end)
    if waiting:
        yield take(waiting)
    for _ in chunks:  # to its end, where its length and its checksum are checked
        pass


def _ragged(source: Source, size: int, width: int) -> InputError:
    return InputError(
        f"{source.name}: {size} bytes are not a whole number of {width}-byte ids; "
        "check --dtype, and that the file is complete"
    )


def text_blocks(source: Source, size: int, *, may_part: bool) -> Iterator[Block]:
    chunks = decompressed(source.chunks(size), source.name, size)
    offset, chunks = drop_bom(as_utf8(chunks, source.name, None, strict=True))
    return blocks(
        with_line_feeds(chunks), source.name, offset, LINE_END, _after_space if may_part else no_boundary, size
    )


def _after_space(data: bytes) -> int:
    # Tokens may hold commas, but never spaces.
    return data.rfind(b" ") + 1
