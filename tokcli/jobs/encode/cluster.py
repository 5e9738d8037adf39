"""Encoding on a Ray cluster.

Each slice is a run of its own with `--resume`, into a hidden directory. So a slice may be run again at any point, by
Ray or by a later command. At the end the driver takes all shards into one dataset.

A mixture has the rows of a local run, in the same order. Each slice is numbered, and then encoded to a file in the
hidden directory: a log if the mixture has quotas, and then one sorted run. Other tasks each take a range of keys from
all those runs, and write its shards as a slice would.
"""

import json
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokcli.core.background import Background
from tokcli.core.errors import InputError
from tokcli.core.progress import Progress
from tokcli.corpus.blocks import Totals, blocks_in
from tokcli.corpus.checksums import InputChecksums
from tokcli.corpus.framing import no_boundary
from tokcli.corpus.slices import Share, documents_of, reopened, whole_files
from tokcli.corpus.sources import Source, relative_names
from tokcli.dataset.manifest import Manifest, Shard, StoredFile
from tokcli.dataset.sidecar import sidecar_name
from tokcli.dataset.target import Target
from tokcli.dataset.transaction import Transaction, transaction
from tokcli.dataset.writer import DatasetWriter, as_json
from tokcli.execution.processes import build
from tokcli.execution.ray_cluster import RayExecutor, connected
from tokcli.execution.task import Task
from tokcli.jobs.cluster import NodeCheck, bytes_of, plan_slices, require_visible, sample_of
from tokcli.jobs.encode.mixing import Mixer, totals_of_reading
from tokcli.jobs.encode.plan import Plan
from tokcli.jobs.encode.summary import EncodeSummary, Reporter
from tokcli.rows.mixing.intake import Intake
from tokcli.rows.mixing.numbering import SourceCounts
from tokcli.rows.mixing.quotas import Bands, Copier, Log, entries_in, quotas_for
from tokcli.rows.mixing.sorter import ALL_KEYS, Pile, Run, checksum_of
from tokcli.storage import files
from tokcli.storage.files import file_at
from tokcli.storage.input import InputFile
from tokcli.storage.output import atomic_output, make_directories, pending_file, remove_directory
from tokcli.storage.scratch import Scratch

_COPY_SIZE = 4 << 20


class EncodedSlice(NamedTuple):
    """The block that a Ray task gets."""

    number: int
    shares: list[Share]
    partners: list[Share]  # for pairs in two files, each share's other side
    names: list[str]  # of each share's file in the manifest, then of the partners
    first: tuple[int, int] = (0, 0)  # the numbers of its first document and its first row
    first_input: int = 0  # A mixture's shards have rows of all slices, so there the inputs are numbered in advance.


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
        tokenizer = self._plan.tokenizer
        # A task of a run that was killed may still be at work here for a moment.
        with transaction(target, inputs.originals, waits=True) as opened:
            writer = DatasetWriter(opened, target, inputs, tokenizer, self._settings | {"first": slice_.first})
            if (current := writer.find_current()) and current.slice_totals:
                return Written(Totals.from_json(current.slice_totals), current, len(current.shards))
            manifest = replace(self._plan.from_row(slice_.first[1]), first_input=0).write_shards(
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

    def _inputs(self, slice_: EncodedSlice) -> InputChecksums:
        require_visible(slice_.shares)
        plan = self._plan
        if slice_.partners:
            return InputChecksums(list(map(reopened, (*slice_.shares, *slice_.partners))), slice_.names, are_pairs=True)
        # Only where documents run on from one shard into the next can a slice end inside one.
        is_flat = not self._target or self._target.format.is_flat
        may_part = is_flat and not (plan.has_linked_parts or plan.encoder.dropout or plan.mixture)
        finder = plan.boundary_finder() if may_part else no_boundary
        found = [documents_of(share, plan.reading.options, finder) for share in slice_.shares]
        names = [name for name, source in zip(slice_.names, found, strict=True) if source]
        return InputChecksums(list(filter(None, found)), names)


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
    driver_kind = Driver
    if plan.mixture:
        driver_kind = MixingDriver
    final, tokenizer = replace(target, is_numbered=True), plan.tokenizer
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
        firsts = list(accumulate((0 if plan.mixture else len(part.inputs) for part in parts), initial=0))
        manifest = Manifest(tokenizer, settings, inputs, documents, _take_shards(opened, final, parts, firsts))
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


def _take_shards(opened: Transaction, target: Target, parts: list[Manifest], first_inputs: list[int]) -> list[Shard]:
    """Number the slices' shards in one sequence, and hand their files to the transaction."""
    opened.begin(None)
    shards, paths = [], dict[str, str]()
    for split in target.splits:
        found = [(at, shard) for at, part in enumerate(parts) for shard in part.shards if shard.split == split]
        kept = [(at, shard) for at, shard in found if shard.tokens or shard.documents] or found[:1]
        for number, (at, shard) in enumerate(kept):
            name = target.shard_name(split, number)
            renamed = list(zip(shard.all_files, (*target.format.file_names(name), sidecar_name(name)), strict=True))
            paths |= {new: slice_target(target, at).beside(file.name) for file, new in renamed}
            *stored, sidecar = (file._replace(name=new) for file, new in renamed)
            shards.append(shard._replace(files=tuple(stored), sidecar=sidecar, first_input=first_inputs[at]))
    opened.take_in(paths)
    return shards


def slice_target(target: Target, number: int) -> Target:
    directory = os.path.join(target.slices_directory, f"{number:06}", "")
    # A directory cannot say that its shards are compressed, so then they keep the output's own name.
    name = os.path.basename(target.path) if "compression" in target.described() else ""
    return replace(target, path=directory + name, is_numbered=bool(name))


class _Rows(NamedTuple):
    """A file of rows in the hidden directory."""

    file: StoredFile
    runs: list[Run]


class _Encoded(NamedTuple):
    """What one slice reports when it has encoded its rows."""

    rows: _Rows
    counts: list[SourceCounts]
    totals: Totals
    inputs: list[dict[str, Any]]


class _Range(NamedTuple):
    """The block of a task that writes shards."""

    number: int
    bins: range
    max_tokens: int | None
    all_rows: list[_Rows]
    edges: NDArray[np.int64]


class _MixingTask(SliceTask):
    """The steps of a mixture that run on the nodes. The driver calls each by its name."""

    def count_sources(self, slice_: EncodedSlice) -> tuple[int, dict[int, int], int]:
        """Count the documents that are read, for each source those that give rows, and the files."""
        plan, sources = self._plan, self._inputs(slice_).originals
        read = summed(Totals.of(block.parse()) for place in plan.places(sources) for block in place)
        kept = read if plan.encoder.shape.keeps_documents else summed(one.totals for one in plan.encoded(sources))
        return read.documents, {source: figures[0] for source, figures in kept.by_input.items()}, len(sources)

    def encode_rows(self, block: tuple[EncodedSlice, list[int]]) -> _Encoded:
        (slice_, firsts), plan = block, replace(self._plan, first_input=block[0].first_input)
        assert self._target and plan.mixture
        require_visible([], self._target.slices_directory)
        name, inputs = f"{slice_.number:06}.rows", self._inputs(slice_)
        made_with = [self._settings, self._target.described(), plan.tokenizer]
        job = as_json([build(), *made_with, slice_.first, slice_.first_input, firsts])
        if earlier := self._earlier(name, job, inputs):
            return earlier
        with Scratch() as file, closing(plan.encoded(inputs.sources, first_number=slice_.first[0])) as blocks:
            intake = Intake(plan.mixture, plan.mixed_schemas, file, plan.workers, firsts)
            intake.take(blocks)
            rows = self._saved(name, file, intake.runs, joins=not plan.mixture.has_quotas)
        intake.totals.losses.fix_places()
        encoded = _Encoded(rows, intake.counts, intake.totals, inputs.entries())
        with atomic_output(self._path(f"{name}.json")) as write:
            write(json.dumps([job, rows, encoded.counts, encoded.totals.to_json(), encoded.inputs]).encode())
        return encoded

    def measure(self, rows: _Rows) -> Bands:
        assert self._plan.mixture
        bands = Bands(self._plan.mixture)
        bands.add_logged(self._log(rows).entries())
        return bands

    def find_entries(self, block: tuple[_Rows, dict[int, int]]) -> NDArray[Any]:
        return entries_in(self._log(block[0]), block[1])

    def copy(self, block: tuple[_Rows, Copier]) -> _Rows:
        rows, copier = block
        with Scratch() as file:
            runs = self._mixer.sorted_copies(self._log(rows), copier, file)
            return self._saved(f"{rows.file.name}.sorted", file, runs, joins=True)

    def read_edges(self, all_rows: list[_Rows]) -> NDArray[np.int64]:
        return Pile([(self._open(rows), rows.runs[0]) for rows in all_rows], None).edges

    def write_range(self, range_: _Range) -> Written:
        assert self._target
        plan, target = self._plan, slice_target(self._target, range_.number)
        made_of = {"range": [range_.bins.start, range_.bins.stop], "rows": [rows.file for rows in range_.all_rows]}
        with transaction(target, [], waits=True) as opened, Background(plan.workers) as background:
            tokenizer = plan.tokenizer
            writer = DatasetWriter(opened, target, InputChecksums([]), tokenizer, self._settings | made_of)
            if (current := writer.find_current()) and current.slice_totals:
                return Written(Totals.from_json(current.slice_totals), current, len(current.shards))
            pile = Pile([(self._open(rows), rows.runs[0]) for rows in range_.all_rows], None, range_.edges)
            writer.begin(background, plan.reading.options.block_size, resumes=True)
            plan.deliver(self._mixer.in_key_order(pile, range_.bins, range_.max_tokens), writer.put)
            opened.commit((manifest := writer.finish())._replace(slice_totals=writer.totals.to_json()))
        return Written(writer.totals, manifest, writer.kept_shards)

    @property
    def _mixer(self) -> Mixer:
        assert self._plan.mixture
        return Mixer(self._plan.mixture, self._plan.mixed_schemas, self._plan.shape.may_cut, self._plan.workers)

    def _earlier(self, name: str, job: Any, inputs: InputChecksums) -> _Encoded | None:
        try:
            with files.open_binary(self._path(f"{name}.json")) as stream:
                earlier_job, (file, runs), counts, totals, entries = json.loads(stream.read())
        except (OSError, ValueError):
            return None
        rows = _Rows(StoredFile(*file), [Run(*run) for run in runs])
        if earlier_job != job or not rows.file.is_at(self._path(name)) or entries != inputs.afresh().entries():
            return None
        return _Encoded(rows, [SourceCounts(*seen) for seen in counts], Totals.from_json(totals), entries)

    def _saved(self, name: str, scratch: Scratch, runs: list[Run], *, joins: bool) -> _Rows:
        """Copy rows from this node's temporary file to where all nodes can read them."""
        file = pending_file(self._path(name), syncs=False)
        try:
            if joins:
                runs = [Pile([(scratch, run) for run in runs], None).write_as_one_run(file)]
            for at in range(0, 0 if joins else runs[-1].end, _COPY_SIZE):
                file.write_at(at, scratch.read(at, at + _COPY_SIZE))
            stored = StoredFile(name, runs[-1].end, checksum_of(file, 0, runs[-1].end), "xxh3")
            file.publish()
        finally:
            file.discard()
        return _Rows(stored, runs)

    def _log(self, rows: _Rows) -> Log:
        return Log(self._open(rows), rows.runs)

    def _open(self, rows: _Rows) -> InputFile:
        return file_at(self._path(rows.file.name))

    def _path(self, name: str) -> str:
        assert self._target
        return os.path.join(self._target.slices_directory, name)


class MixingDriver(Driver):
    """Takes the cluster through the steps of a mixture, from counting to writing."""

    task_kind = _MixingTask

    def write(self) -> list[Written]:
        mixture = self._plan.mixture
        assert mixture
        sizes, sources = [bytes_of(slice_.shares) + 1 for slice_ in self.slices], range(len(mixture.portions))
        read, kept, counts_of_files = zip(*self.map("numbering", "count_sources", self.slices), strict=True)
        firsts = _running_sums([[counts.get(source, 0) for source in sources] for counts in kept])
        starts = zip(self.slices, accumulate(read, initial=0), accumulate(counts_of_files, initial=0), strict=False)
        slices = [one._replace(first=(first, 0), first_input=file) for one, first, file in starts]
        encoded: list[_Encoded] = self.map("encoding", "encode_rows", list(zip(slices, firsts, strict=False)), sizes)
        counts = [SourceCounts(*np.sum([one.counts[source] for one in encoded], axis=0).tolist()) for source in sources]
        all_rows = [one.rows for one in encoded]
        if mixture.has_quotas:
            all_rows = self._copied(encoded, counts, sizes)
        (edges,) = self.map("mixing", "read_edges", [all_rows], [1])
        ranges = self._ranges(all_rows, edges)
        first, *others = self.map(
            "writing",
            "write_range",
            ranges,
            [int(np.ptp(edges[[one.bins.start, one.bins.stop], 1])) + 1 for one in ranges],
        )
        first.totals.add(totals_of_reading(summed(one.totals for one in encoded), counts))
        inputs = [entry for one in encoded for entry in one.inputs]
        return [first._replace(manifest=first.manifest._replace(inputs=inputs)), *others]

    def _copied(self, encoded: list[_Encoded], counts: list[SourceCounts], sizes: list[int]) -> list[_Rows]:
        mixture, logs = self._plan.mixture, [one.rows for one in encoded]
        assert mixture
        bands = Bands(mixture)
        for found in self.map("sampling", "measure", logs, sizes):
            bands.absorb(found)
        quotas = quotas_for(
            mixture,
            counts,
            bands,
            lambda wanted: self.map("sampling", "find_entries", [(log, wanted) for log in logs], sizes),
        )
        *befores, tokens = _running_sums([[seen.tokens for seen in one.counts] for one in encoded])
        copiers = (Copier(quotas, tokens, before, shuffles=mixture.shuffle) for before in befores)
        return self.map("mixing", "copy", list(zip(logs, copiers, strict=True)), sizes)

    def _ranges(self, all_rows: list[_Rows], edges: NDArray[np.int64]) -> list[_Range]:
        """The training keys are divided evenly, and so are the held-out ones if they are many."""
        assert self._plan.mixture
        half, max_tokens = ALL_KEYS.size // 2, self._plan.mixture.max_tokens
        count = min(len(self.slices), half)
        held_count = max(int(count * (edges[-1, 2] - edges[half, 2]) // max(edges[-1, 2], 1)), 1)
        cuts = [half * number // count for number in range(count)]
        cuts += [half + half * number // held_count for number in range(held_count + 1)]
        return [
            _Range(number, range(start, stop), max_tokens and max_tokens - int(edges[start, 2]), all_rows, edges)
            for number, (start, stop) in enumerate(pairwise(cuts))
        ]


def _running_sums(rows: Sequence[Sequence[int]]) -> list[list[int]]:
    """Return the sum of the rows before each, and last that of all."""
    sums: list[list[int]] = np.cumsum([[0] * len(rows[0]), *rows], axis=0).tolist()
    return sums
