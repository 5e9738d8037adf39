"""The one reader that training and encoding share.

Reading and framing are serial, and threads take turns at them. Each block comes as a task that checks
and parses it, which any thread may run.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from tokcli.corpus.batch import Task
from tokcli.corpus.charsets import as_utf8
from tokcli.corpus.chunks import peek
from tokcli.corpus.compression import decompressed
from tokcli.corpus.framing import (
    BLANK_LINE,
    LINE_END,
    NO_DELIMITER,
    Block,
    FindSeam,
    blocks,
    drop_bom,
    no_seam,
    with_line_feeds,
)
from tokcli.corpus.json_records import json_tasks, looks_like_json_lines
from tokcli.corpus.options import RECORD_FORMATS, ReadOptions
from tokcli.corpus.sources import Source, open_paths
from tokcli.corpus.text import parse_delimited, parse_document, parse_lines, separator_delimiter
from tokcli.errors import UsageError, warn

_FORMAT_OF_SUFFIX = {f".{name}": name for name in RECORD_FORMATS} | {
    ".ndjson": "jsonl",
    ".tab": "tsv",
    ".pq": "parquet",
}


def format_of(source: Source, options: ReadOptions) -> str:
    return options.input_format or _FORMAT_OF_SUFFIX.get(source.suffix, "jsonl" if options.whole_records else "text")


def open_sources(paths: Sequence[str], globs: Sequence[str], options: ReadOptions) -> list[Source]:
    is_wide = bool(options.encoding) and b"\0" in "a".encode(options.encoding or "")
    sources = open_paths(paths, globs, takes_binary=is_wide or options.input_format in ("raw", "parquet"))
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
        from tokcli.corpus.parquet import require_pyarrow

        require_pyarrow(formats["parquet"].name)


def read(
    sources: Sequence[Source], options: ReadOptions, find_seam: FindSeam = no_seam, *, for_training: bool = False
) -> Iterator[Task]:
    for source in sources:
        kind = format_of(source, options)
        if kind == "parquet":
            from tokcli.corpus.parquet import parquet_batches

            yield from (batch.as_task() for batch in parquet_batches(source, options))
        elif kind in RECORD_FORMATS:
            yield from _record_tasks(source, kind, options)
        else:
            yield from _text_tasks(source, options, find_seam, is_raw=kind == "raw", keep_lf=for_training)


def read_texts(texts: Iterable[bytes], name: str, errors: str) -> Iterator[Task]:
    for text in texts:
        yield partial(parse_document, Block(name, 1, 0, text), errors)


def _utf8_chunks(source: Source, options: ReadOptions, *, is_raw: bool = False) -> Iterator[bytes]:
    chunks = source.chunks(options.block_size)
    if source.is_decoded:
        return chunks
    if not is_raw:
        chunks = decompressed(chunks, source.name, options.block_size)
    encoding = options.encoding or ("utf-8" if is_raw else None)
    return as_utf8(chunks, source.name, encoding, strict=options.errors == "strict")


def _record_tasks(source: Source, kind: str, options: ReadOptions) -> Iterator[Task]:
    offset, chunks = drop_bom(_utf8_chunks(source, options))
    chunks = with_line_feeds(chunks)
    if kind in ("json", "jsonl"):
        return json_tasks(chunks, source.name, offset, options)
    from tokcli.corpus.tables import table_batches

    return (batch.as_task() for batch in table_batches(chunks, source.name, offset, options, is_tsv=kind == "tsv"))


def _text_tasks(
    source: Source, options: ReadOptions, find_seam: FindSeam, *, is_raw: bool, keep_lf: bool
) -> Iterator[Task]:
    name, size, errors = source.name, options.block_size, options.errors
    chunks = _utf8_chunks(source, options, is_raw=is_raw)
    if not options.input_format and source.suffix != ".txt":
        head, chunks = peek(chunks, lambda head: True)
        if looks_like_json_lines(head):
            warn(f"{name} looks like JSON Lines but is read as plain text; add --input-format jsonl, or text")
    if options.reads_whole_files:
        for block in blocks(chunks, name, 0, NO_DELIMITER, find_seam, size):
            yield partial(parse_document, block, errors)
        return
    offset = 0
    if not is_raw:
        offset, chunks = drop_bom(chunks)
        chunks = with_line_feeds(chunks)
    if errors == "skip":
        find_seam = no_seam  # a document has to be seen whole before any of it is written
    if options.separator is None and options.unit == "line":
        for block in blocks(chunks, name, offset, LINE_END, find_seam, size):
            yield partial(parse_lines, block, errors, keep_cr=is_raw, keep_lf=keep_lf)
        return
    delimiter = separator_delimiter(options.separator, keep_cr=is_raw) if options.separator else BLANK_LINE
    for block in blocks(chunks, name, offset, delimiter, find_seam, size):
        yield partial(parse_delimited, block, errors, delimiter, keep_cr=is_raw, is_first=block.offset == offset)
