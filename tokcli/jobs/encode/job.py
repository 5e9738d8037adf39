"""The encode job: from its settings to its summary."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any

from tokcli.corpus.options import ReadOptions
from tokcli.corpus.sources import Source
from tokcli.corpus.totals import Totals
from tokcli.dataset.formats import BINARY_FORMATS, FLAT_FORMATS, column_names, warn_of_suffix, width_for
from tokcli.errors import UsageError, warn
from tokcli.execution.cpus import worker_count
from tokcli.jobs.encode.block_sizes import allowed_sizes, best_size
from tokcli.jobs.encode.corpus import CorpusEncoder
from tokcli.jobs.encode.settings import EncodeSettings
from tokcli.jobs.encode.summary import EncodeSummary, Reporter
from tokcli.jobs.encode.task import column_task
from tokcli.jobs.inputs import open_inputs, portions_of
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
from tokcli.mixing.mixture import MOST_SOURCES, Mixture
from tokcli.progress import Progress, no_progress
from tokcli.storage.background import Background
from tokcli.storage.urls import shown
from tokcli.tasks.formatting import FormattingTask

if TYPE_CHECKING:
    from tokcli.corpus.slices import Slice
    from tokcli.dataset.target import Target


def encode(settings: EncodeSettings, progress: Progress = no_progress) -> EncodeSummary:
    return run_job(settings, partial(_encode, settings, progress))


def _encode(settings: EncodeSettings, progress: Progress) -> EncodeSummary:
    format_ = settings.checked_format()
    options = _read_options(settings, format_)
    sources, slice_, mixture = _sources(settings, format_), None, None
    names = [source.name for source in sources] if settings.per_file else paths_in(settings.inputs) or ["<text>"]
    if settings.is_mixed:
        sources, mixture = _mixture(settings, sources)
        names = [portion.name for portion in mixture.portions]
    own_options = _own_options(sources)
    if settings.slice is not None:
        from tokcli.corpus.slices import Slice, slice_of

        slice_ = Slice.parse(settings.slice)
        sources = slice_of(sources, options, slice_, are_pairs=bool(settings.target))
    if not (settings.count or settings.writes_to_stream):
        warn_of_suffix(settings.output_path or "", format_)
    if format_ == "parquet":
        from tokcli.corpus.readers.arrow import require_pyarrow

        require_pyarrow(settings.output_path or "", "writing")
    columns = column_task(settings, format_)
    width = width_for(settings.dtype, columns.pipeline.vocab_size, format_) if format_ in BINARY_FORMATS else 0
    if settings.dtype and not width:
        raise UsageError("--dtype is for binary output; add --format bin, or write to a .bin file")
    written = None if settings.count else format_, width, options.keep, settings.pack and int(settings.pack)
    task = FormattingTask(columns, *written, measures_text=bool(mixture and mixture.has_quotas))
    workers = worker_count(settings.jobs) if settings.ray is None else settings.jobs or 1
    size = best_size(allowed_sizes(task, settings), sources, workers)
    reading = options.in_blocks_of(size), _texts(settings), bool(settings.target)
    encoder = CorpusEncoder(task, *reading, workers, mixture, own_options)
    reporter = Reporter(settings, format_, width, columns.template, names, mixture)
    if not settings.has_manifest(format_):
        return _write_stream(settings, encoder, sources, reporter, progress)
    target = _target(settings, format_, width, column_names(encoder.described()))
    if settings.ray is None:
        return _write_dataset(settings, encoder, sources, slice_, target, reporter, progress)
    from tokcli.jobs.encode.cluster import write_on_cluster

    return write_on_cluster(settings.ray, encoder, sources, target, reporter, progress, resumes=settings.resume)


def _read_options(settings: EncodeSettings, format_: str) -> ReadOptions:
    is_text = not (settings.has_pairs or settings.is_chat)
    is_by_file = (settings.count or settings.chunk or format_ in FLAT_FORMATS) and is_text
    names_field = settings.field is not None or settings.template is not None
    target_field = None if settings.target_field is None else str(settings.target_field)
    options = settings.read_options("file" if is_by_file else "line", for_training=format_ not in ("ids", "tokens"))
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
        _warn_of_repeats(sources)
    if settings.per_file:  # The totals are kept for each input, so each file becomes one.
        return [source._replace(input=number) for number, source in enumerate(sources)]
    return sources


def _mixture(settings: EncodeSettings, sources: list[Source]) -> tuple[list[Source], Mixture]:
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
    return numbered + sources[count:], mixture


def _own(source: Source) -> object:
    return source.options and (source.options.field, source.options.template)


def _own_options(sources: Sequence[Source]) -> list[dict[str, Any]]:
    """Describe the input flags that sources have of their own, with the first file that each holds for."""
    runs = ((next(run)[0], own) for own, run in groupby(enumerate(sources), lambda pair: pair[1].options))
    described = [{"first_input": first} | (own.described() if own else {}) for first, own in runs]
    described = [{name: value for name, value in one.items() if name != "block_size"} for one in described]
    return described if any(source.options for source in sources) else []


def _warn_of_repeats(sources: Sequence[Source]) -> None:
    seen = set()
    for source in sources:
        if source.file and source.size and (source.file.identity, _own(source)) in seen:
            warn(
                f"{source.name} is read more than once, so its held-out documents are in train too; "
                "name it once, and repeat it with --weight"
            )
            return
        seen.add((source.file and source.file.identity, _own(source)))


def _texts(settings: EncodeSettings) -> list[bytes]:
    texts = list(map(argument_bytes, listed(settings.text)))
    if not settings.is_chat:
        return texts
    from tokcli.tasks.chat import conversation_json

    return list(map(conversation_json, texts))


def _target(settings: EncodeSettings, format_: str, width: int, columns: tuple[str, ...]) -> "Target":
    from tokcli.dataset.target import Target

    assert settings.output_path
    layout = (
        settings.shard_tokens and int(settings.shard_tokens),
        float(settings.val_fraction or 0) or None,
        int(settings.seed),
    )
    choices = columns, settings.checksum or "sha256", not settings.no_sync
    name = _name_for_nanotron(tokenizer_name(settings.tokenizer)) if format_ == "ds" else None
    return Target(settings.output_path, format_, width, *layout, *choices, tokenizer_name=name)


def _name_for_nanotron(name: str | None) -> str:
    """nanotron gives this name to AutoTokenizer, which takes a directory. No output may hold an absolute path."""
    name = shown(name or "unknown")
    name = os.path.dirname(name) or "." if os.path.basename(name) == DEFAULT_TOKENIZER else name
    return re.sub(r"[|\n]", "_", os.path.basename(name.rstrip(os.sep)) if os.path.isabs(name) else name)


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
        if settings.resume and (size := writer.noted_block_size(allowed_sizes(encoder.task, settings))):
            encoder = encoder._replace(options=encoder.options.in_blocks_of(size))
        manifest = encoder.write_shards(writer, resumes=settings.resume, progress=progress)
        return reporter.commit(opened, target, manifest, writer.totals, writer.kept_shards)
