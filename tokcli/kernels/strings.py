"""Python's strings as the buffer of documents that kernels take."""

from typing import Any

from tokcli.kernels.backend import is_native, native
from tokcli.kernels.blocks import Documents, utf8


def total_length(texts: list[Any]) -> int | None:
    """Return the total length of the strings, or None if anything else is among them."""
    if is_native():
        return native.total_length(texts)
    return sum(map(len, texts)) if all(isinstance(text, str) for text in texts) else None


def join_texts(texts: list[Any]) -> Documents:
    """Join strings as UTF-8. Anything that is not text raises the error that `utf8` words."""
    if is_native() and (joined := native.join_texts(texts)):
        return Documents(*joined)
    return Documents.of(list(map(utf8, texts)))
