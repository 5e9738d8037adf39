"""What exists only so that a position of tokcli 0.1 or 0.2 goes on in the order that it recorded.

Those gave each rank and worker a share of its own, read stored data from start to end as they read text, and packed a
batch at a time.
"""

import os
import random
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from tokcli.api.batches.corpus import Corpus
from tokcli.api.batches.cursor import Cursor, Position, Step
from tokcli.api.batches.feed import RankShare, ReadFile
from tokcli.api.batches.kinds import PaddedKind
from tokcli.api.batches.pieces import Divisible, cut, uncut
from tokcli.api.batches.road import Road
from tokcli.core.limits import LIMITS
from tokcli.corpus.blocks import Origin, ParsedBlock, blocks_in
from tokcli.corpus.framing import LINE_END, Delimiter, FindBoundary, no_boundary
from tokcli.corpus.listing import open_paths
from tokcli.corpus.losses import Losses
from tokcli.corpus.ranges import next_start, overlaps, span_between
from tokcli.corpus.sources import Source, Span
from tokcli.dataset.blocks import IdReader
from tokcli.dataset.decoding import IdParser
from tokcli.dataset.files import IdFile
from tokcli.dataset.formats.base import IdBlock
from tokcli.dataset.shards import Marks, sequences
from tokcli.engine.kernels.blocks import Documents, pack, unpack
from tokcli.engine.kernels.rows import Column, Kind, Rows, lengths_of, to_binary
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.jobs.settings import listed, paths_in
from tokcli.rows.packing import packed_rows
from tokcli.rows.table import IDS, LABELS, LENGTHS, Table
from tokcli.rows.tasks import ColumnTask

_TEXT_PER_ID = 5  # bytes, roughly; it only spreads the rows of one piece over its time
_ONCE_LEFT_OUT = ("state.json", "README.md", "dataset_info.json", "dataset_infos.json", "dataset_dict.json")


def road_for(saved: Mapping[str, Any], road: Road, rank: RankShare) -> Road | None:
    """Return the road of a position that has no revision, trying each way in which its files may have been listed."""
    if not (isinstance(saved, Mapping) and isinstance(order := saved.get("order"), Mapping)) or "revision" in order:
        return None
    kind = replace(road.kind, revision=0)
    kind = _PackedKind(**vars(kind)) if isinstance(kind, PaddedKind) and kind.pack else kind
    corpus = _Corpus(**vars(replace(road.corpus, is_unit_implied=False, part_sizes={}, divide=order.get("divide"))))
    roads = [
        replace(road, kind=kind, corpus=replace(corpus, left_out=left_out))
        for left_out in (None, (), _ONCE_LEFT_OUT[1:], _ONCE_LEFT_OUT)
    ]
    return next((one for one in roads if one.order(rank) == order), roads[0])


@dataclass(frozen=True, kw_only=True)
class _PackedKind(PaddedKind):
    """The emptiest rows of a pool wait for the next, as many as would not fill a batch. A position holds their ids."""

    def steps(self, cursor: Cursor, task: ColumnTask, start: Position, ranks: int, seed: str | None) -> Iterator[Step]:
        assert self.pack and self.batch_size
        size, is_last = self.batch_size, False
        while not is_last:
            fresh, is_last = self._pool(cursor, self.pack * size)
            if not (tables := [table for table in (_waiting(start.rest), fresh) if table.size]):
                return
            rows = packed_rows(pool := Table.joined(tables), self.pack)
            spare = 0 if is_last and not self.drop_last else rows.size % size
            emptiest = np.sort(lengths_of(rows.ends).argsort(kind="stable")[:spare])
            full = np.delete(np.arange(rows.size), emptiest)
            batches = [full[at : at + size] for at in range(0, len(full), size)]
            if seed is not None:
                random.Random(f"{seed} {pool.size} {fresh.tokens}").shuffle(batches)
            for number in range(start.batches, len(batches)):
                arrays = partial(self._of_rows, rows.take(batches[number]), task)
                yield Step(len(batches[number]), arrays, start._replace(batches=number + 1))
            start = cursor.position._replace(rest=_held(rows.take(emptiest)))


def _held(rows: Table) -> bytes:
    """Put the documents of packed rows in one array: their number, each one's two lengths, and their ids and labels."""
    edges = list(accumulate((4 * length for length in unpack(rows.columns[LENGTHS].data)), initial=0))
    cells = [rows.rows(name).ids[start:end] for start, end in pairwise(edges) for name in (IDS, LABELS)]
    return pack([len(cells) // 2, *(len(cell) // 4 for cell in cells)]) + b"".join(cells) if cells else b""


def _waiting(held: bytes) -> Table:
    count = 2 * unpack(held)[0] if held else 0
    edges = accumulate((4 * length for length in unpack(held)[1 : 1 + count]), initial=4 + 4 * count)
    cells = [held[start:end] for start, end in pairwise(edges)]
    labels = {LABELS: Column.of(Kind.INTEGERS, cells[1::2])} if any(cells[1::2]) else {}
    return Table.of(Rows(*Column.of(Kind.INTEGERS, cells[::2])[1:]), None, **labels)


@dataclass(frozen=True)
class _Corpus(Corpus):
    """The input as it was listed, divided and read then."""

    left_out: tuple[str, ...] | None = None  # Only files of these names are not data.

    @property
    def has_shares(self) -> bool:
        return True

    @property
    def divides_files(self) -> bool:
        return self.divide == "files"

    @property
    def block_size(self) -> int:
        return LIMITS.counted_block

    def outline(self) -> list[Any]:
        return [(os.path.basename(source.name), source.size) for source in self.sources()]

    def _files(self) -> list[Source]:
        settings = self.settings
        if self.left_out is None or self.stored or settings.target or self.items is not None:
            return super()._files()
        found = open_paths(
            paths_in(settings.inputs), listed(settings.glob), replace(self.options, records_as_text=True)
        )
        return [source for source in found if os.path.basename(source.name) not in self.left_out]

    def readers(self, pipeline: Pipeline) -> list[ReadFile]:
        return [partial(self._reader(pipeline), run) for run in self._runs()] or super().readers(pipeline)

    def _divisible(self, pipeline: Pipeline, is_fine: bool) -> list[tuple[int, Divisible]]:
        runs = [
            (run[0].source.input, _divisible(run, self._reader(pipeline), self.documents_each)) for run in self._runs()
        ]
        return runs or super()._divisible(pipeline, is_fine)

    def _runs(self) -> list[Sequence[IdFile]]:
        """Shards whose documents run on from one into the next are read as one file."""
        stops = [at for at, file in enumerate(self.stored, 1) if not file.continues]
        return [self.stored[start:stop] for start, stop in pairwise((0, *stops))]

    def _reader(self, pipeline: Pipeline) -> "_ReadShards":
        is_packed = any("pack" in file.settings and file.format.holds_columns for file in self.stored)
        is_text = self.holds == "text" and not is_packed
        return partial(_read_texts, IdParser(pipeline)) if is_text else partial(_read_records, self.holds)


_ReadShards = Callable[[Sequence[IdFile], FindBoundary], Iterator[ParsedBlock]]


def _divisible(run: Sequence[IdFile], read: _ReadShards, each: int) -> Divisible:
    first, around = run[0], _Around(run[0].settings)
    size = max(sum(file.source.size or 0 for file in run), 1)
    is_flat, between = first.format.is_flat, around.tail + around.head
    # Where a document starts with the token that ends one, two in a row do not show which is which.
    has_clear_ends = bool(around.row_size or (between and around.head != around.tail))
    has_ranges = (first.format.is_binary or first.format.is_text) and not first.source.has_compression_suffix
    can_cut = has_ranges and (has_clear_ends or not is_flat)

    def read_range(start: int, end: int, find_boundary: FindBoundary) -> Iterator[ParsedBlock]:
        return read(_rows_between(run, start, end, between, around.row_size, len(around.tail)), find_boundary)

    def read_whole(find_boundary: FindBoundary) -> Iterator[tuple[ParsedBlock, float]]:
        tokens, done = sum(file.listing.shard.tokens for file in run if file.listing), 0
        for block in read(run, find_boundary):
            done += len(block.documents.data) // (8 if "chat" in first.settings else 4)
            done += (block.documents.size - block.documents.continues) * len(between) // 4
            yield block, min(done / max(tokens, 1), 1)

    return Divisible(
        size,
        lambda start, end: (
            cut(start, end, LIMITS.batch_piece, read_range) if can_cut else uncut(start, end, size, each, read_whole)
        ),
    )


class _Around:
    """The ids that were put around each row."""

    def __init__(self, stored: dict[str, Any]) -> None:
        self.stripped = (marks := Marks.of(stored)).stripped
        self.head, self.tail, self.row_size = pack(marks.head), pack(marks.tail), 4 * marks.row

    def row_end(self, data: bytes, start: int, skipped: int) -> int:
        """Find where the row at `start` ends in bare ids, or return 0. Its first `skipped` bytes are no end."""
        if self.row_size:
            return start + self.row_size if start + self.row_size <= len(data) else 0
        found = data.find(between := self.tail + self.head, start + skipped) if self.tail or self.head else -1
        while found > 0 and found % 4:
            found = data.find(between, found + 1)
        return 0 if found < 0 else found + len(self.tail)


def _read_texts(parser: IdParser, files: Sequence[IdFile], find_boundary: FindBoundary) -> Iterator[ParsedBlock]:
    if not files:
        return
    around, is_flat = _Around(files[0].settings), files[0].format.is_flat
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
        if find_boundary is not no_boundary and len(held) > LIMITS.counted_block and not around.row_size:
            kept = len(around.tail) + len(around.head) + 4  # since the row's end may lie across the next block's start
            yield block([held[:-kept]], read.name, continues=True)
            held = held[-kept:]
    if held:
        yield block([held], files[-1].source.name)


def _read_records(kind: str, files: Sequence[IdFile], find_boundary: FindBoundary) -> Iterator[ParsedBlock]:
    if not files:
        return
    settings, number = files[0].settings, 1
    source, target = _Around(settings), _Around(settings.get("target", settings))
    for read in _blocks(files, keeps_records=True):
        texts, numbers = list[bytes](), list[int]()
        for line in read.data.splitlines():
            for ids, labels in sequences(line, read.name, settings):
                texts += [ids + (labels or b"")] if kind == "chat" else [source.stripped(ids)]
                texts += [target.stripped(labels or b"")] if kind == "pairs" else []
            numbers += [number] * (len(texts) - len(numbers))
            number += 1
        yield ParsedBlock(Documents.of(texts), [Origin(read.name, numbers, noun="row")], len(read.data), Losses())


def _blocks(files: Iterable[IdFile], *, keeps_records: bool) -> Iterator[IdBlock]:
    reader = IdReader(lambda file: file.width or 4, LIMITS.counted_block, keeps_records=keeps_records)
    for file in (file if file.source.span else file.checksummed(None) for file in files):
        yield from (block.parse() for block in blocks_in(reader.places([file])))
        file.check_checksums()


def _rows_between(
    run: Sequence[IdFile], start: int, end: int, separator: bytes, row_size: int, tail_size: int
) -> list[IdFile]:
    """Return the shards with the spans of those rows. The offsets count through all the shards of the run.

    In the flat formats, rows are `row_size` long, or else are told apart by the `separator`, whose first `tail_size`
    belongs to the row before. These three are of packed ids.
    """
    first, source = run[0], run[0].source
    assert source.file
    if first.format.is_flat:
        return _FlatRun(run).between(start, end, separator, row_size, tail_size)
    if not first.format.is_indexed:  # An index's reader moves the ends itself.
        start, end = span_between(source.file, LINE_END, start, end)[:2]
    return [first._replace(source=source._replace(span=Span(start, end)))] if start < end else []


class _FlatRun:
    """The ids of shards whose rows run on from one into the next. Its offsets leave out the headers."""

    def __init__(self, run: Sequence[IdFile]) -> None:
        self._run, self._width = run, run[0].width or 4
        self._header = len(run[0].format.header(0, self._width))
        self._starts = list(accumulate(((file.source.size or 0) - self._header for file in run), initial=0))

    def between(self, start: int, end: int, separator: bytes, row_size: int, tail_size: int) -> list[IdFile]:
        width, total = self._width, self._starts[-1]
        with_headers, step = total + len(self._run) * self._header, row_size // 4 * width

        def moved(offset: int) -> int:
            offset = offset * total // max(with_headers, 1) // width * width
            if step or offset in (0, total):
                return min(offset + -offset % (step or 1), total)
            mark = to_binary(separator, width)
            delimiter = Delimiter(re.compile(re.escape(mark)), len(mark), may_overlap=True, alignment=width)
            after = next_start(self._read, delimiter, offset, total)
            return total if after is None else min(after - len(mark) + tail_size // 4 * width, total)

        return [
            file._replace(source=file.source._replace(span=Span(first, last)))
            for file, first, last in self._spans(moved(start), moved(end))
        ]

    def _spans(self, start: int, end: int) -> Iterator[tuple[IdFile, int, int]]:
        for index, first, last in overlaps(self._starts, start, end):
            yield self._run[index], first + self._header, last + self._header

    def _read(self, start: int, end: int) -> bytes:
        spans = self._spans(start, end)
        return b"".join(file.source.file.read(first, last) for file, first, last in spans if file.source.file)
