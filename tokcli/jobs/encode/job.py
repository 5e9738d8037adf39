"""The encode job: from its settings to its summary.

nanotron gives the tokenizer's name in a .ds.metadata file to AutoTokenizer. That takes a Hub name with no revision, or
a directory. No output may hold an absolute path, so a directory is named from the working directory, as nanotron's own
config would name it.
"""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from tokcli.core.background import Background
from tokcli.core.errors import UsageError, flag, note, stop
from tokcli.core.progress import Progress, no_progress
from tokcli.corpus.dataset_folders import refuse_repeats
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.sources import Source
from tokcli.dataset.formats.base import in_order
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.execution.threads import worker_count
from tokcli.formats.fingerprint import fingerprint
from tokcli.jobs.encode.plan import Plan, Reading
from tokcli.jobs.encode.planner import Planner
from tokcli.jobs.encode.settings import EncodeSettings
from tokcli.jobs.encode.summary import (
    EncodeSummary,
    Reporter,
    check_portions,
    check_shuffle,
    check_split,
    is_one_document,
    note_held_out,
    outsized,
)
from tokcli.jobs.inputs import open_inputs, portions_of, tables_in
from tokcli.jobs.running import plain_output, protect_inputs, run_job
from tokcli.jobs.settings import (
    DEFAULT_TOKENIZER,
    argument_bytes,
    check_division,
    listed,
    paths_in,
    tokenizer_files,
    tokenizer_name,
)
from tokcli.rows.mixing.mixture import MOST_SOURCES, Mixture
from tokcli.rows.special_text import check_inputs, with_marks
from tokcli.rows.table import TRAIN, VAL, Table
from tokcli.rows.tasks import REVISION
from tokcli.storage import files
from tokcli.storage.output import names_directory
from tokcli.storage.urls import is_url

if TYPE_CHECKING:
    from tokcli.corpus.slices import Slice
    from tokcli.dataset.target import Target
    from tokcli.jobs.encode.stored import From

_COPY = ".tokenizer-"


def loadable_name(name: str | None, pipeline: Pipeline, output: str) -> str:
    """Return the tokenizer's own name if that will load, and else the place for a copy beside the shards."""
    if name and not (is_url(name) or pipeline.base):
        directory = os.path.dirname(name) if os.path.basename(name) == DEFAULT_TOKENIZER else name
        if files.is_file(os.path.join(directory, DEFAULT_TOKENIZER)) and not re.search(r"[|\n]", directory):
            return os.path.relpath(directory or ".") if os.path.isabs(directory) else directory or "."
        if not files.exists(name) and (on_hub := re.fullmatch(r"([\w.-]+/[\w.-]+)(?:@main)?", name)):
            return on_hub[1]
    if is_url(output) or pipeline.base or re.search(r"[|\n]", output):
        problem = "nanotron needs a Hub name or a directory for the tokenizer"
        stop(f"{problem}; make one with tokcli convert, and give that to {flag('-t')}", UsageError)
        return "unknown"
    beside = output if names_directory(output) else os.path.dirname(output)
    return os.path.relpath(os.path.join(beside, _COPY + fingerprint(pipeline)["sha256"][:12]))


def save_copy(pipeline: Pipeline, name: str | None) -> None:
    """The slices of a job array share one copy, so the first to end writes it."""
    if name and os.path.basename(name).startswith(_COPY) and not files.exists(os.path.join(name, DEFAULT_TOKENIZER)):
        from tokcli.formats.saving import save

        save(pipeline, os.path.join(name, ""))


def encode(settings: EncodeSettings, progress: Progress = no_progress) -> EncodeSummary:
    return run_job(settings, partial(_encode, settings, progress))


def _encode(settings: EncodeSettings, progress: Progress) -> EncodeSummary:
    settings, stored = _with_stored(settings)
    planner = Planner(settings)
    options = planner.read_options(settings)
    sources, slice_, mixture = _sources(planner, options, stored), None, None
    names = [source.name for source in sources] if settings.per_file else paths_in(settings.inputs) or ["<text>"]
    if settings.is_mixed:
        sources, mixture = _mixture(settings, sources, options)
        names = [portion.name for portion in mixture.portions]
    own_options, readings = _own_options(sources), {options, *filter(None, map(attrgetter("options"), sources))}
    encoder = planner.encoder({reading.template for reading in readings if reading.template}, _root(settings))
    if encoder.marked:
        marked = {reading: with_marks(reading, encoder.marked) for reading in readings}
        options = marked[options]
        sources = [one._replace(options=one.options and marked[one.options]) for one in sources]
    is_live, doubtful = planner.format.is_text and settings.writes_to_stream, planner.doubtful_tokens(encoder)
    reading = Reading(options, _texts(settings), bool(settings.target), own_options, doubtful, is_live)
    workers = worker_count(settings.jobs) if settings.ray is None else settings.jobs or 1
    stages = [*filter(None, [stored]), *planner.stages(encoder, options, mixture)]
    plan = Plan(reading._replace(stored=stored.places) if stored else reading, encoder, stages, workers)
    if settings.count and settings.ray is not None and (mixture or plan.hold_out):
        raise UsageError(f"a mixture or a split is counted on one machine; leave out {flag('--ray')}")
    check_inputs(all_sources := sources, options, doubtful)
    if settings.slice is not None:
        from tokcli.corpus.slices import Slice, slice_of

        slice_ = Slice.parse(settings.slice)
        sources = slice_of(sources, options, slice_, are_pairs=bool(settings.target))
    sizes = plan.block_sizes(may_grow=settings.ray is None)  # Ray puts many tasks on one machine.
    plan = plan.in_blocks_of(plan.best_block_size(sizes, sources))
    has_whole_files = (settings.val_fraction or mixture) and any(is_one_document(one, options) for one in sources)
    reporter = Reporter(settings, plan, planner.separator(encoder), names, bool(has_whole_files))
    if not planner.has_manifest:
        return _write_stream(settings, plan, sources, reporter, progress)
    from tokcli.dataset.journal import check_resumed

    target, plan = _target(settings, plan), replace(plan, first_input=0)
    if settings.resume:
        check_resumed(target.manifest_path, all_sources)
    if settings.ray is None:
        summary = _write_dataset(settings, plan, sources, slice_, stored, target, reporter, progress)
    else:
        from tokcli.jobs.encode.cluster import write_on_cluster

        summary = write_on_cluster(settings.ray, plan, sources, target, reporter, progress, resumes=settings.resume)
    save_copy(encoder.pipeline, target.contents.tokenizer_name)
    return summary


def _with_stored(settings: EncodeSettings) -> "tuple[EncodeSettings, From | None]":
    """Let the dataset that is added to, or encoded again, say what the command leaves open."""
    if not (settings.append or settings.from_tokenizer):
        return settings, None
    from tokcli.jobs.encode.stored import From, as_appended

    if settings.append:
        return as_appended(settings), None
    stored = From.opened(settings)
    return replace(settings, val_fraction=stored.val_fraction), stored


def _sources(planner: Planner, options: ReadOptions, stored: "From | None") -> list[Source]:
    settings = planner.settings
    if stored:
        protect_inputs([settings.output_path], [file.source for file in stored.dataset.files])
        return []
    if settings.target:
        from tokcli.corpus.pairs import open_pairs

        sources = open_pairs(paths_in(settings.inputs), paths_in(settings.target), listed(settings.glob), options)
    else:
        sources = open_inputs(settings, settings.inputs, planner.read_options)
    tokenizers = tokenizer_files(tokenizer_name(settings.tokenizer), settings.target_tokenizer)
    dictionaries = (tokenizer_name(one) for one in (settings.dictionary, settings.target_dictionary) if one)
    others = [*tokenizers, *dictionaries, settings.vocab, settings.chat_template, settings.tools, settings.config]
    protect_inputs([settings.output_path], sources, others)
    check_division(settings.slice, settings.ray, sources)
    if settings.val_fraction and not settings.target:
        refuse_repeats(sources)
    if settings.val_fraction and not (settings.target or settings.append):
        check_split(sources, options, float(settings.val_fraction), int(settings.seed))
    if settings.per_file:  # The totals are kept for each input, so each file becomes one.
        return [source._replace(input=number) for number, source in enumerate(sources)]
    return sources


def _mixture(settings: EncodeSettings, sources: list[Source], options: ReadOptions) -> tuple[list[Source], Mixture]:
    if settings.per_file:
        raise UsageError(f"{flag('--per-file', True)} counts each file once; leave it out, or the flags that mix")
    if settings.slice is not None and (settings.has_budget or settings.max_tokens):
        raise UsageError(
            f"{flag('--budget')} and {flag('--max-tokens')} are for the whole input, and a slice sees a part; use "
            f"{flag('--ray')}, or {flag('--weight')}"
        )
    count = len(sources) // 2 if settings.target else len(sources)
    numbered, portions = portions_of(settings.inputs, sources[:count], settings.weight, settings.budget)
    if len(portions) > MOST_SOURCES:
        raise UsageError(f"a mixture takes at most {MOST_SOURCES:,} sources; give their directories a weight instead")
    for portion in portions:
        if portion.weight is not None and portion.budget:
            raise UsageError(
                f"{portion.name} has a weight and a budget, which both say how much of it to take; give one"
            )
    choices = bool(settings.shuffle), settings.max_tokens and int(settings.max_tokens), int(settings.seed)
    mixture = Mixture(tuple(portions), *choices, float(settings.val_fraction or 0) or None)
    mixture.check_shares()
    if mixture.is_head and settings.ray is not None:
        raise UsageError(
            f"{flag('--max-tokens')} alone takes the first tokens, which needs no cluster; add "
            f"{flag('--shuffle', True)} for a sample"
        )
    if settings.shuffle and settings.unit is None:
        tables = tables_in(settings.inputs)
        check_shuffle([one for one in outsized(sources[:count], options) if "unit" not in tables[one.input]])
    if not settings.target:
        check_portions(numbered, options, mixture)
    return numbered + sources[count:], mixture


def _root(settings: EncodeSettings) -> str:
    """No output may hold an absolute path, so such inputs are named from the directory above them all."""
    paths = [os.path.dirname(path.rstrip(os.sep)) for path in paths_in(settings.inputs) if os.path.isabs(path)]
    return os.path.join(os.path.commonpath(paths), "") if paths and settings.chunk else ""


def _own_options(sources: Sequence[Source]) -> list[dict[str, Any]]:
    """Describe the input flags that sources have of their own, with the first file that each holds for."""
    if not any(map(attrgetter("options"), sources)):
        return []
    runs = ((next(run)[0], own) for own, run in groupby(enumerate(sources), lambda pair: pair[1].options))
    described = [{"first_input": first} | (own.described() if own else {}) for first, own in runs]
    return [{name: value for name, value in one.items() if name != "block_size"} for one in described]


def _texts(settings: EncodeSettings) -> list[bytes]:
    texts = list(map(argument_bytes, listed(settings.text)))
    if not settings.is_chat:
        return texts
    from tokcli.rows.chat.task import conversation_json

    return list(map(conversation_json, texts))


def _target(settings: EncodeSettings, plan: Plan) -> "Target":
    from tokcli.dataset.target import Target

    path, format_, contents = settings.output_path, plan.sink.format, plan.contents
    assert path and format_
    if format_.names_tokenizer:
        name = loadable_name(tokenizer_name(settings.tokenizer), plan.encoder.pipeline, path)
        contents = contents._replace(tokenizer_name=name)
    shard_tokens, val_fraction = settings.shard_tokens and int(settings.shard_tokens), float(settings.val_fraction or 0)
    choices = int(settings.seed), settings.checksum or "xxh3", not settings.no_sync
    return Target(path, format_, contents, shard_tokens, val_fraction or None, *choices)


def _write_stream(
    settings: EncodeSettings, plan: Plan, sources: list[Source], reporter: Reporter, progress: Progress
) -> EncodeSummary:
    if not settings.output_path:
        return _count(settings, plan, sources, reporter, progress, len)
    background = Background(plan.workers)
    with background, plain_output(settings.output_path, background, syncs=not settings.no_sync) as out:
        if not (format_ := plan.sink.format):
            summary = _count(settings, plan, sources, reporter, progress, out.write)
            out.flush()
            return summary
        writer = in_order(format_, out, plan.contents, (), background)
        directory = None if settings.writes_to_stream else os.path.dirname(settings.output_path)
        totals = plan.stream(sources, writer.write, progress, directory=directory)
        writer.flush()
        return reporter.report(totals)


def _count(
    settings: EncodeSettings,
    plan: Plan,
    sources: list[Source],
    reporter: Reporter,
    progress: Progress,
    write: Callable[[bytes], object],
) -> EncodeSummary:
    splits = {split: {"documents": 0, "tokens": 0} for split in (TRAIN, VAL)}

    def tally(table: Table) -> None:
        splits[table.split]["documents"] += table.size - table.continues
        splits[table.split]["tokens"] += table.tokens

    if settings.ray is None:
        totals = plan.stream(sources, tally, progress)
    else:
        from tokcli.jobs.encode.cluster import count_on_cluster

        totals = count_on_cluster(settings.ray, plan, sources, progress)
    write(reporter.counts(totals))
    summary = reporter.report(totals)
    if settings.val_fraction:
        summary.splits = splits
        note_held_out(splits[VAL], "document" if totals.rows == totals.documents else "row")
    return summary


def _write_dataset(
    settings: EncodeSettings,
    plan: Plan,
    sources: list[Source],
    slice_: "Slice | None",
    stored: "From | None",
    target: "Target",
    reporter: Reporter,
    progress: Progress,
) -> EncodeSummary:
    from tokcli.corpus.checksums import InputChecksums
    from tokcli.dataset.transaction import transaction
    from tokcli.dataset.writer import DatasetWriter

    described = plan.described() | ({} if slice_ is None else {"slice": settings.slice})
    is_partial = bool(plan.mixture and plan.mixture.is_head)
    inputs = InputChecksums(sources, are_pairs=plan.reading.has_two_files, is_partial=is_partial)
    with transaction(target, [file.source for file in stored.dataset.files] if stored else sources, slice_) as opened:
        writer = DatasetWriter(opened, target, inputs, plan.tokenizer, described)
        if settings.append:
            from tokcli.jobs.encode.stored import Addition

            return reporter.commit(opened, target, Addition(writer, plan, sources).write(progress), writer.totals, 0)
        if settings.resume and (current := writer.find_current()):
            return reporter.up_to_date(target, current)
        if settings.resume and opened.earlier and opened.earlier.settings.get("revision", 0) < REVISION:
            note("The dataset was made under an earlier release's rules, so it was encoded again")
        if settings.resume and (size := writer.noted_block_size(plan.block_sizes(may_grow=True))):
            plan = plan.in_blocks_of(size)
        manifest = plan.write_shards(writer, resumes=settings.resume, progress=progress)
        manifest = manifest._replace(inputs=stored.dataset.inputs) if stored else manifest
        return reporter.commit(opened, target, manifest, writer.totals, writer.kept_shards)
