"""The figures of a job, which each block contributes to."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

from tokcli.corpus.blocks import ParsedBlock
from tokcli.corpus.losses import Loss, Losses
from tokcli.kernels.blocks import unpack


class Totals:
    """The documents, bytes, tokens and losses of some blocks. Totals add up."""

    __slots__ = ("by_input", "bytes_read", "losses", "rows", "whole_inputs")

    def __init__(self, bytes_read: int = 0) -> None:
        self.by_input: dict[int, list[int]] = {}  # each named input's documents, bytes of text and tokens
        self.bytes_read = bytes_read
        self.losses = Losses()
        self.rows = 0  # A document may give several rows, and a row may hold several documents.
        self.whole_inputs: list[int] = []  # In a mixture, each input has so many tokens for training in one epoch.

    @classmethod
    def of(cls, block: ParsedBlock, token_ends: bytes = b"", kept: Sequence[int] | None = None) -> "Totals":
        """`token_ends` are those of the block's rows. Unless each document gave one, `kept` has each row's document."""
        totals, documents, origins = cls(block.bytes_read), block.documents, block.origins
        totals.losses.update(block.losses)
        byte_ends, row_ends, start = unpack(documents.ends), unpack(token_ends), 0
        for origin, following in zip(origins, (*origins[1:], None), strict=False):
            if following and following.input == origin.input:
                continue
            stop = following.first if following else documents.size
            first, last = (start, stop) if kept is None else (bisect_left(kept, start), bisect_left(kept, stop))
            size = _between(byte_ends, start, stop) - (stop - start) * documents.terminator_size
            count = last - first if kept is None else len(set(kept[first:last]))
            totals.count(origin.input, count - documents.continues, size, _between(row_ends, first, last))
            start = stop
        return totals

    @property
    def documents(self) -> int:
        return sum(figures[0] for figures in self.by_input.values())

    @property
    def text_bytes(self) -> int:
        return sum(figures[1] for figures in self.by_input.values())

    @property
    def tokens(self) -> int:
        return sum(figures[2] for figures in self.by_input.values())

    def count(self, input_: int, documents: int, text_bytes: int, tokens: int) -> None:
        old = self.by_input.get(input_, (0, 0, 0))
        self.by_input[input_] = [old[0] + documents, old[1] + text_bytes, old[2] + tokens]

    def set_tokens(self, tokens: int) -> None:
        """Correct the figure of a block that is one part of a long document."""
        (figures,) = self.by_input.values()
        figures[2] = tokens

    def add(self, later: "Totals") -> None:
        for input_, figures in later.by_input.items():
            self.count(input_, *figures)
        self.bytes_read += later.bytes_read
        self.rows += later.rows
        self.whole_inputs = later.whole_inputs or self.whole_inputs
        if later.losses.counts:
            self.losses.update(later.losses)

    def to_json(self) -> list[Any]:
        first = self.losses.first
        losses = [[loss, count, str(first.get(loss, ""))] for loss, count in self.losses.counts.items()]
        return [self.bytes_read, list(self.by_input.items()), losses, self.rows, self.whole_inputs]

    @classmethod
    def from_json(cls, stored: list[Any]) -> "Totals":
        totals = cls(int(stored[0]))
        totals.rows, totals.whole_inputs = int(stored[3]), list(stored[4]) if stored[4:] else []
        for input_, figures in stored[1]:
            totals.count(input_, *figures)
        for loss, count, place in stored[2]:
            totals.losses.add(Loss(*loss), count, place or None)
        return totals


def _between(ends: "memoryview[int]", start: int, stop: int) -> int:
    return ends[stop - 1] - (ends[start - 1] if start else 0) if ends and stop > start else 0
