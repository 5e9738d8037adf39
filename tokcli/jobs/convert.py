"""The convert job: a tokenizer in another format, or the slices and shards of a dataset as one file a split."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import KW_ONLY, MISSING, dataclass, fields
from functools import partial
from itertools import accumulate
from typing import Any

import orjson

from tokcli.core.background import Background
from tokcli.core.errors import InputError, TokenizerError, UsageError, allowing_lossy, flag
from tokcli.core.options import Roles, declared, number, option, repeated, switch
from tokcli.core.progress import Progress, no_progress
from tokcli.corpus.blocks import Totals, blocks_in
from tokcli.corpus.checksums import InputChecksums
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.reader import Reader
from tokcli.corpus.sources import Source, total_size
from tokcli.dataset.blocks import IdReader
from tokcli.dataset.files import IdFile, holds_dataset, open_id_files, slice_problems
from tokcli.dataset.formats import check_suffix, format_named, implied_format
from tokcli.dataset.formats.base import Contents, Format, IdBlock
from tokcli.dataset.manifest import Manifest
from tokcli.dataset.target import Target
from tokcli.dataset.transaction import transaction
from tokcli.dataset.writer import DatasetWriter
from tokcli.engine.kernels.blocks import Documents, pack
from tokcli.engine.kernels.rows import Column, Kind
from tokcli.execution.meter import Meter
from tokcli.execution.task import LocalExecutor, Task
from tokcli.formats.hf_config import CONFIG_FILES
from tokcli.formats.registry import WRITABLE, Destination, tokenizer_format
from tokcli.formats.saving import check_leftovers, check_model_type, note_old_records, prove, write_files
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
from tokcli.rows.table import IDS, LABELS, MASK, PREFERENCE, PREFERENCE_IDS, TRAIN, Schema, Table
from tokcli.storage import files
from tokcli.storage.files import StrPath, is_directory
from tokcli.storage.output import names_directory
from tokcli.training.edits import Edits

_EDITS = "Edits, which move no id"

_APPLICABLE = ("source", "dest", "allow_lossy", "jobs", "strict", "summary", "config")
_OF_THE_PARTS = ("slice", "slices", "format", "dtype", "shard_tokens", "compression", "checksum")


# A manifest's settings lead to these columns. Any others are kept fields.
_COLUMNS: dict[str, Schema] = {
    "offsets": {"tokens": Kind.STRINGS, "offsets": Kind.SPANS},
    "word_ids": {"word_ids": Kind.OPTIONAL},
    "chunk": dict.fromkeys(("text", "start", "end"), Kind.JSON),
    MASK: {MASK: Kind.INTEGERS},
    **{key: {LABELS: Kind.INTEGERS} for key in (LABELS, "chat", "target")},
    "pack": {"seq_lengths": Kind.INTEGERS},
}


@dataclass(frozen=True, eq=False, repr=False)
class ConvertSettings(Roles, CorpusSettings, LoadSettings):
    """The flags of the convert job."""

    source: "TokenizerName" = option(default=MISSING, is_positional=True, names="tokenizer")
    dest: StrPath = option(default=MISSING, is_positional=True, names="path")
    _: KW_ONLY
    to: str | None = option("Default: by DEST's name, suffix or final /.", None, "FORMAT", choices=WRITABLE)
    verify: Inputs = repeated("Compare on this text too.", None, "CORPUS", names="path")
    add_token: Texts = repeated("One more ordinary token.", _EDITS, "TOKEN")
    special: Texts = repeated("One more special token.", _EDITS, "TOKEN")
    claim: Texts = repeated("Give the first free placeholder this name.", _EDITS, "TOKEN")
    chat_template: StrPath | None = option("A Jinja template.", _EDITS, "FILE", names="path")
    bos: bool = switch("Have the tokenizer start each text with BOS.", _EDITS)
    eos: bool = switch("Have the tokenizer end each text with EOS.", _EDITS)
    pad_to_multiple_of: int | None = number("Fill the vocabulary with unused tokens.", _EDITS)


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


class _CopyTask(Task[tuple[int, Table]]):
    """Gives each block as a table for the target, with its file's number. Bytes that can stay as they are do."""

    def __init__(self, format_: Format, columns: Schema, counted: tuple[str, ...]) -> None:
        self._format, self._columns, self._counted = format_, columns, counted

    def new_worker(self) -> Callable[[Any], tuple[int, Table]]:
        return lambda block: self._copy(block.parse())

    def _copy(self, block: IdBlock) -> tuple[int, Table]:
        table = Table({}, b"", Totals(len(block.data)), resumes=block.resumes, continues=block.continues)
        if block.dtype:
            width = int(block.dtype[2:])
            table = table._replace(ends=pack([len(block.data) // width]) if block.ends is None else block.ends)
            return block.file, table.spelled_as(Kind.UINT16 if width == 2 else Kind.UINT32, block.data)
        lines = block.data.split(b"\n")[:-1]
        try:
            rows = list(map(orjson.loads, lines)) if block.format.holds_columns else []
            sizes = map(self._tokens, rows) if rows else (len(line.split()) for line in lines)
            table = table._replace(ends=pack(accumulate(sizes)))
            if self._format.is_text or not rows:
                return block.file, table.spelled_as(Kind.LINES, block.data)
            kinds = self._columns if IDS in rows[0] else PREFERENCE
            columns = {
                name: Column.of_values(kinds.get(name, Kind.JSON), [row[name] for row in rows]) for name in rows[0]
            }
        except (ValueError, LookupError, TypeError, AttributeError):
            raise InputError(f"{block.name}: a line is not a row of ids; encode that slice again") from None
        return block.file, table._replace(columns=columns)

    def _tokens(self, row: dict[str, Any]) -> int:
        return sum(len(row[name]) for name in (self._counted if IDS in row else PREFERENCE_IDS))


def join(settings: ConvertSettings, source: str, dest: str, progress: Progress) -> ConvertSummary:
    for entry in fields(settings):
        if entry.name not in _APPLICABLE and getattr(settings, entry.name) != entry.default:
            raise UsageError(
                f"{declared(ConvertSettings)[entry.name].named} is for tokenizers, and {source} is a dataset; leave "
                "it out"
            )
    files, manifests, is_whole = _open(source)
    first, sources = manifests[0], [file.source for file in files]
    target = _target(dest, first)
    protect_inputs([dest], sources, {file.listing.path for file in files if file.listing})
    task = _CopyTask(target.format, target.contents.columns, (IDS, LABELS) if "target" in first.settings else (IDS,))
    total, executor = total_size(sources), LocalExecutor(settings.jobs)
    described = {name: value for name, value in first.settings.items() if name not in _OF_THE_PARTS}
    with transaction(target, sources) as opened, Background(executor.workers) as background:
        files = [file.checksummed(background) for file in files]
        writer, meter = (
            DatasetWriter(opened, target, InputChecksums([]), first.tokenizer, described),
            Meter(progress, "joining", total),
        )
        places = IdReader(lambda file: target.contents.width, task.block_size, keeps_records=True).places(files)
        writer.begin(background, task.block_size, resumes=False)
        with closing(executor.map(task, places)) as blocks:
            for place, table in blocks:
                listing = files[place].listing
                writer.put(table._replace(split=listing.shard.split if listing else TRAIN))
                meter.advance(table.totals.bytes_read)
        with allowing_lossy(None):  # The new manifest would vouch for the damage.
            for file in files:
                file.check_checksums()
        joined = writer.finish()._replace(
            inputs=[entry for manifest in manifests for entry in manifest.inputs],
            documents={split: sum(manifest.documents[split] for manifest in manifests) for split in target.splits},
        )
        documents, tokens = sum(one.source_documents or one.rows for one in manifests), joined.tokens()
        opened.commit(joined._replace(source_documents=documents * (documents != joined.rows)))
    return ConvertSummary(
        output_format=target.format.name,
        vocab_size=first.tokenizer["vocab_size"],
        is_exact=is_whole,
        documents=documents,
        tokens=tokens,
        files=[target.beside(file.name) for file in joined.files],
        sources=[{"name": source, "documents": documents, "bytes": total, "tokens": tokens}],
    )


def _open(source: str) -> tuple[list[IdFile], list[Manifest], bool]:
    """Return the shards, their manifests, and whether they are the whole dataset."""
    files = open_id_files([source], None)
    manifests = {file.listing.path: file.listing.manifest for file in files if file.listing}
    if len(files) != sum(len(one.shards) for one in manifests.values()) or not all(file.listing for file in files):
        raise InputError(f"{source} is only a part of a dataset; name its folder or its manifest, with all its shards")
    problems = slice_problems(manifests) if len(manifests) > 1 or is_directory(source) else []
    for problem in (problem for problem in problems if " lacks " not in problem):
        raise InputError(problem)
    return files, list(manifests.values()), not problems


def _target(dest: str, manifest: Manifest) -> Target:
    """The result has the slices' format, unless the suffix asks for another that holds the same."""
    settings = manifest.settings
    old, asked = format_named(settings["format"]), implied_format(dest)
    format_ = old if not asked or asked.suffix == old.suffix else asked
    if format_ != old and not ((old.is_flat and format_.is_flat) or (old.holds_columns and format_.holds_columns)):
        raise UsageError(f"a dataset in the format {old.name} cannot be joined as {format_.name}; name it {old.suffix}")
    format_.check_output(dest)
    check_suffix(dest, format_)
    if not asked and (format_.is_flat or format_.holds_columns) and not names_directory(dest):
        raise UsageError(f"{dest} does not say what it is to hold; end it in {old.suffix}, or in / for a folder")
    columns = {IDS: Kind.INTEGERS} | {
        name: kind for key, own in _COLUMNS.items() if settings.get(key) for name, kind in own.items()
    }
    contents = Contents({None: 0, "uint16": 2}.get(settings["dtype"], 4), columns, settings.get("tokenizer_name"))
    layout = settings.get("val_fraction"), settings.get("seed", 0), settings.get("checksum", "sha256")
    return Target(dest, format_, contents, None, *layout)


def convert(settings: ConvertSettings, progress: Progress = no_progress) -> ConvertSummary:
    return run_job(settings, partial(_convert, settings, progress))


def _convert(settings: ConvertSettings, progress: Progress) -> ConvertSummary:
    name, dest, corpus = tokenizer_name(settings.source), path_of(settings.dest), paths_in(settings.verify)
    if dest in ("", "-"):
        raise UsageError("convert needs a DEST to write to; name a file or a directory")
    if name and holds_dataset(name):
        return join(settings, name, dest, progress)
    destination = Destination.of(dest, settings.to)
    if not corpus:
        settings.refuse_input_options(flag("--verify"))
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
        raise TokenizerError(
            f"nothing written, since {problems}. Choose another format, or add {flag('--allow-lossy', True)}"
        )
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
