"""What each kind of batch is made of: the task that `encode` would use, and the steps that its rows make.

Rows that are packed, or grouped under a token budget, are chosen by their lengths from a pool. A position is that of a
pool's start, with the number of its rows or groups that have been used. Going on from there encodes that pool again.
"""

import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from typing import Any

import numpy as np

from tokcli.api.batches import arrays as collate
from tokcli.api.batches.arrays import Arrays, Padding
from tokcli.api.batches.cursor import Cursor, Position, Step
from tokcli.api.tokenizer import Tokenizer
from tokcli.core.limits import LIMITS
from tokcli.corpus.blocks import ParsedBlock
from tokcli.corpus.framing import FindBoundary, no_boundary
from tokcli.engine.encoder import Encoded, row_template
from tokcli.engine.kernels.blocks import pack, unpack
from tokcli.engine.kernels.rows import Rows, lengths_of
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.formats.languages import needs_language, target_side
from tokcli.jobs.encode.planner import Planner
from tokcli.jobs.encode.settings import EncodeSettings
from tokcli.rows.chat.encoder import ChatOptions
from tokcli.rows.chat.task import ChatTask, ConversationTask, Labelled
from tokcli.rows.fit import LengthRule, Rule
from tokcli.rows.packing import packed_rows
from tokcli.rows.pairs import PairTask
from tokcli.rows.special_text import allowed_tokens, special_tokens
from tokcli.rows.table import IDS, LABELS, Table
from tokcli.rows.tasks import REVISION, ColumnTask, TextTask, safe_boundaries

# Saved positions depend on these, so they can never change.
_POOL_BATCHES, _POOL_ROWS, _ROWS_AT_A_TIME = 64, 1 << 17, 64


class StoredTask(TextTask):
    """Cuts and pads documents that are packed ids already."""

    def __init__(self, pipeline: Pipeline, rule: Rule) -> None:
        ColumnTask.__init__(self, pipeline, rule)
        self._unknown = None  # What became UNK was counted when it was stored.

    def new_encoder(self) -> Any:
        def arrange(block: ParsedBlock) -> Table:
            rows = Rows(block.documents.data, pack(end // 4 for end in unpack(block.documents.ends)))
            return self._table(block, Encoded(rows, 0, 0))

        return arrange


class StoredChatTask(ConversationTask):
    """Cuts and pads documents that are packed ids, each followed by as many labels."""

    def label(self, records: list[bytes]) -> list[list[Labelled]]:
        return [[Labelled(data[: len(data) // 2], data[len(data) // 2 :])] for data in records]


@dataclass(frozen=True, kw_only=True)
class BatchKind(ABC):
    """The tokenizers are given at each use, since they may be swapped."""

    batch_size: int | None  # There may be none under a token budget.
    drop_last: bool
    add_special_tokens: bool
    literal_special: bool | None
    allow_special: tuple[str, ...]
    bos: bool
    eos: bool | None
    pad_id: int | None
    dropout: float | None
    is_stored: bool  # the documents are ids already
    templates: frozenset[str]
    revision: int = REVISION  # of the defaults. It is 0 after a position from before they were safe is restored.

    @abstractmethod
    def task(self, tokenizers: list[Tokenizer], seed: int) -> ColumnTask: ...

    @abstractmethod
    def steps(self, cursor: Cursor, task: ColumnTask, start: Position, ranks: int, seed: str | None) -> Iterator[Step]:
        """There is a `seed` if the stream is shuffled."""

    def described(self) -> dict[str, Any]:
        """Return the choices as plain data. One that is not made is left out, so that newer ones change nothing."""
        return {name: value for name, value in sorted(vars(self).items()) if value and name != "templates"}

    @property
    def regroups(self) -> bool:
        """This says whether the order of the examples depends on their lengths."""
        return False

    def boundary_finder(self, task: ColumnTask, errors: str) -> FindBoundary:
        return no_boundary

    def doubtful_tokens(self, task: ColumnTask) -> frozenset[str]:
        """Return the special tokens that stay text, though the caller has not said that they should."""
        is_text = isinstance(task, TextTask | PairTask) and not self.is_stored
        return task.text_only_tokens if is_text and self.revision and self.literal_special is None else frozenset()

    def padding_id(self, task: ColumnTask) -> int:
        """Padding is masked, so any id will do where the tokenizer has none for it."""
        ids = (self.pad_id, task.pipeline.role_id("pad"), task.pipeline.role_id("eos"), 0)
        return next(id_ for id_ in ids if id_ is not None)

    def kept_apart(self, arrays: Arrays) -> Arrays:
        return collate.kept_apart(arrays) if self.revision else arrays

    def _texts(self, tokenizers: list[Tokenizer], side: int, seed: int, **flags: Any) -> TextTask:
        """Have `encode` plan one side. Before the safe defaults, batches had the ids that `--format ids` gives."""
        pipelines = [tokenizer._pipeline for tokenizer in tokenizers]
        allowed = allowed_tokens(pipelines, self.allow_special or ["all"] * (self.literal_special is False))
        settings = EncodeSettings(
            tokenizer=tokenizers[side],
            format="jsonl" if self.revision else "ids",
            no_add_special=not self.add_special_tokens,
            literal_special=bool(self.literal_special),
            allow_special=sorted(allowed & special_tokens(pipelines[side])) if self.revision else (),
            dropout=self.dropout,
            seed=seed,
            **flags,
        )
        task = Planner(settings).encoder(self.templates if self.revision else ())
        assert isinstance(task, TextTask)
        return StoredTask(task.pipeline, task.rule) if self.is_stored else task


@dataclass(frozen=True, kw_only=True)
class RowKind(BatchKind):
    """A kind of batch in which each example has a row of its own."""

    max_length: int | None
    max_tokens: int | None
    pad_to_multiple_of: int

    @abstractmethod
    def arrays(self, table: Table, task: ColumnTask) -> Arrays: ...

    @abstractmethod
    def keeps_documents(self, task: ColumnTask) -> bool:
        """Tell whether each stored document gives exactly one row, in its own place."""

    @property
    def regroups(self) -> bool:
        return self.max_tokens is not None

    def steps(self, cursor: Cursor, task: ColumnTask, start: Position, ranks: int, seed: str | None) -> Iterator[Step]:
        if self.regroups:
            size, units = ranks * (1 if self.max_tokens else self.batch_size or 1), self._units(cursor, start, seed)
            while taken := list(islice(units, size)):
                arrays = partial(self._of_units, [unit for unit, _ in taken], task)
                yield Step(len(taken), arrays, taken[-1][1], len(taken) == size)
            return
        size = ranks * (self.batch_size or 1)
        while (table := cursor.take_rows(size)).size:
            yield Step(table.size, partial(self._of_rows, table, task), cursor.position, table.size == size)

    def _of_rows(self, table: Table, task: ColumnTask, rows: Sequence[int]) -> Arrays:
        return self.arrays(table if len(rows) == table.size else table.take(np.array(rows)), task)

    def _of_units(self, units: list[Any], task: ColumnTask, rows: Sequence[int]) -> Arrays:
        return self.arrays(Table.joined([units[row]() for row in rows]), task)

    def _units(self, cursor: Cursor, start: Position, seed: str | None) -> Iterator[tuple[Any, Position]]:
        """Yield what a rank takes whole, as a function that gives its table, with the position after it."""
        while (pool := self._pool(cursor, self._unit_tokens)[0]).size:
            units = self._regrouped(pool)
            if seed is not None:  # They come sorted by length.
                random.Random(f"{seed} {pool.size} {int(_lengths(pool).sum())}").shuffle(units)
            for number, unit in islice(zip(count(1), units), start.batches, None):
                yield unit, start._replace(batches=number)
            start = cursor.position

    @property
    def _unit_tokens(self) -> int:
        return self.max_tokens or 0

    def _pool(self, cursor: Cursor, batch_tokens: int) -> tuple[Table, bool]:
        """Return the next rows, and whether they have been seen to be the last."""
        size = max(LIMITS.pool_tokens, min(_POOL_BATCHES * batch_tokens, 16 * LIMITS.pool_tokens), 2 * batch_tokens)
        tables, tokens = [cursor.take_rows(_ROWS_AT_A_TIME)], 0
        while tables[-1].size == _ROWS_AT_A_TIME and len(tables) * _ROWS_AT_A_TIME < _POOL_ROWS:
            if (tokens := tokens + int(_lengths(tables[-1]).sum())) >= size:
                break
            tables.append(cursor.take_rows(_ROWS_AT_A_TIME))
        return Table.joined([table for table in tables if table.size] or tables), tables[-1].size < _ROWS_AT_A_TIME

    def _regrouped(self, pool: Table) -> list[Any]:
        """No array of a group has more than `max_tokens` cells, its padding included, unless it is one longer row."""
        assert self.max_tokens
        lengths, starts = _lengths(pool), list[int]()
        # Among pairs whose longer sides are alike, those with the same shorter side go together.
        sides = [lengths_of(pool.columns[name].ends).astype(np.int64) for name in (IDS, LABELS) if name in pool.columns]
        order = np.lexsort((sides[0] - sides[-1], lengths))
        for row, length in enumerate(lengths[order].tolist()):
            most = self.max_tokens // max(length + -length % self.pad_to_multiple_of, 1)
            if not starts or row - starts[-1] >= min(most, self.batch_size or most):
                starts.append(row)
        edges, ordered = zip(starts, [*starts[1:], pool.size], strict=True), pool.take(order)
        return [partial(ordered.between, *own) for own in edges]


def _lengths(table: Table) -> Any:
    """A pair is as long as its longer side."""
    return np.max([lengths_of(column.ends) for column in table.columns.values()], axis=0)


@dataclass(frozen=True, kw_only=True)
class PaddedKind(RowKind):
    """The settings of `padded_batches`, whose examples are texts or conversations."""

    padding_side: str
    lengths: LengthRule
    pack: int | None
    chat: bool = False
    chat_template: str | None = None
    tools: Sequence[dict[str, Any]] | None = None
    turns: str | None = None
    chat_var: dict[str, Any] | None = None
    skips: bool = False
    drops_long_chats: bool = False  # No `overflow` was given, and a part of a conversation would teach the wrong thing.

    def described(self) -> dict[str, Any]:
        return {
            name: value for name, value in super().described().items() if self.revision or name != "drops_long_chats"
        }

    def task(self, tokenizers: list[Tokenizer], seed: int) -> ColumnTask:
        limit, pipeline, lengths = self.max_length or self.pack, tokenizers[0]._pipeline, self.lengths
        if not self.chat:
            fitting = {"overflow": lengths.overflow, "min_length": lengths.min_length, "max_length": limit}
            packing = {"pack": self.pack} if self.revision else {}
            return self._texts(tokenizers, 0, seed, bos=self.bos, eos=self.eos, **fitting, **packing)
        turns = self.turns if self.revision else "all"
        template = row_template(pipeline, add_special=False, bos=self.bos, eos=bool(self.eos), max_length=limit)
        rule = Rule(template, lengths._replace(overflow="drop") if self.revision and self.drops_long_chats else lengths)
        if self.is_stored:
            return StoredChatTask(pipeline, rule, skips=self.skips)
        ends_answers = bool(self.revision) and self.add_special_tokens if self.eos is None else self.eos
        return ChatTask(
            pipeline,
            rule,
            ChatOptions(
                eos=ends_answers, add_special=self.add_special_tokens, turns=turns, variables=self.chat_var or {}
            ),
            chat_template=self.chat_template,
            tools=self.tools,
            skips=self.skips,
            allow_special=self.allow_special,
            no_pairs="has no place in these batches",
        )

    def keeps_documents(self, task: ColumnTask) -> bool:
        return task.rule.keeps_documents and not (self.regroups or (self.chat and (self.skips or not self.is_stored)))

    @property
    def regroups(self) -> bool:
        return bool(self.pack or self.max_tokens)

    @property
    def _unit_tokens(self) -> int:
        return self.pack or super()._unit_tokens

    def _regrouped(self, pool: Table) -> list[Any]:
        if not self.pack:
            return super()._regrouped(pool)
        rows = packed_rows(pool, self.pack)
        return [partial(rows.between, row, row + 1) for row in range(rows.size)]

    def arrays(self, table: Table, task: ColumnTask) -> Arrays:
        if self.pack:
            return self.kept_apart(collate.packed(table, self.pack, self.padding_id(task)))
        return collate.padded(table, Padding(self.padding_id(task), self.pad_to_multiple_of, self.padding_side))


@dataclass(frozen=True, kw_only=True)
class PairKind(RowKind):
    """The settings of `pair_batches`, whose examples are a source and a target."""

    min_length: int
    decoder_start_id: int | None
    target_lang: str | None

    def task(self, tokenizers: list[Tokenizer], seed: int) -> ColumnTask:
        source, target = tokenizers[0], tokenizers[-1]
        if len(tokenizers) == 1 or self.target_lang or (self.revision and needs_language(target._pipeline)):
            pipeline = target_side(target._pipeline, self.target_lang)
            target = target if pipeline is target._pipeline else Tokenizer(pipeline)
        starts_with_bos = self._start_id(target._pipeline) is None and target.bos_id is not None
        return PairTask(
            self._texts([source, target], 0, seed, bos=self.bos, eos=bool(self.eos)),
            self._texts([source, target], 1, seed + 1, bos=starts_with_bos, eos=True),
            self.min_length,
            self.max_length,
        )

    def keeps_documents(self, task: ColumnTask) -> bool:
        return not (self.regroups or self.min_length or self.max_length)

    def arrays(self, table: Table, task: ColumnTask) -> Arrays:
        assert isinstance(task, PairTask)
        paddings = [Padding(self.padding_id(side), self.pad_to_multiple_of) for side in (task.source, task.target)]
        start_id = self._start_id(task.target.pipeline)
        if start_id is None and task.target.pipeline.role_id("bos") is None:
            start_id = paddings[1].id  # as T5 has it
        return collate.paired(table, paddings[0], paddings[1], start_id)

    def _start_id(self, target: Pipeline) -> int | None:
        """A target that ends in its language's token, as mBART's does, starts from that too."""
        if self.decoder_start_id is not None or not self.revision:
            return self.decoder_start_id
        after = target.template.around(self.add_special_tokens)[1]
        return after[-1] if target.role_id("eos") in after[:-1] else target.definition.decoder_start_id


@dataclass(frozen=True, kw_only=True)
class CausalKind(BatchKind):
    """The settings of `causal_batches`, whose documents run on through rows of one length."""

    length: int

    def task(self, tokenizers: list[Tokenizer], seed: int) -> ColumnTask:
        return self._texts(tokenizers, 0, seed, bos=self.bos, eos=bool(self.eos))

    def boundary_finder(self, task: ColumnTask, errors: str) -> FindBoundary:
        """A part could not tell where its document's random numbers had got to, so dropout takes whole ones."""
        return no_boundary if task.dropout else safe_boundaries([task.plan], errors, as_released=True)

    def steps(self, cursor: Cursor, task: ColumnTask, start: Position, ranks: int, seed: str | None) -> Iterator[Step]:
        size, pad_id = ranks * (self.batch_size or 1) * self.length, self.padding_id(task)
        while tokens := len((taken := cursor.take_tokens(size))[1]):
            arrays = partial(self._of_tokens, *taken, pad_id)
            yield Step(-(-tokens // self.length), arrays, cursor.position, tokens == size)

    def _of_tokens(self, ids: bytes, is_first: bytes, pad_id: int, rows: Sequence[int]) -> Arrays:
        length = self.length
        if len(rows) * length < len(is_first):
            ids = b"".join(ids[4 * row * length : 4 * (row + 1) * length] for row in rows)
            is_first = b"".join(is_first[row * length : (row + 1) * length] for row in rows)
        return self.kept_apart(collate.joined(ids, is_first, length, pad_id))
