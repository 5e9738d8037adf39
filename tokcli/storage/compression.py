"""gzip, bzip2, xz and zstd. Input is known by its first bytes, and output by its suffix.

The standard library's file objects ignore damage after the first member of a bzip2 or xz file, which
would give a shorter corpus, so the members are walked here.
"""

import os
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from itertools import chain
from typing import Any

from tokcli.core.errors import InputError

_OF_SUFFIX = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bzip2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd"}
SUFFIXES = tuple(_OF_SUFFIX)

_MAGIC = {
    b"\x1f\x8b\x08": "gzip",
    b"\xfd7zXZ\0": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    **{bytes([0x50 + number]) + b"\x2a\x4d\x18": "zstd" for number in range(16)},  # a frame of metadata
    **{b"BZh%d%b" % (level, mark): "bzip2" for level in range(1, 10) for mark in (b"1AY&SY", b"\x17rE8P\x90")},
}

MAGIC_NUMBERS = tuple(_MAGIC)


def peek(chunks: Iterator[bytes], is_enough: Callable[[bytes], bool]) -> tuple[bytes, Iterator[bytes]]:
    """No more is read than is needed, since a pipe may have no more yet. The head is the first chunk again."""
    head = b""
    for chunk in chunks:
        head += chunk
        if head and is_enough(head):
            break
    return head, chain([head], chunks)


def tells_apart(starts: Iterable[bytes]) -> Callable[[bytes], bool]:
    return lambda head: not any(len(head) < len(start) and start.startswith(head) for start in starts)


class _Gzip:
    """zlib's decompressor, with the interface that the other three share."""

    def __init__(self) -> None:
        self._inner = zlib.decompressobj(wbits=31)
        self.eof, self.needs_input, self.unused_data = False, True, b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        output = self._inner.decompress(self._inner.unconsumed_tail + data, max_length)
        self.eof, self.unused_data = self._inner.eof, self._inner.unused_data
        self.needs_input = len(output) < max_length
        return output


def _zstd() -> Any:
    return import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")


def compression_of(name: str) -> str | None:
    """Return the compression that a file's suffix promises."""
    return _OF_SUFFIX.get(os.path.splitext(name)[1].lower())


def without_compression(name: str) -> str:
    return os.path.splitext(name)[0] if compression_of(name) else name


def compress(data: bytes, kind: str) -> bytes:
    """Make one member, with a checksum and no time in it. Members that follow one another are one valid file."""
    if kind == "gzip":
        return zlib.compress(data, 4, wbits=31)
    if kind == "zstd":
        return bytes(_zstd().compress(data, options={_zstd().CompressionParameter.checksum_flag: 1}))
    return bytes(
        import_module("bz2").compress(data) if kind == "bzip2" else import_module("lzma").compress(data, preset=1)
    )


def _new_decompressor(kind: str) -> Any:
    if kind == "gzip":
        return _Gzip()
    if kind == "zstd":
        # Large dumps are packed with `zstd --long=31`, whose window is over the library's default limit.
        return _zstd().ZstdDecompressor(options={_zstd().DecompressionParameter.window_log_max: 31})
    return import_module("bz2").BZ2Decompressor() if kind == "bzip2" else import_module("lzma").LZMADecompressor()


def decompressed(chunks: Iterator[bytes], name: str, size: int) -> Iterator[bytes]:
    head, chunks = peek(chunks, tells_apart(_MAGIC))
    if kind := next((kind for magic, kind in _MAGIC.items() if head.startswith(magic)), None):
        yield from _members(chunks, kind, name, size)
    elif name.lower().endswith(SUFFIXES) and any(magic.startswith(head) for magic in _MAGIC):
        raise InputError(f"{name}: byte {len(head)}: the archive is cut short; copy or download it again")
    else:
        yield from chunks


def _members(chunks: Iterator[bytes], kind: str, name: str, size: int) -> Iterator[bytes]:
    member: Any = None
    offset = 0
    for data in chunks:
        offset += len(data)
        while data or (member and not member.needs_input):
            if not member and not (data := data.lstrip(b"\0")):  # padding may follow a member
                break
            member = member or _new_decompressor(kind)
            try:
                output, data = member.decompress(data, size), b""
            except MemoryError:
                raise
            except Exception as error:  # each library has its own kind
                raise InputError(
                    f"{name}: the {kind} data before byte {offset} is damaged ({error}); copy or download it again"
                ) from None
            if output:
                yield output
            if member.eof:
                data, member = member.unused_data, None
    if member:
        raise InputError(f"{name}: byte {offset}: the {kind} data is cut short; copy or download it again")
