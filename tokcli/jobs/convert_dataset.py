"""The convert job for datasets: any format as any other, and slices or shards as one file a split."""

from typing import Any

from tokcli.core.background import Background
from tokcli.core.errors import InputError, UsageError, allowing_lossy, flag, note, require_choice, stop
from tokcli.core.progress import Progress
from tokcli.corpus.checksums import InputChecksums
from tokcli.dataset.copying import copied, keeps_rows
from tokcli.dataset.files import IdFile, open_id_files, slice_problems
from tokcli.dataset.formats import FORMATS, check_suffix, format_named, implied_format
from tokcli.dataset.formats.base import Contents, Format
from tokcli.dataset.manifest import Manifest
from tokcli.dataset.reader import Dataset
from tokcli.dataset.shards import BinaryShard
from tokcli.dataset.target import Target
from tokcli.dataset.transaction import transaction
from tokcli.dataset.writer import DatasetWriter
from tokcli.engine.kernels.rows import Kind, RowTemplate
from tokcli.execution.meter import Meter
from tokcli.execution.threads import worker_count
from tokcli.jobs.running import protect_inputs
from tokcli.rows.table import IDS, LABELS, MASK, TRAIN, VAL, Schema
from tokcli.storage.files import is_directory
from tokcli.storage.output import names_directory

_OF_THE_PARTS = ("slice", "slices", "format", "dtype", "shard_tokens", "compression", "checksum", "val_fraction")
_OF_ROWS = ("pack", "pack_padding", MASK, LABELS)
_LLMC_SHARD = 10**8  # tokens, as in its own recipes. Its header cannot count a large dataset.

# A manifest's settings lead to these columns. Any others are kept fields.
_COLUMNS: dict[str, Schema] = {
    "offsets": {"tokens": Kind.STRINGS, "offsets": Kind.SPANS},
    "word_ids": {"word_ids": Kind.OPTIONAL},
    "chunk": dict.fromkeys(("text", "start", "end"), Kind.JSON),
    MASK: {MASK: Kind.INTEGERS},
    **{key: {LABELS: Kind.INTEGERS} for key in (LABELS, "chat", "target")},
    "pack": {"seq_lengths": Kind.INTEGERS},
}


def convert_dataset(source: str, dest: str, to: str | None, jobs: int | None, progress: Progress) -> dict[str, Any]:
    """Return the fields of the summary."""
    files, manifests, is_whole = _open(source)
    dataset, sources = Dataset(files, None), [file.source for file in files]
    old, new = dataset.shards[0].file.format, _format(dataset.shards[0].file.format, dest, to)
    tokenizer: dict[str, Any] = manifests[0].tokenizer if manifests else {"sha256": "", "vocab_size": 0}
    settings = _settings(dataset, old, new, source)
    target = _target(dataset, dest, new, settings, tokenizer["vocab_size"], keeps_shards=bool(to))
    protect_inputs([dest], sources, {file.listing.path for file in files if file.listing})
    described = {name: value for name, value in settings.items() if name not in _OF_THE_PARTS}
    total = sum(manifest.tokens() for manifest in manifests) or dataset.tokens
    with transaction(target, sources) as opened, Background(worker_count(jobs)) as background:
        writer, meter = (
            DatasetWriter(opened, target, InputChecksums([]), tokenizer, described),
            Meter(progress, "joining", 2 * total),
        )
        writer.begin(background, 0, resumes=False)
        with allowing_lossy(None):  # The new manifest would vouch for any damage.
            for table in copied(dataset, range(len(files)), target, jobs):
                writer.put(table if target.val_fraction else table._replace(split=TRAIN))  # val.bin may come alone.
                meter.advance(2 * table.tokens)
        written = writer.finish()._replace(
            inputs=dataset.inputs, sources=manifests[0].sources if len(manifests) == 1 else ()
        )
        if manifests and old.is_flat and new.is_flat:  # Without a sidecar, only the manifests know every document.
            counts = {split: sum(manifest.documents[split] for manifest in manifests) for split in target.splits}
            written = written._replace(documents=counts)
        documents = sum(one.source_documents or one.rows for one in manifests) or written.rows
        opened.commit(written._replace(source_documents=documents * (documents != written.rows)))
    size = sum(source.size or 0 for source in sources)
    return {
        "output_format": new.name,
        "vocab_size": tokenizer["vocab_size"],
        "is_exact": is_whole,
        "documents": documents,
        "tokens": written.tokens(),
        "files": [target.beside(file.name) for shard in written.shards for file in shard.files],
        "sources": [{"name": source, "documents": documents, "bytes": size, "tokens": written.tokens()}],
    }


def _open(source: str) -> tuple[list[IdFile], list[Manifest], bool]:
    """Return the shards, their manifests, and whether they are the whole dataset. Other tools write no manifest."""
    files = open_id_files([source], None)
    manifests = {file.listing.path: file.listing.manifest for file in files if file.listing}
    is_listed = len(files) == sum(len(one.shards) for one in manifests.values()) and all(file.listing for file in files)
    if manifests and not is_listed:
        raise InputError(f"{source} is only a part of a dataset; name its folder or its manifest, with all its shards")
    problems = slice_problems(manifests) if len(manifests) > 1 or is_directory(source) else []
    for problem in (problem for problem in problems if " lacks " not in problem):
        raise InputError(problem)
    if len({(one.tokenizer["sha256"], one.settings["format"]) for one in manifests.values()}) > 1:
        raise InputError(f"{source} holds datasets of several tokenizers or formats; name one manifest")
    return files, list(manifests.values()), not problems


def _format(old: Format, dest: str, to: str | None) -> Format:
    """The result keeps its format, unless `--to` or the suffix asks for another."""
    require_choice("format of a dataset", to or old.name, FORMATS)
    asked = implied_format(dest)
    format_ = format_named(to) if to else old if not asked or asked.suffix == old.suffix else asked
    if format_.name == "tokens" and old is not format_:
        raise UsageError(f"tokens are spelled by a tokenizer; use tokcli encode with {flag('--from')}")
    format_.check_output(dest)
    check_suffix(dest, format_)
    if not (asked or to) and (format_.is_flat or format_.holds_columns) and not names_directory(dest):
        raise UsageError(f"{dest} does not say what it is to hold; end it in {old.suffix}, or in / for a folder")
    return format_


def _settings(dataset: Dataset, old: Format, new: Format, source: str) -> dict[str, Any]:
    """Return the settings that still hold in the new format, and stop if it would lose more than the layout."""
    first = dataset.shards[0]
    settings, (head, tail, *_) = dict(first.file.settings), first.marks
    if "target" in settings and not new.holds_columns:
        raise UsageError(f"{new.name} has no place for a pair's target; choose jsonl or parquet")
    if not settings:
        settings["around"] = RowTemplate(head, tail)._asdict()
        if first.is_flat and (head or tail):
            note(f"The id {(tail or head)[0]} was taken to {'end' if tail else 'start'} each document")
        elif first.is_flat and not new.is_flat:
            stop(f"{source} has no separator that tells its documents apart, so each file would be one")
    if new.is_binary and not (head or tail or old.is_flat or "chat" in settings) and (new.is_flat or not old.is_binary):
        remedy = f"tokcli encode {source} {flag('--from')} TOKENIZER adds one"
        stop(f"the documents of {source} have no separator, and would run together in {new.name}; {remedy}")
    if old.is_flat and not new.is_flat and (length := settings.pop("pack", None)) and "pack_padding" in settings:
        # Packed rows become their documents, some of which have the padding.
        settings["around"] = settings["around"] | {"pad": settings.pop("pack_padding"), "max_length": length}
    if keeps_rows(old, new) or not old.holds_columns:
        return settings
    if settings.get("reading", {}).get("keep") or any(map(settings.get, ("chat", "offsets", "chunk"))):
        stop(f"{new.name} holds only ids, so the other columns of {source} would be lost; choose jsonl or parquet")
    settings["around"] = settings["around"] | {"pad": None}
    return {name: value for name, value in settings.items() if name not in _OF_ROWS}


def _target(
    dataset: Dataset, dest: str, format_: Format, settings: dict[str, Any], vocab_size: int, *, keeps_shards: bool
) -> Target:
    shards, width = dataset.shards, format_.width(None, vocab_size or 1 << 31)
    if width and (widths := {shard.width for shard in shards if isinstance(shard, BinaryShard)}):
        width = 2 if max(widths) <= 2 else 4
    columns = {IDS: Kind.INTEGERS}
    if keeps_rows(shards[0].file.format, format_):
        columns |= {name: kind for key, own in _COLUMNS.items() if settings.get(key) for name, kind in own.items()}
    if format_.names_tokenizer and not settings.get("tokenizer_name"):
        note("The .ds.metadata files name no tokenizer, which nanotron needs; write it before the | in them")
    old = shards[0].file.format
    has_several = "pack" in settings and not (old.is_flat or old.holds_columns)  # separators in what is one document
    is_told = all(shard.sidecar and shard.sidecar.is_told for shard in shards) and not has_several
    contents = Contents(width, columns, settings.get("tokenizer_name"), is_told)
    held_out = sum(shard.file.source.size or 1 for shard in shards if shard.file.split == VAL)
    share = held_out / sum(shard.file.source.size or 1 for shard in shards)
    fraction = settings.get("val_fraction") or (share if 0 < share < 1 else None)
    shard_tokens = settings.get("shard_tokens") if keeps_shards else None
    shard_tokens = shard_tokens or (_LLMC_SHARD if format_.name == "llmc" and dataset.tokens >> 31 else None)
    layout = fraction, settings.get("seed", 0), settings.get("checksum", "sha256" if shards[0].file.listing else "xxh3")
    return Target(dest, format_, contents, shard_tokens, *layout)
