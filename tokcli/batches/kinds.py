"""What a stream of batches reads, and what each kind of batch is made of. All of it can be pickled."""

import json
import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

from tokcli.batches import collate
from tokcli.batches.collate import Arrays, Padding
from tokcli.batches.cursor import Cursor
from tokcli.batches.feed import Reader
from tokcli.corpus.batch import Batch, Task
from tokcli.corpus.framing import FindBoundary, no_boundary
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.pairs import check_sides, read_pairs, side_options
from tokcli.corpus.reader import open_sources, read
from tokcli.corpus.sources import Source
from tokcli.errors import UsageError, quote
from tokcli.kernels.blocks import Documents, utf8
from tokcli.pipeline.pipeline import Pipeline
from tokcli.pipeline.safe_boundaries import find_boundary
from tokcli.runtime.encoder import dropout_for
from tokcli.tasks.encode import row_template
from tokcli.tasks.examples import Chats, ExampleMaker, Pairs, Texts
from tokcli.tokenizer import Tokenizer

_ITEMS_AT_A_TIME = 256


@dataclass(frozen=True)
class Corpus:
    paths: list[str]
    target_paths: list[str]
    globs: list[str]
    options: ReadOptions
    items: Iterable[Any] | None  # texts, pairs or conversations, in place of files
    documents_each: int

    def sources(self) -> tuple[list[Source], list[Source]]:
        if self.items is not None:
            return [], []
        if not self.target_paths:
            return open_sources(self.paths, self.globs, self.options), []
        options = side_options(self.options)
        sources, targets = map(open_sources, (self.paths, self.target_paths), (self.globs,) * 2, options)
        check_sides(sources, targets)
        return sources, targets

    @property
    def is_repeatable(self) -> bool:
        if self.items is not None:
            return not isinstance(self.items, Iterator)
        return all(source.is_repeatable for side in self.sources() for source in side)

    def outline(self) -> list[Any]:
        """Enough to tell that a saved position is for other data, and nothing that depends on where it lies."""
        return [(os.path.basename(source.name), source.size) for side in self.sources() for source in side]

    def readers(self) -> list[Reader]:
        if self.items is not None:
            return [self._read_items]
        sources, targets = self.sources()
        if targets:
            return [partial(self._read_pair, *pair) for pair in zip(sources, targets, strict=True)]
        return [partial(read, [source], self.options) for source in sources]

    def _read_pair(self, source: Source, target: Source, find_boundary: FindBoundary) -> Iterator[Task]:
        return read_pairs(source, target, self.options)

    def _read_items(self, find_boundary: FindBoundary) -> Iterator[Task]:
        remaining, number = iter(self.items or ()), 0
        while items := list(islice(remaining, _ITEMS_AT_A_TIME)):
            texts = [text for item in items for text in self._texts_of(item)]
            numbers = [number + index // self.documents_each for index in range(len(texts))]
            yield Batch(Documents.of(texts), "texts", numbers, 0, Counter(), "item").as_task()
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


@dataclass(frozen=True, kw_only=True)
class BatchKind(ABC):
    """The tokenizers are given at each use, since they may be swapped."""

    batch_size: int
    drop_last: bool
    add_special_tokens: bool
    literal_special: bool
    bos: bool
    eos: bool
    pad_id: int | None
    dropout: float | None

    @abstractmethod
    def maker(self, tokenizers: list[Tokenizer], seed: int) -> ExampleMaker: ...

    @abstractmethod
    def next_batch(self, cursor: Cursor, maker: ExampleMaker) -> Arrays | None: ...

    def boundary_finder(self, maker: ExampleMaker, errors: str) -> FindBoundary:
        return no_boundary

    def _pipeline(self, tokenizer: Tokenizer) -> Pipeline:
        return tokenizer._literal_pipeline if self.literal_special else tokenizer._pipeline

    def _texts(self, tokenizer: Tokenizer, seed: int, *, bos: bool, eos: bool, max_length: int | None = None) -> Texts:
        pipeline = self._pipeline(tokenizer)
        frame = row_template(
            pipeline, add_special=self.add_special_tokens, bos=bos, eos=eos, max_length=max_length, pad_id=None
        )
        return Texts(pipeline, frame, dropout_for(pipeline, self.dropout, seed))

    def _pad_id(self, maker: ExampleMaker) -> int:
        """Padding is masked, so any id will do where the tokenizer has none for it."""
        ids = (self.pad_id, maker.pipeline.role_id("pad"), maker.pipeline.role_id("eos"), 0)
        return next(id_ for id_ in ids if id_ is not None)

    def _is_kept(self, count: int, full: int) -> bool:
        return count == full or (count > 0 and not self.drop_last)


@dataclass(frozen=True, kw_only=True)
class PaddedKind(BatchKind):
    max_length: int | None
    pad_to_multiple_of: int
    padding_side: str
    chat: bool = False
    chat_template: str | None = None
    chat_variables: dict[str, Any] = field(default_factory=dict)
    skips: bool = False

    def maker(self, tokenizers: list[Tokenizer], seed: int) -> ExampleMaker:
        if not self.chat:
            return self._texts(tokenizers[0], seed, bos=self.bos, eos=self.eos, max_length=self.max_length)
        pipeline = tokenizers[0]._pipeline
        return Chats(
            pipeline,
            row_template(
                pipeline, add_special=False, bos=self.bos, eos=self.eos, max_length=self.max_length, pad_id=None
            ),
            template=self.chat_template,
            variables=self.chat_variables,
            add_generation_prompt=False,
            with_labels=True,
            skips=self.skips,
        )

    def next_batch(self, cursor: Cursor, maker: ExampleMaker) -> Arrays | None:
        rows, labels = cursor.take_rows(self.batch_size)
        padding = Padding(self._pad_id(maker), self.pad_to_multiple_of, self.padding_side)
        return collate.padded(rows, labels, padding) if self._is_kept(len(rows), self.batch_size) else None


@dataclass(frozen=True, kw_only=True)
class PairKind(BatchKind):
    min_length: int
    max_length: int | None
    pad_to_multiple_of: int
    decoder_start_id: int | None

    def maker(self, tokenizers: list[Tokenizer], seed: int) -> ExampleMaker:
        source, target = tokenizers[0], tokenizers[-1]
        starts_with_bos = self.decoder_start_id is None and target.bos_id is not None
        return Pairs(
            self._texts(source, seed, bos=self.bos, eos=self.eos),
            self._texts(target, seed + 1, bos=starts_with_bos, eos=True),
            self.min_length,
            self.max_length,
        )

    def next_batch(self, cursor: Cursor, maker: ExampleMaker) -> Arrays | None:
        assert isinstance(maker, Pairs)
        sources, targets = cursor.take_rows(self.batch_size)
        if not self._is_kept(len(sources), self.batch_size):
            return None
        paddings = [Padding(self._pad_id(side), self.pad_to_multiple_of) for side in (maker.source, maker.target)]
        start_id = self.decoder_start_id
        if start_id is None and maker.target.pipeline.role_id("bos") is None:
            start_id = paddings[1].id  # as T5 has it
        return collate.paired(sources, targets, paddings[0], paddings[1], start_id)


@dataclass(frozen=True, kw_only=True)
class CausalKind(BatchKind):
    length: int

    def maker(self, tokenizers: list[Tokenizer], seed: int) -> ExampleMaker:
        return self._texts(tokenizers[0], seed, bos=self.bos, eos=self.eos)

    def boundary_finder(self, maker: ExampleMaker, errors: str) -> FindBoundary:
        """A part could not tell where its document's random numbers had got to, so dropout takes whole ones."""
        return no_boundary if maker.dropout else partial(find_boundary, maker.plan.stages.before_cache, errors=errors)

    def next_batch(self, cursor: Cursor, maker: ExampleMaker) -> Arrays | None:
        ids, is_first = cursor.take_tokens(self.batch_size * self.length)
        if not self._is_kept(len(is_first), self.batch_size * self.length):
            return None
        return collate.packed(ids, is_first, self.length, self._pad_id(maker))
