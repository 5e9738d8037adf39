"""The documents of one block, with what had to be mended or left out."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tokcli.errors import plural, warn
from tokcli.kernels.blocks import Documents

# By what was done, as ("replaced", "bad byte").
Repairs = Counter[tuple[str, str]]


class Batch(NamedTuple):
    documents: Documents
    name: str
    lines: Sequence[int]  # where each document starts
    bytes_read: int
    repairs: Repairs
    line_noun: str = "line"
    lines_before: Callable[[], int] = int  # as in a block

    def place(self, document: int) -> str:
        return f"{self.name}: {self.line_noun} {self.lines_before() + self.lines[document]}"

    def as_task(self) -> "Task":
        return lambda: self


# Checking and parsing that any thread may do.
Task = Callable[[], Batch]


def warn_of_repairs(repairs: Repairs) -> None:
    for (verb, noun), count in sorted(repairs.items()):
        if count:
            warn(f"{verb} {plural(count, noun)}")
