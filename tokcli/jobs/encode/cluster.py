"""Encoding on a Ray cluster.

Each slice is a run of its own with `--resume`, into a hidden directory. So a slice may be run again at any point, by
Ray or by a later command. At the end the driver takes all shards into one dataset.
"""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from tokcli.corpus.blocks import blocks_in
from tokcli.corpus.framing import no_boundary
from tokcli.corpus.slices import Share, documents_of, reopened, whole_files
from tokcli.corpus.sources import Source, relative_names
from tokcli.corpus.totals import Totals
from tokcli.dataset.manifest import Manifest, Shard, StoredFile
from tokcli.dataset.target import Target
from tokcli.dataset.writing.inputs import Inputs
from tokcli.dataset.writing.transaction import Transaction, transaction
from tokcli.dataset.writing.writer import DatasetWriter, as_json
from tokcli.errors import InputError
from tokcli.execution.task import Task
from tokcli.formats.fingerprint import fingerprint
from tokcli.jobs.cluster import NodeCheck, bytes_of, plan_slices, require_visible, sample_of
from tokcli.jobs.encode.plan import Plan
from tokcli.jobs.encode.summary import EncodeSummary, Reporter
from tokcli.progress import Progress
from tokcli.storage.output import make_directories, remove_directory

if TYPE_CHECKING:
    from tokcli.execution.ray_cluster import RayExecutor


class EncodedSlice(NamedTuple):
    """The block that a Ray task gets."""

    number: int
    shares: list[Share]
    partners: list[Share]  # for pairs in two files, each share's other side
    names: list[str]  # of each share's file in the manifest, then of the partners
    first: tuple[int, int] = (0, 0)  # the numbers of its first document and its first row


class Written(NamedTuple):
    """What the task for one slice reports back."""

    totals: Totals
    manifest: Manifest
    kept_shards: int


class SliceTask(Task[Any]):
    """Runs one of its own methods on each slice. Tasks are built again on workers, which `settings` checks."""

    def __init__(self, step: str, plan: Plan, settings: dict[str, Any], target: Target | None) -> None:
        self._step, self._plan, self._settings, self._target = step, plan, settings, target

    def new_worker(self) -> Callable[[Any], Any]:
        if as_json(self._plan.described()) != self._settings:
            raise InputError("the chat template gives another date here than on the driver; set SOURCE_DATE_EPOCH")
        step: Callable[[Any], Any] = getattr(self, self._step)
        return step

    def count_documents(self, slice_: EncodedSlice) -> tuple[int, int]:
        """Count the documents that are read, and those of them that give rows."""
        plan, sources = self._plan, self._inputs(slice_).originals
        blocks = (block.parse().documents for block in blocks_in(plan.places(sources)))
        documents = sum(found.size - found.continues for found in blocks)
        if plan.encoder.shape.keeps_documents:
            return documents, documents
        return documents, summed(table.totals for table in plan.encoded(sources)).documents

    def count_tokens(self, slice_: EncodedSlice) -> Totals:
        totals = self._plan.stream(self._inputs(slice_).originals, first_number=slice_.first[0])
        totals.losses.fix_places()
        return totals

    def write_shards(self, slice_: EncodedSlice) -> Written:
        assert self._target
        require_visible([], self._target.slices_directory)
        target, inputs = slice_target(self._target, slice_.number), self._inputs(slice_)
        tokenizer = fingerprint(self._plan.encoder.pipeline)
        # A task of a run that was killed may still be at work here for a moment.
        with transaction(target, inputs.originals, waits=True) as opened:
            writer = DatasetWriter(opened, target, inputs, tokenizer, self._settings | {"first": slice_.first})
            if (current := writer.find_current()) and current.slice_totals:
                return Written(Totals.from_json(current.slice_totals), current, len(current.shards))
            manifest = self._plan.from_row(slice_.first[1]).write_shards(
                writer, resumes=True, first_number=slice_.first[0]
            )
            writer.totals.losses.fix_places()
            opened.commit(manifest._replace(slice_totals=writer.totals.to_json()))
        return Written(writer.totals, manifest, writer.kept_shards)

    def describe_inputs(self, slice_: EncodedSlice) -> list[dict[str, Any]]:
        return self._inputs(slice_).entries()

    def is_intact(self, file: StoredFile) -> bool:
        assert self._target
        return file.is_at(self._target.beside(file.name))

    def _inputs(self, slice_: EncodedSlice) -> Inputs:
        require_visible(slice_.shares)
        plan = self._plan
        if slice_.partners:
            return Inputs(list(map(reopened, (*slice_.shares, *slice_.partners))), slice_.names, are_pairs=True)
        # Only where documents run on from one shard into the next can a slice end inside one.
        is_flat = not self._target or self._target.format.is_flat
        may_part = is_flat and not (plan.has_linked_parts or plan.encoder.dropout or plan.mixture)
        finder = plan.boundary_finder() if may_part else no_boundary
        found = [documents_of(share, plan.reading.options, finder) for share in slice_.shares]
        names = [name for name, source in zip(slice_.names, found, strict=True) if source]
        return Inputs(list(filter(None, found)), names)


class Driver:
    """Sends the slices of an encode job to the cluster, and joins what they write into one dataset."""

    task_kind: ClassVar[type[SliceTask]] = SliceTask

    def __init__(
        self,
        executor: "RayExecutor",
        plan: Plan,
        sources: Sequence[Source],
        target: Target | None,
        progress: Progress,
    ) -> None:
        self._executor, self._plan, self._target, self._progress = executor, plan, target, progress
        self.slices, self.settings = _slices(sources, plan.reading.has_two_files), as_json(plan.described())
        sample = sample_of([slice_.shares for slice_ in self.slices])
        executor.check_nodes(NodeCheck(target.slices_directory if target else None), sample)

    def encode(self, step: str) -> list[Any]:
        """Dropout and the held-out split go by a document's number, so for those the input is read twice."""
        slices = self.slices
        if self._plan.encoder.dropout or self._plan.hold_out:
            counted = self.map("numbering", "count_documents", slices)
            firsts = zip(*(accumulate(column, initial=0) for column in zip(*counted, strict=True)), strict=True)
            slices = [slice_._replace(first=first) for slice_, first in zip(slices, firsts, strict=False)]
        return self.map("encoding", step, slices)

    def write(self) -> list[Written]:
        return self.encode("write_shards")

    def has_same_files(self, manifest: Manifest) -> bool:
        inputs = [entry for found in self.map("checking", "describe_inputs", self.slices) for entry in found]
        return inputs == manifest.inputs and all(list(self._executor.map(self._task("is_intact"), [manifest.files])))

    def _task(self, step: str) -> SliceTask:
        return self.task_kind(step, self._plan, self.settings, self._target)

    def map(self, stage: str, step: str, blocks: Sequence[Any], sizes: Sequence[int] = ()) -> list[Any]:
        """Run a step on each block. Unless the blocks are slices, their `sizes` measure the progress."""
        done, results = list(accumulate(sizes or (bytes_of(slice_.shares) for slice_ in blocks))), []
        for size, result in zip(done, self._executor.map(self._task(step), [blocks]), strict=True):
            results.append(result)
            self._progress(stage, size, done[-1])
        return results


def count_on_cluster(address: str, plan: Plan, sources: Sequence[Source], progress: Progress) -> Totals:
    from tokcli.execution.ray_cluster import connected

    with connected(address, plan.workers) as executor:
        return summed(Driver(executor, plan, sources, None, progress).encode("count_tokens"))


def write_on_cluster(
    address: str,
    plan: Plan,
    sources: Sequence[Source],
    target: Target,
    reporter: Reporter,
    progress: Progress,
    *,
    resumes: bool,
) -> EncodeSummary:
    from tokcli.execution.ray_cluster import connected

    driver_kind = Driver
    if plan.mixture:
        from tokcli.jobs.encode.cluster_mixing import MixingDriver

        driver_kind = MixingDriver
    final, tokenizer = replace(target, is_numbered=True), fingerprint(plan.encoder.pipeline)
    with transaction(final, sources) as opened:
        if not resumes:
            remove_directory(final.slices_directory)
        try:
            with connected(address, plan.workers) as executor:
                make_directories(final.slices_directory)
                driver, earlier = driver_kind(executor, plan, sources, target, progress), opened.earlier
                settings = as_json(target.described()) | driver.settings | {"slices": len(driver.slices)}
                is_same_job = resumes and earlier and (earlier.tokenizer, earlier.settings) == (tokenizer, settings)
                if is_same_job and earlier and driver.has_same_files(earlier):
                    opened.clean_up()
                    return reporter.up_to_date(final, earlier)
                results = driver.write()
        finally:
            remove_directory(final.slices_directory, only_if_empty=True)
        parts = [written.manifest for written in results]
        documents = {split: sum(part.documents[split] for part in parts) for split in final.splits}
        inputs = [entry for part in parts for entry in part.inputs]
        manifest = Manifest(tokenizer, settings, inputs, documents, _take_shards(opened, final, parts))
        totals = summed([written.totals for written in results])
        return reporter.commit(opened, final, manifest, totals, sum(written.kept_shards for written in results))


def _slices(sources: Sequence[Source], has_two_files: bool) -> list[EncodedSlice]:
    names, half = relative_names(sources), len(sources) // 2
    slices: list[EncodedSlice] = []
    for found in plan_slices(sources[:half] if has_two_files else sources):
        shares = whole_files(found) if has_two_files else found
        partners = [Share.of(share.file + half, sources[share.file + half]) for share in shares if has_two_files]
        if shares:
            slices.append(
                EncodedSlice(len(slices), shares, partners, [names[one.file] for one in (*shares, *partners)])
            )
    return slices


def summed(results: Iterable[Totals]) -> Totals:
    totals = Totals()
    for result in results:
        totals.add(result)
    return totals


def _take_shards(opened: Transaction, target: Target, parts: list[Manifest]) -> list[Shard]:
    """Number the slices' shards in one sequence, and hand their files to the transaction."""
    opened.begin(None)
    shards, paths = [], dict[str, str]()
    for split in target.splits:
        found = [(at, shard) for at, part in enumerate(parts) for shard in part.shards if shard.split == split]
        kept = [(at, shard) for at, shard in found if shard.tokens or shard.documents] or found[:1]
        for number, (at, shard) in enumerate(kept):
            name = target.shard_name(split, number)
            renamed = list(zip(shard.files, target.format.file_names(name), strict=True))
            paths |= {new: slice_target(target, at).beside(file.name) for file, new in renamed}
            shards.append(shard._replace(files=tuple(file._replace(name=new) for file, new in renamed)))
    opened.take_in(paths)
    return shards


def slice_target(target: Target, number: int) -> Target:
    directory = os.path.join(target.slices_directory, f"{number:06}", "")
    # A directory cannot say that its shards are compressed, so then they keep the output's own name.
    name = os.path.basename(target.path) if "compression" in target.described() else ""
    return replace(target, path=directory + name, is_numbered=bool(name))
