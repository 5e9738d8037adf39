"""Writing an encoded corpus with its manifest, from the start or from where a killed run stopped."""

import os
import sys
import zlib
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import tokcli
from tokcli.corpus.sources import Source
from tokcli.dataset.manifest import Manifest, Shard
from tokcli.dataset.target import Target
from tokcli.dataset.writing.directory import OutputDirectory, as_json, with_layout
from tokcli.dataset.writing.inputs import Inputs
from tokcli.dataset.writing.journal import JournalEntry, Mark, Notes
from tokcli.dataset.writing.shard_file import ShardFile
from tokcli.dataset.writing.splits import SplitRouter, SplitWriter
from tokcli.errors import UsageError
from tokcli.storage.output import atomic_output, remove, remove_partial_files

Produce = Callable[[Sequence[Source], SplitRouter], None]


class Written(NamedTuple):
    manifest: Manifest
    kept_shards: int  # that an earlier run had finished
    was_up_to_date: bool = False


class DatasetWriter:
    def __init__(
        self,
        target: Target,
        inputs: Inputs,
        tokenizer: dict[str, Any],
        settings: dict[str, Any],
        first_document: int = 0,
    ) -> None:
        """`settings` are all that the bytes depend on, besides the tokenizer, the inputs and the target."""
        self._target, self._inputs, self._tokenizer = target, inputs, tokenizer
        self._settings = with_layout(target, settings)
        self._first_document = first_document
        self._directory = OutputDirectory(target)
        self._journal = self._directory.journal
        self._tag = f"{zlib.crc32(os.fsencode(os.path.basename(target.manifest_path))):08x}-"
        self._resumes = self._has_begun = False
        self._notes = Notes(None, [], [])

    def write(self, produce: Produce, *, resume: bool) -> Written:
        target, self._resumes = self._target, resume
        if resume and (pipe := next((source for source in self._inputs.sources if not source.is_repeatable), None)):
            raise UsageError(f"--resume has to read {pipe.name} twice, to see that it is the same; save it to a file")
        self._directory.check(self._inputs.sources)
        earlier, notes = self._directory.earlier_manifest(), self._journal.read()
        if resume and earlier and self._is_current(earlier):
            self._directory.clean_up(notes.earlier_files, earlier)
            return Written(earlier, len(earlier.shards), was_up_to_date=True)
        # Chunks are numbered by block, which only the same build is sure to repeat.
        job = as_json([tokcli.__version__, sys.version, self._tokenizer, self._settings, self._inputs.outline])
        kept = self._finished(notes.entries) if resume and notes.job == job else []
        self._notes = Notes(job, self._directory.earlier_files(), list(kept))
        if resume or target.shard_tokens:
            remove_partial_files(target.directory, self._tag)
        splits = {name: self._split(name, kept) for name in target.splits}
        try:
            produce(self._inputs.sources, SplitRouter(target, splits, self._first_document))
            manifest = self._finish(splits)
        finally:
            for split in splits.values():
                split.discard()
        self._directory.clean_up(self._notes.earlier_files, manifest)
        return Written(manifest, len(kept))

    def _is_current(self, manifest: Manifest) -> bool:
        return (
            (manifest.tokenizer, manifest.settings) == (self._tokenizer, self._settings)
            and manifest.inputs == self._inputs.afresh().entries()
            and all(file.is_intact(self._target.directory) for file in manifest.files)
        )

    def _finished(self, entries: list[JournalEntry]) -> list[JournalEntry]:
        """Those that can stay: each split's up to the first that is missing or changed, if the input is the same."""
        intact = {
            entry
            for split in self._target.splits
            for entry in takewhile(self._is_intact, (entry for entry in entries if entry.shard.split == split))
        }
        kept = [entry for entry in entries if entry in intact]
        return kept if kept and self._inputs.start_with(kept[-1].read) else []

    def _is_intact(self, entry: JournalEntry) -> bool:
        return all(file.is_intact(self._target.directory) for file in entry.shard.files)

    def _split(self, name: str, kept: list[JournalEntry]) -> SplitWriter:
        ends = [entry.end for entry in kept if entry.shard.split == name]
        return SplitWriter(self._target, name, self._tag, self._on_full, len(ends), ends[-1] if ends else Mark())

    def _on_full(self, file: ShardFile, end: Mark) -> None:
        entry = JournalEntry(file.finish(), end, self._inputs.prefix())
        self._begin()
        self._journal.add(entry)  # first, so that no shard is ever there without a note of it
        self._notes.entries.append(entry)
        self._publish(file, entry.shard)

    def _begin(self) -> None:
        """Until the first shard is whole, what an earlier run left stays as it was."""
        if not self._has_begun:
            self._has_begun = True
            self._journal.start(self._notes)
            remove(self._target.manifest_path)

    def _publish(self, file: ShardFile, shard: Shard) -> None:
        if not (self._resumes and all(stored.is_intact(self._target.directory) for stored in shard.files)):
            file.publish()
        file.discard()

    def _finish(self, splits: dict[str, SplitWriter]) -> Manifest:
        last = [(file, file.finish()) for split in splits.values() if (file := split.last_shard())]
        shards = [*(entry.shard for entry in self._notes.entries), *(shard for _, shard in last)]
        manifest = Manifest(
            self._tokenizer,
            self._settings,
            self._inputs.entries(),
            {name: split.documents for name, split in splits.items()},
            sorted(shards, key=lambda shard: self._target.splits.index(shard.split)),
        )
        with atomic_output(self._target.manifest_path) as write:
            write(manifest.to_bytes())
            for file, shard in last:
                self._publish(file, shard)
        return manifest
