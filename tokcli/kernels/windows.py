"""Texts and pairs are cut, laid out in their template and padded here, one column of values at a time."""

from array import array
from itertools import accumulate, pairwise, starmap
from typing import Any, NamedTuple

from tokcli.kernels.backend import is_native, native
from tokcli.kernels.blocks import pack, unpack
from tokcli.pipeline.truncation import STRATEGIES, Truncation

INSERTED = 2
NONE, OWN = 0xFFFFFFFF, 0xFFFFFFFE

# There is a packed list of `Part`s for single texts, and one for pairs.
Patterns = tuple[bytes, bytes]


class Part(NamedTuple):
    """One item of a template, as one column has it."""

    text: int  # It is 0 or 1 for a text's tokens, or INSERTED for one token of the template.
    value: int  # It may be NONE, or OWN for each token's own value.


class Column(NamedTuple):
    """One kind of value for each token, such as ids or offsets, and how it is laid out and padded."""

    patterns: Patterns
    values: bytes = b""  # Each token has `width` of them.
    first_values: bytes = b""  # Unless this is empty, the first token of a window takes its values from here.
    width: int = 1
    pad: int = 0


def new_windows(
    ends: bytes, sizes: bytes, patterns: Patterns, truncation: Truncation | None, keeps_overflow: bool
) -> "PythonWindows | native.Windows":
    """`ends` are those of the texts. `sizes` counts the texts of each example, and is empty if each has one."""
    if is_native():
        cut = None
        if truncation:
            strategy = STRATEGIES.index(truncation.strategy)
            cut = truncation.max_length, truncation.stride, strategy, truncation.side == "left"
        try:
            return native.Windows(ends, sizes, patterns, cut, keeps_overflow)
        except (native.UncuttableError, TypeError):
            pass  # The definition words the error.
    return PythonWindows(ends, sizes, patterns, truncation, keeps_overflow)


class PythonWindows:
    """Plans a row for what is kept of each example and, with `keeps_overflow`, one for each further window."""

    def __init__(
        self, ends: bytes, sizes: bytes, patterns: Patterns, truncation: Truncation | None, keeps_overflow: bool
    ) -> None:
        self._shapes = _parts(patterns)
        self._rows: list[tuple[range, ...]] = []
        self._first_rows: list[int] = []
        self._padded_length, self._pads_left = 0, False
        texts = (range(start, end) for start, end in pairwise((0, *unpack(ends))))
        for size in sizes or [1] * (len(ends) // 4):
            whole = tuple(next(texts) for _ in range(size))
            self._first_rows.append(len(self._rows))
            self._rows += self._cut(whole, truncation, keeps_overflow) if truncation else [whole]
        # This is the length of the longest example, before padding and without what overflows.
        self.longest = max((self._length(self._rows[row]) for row in self._first_rows), default=0)

    def pad(self, length: int, on_left: bool) -> None:
        self._padded_length, self._pads_left = length, on_left

    def common_length(self) -> int | None:
        """Return the length of every row, if they all have one."""
        lengths = set(self._padded_lengths())
        return lengths.pop() if len(lengths) == 1 else None

    def first_rows(self) -> list[int]:
        return self._first_rows

    def row_ends(self) -> bytes:
        return pack(accumulate(self._padded_lengths()))

    def gather(self, columns: list[Column]) -> bytearray:
        """Return the columns one after another, as int64, with -1 for NONE."""
        return bytearray().join(starmap(self._gather, columns))

    def _gather(self, patterns: Patterns, values: bytes, first_values: bytes, width: int, pad: int) -> bytes:
        def repeated(value: int, count: int) -> list[int]:
            return [-1 if value == NONE else value] * (count * width)

        parts, own, own_first = _parts(patterns), unpack(values), unpack(first_values or values)
        column = array("q")
        for row in self._rows:
            padding = repeated(pad, self._padded_length - self._length(row))
            column.extend(padding * self._pads_left)
            for text, value in parts[len(row) - 1]:
                tokens = range(1) if text == INSERTED else row[text]
                if value != OWN:
                    column.extend(repeated(value, len(tokens)))
                elif tokens:
                    second = (tokens.start + 1) * width
                    column.extend([*own_first[second - width : second], *own[second : tokens.stop * width]])
            column.extend(padding * (not self._pads_left))
        return column.tobytes()

    def _length(self, row: tuple[range, ...]) -> int:
        return sum(1 if text == INSERTED else len(row[text]) for text, _ in self._shapes[len(row) - 1])

    def _padded_lengths(self) -> list[int]:
        return [max(self._length(row), self._padded_length) for row in self._rows]

    def _cut(self, whole: tuple[range, ...], truncation: Truncation, keeps_overflow: bool) -> list[tuple[range, ...]]:
        inserted = sum(text == INSERTED for text, _ in self._shapes[len(whole) - 1])
        lengths = truncation.lengths(list(map(len, whole)), inserted)
        windows = [
            [text[part] for part in truncation.windows(len(text), length)][: None if keeps_overflow else 1]
            for text, length in zip(whole, lengths, strict=True)
        ]
        if len(whole) == 1:
            return [(window,) for window in windows[0]]
        # The order is HF's, in which the text that the template has first leads.
        way = -1 if next((text for text, _ in self._shapes[1] if text != INSERTED), 0) else 1
        first, second = windows[::way]
        middle = [(left, right) for left in first[1:] for right in second]
        return [pair[::way] for pair in ((first[0], second[0]), *middle, *((first[0], right) for right in second[1:]))]


def value_lists(column: bytearray, ends: bytes, width: int) -> list[list[Any]]:
    """Turn what `gather` gives into a list for each row: of numbers and None, or of pairs if `width` is 2."""
    if is_native():
        return native.value_lists(column, ends, width)
    numbers = memoryview(column).cast("q").tolist()
    values: list[Any] = [None if number < 0 else number for number in numbers]
    values = list(zip(numbers[::2], numbers[1::2], strict=True)) if width == 2 else values
    return [values[start:end] for start, end in pairwise((0, *unpack(ends)))]


def _parts(patterns: Patterns) -> list[list[Part]]:
    return [list(map(Part, numbers[::2], numbers[1::2])) for numbers in map(unpack, patterns)]
