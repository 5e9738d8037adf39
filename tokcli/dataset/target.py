"""Where an encoded corpus goes: the names of its shards and of its manifest."""

import os
import re
from dataclasses import dataclass
from functools import cached_property

from tokcli.dataset.formats import SUFFIXES
from tokcli.storage.output import names_directory

MANIFEST, MANIFEST_FORMAT = "manifest.json", "tokcli-manifest"
JOURNAL_SUFFIX = "manifest.journal"
TRAIN, VAL = "train", "val"


@dataclass(frozen=True)
class Target:
    """`-o web.bin` gives web_val_000000.bin and so on; `-o web/` and `-o web/train.bin` give web/val_000000.bin."""

    path: str
    format: str
    width: int
    shard_tokens: int | None = None
    val_fraction: float | None = None
    seed: int = 0
    threads: int = 1  # that the job has
    is_numbered: bool = False  # even with no limit on a shard

    @property
    def has_numbers(self) -> bool:
        return self.is_numbered or bool(self.shard_tokens)

    @property
    def splits(self) -> tuple[str, ...]:
        return (TRAIN, VAL) if self.val_fraction else (TRAIN,)

    @cached_property
    def names_directory(self) -> bool:
        return names_directory(self.path)

    @property
    def directory(self) -> str:
        return self.path if self.names_directory else os.path.dirname(self.path)

    @property
    def manifest_path(self) -> str:
        return self.beside(MANIFEST if self.names_directory else f"{''.join(self._stem_and_suffix)}.{MANIFEST}")

    @property
    def slices_directory(self) -> str:
        """Where a cluster's workers write."""
        return self.beside(f".{os.path.basename(self.manifest_path).removesuffix(MANIFEST)}slices")

    def beside(self, name: str) -> str:
        return os.path.join(self.directory, name)

    def shard_name(self, split: str, number: int) -> str:
        stem, suffix = self._stem_and_suffix
        if self.val_fraction:
            stem = split if stem == TRAIN else f"{stem}_{split}"
        return f"{stem}_{number:06}{suffix}" if self.has_numbers else stem + suffix

    def may_name(self, name: str) -> bool:
        """Whether a run with this -o could write such a file, in any format and however it is divided."""
        stem, suffix = self._stem_and_suffix
        stems = f"{TRAIN}|{VAL}" if stem == TRAIN else f"{re.escape(stem)}(?:_{TRAIN}|_{VAL})?"
        suffixes = "|".join(map(re.escape, {suffix, ".idx", *(SUFFIXES.values() if self.names_directory else ())}))
        return bool(re.fullmatch(f"(?:{stems})(?:_[0-9]{{6,}})?(?:{suffixes})", name))

    @cached_property
    def _stem_and_suffix(self) -> tuple[str, str]:
        name = os.path.basename(self.path)
        if self.names_directory:
            return TRAIN, SUFFIXES[self.format]
        if self.format == "megatron":
            return re.sub(r"\.(bin|idx)\Z", "", name), ".bin"
        return os.path.splitext(name)


def index_name(name: str) -> str:
    """That of the .idx file beside Megatron's .bin."""
    return name.removesuffix(".bin") + ".idx"


def manifest_paths(shard_path: str) -> list[str]:
    """Where the manifest that lists this file may be."""
    directory, name = os.path.split(shard_path)
    stem, suffix = os.path.splitext(name)
    whole = re.sub(r"_[0-9]{6,}\Z", "", stem)
    stems = (stem, whole, TRAIN if whole == VAL else re.sub(rf"_({TRAIN}|{VAL})\Z", "", whole))
    names = (*(f"{stem}{suffix}.{MANIFEST}" for stem in dict.fromkeys(stems)), MANIFEST)
    return [os.path.join(directory, name) for name in names]


def is_manifest(path: str) -> bool:
    """Other programs' files may have the same name."""
    if not path.endswith(MANIFEST) or not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as stream:
            return f'"{MANIFEST_FORMAT}"'.encode() in stream.read().replace(b"\0", b"")  # in UTF-16 too
    except OSError:
        return False
