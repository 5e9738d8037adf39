"""From the rows of one batch to its arrays."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokcli.engine.kernels.rows import IGNORED, Rows, RowTemplate, lengths_of
from tokcli.engine.kernels.windows import Admission, Values, new_windows, patterns_of
from tokcli.rows.fit import NO_LABEL
from tokcli.rows.packing import NAMES, pack_documents
from tokcli.rows.table import IDS, LABELS, LENGTHS, MASK, Table

Arrays = dict[str, NDArray[Any]]

_OWN_IDS, _ONES = patterns_of(RowTemplate([], [])), patterns_of(RowTemplate([], []), text=1)


class Padding(NamedTuple):
    """How the rows of a batch are padded to one length."""

    id: int
    multiple: int = 1
    side: str = "right"

    def apply(self, rows: Rows, filler: int | None = None) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the rows, and their attention mask."""
        windows, count = new_windows(rows, b"", _OWN_IDS, None, Admission()), len(rows.ends) // 4
        windows.pad(width := windows.longest + -windows.longest % self.multiple, self.side == "left")
        columns = [Values(_OWN_IDS, rows.ids, pad=self.id if filler is None else filler), Values(_ONES)]
        padded, mask = (np.frombuffer(windows.gather([one]), np.int64).reshape(count, width) for one in columns)
        return padded, mask


def padded(table: Table, padding: Padding) -> Arrays:
    arrays = dict(zip((IDS, MASK), padding.apply(table.rows()), strict=True))
    return arrays | {LABELS: padding.apply(table.rows(LABELS), NO_LABEL)[0]} if LABELS in table.columns else arrays


def paired(table: Table, source_padding: Padding, target_padding: Padding, start_id: int | None) -> Arrays:
    """With no `start_id`, each target starts with its BOS, which the decoder is given and need not predict."""
    ids, ends = (np.frombuffer(data, np.uint32) for data in table.rows(LABELS))
    starts = ends - lengths_of(ends.tobytes())
    if start_id is None:
        inputs, labels = np.delete(ids, ends - 1), np.delete(ids, starts)
        ends = ends - np.arange(1, len(ends) + 1, dtype=np.uint32)
    else:
        inputs, labels = np.roll(ids, 1), ids
        inputs[starts] = start_id
    decoder_ids, decoder_mask = target_padding.apply(Rows(inputs.tobytes(), ends.tobytes()))
    return dict(zip((IDS, MASK), source_padding.apply(table.rows()), strict=True)) | {
        "decoder_input_ids": decoder_ids,
        "decoder_attention_mask": decoder_mask,
        LABELS: target_padding.apply(Rows(labels.tobytes(), ends.tobytes()), NO_LABEL)[0],
    }


def joined(ids: bytes, is_first: bytes, length: int, pad_id: int, sizes: NDArray[Any] | None = None) -> Arrays:
    """Cut documents that run on into rows. Only the last row is short, unless the rows have these `sizes`."""
    if sizes is None:
        return dict(zip(NAMES, pack_documents(ids, is_first, length, pad_id), strict=True))
    mask = np.arange(length) < sizes[:, None]
    all_ids, opens = np.full(mask.shape, pad_id, np.uint32), np.ones(mask.shape, np.bool_)
    all_ids[mask], opens[mask] = np.frombuffer(ids, np.uint32), np.frombuffer(is_first, np.bool_)
    arrays = joined(all_ids.tobytes(), opens.tobytes(), length, pad_id)
    arrays[MASK] *= mask
    arrays["document_ids"] *= mask
    return arrays


def packed(table: Table, length: int, pad_id: int) -> Arrays:
    """Each row has whole documents, with their labels if they have any."""
    lengths, is_first = np.frombuffer(table.columns[LENGTHS].data, np.uint32), np.zeros(table.tokens, np.bool_)
    is_first[lengths.cumsum() - lengths] = True
    arrays = joined(table.rows().ids, is_first.tobytes(), length, pad_id, lengths_of(table.ends))
    if LABELS in table.columns:
        labels = np.frombuffer(table.columns[LABELS].data, np.int32)
        arrays[LABELS][arrays[MASK] == 1] = np.where(is_first, IGNORED, labels)
    return arrays


def kept_apart(arrays: Arrays) -> Arrays:
    """transformers parts the documents of a row by their positions, but only with no mask and no cache."""
    del arrays[MASK]
    arrays["use_cache"] = np.zeros((), np.bool_)
    return arrays


def blank(arrays: Arrays, pad_id: int) -> Arrays:
    """Return arrays of this shape that are all padding, for a rank that has no row left in the last step."""
    fillers = {IDS: pad_id, LABELS: IGNORED}
    return {name: np.full_like(array, fillers.get(name, 0)) for name, array in arrays.items()}
