"""From the sources' sizes to the documents that are taken of each, their copies, and their places in the output.

The log holds a mixture's rows in input order, until it is known how much of each source is wanted. A sample is the
documents with the lowest random numbers. Once those seen so far fill a budget, a document with a higher number can
never be wanted, so the log stays within a small multiple of the budget.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokcli.core.errors import UsageError, byte_size, flag, note, plural, stop
from tokcli.core.limits import LIMITS
from tokcli.core.options import Amount
from tokcli.rows.mixing.mixture import Mixture, Portion, epochs_of, stop_repeating
from tokcli.rows.mixing.numbering import (
    HELD_OUT,
    KEYED,
    PLACE_BITS,
    PLACE_SHIFT,
    NumberedRows,
    Numbers,
    RowBatch,
    SourceCounts,
    mixed,
    sources_of,
)
from tokcli.rows.mixing.sorter import Readable, Run, RunWriter, Writable

LOGGED = np.dtype([*KEYED.descr, ("draw", "u8"), ("start", "i8"), ("bytes", "u4")], align=True)
BAND_SHIFT, BANDS = 52, 1 << 12  # A document's band is the leading bits of its random number.

_ONE_BIN = range(1)

_LEAST_EXCESS = 1024  # A small sample needs room for one ordinary document.
# A model learns from up to four epochs about as much as from fresh text (Muennighoff et al., arXiv 2305.16264).
_HARMLESS_EPOCHS = 4

_BATCH_SIZE = 4 << 20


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
        by_tokens = mixture.max_tokens or any(portion.share for portion in mixture.portions)
        self.units = ["tokens" if by_tokens else unit_of(portion) for portion in mixture.portions]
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


def unit_of(portion: Portion) -> str | None:
    """Return what a source is measured in for sampling, or None if it is taken whole."""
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


class Quota(NamedTuple):
    """How much of one source is taken.

    Each document is taken `whole` times, and once more if its random number is at most `last_draw`.
    """

    whole: int
    last_draw: int | None = None
    epochs: float = 1.0


def quotas_for(
    mixture: Mixture,
    counts: Sequence[SourceCounts],
    bands: Bands,
    find_entries: Callable[[dict[int, int]], Iterable[NDArray[Any]]],
) -> list[Quota]:
    """`find_entries` gives what `entries_in` finds in each log."""
    wanted, quotas, edges = _wanted(mixture, counts, bands.units), [], {}
    is_costly = sum(seen.bytes for seen in counts) > LIMITS.costly_encoding
    for source, (portion, unit) in enumerate(zip(mixture.portions, bands.units, strict=True)):
        total = getattr(counts[source], unit or "bytes")
        if not (unit and total):
            quotas.append(Quota(whole := int(portion.weight or 1), None, max(whole, 1)))
            if portion.budget:
                stop(f"{portion.name} has no text to fill its budget; check its path and its flags")
            continue
        whole, rest = divmod(wanted[source], total)
        quotas.append(Quota(whole, None, wanted[source] / total or 1.0))
        if rest:
            edges[source] = (*bands.reaching(source, rest), rest)
        if portion.budget and wanted[source] > total:
            if is_costly and wanted[source] <= _HARMLESS_EPOCHS * total:
                note(f"{portion.name} is repeated to fill its budget, for {wanted[source] / total:.2f} epochs")
            else:
                stop_repeating(portion, _spelled(total, unit))
    found = find_entries({source: edge[0] for source, edge in edges.items()}) if edges else ()
    entries = np.concatenate([np.zeros(0, LOGGED), *found])
    for source, (_, before, rest) in edges.items():
        own, unit = entries[sources_of(entries["key"]) == source], bands.units[source] or ""
        draws, documents = np.unique(own["draw"], return_inverse=True)
        totals = before + np.cumsum(np.bincount(documents, own[unit]).astype(np.int64))
        last = int(totals.searchsorted(rest))
        quotas[source] = quotas[source]._replace(last_draw=int(draws[last]))
        is_cut_to_size = mixture.max_tokens and len(counts) == 1 and not mixture.has_portions
        if (excess := int(totals[last]) - rest) > max(wanted[source] / 2, _LEAST_EXCESS) and not is_cut_to_size:
            stop(
                f"{mixture.portions[source].name} would give {_spelled(excess, unit)} more than its share, since "
                f"documents are taken whole; choose shorter ones with {flag('--unit', 'line')}, "
                f"{flag('--unit', 'paragraph')} or {flag('--separator')}",
                UsageError,
            )
    return quotas


def entries_in(log: Log, bands: dict[int, int]) -> NDArray[Any]:
    """Return the entries of the training rows that lie in the given band of each given source."""
    wanted = np.full(1 << 16, -1)
    wanted[list(bands)] = list(bands.values())
    found = (
        entries[(bands_of(entries) == wanted[sources_of(entries["key"])]) & (entries["key"] < np.uint64(HELD_OUT))]
        for entries in log.entries()
    )
    return np.concatenate([np.zeros(0, LOGGED), *found])


def _wanted(mixture: Mixture, counts: Sequence[SourceCounts], units: Sequence[str | None]) -> list[int]:
    """Return how much of each source is wanted, in its unit."""
    epochs = epochs_of(mixture, lambda source, unit: getattr(counts[source], unit))
    sizes = (getattr(seen, unit or "bytes") for seen, unit in zip(counts, units, strict=True))
    return [math.ceil(times * size) for times, size in zip(epochs, sizes, strict=True)]


def _spelled(amount: int, unit: str) -> str:
    return plural(amount, "token") if unit == "tokens" else f"{byte_size(amount)} of text"


def in_order(rows: NumberedRows) -> RowBatch:
    return _keyed(rows.keys, rows.sizes, rows.tokens, rows.data)


def shuffled(rows: NumberedRows) -> RowBatch:
    """Return the one copy of each row that a plain shuffle has."""
    return _keyed(rows.keys | _random_places(rows.draws, np.uint64(0)), rows.sizes, rows.tokens, rows.data)


class Copier:
    """Repeats or leaves out logged rows by their sources' quotas, and gives each copy a key to sort by."""

    def __init__(
        self, quotas: Sequence[Quota], tokens: Sequence[int], before: Sequence[int], *, shuffles: bool
    ) -> None:
        """`tokens` are each source's in all, and `before` those that earlier slices hold."""
        self._shuffles = shuffles
        self._whole = np.array([quota.whole for quota in quotas], np.int64)
        self._has_sample = np.array([quota.last_draw is not None for quota in quotas])
        self._last_draws = np.array([quota.last_draw or 0 for quota in quotas], np.uint64)
        self._epochs = np.array([quota.epochs for quota in quotas])
        self._tokens, self._before = np.maximum(np.array(tokens), 1), np.array(before, np.int64)

    def counts(self, entries: NDArray[Any]) -> NDArray[np.int64]:
        """Return the number of copies of each logged row. A held-out one is sampled too, but never repeated."""
        sources = sources_of(entries["key"])
        counts = self._whole[sources] + (self._has_sample[sources] & (entries["draw"] <= self._last_draws[sources]))
        return np.where(entries["key"] < np.uint64(HELD_OUT), counts, np.minimum(counts, 1))

    def copies(self, batch: RowBatch) -> Iterator[RowBatch]:
        """A batch of copies is a few megabytes, however often a row is repeated."""
        counts = self.counts(batch.entries)
        costs = batch.entries["size"].astype(np.int64) + 16 * KEYED.itemsize
        ends, cost_ends, first = np.cumsum(counts), np.cumsum(counts * costs), 0
        while first < ends[-1]:
            row = int(ends.searchsorted(first, "right"))
            limit = int(cost_ends[row] - (ends[row] - first) * costs[row]) + _BATCH_SIZE
            row = min(int(cost_ends.searchsorted(limit)), len(ends) - 1)
            stop = max(int(ends[row] - max(cost_ends[row] - limit, 0) // costs[row]), first + 1)
            numbers = np.arange(first, stop)
            rows = ends.searchsorted(numbers, "right")
            entries, data = batch.take(rows)
            keys = entries["key"] | self._places(entries, numbers - (ends - counts)[rows])
            yield _keyed(keys, entries["size"], entries["tokens"], data)
            first = stop

    def _places(self, entries: NDArray[Any], copies: NDArray[np.int64]) -> Numbers:
        """Unshuffled, each source keeps its order, epoch after epoch, and is spread evenly over the whole output."""
        if self._shuffles:
            return _random_places(entries["draw"], copies.astype(np.uint64))
        sources = sources_of(entries["key"])
        epochs, within = self._epochs[sources], (entries["start"] + self._before[sources]) / self._tokens[sources]
        shares = np.where(
            entries["key"] < np.uint64(HELD_OUT), (copies + within * np.minimum(epochs - copies, 1)) / epochs, within
        )
        places: Numbers = np.minimum(shares * (1 << PLACE_BITS), (1 << PLACE_BITS) - 1).astype(np.uint64)
        return places << np.uint64(PLACE_SHIFT)


def _random_places(draws: Numbers, copies: Numbers | np.uint64) -> Numbers:
    return mixed(draws + copies) >> np.uint64(64 - PLACE_BITS) << np.uint64(PLACE_SHIFT)


def _keyed(keys: Numbers, sizes: NDArray[Any], tokens: NDArray[Any], data: bytes) -> RowBatch:
    entries = np.empty(len(keys), KEYED)
    entries["key"], entries["size"], entries["tokens"] = keys, sizes, tokens
    return RowBatch(entries, data)
