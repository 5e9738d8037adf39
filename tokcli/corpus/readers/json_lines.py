"""JSON Lines, and telling it from JSON that has its records in an array or spread over lines."""

import io
import re
from collections.abc import Iterator
from typing import Any

import orjson

from tokcli.corpus.blocks import ParsedBlock, RawBlock
from tokcli.corpus.losses import Losses
from tokcli.corpus.options import DEFAULT_FIELD, ReadOptions
from tokcli.corpus.readers.records import BadRecordError, RecordCollector, documents_of
from tokcli.kernels.json_fields import field_texts
from tokcli.storage.chunks import peek
from tokcli.text.byte_alphabet import to_text

MAX_NESTING = 1024  # orjson's limit
TOO_DEEP = f"the JSON is nested past the limit of about {MAX_NESTING} levels"
_SAMPLE = 1 << 20
_LONG_NUMBER = re.compile(rb"[0-9]{19}")  # orjson rounds it to a float
_FIRST_LINES = re.compile(rb"\s*+([^\n]*+)(\n?)\s*+(.?)")


def has_json_lines(chunks: Iterator[bytes]) -> tuple[bool, Iterator[bytes]]:
    """Whether each line is a record, and the chunks again."""
    head, chunks = peek(chunks, lambda head: _is_by_line(head) is not None or len(head) >= _SAMPLE)
    is_by_line = _is_by_line(head)
    return not head.lstrip().startswith(b"[") if is_by_line is None else is_by_line, chunks


def _is_by_line(head: bytes) -> bool | None:
    """None while more has to be seen."""
    match = _FIRST_LINES.match(head)
    assert match
    first, is_whole, following = match.groups()
    if not is_whole:
        return None
    is_record = _is_json(first)
    if is_record and not first.startswith(b"["):
        return True
    if not following:
        return None
    # Else the first line is the start of a longer value, or a broken record before whole ones.
    return is_record or not first.startswith((b"[", b"{")) or first[:1] == following == b"{"


def _is_json(line: bytes) -> bool:
    try:
        _load(line)
    except BadRecordError:
        return False
    return True


def looks_like_json_lines(head: bytes) -> bool:
    first = head.partition(b"\n")[0].strip()
    return first.startswith(b'{"') and first.endswith(b"}") and _is_json(first)


def parse_json_lines(block: RawBlock, options: ReadOptions) -> ParsedBlock:
    is_plain = not (options.whole_records or options.target_field)
    if is_plain and (documents := field_texts(block.data, options.field or DEFAULT_FIELD)):
        return block.parsed(documents, range(block.line, block.line + documents.size), Losses())
    return _parse_with_care(block, options)


def _parse_with_care(block: RawBlock, options: ReadOptions) -> ParsedBlock:
    collector = RecordCollector(block, options.errors)
    offset = block.offset
    for number, line in enumerate(io.BytesIO(block.data), block.line):
        data = line.removeprefix(b"\xef\xbb\xbf")  # files that were joined each bring their own BOM
        data = collector.mend(block._replace(line=number, offset=offset + len(line) - len(data), data=data))
        try:
            if data.strip():
                collector.add(documents_of(_load(data, keeps_numbers=options.whole_records), options), number)
        except BadRecordError as error:
            collector.reject(error, number, offset)
        offset += len(line)
    return collector.finish()


def _load(line: bytes, *, keeps_numbers: bool = False) -> Any:
    problem = "a number of thousands of digits"
    try:
        value = orjson.loads(line.rstrip())
        if not (keeps_numbers and _LONG_NUMBER.search(line)):
            return value
    except orjson.JSONDecodeError as error:
        problem = f"not valid JSON at column {error.colno} ({error.msg})"
    import json

    try:
        return json.loads(to_text(line))  # it takes what Python writes and orjson refuses: NaN, lone surrogates
    except RecursionError:
        raise BadRecordError(TOO_DEEP) from None
    except ValueError:
        raise BadRecordError(problem) from None
