"""How often each word of a corpus occurs."""

import collections
from collections.abc import Iterable, Iterator

from tokcli.kernels.backend import is_native, native
from tokcli.kernels.blocks import Documents
from tokcli.kernels.lowering import lower_steps
from tokcli.pipeline.stages import Stages
from tokcli.text.byte_alphabet import to_bytes, to_text


class PythonTable:
    """The definition of the compiled table."""

    def __init__(self) -> None:
        self._counts: collections.Counter[bytes] = collections.Counter()

    def add(self, word: bytes, count: int) -> None:
        self._counts[word] += count

    def absorb(self, other: "PythonTable") -> None:
        self._counts.update(other._counts)

    def __len__(self) -> int:
        return len(self._counts)

    def items(self) -> Iterable[tuple[bytes, int]]:
        return self._counts.items()


class CounterPlan:
    """The tables that threads share. Each thread then needs a counter of its own."""

    def __init__(self, stages: Stages) -> None:
        self.front, self.back = lower_steps(stages.front), lower_steps(stages.back)
        # Words that are counted in Python are refined there too, so that the learners need not.
        self.is_compiled = self.front is not None and self.back is not None
        self.stages = stages
        if is_native() and not self.is_compiled:
            self.front, self.back = [], []


class WordCounter:
    """It counts words as the front stages leave them; the back stages run once for each distinct word."""

    def __init__(self, plan: CounterPlan) -> None:
        self.plan = plan
        self.table = PythonTable() if plan.front is None else native.Counter(plan.front)

    def count(self, documents: Documents) -> None:
        if self.plan.is_compiled and not isinstance(self.table, PythonTable):
            self.table.count(*documents[:4])
            return
        stages = self.plan.stages
        counts: collections.Counter[str] = collections.Counter()
        for data in documents.texts():
            words = stages.words(to_text(data), resumes=documents.resumes)
            counts.update(word.text for word in words if word.token_id is None)
        for word, count in counts.items():
            for piece in stages.refine(word):
                self.table.add(to_bytes(piece), count)

    def absorb(self, other: "WordCounter") -> None:
        """Add another counter's counts. That counter must not be used again."""
        if len(other.table) > len(self.table):
            self.table, other.table = other.table, self.table
        self.table.absorb(other.table)  # type: ignore[arg-type]

    def words(self) -> Iterator[tuple[str, int]]:
        """Words as the model sees them, in no order. One may come more than once."""
        for data, count in self.table.items():
            word = to_text(data)
            for piece in self.plan.stages.refine(word) if self.plan.is_compiled else (word,):
                yield piece, count
