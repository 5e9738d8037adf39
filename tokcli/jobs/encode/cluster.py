"""Encoding on a cluster.

Each slice is a run of its own with `--resume`, into a hidden directory. So a task may be run again at any point, by
Ray or by a later command. At the end the driver renames all shards into one sequence, and writes the manifest.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, count
from typing import TYPE_CHECKING, Any, NamedTuple

from tokcli.corpus.framing import no_boundary
from tokcli.corpus.slices import Share, documents_of, reopened, whole_files
from tokcli.corpus.sources import Source, relative_names
from tokcli.dataset.formats import FLAT_FORMATS
from tokcli.dataset.manifest import Manifest, Shard, StoredFile
from tokcli.dataset.target import Target, index_name
from tokcli.dataset.writing.directory import OutputDirectory, as_json, with_layout
from tokcli.dataset.writing.inputs import Inputs
from tokcli.dataset.writing.splits import SplitRouter
from tokcli.dataset.writing.writer import DatasetWriter, Written
from tokcli.errors import InputError
from tokcli.formats.fingerprint import fingerprint
from tokcli.jobs.cluster import bytes_of, check_node, plan_slices, require_visible, sample_of
from tokcli.jobs.encode.producers import Producer
from tokcli.progress import Progress
from tokcli.storage.output import reporting_failure
from tokcli.tasks.encode import Totals, tally, warn_of_losses

if TYPE_CHECKING:
    from tokcli.execution.ray_cluster import Cluster

Entries = list[dict[str, Any]]


class _Slice(NamedTuple):
    shares: list[Share]
    partners: list[tuple[str, int]]  # for pairs in two files: the path and the size of each share's other side
    names: list[str]  # of each share's file in the manifest, then of the partners


@dataclass
class _Job:
    new_producer: Callable[[], Producer]
    target: Target | None
    tokenizer: dict[str, Any]
    settings: dict[str, Any]

    @cached_property
    def producer(self) -> Producer:
        producer = self.new_producer()
        if as_json(producer.settings()) != self.settings:
            raise InputError("a template, tools or a target's tokenizer differ from the driver's; make them the same")
        return producer

    def sources(self, slice_: _Slice) -> tuple[list[Source], list[str]]:
        """With their names in the manifest."""
        require_visible(slice_.shares)
        producer = self.producer
        if slice_.partners:
            files = [*((share.path, share.size) for share in slice_.shares), *slice_.partners]
            return [reopened(*file) for file in files], slice_.names
        # Only where documents run on from one shard into the next can a slice end inside one.
        boundary = producer.boundary_finder() if not self.target or self.target.format in FLAT_FORMATS else no_boundary
        found = [documents_of(share, producer.options, boundary) for share in slice_.shares]
        return [source for source in found if source], [
            name for name, source in zip(slice_.names, found, strict=True) if source
        ]


class ClusterEncoding:
    def __init__(
        self,
        address: str,
        producer: Producer,
        new_producer: Callable[[], Producer],
        sources: Sequence[Source],
        threads: int,
        progress: Progress,
    ) -> None:
        """`new_producer` is pickled, and makes the like of `producer` on a worker."""
        self._address, self._threads, self._progress = address, threads, progress
        self._producer, self._sources = producer, sources
        self._slices = _slices(sources, producer.has_two_files)
        self._job = _Job(new_producer, None, fingerprint(producer.pipeline), as_json(producer.settings()))

    def count(self) -> Totals:
        from tokcli.execution.ray_cluster import connected

        with connected(self._address, self._job, self._threads) as cluster:
            cluster.check_nodes(check_node, self._sample)
            return _summed(self._encode_all(cluster, _count_tokens))

    def write(self, target: Target, *, resume: bool) -> tuple[Totals, Written]:
        from tokcli.execution.ray_cluster import connected

        final = replace(target, is_numbered=True)
        directory = OutputDirectory(final)
        settings = with_layout(target, self._job.settings) | {"slices": len(self._slices)}
        directory.check(self._sources)
        with (
            connected(self._address, replace(self._job, target=target), self._threads) as cluster,
            directory.slices_in_progress(keeps_earlier=resume),
        ):
            cluster.check_nodes(check_node, self._sample, final.slices_directory)
            earlier = directory.earlier_manifest()
            if resume and earlier and self._is_current(cluster, earlier, settings):
                directory.clean_up(directory.earlier_files(), earlier)
                return Totals(), Written(earlier, len(earlier.shards), was_up_to_date=True)
            results = self._encode_all(cluster, _write_shards, numbers_rows=bool(target.val_fraction))
        parts = [written.manifest for _, written in results]
        moves, shards = _numbered(final, parts)
        documents = {split: sum(part.documents[split] for part in parts) for split in final.splits}
        manifest = Manifest(
            self._job.tokenizer, settings, [entry for part in parts for entry in part.inputs], documents, shards
        )
        directory.move_in(moves, manifest)
        return _summed([totals for totals, _ in results]), Written(
            manifest, sum(done.kept_shards for _, done in results)
        )

    @property
    def _sample(self) -> list[Share]:
        return sample_of([slice_.shares for slice_ in self._slices])

    def _encode_all(self, cluster: "Cluster", function: Callable[..., Any], *, numbers_rows: bool = False) -> list[Any]:
        """Dropout and the held-out split go by a document's number, so for those the input is read twice."""
        counted = [(0, 0)] * len(self._slices)
        if numbers_rows or self._producer.dropout:
            counted = self._map(cluster, "numbering", _count_documents, [(slice_,) for slice_ in self._slices])
        firsts = (accumulate(column[:-1], initial=0) for column in zip(*counted, strict=True))
        return self._map(cluster, "encoding", function, list(zip(self._slices, count(), *firsts, strict=False)))

    def _map(self, cluster: "Cluster", stage: str, function: Callable[..., Any], calls: list[Any]) -> list[Any]:
        sizes, done = [bytes_of(slice_.shares) for slice_ in self._slices], 0
        total = sum(sizes)

        def on_done(number: int, result: object) -> None:
            nonlocal done
            self._progress(stage, done := done + sizes[number], total)

        return cluster.map(function, calls, on_done)

    def _is_current(self, cluster: "Cluster", manifest: Manifest, settings: dict[str, Any]) -> bool:
        if (manifest.tokenizer, manifest.settings) != (self._job.tokenizer, settings):
            return False
        entries = self._map(cluster, "checking", _input_entries, [(slice_,) for slice_ in self._slices])
        has_same_inputs = [entry for found in entries for entry in found] == manifest.inputs
        return has_same_inputs and all(cluster.map(_is_intact, [(file,) for file in manifest.files]))


def _slices(sources: Sequence[Source], has_two_files: bool) -> list[_Slice]:
    names = relative_names(sources)
    if not has_two_files:
        return [_Slice(shares, [], [names[share.file] for share in shares]) for shares in plan_slices(sources)]
    half, slices = len(sources) // 2, []
    for shares in plan_slices(sources[:half]):
        if whole := whole_files(shares):
            others = [share.file + half for share in whole]
            partners = [(sources[file].path or "", sources[file].size or 0) for file in others]
            slices.append(
                _Slice(whole, partners, [names[file] for file in (*(share.file for share in whole), *others)])
            )
    return slices


def _summed(results: list[Totals]) -> Totals:
    totals = Totals()
    for result in results:
        totals.add(result)
    warn_of_losses(totals)
    return totals


def _numbered(target: Target, parts: list[Manifest]) -> tuple[dict[str, str], list[Shard]]:
    """Each file's new name by its present path, and the shards under their new names."""
    moves: dict[str, str] = {}
    shards = []
    for split in target.splits:
        found = [(at, shard) for at, part in enumerate(parts) for shard in part.shards if shard.split == split]
        kept = [(at, shard) for at, shard in found if shard.tokens or shard.documents] or found[:1]
        for number, (at, shard) in enumerate(kept):
            name = target.shard_name(split, number)
            renamed = list(zip(shard.files, (name, index_name(name)), strict=False))
            moves |= {_slice_target(target, at).beside(file.name): new for file, new in renamed}
            shards.append(shard._replace(files=tuple(file._replace(name=new) for file, new in renamed)))
    return moves, shards


def _slice_target(target: Target, number: int) -> Target:
    return replace(target, path=os.path.join(target.slices_directory, f"{number:06}", ""), is_numbered=False)


# The rest run on workers.


def _count_documents(job: _Job, slice_: _Slice) -> tuple[int, int]:
    return job.producer.count_documents(job.sources(slice_)[0])


def _count_tokens(job: _Job, slice_: _Slice, number: int, first_document: int, first_row: int) -> Totals:
    return tally(job.producer.chunks(job.sources(slice_)[0], None, first_document), lambda chunk: None)


def _write_shards(
    job: _Job, slice_: _Slice, number: int, first_document: int, first_row: int
) -> tuple[Totals, Written]:
    assert job.target
    require_visible([], job.target.slices_directory)
    target, totals = _slice_target(job.target, number), Totals()
    with reporting_failure(target.path):
        os.makedirs(target.path, exist_ok=True)
    sources, names = job.sources(slice_)

    def produce(checksummed: Sequence[Source], router: SplitRouter) -> None:
        totals.add(tally(job.producer.chunks(checksummed, router, first_document), router.put))

    settings = job.settings | {"first": [first_document, first_row]}
    written = DatasetWriter(target, Inputs(sources, names), job.tokenizer, settings, first_row).write(
        produce, resume=True
    )
    totals.documents, totals.tokens = sum(written.manifest.documents.values()), written.manifest.tokens()
    return totals, written


def _input_entries(job: _Job, slice_: _Slice) -> Entries:
    return Inputs(*job.sources(slice_)).entries()


def _is_intact(job: _Job, file: StoredFile) -> bool:
    assert job.target
    return file.is_intact(job.target.directory)
