"""One worker's pieces of several sources, spread evenly over a pass.

Each document has a time from 0 to 1, which is how far its source has got, and the sources are merged by time. A pass
is cut into rounds of equal time. A feed takes those for its files, so that a saved position names a round, and going
on from there opens only the pieces that were being read.
"""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from math import ceil
from operator import itemgetter
from typing import Any

from tokcli.batches.feed import ReadFile
from tokcli.batches.pieces import Piece
from tokcli.corpus.blocks import Origin, ParsedBlock
from tokcli.corpus.framing import FindBoundary
from tokcli.corpus.losses import Losses
from tokcli.kernels.blocks import Documents, unpack
from tokcli.models.dropout import mix

# Saved positions depend on these, so they can never change.
_ROUND_SIZE, _MOST_ROUNDS = 1 << 20, 1 << 14
_BLOCK_SIZE = 1 << 19

# It has a time, and either a block that goes on by itself, or one example: its texts, its file and its lines.
_Item = tuple[float, Any, Origin | None, Sequence[int]]


class Interleaving:
    """Reads several sources in turns, so that each is spread evenly over a pass."""

    def __init__(self, sources: Sequence[tuple[Sequence[Piece], float]], each: int, salt: int) -> None:
        """Each source is its pieces and its weight. The `salt` chooses the documents of a last, partial repeat."""
        self._sources, self._each, self._salt = sources, each, salt
        size = sum(weight * sum(piece.size for piece in pieces) for pieces, weight in sources)
        self._rounds = min(int(size // _ROUND_SIZE) + 1, _MOST_ROUNDS)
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
