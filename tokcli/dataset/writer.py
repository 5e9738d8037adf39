"""The sink that writes an encoded corpus with its manifest, from the start or from where a killed run stopped."""

import json
import pickle
import sys
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from itertools import takewhile
from typing import IO, Any, NamedTuple

import tokcli
from tokcli.core.background import Background, Pending
from tokcli.core.errors import UsageError, flag
from tokcli.corpus.blocks import Totals
from tokcli.corpus.checksums import InputChecksums, InputsRead
from tokcli.dataset.formats.base import in_order
from tokcli.dataset.journal import JournalEntry, Mark
from tokcli.dataset.manifest import Manifest, Shard, StoredFile
from tokcli.dataset.sidecar import SidecarWriter, sidecar_name
from tokcli.dataset.target import Target
from tokcli.dataset.transaction import Transaction
from tokcli.engine.kernels.blocks import pack, unpack
from tokcli.rows.table import LENGTHS, SPELLED_ROWS, Table
from tokcli.storage import files
from tokcli.storage.checksums import Checksum, hash_of_file
from tokcli.storage.compression import compression_of
from tokcli.storage.files import temporary_file
from tokcli.storage.local import PendingFile, reporting_failure
from tokcli.storage.output import FileWriter, compressed_by_suffix

_NO_LIMIT = 1 << 62

_MOST_UNFINISHED = 32  # shards, each of which holds a file open


class ShardFile:
    """Writes the files of one shard."""

    def __init__(
        self, target: Target, split: str, number: int, new_file: Callable[[str], PendingFile], background: Background
    ) -> None:
        self._target, self._split, self._background = target, split, background
        self.tokens = self._documents = 0
        self._names = (format_ := target.format).file_names(target.shard_name(split, number))
        self._file, *others = self._files = list(map(new_file, self._names))
        # A header is filled in at the end, so such a file can be hashed only then.
        self._header = b"" if compression_of(self._names[0]) else format_.header(0, target.contents.width)
        self._checksum = None if self._header else Checksum(target.checksum, self._file.read)
        self._sidecar_name = sidecar_name(self._names[0])
        self._sidecar_file, is_plain = new_file(self._sidecar_name), not compression_of(self._names[0])
        self._sidecar = SidecarWriter(
            self._sidecar_file,
            background,
            checks_chunks=format_.is_binary and is_plain,
            is_flat=format_.is_flat,
            is_told=target.contents.is_told,
        )
        is_read_again = bool(self._header) or target.checksum == "sha256"  # That hash may fall behind.
        self._bytes = FileWriter(self._file, background, self._checksum, is_read_again=is_read_again)
        self._bytes.write(self._header)
        out = compressed_by_suffix(self._names[0], self._bytes, background)
        self._rows = (format_.writer if self._header else partial(in_order, format_))(
            out, target.contents, others, background
        )

    def write(self, table: Table) -> None:
        self.tokens += table.tokens
        self._documents += table.size - table.continues
        self._sidecar.write(table)
        self._rows.write(table)

    def finish(self) -> Pending[Shard]:
        """Have the background complete the shard, so that the job can go on with the next meanwhile."""
        self._rows.flush()
        return self._background.submit(self._complete)

    def _complete(self) -> Shard:
        self._bytes.wait()
        if self._header:
            self._file.write_at(0, self._target.format.header(self.tokens, self._target.contents.width))
        self._rows.complete(self.tokens)
        documents = None if self._target.format.is_flat else self._documents
        stored = tuple(map(self._stored, self._names, self._files))
        self._sidecar.complete(stored[0].checksum)
        return Shard(self._split, self.tokens, documents, stored, self._stored(self._sidecar_name, self._sidecar_file))

    def _stored(self, name: str, file: PendingFile) -> StoredFile:
        algorithm, checksum = self._target.checksum, self._checksum if file is self._file else None
        with reporting_failure(file.name):
            size, digest = (
                checksum.so_far() if checksum else (files.size(file.path), hash_of_file(file.path, algorithm))
            )
        file.close()
        return StoredFile(name, size, digest, algorithm)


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
        self._held_tokens: list[int] = []
        self._held_from = Mark()

    def put(self, number: int, table: Table) -> None:
        self.documents += table.size - table.continues
        if number < self.start.block or not table.size:
            return
        first = self.start.taken if number == self.start.block else 0
        if not self._target.format.holds_columns:
            table = _with_one_origin_each(table, is_flat=self._target.format.is_flat)
        if self._target.format.is_flat:
            self._put_tokens(number, table, first)
        elif not table.is_part:
            self._put_documents(number, table, first)
        elif self._target.shard_tokens:
            self._hold_part(number, table)
        else:
            self._open().write(table)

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

    def _put_tokens(self, number: int, table: Table, at: int) -> None:
        while at < table.tokens:
            file = self._open()
            count = min(table.tokens - at, self._limit - file.tokens)
            file.write(table if count == table.tokens else _tokens_between(table, at, at + count))
            at += count
            if file.tokens == self._limit and self._target.shard_tokens:
                self._close(Mark(number, at))

    def _put_documents(self, number: int, table: Table, at: int) -> None:
        if not at and (file := self._open()).tokens + table.tokens <= self._limit:
            file.write(table)
            return
        ends = unpack(table.ends)
        table = table._replace(columns={name: column.with_ends() for name, column in table.columns.items()})
        while at < len(ends):
            file, start = self._open(), ends[at - 1] if at else 0
            stop = bisect_right(ends, start + max(self._limit - file.tokens, 0), at)
            if stop == at and file.tokens:
                self._close(Mark(number, at))
                continue
            file.write(table.take(slice(at, at := max(stop, at + 1))))

    def _hold_part(self, number: int, part: Table) -> None:
        with reporting_failure(self._target.path):
            if self._held is None:
                self._held = temporary_file(self._target.directory or ".")
                self._held_tokens, self._held_from = [], Mark(number)
            pickle.dump(part._replace(totals=Totals(), start=None), self._held)
            self._held_tokens.append(part.tokens)
            if part.continues:
                return
            if (written := self._open().tokens) and sum(self._held_tokens) > max(self._limit - written, 0):
                self._close(self._held_from)
            self._held.seek(0)
            for _ in self._held_tokens:
                self._open().write(pickle.load(self._held))
            self._held.close()
            self._held = None


def _with_one_origin_each(table: Table, *, is_flat: bool) -> Table:
    """A flat file has no rows, so packed ones become their documents. In others, a row has its first one's origin."""
    if sum(map(len, table.origin_runs())) <= table.size:
        return table
    import numpy as np

    (origins,), stops = table.origin_runs(), np.frombuffer(table.origin_column().ends, np.uint32)
    if not is_flat:
        return table.with_origins(np.asarray(origins)[np.append(0, stops[:-1])])
    lengths = np.frombuffer(table.columns[LENGTHS].data, np.uint32).astype(np.int64)
    padding = np.frombuffer(table.ends, np.uint32) - lengths.cumsum()[stops - 1]
    lengths[stops - 1] += np.diff(padding, prepend=0)  # It goes with each row's last document.
    table = table._replace(ends=lengths.cumsum().astype(np.uint32).tobytes()).with_origins(np.asarray(origins))
    return table.spelled_as(*table.columns[SPELLED_ROWS][:2])


def _tokens_between(table: Table, start: int, stop: int) -> Table:
    (kind, data, _), ends = table.columns[SPELLED_ROWS], unpack(table.ends)
    first, last = bisect_right(ends, start), bisect_left(ends, stop)
    piece = (
        table._replace(columns={})
        .between(first, last + 1)
        ._replace(
            ends=pack(min(end, stop) - start for end in ends[first : last + 1]),
            resumes=table.resumes or start > (ends[first - 1] if first else 0),
            continues=table.continues or stop < ends[last],
        )
    )
    return piece.spelled_as(kind, data[start * kind.size : stop * kind.size])


def as_json(value: Any) -> Any:
    """Return a value as it will be when it is read back."""
    return json.loads(json.dumps(value))


class _FullShard(NamedTuple):
    """A shard that has all its tokens, and is being hashed and synced."""

    shard: Pending[Shard]
    end: Mark
    read: InputsRead
    totals: Totals
    blocks_counted: int


class DatasetWriter:
    """Takes tables in order, writes them to shards, and makes the manifest."""

    def __init__(
        self,
        opened: Transaction,
        target: Target,
        inputs: InputChecksums,
        tokenizer: dict[str, Any],
        settings: dict[str, Any],
    ) -> None:
        """`settings` are all that the bytes depend on, besides the tokenizer, the inputs and the target."""
        self._transaction, self.target, self.inputs, self._tokenizer = opened, target, inputs, tokenizer
        self.settings = as_json(target.described() | settings)
        self._full: deque[_FullShard] = deque()
        self._shards: list[Shard] = []
        self.totals, self._uncounted = Totals(), Totals()  # those in the journal, and those since
        self.kept_shards = self._blocks_counted = self._tables = 0

    def find_current(self) -> Manifest | None:
        """Return the manifest at the target if this job would only write the same dataset again."""
        if pipe := next((source for source in self.inputs.sources if not source.is_repeatable), None):
            raise UsageError(
                f"{flag('--resume', True)} has to read {pipe.name} twice, to see that it is the same; save it to a file"
            )
        earlier = self._transaction.earlier
        if (
            earlier
            and not self.inputs.is_partial
            and (earlier.tokenizer, earlier.settings) == (self._tokenizer, self.settings)
            and earlier.inputs == self.inputs.afresh().entries()
            and all(file.is_at(self.target.beside(file.name)) for file in earlier.files)
        ):
            self._transaction.clean_up()
            return earlier
        return None

    def job(self, block_size: int) -> Any:
        """Return what notes are good for. They know blocks by their numbers, which only one build is sure to repeat."""
        build = [tokcli.__version__, sys.version, block_size]
        return as_json([build, self._tokenizer, self.settings, self.inputs.outline()])

    def noted_block_size(self, sizes: Iterable[int]) -> int | None:
        """Return the size with which an unfinished run of this job read. That run may have had other workers."""
        return next((size for size in sizes if self._transaction.notes.job == self.job(size)), None)

    def begin(self, background: Background, block_size: int, *, resumes: bool) -> dict[str, int]:
        """Start writing. For each split, return the number of the first table that finished shards do not hold."""
        job = self.job(block_size)
        notes, self._resumes = self._transaction.notes, resumes
        kept = self._finished(notes.entries) if resumes and notes.job == job else []
        self._transaction.begin(job, kept)
        for entry in kept:
            self._shards.append(entry.shard)
            self.totals.add(entry.totals)
            self.kept_shards, self._blocks_counted = self.kept_shards + 1, entry.blocks_counted
        ends = {entry.shard.split: entry.end for entry in kept}
        self._splits = {name: self._split(name, ends.get(name, Mark()), background) for name in self.target.splits}
        return {name: split.start.block for name, split in self._splits.items()}

    def begin_after(self, shards: Iterable[Shard], background: Background) -> None:
        """Start writing after these shards of the finished dataset, which stay where they are."""
        self._shards += shards
        self.begin(background, 0, resumes=False)

    @property
    def documents(self) -> dict[str, int]:
        return {name: split.documents for name, split in self._splits.items()}

    def put(self, table: Table) -> None:
        if self._tables >= self._blocks_counted:
            self._uncounted.add(table.totals)
        self._splits[table.split].put(self._tables, table)
        self._tables += 1
        while self._full and self._full[0].shard.is_done:
            self._note_next_shard()

    def finish(self) -> Manifest:
        """Complete all shards, and return their manifest, which the transaction has yet to commit."""
        last = [file.finish() for split in self._splits.values() if (file := split.last_shard())]
        inputs = self.inputs.entries()
        while self._full:
            self._note_next_shard()
        self.totals.add(self._uncounted)
        shards = [*self._shards, *map(self._completed, last)]
        shards.sort(key=lambda shard: self.target.splits.index(shard.split))
        return Manifest(self._tokenizer, self.settings, inputs, self.documents, shards)

    def _finished(self, entries: Iterable[JournalEntry]) -> list[JournalEntry]:
        """Find the shards that can stay: those up to the first that is missing or changed, if the input is the same."""
        kept = list(takewhile(lambda entry: all(map(self._transaction.has, entry.shard.all_files)), entries))
        return kept if kept and self.inputs.start_with(kept[-1].read) else []

    def _split(self, name: str, start: Mark, background: Background) -> SplitWriter:
        new_shard: Callable[[int], ShardFile]
        new_shard = partial(ShardFile, self.target, name, new_file=self._transaction.new_file, background=background)
        return SplitWriter(self.target, new_shard, self._on_full, sum(one.split == name for one in self._shards), start)

    def _on_full(self, file: ShardFile, end: Mark) -> None:
        totals, self._uncounted = self._uncounted, Totals()
        counted = max(self._tables + 1, self._blocks_counted)
        self._full.append(_FullShard(file.finish(), end, self.inputs.read_so_far(), totals, counted))
        if len(self._full) > _MOST_UNFINISHED:
            self._note_next_shard()

    def _note_next_shard(self) -> None:
        full = self._full.popleft()
        # Only the first place of each loss is kept, since working one out reads the file up to there.
        losses = full.totals.losses
        losses.first = {
            loss: str(place) for loss, place in losses.first.items() if loss not in self.totals.losses.first
        }
        self._shards.append(shard := self._completed(full.shard))
        self._transaction.add(JournalEntry(shard, *full[1:]))
        self.totals.add(full.totals)

    def _completed(self, pending: Pending[Shard]) -> Shard:
        shard = pending.result()
        if self._resumes:
            self._transaction.keep_if_same(shard)
        return shard
