"""The files of a directory or an archive that are not read. Most are a figure; those that hold data are a stop."""

from collections import Counter
from collections.abc import Sequence

from tokcli.corpus.sources import DATA_SUFFIXES, LFS_MARK, is_binary, is_far_from_text, suffix_of
from tokcli.errors import note, plural, stop
from tokcli.storage.archives import ARCHIVE_SUFFIXES, ZIP_MARKS, is_tar

_NAMES_SHOWN = 3
_UNREADABLE = "pdf doc docx odt epub xls xlsx ods avro orc db sqlite 7z rar lz4 br snappy"
_NEVER_TEXT = "png jpg jpeg gif webp ico mp3 mp4 wav flac bin pt pth ckpt safetensors onnx gguf h5 npy npz pkl model so"
_BINARY, _POINTER = "binary file", "Git LFS pointer"


class Skipped:
    """Decides which files of one directory or archive are read, and counts the others."""

    def __init__(self, place: str) -> None:
        self._place = place
        self._names: dict[str, list[str]] = {}
        self._counts = Counter[str]()
        self._lost: dict[str, list[str]] = {}  # For each cause, these are the files whose text would be lost.

    def takes(self, name: str, head: bytes) -> bool:
        """Tell whether a file with these first bytes is read, and count it if it is not."""
        suffix, is_pointer = suffix_of(name), head.startswith(LFS_MARK)
        if not (is_pointer or is_binary(head)):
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
            cause = "does not look like text; name its charset, as in --encoding utf-16-le, or narrow with --glob"
            self._lost.setdefault(cause, []).append(name)
        elif suffix[1:] in _UNREADABLE.split():
            self._counts["unreadable"] += 1
        self.add(name, _POINTER if is_pointer else _BINARY)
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
                f"{taken:,} of text; convert them, or choose the others with --glob"
            )
        for line in self._lines():
            note(line)

    def nothing_left(self, globs: Sequence[str], remedy: str = "") -> str:
        problem = " that match; check --glob" if globs else "; check the path"
        return f"{self._place} holds no text files{problem}{remedy}" + "".join(f". {line}" for line in self._lines())

    def _lines(self) -> list[str]:
        return [
            f"Skipped {plural(self._counts[noun], noun)}: {some_of(names, self._counts[noun])}"
            for noun, names in self._names.items()
        ]


def some_of(names: Sequence[str], count: int) -> str:
    return ", ".join(names[:_NAMES_SHOWN]) + f" and {count - _NAMES_SHOWN:,} more" * (count > _NAMES_SHOWN)


def note_left_out(names: Sequence[str]) -> None:
    if names:
        note(f"Left out {some_of(names, len(names))}, as no part of the dataset")
