"""The step that packs encoded blocks into rows. Workers have spelled every value, so it only joins bytes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import orjson

from tokcli.corpus.totals import Totals
from tokcli.dataset.encoded import EncodedBlock
from tokcli.dataset.target import TRAIN, VAL
from tokcli.kernels.blocks import pack
from tokcli.kernels.rows import Rows
from tokcli.tasks.formatting import CELL_SEPARATOR
from tokcli.tasks.packing import Packer

_ROWS_AT_A_TIME = 64


class _Sequence(NamedTuple):
    """One document that waits to be packed, as its length and the JSON of its columns."""

    length: int
    cells: tuple[bytes, ...]


def packed(
    blocks: Iterable[EncodedBlock], capacity: int, keep: Sequence[str], held_out: Callable[[EncodedBlock], list[int]]
) -> Iterator[EncodedBlock]:
    """Each split is packed by itself. `held_out` gives those of a block's rows that are for validation."""
    packers, names = {split: Packer[_Sequence](capacity) for split in (TRAIN, VAL)}, list[str]()
    starts: list[int] = []  # of each value, after its name
    for block in blocks:
        yield EncodedBlock(b"", b"", block.totals, split=TRAIN)
        lines, held = block.data.split(b"\n")[:-1], set(() if block.split else held_out(block))
        if lines and not starts:
            names = list(orjson.loads(lines[0]))
            starts = [len(orjson.dumps(name)) + 1 for name in names]
        for at, (length, line) in enumerate(zip(Rows(b"", block.ends).lengths(), lines, strict=True)):
            values = [cell[start:] for start, cell in zip(starts, line[1:-1].split(CELL_SEPARATOR), strict=True)]
            split = block.split or (VAL if at in held else TRAIN)
            # A sequence of no tokens would break the attention kernels that read `seq_lengths`.
            if length and (rows := packers[split].add(_Sequence(length, tuple(values)), length)):
                yield from _blocks(rows, names, keep, split)
    for split, packer in packers.items():
        yield from _blocks(packer.finish(), names, keep, split)


def _blocks(rows: list[list[_Sequence]], names: list[str], keep: Sequence[str], split: str) -> Iterator[EncodedBlock]:
    for start in range(0, len(rows), _ROWS_AT_A_TIME):
        yield _block(rows[start : start + _ROWS_AT_A_TIME], names, keep, split)


def _block(rows: list[list[_Sequence]], names: list[str], keep: Sequence[str], split: str) -> EncodedBlock:
    """Ids and labels are joined end to end, and a kept field becomes a list with a value for each sequence."""
    lines, sizes = [], []
    for row in rows:
        lengths = [sequence.length for sequence in row]
        record = {
            name: orjson.Fragment(b"[%s]" % b",".join(cells if name in keep else [cell[1:-1] for cell in cells]))
            for name, *cells in zip(names, *(sequence.cells for sequence in row), strict=True)
        }
        lines.append(orjson.dumps({**record, "seq_lengths": lengths}, option=orjson.OPT_APPEND_NEWLINE))
        sizes.append(sum(lengths))
    return EncodedBlock(b"".join(lines), pack(accumulate(sizes)), Totals(), split=split)
