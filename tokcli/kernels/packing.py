"""Documents packed end to end into rows, as a causal language model takes them."""

import numpy as np
from numpy.typing import NDArray

from tokcli.kernels.backend import is_native, native
from tokcli.kernels.rows import IGNORED

NAMES = ("input_ids", "attention_mask", "labels", "position_ids", "document_ids")


def pack_documents(ids: bytes, is_first: bytes, length: int, pad_id: int) -> NDArray[np.int64]:
    """Return an array of rows for each of NAMES. `is_first` has a byte for each id, which is set where a document
    starts.
    """
    count, size = len(is_first), len(is_first) + -len(is_first) % length
    if is_native():
        return np.frombuffer(native.pack_documents(ids, is_first, length, pad_id), np.int64).reshape(5, -1, length)
    arrays = np.zeros((5, size), np.int64)
    inputs, mask, labels, positions, documents = arrays
    inputs[:count], inputs[count:], mask[:count] = np.frombuffer(ids, np.uint32), pad_id, 1
    starts = np.frombuffer(is_first.ljust(size, b"\0"), np.bool_).copy()
    labels[:] = np.where(starts | (mask == 0), IGNORED, inputs)  # nothing before a document can predict its start
    starts[::length] = True
    positions[:] = (np.arange(size) - np.maximum.accumulate(np.arange(size) * starts)) * mask
    documents[:] = starts.reshape(-1, length).cumsum(axis=1).ravel() * mask
    return arrays.reshape(5, -1, length)
