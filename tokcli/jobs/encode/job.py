"""The encode job: from its settings to its summary."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from tokcli.corpus.listing import open_sources
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.sources import Source
from tokcli.corpus.totals import Totals
from tokcli.dataset.formats import BINARY_FORMATS, FLAT_FORMATS, column_names, warn_of_suffix, width_for
from tokcli.errors import UsageError, warn
from tokcli.execution.cpus import worker_count
from tokcli.jobs.encode.corpus import CorpusEncoder
from tokcli.jobs.encode.settings import EncodeSettings
from tokcli.jobs.encode.summary import EncodeSummary, Reporter
from tokcli.jobs.encode.task import column_task
from tokcli.jobs.running import plain_output, protect_inputs, run_job
from tokcli.jobs.settings import argument_bytes, check_division, listed, paths_in, tokenizer_files, tokenizer_name
from tokcli.progress import Progress, no_progress
from tokcli.storage.background import Background
from tokcli.storage.output import require_file_name
from tokcli.tasks.formatting import FormattingTask

if TYPE_CHECKING:
    from tokcli.corpus.slices import Slice
    from tokcli.dataset.target import Target

_PADDED_IDS = 1 << 24


def encode(settings: EncodeSettings, progress: Progress = no_progress) -> EncodeSummary:
    return run_job(settings, partial(_encode, settings, progress))


def _encode(settings: EncodeSettings, progress: Progress) -> EncodeSummary:
    format_ = settings.checked_format()
    options = _read_options(settings, format_)
    sources, slice_ = _sources(settings, options), None
    names = [source.name for source in sources] if settings.per_file else paths_in(settings.inputs) or ["<text>"]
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
    task = FormattingTask(
        columns, None if settings.count else format_, width, options.keep, settings.pack and int(settings.pack)
    )
    # A block of blank lines must not pad to more ids than memory holds.
    size = min(task.block_size, max(_PADDED_IDS // (settings.row_limit or 1), 1)) if settings.pad else task.block_size
    workers = worker_count(settings.jobs) if settings.ray is None else settings.jobs or 1
    encoder = CorpusEncoder(task, options.in_blocks_of(size), _texts(settings), bool(settings.target), workers)
    reporter = Reporter(settings, format_, width, columns.template, names)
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
    options = settings.read_options("file" if is_by_file else "line")
    return replace(
        options,
        target_field=target_field,
        whole_records=bool(settings.is_chat),
        keep=tuple(dict.fromkeys(map(str, listed(settings.keep)))),
        records_as_text=bool(settings.per_file) and is_text and not names_field,
    )


def _sources(settings: EncodeSettings, options: ReadOptions) -> list[Source]:
    paths, globs = paths_in(settings.inputs), listed(settings.glob)
    if settings.target:
        from tokcli.corpus.pairs import open_pairs

        sources = open_pairs(paths, paths_in(settings.target), globs, options)
    else:
        sources = open_sources(paths, globs, options) if paths else []
    tokenizers = tokenizer_files(tokenizer_name(settings.tokenizer), settings.target_tokenizer)
    dictionaries = (tokenizer_name(one) for one in (settings.dictionary, settings.target_dictionary) if one)
    others = [*tokenizers, *dictionaries, settings.vocab, settings.chat_template, settings.tools]
    protect_inputs([settings.output_path], sources, others)
    check_division(settings.slice, settings.ray, sources)
    if settings.val_fraction and not settings.target:
        _warn_of_repeats(sources)
    if settings.per_file:  # The totals are kept for each input, so each file becomes one.
        return [source._replace(input=number) for number, source in enumerate(sources)]
    return sources


def _warn_of_repeats(sources: Sequence[Source]) -> None:
    seen = set()
    for source in sources:
        if source.file and source.size and source.file.identity in seen:
            warn(f"{source.name} is read more than once, so its held-out documents are in train too; name it once")
            return
        seen.add(source.file and source.file.identity)


def _texts(settings: EncodeSettings) -> list[bytes]:
    texts = list(map(argument_bytes, listed(settings.text)))
    if not settings.is_chat:
        return texts
    from tokcli.tasks.chat import conversation_json

    return list(map(conversation_json, texts))


def _target(settings: EncodeSettings, format_: str, width: int, columns: tuple[str, ...]) -> "Target":
    from tokcli.dataset.target import Target

    assert settings.output_path
    if not settings.is_divided:
        require_file_name(settings.output_path)
    layout = (
        settings.shard_tokens and int(settings.shard_tokens),
        float(settings.val_fraction or 0) or None,
        int(settings.seed),
    )
    choices = columns, settings.checksum or "sha256", not settings.no_sync
    return Target(settings.output_path, format_, width, *layout, *choices)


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
            totals = encoder.stream(sources, writer.write, progress)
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
    inputs, tokenizer = Inputs(sources, are_pairs=encoder.has_two_files), fingerprint(encoder.task.columns.pipeline)
    with transaction(target, sources, slice_) as opened:
        writer = DatasetWriter(opened, target, inputs, tokenizer, described)
        if settings.resume and (current := writer.find_current()):
            return reporter.up_to_date(target, current)
        manifest = encoder.write_shards(writer, resumes=settings.resume, progress=progress)
        return reporter.commit(opened, target, manifest, writer.totals, writer.kept_shards)
