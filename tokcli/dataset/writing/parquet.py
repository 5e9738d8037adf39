"""Writing rows as Parquet."""

import io
from collections.abc import Sequence
from typing import Any

import orjson
import pyarrow
import pyarrow.json
import pyarrow.parquet

from tokcli.errors import InputError, quote
from tokcli.storage.background import Background, Pending
from tokcli.storage.writers import WindowWriter, Writer

_ROW_GROUP_SIZE = 4 << 20  # bytes of JSON, or about a million ids
_NUMBERS, _TEXT = pyarrow.list_(pyarrow.int32()), pyarrow.string()
_TYPES = {
    "tokens": pyarrow.list_(_TEXT),
    "offsets": pyarrow.list_(_NUMBERS),
    "text": _TEXT,
    "start": pyarrow.int64(),
    "end": pyarrow.int64(),
}
_PREFERENCE_TYPES = {
    f"{part}{end}": kind for end, kind in (("_ids", _NUMBERS), ("", _TEXT)) for part in ("prompt", "chosen", "rejected")
}
_REMEDY = "write jsonl, or leave that field out of --keep"


class ParquetWriter(WindowWriter):
    """Takes JSON Lines, so that shards and splits treat both formats alike, and makes a row group of each window."""

    def __init__(self, inner: Writer, columns: Sequence[str], background: Background) -> None:
        """`columns` are those that the job makes itself. Any other is a kept field."""
        super().__init__(inner, background, _ROW_GROUP_SIZE, bytes)
        self._types = {name: _TYPES.get(name, _NUMBERS) for name in columns}
        self._sink = _Sink()
        self._file: Any = None
        self._latest: Pending[bytes] | None = None

    def _window_end(self, searched: int) -> int:
        return self._held.find(b"\n", max(searched, self._size - 1)) + 1

    def _start(self, window: bytes) -> Pending[bytes]:
        self._open(window)
        self._latest = self._background.submit(self._row_group, window, self._latest)
        return self._latest

    def _open(self, window: bytes) -> None:
        """A kept field gets the type that it has in the file's first window."""
        if self._file is not None:
            return
        names = list(orjson.loads(window.partition(b"\n")[0]) if window else self._types)
        own = self._types if "input_ids" in names else _PREFERENCE_TYPES
        kept: dict[str, list[Any]] = {name: [] for name in names if name not in own}
        for record in map(orjson.loads, window.splitlines() if kept else ()):
            for name, values in kept.items():
                values.append(record[name])
        self._schema = pyarrow.schema(
            [(name, own[name] if name in own else _type_of(name, kept[name])) for name in names]
        )
        self._file = pyarrow.parquet.ParquetWriter(self._sink, self._schema, write_page_checksum=True)

    def _row_group(self, window: bytes, previous: Pending[bytes] | None) -> bytes:
        """Windows are parsed side by side, and then take turns at the file."""
        reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(window) + 1)
        parsing = pyarrow.json.ParseOptions(explicit_schema=self._schema, unexpected_field_behavior="error")
        try:
            table = pyarrow.json.read_json(pyarrow.BufferReader(window), reading, parsing) if window else None
        except pyarrow.ArrowInvalid as error:
            problem = str(error).removeprefix("JSON parse error: ").partition(" in row ")[0]
            raise InputError(f"a kept field does not have one type, as Parquet needs ({problem}); {_REMEDY}") from None
        if previous:
            previous.result()
        if table:
            self._file.write_table(table, len(table))
        return self._sink.take()

    def _ending(self) -> bytes:
        self._open(b"")
        self._file.close()
        return self._sink.take()


def _type_of(name: str, values: list[Any]) -> Any:
    try:
        return _storable(pyarrow.array(values).type)
    except (pyarrow.ArrowException, OverflowError):
        raise InputError(f"the field {quote(name)} does not have one type, as Parquet needs; {_REMEDY}") from None


def _storable(kind: Any) -> Any:
    """What has been only null so far is taken to be text. Parquet has no struct without members."""
    if pyarrow.types.is_list(kind):
        return pyarrow.list_(_storable(kind.value_type))
    if pyarrow.types.is_struct(kind):
        return pyarrow.struct([(member.name, _storable(member.type)) for member in kind] or [("_", _TEXT)])
    return _TEXT if pyarrow.types.is_null(kind) else kind


class _Sink(io.BytesIO):
    """Collects what Arrow writes, until the caller takes it."""

    def take(self) -> bytes:
        data = self.getvalue()
        self.seek(0)
        self.truncate()
        return data
