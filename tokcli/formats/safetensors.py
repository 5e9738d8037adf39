"""A safetensors file: the size of its header in 8 bytes, that header in JSON, and the tensors' bytes end to end.

The format's own library holds whole tensors in memory, and has no bfloat16 without PyTorch.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import orjson
from numpy.typing import NDArray

from tokcli.core.errors import InputError, quote
from tokcli.core.limits import LIMITS
from tokcli.storage import files
from tokcli.storage.input import reporting

# NumPy has no bfloat16, which is the upper half of a float32.
FLOATS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}

# A new row is an old one, or the average row moved towards several, each by its share.
Row = int | dict[int, float]

_METADATA = "__metadata__"
_LARGEST_HEADER = 100_000_000  # The format allows no more.


class Tensor(NamedTuple):
    """Where a tensor lies in its file."""

    dtype: str
    shape: list[int]
    start: int
    size: int  # in bytes


class Shard(NamedTuple):
    """One file of weights, with its tensors in the order of their bytes."""

    path: str
    metadata: dict[str, str] | None
    tensors: dict[str, Tensor]


def read_shard(path: str) -> Shard:
    """Read the header, and check that its tensors fill the file."""
    with reporting(path), files.open_binary(path) as stream:
        length = int.from_bytes(start := stream.read(8), "little")
        header, size = stream.read(length) if length <= _LARGEST_HEADER else b"", files.size(path)
    if start == b"version ":
        raise InputError(f"{path}: this is a Git LFS pointer, not the weights; run git lfs pull")
    tensors, end = {}, 8 + length
    try:
        entries = orjson.loads(header)
        metadata = entries.pop(_METADATA, None)
        for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
            dtype, shape, (first, last) = str(entry["dtype"]), list(entry["shape"]), entry["data_offsets"]
            are_counts = all(type(number) is int and number >= 0 for number in (*shape, first, last, last - first))
            fits = are_counts and (dtype not in FLOATS or last - first == math.prod(shape) * _width(dtype))
            if not fits or 8 + length + first != end:
                raise InputError(f"{path}: the tensor {quote(name)} does not fit its place; download the file again")
            tensors[name] = Tensor(dtype, shape, end, last - first)
            end += last - first
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError):
        raise InputError(f"{path}: this is no safetensors file, or a damaged one; download it again") from None
    if end != size:
        raise InputError(f"{path} has {size:,} bytes, and its header says {end:,}; download it again")
    return Shard(path, metadata, tensors)


@dataclass(frozen=True)
class Rewritten:
    """The bytes of a shard in which some tensors have new rows. Only one block is in memory at a time."""

    shard: Shard
    axes: Mapping[str, int]  # For each tensor that changes, this is the axis along which its rows lie.
    sources: Sequence[Row]
    typical: Sequence[int]  # These rows give the average one.

    @property
    def tensors(self) -> dict[str, Tensor]:
        """These count their places from the end of the header."""
        tensors, end = {}, 0
        for name, (dtype, shape, _, size) in self.shard.tensors.items():
            if (axis := self.axes.get(name)) is not None:
                shape = [*shape[:axis], len(self.sources), *shape[axis + 1 :]]
                size = math.prod(shape) * _width(dtype)
            tensors[name] = Tensor(dtype, shape, end, size)
            end += size
        return tensors

    @property
    def size(self) -> int:
        return sum(tensor.size for tensor in self.tensors.values())

    def __iter__(self) -> Iterator[bytes]:
        path = self.shard.path
        if read_shard(path) != self.shard:
            raise InputError(f"{path} has changed since this run began; run it again")
        entries: dict[str, Any] = {} if self.shard.metadata is None else {_METADATA: self.shard.metadata}
        for name, (dtype, shape, start, size) in self.tensors.items():
            entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, start + size]}
        header = orjson.dumps(entries)
        header += b" " * (-len(header) % 8)  # The tensors stay aligned, so that a reader can map them.
        yield len(header).to_bytes(8, "little") + header
        with reporting(path), files.open_binary(path) as stream:
            for name, tensor in self.shard.tensors.items():
                if name in self.axes:
                    yield from self._new_rows(tensor, self.axes[name])
                    continue
                stream.seek(tensor.start)
                for done in range(0, tensor.size, LIMITS.weights_block):
                    size = min(LIMITS.weights_block, tensor.size - done)
                    if len(block := stream.read(size)) < size:
                        raise InputError(f"{path} was cut short while it was read; run this again")
                    yield block

    def _new_rows(self, tensor: Tensor, axis: int) -> Iterator[bytes]:
        """Only along the first axis do rows lie one after another. Tensors with another are biases, and small."""
        row_size = max(tensor.size // tensor.shape[axis], 1)
        step = len(self.sources) if axis else max(LIMITS.weights_block // row_size, 1)
        average = _widened(self._mapped(tensor, axis)[list(self.typical)]).mean(0, keepdims=True)
        for first in range(0, len(self.sources), step):
            old, sources = self._mapped(tensor, axis), self.sources[first : first + step]
            new = old[[row if isinstance(row, int) else 0 for row in sources]]
            for at, row in enumerate(sources):
                if not isinstance(row, int):
                    moves = ((_widened(old[id_ : id_ + 1]) - average) * share for id_, share in row.items())
                    new[at : at + 1] = _rounded(sum(moves, average), tensor.dtype)
            yield np.moveaxis(new, 0, axis).tobytes()

    def _mapped(self, tensor: Tensor, axis: int) -> NDArray[Any]:
        """Each block maps the file anew, which gives back the pages that the last one has touched."""
        values = np.frombuffer(
            files.mapped(self.shard.path), FLOATS[tensor.dtype], math.prod(tensor.shape), tensor.start
        )
        return np.moveaxis(values.reshape(tensor.shape), axis, 0)


def _width(dtype: str) -> int:
    return np.dtype(FLOATS[dtype]).itemsize


def _widened(rows: NDArray[Any]) -> NDArray[np.float64]:
    return (rows if rows.dtype.kind == "f" else (rows.astype(np.uint32) << 16).view(np.float32)).astype(np.float64)


def _rounded(values: NDArray[np.float64], dtype: str) -> NDArray[Any]:
    """A bfloat16 is rounded to the nearest, and a tie to the even one, as PyTorch does it."""
    if dtype != "BF16":
        return values
    bits = values.astype(np.float32).view(np.uint32)
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
