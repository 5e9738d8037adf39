"""Writing an encoded corpus with its manifest, from the start or from where a killed run stopped."""

import contextlib
import json
import os
import sys
import zlib
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import tokcli
from tokcli.corpus.sources import Source
from tokcli.engine.dataset.inputs import Inputs
from tokcli.engine.dataset.journal import Entry, Journal, Mark, Notes
from tokcli.engine.dataset.splits import Dealer, Split
from tokcli.errors import InputError, OutputError, UsageError, plural, warn
from tokcli.files import atomic_output, check_writable, remove, remove_partial_files, reporting_failure
from tokcli.idfiles.formats import dtype_name
from tokcli.idfiles.manifest import Manifest, Shard, read_manifest
from tokcli.idfiles.shard_file import ShardFile
from tokcli.idfiles.target import MANIFEST, Target, index_name, is_manifest

Produce = Callable[[Sequence[Source], Dealer], None]


class Written(NamedTuple):
    manifest: Manifest
    kept_shards: int  # that an earlier run had finished
    was_up_to_date: bool = False


class DatasetWriter:
    def __init__(
        self, target: Target, sources: Sequence[Source], tokenizer: dict[str, Any], settings: dict[str, Any]
    ) -> None:
        """`settings` are all that the bytes depend on, besides the tokenizer, the sources and the target."""
        self._target, self._sources, self._tokenizer = target, sources, tokenizer
        layout = {
            "format": target.format,
            "dtype": dtype_name(target.width, target.format) if target.width else None,
            "shard_tokens": target.shard_tokens,
            "val_fraction": target.val_fraction,
            "seed": target.seed,
        }
        self._settings = _as_json(layout | settings)
        self._inputs = Inputs(sources)
        self._journal = Journal(target)
        self._tag = f"{zlib.crc32(os.fsencode(os.path.basename(target.manifest_path))):08x}-"
        self._resumes = self._has_begun = False
        self._notes = Notes(None, [], [])

    def write(self, produce: Produce, *, resume: bool) -> Written:
        target, self._resumes = self._target, resume
        self._check(resume)
        earlier, notes = self._earlier_manifest(), self._journal.read()
        if resume and earlier and self._is_current(earlier):
            self._clean_up(notes.earlier_files, earlier)
            return Written(earlier, len(earlier.shards), was_up_to_date=True)
        # Chunks are numbered by block, which only the same build is sure to repeat.
        job = _as_json([tokcli.__version__, sys.version, self._tokenizer, self._settings, self._inputs.outline])
        kept = self._finished(notes.entries) if resume and notes.job == job else []
        files = [*(earlier.files if earlier else ()), *(file for entry in notes.entries for file in entry.shard.files)]
        self._notes = Notes(job, sorted({*notes.earlier_files, *(file.name for file in files)}), list(kept))
        if resume or target.shard_tokens:
            remove_partial_files(target.directory, self._tag)
        splits = {name: self._split(name, kept) for name in target.splits}
        try:
            produce(self._inputs.sources, Dealer(target, splits))
            manifest = self._finish(splits)
        finally:
            for split in splits.values():
                split.discard()
        self._clean_up(self._notes.earlier_files, manifest)
        return Written(manifest, len(kept))

    def _check(self, resume: bool) -> None:
        target = self._target
        if resume and (pipe := next((source for source in self._sources if not source.is_repeatable), None)):
            raise UsageError(f"--resume has to read {pipe.name} twice, to see that it is the same; save it to a file")
        if target.directory and (target.shard_tokens or target.val_fraction):
            with reporting_failure(target.path):
                os.makedirs(target.directory, exist_ok=True)
        for name in (target.beside(target.shard_name(split, 0)) for split in target.splits):
            check_writable(name)
            if (owner := f"{name}.{MANIFEST}") != target.manifest_path and is_manifest(owner):
                raise OutputError(f"{name} belongs to {owner}, and would be lost; remove both, or choose another place")
        check_writable(target.manifest_path)
        if os.path.exists(target.manifest_path) and not is_manifest(target.manifest_path):
            raise OutputError(f"{target.manifest_path} is not tokcli's, and would be lost; choose another place")
        inputs = {os.path.realpath(source.path) for source in self._sources if source.path}
        for name in self._namesakes():
            if self._is_shard(name) and os.path.realpath(target.beside(name)) in inputs:
                raise UsageError(f"{target.beside(name)} is an input too, and would be lost; write to another place")

    def _namesakes(self) -> list[str]:
        with contextlib.suppress(OSError):
            return sorted(filter(self._target.may_name, os.listdir(self._target.directory or ".")))
        return []

    def _is_shard(self, name: str) -> bool:
        """Whether this very run could write the file."""
        digits = os.path.splitext(name)[0].rpartition("_")[2]
        names = [
            self._target.shard_name(split, int(digits) if digits.isdecimal() else 0) for split in self._target.splits
        ]
        return name in names or (self._target.format == "megatron" and name in map(index_name, names))

    def _earlier_manifest(self) -> Manifest | None:
        try:
            return read_manifest(self._target.manifest_path) if is_manifest(self._target.manifest_path) else None
        except InputError:
            return None  # it is about to be replaced

    def _is_current(self, manifest: Manifest) -> bool:
        return (
            (manifest.tokenizer, manifest.settings) == (self._tokenizer, self._settings)
            and manifest.inputs == Inputs(self._sources).entries()
            and all(file.is_intact(self._target.directory) for file in manifest.files)
        )

    def _finished(self, entries: list[Entry]) -> list[Entry]:
        """Those that can stay: each split's up to the first that is missing or changed, if the input is the same."""
        intact = {
            entry
            for split in self._target.splits
            for entry in takewhile(self._is_intact, (entry for entry in entries if entry.shard.split == split))
        }
        kept = [entry for entry in entries if entry in intact]
        return kept if kept and self._inputs.start_with(kept[-1].read) else []

    def _is_intact(self, entry: Entry) -> bool:
        return all(file.is_intact(self._target.directory) for file in entry.shard.files)

    def _split(self, name: str, kept: list[Entry]) -> Split:
        ends = [entry.end for entry in kept if entry.shard.split == name]
        return Split(self._target, name, self._tag, self._on_full, len(ends), ends[-1] if ends else Mark())

    def _on_full(self, file: ShardFile, end: Mark) -> None:
        entry = Entry(file.finish(), end, self._inputs.prefix())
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

    def _finish(self, splits: dict[str, Split]) -> Manifest:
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

    def _clean_up(self, earlier_files: list[str], manifest: Manifest) -> None:
        """A loader that takes train_*.bin would read an earlier run's spare shards with the new ones."""
        current = {file.name for file in manifest.files}
        spare = [name for name in self._namesakes() if name not in current and self._is_shard(name)]
        for name in set(spare) & set(earlier_files):
            remove(self._target.beside(name))
        self._journal.remove()
        left = [name for name in self._namesakes() if name not in current and (name in spare or name in earlier_files)]
        if left:
            place = self._target.beside(left[0])
            warn(f"kept {plural(len(left), 'file')} of an earlier run, such as {place}; remove what is outdated")


def _as_json(value: Any) -> Any:
    """As it will be when it is read back."""
    return json.loads(json.dumps(value))
