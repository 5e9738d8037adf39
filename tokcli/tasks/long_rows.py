"""Rows with offsets for long documents. Their JSON is 15 to 20 times the text, so it waits in a temporary file."""

import weakref
from collections.abc import Iterator
from io import BytesIO
from typing import Any

from tokcli.dataset.encoded import EncodedBlock
from tokcli.storage.scratch import Scratch


class Spill:
    """A temporary file, which lasts as long as any piece of it is in use."""

    def __init__(self) -> None:
        self.file, self.size = Scratch(), 0
        weakref.finalize(self, self.file.close)

    def keep(self, data: bytes) -> "tuple[Spill, int, int]":
        start, self.size = self.size, self.size + len(data)
        self.file.write_at(start, data)
        return self, start, self.size


class Pieces(list[bytes | tuple[Spill, int, int]]):
    """Bytes in pieces, each of which is in memory or in a temporary file."""


class LongBlock(EncodedBlock):
    """A block whose first field holds Pieces. They are joined only for a reader that asks for its `data`."""

    @property
    def data(self) -> bytes:
        whole = BytesIO()  # `join` would hold every piece beside the result.
        whole.writelines(pieces_of(self))
        return whole.getvalue()

    def __reduce__(self) -> tuple[Any, ...]:
        return EncodedBlock, (self.data, *self[1:])


def pieces_of(block: EncodedBlock) -> Iterator[bytes]:
    for piece in block[0] if isinstance(block[0], Pieces) else [block[0]]:
        yield piece if isinstance(piece, bytes) else piece[0].file.read(*piece[1:])
