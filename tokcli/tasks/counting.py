"""The tasks that count for training: a corpus's words, or a tokenizer's tokens for a dictionary."""

import re
from bisect import bisect_right
from collections.abc import Callable
from functools import cached_property
from itertools import count
from typing import NamedTuple

from tokcli.corpus.blocks import Block, ParsedBlock
from tokcli.corpus.losses import Loss
from tokcli.corpus.totals import Totals
from tokcli.execution.task import Task
from tokcli.kernels.blocks import unpack
from tokcli.pipeline.pipeline import Pipeline
from tokcli.pipeline.stages import divide
from tokcli.runtime.counter import CounterPlan, WordCounter
from tokcli.tasks.columns import ColumnTask
from tokcli.training.counts.word_rules import training_stages

MARKERS = Loss(
    "the corpus spells what looks like a special token at least {}",
    "time",
    "its pieces are learned as ordinary text unless --special names it",
)
_MARKER = re.compile(rb"<\|[A-Za-z_][\w-]{1,40}\|>")
_MARKER_SAMPLE = 1 << 14


class WordRules:
    """How a corpus is cut into words. Its tables are made again in each process that it is sent to."""

    def __init__(self, pipeline: Pipeline, has_own_pattern: bool, is_extending: bool, is_pruning: bool) -> None:
        self.pipeline = pipeline
        self._arguments = pipeline, has_own_pattern, is_extending, is_pruning

    def __reduce__(self) -> tuple[type, tuple[Pipeline, bool, bool, bool]]:
        return WordRules, self._arguments

    @cached_property
    def plan(self) -> CounterPlan:
        pipeline, has_own_pattern, is_extending, is_pruning = self._arguments
        if is_pruning:
            return CounterPlan(divide(pipeline.steps, pipeline.model))
        return CounterPlan(training_stages(pipeline, has_own_pattern=has_own_pattern, is_extending=is_extending))


class CountedWords(NamedTuple):
    totals: Totals
    words: bytes = b""  # packed, from a worker that cannot share the task's table


class WordCountTask(Task[CountedWords]):
    """Threads count into `counter`, and each has to be flushed at the end. Work in Python returns its counts."""

    def __init__(self, rules: WordRules, weight: int) -> None:
        self._rules, self._plan, self._weight = rules, rules.plan, weight
        self.holds_gil = self._plan.before_cache is None
        self.counter = WordCounter(self._plan)
        self.flushes: list[Callable[[], None]] = []

    def new_worker(self) -> Callable[[Block], CountedWords]:
        shared, blocks = self.counter.for_thread(), count()
        self.flushes.append(shared.flush)

        def work(block: Block) -> CountedWords:
            parsed = block.parse()
            totals = Totals.of(parsed)
            self._note_markers(parsed, totals, len(parsed.documents.data) if next(blocks) < 8 else _MARKER_SAMPLE)
            if not self.holds_gil:
                shared.count(*parsed.documents[:4], self._weight)
                return CountedWords(totals)
            own = WordCounter(self._plan)
            own.count(parsed.documents, self._weight)
            return CountedWords(totals, own.table.packed(False))

        return work

    def _note_markers(self, block: ParsedBlock, totals: Totals, size: int) -> None:
        """Look for text such as <|endoftext|>. One that is frequent enough to matter shows in a sample of a corpus."""
        matches = _MARKER.finditer(block.documents.data, 0, size)
        if found := [match for match in matches if self._rules.pipeline.token_to_id(match[0].decode()) is None]:
            place = block.locate(bisect_right(unpack(block.documents.ends), found[0].start()))
            totals.losses.add(MARKERS, len(found), place._replace(name=f"{found[0][0].decode()} in {place.name}"))


class CountedTokens(NamedTuple):
    totals: Totals
    counts: dict[int, int]  # by id, in order of first appearance


class TokenCountTask(Task[CountedTokens]):
    def __init__(self, columns: ColumnTask) -> None:
        self.columns, self.holds_gil = columns, columns.holds_gil

    def new_worker(self) -> Callable[[Block], CountedTokens]:
        import numpy as np

        encode = self.columns.new_worker()

        def work(block: Block) -> CountedTokens:
            columns = encode(block)
            ids = np.frombuffer(columns.ids.ids, np.uint32)
            counts = np.bincount(ids)
            first = np.full(len(counts), len(ids))
            np.minimum.at(first, ids, np.arange(len(ids)))
            order = ids[np.sort(first[counts > 0])]
            return CountedTokens(columns.totals, dict(zip(order.tolist(), counts[order].tolist(), strict=True)))

        return work
