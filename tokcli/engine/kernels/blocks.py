"""Many documents in one buffer, which is how kernels take them.

Shuffling and sampling move rows of bytes about by an index. An index has 16 bytes for each row: its key (64 bits), its
size in bytes and its number of tokens (32 bits each).
"""

import struct
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from tokcli.core.errors import InputError, UsageError, quote
from tokcli.engine.kernels.backend import is_native, native

_ENTRY = struct.Struct("=QII")


def pack(numbers: Iterable[int]) -> bytes:
    """Numbers as kernels take them: 32 bits each, in the machine's byte order."""
    return array("I", numbers).tobytes()


def unpack(data: bytes) -> "memoryview[int]":
    return memoryview(data).cast("I")


class Documents(NamedTuple):
    """Texts end to end in one buffer, with the offset at which each ends."""

    data: bytes
    ends: bytes
    terminator_size: int = 0  # bytes before each end that are not part of the document
    # A long document comes in parts, each alone in its buffer.
    resumes: bool = False
    continues: bool = False

    @classmethod
    def of(cls, texts: Sequence[bytes]) -> "Documents":
        return cls(b"".join(texts), pack(accumulate(map(len, texts))))

    @classmethod
    def batches(cls, texts: Iterable[bytes], block_size: int) -> Iterator["Documents"]:
        if isinstance(texts, list) and 0 < sum(map(len, texts)) + len(texts) <= block_size:
            yield cls.of(texts)
            return
        batch: list[bytes] = []
        size = 0
        for text in texts:
            batch.append(text)
            size += len(text) + 1
            if size >= block_size:
                yield cls.of(batch)
                batch, size = [], 0
        if batch:
            yield cls.of(batch)

    @property
    def size(self) -> int:
        return len(self.ends) // 4

    def sizes(self, together: int = 1) -> bytes:
        """Return the size of each document, or of so many `together`, packed."""
        import numpy as np

        ends = np.frombuffer(self.ends, np.uint32)[together - 1 :: together]
        return (np.diff(ends, prepend=np.uint32(0)) - np.uint32(together * self.terminator_size)).tobytes()

    def texts(self) -> Iterator[bytes]:
        for start, end in pairwise((0, *unpack(self.ends))):
            yield self.data[start : end - self.terminator_size]


def utf8(text: str) -> bytes:
    try:
        return (not text.isascii() and is_native() and type(text) is str and native.utf8(text)) or text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"character {error.start} is the lone surrogate {quote(text[error.start])}, which is not text; "
            "replace or remove it"
        ) from None
    except AttributeError:
        raise UsageError(f"expected a string, found {quote(text)}") from None


def is_utf8(data: bytes) -> bool:
    if is_native():
        return native.is_utf8(data)
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


def count_lines(data: bytes) -> int:
    return native.count_lines(data) if is_native() else data.count(b"\n")


def line_ends(data: bytes) -> bytes:
    """Return the offset after each LF."""
    if is_native():
        return native.line_ends(data)
    return pack(accumulate(len(line) + 1 for line in data.split(b"\n")[:-1]))


def total_length(texts: list[Any]) -> int | None:
    """Return the total length of the strings, or None if anything else is among them."""
    if is_native():
        return native.total_length(texts)
    return sum(map(len, texts)) if all(isinstance(text, str) for text in texts) else None


def join_texts(texts: list[Any]) -> Documents:
    """Join strings as UTF-8. Anything that is not text raises the error that `utf8` words."""
    if is_native() and (joined := native.join_texts(texts)):
        return Documents(*joined)
    return Documents.of(list(map(utf8, texts)))


def sort_rows(indexes: Sequence[bytes], datas: Sequence[bytes], low_bit: int) -> tuple[bytes, bytes]:
    """Return the index and the data of all these rows, in a stable sort by their keys from `low_bit` up."""
    if is_native():
        return native.sort_rows(list(indexes), list(datas), low_bit)
    entries, data = list(_ENTRY.iter_unpack(b"".join(indexes))), b"".join(datas)
    starts = list(accumulate((size for _, size, _ in entries), initial=0))
    order = sorted(range(len(entries)), key=lambda row: entries[row][0] >> low_bit)
    index = b"".join(_ENTRY.pack(*entries[row]) for row in order)
    return index, b"".join(data[starts[row] : starts[row + 1]] for row in order)


def take_ranges(data: bytes, starts: bytes, sizes: bytes) -> bytes:
    """Join these ranges of the data."""
    if is_native():
        return native.take_ranges(data, starts, sizes)
    return b"".join(data[start : start + size] for start, size in zip(unpack(starts), unpack(sizes), strict=True))
