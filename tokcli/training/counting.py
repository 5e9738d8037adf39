"""The tasks that count for training: a corpus's words, or a tokenizer's tokens for a dictionary.

The words may be finer than those that the tokenizer itself cuts.
"""

import re
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple

from tokcli.core.errors import flag
from tokcli.corpus.blocks import Block, ParsedBlock, Totals
from tokcli.corpus.losses import Loss
from tokcli.engine.counter import CounterPlan, WordCounter
from tokcli.engine.kernels.blocks import Documents, unpack
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.engine.pipeline.stages import divide, unsplit_marker
from tokcli.engine.pipeline.steps import Split
from tokcli.engine.text.pattern import Pattern
from tokcli.execution.task import Task
from tokcli.rows.tasks import ColumnTask

# With _ for the space marker. SentencePiece's rules, roughly: letters, each digit and symbols stay apart.
_WORDS = r"_?[\p{L}\p{M}]+|\p{N}|_?[^_\s\p{L}\p{M}\p{N}]+|_+(?![^_])|_+|\s"
# Ċ spells a line end, which ends a word too. Text with no spaces would otherwise be one word.
_SPELLED_WORDS = r"_?(?:[^_Ċ]+Ċ*|Ċ+)|_+(?![^_])|_+"

MARKERS = Loss(
    "the corpus spells what looks like a special token at least {}",
    "time",
    f"its pieces are learned as ordinary text unless {flag('--special')} names it",
    is_figure=True,
)
MARKER = re.compile(rb"<\|[A-Za-z_][\w-]{1,40}\|>")
_MARKER_SAMPLE = 1 << 14


@dataclass(eq=False, repr=False)
class WordRules:
    """How a corpus is cut into words. Its tables are made again in each process that it is sent to."""

    pipeline: Pipeline
    has_own_pattern: bool = False
    is_extending: bool = False
    is_pruning: bool = False
    groups_digits: bool = False

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return WordRules, tuple(getattr(self, entry.name) for entry in fields(self))

    @cached_property
    def plan(self) -> CounterPlan:
        """Where the pipeline leaves whole lines to the model, tokens are still learned within words."""
        steps = self.pipeline.steps
        if self.is_pruning:
            return CounterPlan(divide(steps, self.pipeline.model))
        if not self.has_own_pattern and (marker := unsplit_marker(steps)):
            source = _SPELLED_WORDS if self.pipeline.is_byte_level else _WORDS
            if self.groups_digits:  # The pipeline has cut them into their groups already.
                source = source.replace(r"|\p{N}|", r"|\p{N}+|")
            if self.is_extending:  # The old merges may take a run's last space, and then a new token cannot have it.
                source = source.replace("_?", "_*+")
            steps = [*steps, Split(Pattern.parse(source.replace("_", rf"\x{{{ord(marker):x}}}")))]
        return CounterPlan(divide(steps, None))


class CountedWords(NamedTuple):
    """What counting the words of one block gives back."""

    totals: Totals
    documents: Documents | None  # if the task keeps text
    words: bytes = b""  # packed, from a worker that cannot share the task's table


class WordCountTask(Task[CountedWords]):
    """Threads count into `counter`, and each has to be flushed at the end. Work in Python returns its counts."""

    def __init__(self, rules: WordRules, weight: int, *, keeps_text: bool = False) -> None:
        self._rules, self._plan, self._weight, self._keeps_text = rules, rules.plan, weight, keeps_text
        self.holds_gil = self._plan.before_cache is None
        self.counter = WordCounter(self._plan)
        self.flushes: list[Callable[[], None]] = []

    def new_worker(self) -> Callable[[Block], CountedWords]:
        shared = self.counter.for_thread()
        self.flushes.append(shared.flush)

        def work(block: Block) -> CountedWords:
            parsed = block.parse()
            totals, documents = Totals.of(parsed), parsed.documents if self._keeps_text else None
            self._note_markers(parsed, totals)
            if not self.holds_gil:
                shared.count(*parsed.documents[:4], self._weight)
                return CountedWords(totals, documents)
            own = WordCounter(self._plan)
            own.count(parsed.documents, self._weight)
            return CountedWords(totals, documents, own.table.packed(False))

        return work

    def _note_markers(self, block: ParsedBlock, totals: Totals) -> None:
        """Look for text such as <|endoftext|>. One that is frequent enough to matter shows in a sample of a corpus."""
        matches = MARKER.finditer(block.documents.data, 0, _MARKER_SAMPLE)
        if found := [match for match in matches if self._rules.pipeline.token_to_id(match[0].decode()) is None]:
            place = block.locate(bisect_right(unpack(block.documents.ends), found[0].start()))
            totals.losses.add(MARKERS, len(found), f"{found[0][0].decode()} in {place.name}")


CountedTokens = tuple[Totals, dict[int, int]]  # The counts are by id, in order of first appearance.


class TokenCountTask(Task[CountedTokens]):
    """Encodes a block and counts its tokens, for training a dictionary."""

    def __init__(self, columns: ColumnTask) -> None:
        self.columns, self.holds_gil = columns, columns.holds_gil

    def new_worker(self) -> Callable[[Block], CountedTokens]:
        import numpy as np

        encode = self.columns.new_worker()

        def work(block: Block) -> CountedTokens:
            table = encode(block)
            ids = np.frombuffer(table.rows().ids, np.uint32)
            counts = np.bincount(ids)
            first = np.full(len(counts), len(ids))
            np.minimum.at(first, ids, np.arange(len(ids)))
            order = ids[np.sort(first[counts > 0])]
            return table.totals, dict(zip(order.tolist(), counts[order].tolist(), strict=True))

        return work
