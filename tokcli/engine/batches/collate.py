"""Rows of ids to the arrays that a model takes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokcli.kernels.rows import IGNORED

Ids = NDArray[np.int32]
Arrays = dict[str, NDArray[np.int64]]


class Padding(NamedTuple):
    id: int
    multiple: int = 1
    side: str = "right"

    def apply(self, rows: Sequence[Ids], filler: int | None = None) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The rows, and their attention mask."""
        lengths = np.array([len(row) for row in rows])
        width = int(lengths.max() + -lengths.max() % self.multiple)
        mask = np.arange(width) < lengths[:, None]
        mask = mask[:, ::-1] if self.side == "left" else mask
        ids = np.full(mask.shape, self.id if filler is None else filler, np.int64)
        ids[mask] = np.concatenate(rows)
        return ids, mask.astype(np.int64, order="C")


def padded(rows: Sequence[Ids], labels: Sequence[Ids], padding: Padding) -> Arrays:
    ids, mask = padding.apply(rows)
    arrays = {"input_ids": ids, "attention_mask": mask}
    return arrays | {"labels": padding.apply(labels, IGNORED)[0]} if labels else arrays


def paired(
    sources: Sequence[Ids],
    targets: Sequence[Ids],
    source_padding: Padding,
    target_padding: Padding,
    start_id: int | None,
) -> Arrays:
    """With no `start_id`, each target starts with its BOS, which the decoder is given and need not predict."""
    if start_id is not None:
        targets = [np.concatenate(([start_id], target), dtype=np.int32) for target in targets]
    decoder_ids, decoder_mask = target_padding.apply([target[:-1] for target in targets])
    return padded(sources, (), source_padding) | {
        "decoder_input_ids": decoder_ids,
        "decoder_attention_mask": decoder_mask,
        "labels": target_padding.apply([target[1:] for target in targets], IGNORED)[0],
    }


def packed(ids: Ids, is_first: NDArray[np.bool_], length: int, pad_id: int) -> Arrays:
    """`is_first` marks each document's first token. Only the very last row can be short, and is padded."""
    count, shape = len(ids), (-(-len(ids) // length), length)
    inputs = np.full(shape[0] * length, pad_id, np.int64)
    inputs[:count] = ids
    starts = np.zeros(len(inputs), np.bool_)
    starts[:count] = is_first
    labels = np.where(starts, IGNORED, inputs)  # nothing before a document can predict its start
    starts[::length] = True
    edges = np.flatnonzero(starts)
    sizes = np.diff(edges, append=len(inputs))
    positions = np.arange(len(inputs)) - np.repeat(edges, sizes)
    numbers = np.arange(len(edges))
    documents = np.repeat(numbers + 1 - numbers[edges % length == 0][edges // length], sizes)
    mask = np.ones(len(inputs), np.int64)
    labels[count:], positions[count:], documents[count:], mask[count:] = IGNORED, 0, 0, 0
    arrays = {
        "input_ids": inputs,
        "attention_mask": mask,
        "labels": labels,
        "position_ids": positions,
        "document_ids": documents,
    }
    return {name: array.astype(np.int64, copy=False).reshape(shape) for name, array in arrays.items()}
