"""The task that measures conversations under several tokenizers, for choosing a limit on their length."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from tokcli.analysis.tally import length_percentiles
from tokcli.corpus.blocks import Block, Totals
from tokcli.engine.kernels.rows import IGNORED
from tokcli.execution.task import Task
from tokcli.rows.chat.task import ChatTask
from tokcli.rows.table import LABELS, PREFERENCE_IDS, Table

PERCENTILES = (50, 75, 90, 95, 99)


class ChatLengths:
    """The lengths of conversations under one tokenizer. Each side of a preference pair counts as one."""

    def __init__(self) -> None:
        self.lengths = Counter[int]()
        self.labelled = 0
        self.totals = Totals()

    @classmethod
    def of(cls, table: Table) -> "ChatLengths":
        found = cls()
        found.totals = table.totals
        if table.is_preference:
            for prompt, *sides in zip(*(table.rows(name).lengths() for name in PREFERENCE_IDS), strict=True):
                found.lengths.update(prompt + side for side in sides)
                found.labelled += sum(sides)
        else:
            found.lengths.update(table.rows().lengths())
            found.labelled = int((np.frombuffer(table.rows(LABELS).ids, np.int32) != IGNORED).sum())
        return found

    def add(self, later: "ChatLengths") -> None:
        self.lengths.update(later.lengths)
        self.labelled += later.labelled
        self.totals.add(later.totals)

    def figures(self) -> dict[str, Any]:
        tokens = sum(length * count for length, count in self.lengths.items())
        return {
            "conversations": self.lengths.total(),
            "bytes": self.totals.text_bytes,
            "tokens": tokens,
            "labelled_tokens": self.labelled,
            "labelled_share": self.labelled / max(tokens, 1),
            "lengths": length_percentiles(self.lengths, PERCENTILES),
        }


class ChatLengthsTask(Task[list[ChatLengths]]):
    """Measures the conversations of a block with each tokenizer."""

    holds_gil = True

    def __init__(self, tasks: list[ChatTask]) -> None:
        self._tasks = tasks

    def new_worker(self) -> Callable[[Block], list[ChatLengths]]:
        encoders = [task.new_encoder() for task in self._tasks]

        def measure(block: Block) -> list[ChatLengths]:
            parsed = block.parse()
            return [ChatLengths.of(encode(parsed)) for encode in encoders]

        return measure
