"""One field of each line of JSON Lines."""

import io

import orjson

from tokcli.kernels.backend import is_native, native
from tokcli.kernels.blocks import Documents
from tokcli.text.byte_alphabet import to_bytes


def field_texts(lines: bytes, field: str) -> Documents | None:
    """None unless every line is an object with text in that field. The kernel also declines what is very unusual."""
    if is_native():
        found = native.field_texts(lines, to_bytes(field))
        return found and Documents(*found)
    try:
        return Documents.of([orjson.loads(line)[field].encode() for line in io.BytesIO(lines)])
    except (ValueError, LookupError, TypeError, AttributeError):
        return None
