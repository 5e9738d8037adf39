"""Dealing encoded documents out to splits, and each split to its shards."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import IO

from tokcli.dataset.chunk import Chunk
from tokcli.dataset.formats import FLAT_FORMATS
from tokcli.dataset.target import TRAIN, VAL, Target
from tokcli.dataset.writing.holdout import Holdout
from tokcli.dataset.writing.journal import Mark
from tokcli.dataset.writing.shard_file import ShardFile
from tokcli.kernels.blocks import line_ends, pack, unpack
from tokcli.storage.output import reporting_failure

_NO_LIMIT = 1 << 62


class SplitWriter:
    """Flat formats fill each shard to the token. The others keep documents whole, and stay within the limit
    unless one document alone is over it.
    """

    def __init__(
        self, target: Target, name: str, tag: str, on_full: Callable[[ShardFile, Mark], None], shards: int, start: Mark
    ) -> None:
        """`shards` are there already, and hold all that comes before `start`."""
        self._target, self._name, self._tag, self._on_full = target, name, tag, on_full
        self._limit = target.shard_tokens or _NO_LIMIT
        self._shards = shards
        self.start = start
        self.documents = 0
        self._file: ShardFile | None = None
        self._held: IO[bytes] | None = None  # a long document's parts, until its length is known
        self._held_parts: list[tuple[int, int]] = []
        self._held_from = Mark()

    def put(self, number: int, chunk: Chunk) -> None:
        self.documents += chunk.size * chunk.closes
        if number < self.start.chunk or not chunk.size:
            return
        first = self.start.taken if number == self.start.chunk else 0
        if self._target.format in FLAT_FORMATS:
            self._put_tokens(number, chunk, first)
        elif chunk.opens and chunk.closes:
            self._put_documents(number, chunk, first)
        elif self._target.shard_tokens:
            self._hold_part(number, chunk)
        else:
            self._write_part(chunk)

    def last_shard(self) -> ShardFile | None:
        """A split with nothing in it still gets a file, since loaders look for one."""
        return self._file if self._shards else self._open()

    def discard(self) -> None:
        if self._file:
            self._file.discard()
        if self._held:
            self._held.close()

    def _open(self) -> ShardFile:
        if self._file is None:
            self._file = ShardFile(self._target, self._name, self._shards, self._tag)
            self._shards += 1
        return self._file

    def _close(self, end: Mark) -> None:
        self._on_full(self._open(), end)
        self._file = None

    def _put_tokens(self, number: int, chunk: Chunk, at: int) -> None:
        width = self._target.width
        while at < chunk.tokens:
            file = self._open()
            count = min(chunk.tokens - at, self._limit - file.tokens)
            file.write(chunk.data[at * width : (at + count) * width], count)
            at += count
            if file.tokens == self._limit and self._target.shard_tokens:
                self._close(Mark(number, at))

    def _put_documents(self, number: int, chunk: Chunk, at: int) -> None:
        ends, byte_ends = unpack(chunk.ends), _byte_ends(chunk, self._target.width)
        while at < len(ends):
            file, start = self._open(), ends[at - 1] if at else 0
            stop = bisect_right(ends, start + max(self._limit - file.tokens, 0), at)
            if stop == at and file.tokens:
                self._close(Mark(number, at))
                continue
            stop = max(stop, at + 1)
            file.write(chunk.data[byte_ends(at) : byte_ends(stop)], ends[stop - 1] - start)
            file.note_documents(ends[at:stop], start, closes=True)
            at = stop

    def _write_part(self, part: Chunk) -> None:
        self._open().write(part.data, part.tokens)
        self._open().note_documents(unpack(part.ends), 0, closes=part.closes)

    def _hold_part(self, number: int, part: Chunk) -> None:
        import tempfile

        with reporting_failure(self._target.path):
            if self._held is None:
                self._held = tempfile.TemporaryFile(dir=self._target.directory or ".")  # noqa: SIM115
                self._held_parts, self._held_from = [], Mark(number)
            self._held.write(part.data)
            self._held_parts.append((len(part.data), part.tokens))
            if not part.closes:
                return
            length, written = sum(tokens for _, tokens in self._held_parts), self._open().tokens
            if written and length > max(self._limit - written, 0):
                self._close(self._held_from)
            self._held.seek(0)
            for index, (size, tokens) in enumerate(self._held_parts, 1):
                self._write_part(Chunk(self._held.read(size), pack([tokens]), closes=index == len(self._held_parts)))
            self._held.close()
            self._held = None


class SplitRouter:
    def __init__(self, target: Target, splits: dict[str, SplitWriter], first_document: int = 0) -> None:
        self._width, self._splits = target.width, splits
        self._holdout = Holdout(target.val_fraction, target.seed) if target.val_fraction else None
        self._first_document = first_document  # its number in the whole corpus
        self._chunks = self._documents = 0

    def put(self, chunk: Chunk) -> None:
        for name, runs in self._runs(self._documents, chunk.size).items():
            self._splits[name].put(self._chunks, _selection(chunk, runs, self._width))
        self._chunks += 1
        self._documents += chunk.size * chunk.closes

    @property
    def chunks_to_skim(self) -> int:
        """How many chunks hold documents that finished shards have."""
        return max(split.start.chunk for split in self._splits.values())

    def unwritten(self, chunk: int, first: int, count: int) -> list[range]:
        """Those of a chunk's documents that have to be encoded. Any thread may ask."""
        runs = self._runs(first, count)
        return [run for name in runs if chunk >= self._splits[name].start.chunk for run in runs[name]]

    def _runs(self, first: int, count: int) -> dict[str, list[range]]:
        if not self._holdout:
            return {TRAIN: [range(count)]}
        held = self._holdout.among(self._first_document + first, count)
        between = map(range, (0, *(index + 1 for index in held)), (*held, count))
        return {TRAIN: list(filter(None, between)), VAL: [range(index, index + 1) for index in held]}


def _byte_ends(chunk: Chunk, width: int) -> Callable[[int], int]:
    """The size of so many whole documents. In text, each is a line."""
    ends, scale = (unpack(chunk.ends), width) if width else (unpack(line_ends(chunk.data)), 1)
    return lambda count: ends[count - 1] * scale if count else 0


def _selection(chunk: Chunk, runs: Sequence[range], width: int) -> Chunk:
    if sum(map(len, runs)) == chunk.size:
        return chunk
    ends, byte_ends = [0, *unpack(chunk.ends)], _byte_ends(chunk, width)
    data = b"".join(chunk.data[byte_ends(run.start) : byte_ends(run.stop)] for run in runs)
    return Chunk(data, pack(accumulate(ends[at + 1] - ends[at] for run in runs for at in run)))
