"""One worker's share of the examples, in the order of one epoch, from any place in it."""

import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from tokcli.corpus.batch import Batch, Repairs, Task
from tokcli.corpus.framing import FindBoundary
from tokcli.kernels.blocks import Documents
from tokcli.models.dropout import mix

# One file, or one pair of files.
Reader = Callable[[FindBoundary], Iterator[Task]]

_GROUP_BYTES = 1 << 19


class FeedPosition(NamedTuple):
    """A *unit* is an example, or a part of a long one. A *window* is a run of units that is shuffled together."""

    file: int = 0  # where the window starts: in the epoch's order of files,
    unit: int = 0  # after so many units of that file,
    number: int = 0  # and after so many examples in all, every worker's counted
    taken: int = 0  # how many of the window's units have been used


class Group(NamedTuple):
    """Units that are encoded together."""

    documents: Documents
    origins: list[tuple[str, int]]  # each unit's file with its word for a line, and that line
    start: FeedPosition
    repairs: Repairs


class RankShare(NamedTuple):
    """Of each `of` examples in a row, one. Which one varies, or blank lines in turn would all fall to one rank."""

    number: int
    of: int

    def pick(self, run: int, salt: int) -> int:
        return run * self.of + (self.number + mix(mix(run) + salt)) % self.of if self.of > 1 else run


class _Window:
    def __init__(self, start: FeedPosition) -> None:
        self.start = start
        self.units: list[tuple[bytes, ...]] = []
        self.origins: list[tuple[str, int]] = []


class Feed:
    def __init__(
        self,
        readers: Sequence[Reader],
        documents_each: int,
        shuffle: int,
        seed: int,
        epoch: int,
        rank: RankShare,
        worker: RankShare,
    ) -> None:
        self._readers, self._seed = list(readers), f"{seed} {epoch}"
        if shuffle:  # ranks have to agree on the order of the files, even if each has a seed of its own
            random.Random(self._seed if rank.of == 1 else epoch).shuffle(self._readers)
        self._each, self._shuffle, self._rank, self._worker = documents_each, shuffle, rank, worker
        self._repairs: Repairs = Counter()

    def groups(self, start: FeedPosition, find_boundary: FindBoundary) -> Iterator[Group]:
        """Going on from `start` reads that place's file up to there, and encodes none of it."""
        taken = start.taken
        for window, part in self._windows(start, find_boundary):
            order = list(range(len(window.units)))
            if self._shuffle:
                random.Random(f"{self._seed} {window.start.number}").shuffle(order)
            for run in self._runs(window, order, taken):
                documents = Documents.of([text for index in run for text in window.units[index]])
                if part:
                    documents = documents._replace(resumes=part.resumes, continues=part.continues)
                origins = [window.origins[index] for index in run]
                yield Group(documents, origins, window.start._replace(taken=taken), self._take_repairs())
                taken += len(run)
            taken = 0
        if self._repairs:
            yield Group(Documents.of([]), [], start, self._take_repairs())

    def _take_repairs(self) -> Repairs:
        repairs, self._repairs = self._repairs, Counter()
        return repairs

    def _runs(self, window: _Window, order: list[int], taken: int) -> Iterator[list[int]]:
        run, size = [], 0
        for index in islice(order, taken, None):
            run.append(index)
            if (size := size + len(window.units[index][0]) + 8) >= _GROUP_BYTES:
                yield run
                run, size = [], 0
        if run:
            yield run

    def _windows(self, start: FeedPosition, find_boundary: FindBoundary) -> Iterator[tuple[_Window, Documents | None]]:
        """Unshuffled, a window is one block. A part of a long document is always a window by itself."""
        window = None
        for place, batch, skipped in self._batches(start, find_boundary):
            documents, each = batch.documents, self._each
            mine = self._mine(place.number, skipped, documents.size // each)
            if not mine:
                continue
            is_part = documents.resumes or documents.continues
            if window and is_part:
                yield window, None
                window = None
            texts, name = list(documents.texts()), f"{batch.name}: {batch.line_noun}"
            done = 0
            while done < len(mine):
                offset = mine[done] - skipped
                window = window or _Window(FeedPosition(place.file, place.unit + offset, place.number + offset))
                taken = mine[done : done + self._shuffle - len(window.units)] if self._shuffle else mine
                window.units += [tuple(texts[at * each : (at + 1) * each]) for at in taken]
                window.origins += [(name, batch.lines[at * each]) for at in taken]
                done += len(taken)
                if is_part or len(window.units) >= self._shuffle:
                    yield window, documents if is_part else None
                    window = None
        if window:
            yield window, None

    def _mine(self, number: int, start: int, end: int) -> Sequence[int]:
        """Among a block's units from `start` to `end`, the first of which is the example with this number."""
        size = self._rank.of * self._worker.of
        if size == 1:
            return range(start, end)
        runs = range(number // size, (number + end - start) // size + 1)
        picked = (self._rank.pick(self._worker.pick(run, 1), 0) - number + start for run in runs)
        return [at for at in picked if start <= at < end]

    def _batches(self, start: FeedPosition, find_boundary: FindBoundary) -> Iterator[tuple[FeedPosition, Batch, int]]:
        """Each with the place of its first unit from `start` on, and how many of its units come before that."""
        number = start.number
        for file in range(start.file, len(self._readers)):
            unit, wanted = 0, start.unit if file == start.file else 0
            for task in self._readers[file](find_boundary):
                batch = task()
                count = batch.documents.size // self._each
                skipped = min(max(wanted - unit, 0), count)
                if (
                    unit >= wanted and self._rank.number == self._worker.number == 0
                ):  # every worker reads it all, and one reports
                    self._repairs += batch.repairs
                if skipped < count:
                    yield FeedPosition(file, unit + skipped, number), batch, skipped
                    number += count - skipped - batch.documents.continues
                unit += count


class LiveFeed:
    """Groups from a source that cannot be read again. A loop that starts afresh gets the rest of the latest one."""

    def __init__(self, groups: Iterator[Group], documents_each: int) -> None:
        self._groups, self._each = groups, documents_each
        self._latest: Group | None = None

    def groups(self, start: FeedPosition) -> Iterator[Group]:
        latest = self._latest
        if (
            latest
            and latest.start[:3] == start[:3]
            and 0 <= (used := start.taken - latest.start.taken) < len(latest.origins)
        ):
            rest = Documents.of(list(latest.documents.texts())[used * self._each :]) if used else latest.documents
            self._latest = Group(rest, latest.origins[used:], start, Counter())
            yield self._latest
        for group in self._groups:
            self._latest = group
            yield group
