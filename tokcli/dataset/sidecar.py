"""The hidden file beside each shard: where its documents came from, and a checksum for each chunk of its ids.

    pages | each page's offset and first token | checksums | footer

A page has the origins of 4,096 documents as runs of consecutive lines, and their starts if nothing else tells those.
In a flat shard, the rest of a document that the shard before began counts as a document.
"""

import struct
import sys
import zlib
from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from tokcli.core.background import Background, Pending
from tokcli.core.errors import InputError
from tokcli.core.limits import LIMITS
from tokcli.corpus.skipped import SIDECAR
from tokcli.engine.kernels.blocks import unpack
from tokcli.rows.table import SPELLED_ROWS, Table
from tokcli.storage.checksums import Bytes
from tokcli.storage.input import InputFile
from tokcli.storage.local import PendingFile

if TYPE_CHECKING:
    from numpy.typing import NDArray

_MAGIC, _VERSION = b"tokcli-sidecar", 1
# The documents, those of a page, the chunks, the bytes of one, whether it resumes a document, whether separators tell
# where its documents start.
_FIGURES = struct.Struct("<QIQI??")
_END = struct.Struct("<IH14s")  # The CRC covers the tables, the figures, and the shard's checksum in the manifest.


def sidecar_name(shard_name: str) -> str:
    """Some loaders take every file whose name has "train" in it, so the shard's name is there only as a hash."""
    return SIDECAR + xxh3_64_hexdigest(shard_name.encode(errors="surrogateescape"))


def _checksums(size: int, *pieces: Bytes) -> list[int]:
    """Return one for each chunk of this size. Each piece starts a chunk."""
    return [xxh3_64_intdigest(one[at : at + size]) & 0xFFFFFFFF for one in pieces for at in range(0, len(one), size)]


def _stored(numbers: "array[int]") -> bytes:
    if sys.byteorder == "big":
        numbers.byteswap()
    return numbers.tobytes()


class SidecarWriter:
    """Takes the tables of one shard. Its bytes do not depend on how the rows were divided among them."""

    def __init__(
        self, file: PendingFile, background: Background, *, checks_chunks: bool, is_flat: bool, is_told: bool
    ) -> None:
        self._file, self._background, self._size = file, background, 0
        self._checks_chunks, self._is_flat, self._is_told = checks_chunks, is_flat, is_told
        self._keeps_starts = is_flat and not is_told
        self._directory, self._checksums, self._rest = array("Q"), array("I"), b""
        self._unfinished: deque[Pending[list[int]]] = deque()
        self._page: list[Any] = []
        self._starts = array("Q")
        self._documents = self._tokens = 0
        self._resumes = self._continues = False

    def write(self, table: Table) -> None:
        if self._checks_chunks:
            self._check(table.columns[SPELLED_ROWS].data)
        self._resumes |= table.resumes and not self._documents
        if not (table.resumes and self._continues):
            self._add(table)
        self._tokens, self._continues = self._tokens + table.tokens, table.continues

    def complete(self, shard_checksum: str) -> None:
        self._flush()
        self._directory.extend((self._size, self._tokens))
        while self._unfinished:
            self._checksums.extend(self._unfinished.popleft().result())
        self._checksums.extend(_checksums(LIMITS.checked_chunk, self._rest))
        sizes = self._documents, LIMITS.sidecar_page, len(self._checksums), LIMITS.checked_chunk
        tables = _stored(self._directory) + _stored(self._checksums)
        tables += _FIGURES.pack(*sizes, self._resumes, self._is_told)
        self._file.write_at(
            self._size, tables + _END.pack(zlib.crc32(tables + shard_checksum.encode()), _VERSION, _MAGIC)
        )

    def _check(self, data: bytes) -> None:
        size, view = LIMITS.checked_chunk, memoryview(data)
        first = -len(self._rest) % size
        self._rest += data[:first]
        if len(self._rest) % size:
            return
        stop = len(data) - (len(data) - first) % size
        self._unfinished.append(self._background.submit(_checksums, size, self._rest, view[first:stop]))
        while self._unfinished and self._unfinished[0].is_done:
            self._checksums.extend(self._unfinished.popleft().result())
        self._rest = data[stop:]

    def _add(self, table: Table) -> None:
        ends = unpack(table.ends)
        if self._keeps_starts and not all(start < end for start, end in pairwise((0, *ends))):
            import numpy as np

            # A flat file has no place for an empty document.
            table = table.take(np.diff(ends, prepend=0) > 0)
            ends = unpack(table.ends)
        row = 0
        for origins in table.origin_runs():
            while len(origins):
                if not (room := -self._documents % LIMITS.sidecar_page):
                    self._flush()
                    start = self._tokens + (ends[row - 1] if row else 0) if self._is_flat else 0
                    self._directory.extend((self._size, start))
                self._page.append(taken := origins[: room or LIMITS.sidecar_page])
                origins, self._documents, row = origins[len(taken) :], self._documents + len(taken), row + len(taken)
                if self._keeps_starts:
                    self._starts.extend(self._tokens + (at and ends[at - 1]) for at in range(row - len(taken), row))

    def _flush(self) -> None:
        if not self._page:
            return
        firsts, counts = _as_runs(self._page)
        steps = array("Q", (later - start for start, later in pairwise(self._starts)))
        numbers = _stored(array("Q", [len(firsts)]) + firsts + counts + steps)
        # Each byte of the numbers is put with its like, since most of the upper ones are the same.
        data = zlib.compress(b"".join(numbers[byte::8] for byte in range(8)), 1)
        self._file.write_at(self._size, data)
        self._size, self._page, self._starts = self._size + len(data), [], array("Q")


def _as_runs(pieces: Sequence[Any]) -> "tuple[array[int], array[int]]":
    """Return the first origin of each run, and its length. A plain job has only ranges, and need not import NumPy."""
    firsts, counts = array("Q"), array("Q")
    if all(isinstance(piece, range) for piece in pieces):
        for piece in pieces:
            if firsts and firsts[-1] + counts[-1] == piece.start:
                counts[-1] += len(piece)
            else:
                firsts.append(piece.start)
                counts.append(len(piece))
        return firsts, counts
    import numpy as np

    origins = np.concatenate([np.asarray(piece, np.int64) for piece in pieces])
    edges = np.flatnonzero(np.concatenate(([True], origins[1:] != origins[:-1] + 1, [True])))
    return array("Q", origins[edges[:-1]].tobytes()), array("Q", (edges[1:] - edges[:-1]).tobytes())


class Sidecar:
    """Reads the tables at once, and a page when it is asked for."""

    def __init__(self, file: InputFile, shard_checksum: str) -> None:
        import numpy as np

        self._file, size = file, file.size or 0
        end = size - _FIGURES.size - _END.size
        footer = file.read(max(end, 0), size)
        if end < 0 or not footer.endswith(_MAGIC):
            raise self._damaged()
        crc, version, _ = _END.unpack(footer[_FIGURES.size :])
        if version > _VERSION:
            raise InputError(f"{file.name} has version {version}; upgrade tokcli to read it")
        self.documents, self.page_size, chunks, self.chunk_size, self.resumes, self.is_told = _FIGURES.unpack_from(
            footer
        )
        entries = 2 * (-(-self.documents // max(self.page_size, 1)) + 1)
        tables = file.read(max(end - 8 * entries - 4 * chunks, 0), end)
        if crc != zlib.crc32(tables + footer[: _FIGURES.size] + shard_checksum.encode()):
            raise self._damaged()
        self._offsets, self.page_starts = np.frombuffer(tables, "<i8", entries).reshape(-1, 2).T
        self._checksums = np.frombuffer(tables, "<u4", chunks, 8 * entries)

    def damaged_at(self, offset: int, data: bytes) -> Iterator[int]:
        """Yield the offset of each of these whole chunks that is not as it was written."""
        size = self.chunk_size
        stored = self._checksums[offset // size : -(-(offset + len(data)) // size)].tolist()
        for at, (checksum, found) in enumerate(zip(stored, _checksums(size, memoryview(data)), strict=True)):
            if found != checksum:
                yield offset + at * size

    def origins(self, page: int) -> "NDArray[Any]":
        import numpy as np

        numbers = self._page(page)
        firsts, counts = numbers[1 : 1 + 2 * numbers[0]].reshape(2, -1)
        origins: NDArray[Any] = (firsts - counts.cumsum() + counts).repeat(counts) + np.arange(counts.sum())
        return origins

    def starts(self, page: int) -> list[int]:
        numbers = self._page(page)
        return list(accumulate(numbers[1 + 2 * numbers[0] :].tolist(), initial=int(self.page_starts[page])))

    def _page(self, page: int) -> "NDArray[Any]":
        import numpy as np

        try:
            data = zlib.decompress(self._file.read(*self._offsets[page : page + 2].tolist()))
        except zlib.error:
            raise self._damaged() from None
        return np.frombuffer(np.frombuffer(data, np.uint8).reshape(8, -1).T.tobytes(), "<i8")

    def _damaged(self) -> InputError:
        return InputError(f"{self._file.name} is damaged, or is of another dataset; copy it again, or remove it")
