"""The stages that a plan is made of. Each says what it needs and gives, and describes itself."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from tokcli.core.errors import UsageError, flag, quote
from tokcli.corpus.blocks import ParsedBlock, Totals
from tokcli.engine.kernels.rows import Column, Kind
from tokcli.engine.models.bpe import mix
from tokcli.rows.table import TRAIN, VAL, Schema, Table

# A stage that works in order can leave the costly rest of its work to the workers.
Deferred = Table | Callable[[], Table]


class Shape(NamedTuple):
    """What is known of the tables at one point of a plan, before there are any."""

    columns: Schema
    asked_by: tuple[str, ...] = ()  # These flags ask for columns, so the sink has to have a place for them.
    has_text: bool = False  # A column holds the input's text, which JSON and Parquet need to be UTF-8.
    is_one_sequence: bool = True  # Each column has a value for each id, or one for the row.
    keeps_documents: bool = True  # Each document gives exactly one row.
    takes_parts: bool = True  # A long document may come in parts.
    may_cut: bool = True  # The start of a row makes sense by itself.

    def plus(self, named: str, columns: Schema) -> "Shape":
        for name in columns.keys() & self.columns.keys():
            raise UsageError(f"the rows would have two columns {quote(name)}; leave it out of {flag('--keep')}")
        return self._replace(columns={**self.columns, **columns}, asked_by=(*self.asked_by, named))


class Stage:
    """One step between the encoder and the sink. A subclass has those of the methods that it needs."""

    is_ordered = False  # It needs `in_order`, and the stages after it have to wait for that.

    def shape(self, before: Shape) -> Shape:
        """Say what the stage gives, or raise a UsageError if it cannot take such tables."""
        return before

    def described(self) -> dict[str, Any]:
        """Return what the output depends on, as a manifest's settings hold it."""
        return {}

    def with_block(self, table: Table, block: ParsedBlock) -> Table:
        """Take what the stage needs from the documents, in the worker that has encoded them."""
        return table

    def apply(self, table: Table) -> Table:
        """Work on one table, in any worker."""
        return table

    def in_order(self, tables: Iterable[Table]) -> Iterator[Deferred]:
        return iter(tables)


@dataclass
class Keep(Stage):
    """Copies fields of each record into its rows."""

    names: tuple[str, ...]
    documents_each: int

    def shape(self, before: Shape) -> Shape:
        return before.plus(flag("--keep"), dict.fromkeys(self.names, Kind.JSON))._replace(has_text=True)

    def with_block(self, table: Table, block: ParsedBlock) -> Table:
        Shape(table.schema).plus(
            flag("--keep"), dict.fromkeys(self.names, Kind.JSON)
        )  # Preference pairs show only now.
        values = block.kept_values()[:: self.documents_each]
        values = values if table.documents is None else [values[index] for index in table.documents]
        kept = {name: Column.of(Kind.JSON, [row[at] for row in values]) for at, name in enumerate(self.names)}
        return table._replace(columns=table.columns | kept)


class Holdout:
    """One at random from each run of 1/fraction documents, so the share is right to within one document.

    The choice depends on the seed and the document's number alone: not on the tokenizer, nor on what follows.
    """

    def __init__(self, fraction: float, seed: int) -> None:
        from fractions import Fraction

        self._held, self._of = Fraction(repr(fraction)).as_integer_ratio()
        self._seed = mix(seed)

    def among(self, first: int, count: int) -> list[int]:
        """Return which of `count` documents are held out, from number `first` on. Both count from 0."""
        runs = range(first * self._held // self._of, (first + count - 1) * self._held // self._of + 1)
        chosen = (self._choice(run) - first for run in runs)
        return [index for index in chosen if 0 <= index < count]

    def _choice(self, run: int) -> int:
        start, end = -(-run * self._of // self._held), -(-(run + 1) * self._of // self._held)
        return start + mix(self._seed + run) % (end - start)


@dataclass
class HoldOut(Stage):
    """Gives two tables for each, for training and held out. All rows of a document go the same way, so none leaks."""

    holdout: Holdout
    first: int = 0  # This is the number of the first document in the whole corpus.
    is_ordered = True

    def in_order(self, tables: Iterable[Table]) -> Iterator[Deferred]:
        number = self.first
        for table in tables:
            count = table.size if table.documents is None else len(set(table.documents))
            held, number = self.holdout.among(number, count), number + count - table.continues
            if not held:
                yield from (table, Table.empty(Totals()))
            elif len(held) == count:
                yield from (Table.empty(Totals()), table._replace(split=VAL))
            else:
                yield from (partial(_of_split, table, held, split) for split in (TRAIN, VAL))

    def needed(self, first: int, count: int, splits: Collection[str]) -> list[int]:
        """Return those of some documents that go to these splits. The first is so many after this stage's first."""
        held = set(self.holdout.among(self.first + first, count))
        return [at for at in range(count) if (VAL if at in held else TRAIN) in splits]


def _of_split(table: Table, held: list[int], split: str) -> Table:
    import numpy as np

    owners = np.arange(table.size) if table.documents is None else np.unique(table.documents, return_inverse=True)[1]
    rows = table.take(np.isin(owners, held, invert=split == TRAIN))
    return rows._replace(split=split, totals=table.totals if split == TRAIN else rows.totals)
