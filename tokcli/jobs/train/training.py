"""One training, from its settings to its result. The command and the Trainer both drive it."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from tokcli.core.errors import InputError, UsageError, flag
from tokcli.core.progress import Progress
from tokcli.corpus.blocks import Totals
from tokcli.corpus.checksums import InputChecksums
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.sources import Source, relative_paths, total_size
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.formats.fingerprint import fingerprint
from tokcli.formats.saving import ModelFiles
from tokcli.jobs.running import Summary
from tokcli.jobs.settings import chat_template_in, load_tokenizer, tokenizer_name
from tokcli.jobs.train.counts import Counts, TokenCounts
from tokcli.jobs.train.settings import LearningSettings
from tokcli.rows.mixing.mixture import Portion
from tokcli.storage.checksums import new_hash
from tokcli.storage.urls import is_url
from tokcli.training.counts_file import SavedCounts

if TYPE_CHECKING:
    from tokcli.formats.weights import Weights

_BASES = ("like", "extend", "prune", "dictionary_for")


class WeightedSource(NamedTuple):
    """One file of the training corpus, with how much it counts and for which language."""

    source: Source
    weight: float
    sampled: tuple[int, Portion] | None  # The files with the same number share that portion's budget.
    language: str | None = None

    def described(self) -> dict[str, Any]:
        budget = self.sampled and self.sampled[1].budget
        return {"weight": self.weight, "budget": budget and budget.size}


class Result(NamedTuple):
    """The finished tokenizer, and how its ids relate to those of its base."""

    pipeline: Pipeline
    tokens: int | None  # what the counted text takes, if training has found that out
    new_to_old: dict[int, list[int]]  # after extending
    old_to_new: dict[int, int]  # after pruning
    id_map: bytes | None = None  # the file that holds either of those
    superwords: int | None = None  # that were learned. `tokens` are then those of the sample.
    model: ModelFiles | None = None  # with weights that fit


@dataclass(kw_only=True, eq=False)
class TrainSummary(Summary):
    """A figure is None where the job has not worked it out. Those of tokens are weighted."""

    bytes: int
    vocab_size: int | None = None
    distinct_words: int | None = None
    tokens: int | None = None  # that the corpus takes
    tokens_before: int | None = None  # that it took before the tokenizer was extended or pruned
    bytes_per_token: float | None = None
    unknown_share: float | None = None
    superwords: int | None = None  # that were learned
    sampled_bytes: int | None = None  # that they were learned from, if that was not the whole corpus
    new_ascii_tokens: int | None = None  # after extending. These change the ids of English and of code.
    moved_roles: dict[str, tuple[int, int]] | None = None  # after pruning, the old and the new id of each that moved


class Training:
    """Loads what training starts from, and counts sources on this machine. A subclass learns from the counts."""

    pipeline: Pipeline  # as it is before anything is learned
    counts: Counts | TokenCounts
    default_unit = "line"
    _lacking_for_bytes: str | None  # what the tokenizer would have to be, to take bytes that are not UTF-8

    def __init__(self, settings: LearningSettings, progress: Progress, *, hashes_files: bool) -> None:
        self.settings, self.progress = settings, progress
        names = {key: name for key in _BASES if (name := getattr(settings, key)) is not None}
        self.weights: Weights | None = None
        if settings.with_weights and len(names) == 1:  # A subclass refuses several.
            from tokcli.formats.weights import open_weights  # It imports NumPy.

            ((key, name),) = names.items()
            self.weights = open_weights(tokenizer_name(name), load_tokenizer)
            self._bases = {key: self.weights.base}
        else:
            self._bases = {
                key: load_tokenizer(name, settings.lang if key == "dictionary_for" else None)
                for key, name in names.items()
            }
        self.chat_template = None if settings.chat_template is None else chat_template_in(settings.chat_template)
        self.saved = SavedCounts(None)
        self.record = TrainingRecord(settings, self._bases, hashes_files=hashes_files)

    def target_size(self, vocab_size: int | None, add: int | None) -> int:
        """Return the size that is asked for, checked as far as it can be before any text is read."""
        raise NotImplementedError

    def check_errors_policy(self, errors: str) -> None:
        if errors == "bytes" and self._lacking_for_bytes:
            raise UsageError(f"{flag('--errors', 'bytes')} needs {self._lacking_for_bytes}; use replace or skip")

    def check_languages(self, has_languages: bool) -> None:
        """Refuse what is wrong with the languages of parity BPE, or with their absence."""

    def portable_counts(self) -> Counts:
        """Return the counts, if they are all that training needs, so that a file or another machine can take them."""
        raise NotImplementedError

    def counting(self, language: str | None) -> AbstractContextManager[None]:
        """Whatever is counted in this block belongs to the language whose parallel text is at this path."""
        raise NotImplementedError

    def add(self, weighted: Sequence[WeightedSource], options: ReadOptions) -> Totals:
        """The caller warns of the losses."""
        groups: dict[tuple[int, Portion] | None, list[WeightedSource]] = {}
        for one in weighted:
            groups.setdefault(one.sampled, []).append(one)
        for sampled, group in groups.items():
            if sampled:
                _check_sample(sampled[1], group)
        totals = Totals()
        for sampled, group in groups.items():
            weights, portions = [one.weight for one in group], [one.described() for one in group]
            with self.record.reading([one.source for one in group], options, portions) as sources:
                is_sized = not (sampled or any(source.holds_counts() for source in sources))
                self.counts.meter.total = total_size(sources) if is_sized else None
                if sampled:
                    from tokcli.jobs.train.sampling import count_sample  # It imports NumPy.

                    totals.add(
                        count_sample(
                            self.counts, sources, sampled[1], weights[0], options, self.settings, self.progress
                        )
                    )
                else:
                    totals.add(self.counts.add_weighted(list(zip(sources, weights, strict=True)), options))
        return totals

    def train(self, size: int) -> Result:
        self.saved.require_whole()
        if not self.counts:
            raise InputError("there is no text to train on; give a corpus that is not empty")
        result = self._learn(size)
        if not self.weights:
            return result
        return result._replace(model=self.weights.fitted(result.pipeline, result.new_to_old, result.old_to_new))

    def _learn(self, size: int) -> Result:
        raise NotImplementedError

    def summarize(self, summary: TrainSummary, result: Result, *, measures: bool) -> None:
        """Add the figures that cost nothing, and with `measures` those that may take another pass over the counts."""
        raise NotImplementedError


def _check_sample(portion: Portion, group: Sequence[WeightedSource]) -> None:
    if portion.budget and portion.budget.unit != "bytes":
        raise UsageError(
            f"{portion.name}: there are no tokens before training; give its {flag('--budget')} as text, such as 2GB"
        )
    if any(one.source.holds_counts() for one in group):
        raise UsageError(f"{portion.name} holds word counts, which have no documents to sample; use {flag('--weight')}")
    if len({one.weight for one in group}) > 1:
        raise UsageError(
            f"{portion.name} is sampled as one, so it can have only one weight; give each part a {flag('--budget')}"
        )


class TrainingRecord:
    """Collects the settings and the inputs' checksums that go into training.json."""

    def __init__(self, settings: LearningSettings, bases: Mapping[str, Pipeline], *, hashes_files: bool) -> None:
        """`bases` are the tokenizers that training starts from, by their flags."""
        self._settings = settings.chosen() | _chosen(
            {"max_words": settings.max_words, "seed": settings.seed or None}, {}
        )
        self._bases, self.hashes_files = bases, hashes_files
        self._inputs: list[tuple[bool, dict[str, Any]]] = []  # each with whether its name is a path
        self.language: int | None = None  # the number of the language that is being counted, for parity
        self._texts: dict[float, Any] = {}  # by weight, the hash of the texts that were given in memory

    @contextmanager
    def reading(
        self, sources: Sequence[Source], options: ReadOptions, portions: Sequence[Mapping[str, Any]]
    ) -> Iterator[Sequence[Source]]:
        """Give sources that are hashed as they are read, and note them at the end."""
        if not self.hashes_files:
            yield sources
            return
        inputs = InputChecksums(sources, [source.name for source in sources])
        yield inputs.sources
        for source, entry, portion in zip(sources, inputs.entries(), portions, strict=True):
            self.add_file(source, entry, options, portion)

    def add_file(
        self, source: Source, entry: Mapping[str, Any], options: ReadOptions, portion: Mapping[str, Any]
    ) -> None:
        """Note a source with its entry from `InputChecksums`, and with the weight and the budget that it had."""
        own = source.options or options
        reading = _chosen(own.described(), ReadOptions().described())
        if own.holds_records(source.suffix):  # The recipe's unit says nothing about records.
            reading.pop("unit", None)
        named = {"name": os.path.abspath(source.name) if source.path and not is_url(source.name) else source.name}
        chosen = _chosen({**portion, "language": self.language}, {"weight": 1}) | (
            {"reading": reading} if reading else {}
        )
        self._inputs.append((source.path is not None and not source.is_remote, {**entry, **named, **chosen}))

    def hashed(self, texts: Iterable[bytes], weight: float) -> Iterator[bytes]:
        state = self._texts.setdefault(float(weight), new_hash("xxh3"))
        for text in texts:
            state.update(text)
            state.update(b"\xff")  # No text has this byte.
            yield text

    def frozen(self, vocab_size: int, slice_: str | None = None) -> dict[str, Any]:
        """Return the record as it stands, for `formats.saving` to write."""
        names = iter(relative_paths([entry["name"] for is_path, entry in self._inputs if is_path]))
        inputs = [entry | {"name": next(names)} if is_path else entry for is_path, entry in self._inputs]
        for weight, state in self._texts.items():
            inputs.append({"name": "<texts>", "xxh3_128": state.hexdigest(), "weight": weight})
        bases = {name: fingerprint(base) for name, base in self._bases.items()}
        settings = {"vocab_size": vocab_size, **self._settings, **_chosen({"slice": slice_}, {}), **bases}
        return {"settings": settings, "inputs": inputs}


def _chosen(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value not in (defaults.get(name), [], ())}
