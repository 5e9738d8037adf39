"""What stands before the ids in NumPy's .npy and in llm.c's shards."""

import io
import struct
from importlib import import_module
from typing import NamedTuple

from tokcli.errors import InputError, OutputError, quote

NPY_MAGIC = b"\x93NUMPY"
LLMC_HEADER_SIZE = 1024
MAX_HEADER_SIZE = 1 << 14

_NPY_HEADER_SIZE = 128
_LLMC_MAX_TOKENS = (1 << 31) - 1
# The magic number and the version for each width: GPT-2's variant, and Llama 3's.
_LLMC_STARTS = {2: struct.pack("<2i", 20240520, 1), 4: struct.pack("<2i", 20240801, 7)}


class Header(NamedTuple):
    """What the header of a binary file says about the ids after it."""

    size: int
    dtype: str  # in NumPy's spelling, such as "<u2"
    tokens: int
    row_length: int | None = None  # of a two-dimensional array


def header(format_: str, tokens: int, width: int) -> bytes:
    """Return the header. Its size does not depend on `tokens`, so it can be written last."""
    if format_ == "npy":
        fields = f"{{'descr': '<u{width}', 'fortran_order': False, 'shape': ({tokens},), }}"
        start = NPY_MAGIC + struct.pack("<2BH", 1, 0, _NPY_HEADER_SIZE - 10)
        return (start + fields.encode()).ljust(_NPY_HEADER_SIZE - 1) + b"\n"
    if format_ == "llmc":
        check_capacity(format_, tokens)
        return (_LLMC_STARTS[width] + struct.pack("<i", tokens)).ljust(LLMC_HEADER_SIZE, b"\0")
    return b""


def check_capacity(format_: str, tokens: int) -> None:
    if format_ == "llmc" and tokens > _LLMC_MAX_TOKENS:
        raise OutputError(f"an llm.c shard holds at most {_LLMC_MAX_TOKENS:,} tokens; add --shard-tokens 100000000")


def format_by_header(head: bytes) -> str | None:
    if head.startswith(NPY_MAGIC):
        return "npy"
    return "llmc" if head[:8] in _LLMC_STARTS.values() and not any(head[12:LLMC_HEADER_SIZE]) else None


def read_header(format_: str, head: bytes) -> Header:
    if format_by_header(head) != format_:
        raise InputError(f"it does not start with the header of {format_}; check --format")
    return _read_npy(head) if format_ == "npy" else _read_llmc(head)


def _read_llmc(head: bytes) -> Header:
    if len(head) < LLMC_HEADER_SIZE:
        raise InputError("it ends inside its header; copy the file again")
    width = next(width for width, start in _LLMC_STARTS.items() if head.startswith(start))
    return Header(LLMC_HEADER_SIZE, f"<u{width}", struct.unpack_from("<I", head, 8)[0])


def _read_npy(head: bytes) -> Header:
    from tokenize import TokenError

    npy = import_module("numpy.lib.format")
    stream = io.BytesIO(head)
    try:
        read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, is_by_column, dtype = read(stream)
    except (ValueError, SyntaxError, TypeError, TokenError):
        raise InputError("its header is damaged; copy the file again") from None
    if dtype.kind not in "iu":
        raise InputError(f"it holds {quote(str(dtype))} values, not ids; save an array of integers")
    if len(shape) == 1:
        return Header(stream.tell(), dtype.str, shape[0])
    if len(shape) != 2 or is_by_column or shape[1] < 1:
        raise InputError(f"an array of shape {shape} in this order is not rows of ids; save one or two axes in C order")
    return Header(stream.tell(), dtype.str, shape[0] * shape[1], shape[1])
