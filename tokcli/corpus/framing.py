"""Chunks of bytes to blocks that end where a line ends, or where a long document may be parted."""

import codecs
from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple

from tokcli.corpus.charsets import peek
from tokcli.errors import InputError
from tokcli.kernels.blocks import MAX_DOCUMENT_BYTES, count_lines

# Where near its end this much of a document may be parted, or 0 for nowhere.
FindSeam = Callable[[bytes], int]

_LINE_END_SAMPLE = 1 << 16
_SEAM_CONTEXT = 1 << 14


class Block(NamedTuple):
    name: str
    line: int
    offset: int
    data: bytes
    resumes: bool = False
    continues: bool = False


def drop_bom(chunks: Iterator[bytes]) -> tuple[int, Iterator[bytes]]:
    """The size of a leading BOM, and what follows it."""
    head, chunks = peek(chunks, [codecs.BOM_UTF8])
    rest = next(chunks).removeprefix(codecs.BOM_UTF8)
    return len(head) - len(rest), chain([rest], chunks)


def with_line_feeds(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Where the first 64 KiB hold no LF, a lone CR ends a line too; it becomes an LF."""
    head = b""
    for chunk in chunks:
        head += chunk
        if b"\n" in chunk or len(head) >= _LINE_END_SAMPLE:
            break
    if b"\n" in head[:_LINE_END_SAMPLE]:
        yield from chain([head], chunks)
        return
    after_cr = False
    for chunk in filter(None, chain([head], chunks)):
        yield chunk[after_cr and chunk[0] == ord("\n") :].replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        after_cr = chunk.endswith(b"\r")


def line_blocks(chunks: Iterator[bytes], name: str, offset: int = 0) -> Iterator[Block]:
    """Whole lines, as soon as they have come. Only the last block may lack its final LF."""
    held = Held(name, offset)
    for chunk in chunks:
        if end := chunk.rfind(b"\n") + 1:
            yield held.release(chunk, end)
        else:
            held.add(chunk, "a line")
    if held.size:
        yield held.release(b"", 0)


def document_blocks(chunks: Iterator[bytes], name: str, find_seam: FindSeam, size: int) -> Iterator[Block]:
    """One document, in parts of about `size` where it can be parted."""
    held = Held(name, 0)
    next_try = size
    for chunk in chunks:
        if held.size + len(chunk) >= next_try:
            context = chunk if len(chunk) >= _SEAM_CONTEXT else held.tail(_SEAM_CONTEXT) + chunk
            if seam := find_seam(context):
                resumes = held.offset > 0
                yield held.release(chunk, seam - len(context) + len(chunk))._replace(resumes=resumes, continues=True)
                next_try = size
                continue
            next_try = held.size + len(chunk) + size
        held.add(chunk, "a document with no safe place to part it")
    resumes = held.offset > 0
    yield held.release(b"", 0)._replace(resumes=resumes)


class Held:
    """The bytes that have been read and not yet handed on."""

    def __init__(self, name: str, offset: int) -> None:
        self._name = name
        self._line = 1
        self._bytes = bytearray()
        self.offset = offset

    @property
    def size(self) -> int:
        return len(self._bytes)

    def tail(self, size: int) -> bytes:
        return bytes(self._bytes[-size:])

    def add(self, chunk: bytes, what: str) -> None:
        self._bytes += chunk
        if self.size > MAX_DOCUMENT_BYTES:
            raise InputError(f"{self._name}: line {self._line}: {what} is over the limit of 1 GiB; split it")

    def release(self, chunk: bytes, end: int) -> Block:
        """All that is held and the chunk up to `end`, which is negative for a place among the held bytes."""
        if end < 0:
            chunk = self.tail(-end) + chunk
            del self._bytes[end:]
            end = 0
        data = b"".join((self._bytes, memoryview(chunk)[:end]))
        block = Block(self._name, self._line, self.offset, data)
        self._line += count_lines(data)
        self.offset += len(data)
        self._bytes = bytearray(memoryview(chunk)[end:])
        return block
