"""A cache on disk for tables that take long to make, such as a parsed vocabulary. Entries are mapped, not parsed.

An entry is a checksum and then its bytes, under a name that hashes its key and this build. It is written under another
name and renamed, so two writers do no harm. Whatever goes wrong, the table is simply made again.
"""

import contextlib
import mmap
import os
from collections.abc import Callable
from functools import cache

import xxhash

from tokcli.core.limits import LIMITS
from tokcli.engine.kernels.backend import is_native, native

_CHECKSUM_SIZE = 16


def is_on() -> bool:
    return is_native() and os.environ.get("TOKCLI_NO_CACHE", "") in ("", "0")


def key_of(*parts: bytes) -> bytes:
    return b"".join(map(xxhash.xxh3_128_digest, parts))


def cached(key: bytes, make: Callable[[], bytes]) -> bytes | memoryview:
    if (found := find(key)) is not None:
        return found
    keep(key, table := make())
    return table


def find(key: bytes) -> memoryview | None:
    try:
        with open(path := _path(key), "rb", buffering=0) as file:
            entry = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except (OSError, ValueError):  # An empty file cannot be mapped.
        return None
    if entry[:_CHECKSUM_SIZE] != _checksum(key, table := entry[_CHECKSUM_SIZE:]):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # The entries that have been unused for longest are the first to go.
    return table


def keep(key: bytes, table: bytes) -> None:
    directory = os.path.dirname(path := _path(key))
    unfinished = f"{path}.{os.urandom(8).hex()}"
    try:
        os.makedirs(directory, 0o700, exist_ok=True)
        with open(unfinished, "xb") as file:
            file.writelines((_checksum(key, table), table))
        os.replace(unfinished, path)
        _trim(directory)
    except OSError:
        with contextlib.suppress(OSError):
            os.remove(unfinished)


def _trim(directory: str) -> None:
    room = LIMITS.table_cache
    for entry in sorted(os.scandir(directory), key=lambda entry: -entry.stat().st_mtime_ns):
        if (room := room - entry.stat().st_size) < 0:
            os.remove(entry.path)


def _checksum(key: bytes, table: bytes | memoryview) -> bytes:
    return xxhash.xxh3_128_digest(table, seed=xxhash.xxh3_64_intdigest(key))


def _path(key: bytes) -> str:
    # This is platformdirs' answer on Linux. Importing that library would take half of the time that the cache saves.
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    directory = os.environ.get("TOKCLI_CACHE_DIR") or os.path.join(home, "tokcli")
    return os.path.join(directory, "compiled-tables", xxhash.xxh3_128_hexdigest(_build() + key))


@cache
def _build() -> bytes:
    """Every installation writes the kernels' file anew, and looking at that is far quicker than hashing the code."""
    status = os.stat(native.__file__)
    return f"{native.__file__} {status.st_size} {status.st_mtime_ns}".encode()
