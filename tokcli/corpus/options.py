"""How input is to be read."""

import codecs
from dataclasses import dataclass

from tokcli.errors import UsageError, quote, require_choice

INPUT_FORMATS = ("text", "jsonl", "raw")
UNITS = ("line", "file")
ERROR_POLICIES = ("strict", "replace", "skip", "bytes")
BLOCK_SIZE = 1 << 20


@dataclass(frozen=True)
class ReadOptions:
    input_format: str | None = None  # None leaves it to each file's suffix
    unit: str = "line"
    field: str | None = None
    encoding: str | None = None  # None is UTF-8, or what a BOM says
    errors: str = "strict"
    block_size: int = BLOCK_SIZE

    def __post_init__(self) -> None:
        if self.input_format is not None:
            require_choice("input format", self.input_format, INPUT_FORMATS)
        require_choice("unit", self.unit, UNITS)
        require_choice("error policy", self.errors, ERROR_POLICIES)
        if self.encoding is None:
            return
        try:
            "".encode(self.encoding)  # unlike a look-up, this refuses codecs that are not for text
        except (LookupError, ValueError):
            raise UsageError(f"unknown encoding {quote(self.encoding)}; give one such as utf-8 or cp1252") from None
        if self.errors == "bytes" and codecs.lookup(self.encoding).name != "utf-8":
            raise UsageError("--errors bytes passes bytes through as they are; leave out --encoding")
