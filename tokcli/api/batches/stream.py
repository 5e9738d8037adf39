"""The stream of batches that users hold, and its saved position, which is plain data that JSON can hold.

PyTorch tells the rank and the worker if the program has imported it. tokcli never does.
"""

import hashlib
import json
import os
import sys
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from tokcli.api.batches.corpus import Corpus
from tokcli.api.batches.cursor import NO_IDS, Cursor, EncodedGroup, GroupTask, Position
from tokcli.api.batches.feed import Feed, FeedPosition, Group, LiveFeed, RankShare, ReadFile
from tokcli.api.batches.kinds import BatchKind
from tokcli.api.tokenizer import Tokenizer
from tokcli.core.errors import UsageError, allowing_lossy, flag, plural, quote, require_range, stop, warn
from tokcli.corpus.blocks import Block, Stream
from tokcli.corpus.framing import FindBoundary
from tokcli.corpus.losses import Losses
from tokcli.corpus.sources import Source
from tokcli.engine.models.bpe import mix
from tokcli.execution.task import LocalExecutor
from tokcli.execution.threads import worker_count
from tokcli.formats.fingerprint import fingerprint
from tokcli.jobs.encode.summary import outsized
from tokcli.rows.fit import TOO_LONG
from tokcli.rows.special_text import check_inputs, checked_stream, with_marks
from tokcli.rows.tasks import ColumnTask

FORMAT, VERSION = "tokcli-batches-state", 1
_OCCASIONAL = ("pieces", "batches")

Loaded = TypeVar("Loaded")

_DEFAULT_WORKERS = 2  # they outrun any model, and each has a word cache


def register_dataset(kind: type) -> None:
    """A DataLoader iterates over a dataset only if it counts as an IterableDataset."""
    if data := sys.modules.get("torch.utils.data"):
        data.IterableDataset.register(kind)


def worker() -> tuple[int, int] | None:
    """This DataLoader worker's number, and how many there are."""
    data = sys.modules.get("torch.utils.data")
    info = data.get_worker_info() if data else None
    return (info.id, info.num_workers) if info else None


def rank() -> tuple[int, int]:
    """This process's rank, and the size of its world."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def is_under_accelerate() -> bool:
    """Tell whether the program has made an Accelerator, which divides any DataLoader that it prepares among
    the ranks.
    """
    state = sys.modules.get("accelerate.state")
    return bool(state and state.is_initialized())


def is_before_safe_defaults(saved: Mapping[str, Any]) -> bool:
    """Tell a position of tokcli 0.1 or 0.2, which has no revision."""
    return isinstance(saved, Mapping) and isinstance(saved.get("order"), Mapping) and "revision" not in saved["order"]


class State(NamedTuple):
    """The position of a stream of batches, which is an epoch and each worker's place in it."""

    epoch: int
    workers: int = 1
    positions: Mapping[int, Position] = {}  # by worker; one that is missing has not begun
    next_worker: int = 0  # whose batch is due

    def to_dict(self, order: dict[str, Any]) -> dict[str, Any]:
        """`order` is all that the order of the examples depends on."""
        positions = [
            {"worker": worker, **position.place._asdict(), "rest": position.rest.tolist()}
            | {name: getattr(position, name) for name in _OCCASIONAL if getattr(position, name)}
            for worker, position in sorted(self.positions.items())
        ]
        return {"format": FORMAT, "version": VERSION, "order": order, **self._asdict(), "positions": positions}

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any], order: dict[str, Any]) -> "State":
        try:
            if saved["format"] == FORMAT and saved["version"] > VERSION:
                raise UsageError(f"this position has version {saved['version']}; upgrade tokcli to restore it")
            if changed := [name for name in {**order, **saved["order"]} if saved["order"].get(name) != order.get(name)]:
                raise UsageError(f"this position was saved with another {' and '.join(changed)}; use the same again")
            positions = {
                int(entry["worker"]): Position(
                    FeedPosition(*(int(entry[name]) for name in FeedPosition._fields)),
                    np.array(entry["rest"], np.int32),
                    *(int(entry.get(name, 0)) for name in _OCCASIONAL),
                )
                for entry in saved["positions"]
            }
            return cls(int(saved["epoch"]), int(saved["workers"]), positions, int(saved["next_worker"]))
        except UsageError:
            raise
        except (LookupError, TypeError, ValueError, OverflowError, AttributeError):
            raise UsageError("this is not a saved position; give what state_dict returned") from None


class _TrackedBatch(dict[str, NDArray[np.int64]]):
    """A batch that brings its worker's position back through a DataLoader."""

    origin: tuple[int, int, Position]


class Batches:
    """Dicts of NumPy arrays, tokenized as they are asked for. Each loop over it is one pass over the data.

    Made by `padded_batches`, `pair_batches` or `causal_batches`. If PyTorch has been imported by then, it is an
    IterableDataset: give it to `DataLoader(batches, batch_size=None)`, and each worker takes its own share.
    """

    def __init__(
        self,
        kind: BatchKind,
        corpus: Corpus,
        tokenizers: list[Tokenizer],
        *,
        shuffle: int,
        seed: int,
        share: RankShare,
        jobs: int | None,
        is_share_assumed: bool = False,
        is_lossy: bool = False,
    ) -> None:
        """The share is assumed if it is torch.distributed's, and the caller named none."""
        self._kind, self._corpus, self._tokenizers = kind, corpus, tokenizers
        self._shuffle, self._seed, self._share, self._jobs = shuffle, seed, share, jobs
        self._start = self._state = State(0)  # where the next loop starts, and where the latest has got to
        self._changes = 0  # a running loop starts afresh from `_state` when this moves
        self._is_tracked = self._has_run = self._is_checked = False
        self._is_lossy = is_lossy
        self._is_repeatable, self._restorer = corpus.is_repeatable, os.getpid()
        self._task: tuple[tuple[int, ...], ColumnTask] | None = None
        task = self._current_task()  # so that a bad option is refused at once
        if corpus.stored:
            corpus.stored.require_tokenizers(task)
        self._order = self._order_under(kind, corpus)
        self._may_be_divided_again = is_share_assumed and share.of > 1
        self._refuse_accelerate()
        register_dataset(Batches)

    def __iter__(self) -> Iterator[dict[str, NDArray[np.int64]]]:
        self._refuse_accelerate()
        self._check()
        number, workers = worker() or (0, 1)
        if not self._is_repeatable and (self._has_run or worker()):
            raise UsageError("a pipe or an iterator gives one loop, and with no workers; give files or a list")
        if self._start.positions and worker() and not self._is_tracked and self._restorer != os.getpid():
            raise UsageError("workers would start every loop from the restored position; loop over track(loader)")
        self._has_run = True
        state, self._start = self._start, State(self._start.epoch)
        self._state = self._fitted(state, workers)
        return self._under_policy(self._batches(self._state, (number + state.next_worker) % workers))

    @property
    def epoch(self) -> int:
        """This is the epoch of the next loop, which a restored position sets too."""
        return self._start.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose another shuffle for the loops that follow. A position restored in this epoch still holds."""
        require_range("the epoch", epoch, 0, 1 << 62)
        if epoch < self._start.epoch and self._start.positions:
            problem = f"set_epoch({epoch}) would drop the position restored in epoch {self.epoch}"
            raise UsageError(f"{problem}; count on from batches.epoch")
        if epoch != self._start.epoch:
            self._start = State(int(epoch))
            self._state = self._start

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the latest batch. With DataLoader workers, loop over `track(loader)` to have it
        here.
        """
        return self._state.to_dict(self._order)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next loop go on from a saved position, under the defaults that it was saved with."""
        kind, corpus, order = self._kind, self._corpus, self._order
        if is_before_safe_defaults(state):
            kind = replace(kind, revision=0)
            ways = ((one, self._order_under(kind, one)) for one in corpus.as_first_released())
            first = next(ways)
            corpus, order = next((way for way in chain([first], ways) if way[1] == state["order"]), first)
        self._start = self._state = State.from_dict(state, order)
        if kind is not self._kind:
            self._kind, self._corpus, self._order, self._task = kind, corpus, order, None
        self._changes, self._restorer = self._changes + 1, os.getpid()

    def set_tokenizer(self, tokenizer: Tokenizer, target_tokenizer: Tokenizer | None = None) -> None:
        """Go on with an extended tokenizer, from the next document that has not been begun."""
        if target_tokenizer is not None and self._corpus.documents_each == 1:
            raise UsageError("only pairs have a target tokenizer; leave it out")
        if self._kind.regroups:
            raise UsageError("with pack or max_tokens, the order depends on the tokenizer; make a new stream for it")
        old = self._tokenizers
        new = [tokenizer, target_tokenizer] if target_tokenizer else [tokenizer, *old[1:]]
        for before, after in ((old[0], new[0]), (old[-1], new[-1])):
            _require_extension(before, after)
        self._kind.task(new, self._seed)
        self._tokenizers, self._task = new, None
        self._changes += 1

    def track(self, loader: Iterable[Loaded]) -> Iterator[Loaded]:
        """Return the batches of a DataLoader over this stream, such that the methods above work although
        workers run.
        """
        if getattr(loader, "dataset", self) is not self or getattr(loader, "persistent_workers", False):
            raise UsageError("track takes a DataLoader over this very stream, without persistent_workers")
        self._check()
        self._is_tracked, self._state, changes = True, self._start, None
        try:
            while changes != self._changes:
                changes, self._start = self._changes, self._state
                state = self._state
                for batch in loader:
                    if not isinstance(batch, _TrackedBatch):
                        raise UsageError("track needs the batches as they are; use batch_size=None and no collate_fn")
                    worker, workers, position = batch.origin
                    state = State(state.epoch, workers, {**state.positions, worker: position}, (worker + 1) % workers)
                    self._state = state
                    yield dict(batch)  # type: ignore[misc]
                    if changes != self._changes:
                        break
        finally:
            self._is_tracked, self._start = False, State(self._start.epoch)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_task": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        register_dataset(Batches)  # a spawned worker has a class of its own

    def _order_under(self, kind: BatchKind, corpus: Corpus) -> dict[str, Any]:
        """Return all that the order of the examples depends on."""
        described = json.dumps([corpus.outline(), corpus.options.described()]).encode()
        order = {
            "input": hashlib.sha256(described).hexdigest()[:16],
            "shuffle": self._shuffle,
            "seed": self._seed,
            "rank": self._share.number,
            "world_size": self._share.of,
        }
        occasional = {
            "revision": kind.revision,
            "weights": list(corpus.weights),
            "divide": corpus.divides_files and "files",
            "length": sum(corpus.part_sizes.values()),
        }
        if kind.regroups:
            grouping = repr([kind.described(), [fingerprint(one._pipeline)["sha256"] for one in self._tokenizers]])
            order["tokenizer or grouping"] = hashlib.sha256(grouping.encode()).hexdigest()[:16]
        return order | {name: value for name, value in occasional.items() if value}

    def _check(self) -> None:
        """Stop before the first batch where the data would be wrong to train on."""
        if self._is_checked or not self._kind.revision:
            return
        with allowing_lossy(self._is_lossy):
            corpus, task = self._corpus, self._current_task()
            self._kind.check(task)
            if not corpus.stored:
                sources = replace(corpus, options=replace(corpus.options, for_training=True)).sources()
                # Of a remote input, each rank but the first fetches only its own share.
                sampled = [source for source in sources if not (source.is_remote and self._share.number)]
                check_inputs(sampled, with_marks(corpus.options, task.marked), self._kind.doubtful_tokens(task))
                if corpus.is_unit_implied and not corpus.part_sizes:
                    self._check_whole_files(sources)
        self._is_checked = True

    def _check_whole_files(self, sources: list[Source]) -> None:
        corpus, total = self._corpus, sum(source.size or 0 for source in sources)
        for source in outsized(sources, corpus.options):
            is_uneven = (source.size or 0) * self._share.of > 1.5 * total or any(
                weight % 1 for weight in corpus.weights
            )
            if is_uneven or (self._shuffle and not self._kind.regroups):
                problem = f"{source.name} is one document, and too much of the input to be shuffled or shared out"
                stop(
                    f"{problem}; say what parts it with {flag('--unit', 'line')}, {flag('--unit', 'paragraph')} or "
                    f"{flag('--separator')}",
                    UsageError,
                )
                return

    def _under_policy(self, batches: Generator[Loaded, None, None]) -> Generator[Loaded, None, None]:
        """What stops a stream today was a warning where an old position of text was saved."""
        with closing(batches):
            while True:
                with allowing_lossy(self._is_lossy or not (self._kind.revision or self._corpus.stored)):
                    batch = next(batches, None)
                if batch is None:
                    return
                yield batch

    def _refuse_accelerate(self) -> None:
        if self._may_be_divided_again and is_under_accelerate():
            raise UsageError(
                f"these batches are one rank's share of {self._share.of}, and accelerator.prepare would divide them "
                "again and lose the rest. If you prepare their DataLoader, pass rank=0, world_size=1; if not, pass "
                "rank=accelerator.process_index, world_size=accelerator.num_processes"
            )

    def _fitted(self, state: State, workers: int) -> State:
        if state.positions and state.workers != workers:
            raise UsageError(f"this position was saved with {plural(state.workers, 'worker')}; use as many again")
        return state._replace(workers=workers)

    def _batches(self, state: State, worker: int) -> Generator[dict[str, NDArray[np.int64]], None, None]:
        losses, run, changes = Losses(), None, self._changes
        live: LiveFeed | None = None
        while run != (self._changes, os.getpid()):  # a forked child has none of the threads that were at work
            if changes != self._changes and self._state is self._start:
                state, self._start = self._fitted(self._state, state.workers), State(self._state.epoch)
            changes, task = self._changes, self._current_task()
            run, start = (changes, os.getpid()), state.positions.get(worker, Position())
            if not self._is_repeatable:
                live = live or LiveFeed(self._groups(task, state, worker, start.place), task.documents_each)
            groups = live.groups(start.place) if live else self._groups(task, state, worker, start.place)
            cursor_start = start._replace(rest=NO_IDS) if self._kind.regroups else start
            with closing(Cursor(self._encoded(task, groups, losses), cursor_start)) as cursor:
                seed = f"{self._seed} {state.epoch}" if self._shuffle else None
                for arrays, position in self._kind.batches(cursor, task, start, seed):
                    self._state = state = State(state.epoch, state.workers, {worker: position}, 0)
                    if self._is_tracked:
                        arrays = _TrackedBatch(arrays)
                        arrays.origin = worker, state.workers, position
                    yield arrays
                    if run != (self._changes, os.getpid()):
                        break
        losses.warn()
        if TOO_LONG in losses.counts and task.rule.lengths.warns_of_splits:  # Only a job has a summary for them.
            warn(f"{losses.message(TOO_LONG)}; raise pack, or accept that with {flag('--overflow', 'drop')}")

    def _current_task(self) -> ColumnTask:
        epoch = self._state.epoch
        key = os.getpid(), epoch if self._task and self._task[1].dropout else 0
        if self._task is None or self._task[0] != key:
            task = self._kind.task(self._tokenizers, mix(mix(self._seed) + epoch) >> 1)
            self._task = (os.getpid(), epoch if task.dropout else 0), task
        return self._task[1]

    def _groups(self, task: ColumnTask, state: State, worker: int, start: FeedPosition) -> Iterator[Group]:
        corpus = replace(self._corpus, options=with_marks(self._corpus.options, task.marked))
        shares = self._share, RankShare(worker, state.workers)
        is_own = bool(corpus.weights) or (corpus.divides_files and self._share.of * state.workers > 1)
        if is_own:
            seed, salt = f"{self._seed} {state.epoch}" if self._shuffle else None, mix(mix(self._seed) + state.epoch)
            readers = corpus.own_readers(task.pipeline, *shares, seed, state.epoch, salt)
            shares = RankShare(0, 1), RankShare(0, 1)
        else:
            readers = corpus.readers(task.pipeline)
        if (corpus.items is not None or not self._is_repeatable) and (tokens := self._kind.doubtful_tokens(task)):
            readers = [partial(_checked, read, tokens, not self._is_repeatable) for read in readers]
        feed = Feed(readers, task.documents_each, self._shuffle, self._seed, state.epoch, *shares, keeps_order=is_own)
        return feed.groups(start, self._kind.boundary_finder(task, corpus.options.errors))

    def _encoded(
        self, task: ColumnTask, groups: Iterator[Group], losses: Losses
    ) -> Generator[EncodedGroup, None, None]:
        task.located.intersection_update(losses.first)
        with closing(LocalExecutor(self._workers()).map(GroupTask(task), [Stream(groups)])) as encoded:
            for group in encoded:
                losses.update(group.table.totals.losses)
                task.located.update(losses.first)
                yield group

    def _workers(self) -> int:
        """An iterable is drawn on the caller's thread, since a database cursor or the like may belong to it."""
        if self._corpus.items is not None or not self._is_repeatable or (self._jobs is None and worker()):
            return 1
        return self._jobs or min(worker_count(None), _DEFAULT_WORKERS)


def _checked(read: ReadFile, tokens: frozenset[str], is_live: bool, find_boundary: FindBoundary) -> Iterator[Block]:
    return checked_stream(read(find_boundary), tokens, is_live=is_live)


def _require_extension(old: Tokenizer, new: Tokenizer) -> None:
    if not isinstance(new, Tokenizer):
        raise UsageError(f"expected a Tokenizer, found {quote(new)}; load it with tokcli.load")
    for id_, token in old._pipeline.tokens.items():
        if new.id_to_token(id_) != token:
            raise UsageError(
                f"the new tokenizer does not keep the id {id_} for {quote(token)}, so the model would misread it; "
                "make it with Trainer(extend=...)"
            )
