"""Taking a seeded sample of a source's documents for training, as `encode --budget` takes one of their ids."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import NamedTuple

from tokcli.corpus.blocks import Origin, ParsedBlock, Stream
from tokcli.corpus.losses import Losses
from tokcli.corpus.reader import Reader
from tokcli.corpus.sources import Source, total_size
from tokcli.dataset.encoded import EncodedBlock
from tokcli.execution.meter import Meter
from tokcli.execution.task import LocalExecutor
from tokcli.kernels.blocks import Documents
from tokcli.mixing.intake import Intake
from tokcli.mixing.log import Log
from tokcli.mixing.mixture import Mixture, Portion
from tokcli.mixing.quotas import entries_in, quotas_for
from tokcli.mixing.rows import as_blocks
from tokcli.progress import Progress
from tokcli.storage.scratch import Scratch
from tokcli.tasks.mixed import TextRowsTask


class Sample(NamedTuple):
    """The documents that were chosen from a source, and the losses of reading it."""

    parts: list[tuple[int, Stream]]  # Each has documents, and the number of times that they count.
    losses: Losses


@contextmanager
def sample_of(
    sources: Sequence[Source], portion: Portion, seed: int, reader: Reader, jobs: int | None, progress: Progress
) -> Iterator[Sample]:
    """Read the sources once. The sample waits in a temporary file until the block ends."""
    mixture, total = Mixture((portion,), seed=seed), total_size(sources)
    executor, meter = LocalExecutor(jobs, total), Meter(progress, "sampling", total)
    places = reader.places([source._replace(input=0) for source in sources])

    def metered(blocks: Iterator[EncodedBlock]) -> Iterator[EncodedBlock]:
        for block in blocks:
            yield block
            meter.advance(block.totals.bytes_read)

    with Scratch() as file:
        intake = Intake(mixture, 1, file, executor.workers)
        with closing(executor.map(TextRowsTask(), places)) as blocks:
            intake.take(metered(blocks))
        (quota,) = quotas_for(mixture, intake.counts, intake.bands, lambda bands: [entries_in(intake.log, bands)])
        origin = Origin(portion.name, (), sources[0].input, noun="sampled document")
        parts = [(quota.whole, Stream(logged_documents(intake.log, None, origin)))] if quota.whole else []
        if quota.last_draw is not None:
            parts.append((1, Stream(logged_documents(intake.log, quota.last_draw, origin))))
        yield Sample(parts, intake.totals.losses)


def logged_documents(log: Log, last_draw: int | None, origin: Origin) -> Iterator[ParsedBlock]:
    """Yield the documents whose random numbers are at most `last_draw`, or all."""
    number = 1
    for batch in log.batches():
        for block in as_blocks(batch if last_draw is None else batch.take(batch.entries["draw"] <= last_draw)):
            documents = Documents(block.data, block.ends, 0, block.resumes, block.continues)
            lines = range(number, number + block.size)
            yield ParsedBlock(documents, [origin._replace(lines=lines)], len(block.data), Losses())
            number += block.size - block.continues
