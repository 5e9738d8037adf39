"""A ragged column, which has any number of items in each row, and the loops over such columns."""

from collections.abc import Sequence
from enum import IntEnum
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import orjson

from tokcli.kernels.backend import is_native, native
from tokcli.kernels.blocks import line_ends, pack, unpack
from tokcli.kernels.row_sort import take_ranges

if TYPE_CHECKING:
    from numpy.typing import NDArray

STRING_END = b"\xff"  # UTF-8 never has this byte.


class Kind(IntEnum):
    """What the items of a column are."""

    INTEGERS = 0  # of 32 bits
    OPTIONAL = 1  # the same, with -1 for null
    SPANS = 2  # two of them
    STRINGS = 3  # bytes of UTF-8 strings, each with a STRING_END
    JSON = 4  # bytes of one value for the whole row
    # The others are bytes as a file has them.
    UINT32 = 5
    UINT16 = 6
    BYTES = 7
    LINES = 8  # Their ends are not looked for until they are needed.

    @property
    def size(self) -> int:
        return (4, 4, 8, 1, 1, 4, 2, 1, 1)[self]


class Column(NamedTuple):
    """The items of some rows end to end, with the count of items at which each row ends."""

    kind: Kind
    data: bytes
    ends: bytes

    @classmethod
    def of(cls, kind: Kind, cells: Sequence[bytes]) -> "Column":
        size = kind.size
        return cls(kind, b"".join(cells), pack(accumulate(len(cell) // size for cell in cells)))

    @classmethod
    def of_values(cls, kind: Kind, values: Sequence[Any]) -> "Column":
        """Each value is what JSON has for one row."""
        if kind is Kind.JSON:
            return cls.of(kind, list(map(orjson.dumps, values)))
        if kind is Kind.STRINGS:
            return cls.of(kind, [b"".join(text.encode() + STRING_END for text in row) for row in values])
        rows = ([number for span in row for number in span] for row in values) if kind is Kind.SPANS else values
        return cls.of(kind, [pack((-1 if number is None else number) & 0xFFFFFFFF for number in row) for row in rows])

    def cells(self) -> list[bytes]:
        size = self.kind.size
        return [self.data[start * size : end * size] for start, end in pairwise((0, *unpack(self.ends)))]

    def values(self) -> list[Any]:
        """Return what JSON has for each row."""
        if self.kind is Kind.JSON:
            return list(map(orjson.loads, self.cells()))
        if self.kind is Kind.STRINGS:
            return [[text.decode() for text in cell.split(STRING_END)[:-1]] for cell in self.cells()]
        rows = [memoryview(cell).cast("i").tolist() for cell in self.cells()]
        if self.kind is Kind.SPANS:
            return [list(map(list, zip(row[::2], row[1::2], strict=True))) for row in rows]
        return [[None if one < 0 else one for one in row] for row in rows] if self.kind is Kind.OPTIONAL else rows

    def with_ends(self) -> "Column":
        return Column(Kind.BYTES, self.data, line_ends(self.data)) if self.kind is Kind.LINES else self

    def take(self, rows: "NDArray[Any] | slice") -> "Column":
        import numpy as np

        kind, data, ends = self.with_ends()
        lengths, size = lengths_of(ends), np.uint32(kind.size)
        starts, lengths = (np.frombuffer(ends, np.uint32) - lengths)[rows], lengths[rows]
        return Column(kind, take_ranges(data, (starts * size).tobytes(), (lengths * size).tobytes()), ends_of(lengths))

    def head(self, count: int) -> "Column":
        """Return so many values of a column that has one row. A value for the whole row stays whole."""
        if self.kind is Kind.JSON:
            return self
        if self.kind is Kind.STRINGS:
            return Column.of(self.kind, [self.data[: len(self.data) - len(self.data.split(STRING_END, count)[-1])]])
        return Column.of(self.kind, [self.data[: count * self.kind.size]])


def lengths_of(ends: bytes) -> "NDArray[Any]":
    import numpy as np

    lengths = np.frombuffer(ends, np.uint32).copy()
    lengths[1:] -= np.frombuffer(ends, np.uint32)[:-1]
    return lengths


def ends_of(lengths: "NDArray[Any]") -> bytes:
    ends: bytes = lengths.cumsum(dtype="uint32").tobytes()
    return ends


def json_rows(columns: Sequence[tuple[bytes, Column]], closing: bytes) -> bytes:
    """Spell each row: for each column its opening and its items, with no brackets around them; then the `closing`."""
    if is_native():
        return native.json_rows([(opening, *column) for opening, column in columns], closing)

    def spelled(opening: bytes, column: Column) -> list[bytes]:
        cells = column.cells() if column.kind is Kind.JSON else (orjson.dumps(row)[1:-1] for row in column.values())
        return [opening + cell for cell in cells]

    return b"".join(b"".join(row) + closing for row in zip(*(spelled(*column) for column in columns), strict=True))
