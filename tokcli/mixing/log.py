"""The log holds a mixture's rows in input order, until it is known how much of each source is wanted.

A sample is the documents with the lowest random numbers. Once those seen so far fill a budget, a document with a
higher number can never be wanted, so the log stays within a small multiple of the budget.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokcli.amounts import Amount
from tokcli.mixing.mixture import Mixture, Portion
from tokcli.mixing.numbering import NumberedRows
from tokcli.mixing.rows import HELD_OUT, KEYED, RowBatch, sources_of
from tokcli.mixing.runs import Readable, Run, RunWriter, Writable

LOGGED = np.dtype([*KEYED.descr, ("draw", "u8"), ("start", "i8"), ("bytes", "u4")], align=True)
BAND_SHIFT, BANDS = 52, 1 << 12  # A document's band is the leading bits of its random number.

_ONE_BIN = range(1)


class Log(NamedTuple):
    """The rows of a mixture in input order, as runs in a temporary file."""

    file: Readable
    runs: Sequence[Run]

    def entries(self) -> Iterator[NDArray[Any]]:
        return (entries for run in self.runs for entries in run.entries(self.file, _ONE_BIN, LOGGED))

    def batches(self) -> Iterator[RowBatch]:
        return (batch for run in self.runs for batch in run.batches(self.file, _ONE_BIN, LOGGED))


class Bands:
    """Counts, for each source that is sampled, how much of its training documents lies in each band."""

    def __init__(self, mixture: Mixture) -> None:
        self.units = [unit_of(portion, mixture) for portion in mixture.portions]
        self.amounts: dict[int, NDArray[np.int64]] = {}

    def add(self, source: int, entries: NDArray[Any]) -> None:
        if unit := self.units[source]:
            amounts = entries[unit] * (entries["key"] < np.uint64(HELD_OUT))
            self._add(source, np.bincount(bands_of(entries), amounts, BANDS).astype(np.int64))

    def add_logged(self, all_entries: Iterable[NDArray[Any]]) -> None:
        for entries in all_entries:
            sources = sources_of(entries["key"])
            for source in np.unique(sources).tolist():
                self.add(source, entries[sources == source])

    def absorb(self, other: "Bands") -> None:
        for source, amounts in other.amounts.items():
            self._add(source, amounts)

    def reaching(self, source: int, amount: int) -> tuple[int, int]:
        """Return the band in which a sample reaches this amount, and how much lies before that band."""
        totals = np.cumsum(self.amounts[source])
        band = int(totals.searchsorted(amount))
        return band, int(totals[band - 1]) if band else 0

    def _add(self, source: int, amounts: NDArray[np.int64]) -> None:
        self.amounts[source] = self.amounts[source] + amounts if source in self.amounts else amounts


def unit_of(portion: Portion, mixture: Mixture) -> str | None:
    """Return what a source is measured in for sampling, or None if it is taken whole."""
    if mixture.max_tokens:
        return "tokens"
    return portion.budget.unit if portion.budget else "bytes" if (portion.weight or 0) % 1 else None


def bands_of(entries: NDArray[Any]) -> NDArray[np.int64]:
    bands: NDArray[np.int64] = (entries["draw"] >> np.uint64(BAND_SHIFT)).astype(np.int64)
    return bands


def new_log(file: Writable, threads: int, *, is_checked: bool = False) -> RunWriter:
    return RunWriter(file, 1, _in_order, threads, is_checked=is_checked)


def _in_order(entries: list[bytes], datas: list[bytes]) -> Sequence[bytes]:
    directory = np.array([0, 0, 0, sum(map(len, entries)), sum(map(len, datas)), 0], np.int64)
    return directory.tobytes(), *entries, *datas


def logged(rows: NumberedRows, bands: Bands, mixture: Mixture) -> RowBatch:
    """Note the rows in the bands, and return those that may yet be wanted."""
    entries = np.zeros(len(rows.keys), LOGGED)
    columns = rows.keys, rows.sizes, rows.tokens, rows.draws, rows.starts, rows.text_sizes
    for name, column in zip(LOGGED.names or (), columns, strict=True):
        entries[name] = column
    bands.add(rows.source, entries)
    batch, budget = RowBatch(entries, rows.data), mixture.portions[rows.source].budget
    limits = (budget, mixture.max_tokens and Amount(mixture.max_tokens, "tokens"))
    most = min((limit.size for limit in limits if limit and limit.unit == bands.units[rows.source]), default=None)
    return batch.take(bands_of(entries) <= bands.reaching(rows.source, most)[0]) if most else batch
