"""The corpus of the train command: each source's unit, weight, budget and language, and the counting of all of them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tokcli.corpus.options import ReadOptions
from tokcli.corpus.slices import Division, Slice, documents_of
from tokcli.corpus.sources import Source
from tokcli.corpus.totals import Totals
from tokcli.errors import UsageError
from tokcli.jobs.inputs import by_path, holders, portions_of, tables_in
from tokcli.jobs.settings import ByPath, path_of
from tokcli.jobs.train.settings import TrainSettings
from tokcli.jobs.train.training import Training, WeightedSource
from tokcli.mixing.mixture import Portion
from tokcli.storage.urls import shown


def parallel_texts(parity: ByPath) -> dict[str, str]:
    """Return the parallel text for each path that --parity names."""
    return by_path("parity", parity, path_of)


def _languages_of(settings: TrainSettings, sources: Sequence[Source]) -> list[str | None]:
    """Return the language of each source, or None for all of them if there is no --parity."""
    texts = parallel_texts(settings.parity)
    names = [shown(path_of(table)) for table in tables_in(settings.inputs)]
    found = [holder and texts[holder] for holder in holders("--parity", texts, names, sources)]
    if texts and None in found:
        name = sources[found.index(None)].name
        raise UsageError(f"{name} belongs to no language; add --parity {name}=DEV, with its side of the parallel text")
    return found


def with_unit(settings: TrainSettings, sources: list[Source], unit: str) -> list[Source]:
    """Give the recipe's unit to the sources that have options of their own, unless a unit was chosen for them."""
    tables = tables_in(settings.inputs)
    own = {source.options: tables[source.input].get("unit", settings.unit) for source in sources if source.options}
    new = {old: replace(old, unit=unit) for old, chosen in own.items() if not (chosen or old.separator)}
    return [source._replace(options=new[source.options]) if source.options in new else source for source in sources]


def weighted_sources(settings: TrainSettings, sources: Sequence[Source]) -> list[WeightedSource]:
    """A file takes its weight from the nearest path that has one, and its budget likewise."""

    def portions(key: str, weights: Any, budgets: Any) -> list[tuple[int, Portion]]:
        tables = [
            {name: table[name] for name in ("path", key) if name in table} for table in tables_in(settings.inputs)
        ]
        numbered, found = portions_of(tables, sources, weights, budgets)
        return [(source.input, found[source.input]) for source in numbered]

    weights, budgets = portions("weight", settings.weight, ()), portions("budget", (), settings.budget)
    languages = _languages_of(settings, sources)
    weighted = [
        WeightedSource(source, weight.weight or 1.0, sampled if sampled[1].budget else None, language)
        for source, (_, weight), sampled, language in zip(sources, weights, budgets, languages, strict=True)
    ]
    if settings.slice is not None and any(one.sampled for one in weighted):
        raise UsageError("--budget is for the whole input, and a slice sees a part; leave out --slice")
    return weighted


def count_corpus(
    settings: TrainSettings, training: Training, weighted: Sequence[WeightedSource], options: ReadOptions
) -> Totals:
    """Count each language in the order of the flags, which is the order in which they win ties."""
    totals, languages = Totals(), list(dict.fromkeys(parallel_texts(settings.parity).values()))
    for language in languages:
        with training.counting(language):  # This reads its parallel text, which is checked before any corpus.
            training.check_languages(True)
    for chosen in languages or (None,):
        with training.counting(chosen):
            totals.add(_count(settings, training, [one for one in weighted if one.language == chosen], options))
    training.counts.warn_of_losses(totals)
    return totals


def _count(
    settings: TrainSettings, training: Training, weighted: Sequence[WeightedSource], options: ReadOptions
) -> Totals:
    """Count the sources that are taken whole, on this machine or on Ray, and then each sample on this machine."""
    whole, totals = [one for one in weighted if not one.sampled], Totals()
    if whole and settings.ray is not None:
        from tokcli.jobs.train.cluster import count_on_cluster

        totals, whole = count_on_cluster(settings.ray, training, whole, options), []
    elif settings.slice is not None:
        finder = training.counts.boundary_finder(options)  # A file that is one document is divided too.
        shares = Division([one.source for one in whole]).shares(Slice.parse(settings.slice))
        taken = ((whole[share.file], documents_of(share, options, finder)) for share in shares)
        whole = [one._replace(source=source) for one, source in taken if source]
    totals.add(training.add([*whole, *(one for one in weighted if one.sampled)], options))
    return totals
