"""Megatron-Core's IndexedDataset: a .bin of ids, and an .idx. fairseq's, with no document boundaries, is read too."""

import os
import re
import struct
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from tokcli.core.background import Background
from tokcli.core.errors import InputError, OutputError, flag
from tokcli.corpus.sources import Source
from tokcli.dataset.formats.base import BinaryFormat, Contents, Header, RowWriter
from tokcli.engine.kernels.rows import lengths_of
from tokcli.rows.table import Table
from tokcli.storage import files
from tokcli.storage.local import PendingFile, reporting_failure
from tokcli.storage.output import FileWriter, Writer

MAGIC = b"MMIDIDX\0\0"

_START = struct.Struct("<9sQBQ")  # the magic, the version, the dtype's code, the number of sequences
_CODES = {2: 8, 4: 4}  # by width: uint16 and int32
_DTYPES = {1: "|u1", 2: "|i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
_MAX_LENGTH = (1 << 31) - 1
_SLICE = 1 << 18  # entries handled at a time


class Megatron(BinaryFormat):
    """The defaults are those of Megatron's own tool."""

    suffixes = (".bin",)
    other_suffixes = (".idx",)
    keeps_empty = True
    most_narrow = 65499

    def file_names(self, name: str) -> tuple[str, ...]:
        return name, name.removesuffix(".bin") + ".idx"

    def stem_and_suffix(self, name: str) -> tuple[str, str]:
        return re.sub(r"\.(bin|idx)\Z", "", name), ".bin"

    def dtype(self, width: int) -> str:
        """Megatron has no uint32. No id reaches 2**31, so int32 has the same bytes."""
        return "uint16" if width == 2 else "int32"

    def writer(
        self, out: Writer, contents: Contents, others: Sequence[PendingFile], background: Background
    ) -> RowWriter:
        return _Writer(out, others[0], contents.width)

    def read_header(self, source: Source, head: bytes, width: int) -> Header:
        index = (_opened if source.span else _opened.__wrapped__)(self.index_path(source), source.file)
        return Header(0, index.dtype, index.tokens, index.document_ends())


@lru_cache(maxsize=4)
def _opened(path: str, version: object) -> "_Index":
    """Opening an index checks all of it, and batches come back to it for each part of the file."""
    return _Index(path)


class _Writer(RowWriter):
    """The index has one sequence for each document that is not empty. Their lengths wait in a file."""

    def __init__(self, out: Writer, index: PendingFile, width: int) -> None:
        super().__init__(out)
        self._index, self._name, self._width = index, index.name, width
        with reporting_failure(self._name):
            self._lengths = files.temporary_file(os.path.dirname(self._name) or ".")
        self._documents = self._sequences = self._unfinished = 0

    def write(self, table: Table) -> None:
        super().write(table)
        lengths = lengths_of(table.ends).astype("int64")
        lengths[0] += self._unfinished
        if lengths.max() > _MAX_LENGTH:
            raise OutputError(
                f"{self._name}: a document has over {_MAX_LENGTH:,} tokens; choose a smaller {flag('--unit')}"
            )
        self._unfinished = int(lengths[-1]) * table.continues
        if not table.continues:
            self._documents += len(lengths)
            self._sequences += int((lengths > 0).sum())
            with reporting_failure(self._name):
                self._lengths.write(lengths.astype("<i4").tobytes())

    def complete(self, tokens: int) -> None:
        write = FileWriter(self._index, Background()).write
        write(_START.pack(MAGIC, 1, _CODES[self._width], self._sequences) + struct.pack("<Q", self._documents + 1))
        for lengths in self._slices():
            write(lengths[lengths > 0].tobytes())
        tokens = sequences = 0
        for lengths in self._slices():
            starts = tokens + lengths.cumsum(dtype="int64") - lengths
            write((starts[lengths > 0] * self._width).astype("<i8").tobytes())
            tokens += int(lengths.sum(dtype="int64"))
        write(bytes(8))
        for lengths in self._slices():
            write((sequences + (lengths > 0).cumsum()).astype("<i8").tobytes())
            sequences += int((lengths > 0).sum())
        self._lengths.close()

    def _slices(self) -> Iterator[Any]:
        import numpy as np

        with reporting_failure(self._name):
            self._lengths.seek(0)
            while data := self._lengths.read(4 * _SLICE):
                yield np.frombuffer(data, "<i4")


class _Index:
    """Reads the width of the ids and the document ends from an .idx file."""

    def __init__(self, path: str) -> None:
        import numpy as np

        self._path = path
        try:
            data = np.frombuffer(files.mapped(path), np.uint8)
            magic, version, code, sequences = _START.unpack(data[: _START.size].tobytes())
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}; Megatron's ids need their .idx file") from None
        except (ValueError, struct.error):
            raise self._damaged("it is too short") from None
        if (magic, version) != (MAGIC, 1) or code not in _DTYPES:
            raise self._damaged("its header is not that of an index of ids")
        self.dtype = _DTYPES[code]
        self._width = int(self.dtype[2])
        is_fairseq = len(data) == _START.size + 12 * sequences
        at = _START.size + 8 * (not is_fairseq)
        boundaries = 0 if is_fairseq else int.from_bytes(data[_START.size : at].tobytes(), "little")
        if len(data) - at - 12 * sequences - 8 * boundaries not in (0, sequences):  # multimodal data adds modes
            raise self._damaged("its size does not fit its header")
        self._lengths = np.frombuffer(data, "<i4", sequences, at)
        self._starts = np.frombuffer(data, "<i8", sequences, at + 4 * sequences)
        self._boundaries = None if is_fairseq else np.frombuffer(data, "<i8", boundaries, at + 12 * sequences)
        self.tokens = self._checked_total()

    def document_ends(self) -> Iterator[Any]:
        """Yield where the documents end, in tokens, many at a time."""
        import numpy as np

        count, previous = len(self._lengths), 0
        last = count if self._boundaries is None else len(self._boundaries) - 1
        for at in range(1, last + 1, _SLICE):
            stop = min(at + _SLICE, last + 1)
            bounds = np.arange(at, stop) if self._boundaries is None else self._boundaries[at:stop]
            if (np.diff(bounds, prepend=previous) < 0).any() or bounds[-1] > count:
                raise self._damaged("its documents are out of order")
            ends = np.full(len(bounds), self.tokens)
            ends[bounds < count] = self._starts[bounds[bounds < count]] // self._width
            yield ends
            previous = int(bounds[-1])
        if previous != count:
            raise self._damaged("its documents leave out sequences")

    def _checked_total(self) -> int:
        import numpy as np

        total = 0
        for at in range(0, len(self._lengths), _SLICE):
            lengths = self._lengths[at : at + _SLICE].astype(np.int64)
            starts = total + np.cumsum(lengths) - lengths
            if (lengths < 0).any() or (starts * self._width != self._starts[at : at + _SLICE]).any():
                raise self._damaged("its sequences do not follow one another")
            total += int(lengths.sum())
        return total

    def _damaged(self, problem: str) -> InputError:
        return InputError(
            f"{self._path}: {problem}; copy the file again, or give {flag('--input-format', 'bin')} to ignore it"
        )


FORMAT = Megatron()
