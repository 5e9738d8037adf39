"""How often each word of a corpus occurs."""

import collections
import struct
from collections.abc import Iterable, Iterator

from tokcli.engine.kernels.backend import is_native, native
from tokcli.engine.kernels.blocks import Documents
from tokcli.engine.kernels.lowering import lower_steps
from tokcli.engine.pipeline.stages import Stages
from tokcli.engine.text.byte_alphabet import to_bytes, to_text

_ENTRY = struct.Struct("<IQ")  # a word's size and its count, before its bytes


class PythonTable:
    """The definition of the compiled table."""

    def __init__(self) -> None:
        self._counts: dict[bytes, int] = {}

    def add(self, word: bytes, count: int) -> None:
        self._counts[word] = self._counts.get(word, 0) + count

    def absorb(self, other: "PythonTable") -> None:
        for word, count in other.items():
            self.add(word, count)

    def packed(self, in_order: bool, /) -> bytes:
        entries = sorted(self.items()) if in_order else self.items()
        return b"".join(_ENTRY.pack(len(word), count) + word for word, count in entries)

    def add_packed(self, data: bytes, factor: int, /) -> None:
        at = 0
        while at < len(data):
            size, count = _ENTRY.unpack_from(data, at) if at + _ENTRY.size <= len(data) else (0, 0)
            at += _ENTRY.size + size
            if not size or not count or at > len(data):
                raise ValueError("not packed counts")
            self.add(data[at - size : at], count * factor)

    def multiply(self, factor: int) -> None:
        self._counts = {word: count * factor for word, count in self.items()}

    def keep_most_frequent(self, limit: int) -> int:
        """Of equals, those first in byte order stay. Returns the total count of those dropped."""
        ranked = sorted(self.items(), key=lambda entry: (-entry[1], entry[0]))
        self._counts = dict(ranked[:limit])
        return sum(count for _, count in ranked[limit:])

    def __len__(self) -> int:
        return len(self._counts)

    def items(self) -> Iterable[tuple[bytes, int]]:
        return self._counts.items()


class CounterPlan:
    """The tables that threads share."""

    def __init__(self, stages: Stages) -> None:
        self.stages = stages
        self.before_cache, self.after_cache = lower_steps(stages.before_cache), lower_steps(stages.after_cache)


class PythonCounter:
    """The definition of the compiled counter."""

    def __init__(self, stages: Stages, table: "PythonTable | native.WordCounts") -> None:
        self._stages, self._table = stages, table

    def count(self, data: bytes, ends: bytes, terminator_size: int, resumes: bool, weight: int, /) -> None:
        counts: collections.Counter[str] = collections.Counter()
        for text in Documents(data, ends, terminator_size).texts():
            words = self._stages.words(to_text(text), resumes=resumes)
            counts.update(word.text for word in words if word.token_id is None)
        for word, count in counts.items():
            self._table.add(to_bytes(word), count * weight)

    def flush(self) -> None:
        """The compiled counter holds counts back until now."""


class WordCounter:
    """Counts words as they are before the cache. The later steps then run once for each distinct word."""

    def __init__(self, plan: CounterPlan) -> None:
        self.plan = plan
        self.table = native.WordCounts() if is_native() else PythonTable()

    @classmethod
    def joined(cls, plan: CounterPlan, counters: Iterable["WordCounter"]) -> "WordCounter":
        """Return the sum of some counters, which stay as they are."""
        total = cls(plan)
        for counter in counters:
            total.table.add_packed(counter.table.packed(False), 1)
        return total

    def for_thread(self) -> "PythonCounter | native.Counter":
        if self.plan.before_cache is None or isinstance(self.table, PythonTable):
            return PythonCounter(self.plan.stages, self.table)
        return native.Counter(self.plan.before_cache, self.table)

    def count(self, documents: Documents, weight: int = 1) -> None:
        counter = self.for_thread()
        counter.count(*documents[:4], weight)
        counter.flush()

    def absorb(self, other: "WordCounter") -> None:
        """Add another counter's counts. That counter must not be used again."""
        self.table.absorb(other.table)  # type: ignore[arg-type]

    def words(self) -> Iterator[tuple[str, int]]:
        """Return words as the model sees them, in a fixed order. One may come more than once."""
        for data, count in sorted(self.table.items()):
            for word in self.plan.stages.refine(to_text(data)):
                yield word, count

    def compiled(self) -> "tuple[native.WordCounts, list[native.Stage]] | None":
        """Return what a kernel needs in order to see the same words."""
        if isinstance(self.table, PythonTable):
            return None
        if self.plan.after_cache is not None:
            return self.table, self.plan.after_cache
        refined = native.WordCounts()
        for word, count in self.words():
            refined.add(to_bytes(word), count)
        return refined, []
