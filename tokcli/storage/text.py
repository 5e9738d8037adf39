"""Turning bytes into text, for corpora and tokenizer files alike. A BOM or the user names the encoding."""

import codecs
from collections.abc import Iterator
from itertools import chain

from tokcli.core.errors import InputError, flag
from tokcli.engine.text.byte_alphabet import to_bytes
from tokcli.storage.compression import peek, tells_apart

BOM = codecs.BOM_UTF8

# UTF-32's come first, since one of them starts with UTF-16's.
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
WIDE_BOMS = tuple(_BOMS)

# What cannot be decoded becomes a byte that is not UTF-8 either, so that one policy deals with both.
_MARK = "tokcli-mark"
codecs.register_error(_MARK, lambda error: ("\udcff", error.end))


def as_utf8(chunks: Iterator[bytes], name: str, encoding: str | None, *, strict: bool) -> Iterator[bytes]:
    """A BOM decides the encoding unless one is named. It is passed on, as UTF-8's."""
    if encoding is None:
        head, chunks = peek(chunks, tells_apart(_BOMS))
        encoding = bom_encoding(head) or "utf-8"
    if codecs.lookup(encoding).name == "utf-8":
        yield from chunks
        return
    decoder = codecs.getincrementaldecoder(encoding)("strict" if strict else _MARK)
    line, offset = 1, 0
    for chunk in chain(filter(None, chunks), [b""]):
        offset += len(chunk)
        state = decoder.getstate()
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            unread = len(error.object) - error.start
            decoder.setstate(state)
            line += decoder.decode(chunk[: max(len(chunk) - unread, 0)]).count("\n")
            raise bad_byte(name, line, offset - unread, error.object[error.start], encoding) from None
        except UnicodeError as error:
            raise InputError(
                f"{name}: {error}; name the byte order too, as in {flag('--encoding', 'utf-16-le')}"
            ) from None
        line += text.count("\n")
        yield to_bytes(text)


def drop_bom(chunks: Iterator[bytes]) -> tuple[int, Iterator[bytes]]:
    """Return the size of a leading UTF-8 BOM, and the chunks that follow it."""
    head, chunks = peek(chunks, tells_apart([BOM]))
    rest = next(chunks).removeprefix(BOM)
    return len(head) - len(rest), chain([rest], chunks)


def bom_encoding(head: bytes) -> str | None:
    """Return the UTF-16 or UTF-32 codec that a leading BOM names. It leaves the BOM in the text."""
    return next((encoding for bom, encoding in _BOMS.items() if head.startswith(bom)), None)


def bad_byte(name: str, line: int, offset: int, byte: int, encoding: str = "UTF-8") -> InputError:
    return InputError(
        f"{name}: line {line}, byte {offset}: 0x{byte:02X} is not valid {encoding}; name the charset with "
        f"{flag('--encoding')} (such as cp1252), or use {flag('--errors', 'replace')}, skip or bytes"
    )
