"""Encoding a corpus."""

from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import NamedTuple, Protocol

from tokcli.corpus.batch import Batch, Repairs, Task, warn_of_repairs
from tokcli.corpus.framing import FindBoundary, no_boundary
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.reader import read
from tokcli.corpus.sources import Source
from tokcli.dataset.chunk import Chunk, Put
from tokcli.dataset.formatters import Writer
from tokcli.errors import InputError, UsageError, plural, require_range, warn
from tokcli.execution.threads import SlowBackendWarning, ordered_map, thread_count
from tokcli.kernels.blocks import Documents, unpack
from tokcli.kernels.rows import MAX_LENGTH, Rows, RowTemplate, apply_template, keep_empty
from tokcli.models.dropout import Dropout
from tokcli.pipeline.pipeline import Pipeline
from tokcli.pipeline.safe_boundaries import find_boundary
from tokcli.progress import Progress, no_progress
from tokcli.runtime.encoder import EncoderPlan, UnencodableError, warn_of_dropped


@dataclass
class Totals:
    documents: int = 0
    bytes_read: int = 0
    text_bytes: int = 0
    tokens: int = 0
    special_tokens: int = 0  # spelled out in the text
    dropped: int = 0
    cut_off: int = 0
    filtered: int = 0  # pairs
    unknown: int = 0  # tokens that a dictionary lacks
    repairs: Repairs = field(default_factory=Counter)

    @classmethod
    def of(cls, batch: Batch, **counts: int) -> "Totals":
        documents = batch.documents
        text_bytes = len(documents.data) - documents.size * documents.terminator_size
        return cls(
            documents.size - documents.continues,
            batch.bytes_read,
            text_bytes,
            **counts,
            repairs=batch.repairs,
        )

    def add(self, other: "Totals") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)


class Resumption(Protocol):
    """What a resumed run has written already."""

    @property
    def chunks_to_skim(self) -> int: ...

    def unwritten(self, chunk: int, first: int, count: int) -> list[range]: ...


class _Output(NamedTuple):
    totals: Totals
    chunk: Chunk
    part: Rows | None = None  # in place of the chunk's data, where a long document is to be cut to a length
    is_blank: bool = False  # the text gave no ids


class EncodeJob:
    def __init__(
        self,
        pipeline: Pipeline,
        frame: RowTemplate,
        writer: Writer,
        dropout: Dropout | None,
        *,
        keeps_empty: bool = False,
    ) -> None:
        """With `keeps_empty`, a document with no ids gets no EOS either, as in Megatron."""
        self.pipeline = pipeline
        self._frame = frame
        self._writer = writer
        self._dropout = dropout
        self._keeps_empty = keeps_empty and not frame.head and not frame.after and frame.pad is None
        self.plan = EncoderPlan(pipeline, for_dropout=dropout is not None)

    def read(self, sources: Sequence[Source], options: ReadOptions) -> Iterator[Task]:
        has_no_parts = self._dropout and not options.reads_whole_files  # so that threads can share the work
        return read(
            sources, options, no_boundary if has_no_parts else self.boundary_finder(options), in_any_blocks=True
        )

    def boundary_finder(self, options: ReadOptions) -> FindBoundary:
        return lambda data: find_boundary(self.plan.stages.before_cache, data, errors=options.errors)

    def chunks(
        self,
        tasks: Iterable[Task],
        options: ReadOptions,
        jobs: int | None = None,
        resumption: Resumption | None = None,
        first_number: int = 0,
    ) -> Generator[tuple[Totals, Chunk], None, None]:
        """One for each task. `first_number` is that of the first document, which dropout is seeded by."""
        threads = thread_count(jobs, is_compiled=self.plan.is_compiled)
        has_linked_parts = self._frame.max_length is not None
        if self._dropout and options.reads_whole_files:
            threads, has_linked_parts = 1, True  # a document's random numbers run on from one part to the next
        if resumption and not has_linked_parts:
            tasks = _skimmed(tasks, resumption)
        items = numbered(tasks, first_number) if self._dropout else ((0, task) for task in tasks)
        with closing(ordered_map(self._new_worker, items, threads)) as outputs:
            yield from self._joined(outputs)

    def _new_worker(self) -> Callable[[tuple[int, Task]], _Output]:
        encoder = self.plan.new_encoder(self._dropout)

        def work(item: tuple[int, Task]) -> _Output:
            batch = item[1]()
            try:
                encoded = encoder.encode(batch.documents, item[0])
            except UnencodableError as error:
                raise InputError(f"{batch.place(error.document)}: {error}") from None
            totals = Totals.of(
                batch, special_tokens=encoded.special_tokens, dropped=encoded.dropped, unknown=encoded.unknown
            )
            opens, closes = not batch.documents.resumes, not batch.documents.continues
            if not (opens and closes) and self._frame.max_length is not None:
                return _Output(totals, Chunk(b"", b"", opens, closes), encoded.rows)
            rows, totals.cut_off = apply_template(encoded.rows, self._frame.for_part(opens=opens, closes=closes))
            if self._keeps_empty and opens and closes:
                rows = keep_empty(rows, encoded.rows)
            totals.tokens = rows.total
            data = (self._writer.whole if opens and closes else self._writer.part)(rows)
            return _Output(totals, Chunk(data, rows.ends, opens, closes), None, not encoded.rows.total)

        return work

    def _joined(self, outputs: Iterable[_Output]) -> Iterator[tuple[Totals, Chunk]]:
        """Put together the parts of long documents."""
        writer, kept, has_ids = self._writer, b"", False
        for totals, chunk, part, is_blank in outputs:
            if part is not None:
                kept, chunk = self._shortened(kept + part.ids, totals), Chunk(b"", b"")
                if totals.documents:
                    chunk, kept = self._cut_to_length(Rows.single(kept), totals), b""
            elif not (chunk.opens and chunk.closes):
                has_ids &= not chunk.opens
                if self._keeps_empty and is_blank and not has_ids:
                    totals.tokens, chunk = 0, chunk._replace(data=b"", ends=Rows.single(b"").ends)
                before = writer.opening if chunk.opens else writer.separator * (has_ids and bool(chunk.data))
                has_ids |= bool(chunk.data)
                chunk = chunk._replace(data=before + chunk.data + writer.closing * chunk.closes)
            yield totals, chunk

    def _cut_to_length(self, row: Rows, totals: Totals) -> Chunk:
        rows, cut_off = (row, 0) if self._keeps_empty and not row.total else apply_template(row, self._frame)
        totals.tokens, totals.cut_off = rows.total, totals.cut_off + cut_off
        return Chunk(self._writer.whole(rows), rows.ends)

    def _shortened(self, ids: bytes, totals: Totals) -> bytes:
        """More ids than the frame can keep, and the last, which may be an EOS that is not to be counted."""
        size = 4 * ((self._frame.max_length or 0) + 2)
        if len(ids) <= size:
            return ids
        totals.cut_off += (len(ids) - size) // 4
        return ids[: size - 4] + ids[-4:]


def collect(
    outputs: Generator[tuple[Totals, Chunk], None, None],
    put: Put,
    progress: Progress = no_progress,
    total: int | None = None,
) -> Totals:
    totals = tally(outputs, put, progress, total)
    warn_of_losses(totals)
    return totals


def tally(
    outputs: Generator[tuple[Totals, Chunk], None, None],
    put: Put,
    progress: Progress = no_progress,
    total: int | None = None,
) -> Totals:
    """Like `collect`, for a part of a job: the warnings wait for the whole."""
    totals, slow = Totals(), SlowBackendWarning()
    slow.note(total or 0)
    with closing(outputs):
        for counted, chunk in outputs:
            put(chunk)
            totals.add(counted)
            slow.note(totals.bytes_read)
            progress("encoding", totals.bytes_read, total)
    return totals


def warn_of_losses(totals: Totals) -> None:
    warn_of_repairs(totals.repairs)
    if totals.dropped:
        warn_of_dropped(totals.dropped)
    if totals.filtered:
        warn(f"left out {plural(totals.filtered, 'pair')} with a side that is too long or too short")


def _skimmed(tasks: Iterable[Task], resumption: Resumption) -> Iterator[Task]:
    """Documents that finished shards hold become empty: they cost nothing to encode, and keep their numbers."""
    remaining = iter(tasks)
    for chunk, (first, task) in enumerate(numbered(islice(remaining, resumption.chunks_to_skim))):
        batch = task()
        documents = batch.documents
        runs = resumption.unwritten(chunk, first, documents.size)
        ends, texts = [0, *unpack(documents.ends)] if runs else [], [b""] * documents.size
        for index in chain.from_iterable(runs):
            texts[index] = documents.data[ends[index] : ends[index + 1] - documents.terminator_size]
        blanked = Documents.of(texts)._replace(resumes=documents.resumes, continues=documents.continues)
        yield batch._replace(documents=blanked).as_task()
    yield from remaining


def numbered(tasks: Iterable[Task], number: int = 0) -> Iterator[tuple[int, Task]]:
    """Each task with the number of documents before it, for which it has to be run at once."""
    for task in tasks:
        batch = task()
        yield number, batch.as_task()
        number += batch.documents.size - batch.documents.continues


def row_template(
    pipeline: Pipeline, *, add_special: bool, bos: bool, eos: bool, max_length: int | None, pad_id: int | None
) -> RowTemplate:
    """With `bos` or `eos`, each document has one: the template's, the text's own, or a new one."""
    require_range("--max-length", max_length, 1, MAX_LENGTH)
    before, after = pipeline.template.around(add_special)
    bos_id = pipeline.required_role("bos", "--bos") if bos else None
    eos_id = pipeline.required_role("eos", "--eos") if eos else None
    before = before[before[:1] == [bos_id] :]
    after = after[: len(after) - (after[-1:] == [eos_id])]
    frame = RowTemplate(
        before,
        after,
        None if bos_id in before else bos_id,
        None if eos_id in after else eos_id,
        pad_id,
        max_length,
    )
    inserted = len(frame.head) + len(frame.tail)
    if max_length is not None and max_length < max(inserted, 1):
        raise UsageError(f"--max-length {max_length} leaves no room for text; give {inserted + 1} or more")
    return frame
