"""A dataset is replaced as a whole, by one writer at a time.

New files wait under hidden names until all are complete and synced. Then the journal notes the swap, the old manifest
is removed, the files take their names, and the new manifest comes last. So a manifest always describes a whole dataset,
readers refuse a journal that has no manifest beside it, and the next run completes a swap that was cut short.

Where there is no finished dataset to keep, each shard takes its name as soon as it is whole.

A run may replace or remove only the files that its command names, and those that an earlier run wrote.
"""

import contextlib
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tokcli.core.errors import InputError, OutputError, UsageError, flag, stop, stop_if_strict
from tokcli.corpus.skipped import MANIFEST, SIDECAR, is_manifest, journal_path, listed_names
from tokcli.corpus.sources import Source
from tokcli.dataset.journal import Journal, JournalEntry
from tokcli.dataset.manifest import Manifest, Shard, StoredFile, read_manifest
from tokcli.dataset.sidecar import sidecar_name
from tokcli.dataset.target import Target, manifest_paths, name_in
from tokcli.storage import files, output
from tokcli.storage.local import PendingFile, partial_path, require_replaceable
from tokcli.storage.output import pending_file


class Ownership:
    """Knows which files at a target are tokcli's, and refuses to replace any other."""

    def __init__(self, target: Target, earlier: Manifest | None, unfinished: set[str]) -> None:
        """`earlier` is the finished dataset at the target, and `unfinished` has the names in its journal."""
        self._target, self._earlier = target, earlier
        # A user may well have a val.jsonl of their own, and have put it where an earlier run's was.
        listed = (
            file for file in (earlier.files if earlier else ()) if target.has_numbers or self._has_size(*file[:2])
        )
        self.names = unfinished | {file.name for file in listed}

    def check(self, sources: Sequence[Source], slice_: tuple[int, int] | None) -> None:
        """Refuse before the work whatever can be seen to be in the way."""
        target = self._target
        if files.exists(target.manifest_path) and not is_manifest(target.manifest_path):
            raise OutputError(f"{target.manifest_path} is not tokcli's, and would be lost; choose another place")
        if slice_ and self._earlier and (other := self._earlier.slice) and other[0] != slice_[0]:
            raise OutputError(
                f"{target.path} holds slice {other[0]}/{other[1]}, which would be lost; give each slice a name of its "
                f"own in one folder, as in {flag('-o')} {target.name_for_slice(slice_[0])}, and the folder is then "
                "one dataset"
            )
        if namesakes := list(filter(target.is_shard, self.namesakes())):
            inputs = {source.file.identity for source in sources if source.file}
            for path in map(target.beside, namesakes):
                if (identity := files.identity(path)) and identity in inputs:
                    raise UsageError(f"{path} is an input too, and would be lost; write to another place")
        require_replaceable(target.manifest_path)
        for name in (target.shard_name(split, 0) for split in target.splits):
            self.require_free(name)
            require_replaceable(target.beside(name))
        self.check_leftovers({name for name in namesakes if name in self.names or target.is_named(name)})

    def check_leftovers(self, replaced: set[str]) -> None:
        """Stop at a file that would stay, and that a loader could take for a part of the new dataset."""
        target = self._target
        for name in sorted(set(self.namesakes()) - replaced):
            if name in self.names and not target.supersedes(name):
                problem = "is of an earlier run in another format, and would stay with no manifest"
            elif name not in self.names and target.is_shard(name):
                problem = "is named like a shard, and would be read with the new ones"
            else:
                continue
            stop(f"{target.beside(name)} {problem}; remove it, or choose another place", OutputError)
            return

    def require_free(self, name: str) -> None:
        path = self._target.beside(name)
        if name in self.names or name.startswith(SIDECAR) or not files.exists(path):
            return
        if owner := owner_of(path, but=self._target.manifest_path):
            raise OutputError(f"{path} belongs to {owner}, and would be lost; remove both, or choose another place")
        if not self._target.is_named(name):
            raise OutputError(
                f"{path} is not a file that tokcli wrote for {self._target.path}, and would be lost; "
                "remove it, or choose another place"
            )

    def namesakes(self) -> list[str]:
        with contextlib.suppress(OSError):
            return list(filter(self._target.may_name, files.list_directory(self._target.directory)))
        return []

    def _has_size(self, name: str, size: int) -> bool:
        path = self._target.beside(name)
        return not files.is_file(path) or files.size(path) == size


def owner_of(path: str, *, but: str = "") -> str | None:
    """Find the manifest that lists this file, if there is one."""
    found = (place for place in manifest_paths(path) if place != but and is_manifest(place))
    return next((place for place in found if name_in(place, path) in listed_names(place)), None)


def outdated_by(path: str) -> list[str]:
    """Return the manifest and the journal that become false when a plain file is written at this path.

    One shard of a larger dataset cannot be replaced so.
    """
    owner, own = owner_of(path), f"{path}.{MANIFEST}"
    with contextlib.suppress(InputError):
        if owner and owner != own and sum(len(one.files) for one in read_manifest(owner).shards) > 1:
            raise OutputError(f"{path} belongs to {owner}, and would be lost; remove both, or choose another place")
    is_noted = os.path.basename(path) in listed_names(journal_path(own))
    sidecar = os.path.join(os.path.dirname(path), sidecar_name(os.path.basename(path)))
    return ([owner] if owner else []) + [journal_path(own)] * is_noted + [sidecar] * files.exists(sidecar)


@contextlib.contextmanager
def transaction(
    target: Target, sources: Sequence[Source], slice_: tuple[int, int] | None = None, *, waits: bool = False
) -> Iterator["Transaction"]:
    """Lock the target, and refuse it if anything there would be lost. With `waits`, wait for another writer."""
    if target.directory and (target.has_numbers or target.val_fraction or target.is_directory):
        output.make_directories(target.directory)
    with files.store_of(target.path).locked(target.lock_path, target.path, waits=waits) as require_lock:
        opened = Transaction(target, require_lock)
        opened.ownership.check(sources, slice_)
        try:
            yield opened
        finally:
            opened.discard_unnoted()


class Transaction:
    """Holds a run's new files under hidden names, and swaps them in for the old dataset at the end."""

    def __init__(self, target: Target, require_lock: Callable[[], None]) -> None:
        self._target, self._require_lock, self._store = target, require_lock, files.store_of(target.path)
        self._tag = f"{zlib.crc32(os.fsencode(os.path.basename(target.manifest_path))):08x}-dataset"
        self._journal = Journal(target.manifest_path, self._tag, syncs=target.syncs)
        self._unnoted: dict[str, PendingFile] = {}  # these are of no use to a later run
        self._job: Any = None
        self._kept: Sequence[JournalEntry] = ()
        self._has_begun = False
        self._look()
        if self.notes.is_swapping:
            self._complete_earlier_swap()
            self._look()

    def begin(self, job: Any, kept: Sequence[JournalEntry] = ()) -> None:
        """Start on a job. Of the hidden files that earlier runs left, only the `kept` shards stay."""
        self._job, self._kept = job, kept
        names = (os.path.basename(self._hidden(file.name)) for entry in kept for file in entry.shard.all_files)
        output.remove_partial_files(self._target.directory, self._tag, but=frozenset(names))

    def has(self, file: StoredFile) -> bool:
        """Tell whether a finished file is there, under its hidden name or its own."""
        hidden = self._hidden(file.name)
        return file.is_at(hidden if files.exists(hidden) else self._target.beside(file.name))

    def new_file(self, name: str) -> PendingFile:
        self.ownership.require_free(name)
        path = self._target.beside(name)
        file = self._unnoted[name] = pending_file(self._at_top(name), self._tag, syncs=self._target.syncs)
        if self._store.is_remote and not self._has_manifest and not files.exists(path):
            # A rename in a bucket is a copy. With nothing to keep, the file is uploaded under its own name.
            self._start_journal()
            self._journal.claim(name)
            file.destination = path
        return file

    def take_in(self, paths: dict[str, str]) -> None:
        """Make finished files from elsewhere the new dataset's. `paths` has each one's path by its new name."""
        self._for_each(self.ownership.require_free, paths)
        self._for_each(lambda name: self._store.move(paths[name], self._hidden(name)), paths)

    def keep_if_same(self, shard: Shard) -> None:
        """Leave untouched the files that have come out as they were."""
        for file in shard.all_files:
            path = self._target.beside(file.name)
            if self._unnoted[file.name].destination != path and file.is_at(path):
                self._unnoted.pop(file.name).discard()

    def add(self, entry: JournalEntry) -> None:
        """Note a finished shard before it takes its name, so that none is ever there without a note of it."""
        stop_if_strict()
        self._require_lock()
        self._start_journal()
        self._journal.add(entry)
        for file in entry.shard.all_files:
            self._unnoted.pop(file.name, None)
            if not self._has_manifest:
                self._publish(file.name)

    def commit(self, manifest: Manifest) -> None:
        target, names = self._target, [file.name for file in manifest.files]
        self.ownership.check_leftovers(set(names))
        stop_if_strict()
        self._require_lock()
        name = os.path.basename(target.manifest_path)
        file = self._unnoted[name] = pending_file(target.manifest_path, self._tag, syncs=target.syncs)
        file.write_at(0, manifest.to_bytes())
        file.close()
        if self._has_begun:
            self._sync()
        self._start_journal()
        self._unnoted.clear()
        self._journal.note_swap(names)
        self._swap(manifest)

    def clean_up(self) -> None:
        """Remove what unfinished runs have left beside a finished dataset."""
        output.remove_partial_files(self._target.directory, self._tag)
        output.remove_directory(self._target.slices_directory)
        self._journal.remove()

    def discard_unnoted(self) -> None:
        for file in self._unnoted.values():
            file.discard()

    def _look(self) -> None:
        self._has_manifest = is_manifest(self._target.manifest_path)
        self.earlier, self.notes = _manifest_at(self._target.manifest_path), self._journal.read()
        self.ownership = Ownership(self._target, self.earlier, self._journal.names())

    def _complete_earlier_swap(self) -> None:
        manifest = _manifest_at(self._hidden(os.path.basename(self._target.manifest_path)))
        if manifest and all(map(self.has, manifest.files)):
            self._swap(manifest)

    def _swap(self, manifest: Manifest) -> None:
        if files.exists(self._target.manifest_path):
            output.remove(self._target.manifest_path)
            self._sync()
        self._for_each(self._publish, [file.name for file in manifest.files])
        self._for_each(output.remove, map(self._target.beside, self._outdated(manifest)))
        self._sync()
        self._publish(os.path.basename(self._target.manifest_path))
        self._sync()
        self.clean_up()

    def _outdated(self, manifest: Manifest) -> list[str]:
        """A loader that takes train_*.bin would read an earlier run's spare shards with the new ones, and its val.bin
        would hold what is now in train.
        """
        return list(filter(self._target.supersedes, self.ownership.names - {file.name for file in manifest.files}))

    def _start_journal(self) -> None:
        if not self._has_begun:
            self._journal.start(self._job, self.ownership.names, self._kept)
            self._has_begun = True

    def _publish(self, name: str) -> None:
        if files.exists(self._hidden(name)):
            if folder := os.path.dirname(name):
                output.make_directories(self._target.beside(folder))
            self._store.move(self._hidden(name), self._target.beside(name))
            if folder and self._target.syncs:
                self._store.sync_directory(self._target.beside(folder))

    def _for_each(self, step: Callable[[str], None], names: Iterable[str]) -> None:
        list(self._store.each(step, names))

    def _hidden(self, name: str) -> str:
        return partial_path(self._at_top(name), self._tag)

    def _at_top(self, name: str) -> str:
        """All hidden files wait beside the manifest, also those that are bound for a folder."""
        return self._target.beside(os.path.basename(name))

    def _sync(self) -> None:
        if self._target.syncs:
            self._store.sync_directory(self._target.directory)


def _manifest_at(path: str) -> Manifest | None:
    try:
        return read_manifest(path)
    except InputError:
        return None
