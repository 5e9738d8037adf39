"""Documents to training examples: plain texts, pairs of a source and a target, or conversations."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing
from itertools import accumulate
from typing import Any, NamedTuple

import orjson

from tokcli.corpus.batch import Task
from tokcli.dataset.chunk import Chunk
from tokcli.dataset.formatters import NoWriter, Writer
from tokcli.errors import InputError, TokenizerError
from tokcli.execution.threads import ordered_map, thread_count
from tokcli.kernels.blocks import Documents, pack
from tokcli.kernels.rows import IGNORED, Rows, RowTemplate, apply_template
from tokcli.models.dropout import Dropout
from tokcli.pipeline.pipeline import Pipeline
from tokcli.runtime.encoder import Encoder, EncoderPlan, UnencodableError
from tokcli.tasks.encode import Totals, numbered

Place = Callable[[int], str]  # of a document, for an error


class Examples(NamedTuple):
    rows: Rows
    totals: Totals
    labels: Rows | None = None  # a conversation's labels, or a pair's target
    kept: list[int] | None = None  # which of the examples these are, if some were left out


# With the documents comes the number of examples before them, which dropout is seeded by.
Work = Callable[[Documents, Place, int], Examples]


class ExampleMaker(ABC):
    documents_each = 1

    def __init__(self, pipeline: Pipeline, frame: RowTemplate, dropout: Dropout | None) -> None:
        self.pipeline, self.frame, self.dropout = pipeline, frame, dropout
        self.plan = EncoderPlan(pipeline, for_dropout=dropout is not None)

    @abstractmethod
    def new_worker(self) -> Work: ...

    def threads(self, jobs: int | None) -> int:
        return thread_count(jobs, is_compiled=self.plan.is_compiled)


class Texts(ExampleMaker):
    def new_worker(self) -> Work:
        encoder = self.plan.new_encoder(self.dropout)

        def work(documents: Documents, place: Place, number: int) -> Examples:
            rows, totals = _encode(encoder, documents, place, number)
            frame = self.frame.for_part(opens=not documents.resumes, closes=not documents.continues)
            rows, totals.cut_off = apply_template(rows, frame)
            return Examples(rows, totals)

        return work


class Pairs(ExampleMaker):
    """A pair is left out, never cut, if either side is outside the lengths: half a sentence teaches the wrong thing."""

    documents_each = 2

    def __init__(self, source: Texts, target: Texts, min_length: int, max_length: int | None) -> None:
        self.pipeline, self.frame, self.dropout, self.plan = source.pipeline, source.frame, source.dropout, source.plan
        self.source, self.target = source, target
        self._min_length, self._max_length = min_length, max_length

    def new_worker(self) -> Work:
        workers = self.source.new_worker(), self.target.new_worker()

        def work(documents: Documents, place: Place, number: int) -> Examples:
            texts = list(documents.texts())
            source, target = (
                worker(Documents.of(texts[side::2]), lambda index: place(2 * index), number)
                for side, worker in enumerate(workers)
            )
            totals = source.totals
            totals.add(target.totals)
            fits = zip(self._fits(source.rows, self.source), self._fits(target.rows, self.target), strict=True)
            kept = [index for index, both in enumerate(fits) if all(both)]
            totals.filtered = len(texts) // 2 - len(kept)
            return Examples(source.rows.select(kept), totals, target.rows.select(kept), kept)

        return work

    def _fits(self, rows: Rows, side: Texts) -> list[bool]:
        least = self._min_length + len(side.frame.head) + len(side.frame.tail) if self._min_length else 0
        return [least <= length <= (self._max_length or length) for length in rows.lengths()]


class Chats(ExampleMaker):
    def __init__(
        self,
        pipeline: Pipeline,
        frame: RowTemplate,
        *,
        template: str | None,
        variables: Mapping[str, Any],
        add_generation_prompt: bool,
        with_labels: bool,
        skips: bool,
        needs_answer: bool = True,
    ) -> None:
        """Without labels, a conversation may be one to look at; `needs_answer` says that it is to train on."""
        from tokcli.chat.encoder import ChatEncoder

        super().__init__(pipeline, frame, None)
        self.chat = ChatEncoder(pipeline, template)
        self._variables, self._skips, self._needs_answer = variables, skips, needs_answer
        self._has_prompt, self._with_labels = add_generation_prompt, with_labels

    def threads(self, jobs: int | None) -> int:
        return thread_count(jobs, is_compiled=False)  # rendering holds the GIL

    def new_worker(self) -> Work:
        from tokcli.chat.conversation import BadConversationError

        encoder = self.plan.new_encoder()

        def work(documents: Documents, place: Place, number: int) -> Examples:
            totals, rows, labels, kept = Totals(), [], [], []
            for index, data in enumerate(documents.texts()):
                try:
                    ids, wanted = self._encode(data, encoder, totals)
                except BadConversationError as error:
                    if not self._skips:
                        raise InputError(f"{place(index)}: {error}; mend it, or use --errors skip") from None
                    totals.repairs["skipped", "unusable conversation"] += 1
                    continue
                except (InputError, TokenizerError) as error:
                    raise type(error)(f"{place(index)}: {error}") from None
                rows.append(ids)
                labels.append(wanted)
                kept.append(index)
            return Examples(Rows.of(rows), totals, Rows.of(labels, signed=True) if self._with_labels else None, kept)

        return work

    def _encode(self, data: bytes, encoder: Encoder, totals: Totals) -> tuple[list[int], list[int]]:
        from tokcli.chat.conversation import BadConversationError, parse_conversation

        conversation = parse_conversation(data, self._variables)
        encoded = self.chat.encode(
            conversation, encoder, add_generation_prompt=self._has_prompt, with_labels=self._with_labels
        )
        if not (self._with_labels or self._has_prompt or conversation.has_answer):
            if self._needs_answer:
                raise BadConversationError("there is nothing to learn from: the assistant says nothing")
            totals.repairs["found nothing to learn from in", "conversation"] += 1
        frame, ids, labels = self.frame, encoded.ids, encoded.labels
        kept, cut_off = frame.kept(ids)
        is_closed = kept.stop + cut_off < len(ids) and not cut_off  # the frame's EOS is the answer's own
        row = frame.head + ids[kept.start : kept.stop] + frame.tail
        wanted = [IGNORED] * len(frame.head) + labels[kept.start : kept.stop]
        wanted += labels[-1:] if is_closed else [IGNORED] * len(frame.tail)
        if cut_off and max(labels) != IGNORED and max(wanted, default=IGNORED) == IGNORED:
            raise BadConversationError(f"there is nothing to learn from in its first {frame.max_length} tokens")
        totals.cut_off += cut_off
        padding = frame.padding(len(row))
        return row + padding, wanted + [IGNORED] * len(padding)


def _encode(encoder: Encoder, documents: Documents, place: Place, number: int) -> tuple[Rows, Totals]:
    try:
        encoded = encoder.encode(documents, number)
    except UnencodableError as error:
        raise InputError(f"{place(error.document)}: {error}") from None
    return encoded.rows, Totals(special_tokens=encoded.special_tokens, dropped=encoded.dropped, unknown=encoded.unknown)


def example_chunks(
    maker: ExampleMaker, tasks: Iterable[Task], writer: Writer, jobs: int | None, first_number: int = 0
) -> Generator[tuple[Totals, Chunk], None, None]:
    """Examples with labels are JSON Lines, and the others are as the writer spells them."""

    def new_worker() -> Callable[[tuple[int, Task]], tuple[Totals, Chunk]]:
        make = maker.new_worker()

        def work(item: tuple[int, Task]) -> tuple[Totals, Chunk]:
            batch = item[1]()
            rows, totals, labels, _ = make(batch.documents, batch.place, item[0] // maker.documents_each)
            totals.add(Totals.of(batch))
            totals.documents = len(rows.ends) // 4
            lengths = rows.lengths()
            if labels and isinstance(maker, Pairs):
                lengths = list(map(sum, zip(lengths, labels.lengths(), strict=True)))
            totals.tokens = sum(lengths)
            data = _records(rows, labels) if labels and not isinstance(writer, NoWriter) else writer.whole(rows)
            return totals, Chunk(data, pack(accumulate(lengths)))

        return work

    items = numbered(tasks, first_number) if maker.dropout else ((0, task) for task in tasks)
    with closing(ordered_map(new_worker, items, maker.threads(jobs))) as outputs:
        yield from outputs


def _records(rows: Rows, labels: Rows) -> bytes:
    records = (
        {"input_ids": ids, "labels": wanted}
        for ids, wanted in zip(rows.lists(), labels.lists(signed=True), strict=True)
    )
    return b"".join(orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE) for record in records)
