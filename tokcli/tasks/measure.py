"""Measuring several tokenizers on corpora, in one pass over the text."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from os.path import commonprefix
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokcli.analysis.tally import Tally, TextCounts
from tokcli.corpus.batch import Batch, Repairs, Task, warn_of_repairs
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.reader import read
from tokcli.corpus.sources import Source, total_size
from tokcli.errors import InputError
from tokcli.execution.threads import SlowBackendWarning, ordered_map, thread_count
from tokcli.kernels.blocks import Documents, unpack
from tokcli.kernels.rows import Rows
from tokcli.kernels.text_counts import SEPARATOR, count_changed, count_text
from tokcli.pipeline.safe_boundaries import find_common_boundary
from tokcli.pipeline.spec import Json
from tokcli.pipeline.steps import white_space
from tokcli.progress import Progress
from tokcli.runtime.decoder import RowDecoder
from tokcli.runtime.encoder import Encoder, EncoderPlan, UnencodableError
from tokcli.text.byte_alphabet import to_text
from tokcli.text.readable import contrasted

_CONTEXT = 16  # characters that are shown before a change, and twice as many after


class Measured(NamedTuple):
    text: TextCounts
    tallies: list[Tally]  # for each tokenizer


class _Result(NamedTuple):
    """One tokenizer's, for one block."""

    uses: NDArray[np.int64]
    lengths: dict[int, int]
    dropped: int
    changed: int = 0
    first_change: Json | None = None
    part: Rows | None = None  # of a long document, whose round trip takes all its parts


class Measurer:
    def __init__(self, plans: Sequence[EncoderPlan], options: ReadOptions, jobs: int | None) -> None:
        self._plans, self._options = plans, options
        self._decoders = [RowDecoder(plan.pipeline) for plan in plans]
        self._threads = thread_count(jobs, is_compiled=any(plan.is_compiled for plan in plans))

    def run(self, corpora: Sequence[Sequence[Source]], progress: Progress) -> list[Measured]:
        tasks = (
            (number, task)
            for number, sources in enumerate(corpora)
            for task in read(sources, self._options, self._boundary)
        )
        sums = [_Sum(self._decoders, [plan.pipeline.vocab_size for plan in self._plans]) for _ in corpora]
        total, done, slow = total_size([source for sources in corpora for source in sources]), 0, SlowBackendWarning()
        repairs: Repairs = Counter()
        with closing(ordered_map(self._new_worker, tasks, self._threads)) as outputs:
            current = 0
            for number, batch, counts, results in outputs:
                if number != current:
                    sums[current].close()
                sums[current := number].add(batch, counts, results)
                repairs += batch.repairs
                slow.note(done := done + batch.bytes_read)
                progress("encoding", done, total)
        warn_of_repairs(repairs)
        return [corpus.close() for corpus in sums]

    def _boundary(self, data: bytes) -> int:
        if not all(decoder.takes_parts for decoder in self._decoders):
            return 0
        return find_common_boundary(
            [plan.stages.before_cache for plan in self._plans], data, errors=self._options.errors
        )

    def _new_worker(self) -> Callable[[tuple[int, Task]], tuple[int, Batch, TextCounts, list[_Result]]]:
        encoders = [plan.new_encoder() for plan in self._plans]

        def work(item: tuple[int, Task]) -> tuple[int, Batch, TextCounts, list[_Result]]:
            batch = item[1]()
            documents = batch.documents
            size = len(documents.data) - documents.size * documents.terminator_size
            counts = TextCounts(documents.size - documents.continues, size, *count_text(documents))
            return (
                item[0],
                batch,
                counts,
                [_measure(batch, *pair) for pair in zip(encoders, self._decoders, strict=True)],
            )

        return work


def _measure(batch: Batch, encoder: Encoder, decoder: RowDecoder) -> _Result:
    documents = batch.documents
    try:
        encoded = encoder.encode(documents)
    except UnencodableError as error:
        raise InputError(f"{batch.place(error.document)}: {error}") from None
    rows, uses = encoded.rows, np.bincount(np.frombuffer(encoded.rows.ids, np.uint32)).astype(np.int64, copy=False)
    if documents.resumes or documents.continues:
        return _Result(uses, {}, encoded.dropped, part=rows)
    lengths, counts = np.unique(np.diff(unpack(rows.ends), prepend=0), return_counts=True)
    changed, first = _changes(documents, rows, decoder)
    example = None
    if changed:
        ends = [0, *unpack(documents.ends)[: first + 1]]
        text = documents.data[ends[-2] : ends[-1] - documents.terminator_size]
        example = _change(batch.place(first), text, decoder.decode(rows.select([first]), b""))
    return _Result(uses, dict(zip(lengths.tolist(), counts.tolist(), strict=True)), encoded.dropped, changed, example)


def _changes(documents: Documents, rows: Rows, decoder: RowDecoder) -> tuple[int, int]:
    if SEPARATOR not in documents.data:
        return count_changed(documents, decoder.decode(rows, SEPARATOR))
    pairs = enumerate(zip(documents.texts(), rows.lists(), strict=True))
    changed = [index for index, (text, row) in pairs if decoder.decode(Rows.of([row]), b"") != text]
    return len(changed), changed[0] if changed else 0


def _change(place: str, text: bytes, decoded: bytes) -> Json:
    """Both from a little before where they part."""
    texts = to_text(text), to_text(decoded)
    start = max(len(commonprefix(texts)) - _CONTEXT, 0)
    end = start + 3 * _CONTEXT
    shown = contrasted(*("…" * (start > 0) + one[start:end] + "…" * (len(one) > end) for one in texts))
    return {"place": place, "text": shown[0], "decoded": shown[1]}


class _LongDocument:
    """One tokenizer's round trip of a document that comes in parts. The last id waits, in case it ends the row."""

    def __init__(self, decoder: RowDecoder, place: str) -> None:
        self._decoder, self._place = decoder, place
        self._held = self._text = self._decoded = b""
        self.tokens = 0
        self.change: Json | None = None

    def add(self, text: bytes, rows: Rows, *, is_last: bool) -> None:
        is_first = self.tokens * 4 == len(self._held)
        self.tokens += rows.total
        if self.change:
            return
        ids = self._held + rows.ids
        ready, self._held = (ids, b"") if is_last else (ids[:-4], ids[-4:])
        self._text += text
        self._decoded += self._decoder.decode(Rows.single(ready), b"", has_first=is_first, has_last=is_last)
        size = max(len(self._text), len(self._decoded)) if is_last else min(len(self._text), len(self._decoded))
        if self._text[:size] != self._decoded[:size]:
            self.change = _change(self._place, self._text, self._decoded)
        self._text, self._decoded = self._text[size:], self._decoded[size:]


class _Sum:
    """One corpus's counts, as its blocks come in order."""

    def __init__(self, decoders: list[RowDecoder], sizes: list[int]) -> None:
        self._decoders, self._sizes = decoders, sizes
        self._measured = Measured(TextCounts(), [Tally() for _ in sizes])
        self._uses: list[NDArray[np.int64]] = []
        self._long: list[_LongDocument] = []
        self._ends_in_word = False

    def add(self, batch: Batch, counts: TextCounts, results: list[_Result]) -> None:
        self._uses = self._uses or [np.zeros(size, np.int64) for size in self._sizes]
        self._measured.text.add(counts)
        for tally, uses, result in zip(self._measured.tallies, self._uses, results, strict=True):
            uses[: len(result.uses)] += result.uses
            tally.lengths.update(result.lengths)
            tally.dropped, tally.changed = tally.dropped + result.dropped, tally.changed + result.changed
            tally.first_change = tally.first_change or result.first_change
        if batch.documents.resumes or batch.documents.continues:
            self._add_part(batch, (result.part or Rows(b"", b"") for result in results))

    def close(self) -> Measured:
        for tally, uses in zip(self._measured.tallies, self._uses, strict=False):
            tally.set_uses(uses)
        self._uses = []
        return self._measured

    def _add_part(self, batch: Batch, parts: Iterator[Rows]) -> None:
        documents, text = batch.documents, b"".join(batch.documents.texts())
        if not documents.resumes:
            self._long, self._ends_in_word = (
                [_LongDocument(decoder, batch.place(0)) for decoder in self._decoders],
                False,
            )
        if text:  # a word that runs on from the part before has been counted twice
            self._measured.text.words -= self._ends_in_word and to_text(text[:4])[0] not in white_space()
            self._ends_in_word = to_text(text[-4:])[-1] not in white_space()
        for tally, document, rows in zip(self._measured.tallies, self._long, parts, strict=True):
            document.add(text, rows, is_last=not documents.continues)
            if not documents.continues:
                tally.lengths[document.tokens] += 1
                tally.changed, tally.first_change = (
                    tally.changed + bool(document.change),
                    tally.first_change or document.change,
                )
