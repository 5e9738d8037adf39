"""The input formats. A new one is a module in `readers/`, and a line here."""

from typing import NamedTuple

from tokcli.core.errors import InputError


class InputFormat(NamedTuple):
    """What is known of a format before its module is imported."""

    reader: str  # its `FormatReader`, which gives its blocks and says where a file can be divided
    suffixes: tuple[str, ...] = ()
    holds_records: bool = True
    is_raw: bool = False  # Its bytes are its text, even if they are compressed or start with a BOM.
    is_table: bool = False  # It has a delimiter, and perhaps a header.
    is_columnar: bool = False  # It is binary, and pyarrow reads it.
    has_row_groups: bool = False

    @property
    def is_text(self) -> bool:
        return not (self.holds_records or self.is_raw)


INPUT_FORMATS = {
    "text": InputFormat("text.TextReader", holds_records=False),
    "jsonl": InputFormat("json_values.JsonReader", (".jsonl", ".ndjson")),
    "json": InputFormat("json_values.JsonReader", (".json",)),
    "csv": InputFormat("tables.CsvReader", (".csv",), is_table=True),
    "tsv": InputFormat("tables.TsvReader", (".tsv", ".tab"), is_table=True),
    "parquet": InputFormat("arrow.ParquetReader", (".parquet", ".pq"), is_columnar=True, has_row_groups=True),
    "arrow": InputFormat("arrow.ArrowReader", (".arrow", ".arrows", ".feather"), is_columnar=True),
    "raw": InputFormat("text.RawReader", holds_records=False, is_raw=True),
}
FORMAT_OF_SUFFIX = {suffix: format_ for format_ in INPUT_FORMATS.values() for suffix in format_.suffixes}
COLUMNAR_SUFFIXES = {suffix: format_ for suffix, format_ in FORMAT_OF_SUFFIX.items() if format_.is_columnar}


def require_pyarrow(name: str, verb: str = "reading") -> None:
    from importlib.util import find_spec

    try:
        is_there = find_spec("pyarrow.parquet") is not None
    except ImportError:
        is_there = False
    if not is_there:
        raise InputError(f"{name}: {verb} Parquet or Arrow needs pyarrow; run: pip install pyarrow")
