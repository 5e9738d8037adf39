"""The one reader that every job shares. It divides sources into places, whose blocks workers read and parse.

Small files share a block, since a block's fixed cost is far more than that of encoding a few kilobytes.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from importlib import import_module
from itertools import accumulate, groupby
from operator import attrgetter

from tokcli.core.background import in_advance
from tokcli.corpus.blocks import Block, Origin, ParsedBlock, Place, RawBlock, Stream
from tokcli.corpus.formats import require_pyarrow
from tokcli.corpus.framing import FindBoundary, no_boundary
from tokcli.corpus.losses import Losses
from tokcli.corpus.members import members
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.readers.base import FormatReader
from tokcli.corpus.readers.text import RECORD_STARTS, parse_document
from tokcli.corpus.sources import COUNTS_MARK, HEAD_SIZE, LFS_MARK, Source, is_ordinary
from tokcli.engine.kernels.blocks import Documents, is_utf8, line_ends, pack, unpack
from tokcli.storage.archives import TAR_HEAD_SIZE, ZIP_MARKS, is_tar
from tokcli.storage.checksums import InputChecksum
from tokcli.storage.compression import decompressed, peek, tells_apart
from tokcli.storage.input import read_files

_FIRST_LINE = range(1, 2)
_FILE_COST = 256  # bytes that each small file counts for beyond its own, so that a run of empty ones ends too
_FOOTERS_AHEAD = 8
_BYTES_AHEAD, _PLACES_AHEAD = 32 << 20, 48  # of downloads that begin before a worker takes their places


def reader_of(
    source: Source, options: ReadOptions, find_boundary: FindBoundary = no_boundary, *, keep_lf: bool = False
) -> FormatReader:
    """A format's module is imported only for a source that needs it, since pyarrow is optional, and slow to import."""
    format_ = options.format_of(source.suffix)
    if format_.is_columnar:
        require_pyarrow(source.name)
    module, name = format_.reader.split(".")
    kind: type[FormatReader] = getattr(import_module(f"tokcli.corpus.readers.{module}"), name)
    return kind(source, options, find_boundary, keep_lf)


class Reader:
    """Turns sources of any input format into places and blocks."""

    def __init__(self, options: ReadOptions, find_boundary: FindBoundary = no_boundary, *, keep_lf: bool = False):
        """`find_boundary` says where a long document may be parted. With `keep_lf`, a line keeps its line end."""
        self._options, self._find_boundary, self._keep_lf = options, find_boundary, keep_lf

    def places(self, sources: Sequence[Source]) -> Iterator[Place]:
        """Divide the sources so that as many workers as possible can read at once."""
        for own, run in groupby(sources, attrgetter("options")):
            yield from self._with(own)._places(run)

    def _with(self, own: ReadOptions | None) -> "Reader":
        """Return the reader for a source that may have options of its own."""
        if own is None:
            return self
        finder = self._find_boundary
        finder = finder if finder is no_boundary else partial(finder, errors=own.errors)
        return Reader(own.in_blocks_of(self._options.block_size), finder, keep_lf=self._keep_lf)

    def _places(self, sources: Iterable[Source]) -> Iterator[Place]:
        options = self._options

        def kind_of(source: Source) -> str:
            if not (file := source.file):
                return ""
            return "remote" if file.is_remote else "small" if file.path and _is_small(source, options) else ""

        for kind, group in groupby(sources, kind_of):
            if kind == "remote":
                yield from _begun_early(in_advance(lambda one: deque(self._places_of(one)), group, _FOOTERS_AHEAD))
            elif kind == "small":
                yield from (
                    Stream(self._shared_blocks(_read_together(run))) for run in _runs(group, options.block_size)
                )
            else:
                yield from (place for source in group for place in self._places_of(source))

    def _shared_blocks(self, sources: Iterable[tuple[Source, bytes | None]]) -> Iterator[Block]:
        """Yield the sources' blocks, with those of small files joined. A small file comes with its content."""
        block, texts = _SharedBlock(self._options.block_size), _PlainTexts(self._options, self._keep_lf)
        for source, data in sources:
            if data is None:
                yield from block.add(texts.take())
                yield from block.take()
                yield from self._blocks(source)
            elif not texts.add(source, data):
                yield from block.add(texts.take())
                yield from block.add(found.parse() for found in self._blocks(source.with_content(iter([data]))))
            elif texts.size >= self._options.block_size:
                yield from block.add(texts.take())
        yield from block.add(texts.take())
        yield from block.take()

    def blocks(self, source: Source) -> Iterator[Block]:
        """Read one source from its start to its end."""
        return self._with(source.options)._blocks(source)

    def _blocks(self, source: Source) -> Iterator[Block]:
        options, reader = self._options, self._reader_of(source)
        chunks = source.chunks(options.block_size)
        if not (options.is_raw or source.is_decoded or source.start):
            head, chunks = peek(decompressed(chunks, source.name, options.block_size), _is_told)
            if head[:4] in ZIP_MARKS or is_tar(head):
                yield from self._shared_blocks(
                    (member, b"".join(member.chunks(HEAD_SIZE)) if _is_small(member, options) else None)
                    for member in members(source, head, chunks, options)
                )
                return
            reader.check_head(head)
        yield from reader.blocks(chunks)

    def _places_of(self, source: Source) -> Iterable[Place]:
        if places := self._reader_of(source).places():
            return places
        file = source.file
        downloads = (
            file.downloads([source.span[:2] if source.span else (0, file.size)])
            if file and file.size is not None
            else []
        )
        source = source._replace(read=downloads[0].chunks) if downloads else source
        return [Stream(self._blocks(source), is_live=not source.is_repeatable, downloads=downloads)]

    def _reader_of(self, source: Source) -> FormatReader:
        return reader_of(source, self._options, self._find_boundary, keep_lf=self._keep_lf)


def given_texts(texts: Sequence[bytes], errors: str) -> list[Place]:
    """Make a document of each text that was given in place of files."""
    return [[RawBlock("--text", partial(parse_document, errors=errors), data=text)] for text in texts]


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


def _is_small(source: Source, options: ReadOptions) -> bool:
    return source.size is not None and source.size <= options.block_size // 4 and not source.span


def _read_together(sources: Sequence[Source]) -> Iterator[tuple[Source, bytes]]:
    """Read a run of small files on disk."""
    for source, data in zip(sources, read_files([source.file for source in sources if source.file]), strict=True):
        if isinstance(source.checksum, InputChecksum):
            source.checksum.add_whole(data)
        yield source, data


def _is_told(head: bytes) -> bool:
    """Tell whether the first bytes show what kind of file this is. A line from a pipe has to be enough."""
    return tells_apart([COUNTS_MARK, LFS_MARK])(head) and (len(head) >= TAR_HEAD_SIZE or b"\n" in head or b"\r" in head)


def _runs(sources: Iterable[Source], size: int) -> Iterator[list[Source]]:
    run, total = [], 0
    for source in sources:
        run.append(source)
        if (total := total + (source.size or 0) + _FILE_COST) >= size:
            yield run
            run, total = [], 0
    if run:
        yield run


def _begun_early(planned: Iterable[deque[Place]]) -> Iterator[Place]:
    """Yield each source's places, with the downloads of the next ones under way."""
    ahead: deque[tuple[Place, int]] = deque()
    total = 0
    for places in planned:
        while places:  # A place that has been read must not be kept, since it holds its last bytes.
            size = sum(download.begin() for download in getattr(places[0], "downloads", ()))
            ahead.append((places.popleft(), size))
            total += size
            while ahead and (total >= _BYTES_AHEAD or len(ahead) >= _PLACES_AHEAD):
                total -= ahead[0][1]
                yield ahead.popleft()[0]
    while ahead:
        yield ahead.popleft()[0]
