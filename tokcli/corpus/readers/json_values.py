"""JSON records that are not one to a line: in arrays, or spread over lines. They are read one at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any

from tokcli.corpus import framing
from tokcli.corpus.batch import Batch
from tokcli.corpus.framing import NO_DELIMITER, blocks, too_large
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.readers.json_records import TOO_DEEP
from tokcli.corpus.readers.records import BadRecordError, BatchBuilder, documents_of
from tokcli.errors import InputError
from tokcli.text.byte_alphabet import to_bytes, to_text

_SPACE = re.compile(r"[ \t\r\n]*")
_LONGEST_LITERAL = 16  # an error this near the end of what has been read may just be a cut


def json_batches(chunks: Iterator[bytes], name: str, offset: int, options: ReadOptions) -> Iterator[Batch]:
    builder = BatchBuilder(name, options.errors)

    def texts() -> Iterator[str]:
        for block in blocks(chunks, name, offset, NO_DELIMITER, _between_characters, options.block_size):
            yield to_text(builder.mend(block))

    reader = _Reader(texts(), name, offset)
    done = offset
    for value, line, start in reader.records():
        try:
            builder.add(documents_of(value, options), line)
        except BadRecordError as error:
            builder.reject(error, line, start)
        if reader.offset - done >= options.block_size:
            yield builder.finish(reader.offset - done)
            done = reader.offset
    yield builder.finish(reader.offset - done)


def _between_characters(data: bytes) -> int:
    return next((at for at in range(len(data) - 1, 0, -1) if data[at] & 0xC0 != 0x80), 0)


class _Reader:
    """After broken JSON there is no telling where the next record starts, so no policy can skip it."""

    def __init__(self, texts: Iterator[str], name: str, offset: int) -> None:
        self._texts, self._name = texts, name
        self._decoder = json.JSONDecoder()
        self._text, self._at = "", 0
        self.line, self.offset = 1, offset

    def records(self) -> Iterator[tuple[Any, int, int]]:
        while char := self._next_char():
            if char != "[":
                yield self._value()
                continue
            self._advance(self._at + 1)
            while self._next_char() != "]":
                yield self._value()
                if self._next_char() == ",":
                    self._advance(self._at + 1)
                elif self._next_char() != "]":
                    raise self._broken("Expecting ',' or ']'")
            self._advance(self._at + 1)

    def _value(self) -> tuple[Any, int, int]:
        line, offset = self.line, self.offset
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
                if len(self._text) - end > _LONGEST_LITERAL or not self._read_more():
                    self._advance(end)
                    return value, line, offset
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or len(self._text) - error.pos <= _LONGEST_LITERAL
                if not (may_be_cut and self._read_more()):
                    self._advance(error.pos)
                    raise self._broken(error.msg) from None
            except RecursionError:
                raise self._broken(TOO_DEEP) from None
            except ValueError:
                raise self._broken("a number of thousands of digits") from None

    def _next_char(self) -> str:
        while True:
            space = _SPACE.match(self._text, self._at)
            self._advance(space.end() if space else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _advance(self, end: int) -> None:
        passed, self._at = self._text[self._at : end], end
        self.line += passed.count("\n")
        self.offset += len(passed) if passed.isascii() else len(to_bytes(passed))

    def _read_more(self) -> bool:
        """At least double what is unread, so that parsing a long record again and again stays linear."""
        parts = [self._text[self._at :]]
        if len(parts[0]) > framing.MAX_RECORD_BYTES:
            raise too_large(self._name, self.line, self.offset)
        wanted = min(len(parts[0]), framing.MAX_RECORD_BYTES - len(parts[0]))
        for text in self._texts:
            parts.append(text)
            if (wanted := wanted - len(text)) < 0:
                break
        if len(parts) > 1:
            self._text, self._at = "".join(parts), 0
        return len(parts) > 1

    def _broken(self, problem: str) -> InputError:
        if not self._next_char() or problem.startswith("Unterminated"):
            problem = "it ends too soon"
        place = f"line {self.line}, byte {self.offset}"
        return InputError(f"{self._name}: {place}: not valid JSON ({problem}); mend the file, or check --input-format")
