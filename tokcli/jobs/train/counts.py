"""Counting the words of a corpus, or its tokens, source by source."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from itertools import chain, groupby, islice
from typing import TYPE_CHECKING

from tokcli.core.background import Background
from tokcli.core.errors import UsageError, flag
from tokcli.core.limits import LIMITS
from tokcli.core.progress import Progress
from tokcli.corpus.blocks import Origin, ParsedBlock, Place, Stream, Totals
from tokcli.corpus.framing import FindBoundary
from tokcli.corpus.losses import Losses
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.reader import Reader
from tokcli.corpus.sources import Source, total_size
from tokcli.engine.counter import WordCounter
from tokcli.engine.encoder import warn_of_dropped
from tokcli.engine.kernels.blocks import Documents
from tokcli.engine.kernels.rows import RowTemplate
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.engine.pipeline.safe_boundaries import find_boundary
from tokcli.execution.meter import Meter
from tokcli.execution.task import LocalExecutor
from tokcli.execution.threads import worker_count
from tokcli.jobs.inputs import MAX_WEIGHT, weight_of
from tokcli.rows.fit import Rule
from tokcli.rows.tasks import SPELLED, TextTask
from tokcli.training.counting import MARKERS, TokenCountTask, WordCountTask, WordRules
from tokcli.training.counts_file import Amounts, damaged, read_header, read_words

if TYPE_CHECKING:
    from tokcli.training.text_sample import TextSample

_FREQUENT_MARKERS = 3  # Text such as <|endoftext|> gets a note only if it occurs so often.


@dataclass
class CountedText:
    """The words of a corpus, or of one language's part of it. Superwords also need a sample of the text itself."""

    counter: WordCounter
    sample: "TextSample | None"


class Counts:
    """Word counts that grow with each call. A fractional weight scales all of them, so none is rounded."""

    def __init__(
        self,
        rules: WordRules,
        max_words: int | None,
        jobs: int | None,
        progress: Progress,
        *,
        sample_size: int = 0,
        seed: int = 0,
    ) -> None:
        """The languages share the `sample_size` equally."""
        self.rules, self._max_words = rules, max_words
        self._workers, self.meter = worker_count(jobs), Meter(progress, "counting")
        self._sample_size, self._seed = sample_size, seed
        self.unassigned = self._current = self._new_text()  # It holds whatever belongs to no language.
        self.languages: dict[str, CountedText] = {}
        self.scale = 1  # what one occurrence at weight 1 counts as
        self.bytes_read = self.weighted_bytes = self._bytes_since_drop = 0  # of text, without the syntax of records
        self.dropped_words = self.dropped_count = 0

    @property
    def amounts(self) -> Amounts:
        return Amounts(*(getattr(self, name) for name in Amounts._fields))

    def __bool__(self) -> bool:
        return self.distinct_words > 0

    @property
    def distinct_words(self) -> int:
        """A word counts once for each language that has it."""
        return sum(len(text.counter.table) for text in self._texts)

    @property
    def counter(self) -> WordCounter:
        return self._current.counter

    @property
    def sampled_bytes(self) -> int | None:
        """This is the size of the sample for superwords, if the corpus is too large to be kept whole."""
        samples = [text.sample for text in self._texts if text.sample]
        return None if all(sample.is_whole for sample in samples) else sum(sample.size for sample in samples)

    @property
    def weighted_sample_bytes(self) -> int:
        return int(sum(text.sample.weighted_size for text in self._texts if text.sample) * self.scale)

    @contextmanager
    def of_language(self, language: str | None) -> Iterator[None]:
        """Whatever is added in this block is counted for that language."""
        if language is not None and language not in self.languages:
            self.languages[language] = self._new_text()
            for sample in filter(None, (text.sample for text in self.languages.values())):
                sample.shrink(self._sample_size // len(self.languages))
        self._current = self.unassigned if language is None else self.languages[language]
        try:
            yield
        finally:
            self._current = self.unassigned

    def add_text(self, text: bytes, weight: float) -> None:
        whole_weight = self._whole_weight(weight)
        self.counter.count(Documents.of([text]), whole_weight)
        if self._current.sample:
            self._current.sample.add(Documents.of([text]), Fraction(whole_weight, self.scale))
        self._note(len(text), whole_weight)
        self.meter.advance(len(text))
        if self._bytes_since_drop >= LIMITS.blocks_between_drops * LIMITS.counted_block:
            self.drop_rarest()

    def add_texts(self, texts: Iterable[bytes], weight: float) -> None:
        """The texts are drawn on this thread, since a database cursor or the like may belong to it."""
        blocks, totals = _text_blocks(texts), Totals()
        while group := list(islice(blocks, LIMITS.blocks_between_drops)):
            totals.add(self.add_places([[block] for block in group], weight, sum(block.bytes_read for block in group)))
        self.warn_of_losses(totals)

    def add_weighted(self, sources: Sequence[tuple[Source, float]], options: ReadOptions) -> Totals:
        """Add sources of text or of saved counts. The caller warns of the losses."""
        totals = Totals()
        for (weight, are_counts), group in groupby(sources, key=lambda pair: (pair[1], pair[0].holds_counts())):
            run = [source for source, _ in group]
            for source in run if are_counts else ():
                totals.count(source.input, 0, self._add_saved(source, weight), 0)
            for places in () if are_counts else self._between_drops(run, options):
                totals.add(self.add_places(places, weight, None if self._max_words else total_size(run)))
        return totals

    def reader(self, options: ReadOptions) -> Reader:
        size = WordCountTask(self.rules, 1).block_size
        return Reader(options.in_blocks_of(size), self.boundary_finder(options), keep_lf=True)

    def warn_of_losses(self, totals: Totals) -> None:
        is_rare = totals.losses.counts.get(MARKERS, 0) < _FREQUENT_MARKERS
        totals.losses.warn(but=(MARKERS,) * is_rare)

    def add_places(self, places: Iterable[Place], weight: float, expected_bytes: int | None = None) -> Totals:
        """The counts are kept only if all of the blocks succeed."""
        whole_weight = self._whole_weight(weight)
        sample = self._current.sample and self._current.sample.copy()
        task, totals = WordCountTask(self.rules, whole_weight, keeps_text=bool(sample)), Totals()
        with closing(LocalExecutor(self._workers, expected_bytes).map(task, places)) as results:
            for counted in results:
                if counted.words:
                    task.counter.table.add_packed(counted.words, 1)
                if counted.documents and sample:
                    sample.add(counted.documents, Fraction(whole_weight, self.scale))
                totals.add(counted.totals)
                self.meter.advance(counted.totals.bytes_read)
        with Background(len(task.flushes)) as background:
            for pending in [background.submit(flush) for flush in task.flushes]:
                pending.result()
        self.counter.absorb(task.counter)
        self._current.sample = sample
        self._note(totals.text_bytes, whole_weight)
        self.drop_rarest()
        return totals

    def add_packed(self, words: bytes, amounts: Amounts, weight: float = 1) -> None:
        factor = self._whole_weight(weight, amounts.scale)
        self.counter.table.add_packed(words, factor)
        self.dropped_words += amounts.dropped_words
        self.dropped_count += amounts.dropped_count * factor
        self.bytes_read += amounts.bytes_read
        self.weighted_bytes += amounts.weighted_bytes * factor
        self.drop_rarest()

    def boundary_finder(self, options: ReadOptions) -> FindBoundary:
        return partial(find_boundary, self.rules.plan.stages.before_cache, errors=options.errors)

    def _between_drops(self, sources: list[Source], options: ReadOptions) -> Iterator[Iterable[Place]]:
        """Yield the places of each stretch of input after which the rarest words are dropped."""
        if not self._max_words:
            yield self.reader(options).places(sources)
            return
        reader = Reader(options.in_blocks_of(LIMITS.counted_block), self.boundary_finder(options), keep_lf=True)
        blocks = (block for source in sources for block in reader.blocks(_in_even_chunks(source)))
        for first in blocks:
            yield [Stream(chain([first], islice(blocks, LIMITS.blocks_between_drops - 1)), is_live=True)]

    def _add_saved(self, source: Source, weight: float) -> int:
        """Return the size of the text that was counted."""
        if self._sample_size:
            raise UsageError(
                f"{source.name} holds word counts, and superwords need the text; give the corpus, or "
                f"{flag('--superwords', '0')}"
            )
        header, words = read_header(source), read_words(source)
        try:
            self.add_packed(words, header.amounts, weight)
        except (ValueError, TypeError):
            raise damaged(source) from None
        self.meter.advance(header.amounts.bytes_read)
        return header.amounts.bytes_read

    def drop_rarest(self) -> None:
        self._bytes_since_drop = 0
        for table in (text.counter.table for text in self._texts):
            if self._max_words and len(table) > self._max_words:
                self.dropped_words += len(table) - self._max_words
                self.dropped_count += table.keep_most_frequent(self._max_words)

    @property
    def _texts(self) -> list[CountedText]:
        return [self.unassigned, *self.languages.values()]

    def _new_text(self) -> CountedText:
        sample = None
        if self._sample_size:
            from tokcli.training.text_sample import TextSample  # It imports NumPy.

            sample = TextSample(self._sample_size, self._seed)
        return CountedText(WordCounter(self.rules.plan), sample)

    def _note(self, text_bytes: int, whole_weight: int) -> None:
        self.bytes_read += text_bytes
        self.weighted_bytes += text_bytes * whole_weight
        self._bytes_since_drop += text_bytes

    def _whole_weight(self, weight: float, of_scale: int = 1) -> int:
        if weight == of_scale == 1:
            return self.scale
        exact = Fraction(round(weight_of(weight) * MAX_WEIGHT), MAX_WEIGHT * of_scale)
        factor = math.lcm(self.scale, exact.denominator) // self.scale
        if factor > 1:
            for text in self._texts:
                text.counter.table.multiply(factor)
            self.scale *= factor
            self.weighted_bytes *= factor
            self.dropped_count *= factor
        return int(exact * self.scale)


class TokenCounts:
    """The counts of a dictionary. Documents are seen as `encode` sees them, with no line end added."""

    def __init__(self, base: Pipeline, jobs: int | None, progress: Progress) -> None:
        self._task = TokenCountTask(TextTask(base, Rule(RowTemplate([], []))))
        self._encoder = self._task.columns.plan.new_encoder()
        self._jobs, self.meter = jobs, Meter(progress, "counting")
        self.by_id: dict[int, float] = {}  # in order of first appearance
        self.bytes_read = 0

    def __bool__(self) -> bool:
        return bool(self.by_id)

    def add_text(self, text: bytes, weight: float) -> None:
        weight = weight_of(weight)
        ids, dropped = self._encoder.encode_text(text)
        self._absorb(Counter(ids), weight)
        if dropped:
            warn_of_dropped(dropped)

    def add_texts(self, texts: Iterable[bytes], weight: float) -> None:
        self.warn_of_losses(self.add_places([Stream(_text_blocks(texts))], weight, LocalExecutor(1)))

    def add_weighted(self, sources: Sequence[tuple[Source, float]], options: ReadOptions) -> Totals:
        reader, totals = self.reader(options), Totals()
        for weight, group in groupby(sources, key=lambda pair: pair[1]):
            run = [source for source, _ in group]
            totals.add(self.add_places(reader.places(run), weight, LocalExecutor(self._jobs, total_size(run))))
        return totals

    def reader(self, options: ReadOptions) -> Reader:
        return Reader(options.in_blocks_of(self._task.block_size), self.boundary_finder(options))

    def boundary_finder(self, options: ReadOptions) -> FindBoundary:
        return self._task.columns.boundary_finder(options.errors)

    def warn_of_losses(self, totals: Totals) -> None:
        totals.losses.warn(but=(SPELLED,))

    def add_places(self, places: Iterable[Place], weight: float, executor: LocalExecutor | None = None) -> Totals:
        weight = weight_of(weight)
        counts, totals = Counter[int](), Totals()
        with closing((executor or LocalExecutor(self._jobs)).map(self._task, places)) as results:
            for read, counted in results:
                counts.update(counted)
                totals.add(read)
                self.meter.advance(read.bytes_read)
        self.bytes_read += totals.text_bytes
        self._absorb(counts, weight)
        return totals

    def _absorb(self, counts: Mapping[int, int], weight: float) -> None:
        for id_, count in counts.items():
            self.by_id[id_] = self.by_id.get(id_, 0) + count * weight


def _text_blocks(texts: Iterable[bytes]) -> Iterator[ParsedBlock]:
    first = 0
    for documents in Documents.batches(texts, LIMITS.counted_block):
        origin = Origin("texts", range(first, first := first + documents.size), noun="item")
        yield ParsedBlock(documents, (origin,), len(documents.data), Losses())


def _in_even_chunks(source: Source) -> Source:
    """Blocks then fall at the same offsets however a pipe happens to deliver the bytes."""

    def chunks(size: int) -> Iterator[bytes]:
        held = bytearray()
        for chunk in source.chunks(size):
            held += chunk
            while len(held) >= size:
                yield bytes(held[:size])
                del held[:size]
        yield bytes(held)

    return source._replace(read=chunks)
