"""Training from Python."""

import inspect
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import IO, Any, Concatenate, ParamSpec, Unpack

from tokcli.api.tokenizer import Tokenizer
from tokcli.core.errors import UsageError, allowing_lossy
from tokcli.core.options import amount
from tokcli.corpus.listing import check_formats, open_sources
from tokcli.corpus.options import ReadingOptions, ReadOptions, read_options
from tokcli.corpus.sources import Source
from tokcli.engine.kernels.blocks import utf8
from tokcli.jobs.inputs import weight_of
from tokcli.jobs.settings import optional_path
from tokcli.jobs.train.settings import TrainerSettings
from tokcli.jobs.train.training import WeightedSource
from tokcli.jobs.train.vocabulary import new_training
from tokcli.rows.mixing.mixture import Portion
from tokcli.storage.files import StrPath
from tokcli.storage.urls import shown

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
    what `load` takes. With `with_weights`, the result's `save` writes the whole model.
    A `weight` multiplies the counts of what one call adds. For language-parity BPE, each call's `parity` is the path
    of that language's side of a parallel text. One thread at a time may use a Trainer.

    Attributes:
        new_to_old: after extending, the old ids that spell each new id's text.
        old_to_new: after pruning, the new id of each old id that stays.
    """

    @_taking(TrainerSettings)
    def __init__(self, settings: TrainerSettings) -> None:
        settings.require_valid()
        self._allow_lossy = bool(settings.allow_lossy)
        with allowing_lossy(self._allow_lossy):
            self._training = new_training(settings)
        self._size = self._training.target_size(settings.vocab_size, settings.add)
        self.new_to_old: dict[int, list[int]] = {}
        self.old_to_new: dict[int, int] = {}

    def add_text(self, text: str, *, weight: float = 1, parity: StrPath | None = None) -> None:
        """Add one document."""
        with self._counting(parity):
            (data,) = self._training.record.hashed([utf8(text)], weight_of(weight))
            self._training.counts.add_text(data, weight)

    def add_texts(self, texts: Iterable[str], *, weight: float = 1, parity: StrPath | None = None) -> None:
        """Add any number of documents, which are drawn as they are needed."""
        if isinstance(texts, str):
            raise UsageError("add_texts takes several texts; for one, use add_text")
        with self._counting(parity):
            self._training.counts.add_texts(self._training.record.hashed(map(utf8, texts), weight_of(weight)), weight)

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
        size = self._size
        with allowing_lossy(self._allow_lossy):
            if vocab_size is not None or add is not None:
                resized = replace(self._training.settings, vocab_size=vocab_size, add=add)
                resized.require_valid()
                size = self._training.target_size(resized.vocab_size, resized.add)
            result = self._training.train(size)
        self.new_to_old, self.old_to_new = result.new_to_old, result.old_to_new
        tokenizer = Tokenizer(result.pipeline)
        tokenizer._training_record, tokenizer._id_map = self._training.record.frozen(size), result.id_map
        tokenizer._model = result.model
        return tokenizer

    def _reading(self, options: ReadingOptions) -> ReadOptions:
        reading = read_options(options)
        return (
            reading if options.get("unit") or reading.separator else replace(reading, unit=self._training.default_unit)
        )

    @contextmanager
    def _counting(self, parity: StrPath | None) -> Iterator[None]:
        with allowing_lossy(self._allow_lossy), self._training.counting(optional_path(parity)):
            yield

    def _add(self, sources: list[Source], options: ReadOptions, weight: float, portion: Portion | None = None) -> None:
        self._training.saved.admit(sources)
        self._training.check_errors_policy(options.errors)
        weighted = [WeightedSource(source, weight_of(weight), portion and (0, portion)) for source in sources]
        self._training.counts.warn_of_losses(self._training.add(weighted, options))
