"""What becomes of a document that is too long or too short, and the rows that a block's documents then give.

The result is an index into the block's tokens, so that ids, labels and offsets are all cut, split and padded alike.
For ids that are only cut and padded, `apply_template` gives the same rows sooner.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

from tokcli.corpus.losses import Location, Loss, Losses
from tokcli.errors import UsageError
from tokcli.kernels.rows import IGNORED, Rows, RowTemplate

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

OVERFLOWS = ("cut", "drop", "split")

CUT_OFF = Loss(
    "--max-length cut off {}",
    "token",
    "that shortens {}, which --overflow drop would leave out and --overflow split would keep whole",
    "row",
)
TOO_LONG = Loss("Left out {} over the limit", "document", "that is {}", "token", is_figure=True)
TOO_SHORT = Loss("--min-length left out {}", "document", is_figure=True)
UNFIT_PAIRS = Loss("Left out {} with a side that is too long or too short", "pair", is_figure=True)
_SPLIT = Loss("Split {} over several rows", "long document", is_figure=True)


class LengthRule(NamedTuple):
    """What `--overflow` and `--min-length` ask for."""

    overflow: str = "cut"
    min_length: int = 0  # It counts a document's own tokens, without the template's.
    warns_of_splits: bool = False  # Splitting is a default, so the summary counts it. Batch positions hash this name.

    @classmethod
    def chosen(cls, overflow: str | None, min_length: int | None, *, is_packed: bool) -> "LengthRule":
        """Packing loses no token unless it is told to."""
        is_split_by_default = is_packed and not overflow
        return cls(overflow or ("split" if is_split_by_default else "cut"), int(min_length or 0), is_split_by_default)

    def for_conversations(self) -> "LengthRule":
        """The later pieces of a conversation would be answers with no question, so none is split unasked."""
        return self._replace(overflow="drop") if self.warns_of_splits else self

    @property
    def keeps_documents(self) -> bool:
        """This says whether each document gives exactly one row."""
        return self.overflow == "cut" and not self.min_length

    def described(self) -> dict[str, Any]:
        """Return the choices as a manifest stores them. Each appears only if it is made."""
        chosen = {"overflow": self.overflow != "cut" and self.overflow, "min_length": self.min_length}
        return {name: value for name, value in chosen.items() if value}

    def check(self, template: RowTemplate) -> None:
        inserted = len(template.head) + len(template.tail)
        if self.overflow == "split" and (template.max_length or inserted + 1) <= inserted:
            raise UsageError(f"rows of {inserted} tokens leave no room for text; give {inserted + 1} or more")


class Overhang(NamedTuple):
    """Where each document's own tokens are, less a BOS or EOS of the template, and by how many it is too long."""

    starts: "NDArray[np.int64]"
    ends: "NDArray[np.int64]"
    has_bos: "NDArray[np.bool_]"
    has_eos: "NDArray[np.bool_]"
    room: int
    excess: "NDArray[np.int64]"

    @classmethod
    def of(cls, rows: Rows, template: RowTemplate) -> "Overhang":
        import numpy as np

        ids, ends = np.frombuffer(rows.ids or bytes(4), np.uint32), np.frombuffer(rows.ends, np.uint32).astype(np.int64)
        starts = ends - np.diff(ends, prepend=0)
        bos = -1 if template.bos is None or template.before else template.bos
        eos = -1 if template.eos is None or template.after else template.eos
        has_bos = (starts < ends) & (ids.take(starts, mode="clip").astype(np.int64) == bos)
        has_eos = (starts + has_bos < ends) & (ids.take(ends - 1, mode="clip").astype(np.int64) == eos)
        starts, ends = starts + has_bos, ends - has_eos
        room = (template.max_length or 1 << 40) - len(template.head) - len(template.tail)
        return cls(starts, ends, has_bos, has_eos, room, np.maximum(ends - starts - room, 0))

    def note_cuts(self, is_cut: "NDArray[np.bool_]", losses: Losses, locate: Callable[[int], Location]) -> None:
        if is_cut.any():
            losses.add(CUT_OFF, int(self.excess[is_cut].sum()), locate(int(is_cut.argmax())), int(is_cut.sum()))


class Arrangement:
    """The rows that some documents give.

    Each piece of a split document has the template around it, but only the last has the EOS that marks its end.
    """

    def __init__(
        self, rows: Rows, template: RowTemplate, rule: LengthRule, losses: Losses, locate: Callable[[int], Location]
    ) -> None:
        import numpy as np

        own = Overhang.of(rows, template)
        counts = _row_counts(own, rule, losses, locate)
        documents = np.repeat(np.arange(len(counts)), counts)
        pieces = np.arange(len(documents)) - (np.cumsum(counts) - counts)[documents]
        is_last = pieces == counts[documents] - 1
        starts = own.starts[documents] + pieces * own.room
        text_sizes = np.minimum(own.ends[documents] - starts, own.room)
        head, after = len(template.head), len(template.after)
        self._sizes = head + text_sizes + after + (is_last & (template.eos is not None))
        self._widths = self._sizes if template.pad is None else np.full(len(documents), template.max_length)
        self._ends = np.cumsum(self._widths)
        firsts = self._ends - self._widths

        # The inserted ids stand after the block's own, in the order of `inserted`.
        self.inserted = [*template.head, *template.tail, template.pad or 0]
        index = np.repeat(starts - head - firsts, self._widths)
        index += np.arange(len(index))
        if template.pad is not None:
            index[self._padding().ravel()] = rows.total + len(self.inserted) - 1
        for at in range(head):
            index[firsts + at] = rows.total + at
        for at in range(len(template.tail)):
            index[(firsts + head + text_sizes + at)[is_last | (at < after)]] = rows.total + head + at
        with_bos, with_eos = own.has_bos[documents] & (pieces == 0), own.has_eos[documents] & is_last
        index[firsts[with_bos]] = starts[with_bos] - 1
        index[(firsts + self._sizes - 1)[with_eos]] = own.ends[documents][with_eos]

        self._index = index
        self.documents: list[int] = documents.tolist()  # Each row comes from this document.
        self.is_cut = (own.excess[documents] > 0) & (rule.overflow == "cut")
        self.last_places = firsts + self._sizes - 1
        self.ids = self.as_rows(self.column(np.frombuffer(rows.ids, np.uint32), self.inserted))

    def column(self, values: "NDArray[Any]", inserted: Sequence[Any]) -> "NDArray[Any]":
        """Arrange a value for each token of the block. `inserted` has those for the ids in `self.inserted`."""
        import numpy as np

        arranged: NDArray[Any] = np.concatenate((values, np.array(inserted, values.dtype)))[self._index]
        return arranged

    def as_rows(self, column: "NDArray[Any]") -> Rows:
        return Rows(column.tobytes(), self._ends.astype("uint32").tobytes())

    def by_row(self, column: Any) -> list[Any]:
        return [column[start:end] for start, end in pairwise((0, *self._ends.tolist()))]

    def labels(self) -> Rows:
        """Return the ids, with nothing to learn in the padding."""
        import numpy as np

        return self.as_rows(np.where(self._padding().ravel(), np.int32(IGNORED), np.frombuffer(self.ids.ids, np.int32)))

    def attention_masks(self) -> list[Any]:
        return list((~self._padding()).astype("uint8"))

    def _padding(self) -> "NDArray[np.bool_]":
        import numpy as np

        is_padding: NDArray[np.bool_] = np.arange(self._widths.max(initial=0)) >= self._sizes[:, None]
        return is_padding


def _row_counts(
    own: Overhang, rule: LengthRule, losses: Losses, locate: Callable[[int], Location]
) -> "NDArray[np.int64]":
    import numpy as np

    lengths = own.ends - own.starts
    is_short = lengths < rule.min_length
    is_long = (own.excess > 0) & ~is_short
    counts = (~is_short).astype(np.int64)
    if is_short.any():
        losses.add(TOO_SHORT, int(is_short.sum()), locate(int(is_short.argmax())))
    if rule.overflow == "cut" or not is_long.any():
        own.note_cuts(is_long, losses, locate)
    elif rule.overflow == "drop":
        losses.add(TOO_LONG, int(is_long.sum()), locate(int(is_long.argmax())), int(lengths[is_long].sum()))
        counts[is_long] = 0
    else:
        losses.add(_SPLIT, int(is_long.sum()) * rule.warns_of_splits, locate(int(is_long.argmax())))
        counts[is_long] = -(-lengths[is_long] // own.room)
    return counts
