"""One training, from its settings to its result. The command and the Trainer both drive it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

from tokcli.corpus.options import ReadOptions
from tokcli.corpus.sources import Source, total_size
from tokcli.corpus.totals import Totals
from tokcli.errors import InputError, UsageError
from tokcli.jobs.running import Summary
from tokcli.jobs.settings import chat_template_in, load_tokenizer
from tokcli.jobs.train.counts import Counts, TokenCounts
from tokcli.jobs.train.record import TrainingRecord
from tokcli.jobs.train.settings import LearningSettings
from tokcli.mixing.mixture import Portion
from tokcli.pipeline.pipeline import Pipeline
from tokcli.progress import Progress
from tokcli.training.goal import Result


class WeightedSource(NamedTuple):
    """One file of the training corpus, with how much it counts and for which language."""

    source: Source
    weight: float
    sampled: tuple[int, Portion] | None  # The files with the same number share that portion's budget.
    language: str | None = None

    def described(self) -> dict[str, Any]:
        budget = self.sampled and self.sampled[1].budget
        return {"weight": self.weight, "budget": budget and budget.size}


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

    def __init__(self, settings: LearningSettings, progress: Progress, *, hashes_files: bool) -> None:
        self.settings, self.progress = settings, progress
        self._bases = {
            flag: load_tokenizer(name, settings.lang if flag == "dictionary_for" else None)
            for flag in ("like", "extend", "prune", "dictionary_for")
            if (name := getattr(settings, flag)) is not None
        }
        self.chat_template = None if settings.chat_template is None else chat_template_in(settings.chat_template)
        self.record = TrainingRecord(settings, self._bases, hashes_files=hashes_files)

    @property
    def default_unit(self) -> str:
        return "line"

    def target_size(self, vocab_size: int | None, add: int | None) -> int:
        """Return the size that is asked for, checked as far as it can be before any text is read."""
        raise NotImplementedError

    def check_errors_policy(self, errors: str) -> None:
        raise NotImplementedError

    def check_languages(self, has_languages: bool) -> None:
        """Refuse what is wrong with the languages of parity BPE, or with their absence."""

    def admit(self, sources: Sequence[Source]) -> None:
        """Refuse saved counts that do not belong with the others."""

    def require_whole(self) -> None:
        """Stop if the saved counts lack a slice."""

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
                    totals.add(self._add_sample(sources, sampled[1], weights[0], options))
                else:
                    totals.add(self.counts.add_weighted(list(zip(sources, weights, strict=True)), options))
        return totals

    def _add_sample(self, sources: Sequence[Source], portion: Portion, weight: float, options: ReadOptions) -> Totals:
        from tokcli.jobs.train.sample import places_to_sample, sample_of

        places, totals = places_to_sample(sources, portion, self.counts.reader(options), options), Totals()
        with sample_of(places, sources, portion, self.settings.seed, self.settings.jobs, self.progress) as sample:
            totals.losses.update(sample.losses)
            for times, place in sample.parts:
                totals.add(self.counts.add_places([place], weight * times))
        return totals

    def train(self, size: int) -> Result:
        self.require_whole()
        if self.counts.is_empty:
            raise InputError("there is no text to train on; give a corpus that is not empty")
        return self._learn(size)

    def _learn(self, size: int) -> Result:
        raise NotImplementedError

    def describe(self, summary: TrainSummary, result: Result) -> None:
        """Add the figures that cost nothing."""

    def measure(self, summary: TrainSummary, result: Result) -> None:
        """Add the figures that may take another pass over the counts."""
        raise NotImplementedError


def _check_sample(portion: Portion, group: Sequence[WeightedSource]) -> None:
    if portion.budget and portion.budget.unit != "bytes":
        raise UsageError(f"{portion.name}: there are no tokens before training; give its --budget as text, such as 2GB")
    if any(one.source.holds_counts() for one in group):
        raise UsageError(f"{portion.name} holds word counts, which have no documents to sample; use --weight")
    if len({one.weight for one in group}) > 1:
        raise UsageError(f"{portion.name} is sampled as one, so it can have only one weight; give each part a --budget")
