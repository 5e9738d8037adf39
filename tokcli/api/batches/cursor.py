"""Taking examples, or tokens, from encoded groups, and knowing at any time where that leaves off."""

from bisect import bisect_left
from collections.abc import Callable, Generator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokcli.api.batches.feed import FeedPosition, Group
from tokcli.engine.kernels.blocks import pack
from tokcli.engine.kernels.rows import IGNORED, Rows, RowTemplate
from tokcli.engine.kernels.windows import Admission, Values, new_windows, patterns_of
from tokcli.execution.task import Task
from tokcli.rows.fit import NO_LABEL
from tokcli.rows.packing import NAMES, pack_documents
from tokcli.rows.table import LABELS, Table
from tokcli.rows.tasks import ColumnTask

Ids = NDArray[np.int32]
Arrays = dict[str, NDArray[np.int64]]

_OWN_IDS, _ONES = patterns_of(RowTemplate([], [])), patterns_of(RowTemplate([], []), text=1)

NO_IDS: Ids = np.zeros(0, np.int32)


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


class EncodedGroup(NamedTuple):
    """The rows of one group of examples, with the place where the group starts."""

    start: FeedPosition
    table: Table


class GroupTask(Task[EncodedGroup]):
    """Encodes the groups of a feed with a column task."""

    def __init__(self, columns: ColumnTask) -> None:
        self._columns, self.holds_gil = columns, columns.holds_gil
        self.threads_that_gain = columns.threads_that_gain

    def new_worker(self) -> Callable[[Group], EncodedGroup]:
        encode, each = self._columns.new_encoder(), self._columns.documents_each
        return lambda group: EncodedGroup(group.start, encode(group.block(each)))


class Position(NamedTuple):
    """How far one worker has got in an epoch, exactly enough to go on from there."""

    place: FeedPosition = FeedPosition()
    # The unused ids of a document that has been begun. They are kept, since the tokenizer may change.
    rest: Ids = NO_IDS
    pieces: int = 0  # So many rows of the next document, which is split, have been used.
    # Where rows are regrouped, the place is that of a pool of them, and `rest` has those left from the pool before.
    batches: int = 0  # So many of the pool's batches have been used.


class Cursor:
    """Hands out rows or tokens from encoded groups, and keeps track of its position."""

    def __init__(self, groups: Generator[EncodedGroup, None, None], start: Position) -> None:
        self._groups = groups
        self._place = start.place
        self._kept: list[int] | None = None
        self._ids, self._ends = start.rest, np.zeros(0, np.int64)
        self._labels, self._label_ends = NO_IDS, self._ends
        self._starts, self._is_first = list[int](), np.zeros(len(start.rest), np.bool_)
        self._row = self._token = 0
        self._skipped = start.pieces

    def close(self) -> None:
        self._groups.close()

    @property
    def position(self) -> Position:
        used, pieces = self._row, self._skipped
        if self._kept is not None and self._row:
            used = self._kept[self._row - 1] + 1
            if self._kept[self._row : self._row + 1] == [used - 1]:
                used, pieces = used - 1, self._row - bisect_left(self._kept, used - 1)
        end = self._ends[self._row - 1] if self._row else 0 if len(self._ends) else len(self._ids)
        return Position(self._place._replace(taken=self._place.taken + used), self._ids[self._token : end], pieces)

    def take_rows(self, count: int) -> tuple[list[Ids], list[Ids]]:
        """So many examples, or all that are left, and their labels if they have any."""
        rows: list[Ids] = []
        labels: list[Ids] = []
        while len(rows) < count and (self._row < len(self._ends) or self._advance()):
            stop = min(self._row + count - len(rows), len(self._ends))
            rows += _slices(self._ids, self._ends, self._row, stop)
            labels += _slices(self._labels, self._label_ends, self._row, stop)
            self._row, self._token = stop, int(self._ends[stop - 1])
        return rows, labels

    def take_tokens(self, count: int) -> tuple[bytes, bytes]:
        """So many, or all that are left, and which of them start a document."""
        ids, flags = [], []
        while count and (self._token < len(self._ids) or self._advance()):
            stop = min(self._token + count, len(self._ids))
            ids.append(self._ids[self._token : stop].data)
            flags.append(self._is_first[self._token : stop].data)
            count, self._token = count - (stop - self._token), stop
            self._row = bisect_left(self._starts, stop, self._row)
        return b"".join(ids), b"".join(flags)

    def _advance(self) -> bool:
        for start, table in self._groups:
            if not table.size:
                continue
            self._place, self._kept, self._row, self._token = start, table.documents, 0, 0
            self._ids, self._ends = _arrays(table.rows())
            self._labels, self._label_ends = _arrays(table.rows(LABELS))
            self._starts = [0, *self._ends[:-1].tolist()]
            self._is_first = np.zeros(len(self._ids) + 1, np.bool_)
            self._is_first[self._starts] = not table.resumes
            if self._skipped:  # A tokenizer that was swapped in may give the document fewer pieces.
                self._row, self._skipped = min(self._skipped, (self._kept or []).count(0)), 0
                self._token = int(self._ends[self._row - 1]) if self._row else 0
                if self._row == len(self._ends):
                    continue
            return True
        return False


def _arrays(rows: Rows) -> tuple[Ids, NDArray[np.int64]]:
    return np.frombuffer(rows.ids, np.int32), np.frombuffer(rows.ends, np.uint32).astype(np.int64)


def _slices(ids: Ids, ends: NDArray[np.int64], first: int, stop: int) -> list[Ids]:
    edges = ends[max(first - 1, 0) : stop].tolist()
    edges = edges if first else [0, *edges]
    return [ids[start:end] for start, end in pairwise(edges)]
