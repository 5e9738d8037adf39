"""Dividing a source among ranks and workers, so that each reads only its own part.

The files' sizes say which bytes fall to whom. A plain file is cut there, at a document's start, and a Parquet file at a
row. A file that cannot be cut, such as a compressed one, is read by each worker whose bytes it overlaps, and each takes
that share of its documents.
"""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from tokcli.batches.feed import RankShare
from tokcli.corpus.blocks import Block, ParsedBlock
from tokcli.corpus.framing import FindBoundary
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.ranges import overlaps
from tokcli.corpus.reader import Reader, reader_of
from tokcli.corpus.slices import Share, documents_of, is_divisible
from tokcli.corpus.sources import Source

# It yields blocks, each with the share of the piece that has been read after it.
ReadPiece = Callable[[FindBoundary], Iterator[tuple[ParsedBlock, float]]]

# Saved positions depend on these, so they can never change.
_PIECE_SIZE = 4 << 20
_COMPRESSED_CHUNK = 1 << 14
_GOLDEN_RATIO = 0.6180339887498949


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


def cut(start: int, end: int, read: Callable[[int, int, FindBoundary], Iterable[Block]]) -> list[Piece]:
    """Make pieces of a range in which `read` can start anywhere."""
    ranges = [(at, min(at + _PIECE_SIZE, end)) for at in range(start, end, _PIECE_SIZE)]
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


def divisible_file(source: Source, options: ReadOptions, each: int) -> Divisible:
    size = max(source.size or 0, 1)

    def read(opened: Source | None, find_boundary: FindBoundary) -> Iterable[Block]:
        return Reader(options, find_boundary).blocks(opened) if opened else ()

    def read_range(start: int, end: int, find_boundary: FindBoundary) -> Iterable[Block]:
        return read(documents_of(Share.of(0, source, start, end), options), find_boundary)

    def pieces(start: int, end: int) -> list[Piece]:
        if options.format_of(source.suffix).has_row_groups and not source.has_compression_suffix:
            return [Piece(end - start, partial(_read_rows, source, options, each, start, end))]
        if (end - start < size or size > _PIECE_SIZE) and is_divisible(source, options):
            return cut(start, end, read_range)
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
