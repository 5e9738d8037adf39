"""Training a dictionary: count the tokens that a tokenizer gives for one language's text."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import fields
from itertools import groupby

import numpy as np

from tokcli.corpus.batch import Batch, Repairs, Task
from tokcli.corpus.options import BLOCK_SIZE, ReadOptions
from tokcli.corpus.sources import Source
from tokcli.dataset.chunk import Chunk
from tokcli.dataset.formatters import BinaryWriter
from tokcli.errors import InputError, UsageError, require_range
from tokcli.jobs.train.counts import check_weight
from tokcli.kernels.blocks import Documents
from tokcli.kernels.rows import RowTemplate
from tokcli.pipeline.pipeline import Pipeline
from tokcli.pipeline.spec import MAX_ID
from tokcli.progress import Progress, no_progress
from tokcli.runtime.encoder import warn_of_dropped
from tokcli.tasks.encode import EncodeJob, collect
from tokcli.training.adapt.base import check_ids
from tokcli.training.dictionary import make_dictionary, special_tokens
from tokcli.training.goal import Result
from tokcli.training.options import DEFAULT_VOCAB_SIZE, TrainingOptions

_ALLOWED = ("min_frequency", "special_tokens", "lang")


class TokenCounts:
    """The counterpart of `Counts`. Documents are seen as `encode` sees them, with no line end added."""

    def __init__(self, base: Pipeline, jobs: int | None, progress: Progress) -> None:
        self._job = EncodeJob(base, RowTemplate([], []), BinaryWriter(4), None)
        self._encoder = self._job.plan.new_encoder()
        self._jobs, self._progress = jobs, progress
        self._size = base.vocab_size
        self.by_id: dict[int, float] = {}  # in order of first appearance
        self.bytes_read = 0
        self.expected_bytes: int | None = None

    @property
    def is_empty(self) -> bool:
        return not self.by_id

    def add_text(self, text: bytes, weight: float) -> None:
        check_weight(weight)
        ids, dropped = self._encoder.encode_text(text)
        self._absorb(Counter(ids).items(), weight)
        if dropped:
            warn_of_dropped(dropped)

    def add_texts(self, texts: Iterable[bytes], weight: float) -> None:
        batches = (Batch(docs, "", range(docs.size), 0, Counter()) for docs in Documents.batches(texts, BLOCK_SIZE))
        self._add((batch.as_task() for batch in batches), ReadOptions(), weight, 1)

    def add_sources(self, sources: Sequence[Source], options: ReadOptions, weight: float) -> None:
        self._add(self._job.read(sources, options), options, weight, self._jobs)

    def add_weighted(self, sources: Sequence[tuple[Source, float]], options: ReadOptions) -> Repairs:
        for weight, group in groupby(sources, key=lambda pair: pair[1]):
            self.add_sources([source for source, _ in group], options, weight)
        return Counter()  # they have been warned of

    def _add(self, tasks: Iterable[Task], options: ReadOptions, weight: float, jobs: int | None) -> None:
        check_weight(weight)
        counts, order = np.zeros(self._size, np.int64), list[int]()

        def count(chunk: Chunk) -> None:
            ids = np.frombuffer(chunk.data, "<u4")
            order.extend(dict.fromkeys(ids[counts[ids] == 0].tolist()))
            np.add.at(counts, ids, 1)

        def progress(stage: str, done: int, total: int | None) -> None:
            self._progress("counting", self.bytes_read + done, self.expected_bytes)

        self.bytes_read += collect(self._job.chunks(tasks, options, jobs), count, progress).bytes_read
        self._absorb(zip(order, counts[order].tolist(), strict=True), weight)

    def _absorb(self, counts: Iterable[tuple[int, int]], weight: float) -> None:
        for id_, count in counts:
            self.by_id[id_] = self.by_id.get(id_, 0) + count * weight


class DictionaryJob:
    """The counterpart of `TrainJob`."""

    def __init__(
        self, options: TrainingOptions, base: Pipeline, jobs: int | None = None, progress: Progress = no_progress
    ) -> None:
        fixed = [entry.name for entry in fields(options) if entry.name not in _ALLOWED]
        options.refuse(fixed, "to a dictionary, whose tokens are the tokenizer's; leave it out")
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
