"""The place where shards go: what must not be lost there, and what earlier runs have left."""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

from tokcli.corpus.sources import Source
from tokcli.dataset.formats import dtype_name
from tokcli.dataset.manifest import Manifest, read_manifest
from tokcli.dataset.target import MANIFEST, Target, index_name, is_manifest
from tokcli.dataset.writing.journal import Journal, Notes
from tokcli.errors import InputError, OutputError, UsageError, plural, warn
from tokcli.storage.output import atomic_output, check_writable, move, remove, reporting_failure


def with_layout(target: Target, settings: dict[str, Any]) -> dict[str, Any]:
    """The settings as a manifest has them."""
    layout = {
        "format": target.format,
        "dtype": dtype_name(target.width, target.format) if target.width else None,
        "shard_tokens": target.shard_tokens,
        "val_fraction": target.val_fraction,
        "seed": target.seed,
    }
    whole: dict[str, Any] = as_json(layout | settings)
    return whole


def as_json(value: Any) -> Any:
    """As it will be when it is read back."""
    return json.loads(json.dumps(value))


class OutputDirectory:
    def __init__(self, target: Target) -> None:
        self._target = target
        self.journal = Journal(target)

    def check(self, sources: Sequence[Source]) -> None:
        target = self._target
        if target.directory and (target.has_numbers or target.val_fraction):
            with reporting_failure(target.path):
                os.makedirs(target.directory, exist_ok=True)
        for name in (target.beside(target.shard_name(split, 0)) for split in target.splits):
            check_writable(name)
            if (owner := f"{name}.{MANIFEST}") != target.manifest_path and is_manifest(owner):
                raise OutputError(f"{name} belongs to {owner}, and would be lost; remove both, or choose another place")
        check_writable(target.manifest_path)
        if os.path.exists(target.manifest_path) and not is_manifest(target.manifest_path):
            raise OutputError(f"{target.manifest_path} is not tokcli's, and would be lost; choose another place")
        inputs = {os.path.realpath(source.path) for source in sources if source.path}
        for name in self._namesakes():
            if self._is_shard(name) and os.path.realpath(target.beside(name)) in inputs:
                raise UsageError(f"{target.beside(name)} is an input too, and would be lost; write to another place")

    def earlier_manifest(self) -> Manifest | None:
        try:
            return read_manifest(self._target.manifest_path) if is_manifest(self._target.manifest_path) else None
        except InputError:
            return None  # it is about to be replaced

    def earlier_files(self) -> list[str]:
        """All that earlier runs are known to have written, finished or not."""
        earlier, notes = self.earlier_manifest(), self.journal.read()
        files = [*(earlier.files if earlier else ()), *(file for entry in notes.entries for file in entry.shard.files)]
        return sorted({*notes.earlier_files, *(file.name for file in files)})

    @contextlib.contextmanager
    def slices_in_progress(self, *, keeps_earlier: bool) -> Iterator[None]:
        """Make their directory. If the run fails, it stays for --resume unless it is empty."""
        if not keeps_earlier:
            self._remove_slices()
        with reporting_failure(self._target.path):
            os.makedirs(self._target.slices_directory, exist_ok=True)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                os.rmdir(self._target.slices_directory)

    def move_in(self, new_names: dict[str, str], manifest: Manifest) -> None:
        """Give finished files their names here, and write the manifest last."""
        earlier = self.earlier_files()
        self.journal.start(Notes(None, sorted({*earlier, *new_names.values()}), []))
        remove(self._target.manifest_path)
        for path, name in new_names.items():
            move(path, self._target.beside(name))
        with atomic_output(self._target.manifest_path) as write:
            write(manifest.to_bytes())
        self.clean_up(earlier, manifest)

    def clean_up(self, earlier_files: list[str], manifest: Manifest) -> None:
        """A loader that takes train_*.bin would read an earlier run's spare shards with the new ones."""
        current = {file.name for file in manifest.files}
        spare = [name for name in self._namesakes() if name not in current and self._is_shard(name)]
        for name in set(spare) & set(earlier_files):
            remove(self._target.beside(name))
        self.journal.remove()
        self._remove_slices()
        left = [name for name in self._namesakes() if name not in current and (name in spare or name in earlier_files)]
        if left:
            place = self._target.beside(left[0])
            warn(f"kept {plural(len(left), 'file')} of an earlier run, such as {place}; remove what is outdated")

    def _remove_slices(self) -> None:
        if os.path.isdir(self._target.slices_directory):
            import shutil

            shutil.rmtree(self._target.slices_directory, ignore_errors=True)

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
