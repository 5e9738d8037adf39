"""Parallel text from two files, read side by side. In a batch of pairs, each source is followed by its target."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tokcli.corpus.batch import Batch, Repairs, Task
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.reader import format_of, read
from tokcli.corpus.sources import Source
from tokcli.errors import InputError, UsageError, plural
from tokcli.kernels.blocks import Documents, is_utf8


def side_options(options: ReadOptions) -> tuple[ReadOptions, ReadOptions]:
    """For the files of the sources, and for those of the targets."""
    source = replace(options, target_field=None)
    return source, replace(source, field=options.target_field or options.field)


def check_sides(sources: Sequence[Source], targets: Sequence[Source]) -> None:
    if len(sources) != len(targets):
        counts = f"{plural(len(sources), 'source file')} and {plural(len(targets), 'target file')}"
        raise UsageError(f"there are {counts}; give one target for each source, in the same order")
    if sum(source.path is None for source in (*sources, *targets)) > 1:
        raise UsageError("only one side can come from stdin; name a file for the other")


def read_pairs(source: Source, target: Source, options: ReadOptions) -> Iterator[Task]:
    sides = [_Side(*arguments) for arguments in zip((source, target), side_options(options), strict=True)]
    while count := min([side.fill() for side in sides]):
        lines = sides[0].lines[:count]
        pairs = zip(lines, *(side.take(count) for side in sides), strict=True)
        kept = [pair for pair in pairs if options.errors != "skip" or (is_utf8(pair[1]) and is_utf8(pair[2]))]
        repairs: Repairs = sum((side.take_repairs() for side in sides), Counter())
        repairs["skipped", "bad pair"] += count - len(kept)
        documents = Documents.of([text for pair in kept for text in pair[1:]])
        places = [pair[0] for pair in kept for _ in sides]
        yield Batch(documents, source.name, places, len(documents.data) + 2 * count, repairs).as_task()
    if any(side.texts for side in sides):
        first, second = (plural(side.count_all(), "line" if side.is_by_line else "document") for side in sides)
        raise InputError(f"{source.name} has {first} and {target.name} has {second}; make them line up")


class _Side:
    def __init__(self, source: Source, options: ReadOptions) -> None:
        is_text = format_of(source, options) in ("text", "raw")
        self.is_by_line = is_text and options.unit == "line" and options.separator is None
        self._skips = options.errors == "skip"
        # A broken record cannot be skipped, since its partner would have no place.
        self._tasks = read([source], replace(options, errors="bytes") if self._skips else options)
        self.texts: list[bytes] = []
        self.lines: list[int] = []
        self._repairs: Repairs = Counter()
        self._taken = 0

    def fill(self) -> int:
        while not self.texts and (batch := self._next_batch()):
            self.texts, self.lines = list(batch.documents.texts()), list(batch.lines)
            self._repairs += Counter() if self._skips else batch.repairs
        return len(self.texts)

    def _next_batch(self) -> Batch | None:
        try:
            task = next(self._tasks, None)
            return task and task()
        except InputError as error:
            raise InputError(str(error).replace(", or use --errors skip", "")) from None

    def take(self, count: int) -> list[bytes]:
        taken = self.texts[:count]
        del self.texts[:count], self.lines[:count]
        self._taken += count
        return taken

    def take_repairs(self) -> Repairs:
        repairs, self._repairs = self._repairs, Counter()
        return repairs

    def count_all(self) -> int:
        while count := self.fill():
            self.take(count)
        return self._taken
