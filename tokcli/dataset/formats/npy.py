"""NumPy's .npy. An array of any integer type is read, with a row for each of its rows if it has two axes."""

import io
import struct
from collections.abc import Iterator
from importlib import import_module
from tokenize import TokenError
from typing import Any

from tokcli.core.errors import InputError, quote
from tokcli.corpus.sources import Source
from tokcli.dataset.formats.base import BinaryFormat, Header

_MAGIC = b"\x93NUMPY"
_HEADER_SIZE = 128
_ROWS_AT_A_TIME = 1 << 18


class Npy(BinaryFormat):
    """It is written with one axis."""

    suffixes = (".npy",)
    is_flat = True

    def header(self, tokens: int, width: int) -> bytes:
        fields = f"{{'descr': '<u{width}', 'fortran_order': False, 'shape': ({tokens},), }}"
        return (_MAGIC + struct.pack("<2BH", 1, 0, _HEADER_SIZE - 10) + fields.encode()).ljust(_HEADER_SIZE - 1) + b"\n"

    def recognises(self, head: bytes) -> bool:
        return head.startswith(_MAGIC)

    def read_header(self, source: Source, head: bytes, width: int) -> Header:
        self.require_header(source, head)
        npy, stream = import_module("numpy.lib.format"), io.BytesIO(head)
        try:
            read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
            shape, is_by_column, dtype = read(stream)
        except (ValueError, SyntaxError, TypeError, TokenError):
            raise InputError(f"{source.name}: its header is damaged; copy the file again") from None
        if dtype.kind not in "iu":
            raise InputError(f"{source.name}: it holds {quote(str(dtype))} values, not ids; save an array of integers")
        if len(shape) == 1:
            return Header(stream.tell(), dtype.str, shape[0])
        if len(shape) != 2 or is_by_column or shape[1] < 1:
            problem = f"an array of shape {shape} in this order is not rows of ids"
            raise InputError(f"{source.name}: {problem}; save one or two axes in C order")
        return Header(stream.tell(), dtype.str, shape[0] * shape[1], _even_ends(shape[1], shape[0] * shape[1]))


def _even_ends(length: int, tokens: int) -> Iterator[Any]:
    import numpy as np

    step = length * _ROWS_AT_A_TIME
    return (np.arange(start + length, min(start + step, tokens) + 1, length) for start in range(0, tokens, step))


FORMAT = Npy()
