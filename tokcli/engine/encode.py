"""Encoding a corpus."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from tokcli.corpus.batch import Batch, Repairs, Task, warn_of_repairs
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.reader import read
from tokcli.corpus.sources import Source
from tokcli.engine.threads import SlowBackendWarning, ordered_map, thread_count
from tokcli.errors import InputError, UsageError, require_range
from tokcli.files import Write
from tokcli.idfiles.writers import Writer
from tokcli.kernels.encoder import EncoderPlan, UnencodableError, warn_of_dropped
from tokcli.kernels.rows import MAX_LENGTH, Frame, Rows, frame_rows
from tokcli.models.dropout import Dropout
from tokcli.pipeline.pipeline import Pipeline
from tokcli.pipeline.seams import find_seam
from tokcli.progress import Progress, no_progress


@dataclass
class Totals:
    documents: int = 0
    bytes_read: int = 0
    text_bytes: int = 0
    tokens: int = 0
    special_tokens: int = 0  # spelled out in the text
    dropped: int = 0
    cut_off: int = 0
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


class Output(NamedTuple):
    """Whole documents as they are to be written, or one part of a long document as rows."""

    totals: Totals
    data: bytes
    part: Rows | None = None
    opens: bool = True
    closes: bool = True


class EncodeJob:
    def __init__(self, pipeline: Pipeline, frame: Frame, writer: Writer, dropout: Dropout | None) -> None:
        self.pipeline = pipeline
        self._frame = frame
        self._writer = writer
        self._dropout = dropout
        self._plan = EncoderPlan(pipeline, for_dropout=dropout is not None)

    def read(self, sources: Sequence[Source], options: ReadOptions) -> Iterator[Task]:
        if self._dropout and not options.reads_whole_files:
            return read(sources, options)  # with no parts, threads can share the work
        return read(sources, options, partial(find_seam, self._plan.stages.front, errors=options.errors))

    def run(
        self,
        tasks: Iterable[Task],
        write: Write,
        *,
        jobs: int | None = None,
        has_parts: bool = True,
        progress: Progress = no_progress,
        total: int | None = None,
    ) -> Totals:
        threads = thread_count(jobs, is_compiled=self._plan.is_compiled)
        if self._dropout and has_parts:
            threads = 1  # a document's random numbers run on from one part to the next
        numbered = _numbered(tasks) if self._dropout else ((0, task) for task in tasks)
        with closing(ordered_map(self._new_worker, numbered, threads)) as outputs:
            return collect(self._joined(outputs), write, progress, total)

    def _new_worker(self) -> Callable[[tuple[int, Task]], Output]:
        encoder = self._plan.new_encoder(self._dropout)

        def work(item: tuple[int, Task]) -> Output:
            batch = item[1]()
            try:
                encoded = encoder.encode(batch.documents, item[0])
            except UnencodableError as error:
                raise InputError(f"{batch.place(error.document)}: {error}") from None
            totals = Totals.of(batch, special_tokens=encoded.special_tokens, dropped=encoded.dropped)
            opens, closes = not batch.documents.resumes, not batch.documents.continues
            if not (opens and closes) and self._frame.max_length is not None:
                return Output(totals, b"", encoded.rows, opens, closes)
            rows, totals.cut_off = frame_rows(encoded.rows, self._frame.for_part(opens=opens, closes=closes))
            totals.tokens = rows.total
            return Output(
                totals,
                (self._writer.whole if opens and closes else self._writer.part)(rows),
                None,
                opens,
                closes,
            )

        return work

    def _joined(self, outputs: Iterable[Output]) -> Iterator[tuple[Totals, bytes]]:
        """Put together the parts of long documents."""
        writer, kept, has_ids = self._writer, b"", False
        for totals, data, part, opens, closes in outputs:
            if part is not None:
                kept = self._shortened(kept + part.ids, totals)
                if closes:
                    rows, cut_off = frame_rows(Rows.single(kept), self._frame)
                    totals.tokens, totals.cut_off = rows.total, totals.cut_off + cut_off
                    data, kept = writer.whole(rows), b""
            elif not (opens and closes):
                before = writer.opening if opens else writer.separator * (has_ids and bool(data))
                has_ids = (has_ids and not opens) or bool(data)
                data = before + data + writer.closing * closes
            yield totals, data

    def _shortened(self, ids: bytes, totals: Totals) -> bytes:
        """More ids than the frame can keep, and the last, which may be an EOS that is not to be counted."""
        size = 4 * ((self._frame.max_length or 0) + 2)
        if len(ids) <= size:
            return ids
        totals.cut_off += (len(ids) - size) // 4
        return ids[: size - 4] + ids[-4:]


def collect(outputs: Iterable[tuple[Totals, bytes]], write: Write, progress: Progress, total: int | None) -> Totals:
    totals, slow = Totals(), SlowBackendWarning()
    slow.note(total or 0)
    for counted, data in outputs:
        write(data)
        totals.add(counted)
        slow.note(totals.bytes_read)
        progress("encoding", totals.bytes_read, total)
    warn_of_repairs(totals.repairs)
    if totals.dropped:
        warn_of_dropped(totals.dropped)
    return totals


def _numbered(tasks: Iterable[Task]) -> Iterator[tuple[int, Task]]:
    """Each task with the number of documents before it, for which it has to be run at once."""
    number = 0
    for task in tasks:
        batch = task()
        yield number, batch.as_task()
        number += batch.documents.size - batch.documents.continues


def make_frame(
    pipeline: Pipeline, *, add_special: bool, bos: bool, eos: bool, max_length: int | None, pad_id: int | None
) -> Frame:
    """With `bos` or `eos`, each document has one: the template's, the text's own, or a new one."""
    require_range("--max-length", max_length, 1, MAX_LENGTH)
    before, after = pipeline.template.around(add_special)
    bos_id = required_role(pipeline, "bos", "--bos") if bos else None
    eos_id = required_role(pipeline, "eos", "--eos") if eos else None
    before = before[before[:1] == [bos_id] :]
    after = after[: len(after) - (after[-1:] == [eos_id])]
    frame = Frame(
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


def required_role(pipeline: Pipeline, role: str, flag: str) -> int:
    id_ = pipeline.role_id(role)
    if id_ is None:
        raise UsageError(f"this tokenizer has no {role.upper()} token for {flag}; name one with --{role}-token")
    return id_
