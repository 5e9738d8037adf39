"""One shard, read at any token or document. No id is given out before it has been checked.

A binary shard is read where it lies. Any other is read in order, or is parsed into a temporary file when it is first
wanted at some place.
"""

import os
import threading
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import orjson
from numpy.typing import NDArray

from tokcli.core.errors import InputError, UsageError, flag, stop
from tokcli.core.limits import LIMITS
from tokcli.corpus.blocks import blocks_in
from tokcli.dataset.blocks import IdReader, checked_header, with_format
from tokcli.dataset.decoding import IdParser
from tokcli.dataset.files import IdFile, apparent_width
from tokcli.dataset.formats.base import Header
from tokcli.dataset.sidecar import Sidecar
from tokcli.engine.kernels.blocks import pack
from tokcli.engine.kernels.rows import Column, Kind, Rows, RowTemplate, ends_of, lengths_of
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.rows.table import IDS, LABELS, PREFERENCE_IDS, Table
from tokcli.storage import files
from tokcli.storage.scratch import Scratch

Array = NDArray[Any]

_SAMPLE = 1 << 18  # tokens, in which another tool's separator is looked for
_READ_AHEAD = 1 << 18  # bytes


class Marks(NamedTuple):
    """The ids that were put around each document, and the padding of rows that all have one length."""

    head: list[int]
    tail: list[int]
    pad: int | None = None
    row: int = 0

    @classmethod
    def of(cls, settings: dict[str, Any]) -> "Marks":
        template = RowTemplate(**settings["around"])
        if "pack_padding" in settings:
            return cls(template.head, template.tail, settings["pack_padding"], settings["pack"])
        return cls(template.head, template.tail, template.pad, 0 if template.pad is None else template.max_length or 0)

    def opening(self, ids: Array) -> Array:
        """Tell for each id but the first whether it starts a document."""
        if not (self.head or self.tail):
            return np.zeros(len(ids) - 1, np.bool_)
        opens: Array = ids[:-1] == self.tail[-1] if self.tail else ids[1:] == self.head[0]
        return opens & (ids[1:] == self.head[0]) if self.head and self.tail else opens

    def stripped(self, row: bytes, *, opens: bool = True, closes: bool = True) -> bytes:
        """Take the marks off some packed ids."""
        end, pad = len(row), pack([] if self.pad is None else [self.pad])
        while closes and pad and row.endswith(pad, 0, end):
            end -= 4
        row = row[:end].removeprefix(pack(self.head)) if opens else row[:end]
        return row.removesuffix(pack(self.tail)) if closes else row


class ShardReader:
    """What every kind of shard has. Its documents are numbered from 0, and come in pages."""

    resumes = False  # Its first document is the rest of one that the shard before began.
    is_flat = False

    def __init__(self, file: IdFile, pipeline: Pipeline | None) -> None:
        """With a `pipeline`, the ids of a file that no manifest vouches for have to be that tokenizer's."""
        self.file, self.name, self._pipeline = file, file.source.name, pipeline
        self.first = self  # of the shards that run on into this one
        self._pages: dict[int, Array] = {}
        self._origins_of = lru_cache(2)(lambda page: self.sidecar and self.sidecar.origins(page))

    @cached_property
    def has_origins(self) -> bool:
        """A copy such as `cp shards/* .` leaves the sidecar behind, so a dataset is whole without it."""
        return bool((path := self.file.sidecar_path) and files.exists(path))

    @cached_property
    def sidecar(self) -> Sidecar | None:
        if not (self.file.listing and self.has_origins):
            return None
        return Sidecar(files.file_at(self.file.sidecar_path), self.file.listing.shard.files[0].checksum)

    @cached_property
    def marks(self) -> Marks:
        """Of another tool's file, the first tokens have to tell."""
        if self.file.listing:
            return Marks.of(self.file.settings)
        if self.first is not self:
            return self.first.marks
        ids, pipeline = self.ids(0, min(self.tokens, _SAMPLE)), self._pipeline
        if not self.is_flat:
            edges = np.unique(self.edges(0)[: 1 + int(self.edges(0).searchsorted(len(ids)))].clip(0, len(ids)))
            sides = [
                set(side.tolist()) for side in (ids[edges[:-1]], ids[edges[1 : -1 if len(edges) > 2 else None] - 1])
            ]
            head, tail = ([id_ for id_ in side if len(side) == 1 and self._may_part(id_, ids)] for side in sides)
            return Marks(head, tail)
        ends = [*ids[:1].tolist(), *self.ids(max(self.tokens - 1, 0), self.tokens).tolist()]
        known = [id_ for role in ("eos", "bos") if pipeline and (id_ := pipeline.role_id(role)) is not None]
        # llm.c's shards start anywhere in a document, and most tokenizers have their separator last.
        others = [int(ids.max())] if len(ids) and np.count_nonzero(ids == ids.max()) > max(len(ids) >> 13, 2) else []
        for id_ in (id_ for id_ in (*known, *sorted(ends)[::-1], *others) if id_ in ids and self._may_part(id_, ids)):
            is_last = self.file.format.separator == "eos" and (ends[1] == id_ or ends[0] != id_)
            is_last = id_ == known[0] if len(set(known)) == 2 and id_ in known else is_last
            return Marks([], [id_]) if is_last else Marks([id_], [])
        return Marks([], [])

    def _may_part(self, id_: int, ids: Array) -> bool:
        """Without a tokenizer, the special tokens are taken to be the first few or the last few."""
        return id_ in self._pipeline.special_ids if self._pipeline else not 3 < id_ < int(ids.max()) - 1

    @property
    def tokens(self) -> int:
        raise NotImplementedError

    @property
    def documents(self) -> int:
        return len(self.edges(0)) - 1

    def ids(self, start: int, stop: int) -> Array:
        raise NotImplementedError

    def labels(self, number: int) -> bytes:
        raise NotImplementedError

    def tables(self) -> Iterator[Table]:
        """Yield all documents in order. A long one comes in parts, and the last never `continues`."""
        raise NotImplementedError

    def edges(self, page: int) -> Array:
        """Return where the documents of a page start, and then where its last ends."""
        if page not in self._pages:
            self._pages[page] = self._find_edges(page)
        return self._pages[page]

    def _find_edges(self, page: int) -> Array:
        raise NotImplementedError

    @cached_property
    def _paged(self) -> Sidecar | None:
        return self.sidecar if self.is_flat else None

    def span(self, number: int) -> tuple[int, int]:
        page, at = divmod(number, self._paged.page_size) if self._paged else (0, number)
        start, stop = self.edges(page)[at : at + 2].tolist()
        return start, stop

    def document_at(self, token: int) -> int:
        paged = self._paged
        page = int(paged.page_starts.searchsorted(token, "right")) - 1 if paged else 0
        return (page * paged.page_size if paged else 0) + int(self.edges(page).searchsorted(token, "right")) - 1

    def marked(self, start: int, stop: int) -> tuple[Array, Array]:
        """Return some ids, and which of them start a document."""
        opens = np.zeros(stop - start, np.bool_)
        first, last = self.document_at(start), self.document_at(stop - 1)
        size = self._paged.page_size if self._paged else last + 1
        for page in range(first // size, last // size + 1):
            starts = self.edges(page)[max(first - page * size, 0) : min(last + 1 - page * size, size)] - start
            opens[starts[starts >= 0]] = True
        opens[0] &= bool(start) or not self.resumes
        return self.ids(start, stop), opens

    def origins(self, first: int, stop: int) -> Array | None:
        """Return the origins of some documents, unless they were not recorded."""
        if not self.sidecar:
            return None
        size = self.sidecar.page_size
        pages = [np.zeros(0, np.int64), *map(self._origins_of, range(first // size, -(-stop // size)))]
        return np.concatenate(pages)[first % size :][: stop - first]  # type: ignore[arg-type]

    def _require_known(self, ids: Array, first: int) -> None:
        size = self._pipeline.vocab_size if self._pipeline else 1 << 31
        if len(ids) and not (ids.max() < size and (ids.dtype.kind == "u" or ids.min() >= 0)):
            at = int(np.argmax((ids >= size) | (ids < 0)))
            raise InputError(
                f"{self.name}: token {first + at:,} is {ids[at]}, and the tokenizer's ids are 0 to {size - 1}; give "
                "the "
                "tokenizer that made this file, or copy it again"
            )


class BinaryShard(ShardReader):
    """Ids of one width, which are read and checked a chunk at a time."""

    # These are the latest bytes that were read, with their shard and offset. All shards share it, so memory stays flat.
    _latest: tuple["BinaryShard | None", int, bytes] = (None, 0, b"")

    def __init__(self, file: IdFile, pipeline: Pipeline | None, before: ShardReader | None) -> None:
        """The last document `before` it may run on into this shard."""
        assert file.source.file
        self._input, self._before = file.source.file, before
        if listing := file.listing:
            width = file.width or 4
            self.header = Header(len(file.format.header(0, width)), f"<u{width}", listing.shard.tokens)
        else:
            file = with_format(file, head := self._input.read(0, 1 << 14))
            usual = 2 if not pipeline or pipeline.vocab_size <= 1 << 16 else 4
            self.header = checked_header(file, head, file.width or apparent_width(head) or usual)
        super().__init__(file, pipeline)
        self.first = before.first if before else self
        self.is_flat, self._dtype = file.format.is_flat and not self.header.row_ends, np.dtype(self.header.dtype)

    @property
    def width(self) -> int:
        return self._dtype.itemsize

    @property
    def tokens(self) -> int:
        size = (self.file.source.size or 0) - self.header.size
        return size // self.width

    @property
    def documents(self) -> int:
        if self.file.listing and self.file.listing.shard.documents is not None:
            return self.file.listing.shard.documents
        return int(self.sidecar.documents) if self.sidecar else super().documents

    @cached_property
    def resumes(self) -> bool:  # type: ignore[override]
        if not (self.is_flat and self._before and self._before.tokens and self.tokens):
            return False
        if self.sidecar:
            return bool(self.sidecar.resumes)
        if self.marks.row:
            return bool(self._row_start)
        joint = np.append(self._before.ids(self._before.tokens - 1, self._before.tokens), self.ids(0, 1))
        return bool(self.file.listing or self.marks.head or self.marks.tail) and not self.marks.opening(joint)[0]

    def ids(self, start: int, stop: int) -> Array:
        width = self.width
        (shard, offset, data), first, last = BinaryShard._latest, start * width, stop * width
        if shard is not self or first < offset or last > offset + len(data):
            is_in_order = shard is self and offset <= first <= offset + len(data) and not self._input.is_remote
            offset, data = self._read(first, max(last, (first + _READ_AHEAD) * is_in_order))
            BinaryShard._latest = self, offset, data
        return np.frombuffer(data, self._dtype, stop - start, first - offset)

    def _read(self, first: int, last: int) -> tuple[int, bytes]:
        sidecar, width = self._checked_by, self.width
        step = sidecar.chunk_size if sidecar else width
        first, last = first - first % step, min(last + -last % step, self.tokens * width)
        data = self._input.fetch(self.header.size + first, self.header.size + last)
        for at in sidecar.damaged_at(first, data) if sidecar else ():
            stop(
                f"{self.name} does not have the checksum of its bytes from {self.header.size + at:,} on; copy it "
                "again, or encode it again"
            )
        if not self.file.names_tokenizer:
            self._require_known(np.frombuffer(data, self._dtype), first // width)
        return first, data

    def check_header(self) -> None:
        """Reading goes by the manifest, so it would not notice a damaged header, on which other programs rely."""
        if self.file.listing and self._input.read(0, self.header.size) != self.file.format.header(
            self.tokens, self.width
        ):
            stop(f"{self.name}: its header is damaged; copy the file again")

    @cached_property
    def _checked_by(self) -> Sidecar | None:
        """With no checksums for its chunks, all of the shard is checked before any of it is used."""
        if not self.sidecar:
            self.file.check_ahead()
        return self.sidecar

    @cached_property
    def _is_told_by_marks(self) -> bool:
        if not self.is_flat:
            return bool(self.sidecar and self.sidecar.is_told)
        return self.sidecar.is_told if self.sidecar else not self.marks.row

    def marked(self, start: int, stop: int) -> tuple[Array, Array]:
        if not self._is_told_by_marks:
            return super().marked(start, stop)
        if start:
            ids = self.ids(start - 1, stop)
            return ids[1:], self.marks.opening(ids)
        return (ids := self.ids(0, stop)), np.append(not self.resumes, self.marks.opening(ids))

    @cached_property
    def _row_start(self) -> int:
        listing = self.file.listing
        assert listing
        before = listing.manifest.shards[: listing.number]
        return -sum(shard.tokens for shard in before if shard.split == listing.shard.split) % self.marks.row

    def _find_edges(self, page: int) -> Array:
        if not self.is_flat:
            self.file.check_others()
            header = checked_header(self.file, b"", 0) if self.file.listing else self.header
            return np.concatenate([np.zeros(1, np.int64), *(header.row_ends or ())])
        sidecar = self.sidecar
        first, last = sidecar.page_starts[page : page + 2].tolist() if sidecar else (0, self.tokens)
        if sidecar and not sidecar.is_told:
            return np.array([*sidecar.starts(page), last])
        if self.marks.row:
            return np.unique([0, *range(self._row_start, last, self.marks.row), last])
        places = range(first + 1, last, step := LIMITS.counted_block)
        found = [np.flatnonzero(self.marks.opening(self.ids(at - 1, min(at + step, last)))) + at for at in places]
        edges = np.concatenate([[first], *found, [last]])[first == last :]
        if sidecar and len(edges) - 1 != min(sidecar.documents - page * sidecar.page_size, sidecar.page_size):
            raise InputError(f"{self.name}: its separators do not fit {self.file.sidecar_path}; remove that file")
        return edges

    def tables(self) -> Iterator[Table]:
        size = LIMITS.counted_block // 4
        if self.is_flat and self._is_told_by_marks:  # This reads the ids once, where finding the edges first takes two.
            blocks = (self.ids(at, min(at + size, self.tokens)) for at in range(0, self.tokens, size))
            yield from _parted(blocks, self.marks)
            return
        for page in range(len(self._paged.page_starts) - 1 if self._paged else 1):
            edges, at = self._find_edges(page) if self._paged else self.edges(0), 0
            while at < len(edges) - 1:
                stop = max(int(edges[: at + size].searchsorted(edges[at] + size, "right")) - 1, at + 1)
                first, last = int(edges[at]), int(edges[stop])
                for start in range(first, max(last, first + 1), size):
                    end = min(start + size, last)
                    ends = (edges[at + 1 : stop + 1].clip(max=end) - start).astype(np.uint32)
                    table = Table.of(Rows(self.ids(start, end).astype(np.uint32).tobytes(), ends.tobytes()))
                    yield table._replace(resumes=start > first, continues=end < last)
                at = stop


class _Spill:
    """The temporary file of one process. A forked one reads its parent's, and writes to its own."""

    def __init__(self) -> None:
        self.file, self._size, self._lock = Scratch(), 0, threading.Lock()

    def append(self, data: bytes) -> int:
        with self._lock:
            offset, self._size = self._size, self._size + len(data)
        self.file.write_at(offset, data)
        return offset


class _Spilled(NamedTuple):
    """Where one column of a shard lies in a temporary file."""

    file: Scratch
    offsets: list[int]  # of each table's ids in the file
    starts: Array  # of each table, in tokens
    edges: Array  # of the documents

    def read(self, start: int, stop: int) -> bytes:
        first, last = self.starts.searchsorted([start, stop], "right").tolist()
        spans = ((at, max(start - self.starts[at], 0)) for at in range(first - 1, min(last, len(self.offsets))))
        return b"".join(
            self.file.read(self.offsets[at] + 4 * skipped, self.offsets[at] + 4 * (end - self.starts[at]))
            for at, skipped in spans
            for end in [min(stop, self.starts[at + 1])]
        )


class ParsedShard(ShardReader):
    """Lines, Parquet, or compressed ids. Packed rows are taken apart, and padding is left out."""

    def __init__(self, file: IdFile, pipeline: Pipeline | None, spills: dict[int, _Spill], resumes: bool) -> None:
        super().__init__(file, pipeline)
        self._spills, self._settings = spills, file.settings
        self.resumes = resumes and bool(self.tokens) and (not self.sidecar or self.sidecar.resumes)

    @property
    def _is_as_listed(self) -> bool:
        return bool(self.file.listing) and not (self.marks.row or self._settings.keys() & {"target", "chat"})

    @property
    def tokens(self) -> int:
        return self.file.listing.shard.tokens if self.file.listing and self._is_as_listed else int(self.edges(0)[-1])

    @property
    def documents(self) -> int:
        if self.sidecar:
            return int(self.sidecar.documents)
        listed = self.file.listing and "pack" not in self._settings and self.file.listing.shard.documents
        return listed or super().documents

    def ids(self, start: int, stop: int) -> Array:
        return np.frombuffer(self._spilled[IDS].read(start, stop), np.uint32)

    def labels(self, number: int) -> bytes:
        if LABELS not in self._spilled:
            raise UsageError(f"{self.name} holds preference pairs, which have no place here; give it to a trainer")
        return self._spilled[LABELS].read(*self._spilled[LABELS].edges[number : number + 2].tolist())

    def _find_edges(self, page: int) -> Array:
        return self._spilled[IDS].edges

    @cached_property
    def _spilled(self) -> dict[str, _Spilled]:
        spill = self._spills.get(os.getpid()) or self._spills.setdefault(os.getpid(), _Spill())
        parts: dict[str, tuple[list[int], list[int], list[Array]]] = {IDS: ([], [0], [])}
        for table in self.tables():
            for name, (_, data, ends) in table.columns.items():
                offsets, starts, edges = parts.setdefault(name, ([], [0], []))
                offsets.append(spill.append(data))
                edges.append(np.frombuffer(ends, np.uint32)[table.continues :].astype(np.int64) + starts[-1])
                starts.append(starts[-1] + len(data) // 4)
        return {
            name: _Spilled(spill.file, offsets, np.array(starts), np.concatenate([[0], *edges]))
            for name, (offsets, starts, edges) in parts.items()
        }

    def tables(self) -> Iterator[Table]:
        self.file.check_ahead()
        has_records = self.file.format.holds_columns and not (self._is_as_listed and "pack" not in self._settings)
        reader = IdReader(lambda file: file.width or 2, LIMITS.counted_block, keeps_records=has_records)
        blocks = (block.parse() for block in blocks_in(reader.places([self.file._replace(continues=False)])))
        tables: Iterator[Table]
        if has_records:
            tables = (self._records(block.data) for block in blocks)
        elif self.file.format.is_flat:
            sidecar, starts = self.sidecar, None
            if sidecar and not sidecar.is_told:
                starts = np.array([at for page in range(len(sidecar.page_starts) - 1) for at in sidecar.starts(page)])
            arrays = (np.frombuffer(block.data, block.dtype) for block in blocks)
            tables = _parted(arrays, self.marks if self.file.listing else Marks([], []), starts)
        else:
            parse = IdParser(self._pipeline).parse
            tables = (Table.of(parse(one))._replace(resumes=one.resumes, continues=one.continues) for one in blocks)
        tokens = 0
        for table in (table for table in tables if table.size):
            if not self.file.names_tokenizer:
                self._require_known(np.frombuffer(table.rows().ids, np.uint32), tokens)
            tokens += table.tokens
            yield table

    def _records(self, data: bytes) -> Table:
        found = [sequence for line in data.splitlines() for sequence in sequences(line, self.name, self._settings)]
        columns = {IDS: Column.of(Kind.INTEGERS, [ids for ids, _ in found])}
        if found and found[0][1] is not None and self._settings.keys() & {"target", "chat"}:
            columns[LABELS] = Column.of(Kind.INTEGERS, [labels or b"" for _, labels in found])
        table = Table.of(Rows(*columns[IDS][1:]))._replace(columns=columns)
        if "target" in self._settings:
            return table._replace(ends=ends_of(sum(lengths_of(one.ends) for one in columns.values())))  # type: ignore[arg-type]
        return table


def _parted(blocks: Iterable[Array], marks: Marks, starts: Array | None = None) -> Iterator[Table]:
    """Find the documents of a flat file, by its marks or their `starts`. Ids wait until their end shows."""
    held, done, resumes = np.zeros(0, np.uint32), 0, False
    for ids in (np.concatenate((held, block), dtype=np.uint32, casting="unsafe") for block in blocks if len(block)):
        if starts is None:
            edges = np.flatnonzero(marks.opening(ids)) + 1
        else:
            edges = starts[slice(*starts.searchsorted([done + 1, done + len(ids)]))] - done
        for first, last in pairwise(np.unique([0, *edges[: int(resumes)], *edges[-1:]]).tolist()):
            ends = (edges[(edges > first) & (edges <= last)] - first).astype(np.uint32)
            yield Table.of(Rows(ids[first:last].tobytes(), ends.tobytes()))._replace(resumes=resumes)
            resumes = False
        cut = int(edges[-1]) if len(edges) else len(ids) - 1
        if not len(edges):
            yield Table.of(Rows.single(ids[:cut].tobytes()))._replace(resumes=resumes, continues=True)
            resumes = True
        held, done = ids[cut:], done + cut
    if len(held):
        yield Table.of(Rows.single(held.tobytes()))._replace(resumes=resumes)


def sequences(line: bytes, name: str, settings: dict[str, Any]) -> list[tuple[bytes, bytes | None]]:
    """Return a row's ids and labels, or those of each sequence in it if it is packed."""
    try:
        record = orjson.loads(line)
        if IDS not in record:
            return [(Rows.of([record[side] for side in PREFERENCE_IDS]).ids, None)]
        ids, labels = (
            Rows.of([record[IDS]]).ids,
            Rows.of([record[LABELS]], signed=True).ids if LABELS in record else None,
        )
        if "seq_lengths" not in record:
            return [
                _unpadded(ids, labels, settings)
                if settings and settings["around"]["pad"] is not None
                else (ids, labels)
            ]
        edges = accumulate((4 * length for length in record["seq_lengths"]), initial=0)
        return [(ids[start:end], labels and labels[start:end]) for start, end in pairwise(edges)]
    except (ValueError, LookupError, TypeError, OverflowError):
        raise InputError(f"{name}: a row has no ids; encode it again, or check {flag('--input-format')}") from None


def _unpadded(ids: bytes, labels: bytes | None, settings: dict[str, Any]) -> tuple[bytes, bytes | None]:
    """Padding has no label, which tells it from an EOS with the same id."""
    marks, size = Marks.of(settings), len(ids)
    if "target" in settings or not labels:
        target = Marks([], [], Marks.of(settings.get("target", settings)).pad)
        return marks._replace(head=[]).stripped(ids) + pack(marks.tail), labels and target.stripped(labels)
    while ids.endswith(pack([marks.pad or 0]), 0, size) and labels[size - 1] == 0xFF:
        size -= 4
    return ids[:size], labels[:size]
