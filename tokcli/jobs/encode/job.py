"""The encode job: from its settings to its summary."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from tokcli.corpus.options import ReadOptions
from tokcli.corpus.sources import Source
from tokcli.corpus.totals import Totals
from tokcli.dataset.formats import BINARY_FORMATS, FLAT_FORMATS, check_suffix, column_names, width_for
from tokcli.errors import UsageError, note
from tokcli.execution.cpus import worker_count
from tokcli.jobs.encode.amounts import check_portions, check_shuffle, check_split, is_one_document, outsized
from tokcli.jobs.encode.block_sizes import allowed_sizes, best_size
from tokcli.jobs.encode.corpus import CorpusEncoder
from tokcli.jobs.encode.settings import EncodeSettings
from tokcli.jobs.encode.summary import EncodeSummary, Reporter
from tokcli.jobs.encode.task import column_task
from tokcli.jobs.inputs import open_inputs, portions_of, tables_in
from tokcli.jobs.running import plain_output, protect_inputs, run_job
from tokcli.jobs.settings import (
    argument_bytes,
    check_division,
    listed,
    paths_in,
    tokenizer_files,
    tokenizer_name,
)
from tokcli.mixing.mixture import MOST_SOURCES, Mixture
from tokcli.pipeline.pipeline import Pipeline
from tokcli.progress import Progress, no_progress
from tokcli.storage.background import Background
from tokcli.tasks.columns import REVISION, ColumnTask
from tokcli.tasks.formatting import FormattingTask
from tokcli.tasks.special_text import check_inputs, with_marks

if TYPE_CHECKING:
    from tokcli.corpus.slices import Slice
    from tokcli.dataset.target import Target


def encode(settings: EncodeSettings, progress: Progress = no_progress) -> EncodeSummary:
    return run_job(settings, partial(_encode, settings, progress))


def _encode(settings: EncodeSettings, progress: Progress) -> EncodeSummary:
    format_ = settings.checked_format()
    options = _read_options(settings, format_)
    if not (settings.count or settings.writes_to_stream):
        check_suffix(settings.output_path or "", format_)
    sources, slice_, mixture = _sources(settings, format_), None, None
    names = [source.name for source in sources] if settings.per_file else paths_in(settings.inputs) or ["<text>"]
    if settings.is_mixed:
        sources, mixture = _mixture(settings, sources, options)
        names = [portion.name for portion in mixture.portions]
    own_options = _own_options(sources)
    if format_ == "parquet":
        from tokcli.corpus.formats import require_pyarrow

        require_pyarrow(settings.output_path or "", "writing")
    readings = {options, *filter(None, map(attrgetter("options"), sources))}
    columns = column_task(settings, format_, {reading.template for reading in readings if reading.template})
    if columns.marked:
        marked = {reading: with_marks(reading, columns.marked) for reading in readings}
        options, sources = (
            marked[options],
            [one._replace(options=one.options and marked[one.options]) for one in sources],
        )
    doubtful = _doubtful_tokens(settings, format_, columns)
    check_inputs(sources, options, doubtful)
    all_sources = sources
    if settings.slice is not None:
        from tokcli.corpus.slices import Slice, slice_of

        slice_ = Slice.parse(settings.slice)
        sources = slice_of(sources, options, slice_, are_pairs=bool(settings.target))
    width = width_for(settings.dtype, columns.pipeline.vocab_size, format_) if format_ in BINARY_FORMATS else 0
    if settings.dtype and not width:
        raise UsageError("--dtype is for binary output; add --format bin, or write to a .bin file")
    written = None if settings.count else format_, width, options.keep, settings.pack and int(settings.pack)
    task = FormattingTask(columns, *written, measures_text=bool(mixture and mixture.has_quotas))
    workers = worker_count(settings.jobs) if settings.ray is None else settings.jobs or 1
    size = best_size(allowed_sizes(task, settings), sources, workers)
    reading = options.in_blocks_of(size), _texts(settings), bool(settings.target)
    is_live = format_ == "jsonl" and settings.writes_to_stream
    encoder = CorpusEncoder(task, *reading, workers, mixture, own_options, doubtful, is_live)
    has_whole_files = (settings.val_fraction or mixture) and any(is_one_document(one, options) for one in sources)
    separator = _separator(settings, format_, columns)
    reporter = Reporter(settings, format_, width, separator, names, mixture, bool(has_whole_files))
    if not settings.has_manifest(format_):
        return _write_stream(settings, encoder, sources, reporter, progress)
    from tokcli.dataset.writing.inputs import check_resumed
    from tokcli.jobs.encode.nanotron import save_copy

    target = _target(settings, format_, width, columns.pipeline, column_names(encoder.described()))
    if settings.resume:
        check_resumed(target.manifest_path, all_sources)
    if settings.ray is None:
        summary = _write_dataset(settings, encoder, sources, slice_, target, reporter, progress)
    else:
        from tokcli.jobs.encode.cluster import write_on_cluster

        summary = write_on_cluster(settings.ray, encoder, sources, target, reporter, progress, resumes=settings.resume)
    save_copy(columns.pipeline, target.tokenizer_name)
    return summary


def _read_options(settings: EncodeSettings, format_: str) -> ReadOptions:
    is_text = not (settings.has_pairs or settings.is_chat)
    is_by_file = settings.count or settings.chunk or format_ in FLAT_FORMATS or settings.joins_documents(format_)
    names_field = settings.field is not None or settings.template is not None
    target_field = None if settings.target_field is None else str(settings.target_field)
    is_dataset = settings.makes_training_data(format_) or settings.has_manifest(format_)
    options = settings.read_options("file" if is_by_file and is_text else "line", for_training=is_dataset)
    return replace(
        options,
        target_field=target_field,
        whole_records=bool(settings.is_chat),
        keep=tuple(dict.fromkeys(map(str, listed(settings.keep)))),
        records_as_text=bool(settings.per_file) and is_text and not names_field,
    )


def _sources(settings: EncodeSettings, format_: str) -> list[Source]:
    if settings.target:
        from tokcli.corpus.pairs import open_pairs

        sides = paths_in(settings.inputs), paths_in(settings.target)
        sources = open_pairs(*sides, listed(settings.glob), _read_options(settings, format_))
    else:
        sources = open_inputs(settings, settings.inputs, partial(_read_options, format_=format_))
    tokenizers = tokenizer_files(tokenizer_name(settings.tokenizer), settings.target_tokenizer)
    dictionaries = (tokenizer_name(one) for one in (settings.dictionary, settings.target_dictionary) if one)
    others = [*tokenizers, *dictionaries, settings.vocab, settings.chat_template, settings.tools, settings.config]
    protect_inputs([settings.output_path], sources, others)
    check_division(settings.slice, settings.ray, sources)
    if settings.val_fraction and not settings.target:
        from tokcli.corpus.repeats import refuse_repeats

        refuse_repeats(sources)
        check_split(sources, _read_options(settings, format_), float(settings.val_fraction), int(settings.seed))
    if settings.per_file:  # The totals are kept for each input, so each file becomes one.
        return [source._replace(input=number) for number, source in enumerate(sources)]
    return sources


def _mixture(settings: EncodeSettings, sources: list[Source], options: ReadOptions) -> tuple[list[Source], Mixture]:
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
    if mixture.is_head and settings.ray is not None:
        raise UsageError(
            "--max-tokens alone takes the first tokens, which needs no cluster; add --shuffle for a sample"
        )
    if settings.shuffle and settings.unit is None:
        tables = tables_in(settings.inputs)
        check_shuffle([one for one in outsized(sources[:count], options) if "unit" not in tables[one.input]])
    if not settings.target:
        check_portions(numbered, options, mixture)
    return numbered + sources[count:], mixture


def _own_options(sources: Sequence[Source]) -> list[dict[str, Any]]:
    """Describe the input flags that sources have of their own, with the first file that each holds for."""
    runs = ((next(run)[0], own) for own, run in groupby(enumerate(sources), lambda pair: pair[1].options))
    described = [{"first_input": first} | (own.described() if own else {}) for first, own in runs]
    described = [{name: value for name, value in one.items() if name != "block_size"} for one in described]
    return described if any(source.options for source in sources) else []


def _doubtful_tokens(settings: EncodeSettings, format_: str, columns: ColumnTask) -> frozenset[str]:
    if settings.is_chat or settings.literal_special or not settings.makes_training_data(format_):
        return frozenset()
    return columns.text_only_tokens


def _separator(settings: EncodeSettings, format_: str, columns: ColumnTask) -> tuple[str, str] | None:
    """Return the token that parts joined documents, and where it stands."""
    head, tail = columns.template.head, columns.template.tail
    if not (settings.joins_documents(format_) and (head or tail)):
        return None
    place, id_ = ("ends in", tail[-1]) if tail and not (head and format_ == "llmc") else ("starts with", head[0])
    added = columns.pipeline.added.get(id_)
    return added.content if added else columns.pipeline.tokens.get(id_, str(id_)), place


def _texts(settings: EncodeSettings) -> list[bytes]:
    texts = list(map(argument_bytes, listed(settings.text)))
    if not settings.is_chat:
        return texts
    from tokcli.tasks.chat import conversation_json

    return list(map(conversation_json, texts))


def _target(
    settings: EncodeSettings, format_: str, width: int, pipeline: Pipeline, columns: tuple[str, ...]
) -> "Target":
    from tokcli.dataset.target import Target
    from tokcli.jobs.encode.nanotron import loadable_name

    assert settings.output_path
    layout = (
        settings.shard_tokens and int(settings.shard_tokens),
        float(settings.val_fraction or 0) or None,
        int(settings.seed),
    )
    choices = columns, settings.checksum or "sha256", not settings.no_sync
    name = (
        loadable_name(tokenizer_name(settings.tokenizer), pipeline, settings.output_path) if format_ == "ds" else None
    )
    return Target(settings.output_path, format_, width, *layout, *choices, tokenizer_name=name)


def _write_stream(
    settings: EncodeSettings, encoder: CorpusEncoder, sources: list[Source], reporter: Reporter, progress: Progress
) -> EncodeSummary:
    def count() -> Totals:
        if settings.ray is None:
            return encoder.stream(sources, len, progress)
        from tokcli.jobs.encode.cluster import count_on_cluster

        return count_on_cluster(settings.ray, encoder, sources, progress)

    if not settings.output_path:
        return reporter.report(count())
    background = Background(encoder.workers)
    with background, plain_output(settings.output_path, background, syncs=not settings.no_sync) as writer:
        if settings.count:
            totals = count()
            writer.write(reporter.counts(totals))
        else:
            if reporter.format in ("npy", "llmc", "parquet"):
                from tokcli.dataset.writing.containers import in_container

                columns = column_names(encoder.described())
                writer = in_container(writer, reporter.format, reporter.width, columns, background)
            directory = None if settings.writes_to_stream else os.path.dirname(settings.output_path)
            totals = encoder.stream(sources, writer.write, progress, directory=directory)
        writer.flush()
        return reporter.report(totals)


def _write_dataset(
    settings: EncodeSettings,
    encoder: CorpusEncoder,
    sources: list[Source],
    slice_: "Slice | None",
    target: "Target",
    reporter: Reporter,
    progress: Progress,
) -> EncodeSummary:
    from tokcli.dataset.writing.inputs import Inputs
    from tokcli.dataset.writing.transaction import transaction
    from tokcli.dataset.writing.writer import DatasetWriter
    from tokcli.formats.fingerprint import fingerprint

    described = encoder.described() | ({} if slice_ is None else {"slice": settings.slice})
    is_partial = bool(encoder.mixture and encoder.mixture.is_head)
    inputs = Inputs(sources, are_pairs=encoder.has_two_files, is_partial=is_partial)
    tokenizer = fingerprint(encoder.task.columns.pipeline)
    with transaction(target, sources, slice_) as opened:
        writer = DatasetWriter(opened, target, inputs, tokenizer, described)
        if settings.resume and (current := writer.find_current()):
            return reporter.up_to_date(target, current)
        if settings.resume and opened.earlier and opened.earlier.settings.get("revision", 0) < REVISION:
            note("The dataset was made under an earlier release's rules, so it was encoded again")
        if settings.resume and (size := writer.noted_block_size(allowed_sizes(encoder.task, settings))):
            encoder = encoder._replace(options=encoder.options.in_blocks_of(size))
        manifest = encoder.write_shards(writer, resumes=settings.resume, progress=progress)
        return reporter.commit(opened, target, manifest, writer.totals, writer.kept_shards)
