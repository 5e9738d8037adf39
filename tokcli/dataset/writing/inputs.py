"""Checksums of the inputs, taken as they are read. XXH3 keeps up with the reader, which SHA-256 would hold back."""

import sys
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from xxhash import xxh3_128

from tokcli.corpus.options import BLOCK_SIZE
from tokcli.corpus.sources import Source, relative_names


class InputsRead(NamedTuple):
    """How far the inputs have been read, and a checksum of all that."""

    whole_inputs: int
    later_inputs: tuple[tuple[int, int], ...]  # the index and the bytes read of each; pairs are read side by side
    checksum: str


class Inputs:
    def __init__(self, sources: Sequence[Source], names: Sequence[str] = ()) -> None:
        self._originals = sources
        self._names = names or relative_names(sources)
        self._lock = threading.Lock()  # a reading thread moves on while the writer asks
        self._read: dict[int, tuple[int, xxh3_128]] = {}
        self._ended: set[int] = set()
        self._whole, self._checksum_of_whole = 0, xxh3_128()
        self.sources = [
            source._replace(chunks=partial(self._chunks, index), is_checksummed=True)
            for index, source in enumerate(sources)
        ]

    @property
    def outline(self) -> list[tuple[str, int | None]]:
        return [(name, source.size) for name, source in zip(self._names, self._originals, strict=True)]

    def prefix(self) -> InputsRead:
        with self._lock:
            while self._whole in self._ended:
                self._checksum_of_whole.update(self._read[self._whole][1].digest())
                self._whole += 1
            later = sorted(index for index in self._read if index >= self._whole)
            digests = [self._checksum_of_whole.digest(), *(self._read[index][1].digest() for index in later)]
            sizes = tuple((index, self._read[index][0]) for index in later)
            return InputsRead(self._whole, sizes, xxh3_128(b"".join(digests)).hexdigest())

    def start_with(self, prefix: InputsRead) -> bool:
        whole = xxh3_128(b"".join(_checksum(source).digest() for source in self._originals[: prefix.whole_inputs]))
        later = [_checksum(self._originals[index], size).digest() for index, size in prefix.later_inputs]
        return xxh3_128(b"".join((whole.digest(), *later))).hexdigest() == prefix.checksum

    def entries(self) -> list[dict[str, Any]]:
        """For the manifest. What has not been read yet is read now."""
        for index in set(range(len(self._originals))) - self._ended:
            deque(self._chunks(index, BLOCK_SIZE), maxlen=0)
        read = (self._read[index] for index in range(len(self._names)))
        return [
            {"name": name, **_place(source), "bytes": size, "xxh3_128": checksum.hexdigest()}
            for name, source, (size, checksum) in zip(self._names, self._originals, read, strict=True)
        ]

    def afresh(self) -> "Inputs":
        return Inputs(self._originals, self._names)

    def _chunks(self, index: int, size: int) -> Iterator[bytes]:
        if index in self._ended:
            yield from self._originals[index].chunks(size)
            return
        total, checksum = 0, xxh3_128()
        for chunk in chain([b""], self._originals[index].chunks(size)):
            with self._lock:
                checksum.update(chunk)
                self._read[index] = (total := total + len(chunk)), checksum
            if chunk:
                yield chunk
        with self._lock:
            self._ended.add(index)


def _place(source: Source) -> dict[str, int]:
    return {"start": source.span.start} if source.span else {}


def _checksum(source: Source, size: int = sys.maxsize) -> xxh3_128:
    checksum = xxh3_128()
    for chunk in source.chunks(BLOCK_SIZE):
        checksum.update(chunk[:size])
        if (size := size - len(chunk)) <= 0:
            break
    return checksum
