"""The train job: from its settings, through the counting of each source, to its summary."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tokcli.core.errors import InputError, OutputError, UsageError, flag, note
from tokcli.core.options import declared
from tokcli.core.progress import Progress, no_progress
from tokcli.corpus.blocks import Totals
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.slices import Division, Slice, documents_of
from tokcli.corpus.sources import Source, relative_names
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.formats.companion import id_map_path
from tokcli.formats.saving import check_model_target, check_target, save, with_chatml
from tokcli.formats.tokenizer_json import tokenizer_json
from tokcli.jobs.inputs import by_path, holders, open_inputs, portions_of, tables_in
from tokcli.jobs.running import protect_inputs, run_job, sources_summary
from tokcli.jobs.settings import (
    DEFAULT_TOKENIZER,
    ByPath,
    check_division,
    optional_path,
    path_of,
    paths_in,
    tokenizer_files,
    tokenizer_name,
)
from tokcli.jobs.train.settings import TrainSettings
from tokcli.jobs.train.training import Training, TrainSummary, WeightedSource
from tokcli.jobs.train.vocabulary import new_training
from tokcli.rows.mixing.mixture import Portion
from tokcli.storage import files
from tokcli.storage.local import reporting_failure
from tokcli.storage.output import STDOUT, check_writable, names_directory, require_file_name
from tokcli.storage.urls import shown
from tokcli.training.counts_file import CountsHeader, read_header, write_counts
from tokcli.training.edits import Edits
from tokcli.training.options import TrainingOptions

_MODEL_FILES = ("config.json", "tokenizer_config.json")


def train(settings: TrainSettings, progress: Progress = no_progress, *, measures: bool = True) -> TrainSummary:
    """Unless the job `measures` its result, the summary counts no tokens, since that can take another pass."""
    return run_job(settings, partial(_train, settings, progress, measures or settings.summary is not None))


def _train(settings: TrainSettings, progress: Progress, measures: bool) -> TrainSummary:
    options_of = partial(TrainSettings.read_options, for_training=True)
    sources = open_inputs(settings, settings.inputs, options_of, takes_counts=True)
    check_division(settings.slice, settings.ray, sources)
    target = _target(settings, sources)
    if settings.dictionary_for is None:
        settings = _with_saved_options(settings, sources)
    training = new_training(settings, progress, hashes_files=names_directory(target))
    options = options_of(settings, training.default_unit if settings.separator is None else "line")
    weighted = _weighted_sources(settings, _with_unit(settings, sources, training.default_unit))
    if settings.ray is not None or settings.save_counts:
        training.portable_counts()  # It refuses before the work, and not after.
    training.check_errors_policy(options.errors)
    if settings.save_counts:
        check_writable(target)
    else:
        training.check_languages(bool(settings.parity))
        size = training.target_size(settings.vocab_size, settings.add)
        skeleton = Edits(chat_template=training.chat_template).apply(training.pipeline)
        check_target(
            with_chatml(skeleton) if names_directory(target) else skeleton, target, settings.roles, is_new=True
        )
    training.saved.admit(sources)
    training.saved.require_whole()
    totals = _count_corpus(settings, training, weighted, options)
    summary = TrainSummary(bytes=training.counts.bytes_read, files=["<stdout>" if target == STDOUT else target])
    summary.sources = sources_summary(paths_in(settings.inputs), totals, has_tokens=settings.dictionary_for is not None)
    if settings.save_counts:
        summary.distinct_words = training.portable_counts().distinct_words
        _save_counts(target, training, settings, sources)
        return summary
    if not training.counts:
        names = sources[0].name + (" and the other inputs" if len(sources) > 1 else "")
        raise InputError(f"{names}: there is no text to train on; give a corpus that is not empty")
    result = training.train(size)
    summary.vocab_size = result.pipeline.vocab_size
    training.summarize(summary, result, measures=measures)
    maps = {id_map_path(target): result.id_map} if result.id_map else {}
    old = _old_file(result.pipeline, target) if settings.output is None else {}
    record = training.record.frozen(size, settings.slice) if names_directory(target) else None
    save(result.pipeline, target, maps | old, record, result.model, progress)
    summary.files += maps
    return summary


def _old_file(pipeline: Pipeline, target: str) -> dict[str, bytes]:
    """Only -o asks for a tokenizer to be replaced. Return the one that is in the way, under a name with its hash."""
    if not files.is_file(target):
        return {}
    with reporting_failure(target), files.open_binary(target) as stream:
        content = stream.read()
    if content == tokenizer_json(pipeline):
        return {}
    name = f"tokenizer.{hashlib.sha256(content).hexdigest()[:12]}.json"
    note(f"The earlier {target} is kept as {name}")
    return {name: content}


def _target(settings: TrainSettings, sources: list[Source]) -> str:
    bases = [tokenizer_name(name) for name in (settings.like, settings.extend, settings.prune) if name is not None]
    if (counts := optional_path(settings.save_counts)) is not None:
        if not counts or (counts == "-" and os.isatty(1)):
            raise UsageError(f"counts are binary; give {flag('--save-counts')} a file")
        require_file_name(counts)
        protect_inputs([counts], sources, [*tokenizer_files(*bases), settings.config])
        return counts
    if settings.with_weights:
        if settings.output in (None, "-"):
            raise UsageError(f"{flag('--with-weights')} writes a model's directory; name it, with {flag('-o')} DIR/")
        check_model_target(path_of(settings.output))
    if settings.output is None and files.exists(DEFAULT_TOKENIZER) and any(map(files.exists, _MODEL_FILES)):
        raise OutputError(f"./tokenizer.json belongs to the model in this directory; name the output with {flag('-o')}")
    if settings.output == "-" and (settings.extend or settings.prune):
        raise UsageError(
            f"{flag('--extend')} and {flag('--prune')} write an id map beside the tokenizer; give {flag('-o')} a file"
        )
    target = optional_path(settings.output) or DEFAULT_TOKENIZER
    # Only -o can ask for the tokenizer that this one is made from to be replaced. A dictionary needs its own.
    kept = [*(() if settings.output else bases), *tokenizer_files(settings.dictionary_for), settings.config]
    kept += [*parallel_texts(settings.parity).values(), optional_path(settings.chat_template)]
    protect_inputs([target], sources, kept)
    if settings.chat_template is not None and not (names_directory(target) or target.lower().endswith(".gguf")):
        raise UsageError(f"{target} has no place for a chat template; write a directory, with {flag('-o')} DIR/")
    return target


def _with_saved_options(settings: TrainSettings, sources: Sequence[Source]) -> TrainSettings:
    """A flag that is not given is as it was for the first saved counts among the sources."""
    saved = next((source for source in sources if source.holds_counts()), None)
    if saved is None:
        return settings
    earlier = {name: value for name, value in read_header(saved).options.items() if name in declared(TrainingOptions)}
    settings = replace(settings, **earlier | settings.chosen())
    settings.require_valid()
    return settings


def parallel_texts(parity: ByPath) -> dict[str, str]:
    """Return the parallel text for each path that --parity names."""
    return by_path("--parity", parity, path_of)


def _languages_of(settings: TrainSettings, sources: Sequence[Source]) -> list[str | None]:
    """Return the language of each source, or None for all of them if there is no --parity."""
    texts = parallel_texts(settings.parity)
    names = [shown(path_of(table)) for table in tables_in(settings.inputs)]
    found = [holder and texts[holder] for holder in holders(flag("--parity"), texts, names, sources)]
    if texts and None in found:
        name = sources[found.index(None)].name
        raise UsageError(
            f"{name} belongs to no language; add {flag('--parity', name)}=DEV, with its side of the parallel text"
        )
    return found


def _with_unit(settings: TrainSettings, sources: list[Source], unit: str) -> list[Source]:
    """Give the recipe's unit to the sources that have options of their own, unless a unit was chosen for them."""
    tables = tables_in(settings.inputs)
    own = {source.options: tables[source.input].get("unit", settings.unit) for source in sources if source.options}
    new = {old: replace(old, unit=unit) for old, chosen in own.items() if not (chosen or old.separator)}
    return [source._replace(options=new[source.options]) if source.options in new else source for source in sources]


def _weighted_sources(settings: TrainSettings, sources: Sequence[Source]) -> list[WeightedSource]:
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
        raise UsageError(
            f"{flag('--budget')} is for the whole input, and a slice sees a part; leave out {flag('--slice')}"
        )
    return weighted


def _count_corpus(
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
        from tokcli.jobs.train.cluster import count_on_cluster  # Ray is optional.

        totals, whole = count_on_cluster(settings.ray, training, whole, options), []
    elif settings.slice is not None:
        finder = training.counts.boundary_finder(options)  # A file that is one document is divided too.
        shares = Division([one.source for one in whole]).shares(Slice.parse(settings.slice))
        taken = ((whole[share.file], documents_of(share, options, finder)) for share in shares)
        whole = [one._replace(source=source) for one, source in taken if source]
    totals.add(training.add([*whole, *(one for one in weighted if one.sampled)], options))
    return totals


def _save_counts(path: str, training: Training, settings: TrainSettings, corpus: Sequence[Source]) -> None:
    """`corpus` is what the slice was taken from."""
    counts, slice_ = training.portable_counts(), None if settings.slice is None else Slice.parse(settings.slice)
    counts.drop_rarest()
    outline = repr(list(zip(relative_names(corpus), (source.size for source in corpus), strict=True)))
    place = (hashlib.sha256(outline.encode(errors="surrogateescape")).hexdigest()[:16], *slice_) if slice_ else None
    header = CountsHeader(training.saved.pipeline or {}, settings.chosen(), counts.amounts, place)
    write_counts(path, header, counts.counter.table.packed(True))
