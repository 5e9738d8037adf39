"""The one reader that training and encoding share.

Framing is serial, and threads take turns at it. Each block comes as a task that checks and parses it, and for a
plain file reads it too, which any thread may run.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from tokcli.corpus.batch import Batch, Task
from tokcli.corpus.framing import (
    BLANK_LINE,
    LINE_END,
    NO_DELIMITER,
    Block,
    Delimiter,
    FindBoundary,
    blocks,
    drop_bom,
    no_boundary,
    with_line_feeds,
)
from tokcli.corpus.options import RECORD_FORMATS, ReadOptions
from tokcli.corpus.plain_files import PlainFile, plain_file
from tokcli.corpus.readers.json_records import has_json_lines, looks_like_json_lines, parse_json_lines
from tokcli.corpus.readers.text import parse_delimited, parse_document, parse_lines, separator_delimiter
from tokcli.corpus.sources import COUNTS_MARK, Source, Span, open_paths
from tokcli.errors import InputError, UsageError, warn
from tokcli.storage.chunks import peek, tells_apart
from tokcli.storage.compression import decompressed
from tokcli.storage.text import as_utf8

_FORMAT_OF_SUFFIX = {f".{name}": name for name in RECORD_FORMATS} | {
    ".ndjson": "jsonl",
    ".tab": "tsv",
    ".pq": "parquet",
}


def format_of(source: Source, options: ReadOptions) -> str:
    return options.input_format or _FORMAT_OF_SUFFIX.get(source.suffix, "jsonl" if options.whole_records else "text")


def open_sources(
    paths: Sequence[str], globs: Sequence[str], options: ReadOptions, *, takes_counts: bool = False
) -> list[Source]:
    is_wide = bool(options.encoding) and b"\0" in "a".encode(options.encoding or "")
    sources = open_paths(
        paths, globs, takes_binary=is_wide or options.input_format in ("raw", "parquet"), takes_counts=takes_counts
    )
    check_formats(sources, options)
    return sources


def check_formats(sources: Sequence[Source], options: ReadOptions) -> None:
    """What can be found wrong before anything is read."""
    formats = {format_of(source, options): source for source in sources}
    if options.field is not None and not options.target_field and not formats.keys() & set(RECORD_FORMATS):
        raise UsageError(
            "--field needs records, and the input is read as plain text; add --input-format jsonl, csv or tsv"
        )
    if options.target_field and (plain := formats.get("text") or formats.get("raw")):
        raise UsageError(f"a pair of fields needs records, and {plain.name} is plain text; give its input format")
    if (options.separator or options.unit == "paragraph") and formats and formats.keys() <= set(RECORD_FORMATS):
        raise UsageError("each record is a document already; leave out --separator and --unit, or read it as text")
    if options.header is not None and not formats.keys() & {"csv", "tsv"}:
        raise UsageError("--header is for CSV and TSV; leave it out, or add --input-format csv")
    if "parquet" in formats:
        from tokcli.corpus.readers.parquet import require_pyarrow

        require_pyarrow(formats["parquet"].name)


def read(
    sources: Sequence[Source],
    options: ReadOptions,
    find_boundary: FindBoundary = no_boundary,
    *,
    for_training: bool = False,
    in_any_blocks: bool = False,
) -> Iterator[Task]:
    """With `in_any_blocks`, a large plain file's tasks do their own reading, in blocks that differ from a pipe's."""
    for source in sources:
        kind = format_of(source, options)
        framer = _Framer(source, options, in_any_blocks)
        if kind == "parquet":
            from tokcli.corpus.readers.parquet import parquet_batches

            yield from (batch.as_task() for batch in parquet_batches(source, options))
        elif kind in RECORD_FORMATS:
            yield from _record_tasks(framer, kind)
        else:
            yield from _text_tasks(framer, find_boundary, is_raw=kind == "raw", keep_lf=for_training)


def read_texts(texts: Iterable[bytes], name: str, errors: str) -> Iterator[Task]:
    for text in texts:
        yield partial(parse_document, Block(name, 1, 0, text), errors)


class _Framer:
    """One source on its way to blocks."""

    def __init__(self, source: Source, options: ReadOptions, in_any_blocks: bool) -> None:
        self.source, self.options = source, options
        self.chunks = source.chunks(options.block_size)
        self.offset = source.span.start if source.span else 0
        self.is_at_start = not self.offset
        is_large = (source.size or 0) > 2 * options.block_size
        self._shares_reading = in_any_blocks and is_large and not source.is_checksummed

    def decode(self, *, is_raw: bool = False) -> None:
        if self.source.is_decoded or not self.is_at_start:
            return
        if not is_raw:
            chunks = decompressed(self.chunks, self.source.name, self.options.block_size)
            head, self.chunks = peek(chunks, tells_apart([COUNTS_MARK]))
            if head.startswith(COUNTS_MARK):
                raise InputError(f"{self.source.name} holds word counts, not text; give them to train, as a file")
        encoding = self.options.encoding or ("utf-8" if is_raw else None)
        self.chunks = as_utf8(self.chunks, self.source.name, encoding, strict=self.options.errors == "strict")

    def prepare_lines(self) -> None:
        if self.is_at_start:
            self.offset, chunks = drop_bom(self.chunks)
            self.chunks = with_line_feeds(chunks)

    def tasks(
        self, parse: Callable[[Block], Batch], delimiter: Delimiter, find_boundary: FindBoundary
    ) -> Iterator[Task]:
        source, size = self.source, self.options.block_size
        span = source.span or Span(0, source.size or 0)

        def run(load: Callable[[], Block]) -> Batch:
            block = load()
            block = block._replace(resumes=block.resumes or span.resumes, continues=block.continues or span.continues)
            return parse(block)._replace(lines_before=block.lines_before)

        loads: Iterator[Callable[[], Block]]
        if (
            self._shares_reading
            and (delimiter is LINE_END or delimiter is NO_DELIMITER)
            and (file := plain_file(source, self.options))
        ):
            next(self.chunks)  # the first bytes may be worth a warning
            loads = file.blocks(self.offset, span.end, delimiter, find_boundary, size)
        else:
            before = int if self.is_at_start else PlainFile(source).lines_before(self.offset)
            found = blocks(self.chunks, source.name, self.offset, delimiter, find_boundary, size, before)
            loads = (block._replace for block in found)
        return (partial(run, load) for load in loads)


def _record_tasks(framer: _Framer, kind: str) -> Iterator[Task]:
    name, options = framer.source.name, framer.options
    framer.decode()
    framer.prepare_lines()
    if kind in ("csv", "tsv"):
        from tokcli.corpus.readers.tables import table_batches

        batches = table_batches(framer.chunks, name, framer.offset, options, is_tsv=kind == "tsv")
        return (batch.as_task() for batch in batches)
    is_by_line, framer.chunks = (True, framer.chunks) if framer.source.span else has_json_lines(framer.chunks)
    if is_by_line:
        return framer.tasks(partial(parse_json_lines, options=options), LINE_END, no_boundary)
    from tokcli.corpus.readers.json_values import json_batches

    return (batch.as_task() for batch in json_batches(framer.chunks, name, framer.offset, options))


def _text_tasks(framer: _Framer, find_boundary: FindBoundary, *, is_raw: bool, keep_lf: bool) -> Iterator[Task]:
    source, options, errors = framer.source, framer.options, framer.options.errors
    framer.decode(is_raw=is_raw)
    if not options.input_format and source.suffix != ".txt" and framer.is_at_start:
        head, framer.chunks = peek(framer.chunks, lambda head: True)
        if looks_like_json_lines(head):
            warn(f"{source.name} looks like JSON Lines but is read as plain text; add --input-format jsonl, or text")
    delimiter = delimiter_of(options, is_raw=is_raw)
    if delimiter is NO_DELIMITER:
        return framer.tasks(partial(parse_document, errors=errors), delimiter, find_boundary)
    if not is_raw:
        framer.prepare_lines()
    if errors == "skip":
        find_boundary = no_boundary  # a document has to be seen whole before any of it is written

    def parse(block: Block) -> Batch:
        if delimiter is LINE_END:
            return parse_lines(block, errors, keep_cr=is_raw, keep_lf=keep_lf)
        is_first = framer.is_at_start and block.offset == framer.offset
        return parse_delimited(block, errors, delimiter, keep_cr=is_raw, is_first=is_first)

    return framer.tasks(parse, delimiter, find_boundary)


def delimiter_of(options: ReadOptions, *, is_raw: bool) -> Delimiter:
    if options.separator is not None:
        return separator_delimiter(options.separator, keep_cr=is_raw)
    return {"file": NO_DELIMITER, "line": LINE_END, "paragraph": BLANK_LINE}[options.unit]
