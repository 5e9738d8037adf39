"""The one reader that every job shares. It divides sources into places, whose blocks workers read and parse."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, groupby
from operator import attrgetter
from typing import NamedTuple

from tokcli.corpus.blocks import Block, Place, RawBlock, Stream
from tokcli.corpus.disguises import records_format
from tokcli.corpus.framing import LINE_END, NO_DELIMITER, Delimiter, FindBoundary, blocks, no_boundary, with_line_feeds
from tokcli.corpus.listing import fields_need_records, pair_needs_records
from tokcli.corpus.options import RECORD_FORMATS, ReadOptions
from tokcli.corpus.ranges import PlainFile, plain_head
from tokcli.corpus.readers.json_lines import has_json_lines, parse_json_lines
from tokcli.corpus.readers.text import delimiter_of, parse_delimited, parse_document, parse_lines
from tokcli.corpus.small_files import is_small, read_if_small, read_together, shared_blocks
from tokcli.corpus.sources import (
    COLUMNAR_SUFFIXES,
    COUNTS_MARK,
    HEAD_SIZE,
    LFS_MARK,
    Source,
    is_far_from_text,
    refuse_lfs_pointer,
)
from tokcli.errors import InputError, note, stop
from tokcli.storage.archives import TAR_HEAD_SIZE, ZIP_MARKS, is_tar
from tokcli.storage.chunks import peek, tells_apart
from tokcli.storage.compression import decompressed
from tokcli.storage.text import BOM, as_utf8, drop_bom

_BINARY_FORMATS = {
    b"PAR1": "add --input-format parquet",
    b"ARRO": "add --input-format arrow",
    b"%PDF": "extract the text of this PDF first",
}
_WIDE_ASCII = rb"(?:[ -~]\0{1,3}){4}"
_FILE_COST = 256  # bytes that each small file counts for beyond its own, so that a run of empty ones ends too


class _Layout(NamedTuple):
    """How text or JSON Lines is cut into blocks."""

    blank: RawBlock  # a block with no data, at the offset where the text starts
    delimiter: Delimiter
    find_boundary: FindBoundary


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
            return "remote" if file.is_remote else "small" if file.path and is_small(source, options) else ""

        for kind, group in groupby(sources, kind_of):
            if kind == "remote":
                from tokcli.corpus.remote import remote_places

                yield from remote_places(group, options, self._blocks)
            elif kind == "small":
                yield from (Stream(self._shared_blocks(read_together(run))) for run in _runs(group, options.block_size))
            else:
                yield from (place for source in group for place in self._places_of(source))

    def _shared_blocks(self, sources: Iterable[tuple[Source, bytes | None]]) -> Iterator[Block]:
        return shared_blocks(sources, self._options, self._blocks, keep_lf=self._keep_lf)

    def blocks(self, source: Source) -> Iterator[Block]:
        """Read one source from its start to its end."""
        return self._with(source.options)._blocks(source)

    def _blocks(self, source: Source) -> Iterator[Block]:
        options, kind = self._options, self._options.format_of(source.suffix)
        chunks = source.chunks(options.block_size)
        if source.span and source.span.start:
            yield from self._framed(source, chunks, self._layout(source, kind, source.span.start))
            return
        if kind != "raw" and not source.is_decoded:
            head, chunks = peek(decompressed(chunks, source.name, options.block_size), _is_told)
            if head[:4] in ZIP_MARKS or is_tar(head):
                from tokcli.corpus.members import members

                found = members(source, head, chunks, options)
                yield from self._shared_blocks(read_if_small(member, options) for member in found)
                return
            self._check_head(source, kind, head)
        if kind in COLUMNAR_SUFFIXES.values():
            from tokcli.corpus.readers.arrow import columnar_blocks

            yield from columnar_blocks(source, chunks, kind, options)
            return
        if not source.is_decoded:
            encoding = options.encoding or ("utf-8" if kind == "raw" else None)
            chunks = as_utf8(chunks, source.name, encoding, strict=options.errors == "strict")
        yield from self._text_blocks(source, kind, chunks)

    def _text_blocks(self, source: Source, kind: str, chunks: Iterator[bytes]) -> Iterator[Block]:
        options, offset = self._options, 0
        if kind == "text":
            head, chunks = peek(chunks, lambda head: True)
            self._check_for_records(source, head)
        if self._has_lines(kind):
            offset, chunks = drop_bom(chunks)
            # Between separators a CR is text, unless it has to stand for a line end in the separator.
            if (
                kind != "text"
                or options.separator is None
                or ("\n" in options.separator and "\r" not in options.separator)
            ):
                chunks = with_line_feeds(chunks, is_table=kind in ("csv", "tsv"))
        layout = self._layout(source, kind, offset)
        if kind in ("csv", "tsv"):
            from tokcli.corpus.readers.tables import table_blocks

            return table_blocks(chunks, layout.blank, options, is_tsv=kind == "tsv")
        if kind in RECORD_FORMATS and not source.span:
            is_by_line, chunks = has_json_lines(chunks)
            if not is_by_line:
                from tokcli.corpus.readers.json_values import json_blocks

                return json_blocks(chunks, layout.blank, options)
        return self._framed(source, chunks, layout)

    def _framed(self, source: Source, chunks: Iterator[bytes], layout: _Layout) -> Iterator[Block]:
        span = source.span
        blank = layout.blank._replace(lines_before=source.lines_before(span.start)) if span else layout.blank
        size, skips = self._options.block_size, self._options.errors == "skip"
        for block in blocks(chunks, blank, layout.delimiter, layout.find_boundary, size, skips_large=skips):
            if span:
                block = block._replace(
                    resumes=block.resumes or span.resumes, continues=block.continues or span.continues
                )
            yield block

    def _places_of(self, source: Source) -> Iterable[Place]:
        options, kind = self._options, self._options.format_of(source.suffix)
        if kind == "parquet" and source.file and source.is_repeatable and source.file.read(0, 4) == b"PAR1":
            from tokcli.corpus.readers.arrow import checksum_places, parquet_places

            return chain(checksum_places(source), parquet_places(source, options))
        head = plain_head(source, options) if kind in ("text", "raw", "json", "jsonl") else None
        if head is None or not (kind in ("text", "raw") or source.span or holds_json_lines(source)):
            return [Stream(self._blocks(source), is_live=not source.is_repeatable)]
        offset = source.span.start if source.span else 0
        if not offset and kind != "raw":
            self._check_head(source, kind, head)
            offset = len(BOM) * (self._has_lines(kind) and head.startswith(BOM))
            if kind == "text":
                self._check_for_records(source, head)
        return PlainFile(source, *self._layout(source, kind, offset), options).ranges()

    def _has_lines(self, kind: str) -> bool:
        """A file that is one document, or is read raw, keeps its BOM and its CRs."""
        return kind in RECORD_FORMATS or (kind == "text" and not self._options.reads_whole_files)

    def _layout(self, source: Source, kind: str, offset: int) -> _Layout:
        options, is_raw = self._options, kind == "raw"
        blank = RawBlock(source.name, partial(parse_json_lines, options=options), source.input, offset=offset)
        if kind in RECORD_FORMATS:
            return _Layout(blank, LINE_END, no_boundary)
        if options.target_field:
            raise pair_needs_records(source.name)
        if options.other_fields:
            raise fields_need_records(source.name, options)
        delimiter, errors = delimiter_of(options, is_raw=is_raw), options.errors
        if delimiter is NO_DELIMITER:
            return _Layout(
                blank._replace(parser=partial(parse_document, errors=errors)), delimiter, self._find_boundary
            )
        if delimiter is LINE_END:
            parser = partial(parse_lines, errors=errors, keep_cr=is_raw, keep_lf=self._keep_lf)
        else:
            start = None if source.span and source.span.start else offset
            parser = partial(parse_delimited, options=options, keep_cr=is_raw, text_start=start)
        # To be skipped, a document has to be seen whole before any of it is written.
        return _Layout(
            blank._replace(parser=parser), delimiter, no_boundary if errors == "skip" else self._find_boundary
        )

    def _check_head(self, source: Source, kind: str, head: bytes) -> None:
        refuse_lfs_pointer(source.name, head)
        if head.startswith(COUNTS_MARK):
            raise InputError(f"{source.name} holds word counts, not text; give them to train, as a file")
        expects_nul = self._options.encoding or "\0" in (self._options.separator or "")
        if is_far_from_text(head[:HEAD_SIZE]) and not expects_nul and kind not in COLUMNAR_SUFFIXES.values():
            remedy = "check the path, or name its charset, as in --encoding utf-16-le or --encoding utf-8"
            # Whoever asks for ids may want those of a few control characters.
            is_wrong = (
                self._options.for_training or head[:4] in _BINARY_FORMATS or re.search(_WIDE_ASCII, head[:HEAD_SIZE])
            )
            (stop if is_wrong else note)(
                f"{source.name} does not look like text; {_BINARY_FORMATS.get(head[:4], remedy)}"
            )

    def _check_for_records(self, source: Source, head: bytes) -> None:
        options = self._options
        if not (options.input_format or options.records_as_text) and (kind := records_format(source, head)):
            # Whoever asks for ids may well want those of some JSON.
            (stop if options.for_training else note)(
                f"{source.name} looks like records, whose syntax is read as text; add --input-format {kind}, or text"
            )


def given_texts(texts: Sequence[bytes], errors: str) -> list[Place]:
    """Make a document of each text that was given in place of files."""
    return [[RawBlock("--text", partial(parse_document, errors=errors), data=text)] for text in texts]


def holds_json_lines(source: Source) -> bool:
    assert source.file
    return has_json_lines(drop_bom(source.file.chunks(1 << 16))[1])[0]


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
