"""Training from Python."""

import inspect
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import IO, Any, Concatenate, ParamSpec, Unpack

from tokcli.amounts import amount
from tokcli.corpus.listing import check_formats, open_sources
from tokcli.corpus.options import ReadingOptions, ReadOptions, read_options
from tokcli.corpus.sources import Source
from tokcli.errors import UsageError, allowing_lossy
from tokcli.formats.id_map import id_map_json
from tokcli.jobs.inputs import weight_of
from tokcli.jobs.settings import chat_template_in
from tokcli.jobs.train.corpus import LocalCorpus, WeightedSource
from tokcli.jobs.train.record import TrainingRecord
from tokcli.jobs.train.saved_counts import SavedCounts
from tokcli.jobs.train.settings import TrainerSettings
from tokcli.jobs.train.vocabulary import TrainJob, new_job
from tokcli.kernels.blocks import utf8
from tokcli.mixing.mixture import Portion
from tokcli.progress import no_progress
from tokcli.storage.files import StrPath
from tokcli.storage.urls import shown
from tokcli.tokenizer import Tokenizer, pipeline_of

Arguments = ParamSpec("Arguments")


def _taking(
    settings: Callable[Arguments, TrainerSettings],
) -> Callable[[Callable[["Trainer", TrainerSettings], None]], Callable[Concatenate["Trainer", Arguments], None]]:
    """Make a constructor take the fields of its settings, for type checkers and for `help` too."""

    def decorate(
        start: Callable[["Trainer", TrainerSettings], None],
    ) -> Callable[Concatenate["Trainer", Arguments], None]:
        def constructor(self: "Trainer", /, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> None:
            start(self, settings(*arguments, **keywords))

        constructor.__signature__ = inspect.signature(TrainerSettings.__init__)  # type: ignore[attr-defined]
        return constructor

    return decorate


class Trainer:
    """Add text in any number of calls, then `train`; add more and train again without counting twice.

    The options are those of `tokcli train`. `like`, `extend`, `prune` and `dictionary_for` take a Tokenizer or
    what `load` takes.
    A `weight` multiplies the counts of what one call adds. For language-parity BPE, each call's `parity` is the path
    of that language's side of a parallel text. One thread at a time may use a Trainer.

    Attributes:
        new_to_old: after extending, the old ids that spell each new id's text.
        old_to_new: after pruning, the new id of each old id that stays.
    """

    @_taking(TrainerSettings)
    def __init__(self, options: TrainerSettings) -> None:
        options.require_valid()
        named = {"like": options.like, "extend": options.extend, "prune": options.prune}
        bases = {flag: None if name is None else pipeline_of(name) for flag, name in named.items()}
        name = options.dictionary_for
        bases["dictionary_for"] = None if name is None else pipeline_of(name, lang=options.lang)
        template = None if options.chat_template is None else chat_template_in(options.chat_template)
        self._allow_lossy, self._jobs, self._seed = bool(options.allow_lossy), options.jobs, options.seed
        with allowing_lossy(self._allow_lossy):
            self._job = new_job(
                options,
                **bases,
                max_words=options.max_words,
                jobs=options.jobs,
                progress=no_progress,
                seed=options.seed,
                chat_template=template,
            )
        self._saved = SavedCounts(self._job.counts) if isinstance(self._job, TrainJob) else None
        self._record = TrainingRecord(options, bases, max_words=options.max_words, seed=options.seed or None)
        self._size = self._job.target_size(options.vocab_size, options.add)
        self._id_map_key = "new_to_old" if bases["extend"] else "old_to_new" if bases["prune"] else None
        self.new_to_old: dict[int, list[int]] = {}
        self.old_to_new: dict[int, int] = {}

    def add_text(self, text: str, *, weight: float = 1, parity: StrPath | None = None) -> None:
        """Add one document."""
        with self._counting(parity):
            (data,) = self._record.hashed([utf8(text)], weight_of(weight))
            self._job.counts.add_text(data, weight)

    def add_texts(self, texts: Iterable[str], *, weight: float = 1, parity: StrPath | None = None) -> None:
        """Add any number of documents, which are drawn as they are needed."""
        if isinstance(texts, str):
            raise UsageError("add_texts takes several texts; for one, use add_text")
        with self._counting(parity):
            self._job.counts.add_texts(self._record.hashed(map(utf8, texts), weight_of(weight)), weight)

    def add_file(
        self,
        path: StrPath,
        *,
        weight: float = 1,
        glob: str | None = None,
        budget: str | None = None,
        parity: StrPath | None = None,
        **options: Unpack[ReadingOptions],
    ) -> None:
        """Add a file, a URL, or a directory narrowed by `glob`, as `tokcli train` reads it: text, or saved counts.

        With a `budget` such as "2GB", only a seeded sample of that size counts.
        """
        reading, name = self._reading(options), os.fspath(path)
        portion = None if budget is None else Portion(shown(name), None, amount("budget", budget))
        with allowing_lossy(self._allow_lossy):
            sources = open_sources([name], [glob] if glob else [], reading, takes_counts=True)
        with self._counting(parity):
            if self._saved and (saved := [source for source in sources if source.holds_counts()]):
                self._saved.admit(saved)
            self._add(sources, reading, weight, portion)

    def add_stream(
        self, stream: IO[Any], *, weight: float = 1, parity: StrPath | None = None, **options: Unpack[ReadingOptions]
    ) -> None:
        """Add a binary or text stream, which is read to its end in pieces and left open."""
        source, reading = Source.of_stream(stream), self._reading(options)
        if source.is_decoded and reading.encoding:
            raise UsageError("a text stream is decoded already; leave out the encoding, or open it in binary")
        check_formats([source], reading)
        with self._counting(parity):
            self._add([source], reading, weight)

    def train(self, vocab_size: int | None = None, *, add: int | None = None) -> Tokenizer:
        """Return a tokenizer for all that has been added. A size given here holds for this call only."""
        is_resized = vocab_size is not None or add is not None
        with allowing_lossy(self._allow_lossy):
            if self._saved:
                self._saved.require_whole()
            result = self._job.train(size := self._job.target_size(vocab_size, add) if is_resized else self._size)
        self.new_to_old, self.old_to_new = result.new_to_old, result.old_to_new
        tokenizer = Tokenizer(result.pipeline)
        tokenizer._training_record = self._record.frozen(size)
        if self._id_map_key:
            tokenizer._id_map = id_map_json(self._id_map_key, getattr(result, self._id_map_key))
        return tokenizer

    def _reading(self, options: ReadingOptions) -> ReadOptions:
        reading = read_options(options)
        return reading if options.get("unit") or reading.separator else replace(reading, unit=self._job.default_unit)

    @contextmanager
    def _counting(self, parity: StrPath | None) -> Iterator[None]:
        with allowing_lossy(self._allow_lossy):
            if isinstance(self._job, TrainJob):
                with self._job.counting(None if parity is None else os.fspath(parity), self._record):
                    yield
            elif parity is None:
                yield
            else:
                raise UsageError("a dictionary has one language; leave out --parity")

    def _add(self, sources: list[Source], options: ReadOptions, weight: float, portion: Portion | None = None) -> None:
        self._job.check_errors_policy(options.errors)
        weighted = [WeightedSource(source, weight_of(weight), portion and (0, portion)) for source in sources]
        corpus = LocalCorpus(self._job, options, self._record, self._seed, self._jobs)
        self._job.counts.warn_of_losses(corpus.add(weighted))
