"""Blocks, which are the unit of work in every job, the places that they are read from, and their totals."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

from tokcli.corpus.losses import Location, Loss, Losses
from tokcli.engine.kernels.blocks import Documents, count_lines, unpack


class Origin(NamedTuple):
    """The file that some of a block's documents come from."""

    name: str
    lines: Sequence[int]  # where each of the documents starts
    input: int = 0  # which of the named inputs the file belongs to
    first: int = 0  # the index of its first document in the block
    noun: str = "line"
    lines_before: Callable[[], int] = int
    kept: Sequence[tuple[bytes, ...]] = ()  # for each document, the JSON of the fields that go with it


class Extent(NamedTuple):
    """The bytes of a block that counts its lines from its own start, and the line ends among them."""

    name: str
    start: int
    end: int
    line_ends: int


class ParsedBlock(NamedTuple):
    """Whole documents; or, alone in its block, one part of a long one."""

    documents: Documents
    origins: Sequence[Origin]
    bytes_read: int
    losses: Losses
    first_number: int = 0  # how many documents come before these, in a job that counts them
    extent: Extent | None = None
    stored: Any = None  # For documents that were decoded from a dataset, this is their table.

    def parse(self) -> "ParsedBlock":
        return self

    def locate(self, document: int) -> Location:
        origin = self.origins[bisect_right(self.origins, document, key=attrgetter("first")) - 1]
        return Location(origin.name, origin.lines[document - origin.first], origin.noun, origin.lines_before)

    def kept_values(self) -> list[tuple[bytes, ...]]:
        return [values for origin in self.origins for values in origin.kept]

    def with_only(self, examples: Sequence[int], each: int = 1) -> "ParsedBlock":
        """Return a block of these examples, which are in order. `each` documents make one."""
        documents = self.documents
        if len(examples) * each == documents.size:
            return self
        texts, kept = list(documents.texts()), [at * each + side for at in examples for side in range(each)]
        block = self.of_pieces(Documents.of([texts[at] for at in kept]), kept)
        return block._replace(bytes_read=self.bytes_read, losses=self.losses)

    def of_pieces(self, pieces: Documents, owners: Sequence[int]) -> "ParsedBlock":
        """Return a block of pieces of these documents, each at the place of its owner. The owners are in order."""
        firsts = [*(bisect_left(owners, origin.first) for origin in self.origins), len(owners)]
        origins = [
            origin._replace(lines=[origin.lines[owner - origin.first] for owner in owners[first:stop]], first=first)
            for origin, first, stop in zip(self.origins, firsts, firsts[1:], strict=False)
        ]
        return ParsedBlock(pieces, origins, 0, Losses())


class RawBlock(NamedTuple):
    """Bytes as they were read, with the function that parses them. It can be pickled."""

    name: str
    parser: Callable[["RawBlock"], Any]
    input: int = 0
    data: bytes = b""
    offset: int = 0
    line: int = 1
    lines_before: Callable[[], int] = int  # to be added to `line`, where the file was not read from its start
    resumes: bool = False  # it goes on with a document that the block before began
    continues: bool = False  # its document goes on in the next block
    is_range: bool = False  # of a plain file

    def parse(self) -> Any:
        parsed = self.parser(self)
        if not (self.is_range and isinstance(parsed, ParsedBlock)):
            return parsed
        return parsed._replace(
            extent=Extent(self.name, self.offset, self.offset + len(self.data), count_lines(self.data))
        )

    def locate(self, line: int) -> Location:
        return Location(self.name, line, "line", self.lines_before)

    def parsed(self, documents: Documents, lines: Sequence[int], losses: Losses) -> ParsedBlock:
        origin = Origin(self.name, lines, self.input, 0, "line", self.lines_before)
        return ParsedBlock(documents, (origin,), len(self.data), losses)


class Block(Protocol):
    """A unit of work, which a worker parses into documents."""

    def parse(self) -> ParsedBlock: ...


class Stream:
    """A place that can be read only in order, such as a compressed file. Workers take turns at its next block."""

    def __init__(self, blocks: Iterable[Any], *, is_live: bool = False, downloads: Sequence[Any] = ()) -> None:
        """A live stream is a pipe, which may keep its reader waiting, and is not read ahead of its turn.

        The `downloads` are the ranges of a URL that it will read.
        """
        self._blocks, self.is_live, self.downloads = iter(blocks), is_live, downloads

    def __iter__(self) -> Iterator[Any]:
        return self._blocks


# A place is a Stream, or a small iterable that one worker reads all at once, such as a byte range.
Place = Iterable[Any]


def blocks_in(places: Iterable[Place]) -> Iterator[Any]:
    """Read the places one after another, on the caller's thread."""
    return (block for place in places for block in place)


def numbered(blocks: Iterable[Block], number: int = 0) -> Iterator[ParsedBlock]:
    """Give each block the number of documents before it, for which the blocks have to be parsed in order."""
    for block in blocks:
        parsed = block.parse()
        yield parsed._replace(first_number=number)
        number += parsed.documents.size - parsed.documents.continues


class Totals:
    """The documents, bytes, tokens and losses of some blocks. Totals add up."""

    __slots__ = ("by_input", "bytes_read", "losses", "rows", "whole_inputs")

    def __init__(self, bytes_read: int = 0) -> None:
        self.by_input: dict[int, list[int]] = {}  # each named input's documents, bytes of text and tokens
        self.bytes_read = bytes_read
        self.losses = Losses()
        self.rows = 0  # A document may give several rows, and a row may hold several documents.
        self.whole_inputs: list[int] = []  # In a mixture, each input has so many tokens for training in one epoch.

    @classmethod
    def of(cls, block: ParsedBlock, token_ends: bytes = b"", kept: Sequence[int] | None = None) -> "Totals":
        """`token_ends` are those of the block's rows. Unless each document gave one, `kept` has each row's document."""
        totals, documents, origins = cls(block.bytes_read), block.documents, block.origins
        totals.losses.update(block.losses)
        byte_ends, row_ends, start = unpack(documents.ends), unpack(token_ends), 0
        for origin, following in zip(origins, (*origins[1:], None), strict=False):
            if following and following.input == origin.input:
                continue
            stop = following.first if following else documents.size
            first, last = (start, stop) if kept is None else (bisect_left(kept, start), bisect_left(kept, stop))
            size = _between(byte_ends, start, stop) - (stop - start) * documents.terminator_size
            count = last - first if kept is None else len(set(kept[first:last]))
            totals.count(origin.input, count - documents.continues, size, _between(row_ends, first, last))
            start = stop
        return totals

    @property
    def documents(self) -> int:
        return sum(figures[0] for figures in self.by_input.values())

    @property
    def text_bytes(self) -> int:
        return sum(figures[1] for figures in self.by_input.values())

    @property
    def tokens(self) -> int:
        return sum(figures[2] for figures in self.by_input.values())

    def count(self, input_: int, documents: int, text_bytes: int, tokens: int) -> None:
        old = self.by_input.get(input_, (0, 0, 0))
        self.by_input[input_] = [old[0] + documents, old[1] + text_bytes, old[2] + tokens]

    def set_tokens(self, tokens: int) -> None:
        """Correct the figure of a block that is one part of a long document."""
        (figures,) = self.by_input.values()
        figures[2] = tokens

    def add(self, later: "Totals") -> None:
        for input_, figures in later.by_input.items():
            self.count(input_, *figures)
        self.bytes_read += later.bytes_read
        self.rows += later.rows
        self.whole_inputs = later.whole_inputs or self.whole_inputs
        if later.losses.counts:
            self.losses.update(later.losses)

    def to_json(self) -> list[Any]:
        first = self.losses.first
        losses = [[loss, count, str(first.get(loss, ""))] for loss, count in self.losses.counts.items()]
        return [self.bytes_read, list(self.by_input.items()), losses, self.rows, self.whole_inputs]

    @classmethod
    def from_json(cls, stored: list[Any]) -> "Totals":
        totals = cls(int(stored[0]))
        totals.rows, totals.whole_inputs = int(stored[3]), list(stored[4]) if stored[4:] else []
        for input_, figures in stored[1]:
            totals.count(input_, *figures)
        for loss, count, place in stored[2]:
            totals.losses.add(Loss(*loss), count, place or None)
        return totals


def _between(ends: "memoryview[int]", start: int, stop: int) -> int:
    return ends[stop - 1] - (ends[start - 1] if start else 0) if ends and stop > start else 0
