"""Finding the datasets in a folder. The slices of a job array, each with its manifest, are one dataset."""

import os
from collections.abc import Mapping
from itertools import islice

from tokcli.corpus.own_files import JOURNAL, MANIFEST, is_manifest, journal_path, journals_in, listed_names
from tokcli.dataset.manifest import Manifest, Shard, read_manifest
from tokcli.dataset.target import manifest_paths, name_in
from tokcli.errors import InputError, note, plural
from tokcli.rows.table import TRAIN, VAL
from tokcli.storage import files
from tokcli.storage.input import reporting

_SLICES_SHOWN = 20


def manifests_in(directory: str) -> dict[str, Manifest]:
    """Read a folder's manifests by path, in the order of their slices. There are none if it is a folder of files."""
    manifests, others = _listed(directory)
    if not manifests:  # each slice may have a folder of its own
        below = [_listed(path)[0] for path in others if files.is_directory(path)]
        manifests = {path: manifest for found in below for path, manifest in found.items() if manifest.slice}
        others = [path for path in others if path not in set(map(os.path.dirname, manifests))]
    are_slices = any(manifest.slice for manifest in manifests.values())
    if others and not are_slices and os.path.join(directory, MANIFEST) not in manifests:
        return {}
    if others:
        first = os.path.basename(others[0])
        note(f"Left out {plural(len(others), 'file')} that the manifest does not list, such as {first}")
    return dict(sorted(manifests.items(), key=lambda entry: entry[1].slice or (0, 0)))


def holds_dataset(path: str) -> bool:
    """Tell whether a path is a manifest, a shard, or a folder whose data is all encoded."""
    if not files.is_directory(path):
        places = (place for manifest in manifest_paths(path) for place in (manifest, journal_path(manifest)))
        return is_manifest(path) or any(
            files.is_file(place) and name_in(place, path) in listed_names(place) for place in places
        )
    with reporting(path):
        names = [name for name in files.list_directory(path) if not name.startswith(".")]
        paths = [os.path.join(path, name) for name in names]
        manifests = [*filter(is_manifest, paths), *journals_in(path)]
        if manifests:
            ours = {name for manifest in manifests for name in (os.path.basename(manifest), *listed_names(manifest))}
            return {name.partition("/")[0] for name in ours} >= set(names) or any(
                is_manifest(one) and read_manifest(one).slice for one in manifests
            )
        if paths and os.path.basename(path.rstrip("/")) == VAL and all(".ds" in name for name in names):
            return holds_dataset(min(paths))
        return bool(paths) and all(is_manifest(os.path.join(one, MANIFEST)) for one in paths)


def shards_of(manifests: Mapping[str, Manifest]) -> list[tuple[str, Shard]]:
    """List each shard with its path. As in one dataset, all slices' training shards come before the held-out ones."""
    shards = [
        (os.path.join(os.path.dirname(path), shard.files[0].name), shard)
        for path, manifest in manifests.items()
        for shard in manifest.shards
    ]
    are_slices = all(manifest.slice for manifest in manifests.values())
    return sorted(shards, key=lambda entry: entry[1].split != TRAIN) if are_slices else shards


def slice_problems(manifests: Mapping[str, Manifest]) -> list[str]:
    """Say what keeps these slices from being one whole dataset."""
    slices = {path: manifest.slice for path, manifest in manifests.items() if manifest.slice}
    if not slices:
        return []
    first, count = next((path, of) for path, (_, of) in slices.items())

    def made_with(manifest: Manifest) -> object:
        return manifest.tokenizer, manifest.settings | {
            "slice": manifest.slice and manifest.slice[1],
            "tokenizer_name": 0,
        }

    if other := next((path for path in manifests if made_with(manifests[path]) != made_with(manifests[first])), None):
        return [f"{other} and {first} are not slices of one job, since their settings differ; remove the outdated one"]
    numbers, problems = [number for number, _ in slices.values()], []
    if missing := count - len(present := set(numbers)):
        shown = islice((f"{number}/{count}" for number in range(count) if number not in present), _SLICES_SHOWN)
        more = " and more" * (missing > _SLICES_SHOWN)
        problems.append(
            f"the dataset lacks {plural(missing, 'slice')}: {', '.join(shown)}{more}; encode what is missing"
        )
    if len(present) < len(numbers):
        twice = next(number for number in numbers if numbers.count(number) > 1)
        problems.append(f"the dataset holds slice {twice}/{count} more than once; remove the copies")
    return problems


def refuse_unfinished(manifest_path: str, name: str | None = None) -> None:
    """Refuse a dataset that has a journal and no manifest; with `name`, only if the journal lists that file."""
    journal = journal_path(manifest_path)
    if files.exists(journal) and not files.exists(manifest_path) and (name is None or name in listed_names(journal)):
        place = os.path.join(os.path.dirname(manifest_path), name or "") or "."
        raise InputError(f"{place} is of a run that did not finish; run its encode command again with --resume")


def _listed(directory: str) -> tuple[dict[str, Manifest], list[str]]:
    """Return a folder's own manifests, and the paths that they do not list."""
    with reporting(directory):
        for journal in journals_in(directory):
            refuse_unfinished(os.path.join(directory, os.path.basename(journal)[1:].removesuffix(JOURNAL) + MANIFEST))
        names = [name for name in files.list_directory(directory) if not name.startswith(".")]
    paths = [os.path.join(directory, name) for name in names]
    manifests = {path: read_manifest(path) for path in paths if is_manifest(path)}
    known = {file.name.partition("/")[0] for manifest in manifests.values() for file in manifest.files}
    return manifests, [
        path for name, path in zip(names, paths, strict=True) if name not in known and path not in manifests
    ]
