"""Counts over the text of documents, for `inspect`."""

import re
from functools import cache
from itertools import zip_longest

from tokcli.engine.kernels.backend import is_native, native
from tokcli.engine.kernels.blocks import Documents
from tokcli.engine.text import unicode
from tokcli.engine.text.byte_alphabet import to_text

SEPARATOR = b"\xff"  # which UTF-8 never holds


def count_text(documents: Documents) -> tuple[int, int]:
    """Characters, and words between white space. A byte that is not UTF-8 counts as a character."""
    if is_native():
        return native.count_text(*documents[:3], unicode.chars("white_space").edges)
    texts = list(map(to_text, documents.texts()))
    return sum(map(len, texts)), sum(len(_word().findall(text)) for text in texts)


def count_changed(documents: Documents, decoded: bytes) -> tuple[int, int]:
    """Return how many documents differ from their decoded texts, each ended by SEPARATOR; and which is the first."""
    if is_native():
        return native.count_changed(*documents[:3], decoded)
    pairs = zip_longest(documents.texts(), decoded.split(SEPARATOR)[: documents.size])
    changed = [index for index, (text, again) in enumerate(pairs) if text != again]
    return len(changed), changed[0] if changed else 0


@cache
def _word() -> re.Pattern[str]:
    return re.compile(f"[^{''.join(unicode.chars('white_space'))}]+")
