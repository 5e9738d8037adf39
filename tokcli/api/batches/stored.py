"""The order of stored data, in which any row is found by arithmetic.

Each source's rows are permuted by a cipher, so a full shuffle needs no table. The sources are spread evenly over the
epoch by halving: of the first n rows of some sources, the first half of them gets its share, rounded.
"""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import accumulate
from typing import Any

import numpy as np

from tokcli.api.batches import arrays as collate
from tokcli.api.batches.arrays import Arrays
from tokcli.api.batches.cursor import Position, Step
from tokcli.api.batches.feed import FeedPosition, Group
from tokcli.api.batches.kinds import BatchKind, CausalKind, RowKind
from tokcli.core.limits import LIMITS
from tokcli.corpus.losses import Losses
from tokcli.corpus.ranges import overlaps
from tokcli.dataset.reader import Dataset
from tokcli.dataset.shards import Array, Marks, ShardReader
from tokcli.engine.kernels.blocks import Documents
from tokcli.engine.models.bpe import mix
from tokcli.rows.tasks import ColumnTask

_ROUNDS = 6  # Saved positions depend on this, so it can never change.


def permuted(index: int, size: int, key: int) -> int:
    """Return an index's place in a random order. A Feistel network is applied until its result is in range."""
    half = max((size - 1).bit_length() + 1, 2) // 2
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for round_ in range(_ROUNDS):
            left, right = right, left ^ mix(key + (right << 3) + round_) & mask
        if (index := left << half | right) < size:
            return index


class Order:
    """One epoch's order of the items of several sources, each of which is taken as often as its weight says."""

    def __init__(self, sizes: Sequence[int], weights: Sequence[float], key: int, *, shuffles: bool) -> None:
        self._sizes, self._key, self._shuffles = sizes, key, shuffles
        self._counts = [max(round(size * weight), min(size, 1)) for size, weight in zip(sizes, weights, strict=True)]
        self._starts = list(accumulate(self._counts, initial=0))
        self.size = self._starts[-1]

    def runs(self, first: int, stop: int) -> list[tuple[int, int, int]]:
        """Return some of the order as runs of items: each one's source, its first item, and the one after its last."""
        if self._counts == self._sizes and len(self._sizes) == 1 and not self._shuffles:
            return [(0, first, stop)]
        return [(source, item, item + 1) for source, item in map(self.item, range(first, stop))]

    def item(self, index: int) -> tuple[int, int]:
        starts, low, high = self._starts, 0, len(self._sizes)
        while high - low > 1:
            middle = (low + high) // 2
            share, total = starts[middle] - starts[low], starts[high] - starts[low]
            before, after = (index * share + total // 2) // total, ((index + 1) * share + total // 2) // total
            index, low, high = (before, low, middle) if after > before else (index - before, middle, high)
        size = self._sizes[low]
        repeat, index = divmod(index, size)
        key = mix(mix(self._key + low) + repeat)
        if self._shuffles:
            return low, permuted(index, size, key)
        # A last, partial repeat is spread over the whole source.
        return low, (index * size + key % size) // min(self._counts[low] - repeat * size, size)


class StoredDocuments:
    """The documents of some datasets, with what was put around each taken off again."""

    def __init__(self, datasets: Sequence[Dataset], holds: str, origin: str | None) -> None:
        self.datasets, self._holds = datasets, holds
        self._chosen = [one.documents_from(origin) for one in datasets] if origin else []

    def sizes(self) -> list[int]:
        return list(map(len, self._chosen)) or [dataset.documents for dataset in self.datasets]

    def ends_short(self, order: Order) -> bool:
        return False

    def groups(self, order: Order, start: FeedPosition) -> Iterator[Group]:
        first = start.number + start.taken
        while first < order.size:
            yield (group := self._group(order, range(first, order.size), LIMITS.counted_block))
            first += len(group.lines)

    def arrays(self, order: Order, kind: BatchKind, task: ColumnTask, losses: Losses, rows: range) -> Arrays:
        assert isinstance(kind, RowKind)
        table = task.new_encoder()(self._group(order, rows, 1 << 62).block(task.documents_each))
        losses.update(table.totals.losses)
        return kind.arrays(table, task)

    def origins(self, source: int, item: int) -> list[dict[str, Any]]:
        return [self.datasets[source].origin(self._document(source, item))]

    def _document(self, source: int, item: int) -> int:
        return int(self._chosen[source][item]) if self._chosen else item

    def _group(self, order: Order, rows: range, most_bytes: int) -> Group:
        texts, lines, size = list[bytes](), [], 0
        for source, item in map(order.item, rows):
            document = self._document(source, item)
            at, number = (dataset := self.datasets[source]).shard_of(document)
            shard, ids = dataset.shards[at], dataset.ids_of(document)
            if self._holds == "chat":
                texts.append(ids + shard.labels(number))
            else:
                texts.append(shard.marks.stripped(ids))
            if self._holds == "pairs":
                texts.append(Marks.of(shard.file.settings["target"]).stripped(shard.labels(number)))
            lines.append(((shard.name, "document"), number + 1))
            if (size := size + len(ids) + 256) >= most_bytes:
                break
        return Group(Documents.of(texts), lines, FeedPosition(number=rows.start), Losses())


class StoredRows:
    """The tokens of some datasets as they lie, cut into rows. A format that knows where documents end may add EOS."""

    def __init__(self, datasets: Sequence[Dataset], length: int, eos: int | None) -> None:
        self.datasets, self.length, self._eos = datasets, length, eos
        self._ends = cache(lambda shard: shard.edges(0)[1:] + np.arange(1, len(shard.edges(0))))
        shards = [dataset.shards for dataset in datasets]
        self._lacking = {shard for some in shards for shard in some if eos is not None and _lacks_ends(shard)}
        sizes = (
            [shard.tokens + (shard.documents if shard in self._lacking else 0) for shard in some] for some in shards
        )
        self._starts = [list(accumulate(some, initial=0)) for some in sizes]

    @classmethod
    def of(cls, datasets: Sequence[Dataset], kind: CausalKind, task: ColumnTask) -> "StoredRows | None":
        """There are none if tokens have to be taken out of each document, or put before it."""
        for shard in (shard for dataset in datasets for shard in dataset.shards):
            if kind.bos or not (kind.eos and kind.add_special_tokens):
                if shard.marks[:2] != (task.template.head, task.template.tail):
                    return None
            elif shard.file.listing and shard.marks.row and not shard.file.format.holds_columns:
                return None
        return cls(datasets, kind.length, task.pipeline.role_id("eos") if kind.eos else None)

    def sizes(self) -> list[int]:
        return [-(-starts[-1] // self.length) for starts in self._starts]

    def ends_short(self, order: Order) -> bool:
        source, row = order.item(order.size - 1)
        return (row + 1) * self.length > self._starts[source][-1]

    def arrays(self, order: Order, kind: BatchKind, task: ColumnTask, losses: Losses, rows: range) -> Arrays:
        runs, length = order.runs(rows.start, rows.stop), self.length
        found = [self._marked(*piece) for run in runs for piece in self._pieces(*run)]
        ids = b"".join(ids.astype(np.uint32).data for ids, _ in found)
        is_first, sizes = b"".join(opens.data for _, opens in found), None
        if len(is_first) < len(rows) * length and len(runs) > 1:  # A source's last row is among them.
            sizes = np.array([min(self._starts[source][-1] - row * length, length) for source, row, _ in runs])
        return kind.kept_apart(collate.joined(ids, is_first, length, kind.padding_id(task), sizes))

    def origins(self, source: int, row: int) -> list[dict[str, Any]]:
        dataset, documents = self.datasets[source], dict[int, None]()
        for at, start, stop in overlaps(self._starts[source], row * self.length, (row + 1) * self.length):
            shard = dataset.shards[at]
            find = (
                partial(self._ends(shard).searchsorted, side="right") if shard in self._lacking else shard.document_at
            )
            numbers = (
                n for n in range(find(start), find(stop - 1) + 1) if shard in self._lacking or np.ptp(shard.span(n))
            )
            documents |= dict.fromkeys(dataset.document_starts[at] + number - shard.resumes for number in numbers)
        return list(map(dataset.origin, documents))

    def _pieces(self, source: int, first: int, stop: int) -> Iterator[tuple[ShardReader, int, int]]:
        for at, start, end in overlaps(self._starts[source], first * self.length, stop * self.length):
            yield self.datasets[source].shards[at], start, end

    def _marked(self, shard: ShardReader, start: int, stop: int) -> tuple[Array, Array]:
        if shard not in self._lacking:
            return shard.marked(start, stop)
        first, last = (ends := self._ends(shard)).searchsorted([start, stop], "right").tolist()
        ids, places = shard.ids(start - first, stop - last), shard.edges(0)[first + 1 : last + 1] - (start - first)
        opens = np.zeros(stop - start + 1, np.bool_)
        opens[0], opens[ends[first:last] - start] = start == (ends[first - 1] if first else 0), True
        return np.insert(ids.astype(np.uint32), places, self._eos or 0), opens[:-1]


def _lacks_ends(shard: ShardReader) -> bool:
    return not (shard.file.format.is_flat or shard.marks.tail or "chat" in shard.file.settings)


def steps(
    rows: StoredRows | StoredDocuments,
    order: Order,
    kind: BatchKind,
    task: ColumnTask,
    losses: Losses,
    start: Position,
    ranks: int,
) -> Iterator[Step]:
    def arrays(first: int, own: Sequence[int]) -> Arrays:
        return rows.arrays(order, kind, task, losses, range(first + own[0], first + own[-1] + 1))

    size = ranks * (kind.batch_size or 1)
    for first in range(start.place.number + start.place.taken, order.size, size):
        stop = min(first + size, order.size)
        is_full = stop - first == size and not (stop == order.size and rows.ends_short(order))
        yield Step(stop - first, partial(arrays, first), Position(FeedPosition(number=stop)), is_full)
