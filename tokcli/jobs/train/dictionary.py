"""Training a dictionary: count the tokens that a tokenizer gives for one language's text."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from itertools import groupby

from tokcli.corpus.blocks import Place, Stream
from tokcli.corpus.framing import FindBoundary
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.reader import Reader
from tokcli.corpus.sources import Source, total_size
from tokcli.corpus.totals import Totals
from tokcli.errors import InputError, UsageError, require_range
from tokcli.execution.meter import Meter
from tokcli.execution.task import LocalExecutor
from tokcli.jobs.inputs import weight_of
from tokcli.jobs.train.counts import text_blocks
from tokcli.kernels.rows import RowTemplate
from tokcli.pipeline.pipeline import Pipeline
from tokcli.pipeline.spec import MAX_ID
from tokcli.progress import Progress, no_progress
from tokcli.runtime.encoder import warn_of_dropped
from tokcli.tasks.columns import SPELLED
from tokcli.tasks.counting import TokenCountTask
from tokcli.tasks.text import TextTask
from tokcli.training.adapt.base import check_ids
from tokcli.training.dictionary import make_dictionary, special_tokens
from tokcli.training.goal import Result
from tokcli.training.options import DEFAULT_VOCAB_SIZE, TrainingOptions

_ALLOWED = ("min_frequency", "special_tokens", "lang")


class TokenCounts:
    """The counterpart of `Counts`. Documents are seen as `encode` sees them, with no line end added."""

    def __init__(self, base: Pipeline, jobs: int | None, progress: Progress) -> None:
        self._task = TokenCountTask(TextTask(base, RowTemplate([], [])))
        self._encoder = self._task.columns.plan.new_encoder()
        self._jobs, self.meter = jobs, Meter(progress, "counting")
        self.by_id: dict[int, float] = {}  # in order of first appearance
        self.bytes_read = 0

    @property
    def is_empty(self) -> bool:
        return not self.by_id

    def add_text(self, text: bytes, weight: float) -> None:
        weight = weight_of(weight)
        ids, dropped = self._encoder.encode_text(text)
        self._absorb(Counter(ids), weight)
        if dropped:
            warn_of_dropped(dropped)

    def add_texts(self, texts: Iterable[bytes], weight: float) -> None:
        self.warn_of_losses(self._count([Stream(text_blocks(texts))], weight, LocalExecutor(1)))

    def add_weighted(self, sources: Sequence[tuple[Source, float]], options: ReadOptions) -> Totals:
        reader, totals = self.reader(options), Totals()
        for weight, group in groupby(sources, key=lambda pair: pair[1]):
            run = [source for source, _ in group]
            totals.add(self._count(reader.places(run), weight, LocalExecutor(self._jobs, total_size(run))))
        return totals

    def add_places(self, places: Iterable[Place], weight: float) -> Totals:
        return self._count(places, weight, LocalExecutor(self._jobs))

    def reader(self, options: ReadOptions) -> Reader:
        return Reader(options.in_blocks_of(self._task.block_size), self.boundary_finder(options))

    def boundary_finder(self, options: ReadOptions) -> FindBoundary:
        return self._task.columns.boundary_finder(options.errors)

    def warn_of_losses(self, totals: Totals) -> None:
        totals.losses.warn(but=(SPELLED,))

    def _count(self, places: Iterable[Place], weight: float, executor: LocalExecutor) -> Totals:
        weight = weight_of(weight)
        counts, totals = Counter[int](), Totals()
        with closing(executor.map(self._task, places)) as results:
            for counted in results:
                counts.update(counted.counts)
                totals.add(counted.totals)
                self.meter.advance(counted.totals.bytes_read)
        self.bytes_read += totals.text_bytes
        self._absorb(counts, weight)
        return totals

    def _absorb(self, counts: Mapping[int, int], weight: float) -> None:
        for id_, count in counts.items():
            self.by_id[id_] = self.by_id.get(id_, 0) + count * weight


class DictionaryJob:
    """The counterpart of `TrainJob`."""

    default_unit = "line"

    def __init__(
        self, options: TrainingOptions, base: Pipeline, jobs: int | None = None, progress: Progress = no_progress
    ) -> None:
        options.allow_only(_ALLOWED, "to a dictionary, whose tokens are the tokenizer's; leave it out")
        check_ids(base)
        self._options, self._base = options, base
        specials = special_tokens(options.special_tokens, MAX_ID)
        self.pipeline = Pipeline(make_dictionary(base, {}, specials, MAX_ID, 1))  # with nothing counted yet
        self.counts = TokenCounts(base, jobs, progress)

    def check_errors_policy(self, errors: str) -> None:
        if errors == "bytes" and not self._base.carries_bytes:
            raise UsageError("--errors bytes needs a tokenizer with a token for every byte; use replace or skip")

    def target_size(self, vocab_size: int | None, add: int | None) -> int:
        require_range("--vocab-size", vocab_size, 1, MAX_ID)
        if add is not None:
            raise UsageError("--add goes with --extend; for a dictionary, give --vocab-size")
        special_tokens(self._options.special_tokens, vocab_size or DEFAULT_VOCAB_SIZE)
        return vocab_size or DEFAULT_VOCAB_SIZE

    def train(self, size: int) -> Result:
        if self.counts.is_empty:
            raise InputError("there is no text to train on; give a corpus that is not empty")
        specials, least = special_tokens(self._options.special_tokens, size), self._options.min_frequency
        definition = make_dictionary(self._base, self.counts.by_id, specials, size, 1 if least is None else least)
        return Result(Pipeline(definition), None, {}, {})

    def unknown_share(self, dictionary: Pipeline) -> float:
        counts, base = self.counts.by_id, self._base
        unknown = (id_ for id_ in counts if id_ == base.model.unk_id or base.tokens[id_] not in dictionary.model.vocab)
        return sum(counts[id_] for id_ in unknown) / sum(counts.values())
