"""What a stream of batches reads: files of text, a dataset that `encode` wrote, or texts in memory."""

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from tokcli.batches.feed import RankShare, ReadFile
from tokcli.batches.interleave import Interleaving
from tokcli.batches.pieces import Divisible, ReadPiece, by_bytes_read, by_bytes_taken, divisible_file, own_pieces, uncut
from tokcli.batches.stored import StoredDataset
from tokcli.corpus.blocks import Block, Origin, ParsedBlock
from tokcli.corpus.framing import FindBoundary
from tokcli.corpus.listing import open_sources
from tokcli.corpus.losses import Losses
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.pairs import file_pairs, open_pairs, read_pairs
from tokcli.corpus.reader import Reader
from tokcli.corpus.sources import Source
from tokcli.errors import UsageError, quote
from tokcli.kernels.blocks import Documents, utf8
from tokcli.pipeline.pipeline import Pipeline

_ITEMS_AT_A_TIME = 256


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

    def sources(self) -> list[Source]:
        if self.items is not None:
            return []
        if self.stored:
            return [file.source for file in self.stored.files]
        if self.target_paths:
            return open_pairs(self.paths, self.target_paths, self.globs, self.options)
        return open_sources(self.paths, self.globs, self.options)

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
            return [(one.input, divisible_file(one, self.options, self.documents_each)) for one in self.sources()]

        def divisible(source: Source, target: Source) -> Divisible:
            size = max((source.size or 0) + (target.size or 0), 1)
            read: ReadPiece = partial(by_bytes_read, partial(self._read_pair, source, target), size)
            if source.has_compression_suffix:
                read = partial(by_bytes_taken, source, lambda side, finder: self._read_pair(side, target, finder))
            return Divisible(size, lambda start, end: uncut(start, end, size, 2, read))

        return [(pair[0].input, divisible(*pair)) for pair in file_pairs(self.sources())]

    def _read_file(self, source: Source, find_boundary: FindBoundary) -> Iterator[Block]:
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
