"""From the sources' sizes to the documents that are taken of each."""

import math
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokcli.errors import byte_size, plural, warn
from tokcli.mixing.log import LOGGED, Bands, Log, bands_of
from tokcli.mixing.mixture import Mixture, Portion
from tokcli.mixing.numbering import SourceCounts
from tokcli.mixing.rows import HELD_OUT, sources_of

_LEAST_EXCESS, _EXCESS_SHARE = 16384, 0.05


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
    for source, (portion, unit) in enumerate(zip(mixture.portions, bands.units, strict=True)):
        total = getattr(counts[source], unit or "bytes")
        if not (unit and total):
            quotas.append(Quota(whole := int(portion.weight or 1), None, max(whole, 1)))
            if portion.budget:
                warn(f"{portion.name} has no text, so none of its budget is filled; check its path and its flags")
            continue
        whole, rest = divmod(wanted[source], total)
        quotas.append(Quota(whole, None, wanted[source] / total or 1.0))
        if rest:
            edges[source] = (*bands.reaching(source, rest), rest)
        if portion.budget and wanted[source] > total:
            warn(
                f"{portion.name} has only {_spelled(total, unit)}, so filling its budget repeats it "
                f"({wanted[source] / total:,.2f} epochs); lower --budget, or ask for that with --weight"
            )
    found = find_entries({source: edge[0] for source, edge in edges.items()}) if edges else ()
    entries = np.concatenate([np.zeros(0, LOGGED), *found])
    for source, (_, before, rest) in edges.items():
        own, unit = entries[sources_of(entries["key"]) == source], bands.units[source] or ""
        draws, documents = np.unique(own["draw"], return_inverse=True)
        totals = before + np.cumsum(np.bincount(documents, own[unit]).astype(np.int64))
        last = int(totals.searchsorted(rest))
        quotas[source] = quotas[source]._replace(last_draw=int(draws[last]))
        if int(totals[last]) - rest > _tolerated(wanted[source]):
            name, excess = mixture.portions[source].name, _spelled(int(totals[last]) - rest, unit)
            warn(
                f"{name} gives {excess} more than its share, "
                "since documents are taken whole; choose shorter ones, as with --unit paragraph"
            )
    return quotas


def _tolerated(wanted: int) -> float:
    """Return by how much a sample may pass its size unremarked. A small one needs room for one ordinary document."""
    return max(min(max(wanted / 2, _LEAST_EXCESS / 16), _LEAST_EXCESS), wanted * _EXCESS_SHARE)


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
    """Return how much of each source is wanted, in its unit. Under --max-tokens, all shrink alike."""
    asked = [
        _epochs(portion, seen) * getattr(seen, unit or "bytes")
        for portion, seen, unit in zip(mixture.portions, counts, units, strict=True)
    ]
    scale = min(Fraction(mixture.max_tokens) / sum(asked), Fraction(1)) if mixture.max_tokens and any(asked) else 1
    return [math.ceil(amount * scale) for amount in asked]


def _epochs(portion: Portion, seen: SourceCounts) -> Fraction:
    if portion.budget:
        return Fraction(portion.budget.size, getattr(seen, portion.budget.unit) or 1)
    return Fraction(repr(portion.weight or 1))


def _spelled(amount: int, unit: str) -> str:
    return plural(amount, "token") if unit == "tokens" else f"{byte_size(amount)} of text"
