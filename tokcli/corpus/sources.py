"""A source is one file or stream of input, with what is known of it before it is read."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import IO, Any, NamedTuple

from tokcli.core.errors import InputError
from tokcli.corpus.formats import COLUMNAR_SUFFIXES, FORMAT_OF_SUFFIX
from tokcli.corpus.options import ReadOptions
from tokcli.storage.archives import ARCHIVE_SUFFIXES
from tokcli.storage.checksums import Checksum, InputChecksum
from tokcli.storage.compression import MAGIC_NUMBERS, SUFFIXES, decompressed
from tokcli.storage.files import file_at
from tokcli.storage.input import InputFile
from tokcli.storage.text import BOM, WIDE_BOMS
from tokcli.storage.urls import is_url

STDIN = "-"
COPY_OF_DATASET = "datasets.Dataset.arrow"  # the temporary file of one that was given in Python
COUNTS_MARK = b"\x89tokcli-counts\n"  # which no text starts with
LFS_MARK = b"version https://git-lfs"
LFS_SIZES = range(126, 140)  # of a pointer, which differ only in the digits of the size that it gives
HEAD_SIZE = 8192
DATA_SUFFIXES = (".txt", ".tar", ".zip", *FORMAT_OF_SUFFIX)

_CONTROLS = bytes({*range(32)} - {*b"\t\n\f\r\x1b"})
_LONGEST_SUFFIX = max(map(len, SUFFIXES))
_UNUSUAL_STARTS = (*MAGIC_NUMBERS, *WIDE_BOMS, BOM, COUNTS_MARK, LFS_MARK, b"%PDF-")
_UNUSUAL_PAIRS = {start[:2] for start in _UNUSUAL_STARTS}


class Span(NamedTuple):
    """Some of a plain file: whole documents, or a part of its only one."""

    start: int
    end: int
    resumes: bool = False
    continues: bool = False


class Source(NamedTuple):
    """One file or stream of input, or a span of a file."""

    name: str
    suffix: str  # in lower case, and from under that of a compression
    size: int | None  # of the span, if there is one
    file: InputFile | None
    input: int = 0  # which of the named inputs it belongs to
    read: Callable[[int], Iterator[bytes]] | None = None  # in place of the file; it is given a size to aim for
    is_decoded: bool = False  # it was text already, so its bytes are UTF-8 whatever the options say
    span: Span | None = None
    checksum: Checksum | InputChecksum | None = None  # Every byte that is read of the file or span is added to it.
    globs: Sequence[str] = ()  # they narrow an archive's members
    options: ReadOptions | None = None  # its own, in place of the job's
    is_incidental: bool = False  # It is an archive that was met among other files, so it need hold no text.

    @classmethod
    def of_file(cls, path: str, input_: int = 0) -> "Source":
        return cls.of(InputFile.at(None) if path == STDIN else file_at(path), input_)

    @classmethod
    def of(cls, file: InputFile, input_: int = 0) -> "Source":
        name = file.name
        return tuple.__new__(cls, (name, suffix_of(name), file.size, file, input_, *_LATER_DEFAULTS))

    def with_checksum(self, checksum: InputChecksum) -> "Source":
        return tuple.__new__(Source, (*self[:_CHECKSUM_AT], checksum, *self[_CHECKSUM_AT + 1 :]))

    def with_content(self, chunks: Iterator[bytes]) -> "Source":
        """Return a source that gives these bytes, which have been read and added to any checksum already."""
        return self._replace(read=lambda size: chunks, checksum=None)

    @classmethod
    def of_stream(cls, stream: IO[Any]) -> "Source":
        """Wrap a binary or text stream, which is read in pieces and left open."""

        def chunks(size: int) -> Iterator[bytes]:
            while chunk := stream.read(size):
                yield chunk.encode(errors="surrogatepass") if isinstance(chunk, str) else chunk

        name = name if isinstance(name := getattr(stream, "name", None), str) else "<stream>"
        return cls(name, suffix_of(name), None, None, read=chunks, is_decoded=isinstance(stream.read(0), str))

    @property
    def path(self) -> str | None:
        return self.file and self.file.path

    @property
    def start(self) -> int:
        return self.span.start if self.span else 0

    @property
    def is_repeatable(self) -> bool:
        return self.size is not None and self.file is not None and self.file.path is not None

    @property
    def is_remote(self) -> bool:
        return self.file is not None and self.file.is_remote

    @property
    def is_archive(self) -> bool:
        return self.suffix in ARCHIVE_SUFFIXES

    @property
    def has_compression_suffix(self) -> bool:
        return self.name.lower().endswith(SUFFIXES)

    def chunks(self, size: int) -> Iterator[bytes]:
        offset = 0
        for chunk in self._chunks(size):
            if self.checksum:
                self.checksum.add(offset, chunk)
                offset += len(chunk)
            yield chunk

    def _chunks(self, size: int) -> Iterator[bytes]:
        if self.read:
            return self.read(size)
        assert self.file
        return self.file.chunks_of_range(*self.span[:2], size) if self.span else self.file.chunks(size)

    def lines_before(self, offset: int) -> Callable[[], int]:
        return partial(self.file.lines_before, offset) if self.file and offset else int

    def head(self) -> bytes:
        """Return the first bytes of a regular file, from under its compression."""
        assert self.file
        head = self.file.read(0, HEAD_SIZE)
        if head.startswith(MAGIC_NUMBERS):
            return next(decompressed(self.file.chunks(HEAD_SIZE), self.name, HEAD_SIZE), b"")
        return head

    def holds_counts(self) -> bool:
        """Tell whether this is a file of `train --save-counts`."""
        if self.is_remote and self.suffix in DATA_SUFFIXES:  # This saves a request for each file of a corpus.
            return False
        try:
            return self.is_repeatable and not self.span and self.head().startswith(COUNTS_MARK)
        except InputError:
            return False  # it may be meant to be read raw


# `of` and `with_checksum` run for each file of a corpus, so they go round the slow constructor and `_replace`.
_LATER_DEFAULTS = tuple(Source._field_defaults.values())[1:]
_CHECKSUM_AT = Source._fields.index("checksum")


def suffix_of(name: str) -> str:
    stem, dot, suffix = name.lower().rpartition(".")
    if dot + suffix in SUFFIXES:
        stem, dot, suffix = stem.rpartition(".")
    return dot + suffix if dot and os.sep not in suffix else ""


def is_ordinary(data: bytes) -> bool:
    """Tell quickly that these bytes have no NUL, and start with no mark of a compression, an encoding or a format."""
    return not (data[:2] in _UNUSUAL_PAIRS and data.startswith(_UNUSUAL_STARTS)) and 0 not in data


def is_binary(head: bytes) -> bool:
    return head.startswith((b"%PDF-", COUNTS_MARK)) or (b"\0" in head and not head.startswith(WIDE_BOMS))


def is_far_from_text(head: bytes) -> bool:
    """This is for a file that the user or its suffix says is text, in which a stray NUL is let pass."""
    if not is_binary(head):
        return False
    # In UTF-16, every other byte of most alphabets is a NUL or another control character.
    controls = len(head) - len(head.translate(None, _CONTROLS))
    return b"\0" not in head or controls > max(len(head) // 16, 3) or 2 * controls >= len(head) > 2


def refuse_lfs_pointer(name: str, head: bytes) -> None:
    if head.startswith(LFS_MARK):
        raise InputError(f"{name} is a Git LFS pointer, not the data itself; run git lfs pull")


def relative_names(sources: Sequence[Source]) -> list[str]:
    """Name the files from the directory that holds them all, so that no output depends on where it was made."""
    names = relative_paths([source.name for source in sources if source.file and source.file.path])
    if len(names) == len(sources):
        return names
    remaining = iter(names)
    return [next(remaining) if source.path else source.name for source in sources]


def relative_paths(paths: Sequence[str]) -> list[str]:
    """Paths on a disk and URLs each have a root of their own."""
    parts, prefixes = [path.rpartition(os.sep) for path in paths], dict[str, str]()
    directories = {directory + slash for directory, slash, _ in parts}
    for names in (urls := set(filter(is_url, directories)), directories - urls):
        root = os.path.commonpath(list(map(os.path.abspath, names))) if names else ""
        prefixes |= {name: (os.path.relpath(name or ".", root) + os.sep).removeprefix("." + os.sep) for name in names}
    return [prefixes[directory + slash] + name for directory, slash, name in parts]


def total_size(sources: Sequence[Source]) -> int | None:
    """Return the size of the text, where the files' own sizes tell it."""
    sizes = [source.size for source in sources if source.size is not None and source.suffix not in COLUMNAR_SUFFIXES]
    endings = {source.name[-_LONGEST_SUFFIX:] for source in sources}
    is_compressed = any(ending.lower().endswith(SUFFIXES) for ending in endings)
    return None if is_compressed or len(sizes) < len(sources) else sum(sizes)
