"""The stages of a mixture, put together: on one machine here, and slice by slice in `cluster_mixing`."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

from tokcli.corpus.sources import Source
from tokcli.corpus.totals import Totals
from tokcli.dataset.encoded import EncodedBlock
from tokcli.dataset.target import TRAIN
from tokcli.execution.meter import Meter
from tokcli.execution.task import LocalExecutor
from tokcli.jobs.encode.corpus import CorpusEncoder
from tokcli.mixing.copies import Copier, in_order
from tokcli.mixing.intake import Checkpoints, Intake
from tokcli.mixing.limit import TokenLimit
from tokcli.mixing.log import Log
from tokcli.mixing.numbering import Numbering, SourceCounts
from tokcli.mixing.quotas import entries_in, quotas_for
from tokcli.mixing.rows import as_blocks
from tokcli.mixing.runs import Run
from tokcli.mixing.sorter import Pile, new_sorter
from tokcli.progress import Progress, no_progress
from tokcli.storage.files import store_of
from tokcli.storage.output import make_directories
from tokcli.storage.scratch import Scratch
from tokcli.tasks.mixed import SortTask

if TYPE_CHECKING:
    from tokcli.dataset.writing.writer import DatasetWriter

_MOST_SORTING_THREADS = 8  # Each holds some tens of megabytes, and so many outrun a disk.


def mixed_blocks(
    encoder: CorpusEncoder,
    sources: Sequence[Source],
    progress: Progress,
    directory: str | None,
    resumed: "DatasetWriter | None" = None,
) -> Generator[EncodedBlock, None, None]:
    """Yield the mixture's blocks. With the writer of a `resumed` run, encoded rows are kept for the next run."""
    mixture = encoder.mixture
    assert mixture
    if mixture.is_head:
        yield from _first_tokens(encoder, sources, progress)
        return
    with ExitStack() as files:
        checkpoints = None
        if resumed and not store_of(kept := resumed.target.slices_directory).is_remote:
            make_directories(kept)
            checkpoints = Checkpoints(kept, resumed.job(encoder.options.block_size), resumed.inputs)
        file = files.enter_context(Scratch(kept, "rows") if checkpoints else Scratch(directory))
        intake = Intake(mixture, row_width(encoder), file, encoder.workers, checkpoints=checkpoints)
        with closing(encoder.encoded(sources, progress, skipped=intake.blocks)) as blocks:
            intake.take(blocks)
        encoder.task.columns.forget_words()  # Sorting needs the memory.
        runs, counts = intake.runs, intake.counts
        if mixture.has_quotas:
            quotas = quotas_for(mixture, counts, intake.bands, lambda bands: [entries_in(intake.log, bands)])
            copier = Copier(quotas, [seen.tokens for seen in counts], [0] * len(counts), shuffles=mixture.shuffle)
            log, file = file, files.enter_context(Scratch(directory))
            runs = sorted_copies(intake.log, copier, file, encoder.workers, progress)
            log.close()
        yield EncodedBlock(b"", b"", totals_of_reading(intake.totals, counts), split=TRAIN)
        pile = Pile([(file, run) for run in runs], directory)
        yield from in_key_order(encoder, pile, None, mixture.max_tokens, progress)


def row_width(encoder: CorpusEncoder) -> int | None:
    """Return the bytes that each token takes, or None where a row is a line."""
    return encoder.task.width if encoder.task.width or encoder.task.format is None else None


def totals_of_reading(read: Totals, counts: Sequence[SourceCounts] = ()) -> Totals:
    """Keep the bytes and the losses. A mixture's documents and tokens are counted as they are written."""
    totals = Totals(read.bytes_read)
    totals.losses, totals.whole_inputs = read.losses, [seen.tokens for seen in counts]
    for source, (_, text_bytes, _) in read.by_input.items():
        totals.count(source, 0, text_bytes, 0)
    return totals


def sorted_copies(log: Log, copier: Copier, file: Scratch, threads: int, progress: Progress = no_progress) -> list[Run]:
    sorter, meter = new_sorter(file, threads), Meter(progress, "mixing", log.runs[-1].end)
    try:
        for batch in log.batches():
            for copies in copier.copies(batch):
                if sorter.is_full:
                    sorter.flush()
                sorter.add(copies)
            meter.advance(batch.entries.nbytes + len(batch.data))
        sorter.flush()
        sorter.wait()
    finally:
        sorter.stop()
    return sorter.runs


def in_key_order(
    encoder: CorpusEncoder, pile: Pile, bins: range | None, max_tokens: int | None, progress: Progress = no_progress
) -> Generator[EncodedBlock, None, None]:
    limit, meter = (
        None if max_tokens is None else _limit(encoder, max_tokens),
        Meter(progress, "writing", int(pile.edges[-1, 1])),
    )
    executor = LocalExecutor(min(encoder.workers, _MOST_SORTING_THREADS))
    with closing(executor.map(SortTask(), pile.places(bins))) as results:
        for rows, blocks in results:
            for_training = [block for block in blocks if block.split == TRAIN]
            if limit and for_training and not limit.takes_whole(sum(block.tokens for block in for_training)):
                kept = limit.within(rows.between(0, sum(block.size for block in for_training)))
                blocks = as_blocks(kept) + blocks[len(for_training) :]
            yield from blocks
            meter.advance(len(rows.data))


def _limit(encoder: CorpusEncoder, tokens: int) -> TokenLimit:
    """Half a pair, a chunk that is not its text, or a padded row of another length would be wrong."""
    columns = encoder.task.columns
    may_cut = columns.documents_each == 1 and columns.template.pad is None and "chunk" not in columns.described_kind()
    return TokenLimit(tokens, encoder.task.format, encoder.task.width, may_cut=may_cut)


def _first_tokens(encoder: CorpusEncoder, sources: Sequence[Source], progress: Progress) -> Iterator[EncodedBlock]:
    mixture = encoder.mixture
    assert mixture and mixture.max_tokens
    numbering, limit = Numbering(mixture, row_width(encoder)), _limit(encoder, mixture.max_tokens)
    with closing(encoder.encoded(sources, progress)) as blocks:
        for block in blocks:
            yield EncodedBlock(b"", b"", totals_of_reading(block.totals), split=TRAIN)
            if block.size:
                yield from as_blocks(limit.within(in_order(numbering.add(block))))
            if limit.is_reached:
                return
    yield EncodedBlock(b"", b"", totals_of_reading(Totals(), numbering.counts), split=TRAIN)
