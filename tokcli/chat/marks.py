"""Following text through a template.

A conversation is rendered a second time with private characters in its text. If nothing else has changed,
they show where that text went.
"""

import re
from typing import NamedTuple

_PRIVATE = range(0x10FFFD, 0xFFFFF, -1)


class Found(NamedTuple):
    """Where one mark ended up in the rendered text."""

    number: int
    position: int  # in the text without marks


class Marks:
    """Makes numbered marks to put into messages, and finds them again in the rendered text."""

    def __init__(self, text: str) -> None:
        """`text` is the plain rendering."""
        self._text = text
        self.sign = next(char for char in map(chr, _PRIVATE) if char not in text)

    def mark(self, number: int = 0) -> str:
        return f"{self.sign}{number}{self.sign}"

    def find(self, marked: str) -> list[Found] | None:
        """Return None if the marks have made the template do something else."""
        parts = re.split(f"{self.sign}([0-9]+){self.sign}", marked)
        if "".join(parts[::2]) != self._text:
            return None
        found, position = [], 0
        for before, number in zip(parts[::2], parts[1::2], strict=False):
            position += len(before)
            found.append(Found(int(number), position))
        return found
