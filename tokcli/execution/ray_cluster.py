"""The only module that imports Ray, which schedules the tasks and runs them again when a node is lost."""

import contextlib
import logging
import os
import pickle
import signal
import socket
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

from tokcli.core.background import Threads
from tokcli.core.errors import TokcliError, UsageError, allows_lossy, flag, plural, quote
from tokcli.corpus.blocks import Place, blocks_in
from tokcli.execution.processes import Relay, build
from tokcli.execution.task import Task
from tokcli.execution.threads import Result

try:
    # Under `uv run`, Ray would upload the working directory, which is the root while tokcli joins a cluster.
    os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError:
    raise UsageError(
        f'{flag("--ray")} needs Ray; run pip install ".[ray]" in a clone of tokcli, on every node'
    ) from None

_CONNECT_SECONDS = 5
_JOIN_SECONDS = 30
_CHECK_SECONDS = 30
_POLL_SECONDS = 2
_RETRIES = 8
_FAN_IN = 8


@contextlib.contextmanager
def connected(address: str, threads: int) -> Iterator["RayExecutor"]:
    """Join a cluster, on which each block gets `threads` CPUs."""
    is_callers = ray.is_initialized()  # a program that uses Ray itself keeps its connection
    _require_listener(address)
    with _stdout_on_stderr():
        if not is_callers:
            _join(address)
        try:
            yield RayExecutor(threads)
        except ray.exceptions.RayError as error:
            raise TokcliError(
                f"Ray gave up on a task ({_first_line(error)}); see the cluster's logs, then run again"
            ) from None
        finally:
            if not is_callers:
                ray.shutdown()


@contextlib.contextmanager
def _stdout_on_stderr() -> Iterator[None]:
    """Ray prints notices, such as of a lost node, where the result may be going."""
    if sys.stdout is None:
        yield
        return
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)


def _join(address: str) -> None:
    """Connect on a thread that can be abandoned, since Ray would keep trying for minutes, deaf to Ctrl-C."""
    failures: list[Exception] = []

    def join() -> None:
        try:
            ray.init(address, logging_level=logging.CRITICAL, log_to_driver=False)
        except Exception as error:  # Ray has no one kind for this
            failures.append(error)

    ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False  # the caller may have imported Ray already
    on_terminate = signal.getsignal(signal.SIGTERM)
    # Ray has workers look for modules in the working directory first. In a clone they would find tokcli's sources.
    with contextlib.chdir(os.sep):
        has_joined = (threads := Threads()).add(join) and threads.join(_JOIN_SECONDS)
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_terminate)  # Ray has set its own
    if failures:
        raise _unreachable(address, _first_line(failures[0]))
    if not has_joined:
        raise _unreachable(address, f"no answer in {_JOIN_SECONDS} s (the port is the head's, not its dashboard's)")


def _require_listener(address: str) -> None:
    """The commonest mistake is found at once."""
    if address == "auto":
        return
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise UsageError(
            f"{flag('--ray')} cannot be {quote(address)}; give the head's HOST:PORT, or auto on one of its nodes"
        )
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise _unreachable(address, getattr(error, "strerror", None) or str(error)) from None


def _unreachable(address: str, reason: str) -> TokcliError:
    return TokcliError(f"cannot reach a Ray cluster at {address}: {reason}; check the address with ray status")


def _first_line(error: Exception) -> str:
    cause = getattr(error, "cause", None)
    return (repr(cause) if cause else str(error).strip() or type(error).__name__).splitlines()[0][:200].rstrip(".")


def _remote_function() -> Any:
    # A nested function travels as code, so it runs even where tokcli is absent or different.
    def run(wanted: str, key: str, task: bytes, call: bytes, *tables: bytes) -> tuple[tuple[str, str, bytes], bytes]:
        import contextlib
        import os
        import pickle
        import socket

        try:
            import tokcli
        except ImportError:
            return (socket.gethostname(), "no tokcli", b""), b""
        try:
            from tokcli.execution.processes import build, perform
        except ImportError:
            return (socket.gethostname(), f"an earlier tokcli {tokcli.__version__}", b""), b""
        if build() != wanted:
            return (socket.gethostname(), f"tokcli {build()}", b""), b""
        directory, block, has_table, is_lossy = pickle.loads(call)
        with contextlib.suppress(OSError):  # absolute paths work without it, and the others get their own error
            os.chdir(directory)
        outcome, table = perform(key, task, tables or block, is_lossy), b""
        if has_table and outcome.value:  # it then need not pass through the driver
            outcome, table = outcome._replace(value=outcome.value[0]), outcome.value[1]
        return (socket.gethostname(), "", pickle.dumps(outcome)), table

    return ray.remote(num_returns=2, max_retries=_RETRIES)(run)


class RayExecutor:
    """Runs a task's blocks on the nodes of a Ray cluster."""

    def __init__(self, threads: int) -> None:
        self._threads, self._remote, self._relay = threads, _remote_function(), Relay()

    def check_nodes(self, task: Task[None], block: object) -> None:
        """Run a task on every node that can take one. A node that is lost or slow meanwhile is passed over."""
        nodes, sent = self._nodes(), _sent(task)
        if not nodes and any(node["Alive"] and node["Resources"].get("CPU") for node in ray.nodes()):
            raise UsageError(f"no node has {self._threads} CPUs for a task; lower {flag('--jobs')}")
        places = (NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes)
        waiting = [self._start(sent, block, num_cpus=0, scheduling_strategy=place)[0] for place in places]
        while waiting:
            done, waiting = ray.wait(waiting, timeout=_CHECK_SECONDS)
            if not done:
                return
            with contextlib.suppress(ray.exceptions.RayError):
                self._result(done[0])

    def map(self, task: Task[Result], places: Iterable[Place]) -> Generator[Result, None, None]:
        early: dict[int, Result] = {}
        due = 0
        for number, result, _ in self._run(task, deque((n, block, ()) for n, block in enumerate(blocks_in(places)))):
            early[number] = result
            while due in early:
                yield early.pop(due)
                due += 1

    def reduce(
        self, task: Task[tuple[Any, bytes]], blocks: Sequence[Any], on_done: Callable[[int, Any], None]
    ) -> bytes:
        """Run a task that gives a result and a table for a block, or for a tuple of tables, which it combines.

        The tables are combined as a tree, and only its root comes here. `on_done` gets each block's number and result.
        """
        queue: deque[Any] = deque((number, block, ()) for number, block in enumerate(blocks))
        by_level: defaultdict[int, list[Any]] = defaultdict(list)
        unfinished, table = len(blocks), None
        for number, result, table in self._run(task, queue, has_table=True):
            unfinished -= 1
            if number >= 0:
                on_done(number, result)
            level = max(-number, 0)  # a call that combines has minus its level as its number
            by_level[level].append(table)
            if len(by_level[level]) < _FAN_IN and unfinished:
                continue
            held = by_level.pop(level) if unfinished else [ref for key in list(by_level) for ref in by_level.pop(key)]
            if len(held) > 1:
                queue.appendleft((-level - 1, None, held))  # first, so that tables do not pile up
                unfinished += 1
        assert table is not None
        root: bytes = ray.get(table)
        return root

    def _run(self, task: Task[Any], queue: deque[Any], *, has_table: bool = False) -> Iterator[tuple[int, Any, Any]]:
        """Yield each call's number, result and table as it finishes. The queue may grow meanwhile."""
        running: dict[Any, tuple[int, Any]] = {}
        room, sent = self._room(), _sent(task)
        while queue or running:
            while queue and len(running) < room:
                number, block, tables = queue.popleft()
                report, table = self._start(sent, block, tables, has_table, num_cpus=self._threads)
                running[report] = number, table
            done, _ = ray.wait(list(running), timeout=_POLL_SECONDS)
            if done:
                number, table = running.pop(done[0])
                yield number, self._result(done[0]), table
            else:
                room = self._room()

    def _nodes(self) -> list[dict[str, Any]]:
        return [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU", 0) >= self._threads]

    def _room(self) -> int:
        """More calls are started than can run, so that no worker waits and an autoscaler sees the need."""
        if not (nodes := self._nodes()):
            self._relay.announce(f"no node of the cluster has {plural(self._threads, 'CPU')}; waiting for one to join")
        return 2 * sum(int(node["Resources"]["CPU"]) // self._threads for node in nodes) + _FAN_IN

    def _start(
        self, task: tuple[str, Any], block: object, tables: Sequence[Any] = (), has_table: bool = False, **options: Any
    ) -> Any:
        call = pickle.dumps((os.getcwd(), block, has_table, allows_lossy()))
        return self._remote.options(**options).remote(build(), *task, call, *tables)

    def _result(self, report: Any) -> Any:
        node, found, pickled = ray.get(report)
        if not pickled:
            raise TokcliError(f"the node {node} has {found}, and this is {build()}; install the same on every node")
        return self._relay.value_of(pickle.loads(pickled), f"on the node {node}: ")


def _sent(task: Task[Any]) -> tuple[str, Any]:
    """Put a task in Ray's object store, with a key under which each worker keeps its tables."""
    return os.urandom(8).hex(), ray.put(pickle.dumps(task.new_worker))
