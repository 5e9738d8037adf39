"""Rows of ids and other ragged columns, which have any number of items in each row, and the loops over them."""

import re
import sys
from array import array
from bisect import bisect_right
from collections.abc import Collection, Iterable, Sequence
from enum import IntEnum
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import orjson

from tokcli.core.errors import InputError
from tokcli.engine.kernels.backend import is_native, native
from tokcli.engine.kernels.blocks import line_ends, pack, take_ranges, unpack

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

MAX_LENGTH = 1 << 26  # that a row can be cut or padded to
IGNORED = -100  # the label that loss functions leave out

_ID_LINE = re.compile(rb"[\[\] ,\t\r]*+(?:[0-9]{1,10}+(?![0-9])[\] ,\t\r]*+)*+")
_DIGITS = re.compile(rb"[0-9]+")

STRING_END = b"\xff"  # UTF-8 never has this byte.


class Rows(NamedTuple):
    """Rows of 32-bit ids end to end, with the count of ids at which each row ends."""

    ids: bytes
    ends: bytes

    @classmethod
    def of(cls, rows: Collection[Collection[int]], *, signed: bool = False) -> "Rows":
        ids = array("i" if signed else "I")
        for row in rows:
            ids += array(ids.typecode, row)
        return cls(ids.tobytes(), pack(accumulate(map(len, rows))))

    @classmethod
    def single(cls, ids: bytes) -> "Rows":
        return cls(ids, pack([len(ids) // 4]))

    @classmethod
    def joined(cls, parts: Sequence["Rows"]) -> "Rows":
        if len(parts) == 1:
            return parts[0]
        import numpy as np

        starts = list(accumulate((part.total for part in parts), initial=0))
        if starts[-1] >> 32:
            raise InputError("the batch has over 4 billion tokens; encode it in smaller batches")
        ends = [np.frombuffer(part.ends, np.uint32) + np.uint32(at) for part, at in zip(parts, starts, strict=False)]
        return cls(b"".join(part.ids for part in parts), b"".join(map(np.ndarray.tobytes, ends)))

    @property
    def total(self) -> int:
        return len(self.ids) // 4

    def lengths(self) -> list[int]:
        return [end - start for start, end in pairwise((0, *unpack(self.ends)))]

    def lists(self, *, signed: bool = False) -> list[list[int]]:
        if is_native() and not signed:
            return native.row_lists(*self)
        ids = (memoryview(self.ids).cast("i") if signed else unpack(self.ids)).tolist()
        return [ids[start:end] for start, end in pairwise((0, *unpack(self.ends)))]


class RowTemplate(NamedTuple):
    """What goes around each row: bos, before, the row, after, eos, and padding up to `max_length`."""

    before: list[int]
    after: list[int]
    bos: int | None = None
    eos: int | None = None
    pad: int | None = None
    max_length: int | None = None

    @property
    def head(self) -> list[int]:
        return self.before if self.bos is None else [self.bos, *self.before]

    @property
    def tail(self) -> list[int]:
        return self.after if self.eos is None else [*self.after, self.eos]

    def for_part(self, *, opens: bool, closes: bool) -> "RowTemplate":
        template = self if opens else self._replace(before=[], bos=None)
        return template if closes else template._replace(after=[], eos=None)


def as_arrays(blocks: Iterable[Rows], expected_ids: int) -> "tuple[NDArray[np.uint32], NDArray[np.uint64]]":
    """Return the ids of all the rows end to end, and where each row starts, with their total after the last."""
    import numpy as np

    ids, offsets, total = np.empty(expected_ids, np.uint32), [np.zeros(1, np.uint64)], 0
    for rows in blocks:
        # Each block is copied while it is still in the processor's cache, and its memory then serves the next.
        if total + rows.total > len(ids):
            ids.resize(2 * (total + rows.total), refcheck=False)
        ids[total : total + rows.total] = np.frombuffer(rows.ids, np.uint32)
        offsets.append(np.add(np.frombuffer(rows.ends, np.uint32), np.uint64(total), dtype=np.uint64))
        total += rows.total
    ids.resize(total, refcheck=False)
    return ids, np.concatenate(offsets)


def drop_ids(rows: Rows, ids: frozenset[int]) -> Rows:
    if is_native():
        return Rows(*native.drop_ids(*rows, sorted(ids)))
    return Rows.of([[id_ for id_ in row if id_ not in ids] for row in rows.lists()])


def find_id(rows: Rows, id_: int) -> tuple[int, int]:
    """Count an id, and find the first row that has it."""
    if is_native():
        count, first = native.find_id(rows.ids, id_)
    else:
        ids = unpack(rows.ids).tolist()
        count, first = ids.count(id_), ids.index(id_) if id_ in ids else 0
    return count, bisect_right(unpack(rows.ends), first)


def parse_ids(data: bytes) -> Rows | None:
    """Lines such as `1 2 3` or `[1, 2, 3]`, each ended by LF; None if any is something else."""
    if is_native():
        parsed = native.parse_ids(data)
        return parsed and Rows(*parsed)
    *lines, rest = data.split(b"\n")
    if rest or not all(map(_ID_LINE.fullmatch, lines)):
        return None
    try:
        return Rows.of([list(map(int, _DIGITS.findall(line))) for line in lines])
    except OverflowError:
        return None


def to_binary(ids: bytes, width: int) -> bytes:
    """Little-endian ids of two or four bytes. The caller knows that they fit."""
    if is_native():
        return native.narrow(ids) if width == 2 else ids
    return _little_endian(_numbers(width, unpack(ids))).tobytes()


def from_binary(data: bytes, width: int) -> bytes:
    if is_native():
        return native.widen(data) if width == 2 else data
    return pack(_little_endian(_numbers(width, data)))


def _numbers(width: int, content: Iterable[int]) -> "array[int]":
    return array("H" if width == 2 else "I", content)


def _little_endian(numbers: "array[int]") -> "array[int]":
    if sys.byteorder == "big":
        numbers.byteswap()
    return numbers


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
