"""Closing the gaps that word tokenizers open: `i don 't speak french .` becomes `i don't speak french.`"""

import re

_APOSTROPHE = "(?:'|’)"
_ENGLISH = r"(?:t|s|m|d|re|ve|ll|clock|am)(?![a-z0-9\x80-\xff])"
_ELIDED = ("[cdjlmnst]", "qu", "jusqu", "(?:lors|puis|quoi|quel|pres)qu", "aujourd")
_WORD = r"[a-z0-9\x80-\xff]"

_APART = " '"


def _after(word: str, more: str = "") -> str:
    return f"(?<=(?<![a-z0-9'\\x80-\\xff]){word}{more})"


# Each match is one space. Moses writes `l 'homme` by its English rules, and `l' homme` by its French ones.
_GAP = re.compile(
    "|".join(
        (
            r"(?<=\S) (?=[.,!?;:%)\]}])",
            r"(?<=[(\[{]) (?=\S)",
            rf"(?<=\S) (?={_APOSTROPHE}{_ENGLISH}|n{_APOSTROPHE}t(?!{_WORD}))",
            *(f"{_after(word)} (?={_APOSTROPHE}{_WORD})" for word in _ELIDED),
            *(f"{_after(word, mark)} (?={_WORD})" for word in _ELIDED for mark in "'’"),
            rf"(?<={_WORD}) (?=' {_ENGLISH})",  # BERT sets the apostrophe apart on both sides
            rf"(?<={_WORD} ') (?={_ENGLISH})",
            *(f"{_after(word)} (?=' {_WORD})|{_after(word, _APART)} (?={_WORD})" for word in _ELIDED),
        )
    )
    .join(("(?= )(?:", ")"))
    .encode(),
    re.IGNORECASE,
)
_REACH = 16  # bytes that the pattern looks at on either side


def clean_up(data: bytes) -> bytes:
    return _GAP.sub(b"", data)


class Cleaner:
    """Applies `clean_up` to text that comes in pieces."""

    def __init__(self) -> None:
        self._before = self._held = b""

    def feed(self, data: bytes, *, is_last: bool = False) -> bytes:
        text, start = self._before + self._held + data, len(self._before)
        end = len(text) if is_last else max(len(text) - _REACH, text.rfind(b"\n") + 1, start)
        gaps = [match.start() for match in _GAP.finditer(text, start) if match.start() < end]
        self._before, self._held = text[max(end - _REACH, 0) : end], text[end:]
        starts = (start, *(gap + 1 for gap in gaps))
        return b"".join(text[left:right] for left, right in zip(starts, (*gaps, end), strict=True))
