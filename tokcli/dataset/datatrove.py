"""The files beside a .ds file of datatrove, which nanotron reads.

The .ds file is bare ids. Its .index has the token at which each document ends, as 64-bit numbers. Its .metadata has
three lines: the tokenizer's name and an id's width, the number of tokens, and that number for people.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tokcli.errors import InputError
from tokcli.storage import files
from tokcli.storage.output import Write

_SLICE = 1 << 18  # entries handled at a time


class IndexWriter:
    """Writes the .index file, which holds where each document ends."""

    def __init__(self, write: Write) -> None:
        self._write, self._tokens = write, 0

    def add(self, ends: "memoryview[int]", start: int, *, closes: bool) -> None:
        """Add documents that end at `ends`, the first of which begins at `start`; or a part of one."""
        shifted = np.asarray(ends, np.int64) + (self._tokens - start)
        self._tokens = int(shifted[-1]) if len(ends) else self._tokens
        if closes:
            self._write(shifted.astype("<u8").tobytes())


def metadata(tokenizer_name: str, width: int, tokens: int) -> bytes:
    power = min((len(str(tokens)) - 1) // 3, 4)
    short = f"{tokens / 1000**power:.3g} {' kMGT'[power].strip()}T"
    return f"{tokenizer_name}|{width}\n{tokens}\n{short}".encode(errors="surrogateescape")


class Index:
    """Reads the document ends of a .ds file from its .index file."""

    def __init__(self, path: str, data_size: int) -> None:
        """The width of an id follows from the size of the .ds file."""
        self._path = path
        try:
            self._ends = np.frombuffer(files.mapped(path) if files.size(path) else b"", "<i8")
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}; give --format bin to do without it") from None
        except ValueError:
            raise self._damaged("it is cut short") from None
        self.tokens = int(self._ends[-1]) if len(self._ends) else 0
        if data_size not in (2 * self.tokens, 4 * self.tokens):
            raise self._damaged("it does not fit the size of its ids")
        self.dtype = "<u2" if data_size == 2 * self.tokens else "<u4"

    def document_ends(self) -> Iterator[NDArray[np.int64]]:
        for at in range(0, len(self._ends), _SLICE):
            ends = self._ends[at : at + _SLICE]
            if (np.diff(ends, prepend=self._ends[at - 1] if at else 0) < 0).any() or ends[-1] > self.tokens:
                raise self._damaged("its documents are out of order")
            yield ends

    def _damaged(self, problem: str) -> InputError:
        return InputError(f"{self._path}: {problem}; copy the files again, or give --format bin to ignore it")
