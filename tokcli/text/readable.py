"""Any bytes as text that can be read, and that does nothing in a terminal or on a page."""

import re
import unicodedata
from os.path import commonprefix

from tokcli.text.byte_alphabet import to_text

_SHORT = {"\\": r"\\", "\n": r"\n", "\r": r"\r", "\t": r"\t"}
_ALIKE = 48
_PLAIN = re.compile(r"[ -\[\]-~]*")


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
