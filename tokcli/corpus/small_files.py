"""Small files share a block, since a block's fixed cost is far more than that of encoding a few kilobytes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import accumulate

from tokcli.corpus.blocks import Block, Origin, ParsedBlock
from tokcli.corpus.losses import Losses
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.readers.text import RECORD_STARTS
from tokcli.corpus.sources import HEAD_SIZE, Source, is_ordinary
from tokcli.kernels.blocks import Documents, is_utf8, line_ends, pack, unpack
from tokcli.storage.checksums import InputChecksum
from tokcli.storage.input import read_files

_FIRST_LINE = (1,)


def is_small(source: Source, options: ReadOptions) -> bool:
    return source.size is not None and source.size <= options.block_size // 4 and not source.span


def read_together(sources: Sequence[Source]) -> Iterator[tuple[Source, bytes]]:
    """Read a run of small files on disk."""
    for source, data in zip(sources, read_files([source.file for source in sources if source.file]), strict=True):
        if isinstance(source.checksum, InputChecksum):
            source.checksum.add_whole(data)
        yield source, data


def read_if_small(source: Source, options: ReadOptions) -> tuple[Source, bytes | None]:
    return source, b"".join(source.chunks(HEAD_SIZE)) if is_small(source, options) else None


def shared_blocks(
    sources: Iterable[tuple[Source, bytes | None]],
    options: ReadOptions,
    read: Callable[[Source], Iterator[Block]],
    *,
    keep_lf: bool,
) -> Iterator[Block]:
    """Yield the sources' blocks, with those of small files joined.

    A small file comes with its content. `read` is the general reader.
    """
    block, texts = _SharedBlock(options.block_size), _PlainTexts(options, keep_lf)
    for source, data in sources:
        if data is None:
            yield from block.add(texts.take())
            yield from block.take()
            yield from read(source)
            continue
        if not texts.add(source, data):
            yield from block.add(texts.take())
            loaded = source._replace(read=lambda size, data=data: iter([data]), checksum=None)  # type: ignore[misc]
            yield from block.add(found.parse() for found in read(loaded))
        elif texts.size >= options.block_size:
            yield from block.add(texts.take())
    yield from block.add(texts.take())
    yield from block.take()


class _PlainTexts:
    """The quick way for ordinary UTF-8 text files. It gives the documents that the general reader gives."""

    def __init__(self, options: ReadOptions, keep_lf: bool) -> None:
        self._terminator_size = 0 if keep_lf else 1
        self._is_by_line = options.unit == "line"
        applies = options.unit != "paragraph" and not (options.separator or options.encoding)
        applies &= not (options.target_field or options.other_fields)
        self._is_text = cache(lambda suffix: applies and options.format_of(suffix).is_text)
        self._texts: list[bytes] = []
        self._origins: list[Origin] = []
        self.size = self._documents = 0

    def add(self, source: Source, data: bytes) -> bool:
        if not (self._is_text(source.suffix) and is_ordinary(data)) or (self._is_by_line and b"\r" in data):
            return False
        if data.startswith(RECORD_STARTS) or (not source.name.endswith(".txt") and source.has_compression_suffix):
            return False
        if not (data.isascii() or is_utf8(data)):
            return False
        self.size += len(data)
        if self._is_by_line and data and not data.endswith(b"\n"):
            data += b"\n"
        lines = range(1, data.count(b"\n") + 1) if self._is_by_line else _FIRST_LINE
        self._texts.append(data)
        self._origins.append(Origin(source.name, lines, source.input, self._documents))
        self._documents += len(lines)
        return True

    def take(self) -> Iterator[ParsedBlock]:
        if self._texts:
            documents = Documents.of(self._texts)
            if self._is_by_line:
                documents = Documents(documents.data, line_ends(documents.data), self._terminator_size)
            yield ParsedBlock(documents, self._origins, self.size, Losses())
            self._texts, self._origins, self.size, self._documents = [], [], 0, 0


class _SharedBlock:
    """Gathers the small blocks of several files until they fill one."""

    def __init__(self, size: int) -> None:
        self._limit, self._size = size, 0
        self._blocks: list[ParsedBlock] = []

    def add(self, blocks: Iterable[ParsedBlock]) -> Iterator[ParsedBlock]:
        """Take these blocks in, and yield those that are full."""
        for block in blocks:
            documents = block.documents
            is_alone = documents.resumes or documents.continues or block.bytes_read >= self._limit // 2
            if is_alone or (self._blocks and self._blocks[0].documents.terminator_size != documents.terminator_size):
                yield from self.take()
            self._blocks.append(block)
            self._size += block.bytes_read
            if is_alone or self._size >= self._limit:
                yield from self.take()

    def take(self) -> Iterator[ParsedBlock]:
        blocks, self._blocks, self._size = self._blocks, [], 0
        if len(blocks) < 2:
            yield from blocks
            return
        origins: list[Origin] = []
        ends: list[int] = []
        losses = Losses()
        for block, start in zip(blocks, accumulate((len(b.documents.data) for b in blocks), initial=0), strict=False):
            origins += [origin._replace(first=origin.first + len(ends)) for origin in block.origins]
            ends += map(start.__add__, unpack(block.documents.ends))
            losses.update(block.losses)
        data = b"".join(block.documents.data for block in blocks)
        documents = Documents(data, pack(ends), blocks[0].documents.terminator_size)
        yield ParsedBlock(documents, origins, sum(block.bytes_read for block in blocks), losses)
