"""The sink that writes an encoded corpus with its manifest, from the start or from where a killed run stopped."""

import json
import sys
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import tokcli
from tokcli.corpus.totals import Totals
from tokcli.dataset.manifest import Manifest, Shard
from tokcli.dataset.target import Target
from tokcli.dataset.writing.inputs import Inputs, InputsRead
from tokcli.dataset.writing.journal import JournalEntry, Mark
from tokcli.dataset.writing.shard_file import ShardFile
from tokcli.dataset.writing.splits import SplitWriter
from tokcli.dataset.writing.transaction import Transaction
from tokcli.errors import UsageError
from tokcli.rows.table import Table
from tokcli.storage.background import Background, Pending

_MOST_UNFINISHED = 32  # shards, each of which holds a file open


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
        self, opened: Transaction, target: Target, inputs: Inputs, tokenizer: dict[str, Any], settings: dict[str, Any]
    ) -> None:
        """`settings` are all that the bytes depend on, besides the tokenizer, the inputs and the target."""
        self._transaction, self.target, self.inputs, self._tokenizer = opened, target, inputs, tokenizer
        self._settings = as_json(target.described() | settings)
        self._full: deque[_FullShard] = deque()
        self._shards: list[Shard] = []
        self.totals, self._uncounted = Totals(), Totals()  # those in the journal, and those since
        self.kept_shards = self._blocks_counted = self._tables = 0

    def find_current(self) -> Manifest | None:
        """Return the manifest at the target if this job would only write the same dataset again."""
        if pipe := next((source for source in self.inputs.sources if not source.is_repeatable), None):
            raise UsageError(f"--resume has to read {pipe.name} twice, to see that it is the same; save it to a file")
        earlier = self._transaction.earlier
        if (
            earlier
            and not self.inputs.is_partial
            and (earlier.tokenizer, earlier.settings) == (self._tokenizer, self._settings)
            and earlier.inputs == self.inputs.afresh().entries()
            and all(file.is_at(self.target.beside(file.name)) for file in earlier.files)
        ):
            self._transaction.clean_up()
            return earlier
        return None

    def job(self, block_size: int) -> Any:
        """Return what notes are good for. They know blocks by their numbers, which only one build is sure to repeat."""
        build = [tokcli.__version__, sys.version, block_size]
        return as_json([build, self._tokenizer, self._settings, self.inputs.outline()])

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
        self._splits = {name: self._split(name, kept, background) for name in self.target.splits}
        return {name: split.start.block for name, split in self._splits.items()}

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
        documents = {name: split.documents for name, split in self._splits.items()}
        return Manifest(self._tokenizer, self._settings, inputs, documents, shards)

    def _finished(self, entries: Iterable[JournalEntry]) -> list[JournalEntry]:
        """Find the shards that can stay: those up to the first that is missing or changed, if the input is the same."""
        kept = list(takewhile(lambda entry: all(map(self._transaction.has, entry.shard.files)), entries))
        return kept if kept and self.inputs.start_with(kept[-1].read) else []

    def _split(self, name: str, kept: list[JournalEntry], background: Background) -> SplitWriter:
        new_shard: Callable[[int], ShardFile]
        new_shard = partial(ShardFile, self.target, name, new_file=self._transaction.new_file, background=background)
        ends = [entry.end for entry in kept if entry.shard.split == name]
        return SplitWriter(self.target, new_shard, self._on_full, len(ends), ends[-1] if ends else Mark())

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
