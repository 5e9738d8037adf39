"""Where an encoded corpus goes: the names of its shards and of its manifest."""

import os
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tokcli.corpus.skipped import HELD_OUT_FOLDER, MANIFEST, SIDECAR, lock_path
from tokcli.dataset.formats import FORMATS, format_named
from tokcli.dataset.formats.base import Contents, Format
from tokcli.rows.table import TRAIN, VAL
from tokcli.storage.compression import compression_of
from tokcli.storage.output import names_directory


@dataclass(frozen=True)
class Target:
    """The output of an encode job, which gives its shards their names.

    `-o web.bin` gives web_val_000000.bin and so on; `-o web/` and `-o web/train.bin` give web/val_000000.bin.
    """

    path: str
    format: Format
    contents: Contents
    shard_tokens: int | None = None
    val_fraction: float | None = None
    seed: int = 0
    checksum: str = "xxh3"
    syncs: bool = True
    is_numbered: bool = False  # even with no limit on a shard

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
        """Return the layout as a manifest's settings have it. A key that is missing means None, or SHA-256."""
        layout = {
            "format": self.format.name,
            "dtype": self.format.dtype(self.contents.width),
            "shard_tokens": self.shard_tokens,
            "val_fraction": self.val_fraction,
            "seed": self.seed,
        }
        newer = {"compression": compression_of(self.shard_name(TRAIN, 0)), "checksum": self.checksum}
        newer["tokenizer_name"] = self.contents.tokenizer_name
        return layout | {name: value for name, value in newer.items() if value not in (None, "sha256")}

    def is_shard(self, name: str) -> bool:
        """Tell whether this very run could write a file of this name."""
        match = re.search(r"_([0-9]{6,})\.?[^_]*\Z", name)
        names = [self.shard_name(split, int(match[1]) if match else 0) for split in self.splits]
        return any(name in self.format.file_names(one) for one in names)

    def is_named(self, name: str) -> bool:
        """Tell whether the command itself names this file."""
        named = "".join(self._stem_and_suffix)
        return not self.is_directory and name in self.format.file_names(named)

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
        return self.format.held_out_folder + name if split == VAL else name

    def supersedes(self, name: str) -> bool:
        """Tell whether an earlier run's file of this name is in this run's format, so that a loader would take both."""
        own = self.format.file_names(self._stem_and_suffix[1])
        return name.startswith(SIDECAR) or (self.may_name(name) and name.endswith(own))

    def may_name(self, name: str) -> bool:
        """Tell whether a run with this -o could write such a file, in any format and however it is divided."""
        return bool(self._any_name.fullmatch(name.removeprefix(HELD_OUT_FOLDER)))

    @cached_property
    def _any_name(self) -> re.Pattern[str]:
        stem, suffix = self._stem_and_suffix
        stems = f"{TRAIN}|{VAL}" if stem == TRAIN else f"{re.escape(stem)}(?:_{TRAIN}|_{VAL})?"
        own = [format_named(name).suffix for name in FORMATS] if self.is_directory else []
        names = (format_named(name).file_names(one) for name in FORMATS for one in (suffix, *own))
        suffixes = "|".join({re.escape(one) for some in names for one in some} | {r"\.idx"})
        return re.compile(f"(?:{stems})(?:_[0-9]{{6,}})?(?:{suffixes})")

    @cached_property
    def _stem_and_suffix(self) -> tuple[str, str]:
        name = os.path.basename(self.path)
        return (TRAIN, self.format.suffix) if self.is_directory else self.format.stem_and_suffix(name)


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
    for stem, suffix in (
        Format().stem_and_suffix(name),
        os.path.splitext(name),
    ):  # shards were once numbered before a final .gz
        whole = re.sub(r"_[0-9]{6,}\Z", "", stem)
        stems = (stem, whole, TRAIN if whole == VAL else re.sub(rf"_({TRAIN}|{VAL})\Z", "", whole))
        names += [f"{stem}{suffix}.{MANIFEST}" for stem in stems]
    return [os.path.join(directory, name) for name in dict.fromkeys((*names, MANIFEST))]
