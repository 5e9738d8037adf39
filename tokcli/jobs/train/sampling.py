"""Counting a sample of a source, for the `--budget` of `train`."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import groupby

from tokcli.core.progress import Progress
from tokcli.corpus.blocks import Block, Origin, ParsedBlock, Place, Stream, Totals, blocks_in
from tokcli.corpus.losses import Losses
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.reader import Reader
from tokcli.corpus.sources import Source, total_size
from tokcli.engine.kernels.blocks import Documents
from tokcli.engine.kernels.rows import Column, Kind
from tokcli.execution.meter import Meter
from tokcli.execution.threads import map_on_threads, worker_count
from tokcli.jobs.train.counts import Counts, TokenCounts
from tokcli.jobs.train.settings import LearningSettings
from tokcli.rows.mixing.intake import Intake
from tokcli.rows.mixing.mixture import Mixture, Portion
from tokcli.rows.mixing.numbering import as_tables
from tokcli.rows.mixing.quotas import Log, entries_in, quotas_for
from tokcli.rows.table import Table
from tokcli.storage.scratch import Scratch

_SCHEMAS = [{"text": Kind.BYTES}]
_PASSAGES_IN_BUDGET, _LEAST_PASSAGE, _MOST_PASSAGE = 1024, 1 << 8, 1 << 12
# The best places to cut, in order: before a line that has text, before a word, and before any character.
_CUTS = tuple(map(re.compile, (rb"\n(?=[ \t]*[^\s/])", rb"\S(?= )", rb"(?![\x80-\xbf])")))


def count_sample(
    counts: Counts | TokenCounts,
    sources: Sequence[Source],
    portion: Portion,
    weight: float,
    options: ReadOptions,
    settings: LearningSettings,
    progress: Progress,
) -> Totals:
    """Draw documents as `encode --budget` draws their ids. They wait in a temporary file, so one reading does."""
    places, totals = _places_to_sample(sources, portion, counts.reader(options), options), Totals()
    mixture, workers = Mixture((portion,), seed=settings.seed), worker_count(settings.jobs)
    meter = Meter(progress, "sampling", total_size(sources))

    def metered(blocks: Iterator[Table]) -> Iterator[Table]:
        for block in blocks:
            yield block
            meter.advance(block.totals.bytes_read)

    with Scratch() as file:
        intake = Intake(mixture, _SCHEMAS, file, workers)
        with closing(map_on_threads(lambda: _as_table, places, workers)) as blocks:
            intake.take(metered(blocks))
        totals.losses.update(intake.totals.losses)
        (quota,) = quotas_for(mixture, intake.counts, intake.bands, lambda bands: [entries_in(intake.log, bands)])
        origin = Origin(portion.name, (), sources[0].input, noun="sampled document")
        for times, last_draw in ((quota.whole, None), (int(quota.last_draw is not None), quota.last_draw)):
            if times:
                documents = _logged_documents(intake.log, last_draw, origin)
                totals.add(counts.add_places([Stream(documents)], weight * times))
    return totals


def _places_to_sample(
    sources: Sequence[Source], portion: Portion, reader: Reader, options: ReadOptions
) -> Iterator[Place]:
    """A file that is one document is sampled by passages, which keep its blank lines and its indentation."""

    def is_whole(source: Source) -> bool:
        own = source.options or options
        return own.reads_whole_files and not own.holds_records(source.suffix)

    assert portion.budget
    size = min(max(portion.budget.size // _PASSAGES_IN_BUDGET, _LEAST_PASSAGE), _MOST_PASSAGE)
    for are_whole, run in groupby(sources, is_whole):
        places = reader.places([source._replace(input=0) for source in run])
        yield from [Stream(_passages(blocks_in(places), size, portion.name))] if are_whole else places


def _passages(blocks: Iterable[Block], size: int, name: str) -> Iterator[ParsedBlock]:
    """Cut documents into passages of `size` to four times as many bytes, wherever their blocks happen to end."""
    held = b""
    for block in (unparsed.parse() for unparsed in blocks):
        passages = []
        for text in block.documents.texts():
            text, start = held + text, 0
            while len(text) >= (limit := start + 4 * size):
                end = next(match.end() for cut in _CUTS if (match := cut.search(text, start + size, limit)))
                passages.append(text[start:end])
                start = end
            held = text[start:] if block.documents.continues else b""
            passages += [text[start:]] * (start + len(held) < len(text))
        origin = Origin(name, range(1, len(passages) + 1), noun="passage")
        yield ParsedBlock(Documents.of(passages), [origin], block.bytes_read, block.losses)


def _as_table(block: Block) -> Table:
    """Each document's text is a row, in which a byte stands for a token."""
    documents = (parsed := block.parse()).documents
    data, ends, *_ = Documents.of(list(documents.texts())) if documents.terminator_size else documents
    table = Table({"text": Column(Kind.BYTES, data, ends)}, ends, Totals.of(parsed), text_sizes=documents.sizes())
    return table._replace(resumes=documents.resumes, continues=documents.continues)


def _logged_documents(log: Log, last_draw: int | None, origin: Origin) -> Iterator[ParsedBlock]:
    """Yield the documents whose random numbers are at most `last_draw`, or all."""
    number = 1
    for batch in log.batches():
        for block in as_tables(
            batch if last_draw is None else batch.take(batch.entries["draw"] <= last_draw), _SCHEMAS
        ):
            documents = Documents(block.columns["text"].data, block.ends, 0, block.resumes, block.continues)
            lines = range(number, number + block.size)
            yield ParsedBlock(documents, [origin._replace(lines=lines)], block.tokens, Losses())
            number += block.size - block.continues
