"""Recognising what an earlier `encode` wrote, so that it is never read as a part of its own input."""

import json
import os
import re

from tokcli.storage import files
from tokcli.storage.input import Folder

MANIFEST, MANIFEST_FORMAT = "manifest.json", "tokcli-manifest"
JOURNAL = "manifest.journal"
HELD_OUT_FOLDER = "val/"

_NAME = rb'\{"name": ("(?:[^"\\]|\\.)*"), "bytes"'
_MARKED_WITHIN = 1 << 24  # bytes. tokcli puts the mark first, but another program may have sorted the keys


def is_manifest(path: str) -> bool:
    """Other programs' files may have the same name, so this looks for our format's name, in UTF-16 too."""
    mark = f'"{MANIFEST_FORMAT}"'.encode()
    return path.endswith(MANIFEST) and any(
        mark in files.read_start(path, size).replace(b"\0", b"") for size in (256, _MARKED_WITHIN)
    )


def is_shard_name(name: str) -> bool:
    """A shard lies beside its manifest, or in the one folder for held-out shards that no loader may find."""
    return os.path.basename(name) == name.removeprefix(HELD_OUT_FOLDER)


def journal_path(manifest_path: str) -> str:
    """Return where a run keeps its notes until it has written this manifest."""
    directory, name = os.path.split(manifest_path)
    return os.path.join(directory, f".{name.removesuffix(MANIFEST)}{JOURNAL}")


def lock_path(manifest_path: str) -> str:
    return journal_path(manifest_path).removesuffix(JOURNAL) + "lock"


def journals_in(directory: str) -> list[str]:
    names = (name for name in files.list_directory(directory) if name.startswith(".") and name.endswith(JOURNAL))
    return [os.path.join(directory, name) for name in names]


def listed_names(path: str) -> set[str]:
    """Return the names of the files that a manifest or a journal lists, as far as it can be read."""
    names: set[str] = set()
    try:
        with files.open_binary(path) as stream:
            for line in stream if path.endswith(JOURNAL) else [stream.read()]:
                if path.endswith(JOURNAL):  # its last line may have been cut short
                    names.update(map(json.loads, re.findall(_NAME, line)))
                entry = json.loads(line)
                shards = entry.get("shards", [entry])
                names.update(entry.get("earlier_files", ()), (f["name"] for s in shards for f in s.get("files", ())))
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        pass
    return {name for name in names if isinstance(name, str) and is_shard_name(name)}


def own_files(folder: Folder, *, with_shards: bool) -> set[str]:
    """Find the manifests in a folder; and the shards of finished and unfinished runs too, if asked."""
    ours = {path for path in folder.files if path.endswith(MANIFEST) and is_manifest(path)}
    if with_shards:
        for path in [*ours, *(path for path in folder.hidden if path.endswith(JOURNAL))]:
            ours.update(path[: path.rfind(os.sep) + 1] + name for name in listed_names(path))
    return ours
