"""What a stream of batches reads: files of text, a dataset that `encode` wrote, or texts in memory."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any

from tokcli.api.batches.feed import RankShare, ReadFile, read_parts
from tokcli.api.batches.pieces import (
    Divisible,
    Interleaving,
    ReadPiece,
    by_bytes_read,
    by_bytes_taken,
    divisible_file,
    own_pieces,
    uncut,
)
from tokcli.api.batches.stored import StoredDataset
from tokcli.core.errors import UsageError, quote
from tokcli.corpus.blocks import Block, Origin, ParsedBlock
from tokcli.corpus.framing import FindBoundary
from tokcli.corpus.listing import open_paths, open_sources
from tokcli.corpus.losses import Losses
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.pairs import file_pairs, open_pairs, read_pairs
from tokcli.corpus.reader import Reader
from tokcli.corpus.sources import Source
from tokcli.engine.kernels.blocks import Documents, utf8
from tokcli.engine.pipeline.pipeline import Pipeline

_ITEMS_AT_A_TIME = 256
_ONCE_LEFT_OUT = ("state.json", "README.md", "dataset_info.json", "dataset_infos.json", "dataset_dict.json")


@dataclass(frozen=True)
class Corpus:
    """The input of a stream of batches, and the options that it is read with."""

    paths: list[str]
    target_paths: list[str]
    globs: list[str]
    options: ReadOptions
    items: Iterable[Any] | None  # texts, pairs or conversations, in place of files
    documents_each: int
    stored: StoredDataset | None = None
    weights: tuple[float, ...] = ()  # of each path
    divides_files: bool = False  # among ranks and workers, which otherwise take documents in turn
    is_unit_implied: bool = False  # Text files are whole because the documents are joined, and nobody asked for that.
    part_sizes: Mapping[str, int] = field(default_factory=dict)  # by name, for the files that come in parts
    left_out: tuple[str, ...] | None = None  # For an old position, only files of these names are not data.

    def sources(self) -> list[Source]:
        if self.items is not None:
            return []
        if self.stored:
            return [file.source for file in self.stored.files]
        if self.target_paths:
            return open_pairs(self.paths, self.target_paths, self.globs, self.options)
        if self.left_out is None:
            return open_sources(self.paths, self.globs, self.options)
        found = open_paths(self.paths, self.globs, replace(self.options, records_as_text=True))
        return [source for source in found if os.path.basename(source.name) not in self.left_out]

    def as_first_released(self) -> Iterator["Corpus"]:
        """Yield each way in which tokcli before 0.3 may have listed and read these files."""
        options = replace(self.options, unit="line") if self.is_unit_implied else self.options
        for left_out in (None, (), _ONCE_LEFT_OUT[1:], _ONCE_LEFT_OUT):
            yield replace(self, options=options, is_unit_implied=False, part_sizes={}, left_out=left_out)

    @property
    def is_repeatable(self) -> bool:
        if self.items is not None:
            return not isinstance(self.items, Iterator)
        return all(source.is_repeatable for source in self.sources())

    def outline(self) -> list[Any]:
        """Enough to tell that a saved position is for other data, and nothing that depends on where it lies."""
        return [(os.path.basename(source.name), source.size) for source in self.sources()]

    def readers(self, pipeline: Pipeline) -> list[ReadFile]:
        if self.items is not None:
            return [self._read_items]
        if self.stored:
            return self.stored.readers(pipeline)
        if self.target_paths:
            return [partial(self._read_pair, *pair) for pair in file_pairs(self.sources())]
        return [partial(self._read_file, source) for source in self.sources()]

    def own_readers(
        self, pipeline: Pipeline, rank: RankShare, worker: RankShare, seed: str | None, epoch: int, salt: int
    ) -> list[ReadFile]:
        """Return the readers of one worker's part of the files, with the sources interleaved if they have weights."""
        files, each = self._divisible(pipeline), self.documents_each
        by_source = [[file for number, file in files if number == at] for at in range(len(self.weights))]
        sources = zip(by_source or [[file for _, file in files]], self.weights or [1.0], strict=True)
        own = [(own_pieces(source, rank, worker, seed, epoch), weight) for source, weight in sources]
        return Interleaving(own, each, salt).readers()

    def _divisible(self, pipeline: Pipeline) -> list[tuple[int, Divisible]]:
        """List the files, each with the number of the path that named it."""
        if self.stored:
            return self.stored.divisible(pipeline)
        if not self.target_paths:
            return [(one.input, self._divisible_file(one)) for one in self.sources()]

        def divisible(source: Source, target: Source) -> Divisible:
            size = max((source.size or 0) + (target.size or 0), 1)
            read: ReadPiece = partial(by_bytes_read, partial(self._read_pair, source, target), size)
            if source.has_compression_suffix:
                read = partial(by_bytes_taken, source, lambda side, finder: self._read_pair(side, target, finder))
            return Divisible(size, lambda start, end: uncut(start, end, size, 2, read))

        return [(pair[0].input, divisible(*pair)) for pair in file_pairs(self.sources())]

    def _divisible_file(self, source: Source) -> Divisible:
        if source.name not in self.part_sizes:
            return divisible_file(source, self.options, self.documents_each)
        size, read = source.size or 1, partial(by_bytes_taken, source, self._read_file)
        return Divisible(size, lambda start, end: uncut(start, end, size, 1, read))

    def _read_file(self, source: Source, find_boundary: FindBoundary) -> Iterator[Block]:
        if size := self.part_sizes.get(source.name):
            return read_parts(source, self.options.in_blocks_of(size), find_boundary)
        return Reader(self.options, find_boundary).blocks(source)

    def _read_pair(self, source: Source, target: Source, find_boundary: FindBoundary) -> Iterator[Block]:
        return read_pairs(source, target, self.options)

    def _read_items(self, find_boundary: FindBoundary) -> Iterator[Block]:
        remaining, number = iter(self.items or ()), 0
        while items := list(islice(remaining, _ITEMS_AT_A_TIME)):
            texts = [text for item in items for text in self._texts_of(item)]
            numbers = [number + index // self.documents_each for index in range(len(texts))]
            yield ParsedBlock(Documents.of(texts), [Origin("texts", numbers, noun="item")], 0, Losses())
            number += len(items)

    def _texts_of(self, item: Any) -> list[bytes]:
        if self.options.whole_records:
            return [json.dumps(item, default=_as_list).encode()]
        if self.documents_each == 2 and not (isinstance(item, tuple | list) and len(item) == 2):
            raise UsageError(f"expected a source and its target, found {quote(item)}; give pairs of strings")
        return list(map(utf8, item if self.documents_each == 2 else [item]))


def _as_list(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise UsageError(f"{quote(value)} is not JSON data; give conversations as dicts, lists and strings")
    return value.tolist()
