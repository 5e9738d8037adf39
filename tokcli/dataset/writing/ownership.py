"""Which files a run may replace or remove: those that its command names, and those that an earlier run wrote."""

import contextlib
import os
from collections.abc import Sequence

from tokcli.corpus.own_files import MANIFEST, is_manifest, journal_path, listed_names
from tokcli.corpus.sources import Source
from tokcli.dataset.manifest import Manifest, read_manifest
from tokcli.dataset.target import Target, manifest_paths, name_in
from tokcli.errors import InputError, OutputError, UsageError, stop
from tokcli.storage import files
from tokcli.storage.local import require_replaceable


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
                f"own in one folder, as in -o {target.name_for_slice(slice_[0])}, and the folder is then one dataset"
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
        if name in self.names or not files.exists(path):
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
        if owner and owner != own and len(read_manifest(owner).files) > 1:
            raise OutputError(f"{path} belongs to {owner}, and would be lost; remove both, or choose another place")
    is_noted = os.path.basename(path) in listed_names(journal_path(own))
    return ([owner] if owner else []) + [journal_path(own)] * is_noted
