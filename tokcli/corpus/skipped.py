"""The files of a directory or an archive that are not read. Most are a figure; those that hold data are a stop."""

from collections import Counter
from collections.abc import Callable, Sequence

from tokcli.corpus.formats import COLUMNAR_SUFFIXES
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.sources import COUNTS_MARK, DATA_SUFFIXES, LFS_MARK, Source, is_binary, is_far_from_text
from tokcli.errors import note, plural, stop
from tokcli.storage.archives import ARCHIVE_SUFFIXES, ZIP_MARKS, is_tar
from tokcli.storage.compression import MAGIC_NUMBERS

_NAMES_SHOWN = 3
_UNREADABLE = "pdf doc docx odt epub xls xlsx ods avro orc db sqlite 7z rar lz4 br snappy"
_NEVER_TEXT = "png jpg jpeg gif webp ico mp3 mp4 wav flac bin pt pth ckpt safetensors onnx gguf h5 npy npz pkl model so"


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
            cause = "does not look like text; name its charset, as in --encoding utf-16-le, or narrow with --glob"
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
                f"{taken:,} of text; convert them, or choose the others with --glob"
            )
        for line in self._lines():
            note(line)

    def nothing_left(self, globs: Sequence[str], remedy: str = "") -> str:
        problem = " that match; check --glob" if globs else "; check the path"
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
