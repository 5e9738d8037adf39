"""The convert job: from its settings to its summary."""

import os
from collections.abc import Iterator, Sequence
from functools import partial

from tokcli.corpus.blocks import blocks_in
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.reader import Reader
from tokcli.corpus.sources import Source, total_size
from tokcli.corpus.totals import Totals
from tokcli.dataset.reading.folders import holds_dataset
from tokcli.errors import TokenizerError, UsageError
from tokcli.execution.meter import Meter
from tokcli.formats.hf.config import CONFIG_FILES
from tokcli.formats.leftovers import check_leftovers, note_old_records
from tokcli.formats.registry import Destination, format_named
from tokcli.formats.saving import check_model_type, prove, write_files
from tokcli.jobs.convert.settings import ConvertSettings, ConvertSummary
from tokcli.jobs.inputs import open_inputs, refuse_portions
from tokcli.jobs.running import protect_inputs, run_job, sources_summary
from tokcli.jobs.settings import (
    chat_template_in,
    listed,
    path_of,
    paths_in,
    tokenizer_files,
    tokenizer_name,
)
from tokcli.kernels.blocks import Documents
from tokcli.progress import Progress, no_progress
from tokcli.storage import files
from tokcli.training.adapt.edits import Edits


def convert(settings: ConvertSettings, progress: Progress = no_progress) -> ConvertSummary:
    return run_job(settings, partial(_convert, settings, progress))


def _convert(settings: ConvertSettings, progress: Progress) -> ConvertSummary:
    name, dest, corpus = tokenizer_name(settings.source), path_of(settings.dest), paths_in(settings.verify)
    if dest in ("", "-"):
        raise UsageError("convert needs a DEST to write to; name a file or a directory")
    if name and holds_dataset(name):
        from tokcli.jobs.convert.dataset import join

        return join(settings, name, dest, progress)
    destination = Destination.of(dest, settings.to)
    if not corpus:
        settings.refuse_input_options("--verify")
    options = settings.read_options()
    refuse_portions(settings.verify, "convert")
    sources = open_inputs(settings, settings.verify, ConvertSettings.read_options)
    edits = _edits(settings, destination)
    source = edits.apply(settings.load(settings.source))
    export, read = destination.export(source), Totals()
    contents = {destination.path(name): content for name, content in export.files.items()}
    protect_inputs(contents, sources, [*_source_files(name), settings.vocab, settings.chat_template, settings.config])
    check_leftovers(source, destination, export.files, is_new=False)
    if destination.format == "dir":
        check_model_type(source, destination.directory)
    proof = prove(source, destination, _documents(sources, options, read, progress), export=export, roles=edits.roles)
    if proof.problems and not settings.allow_lossy:
        problems = "; ".join(proof.problems)
        raise TokenizerError(f"nothing written, since {problems}. Choose another format, or add --allow-lossy")
    proof.report()
    note_old_records(dest, contents)
    write_files(contents, destination.directory if destination.makes_directory else "")
    return ConvertSummary(
        output_format=destination.format,
        vocab_size=source.vocab_size,
        is_exact=not proof.problems,
        same_texts=proof.texts,
        excused_texts=proof.excused,
        files=list(contents),
        sources=sources_summary(corpus, read, has_tokens=False),
    )


def _documents(sources: list[Source], options: ReadOptions, read: Totals, progress: Progress) -> Iterator[Documents]:
    meter = Meter(progress, "encoding", total_size(sources))
    for block in (unparsed.parse() for unparsed in blocks_in(Reader(options).places(sources))):
        yield block.documents
        read.add(Totals.of(block))
        meter.advance(block.bytes_read)
    read.losses.warn()


def _edits(settings: ConvertSettings, destination: Destination) -> Edits:
    template = None
    if settings.chat_template is not None:
        if not (format_named(destination.format).holds_settings or settings.allow_lossy):
            raise TokenizerError(f"{destination.name} has no place for a chat template; write a directory, DEST/")
        template = chat_template_in(settings.chat_template)
    tokens = listed(settings.add_token), listed(settings.special)
    return Edits(
        *tokens,
        settings.roles,
        template,
        settings.pad_to_multiple_of,
        settings.bos,
        settings.eos,
        listed(settings.claim),
    )


def _source_files(name: str | None) -> Sequence[str]:
    """A config beside the source holds what a conversion would not put back, such as the model's class."""
    if name is None or files.is_directory(name) or os.path.basename(name) in ("vocab.json", "merges.txt"):
        return tokenizer_files(name)
    return [name, *(os.path.join(os.path.dirname(name), file) for file in CONFIG_FILES if files.exists(name))]
