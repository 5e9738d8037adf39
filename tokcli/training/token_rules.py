"""Rules that say which new tokens may be learned. Each takes a token as the vocabulary spells it, with no affix."""

import codecs
import re
from collections.abc import Callable, Sequence
from functools import cache

from tokcli.errors import UsageError, quote
from tokcli.text.byte_alphabet import to_text, unspell

TokenRule = Callable[[str], bool]

_UNFINISHED_CHARACTER = re.compile(rb"(?:[\xc2-\xdf]|[\xe0-\xef][\x80-\xbf]?|[\xf0-\xf4][\x80-\xbf]{0,2})\Z")


def any_token(token: str) -> bool:
    return True


def all_of(first: TokenRule, second: TokenRule) -> TokenRule:
    return lambda token: first(token) and second(token)


def keeps_characters_whole(token: str) -> bool:
    """Allow a byte-level token that is whole characters, or the start of a single one."""
    data = unspell(token)
    try:
        return codecs.utf_8_decode(data, "strict", False)[1] in (0, len(data))
    except UnicodeDecodeError:
        return False


def script_rule(scripts: Sequence[str], *, is_byte_level: bool) -> TokenRule:
    """Allow a token that has a character of these scripts and none of another, so that it occurs in no other text.

    Spaces, digits and punctuation belong to no script. The first bytes of a character count if they settle its script.
    """
    import regex

    for name in scripts:
        try:
            regex.compile(rf"\p{{Script={name if name.isidentifier() else ''}}}")
        except regex.error:
            raise UsageError(
                f"--script cannot be {quote(name)}; give a Unicode script such as Cyrillic, Devanagari or Han"
            ) from None
    classes = "".join(rf"\p{{Script={name}}}" for name in scripts)
    own = regex.compile(f"[{classes}]")
    other = regex.compile(rf"[^{classes}\p{{Script=Common}}\p{{Script=Inherited}}\p{{Script=Unknown}}]")

    @cache
    def begins_own(start: bytes) -> bool:
        characters = _characters_that_begin(start)
        return bool(own.search(characters)) and not other.search(characters)

    def allows(token: str) -> bool:
        text = to_text(data := unspell(token)) if is_byte_level else token
        if other.search(text):
            return False
        unfinished = is_byte_level and _UNFINISHED_CHARACTER.search(data)
        return bool(own.search(text) or (unfinished and begins_own(unfinished[0])))

    return allows


def _characters_that_begin(start: bytes) -> str:
    size = 2 + (start[0] >= 0xE0) + (start[0] >= 0xF0)
    first = start[0] & 0x7F >> size
    for byte in start[1:]:
        first = first << 6 | byte & 0x3F
    free_bits = 6 * (size - len(start))
    least = (0x80, 0x800, 0x10000)[size - 2]
    return "".join(map(chr, range(max(first << free_bits, least), min(first + 1 << free_bits, 0x110000))))
