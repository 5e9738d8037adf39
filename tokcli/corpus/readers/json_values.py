"""JSON records: one to a line, in arrays, or spread over lines. The first lines tell which.

The stream only finds where a record ends. Workers parse the blocks, in a kernel where the records are ordinary.
"""

import io
import json
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import orjson

from tokcli.core.errors import InputError, flag
from tokcli.corpus.blocks import Block, ParsedBlock, RawBlock
from tokcli.corpus.framing import LINE_END, Delimiter, FindBoundary, no_boundary, scanned_blocks, with_line_feeds
from tokcli.corpus.losses import Losses
from tokcli.corpus.options import DEFAULT_FIELD, ReadOptions
from tokcli.corpus.readers.base import DelimitedReader
from tokcli.corpus.readers.records import BadRecordError, RecordCollector
from tokcli.engine.kernels.blocks import is_utf8
from tokcli.engine.kernels.records import field_texts, records_end, value_texts
from tokcli.engine.text.byte_alphabet import to_bytes, to_text
from tokcli.storage.compression import peek
from tokcli.storage.text import BOM, drop_bom

_TOO_DEEP = "the JSON is nested past the limit of about 1024 levels"  # That is orjson's limit.
_SAMPLE = 1 << 20
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_LONG_NUMBER = b"0" * 19  # orjson rounds it to a float
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_FIRST_LINES = re.compile(rb"\s*+([^\n]*+)(\n?)\s*+(.?)")
_SPACE = re.compile(r"[ \t\r\n]*")


class JsonReader(DelimitedReader):
    """Only a file that has a record on each line can be divided."""

    def _delimiter(self) -> Delimiter:
        return LINE_END

    def _layout(self, offset: int) -> tuple[RawBlock, Delimiter, FindBoundary]:
        parser = partial(_parse_lines, options=self._options)
        return RawBlock(self._source.name, parser, self._source.input, offset=offset), LINE_END, no_boundary

    def _from_the_start(self, chunks: Iterator[bytes]) -> Iterator[Block]:
        offset, chunks = drop_bom(self._as_utf8(chunks))
        chunks = with_line_feeds(chunks)
        is_by_line, chunks = (True, chunks) if self._source.span else _has_lines(chunks)
        if is_by_line:
            return self._framed(offset, chunks)
        return _value_blocks(chunks, self._layout(offset)[0], self._options)

    def _plain_head(self) -> bytes | None:
        head, file = super()._plain_head(), self._source.file
        is_by_line = file and head and (self._source.span or _has_lines(drop_bom(file.chunks(1 << 16))[1])[0])
        return head if is_by_line else None


def _has_lines(chunks: Iterator[bytes]) -> tuple[bool, Iterator[bytes]]:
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


def _parse_lines(block: RawBlock, options: ReadOptions) -> ParsedBlock:
    if options.is_one_field and (documents := field_texts(block.data, options.field or DEFAULT_FIELD)):
        return block.parsed(documents, range(block.line, block.line + documents.size), Losses())
    collector = RecordCollector(block, options.errors)
    offset, keeps_numbers = block.offset, options.whole_records or bool(options.other_fields)
    needs_mending = not is_utf8(block.data)
    # A conversation is parsed by its task, so its line is passed on as it is, unless it may need mending.
    takes_lines = options.whole_records and not (options.field or options.keep or needs_mending)
    for number, line in enumerate(io.BytesIO(block.data), block.line):
        data = line.removeprefix(BOM)  # files that were joined each bring their own BOM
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
    try:
        return json.loads(to_text(line))  # it takes what Python writes and orjson refuses: NaN, lone surrogates
    except RecursionError:
        raise BadRecordError(_TOO_DEEP) from None
    except ValueError:
        raise BadRecordError(problem) from None


def _value_blocks(chunks: Iterator[bytes], blank: RawBlock, options: ReadOptions) -> Iterator[RawBlock]:
    starts_in_array = ends_in_array = False

    def find_end(data: bytes) -> int:
        nonlocal ends_in_array
        end, ends_in_array = records_end(data, starts_in_array)
        return end

    for block, is_last in scanned_blocks(chunks, blank, find_end, _open_part if options.errors == "skip" else None):
        in_array = starts_in_array, ends_in_array and not is_last
        is_skipped = block.parser is not blank.parser
        yield block if is_skipped else block._replace(parser=partial(_parse_values, options=options, in_array=in_array))
        starts_in_array = ends_in_array


def _open_part(record: bytes) -> bytes:
    """Reduce the start of a record to the brackets and the string that it leaves open."""
    rest = re.sub(rb'(?s)(?:[^"\[\]{}]++|"(?:[^"\\]++|\\.)*+")++|(")(?:[^\\]++|\\.)*+(\\?)', rb"\1\2", record)
    count = 1
    while count:
        rest, count = re.subn(rb"[\[{][\]}]", b"", rest)
    return rest


def _parse_values(block: RawBlock, options: ReadOptions, in_array: tuple[bool, bool]) -> ParsedBlock:
    """`in_array` says whether the block starts inside an array, and whether it ends inside one."""
    if options.is_one_field and (
        found := value_texts(block.data, options.field or DEFAULT_FIELD, *in_array, block.line)
    ):
        return block.parsed(*found, Losses())
    collector = RecordCollector(block, options.errors)
    for value, line, offset in _Parser(to_text(collector.mend(block)), block).records(*in_array):
        try:
            collector.add_record(value, options, line)
        except BadRecordError as error:
            collector.reject(error, line, offset)
    return collector.finish()


class _Parser:
    """After broken JSON there is no telling where the next record starts, so no policy can skip it."""

    def __init__(self, text: str, block: RawBlock) -> None:
        self._text, self._at, self._name = text, 0, block.name
        self._decoder = json.JSONDecoder()
        self._line, self._offset = block.line, block.offset

    def records(self, in_array: bool, ends_in_array: bool) -> Iterator[tuple[Any, int, int]]:
        """Yield each record with its line and its offset."""
        while (char := self._next_char()) or in_array != ends_in_array:
            if char == ("]" if in_array else "["):
                self._advance(self._at + 1)
                in_array = not in_array
                continue
            yield self._value()
            if in_array and self._next_char() == ",":
                self._advance(self._at + 1)
            elif in_array and self._next_char() != "]":
                raise self._broken("Expecting ',' or ']'")

    def _value(self) -> tuple[Any, int, int]:
        line, offset = self._line, self._offset
        try:
            value, end = self._decoder.raw_decode(self._text, self._at)
        except json.JSONDecodeError as error:
            self._advance(error.pos)
            raise self._broken(error.msg) from None
        except RecursionError:
            raise self._broken(_TOO_DEEP) from None
        except ValueError:
            raise self._broken("a number of thousands of digits") from None
        self._advance(end)
        return value, line, offset

    def _next_char(self) -> str:
        space = _SPACE.match(self._text, self._at)
        self._advance(space.end() if space else self._at)
        return self._text[self._at : self._at + 1]

    def _advance(self, end: int) -> None:
        passed, self._at = self._text[self._at : end], end
        self._line += passed.count("\n")
        self._offset += len(passed) if passed.isascii() else len(to_bytes(passed))

    def _broken(self, problem: str) -> InputError:
        if not self._next_char() or problem.startswith("Unterminated"):
            problem = "it ends too soon"
        place = f"line {self._line}, byte {self._offset}"
        return InputError(
            f"{self._name}: {place}: not valid JSON ({problem}); mend the file, or check {flag('--input-format')}"
        )
