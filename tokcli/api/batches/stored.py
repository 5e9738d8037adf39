"""A dataset that `encode` wrote, read as documents of ids, with what was put around each taken off again."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import orjson

from tokcli.api.batches.feed import ReadFile
from tokcli.api.batches.pieces import Divisible, cut, uncut
from tokcli.core.errors import InputError, UsageError
from tokcli.core.limits import LIMITS
from tokcli.corpus.blocks import Origin, ParsedBlock, blocks_in
from tokcli.corpus.framing import FindBoundary, no_boundary
from tokcli.corpus.losses import Losses
from tokcli.dataset.blocks import IdReader, rows_between
from tokcli.dataset.decoding import IdParser
from tokcli.dataset.files import IdFile, for_training, open_id_files
from tokcli.dataset.formats.base import IdBlock
from tokcli.engine.encoder import Encoded
from tokcli.engine.kernels.blocks import Documents, pack, unpack
from tokcli.engine.kernels.rows import Rows, RowTemplate
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.formats.fingerprint import fingerprint
from tokcli.rows.chat.task import ConversationTask, Labelled
from tokcli.rows.fit import Rule
from tokcli.rows.pairs import PairTask
from tokcli.rows.table import Table
from tokcli.rows.tasks import ColumnTask, TextTask

_TEXT_PER_ID = 5  # bytes, roughly; it only spreads the rows of one piece over its time
_USES = {
    "text": "texts; use causal_batches, or padded_batches",
    "chat": "conversations; use padded_batches with chat=True",
    "pairs": "pairs; use pair_batches",
}


class StoredDataset(NamedTuple):
    """The files of an encoded dataset, opened as the input of a stream of batches."""

    files: list[IdFile]
    kind: str

    @classmethod
    def open(cls, paths: list[str], kind: str) -> "StoredDataset":
        """Held-out shards are read only if they are named by themselves."""
        files = open_id_files(paths, None)
        for file in files:
            if not file.listing:
                raise InputError(f"{file.source.name} does not agree with its manifest; encode it again")
            settings = _settings(file)
            is_chat = "chat" in settings and file.format.holds_columns  # the other formats have no labels
            if kind != (held := "pairs" if "target" in settings else "chat" if is_chat else "text"):
                raise UsageError(f"{file.listing.path} is a dataset of {_USES[held]}")
        return cls(for_training(files, paths), kind)

    def require_tokenizers(self, task: ColumnTask) -> None:
        sides = task, task.target if isinstance(task, PairTask) else task
        source, target = (fingerprint(side.pipeline)["sha256"] for side in sides)
        for listing in filter(None, (file.listing for file in self.files)):
            stored = listing.manifest.tokenizer, listing.manifest.settings.get("target", listing.manifest.tokenizer)
            if [source, target] != [side["sha256"] for side in stored]:
                raise UsageError(f"{listing.path} says that another tokenizer made these ids; give that one")

    def readers(self, pipeline: Pipeline) -> list[ReadFile]:
        read = self._reader(pipeline)
        return [partial(read, run) for run in self._runs()]

    def divisible(self, pipeline: Pipeline) -> list[tuple[int, Divisible]]:
        """List the runs of shards, each with the number of the path that named it."""
        read, each = self._reader(pipeline), 2 if self.kind == "pairs" else 1
        return [(run[0].source.input, _divisible(run, read, each)) for run in self._runs()]

    def _runs(self) -> list[list[IdFile]]:
        """Shards whose documents run on from one into the next are read as one file."""
        runs: list[list[IdFile]] = []
        for file in self.files:
            if runs and runs[-1][-1].continues:
                runs[-1].append(file)
            else:
                runs.append([file])
        return runs

    def _reader(self, pipeline: Pipeline) -> "_ReadShards":
        if self.kind == "text" and not any(
            "pack" in _settings(file) and file.format.holds_columns for file in self.files
        ):
            return partial(_read_texts, IdParser(pipeline))
        return partial(_read_records, self.kind)


_ReadShards = Callable[[list[IdFile], FindBoundary], Iterator[ParsedBlock]]


def _divisible(run: list[IdFile], read: _ReadShards, each: int) -> Divisible:
    first, around = run[0], _Around(_settings(run[0]))
    size = max(sum(file.source.size or 0 for file in run), 1)
    is_flat, between = first.format.is_flat, around.tail + around.head
    # Where a document starts with the token that ends one, two in a row do not show which is which.
    has_clear_ends = bool(around.row_size or (between and around.head != around.tail))
    has_ranges = (first.format.is_binary or first.format.is_text) and not first.source.has_compression_suffix
    can_cut = has_ranges and (has_clear_ends or not is_flat)

    def read_range(start: int, end: int, find_boundary: FindBoundary) -> Iterator[ParsedBlock]:
        return read(rows_between(run, start, end, between, around.row_size, len(around.tail)), find_boundary)

    def read_whole(find_boundary: FindBoundary) -> Iterator[tuple[ParsedBlock, float]]:
        tokens, done = sum(file.listing.shard.tokens for file in run if file.listing), 0
        for block in read(run, find_boundary):
            done += len(block.documents.data) // (8 if "chat" in _settings(first) else 4)
            done += (block.documents.size - block.documents.continues) * len(between) // 4
            yield block, min(done / max(tokens, 1), 1)

    return Divisible(
        size, lambda start, end: cut(start, end, read_range) if can_cut else uncut(start, end, size, each, read_whole)
    )


class _Around:
    """The ids that were put around each row."""

    def __init__(self, stored: dict[str, Any]) -> None:
        template = RowTemplate(**stored["around"])
        if "pack_padding" in stored:
            template = template._replace(pad=stored["pack_padding"], max_length=stored["pack"])
        self.head, self.tail = pack(template.head), pack(template.tail)
        self.pad = b"" if template.pad is None else pack([template.pad])
        self.row_size = len(self.pad) * (template.max_length or 0)

    def row_end(self, data: bytes, start: int, skipped: int) -> int:
        """Find where the row at `start` ends in bare ids, or return 0. Its first `skipped` bytes are no end."""
        if self.row_size:
            return start + self.row_size if start + self.row_size <= len(data) else 0
        found = data.find(between := self.tail + self.head, start + skipped) if self.tail or self.head else -1
        while found > 0 and found % 4:
            found = data.find(between, found + 1)
        return 0 if found < 0 else found + len(self.tail)

    def stripped(self, row: bytes, *, opens: bool = True, closes: bool = True) -> bytes:
        end = len(row)
        while closes and self.pad and row.endswith(self.pad, 0, end):
            end -= 4
        row = row[:end].removeprefix(self.head) if opens else row[:end]
        return row.removesuffix(self.tail) if closes else row


def _read_texts(parser: IdParser, files: list[IdFile], find_boundary: FindBoundary) -> Iterator[ParsedBlock]:
    if not files:
        return
    around, is_flat = _Around(_settings(files[0])), files[0].format.is_flat
    held, number, resumes, width = b"", 1, False, files[0].width or 4

    def block(rows: list[bytes], name: str, *, continues: bool = False) -> ParsedBlock:
        nonlocal number, resumes
        texts = [around.stripped(row, opens=not resumes, closes=not continues) for row in rows]
        documents = Documents.of(texts)._replace(resumes=resumes, continues=continues)
        origin = Origin(name, range(number, number + len(rows)), noun="document")
        number, resumes = number + len(rows) - continues, continues
        size = sum(map(len, rows)) // 4 * (width if files[0].format.is_binary else _TEXT_PER_ID)
        return ParsedBlock(documents, [origin], size, Losses())

    for read in _blocks(files, keeps_records=False):
        parsed = parser.parse(read)
        data, start, rows = held + parsed.ids, 0, list[bytes]()
        if is_flat:
            while end := around.row_end(data, start, 0 if resumes and not rows else len(around.head)):
                rows.append(data[start:end])
                start = end
        else:
            ends = memoryview(parsed.ends).cast("I")
            for end in (len(held) + 4 * end for end in ends[: len(ends) - read.continues]):
                rows.append(data[start:end])
                start = end
        held = data[start:]
        if resumes and rows:
            yield block([rows.pop(0)], read.name)
        if rows:
            yield block(rows, read.name)
        if find_boundary is not no_boundary and len(held) > LIMITS.counted_block and not around.pad:
            kept = len(around.tail) + len(around.head) + 4  # since the row's end may lie across the next block's start
            yield block([held[:-kept]], read.name, continues=True)
            held = held[-kept:]
    if held:
        yield block([held], files[-1].source.name)


def _read_records(kind: str, files: list[IdFile], find_boundary: FindBoundary) -> Iterator[ParsedBlock]:
    if not files:
        return
    settings, number = _settings(files[0]), 1
    source, target = _Around(settings), _Around(settings.get("target", settings))
    for read in _blocks(files, keeps_records=True):
        texts, numbers = list[bytes](), list[int]()
        for line in read.data.splitlines():
            for ids, labels in _sequences(line, kind, read.name):
                if kind == "pairs":
                    texts += source.stripped(ids), target.stripped(labels)
                elif kind == "text":
                    texts.append(source.stripped(ids))
                else:
                    size = _unpadded_size(ids, labels, source.pad)
                    texts.append(ids[:size] + labels[:size])
            numbers += [number] * (len(texts) - len(numbers))
            number += 1
        yield ParsedBlock(Documents.of(texts), [Origin(read.name, numbers, noun="row")], len(read.data), Losses())


def _sequences(line: bytes, kind: str, name: str) -> list[tuple[bytes, bytes]]:
    """Return a row's ids and labels, or those of each sequence in it if it is packed."""
    try:
        record = orjson.loads(line)
        if "chosen_ids" in record and "input_ids" not in record:
            raise UsageError(
                f"{name} holds preference pairs, which have no place in these batches; give it to a trainer"
            )
        ids, labels = (
            Rows.of([row], signed=True).ids for row in (record["input_ids"], () if kind == "text" else record["labels"])
        )
        edges = (
            accumulate((4 * length for length in record["seq_lengths"]), initial=0) if "seq_lengths" in record else ()
        )
        return [(ids[start:end], labels[start:end]) for start, end in pairwise(edges)] or [(ids, labels)]
    except UsageError:
        raise
    except (ValueError, LookupError, TypeError, OverflowError):
        raise InputError(f"{name}: a row has no ids and labels; encode it again") from None


def _unpadded_size(ids: bytes, labels: bytes, pad: bytes) -> int:
    """Padding has no label, which tells it from an EOS with the same id."""
    size = len(ids)
    while pad and ids.endswith(pad, 0, size) and labels[size - 1] == 0xFF:
        size -= 4
    return size


def _blocks(files: Iterable[IdFile], *, keeps_records: bool) -> Iterator[IdBlock]:
    reader = IdReader(lambda file: file.width or 4, LIMITS.counted_block, keeps_records=keeps_records)
    for file in (file if file.source.span else file.checksummed(None) for file in files):
        yield from (block.parse() for block in blocks_in(reader.places([file])))
        file.check_checksums()


def _settings(file: IdFile) -> dict[str, Any]:
    assert file.listing
    return file.listing.manifest.settings


class StoredTask(TextTask):
    """Cuts and pads documents that are packed ids already."""

    def __init__(self, pipeline: Pipeline, rule: Rule) -> None:
        super().__init__(pipeline, rule)
        self.holds_gil, self._unknown = False, None  # What became UNK was counted when it was stored.

    def new_encoder(self) -> Callable[[ParsedBlock], Table]:
        def arrange(block: ParsedBlock) -> Table:
            rows = Rows(block.documents.data, pack(end // 4 for end in unpack(block.documents.ends)))
            return self._table(block, Encoded(rows, 0, 0))

        return arrange


class StoredChatTask(ConversationTask):
    """Cuts and pads documents that are packed ids, each followed by as many labels."""

    def label(self, records: list[bytes]) -> list[list[Labelled]]:
        return [[Labelled(data[: len(data) // 2], data[len(data) // 2 :])] for data in records]
