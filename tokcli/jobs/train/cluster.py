"""Counting words on a cluster."""

import pickle
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tokcli.corpus.batch import Repairs, warn_of_repairs
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.slices import Share, documents_of
from tokcli.corpus.sources import Source
from tokcli.jobs.cluster import bytes_of, check_node, plan_slices, require_visible, sample_of
from tokcli.jobs.train.counts import Counts
from tokcli.progress import Progress


class _Job:
    def __init__(self, new_counts: Callable[[], Counts], options: ReadOptions) -> None:
        self._new_counts, self.options = new_counts, options
        self._first: Counts | None = None

    def empty_counts(self) -> Counts:
        self._first = self._first or self._new_counts()
        return self._first.emptied()


class _Weighted(NamedTuple):
    share: Share
    weight: float


def count_on_cluster(
    address: str,
    counts: Counts,
    new_counts: Callable[[], Counts],
    sources: Sequence[Source],
    weights: Sequence[float],
    options: ReadOptions,
    threads: int,
    progress: Progress,
) -> None:
    """`new_counts` is pickled, and makes on a worker the like of `counts`, to which the result is added."""
    from tokcli.execution.ray_cluster import connected

    slices = plan_slices(sources)
    total, done, repairs = sum(map(bytes_of, slices)), 0, Repairs()

    def on_done(number: int, found: Repairs) -> None:
        nonlocal done
        repairs.update(found)
        progress("counting", done := done + bytes_of(slices[number]), total)

    calls = [([_Weighted(share, weights[share.file]) for share in shares],) for shares in slices]
    with connected(address, _Job(new_counts, options), threads) as cluster:
        cluster.check_nodes(check_node, sample_of(slices))
        counts.add_packed(*pickle.loads(cluster.reduce(_count, _combine, calls, on_done)))
    warn_of_repairs(repairs)


def _count(job: _Job, shares: list[_Weighted]) -> tuple[Repairs, bytes]:
    require_visible([share for share, _ in shares])
    counts = job.empty_counts()
    boundary = counts.boundary_finder(job.options)
    found = [(source, weight) for share, weight in shares if (source := documents_of(share, job.options, boundary))]
    return counts.add_weighted(found, job.options), _packed(counts)


def _combine(job: _Job, *tables: bytes) -> tuple[Repairs, bytes]:
    counts = job.empty_counts()
    for table in tables:
        counts.add_packed(*pickle.loads(table))
    return Counter(), _packed(counts)


def _packed(counts: Counts) -> bytes:
    return pickle.dumps((counts.counter.table.packed(False), counts.amounts))
