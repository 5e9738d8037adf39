"""The train job: from its settings to its summary."""

import hashlib
import os
from functools import partial

from tokcli.corpus.sources import Source
from tokcli.errors import InputError, OutputError, UsageError, note
from tokcli.formats.hf.tokenizer_json import tokenizer_json
from tokcli.formats.id_map import id_map_path
from tokcli.formats.saving import check_target, save
from tokcli.jobs.inputs import open_inputs
from tokcli.jobs.running import protect_inputs, run_job, sources_summary
from tokcli.jobs.settings import (
    DEFAULT_TOKENIZER,
    check_division,
    optional_path,
    paths_in,
    tokenizer_files,
    tokenizer_name,
)
from tokcli.jobs.train.corpus import count_corpus, parallel_texts, weighted_sources, with_unit
from tokcli.jobs.train.saved_counts import with_saved_options, write_counts
from tokcli.jobs.train.settings import TrainSettings
from tokcli.jobs.train.training import TrainSummary
from tokcli.jobs.train.vocabulary import new_training
from tokcli.pipeline.pipeline import Pipeline
from tokcli.progress import Progress, no_progress
from tokcli.storage import files
from tokcli.storage.local import reporting_failure
from tokcli.storage.output import STDOUT, check_writable, names_directory, require_file_name
from tokcli.training.adapt.edits import Edits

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
        settings = with_saved_options(settings, sources)
    training = new_training(settings, progress, hashes_files=names_directory(target))
    options = options_of(settings, training.default_unit if settings.separator is None else "line")
    weighted = weighted_sources(settings, with_unit(settings, sources, training.default_unit))
    if settings.ray is not None or settings.save_counts:
        training.portable_counts()  # It refuses before the work, and not after.
    training.check_errors_policy(options.errors)
    if settings.save_counts:
        check_writable(target)
    else:
        training.check_languages(bool(settings.parity))
        size = training.target_size(settings.vocab_size, settings.add)
        skeleton = Edits(chat_template=training.chat_template).apply(training.pipeline)
        check_target(skeleton, target, settings.roles, is_new=True)
    training.admit(sources)
    training.require_whole()
    totals = count_corpus(settings, training, weighted, options)
    summary = TrainSummary(bytes=training.counts.bytes_read, files=["<stdout>" if target == STDOUT else target])
    summary.sources = sources_summary(paths_in(settings.inputs), totals, has_tokens=settings.dictionary_for is not None)
    if settings.save_counts:
        summary.distinct_words = training.portable_counts().distinct_words
        write_counts(target, training.portable_counts(), settings, sources)
        return summary
    if training.counts.is_empty:
        names = sources[0].name + (" and the other inputs" if len(sources) > 1 else "")
        raise InputError(f"{names}: there is no text to train on; give a corpus that is not empty")
    result = training.train(size)
    summary.vocab_size = result.pipeline.vocab_size
    training.describe(summary, result)
    if measures:
        training.measure(summary, result)
    maps = {id_map_path(target): result.id_map} if result.id_map else {}
    old = _old_file(result.pipeline, target) if settings.output is None else {}
    record = training.record.frozen(size, settings.slice) if names_directory(target) else None
    save(result.pipeline, target, maps | old, record)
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
    if settings.chat_template is not None and not (names_directory(target) or target.lower().endswith(".gguf")):
        raise UsageError(f"{target} has no place for a chat template; write a directory, with -o DIR/")
    return target
