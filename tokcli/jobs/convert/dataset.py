"""Joining the slices of a job array, or the shards of a dataset, into one file for each split."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import fields
from itertools import accumulate
from typing import Any

import orjson

from tokcli.corpus.sources import total_size
from tokcli.corpus.totals import Totals
from tokcli.dataset.encoded import EncodedBlock
from tokcli.dataset.formats import (
    FLAT_FORMATS,
    INDEXED_FORMATS,
    PREFERENCE_IDS,
    RECORD_FORMATS,
    SUFFIXES,
    check_suffix,
    column_names,
    format_for,
)
from tokcli.dataset.manifest import Manifest
from tokcli.dataset.reading.blocks import IdBlock, IdReader
from tokcli.dataset.reading.files import IdFile, open_id_files
from tokcli.dataset.reading.folders import slice_problems
from tokcli.dataset.target import Target
from tokcli.dataset.writing.inputs import Inputs
from tokcli.dataset.writing.transaction import transaction
from tokcli.dataset.writing.writer import DatasetWriter
from tokcli.errors import InputError, UsageError, allowing_lossy
from tokcli.execution.meter import Meter
from tokcli.execution.task import LocalExecutor, Task
from tokcli.jobs.convert.settings import ConvertSettings, ConvertSummary
from tokcli.jobs.running import protect_inputs
from tokcli.kernels.blocks import pack
from tokcli.progress import Progress
from tokcli.storage.background import Background
from tokcli.storage.compression import compression_of
from tokcli.storage.files import is_directory
from tokcli.storage.output import names_directory

_APPLICABLE = ("source", "dest", "allow_lossy", "jobs", "strict", "summary", "config")
_OF_THE_PARTS = ("slice", "slices", "format", "dtype", "shard_tokens", "compression", "checksum")


class _CopyTask(Task[tuple[int, EncodedBlock]]):
    """Gives each block's bytes as they are, with its file's number and where its rows end."""

    def __init__(self, format_: str, counted_columns: tuple[str, ...]) -> None:
        self._format, self._counted = format_, counted_columns

    def new_worker(self) -> Callable[[Any], tuple[int, EncodedBlock]]:
        return lambda block: self._copy(block.parse())

    def _copy(self, block: IdBlock) -> tuple[int, EncodedBlock]:
        if block.dtype:
            ends = pack([len(block.data) // int(block.dtype[2:])]) if block.ends is None else block.ends
        else:
            try:
                ends = pack(accumulate(map(self._tokens, block.data.split(b"\n")[:-1])))
            except (ValueError, LookupError, TypeError):
                raise InputError(f"{block.name}: a line is not a row of ids; encode that slice again") from None
        return block.file, EncodedBlock(block.data, ends, Totals(len(block.data)), block.resumes, block.continues)

    def _tokens(self, line: bytes) -> int:
        if self._format not in RECORD_FORMATS:
            return len(line.split())
        row = orjson.loads(line)
        return sum(len(row[name]) for name in (self._counted if "input_ids" in row else PREFERENCE_IDS))


def join(settings: ConvertSettings, source: str, dest: str, progress: Progress) -> ConvertSummary:
    for entry in fields(settings):
        if entry.name not in _APPLICABLE and getattr(settings, entry.name) != entry.default:
            raise UsageError(
                f"--{entry.name.replace('_', '-')} is for tokenizers, and {source} is a dataset; leave it out"
            )
    files, manifests, is_whole = _open(source)
    first, sources = manifests[0], [file.source for file in files]
    target = _target(dest, first)
    protect_inputs([dest], sources, {file.listing.path for file in files if file.listing})
    task = _CopyTask(
        first.settings["format"], ("input_ids", "labels") if "target" in first.settings else ("input_ids",)
    )
    total, executor = total_size(sources), LocalExecutor(settings.jobs)
    described = {name: value for name, value in first.settings.items() if name not in _OF_THE_PARTS}
    with transaction(target, sources) as opened, Background(executor.workers) as background:
        files = [file.checksummed(background) for file in files]
        writer, meter = (
            DatasetWriter(opened, target, Inputs([]), first.tokenizer, described),
            Meter(progress, "joining", total),
        )
        places = IdReader(lambda file: target.width, task.block_size, keeps_records=True).places(files)
        writer.begin(background, task.block_size, resumes=False)
        with closing(executor.map(task, places)) as blocks:
            for number, block in blocks:
                listing = files[number].listing
                writer.put(block._replace(split=listing and listing.shard.split))
                meter.advance(block.totals.bytes_read)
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
        output_format=target.format,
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
    old, asked = settings["format"], format_for(dest, None)
    format_ = old if asked == "ids" or SUFFIXES[asked] == SUFFIXES[old] else asked
    if format_ != old and not ({old, format_} <= set(FLAT_FORMATS) or {old, format_} <= set(RECORD_FORMATS)):
        raise UsageError(f"a dataset in the format {old} cannot be joined as {format_}; name it {SUFFIXES[old]}")
    if format_ in INDEXED_FORMATS and compression_of(dest):
        raise UsageError(f"trainers map the files of {format_}, so they cannot be compressed; give DEST no such suffix")
    check_suffix(dest, format_)
    if asked == "ids" and format_ in (*FLAT_FORMATS, *RECORD_FORMATS) and not names_directory(dest):
        raise UsageError(f"{dest} does not say what it is to hold; end it in {SUFFIXES[old]}, or in / for a folder")
    columns = column_names(settings)
    width = {None: 0, "uint16": 2}.get(settings["dtype"], 4)
    layout = settings.get("val_fraction"), settings.get("seed", 0)
    checksum, name = settings.get("checksum", "sha256"), settings.get("tokenizer_name")
    return Target(dest, format_, width, None, *layout, columns, checksum, tokenizer_name=name)
