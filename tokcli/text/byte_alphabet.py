"""GPT-2's spelling of each byte as a printable character, and text that may hold raw bytes.

Inside tokcli, a byte that is not part of valid UTF-8 is a surrogate escape, U+DC80 to U+DCFF.
"""

_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_MOVED = [byte for byte in range(256) if byte not in _PRINTABLE]

ALPHABET = "".join(chr(byte if byte in _PRINTABLE else 0x100 + _MOVED.index(byte)) for byte in range(256))

# Latin-1 characters outside the alphabet map to a character that cannot be encoded, as all others do.
_BYTE_OF = dict.fromkeys(_MOVED, 0xFFFD) | {ord(char): byte for byte, char in enumerate(ALPHABET)}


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
