"""What becomes of a document that is too long or too short, and the template and the padding that its rows get."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

from tokcli.core.errors import UsageError, flag
from tokcli.corpus.losses import Location, Loss, Losses
from tokcli.engine.kernels.rows import IGNORED, Column, Kind, RowTemplate
from tokcli.engine.kernels.windows import NONE, Admission, Misfits, Truncation, Values, new_windows, patterns_of
from tokcli.rows.table import IDS, LABELS, MASK, Schema, Table

OVERFLOWS = ("cut", "drop", "split")
NO_LABEL = IGNORED & NONE  # as a column holds it

CUT_OFF = Loss(
    f"{flag('--max-length')} cut off {{}}",
    "token",
    f"that shortens {{}}, which {flag('--overflow', 'drop')} would leave out and {flag('--overflow', 'split')} would "
    "keep whole",
    "row",
)
TOO_LONG = Loss("Left out {} over the limit", "document", "that is {}", "token", is_figure=True)
TOO_SHORT = Loss(f"{flag('--min-length')} left out {{}}", "document", is_figure=True)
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


class Rule(NamedTuple):
    """All that `fit` is asked to do."""

    template: RowTemplate
    lengths: LengthRule = LengthRule()
    with_mask: bool = False
    with_labels: bool = False  # A trainer that drops the mask would learn the padding.
    keeps_empty: bool = False  # A document with no ids gets no EOS either, as in Megatron.

    @property
    def keeps_documents(self) -> bool:
        """This says whether each document gives exactly one row."""
        return self.lengths.overflow == "cut" and not self.lengths.min_length

    def schema(self, before: Schema) -> Schema:
        """Return the columns that `fit` gives for these."""
        added = [MASK] * self.with_mask + [LABELS] * (self.with_labels or LABELS in before)
        return {name: kind for name, kind in before.items() if name != LABELS} | dict.fromkeys(added, Kind.INTEGERS)

    def described(self) -> dict[str, Any]:
        """Return the rule as a manifest stores it. A choice appears only if it is made."""
        overflow, min_length, _ = self.lengths
        chosen = {"overflow": overflow != "cut" and overflow, "min_length": min_length}
        chosen |= {MASK: self.with_mask, LABELS: self.with_labels}
        return {"around": self.template._asdict()} | {name: value for name, value in chosen.items() if value}

    def check(self) -> None:
        inserted = len(self.template.head) + len(self.template.tail)
        if self.lengths.overflow == "split" and (self.template.max_length or inserted + 1) <= inserted:
            raise UsageError(f"rows of {inserted} tokens leave no room for text; give {inserted + 1} or more")


def fit(table: Table, rule: Rule, locate: Callable[[int], Location], *, ids: tuple[str, ...] = (IDS,)) -> Table:
    """Cut, drop, split and pad all columns alike, and count the losses in the table's totals.

    Each column has a number or a span for each token. Those named in `ids` get the template's ids, and the others a
    value that means none. The table's columns are used up, so that a long row is not held twice.
    """
    template, (overflow, min_length, _) = rule.template, rule.lengths
    if not (template.head or template.tail or template.max_length or min_length):
        return table
    old, patterns, pad = table.columns, patterns_of(template), template.pad or 0
    truncation = Truncation(template.max_length) if template.max_length else None
    windows = new_windows(table.rows(), b"", patterns, truncation, Admission(overflow, min_length, rule.keeps_empty))
    windows.pad(0 if template.pad is None else template.max_length or 0, False)

    def values(name: str) -> Values:
        if name == MASK:
            return Values(patterns_of(template, 1, text=1))
        if name == LABELS and name not in old:
            return Values(patterns, own_ids, pad=NO_LABEL)
        kind, data, _ = old.pop(name)
        filler = NO_LABEL if name == LABELS else NONE if kind is Kind.OPTIONAL else 0
        if name in ids:
            return Values(patterns, data, pad=pad)
        return Values(patterns_of(template, filler), data, b"", kind.size // 4, filler)

    own_ids, ends = old[IDS].data, windows.row_ends()
    columns = {
        name: Column(kind, windows.packed(values(name)), ends) for name, kind in rule.schema(table.schema).items()
    }
    too_short, too_long, documents = Misfits(*windows.too_short), Misfits(*windows.too_long), None
    if too_short.examples or (too_long.examples and overflow != "cut"):
        rows = pairwise((*windows.first_rows(), len(ends) // 4))
        documents = [number for number, (start, stop) in enumerate(rows) for _ in range(start, stop)]
    _count(too_short, too_long, rule.lengths, table.totals.losses, locate)
    return table._replace(columns=columns, ends=ends, documents=documents)


def _count(short: Misfits, long: Misfits, rule: LengthRule, losses: Losses, locate: Callable[[int], Location]) -> None:
    if short.examples:
        losses.add(TOO_SHORT, short.examples, locate(short.first))
    if long.examples and rule.overflow == "cut":
        losses.add(CUT_OFF, long.excess, locate(long.first), long.examples)
    elif long.examples and rule.overflow == "drop":
        losses.add(TOO_LONG, long.examples, locate(long.first), long.tokens)
    elif long.examples and rule.warns_of_splits:
        losses.add(_SPLIT, long.examples, locate(long.first))
