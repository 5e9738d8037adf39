"""The convert job for datasets: their slices and shards as one file a split."""

from collections.abc import Callable
from contextlib import closing
from itertools import accumulate
from typing import Any

import orjson

from tokcli.core.background import Background
from tokcli.core.errors import InputError, UsageError, allowing_lossy
from tokcli.core.progress import Progress
from tokcli.corpus.blocks import Totals
from tokcli.corpus.checksums import InputChecksums
from tokcli.corpus.sources import total_size
from tokcli.dataset.blocks import IdReader
from tokcli.dataset.files import IdFile, open_id_files, slice_problems
from tokcli.dataset.formats import check_suffix, format_named, implied_format
from tokcli.dataset.formats.base import Contents, Format, IdBlock
from tokcli.dataset.manifest import Manifest
from tokcli.dataset.target import Target
from tokcli.dataset.transaction import transaction
from tokcli.dataset.writer import DatasetWriter
from tokcli.engine.kernels.blocks import pack
from tokcli.engine.kernels.rows import Column, Kind
from tokcli.execution.meter import Meter
from tokcli.execution.task import LocalExecutor, Task
from tokcli.jobs.running import protect_inputs
from tokcli.rows.table import IDS, LABELS, MASK, PREFERENCE, PREFERENCE_IDS, TRAIN, Schema, Table
from tokcli.storage.files import is_directory
from tokcli.storage.output import names_directory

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

# Pairs that were stored before 0.3 have their prompt apart.
_PAIR_IDS, _PAIR_COLUMNS = {"prompt_ids", *PREFERENCE_IDS}, {"prompt_ids": Kind.INTEGERS, **PREFERENCE}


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
            kinds = self._columns if IDS in rows[0] else _PAIR_COLUMNS
            columns = {
                name: Column.of_values(kinds.get(name, Kind.JSON), [row[name] for row in rows]) for name in rows[0]
            }
        except (ValueError, LookupError, TypeError, AttributeError):
            raise InputError(f"{block.name}: a line is not a row of ids; encode that slice again") from None
        return block.file, table._replace(columns=columns)

    def _tokens(self, row: dict[str, Any]) -> int:
        return sum(len(row[name]) for name in (self._counted if IDS in row else row.keys() & _PAIR_IDS))


def convert_dataset(source: str, dest: str, to: str | None, jobs: int | None, progress: Progress) -> dict[str, Any]:
    """Return the fields of the summary."""
    files, manifests, is_whole = _open(source)
    first, sources = manifests[0], [file.source for file in files]
    target = _target(dest, first)
    protect_inputs([dest], sources, {file.listing.path for file in files if file.listing})
    task = _CopyTask(target.format, target.contents.columns, (IDS, LABELS) if "target" in first.settings else (IDS,))
    total, executor = total_size(sources), LocalExecutor(jobs)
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
    return {
        "output_format": target.format.name,
        "vocab_size": first.tokenizer["vocab_size"],
        "is_exact": is_whole,
        "documents": documents,
        "tokens": tokens,
        "files": [target.beside(file.name) for file in joined.files],
        "sources": [{"name": source, "documents": documents, "bytes": total, "tokens": tokens}],
    }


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
