"""Cutting a text into slices that each encode to at most so many tokens.

Offsets only suggest where to cut, since a slice may encode otherwise than it did within its text. Each slice is
encoded by itself before it is accepted.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from functools import cache, cached_property
from typing import Any, NamedTuple

from tokcli.core.errors import InputError, UsageError, flag, quote, require_range
from tokcli.corpus.blocks import ParsedBlock, Totals
from tokcli.engine.kernels.blocks import join_texts, unpack
from tokcli.engine.kernels.rows import MAX_LENGTH, Column, Kind
from tokcli.engine.pipeline import charsmap as graphemes
from tokcli.engine.text.byte_alphabet import readable
from tokcli.engine.text.unicode import CharSet
from tokcli.rows.stages import Shape
from tokcli.rows.strings import TextEncoder
from tokcli.rows.table import IDS, Table
from tokcli.rows.tasks import ColumnTask, TextTask

# Each finds the last end of a paragraph, a sentence, a line or a word, with the white space that follows it.
_BOUNDARIES = [
    re.compile(f"(?s:.*){boundary}")
    for boundary in (
        r"(?:\n[ \t\r]*\n|\u2029)[\r\n]*",
        r"""(?:[.!?…।؟]["')\]»”’]*\s+|[。！？][」』）”’]*\s*)""",
        r"\n",
        r"[\s，、；]",
    )
]
_WORD_START = re.compile(r"(?<=\s)\S")
_WINDOW = 1 << 16  # characters that are aligned at a time, at least
_LONGEST_GRAPHEME = 16


class Chunk(NamedTuple):
    """A slice of a text: `text` is `source[start:end]`."""

    text: str
    start: int
    end: int


class Chunker:
    """Cuts texts into slices that fit a number of tokens, with or without an overlap."""

    def __init__(self, encoder: TextEncoder, max_tokens: int, inserted: int, overlap: int = 0) -> None:
        """`inserted` counts the template's tokens, which take their part of `max_tokens`."""
        require_range("the number of tokens", max_tokens, 1, 1 << 62)
        self._encoder, self._max_tokens, self._overlap = encoder, max_tokens, overlap
        self._room = min(max_tokens - inserted, MAX_LENGTH)
        if self._room < 1:
            raise UsageError(
                f"{max_tokens} tokens leave no room beside the post-processor's; give {inserted + 1} or more"
            )
        require_range(flag("--overlap"), overlap, 0, self._room - 1)

    def chunks(self, text: str) -> Iterator[Chunk]:
        if len(text) <= 8 * self._room and self._excess(text) <= 0:
            yield from [Chunk(text, 0, len(text))] * bool(text)
            return
        tokens = _Tokens(self._encoder, text, self._room, _WINDOW)
        start = done = 0
        while done < len(text):
            end = self._end(text, tokens, start, done, seeks_boundary=True)
            if end == done and start == done:
                raise InputError(
                    f"character {done}, {quote(text[done])}, needs more than a chunk of {self._max_tokens} tokens; "
                    "allow more tokens"
                )
            if end == done:  # The overlap left no room for anything new.
                start = done
                continue
            yield Chunk(text[start:end], start, end)
            start, done = self._next_start(text, tokens, start, end), end

    def head(self, text: str) -> str:
        """Return as much of the text's start as fits."""
        if self._fits_whole(text):
            return text
        tokens = _Tokens(self._encoder, text, self._room, 0)
        return text[: self._end(text, tokens, 0, 0, seeks_boundary=False)]

    def tail(self, text: str) -> str:
        """Return as much of the text's end as fits."""
        if self._fits_whole(text):
            return text
        size = 8 * self._room
        while size < len(text) and self._excess(text[-size:]) <= self._room:
            size *= 2
        text = text[-size:]
        starts, _ = _offsets(self._encoder, text)
        start = starts[-self._room] if len(starts) > self._room else 0
        while (excess := self._excess(text[start:])) > 0:
            later = bisect_left(starts, start) + excess
            start = max(starts[later] if later < len(starts) else 0, start + 1)
        return text[start:]

    def _fits_whole(self, text: str) -> bool:
        """A text may have fewer tokens than a part of it, as a long word does that WordPiece takes for unknown."""
        return len(text) <= _WINDOW and self._excess(text) <= 0

    def _excess(self, text: str) -> int:
        encoder = self._encoder.encoders.take()
        count = encoder.encode(join_texts([text])).rows.total
        self._encoder.encoders.give_back(encoder)
        return count - self._room

    def _end(self, text: str, tokens: "_Tokens", start: int, done: int, *, seeks_boundary: bool) -> int:
        """Find where the slice from `start` ends. That is past `done`, unless not even one more character fits."""
        limit = max(tokens.limit(start), done + 1)
        while limit > done:
            end = _boundary(text, done, limit) if seeks_boundary and limit < len(text) else limit
            if (excess := self._excess(text[start:end])) <= 0:
                return end
            earlier = min(tokens.back(end, excess), end - 1)
            limit = earlier if earlier > done else (done + end) // 2
        return done

    def _next_start(self, text: str, tokens: "_Tokens", start: int, end: int) -> int:
        if not self._overlap:
            return end
        earliest = max(tokens.back(end, self._overlap), start + 1)
        word = _WORD_START.search(text, earliest, end)
        return word.start() if word else min(earliest, end)


class _Tokens:
    """Knows where a text's tokens are within a window that moves along it, so that memory stays small."""

    def __init__(self, encoder: TextEncoder, text: str, room: int, least_size: int) -> None:
        self._encoder, self._text, self._room = encoder, text, room
        self._size = max(8 * room, least_size)
        self._first = self._last = 0
        self._starts = self._ends = unpack(b"")

    def limit(self, start: int) -> int:
        """Return where the first token begins that a slice from `start` has no room for."""
        while True:
            beyond = bisect_right(self._ends, start - self._first) + self._room
            if beyond < len(self._starts):
                return self._first + self._starts[beyond]
            if self._last == len(self._text):
                return self._last
            if self._first == start and self._last:
                self._size *= 2
            self._first, self._last = start, min(start + self._size, len(self._text))
            self._starts, self._ends = _offsets(self._encoder, self._text[self._first : self._last])

    def back(self, place: int, count: int) -> int:
        """Return where the last `count` tokens before this place begin."""
        at = bisect_left(self._starts, place - self._first) - count
        return self._first + (self._starts[at] if at > 0 else 0)


def _offsets(encoder: TextEncoder, text: str) -> "tuple[memoryview[int], memoryview[int]]":
    aligner = encoder.untrimmed_aligners.take()
    offsets = unpack(aligner.align(join_texts([text])).offsets)
    encoder.untrimmed_aligners.give_back(aligner)
    return offsets[::2], offsets[1::2]


def _boundary(text: str, done: int, limit: int) -> int:
    """Choose an end up to `limit`. A boundary is near enough if it keeps half of the new text that would fit."""
    near = (done + limit) // 2
    for pattern in _BOUNDARIES:
        # The space that shows a boundary may be the first character that does not fit.
        if (match := pattern.match(text, near, limit + 1)) and (match.end() <= limit or text[limit].isspace()):
            return min(match.end(), limit)
    if match := _BOUNDARIES[-1].match(text, done, limit):
        # A word that would fit into the next chunk is not cut, however far back it starts.
        following = _BOUNDARIES[-1].match(text, limit, match.end() + limit - done)
        if following or match.end() + limit - done >= len(text):
            return match.end()
    places = range(limit, max(done, limit - _LONGEST_GRAPHEME), -1)
    return next((at for at in places if text[at] not in _joiners() and text[at - 1] != "\u200d"), limit)


@cache
def _joiners() -> CharSet:
    return graphemes.joiners()


class ChunkTask(ColumnTask):
    """Gives a row for each chunk of a document, with its text and its place."""

    holds_gil = True

    def __init__(self, text_task: TextTask, max_tokens: int, overlap: int, root: str | None) -> None:
        """`text_task` encodes the chunks. Rows name their source, less the `root`, unless that is None."""
        super().__init__(text_task.pipeline, text_task.rule)
        self._text_task, self._size = text_task, {"chunk": max_tokens, "overlap": overlap}
        self._root, encoder = root, TextEncoder(self.pipeline)
        encoder.plan = self.plan = text_task.plan
        self._chunker = Chunker(encoder, max_tokens, len(self.template.head) + len(self.template.tail), overlap)

    @cached_property
    def shape(self) -> Shape:
        """A chunk that lost its end would not be its text."""
        shape = Shape({IDS: Kind.INTEGERS}, keeps_documents=False, takes_parts=False, may_cut=False)
        shape = shape.plus(
            flag("--chunk"), dict.fromkeys((*Chunk._fields, *["source"] * (self._root is not None)), Kind.JSON)
        )
        return shape._replace(columns=self.rule.schema(shape.columns), has_text=True)

    def described_kind(self) -> dict[str, Any]:
        return self._size

    def new_encoder(self) -> Callable[[ParsedBlock], Table]:
        encode_chunks = self._text_task.new_encoder()

        def encode(block: ParsedBlock) -> Table:
            chunks, owners = list[Chunk](), list[int]()
            for index, data in enumerate(block.documents.texts()):
                try:
                    chunks += self._chunker.chunks(data.decode())
                except InputError as error:
                    raise InputError(f"{block.locate(index)}: {error}") from None
                owners += [index] * (len(chunks) - len(owners))
            table = encode_chunks(block.of_pieces(join_texts([chunk.text for chunk in chunks]), owners))
            if table.documents is not None:
                chunks, owners = [chunks[at] for at in table.documents], [owners[at] for at in table.documents]
            totals = Totals.of(block, table.ends, owners)
            totals.losses.update(table.totals.losses)
            own = {name: Column.of_values(Kind.JSON, [getattr(one, name) for one in chunks]) for name in Chunk._fields}
            if self._root is not None:
                names = [readable(block.locate(owner).name.removeprefix(self._root)) for owner in owners]
                own["source"] = Column.of_values(Kind.JSON, names)
            return Table({IDS: table.columns[IDS]} | own | table.columns, table.ends, totals, owners)

        return encode
