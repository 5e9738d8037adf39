"""The manifest: what an encoded corpus was made from, and each shard's checksum."""

import hashlib
import json
import os
from typing import Any, NamedTuple

from tokcli.dataset.formats import FORMATS
from tokcli.dataset.target import MANIFEST_FORMAT
from tokcli.errors import InputError

VERSION = 1

_DTYPES = (None, "uint16", "uint32", "int32")


class StoredFile(NamedTuple):
    name: str
    bytes: int
    sha256: str

    def is_intact(self, directory: str) -> bool:
        try:
            with open(os.path.join(directory, self.name), "rb") as stream:
                is_whole = os.fstat(stream.fileno()).st_size == self.bytes
                return is_whole and hashlib.file_digest(stream, "sha256").hexdigest() == self.sha256
        except OSError:
            return False


class Shard(NamedTuple):
    split: str
    tokens: int
    documents: int | None  # None where documents run on from one shard into the next
    files: tuple[StoredFile, ...]  # the ids, and Megatron's index

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {"files": [file._asdict() for file in self.files]}

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> "Shard":
        files = tuple(StoredFile(str(file["name"]), int(file["bytes"]), str(file["sha256"])) for file in entry["files"])
        if not files or any(os.path.basename(file.name) != file.name or "\0" in file.name for file in files):
            raise ValueError("a shard lies beside its manifest")
        return cls(str(entry["split"]), int(entry["tokens"]), entry["documents"], files)


class Manifest(NamedTuple):
    tokenizer: dict[str, Any]
    settings: dict[str, Any]
    inputs: list[dict[str, Any]]
    documents: dict[str, int]  # by split
    shards: list[Shard]

    @property
    def files(self) -> list[StoredFile]:
        return [file for shard in self.shards for file in shard.files]

    def tokens(self, split: str | None = None) -> int:
        return sum(shard.tokens for shard in self.shards if split in (None, shard.split))

    def to_bytes(self) -> bytes:
        splits = {name: {"documents": count, "tokens": self.tokens(name)} for name, count in self.documents.items()}
        document = {
            "format": MANIFEST_FORMAT,
            "version": VERSION,
            "tokenizer": self.tokenizer,
            "settings": self.settings,
            "inputs": self.inputs,
            "documents": sum(self.documents.values()),
            "tokens": self.tokens(),
            "splits": splits,
            "shards": [shard.to_json() for shard in self.shards],
        }
        return json.dumps(document, indent=2).encode() + b"\n"


def read_manifest(path: str) -> Manifest:
    try:
        with open(path, "rb") as stream:
            document = json.loads(stream.read())
        if document["version"] > VERSION:
            raise InputError(f"{path}: this manifest has version {document['version']}; upgrade tokcli to read it")
        manifest = Manifest(
            {"sha256": str(document["tokenizer"]["sha256"]), "vocab_size": int(document["tokenizer"]["vocab_size"])},
            dict(document["settings"]),
            list(document["inputs"]),
            {name: int(split["documents"]) for name, split in document["splits"].items()},
            list(map(Shard.from_json, document["shards"])),
        )
        if manifest.settings["format"] not in FORMATS or manifest.settings["dtype"] not in _DTYPES:
            raise ValueError("unknown settings")
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
        raise InputError(f"{path}: the manifest is damaged; copy it again, or remove it") from None
    return manifest
