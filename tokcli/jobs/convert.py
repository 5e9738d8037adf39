"""The convert job: a tokenizer in another format, or the slices and shards of a dataset as one file a split."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, MISSING, dataclass, fields
from functools import partial
from typing import TYPE_CHECKING

from tokcli.core.errors import TokenizerError, UsageError, flag, require_choice
from tokcli.core.options import Roles, declared, number, option, repeated, switch
from tokcli.core.progress import Progress, no_progress
from tokcli.corpus.blocks import Totals, blocks_in
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.reader import Reader
from tokcli.corpus.sources import Source, total_size
from tokcli.dataset.files import holds_dataset
from tokcli.dataset.formats import FORMATS
from tokcli.engine.kernels.blocks import Documents
from tokcli.execution.meter import Meter
from tokcli.formats.hf_config import CHATML_MARKERS, CONFIG_FILES
from tokcli.formats.registry import WRITABLE, Destination, tokenizer_format
from tokcli.formats.saving import (
    check_leftovers,
    check_model_target,
    check_model_type,
    note_old_records,
    prove,
    stop_config,
    with_chatml,
    write_files,
    write_model,
)
from tokcli.jobs.inputs import open_inputs, refuse_portions
from tokcli.jobs.running import Summary, protect_inputs, run_job, sources_summary
from tokcli.jobs.settings import (
    CorpusSettings,
    Inputs,
    LoadSettings,
    Texts,
    TokenizerName,
    chat_template_in,
    listed,
    path_of,
    paths_in,
    tokenizer_files,
    tokenizer_name,
)
from tokcli.storage import files
from tokcli.storage.files import StrPath
from tokcli.training.edits import Edits

if TYPE_CHECKING:
    from tokcli.formats.weights import Weights

_EDITS = "Edits, which move no id"
_FOR_DATASETS = ("source", "dest", "to", "allow_lossy", "jobs", "strict", "summary", "config")


@dataclass(frozen=True, eq=False, repr=False)
class ConvertSettings(Roles, CorpusSettings, LoadSettings):
    """The flags of the convert job."""

    source: "TokenizerName" = option(default=MISSING, is_positional=True, names="tokenizer")
    dest: StrPath = option(default=MISSING, is_positional=True, names="path")
    _: KW_ONLY
    to: str | None = option(
        "Default: by DEST's name, suffix or final /.", None, "FORMAT", choices=(*WRITABLE, *FORMATS)
    )
    verify: Inputs = repeated("Compare on this text too.", None, "CORPUS", names="path")
    add_token: Texts = repeated("One more ordinary token.", _EDITS, "TOKEN")
    special: Texts = repeated("One more special token.", _EDITS, "TOKEN")
    claim: Texts = repeated("Give the first free placeholder this name.", _EDITS, "TOKEN")
    chat_template: StrPath | None = option("A Jinja template.", _EDITS, "FILE", names="path")
    bos: bool = switch("Have the tokenizer start each text with BOS.", _EDITS)
    eos: bool = switch("Have the tokenizer end each text with EOS.", _EDITS)
    pad_to_multiple_of: int | None = number("Fill the vocabulary with unused tokens.", _EDITS)
    with_weights: bool = switch("Write the whole model, with rows for the new tokens.", _EDITS)


@dataclass(kw_only=True, eq=False)
class ConvertSummary(Summary):
    """What `convert` returns. Joining a dataset compares no texts, and a tokenizer has no documents."""

    output_format: str
    vocab_size: int
    is_exact: bool  # nothing was lost, and no id changed
    same_texts: int = 0  # that were compared, and give the same ids
    excused_texts: int = 0  # on which the formats' own libraries differ
    documents: int | None = None
    tokens: int | None = None


def convert(settings: ConvertSettings, progress: Progress = no_progress) -> ConvertSummary:
    return run_job(settings, partial(_convert, settings, progress))


def _convert(settings: ConvertSettings, progress: Progress) -> ConvertSummary:
    name, dest, corpus = tokenizer_name(settings.source), path_of(settings.dest), paths_in(settings.verify)
    if dest in ("", "-"):
        raise UsageError("convert needs a DEST to write to; name a file or a directory")
    if name and holds_dataset(name):
        return _convert_dataset(settings, name, dest, progress)
    require_choice("format of a tokenizer", settings.to or next(iter(WRITABLE)), WRITABLE)
    destination = Destination.of(dest, settings.to)
    if not corpus:
        settings.refuse_input_options(flag("--verify"))
    options = settings.read_options()
    refuse_portions(settings.verify, "convert")
    sources = open_inputs(settings, settings.verify, ConvertSettings.read_options)
    edits = _edits(settings, destination)
    weights = _weights(settings, name, dest) if settings.with_weights else None
    source = edits.apply(weights.base if weights else settings.load(settings.source))
    if destination.format == "dir" and {*edits.special_tokens, *edits.claims, *edits.roles.values()} & {
        *CHATML_MARKERS
    }:
        source = with_chatml(source)
    if edits.chat_template and not source.base:
        from tokcli.training.chat_markers import require_stop_token

        require_stop_token(source, edits.chat_template)
    model = weights.fitted(source, {}, {}) if weights else {}
    export, read = destination.export(source), Totals()
    contents = {destination.path(name): content for name, content in export.files.items()}
    protect_inputs(contents, sources, [*_source_files(name), settings.vocab, settings.chat_template, settings.config])
    check_leftovers(source, destination, export.files, is_new=False)
    if destination.format == "dir":
        check_model_type(source, destination.directory)
    proof = prove(source, destination, _documents(sources, options, read, progress), export=export, roles=edits.roles)
    if proof.problems and not settings.allow_lossy:
        problems = "; ".join(proof.problems)
        raise TokenizerError(
            f"nothing written, since {problems}. Choose another format, or add {flag('--allow-lossy', True)}"
        )
    proof.report()
    contents |= stop_config(source, destination.directory) if destination.format == "dir" and not model else {}
    note_old_records(dest, contents)
    if model:
        write_model(contents, model, dest, progress)
    else:
        write_files(contents, destination.directory if destination.makes_directory else "")
    return ConvertSummary(
        output_format=destination.format,
        vocab_size=source.vocab_size,
        is_exact=not proof.problems,
        same_texts=proof.texts,
        excused_texts=proof.excused,
        files=[*contents, *map(destination.path, model)],
        sources=sources_summary(corpus, read, has_tokens=False),
    )


def _convert_dataset(settings: ConvertSettings, source: str, dest: str, progress: Progress) -> ConvertSummary:
    for entry in fields(settings):
        if entry.name not in _FOR_DATASETS and getattr(settings, entry.name) != entry.default:
            raise UsageError(
                f"{declared(ConvertSettings)[entry.name].named} is for tokenizers, and {source} is a dataset; leave "
                "it out"
            )
    from tokcli.jobs.convert_dataset import convert_dataset  # It brings NumPy.

    return ConvertSummary(**convert_dataset(source, dest, settings.to, settings.jobs, progress))


def _documents(sources: list[Source], options: ReadOptions, read: Totals, progress: Progress) -> Iterator[Documents]:
    meter = Meter(progress, "encoding", total_size(sources))
    for block in (unparsed.parse() for unparsed in blocks_in(Reader(options).places(sources))):
        yield block.documents
        read.add(Totals.of(block))
        meter.advance(block.bytes_read)
    read.losses.warn()


def _weights(settings: ConvertSettings, name: str | None, dest: str) -> "Weights":
    from tokcli.formats.weights import open_weights

    if settings.to not in (None, "dir"):
        raise UsageError(f"{flag('--with-weights')} writes a model's directory; leave out {flag('--to', settings.to)}")
    check_model_target(dest)
    return open_weights(name, settings.load)


def _edits(settings: ConvertSettings, destination: Destination) -> Edits:
    template = None
    if settings.chat_template is not None:
        if not (tokenizer_format(destination.format).holds_settings or settings.allow_lossy):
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
