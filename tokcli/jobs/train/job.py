"""The train job: from its settings to its summary."""

import os
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from tokcli.corpus.slices import Slice
from tokcli.corpus.sources import Source
from tokcli.errors import InputError, OutputError, UsageError, note
from tokcli.formats.hf.tokenizer_json import tokenizer_json
from tokcli.formats.id_map import id_map_json, id_map_path
from tokcli.formats.saving import check_target, save
from tokcli.jobs.inputs import open_inputs, tables_in
from tokcli.jobs.running import Summary, protect_inputs, run_job, sources_summary
from tokcli.jobs.settings import (
    DEFAULT_TOKENIZER,
    chat_template_in,
    check_division,
    load_tokenizer,
    optional_path,
    paths_in,
    tokenizer_files,
    tokenizer_name,
)
from tokcli.jobs.train.corpus import count_corpus, weighted_sources
from tokcli.jobs.train.languages import parallel_texts
from tokcli.jobs.train.settings import TrainSettings
from tokcli.jobs.train.vocabulary import TrainJob, new_job
from tokcli.pipeline.pipeline import ROLES, Pipeline
from tokcli.pipeline.spec import Json
from tokcli.progress import Progress, no_progress
from tokcli.storage import files
from tokcli.storage.files import StrPath
from tokcli.storage.local import reporting_failure
from tokcli.storage.output import STDOUT, atomic_output, check_writable, names_directory, require_file_name
from tokcli.training.adapt.edits import Edits
from tokcli.training.goal import Result
from tokcli.training.options import TrainingOptions
from tokcli.training.superwords import has_superwords

if TYPE_CHECKING:
    from tokcli.jobs.train.dictionary import DictionaryJob

_MODEL_FILES = ("config.json", "tokenizer_config.json")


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


def train(settings: TrainSettings, progress: Progress = no_progress, *, measures: bool = True) -> TrainSummary:
    """Unless the job `measures` its result, the summary counts no tokens, since that can take another pass."""
    return run_job(settings, partial(_train, settings, progress, measures or settings.summary is not None))


def _train(settings: TrainSettings, progress: Progress, measures: bool) -> TrainSummary:
    options_of = partial(TrainSettings.read_options, for_training=True)
    sources = open_inputs(settings, settings.inputs, options_of, takes_counts=True)
    check_division(settings.slice, settings.ray, sources)
    target = _target(settings, sources)
    saved = [source for source in sources if source.holds_counts()]
    training = settings
    if saved and settings.dictionary_for is None:
        from tokcli.jobs.train.saved_counts import with_saved_options

        training = with_saved_options(training, saved[0])
    bases = _bases(settings, training)
    template = None if settings.chat_template is None else _chat_template(settings.chat_template, target)
    job = new_job(
        training,
        **bases,
        max_words=settings.max_words,
        jobs=settings.jobs,
        progress=progress,
        seed=settings.seed,
        chat_template=template,
    )
    options = options_of(settings, job.default_unit if settings.separator is None else "line")
    weighted = weighted_sources(settings, _with_unit(settings, sources, job.default_unit))
    if isinstance(job, TrainJob) and job.learns_superwords and (settings.ray is not None or settings.save_counts):
        raise UsageError(
            "superwords need a sample of the text on this machine; "
            "leave out --ray and --save-counts, or give --superwords 0"
        )
    if isinstance(job, TrainJob) and not settings.save_counts:
        job.check_languages(bool(settings.parity))
    size = 0 if settings.save_counts else job.target_size(settings.vocab_size, settings.add)
    job.check_errors_policy(options.errors)
    if settings.save_counts:
        check_writable(target)
    else:
        check_target(Edits(chat_template=template).apply(job.pipeline), target, training.roles, is_new=True)
    if saved and isinstance(job, TrainJob):
        from tokcli.jobs.train.saved_counts import SavedCounts

        together = SavedCounts(job.counts)
        together.admit(saved)
        together.require_whole()
    record = None
    if names_directory(target):
        from tokcli.jobs.train.record import TrainingRecord

        choices = {"max_words": settings.max_words, "seed": settings.seed or None, "slice": settings.slice}
        record = TrainingRecord(training, bases, **choices)
    totals = count_corpus(settings, job, weighted, options, record, progress)
    job.counts.warn_of_losses(totals)
    summary = TrainSummary(bytes=job.counts.bytes_read, files=["<stdout>" if target == STDOUT else target])
    summary.sources = sources_summary(paths_in(settings.inputs), totals, has_tokens=not isinstance(job, TrainJob))
    if isinstance(job, TrainJob):
        summary.distinct_words = job.counts.distinct_words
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
    if isinstance(job, TrainJob):
        _describe(summary, job, result)
    if measures:
        _measure(summary, job, result)
    summary.files += _save(settings, result, target, record.frozen(size) if record else None)
    return summary


def _with_unit(settings: TrainSettings, sources: list[Source], unit: str) -> list[Source]:
    """Give the recipe's unit to the sources that have options of their own, unless a unit was chosen for them."""
    tables = tables_in(settings.inputs)
    own = {source.options: tables[source.input].get("unit", settings.unit) for source in sources if source.options}
    new = {old: replace(old, unit=unit) for old, chosen in own.items() if not (chosen or old.separator)}
    return [source._replace(options=new[source.options]) if source.options in new else source for source in sources]


def _bases(settings: TrainSettings, options: TrainingOptions) -> dict[str, Pipeline | None]:
    """Load the tokenizers that training starts from, by their flags."""
    names = {"like": settings.like, "extend": settings.extend, "prune": settings.prune}
    bases = {flag: None if name is None else load_tokenizer(name) for flag, name in names.items()}
    name = settings.dictionary_for
    return bases | {"dictionary_for": None if name is None else load_tokenizer(name, options.lang)}


def _chat_template(path: StrPath, target: str) -> str:
    if not (names_directory(target) or target.lower().endswith(".gguf")):
        raise UsageError(f"{target} has no place for a chat template; write a directory, with -o DIR/")
    return chat_template_in(path)


def _describe(summary: TrainSummary, job: TrainJob, result: Result) -> None:
    summary.superwords, summary.sampled_bytes = result.superwords, job.counts.sampled_bytes
    if result.new_to_old:
        learned = [id_ for id_ in result.new_to_old if id_ not in result.pipeline.added]
        summary.new_ascii_tokens = sum(text.isascii() for text in result.pipeline.token_bytes(learned).values())
    if job.base and result.old_to_new:
        ids = {role: id_ for role in ROLES if (id_ := job.base.role_id(role)) is not None}
        summary.moved_roles = {role: (id_, new) for role, id_ in ids.items() if (new := result.old_to_new[id_]) != id_}


def _measure(summary: TrainSummary, job: "TrainJob | DictionaryJob", result: Result) -> None:
    if not isinstance(job, TrainJob):
        summary.unknown_share = job.unknown_share(result.pipeline)
        return
    counts = job.counts
    if summary.sampled_bytes:
        summary.bytes_per_token = counts.weighted_sample_bytes / result.tokens if result.tokens else None
        return
    is_known = result.tokens and (result.pipeline.model.unk_id is None or result.superwords is not None)
    tokens, unknown = (result.tokens or 0, 0) if is_known else job.tokens_with(result.pipeline)
    summary.tokens, summary.unknown_share = tokens // counts.scale, unknown / max(tokens, 1)
    if tokens and not counts.dropped_words:
        summary.bytes_per_token = counts.weighted_bytes / tokens
    if job.base and not has_superwords(job.base):  # The counted words do not show what superwords save.
        summary.tokens_before = job.tokens_with(job.base)[0] // counts.scale


def _save(settings: TrainSettings, result: Result, target: str, record: Json | None) -> list[str]:
    """Save the tokenizer, and return the paths of the files beside it."""
    maps = {}
    if settings.extend:
        maps[id_map_path(target)] = id_map_json("new_to_old", result.new_to_old)
    elif settings.prune:
        maps[id_map_path(target)] = id_map_json("old_to_new", result.old_to_new)
    old = _old_file(result.pipeline, target) if settings.output is None else {}
    save(result.pipeline, target, maps | old, record)
    return list(maps)


def _old_file(pipeline: Pipeline, target: str) -> dict[str, bytes]:
    """Only -o asks for a tokenizer to be replaced. Return the one that is in the way, under a name with its hash."""
    if not files.is_file(target):
        return {}
    with reporting_failure(target), files.open_binary(target) as stream:
        content = stream.read()
    if content == tokenizer_json(pipeline):
        return {}
    import hashlib

    name = f"tokenizer.{hashlib.sha256(content).hexdigest()[:12]}.json"
    note(f"The earlier {target} is kept as {name}")
    return {name: content}


def _target(settings: TrainSettings, sources: list[Source]) -> str:
    bases = [tokenizer_name(name) for name in (settings.like, settings.extend, settings.prune) if name is not None]
    if (counts := optional_path(settings.save_counts)) is not None:
        if not counts or (counts == "-" and os.isatty(1)):
            raise UsageError("counts are binary; give --save-counts a file")
        require_file_name(counts)
        protect_inputs([counts], sources, [*tokenizer_files(*bases), settings.config])
        return counts
    if settings.output is None and files.exists(DEFAULT_TOKENIZER) and any(map(files.exists, _MODEL_FILES)):
        raise OutputError("./tokenizer.json belongs to the model in this directory; name the output with -o")
    if settings.output == "-" and (settings.extend or settings.prune):
        raise UsageError("--extend and --prune write an id map beside the tokenizer; give -o a file")
    target = optional_path(settings.output) or DEFAULT_TOKENIZER
    # Only -o can ask for the tokenizer that this one is made from to be replaced. A dictionary needs its own.
    kept = [*(() if settings.output else bases), *tokenizer_files(settings.dictionary_for), settings.config]
    kept += [*parallel_texts(settings.parity).values(), optional_path(settings.chat_template)]
    protect_inputs([target], sources, kept)
    return target
