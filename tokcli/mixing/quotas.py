"""From the sources' sizes to the documents that are taken of each."""

import math
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokcli.errors import UsageError, byte_size, note, plural, stop
from tokcli.mixing.log import LOGGED, Bands, Log, bands_of
from tokcli.mixing.mixture import Mixture, Portion, stop_repeating
from tokcli.mixing.numbering import SourceCounts
from tokcli.mixing.rows import HELD_OUT, sources_of

_LEAST_EXCESS = 1024  # A small sample needs room for one ordinary document.
# A budget that the files' sizes could not rule out is filled, if so much has been encoded by then. A model learns from
# up to four epochs about as much as from fresh text (Muennighoff et al., arXiv 2305.16264).
_COSTLY_SIZE, _HARMLESS_EPOCHS = 4 << 30, 4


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
    is_costly = sum(seen.bytes for seen in counts) > _COSTLY_SIZE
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
                "documents are taken whole; choose shorter ones with --unit line, --unit paragraph or --separator",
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
