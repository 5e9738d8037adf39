"""What each kind of batch is made of. All of it can be pickled.

Rows that are packed, or grouped under a token budget, are chosen by their lengths from a pool. A position is that of a
pool's start, with the number of its batches that have been used. Going on from there encodes that one pool again.
"""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, zip_longest
from typing import Any, NamedTuple

import numpy as np

from tokcli.api.batches import cursor as collate
from tokcli.api.batches.cursor import NO_IDS, Arrays, Cursor, Ids, Padding, Position
from tokcli.api.batches.stored import StoredChatTask, StoredTask
from tokcli.api.tokenizer import Tokenizer
from tokcli.core.errors import UsageError, stop
from tokcli.core.limits import LIMITS
from tokcli.corpus.framing import FindBoundary, no_boundary
from tokcli.engine.encoder import dropout_for, row_template
from tokcli.engine.kernels.blocks import pack
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.formats.languages import needs_language, target_side
from tokcli.rows.chat.encoder import ChatOptions
from tokcli.rows.chat.task import ChatTask
from tokcli.rows.fit import LengthRule, Rule
from tokcli.rows.packing import best_fit
from tokcli.rows.pairs import PairTask
from tokcli.rows.special_text import allowed_tokens, finding_only, spelled_in
from tokcli.rows.tasks import REVISION, ColumnTask, TextTask, safe_boundaries, with_separator, without_doubles

# Saved positions depend on these, so they can never change.
_POOL_BATCHES = 64
_POOL_ROWS = 1 << 17
_ROWS_AT_A_TIME = 64


class Example(NamedTuple):
    """The ids and labels of one example that waits in the pool."""

    ids: Ids
    labels: Ids | None  # or a pair's target

    @property
    def length(self) -> int:
        return len(self.ids) if self.labels is None else max(len(self.ids), len(self.labels))


Batch = list[list[Example]]  # Its rows each hold one example, or several if they are packed.
# It takes a pool and whether that is the last, and returns its batches and the examples that are to wait for the next.
Regroup = Callable[[list[Example], bool], tuple[list[Batch], list[Example]]]


def regrouped(
    cursor: Cursor, start: Position, regroup: Regroup, batch_tokens: int, seed: str | None
) -> Iterator[tuple[Batch, Position]]:
    """With a `seed`, each pool's batches are shuffled, since they come sorted by length."""
    size, is_last = (
        max(LIMITS.pool_tokens, min(_POOL_BATCHES * batch_tokens, 16 * LIMITS.pool_tokens), 2 * batch_tokens),
        False,
    )
    while not is_last:
        pool, tokens = _unpacked(start.rest), 0
        most_rows = len(pool) + _POOL_ROWS
        while tokens < size and len(pool) < most_rows and not is_last:
            rows, labels = cursor.take_rows(_ROWS_AT_A_TIME)
            taken = [Example(*example) for example in zip_longest(rows, labels)]
            pool += taken
            tokens, is_last = tokens + sum(example.length for example in taken), len(rows) < _ROWS_AT_A_TIME
        batches, waiting = regroup(pool, is_last)
        if seed is not None:
            random.Random(f"{seed} {len(pool)} {tokens}").shuffle(batches)
        for number in range(start.batches, len(batches)):
            yield batches[number], start._replace(batches=number + 1)
        start = cursor.position._replace(rest=_packed(waiting))


def by_best_fit(capacity: int, batch_size: int, *, drop_last: bool) -> Regroup:
    def regroup(pool: list[Example], is_last: bool) -> tuple[list[Batch], list[Example]]:
        pool = [example for example in pool if example.length]
        rows = [[pool[at] for at in row] for row in best_fit(pack(one.length for one in pool), capacity).lists()]
        # The emptiest rows wait for the next pool, as many as would not fill a batch.
        spare = 0 if is_last and not drop_last else len(rows) % batch_size
        emptiest = set(sorted(range(len(rows)), key=lambda at: sum(example.length for example in rows[at]))[:spare])
        full = [row for at, row in enumerate(rows) if at not in emptiest]
        waiting = [example for at in sorted(emptiest) for example in rows[at]]
        return [full[at : at + batch_size] for at in range(0, len(full), batch_size)], waiting

    return regroup


def by_length(max_tokens: int, most_rows: int | None, multiple: int) -> Regroup:
    """No array of a batch has more than `max_tokens` cells, its padding included, unless it is one longer row."""

    def regroup(pool: list[Example], is_last: bool) -> tuple[list[Batch], list[Example]]:
        batches: list[Batch] = []
        # Among pairs whose longer sides are alike, those with the same shorter side go together.
        for example in sorted(
            pool, key=lambda one: (one.length, len(one.ids) - len(() if one.labels is None else one.labels))
        ):
            width = max(example.length + -example.length % multiple, 1)
            if not batches or len(batches[-1]) >= min(max_tokens // width, most_rows or max_tokens):
                batches.append([])
            batches[-1].append([example])
        return batches, []

    return regroup


def _packed(examples: list[Example]) -> Ids:
    """Put examples in one array, for a position to hold: their number, each one's two lengths, and their ids."""
    if not examples:
        return NO_IDS
    arrays = [NO_IDS if array is None else array for example in examples for array in example]
    return np.concatenate(([len(examples)], list(map(len, arrays)), *arrays), dtype=np.int32)


def _unpacked(packed: Ids) -> list[Example]:
    count = 2 * int(packed[0]) if len(packed) else 0
    edges = np.cumsum([1 + count, *packed[1 : 1 + count]])
    arrays = [packed[start:end] for start, end in pairwise(edges)]
    return [
        Example(ids, labels if len(labels) else None) for ids, labels in zip(arrays[::2], arrays[1::2], strict=True)
    ]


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
    template: str | None
    revision: int = REVISION  # of the defaults. It is 0 after a position from before they were safe is restored.

    @abstractmethod
    def task(self, tokenizers: list[Tokenizer], seed: int) -> ColumnTask: ...

    @abstractmethod
    def batches(
        self, cursor: Cursor, task: ColumnTask, start: Position, seed: str | None
    ) -> Iterator[tuple[Arrays, Position]]:
        """Yield each batch with the position after it. There is a `seed` if the stream is shuffled."""

    def described(self) -> dict[str, Any]:
        """Return the choices as plain data. One that is not made is left out, so that newer ones change nothing."""
        return {name: value for name, value in sorted(vars(self).items()) if value and name != "template"}

    @property
    def regroups(self) -> bool:
        """This says whether the order of the examples depends on their lengths."""
        return False

    def boundary_finder(self, task: ColumnTask, errors: str) -> FindBoundary:
        return no_boundary

    def doubtful_tokens(self, task: ColumnTask) -> frozenset[str]:
        """Return the special tokens that stay text, though the caller has not said that they should."""
        is_text = isinstance(task, TextTask | PairTask) and not self.is_stored
        return (
            frozenset()
            if self.literal_special is not None or not (is_text and self.revision)
            else task.text_only_tokens
        )

    def check(self, task: ColumnTask) -> None:  # noqa: B027
        """Stop if the rows would be wrong to train on."""

    def _pipeline(self, tokenizer: Tokenizer, allowed: frozenset[str]) -> Pipeline:
        finds_all = self.is_stored or self.literal_special is False or not (self.revision or self.literal_special)
        return tokenizer._pipeline if finds_all and not allowed else finding_only(tokenizer._pipeline, allowed)

    def _texts(
        self,
        tokenizers: list[Tokenizer],
        side: int,
        seed: int,
        *,
        bos: bool,
        eos: bool,
        max_length: int | None = None,
        lengths: LengthRule | None = None,
        is_separated: bool = False,
    ) -> TextTask:
        allowed = allowed_tokens([tokenizer._pipeline for tokenizer in tokenizers], self.allow_special)
        pipeline = self._pipeline(tokenizers[side], allowed)
        marked = spelled_in([self.template], pipeline) if self.template and self.revision else frozenset()
        template = row_template(pipeline, add_special=self.add_special_tokens, bos=bos, eos=eos, max_length=max_length)
        template = without_doubles(template, pipeline) if allowed or marked else template
        template = with_separator(template, pipeline, "eos") if is_separated else template
        rule = Rule(template, lengths or LengthRule())
        if self.is_stored:
            return StoredTask(pipeline, rule)
        return TextTask(pipeline, rule, dropout_for(pipeline, self.dropout, seed), marked=marked)

    def _pad_id(self, task: ColumnTask) -> int:
        """Padding is masked, so any id will do where the tokenizer has none for it."""
        ids = (self.pad_id, task.pipeline.role_id("pad"), task.pipeline.role_id("eos"), 0)
        return next(id_ for id_ in ids if id_ is not None)

    def _is_kept(self, count: int, full: int) -> bool:
        return count == full or (count > 0 and not self.drop_last)


@dataclass(frozen=True, kw_only=True)
class RowKind(BatchKind):
    """A kind of batch in which each example has a row of its own."""

    max_length: int | None
    max_tokens: int | None
    pad_to_multiple_of: int

    @abstractmethod
    def arrays(self, rows: list[Ids], labels: list[Ids], task: ColumnTask) -> Arrays: ...

    @property
    def regroups(self) -> bool:
        return self.max_tokens is not None

    def batches(
        self, cursor: Cursor, task: ColumnTask, start: Position, seed: str | None
    ) -> Iterator[tuple[Arrays, Position]]:
        if self.max_tokens:
            regroup = by_length(self.max_tokens, self.batch_size, self.pad_to_multiple_of)
            for batch, position in regrouped(cursor, start, regroup, self.max_tokens, seed):
                labels = [example.labels for (example,) in batch if example.labels is not None]
                yield self.arrays([example.ids for (example,) in batch], labels, task), position
            return
        assert self.batch_size
        while self._is_kept(len((taken := cursor.take_rows(self.batch_size))[0]), self.batch_size):
            yield self.arrays(*taken, task), cursor.position


@dataclass(frozen=True, kw_only=True)
class PaddedKind(RowKind):
    """The settings of `padded_batches`, whose examples are texts or conversations."""

    padding_side: str
    lengths: LengthRule
    pack: int | None
    chat: bool = False
    chat_template: str | None = None
    tools: Sequence[dict[str, Any]] | None = None
    skips: bool = False

    def task(self, tokenizers: list[Tokenizer], seed: int) -> ColumnTask:
        limit, pipeline = self.max_length or self.pack, tokenizers[0]._pipeline
        if not self.chat:
            around = {"bos": self.bos, "eos": bool(self.eos), "is_separated": self._is_separated}
            return self._texts(tokenizers, 0, seed, max_length=limit, lengths=self.lengths, **around)
        template = row_template(pipeline, add_special=False, bos=self.bos, eos=bool(self.eos), max_length=limit)
        rule = Rule(template, self.lengths.for_conversations() if self.revision else self.lengths)
        if self.is_stored:
            return StoredChatTask(pipeline, rule, skips=self.skips)
        return ChatTask(
            pipeline,
            rule,
            ChatOptions(
                eos=bool(self.eos) or self._leaves_ends_to_us,
                add_special=self.add_special_tokens,
                turns=None if self.revision else "all",
            ),
            chat_template=self.chat_template,
            tools=self.tools,
            skips=self.skips,
            allow_special=self.allow_special,
            no_pairs="has no place in these batches",
        )

    @property
    def _leaves_ends_to_us(self) -> bool:
        return bool(self.revision) and self.eos is None and self.add_special_tokens

    @property
    def _is_separated(self) -> bool:
        return bool(self.pack) and self._leaves_ends_to_us and not (self.bos or self.chat)

    def check(self, task: ColumnTask) -> None:
        if self._is_separated and not (task.template.head or task.template.tail):
            stop("this tokenizer has no EOS token to part the documents; give eos=False to do without", UsageError)

    @property
    def regroups(self) -> bool:
        return bool(self.pack or self.max_tokens)

    def batches(
        self, cursor: Cursor, task: ColumnTask, start: Position, seed: str | None
    ) -> Iterator[tuple[Arrays, Position]]:
        if not (self.pack and self.batch_size):
            yield from super().batches(cursor, task, start, seed)
            return
        regroup = by_best_fit(self.pack, self.batch_size, drop_last=self.drop_last)
        for batch, position in regrouped(cursor, start, regroup, self.pack * self.batch_size, seed):
            yield collate.packed_whole(batch, self.pack, self._pad_id(task)), position

    def arrays(self, rows: list[Ids], labels: list[Ids], task: ColumnTask) -> Arrays:
        return collate.padded(rows, labels, Padding(self._pad_id(task), self.pad_to_multiple_of, self.padding_side))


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

    def arrays(self, rows: list[Ids], labels: list[Ids], task: ColumnTask) -> Arrays:
        assert isinstance(task, PairTask)
        paddings = [Padding(self._pad_id(side), self.pad_to_multiple_of) for side in (task.source, task.target)]
        start_id = self._start_id(task.target.pipeline)
        if start_id is None and task.target.pipeline.role_id("bos") is None:
            start_id = paddings[1].id  # as T5 has it
        return collate.paired(rows, labels, paddings[0], paddings[1], start_id)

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

    def batches(
        self, cursor: Cursor, task: ColumnTask, start: Position, seed: str | None
    ) -> Iterator[tuple[Arrays, Position]]:
        assert self.batch_size
        size = self.batch_size * self.length
        while self._is_kept(len((taken := cursor.take_tokens(size))[1]), size):
            yield collate.packed(*taken, self.length, self._pad_id(task)), cursor.position
