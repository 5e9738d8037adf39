"""What a worker process does with a task. It knows nothing of Ray."""

import contextlib
import hashlib
import os
import pickle
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import tokcli
from tokcli.errors import TokcliError, TokcliWarning

_jobs: dict[str, Any] = {}  # the latest only; its tables and its word cache serve one task after another


class Outcome(NamedTuple):
    value: Any
    warnings: list[str]
    error: TokcliError | None = None


@cache
def build() -> str:
    """Installs from different commits may have the same version, so the code is hashed too."""
    digest = hashlib.sha256()
    for path in sorted(Path(tokcli.__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes().replace(b"\r", b""))
    return f"{tokcli.__version__} (build {digest.hexdigest()[:8]})"


def perform(key: str, job: bytes, call: bytes, tables: tuple[bytes, ...]) -> tuple[bytes, bytes]:
    """An `Outcome`, and the table if the function gives one, which then need not pass through the driver."""
    value, table, error = None, b"", None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TokcliWarning)
        try:
            function: Callable[..., Any]
            function, arguments, has_table = pickle.loads(call)
            value = function(_job(key, job), *arguments, *tables)
            if has_table:
                value, table = value
        except TokcliError as refusal:
            error = refusal
    said = [str(warning.message) for warning in caught if issubclass(warning.category, TokcliWarning)]
    return pickle.dumps(Outcome(value, said, error)), table


def _job(key: str, pickled: bytes) -> Any:
    if key not in _jobs:
        _jobs.clear()
        directory, job = pickle.loads(pickled)
        with contextlib.suppress(OSError):  # absolute paths work without it, and the others get their own error
            os.chdir(directory)
        _jobs[key] = job
    return _jobs[key]
