"""Checksums of the inputs, taken as workers read them. XXH3 keeps up with many readers, which SHA-256 would not."""

import sys
from collections import deque
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from tokcli.corpus.formats import COLUMNAR_SUFFIXES
from tokcli.corpus.options import BLOCK_SIZE
from tokcli.corpus.sources import Source, relative_names
from tokcli.storage.checksums import InputChecksum, new_hash


class InputsRead(NamedTuple):
    """How far the inputs have been read, and a checksum of all that."""

    whole_inputs: int
    next_sizes: tuple[int, ...]  # the bytes read of the two that follow, since pairs are read side by side
    checksum: str


class InputChecksums:
    """The sources of a job, each with a checksum that is taken as it is read."""

    def __init__(
        self, sources: Sequence[Source], names: Sequence[str] = (), *, are_pairs: bool = False, is_partial: bool = False
    ) -> None:
        """A job that `is_partial` stops before the end of its input, which then has no checksums in the manifest."""
        self.is_partial = is_partial
        self.originals, self._names, self._are_pairs = sources, names or relative_names(sources), are_pairs
        self._checksums = [InputChecksum() for _ in sources]
        for source, checksum in zip(sources, self._checksums, strict=True):
            if source.span:  # The origins of the next slice count on from these.
                checksum.count_lines()
        self._versions = [_version(source) if source.suffix in COLUMNAR_SUFFIXES else "" for source in sources]
        self.sources = [
            source if version else source.with_checksum(checksum)
            for source, checksum, version in zip(sources, self._checksums, self._versions, strict=True)
        ]
        half = len(sources) // 2
        order = [at + side for at in range(half) for side in (0, half)] if are_pairs else range(len(sources))
        self._order = [at for at in order if not self._versions[at]]
        self._whole, self._hash_of_whole = 0, new_hash("xxh3")

    def outline(self) -> str:
        """Return a checksum of the inputs' names and sizes, and of the versions that stand for their content."""
        state = new_hash("xxh3")
        state.update(ascii([self._names, list(map(attrgetter("size"), self.originals))]).encode())
        state.update("".join(self._versions).encode())
        return str(state.hexdigest())

    def read_so_far(self) -> InputsRead:
        while self._whole < len(self._order):
            size, digest = self._checksums[index := self._order[self._whole]].so_far()
            if size != self.originals[index].size:
                break
            self._hash_of_whole.update(digest.encode())
            self._whole += 1
        state, later = self._hash_of_whole.copy(), self._order[self._whole : self._whole + 2]
        sizes, digests = zip(*(self._checksums[index].so_far() for index in later), strict=True) if later else ((), ())
        state.update("".join(digests).encode())
        return InputsRead(self._whole, sizes, state.hexdigest())

    def start_with(self, read: InputsRead) -> bool:
        state = new_hash("xxh3")
        for index, size in zip(self._order, (*[sys.maxsize] * read.whole_inputs, *read.next_sizes), strict=False):
            state.update(digest_of(self.originals[index], size).encode())
        return bool(state.hexdigest() == read.checksum)

    def entries(self) -> list[dict[str, Any]]:
        """Describe the inputs for the manifest. What has not been read yet is read now."""
        entries = []
        described = zip(self._names, self.sources, self._checksums, self._versions, strict=True)
        for name, source, checksum, version in described:
            if version:
                entries.append({"name": name, "bytes": source.size, "version": version})
                continue
            if self.is_partial:
                entries.append({"name": name, "bytes": source.size})
                continue
            size, digest = checksum.so_far()
            if size < (source.size or 0) and source.is_repeatable:
                deque(source.chunks(BLOCK_SIZE), maxlen=0)
                size, digest = checksum.so_far()
            if source.span:
                part = {"start": source.span.start, "bytes": size, "lines": checksum.lines}
                entries.append({"name": name, **part, "xxh3_128": digest})
            else:
                entries.append({"name": name, "bytes": size, "xxh3_128": digest})
        return entries

    def afresh(self) -> "InputChecksums":
        return InputChecksums(self.originals, self._names, are_pairs=self._are_pairs)


def _version(source: Source) -> str:
    """Only some columns of a Parquet file are downloaded, so the server's version stands for its checksum."""
    is_parquet = COLUMNAR_SUFFIXES[source.suffix].has_row_groups and not source.has_compression_suffix
    return source.file.version if is_parquet and source.file and source.size else ""


def digest_of(source: Source, size: int) -> str:
    state = new_hash("xxh3")
    for chunk in source.chunks(BLOCK_SIZE):
        state.update(chunk[:size])
        if (size := size - len(chunk)) <= 0:
            break
    return str(state.hexdigest())
