"""Documents packed into rows: whole ones by best fit, or end to end as a causal language model takes them."""

from bisect import bisect_left, insort

import numpy as np
from numpy.typing import NDArray

from tokcli.kernels.backend import is_native, native
from tokcli.kernels.blocks import unpack
from tokcli.kernels.rows import IGNORED, Rows

NAMES = ("input_ids", "attention_mask", "labels", "position_ids", "document_ids")


def best_fit(lengths: bytes, capacity: int) -> Rows:
    """Put each sequence, longest first, into the fullest row that has room for it. None may be over the capacity.

    A row is a list of indexes in rising order, and the rows are in the order of their first ones. With lengths 2, 5, 4
    and 3 in rows of 7, the 5 opens a row, the 4 opens another, the 3 fills the 4's, and the 2 fills the 5's.
    """
    if is_native():
        return Rows(*native.best_fit(lengths, capacity))
    rows: list[list[int]] = []
    spaces: list[int] = []  # each amount of room that some row has left, in rising order
    rows_with: dict[int, list[list[int]]] = {}
    for index, length in sorted(enumerate(unpack(lengths)), key=lambda item: -item[1]):
        if (at := bisect_left(spaces, length)) == len(spaces):
            space, row = capacity, list[int]()
            rows.append(row)
        else:
            row = rows_with[space := spaces[at]].pop()
            if not rows_with[space]:
                del rows_with[space], spaces[at]
        row.append(index)
        if (space := space - length) not in rows_with:
            insort(spaces, space)
        rows_with.setdefault(space, []).append(row)
    return Rows.of(sorted(map(sorted, rows)))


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
