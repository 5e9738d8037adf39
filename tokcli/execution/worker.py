"""What another process does with a task, and how its warnings and errors come back. It knows nothing of Ray."""

import os
import pickle
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, NoReturn

from tokcli.errors import Remarks, TokcliError, allowing_lossy, logging_warnings, note, warn
from tokcli.keywords import spelling_options
from tokcli.storage.notices import announce, announcing_to

_MAX_WARNINGS = 20

_workers: dict[str, Callable[[Any], Any]] = {}  # the latest only; its tables and its word cache serve many blocks


class Outcome(NamedTuple):
    """What comes back from another process: a value or an error, and the remarks."""

    value: Any
    remarks: Remarks
    notices: list[str]
    error: TokcliError | None = None


def capture(function: Callable[[], Any]) -> Outcome:
    notices: list[str] = []
    with spelling_options("flags"), logging_warnings(is_shown=False) as remarks, announcing_to(notices.append):
        try:
            return Outcome(function(), remarks, notices)
        except TokcliError as error:
            return Outcome(None, remarks, notices, error)


def perform(key: str, task: bytes, block: Any, allows_lossy: bool | None = None) -> Outcome:
    """Run a task's pickled `new_worker` on a block, or with no block only build its tables. `key` names the task."""

    def work() -> Any:
        if key not in _workers:
            _workers.clear()
            _workers[key] = pickle.loads(task)()
        return None if block is None else _workers[key](block)

    with allowing_lossy(allows_lossy):
        return capture(work)


def serve() -> NoReturn:
    """Take a task and then its blocks from stdin, and answer each on stdout, until the parent has gone."""
    with open(0, "rb") as requests, open(os.dup(1), "wb") as answers:
        os.dup2(2, 1)  # Whatever a library prints must not get among the answers.
        try:
            task, block, allows_lossy = pickle.load(requests), None, None
            while True:
                try:
                    answer = pickle.dumps(perform("", task, block, allows_lossy))
                except Exception as error:
                    answer = pickle.dumps(error)
                answers.write(answer)
                answers.flush()
                block, allows_lossy = pickle.load(requests)
        except (EOFError, OSError, pickle.UnpicklingError):
            os._exit(0)


class Relay:
    """Repeats in this process what workers had to say. Each of them gives the same warnings, which are shown once."""

    def __init__(self) -> None:
        self._said: set[str] = set()
        self._announced: set[str] = set()

    def value_of(self, outcome: Outcome, place: str = "") -> Any:
        for message in outcome.remarks.warnings:
            self.warn(message)
        for message in outcome.remarks.notes:
            note(message)
        for message in outcome.notices:
            self.announce(message)
        if outcome.error:
            raise type(outcome.error)(f"{place}{outcome.error}")
        return outcome.value

    def announce(self, message: str) -> None:
        if message not in self._announced:
            self._announced.add(message)
            announce(message)

    def warn(self, message: str) -> None:
        if message not in self._said and len(self._said) <= _MAX_WARNINGS:
            self._said.add(message)
            warn(message if len(self._said) <= _MAX_WARNINGS else "the workers have more warnings than are shown")


@cache
def build() -> str:
    """Name this build of tokcli. Installs from different commits may have the same version, so the code is hashed."""
    import hashlib
    from pathlib import Path

    import tokcli

    digest = hashlib.sha256()
    for path in sorted(Path(tokcli.__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes().replace(b"\r", b""))
    return f"{tokcli.__version__} (build {digest.hexdigest()[:8]})"
