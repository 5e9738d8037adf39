"""Rows of ids to the arrays that a model takes."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokcli.kernels.blocks import pack
from tokcli.kernels.packing import NAMES, pack_documents
from tokcli.kernels.rows import IGNORED, Rows, RowTemplate
from tokcli.kernels.windows import Admission, Values, new_windows, patterns_of
from tokcli.rows.fit import NO_LABEL

Ids = NDArray[np.int32]
Arrays = dict[str, NDArray[np.int64]]

_OWN_IDS, _ONES = patterns_of(RowTemplate([], [])), patterns_of(RowTemplate([], []), text=1)


class Padding(NamedTuple):
    """How the rows of a batch are padded to one length."""

    id: int
    multiple: int = 1
    side: str = "right"

    def apply(self, rows: Sequence[Ids], filler: int | None = None) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the rows, and their attention mask."""
        ids = Rows(b"".join(row.data for row in rows), pack(accumulate(map(len, rows))))
        windows = new_windows(ids, b"", _OWN_IDS, None, Admission())
        windows.pad(width := windows.longest + -windows.longest % self.multiple, self.side == "left")
        columns = [Values(_OWN_IDS, ids.ids, pad=self.id if filler is None else filler), Values(_ONES)]
        padded, mask = (np.frombuffer(windows.gather([one]), np.int64).reshape(len(rows), width) for one in columns)
        return padded, mask


def padded(rows: Sequence[Ids], labels: Sequence[Ids], padding: Padding) -> Arrays:
    ids, mask = padding.apply(rows)
    arrays = {"input_ids": ids, "attention_mask": mask}
    return arrays | {"labels": padding.apply(labels, NO_LABEL)[0]} if labels else arrays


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
        "labels": target_padding.apply([target[1:] for target in targets], NO_LABEL)[0],
    }


def packed(ids: bytes, is_first: bytes, length: int, pad_id: int) -> Arrays:
    return dict(zip(NAMES, pack_documents(ids, is_first, length, pad_id), strict=True))


def packed_whole(rows: Sequence[Sequence[tuple[Ids, Ids | None]]], length: int, pad_id: int) -> Arrays:
    """Each row has whole documents, with their labels if they have any. The arrays are those of `packed`."""
    sizes = np.array([len(ids) for row in rows for ids, _ in row])
    mask = np.arange(length) < np.array([sum(len(ids) for ids, _ in row) for row in rows])[:, None]
    positions = np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    labels = np.concatenate([ids if labels is None else labels for row in rows for ids, labels in row])
    columns = {
        "input_ids": (np.concatenate([ids for row in rows for ids, _ in row]), pad_id),
        "attention_mask": (1, 0),
        "labels": (np.where(positions, labels, IGNORED), IGNORED),
        "position_ids": (positions, 0),
        "document_ids": (np.repeat([number for row in rows for number in range(1, len(row) + 1)], sizes), 0),
    }
    arrays = {name: np.full(mask.shape, filler, np.int64) for name, (_, filler) in columns.items()}
    for name, (values, _) in columns.items():
        arrays[name][mask] = values
    return arrays
