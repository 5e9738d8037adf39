"""JSON Lines: one field of each record is a document."""

import io
import re
from collections import Counter
from typing import Any

import orjson

from tokcli.corpus.batch import Batch
from tokcli.corpus.framing import Block
from tokcli.corpus.text import mend
from tokcli.errors import InputError, quote
from tokcli.kernels.blocks import Documents
from tokcli.text.byte_alphabet import to_bytes, to_text

_SURROGATE = re.compile("[\ud800-\udfff]")
_ESCAPED_SURROGATE = re.compile("[\ud800-\udc7f\udd00-\udfff]")


class _BadRecordError(Exception):
    pass


def parse_records(block: Block, field: str, errors: str) -> Batch:
    lines = io.BytesIO(block.data).readlines()  # seven times as quick as split, on long lines
    try:
        texts = [orjson.loads(line)[field].encode() for line in lines]
    except (ValueError, LookupError, TypeError, AttributeError):
        return _parse_with_care(block, lines, field, errors)
    return Batch(
        Documents.of(texts),
        block.name,
        range(block.line, block.line + len(lines)),
        len(block.data),
        Counter(),
    )


def _parse_with_care(block: Block, lines: list[bytes], field: str, errors: str) -> Batch:
    texts, numbers = [], []
    repairs: Counter[tuple[str, str]] = Counter()
    offset = block.offset
    for number, line in enumerate(lines, block.line):
        try:
            if line.strip():
                data, mended = mend(Block(block.name, number, offset, line), "strict" if errors == "skip" else errors)
                texts.append(_as_utf8(select(_load(data), field), errors, mended))
                numbers.append(number)
                repairs += mended
        except (InputError, _BadRecordError) as error:
            if errors != "skip":
                place = f"{block.name}: line {number}, byte {offset}"
                raise (error if isinstance(error, InputError) else InputError(f"{place}: {error}")) from None
            repairs["skipped", "bad record"] += 1
        offset += len(line)
    return Batch(Documents.of(texts), block.name, numbers, len(block.data), repairs)


def _load(line: bytes) -> Any:
    try:
        return orjson.loads(line.rstrip())
    except orjson.JSONDecodeError as error:
        problem = f"not valid JSON at column {error.colno} ({error.msg})"
    import json

    try:
        return json.loads(to_text(line))  # it takes what Python writes and orjson refuses: NaN, lone surrogates
    except (ValueError, RecursionError):
        raise _BadRecordError(f"{problem}; mend the record, or use --errors skip") from None


def select(record: Any, field: str) -> str:
    """`field` is a name, a dotted path, or a number from 1 for a list."""
    value = record
    for key in [field] if isinstance(record, dict) and field in record else field.split("."):
        if isinstance(value, dict) and key in value:
            value = value[key]
        elif isinstance(value, list) and key.isdecimal() and 1 <= int(key) <= len(value):
            value = value[int(key) - 1]
        else:
            found = f"only {quote(list(value), 200)}" if isinstance(value, dict) else f"it is {quote(value)}"
            raise _BadRecordError(f"the record has no field {quote(field)}, {found}; use --field or --errors skip")
    if not isinstance(value, str):
        shown = quote("null" if value is None else value)
        raise _BadRecordError(f"the field {quote(field)} holds {shown}, not text; use --field or --errors skip")
    return value


def _as_utf8(text: str, errors: str, repairs: Counter[tuple[str, str]]) -> bytes:
    # Under `bytes`, the escapes that stand for the line's own raw bytes go back to being those.
    lone = _ESCAPED_SURROGATE if errors == "bytes" and repairs else _SURROGATE
    if errors == "replace":
        text, count = lone.subn("\ufffd", text)
        repairs["replaced", "lone surrogate"] += count
    elif found := lone.search(text):
        raise _BadRecordError(
            f"the lone surrogate {quote(found[0])} is not text in any --encoding; use --errors replace or skip"
        )
    return to_bytes(text)
