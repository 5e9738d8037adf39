"""Encoding a corpus to JSON Lines with tokens and offsets. This runs in Python, on whole documents."""

from collections.abc import Generator, Iterable

import orjson

from tokcli.corpus.batch import Task
from tokcli.dataset.chunk import Chunk
from tokcli.errors import InputError
from tokcli.kernels.blocks import pack
from tokcli.kernels.rows import RowTemplate
from tokcli.models.dropout import Dropout
from tokcli.pipeline.encoding import Entry, entries, trimmed
from tokcli.pipeline.pipeline import Pipeline
from tokcli.tasks.encode import Totals


def records(
    pipeline: Pipeline, tasks: Iterable[Task], frame: RowTemplate, dropout: Dropout | None, number: int = 0
) -> Generator[tuple[Totals, Chunk], None, None]:
    """`number` is that of the first document."""
    for task in tasks:
        batch = task()
        totals, lines, ends = Totals.of(batch), [], []
        for index, text in enumerate(batch.documents.texts()):
            if dropout:
                dropout.begin_document(number + index)
            try:
                found, dropped = entries(pipeline, text.decode(), dropout)
            except InputError as error:
                raise InputError(f"{batch.place(index)}: {error}") from None
            totals.dropped += dropped
            lines.append(_record(pipeline, found, frame, totals))
            ends.append(totals.tokens)
        number += batch.documents.size
        yield totals, Chunk(b"".join(lines), pack(ends))


def _record(pipeline: Pipeline, found: list[Entry], frame: RowTemplate, totals: Totals) -> bytes:
    def inserted(ids: list[int]) -> list[Entry]:
        return [Entry(id_, pipeline.tokens.get(id_, "")) for id_ in ids]

    kept, cut_off = frame.kept([entry.id for entry in found])
    found = trimmed(pipeline, found)
    head, tail = inserted(frame.head), inserted(frame.tail)
    # A BOS or EOS that the text spells out keeps its place in the text.
    head[: kept.start] = found[: kept.start]
    if kept.stop + cut_off < len(found):
        tail[-1] = found[-1]
    row = head + found[kept.start : kept.stop] + tail
    row += inserted(frame.padding(len(row)))
    totals.tokens += len(row)
    totals.cut_off += cut_off
    totals.special_tokens += sum(
        entry.id in pipeline.special_ids and entry.id != pipeline.model.unk_id for entry in found
    )
    record = {
        "input_ids": [entry.id for entry in row],
        "tokens": [entry.token for entry in row],
        "offsets": [entry.offsets for entry in row],
    }
    return orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE)
