"""JSON Lines, and telling it from JSON that has its records in an array or spread over lines."""

import io
import re
from collections.abc import Iterator
from typing import Any

import orjson

from tokcli.corpus.blocks import ParsedBlock, RawBlock
from tokcli.corpus.losses import Losses
from tokcli.corpus.options import DEFAULT_FIELD, ReadOptions
from tokcli.corpus.readers.records import BadRecordError, RecordCollector
from tokcli.kernels.blocks import is_utf8
from tokcli.kernels.json_fields import field_texts
from tokcli.storage.chunks import peek
from tokcli.text.byte_alphabet import to_text

MAX_NESTING = 1024  # orjson's limit
TOO_DEEP = f"the JSON is nested past the limit of about {MAX_NESTING} levels"
_SAMPLE = 1 << 20
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_LONG_NUMBER = b"0" * 19  # orjson rounds it to a float
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_FIRST_LINES = re.compile(rb"\s*+([^\n]*+)(\n?)\s*+(.?)")


def has_json_lines(chunks: Iterator[bytes]) -> tuple[bool, Iterator[bytes]]:
    """Tell whether each line is a record, and the chunks again."""
    head, chunks = peek(chunks, lambda head: _is_by_line(head) is not None or len(head) >= _SAMPLE)
    is_by_line = _is_by_line(head)
    return not head.lstrip().startswith(b"[") if is_by_line is None else is_by_line, chunks


def _is_by_line(head: bytes) -> bool | None:
    """Tell whether each line is a record, or return None while more has to be seen."""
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
        load_record(line)
    except BadRecordError:
        return False
    return True


def parse_json_lines(block: RawBlock, options: ReadOptions) -> ParsedBlock:
    if options.is_one_field and (documents := field_texts(block.data, options.field or DEFAULT_FIELD)):
        return block.parsed(documents, range(block.line, block.line + documents.size), Losses())
    return _parse_with_care(block, options)


def _parse_with_care(block: RawBlock, options: ReadOptions) -> ParsedBlock:
    collector = RecordCollector(block, options.errors)
    offset, keeps_numbers = block.offset, options.whole_records or bool(options.other_fields)
    needs_mending = not is_utf8(block.data)
    # A conversation is parsed by its task, so its line is passed on as it is, unless it may need mending.
    takes_lines = options.whole_records and not (options.field or options.keep or needs_mending)
    for number, line in enumerate(io.BytesIO(block.data), block.line):
        data = line.removeprefix(b"\xef\xbb\xbf")  # files that were joined each bring their own BOM
        if needs_mending:
            data = collector.mend(block._replace(line=number, offset=offset + len(line) - len(data), data=data))
        try:
            if takes_lines and data.startswith(b"{") and not _SURROGATE.search(data):
                collector.add_encoded(data.rstrip(), number)
            elif data.strip():
                collector.add_record(load_record(data, keeps_numbers=keeps_numbers), options, number)
        except BadRecordError as error:
            collector.reject(error, number, offset)
        offset += len(line)
    return collector.finish()


def load_record(line: bytes, *, keeps_numbers: bool = False) -> Any:
    problem = "a number of thousands of digits"
    try:
        value = orjson.loads(line.rstrip())
        if not (keeps_numbers and _LONG_NUMBER in line.translate(_DIGITS_AS_ZEROS)):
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
