"""A batch that is cut, laid out in its template and padded. Each column is made when it is first asked for."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import pairwise, takewhile
from typing import TYPE_CHECKING, Any, NamedTuple

from tokcli.engine.aligner import Aligned
from tokcli.engine.kernels.blocks import pack, unpack
from tokcli.engine.kernels.rows import Rows
from tokcli.engine.kernels.windows import (
    BOS,
    EOS,
    INSERTED,
    NONE,
    OWN,
    Admission,
    Patterns,
    Truncation,
    Values,
    new_windows,
    value_lists,
)
from tokcli.engine.pipeline.encoding import encodings_of
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.engine.pipeline.post_processors import Inserted, Item, Slot, Template

if TYPE_CHECKING:
    from numpy.typing import NDArray

# For each column, these give the value of a text's tokens, and that of a token which the template inserts.
_VALUES: dict[str, tuple[Callable[[Slot], int], Callable[[Inserted], int]]] = {
    "ids": (lambda slot: OWN, lambda token: token.id),
    "offsets": (lambda slot: OWN, lambda token: 0),
    "word_ids": (lambda slot: OWN, lambda token: NONE),
    "sequence_ids": (lambda slot: slot.sequence, lambda token: NONE),
    "type_ids": (lambda slot: slot.type_id, lambda token: token.type_id),
    "attention_mask": (lambda slot: 1, lambda token: 1),
    "special_tokens_mask": (lambda slot: 0, lambda token: 1),
}
# These columns depend on the template alone, and padding has these values in them.
_FIXED_COLUMNS = {"sequence_ids": NONE, "type_ids": 0, "attention_mask": 0, "special_tokens_mask": 1}
_ADMISSIONS = Admission("cut"), Admission("windows")


class Layout:
    """A post-processor's template, as the pattern that each column of a row follows."""

    def __init__(self, single: list[Item], pair: list[Item], bos: Inserted | None, eos: Inserted | None) -> None:
        """A BOS or an EOS is added unless the template or the text has it on that side."""
        self.items = _between(bos, single, eos), _between(bos, pair, eos) if pair else []
        self._bos, self._eos = bos and bos.id, eos and eos.id
        self.patterns = {name: self.patterns_with(*values) for name, values in _VALUES.items()}
        self.fixed_columns = {name: Values(self.patterns[name], pad=pad) for name, pad in _FIXED_COLUMNS.items()}

    def patterns_with(self, of_slot: Callable[[Slot], int], of_token: Callable[[Inserted], int]) -> Patterns:
        def parts(items: list[Item]) -> Iterator[int]:
            for at, item in enumerate(items, 1):
                if isinstance(item, Slot):
                    yield from (item.sequence, of_slot(item))
                elif (at, item.id) == (1, self._bos):
                    yield from (BOS, of_token(item))
                else:
                    yield from (EOS if (at, item.id) == (len(items), self._eos) else INSERTED, of_token(item))

        return pack(parts(self.items[0])), pack(parts(self.items[1]))


class Layouts:
    """Makes the layouts of one template as they are asked for, and keeps them."""

    def __init__(self, template: Template) -> None:
        self.template = template
        self._known: dict[tuple[object, ...], Layout] = {}

    def get(
        self, add_special: bool, has_pairs: bool, bos: Inserted | None = None, eos: Inserted | None = None
    ) -> Layout:
        if (key := (bool(add_special), has_pairs, bos, eos)) not in self._known:
            pair = self.template.items(2, add_special) if has_pairs else []
            self._known[key] = Layout(self.template.items(1, add_special), pair, bos, eos)
        return self._known[key]


def _between(bos: Inserted | None, items: list[Item], eos: Inserted | None) -> list[Item]:
    def lacks(token: Inserted, side: Iterable[Item]) -> bool:
        return all(item[0] != token.id for item in takewhile(lambda item: isinstance(item, Inserted), side))

    head = [bos] if bos and lacks(bos, items) else []
    tail = [eos._replace(type_id=items[-1].type_id)] if eos and lacks(eos, reversed(items)) else []
    return [*head, *items, *tail]


class Padding(NamedTuple):
    """How the rows of a call are padded."""

    length: int | None  # None is for the longest in the batch.
    multiple: int
    side: str
    id: int
    token: str
    type_id: int = 0


class Arranged:
    """A batch with a row for each example and, with `keeps_overflow`, one for each window that overflows."""

    def __init__(
        self,
        pipeline: Pipeline,
        texts: Rows,
        align: Callable[[], Aligned],
        sizes: bytes,
        layout: Layout,
        truncation: Truncation | None,
        padding: Padding | None,
        keeps_overflow: bool = False,
    ) -> None:
        """`align` is called at most once, and only if more than the ids is wanted of the texts."""
        self.sizes, self.layout, self.truncation, self.padding = sizes, layout, truncation, padding
        self._pipeline, self._texts, self._align, self.keeps_overflow = pipeline, texts, align, keeps_overflow
        self._lists: dict[str, list[list[Any]]] = {}
        self.windows = new_windows(texts, sizes, layout.patterns["ids"], truncation, _ADMISSIONS[keeps_overflow])
        self.longest = self.windows.longest  # Of the examples, with their padding.
        if padding:
            length = self.longest if padding.length is None else padding.length
            length += -length % padding.multiple
            self.windows.pad(length, padding.side == "left")
            self.longest = max(self.longest, length)

    @cached_property
    def aligned(self) -> Aligned:
        return self._align()

    @cached_property
    def row_ends(self) -> bytes:
        return self.windows.row_ends()

    @property
    def size(self) -> int:
        return len(self.row_ends) // 4

    def lengths(self) -> list[int]:
        return Rows(b"", self.row_ends).lengths()

    def rows_by_example(self) -> list[range]:
        return [range(start, end) for start, end in pairwise((*self.windows.first_rows(), self.size))]

    def lists(self, name: str) -> list[list[Any]]:
        """Return one of `Encoding`'s fields for every row. Each call gives the same lists."""
        if name not in self._lists:
            self._lists[name] = self.new_lists(name)
        return self._lists[name]

    def new_lists(self, name: str) -> list[list[Any]]:
        if name == "tokens":
            return self._tokens()
        if name == "overflowing":
            return self._overflowing()
        return value_lists(self.windows.gather([self._column(name)]), self.row_ends, 2 if name == "offsets" else 1)

    def arrays(self, names: list[str], length: int) -> "NDArray[Any]":
        """Return these columns as int64, for rows that all have this length. Offsets must be asked for alone."""
        import numpy as np

        values = np.frombuffer(self.windows.gather(list(map(self._column, names))), np.int64)
        return values.reshape((1, -1, length, 2) if names == ["offsets"] else (len(names), -1, length))

    def rows(self) -> Rows:
        return Rows(self.windows.packed(self._column("ids")), self.row_ends)

    def _column(self, name: str) -> Values:
        if name == "ids":
            return Values(self.layout.patterns[name], self._texts.ids, b"", 1, self.padding.id if self.padding else 0)
        if name == "offsets":
            return Values(self.layout.patterns[name], self.aligned.offsets, self.aligned.first_offsets, 2)
        if name == "word_ids":
            return Values(self.layout.patterns[name], self.aligned.word_ids, pad=NONE)
        if name == "type_ids" and self.padding and self.padding.type_id:
            return Values(self.layout.patterns[name], pad=self.padding.type_id)
        return self.layout.fixed_columns[name]

    def _tokens(self) -> list[list[str]]:
        """Strings cannot be gathered, so their places in a list are."""
        ids, model_tokens = unpack(self._texts.ids), self._pipeline.model.tokens
        tokens: list[Any] = list(map((self._pipeline.tokens if self._pipeline.base else model_tokens).get, ids))
        for at, spelling in self.aligned.spellings.items():
            tokens[at] = spelling

        def place_of(token: str) -> int:
            tokens.append(token)
            return len(tokens) - 1

        patterns = self.layout.patterns_with(lambda slot: OWN, lambda inserted: place_of(inserted.token))
        pad = place_of(self.padding.token if self.padding else "")
        places = unpack(self.windows.packed(Values(patterns, pack(range(len(ids))), pad=pad)))
        gathered = list(map(tokens.__getitem__, places))
        return [gathered[start:end] for start, end in pairwise((0, *unpack(self.row_ends)))]

    def with_overflow(self) -> "Arranged":
        settings = self.sizes, self.layout, self.truncation, self.padding
        return Arranged(self._pipeline, self._texts, lambda: self.aligned, *settings, keeps_overflow=True)

    def _overflowing(self) -> list[list[Any]]:
        if self.keeps_overflow or not self.truncation:
            return [[] for _ in range(self.size)]
        whole = self.with_overflow()
        return [encodings_of(whole, rows[1:]) for rows in whole.rows_by_example()]
