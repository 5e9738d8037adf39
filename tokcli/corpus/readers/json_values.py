"""JSON records that are not one to a line: in arrays, or spread over lines.

The stream only finds where a record ends. Workers parse the blocks, in a kernel where the records are ordinary.
"""

import json
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from tokcli.corpus.blocks import ParsedBlock, RawBlock
from tokcli.corpus.framing import scanned_blocks
from tokcli.corpus.losses import Losses
from tokcli.corpus.options import DEFAULT_FIELD, ReadOptions
from tokcli.corpus.readers.json_lines import TOO_DEEP
from tokcli.corpus.readers.records import BadRecordError, RecordCollector
from tokcli.errors import InputError
from tokcli.kernels.json_fields import records_end, value_texts
from tokcli.text.byte_alphabet import to_bytes, to_text

_SPACE = re.compile(r"[ \t\r\n]*")


def json_blocks(chunks: Iterator[bytes], blank: RawBlock, options: ReadOptions) -> Iterator[RawBlock]:
    starts_in_array = ends_in_array = False

    def find_end(data: bytes) -> int:
        nonlocal ends_in_array
        end, ends_in_array = records_end(data, starts_in_array)
        return end

    for block, is_last in scanned_blocks(chunks, blank, find_end, _open_part if options.errors == "skip" else None):
        in_array = starts_in_array, ends_in_array and not is_last
        is_skipped = block.parser is not blank.parser
        yield block if is_skipped else block._replace(parser=partial(_parse, options=options, in_array=in_array))
        starts_in_array = ends_in_array


def _open_part(record: bytes) -> bytes:
    """Reduce the start of a record to the brackets and the string that it leaves open."""
    rest = re.sub(rb'(?s)(?:[^"\[\]{}]++|"(?:[^"\\]++|\\.)*+")++|(")(?:[^\\]++|\\.)*+(\\?)', rb"\1\2", record)
    count = 1
    while count:
        rest, count = re.subn(rb"[\[{][\]}]", b"", rest)
    return rest


def _parse(block: RawBlock, options: ReadOptions, in_array: tuple[bool, bool]) -> ParsedBlock:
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
            raise self._broken(TOO_DEEP) from None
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
        return InputError(f"{self._name}: {place}: not valid JSON ({problem}); mend the file, or check --input-format")
