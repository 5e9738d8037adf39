"""Files whose bytes are their text, which can therefore be read from any place, by many threads at once."""

import codecs
from collections.abc import Callable, Iterator
from functools import partial

from tokcli.corpus.framing import LINE_END, LINE_END_SAMPLE, NO_DELIMITER, Block, Delimiter, FindBoundary, blocks
from tokcli.corpus.options import BLOCK_SIZE, ReadOptions
from tokcli.corpus.sources import Source, reporting
from tokcli.errors import InputError
from tokcli.kernels.blocks import count_lines
from tokcli.storage.compression import is_compressed
from tokcli.storage.text import bom_encoding

_TAIL = 1 << 14


class PlainFile:
    def __init__(self, source: Source) -> None:
        assert source.path is not None
        self._source, self._path = source, source.path

    def read(self, start: int, end: int) -> bytes:
        with reporting(self._path), open(self._path, "rb") as stream:
            stream.seek(start)
            data = stream.read(end - start)
        if len(data) < end - start:
            raise InputError(f"{self._source.name} has become shorter while it was read; run again when it is finished")
        return data

    def chunks(self, start: int, end: int, size: int) -> Iterator[bytes]:
        return (self.read(at, min(at + size, end)) for at in range(start, end, size))

    def lines_before(self, offset: int) -> Callable[[], int]:
        """They are counted only when an error needs them."""
        return lambda: sum(map(count_lines, self.chunks(0, offset, BLOCK_SIZE)))

    def blocks(
        self, start: int, end: int, delimiter: Delimiter, find_boundary: FindBoundary, size: int
    ) -> Iterator[Callable[[], Block]]:
        """Like `framing.blocks`, but it reads only the end of each block, and leaves the rest to whoever takes it."""
        name, is_one_document, at = self._source.name, delimiter is NO_DELIMITER, start

        def load(first: int, last: int) -> Block:
            resumes = is_one_document and first > start
            return Block(name, 1, first, self.read(first, last), resumes, is_one_document, self.lines_before(first))

        while end - at > size and (stop := self._last_cut(at, at + size, delimiter, find_boundary)):
            yield partial(load, at, stop)
            at = stop
        for block in blocks(
            self.chunks(at, end, size), name, at, delimiter, find_boundary, size, self.lines_before(at)
        ):
            yield partial(block._replace, resumes=block.resumes or (is_one_document and at > start))

    def _last_cut(self, start: int, end: int, delimiter: Delimiter, find_boundary: FindBoundary) -> int:
        for first in (max(end - _TAIL, start), start):
            tail = self.read(first, end)
            if cut := tail.rfind(b"\n") + 1 if delimiter is LINE_END else find_boundary(tail):
                return first + cut
        return 0


def plain_file(source: Source, options: ReadOptions) -> PlainFile | None:
    """None for a pipe, an archive, another encoding, or lines that may end with a lone CR."""
    if source.path is None or not source.size or codecs.lookup(options.encoding or "utf-8").name != "utf-8":
        return None
    file = PlainFile(source)
    if source.span:
        return file
    head = file.read(0, min(LINE_END_SAMPLE, source.size))
    has_lines = b"\n" in head or options.reads_whole_files
    return file if has_lines and not is_compressed(head) and not bom_encoding(head) else None
