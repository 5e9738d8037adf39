"""Running a task on threads, with the results in input order.

Workers read as well as work. Each takes the earliest place that has a block to give, so a single stream feeds every
worker, and a worker that finds it busy begins on the next place.

The thread that takes the results holds no lock and uses no Condition, since a signal may land there at any place.

Results that are far ahead of their turn wait in a temporary file, so that several streams can be read at once.
"""

import atexit
import contextlib
import os
import threading
from collections.abc import Callable, Generator, Iterable
from itertools import islice
from queue import SimpleQueue
from typing import Any, TypeVar

from tokcli.core.background import Threads
from tokcli.core.errors import OutputError, UsageError, flag, quote
from tokcli.corpus.blocks import Place, Stream, blocks_in
from tokcli.storage.files import free_temporary_space, read_start
from tokcli.storage.scratch import Scratch

Result = TypeVar("Result")
NewWorker = Callable[[], Callable[[Any], Result]]
# It receives a list of results, an error, or a function that reads the results from a spool.
_Outcome = SimpleQueue[list[Any] | BaseException | Callable[[], list[Any]]]

_PATIENCE = 0.25  # seconds to wait for threads after a failure; one may be stuck reading a pipe
_MOST_BYTES = 1 << 30  # in one spool
_LEAST_COST = 1 << 14  # that a result counts for, since some memory stands for each

_CGROUPS = "/sys/fs/cgroup"
# A worker and its background thread each reserve a stack and one of malloc's arenas, though they touch little of it.
_ADDRESS_SPACE_EACH = 160 << 20
_ADDRESS_SPACE_KEPT = 450 << 20  # for the word cache and a long document

_pools: "set[_Pool]" = set()  # those that may still have threads


def map_on_threads(
    new_worker: NewWorker[Result], places: Iterable[Place], threads: int
) -> Generator[Result, None, None]:
    """Yield the result of each block, as soon as it and those before it are ready."""
    pool = _Pool(new_worker, places, threads) if threads > 1 else None
    try:
        yield from pool.results() if pool and pool.start() else map(new_worker(), blocks_in(places))
    finally:
        if pool:
            pool.stop(_PATIENCE)


@atexit.register
def _stop_pools() -> None:
    """A thread that is inside a kernel when the interpreter ends would abort the process."""
    for pool in list(_pools):
        pool.stop(None)


class _Spool:
    """A queue of results in a temporary file."""

    def __init__(self, spools: int) -> None:
        """`spools` is how many there may be. Together they take at most a quarter of the free space."""
        self._file: Scratch | None = None
        self._lock = threading.Lock()
        self._end = self._left = 0
        with contextlib.suppress(OSError, OutputError):  # without a temporary directory, streams are read in turn
            self._file, self._left = Scratch(), min(free_temporary_space() // (4 * spools), _MOST_BYTES)

    @property
    def has_room(self) -> bool:
        return self._left > 0

    def put(self, results: list[Any]) -> Callable[[], list[Any]]:
        """Return the function that gives the results back."""
        import pickle

        file, data = self._file, pickle.dumps(results, pickle.HIGHEST_PROTOCOL)
        assert file
        with self._lock:
            start = self._end
            end = self._end = start + len(data)
            self._left -= max(len(data), _LEAST_COST)
        try:
            file.write_at(start, data)
        except OutputError:
            self._left = 0
            return lambda: results
        return lambda: pickle.loads(file.read(start, end))

    def close(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):
                self._file.close()

    __del__ = close


class _Lane:
    """One place, and the outcomes of its blocks."""

    __slots__ = ("claimed", "is_busy", "is_live", "is_stream", "outcomes", "place", "spool", "taken")

    def __init__(self, place: Place) -> None:
        self.place = place
        self.is_stream = isinstance(place, Stream)
        self.is_live = isinstance(place, Stream) and place.is_live
        self.outcomes: SimpleQueue[_Outcome | None] = SimpleQueue()
        self.claimed = self.taken = 0  # blocks whose results go to memory, and those of them that have left it
        self.is_busy = False  # a worker is reading its next block
        self.spool: _Spool | None = None

    @property
    def held(self) -> int:
        return self.claimed - self.taken


class _Pool:
    """The workers of one map, and the order of their results."""

    def __init__(self, new_worker: NewWorker[Any], places: Iterable[Place], threads: int) -> None:
        self._new_worker, self._places, self._limit = new_worker, iter(places), threads
        self._room = 2 * threads + 2  # bounds memory when results are taken slowly
        self._lanes: SimpleQueue[_Lane | BaseException | None] = SimpleQueue()
        self._threads = Threads(threads)
        self._on_pipes: set[threading.Thread] = set()
        self._process = os.getpid()
        self._bell: SimpleQueue[None] = SimpleQueue()  # Idle workers wait here for a change.
        # Only the thread that takes the results changes these.
        self._head: _Lane | None = None  # whose results are being taken
        self._taken = self._closed_lanes = 0
        self._is_stopped = False
        self._choosing = threading.Lock()  # Only workers take it, and it guards all that follows.
        self._streams: list[_Lane] = []  # that have not ended, in order
        self._claimed = self._opened_lanes = self._waiting = 0
        self._is_planned = False

    def start(self) -> bool:
        _pools.add(self)
        return self._threads.add(self._work)

    def results(self) -> Generator[Any, None, None]:
        while (lane := self._lanes.get()) is not None:
            if isinstance(lane, BaseException):
                raise lane
            if lane.is_stream:
                self._head = lane
                self._ring()
            while (outcome := lane.outcomes.get()) is not None:
                results = outcome.get()
                if isinstance(results, BaseException):
                    raise results
                yield from results if isinstance(results, list) else results()
                if isinstance(results, list):
                    lane.taken, self._taken = lane.taken + 1, self._taken + 1
                self._closed_lanes += not lane.is_stream
                self._ring()
            if lane.spool:
                lane.spool.close()
            if lane.is_stream:
                self._closed_lanes += 1
                self._ring()

    def stop(self, patience: float | None) -> None:
        if os.getpid() != self._process:
            return  # a forked child has none of the threads
        self._is_stopped = True
        self._ring()
        if self._threads.join(patience, but=self._on_pipes):
            _pools.discard(self)

    @property
    def _held(self) -> int:
        return self._claimed - self._taken

    def _ring(self) -> None:
        """Have one worker look again. If it finds a turn or the end, it rings for the next."""
        if self._bell.empty():
            self._bell.put(None)

    def _work(self) -> None:
        worker = None
        while turn := self._take_turn():
            lane, spool = turn
            outcome: _Outcome = SimpleQueue()
            lane.outcomes.put(outcome)
            try:
                blocks = self._read(lane)
                if blocks and not self._is_stopped:
                    worker = worker or self._new_worker()
                    blocks = list(map(worker, blocks))
                outcome.put(spool.put(blocks) if spool else blocks)
            except BaseException as error:
                outcome.put(error)
            blocks = []  # so that a waiting thread holds no block

    def _read(self, lane: _Lane) -> list[Any]:
        if not lane.is_stream:
            lane.outcomes.put(None)
            return list(lane.place)
        blocks = []
        try:
            if lane.is_live:
                self._on_pipes.add(threading.current_thread())
            blocks = list(islice(lane.place, 1))
            return blocks
        finally:
            self._on_pipes.discard(threading.current_thread())
            with self._choosing:
                lane.is_busy = False
                if not blocks:
                    self._streams.remove(lane)
                    lane.outcomes.put(None)
            self._ring()

    def _take_turn(self) -> tuple[_Lane, _Spool | None] | None:
        """Wait for a place to read a block from. With a spool, that block's result is to wait on disk."""
        has_waited = False
        while not self._is_stopped:
            with self._choosing:
                self._waiting -= has_waited
                if turn := self._choose():
                    self._call_another()
                    return turn
                if self._is_planned and not self._streams:
                    break
                self._waiting += 1
            self._bell.get()
            has_waited = True
        self._ring()
        return None

    def _call_another(self) -> None:
        if self._waiting:
            self._ring()
        else:
            self._threads.add(self._work)  # One at a time, so a short input starts few threads.

    def _choose(self) -> tuple[_Lane, _Spool | None] | None:
        head = self._head
        # Results wait on disk only while it is the reading of the first stream that holds the workers up.
        may_spool = head is not None and head.is_busy and head.held < self._room and not head.is_live
        for lane in self._streams:
            if not lane.is_busy and (turn := self._claim(lane, may_spool)):
                return turn
        if (
            not self._is_planned
            and self._opened_lanes - self._closed_lanes < self._room
            and len(self._streams) < self._limit
            and (self._held < self._room or may_spool)
            and not (self._streams and self._streams[-1].is_live)
            and (opened := self._open_lane())
        ):
            return self._claim(opened, may_spool)
        return None

    def _claim(self, lane: _Lane, may_spool: bool) -> tuple[_Lane, _Spool | None] | None:
        if lane.is_live and lane is not self._head:
            return None
        if not lane.is_stream or (lane.held if lane is self._head else self._held) < self._room:
            lane.claimed, self._claimed, lane.is_busy = lane.claimed + 1, self._claimed + 1, True
            return lane, None
        if not may_spool:
            return None
        lane.spool = lane.spool or _Spool(self._room)
        lane.is_busy = lane.spool.has_room
        return (lane, lane.spool) if lane.is_busy else None

    def _open_lane(self) -> _Lane | None:
        try:
            lane = _Lane(next(self._places))
        except BaseException as error:
            self._is_planned = True
            self._lanes.put(None if isinstance(error, StopIteration) else error)
            return None
        self._opened_lanes += 1
        self._streams += [lane] * lane.is_stream
        self._lanes.put(lane)
        return lane


def worker_count(jobs: int | None) -> int:
    """Return `jobs`, or else the usable CPUs; but no more than a limit on address space has room for."""
    if jobs is not None and not (isinstance(jobs, int) and jobs >= 1):
        raise UsageError(f"{flag('--jobs')} cannot be {quote(jobs)}; give 1 or more")
    count = jobs or usable_cpus()
    return count if count == 1 else max(min(count, _address_space_left() // _ADDRESS_SPACE_EACH), 1)


def usable_cpus(cgroups: str = _CGROUPS, membership: str = "/proc/self/cgroup") -> int:
    """A container sees all of its host's CPUs, so the quotas of its control group and those above it count too."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return count if count == 1 else min(count, _quota(cgroups, membership) or count)


def _quota(cgroups: str, membership: str) -> int | None:
    quotas = []
    for line in os.fsdecode(read_start(membership, 1 << 16)).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        names, parts = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",), group.split("/")
        for depth in range(1, len(parts) + 1):
            directory = os.path.join(cgroups, "cpu" if controllers else "", *parts[:depth])
            words = b" ".join(read_start(os.path.join(directory, name), 64) for name in names).split()
            if len(words) == 2 and all(map(bytes.isdigit, words)):  # no quota is spelled "max" or -1
                quotas.append(max(-(-int(words[0]) // int(words[1])), 1))
    return min(quotas, default=None)


def _address_space_left() -> int:
    with contextlib.suppress(ImportError):
        import resource

        limit = resource.getrlimit(resource.RLIMIT_AS)[0]
        if limit != resource.RLIM_INFINITY:
            pages = int((read_start("/proc/self/statm", 64).split() or [b"0"])[0])
            return limit - pages * resource.getpagesize() - _ADDRESS_SPACE_KEPT
    return 1 << 62
