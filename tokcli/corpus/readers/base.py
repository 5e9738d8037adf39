"""What the reader of every format has to give, and what those of text share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator

from tokcli.core.errors import InputError, flag, note, stop
from tokcli.corpus import framing
from tokcli.corpus.blocks import Block, Place, RawBlock
from tokcli.corpus.framing import Delimiter, FindBoundary
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.ranges import PlainFile, plain_head
from tokcli.corpus.sources import COUNTS_MARK, HEAD_SIZE, Source, is_far_from_text, refuse_lfs_pointer
from tokcli.storage.text import BOM, as_utf8

_BINARY_FORMATS = {
    b"PAR1": f"add {flag('--input-format', 'parquet')}",
    b"ARRO": f"add {flag('--input-format')} arrow",
    b"%PDF": "extract the text of this PDF first",
}
_WIDE_ASCII = rb"(?:[ -~]\0{1,3}){4}"


class FormatReader(ABC):
    """Reads one source in one format."""

    def __init__(self, source: Source, options: ReadOptions, find_boundary: FindBoundary, keep_lf: bool) -> None:
        self._source, self._options, self._find_boundary, self._keep_lf = source, options, find_boundary, keep_lf

    @abstractmethod
    def blocks(self, chunks: Iterator[bytes]) -> Iterator[Block]:
        """Cut the source's bytes into blocks. They have been decompressed."""

    def places(self) -> Iterable[Place] | None:
        """Return places that workers can read all at once, or None if the source can be read only in order."""
        return None

    def delimiter(self) -> Delimiter | None:
        """Return None where a document's start cannot be told without reading all that comes before it."""
        return None

    def rows_between(self, start: int, end: int) -> tuple[range, Iterator[Block]]:
        """If the format has row groups, return the rows that fall to a range of bytes, and blocks that hold them."""
        raise NotImplementedError

    def check_head(self, head: bytes) -> None:
        name, options = self._source.name, self._options
        refuse_lfs_pointer(name, head)
        if head.startswith(COUNTS_MARK):
            raise InputError(f"{name} holds word counts, not text; give them to train, as a file")
        expects_nul = options.encoding or "\0" in (options.separator or "")
        if is_far_from_text(head[:HEAD_SIZE]) and not (
            expects_nul or options.format_of(self._source.suffix).is_columnar
        ):
            remedy = (
                f"check the path, or name its charset, as in {flag('--encoding', 'utf-16-le')} or "
                f"{flag('--encoding', 'utf-8')}"
            )
            # Whoever asks for ids may want those of a few control characters.
            is_wrong = options.for_training or head[:4] in _BINARY_FORMATS or re.search(_WIDE_ASCII, head[:HEAD_SIZE])
            (stop if is_wrong else note)(f"{name} does not look like text; {_BINARY_FORMATS.get(head[:4], remedy)}")

    def _as_utf8(self, chunks: Iterator[bytes], encoding: str | None = None) -> Iterator[bytes]:
        """`encoding` holds unless the user names one. With neither, a BOM decides."""
        source, options = self._source, self._options
        if source.is_decoded:
            return chunks
        return as_utf8(chunks, source.name, options.encoding or encoding, strict=options.errors == "strict")


class DelimitedReader(FormatReader):
    """A format whose documents end at a delimiter, so that a plain file can be read from the start of any."""

    def blocks(self, chunks: Iterator[bytes]) -> Iterator[Block]:
        return self._framed(self._source.start, chunks) if self._source.start else self._from_the_start(chunks)

    def places(self) -> Iterable[Place] | None:
        source = self._source
        if source.is_remote or (head := self._plain_head()) is None:
            return None
        return PlainFile(source, *self._layout(source.start or self._text_start(head)), self._options).ranges()

    def delimiter(self) -> Delimiter | None:
        return None if self._plain_head() is None else self._delimiter()

    @abstractmethod
    def _delimiter(self) -> Delimiter: ...

    @abstractmethod
    def _layout(self, offset: int) -> tuple[RawBlock, Delimiter, FindBoundary]:
        """Return a block with no data at the offset where the text starts, and where blocks may end."""

    @abstractmethod
    def _from_the_start(self, chunks: Iterator[bytes]) -> Iterator[Block]: ...

    def _plain_head(self) -> bytes | None:
        return plain_head(self._source, self._options)

    def _text_start(self, head: bytes) -> int:
        """Check the first bytes of a plain file, and return the offset of its text."""
        self.check_head(head)
        return len(BOM) * head.startswith(BOM)

    def _framed(self, offset: int, chunks: Iterator[bytes]) -> Iterator[Block]:
        source, options = self._source, self._options
        blank, delimiter, find_boundary = self._layout(offset)
        blank, skips = blank._replace(lines_before=source.lines_before(source.start)), options.errors == "skip"
        for block in framing.blocks(chunks, blank, delimiter, find_boundary, options.block_size, skips_large=skips):
            if span := source.span:
                block = block._replace(
                    resumes=block.resumes or span.resumes, continues=block.continues or span.continues
                )
            yield block
