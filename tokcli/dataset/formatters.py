"""Rows of ids to the bytes of a file."""

from abc import ABC, abstractmethod

from tokcli.dataset.formats import BINARY_FORMATS
from tokcli.dataset.token_text import escape
from tokcli.errors import TokenizerError
from tokcli.kernels.id_formatter import IdFormatter, TextOf, UnknownIdError
from tokcli.kernels.rows import Rows, to_binary
from tokcli.pipeline.pipeline import Pipeline


class Writer(ABC):
    """A row that comes in parts is written as `opening`, the parts with `separator` between, and `closing`."""

    opening = separator = closing = b""

    @abstractmethod
    def part(self, rows: Rows) -> bytes: ...

    def whole(self, rows: Rows) -> bytes:
        return self.part(rows)


class NoWriter(Writer):
    def part(self, rows: Rows) -> bytes:
        return b""


class BinaryWriter(Writer):
    def __init__(self, width: int) -> None:
        self._width = width

    def part(self, rows: Rows) -> bytes:
        return to_binary(rows.ids, self._width)


class TextWriter(Writer):
    def __init__(self, text_of: TextOf, vocab_size: int, opening: bytes, separator: bytes, closing: bytes) -> None:
        self.opening, self.separator, self.closing = opening, separator, closing
        self._formatter = IdFormatter(text_of, vocab_size, separator.decode())

    def part(self, rows: Rows) -> bytes:
        return self._spell(rows, b"", b"")

    def whole(self, rows: Rows) -> bytes:
        return self._spell(rows, self.opening, self.closing)

    def _spell(self, rows: Rows, opening: bytes, closing: bytes) -> bytes:
        try:
            return self._formatter.spell(rows, opening, closing)
        except UnknownIdError:
            raise TokenizerError("this tokenizer gives an id that has no token; use --format ids") from None


def new_writer(format_: str, pipeline: Pipeline, width: int) -> Writer:
    def decimal(id_: int, first: bool, last: bool) -> bytes:
        return b"%d" % id_

    def token(id_: int, first: bool, last: bool) -> bytes | None:
        return escape(pipeline.tokens[id_]).encode() if id_ in pipeline.tokens else None

    if format_ in BINARY_FORMATS:
        return BinaryWriter(width)
    if format_ == "jsonl":
        return TextWriter(decimal, pipeline.vocab_size, b'{"input_ids":[', b",", b"]}\n")
    return TextWriter(token if format_ == "tokens" else decimal, pipeline.vocab_size, b"", b" ", b"\n")
