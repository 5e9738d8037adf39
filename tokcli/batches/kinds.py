"""What each kind of batch is made of. All of it can be pickled."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tokcli.batches import collate
from tokcli.batches.collate import Arrays, Padding
from tokcli.batches.cursor import Cursor
from tokcli.corpus.framing import FindBoundary, no_boundary
from tokcli.formats.languages import target_side
from tokcli.pipeline.pipeline import Pipeline
from tokcli.runtime.encoder import dropout_for
from tokcli.tasks.columns import ColumnTask, row_template, safe_boundaries
from tokcli.tasks.pairs import PairTask
from tokcli.tasks.stored import StoredChatTask, StoredTask
from tokcli.tasks.text import TextTask
from tokcli.tokenizer import Tokenizer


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
    is_stored: bool  # the documents are ids already

    @abstractmethod
    def task(self, tokenizers: list[Tokenizer], seed: int) -> ColumnTask: ...

    @abstractmethod
    def next_batch(self, cursor: Cursor, task: ColumnTask) -> Arrays | None: ...

    def boundary_finder(self, task: ColumnTask, errors: str) -> FindBoundary:
        return no_boundary

    def _pipeline(self, tokenizer: Tokenizer) -> Pipeline:
        return tokenizer._literal_pipeline if self.literal_special else tokenizer._pipeline

    def _texts(
        self, tokenizer: Tokenizer, seed: int, *, bos: bool, eos: bool, max_length: int | None = None
    ) -> TextTask:
        pipeline = self._pipeline(tokenizer)
        template = row_template(pipeline, add_special=self.add_special_tokens, bos=bos, eos=eos, max_length=max_length)
        if self.is_stored:
            return StoredTask(pipeline, template)
        return TextTask(pipeline, template, dropout_for(pipeline, self.dropout, seed))

    def _pad_id(self, task: ColumnTask) -> int:
        """Padding is masked, so any id will do where the tokenizer has none for it."""
        ids = (self.pad_id, task.pipeline.role_id("pad"), task.pipeline.role_id("eos"), 0)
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
    tools: Sequence[dict[str, Any]] | None = None
    skips: bool = False

    def task(self, tokenizers: list[Tokenizer], seed: int) -> ColumnTask:
        if not self.chat:
            return self._texts(tokenizers[0], seed, bos=self.bos, eos=self.eos, max_length=self.max_length)
        pipeline = tokenizers[0]._pipeline
        template = row_template(pipeline, add_special=False, bos=self.bos, eos=self.eos, max_length=self.max_length)
        if self.is_stored:
            return StoredChatTask(pipeline, template, skips=self.skips)
        from tokcli.tasks.chat import ChatTask

        return ChatTask(pipeline, template, chat_template=self.chat_template, tools=self.tools, skips=self.skips)

    def next_batch(self, cursor: Cursor, task: ColumnTask) -> Arrays | None:
        rows, labels = cursor.take_rows(self.batch_size)
        padding = Padding(self._pad_id(task), self.pad_to_multiple_of, self.padding_side)
        return collate.padded(rows, labels, padding) if self._is_kept(len(rows), self.batch_size) else None


@dataclass(frozen=True, kw_only=True)
class PairKind(BatchKind):
    min_length: int
    max_length: int | None
    pad_to_multiple_of: int
    decoder_start_id: int | None
    target_lang: str | None

    def task(self, tokenizers: list[Tokenizer], seed: int) -> ColumnTask:
        source, target = tokenizers[0], tokenizers[-1]
        if len(tokenizers) == 1 or self.target_lang:
            pipeline = target_side(target._pipeline, self.target_lang)
            target = target if pipeline is target._pipeline else Tokenizer(pipeline)
        starts_with_bos = self.decoder_start_id is None and target.bos_id is not None
        return PairTask(
            self._texts(source, seed, bos=self.bos, eos=self.eos),
            self._texts(target, seed + 1, bos=starts_with_bos, eos=True),
            self.min_length,
            self.max_length,
        )

    def next_batch(self, cursor: Cursor, task: ColumnTask) -> Arrays | None:
        assert isinstance(task, PairTask)
        sources, targets = cursor.take_rows(self.batch_size)
        if not self._is_kept(len(sources), self.batch_size):
            return None
        paddings = [Padding(self._pad_id(side), self.pad_to_multiple_of) for side in (task.source, task.target)]
        start_id = self.decoder_start_id
        if start_id is None and task.target.pipeline.role_id("bos") is None:
            start_id = paddings[1].id  # as T5 has it
        return collate.paired(sources, targets, paddings[0], paddings[1], start_id)


@dataclass(frozen=True, kw_only=True)
class CausalKind(BatchKind):
    length: int

    def task(self, tokenizers: list[Tokenizer], seed: int) -> ColumnTask:
        return self._texts(tokenizers[0], seed, bos=self.bos, eos=self.eos)

    def boundary_finder(self, task: ColumnTask, errors: str) -> FindBoundary:
        """A part could not tell where its document's random numbers had got to, so dropout takes whole ones."""
        return no_boundary if task.dropout else safe_boundaries([task.plan], errors, as_released=True)

    def next_batch(self, cursor: Cursor, task: ColumnTask) -> Arrays | None:
        ids, is_first = cursor.take_tokens(self.batch_size * self.length)
        if not self._is_kept(len(is_first), self.batch_size * self.length):
            return None
        return collate.packed(ids, is_first, self.length, self._pad_id(task))
