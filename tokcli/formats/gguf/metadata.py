"""GGUF's metadata, which stands at the start of the file. The weights after it are never read."""

import mmap
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

from tokcli.errors import TokenizerError
from tokcli.storage import files

MAGIC = b"GGUF"

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_TYPES = {bool: 7, int: 4, str: _STRING}
_ITEM_TYPES = {int: 5, float: 6, str: _STRING}
_SIZE = struct.Struct("<Q")
_ALIGNMENT = 32
_MOST_METADATA = 64 << 20  # The weights follow it, and are not downloaded.


class Metadata(NamedTuple):
    """The keys and values of a GGUF file."""

    values: dict[str, Any]  # an array of bytes is `bytes`
    tensors: int


def read_metadata(path: str) -> Metadata:
    try:
        with files.mapped(path, _MOST_METADATA) as data:
            return _Reader(data).metadata()
    except OSError as error:
        raise TokenizerError(f"cannot read it: {error.strerror}; name a GGUF file on disk") from None
    except (struct.error, KeyError, OverflowError, RecursionError, ValueError):
        raise TokenizerError("this GGUF file is cut short or damaged; download it again") from None


class _Reader:
    """Parses GGUF's typed values from the start of a file."""

    def __init__(self, data: mmap.mmap) -> None:
        self._data, self._at = data, len(MAGIC)

    def metadata(self) -> Metadata:
        version, tensors, count = self._take("IQQ")
        if version not in (2, 3):
            raise TokenizerError("tokcli reads little-endian GGUF of versions 2 and 3; convert the model again")
        values = {}
        for _ in range(count):
            key = self._strings(1)[0]
            values[key] = self._values(self._take("I")[0], 1)[0]
        return Metadata(values, tensors)

    def _take(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{layout}", self._data, self._at)
        self._at += struct.calcsize(f"<{layout}")
        return values

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return self._strings(count)
        if kind == _ARRAY:
            return [self._array(*self._take("IQ")) for _ in range(count)]
        return list(self._take(f"{count}{_NUMBERS[kind]}"))

    def _array(self, kind: int, count: int) -> Any:
        return self._take(f"{count}s")[0] if kind in (0, 1) else self._values(kind, count)

    def _strings(self, count: int) -> list[str]:
        data, at, strings = self._data, self._at, []
        for _ in range(count):
            start = at + 8
            at = start + _SIZE.unpack_from(data, at)[0]
            if at > len(data):
                raise ValueError("past the end")
            strings.append(data[start:at].decode(errors="surrogateescape"))
        self._at = at
        return strings


def metadata_file(values: Mapping[str, Any]) -> bytes:
    """Return a GGUF file with no tensors."""
    parts = [MAGIC, struct.pack("<IQQ", 3, 0, len(values))]
    for key, value in values.items():
        parts.append(_packed(_STRING, [key]))
        if isinstance(value, list | bytes):
            kind = 0 if isinstance(value, bytes) else _ITEM_TYPES[type(value[0]) if value else str]
            parts += (struct.pack("<IIQ", _ARRAY, kind, len(value)), _packed(kind, list(value)))
        else:
            parts += (struct.pack("<I", _TYPES[type(value)]), _packed(_TYPES[type(value)], [value]))
    data = b"".join(parts)
    return data + bytes(-len(data) % _ALIGNMENT)


def _packed(kind: int, values: list[Any]) -> bytes:
    if kind == _STRING:
        return b"".join([_SIZE.pack(len(data)) + data for data in map(str.encode, values)])
    return struct.pack(f"<{len(values)}{_NUMBERS[kind]}", *values)
