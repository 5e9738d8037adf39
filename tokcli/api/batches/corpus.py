"""What a stream of batches reads: files of text, stored datasets, or texts in memory."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any

from tokcli.api.batches.feed import WHOLE, RankShare, ReadFile, read_parts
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
from tokcli.core.errors import UsageError, byte_size, plural, quote
from tokcli.core.limits import LIMITS
from tokcli.corpus.blocks import Block, Origin, ParsedBlock, Totals
from tokcli.corpus.framing import FindBoundary
from tokcli.corpus.losses import Losses
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.pairs import file_pairs, open_pairs, read_pairs
from tokcli.corpus.reader import Reader
from tokcli.corpus.sources import Source
from tokcli.dataset.files import IdFile
from tokcli.dataset.reader import Dataset
from tokcli.engine.kernels.blocks import Documents, utf8
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.jobs.encode.settings import EncodeSettings
from tokcli.jobs.inputs import open_inputs, portions_of
from tokcli.jobs.settings import listed, paths_in
from tokcli.rows.mixing.mixture import Mixture, Portion, epochs_of, stop_repeating
from tokcli.rows.special_text import with_marks
from tokcli.rows.tasks import ColumnTask

_ITEMS_AT_A_TIME = 256
# Saved positions depend on these, so they can never change.
_MOST_PIECES, _PIECES_SAMPLED, _LEAST_BLOCK = 1 << 16, 16, 1 << 14
_ESTIMATE = 1.1  # The size of a source of text may be so much more than its sample says.


@dataclass(frozen=True)
class Corpus:
    """The input of a stream of batches. The `settings` have its paths, its input flags and its mixture."""

    settings: EncodeSettings
    items: Iterable[Any] | None  # texts, pairs or conversations, in place of files
    documents_each: int
    stored: Sequence[IdFile] = ()
    origin: str | None = None
    is_unit_implied: bool = False  # Text files are whole because the documents are joined, and nobody asked for that.
    divide: str | None = None
    weights: tuple[float, ...] = ()  # of each source
    part_sizes: Mapping[str, int] = field(default_factory=dict)  # by name, for the files that come in parts
    marked: frozenset[str] = frozenset()  # the tokens that a template spells
    for_training: bool = False  # Its stops come with the first loop, since an old position goes on without them.

    @property
    def options(self) -> ReadOptions:
        return self._options_of(self.settings)

    @property
    def holds(self) -> str:
        return "pairs" if self.documents_each == 2 else "chat" if self.settings.chat else "text"

    @property
    def has_shares(self) -> bool:
        """This says whether each rank and worker reads a share of its own, in place of taking turns in one order."""
        return self.divides_files

    @property
    def divides_files(self) -> bool:
        return self.divide == "files" and not self.stored

    @property
    def block_size(self) -> int:
        """Each source of a mixture holds a block, so many of them have smaller ones."""
        sources = len(listed(self.settings.inputs)) + len(listed(self.settings.weight)) if self.weights else 1
        return min(max(2 * LIMITS.counted_block // sources, _LEAST_BLOCK), LIMITS.counted_block)

    def _options_of(self, settings: EncodeSettings) -> ReadOptions:
        options = settings.read_options("file" if self.is_unit_implied else "line", for_training=self.for_training)
        target_field = None if settings.target_field is None else str(settings.target_field)
        options = replace(options, block_size=self.block_size, target_field=target_field, whole_records=settings.chat)
        return with_marks(options, self.marked)

    def sources(self) -> list[Source]:
        """In a mixture, each file has the number of its source as its `input`."""
        return self._mixed()[0]

    def _files(self) -> list[Source]:
        settings = self.settings
        if self.stored or self.items is not None:
            return [file.source for file in self.stored]
        if settings.target:
            return open_pairs(paths_in(settings.inputs), paths_in(settings.target), listed(settings.glob), self.options)
        return open_inputs(settings, settings.inputs, self._options_of)

    def _mixed(self) -> tuple[list[Source], list[Portion]]:
        settings, sources = self.settings, self._files()
        if not settings.changes_amounts:
            return sources, []
        count = len(sources) // 2 if settings.target else len(sources)
        numbered, portions = portions_of(settings.inputs, sources[:count], settings.weight, settings.budget)
        return numbered + sources[count:], portions

    def datasets(self, pipeline: Pipeline) -> list[Dataset]:
        """Return the stored data, with a dataset for each source of a mixture."""
        sources, portions = self._mixed()
        files: list[list[IdFile]] = [[] for _ in range(len(portions) or 1)]
        for file, source in zip(self.stored, sources, strict=True):
            files[source.input if portions else 0].append(file)
        return [Dataset(some, pipeline) for some in files]

    def weighted(self, task: ColumnTask) -> "Corpus":
        """Turn budgets and shares into weights. Stored tokens are known, and those of text are told by a sample."""
        if not (portions := self._mixed()[1]):
            return self
        if not self.is_repeatable or self.items is not None:
            raise UsageError("weights and divide need files whose sizes are known; save the texts to files")
        mixture, corpus = Mixture(tuple(portions), max_tokens=self.settings.max_tokens), replace(self, weights=(1.0,))
        mixture.check_shares()
        if self.stored and any(portion.budget and portion.budget.unit == "bytes" for portion in portions):
            raise UsageError("a stored dataset is measured in tokens; give its budget in tokens, or as a share")
        sizes: list[dict[str, int]] = []
        if mixture.max_tokens or any(portion.budget for portion in portions):
            stored = [{"tokens": one.tokens} for one in self.datasets(task.pipeline)] if self.stored else []
            sizes = stored or [
                _measured(files, task) for files in corpus._by_source(task.pipeline, len(portions), True)
            ]
        weights = tuple(map(float, epochs_of(mixture, lambda source, unit: sizes[source][unit])))
        for at, portion in enumerate(portions):
            if portion.budget and weights[at] > (1 if self.stored else _ESTIMATE):
                is_text = portion.budget.unit == "bytes"
                stop_repeating(
                    portion, byte_size(sizes[at]["bytes"]) if is_text else plural(sizes[at]["tokens"], "token")
                )
        return replace(self, weights=weights)

    @property
    def is_repeatable(self) -> bool:
        if self.items is not None:
            return not isinstance(self.items, Iterator)
        return all(source.is_repeatable for source in self.sources())

    def outline(self) -> list[Any]:
        """Enough to tell that a saved position is for other data, and nothing that depends on where it lies."""
        if self.stored:
            return [(file.listing and file.listing.shard.files[0].checksum, file.source.size) for file in self.stored]
        return [(os.path.basename(source.name), source.size) for source in self.sources()]

    def readers(self, pipeline: Pipeline) -> list[ReadFile]:
        if self.items is not None:
            return [self._read_items]
        if self.settings.target:
            return [partial(self._read_pair, *pair) for pair in file_pairs(self.sources())]
        return [partial(self._read_file, source) for source in self.sources()]

    def piece_readers(
        self,
        pipeline: Pipeline,
        shares: tuple[RankShare, RankShare],
        seed: str | None,
        epoch: int,
        salt: int,
        *,
        is_fine: bool,
    ) -> list[ReadFile]:
        """Return readers of the files' pieces, with the sources interleaved. Fine pieces are for a full shuffle."""
        sources = zip(self._by_source(pipeline, len(self.weights), is_fine), self.weights or [1.0], strict=True)
        own = [(own_pieces(files, *shares, seed, epoch), weight) for files, weight in sources]
        return Interleaving(own, self.documents_each, salt).readers()

    def _by_source(self, pipeline: Pipeline, count: int, is_fine: bool) -> list[list[Divisible]]:
        files: list[list[Divisible]] = [[] for _ in range(count or 1)]
        for source, file in self._divisible(pipeline, is_fine):
            files[source if count else 0].append(file)
        return files

    def _divisible(self, pipeline: Pipeline, is_fine: bool) -> list[tuple[int, Divisible]]:
        """List the files, each with the number of its source."""
        sources, options = self.sources(), self.options
        fine = max(LIMITS.shuffled_piece, sum(source.size or 0 for source in sources) // _MOST_PIECES)

        def single(source: Source) -> Divisible:
            if source.name not in self.part_sizes:
                piece = fine if is_fine and not source.is_remote else max(LIMITS.batch_piece, fine * is_fine)
                return divisible_file(source, options, self.documents_each, piece)
            size, read = source.size or 1, partial(by_bytes_taken, source, self._read_file)
            return Divisible(size, lambda start, end: uncut(start, end, size, 1, read))

        def pair(source: Source, target: Source) -> Divisible:
            size = max((source.size or 0) + (target.size or 0), 1)
            read: ReadPiece = partial(by_bytes_read, partial(self._read_pair, source, target), size)
            if source.has_compression_suffix:
                read = partial(by_bytes_taken, source, lambda side, finder: self._read_pair(side, target, finder))
            return Divisible(size, lambda start, end: uncut(start, end, size, 2, read))

        if self.settings.target:
            return [(sides[0].input, pair(*sides)) for sides in file_pairs(sources)]
        return [(source.input, single(source)) for source in sources]

    def _read_file(self, source: Source, find_boundary: FindBoundary) -> Iterator[Block]:
        if size := self.part_sizes.get(source.name):
            return read_parts(source, self.options.in_blocks_of(size), find_boundary)
        return Reader(self.options, find_boundary).blocks(source)

    def _read_pair(self, source: Source, target: Source, find_boundary: FindBoundary) -> Iterator[Block]:
        return read_pairs(source, target, self.options)

    def _read_items(self, find_boundary: FindBoundary) -> Iterator[Block]:
        remaining, number = iter(() if self.items is None else self.items), 0
        while items := list(islice(remaining, _ITEMS_AT_A_TIME)):
            texts = [text for item in items for text in self._texts_of(item)]
            numbers = [number + index // self.documents_each for index in range(len(texts))]
            yield ParsedBlock(Documents.of(texts), [Origin("texts", numbers, noun="item")], 0, Losses())
            number += len(items)

    def _texts_of(self, item: Any) -> list[bytes]:
        if self.settings.chat:
            return [json.dumps(item, default=_as_list).encode()]
        if self.documents_each == 2 and not (isinstance(item, tuple | list) and len(item) == 2):
            raise UsageError(f"expected a source and its target, found {quote(item)}; give pairs of strings")
        return list(map(utf8, item if self.documents_each == 2 else [item]))


def _measured(files: list[Divisible], task: ColumnTask) -> dict[str, int]:
    """Estimate a source's tokens and its bytes of text from the starts of some pieces."""
    pieces, encode, totals, covered = own_pieces(files, WHOLE, WHOLE, "sample", 0), task.new_encoder(), Totals(), 0.0
    for piece in pieces[:_PIECES_SAMPLED]:
        progress, limit = 1.0, totals.text_bytes + LIMITS.counted_block
        for block, reached in piece.read(task.boundary_finder("replace")):
            totals.add(encode(block).totals)
            if totals.text_bytes >= limit:
                progress = reached
                break
        covered += progress * piece.size
    scale = sum(piece.size for piece in pieces) / (covered or 1)
    return {"tokens": round(totals.tokens * scale), "bytes": round(totals.text_bytes * scale)}


def _as_list(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise UsageError(f"{quote(value)} is not JSON data; give conversations as dicts, lists and strings")
    return value.tolist()
