"""The documents of one block, with what had to be mended or left out."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from tokcli.kernels.blocks import Documents


class Batch(NamedTuple):
    documents: Documents
    name: str
    lines: Sequence[int]  # where each document starts
    bytes_read: int
    # By what was done, as ("replaced", "bad byte").
    repairs: Counter[tuple[str, str]]

    def place(self, document: int) -> str:
        return f"{self.name}: line {self.lines[document]}"
