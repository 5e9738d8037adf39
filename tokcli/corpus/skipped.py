"""The files of a directory or an archive that are not read. Most are a figure; those that hold data are a stop.

What an earlier `encode` wrote is among them, so that it is never read as a part of its own input.
"""

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence

from tokcli.core.errors import flag, note, plural, stop
from tokcli.corpus.formats import COLUMNAR_SUFFIXES
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.sources import COUNTS_MARK, DATA_SUFFIXES, LFS_MARK, Source, is_binary, is_far_from_text
from tokcli.storage import files
from tokcli.storage.archives import ARCHIVE_SUFFIXES, ZIP_MARKS, is_tar
from tokcli.storage.compression import MAGIC_NUMBERS
from tokcli.storage.input import Folder

MANIFEST, MANIFEST_FORMAT = "manifest.json", "tokcli-manifest"
JOURNAL = "manifest.journal"
HELD_OUT_FOLDER, SIDECAR = "val/", ".origins-"

_NAMES_SHOWN = 3
_UNREADABLE = "pdf doc docx odt epub xls xlsx ods avro orc db sqlite 7z rar lz4 br snappy"
_NEVER_TEXT = "png jpg jpeg gif webp ico mp3 mp4 wav flac bin pt pth ckpt safetensors onnx gguf h5 npy npz pkl model so"
_NAME = rb'\{"name": ("(?:[^"\\]|\\.)*"), "bytes"'
_MARKED_WITHIN = 1 << 24  # bytes. tokcli puts the mark first, but another program may have sorted the keys


class Skipped:
    """Decides which files of one directory or archive are read, and counts the others."""

    def __init__(self, place: str, options: ReadOptions, *, takes_binary: bool, takes_counts: bool = False) -> None:
        self._place, self._is_raw = place, options.is_raw
        self.takes_binary, self._takes_counts = takes_binary, takes_counts
        self._names: dict[str, list[str]] = {}
        self._counts = Counter[str]()
        self._lost: dict[str, list[str]] = {}  # For each cause, these are the files whose text would be lost.

    def expects_binary(self, suffix: str) -> bool:
        return self.takes_binary or suffix in COLUMNAR_SUFFIXES

    def takes(self, source: Source, head: bytes | None, unpacked_head: Callable[[], bytes]) -> bool:
        """Tell whether a file with these first bytes, if they have been read, is taken. Count it if it is not."""
        name, suffix = source.name, source.suffix
        if self.expects_binary(suffix):
            if self._is_raw or not (head and head.startswith(LFS_MARK)):
                return True
        elif head is None or head.startswith(MAGIC_NUMBERS):
            head = unpacked_head()
        is_pointer = head.startswith(LFS_MARK)
        if not (is_pointer or is_binary(head)) or (self._takes_counts and head.startswith(COUNTS_MARK)):
            return True
        if is_pointer:
            if suffix[1:] not in _NEVER_TEXT.split():
                self._lost.setdefault("is a Git LFS pointer, not the data itself; run git lfs pull", []).append(name)
        elif suffix in ARCHIVE_SUFFIXES:
            # Many kinds of file are zip archives inside, so here the name has to agree.
            if is_tar(head) or head[:4] in ZIP_MARKS:
                return True
        elif suffix in DATA_SUFFIXES:
            if not is_far_from_text(head):
                return True
            cause = (
                f"does not look like text; name its charset, as in {flag('--encoding', 'utf-16-le')}, or narrow with "
                f"{flag('--glob')}"
            )
            self._lost.setdefault(cause, []).append(name)
        elif suffix[1:] in _UNREADABLE.split():
            self._counts["unreadable"] += 1
        self.add(name, "Git LFS pointer" if is_pointer else "binary file")
        return False

    def add(self, name: str, noun: str) -> None:
        self._counts[noun] += 1
        if self._counts[noun] <= _NAMES_SHOWN:
            self._names.setdefault(noun, []).append(name)

    def refuse_losses(self) -> None:
        for cause, names in self._lost.items():
            stop(f"{names[0]}{f' (like {len(names) - 1:,} more)' * (len(names) > 1)} {cause}")
        self._lost.clear()

    def report(self, taken: int) -> None:
        """`taken` is the number of files that are read."""
        self.refuse_losses()
        if (count := self._counts["unreadable"]) > taken > 0:
            stop(
                f"{self._place} holds {plural(count, 'file')} such as PDF, Word or 7z, which cannot be read, and only "
                f"{taken:,} of text; convert them, or choose the others with {flag('--glob')}"
            )
        for line in self._lines():
            note(line)

    def nothing_left(self, globs: Sequence[str], remedy: str = "") -> str:
        problem = f" that match; check {flag('--glob')}" if globs else "; check the path"
        return f"{self._place} holds no text files{problem}{remedy}" + "".join(f". {line}" for line in self._lines())

    def _lines(self) -> list[str]:
        return [
            f"Skipped {plural(self._counts[noun], noun)}: {_some_of(names, self._counts[noun])}"
            for noun, names in self._names.items()
        ]


def _some_of(names: Sequence[str], count: int) -> str:
    return ", ".join(names[:_NAMES_SHOWN]) + f" and {count - _NAMES_SHOWN:,} more" * (count > _NAMES_SHOWN)


def note_left_out(names: Sequence[str]) -> None:
    if names:
        note(f"Left out {_some_of(names, len(names))}, as no part of the dataset")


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
                names.update(shard["sidecar"]["name"] for shard in shards if "sidecar" in shard)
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
