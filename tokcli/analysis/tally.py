"""What a tokenizer makes of a corpus: counts that add up, and the figures that follow from them."""

import math
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from tokcli.analysis.vocabulary import Vocabulary
from tokcli.engine.pipeline.spec import Json

RENYI_ORDER = 2.5
PERCENTILES = (50, 90, 95, 99)
_LISTED = 10
_CURVE_POINTS = 60


@dataclass
class TextCounts:
    """The size of a corpus, which is the same for every tokenizer."""

    documents: int = 0
    bytes: int = 0
    characters: int = 0
    words: int = 0

    def add(self, other: "TextCounts") -> None:
        for name, count in vars(other).items():
            setattr(self, name, getattr(self, name) + count)


@dataclass
class Tally:
    """Only the ids that occur are kept, since there may be thousands of corpora."""

    ids: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))
    uses: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))
    lengths: Counter[int] = field(default_factory=Counter)  # of documents, in tokens
    dropped: int = 0
    changed: int = 0  # documents that fail the round trip
    first_change: Json | None = None
    bigram_bits_per_byte: float | None = None

    def set_uses(self, by_id: NDArray[np.int64]) -> None:
        self.ids = np.flatnonzero(by_id)
        self.uses = by_id[self.ids]

    def uses_by_id(self) -> Counter[int]:
        return Counter(dict(zip(self.ids.tolist(), self.uses.tolist(), strict=True)))


def pooled(tallies: list[Tally]) -> Tally:
    total = Tally(first_change=next((tally.first_change for tally in tallies if tally.changed), None))
    total.ids, places = np.unique(np.concatenate([tally.ids for tally in tallies]), return_inverse=True)
    total.uses = np.bincount(places, np.concatenate([tally.uses for tally in tallies])).astype(np.int64)
    for tally in tallies:
        total.lengths += tally.lengths
        total.dropped, total.changed = total.dropped + tally.dropped, total.changed + tally.changed
    return total


def figures(name: str, text: TextCounts, tally: Tally, vocabulary: Vocabulary) -> Json:
    """A ratio is None where there is nothing to divide by."""
    pipeline, tokens = vocabulary.pipeline, int(tally.uses.sum())
    unknown = int(tally.uses[tally.ids == pipeline.model.unk_id].sum())
    as_bytes = int(tally.uses[np.isin(tally.ids, list(vocabulary.byte_ids))].sum())
    order = np.argsort(-tally.uses, kind="stable")
    ranks = sorted({round(rank) for rank in np.geomspace(1, len(order), _CURVE_POINTS)}) if tokens else []

    def listed(indexes: NDArray[np.intp]) -> list[Json]:
        return [vocabulary.entry(int(tally.ids[at])) | {"count": int(tally.uses[at])} for at in indexes[:_LISTED]]

    return {
        "name": name,
        **vars(text),
        "tokens": tokens,
        "bytes_per_token": ratio(text.bytes, tokens),
        "characters_per_token": ratio(text.characters, tokens),
        "tokens_per_word": ratio(tokens, text.words),
        "parity": None,
        "unk_rate": ratio(unknown, tokens),
        "byte_fallback_rate": ratio(as_bytes, tokens),
        "dropped_characters": tally.dropped,
        "round_trip_rate": ratio(text.documents - tally.changed, text.documents),
        "round_trip_failure": tally.first_change,
        "loses_text": bool(tally.changed or unknown or tally.dropped),
        "is_best": False,
        "tokens_used": len(order),
        "vocab_use": ratio(len(order), pipeline.vocab_size),
        "renyi_efficiency": _renyi_efficiency(tally.uses, pipeline.vocab_size),
        "most_used": listed(order),
        "least_used": listed(np.argsort(tally.uses, kind="stable")),
        "lengths": _lengths(tally.lengths),
        "length_histogram": _histogram(tally.lengths),
        "rank_frequency": [[rank, int(tally.uses[order[rank - 1]])] for rank in ranks],
    }


def ratio(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def _renyi_efficiency(uses: NDArray[np.int64], size: int) -> float | None:
    if not len(uses) or size < 2:
        return None
    entropy = math.log(math.fsum((uses / uses.sum()) ** RENYI_ORDER)) / (1 - RENYI_ORDER)
    return round(abs(entropy) / math.log(size), 12)  # the last digits may differ between machines


def length_percentiles(counts: Counter[int], shares: tuple[int, ...]) -> Json:
    """A percentile is the least length that so many of the documents do not exceed."""
    lengths, total = sorted(counts), counts.total()
    reached = list(accumulate(counts[length] for length in lengths))
    places = {"min": 1, **{f"p{share}": -(-total * share // 100) for share in shares}, "max": total}
    return {name: lengths[bisect_left(reached, place)] if total else None for name, place in places.items()}


def _lengths(counts: Counter[int]) -> Json:
    mean = ratio(sum(length * count for length, count in counts.items()), counts.total())
    return length_percentiles(counts, PERCENTILES) | {"mean": mean}


def _histogram(counts: Counter[int]) -> list[Json]:
    """Each bin is twice as wide as the one before."""
    bins = Counter[int]()
    for length, count in counts.items():
        bins[length.bit_length()] += count
    return [
        {"from": 1 << bits >> 1, "to": (1 << bits) - 1, "documents": bins[bits]}
        for bits in range(min(bins, default=0), max(bins, default=-1) + 1)
    ]
