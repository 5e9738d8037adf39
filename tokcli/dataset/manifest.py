"""The manifest: what an encoded corpus was made from, and each shard's checksum."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, groupby
from typing import Any, NamedTuple

import orjson
from xxhash import xxh3_128_hexdigest

from tokcli.core.errors import InputError
from tokcli.corpus.skipped import MANIFEST_FORMAT, is_shard_name
from tokcli.dataset.formats import FORMATS
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.formats.fingerprint import fingerprint
from tokcli.storage import files
from tokcli.storage.checksums import CHECKSUM_KEYS, hash_of_file

VERSION = 1

_DTYPES = (None, "uint16", "uint32", "int32")


class StoredFile(NamedTuple):
    """One file of a dataset, with the size and the checksum that it should have."""

    name: str
    bytes: int
    checksum: str
    algorithm: str = "sha256"

    def is_at(self, path: str) -> bool:
        """Tell whether the file at this path has this size and checksum."""
        try:
            return files.size(path) == self.bytes and hash_of_file(path, self.algorithm) == self.checksum
        except OSError:
            return False

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "bytes": self.bytes, CHECKSUM_KEYS[self.algorithm]: self.checksum}

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> "StoredFile":
        name, algorithm = str(entry["name"]), "xxh3" if CHECKSUM_KEYS["xxh3"] in entry else "sha256"
        if not is_shard_name(name) or "\0" in name:
            raise ValueError("a shard lies beside its manifest")
        return cls(name, int(entry["bytes"]), str(entry[CHECKSUM_KEYS[algorithm]]), algorithm)


class Shard(NamedTuple):
    """One shard of a split, and the files that it consists of."""

    split: str
    tokens: int
    documents: int | None  # None where documents run on from one shard into the next
    files: tuple[StoredFile, ...]  # the ids, and Megatron's index
    sidecar: StoredFile | None = None
    first_input: int = 0  # The sidecar's origins count the manifest's inputs from this one.

    @property
    def all_files(self) -> tuple[StoredFile, ...]:
        return (*self.files, self.sidecar) if self.sidecar else self.files

    def to_json(self) -> dict[str, Any]:
        files = [file.to_json() for file in self.files]
        newer = {"sidecar": self.sidecar and self.sidecar.to_json(), "first_input": self.first_input}
        listed = {"split": self.split, "tokens": self.tokens, "documents": self.documents, "files": files}
        return listed | {name: value for name, value in newer.items() if value}

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> "Shard":
        first, *others = map(StoredFile.from_json, entry["files"])
        sidecar = StoredFile.from_json(entry["sidecar"]) if "sidecar" in entry else None
        figures = str(entry["split"]), int(entry["tokens"]), entry["documents"]
        return cls(*figures, (first, *others), sidecar, int(entry.get("first_input", 0)))


class Manifest(NamedTuple):
    """The description of a finished dataset, as manifest.json stores it."""

    tokenizer: dict[str, Any]
    settings: dict[str, Any]
    inputs: list[dict[str, Any]]
    documents: dict[str, int]  # by split
    shards: list[Shard]
    slice_totals: Any = None  # in the manifest of a slice on Ray, the figures that a resumed run reports for it
    source_documents: int = 0  # that were encoded, if they did not give one row each; `documents` counts the rows
    sources: Sequence[dict[str, Any]] = ()  # of a mixture: each one's name, documents, tokens, share and epochs

    @property
    def slice(self) -> tuple[int, int] | None:
        """This is the slice's number and how many there are, if this is one slice of a job array."""
        match = re.fullmatch("([0-9]+)/([0-9]+)", str(self.settings.get("slice")))
        return (int(match[1]), int(match[2])) if match else None

    @property
    def files(self) -> list[StoredFile]:
        return [file for shard in self.shards for file in shard.all_files]

    @property
    def splits(self) -> dict[str, dict[str, int]]:
        return {name: {"documents": count, "tokens": self.tokens(name)} for name, count in self.documents.items()}

    @property
    def rows(self) -> int:
        return sum(self.documents.values())

    def tokens(self, split: str | None = None) -> int:
        return sum(shard.tokens for shard in self.shards if split in (None, shard.split))

    def to_bytes(self) -> bytes:
        occasional = {name: getattr(self, name) for name in self._field_defaults}
        document = {
            "format": MANIFEST_FORMAT,
            "version": VERSION,
            "tokenizer": self.tokenizer,
            "settings": self.settings,
            "inputs": [],
            "documents": self.rows,
            "tokens": self.tokens(),
            **{name: value for name, value in occasional.items() if value},
            "splits": self.splits,
            "shards": [shard.to_json() for shard in self.shards],
        }
        text = json.dumps(document, indent=2).encode()
        return text.replace(b'\n  "inputs": []', b'\n  "inputs": ' + _listed(self.inputs), 1) + b"\n"


def _listed(inputs: list[dict[str, Any]]) -> bytes:
    """Spell the inputs as `json` does. It takes 20 microseconds to indent each, so orjson does it where they agree."""
    try:
        text = orjson.dumps(inputs, option=orjson.OPT_INDENT_2)
    except orjson.JSONEncodeError:
        text = b"\x7f"
    if not text.isascii() or b"\x7f" in text:
        text = json.dumps(inputs, indent=2).encode()
    return text.replace(b"\n", b"\n  ")


def maker(pipeline: Pipeline, marks: Sequence[int], is_free: Callable[[str], bool]) -> dict[str, Any]:
    """Describe a dataset's tokenizer. The hash of its tokens leaves out those that are free to be given other names."""
    described = fingerprint(pipeline)

    def make() -> bytes:
        tokens = _tokens_by_id(pipeline, pipeline.vocab_size)
        spelled = {str(id_): tokens[id_] for id_ in marks}
        free = [id_ for id_, token in enumerate(tokens) if token and token[-1] in ">]" and is_free(token)]
        runs = [[id_ for _, id_ in run] for _, run in groupby(enumerate(free), lambda pair: pair[1] - pair[0])]
        bounds = [[run[0], run[-1] + 1] for run in runs]
        own = {"tokens_xxh3": _tokens_hash(tokens, bounds), "marks": spelled}
        return orjson.dumps({"free": bounds} | own if bounds else own)

    return described | dict(orjson.loads(pipeline.definition.model.derived(orjson.dumps([described, marks]), make)))


def keeps_ids(pipeline: Pipeline, made_by: dict[str, Any]) -> bool:
    """Tell whether a tokenizer is the one described, or one that has grown from it. Another tool's ids have no hash."""
    if made_by["sha256"] in ("", fingerprint(pipeline)["sha256"]):
        return True
    tokens = _tokens_by_id(pipeline, min(made_by["vocab_size"], pipeline.vocab_size))
    return _tokens_hash(tokens, made_by.get("free", ())) == made_by.get("tokens_xxh3")


def _tokens_by_id(pipeline: Pipeline, count: int) -> list[str | None]:
    tokens: list[str | None] = [None] * pipeline.vocab_size
    for token, id_ in chain(pipeline.model.vocab.items(), ((one.content, at) for at, one in pipeline.added.items())):
        tokens[id_] = token
    return tokens[:count]


def _tokens_hash(tokens: list[str | None], free: Iterable[Sequence[int]]) -> str:
    for start, stop in free:
        tokens[start:stop] = [None] * len(tokens[start:stop])
    return xxh3_128_hexdigest(orjson.dumps(tokens))


def read_manifest(path: str) -> Manifest:
    try:
        with files.open_binary(path) as stream:
            document = json.loads(stream.read())
        if document["version"] > VERSION:
            raise InputError(f"{path}: this manifest has version {document['version']}; upgrade tokcli to read it")
        manifest = Manifest(
            (made := document["tokenizer"]) | {"sha256": str(made["sha256"]), "vocab_size": int(made["vocab_size"])},
            dict(document["settings"]),
            list(document["inputs"]),
            {name: int(split["documents"]) for name, split in document["splits"].items()},
            list(map(Shard.from_json, document["shards"])),
            document.get("slice_totals"),
            int(document.get("source_documents", 0)),
            list(map(dict, document.get("sources", ()))),
        )
        if manifest.settings["format"] not in FORMATS or manifest.settings["dtype"] not in _DTYPES:
            raise ValueError("unknown settings")
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
        raise InputError(f"{path}: the manifest is damaged; copy it again, or remove it") from None
    return manifest
