"""What each file of ids is: its format, its width, its manifest, and whether it goes on from the file before."""

import os
from collections.abc import Iterator, Sequence
from functools import cache
from hashlib import sha256
from itertools import pairwise
from typing import NamedTuple

from tokcli.corpus.sources import Source, open_paths
from tokcli.dataset.formats import FLAT_FORMATS, format_for
from tokcli.dataset.manifest import Manifest, Shard, StoredFile, read_manifest
from tokcli.dataset.target import JOURNAL_SUFFIX, MANIFEST, index_name, is_manifest, manifest_paths
from tokcli.errors import InputError, plural, warn

_INDEX_MAGIC = b"MMIDIDX"


class Listing(NamedTuple):
    path: str
    manifest: Manifest
    number: int

    @property
    def shard(self) -> Shard:
        return self.manifest.shards[self.number]

    def precedes(self, other: "Listing") -> bool:
        """Whether a document may run on from this shard into the other."""
        is_next = (self.path, self.number + 1, self.shard.split) == (other.path, other.number, other.shard.split)
        return is_next and self.manifest.settings["format"] in FLAT_FORMATS


class IdFile(NamedTuple):
    source: Source
    format: str
    may_have_header: bool = False  # nothing has said what it is, so its first bytes may
    width: int | None = None
    listing: Listing | None = None
    continues: bool = False


def open_id_files(paths: Sequence[str], chosen_format: str | None) -> list[IdFile]:
    """A manifest stands for its shards, and Megatron's .idx or its bare prefix for the .bin."""
    listings = cache(_listings)
    sources = open_paths([name for path in paths for name in _data_files(path)], takes_binary=True)
    files = []
    for source in sources:
        if source.path and _is_index(source.path):
            continue  # met in a directory, beside its ids
        places = manifest_paths(source.path) if source.path else []
        found = (listings(place).get(os.path.basename(source.name)) for place in places)
        files.append(_identified(source, chosen_format, next(filter(None, found), None)))
    for index, (file, following) in enumerate(pairwise(files)):
        if file.listing and following.listing and file.listing.precedes(following.listing):
            files[index] = file._replace(continues=file.format in FLAT_FORMATS)
    return files


def _data_files(path: str) -> list[str]:
    if is_manifest(path):
        return [os.path.join(os.path.dirname(path), shard.files[0].name) for shard in read_manifest(path).shards]
    if os.path.isdir(path) and os.access(path, os.R_OK):
        return _listed_in(path) or [path]
    if _is_index(path):
        return [path.removesuffix(".idx") + ".bin"]
    return [path + ".bin" if not os.path.exists(path) and _is_index(path + ".idx") else path]


def _listed_in(directory: str) -> list[str]:
    """Where there are manifests, they say what belongs to the corpus and what is missing from it."""
    names = sorted(os.listdir(directory))
    if any(name.startswith(".") and name.endswith(JOURNAL_SUFFIX) for name in names):
        warn(f"{directory} holds the shards of a run that did not finish; finish it with encode --resume")
    manifests = list(filter(is_manifest, (os.path.join(directory, name) for name in names)))
    known = {
        *map(os.path.basename, manifests),
        *(file.name for path in manifests for file in read_manifest(path).files),
    }
    others = [name for name in names if name not in known and not name.startswith(".")]
    if os.path.join(directory, MANIFEST) not in manifests and others:
        return []
    if others:
        warn(f"left out {plural(len(others), 'file')} that the manifest does not list, such as {others[0]}")
    return [name for path in manifests for name in _data_files(path)]


def _is_index(path: str) -> bool:
    if not (path.endswith(".idx") and os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as stream:
        return stream.read(len(_INDEX_MAGIC)) == _INDEX_MAGIC


def _listings(path: str) -> dict[str, Listing]:
    if not is_manifest(path):
        return {}
    try:
        manifest = read_manifest(path)
    except InputError as error:
        warn(f"{error}. Its shards are decoded unchecked")
        return {}
    return {shard.files[0].name: Listing(path, manifest, number) for number, shard in enumerate(manifest.shards)}


def _identified(source: Source, chosen: str | None, listing: Listing | None) -> IdFile:
    if listing and source.size != (size := listing.shard.files[0].bytes):
        warn(f"{source.name} has {source.size:,} bytes, and {listing.path} says {size:,}; it is cut short or replaced")
        listing = None
    if listing:
        settings = listing.manifest.settings
        source = _verified(source, listing.shard.files[0], listing.path)
        return IdFile(source, chosen or settings["format"], False, 2 if settings["dtype"] == "uint16" else 4, listing)
    if not chosen and source.path and source.path.endswith(".bin") and _is_index(index_name(source.path)):
        return IdFile(source, "megatron")
    return IdFile(source, format_for(source.inner_name, chosen), may_have_header=not chosen)


def _verified(source: Source, stored: StoredFile, manifest_path: str) -> Source:
    def chunks(size: int) -> Iterator[bytes]:
        digest = sha256()
        for chunk in source.chunks(size):
            digest.update(chunk)
            yield chunk
        if digest.hexdigest() != stored.sha256:
            warn(f"{source.name} does not have the checksum in {manifest_path}; it is damaged or replaced")

    return source._replace(chunks=chunks)
