"""Batches whose rows are chosen by their lengths from a pool: packed together, or grouped under a token budget.

A position is that of a pool's start, with the number of its batches that have been used. Going on from there
encodes that one pool again.
"""

import random
from collections.abc import Callable, Iterator
from itertools import pairwise, zip_longest
from typing import NamedTuple

import numpy as np

from tokcli.batches.collate import Ids
from tokcli.batches.cursor import NO_IDS, Cursor, Position
from tokcli.kernels.blocks import pack
from tokcli.kernels.packing import best_fit

# Saved positions depend on these, so they can never change.
_POOL_BATCHES = 64
_POOL_TOKENS = 1 << 20
_POOL_ROWS = 1 << 17
_ROWS_AT_A_TIME = 64


class Example(NamedTuple):
    """The ids and labels of one example that waits in the pool."""

    ids: Ids
    labels: Ids | None  # or a pair's target

    @property
    def length(self) -> int:
        return len(self.ids) if self.labels is None else max(len(self.ids), len(self.labels))


Batch = list[list[Example]]  # Its rows each hold one example, or several if they are packed.
# It takes a pool and whether that is the last, and returns its batches and the examples that are to wait for the next.
Regroup = Callable[[list[Example], bool], tuple[list[Batch], list[Example]]]


def regrouped(
    cursor: Cursor, start: Position, regroup: Regroup, batch_tokens: int, seed: str | None
) -> Iterator[tuple[Batch, Position]]:
    """With a `seed`, each pool's batches are shuffled, since they come sorted by length."""
    size, is_last = max(_POOL_TOKENS, min(_POOL_BATCHES * batch_tokens, 16 * _POOL_TOKENS), 2 * batch_tokens), False
    while not is_last:
        pool, tokens = _unpacked(start.rest), 0
        most_rows = len(pool) + _POOL_ROWS
        while tokens < size and len(pool) < most_rows and not is_last:
            rows, labels = cursor.take_rows(_ROWS_AT_A_TIME)
            taken = [Example(*example) for example in zip_longest(rows, labels)]
            pool += taken
            tokens, is_last = tokens + sum(example.length for example in taken), len(rows) < _ROWS_AT_A_TIME
        batches, waiting = regroup(pool, is_last)
        if seed is not None:
            random.Random(f"{seed} {len(pool)} {tokens}").shuffle(batches)
        for number in range(start.batches, len(batches)):
            yield batches[number], start._replace(batches=number + 1)
        start = cursor.position._replace(rest=_packed(waiting))


def by_best_fit(capacity: int, batch_size: int, *, drop_last: bool) -> Regroup:
    def regroup(pool: list[Example], is_last: bool) -> tuple[list[Batch], list[Example]]:
        pool = [example for example in pool if example.length]
        rows = [[pool[at] for at in row] for row in best_fit(pack(one.length for one in pool), capacity).lists()]
        # The emptiest rows wait for the next pool, as many as would not fill a batch.
        spare = 0 if is_last and not drop_last else len(rows) % batch_size
        emptiest = set(sorted(range(len(rows)), key=lambda at: sum(example.length for example in rows[at]))[:spare])
        full = [row for at, row in enumerate(rows) if at not in emptiest]
        waiting = [example for at in sorted(emptiest) for example in rows[at]]
        return [full[at : at + batch_size] for at in range(0, len(full), batch_size)], waiting

    return regroup


def by_length(max_tokens: int, most_rows: int | None, multiple: int) -> Regroup:
    """No array of a batch has more than `max_tokens` cells, its padding included, unless it is one longer row."""

    def regroup(pool: list[Example], is_last: bool) -> tuple[list[Batch], list[Example]]:
        batches: list[Batch] = []
        # Among pairs whose longer sides are alike, those with the same shorter side go together.
        for example in sorted(
            pool, key=lambda one: (one.length, len(one.ids) - len(() if one.labels is None else one.labels))
        ):
            width = max(example.length + -example.length % multiple, 1)
            if not batches or len(batches[-1]) >= min(max_tokens // width, most_rows or max_tokens):
                batches.append([])
            batches[-1].append([example])
        return batches, []

    return regroup


def _packed(examples: list[Example]) -> Ids:
    """Put examples in one array, for a position to hold: their number, each one's two lengths, and their ids."""
    if not examples:
        return NO_IDS
    arrays = [NO_IDS if array is None else array for example in examples for array in example]
    return np.concatenate(([len(examples)], list(map(len, arrays)), *arrays), dtype=np.int32)


def _unpacked(packed: Ids) -> list[Example]:
    count = 2 * int(packed[0]) if len(packed) else 0
    edges = np.cumsum([1 + count, *packed[1 : 1 + count]])
    arrays = [packed[start:end] for start, end in pairwise(edges)]
    return [
        Example(ids, labels if len(labels) else None) for ids, labels in zip(arrays[::2], arrays[1::2], strict=True)
    ]
