"""Rows of ids to the bytes of a file."""

from abc import ABC, abstractmethod

from tokcli.dataset.formats import BINARY_FORMATS, RECORD_FORMATS
from tokcli.errors import TokenizerError
from tokcli.kernels.id_formatter import IdFormatter, TextOf, UnknownIdError
from tokcli.kernels.rows import Rows, to_binary
from tokcli.pipeline.pipeline import Pipeline


class Formatter(ABC):
    """Spells rows of ids in one output format."""

    separator = b""

    @abstractmethod
    def whole(self, rows: Rows) -> bytes: ...

    def part(self, rows: Rows, *, resumes: bool, continues: bool) -> bytes:
        """Format one part of a row. One that resumes the row starts with `separator`, if it has any ids."""
        return self.whole(rows)


class _NoFormatter(Formatter):
    """Writes nothing, for a job that only counts."""

    def whole(self, rows: Rows) -> bytes:
        return b""


class _BinaryFormatter(Formatter):
    """Writes each id as a little-endian number of a fixed width."""

    def __init__(self, width: int) -> None:
        self._width = width

    def whole(self, rows: Rows) -> bytes:
        return to_binary(rows.ids, self._width)


class _TextFormatter(Formatter):
    """Writes each row as a line of ids, tokens or JSON."""

    def __init__(self, text_of: TextOf, vocab_size: int, opening: bytes, separator: bytes, closing: bytes) -> None:
        self._opening, self.separator, self._closing = opening, separator, closing
        self._ids = IdFormatter(text_of, vocab_size, separator.decode())

    def whole(self, rows: Rows) -> bytes:
        return self.part(rows, resumes=False, continues=False)

    def part(self, rows: Rows, *, resumes: bool, continues: bool) -> bytes:
        opening = self.separator * bool(rows.ids) if resumes else self._opening
        try:
            return self._ids.spell(rows, opening, b"" if continues else self._closing)
        except UnknownIdError:
            raise TokenizerError("this tokenizer gives an id that has no token; use --format ids") from None


def new_formatter(format_: str | None, pipeline: Pipeline, width: int) -> Formatter:
    """Parquet is made from JSON Lines, where its shards are written."""

    def decimal(id_: int, first: bool, last: bool) -> bytes:
        return b"%d" % id_

    if format_ is None:
        return _NoFormatter()
    if format_ in BINARY_FORMATS:
        return _BinaryFormatter(width)
    if format_ in RECORD_FORMATS:
        return _TextFormatter(decimal, pipeline.vocab_size, b'{"input_ids":[', b",", b"]}\n")
    return _TextFormatter(
        _spelling(pipeline) if format_ == "tokens" else decimal, pipeline.vocab_size, b"", b" ", b"\n"
    )


def _spelling(pipeline: Pipeline) -> TextOf:
    from tokcli.dataset.token_text import escape

    return lambda id_, first, last: escape(pipeline.tokens[id_]).encode() if id_ in pipeline.tokens else None
