"""Results that are far ahead of their turn wait in a temporary file, so that several streams can be read at once."""

import contextlib
import pickle
import threading
from collections.abc import Callable
from functools import partial
from typing import IO, Any

from tokcli.storage.files import free_temporary_space, temporary_file
from tokcli.storage.local import reporting_failure

_MOST_BYTES = 1 << 30
_LEAST_COST = 1 << 14  # that a result counts for, since some memory stands for each


class Spool:
    """A queue of results in a temporary file."""

    def __init__(self, spools: int) -> None:
        """`spools` is how many there may be. Together they take at most a quarter of the free space."""
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()
        self._end = self._left = 0
        with contextlib.suppress(OSError):  # without a temporary directory, streams are read in turn
            self._left = min(free_temporary_space() // (4 * spools), _MOST_BYTES)
            self._file = temporary_file()

    @property
    def has_room(self) -> bool:
        return self._file is not None and self._left > 0

    def put(self, results: list[Any]) -> Callable[[], list[Any]]:
        """Return the function that gives the results back."""
        assert self._file
        data = pickle.dumps(results, pickle.HIGHEST_PROTOCOL)
        with self._lock:
            try:
                self._file.seek(self._end)
                self._file.write(data)
                self._file.flush()
            except OSError:
                self._left = 0
                return lambda: results
            start, self._end = self._end, self._end + len(data)
            self._left -= max(len(data), _LEAST_COST)
        return partial(self._get, start)

    def close(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):
                self._file.close()

    __del__ = close

    def _get(self, start: int) -> list[Any]:
        assert self._file
        with self._lock, reporting_failure("a temporary file"):
            self._file.seek(start)
            results: list[Any] = pickle.load(self._file)
        return results
