"""Moving rows of bytes about, for shuffling and sampling.

An index has 16 bytes for each row: its key (64 bits), its size in bytes and its number of tokens (32 bits each).
"""

import struct
from collections.abc import Sequence
from itertools import accumulate

from tokcli.kernels.backend import is_native, native
from tokcli.kernels.blocks import unpack

_ENTRY = struct.Struct("=QII")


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
