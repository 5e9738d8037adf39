"""The formats that are more than their rows end to end: Parquet, and those whose header counts the ids."""

import io
from collections.abc import Sequence
from functools import partial

from tokcli.dataset.headers import header
from tokcli.storage import files
from tokcli.storage.background import Background, Pending
from tokcli.storage.checksums import Bytes
from tokcli.storage.output import reporting_failure
from tokcli.storage.writers import WindowWriter, Writer

_COPY_SIZE = 1 << 20
_ROW_GROUP_SIZE = 4 << 20  # bytes of JSON, or about a million ids


def in_container(writer: Writer, format_: str, width: int, columns: Sequence[str], background: Background) -> Writer:
    """Wrap a writer that takes bytes only in order."""
    if format_ == "parquet":
        return _ParquetWriter(writer, columns, background)
    return _HeaderWriter(writer, format_, width) if header(format_, 0, width) else writer


class _HeaderWriter:
    """A pipe or a compressed file cannot be rewound, so the ids wait in a temporary file until they are counted."""

    def __init__(self, inner: Writer, format_: str, width: int) -> None:
        self._inner, self._format, self._width = inner, format_, width
        self._place = files.temporary_place()
        with reporting_failure(self._place):
            self._held = files.temporary_file()

    def write(self, data: Bytes) -> None:
        with reporting_failure(self._place):
            self._held.write(data)

    def flush(self) -> None:
        with reporting_failure(self._place), self._held:
            self._inner.write(header(self._format, self._held.tell() // self._width, self._width))
            self._held.seek(0)
            for data in iter(partial(self._held.read, _COPY_SIZE), b""):
                self._inner.write(data)
        self._inner.flush()


class _ParquetWriter(WindowWriter):
    """Takes JSON Lines, so that shards and splits treat both formats alike, and makes a row group of each window."""

    def __init__(self, inner: Writer, columns: Sequence[str], background: Background) -> None:
        import pyarrow
        import pyarrow.parquet

        super().__init__(inner, background, _ROW_GROUP_SIZE, bytes)
        numbers = pyarrow.list_(pyarrow.int32())
        types = {"tokens": pyarrow.list_(pyarrow.string()), "offsets": pyarrow.list_(numbers)}
        self._schema = pyarrow.schema([(name, types.get(name, numbers)) for name in columns])
        self._sink = _Sink()
        self._file = pyarrow.parquet.ParquetWriter(self._sink, self._schema, write_page_checksum=True)
        self._latest: Pending[bytes] | None = None

    def _window_end(self, searched: int) -> int:
        return self._held.find(b"\n", max(searched, self._size - 1)) + 1

    def _start(self, window: bytes) -> Pending[bytes]:
        self._latest = self._background.submit(self._row_group, window, self._latest)
        return self._latest

    def _row_group(self, window: bytes, previous: Pending[bytes] | None) -> bytes:
        """Windows are parsed side by side, and then take turns at the file."""
        import pyarrow.json

        reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(window) + 1)
        parsing = pyarrow.json.ParseOptions(explicit_schema=self._schema, unexpected_field_behavior="error")
        table = pyarrow.json.read_json(pyarrow.BufferReader(window), reading, parsing) if window else None
        if previous:
            previous.result()
        if table:
            self._file.write_table(table, len(table))
        return self._sink.take()

    def _ending(self) -> bytes:
        self._file.close()
        return self._sink.take()


class _Sink(io.BytesIO):
    def take(self) -> bytes:
        data = self.getvalue()
        self.seek(0)
        self.truncate()
        return data
