"""Encoding that starts from a stored dataset: `--from` decodes one as the input, and `--append` goes on with one."""

import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from tokcli.core.background import Background
from tokcli.core.errors import InputError, UsageError, allowing_lossy, flag, stop
from tokcli.core.progress import Progress
from tokcli.corpus.blocks import Origin, ParsedBlock, Place, Stream
from tokcli.corpus.checksums import digest_of
from tokcli.corpus.losses import Losses
from tokcli.corpus.skipped import MANIFEST, is_manifest
from tokcli.corpus.sources import Source
from tokcli.dataset.copying import copied
from tokcli.dataset.files import open_id_files, other_tokenizers
from tokcli.dataset.manifest import Manifest, read_manifest
from tokcli.dataset.reader import Dataset
from tokcli.dataset.shards import Marks
from tokcli.dataset.writer import DatasetWriter
from tokcli.engine.decoder import RowDecoder
from tokcli.engine.encoder import EncoderPlan
from tokcli.engine.kernels.blocks import Documents
from tokcli.engine.kernels.rows import Column, Kind, Rows
from tokcli.jobs.encode.plan import Plan
from tokcli.jobs.encode.settings import EncodeSettings
from tokcli.jobs.settings import load_tokenizer, paths_in
from tokcli.rows.stages import Stage
from tokcli.rows.table import IDS, VAL, Table

_PROBE = "The Ferry left, at 12:30.\n\n\tL'été  猫".encode()
_LAYOUT = ("format", "dtype", "shard_tokens", "val_fraction", "seed", "checksum")
# These settings say how the text was read and chosen, which may differ from one addition to the next.
_OF_THE_INPUT = (
    "reading",
    "reading_by_source",
    "text",
    "two_files",
    "shuffle",
    "mixture",
    "appended",
    "from",
    "revision",
    "slices",
)


class _Stored(NamedTuple):
    """Whole documents of a dataset, which a worker decodes."""

    table: Table
    name: str
    first: int
    marks: Marks
    decoder: RowDecoder
    errors: str

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets the text, which is smaller than a decoder."""
        return ParsedBlock, tuple(self.parse())

    def parse(self) -> ParsedBlock:
        rows = [self.marks.stripped(cell) for cell in self.table.columns[IDS].cells()]
        # No UTF-8 has this byte, but ids of single bytes may.
        texts = self.decoder.decode(Rows(*Column.of(Kind.INTEGERS, rows)[1:]), b"\xff").split(b"\xff")[:-1]
        texts = texts if len(texts) == len(rows) else [self.decoder.decode(Rows.single(row), b"") for row in rows]
        texts = texts if self.errors == "bytes" else [text.decode(errors="replace").encode() for text in texts]
        origin = Origin(self.name, range(self.first + 1, self.first + len(rows) + 1), noun="document")
        stored = self.table._replace(columns={})
        return ParsedBlock(Documents.of(texts), [origin], 2 * self.table.tokens, Losses(), stored=stored)


@dataclass
class From(Stage):
    """Gives the documents of a dataset as text, and has their rows keep their splits and origins."""

    dataset: Dataset
    errors: str

    @classmethod
    def opened(cls, settings: EncodeSettings) -> "From":
        old, files = load_tokenizer(settings.from_tokenizer), open_id_files(paths_in(settings.inputs), None)
        for problem in other_tokenizers(files, old):
            stop(f"{problem}; name that one with {flag('--from')}")
        for file in (file for file in files if file.settings.keys() & {"chat", "target"}):
            raise UsageError(f"{file.source.name} has conversations or pairs, not texts; encode their own files again")
        for file in (file for file in files if "pack" in file.settings):
            if not (file.format.is_flat or file.format.holds_columns):
                raise UsageError(f"{file.source.name} has several texts in each document; encode their own files again")
        stage = cls(Dataset(files, old), settings.errors)
        if stage._decoder.decode(EncoderPlan(old).new_encoder().encode(Documents.of([_PROBE])).rows, b"") != _PROBE:
            stop(f"the tokenizer of {flag('--from')} does not give a text back as it was; encode the text itself")
        return stage

    @property
    def val_fraction(self) -> float | None:
        """Its only use is to say that there is a second split."""
        files = self.dataset.files
        share = sum(file.source.size or 1 for file in files if file.split == VAL) / sum(
            one.source.size or 1 for one in files
        )
        return (files[0].settings.get("val_fraction") or share) if 0 < share < 1 else None

    @cached_property
    def _decoder(self) -> RowDecoder:
        assert self.dataset.pipeline
        return RowDecoder(self.dataset.pipeline)

    def __reduce__(self) -> tuple[Any, ...]:
        return From, (self.dataset, self.errors)

    def described(self) -> dict[str, Any]:
        return {"from": True}

    def places(self) -> list[Place]:
        return [Stream(self._blocks())]

    def with_block(self, table: Table, block: ParsedBlock) -> Table:
        stored: Table = block.stored
        origins = stored.origin_column()
        origins = origins if table.documents is None else origins.take(table.documents)  # type: ignore[arg-type]
        return table._replace(split=stored.split if self.val_fraction else table.split, origins=origins, trace=None)

    def _blocks(self) -> Iterator[_Stored]:
        parts, number = list[Table](), 0
        for at, table in self.dataset.tables():
            parts.append(table)
            if not table.continues:
                shard, whole = self.dataset.shards[at], Table.joined(parts)._replace(origins=parts[0].origins)
                yield _Stored(whole, shard.name, number, shard.marks, self._decoder, self.errors)
                parts, number = [], number + whole.size


def as_appended(settings: EncodeSettings) -> EncodeSettings:
    """Take the layout that the command does not name from the dataset that it adds to."""
    path = settings.output_path or ""
    places = (f"{path.rstrip('/')}/{MANIFEST}", f"{path}.{MANIFEST}", f"{path.removesuffix('.idx')}.bin.{MANIFEST}")
    if not (place := next(filter(is_manifest, places), None)):
        raise UsageError(f"{path} is not a dataset with a manifest; leave out {flag('--append', True)} to start one")
    old = read_manifest(place).settings
    old |= {"dtype": "uint32" if old["dtype"] == "int32" else old["dtype"], "checksum": old.get("checksum", "sha256")}
    return replace(settings, **{name: old[name] for name in _LAYOUT if not getattr(settings, name)})


class Addition:
    """The full shards stay as they are. The last of each split is written again, with the new rows after its own."""

    def __init__(self, writer: DatasetWriter, plan: Plan, sources: Sequence[Source]) -> None:
        path = writer.target.manifest_path
        self._writer, self._plan, self.earlier = writer, plan, read_manifest(path)
        self._dataset = Dataset(open_id_files([path], None), plan.encoder.pipeline)
        for problem in other_tokenizers(self._dataset.files, plan.encoder.pipeline):
            raise UsageError(f"{problem}; name that one with {flag('-t')}")
        old, new = self.earlier.settings, writer.settings
        if old.keys() & {"max_tokens", "slices"} or not all(file.listing for file in self._dataset.files):
            raise UsageError(
                f"{path} ends inside a document, or was written in slices; add a dataset beside it instead"
            )
        for name in sorted(
            name for name in {*old, *new} if name not in _OF_THE_INPUT and old.get(name) != new.get(name)
        ):
            raise UsageError(f"{path} has another {name} than this command; give the flags that made it")
        if old["reading"].get("keep", []) != new["reading"].get("keep", []):
            raise UsageError(f"{path} has other columns than this command; give the {flag('--keep')} that made it")
        known = {(entry.get("bytes"), entry.get("xxh3_128")) for entry in self.earlier.inputs}
        sizes = {size for size, _ in known}
        earlier_size = {os.path.basename(entry["name"]): entry.get("bytes") for entry in self.earlier.inputs}
        for source in (source for source in sources if source.size and source.is_repeatable):
            if source.size in sizes and (source.size, digest_of(source, sys.maxsize)) in known:
                stop(f"{path} has the text of {source.name} already; leave that out", InputError)
            size = earlier_size.get(os.path.basename(source.name)) or 0
            if 0 < size < (source.size or 0) and (size, digest_of(source, size)) in known:
                problem = f"{path} has the first {size:,} bytes of {source.name} already"
                stop(f"{problem}; add only the rest, or leave out {flag('--append', True)}", InputError)

    def write(self, progress: Progress) -> Manifest:
        writer, earlier, dataset = self._writer, self.earlier, self._dataset
        lasts = sorted({shard.split: at for at, shard in enumerate(earlier.shards)}.values())
        first = earlier.source_documents or earlier.rows
        plan = replace(self._plan.from_row(first), first_input=len(dataset.inputs))
        with Background(plan.workers) as background:
            writer.begin_after([shard for at, shard in enumerate(earlier.shards) if at not in lasts], background)
            with allowing_lossy(None):  # The new manifest would vouch for any damage.
                for table in copied(dataset, lasts, writer.target, plan.workers):
                    writer.put(table)
            before = writer.documents
            plan.deliver(plan.tables(writer, progress, first), writer.put)
            manifest = writer.finish()
        counts = {
            split: earlier.documents[split] + count - before[split] for split, count in manifest.documents.items()
        }
        settings = manifest.settings | {"appended": earlier.settings.get("appended", 0) + 1}
        return manifest._replace(
            settings=settings, inputs=dataset.inputs + self._named_apart(manifest), documents=counts
        )

    def _named_apart(self, added: Manifest) -> list[dict[str, Any]]:
        """A run names its inputs from their own folder, so june/a.jsonl and july/a.jsonl would be one source."""
        entries = added.inputs or [{"name": "--text"}]
        if {entry["name"] for entry in self._dataset.inputs}.isdisjoint(entry["name"] for entry in added.inputs):
            return entries
        return [
            entry
            | {"name": os.sep.join(os.path.abspath(source.name).split(os.sep)[-2 - entry["name"].count(os.sep) :])}
            if source.path
            else entry
            for entry, source in zip(entries, self._writer.inputs.originals, strict=True)
        ]
