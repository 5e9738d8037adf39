"""Counting the words of a corpus, source by source."""

import copy
import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from fractions import Fraction
from functools import partial
from itertools import chain, groupby, islice
from operator import call
from typing import Any

from tokcli.corpus.batch import Batch, Repairs, Task, warn_of_repairs
from tokcli.corpus.framing import FindBoundary
from tokcli.corpus.options import BLOCK_SIZE, ReadOptions
from tokcli.corpus.reader import read
from tokcli.corpus.sources import Source, holds_counts, in_even_chunks
from tokcli.errors import InputError, UsageError, quote
from tokcli.execution.threads import SlowBackendWarning, ordered_map, thread_count
from tokcli.kernels.blocks import Documents
from tokcli.pipeline.safe_boundaries import find_boundary
from tokcli.pipeline.stages import Stages
from tokcli.progress import Progress
from tokcli.runtime.counter import CounterPlan, WordCounter
from tokcli.training.counts.file import Amounts, CountsHeader, damaged, read_header, read_words

BLOCKS_BETWEEN_DROPS = 32
_MAX_WEIGHT = 1000


class Counts:
    """Word counts that grow with each call. A fractional weight scales all of them, so none is rounded."""

    def __init__(
        self, stages: Stages, pipeline: dict[str, Any], max_words: int | None, jobs: int | None, progress: Progress
    ) -> None:
        """`pipeline` describes the stages, as saved counts do."""
        self._plan, self.pipeline = CounterPlan(stages), pipeline
        self._max_words = max_words
        self._threads = thread_count(jobs, is_compiled=self._plan.before_cache is not None)
        self._progress = progress
        self._slow = SlowBackendWarning()
        self.expected_bytes: int | None = None
        self._start()

    def _start(self) -> None:
        self.counter = WordCounter(self._plan)
        self.scale = 1  # what one occurrence at weight 1 counts as
        self.bytes_read = self.weighted_bytes = self._bytes_since_drop = 0
        self.dropped_words = self.dropped_count = 0

    def emptied(self) -> "Counts":
        counts = copy.copy(self)
        counts._start()
        return counts

    @property
    def amounts(self) -> Amounts:
        return Amounts(*(getattr(self, name) for name in Amounts._fields))

    @property
    def is_empty(self) -> bool:
        return not len(self.counter.table)

    def add_text(self, text: bytes, weight: float) -> None:
        whole_weight = self._whole_weight(weight)
        self.counter.count(Documents.of([text]), whole_weight)
        self._note(len(text), len(text) * whole_weight)
        if self._bytes_since_drop >= BLOCKS_BETWEEN_DROPS * BLOCK_SIZE:
            self.drop_rarest()

    def add_texts(self, texts: Iterable[bytes], weight: float) -> None:
        """The texts are drawn on this thread, since a database cursor or the like may belong to it."""
        batches = (Batch(docs, "", (), len(docs.data), Counter()) for docs in Documents.batches(texts, BLOCK_SIZE))
        while group := [batch.as_task() for batch in islice(batches, BLOCKS_BETWEEN_DROPS)]:
            self._add(group, weight)

    def add_sources(self, sources: Sequence[Source], options: ReadOptions, weight: float) -> None:
        warn_of_repairs(self.add_weighted([(source, weight) for source in sources], options))

    def add_weighted(self, sources: Sequence[tuple[Source, float]], options: ReadOptions) -> Repairs:
        """Each source is text, or saved counts."""
        repairs: Repairs = Counter()
        for (weight, are_counts), group in groupby(sources, key=lambda pair: (pair[1], holds_counts(pair[0]))):
            if are_counts:
                for source, _ in group:
                    self._add_saved(source, weight)
            else:
                repairs += self._add(self._read([source for source, _ in group], options), weight)
        return repairs

    def add_packed(self, words: bytes, amounts: Amounts, weight: float = 1) -> None:
        factor = self._whole_weight(weight, amounts.scale)
        self.counter.table.add_packed(words, factor)
        self.dropped_words += amounts.dropped_words
        self.dropped_count += amounts.dropped_count * factor
        self.bytes_read += amounts.bytes_read
        self.weighted_bytes += amounts.weighted_bytes * factor
        self.drop_rarest()

    def check_pipeline(self, source: Source, header: CountsHeader) -> None:
        if differing := [name for name in self.pipeline if header.pipeline.get(name) != self.pipeline[name]]:
            part = differing[0].replace("_", " ")
            raise InputError(
                f"{source.name} was counted with another pipeline, which differs in its {part}; "
                "give the flags that it was counted with, or count again"
            )

    def boundary_finder(self, options: ReadOptions) -> FindBoundary:
        return partial(find_boundary, self._plan.stages.before_cache, errors=options.errors)

    def _read(self, sources: list[Source], options: ReadOptions) -> Iterator[Task]:
        if self._max_words:
            sources, options = list(map(in_even_chunks, sources)), replace(options, block_size=BLOCK_SIZE)
        return read(
            sources, options, self.boundary_finder(options), for_training=True, in_any_blocks=not self._max_words
        )

    def _add_saved(self, source: Source, weight: float) -> None:
        header = read_header(source)
        self.check_pipeline(source, header)
        words = read_words(source)
        try:
            self.add_packed(words, header.amounts, weight)
        except (ValueError, TypeError):
            raise damaged(source) from None
        self._progress("counting", self.bytes_read, self.expected_bytes)

    def drop_rarest(self) -> None:
        self._bytes_since_drop = 0
        if self._max_words and len(self.counter.table) > self._max_words:
            self.dropped_words += len(self.counter.table) - self._max_words
            self.dropped_count += self.counter.table.keep_most_frequent(self._max_words)

    def _add(self, tasks: Iterable[Task], weight: float) -> Repairs:
        whole_weight = self._whole_weight(weight)
        repairs: Repairs = Counter()
        remaining = iter(tasks)
        for first in remaining:
            group = chain([first], islice(remaining, BLOCKS_BETWEEN_DROPS - 1 if self._max_words else None))
            repairs += self._count(group, whole_weight)
            self.drop_rarest()
        return repairs

    def _count(self, tasks: Iterator[Task], weight: int) -> Repairs:
        """The counts are kept only if all of the tasks succeed."""
        totals = WordCounter(self._plan)
        flushes: list[Callable[[], None]] = []

        def new_worker() -> Callable[[Task], Batch]:
            counter = totals.for_thread()
            flushes.append(counter.flush)

            def work(task: Task) -> Batch:
                batch = task()
                counter.count(*batch.documents[:4], weight)
                return batch

            return work

        repairs: Repairs = Counter()
        with closing(ordered_map(new_worker, tasks, self._threads)) as batches:
            for batch in batches:
                repairs += batch.repairs
                self._note(batch.bytes_read, len(batch.documents.data) * weight)
        deque(ordered_map(lambda: call, flushes, self._threads), maxlen=0)
        self.counter.absorb(totals)
        return repairs

    def _note(self, bytes_read: int, weighted_bytes: int) -> None:
        self.bytes_read += bytes_read
        self.weighted_bytes += weighted_bytes
        self._bytes_since_drop += bytes_read
        self._slow.note(self.expected_bytes or self.bytes_read)
        self._progress("counting", self.bytes_read, self.expected_bytes)

    def _whole_weight(self, weight: float, of_scale: int = 1) -> int:
        if weight == of_scale == 1:
            return self.scale
        check_weight(weight)
        exact = Fraction(round(weight * _MAX_WEIGHT), _MAX_WEIGHT * of_scale)
        factor = math.lcm(self.scale, exact.denominator) // self.scale
        if factor > 1:
            self.counter.table.multiply(factor)
            self.scale *= factor
            self.weighted_bytes *= factor
            self.dropped_count *= factor
        return int(exact * self.scale)


def check_weight(weight: float) -> None:
    if not 1 / _MAX_WEIGHT <= weight <= _MAX_WEIGHT:
        raise UsageError(f"a weight cannot be {quote(weight)}; give one from {1 / _MAX_WEIGHT} to {_MAX_WEIGHT}")
