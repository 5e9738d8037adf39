"""The stream of batches that users hold: its epoch, its position, and the turns that ranks and workers take."""

import os
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from itertools import islice
from operator import index
from typing import Any, TypeVar

from tokcli.api.batches import pytorch, released
from tokcli.api.batches.arrays import Arrays, blank
from tokcli.api.batches.cursor import Position, Step
from tokcli.api.batches.feed import WHOLE, FeedPosition, LiveFeed, RankShare
from tokcli.api.batches.pytorch import Notice
from tokcli.api.batches.road import Road
from tokcli.api.batches.state import State
from tokcli.api.tokenizer import Tokenizer
from tokcli.core.background import in_advance
from tokcli.core.errors import UsageError, allowing_lossy, flag, plural, quote, require_range, warn
from tokcli.corpus.losses import Losses
from tokcli.rows.fit import TOO_LONG

Loaded = TypeVar("Loaded")

_FETCHED_AHEAD = 8  # batches of a stored dataset at a URL


class NotIndexedError(UsageError, TypeError):
    """`list` and a DataLoader ask for a length, and take a TypeError to say that there is none."""


class _TrackedBatch(dict[str, Any]):
    """A batch that brings its worker's state back through a DataLoader."""

    state: State


class Batches:
    """Dicts of NumPy arrays. Each loop over it is one epoch, with the same number of steps on every rank.

    Made by `padded_batches`, `pair_batches` or `causal_batches`. If PyTorch has been imported by then, it is an
    IterableDataset: give it to `DataLoader(batches, batch_size=None)`, and the workers take its steps in turn.
    """

    def __init__(self, road: Road, rank: RankShare | None, *, is_lossy: bool) -> None:
        """With no `rank`, it is torch.distributed's when a loop starts."""
        self._road, self._given_rank, self._is_lossy = road, rank, is_lossy
        self._seen_rank = WHOLE  # A spawned worker has no process group, so it is told its parent's rank.
        self._start = self._state = State(0)  # where the next loop starts, and where the latest has got to
        self._changes = self._epochs_set = 0  # A running loop starts afresh from `_state` when the first moves.
        self._is_tracked = self._has_run = self._is_checked = False
        self._notice, self._restorer = Notice(), os.getpid()
        pytorch.register_dataset(Batches)

    def __iter__(self) -> Iterator[Arrays]:
        self._check()
        number, workers = pytorch.worker() or (0, 1)
        if not self._road.is_repeatable and (self._has_run or pytorch.worker()):
            raise UsageError("a pipe or an iterator gives one loop, and with no workers; give files or a list")
        if pytorch.worker() and self._notice[Notice.EPOCHS_SET] > self._epochs_set:  # It has outlived an epoch.
            self._start, self._epochs_set = State(self._notice[Notice.EPOCH]), self._notice[Notice.EPOCHS_SET]
        self._has_run, self._notice[Notice.HAS_RUN] = True, bool(pytorch.worker()) and not self._is_tracked
        state, self._start = self._start, State(self._start.epoch)
        self._state = self._fitted(state, RankShare(number, workers))
        return self._under_policy(
            self._batches(self._state, RankShare((number + state.next_worker) % workers, workers))
        )

    def __len__(self) -> int:
        """Return the steps of an epoch of stored data, which are the same on every rank."""
        with allowing_lossy(self._is_lossy):
            order, size = self._road.stored_order(self._indexed_epoch), self._step_size
            last = max(order.size - 1, 0) // size
            return last + (self._step(last) is not None)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, step: int) -> Arrays:
        """Return this rank's batch of one step of the epoch, without moving the position."""
        with allowing_lossy(self._is_lossy):
            number, found = self._indexed(step)
            return self._own_arrays(self._rank, number, found)

    def origins(self, step: int) -> list[dict[str, Any]]:
        """Return the `source` and the `line` of each document in `batches[step]`, with the `row` that has it."""
        road, (number, found) = self._road, self._indexed(step)
        assert road.rows
        order, rows = road.stored_order(self.epoch), road.rows_of(self._rank, number, found.rows)
        items = (order.item(number * self._step_size + row) for row in rows)
        return [{"row": row} | origin for row, item in enumerate(items) for origin in road.rows.origins(*item)]

    @property
    def epoch(self) -> int:
        """This is the epoch of the next loop, which a restored position sets too."""
        return self._start.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose another shuffle for the loops that follow. A position restored in this epoch still holds."""
        pytorch.refuse_prepared(self)
        require_range("the epoch", epoch, 0, 1 << 62)
        if epoch < self._start.epoch and self._start.positions:
            problem = f"set_epoch({epoch}) would drop the position restored in epoch {self.epoch}"
            raise UsageError(f"{problem}; count on from batches.epoch")
        if epoch != self._start.epoch:
            self._start = self._state = State(int(epoch))
            self._epochs_set += 1
            self._notify()

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the latest batch. With DataLoader workers, loop over `track(loader)`."""
        if self._notice[Notice.HAS_RUN] and not pytorch.worker():
            raise UsageError("only the DataLoader's workers know how far they have got; loop over track(loader)")
        return self._state.to_dict(self._road.order(self._rank))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next loop go on from a saved position, under the defaults that it was saved with."""
        road = released.road_for(state, self._road, self._rank) or self._road
        self._start = self._state = State.from_dict(state, road.order(self._rank))
        self._road, self._changes, self._restorer = road, self._changes + 1, os.getpid()
        self._notify()

    def set_tokenizer(self, tokenizer: Tokenizer, target_tokenizer: Tokenizer | None = None) -> None:
        """Go on with an extended tokenizer, from the next document that has not been begun."""
        old = self._road.tokenizers
        if target_tokenizer is not None and self._road.corpus.documents_each == 1:
            raise UsageError("only pairs have a target tokenizer; leave it out")
        if self._road.kind.regroups:
            raise UsageError("with pack or max_tokens, the order depends on the tokenizer; make a new stream for it")
        new = [tokenizer, target_tokenizer] if target_tokenizer else [tokenizer, *old[1:]]
        for before, after in ((old[0], new[0]), (old[-1], new[-1])):
            _require_extension(before, after)
        (road := replace(self._road, tokenizers=new)).task(0)
        self._road, self._changes = road, self._changes + 1
        self._notice[Notice.CHANGES] = self._changes

    def track(self, loader: Iterable[Loaded]) -> Iterator[Loaded]:
        """Yield the batches of a DataLoader over this stream, such that the methods above work although workers run."""
        if getattr(loader, "dataset", self) is not self:
            raise UsageError("track takes a DataLoader over this very stream; give it that one")
        self._check()
        self._is_tracked, self._state, changes = True, self._start, None
        self._notify()
        try:
            while changes != self._changes:
                changes, self._start = self._changes, self._state
                state = self._state
                for batch in loader:
                    if not isinstance(batch, _TrackedBatch):
                        raise UsageError("track needs the batches as they are; use batch_size=None and no collate_fn")
                    positions = {**state.positions, **batch.state.positions}
                    self._state = state = batch.state._replace(positions=positions, wait=None)
                    yield dict(batch)  # type: ignore[misc]
                    if changes != self._changes:
                        break
        finally:
            self._is_tracked, self._start = False, State(self._start.epoch)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_seen_rank": self._rank}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        pytorch.register_dataset(Batches)  # a spawned worker has a class of its own

    @property
    def _rank(self) -> RankShare:
        return self._given_rank or RankShare(*pytorch.rank() or (self._seen_rank if pytorch.worker() else WHOLE))

    @property
    def _step_size(self) -> int:
        return self._rank.of * (self._road.kind.batch_size or 1)

    @property
    def _indexed_epoch(self) -> int:
        if not self._road.rows:
            raise NotIndexedError(
                "these batches are known only in order; for len, [n] and origins, encode the text first, and leave out "
                "the options that regroup, drop or split its documents, or change the tokens around them"
            )
        return self.epoch

    def _step(self, number: int) -> Step | None:
        start = Position(FeedPosition(number=number * self._step_size))
        return next(self._road.steps(self._indexed_epoch, start, self._rank.of, iter(()), Losses()), None)

    def _indexed(self, step: int) -> tuple[int, Step]:
        number = index(step) + (len(self) if step < 0 else 0)
        if number < 0 or (found := self._step(number)) is None:
            raise IndexError(f"there is no step {step}, since an epoch has {len(self):,}")
        return number, found

    def _notify(self) -> None:
        numbers = self.epoch, self._epochs_set, self._changes, False
        for name, value in () if pytorch.worker() else enumerate(numbers):
            self._notice[name] = value

    def _check_worker(self, state: State) -> None:
        """This waits for the first batch, since a persistent worker would die of an error in `__iter__`."""
        if self._notice[Notice.CHANGES] > self._changes:
            raise UsageError("persistent workers cannot take a position or a tokenizer; make a new DataLoader for it")
        if state.positions and not self._is_tracked and self._restorer != os.getpid():
            raise UsageError("workers would start every loop from the restored position; loop over track(loader)")

    def _check(self) -> None:
        if self._road.kind.revision and not self._is_checked:
            with allowing_lossy(self._is_lossy):
                self._road.check(self._rank)
            self._is_checked = True

    def _under_policy(self, batches: Generator[Arrays, None, None]) -> Generator[Arrays, None, None]:
        """What stops a stream today was a warning where an old position of text was saved."""
        with closing(batches):
            while True:
                with allowing_lossy(self._is_lossy or not (self._road.kind.revision or self._road.corpus.stored)):
                    batch = next(batches, None)
                if batch is None:
                    return
                yield batch

    def _fitted(self, state: State, worker: RankShare) -> State:
        if not self._road.corpus.has_shares:
            return state._replace(wait=worker.number if state.wait is None or worker.of == 1 else state.wait)
        if state.positions and state.workers != worker.of:
            raise UsageError(f"this position was saved with {plural(state.workers, 'worker')}; use as many again")
        return state._replace(workers=worker.of)

    def _batches(self, state: State, worker: RankShare) -> Generator[Arrays, None, None]:
        if pytorch.worker():
            self._check_worker(state)
        losses, run, changes, live = Losses(), None, self._changes, None
        while run != (self._changes, os.getpid()):  # a forked child has none of the threads that were at work
            if changes != self._changes and self._state is self._start:
                state, self._start = self._fitted(self._state, worker), State(self._state.epoch)
            road, changes, run = self._road, self._changes, (self._changes, os.getpid())
            # With a share of its own, a worker has every step of it.
            shares, turns = (self._rank, worker), (WHOLE, WHOLE)
            (rank, own), shares = (turns, shares) if road.corpus.has_shares else (shares, turns)
            start = state.positions.get(shares[1].number, Position())
            groups = road.groups(state.epoch, start.feed_start, shares)
            if not road.is_repeatable:
                live = live or LiveFeed(groups, road.corpus.documents_each)
                groups = live.groups(start.feed_start)
            with closing(road.steps(state.epoch, start, rank.of, groups, losses)) as steps:
                mine = islice(enumerate(steps, state.step), state.wait or 0, None, own.of)
                for number, position, arrays in self._made(rank, mine):
                    state = State(state.epoch, number + 1, shares[1].of, {shares[1].number: position})
                    self._state = state = state._replace(wait=own.of - 1 if own.of > 1 else None)
                    if self._is_tracked:
                        arrays = _TrackedBatch(arrays)
                        arrays.state = state._replace(next_worker=(shares[1].number + 1) % state.workers)
                    yield arrays
                    if run != (self._changes, os.getpid()):
                        break
        if road.rows or not (rank.number or own.number):  # The others have met the same losses.
            losses.warn()
            if TOO_LONG in losses.counts and road.task(0).rule.lengths.warns_of_splits:  # A job has a summary for them.
                warn(f"{losses.message(TOO_LONG)}; raise pack, or accept that with {flag('--overflow', 'drop')}")

    def _made(self, rank: RankShare, steps: Iterator[tuple[int, Step]]) -> Iterator[tuple[int, Position, Arrays]]:
        def made(step: tuple[int, Step]) -> tuple[int, Position, Arrays]:
            return step[0], step[1].position, self._own_arrays(rank, *step)

        is_remote = self._road.rows and any(file.source.is_remote for file in self._road.corpus.stored)
        return in_advance(made, steps, _FETCHED_AHEAD) if is_remote else map(made, steps)

    def _own_arrays(self, rank: RankShare, number: int, step: Step) -> Arrays:
        road = self._road
        if rows := road.rows_of(rank, number, step.rows):
            return step.arrays(rows)
        return blank(step.arrays([0]), road.kind.padding_id(road.task(0)))


def _require_extension(old: Tokenizer, new: Tokenizer) -> None:
    if not isinstance(new, Tokenizer):
        raise UsageError(f"expected a Tokenizer, found {quote(new)}; load it with tokcli.load")
    for id_, token in old._pipeline.tokens.items():
        if new.id_to_token(id_) != token:
            raise UsageError(
                f"the new tokenizer does not keep the id {id_} for {quote(token)}, so the model would misread it; "
                "make it with Trainer(extend=...)"
            )
