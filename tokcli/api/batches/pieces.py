"""Text in pieces that can be read by themselves: to shuffle them, to interleave sources, or to divide the files.

The files' sizes say which bytes fall to whom. A plain file is cut there, at a document's start, and a Parquet file at a
row. A file that cannot be cut, such as a compressed one, is read by each worker whose bytes it overlaps, and each takes
that share of its documents.

A worker's pieces of several sources are spread evenly over a pass. Each document has a time from 0 to 1, which is how
far its source has got, and the sources are merged by time. A pass is cut into rounds of equal time. A feed takes those
for its files, so that a saved position names a round, and going on from there opens only the pieces that were being
read.
"""

import heapq
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, groupby
from math import ceil
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from tokcli.api.batches.feed import RankShare, ReadFile
from tokcli.core.limits import LIMITS
from tokcli.corpus.blocks import Block, Origin, ParsedBlock
from tokcli.corpus.framing import FindBoundary
from tokcli.corpus.losses import Losses
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.ranges import overlaps
from tokcli.corpus.reader import Reader, reader_of
from tokcli.corpus.slices import Share, documents_of, is_divisible
from tokcli.corpus.sources import Source
from tokcli.engine.kernels.blocks import Documents, unpack
from tokcli.engine.models.bpe import mix

# It yields blocks, each with the share of the piece that has been read after it.
ReadPiece = Callable[[FindBoundary], Iterator[tuple[ParsedBlock, float]]]

# Saved positions depend on these, so they can never change.
_COMPRESSED_CHUNK = 1 << 14
_GOLDEN_RATIO = 0.6180339887498949
_MOST_ROUNDS = 1 << 14
_BLOCK_SIZE = 1 << 19

# It has a time, and either a block that goes on by itself, or one example: its texts, its file and its lines.
_Item = tuple[float, Any, Origin | None, Sequence[int]]


class Piece(NamedTuple):
    """A part of a source that one worker can read by itself."""

    size: int
    read: ReadPiece


class Divisible(NamedTuple):
    """A file, a pair of files or a run of shards."""

    size: int
    # It returns the pieces of the documents between two offsets.
    pieces: Callable[[int, int], list[Piece]]


def own_pieces(
    files: Sequence[Divisible], rank: RankShare, worker: RankShare, seed: str | None, epoch: int
) -> list[Piece]:
    """With a `seed`, the pieces are shuffled. Ranks agree on the rest, even if each has a seed of its own."""
    files, number = list(files), rank.number
    if seed is not None:
        random.Random(seed if rank.of == 1 else epoch).shuffle(files)
        number = (number + epoch) % rank.of
    starts = list(accumulate((max(file.size, 1) for file in files), initial=0))
    first, last = (starts[-1] * (number * worker.of + worker.number + end) // (rank.of * worker.of) for end in (0, 1))
    pieces = [piece for at, start, end in overlaps(starts, first, last) for piece in files[at].pieces(start, end)]
    if seed is not None:
        random.Random(seed).shuffle(pieces)
    return pieces


def cut(start: int, end: int, size: int, read: Callable[[int, int, FindBoundary], Iterable[Block]]) -> list[Piece]:
    """Make pieces of a range in which `read` can start anywhere."""
    ranges = [(at, min(at + size, end)) for at in range(start, end, size)]
    return [
        Piece(last - first, partial(by_bytes_read, partial(read, first, last), last - first)) for first, last in ranges
    ]


def uncut(start: int, end: int, size: int, each: int, read: ReadPiece) -> list[Piece]:
    """Make one piece of a share of the documents that `read` gives. `each` of them make an example."""

    def read_share(find_boundary: FindBoundary) -> Iterator[tuple[ParsedBlock, float]]:
        number = 0
        for block, progress in read(find_boundary):
            count = block.documents.size // each
            # Multiples of the golden ratio fall evenly in every range, and follow no period of the documents.
            offsets = np.arange(number, number + count) * _GOLDEN_RATIO % 1 * size
            yield block.with_only(np.flatnonzero((start <= offsets) & (offsets < end)).tolist(), each), progress
            number += count - block.documents.continues

    return [Piece(end - start, read if end - start >= size else read_share)]


def by_bytes_read(
    read: Callable[[FindBoundary], Iterable[Block]], size: int, find_boundary: FindBoundary
) -> Iterator[tuple[ParsedBlock, float]]:
    done = 0
    for block in (unparsed.parse() for unparsed in read(find_boundary)):
        done += block.bytes_read
        yield block, min(done / max(size, 1), 1)


def by_bytes_taken(
    source: Source, read: Callable[[Source, FindBoundary], Iterable[Block]], find_boundary: FindBoundary
) -> Iterator[tuple[ParsedBlock, float]]:
    """The size of a compressed file's text is not known, so the file is read in small chunks, which are counted."""
    if not source.has_compression_suffix:
        yield from by_bytes_read(partial(read, source), source.size or 0, find_boundary)
        return
    done = 0

    def chunks(size: int) -> Iterator[bytes]:
        nonlocal done
        for chunk in source.chunks(_COMPRESSED_CHUNK):
            done += len(chunk)
            yield chunk

    for block in read(source._replace(read=chunks), find_boundary):
        yield block.parse(), done / max(source.size or 0, 1)


def divisible_file(source: Source, options: ReadOptions, each: int, piece: int) -> Divisible:
    size, options = max(source.size or 0, 1), source.options or options

    def read(opened: Source | None, find_boundary: FindBoundary) -> Iterable[Block]:
        return Reader(options, find_boundary).blocks(opened) if opened else ()

    def read_range(start: int, end: int, find_boundary: FindBoundary) -> Iterable[Block]:
        return read(documents_of(Share.of(0, source, start, end), options), find_boundary)

    def pieces(start: int, end: int) -> list[Piece]:
        if options.format_of(source.suffix).has_row_groups and not source.has_compression_suffix:
            return [Piece(end - start, partial(_read_rows, source, options, each, start, end))]
        if (end - start < size or size > piece) and is_divisible(source, options):
            return cut(start, end, piece, read_range)
        return uncut(start, end, size, each, partial(by_bytes_taken, source, read))

    return Divisible(size, pieces)


def _read_rows(
    source: Source, options: ReadOptions, each: int, start: int, end: int, find_boundary: FindBoundary
) -> Iterator[tuple[ParsedBlock, float]]:
    rows, blocks = reader_of(source, options).rows_between(start, end)
    for block in (unparsed.parse() for unparsed in blocks):
        numbers = [line - 1 for origin in block.origins for line in origin.lines][::each]
        own = block.with_only([at for at, row in enumerate(numbers) if row in rows], each)
        yield own, min(max(max(numbers, default=0) + 1 - rows.start, 0) / max(len(rows), 1), 1)


class Interleaving:
    """Reads several sources in turns, so that each is spread evenly over a pass."""

    def __init__(self, sources: Sequence[tuple[Sequence[Piece], float]], each: int, salt: int) -> None:
        """Each source is its pieces and its weight. The `salt` chooses the documents of a last, partial repeat."""
        self._sources, self._each, self._salt = sources, each, salt
        size = sum(weight * sum(piece.size for piece in pieces) for pieces, weight in sources)
        self._rounds = min(int(size // LIMITS.batch_round) + 1, _MOST_ROUNDS)
        self._items: Iterator[_Item] = iter(())
        self._next: _Item | None = None
        self._next_round = -1

    def readers(self) -> list[ReadFile]:
        return [partial(self._read_round, number) for number in range(self._rounds)]

    def _read_round(self, number: int, find_boundary: FindBoundary) -> Iterator[ParsedBlock]:
        if number != self._next_round:
            sources = (self._timed(at, number, find_boundary) for at in range(len(self._sources)))
            self._items = heapq.merge(*sources, key=itemgetter(0))
            self._next = next(self._items, None)
        self._next_round = number + 1
        return _blocks_of(self._take(number))

    def _take(self, round_: int) -> Iterator[_Item]:
        while self._next and (found := self._round_at(self._next[0])) <= round_:
            if found == round_:
                yield self._next
            self._next = next(self._items, None)

    def _round_at(self, time: float) -> int:
        return min(int(time * self._rounds), self._rounds - 1)

    def _timed(self, number: int, first_round: int, find_boundary: FindBoundary) -> Iterator[_Item]:
        pieces, weight = self._sources[number]
        total = sum(piece.size for piece in pieces)
        for repeat in range(ceil(weight)):
            share, done = min(weight - repeat, 1), 0
            for at, piece in enumerate(pieces):
                start, end = ((repeat + share * size / total) / weight for size in (done, done + piece.size))
                done += piece.size
                if self._round_at(end) >= first_round:
                    salt = mix(mix(self._salt + number) + at)
                    yield from self._items_of(piece.read(find_boundary), start, end, share, salt)

    def _items_of(
        self, blocks: Iterable[tuple[ParsedBlock, float]], start: float, end: float, share: float, salt: int
    ) -> Iterator[_Item]:
        each, number, time, opened = self._each, 0, start, start
        for block, progress in blocks:
            documents, first = block.documents, time
            count, time = documents.size // each, max(min(start + (end - start) * progress, end), time)
            kept = (
                range(count) if share == 1 else [at for at in range(count) if mix(salt + number + at) < share * 2**64]
            )
            number += count - documents.continues
            # All parts of a long document have one time, so that nothing comes between them.
            opened = opened if documents.resumes else first
            if block.losses:
                yield opened, ParsedBlock(Documents.of([]), [], 0, block.losses), None, ()
            if documents.resumes or documents.continues or len(self._sources) == 1:
                if kept:
                    yield opened, block.with_only(kept, each)._replace(losses=Losses()), None, ()
                continue
            texts, ends = list(documents.texts()), [0, *unpack(documents.ends)]
            step = (time - first) / (len(documents.data) + count * each or 1)
            origins = [(origin, line) for origin in block.origins for line in origin.lines]
            for at in (example * each for example in kept):
                origin, line = origins[at]
                middle = (ends[at] + ends[at + each] + each) / 2 + at  # An empty document counts for a byte.
                yield min(first + step * middle, time), texts[at : at + each], origin, [line] * each


def _blocks_of(items: Iterable[_Item]) -> Iterator[ParsedBlock]:
    for is_block, run in groupby(items, lambda item: item[2] is None):
        if is_block:
            yield from map(itemgetter(1), run)
            continue
        texts, origins, size = list[bytes](), list[Origin](), 0
        for _, own, origin, lines in run:
            assert origin
            origins.append(Origin(origin.name, lines, 0, len(texts), origin.noun))
            texts += own
            if (size := size + len(own[0]) + 64) >= _BLOCK_SIZE:
                yield ParsedBlock(Documents.of(texts), origins, 0, Losses())
                texts, origins, size = [], [], 0
        yield ParsedBlock(Documents.of(texts), origins, 0, Losses())
