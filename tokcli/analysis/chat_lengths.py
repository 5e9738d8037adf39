"""The task that measures conversations under several tokenizers, for choosing a limit on their length."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from tokcli.analysis.tally import length_percentiles
from tokcli.corpus.blocks import Block, Totals
from tokcli.execution.task import Task
from tokcli.rows.chat.task import LABELLED, ChatTask
from tokcli.rows.table import IDS, PREFERENCE_IDS, Table

PERCENTILES = (50, 75, 90, 95, 99)


class ChatLengths:
    """The lengths of conversations' rows under one tokenizer. A preference pair is two rows."""

    def __init__(self) -> None:
        self.lengths = Counter[int]()
        self.conversations = 0
        self.totals = Totals()

    @classmethod
    def of(cls, table: Table) -> "ChatLengths":
        found = cls()
        found.totals = table.totals
        for name in PREFERENCE_IDS if table.is_preference else (IDS,):
            found.lengths.update(table.rows(name).lengths())
        found.conversations = len(set(table.documents or ()))
        return found

    def add(self, later: "ChatLengths") -> None:
        self.lengths.update(later.lengths)
        self.conversations += later.conversations
        self.totals.add(later.totals)

    def figures(self) -> dict[str, Any]:
        tokens = sum(length * count for length, count in self.lengths.items())
        labelled = self.totals.losses.counts.get(LABELLED, 0)
        return {
            "conversations": self.conversations,
            "rows": self.lengths.total(),
            "bytes": self.totals.text_bytes,
            "tokens": tokens,
            "labelled_tokens": labelled,
            "labelled_share": labelled / max(tokens, 1),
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
