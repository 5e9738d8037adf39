"""The one reader that training and encoding share.

Reading and framing are serial and cheap. Each block comes as a task that checks and parses it, which
any thread may run.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from tokcli.corpus.batch import Batch
from tokcli.corpus.charsets import as_utf8
from tokcli.corpus.framing import Block, FindSeam, document_blocks, drop_bom, line_blocks, with_line_feeds
from tokcli.corpus.json_lines import parse_records
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.sources import Source
from tokcli.corpus.text import parse_document, parse_lines
from tokcli.errors import InputError, UsageError, plural, warn

Task = Callable[[], Batch]

_FORMAT_OF_SUFFIX = {".jsonl": "jsonl", ".ndjson": "jsonl"}
# Read as plain text, these would give ids of their syntax, and nobody would be told.
_UNREAD_SUFFIXES = (".json", ".csv", ".tsv", ".parquet", ".gz", ".bz2", ".xz", ".zst")


def format_of(source: Source, options: ReadOptions) -> str:
    if options.input_format:
        return options.input_format
    if source.suffix in _UNREAD_SUFFIXES:
        raise InputError(
            f"{source.name}: tokcli does not read {source.suffix} files; "
            "convert it to text or JSON Lines, or name its format with --input-format"
        )
    return _FORMAT_OF_SUFFIX.get(source.suffix, "text")


def check_formats(sources: Sequence[Source], options: ReadOptions) -> None:
    formats = {format_of(source, options) for source in sources}
    if options.field is not None and "jsonl" not in formats:
        raise UsageError("--field needs records, and the input is read as plain text; add --input-format jsonl")


def read(
    sources: Sequence[Source], options: ReadOptions, find_seam: FindSeam, *, for_training: bool = False
) -> Iterator[Task]:
    for source in sources:
        yield from _tasks(source, format_of(source, options), options, find_seam, for_training)


def read_texts(texts: Iterable[bytes], name: str, errors: str) -> Iterator[Task]:
    for text in texts:
        yield partial(parse_document, Block(name, 1, 0, text), errors)


def _tasks(source: Source, kind: str, options: ReadOptions, find_seam: FindSeam, for_training: bool) -> Iterator[Task]:
    chunks = source.chunks(options.block_size)
    detects = kind != "raw" and not source.is_decoded
    encoding = "utf-8" if source.is_decoded else options.encoding or (None if detects else "utf-8")
    chunks = as_utf8(chunks, source.name, encoding, strict=options.errors == "strict")
    if kind != "jsonl" and options.unit == "file":
        for block in document_blocks(chunks, source.name, find_seam, options.block_size):
            yield partial(parse_document, block, options.errors)
        return
    offset = 0
    if kind != "raw":
        offset, chunks = drop_bom(chunks)
        chunks = with_line_feeds(chunks)
    for block in line_blocks(chunks, source.name, offset):
        if kind == "jsonl":
            yield partial(parse_records, block, options.field or "text", options.errors)
        else:
            yield partial(parse_lines, block, options.errors, keep_cr=kind == "raw", keep_lf=for_training)


def warn_of_repairs(repairs: Counter[tuple[str, str]]) -> None:
    for (verb, noun), count in sorted(repairs.items()):
        if count:
            warn(f"{verb} {plural(count, noun)}")
