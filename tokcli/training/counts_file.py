"""The file of `train --save-counts`: a mark, a line of JSON, the words as kernels.counter packs them, and a CRC-32."""

import hashlib
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import orjson

from tokcli.core.errors import InputError, flag, plural, stop
from tokcli.corpus.options import BLOCK_SIZE
from tokcli.corpus.sources import COUNTS_MARK, Source
from tokcli.storage.compression import decompressed
from tokcli.storage.output import atomic_output

VERSION = 1

_CHECK_SIZE = 4


class Amounts(NamedTuple):
    """What goes with a table of counts. The names are those of `Counts`."""

    scale: int
    bytes_read: int
    weighted_bytes: int
    dropped_words: int
    dropped_count: int


class CountsHeader(NamedTuple):
    """The line of JSON that says how a file's counts were made."""

    pipeline: dict[str, Any]  # all that decides what the words are
    options: dict[str, Any]  # the flags that it came from
    amounts: Amounts
    slice: tuple[str, int, int] | None  # a hash of the inputs' names and sizes, then I and N


def write_counts(path: str, header: CountsHeader, words: bytes) -> None:
    line = orjson.dumps({"version": VERSION, **header._asdict(), "amounts": header.amounts._asdict()}) + b"\n"
    with atomic_output(path) as write:
        for part in (COUNTS_MARK, line, words, zlib.crc32(words, zlib.crc32(line)).to_bytes(_CHECK_SIZE, "little")):
            write(part)


def read_header(source: Source) -> CountsHeader:
    head = b""
    for chunk in _chunks(source):
        if b"\n" in (head := head + chunk)[len(COUNTS_MARK) :]:
            break
    try:
        found = orjson.loads(head[len(COUNTS_MARK) :].partition(b"\n")[0])
        if found["version"] > VERSION:
            raise InputError(
                f"{source.name}: these counts have version {found['version']}; upgrade tokcli to read them"
            )
        amounts = Amounts(*(int(found["amounts"][name]) for name in Amounts._fields))
        corpus, number, of = found["slice"] or ("", 0, 0)
        if amounts.scale < 1:
            raise ValueError("no scale")
        slice_ = (str(corpus), int(number), int(of)) if of else None
        return CountsHeader(dict(found["pipeline"]), dict(found["options"]), amounts, slice_)
    except InputError:
        raise
    except (ValueError, LookupError, TypeError):
        raise damaged(source) from None


def read_words(source: Source) -> bytes:
    data = b"".join(_chunks(source))
    if zlib.crc32(memoryview(data)[len(COUNTS_MARK) : -_CHECK_SIZE]) != int.from_bytes(data[-_CHECK_SIZE:], "little"):
        raise damaged(source)
    return data[data.index(b"\n", len(COUNTS_MARK)) + 1 : -_CHECK_SIZE]


def damaged(source: Source) -> InputError:
    return InputError(f"{source.name}: the counts are damaged or cut short; copy the file again, or count again")


def _chunks(source: Source) -> Iterator[bytes]:
    return decompressed(source.chunks(BLOCK_SIZE), source.name, BLOCK_SIZE)


class SavedCounts:
    """Checks that the files of counts which are trained on together hold each part of the text once."""

    def __init__(self, pipeline: dict[str, Any] | None) -> None:
        """`pipeline` describes how this training counts words. A dictionary counts none."""
        self.pipeline = pipeline
        self._slices: dict[tuple[str, int], dict[int, str]] = {}  # by corpus and N, the file that has each slice I
        self._names: dict[bytes, str] = {}  # by the hash of a file's words

    def admit(self, sources: Sequence[Source]) -> None:
        sources = [source for source in sources if source.holds_counts()]
        if not (sources and self.pipeline):
            return
        headers = list(map(read_header, sources))
        for source, header in zip(sources, headers, strict=True):
            if header.pipeline != headers[0].pipeline:
                raise InputError(
                    f"{source.name} and {sources[0].name} were counted with different pipelines; "
                    "count them again with the same flags"
                )
        if differing := [name for name, part in self.pipeline.items() if headers[0].pipeline.get(name) != part]:
            raise InputError(
                f"{sources[0].name} was counted with another pipeline, which differs in its "
                f"{differing[0].replace('_', ' ')}; give the flags that it was counted with, or count again"
            )
        for source, header in zip(sources, headers, strict=True):
            if header.slice:
                self._admit_slice(source.name, *header.slice)
            elif words := read_words(source):
                if earlier := self._names.get(digest := hashlib.sha256(words).digest()):
                    stop(
                        f"{earlier} and {source.name} hold the same counts; give one, and {flag('--weight')} to "
                        "repeat it"
                    )
                self._names[digest] = source.name

    def require_whole(self) -> None:
        for (_, of), names in self._slices.items():
            if len(names) < of:
                first = next(number for number in range(of) if number not in names)
                stop(f"the counts lack {plural(of - len(names), 'slice')}, such as {first}/{of}; add what is missing")

    def _admit_slice(self, name: str, corpus: str, number: int, of: int) -> None:
        for (other, among), names in self._slices.items():
            if other == corpus and among != of:
                stop(f"{min(names.values())} and {name} are of one corpus, cut in {among} and in {of}; give one set")
        names = self._slices.setdefault((corpus, of), {})
        if number in names:
            stop(f"the counts hold slice {number}/{of} more than once, in {names[number]} and {name}; give one")
        names[number] = name
