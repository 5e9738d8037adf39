"""The one kernel that cuts texts and pairs, lays them out in their template and pads them, a column at a time."""

from array import array
from dataclasses import dataclass
from itertools import accumulate, pairwise, starmap
from typing import Any, NamedTuple

from tokcli.core.errors import InputError, UsageError, require_choice
from tokcli.engine.kernels.backend import is_native, native
from tokcli.engine.kernels.blocks import pack, unpack
from tokcli.engine.kernels.rows import Rows, RowTemplate

STRATEGIES = ("longest_first", "only_first", "only_second")
SIDES = ("right", "left")

# A BOS or an EOS is inserted too, unless the text next to it has that token already.
INSERTED, BOS, EOS = 2, 3, 4
NONE, OWN = 0xFFFFFFFF, 0xFFFFFFFE
# What is over the limit is lost, or takes its example with it, or goes on in further rows. Of a text that is split,
# only the last row has the EOS; each of its windows has one.
OVERFLOWS = ("cut", "drop", "split", "windows")

# There is a packed list of `Part`s for single texts, and one for pairs.
Patterns = tuple[bytes, bytes]


@dataclass(frozen=True)
class Truncation:
    """The settings by which a text or a pair is cut to a maximum length."""

    max_length: int
    stride: int = 0
    strategy: str = "longest_first"
    side: str = "right"

    def __post_init__(self) -> None:
        require_choice("truncation", self.strategy, STRATEGIES)
        require_choice("truncation side", self.side, SIDES)
        if self.stride < 0:
            raise UsageError(f"the stride cannot be {self.stride}; give 0 or more")

    def room(self, inserted: int) -> int:
        if self.max_length < max(inserted, 1):
            raise UsageError(f"a maximum length of {self.max_length} leaves no room; give {inserted + 1} or more")
        return self.max_length - inserted

    def lengths(self, lengths: list[int], inserted: int) -> list[int]:
        """Return how many tokens of each text to keep."""
        room = self.room(inserted)
        excess = sum(lengths) - room
        if excess <= 0 or room == 0:
            return [min(length, room) for length in lengths]
        if self.strategy == "longest_first" and len(lengths) == 2:
            shorter = min(*lengths, room // 2)
            return [shorter, room - shorter] if lengths[0] <= lengths[1] else [room - shorter, shorter]
        chosen = int(self.strategy == "only_second")
        if chosen >= len(lengths) or lengths[chosen] <= excess:
            raise InputError(f"{self.strategy} cannot remove {excess} tokens; use longest_first")
        return [length - excess * (index == chosen) for index, length in enumerate(lengths)]

    def windows(self, total: int, length: int) -> list[slice]:
        """Return the tokens that are kept, then those that overflow; each window repeats `stride` tokens."""
        if length >= total or length == 0:
            return [slice(0, length)] + [slice(0, total)] * (length < total)
        if self.stride >= length:
            raise UsageError(f"a stride of {self.stride} never advances; give less than {length}")
        starts = range(0, total - self.stride, length - self.stride)
        if self.side == "right":
            return [slice(start, start + length) for start in starts]
        return [slice(max(total - start - length, 0), total - start) for start in starts]


class Part(NamedTuple):
    """One item of a template, as one column has it."""

    text: int  # It is 0 or 1 for a text's tokens, or else says which kind of inserted token this is.
    value: int  # It may be OWN for each token's own value.


class Values(NamedTuple):
    """One kind of value for each token, such as ids or offsets, and how it is laid out and padded."""

    patterns: Patterns
    own: bytes = b""  # Each token has `width` of them.
    first: bytes = b""  # Unless this is empty, the first token of a window takes its values from here.
    width: int = 1
    pad: int = 0


class Admission(NamedTuple):
    """Which examples give rows, and how many."""

    overflow: str = "cut"
    min_length: int = 0  # It counts an example's own tokens, without the template's.
    keeps_empty: bool = False  # An example with no tokens gets none of the template either.


class Misfits(NamedTuple):
    """The examples that were too short, or too long."""

    examples: int = 0
    tokens: int = 0
    excess: int = 0
    first: int = 0

    def plus(self, example: int, length: int, excess: int) -> "Misfits":
        first = self.first if self.examples else example
        return Misfits(self.examples + 1, self.tokens + length, self.excess + excess, first)


def new_windows(
    texts: Rows, sizes: bytes, patterns: Patterns, truncation: Truncation | None, admission: Admission
) -> "PythonWindows | native.Windows":
    """The `patterns` are those of the ids. `sizes` counts the texts of each example, and is empty if each has one."""
    if is_native():
        cut = None
        if truncation:
            strategy = STRATEGIES.index(truncation.strategy)
            cut = truncation.max_length, truncation.stride, strategy, truncation.side == "left"
        try:
            return native.Windows(*texts, sizes, patterns, cut, (OVERFLOWS.index(admission.overflow), *admission[1:]))
        except (native.UncuttableError, TypeError):
            pass  # The definition words the error.
    return PythonWindows(texts, sizes, patterns, truncation, admission)


def patterns_of(template: RowTemplate, filler: int | None = None, *, text: int = OWN) -> Patterns:
    """The template's tokens have their ids in this column, or else the `filler`."""
    before, after, bos, eos = template[:4]
    parts = [] if bos is None else [BOS, bos if filler is None else filler]
    for id_ in before:
        parts += INSERTED, id_ if filler is None else filler
    parts += 0, text
    for id_ in after:
        parts += INSERTED, id_ if filler is None else filler
    return pack(parts if eos is None else (*parts, EOS, eos if filler is None else filler)), b""


def apply_template(rows: Rows, template: RowTemplate) -> Rows:
    """This is `fit` for a caller that has only ids, and counts no losses."""
    if not template.head and not template.tail and template.max_length is None:
        return rows
    patterns, truncation = patterns_of(template), Truncation(template.max_length) if template.max_length else None
    windows = new_windows(rows, b"", patterns, truncation, Admission())
    return Rows(windows.packed(Values(patterns, rows.ids)), windows.row_ends())


class _Row(NamedTuple):
    """The tokens of one row, as ranges of the texts."""

    texts: tuple[range, ...]
    parts: list[int]  # It has these items of the template, by their places there.
    own: dict[int, int]  # At these places, the BOS and the EOS are these tokens of the text.


class PythonWindows:
    """Plans the rows of a batch, and then gathers each column's values into them."""

    def __init__(
        self, texts: Rows, sizes: bytes, patterns: Patterns, truncation: Truncation | None, admission: Admission
    ) -> None:
        self._shapes, self._rows, self._first_rows = _parts(patterns), list[_Row](), list[int]()
        self._padded_length, self._pads_left = 0, False
        self.too_short = self.too_long = Misfits()
        self.longest = 0  # This is the length of the longest example, before padding and without what overflows.
        ranges = starmap(range, pairwise((0, *unpack(texts.ends))))
        for example, size in enumerate(sizes or [1] * (len(texts.ends) // 4)):
            own_texts = [next(ranges) for _ in range(size)]
            is_bare = admission.keeps_empty and not any(own_texts)
            whole = self._whole(own_texts, unpack(texts.ids))
            whole, length = whole._replace(parts=[]) if is_bare else whole, sum(map(len, whole.texts))
            rows = [whole]
            if length < admission.min_length:
                rows, self.too_short = [], self.too_short.plus(example, length, 0)
            elif truncation:
                rows = self._cut(whole, example, truncation, admission.overflow)
            self._first_rows.append(len(self._rows))
            self._rows += rows
            self.longest = max([self.longest, *map(self._length, rows[:1])])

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

    def packed(self, column: Values) -> bytes:
        """Return one column in 32 bits."""
        return pack(self._gather(*column))

    def gather(self, columns: list[Values]) -> bytearray:
        """Return the columns one after another, widened to int64. So NONE becomes -1."""
        return bytearray(array("q", memoryview(b"".join(map(self.packed, columns))).cast("i")))

    def _gather(self, patterns: Patterns, own: bytes, first: bytes, width: int, pad: int) -> list[int]:
        shapes, values, first_values, column = _parts(patterns), unpack(own), unpack(first or own), list[int]()
        for row in self._rows:
            parts, padding = shapes[len(row.texts) - 1], [pad] * ((self._padded_length - self._length(row)) * width)
            column += padding * self._pads_left
            for at in row.parts:
                text, value = parts[at]
                tokens = row.texts[text] if text < INSERTED else range(1)
                if at in row.own:
                    tokens, value = range(row.own[at], row.own[at] + 1), parts[1 if text == BOS else -2].value
                if value != OWN:
                    column += [value] * (len(tokens) * width)
                elif tokens:
                    is_first, second = text != EOS and not (at == 1 and 0 in row.own), (tokens.start + 1) * width
                    column += (first_values if is_first else values)[second - width : second]
                    column += values[second : tokens.stop * width]
            column += padding * (not self._pads_left)
        return column

    def _whole(self, texts: list[range], ids: "memoryview[int]") -> _Row:
        parts, own = self._shapes[len(texts) - 1], {}
        for kind, at, beside, end in ((BOS, 0, 1, 0), (EOS, len(parts) - 1, -2, -1)):
            if len(parts) > 1 and parts[at].text == kind and (number := parts[beside].text) < INSERTED:
                text = texts[number]
                if text and ids[text[end]] == parts[at].value:
                    own[at], texts[number] = text[end], text[1:] if kind == BOS else text[:-1]
        return _Row(tuple(texts), list(range(len(parts))), own)

    def _length(self, row: _Row) -> int:
        texts = (self._shapes[len(row.texts) - 1][at].text for at in row.parts)
        return sum(len(row.texts[text]) if text < INSERTED else 1 for text in texts)

    def _padded_lengths(self) -> list[int]:
        return [max(self._length(row), self._padded_length) for row in self._rows]

    def _cut(self, whole: _Row, example: int, truncation: Truncation, overflow: str) -> list[_Row]:
        parts, sizes = self._shapes[len(whole.texts) - 1], list(map(len, whole.texts))
        lengths = truncation.lengths(sizes, sum(part.text >= INSERTED for part in parts))
        if lengths == sizes:
            return [whole]
        self.too_long = self.too_long.plus(example, sum(sizes), sum(sizes) - sum(lengths))
        if overflow == "drop":
            return []
        windows = [
            [text[part] for part in truncation.windows(len(text), length)][: 1 if overflow == "cut" else None]
            for text, length in zip(whole.texts, lengths, strict=True)
        ]

        def row_of(texts: tuple[range, ...]) -> _Row:
            """A BOS or an EOS of the text is only in a window that reaches it."""
            edges = {at: texts[parts[1].text].start - 1 if at == 0 else texts[parts[-2].text].stop for at in whole.own}
            return _Row(texts, whole.parts, {at: token for at, token in whole.own.items() if edges[at] == token})

        rows = list(map(row_of, _in_order(windows, parts)))
        if overflow == "split" and parts[-1].text == EOS:
            rows[:-1] = [row._replace(parts=row.parts[:-1]) for row in rows[:-1]]
        return rows


def _in_order(windows: list[list[range]], parts: list[Part]) -> list[tuple[range, ...]]:
    """The order is HF's, in which the text that the template has first leads."""
    if len(windows) == 1:
        return [(window,) for window in windows[0]]
    way = -1 if next((text for text, _ in parts if text < INSERTED), 0) else 1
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
