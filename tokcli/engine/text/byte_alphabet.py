"""GPT-2's spelling of each byte as a printable character, and text that may hold raw bytes.

Inside tokcli, a byte that is not part of valid UTF-8 is a surrogate escape, U+DC80 to U+DCFF.

Text that is to be shown is first made readable, so that it does nothing in a terminal or on a page.
"""

import re
import unicodedata
from os.path import commonprefix

_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_MOVED = [byte for byte in range(256) if byte not in _PRINTABLE]

ALPHABET = "".join(chr(byte if byte in _PRINTABLE else 0x100 + _MOVED.index(byte)) for byte in range(256))

# Latin-1 characters outside the alphabet map to a character that cannot be encoded, as all others do.
_BYTE_OF = dict.fromkeys(_MOVED, 0xFFFD) | {ord(char): byte for byte, char in enumerate(ALPHABET)}

_SHORT = {"\\": r"\\", "\n": r"\n", "\r": r"\r", "\t": r"\t"}
_ALIKE = 48
_PLAIN = re.compile(r"[ -\[\]-~]*")


def to_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def to_text(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


def spell(text: str) -> str:
    """Return the text's bytes in the alphabet: " é" is "ĠÃ©"."""
    return to_bytes(text).decode("latin-1").translate(ALPHABET)


def unspell(token: str) -> bytes:
    """Return the bytes that a token spells. One with a character outside the alphabet is plain text."""
    try:
        return token.translate(_BYTE_OF).encode("latin-1")
    except UnicodeEncodeError:
        return to_bytes(token)


def readable(data: bytes | str) -> str:
    """Controls and what is invisible are escaped, and so are bytes that are not a whole character."""
    text = to_text(data) if isinstance(data, bytes) else data
    if _PLAIN.fullmatch(text):
        return text
    shown = "".join(map(_shown, text))
    return f"◌{shown}" if unicodedata.category(shown[0])[0] == "M" else shown  # a mark needs something to sit on


def quoted(data: bytes | str, limit: int | None = None) -> str:
    """So that spaces at its ends can be seen."""
    text = to_text(data) if isinstance(data, bytes) else data
    return f"'{readable(text[:limit])}'" + "…" * (limit is not None and len(text) > limit)


def contrasted(first: str, second: str) -> tuple[str, str]:
    """Return both texts made readable, with code points where they differ but would look the same."""
    if (
        unicodedata.normalize("NFC", first[:_ALIKE])[: _ALIKE // 2]
        != unicodedata.normalize("NFC", second[:_ALIKE])[: _ALIKE // 2]
    ):
        return readable(first), readable(second)
    start = len(commonprefix((first, second)))
    before, after = (
        readable(text[:start]) + ascii(text[start : start + 2])[1:-1] + readable(text[start + 2 :])
        for text in (first, second)
    )
    return before, after


def _shown(char: str) -> str:
    point = ord(char)
    is_selector = 0xFE00 <= point <= 0xFE0F or 0xE0100 <= point <= 0xE01EF  # terminals disagree on their width
    if char in _SHORT or char == " " or not (is_selector or unicodedata.category(char)[0] in "CZ"):
        return _SHORT.get(char, char)
    if point < 0x80 or 0xDC80 <= point <= 0xDCFF:
        return f"\\x{point & 0xFF:02x}"
    return f"\\u{point:04x}" if point <= 0xFFFF else f"\\U{point:08x}"
