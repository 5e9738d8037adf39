"""Ending the training rows at an exact number of tokens, for --max-tokens."""

import json
import re
from itertools import islice
from typing import Any

import numpy as np

from tokcli.dataset.formats import RECORD_FORMATS
from tokcli.mixing.rows import CONTINUES, HELD_OUT, RESUMES, RowBatch

_BY_TOKEN = ("input_ids", "labels", "attention_mask", "tokens", "offsets", "word_ids")
_COMPACT: dict[str, Any] = {"separators": (",", ":"), "ensure_ascii": False}


class TokenLimit:
    """Lets rows pass until a total of tokens is reached."""

    def __init__(self, tokens: int, format_: str | None, width: int, *, may_cut: bool) -> None:
        """Unless it `may_cut` a row, the output ends before the first that does not fit."""
        self.left, self._format, self._width, self._may_cut = tokens, format_, width, may_cut
        self.is_reached = tokens <= 0

    def takes_whole(self, tokens: int) -> bool:
        """Count so many tokens, if they leave room for more."""
        fits = not self.is_reached and tokens < self.left
        self.left -= tokens * fits
        return fits

    def within(self, batch: RowBatch) -> RowBatch:
        """Return the batch's rows up to the limit. Held-out rows do not count."""
        if self.is_reached:
            return batch.between(0, 0)
        ends = np.cumsum(batch.entries["tokens"] * (batch.entries["key"] < np.uint64(HELD_OUT)), dtype=np.int64)
        if self.takes_whole(int(ends[-1]) if len(ends) else 0):
            return batch
        last = int(ends.searchsorted(self.left))
        excess, self.left, self.is_reached = int(ends[last]) - self.left, 0, True
        kept, row = batch.between(0, last), batch.between(last, last + 1)
        key, _, tokens = row.entries[0].tolist()
        data = self._cut(row.data, tokens - excess, key) if excess or key & CONTINUES else row.data
        if data is None:
            return kept
        entry = np.array([(key & ~CONTINUES, len(data), tokens - excess)], row.entries.dtype)
        return RowBatch(np.concatenate((kept.entries, entry)), kept.data + data)

    def _cut(self, data: bytes, tokens: int, key: int) -> bytes | None:
        if not self._may_cut:
            return None
        if self._width or self._format is None:
            return data[: tokens * self._width]
        if self._format not in RECORD_FORMATS:
            return _through(rb"[^ \n]+", data, tokens) + b"\n"
        if key & (RESUMES | CONTINUES):
            return _through(rb"[0-9]+", data, tokens) + b"]}\n"
        row = json.loads(data)
        if "input_ids" not in row:  # This is a preference pair.
            return None
        size, separator = len(row["input_ids"]), ",\t" if b"\t" in data else ","
        cells = (
            json.dumps({name: value[:tokens] if _is_by_token(name, value, size) else value}, **_COMPACT)[1:-1]
            for name, value in row.items()
        )
        return f"{{{separator.join(cells)}}}\n".encode()


def _is_by_token(name: str, value: object, size: int) -> bool:
    return name in _BY_TOKEN and isinstance(value, list) and len(value) == size


def _through(pattern: bytes, data: bytes, count: int) -> bytes:
    return data[: next(islice(re.finditer(pattern, data), count - 1, None)).end()]
