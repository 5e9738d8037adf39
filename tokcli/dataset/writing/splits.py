"""Dividing encoded documents among the splits, and each split among its shards."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import IO

from tokcli.corpus.totals import Totals
from tokcli.dataset.encoded import EncodedBlock
from tokcli.dataset.formats import FLAT_FORMATS
from tokcli.dataset.target import TRAIN, VAL, Target
from tokcli.dataset.writing.holdout import Holdout
from tokcli.dataset.writing.journal import Mark
from tokcli.dataset.writing.shard_file import ShardFile
from tokcli.kernels.blocks import line_ends, pack, unpack
from tokcli.storage.files import temporary_file
from tokcli.storage.local import reporting_failure

_NO_LIMIT = 1 << 62


class SplitWriter:
    """Decides which shard each token of one split goes to.

    Flat formats fill each shard to the token. The others keep documents whole, and stay within the limit unless one
    document alone is over it.
    """

    def __init__(
        self,
        target: Target,
        new_shard: Callable[[int], ShardFile],
        on_full: Callable[[ShardFile, Mark], None],
        shards: int,
        start: Mark,
    ) -> None:
        """`shards` are there already, and hold all that comes before `start`."""
        self._target, self._new_shard, self._on_full = target, new_shard, on_full
        self._limit = target.shard_tokens or _NO_LIMIT
        self._shards = shards
        self.start = start
        self.documents = 0
        self._file: ShardFile | None = None
        self._held: IO[bytes] | None = None  # a long document's parts, until its length is known
        self._held_parts: list[tuple[int, int]] = []
        self._held_from = Mark()

    def put(self, number: int, block: EncodedBlock) -> None:
        self.documents += block.size - block.continues
        if number < self.start.block or not block.size:
            return
        first = self.start.taken if number == self.start.block else 0
        if self._target.format in FLAT_FORMATS:
            self._put_tokens(number, block, first)
        elif not (block.resumes or block.continues):
            self._put_documents(number, block, first)
        elif self._target.shard_tokens:
            self._hold_part(number, block)
        else:
            self._write_part(block)

    def last_shard(self) -> ShardFile | None:
        """A split with nothing in it still gets a file, since loaders look for one."""
        return self._file if self._shards else self._open()

    def _open(self) -> ShardFile:
        if self._file is None:
            self._file = self._new_shard(self._shards)
            self._shards += 1
        return self._file

    def _close(self, end: Mark) -> None:
        self._on_full(self._open(), end)
        self._file = None

    def _put_tokens(self, number: int, block: EncodedBlock, at: int) -> None:
        width = self._target.width
        while at < block.tokens:
            file = self._open()
            count = min(block.tokens - at, self._limit - file.tokens)
            file.write(memoryview(block.data)[at * width : (at + count) * width], count)
            at += count
            if file.tokens == self._limit and self._target.shard_tokens:
                self._close(Mark(number, at))

    def _put_documents(self, number: int, block: EncodedBlock, at: int) -> None:
        ends = unpack(block.ends)
        if not at and (file := self._open()).tokens + block.tokens <= self._limit:
            file.write(block.data, block.tokens)
            file.note_documents(ends, 0, closes=True)
            return
        byte_ends = _byte_ends(block, self._target.width)
        while at < len(ends):
            file, start = self._open(), ends[at - 1] if at else 0
            stop = bisect_right(ends, start + max(self._limit - file.tokens, 0), at)
            if stop == at and file.tokens:
                self._close(Mark(number, at))
                continue
            stop = max(stop, at + 1)
            file.write(memoryview(block.data)[byte_ends(at) : byte_ends(stop)], ends[stop - 1] - start)
            file.note_documents(ends[at:stop], start, closes=True)
            at = stop

    def _write_part(self, part: EncodedBlock) -> None:
        self._open().write(part.data, part.tokens)
        self._open().note_documents(unpack(part.ends), 0, closes=not part.continues)

    def _hold_part(self, number: int, part: EncodedBlock) -> None:
        with reporting_failure(self._target.path):
            if self._held is None:
                self._held = temporary_file(self._target.directory or ".")
                self._held_parts, self._held_from = [], Mark(number)
            self._held.write(part.data)
            self._held_parts.append((len(part.data), part.tokens))
            if part.continues:
                return
            length, written = sum(tokens for _, tokens in self._held_parts), self._open().tokens
            if written and length > max(self._limit - written, 0):
                self._close(self._held_from)
            self._held.seek(0)
            for index, (size, tokens) in enumerate(self._held_parts, 1):
                continues = index < len(self._held_parts)
                self._write_part(EncodedBlock(self._held.read(size), pack([tokens]), part.totals, True, continues))
            self._held.close()
            self._held = None


class SplitRouter:
    """Sends each document to the training split or to the held-out one."""

    def __init__(self, target: Target, splits: dict[str, SplitWriter], first_row: int = 0) -> None:
        self._target, self._splits = target, splits
        self._holdout = Holdout(target.val_fraction, target.seed) if target.val_fraction else None
        self._first_row = first_row  # its number in the whole corpus
        self.blocks = self._documents = 0

    def put(self, block: EncodedBlock) -> None:
        if block.split or not self._holdout:
            self._splits[block.split or TRAIN].put(self.blocks, block)
        else:
            for name, runs in _runs(self.held_out(block), block.size).items():
                self._splits[name].put(self.blocks, _selection(block, runs, self._target))
        self.blocks += 1

    def held_out(self, block: EncodedBlock) -> list[int]:
        """Choose among the next block's rows. All rows of a document go the same way, so none of its text leaks."""
        if not self._holdout:
            return []
        owners = list(dict.fromkeys(block.documents or ()))
        count = len(owners) or block.size
        chosen = self._holdout.among(self._first_row + self._documents, count)
        self._documents += count - block.continues
        if count == block.size:
            return chosen
        held = {owners[number] for number in chosen}
        return [row for row, owner in enumerate(block.documents or ()) if owner in held]

    @property
    def blocks_to_skim(self) -> int:
        """This is how many blocks hold documents that finished shards have."""
        return max(split.start.block for split in self._splits.values())

    def unwritten(self, block: int, first: int, count: int) -> list[range]:
        """Return those of a block's documents that have to be encoded. Any thread may ask."""
        runs = (
            _runs(self._holdout.among(self._first_row + first, count), count)
            if self._holdout
            else {TRAIN: [range(count)]}
        )
        return [run for name in runs if block >= self._splits[name].start.block for run in runs[name]]


def _runs(held: list[int], count: int) -> dict[str, list[range]]:
    between = map(range, (0, *(index + 1 for index in held)), (*held, count))
    return {TRAIN: list(filter(None, between)), VAL: [range(index, index + 1) for index in held]}


def _byte_ends(block: EncodedBlock, width: int) -> Callable[[int], int]:
    """Return the function that gives the size of so many whole documents. In text, each is a line."""
    ends, scale = (unpack(block.ends), width) if width else (unpack(line_ends(block.data)), 1)
    return lambda count: ends[count - 1] * scale if count else 0


def _selection(block: EncodedBlock, runs: Sequence[range], target: Target) -> EncodedBlock:
    count = sum(map(len, runs))
    if count == block.size:
        return block
    byte_ends, whole = _byte_ends(block, target.width), memoryview(block.data)
    data = b"".join(whole[byte_ends(run.start) : byte_ends(run.stop)] for run in runs)
    if target.format in FLAT_FORMATS:  # only the number of documents and the last one's end are used
        return EncodedBlock(data, pack([len(data) // target.width]) * count, Totals())
    ends = [0, *unpack(block.ends)]
    return EncodedBlock(data, pack(accumulate(ends[at + 1] - ends[at] for run in runs for at in run)), Totals())
