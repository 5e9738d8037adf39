"""The corpus of the train command: each source's weight and budget, and the counting of all of them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tokcli.corpus.options import ReadOptions
from tokcli.corpus.slices import Division, Slice, documents_of
from tokcli.corpus.sources import Source, total_size
from tokcli.corpus.totals import Totals
from tokcli.errors import UsageError
from tokcli.jobs.inputs import portions_of, tables_in
from tokcli.jobs.train.languages import languages_of, parallel_texts
from tokcli.jobs.train.settings import TrainSettings
from tokcli.jobs.train.vocabulary import TrainJob
from tokcli.mixing.mixture import Portion
from tokcli.progress import Progress, no_progress

if TYPE_CHECKING:
    from tokcli.jobs.train.dictionary import DictionaryJob
    from tokcli.jobs.train.record import TrainingRecord


class WeightedSource(NamedTuple):
    """One file of the training corpus, with how much it counts and for which language."""

    source: Source
    weight: float
    sampled: tuple[int, Portion] | None  # The files with the same number share that portion's budget.
    language: str | None = None

    def described(self) -> dict[str, Any]:
        budget = self.sampled and self.sampled[1].budget
        return {"weight": self.weight, "budget": budget and budget.size}


def weighted_sources(settings: TrainSettings, sources: Sequence[Source]) -> list[WeightedSource]:
    """A file takes its weight from the nearest path that has one, and its budget likewise."""

    def portions(key: str, weights: Any, budgets: Any) -> list[tuple[int, Portion]]:
        tables = [
            {name: table[name] for name in ("path", key) if name in table} for table in tables_in(settings.inputs)
        ]
        numbered, found = portions_of(tables, sources, weights, budgets)
        return [(source.input, found[source.input]) for source in numbered]

    weights, budgets = portions("weight", settings.weight, ()), portions("budget", (), settings.budget)
    languages = languages_of(settings.parity, settings.inputs, sources)
    weighted = [
        WeightedSource(source, weight.weight or 1.0, sampled if sampled[1].budget else None, language)
        for source, (_, weight), sampled, language in zip(sources, weights, budgets, languages, strict=True)
    ]
    if settings.slice is not None and any(one.sampled for one in weighted):
        raise UsageError("--budget is for the whole input, and a slice sees a part; leave out --slice")
    return weighted


def count_corpus(
    settings: TrainSettings,
    job: "TrainJob | DictionaryJob",
    weighted: Sequence[WeightedSource],
    options: ReadOptions,
    record: "TrainingRecord | None",
    progress: Progress,
) -> Totals:
    """Count each language in the order of the flags, which is the order in which they win ties."""
    if not (settings.parity and isinstance(job, TrainJob)):
        return _count(settings, job, weighted, options, record, progress)
    totals, languages = Totals(), dict.fromkeys(parallel_texts(settings.parity).values())
    for language in languages:
        with job.counting(language, record):  # This reads its parallel text, which is checked before any corpus.
            job.check_languages(True)
    for language in languages:
        with job.counting(language, record):
            own = [one for one in weighted if one.language == language]
            totals.add(_count(settings, job, own, options, record, progress))
    return totals


def _count(
    settings: TrainSettings,
    job: "TrainJob | DictionaryJob",
    weighted: Sequence[WeightedSource],
    options: ReadOptions,
    record: "TrainingRecord | None",
    progress: Progress,
) -> Totals:
    """Count the sources that are taken whole, on this machine or on Ray, and then each sample on this machine."""
    whole, totals = [one for one in weighted if not one.sampled], Totals()
    if whole and settings.ray is not None and isinstance(job, TrainJob):
        from tokcli.jobs.train.cluster import count_on_cluster

        sources, weights = [one.source for one in whole], [one.weight for one in whole]
        threads, hashes = settings.jobs or 1, record is not None
        totals, entries = count_on_cluster(
            settings.ray, job.counts, sources, weights, options, threads, progress, hashes=hashes
        )
        if record:
            read = [whole[number] for number, _ in entries]
            record.add_files(
                [one.source for one in read],
                [entry for _, entry in entries],
                options,
                [one.described() for one in read],
            )
        whole = []
    elif settings.slice is not None:
        finder = job.counts.boundary_finder(options)  # A file that is one document is divided too.
        shares = Division([one.source for one in whole]).shares(Slice.parse(settings.slice))
        taken = ((whole[share.file], documents_of(share, options, finder)) for share in shares)
        whole = [one._replace(source=source) for one, source in taken if source]
    sampled = [one for one in weighted if one.sampled]
    totals.add(LocalCorpus(job, options, record, settings.seed, settings.jobs, progress).add([*whole, *sampled]))
    return totals


class LocalCorpus(NamedTuple):
    """Counts sources on this machine, for the command and for the Trainer."""

    job: "TrainJob | DictionaryJob"
    options: ReadOptions
    record: "TrainingRecord | None"
    seed: int
    jobs: int | None
    progress: Progress = no_progress

    def add(self, weighted: Sequence[WeightedSource]) -> Totals:
        groups: dict[tuple[int, Portion] | None, list[WeightedSource]] = {}
        for one in weighted:
            groups.setdefault(one.sampled, []).append(one)
        for sampled, group in groups.items():
            if sampled:
                _check_sample(sampled[1], group)
        totals, counts = Totals(), self.job.counts
        for sampled, group in groups.items():
            sources = [one.source for one in group]
            inputs = self.record and self.record.watch(sources)
            sources = inputs.sources if inputs else sources
            if sampled:
                totals.add(self._add_sample(sources, sampled[1], group[0].weight))
            else:
                counts.meter.total = None if any(source.holds_counts() for source in sources) else total_size(sources)
                totals.add(
                    counts.add_weighted(list(zip(sources, (one.weight for one in group), strict=True)), self.options)
                )
            if self.record and inputs:
                self.record.add_files(sources, inputs.entries(), self.options, [one.described() for one in group])
        return totals

    def _add_sample(self, sources: Sequence[Source], portion: Portion, weight: float) -> Totals:
        from tokcli.jobs.train.sample import places_to_sample, sample_of

        counts, totals = self.job.counts, Totals()
        counts.meter.total = None
        places = places_to_sample(sources, portion, counts.reader(self.options), self.options)
        with sample_of(places, sources, portion, self.seed, self.jobs, self.progress) as sample:
            totals.losses.update(sample.losses)
            for times, place in sample.parts:
                totals.add(counts.add_places([place], weight * times))
        return totals


def _check_sample(portion: Portion, group: Sequence[WeightedSource]) -> None:
    if portion.budget and portion.budget.unit != "bytes":
        raise UsageError(f"{portion.name}: there are no tokens before training; give its --budget as text, such as 2GB")
    if any(one.source.holds_counts() for one in group):
        raise UsageError(f"{portion.name} holds word counts, which have no documents to sample; use --weight")
    if len({one.weight for one in group}) > 1:
        raise UsageError(f"{portion.name} is sampled as one, so it can have only one weight; give each part a --budget")
