"""How input is to be read."""

import codecs
from dataclasses import dataclass
from typing import Any

from tokcli.errors import UsageError, quote, require_choice

RECORD_FORMATS = ("jsonl", "json", "csv", "tsv", "parquet")
INPUT_FORMATS = ("text", *RECORD_FORMATS, "raw")
UNITS = ("line", "paragraph", "file")
ERROR_POLICIES = ("strict", "replace", "skip", "bytes")
DEFAULT_FIELD = "text"
BLOCK_SIZE = 1 << 20


@dataclass(frozen=True)
class ReadOptions:
    input_format: str | None = None  # None leaves it to each file's suffix
    unit: str = "line"
    separator: str | None = None  # in place of a unit
    field: str | None = None
    header: bool | None = None  # whether a table has one, where its field is a column number
    encoding: str | None = None  # None is UTF-8, or what a BOM says
    errors: str = "strict"
    block_size: int = BLOCK_SIZE

    @classmethod
    def chosen(cls, *, unit: str | None, default_unit: str = "line", **options: Any) -> "ReadOptions":
        if unit and options.get("separator") is not None:
            raise UsageError("--unit and --separator both say what a document is; give one")
        return cls(unit=unit or default_unit, **options)

    def __post_init__(self) -> None:
        if self.input_format is not None:
            require_choice("input format", self.input_format, INPUT_FORMATS)
        require_choice("unit", self.unit, UNITS)
        require_choice("error policy", self.errors, ERROR_POLICIES)
        if "" in (self.separator, self.field):
            raise UsageError("--separator and --field cannot be empty; give some text")
        if self.encoding is None:
            return
        try:
            "".encode(self.encoding)  # unlike a look-up, this refuses codecs that are not for text
        except (LookupError, ValueError):
            raise UsageError(f"unknown encoding {quote(self.encoding)}; give one such as utf-8 or cp1252") from None
        if self.errors == "bytes" and codecs.lookup(self.encoding).name != "utf-8":
            raise UsageError("--errors bytes passes bytes through as they are; leave out --encoding")

    @property
    def reads_whole_files(self) -> bool:
        return self.unit == "file" and self.separator is None
