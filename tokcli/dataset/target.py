"""Where an encoded corpus goes: the names of its shards and of its manifest."""

import os
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tokcli.corpus.own_files import HELD_OUT_FOLDER, MANIFEST, lock_path
from tokcli.dataset.formats import SUFFIXES, dtype_name
from tokcli.storage.compression import compression_of, without_compression
from tokcli.storage.output import names_directory

TRAIN, VAL = "train", "val"


@dataclass(frozen=True)
class Target:
    """The output of an encode job, which gives its shards their names.

    `-o web.bin` gives web_val_000000.bin and so on; `-o web/` and `-o web/train.bin` give web/val_000000.bin.
    """

    path: str
    format: str
    width: int
    shard_tokens: int | None = None
    val_fraction: float | None = None
    seed: int = 0
    columns: tuple[str, ...] = ("input_ids",)  # of Parquet
    checksum: str = "sha256"
    syncs: bool = True
    is_numbered: bool = False  # even with no limit on a shard
    tokenizer_name: str | None = None  # for the metadata of ds

    @property
    def has_numbers(self) -> bool:
        return self.is_numbered or bool(self.shard_tokens)

    @property
    def splits(self) -> tuple[str, ...]:
        return (TRAIN, VAL) if self.val_fraction else (TRAIN,)

    @cached_property
    def is_directory(self) -> bool:
        return names_directory(self.path)

    @property
    def directory(self) -> str:
        return self.path if self.is_directory else os.path.dirname(self.path)

    @property
    def manifest_path(self) -> str:
        return self.beside(MANIFEST if self.is_directory else f"{''.join(self._stem_and_suffix)}.{MANIFEST}")

    @property
    def slices_directory(self) -> str:
        """This is where a cluster's workers write, and where a mixture keeps what --resume needs."""
        return self.lock_path.removesuffix("lock") + "slices"

    @property
    def lock_path(self) -> str:
        return lock_path(self.manifest_path)

    def described(self) -> dict[str, Any]:
        """Return the layout as a manifest's settings have it. A choice that is newer appears only if it is made."""
        layout = {
            "format": self.format,
            "dtype": dtype_name(self.width, self.format) if self.width else None,
            "shard_tokens": self.shard_tokens,
            "val_fraction": self.val_fraction,
            "seed": self.seed,
        }
        newer = {"compression": compression_of(self.shard_name(TRAIN, 0)), "checksum": self.checksum}
        newer["tokenizer_name"] = self.tokenizer_name
        return layout | {name: value for name, value in newer.items() if value not in (None, "sha256")}

    def is_shard(self, name: str) -> bool:
        """Tell whether this very run could write a file of this name."""
        match = re.search(r"_([0-9]{6,})\.?[^_]*\Z", name)
        names = [self.shard_name(split, int(match[1]) if match else 0) for split in self.splits]
        return any(name in file_names(one, self.format) for one in names)

    def is_named(self, name: str) -> bool:
        """Tell whether the command itself names this file."""
        named = "".join(self._stem_and_suffix)
        return not self.is_directory and name in file_names(named, self.format)

    def name_for_slice(self, number: int) -> str:
        """Suggest an output beside this one that no other slice has."""
        return self.beside(f"part{number}{self._stem_and_suffix[1]}")

    def beside(self, name: str) -> str:
        return os.path.join(self.directory, name)

    def shard_name(self, split: str, number: int) -> str:
        stem, suffix = self._stem_and_suffix
        if self.val_fraction:
            stem = split if stem == TRAIN else f"{stem}_{split}"
        name = f"{stem}_{number:06}{suffix}" if self.has_numbers else stem + suffix
        return HELD_OUT_FOLDER + name if (self.format, split) == ("ds", VAL) else name  # nanotron takes every *.ds.

    def supersedes(self, name: str) -> bool:
        """Tell whether an earlier run's file of this name is in this run's format, so that a loader would take both."""
        own = file_names(self._stem_and_suffix[1], self.format)
        return self.may_name(name) and name.endswith(own)

    def may_name(self, name: str) -> bool:
        """Tell whether a run with this -o could write such a file, in any format and however it is divided."""
        stem, suffix = self._stem_and_suffix
        stems = f"{TRAIN}|{VAL}" if stem == TRAIN else f"{re.escape(stem)}(?:_{TRAIN}|_{VAL})?"
        base = name.removeprefix(HELD_OUT_FOLDER)
        suffixes = "|".join(map(re.escape, {suffix, ".idx", *(SUFFIXES.values() if self.is_directory else ())}))
        return bool(re.fullmatch(f"(?:{stems})(?:_[0-9]{{6,}})?(?:{suffixes})(?:\\.index|\\.metadata)?", base))

    @cached_property
    def _stem_and_suffix(self) -> tuple[str, str]:
        name = os.path.basename(self.path)
        if self.is_directory:
            return TRAIN, SUFFIXES[self.format]
        if self.format == "megatron":
            return re.sub(r"\.(bin|idx)\Z", "", name), ".bin"
        return (name.removesuffix(".ds"), ".ds") if self.format == "ds" else _split_name(name)


def file_names(name: str, format_: str) -> tuple[str, ...]:
    """Return the names of a shard's files, given that of its ids. The second is the index, if it has one."""
    others = {"megatron": (index_name(name),), "ds": (f"{name}.index", f"{name}.metadata")}
    return name, *others.get(format_, ())


def index_name(name: str) -> str:
    """Return the name of the .idx file beside Megatron's .bin."""
    return name.removesuffix(".bin") + ".idx"


def manifest_paths(shard_path: str) -> list[str]:
    """Return where the manifest that lists this file may be."""
    directory, name = os.path.split(shard_path)
    if name.endswith(".ds") and os.path.basename(directory) == VAL:
        return [*_manifests_for(directory, name), *_manifests_for(os.path.dirname(directory), name)]
    return _manifests_for(directory, name)


def name_in(manifest_path: str, shard_path: str) -> str:
    """Return the name by which one of a file's `manifest_paths` would list it."""
    is_beside = os.path.dirname(manifest_path) == os.path.dirname(shard_path)
    return HELD_OUT_FOLDER * (not is_beside) + os.path.basename(shard_path)


def _manifests_for(directory: str, name: str) -> list[str]:
    names = []
    for stem, suffix in (_split_name(name), os.path.splitext(name)):  # shards were once numbered before a final .gz
        whole = re.sub(r"_[0-9]{6,}\Z", "", stem)
        stems = (stem, whole, TRAIN if whole == VAL else re.sub(rf"_({TRAIN}|{VAL})\Z", "", whole))
        names += [f"{stem}{suffix}.{MANIFEST}" for stem in stems]
    return [os.path.join(directory, name) for name in dict.fromkeys((*names, MANIFEST))]


def _split_name(name: str) -> tuple[str, str]:
    """The suffix includes that of a compression, as in .jsonl.gz."""
    stem = os.path.splitext(without_compression(name))[0]
    return stem, name[len(stem) :]
