"""The formats that are more than their rows end to end: Parquet, and those whose header counts the ids."""

from collections.abc import Sequence
from functools import partial

from tokcli.dataset.headers import header
from tokcli.storage import files
from tokcli.storage.background import Background
from tokcli.storage.checksums import Bytes
from tokcli.storage.local import reporting_failure
from tokcli.storage.writers import Writer

_COPY_SIZE = 1 << 20


def in_container(writer: Writer, format_: str, width: int, columns: Sequence[str], background: Background) -> Writer:
    """Wrap a writer that takes bytes only in order."""
    if format_ == "parquet":
        from tokcli.dataset.writing.parquet import ParquetWriter

        return ParquetWriter(writer, columns, background)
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
