"""The examples of a text in the order of one epoch, from any place in it.

A text file that is one document, and much of the input, comes in parts that are shuffled and shared out as documents
are. Only the first part gets a BOS and only the last an EOS, so the parts together are the file's own ids.
"""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby, islice
from operator import attrgetter, itemgetter
from typing import NamedTuple

from tokcli.corpus.blocks import Block, Origin, ParsedBlock
from tokcli.corpus.framing import FindBoundary
from tokcli.corpus.losses import Losses
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.reader import Reader
from tokcli.corpus.sources import Source
from tokcli.engine.kernels.blocks import Documents
from tokcli.engine.models.bpe import mix
from tokcli.jobs.encode.summary import outsized

# A part's place is all that travels with its text, so its noun says whether it resumes and continues a document.
PART_NOUNS = {
    "the first part, from line": (False, True),
    "the part from line": (True, True),
    "the last part, from line": (True, False),
}
# Saved positions depend on these, so they can never change.
_BYTES_PER_CELL, _USUAL_SIZE, _FEWEST_PARTS = 8, 1 << 14, 1024

# It reads one file, or one pair of files.
ReadFile = Callable[[FindBoundary], Iterable[Block]]
# A unit's file with its word for a line, and that line.
_Line = tuple[tuple[str, str], int]

_GROUP_BYTES = 1 << 19


def part_sizes(
    sources: list[Source], options: ReadOptions, length: int, world_size: int, *, is_weighted: bool
) -> dict[str, int]:
    """Return the size of a part for each file that needs parts. One fills two rows or more."""
    groups = [list(run) for _, run in groupby(sources, attrgetter("input"))] if is_weighted else [sources]
    return {
        source.name: max(_BYTES_PER_CELL * length, min((source.size or 0) // (_FEWEST_PARTS * world_size), _USUAL_SIZE))
        for group in groups
        for source in outsized(group, options, 1 / (4 * world_size))
    }


def read_parts(source: Source, options: ReadOptions, find_boundary: FindBoundary) -> Iterator[ParsedBlock]:
    def find_end(data: bytes) -> int:
        return find_boundary(data) or max(data.rfind(b" "), 0)

    nouns = {flags: noun for noun, flags in PART_NOUNS.items()}
    for block in (unparsed.parse() for unparsed in Reader(options, find_end).blocks(source)):
        documents = block.documents
        if noun := nouns.get((documents.resumes, documents.continues)):
            origins = [origin._replace(noun=noun) for origin in block.origins]
            block = block._replace(documents=documents._replace(resumes=False, continues=False), origins=origins)
        yield block


class FeedPosition(NamedTuple):
    """A *unit* is an example, or a part of a long one. A *window* is a run of units that is shuffled together."""

    file: int = 0  # where the window starts: in the epoch's order of files,
    unit: int = 0  # after so many units of that file,
    number: int = 0  # and after so many examples in all, every worker's counted
    taken: int = 0  # how many of the window's units have been used


class Group(NamedTuple):
    """Units that are encoded together."""

    documents: Documents
    lines: list[_Line]
    start: FeedPosition
    losses: Losses

    def block(self, documents_each: int) -> ParsedBlock:
        origins, first = [], 0
        for (name, noun), run in groupby(self.lines, itemgetter(0)):
            lines = [line for _, line in run for _ in range(documents_each)]
            origins.append(Origin(name, lines, 0, first, noun))
            first += len(lines)
        number = (self.start.number + self.start.taken) * documents_each
        documents = self.documents
        if origins and (flags := PART_NOUNS.get(origins[0].noun)):
            documents = documents._replace(resumes=flags[0], continues=flags[1])
        return ParsedBlock(documents, origins, 0, self.losses, number)


class RankShare(NamedTuple):
    """Of each `of` examples in a row, one. Which one varies, or blank lines in turn would all fall to one rank."""

    number: int
    of: int

    def pick(self, run: int, salt: int) -> int:
        return run * self.of + (self.number + mix(mix(run) + salt)) % self.of if self.of > 1 else run


WHOLE = RankShare(0, 1)


class _Window:
    """A stretch of the input whose examples are gathered and shuffled together."""

    def __init__(self, start: FeedPosition) -> None:
        self.start = start
        self.units: list[tuple[bytes, ...]] = []
        self.lines: list[_Line] = []


class Feed:
    """Reads the examples of an epoch, or one worker's share of them, and yields them in groups to be encoded."""

    def __init__(
        self,
        readers: Sequence[ReadFile],
        documents_each: int,
        shuffle: int,
        seed: int,
        epoch: int,
        rank: RankShare,
        worker: RankShare,
        *,
        keeps_order: bool = False,
    ) -> None:
        """With `keeps_order`, the readers are in this epoch's order already."""
        self._readers, self._seed = list(readers), f"{seed} {epoch}"
        if shuffle and not keeps_order:  # Ranks with shares agree on this order, even if each has its own seed.
            random.Random(self._seed if rank.of == 1 else epoch).shuffle(self._readers)
        self._each, self._shuffle, self._rank, self._worker = documents_each, shuffle, rank, worker
        self._losses = Losses()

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
                lines = [window.lines[index] for index in run]
                yield Group(documents, lines, window.start._replace(taken=taken), self._take_losses())
                taken += len(run)
            # A position that another version saved may count on past this window, if its blocks were longer.
            taken -= len(window.units)
        if self._losses:
            yield Group(Documents.of([]), [], start, self._take_losses())

    def _take_losses(self) -> Losses:
        losses, self._losses = self._losses, Losses()
        return losses

    def _runs(self, window: _Window, order: list[int], taken: int) -> Iterator[list[int]]:
        run, size = list[int](), 0
        for index in islice(order, taken, None):
            is_alone = window.lines[index][0][1] in PART_NOUNS
            if is_alone and run:
                yield run
                run = []
            run.append(index)
            if (size := size + len(window.units[index][0]) + 8) >= _GROUP_BYTES or is_alone:
                yield run
                run, size = [], 0
        if run:
            yield run

    def _windows(self, start: FeedPosition, find_boundary: FindBoundary) -> Iterator[tuple[_Window, Documents | None]]:
        """Unshuffled, a window is one block. A part of a long document is always a window by itself."""
        window = None
        for place, block, skipped in self._blocks(start, find_boundary):
            documents, each = block.documents, self._each
            mine = self._mine(place.number, skipped, documents.size // each)
            if not mine:
                continue
            is_part = documents.resumes or documents.continues
            if window and is_part:
                yield window, None
                window = None
            texts, lines = list(documents.texts()), _lines_of(block)
            done = 0
            while done < len(mine):
                offset = mine[done] - skipped
                window = window or _Window(FeedPosition(place.file, place.unit + offset, place.number + offset))
                taken = mine[done : done + self._shuffle - len(window.units)] if self._shuffle else mine
                window.units += [tuple(texts[at * each : (at + 1) * each]) for at in taken]
                window.lines += [lines[at * each] for at in taken]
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

    def _blocks(
        self, start: FeedPosition, find_boundary: FindBoundary
    ) -> Iterator[tuple[FeedPosition, ParsedBlock, int]]:
        """Yield each block with the place of its first unit from `start` on, and how many units come before that."""
        number, reports = start.number, self._rank.number == self._worker.number == 0  # every worker reads it all
        for file in range(start.file, len(self._readers)):
            unit, wanted = 0, start.unit if file == start.file else 0
            for block in (unparsed.parse() for unparsed in self._readers[file](find_boundary)):
                count = block.documents.size // self._each
                skipped = min(max(wanted - unit, 0), count)
                if reports and unit >= wanted:
                    self._losses.update(block.losses)
                if skipped < count:
                    yield FeedPosition(file, unit + skipped, number), block, skipped
                    number += count - skipped - block.documents.continues
                unit += count


def _lines_of(block: ParsedBlock) -> list[_Line]:
    return [(file, line) for origin in block.origins for file in [(origin.name, origin.noun)] for line in origin.lines]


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
            and 0 <= (used := start.taken - latest.start.taken) < len(latest.lines)
        ):
            rest = Documents.of(list(latest.documents.texts())[used * self._each :]) if used else latest.documents
            self._latest = Group(rest, latest.lines[used:], start, Losses())
            yield self._latest
        for group in self._groups:
            self._latest = group
            yield group
