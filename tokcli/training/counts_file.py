"""The file of `train --save-counts`: a mark, a line of JSON, the words as kernels.counter packs them, and a CRC-32."""

import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import orjson

from tokcli.core.errors import InputError
from tokcli.corpus.options import BLOCK_SIZE
from tokcli.corpus.sources import COUNTS_MARK, Source
from tokcli.storage.compression import decompressed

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


def counts_file(header: CountsHeader, words: bytes) -> Iterator[bytes]:
    line = orjson.dumps({"version": VERSION, **header._asdict(), "amounts": header.amounts._asdict()}) + b"\n"
    yield from (COUNTS_MARK, line, words)
    yield zlib.crc32(words, zlib.crc32(line)).to_bytes(_CHECK_SIZE, "little")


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
