"""Tokens as words on a line: white space, control characters and backslashes are escaped."""

import re

_SHORT = {"\\": r"\\", "\n": r"\n", "\r": r"\r", "\t": r"\t"}
_UNSAFE = re.compile("[\\\\\x00-\x20\x7f-\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff]")


def escape(token: str) -> str:
    return _UNSAFE.sub(_escape, token)


def _escape(match: re.Match[str]) -> str:
    point = ord(match[0])
    return _SHORT.get(match[0]) or (f"\\x{point:02x}" if point < 0x100 else f"\\u{point:04x}")
