"""Results that are far ahead of their turn wait in a temporary file, so that several streams can be read at once."""

import contextlib
import pickle
import threading
from collections.abc import Callable
from typing import Any

from tokcli.errors import OutputError
from tokcli.storage.files import free_temporary_space
from tokcli.storage.scratch import Scratch

_MOST_BYTES = 1 << 30
_LEAST_COST = 1 << 14  # that a result counts for, since some memory stands for each


class Spool:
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
