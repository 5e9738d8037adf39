"""A seeded sample of a corpus's text, of bounded size, taken while the corpus streams by.

The documents of each weight lie end to end, and are divided into stretches of one size. Every stretch draws a random
number, and those with the lowest stay. So the sample does not depend on blocks or threads, a very long document is
sampled like any other, and a corpus that fits is kept exactly.
"""

import copy
from collections.abc import Iterator
from fractions import Fraction
from heapq import heappop, heappush

import numpy as np

from tokcli.core.limits import LIMITS
from tokcli.corpus.framing import FindBoundary, no_boundary
from tokcli.engine.kernels.blocks import Documents
from tokcli.engine.models.bpe import mix
from tokcli.rows.mixing.numbering import mixed

STRETCH = 1 << 15

_GOLDEN = 0x9E3779B97F4A7C15
_Place = tuple[Fraction, int]  # a weight, and the number of a stretch


class TextSample:
    """Keeps a seeded sample of the text that it is given, within a limit of bytes."""

    def __init__(self, size: int, seed: int) -> None:
        self._most, self._seed = max(size // STRETCH, 1), seed
        self._seen: dict[Fraction, int] = {}  # bytes, by weight
        self._kept: dict[_Place, tuple[bytes, bytes]] = {}  # text, and where in it documents end
        self._highest_first: list[tuple[int, _Place]] = []

    @property
    def size(self) -> int:
        return sum(len(text) for text, _ in self._kept.values())

    @property
    def weighted_size(self) -> Fraction:
        return sum((len(text) * weight for (weight, _), (text, _) in self._kept.items()), Fraction())

    @property
    def is_whole(self) -> bool:
        return self.size == sum(self._seen.values())

    def copy(self) -> "TextSample":
        other = copy.copy(self)
        other._seen, other._kept, other._highest_first = dict(self._seen), dict(self._kept), list(self._highest_first)
        return other

    def shrink(self, size: int) -> None:
        self._most = min(max(size // STRETCH, 1), self._most)
        self._drop_highest()

    def add(self, documents: Documents, weight: Fraction) -> None:
        data, packed_ends, *_ = Documents.of(list(documents.texts())) if documents.terminator_size else documents
        start = self._seen.get(weight, 0)
        self._seen[weight] = start + len(data)
        ends = np.frombuffer(packed_ends, np.uint32).astype(np.int64)[: documents.size - documents.continues] + start
        # The stretch before may get a document's end, if this is the empty last part of that document.
        numbers = np.arange(max(start - 1, 0) // STRETCH, -(-self._seen[weight] // STRETCH), dtype=np.uint64)
        stream = mix(mix(mix(self._seed + _GOLDEN) + weight.numerator) + weight.denominator)
        draws = mixed(numbers * np.uint64(_GOLDEN) + np.uint64(stream))
        for number, draw in zip(numbers.tolist(), draws.tolist(), strict=True):
            place, first = (weight, number), number * STRETCH
            is_full = len(self._kept) == self._most
            if first >= start and not (is_full and draw >= -self._highest_first[0][0]):
                self._kept[place] = b"", b""
                heappush(self._highest_first, (-draw, place))
                self._drop_highest()
            if place in self._kept:
                text, own_ends = self._kept[place]
                within = ends[slice(*ends.searchsorted((first, first + STRETCH), "right"))] - first
                text += data[max(first - start, 0) : first + STRETCH - start]
                self._kept[place] = text, own_ends + within.astype(np.uint16).tobytes()

    def blocks(self, find_boundary: FindBoundary = no_boundary) -> Iterator[tuple[Documents, Fraction]]:
        """Yield the sample in its order.

        A document is cut where the next stretch has not been kept, and a long one at safe boundaries too.
        """
        text, ends = bytearray(), list[bytes]()
        for weight, number in sorted(self._kept):
            stretch, own_ends = self._kept[weight, number]
            ends.append((np.frombuffer(own_ends, np.uint16).astype(np.uint32) + np.uint32(len(text))).tobytes())
            text += stretch
            if is_last := (weight, number + 1) not in self._kept:
                ends.append(np.uint32(len(text)).tobytes())
            elif not own_ends and len(text) >= LIMITS.sampled_block and (boundary := find_boundary(stretch)):
                ends.append(np.uint32(len(text) - len(stretch) + boundary).tobytes())
            if is_last or (ends[-1] and len(text) >= LIMITS.sampled_block):
                end = int(np.frombuffer(ends[-1], np.uint32)[-1])
                yield Documents(bytes(text[:end]), b"".join(ends)), weight
                text, ends = text[end:], []

    def _drop_highest(self) -> None:
        while len(self._kept) > self._most:
            del self._kept[heappop(self._highest_first)[1]]
