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
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

from tokcli.errors import TokcliError, UsageError, plural, quote, warn
from tokcli.execution import worker

try:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError:
    raise UsageError('--ray needs Ray; run pip install ".[ray]" in a clone of tokcli, on every node') from None

_CONNECT_SECONDS = 5
_JOIN_SECONDS = 30
_CHECK_SECONDS = 30
_POLL_SECONDS = 2
_RETRIES = 8
_FAN_IN = 8
_MAX_WARNINGS = 20

# The number of a task that has finished, and its result.
OnDone = Callable[[int, Any], None]


@contextlib.contextmanager
def connected(address: str, job: object, threads: int) -> Iterator["Cluster"]:
    """Each task gets `job` as its first argument, and `threads` CPUs."""
    _require_listener(address)
    with _stdout_on_stderr():
        _join(address)
        try:
            yield Cluster(job, threads)
        except ray.exceptions.RayError as error:
            raise TokcliError(
                f"Ray gave up on a task ({_first_line(error)}); see the cluster's logs, then run again"
            ) from None
        finally:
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
    """On a thread that can be abandoned, since Ray would keep trying for many minutes, deaf to Ctrl-C."""
    failures: list[Exception] = []

    def join() -> None:
        try:
            ray.init(address, logging_level=logging.CRITICAL, log_to_driver=False)
        except Exception as error:  # Ray has no one kind for this
            failures.append(error)

    on_terminate = signal.getsignal(signal.SIGTERM)
    thread = threading.Thread(target=join, daemon=True)
    # Ray has workers look for modules in the working directory first. In a clone they would find tokcli's sources.
    with contextlib.chdir(os.sep):
        thread.start()
        thread.join(_JOIN_SECONDS)
    signal.signal(signal.SIGTERM, on_terminate)  # Ray has set its own
    if failures:
        raise _unreachable(address, _first_line(failures[0]))
    if thread.is_alive():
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
        raise UsageError(f"--ray cannot be {quote(address)}; give the head's HOST:PORT, or auto on one of its nodes")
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
    def run(wanted: str, key: str, job: bytes, call: bytes, *tables: bytes) -> tuple[tuple[str, str, bytes], bytes]:
        import socket

        try:
            import tokcli
        except ImportError:
            return (socket.gethostname(), "no tokcli", b""), b""
        try:
            from tokcli.execution.worker import build, perform
        except ImportError:
            return (socket.gethostname(), f"an earlier tokcli {tokcli.__version__}", b""), b""
        outcome, table = perform(key, job, call, tables) if build() == wanted else (b"", b"")
        return (socket.gethostname(), f"tokcli {build()}", outcome), table

    return ray.remote(num_returns=2, max_retries=_RETRIES)(run)


class Cluster:
    def __init__(self, job: object, threads: int) -> None:
        self._threads = threads
        self._job = os.urandom(8).hex(), ray.put(pickle.dumps((os.getcwd(), job)))
        self._remote = _remote_function()
        self._said: set[str] = set()

    def check_nodes(self, check: Callable[..., None], *arguments: object) -> None:
        """Run it on every node that can take a task. One that is lost or slow meanwhile is left to the tasks."""
        nodes = self._nodes()
        if not nodes and any(node["Alive"] and node["Resources"].get("CPU") for node in ray.nodes()):
            raise UsageError(f"no node has {self._threads} CPUs for a task; lower --jobs")
        places = (NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes)
        waiting = [self._start(check, arguments, num_cpus=0, scheduling_strategy=place)[0] for place in places]
        while waiting:
            done, waiting = ray.wait(waiting, timeout=_CHECK_SECONDS)
            if not done:
                return
            with contextlib.suppress(ray.exceptions.RayError):
                self._result(done[0])

    def map(
        self, function: Callable[..., Any], calls: Sequence[tuple[Any, ...]], on_done: OnDone | None = None
    ) -> list[Any]:
        results: dict[int, Any] = {}
        for number, result, _ in self._run(deque((number, function, call, ()) for number, call in enumerate(calls))):
            results[number] = result
            if on_done:
                on_done(number, result)
        return [results[number] for number in range(len(calls))]

    def reduce(
        self, make: Callable[..., Any], combine: Callable[..., Any], calls: Sequence[tuple[Any, ...]], on_done: OnDone
    ) -> bytes:
        """Both functions give a result and a table. Tables are combined as a tree, and only the root comes here."""
        queue: deque[Any] = deque((number, make, call, ()) for number, call in enumerate(calls))
        by_level: defaultdict[int, list[Any]] = defaultdict(list)
        unfinished, table = len(calls), None
        for number, result, table in self._run(queue, has_table=True):
            unfinished -= 1
            if number >= 0:
                on_done(number, result)
            level = max(-number, 0)  # a task that combines has minus its level as its number
            by_level[level].append(table)
            if len(by_level[level]) < _FAN_IN and unfinished:
                continue
            held = by_level.pop(level) if unfinished else [ref for key in list(by_level) for ref in by_level.pop(key)]
            if len(held) > 1:
                queue.appendleft((-level - 1, combine, (), held))  # first, so that tables do not pile up
                unfinished += 1
        assert table is not None
        root: bytes = ray.get(table)
        return root

    def _run(self, queue: deque[Any], *, has_table: bool = False) -> Iterator[tuple[int, Any, Any]]:
        """Each task's number, result and table, as it finishes. The queue may grow meanwhile."""
        running: dict[Any, tuple[int, Any]] = {}
        room = self._room()
        while queue or running:
            while queue and len(running) < room:
                number, function, arguments, tables = queue.popleft()
                report, table = self._start(function, arguments, tables, has_table, num_cpus=self._threads)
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
        """More tasks than can run, so that no worker waits and an autoscaler sees the need."""
        if not (nodes := self._nodes()):
            self._warn(f"no node of the cluster has {plural(self._threads, 'CPU')}; waiting for one to join")
        return 2 * sum(int(node["Resources"]["CPU"]) // self._threads for node in nodes) + _FAN_IN

    def _start(
        self,
        function: Callable[..., Any],
        arguments: object,
        tables: Sequence[Any] = (),
        has_table: bool = False,
        **options: Any,
    ) -> Any:
        call = pickle.dumps((function, arguments, has_table))
        return self._remote.options(**options).remote(worker.build(), *self._job, call, *tables)

    def _result(self, report: Any) -> Any:
        node, found, pickled = ray.get(report)
        if not pickled:
            raise TokcliError(
                f"the node {node} has {found}, and this is {worker.build()}; install the same on every node"
            )
        outcome: worker.Outcome = pickle.loads(pickled)
        for message in outcome.warnings:
            self._warn(message)
        if outcome.error:
            raise type(outcome.error)(f"on the node {node}: {outcome.error}")
        return outcome.value

    def _warn(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            if len(self._said) <= _MAX_WARNINGS + 1:
                warn(message if len(self._said) <= _MAX_WARNINGS else "the workers have more warnings than are shown")
