"""A mixture on a Ray cluster, with the rows of a local run in the same order.

Each slice is numbered, and then encoded to a file in the hidden directory: a log if the mixture has quotas, and then
one sorted run. Other tasks each take a range of keys from all those runs, and write its shards as a slice would.
"""

import json
import os
from collections.abc import Sequence
from contextlib import closing
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokcli.corpus.totals import Totals
from tokcli.dataset.manifest import StoredFile
from tokcli.dataset.writing.inputs import Inputs
from tokcli.dataset.writing.transaction import transaction
from tokcli.dataset.writing.writer import DatasetWriter, as_json
from tokcli.execution.worker import build
from tokcli.formats.fingerprint import fingerprint
from tokcli.jobs.cluster import bytes_of, require_visible
from tokcli.jobs.encode.cluster import Driver, EncodedSlice, SliceTask, Written, slice_target, summed
from tokcli.jobs.encode.mixing import Mixer, totals_of_reading
from tokcli.mixing.copies import Copier
from tokcli.mixing.intake import Intake
from tokcli.mixing.log import Bands, Log
from tokcli.mixing.numbering import SourceCounts
from tokcli.mixing.quotas import entries_in, quotas_for
from tokcli.mixing.runs import Run, checksum_of
from tokcli.mixing.sorter import ALL_KEYS, Pile
from tokcli.storage import files
from tokcli.storage.background import Background
from tokcli.storage.files import file_at
from tokcli.storage.input import InputFile
from tokcli.storage.output import atomic_output, pending_file
from tokcli.storage.scratch import Scratch

_COPY_SIZE = 4 << 20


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

    def count_sources(self, slice_: EncodedSlice) -> tuple[int, dict[int, int]]:
        """Count the documents that are read, and for each source those that give rows."""
        plan, sources = self._plan, self._inputs(slice_).originals
        read = summed(Totals.of(block.parse()) for place in plan.places(sources) for block in place)
        kept = read if plan.encoder.shape.keeps_documents else summed(one.totals for one in plan.encoded(sources))
        return read.documents, {source: figures[0] for source, figures in kept.by_input.items()}

    def encode_rows(self, block: tuple[EncodedSlice, list[int]]) -> _Encoded:
        (slice_, firsts), plan = block, self._plan
        assert self._target and plan.mixture
        require_visible([], self._target.slices_directory)
        name, inputs = f"{slice_.number:06}.rows", self._inputs(slice_)
        made_with = [self._settings, self._target.described(), fingerprint(plan.encoder.pipeline)]
        job = as_json([build(), *made_with, slice_.first, firsts])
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
            tokenizer = fingerprint(plan.encoder.pipeline)
            writer = DatasetWriter(opened, target, Inputs([]), tokenizer, self._settings | made_of)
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

    def _earlier(self, name: str, job: Any, inputs: Inputs) -> _Encoded | None:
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
        read, kept = zip(*self.map("numbering", "count_sources", self.slices), strict=True)
        firsts = _running_sums([[counts.get(source, 0) for source in sources] for counts in kept])
        slices = [
            one._replace(first=(first, 0)) for one, first in zip(self.slices, accumulate(read, initial=0), strict=False)
        ]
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
