"""Numbers as people write them: 32k, 1e6 or 100M, and sizes such as 2GB."""

import re
from numbers import Integral
from typing import NamedTuple

from tokcli.errors import UsageError, quote

_NUMBER = r"([0-9][0-9_]{0,30}(?:\.[0-9]{1,30})?(?:e\+?[0-9]{1,2})?) ?([a-z]*)"
_COUNTS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_SIZES = {
    **{f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", 1)},
    **{f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgt", 1)},
    "bytes": 1,
}


class Amount(NamedTuple):
    """So many tokens, or so many bytes of text."""

    size: int
    unit: str  # "tokens" or "bytes"


def whole_number(value: object) -> int:
    """Read a count. A value that is none raises ValueError, which the caller words."""
    if isinstance(value, Integral) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    try:
        return int(str(value))
    except ValueError:
        return _scaled(str(value), _COUNTS)


def amount(flag: str, value: object) -> Amount:
    text = str(value).strip()
    if re.fullmatch(r"[0-9.]+ ?[bB]", text):
        number = text[:-1].strip()
        raise UsageError(f"{flag} {text} could be tokens or bytes; write {number}G for tokens, or {number}GB for text")
    try:
        is_size = text.lower().endswith(tuple(_SIZES))
        found = Amount(_scaled(text, _SIZES), "bytes") if is_size else Amount(whole_number(value), "tokens")
    except ValueError:
        found = Amount(0, "")
    if isinstance(value, bool) or not 0 < found.size < 1 << 60:
        raise UsageError(
            f"{flag} cannot be {quote(value)}; give an amount of text such as 2GB, or of tokens such as 60M"
        )
    return found


def _scaled(text: str, units: dict[str, int]) -> int:
    from fractions import Fraction

    match = re.fullmatch(_NUMBER, text.strip().lower())
    exact = Fraction(match[1]) * units[match[2]] if match and match[2] in units else None
    if exact is None or (exact.denominator != 1 and units is _COUNTS):
        raise ValueError(f"{quote(text)} is not a whole number, such as 32000, 32k or 1e6")
    return int(exact)
