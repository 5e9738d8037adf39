"""The train job: from its settings to its summary."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from tokcli.corpus.listing import open_sources
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.slices import Slice, slice_of
from tokcli.corpus.sources import STDIN, Source, total_size
from tokcli.corpus.totals import Totals
from tokcli.errors import InputError, OutputError, UsageError, quote, warn
from tokcli.formats.id_map import id_map_json, id_map_path
from tokcli.formats.loading import load_pipeline
from tokcli.formats.saving import check_target, save, writes_bare_json
from tokcli.jobs.running import Summary, protect_inputs, run_job, sources_summary
from tokcli.jobs.settings import DEFAULT_TOKENIZER, CorpusSettings, check_division, listed, tokenizer_files
from tokcli.jobs.train.counts import check_weight
from tokcli.jobs.train.vocabulary import TrainJob, new_job
from tokcli.progress import Progress, no_progress
from tokcli.storage import files
from tokcli.storage.output import atomic_output, check_writable, require_file_name
from tokcli.training.goal import Result
from tokcli.training.options import TrainingOptions

if TYPE_CHECKING:
    from tokcli.jobs.train.dictionary import DictionaryJob

_MODEL_FILES = ("config.json", "tokenizer_config.json")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class TrainSettings(CorpusSettings):
    inputs: Sequence[str]
    options: TrainingOptions
    output: str | None = None
    weight: Sequence[str] = ()
    max_words: int | None = None
    vocab_size: int | None = None
    like: str | None = None
    extend: str | None = None
    add: int | None = None
    prune: str | None = None
    dictionary_for: str | None = None
    save_counts: str | None = None
    slice: str | None = None
    ray: str | None = None

    def check(self) -> None:
        if self.max_words is not None and (self.slice is not None or self.ray is not None):
            raise UsageError(
                "--max-words drops words by their counts in the whole corpus; leave it out with --slice and --ray"
            )
        if self.dictionary_for is not None and (self.ray is not None or self.save_counts is not None):
            raise UsageError("--dictionary-for counts tokens in their order; leave out --ray and --save-counts")
        if self.save_counts is not None and self.output is not None:
            raise UsageError("--save-counts writes no tokenizer; leave out -o")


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


def train(settings: TrainSettings, progress: Progress = no_progress, *, measures: bool = True) -> TrainSummary:
    """Unless the job `measures` its result, the summary counts no tokens, since that can take another pass."""
    return run_job(settings, partial(_train, settings, progress, measures or settings.summary is not None))


def _train(settings: TrainSettings, progress: Progress, measures: bool) -> TrainSummary:
    settings.check()
    options = settings.read_options()
    sources = open_sources(settings.inputs, listed(settings.glob), options, takes_counts=True)
    check_division(settings.slice, settings.ray, sources)
    target, weights = _target(settings, sources), _weights(settings.weight, sources)
    saved = [source for source in sources if source.holds_counts()]
    training = settings.options
    if saved and settings.dictionary_for is None:
        from tokcli.jobs.train.saved_counts import with_saved_options

        training = with_saved_options(training, saved[0])
    job = _new_job(settings, training, progress)
    size = 0 if settings.save_counts else job.target_size(settings.vocab_size, settings.add)
    job.check_errors_policy(options.errors)
    if settings.save_counts:
        check_writable(target)
    else:
        check_target(job.pipeline, target)
    if saved and isinstance(job, TrainJob):
        from tokcli.jobs.train.saved_counts import check_together

        check_together(saved, job.counts)
    totals = _count(settings, job, sources, weights, options, progress, has_counts=bool(saved))
    job.counts.warn_of_losses(totals)
    summary = TrainSummary(bytes=job.counts.bytes_read, files=[target])
    summary.sources = sources_summary(settings.inputs, totals, has_tokens=not isinstance(job, TrainJob))
    if isinstance(job, TrainJob):
        summary.distinct_words = len(job.counts.counter.table)
    if settings.save_counts and isinstance(job, TrainJob):
        from tokcli.jobs.train.saved_counts import write_counts

        with atomic_output(target) as write:
            write_counts(
                write, job.counts, training, sources, None if settings.slice is None else Slice.parse(settings.slice)
            )
        return summary
    if job.counts.is_empty:
        names = sources[0].name + (" and the other inputs" if len(sources) > 1 else "")
        raise InputError(f"{names}: there is no text to train on; give a corpus that is not empty")
    result = job.train(size)
    summary.vocab_size = result.pipeline.vocab_size
    if measures:
        _measure(summary, job, result)
    summary.files += _save(settings, result, target)
    return summary


def _new_job(settings: TrainSettings, options: TrainingOptions, progress: Progress) -> "TrainJob | DictionaryJob":
    names = {"like": settings.like, "extending": settings.extend, "pruning": settings.prune}
    bases = {role: None if name is None else load_pipeline(name) for role, name in names.items()}
    base = None if settings.dictionary_for is None else load_pipeline(settings.dictionary_for, lang=options.lang)
    return new_job(
        options, **bases, dictionary_for=base, max_words=settings.max_words, jobs=settings.jobs, progress=progress
    )


def _count(
    settings: TrainSettings,
    job: "TrainJob | DictionaryJob",
    sources: list[Source],
    weights: list[float],
    options: ReadOptions,
    progress: Progress,
    *,
    has_counts: bool,
) -> Totals:
    if settings.ray is not None and isinstance(job, TrainJob):
        from tokcli.jobs.train.cluster import count_on_cluster

        return count_on_cluster(settings.ray, job.counts, sources, weights, options, settings.jobs or 1, progress)
    by_name = {source.name: weight for source, weight in zip(sources, weights, strict=True)}
    taken = sources if settings.slice is None else slice_of(sources, options, Slice.parse(settings.slice))
    job.counts.meter.total = None if has_counts else total_size(taken)
    return job.counts.add_weighted([(source, by_name[source.name]) for source in taken], options)


def _measure(summary: TrainSummary, job: "TrainJob | DictionaryJob", result: Result) -> None:
    if not isinstance(job, TrainJob):
        summary.unknown_share = job.unknown_share(result.pipeline)
        return
    counts, is_known = job.counts, result.tokens and result.pipeline.model.unk_id is None
    tokens, unknown = (result.tokens or 0, 0) if is_known else job.tokens_with(result.pipeline)
    summary.tokens, summary.unknown_share = tokens // counts.scale, unknown / max(tokens, 1)
    if tokens and not counts.dropped_words:
        summary.bytes_per_token = counts.weighted_bytes / tokens
    if job.base:
        summary.tokens_before = job.tokens_with(job.base)[0] // counts.scale


def _save(settings: TrainSettings, result: Result, target: str) -> list[str]:
    """Save the tokenizer, and return the paths of the files beside it."""
    maps = {}
    if settings.extend:
        maps[id_map_path(target)] = id_map_json("new_to_old", result.new_to_old)
    elif settings.prune:
        maps[id_map_path(target)] = id_map_json("old_to_new", result.old_to_new)
    if settings.options.roles and writes_bare_json(target):
        warn(f"{target} has no place for the BOS, EOS and PAD roles; -o DIR/ keeps them")
    save(result.pipeline, target, maps)
    return list(maps)


def _target(settings: TrainSettings, sources: list[Source]) -> str:
    bases = (settings.like, settings.extend, settings.prune)
    if settings.save_counts is not None:
        if not settings.save_counts or (settings.save_counts == "-" and os.isatty(1)):
            raise UsageError("counts are binary; give --save-counts a file")
        counts = "/dev/stdout" if settings.save_counts == "-" else settings.save_counts
        require_file_name(counts)
        protect_inputs([counts], sources, tokenizer_files(*bases))
        return counts
    if settings.output is None and files.exists(DEFAULT_TOKENIZER) and any(map(files.exists, _MODEL_FILES)):
        raise OutputError("./tokenizer.json belongs to the model in this directory; name the output with -o")
    if settings.output == "-" and (settings.extend or settings.prune):
        raise UsageError("--extend and --prune write an id map beside the tokenizer; give -o a file")
    target = "/dev/stdout" if settings.output == "-" else settings.output or DEFAULT_TOKENIZER
    # Only -o can ask for the tokenizer that this one is made from to be replaced. A dictionary needs its own.
    protect_inputs([target], sources, [*(() if settings.output else bases), *tokenizer_files(settings.dictionary_for)])
    return target


def _weights(given_weights: Sequence[str], sources: list[Source]) -> list[float]:
    """A file takes the weight of the nearest path that holds it."""
    given = {}
    for item in given_weights:
        path, _, number = item.rpartition("=")
        try:
            given[os.path.abspath(path)] = weight = float(number)
        except ValueError:
            path = ""
        if not path:
            raise UsageError(f"--weight {quote(item)} is not PATH=W; give one such as fr.txt=2.5")
        check_weight(weight)
    if not given:
        return [1.0] * len(sources)
    paths = [os.path.abspath(source.path or STDIN) + os.sep for source in sources]
    holders = [[path for path in given if file.startswith(os.path.join(path, ""))] for file in paths]
    for path in given.keys() - {path for found in holders for path in found}:
        raise UsageError(f"--weight names {os.path.relpath(path)}, which is not an input; list it among the files too")
    return [given[max(found, key=len)] if found else 1.0 for found in holders]
