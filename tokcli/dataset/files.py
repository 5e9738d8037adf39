"""What each file of ids is: its format, its width, its manifest, and whether it goes on from the file before.

A folder may hold several datasets. The slices of a job array, each with its manifest, are one.
"""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import islice, pairwise
from typing import Any, NamedTuple

from tokcli.core.background import Background
from tokcli.core.errors import InputError, flag, note, plural, stop
from tokcli.corpus.listing import open_paths
from tokcli.corpus.skipped import JOURNAL, MANIFEST, is_manifest, journal_path, journals_in, listed_names
from tokcli.corpus.sources import DATA_SUFFIXES, Source, suffix_of
from tokcli.dataset.formats import format_for, format_named
from tokcli.dataset.formats.base import Format
from tokcli.dataset.manifest import Manifest, Shard, keeps_ids, read_manifest
from tokcli.dataset.target import manifest_paths, name_in
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.engine.text.byte_alphabet import to_text
from tokcli.rows.table import TRAIN, VAL
from tokcli.storage import files
from tokcli.storage import files as storage
from tokcli.storage.checksums import Checksum
from tokcli.storage.input import reporting
from tokcli.storage.urls import is_pattern

_SLICES_SHOWN, _FOLDERS_TRIED = 20, 4

_HELD_OUT_NAME = r"(?<![a-z])(?:val|valid|validation|test)(?![a-z])(?!.*[^a-z]train(?![a-z]))"
_INDEX_MAGIC = b"MMIDIDX"
_BINARY = (".bin", ".npy", ".ds")
_WEIGHTS = (b"PK\3\4", b"\x80\2\x8a\n")  # PyTorch's files are a zip or a pickle.
_OF_A_MODEL = ("tokenizer.json", "tokenizer_config.json", "config.json")
_NEVER_DATA = r"(?i)\A(readme|licen[cs]e|tokenizer)|\.(md|log|out|err|sh|toml|ya?ml|pkl)\Z"
_BESIDE_DS = (".ds.index", ".ds.metadata", ".ds.loss")


def manifests_in(directory: str) -> dict[str, Manifest]:
    """Read a folder's manifests by path, in the order of their slices. There are none if it is a folder of files."""
    manifests, others = _listed(directory)
    if not manifests:  # each slice may have a folder of its own
        below = [_listed(path)[0] for path in others if files.is_directory(path)]
        manifests = {path: manifest for found in below for path, manifest in found.items() if manifest.slice}
        others = [path for path in others if path not in set(map(os.path.dirname, manifests))]
    are_slices = any(manifest.slice for manifest in manifests.values())
    if not (are_slices or os.path.join(directory, MANIFEST) in manifests or _are_beside(others, manifests)):
        return {}
    if others:
        first = os.path.basename(others[0])
        note(f"Left out {plural(len(others), 'file')} that the manifest does not list, such as {first}")
    return dict(sorted(manifests.items(), key=lambda entry: entry[1].slice or (0, 0)))


def holding_datasets(paths: Iterable[str]) -> list[bool]:
    """Tell for each path whether it is a manifest, a file of ids, or a folder whose data is encoded."""
    names_in = cache(lambda place: listed_names(place) if files.is_file(place) else ())

    def is_listed(path: str) -> bool:
        places = (place for manifest in manifest_paths(path) for place in (manifest, journal_path(manifest)))
        return any(name_in(place, path) in names_in(place) for place in places)

    return [
        _is_encoded(path) if files.is_directory(path) else is_manifest(path) or is_listed(path) or _is_of_ids(path)
        for path in map(_first_match, paths)
    ]


def _first_match(path: str) -> str:
    found = files.store_of(path).named_by(path)[0] if is_pattern(path) and "*" in path else path
    return found if isinstance(found, str) else found.path or path


def holds_dataset(path: str) -> bool:
    """This is for a place where a tokenizer may be meant too. Its folder may hold weights, or some encoded text."""
    is_model = files.is_directory(path) and any(files.exists(os.path.join(path, name)) for name in _OF_A_MODEL)
    return is_manifest(os.path.join(path, MANIFEST)) if is_model else holding_datasets([path])[0]


def _is_encoded(directory: str) -> bool:
    manifests, others = _listed(directory)
    if not manifests:
        below = [os.path.join(path, MANIFEST) for path in others if not suffix_of(path)][:_FOLDERS_TRIED]
        return bool(_foreign_shards(others)) or any(is_manifest(path) and read_manifest(path).slice for path in below)
    return any(manifest.slice for manifest in manifests.values()) or _are_beside(others, manifests)


def _are_beside(others: Sequence[str], manifests: Mapping[str, Manifest]) -> bool:
    """Tell notes and logs beside a dataset from a corpus that has had some of its text encoded into its own folder."""
    inputs = {os.path.basename(str(entry.get("name"))) for one in manifests.values() for entry in one.inputs}
    return _weigh_less(others, sum(file.bytes for one in manifests.values() for file in one.files), inputs)


def _weigh_less(paths: Sequence[str], size: int, inputs: Collection[str] = ()) -> bool:
    for path in paths:
        with reporting(path):
            is_folder = files.is_directory(path)
            for name in files.store_of(path).folder(path, (), honours_gitignore=False).files if is_folder else [path]:
                size -= 0 if re.search(_NEVER_DATA, os.path.basename(name)) else files.size(name)
                if size < 0 or os.path.basename(name) in inputs:
                    return False
    return True


def _foreign_shards(paths: Sequence[str]) -> list[str]:
    """Choose the shards among the files of a folder that has no manifest."""
    held_out = [path for path in paths if os.path.basename(path) == VAL and files.is_directory(path)]
    paths = [path for path in paths if path not in held_out] + [one for path in held_out for one in _listed(path)[1]]
    shards = [path for path in paths if path.endswith(_BINARY)]
    if not (shards and _is_of_ids(shards[0])):
        return []
    others = [path for path in paths if not path.endswith((*_BINARY, ".idx", *_BESIDE_DS))]
    return shards if _weigh_less(others, sum(map(files.size, shards))) else []


def _is_of_ids(path: str) -> bool:
    """Tell another tool's binary ids from weights, or from text with an odd name."""
    if suffix_of(path) in DATA_SUFFIXES:  # This saves a request for each file of a corpus.
        return False
    if path.endswith(_BESIDE_DS) or _is_index(path) or (not files.exists(path) and _is_index(path + ".idx")):
        return True
    head = files.read_start(path, 1 << 12) if path.endswith(_BINARY) else b""
    is_text = (
        b"\0" not in head and to_text(head[:-3]).replace("\n", "").replace("\t", "").replace("\r", "").isprintable()
    )
    return not (is_text or head.startswith(_WEIGHTS))


def apparent_width(head: bytes) -> int | None:
    """Tell ids of four or eight bytes by their upper halves, which are all but zero. Two bytes have no such sign."""
    for width in (8, 4):
        numbers = [int.from_bytes(head[at : at + width], "little") for at in range(0, len(head[:4096]) - 7, width)]
        if len(numbers) > 1 and 16 <= max(numbers) < 1 << 20 and any(number & 0xFFF0 for number in numbers):
            return width
    return None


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
        raise InputError(
            f"{place} is of a run that did not finish; run its encode command again with {flag('--resume', True)}"
        )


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


class Listing(NamedTuple):
    """A shard's place in its manifest."""

    path: str
    manifest: Manifest
    number: int

    @property
    def shard(self) -> Shard:
        return self.manifest.shards[self.number]

    def precedes(self, other: "Listing") -> bool:
        """Tell whether a document may run on from this shard into the other."""
        is_next = (self.path, self.number + 1, self.shard.split) == (other.path, other.number, other.shard.split)
        return is_next and format_named(self.manifest.settings["format"]).is_flat


class IdFile(NamedTuple):
    """One file of ids, with what its name, its manifest and the flags say about it."""

    source: Source
    format: Format
    may_have_header: bool = False  # nothing has said what it is, so its first bytes may
    width: int | None = None
    listing: Listing | None = None
    continues: bool = False

    @property
    def split(self) -> str:
        """With no manifest, the name tells, as with nanoGPT's val.bin."""
        if self.listing:
            return self.listing.shard.split
        folder, name = os.path.split(self.source.name)
        return VAL if os.path.basename(folder) == VAL or re.search(_HELD_OUT_NAME, name) else TRAIN

    @property
    def settings(self) -> dict[str, Any]:
        return self.listing.manifest.settings if self.listing else {}

    @property
    def names_tokenizer(self) -> bool:
        return bool(self.listing and self.listing.manifest.tokenizer["sha256"])

    @property
    def sidecar_path(self) -> str:
        sidecar = self.listing and self.listing.shard.sidecar
        return os.path.join(os.path.dirname(self.listing.path), sidecar.name) if self.listing and sidecar else ""

    def checksummed(self, background: Background | None) -> "IdFile":
        """Have the file hashed as it is read, if a manifest lists it."""
        if not (self.listing and self.source.file):
            return self
        read_again = None if self.source.is_remote else self.source.file.read
        checksum = Checksum(self.listing.shard.files[0].algorithm, read_again, background if read_again else None)
        return self._replace(source=self.source._replace(checksum=checksum))

    def check_checksums(self) -> None:
        """Compare the file with its manifest, once all of it has been read."""
        if self.listing and self.source.checksum:
            self._check(self.source.checksum.so_far()[1] == self.listing.shard.files[0].checksum)

    def check_ahead(self) -> None:
        """Compare the file with its manifest before it is used, which takes a reading of its own."""
        if self.listing:
            self._check(self.listing.shard.files[0].is_at(self.source.name))

    def check_others(self) -> None:
        """Compare the shard's index with its manifest."""
        if self.listing:
            self._check(True)

    def _check(self, are_ids_intact: bool) -> None:
        assert self.listing
        others = (
            (os.path.join(os.path.dirname(self.listing.path), one.name), one) for one in self.listing.shard.files[1:]
        )
        for name in [self.source.name] * (not are_ids_intact) + [path for path, one in others if not one.is_at(path)]:
            stop(f"{name} does not have the checksum in {self.listing.path}; copy it again, or encode it again")


def open_id_files(paths: Sequence[str], chosen_format: str | None) -> list[IdFile]:
    """A manifest or a folder stands for its shards, and Megatron's .idx or its bare prefix for the .bin."""
    listings, files = cache(_listings), []
    is_unfinished = cache(lambda place: storage.exists(journal_path(place)))
    for number, path in enumerate(paths):
        for source in open_paths(_data_files(path), takes_binary=True):
            if source.path and (_is_index(source.path) or source.path.endswith(_BESIDE_DS)):
                continue  # it was met in a directory, beside its ids
            places = manifest_paths(source.path) if source.path else []
            places = [] if source.is_remote and "?" in (source.path or "") else places  # It is signed for one file.
            names = {place: name_in(place, source.path or "") for place in places}
            for place in filter(is_unfinished, names):
                refuse_unfinished(place, names[place])
            listing = next(filter(None, (listings(place).get(name) for place, name in names.items())), None)
            files.append(_identified(source._replace(input=number), chosen_format, listing))
    for index, (file, following) in enumerate(pairwise(files)):
        if file.listing and following.listing and file.listing.precedes(following.listing):
            files[index] = file._replace(continues=file.format.is_flat)
    _check_gaps([file.listing for file in files if file.listing], any(map(storage.is_directory, paths)))
    return files


def for_training(files: Sequence[IdFile], paths: Sequence[str]) -> list[IdFile]:
    """Leave out the held-out shards of a folder or a manifest. Those that are named by themselves stay."""
    with_train = {file.source.input for file in files if file.split == TRAIN}
    wholes = {at for at in with_train if paths[at].endswith(MANIFEST) or storage.is_directory(paths[at])}
    held_out = [file.source.name for file in files if file.split != TRAIN and file.source.input in wholes]
    if held_out:
        note(f"Left out the held-out split; name its shards, such as {held_out[0]}, to have it")
    return [file for file in files if file.split == TRAIN or file.source.input not in wholes]


def other_tokenizers(files: Iterable[IdFile], pipeline: Pipeline, *, of_targets: bool = False) -> Iterator[str]:
    """Name the manifests whose ids mean something else to this tokenizer."""
    listings = {file.listing.path: file.listing.manifest for file in files if file.listing}
    makers = {path: one.settings.get("target" * of_targets, one.tokenizer) for path, one in listings.items()}
    for path, maker in {maker["sha256"]: (path, maker) for path, maker in makers.items()}.values():
        if not keeps_ids(pipeline, maker):
            figures = f"hash {maker['sha256'][:12]}, {maker['vocab_size']:,} tokens"
            yield f"{path} says that another tokenizer made these ids ({figures})"


def _data_files(path: str) -> list[str]:
    if path.endswith(MANIFEST):
        refuse_unfinished(path)
    if is_manifest(path):
        return [name for name, _ in shards_of({path: read_manifest(path)})]
    if storage.is_directory(path):
        return [name for name, _ in shards_of(manifests_in(path))] or _foreign_shards(_listed(path)[1]) or [path]
    if path.endswith(_BESIDE_DS):
        return [path.rpartition(".")[0]]
    if _is_index(path):
        data = path.removesuffix(".idx") + ".bin"
        for place in manifest_paths(data):  # a swap that was cut short may have removed the ids already
            refuse_unfinished(place, os.path.basename(path))
        return [data]
    return [path + ".bin" if not storage.exists(path) and _is_index(path + ".idx") else path]


def _check_gaps(listings: list[Listing], is_folder: bool) -> None:
    """One shard or one slice may be wanted alone. Several are taken to be meant as a whole."""
    manifests = {listing.path: listing.manifest for listing in listings}
    given: dict[str, set[int]] = {path: set() for path in manifests}
    for listing in listings:
        given[listing.path].add(listing.number)
    for path, numbers in given.items():
        shards, low, high = shards_of({path: manifests[path]}), min(numbers), max(numbers)
        left_out = (at for at in range(len(shards)) if at not in numbers and len(numbers) > 1)
        if missing := [shards[at][0] for at in left_out if low < at < high or not storage.exists(shards[at][0])]:
            stop(f"{path} lists {plural(len(missing), 'more shard')}, such as {missing[0]}; give all of them")
    slices = {path: manifest for path, manifest in manifests.items() if manifest.slice}
    for problem in slice_problems(slices) if len(slices) > 1 or is_folder else ():
        stop(problem)


def _is_index(path: str) -> bool:
    return path.endswith(".idx") and storage.read_start(path, len(_INDEX_MAGIC)) == _INDEX_MAGIC


def _listings(path: str) -> dict[str, Listing]:
    if not is_manifest(path):
        return {}
    try:
        manifest = read_manifest(path)
    except InputError as error:
        stop(str(error))
        return {}
    return {shard.files[0].name: Listing(path, manifest, number) for number, shard in enumerate(manifest.shards)}


def _identified(source: Source, chosen: str | None, listing: Listing | None) -> IdFile:
    if listing and source.size != (size := listing.shard.files[0].bytes):
        stop(f"{source.name} has {source.size:,} bytes, and {listing.path} says {size:,}; copy it again")
        listing = None
    if listing:
        settings = listing.manifest.settings
        format_ = format_named(chosen or settings["format"])
        return IdFile(source, format_, False, 2 if settings["dtype"] == "uint16" else 4, listing)
    if not chosen and source.path and source.path.endswith(".bin") and _is_index(source.path[:-4] + ".idx"):
        return IdFile(source, format_named("megatron"))
    return IdFile(source, format_for(source.name, chosen), may_have_header=not chosen)
