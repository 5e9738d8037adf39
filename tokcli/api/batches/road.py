"""The road from a corpus to the steps of an epoch. Every rank takes it, and keeps its own rows of each step."""

import hashlib
import json
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from tokcli.api.batches import pytorch, stored
from tokcli.api.batches.corpus import Corpus
from tokcli.api.batches.cursor import Cursor, EncodedGroup, GroupTask, Position, Step
from tokcli.api.batches.feed import WHOLE, Feed, FeedPosition, Group, RankShare, ReadFile
from tokcli.api.batches.kinds import BatchKind, CausalKind, RowKind
from tokcli.api.batches.stored import Order, StoredDocuments, StoredRows
from tokcli.api.tokenizer import Tokenizer
from tokcli.core.errors import UsageError, allowing_lossy, flag, logging_warnings, stop
from tokcli.corpus.blocks import Block, Stream
from tokcli.corpus.framing import FindBoundary
from tokcli.corpus.losses import Losses
from tokcli.engine.models.bpe import mix
from tokcli.execution.task import LocalExecutor
from tokcli.execution.threads import worker_count
from tokcli.formats.fingerprint import fingerprint
from tokcli.jobs.encode.summary import outsized
from tokcli.rows.special_text import check_inputs, checked_stream
from tokcli.rows.tasks import ColumnTask

Shares = tuple[RankShare, RankShare]  # of the rank, and of the worker

_WINDOW = 10_000  # documents, for `shuffle=True`
_DEFAULT_JOBS = 2  # They outrun any model, and each has a word cache.


@dataclass(frozen=True)
class Road:
    """All that the batches are made from, but for the epoch and the place in it."""

    kind: BatchKind
    corpus: Corpus
    tokenizers: list[Tokenizer]
    shuffle: int  # documents at a time, or True
    seed: int
    jobs: int | None

    def __reduce__(self) -> tuple[Any, ...]:
        return Road, (self.kind, self.corpus, self.tokenizers, self.shuffle, self.seed, self.jobs)

    def task(self, epoch: int) -> ColumnTask:
        """Only dropout makes the epochs differ."""
        return self.kind.task(self.tokenizers, self._key(epoch) >> 1) if self.kind.dropout else self._task

    @cached_property
    def _task(self) -> ColumnTask:
        """A bad option is refused at once. The stops wait for `check`, since an old position goes on without them."""
        with allowing_lossy(True), logging_warnings(is_shown=False):
            return self.kind.task(self.tokenizers, 0)

    def open(self) -> None:
        """Refuse now what can be seen to be wrong with the files."""
        if self.corpus.divides_files and not self.is_repeatable:
            raise UsageError("weights and divide need files whose sizes are known; save the texts to files")
        if self.is_repeatable and self.rows:
            self.rows.sizes()

    @cached_property
    def is_repeatable(self) -> bool:
        return self.corpus.is_repeatable

    @cached_property
    def _documents(self) -> StoredDocuments | None:
        corpus = self.corpus
        is_stored = corpus.stored and not corpus.has_shares
        return StoredDocuments(corpus.datasets(self._task.pipeline), corpus.holds, corpus.origin) if is_stored else None

    @cached_property
    def rows(self) -> StoredRows | StoredDocuments | None:
        """These are the rows of stored data, if each can be found without making those before it."""
        kind, documents = self.kind, self._documents
        if documents and isinstance(kind, CausalKind):
            return None if self.corpus.origin else StoredRows.of(documents.datasets, kind, self._task)
        return documents if isinstance(kind, RowKind) and kind.keeps_documents(self._task) else None

    def stored_order(self, epoch: int) -> Order:
        items = self.rows or self._documents
        assert items
        return Order(items.sizes(), self.corpus.weights or [1], self._key(epoch), shuffles=bool(self.shuffle))

    def order(self, rank: RankShare) -> dict[str, Any]:
        """Return all that the order of the examples depends on. Ranks matter only where each reads its own share."""
        kind, corpus = self.kind, self.corpus
        order = {"input": self._input, "shuffle": self._window, "seed": self.seed}
        order |= {"rank": rank.number, "world_size": rank.of} if corpus.has_shares else {}
        occasional = {
            "revision": kind.revision,
            "shuffle": self._is_in_fine_pieces or bool(self._documents and self.shuffle),
            "origin": corpus.origin,
            "weights": list(corpus.weights),
            "divide": corpus.divides_files and "files",
            "length": self.rows.length if isinstance(self.rows, StoredRows) else sum(corpus.part_sizes.values()),
        }
        if kind.regroups:
            # Packed rows are the same for any size of batch.
            grouping = replace(kind, batch_size=None) if getattr(kind, "pack", None) and kind.revision else kind
            hashes = [fingerprint(one._pipeline)["sha256"] for one in self.tokenizers]
            order["tokenizer or grouping"] = _digest(repr([grouping.described(), hashes]))
        return order | {name: value for name, value in occasional.items() if value}

    @cached_property
    def _input(self) -> str:
        own = sorted({json.dumps(source.options.described()) for source in self.corpus.sources() if source.options})
        return _digest(json.dumps([self.corpus.outline(), self.corpus.options.described(), *own]))

    def check(self, rank: RankShare) -> None:
        """Stop before the first batch where the data would be wrong to train on."""
        task, corpus = self.kind.task(self.tokenizers, 0), self.corpus
        if corpus.stored:
            return
        sources = replace(corpus, for_training=True, marked=task.marked).sources()
        sampled = [source for source in sources if not (source.is_remote and rank.number)]
        check_inputs(sampled, replace(corpus, marked=task.marked).options, self.kind.doubtful_tokens(task))
        total, ranks = sum(source.size or 0 for source in sources), rank.of if corpus.has_shares else 1
        for source in outsized(sources, corpus.options)[:1] if corpus.is_unit_implied and not corpus.part_sizes else ():
            is_uneven = (source.size or 0) * ranks > 1.5 * total or any(weight % 1 for weight in corpus.weights)
            if is_uneven or (self.shuffle and not self.kind.regroups):
                stop(
                    f"{source.name} is one document, and too much of the input to be shuffled or shared out; say what "
                    f"parts it with {flag('--unit', 'line')}, {flag('--unit', 'paragraph')} or {flag('--separator')}",
                    UsageError,
                )

    def steps(
        self, epoch: int, start: Position, ranks: int, groups: Iterator[Group], losses: Losses
    ) -> Generator[Step, None, None]:
        """The `groups` are those from the start on. Stored rows need none."""
        kind, task = self.kind, self.task(epoch)
        if self.rows:
            steps = stored.steps(self.rows, self.stored_order(epoch), kind, task, losses, start, ranks)
            yield from (step for step in steps if step.is_full or not kind.drop_last)
            return
        with closing(self._encoded(task, groups, losses)) as encoded:
            seed = f"{self.seed} {epoch}" if self.shuffle else None
            steps = kind.steps(Cursor(encoded, start), task, start, ranks, seed)
            yield from (step for step in steps if step.is_full or not kind.drop_last)

    def rows_of(self, rank: RankShare, step: int, rows: int) -> Sequence[int]:
        """Return a rank's rows of a step. Stored ones lie together, so that they are read at once."""
        if self.rows or rank.of == 1:
            return range(-(-rows * rank.number // rank.of), -(-rows * (rank.number + 1) // rank.of))
        first, runs = step * (self.kind.batch_size or 1), range(-(-rows // rank.of))
        picked = (rank.pick(first + run, 0) - first * rank.of for run in runs)
        return [row for row in picked if row < rows]

    def groups(self, epoch: int, start: FeedPosition, shares: Shares) -> Iterator[Group]:
        if self._documents:
            yield from self._documents.groups(self.stored_order(epoch), start)
            return
        task = self.task(epoch)
        corpus, seed = replace(self.corpus, marked=task.marked), f"{self.seed} {epoch}" if self.shuffle else None
        is_fine = self._is_in_fine_pieces
        if in_pieces := bool(corpus.weights or is_fine or (corpus.divides_files and shares != (WHOLE, WHOLE))):
            readers = corpus.piece_readers(task.pipeline, shares, seed, epoch, self._key(epoch), is_fine=is_fine)
            shares = WHOLE, WHOLE
        else:
            readers = corpus.readers(task.pipeline)
        if (corpus.items is not None or not self.is_repeatable) and (tokens := self.kind.doubtful_tokens(task)):
            readers = [partial(_checked, read, tokens, not self.is_repeatable) for read in readers]
        feed = Feed(readers, task.documents_each, self._window, self.seed, epoch, *shares, keeps_order=in_pieces)
        yield from feed.groups(start, self.kind.boundary_finder(task, corpus.options.errors))

    @property
    def _window(self) -> int:
        return _WINDOW if self.shuffle is True else self.shuffle

    @property
    def _is_in_fine_pieces(self) -> bool:
        return self.shuffle is True and bool(self.kind.revision) and self.corpus.items is None and self.is_repeatable

    def _key(self, epoch: int) -> int:
        return mix(mix(self.seed) + epoch)

    def _encoded(
        self, task: ColumnTask, groups: Iterator[Group], losses: Losses
    ) -> Generator[EncodedGroup, None, None]:
        """An iterable is drawn on the caller's thread, since a database cursor or the like may belong to it."""
        is_alone = self.corpus.items is not None or not self.is_repeatable or (self.jobs is None and pytorch.worker())
        executor = LocalExecutor(1 if is_alone else self.jobs or min(worker_count(None), _DEFAULT_JOBS))
        task.located.intersection_update(losses.first)
        with closing(executor.map(GroupTask(task), [Stream(groups)])) as encoded:
            for group in encoded:
                losses.update(group.table.totals.losses)
                task.located.update(losses.first)
                yield group


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _checked(read: ReadFile, tokens: frozenset[str], is_live: bool, find_boundary: FindBoundary) -> Iterator[Block]:
    return checked_stream(read(find_boundary), tokens, is_live=is_live)
