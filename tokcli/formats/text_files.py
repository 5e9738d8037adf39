"""Reading the files that tokenizers come in, however they were saved."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import orjson

from tokcli.core.errors import InputError, TokenizerError
from tokcli.core.limits import LIMITS
from tokcli.storage import files
from tokcli.storage.compression import compression_of, decompressed
from tokcli.storage.text import BOM, bom_encoding
from tokcli.storage.urls import is_url

_CHUNK = 16 << 20
_LFS_POINTER = b"version https://git-lfs"
_HTML_STARTS = (b"<!doctype html", b"<html")


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    """Put the file's name before any tokenizer error."""
    try:
        yield
    except TokenizerError as error:
        raise TokenizerError(f"{path}: {error}") from None


def read_utf8(path: str) -> bytes:
    """A binary file comes back as it is."""
    try:
        with files.open_binary(path) as stream:
            chunks, parts, size = iter(lambda: stream.read(_CHUNK), b""), [], 0
            for chunk in decompressed(chunks, "the file", _CHUNK) if compression_of(path) else chunks:
                parts.append(chunk)
                if (size := size + len(chunk)) > LIMITS.whole_file:
                    break
    except InputError as error:
        raise TokenizerError(str(error).removeprefix("the file: ")) from None
    except OSError as error:
        raise TokenizerError(f"cannot read it: {error.strerror}; check the path and its permissions") from None
    if size > LIMITS.whole_file:
        raise TokenizerError(
            f"it is over the limit of {LIMITS.whole_file >> 20} MiB; name the tokenizer, not the weights"
        )
    if encoding := bom_encoding(data := b"".join(parts)):
        data = decode(data, encoding).encode()
    if data.startswith(_LFS_POINTER):
        raise TokenizerError("this is a Git LFS pointer, not the file itself; run git lfs pull")
    if data[:200].lstrip().lower().startswith(_HTML_STARTS):
        raise TokenizerError("this is an HTML page, not a tokenizer; download the raw file instead")
    return data.removeprefix(BOM)


def read_whole(path: str) -> bytes:
    with naming(path):
        data = read_utf8(path)
        if not data or data.isspace():
            raise TokenizerError("the file is empty; download or train it again")
        return data


def directory_of(path: str) -> str:
    return os.path.dirname(path.partition("?")[0] if is_url(path) else path)


def parse_json(data: bytes) -> Any:
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError as error:
        raise TokenizerError(
            f"not valid JSON at line {error.lineno}, column {error.colno} ({error.msg}); "
            "mend the file or download it again"
        ) from None


def split_lines(data: bytes) -> list[str]:
    """Only LF, CRLF and CR end a line: tokens may hold U+2028 and the like."""
    ending = "\n" if b"\n" in data else "\r"
    lines = [line.removesuffix("\r") for line in decode(data).split(ending)]
    while lines and not lines[-1]:
        lines.pop()
    return lines


def decode(data: bytes, encoding: str = "utf-8") -> str:
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        problem = f"not {encoding.upper()[:6]} text at byte {error.start}"
        raise TokenizerError(f"{problem}; check the path, or save the file as UTF-8") from None
