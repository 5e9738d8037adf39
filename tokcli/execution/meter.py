"""Following a job's way through its input."""

from tokcli.core.errors import stop_if_strict
from tokcli.core.progress import Progress, announce
from tokcli.engine.kernels import backend

_LARGE_INPUT = 4 << 20


class Meter:
    """Reports progress, ends a strict run at its first warning, and says once if a large input meets no kernels."""

    def __init__(self, progress: Progress, stage: str, total: int | None = None) -> None:
        self._progress, self._stage = progress, stage
        self.done, self.total = 0, total
        self._may_be_slow = not backend.is_native()

    def advance(self, size: int) -> None:
        self.done += size
        if self._may_be_slow:
            self._may_be_slow = not warn_if_slow(self.total or self.done)
        stop_if_strict()
        self._progress(self._stage, self.done, self.total)


def warn_if_slow(size: int, place: str = "here") -> bool:
    is_slow = size >= _LARGE_INPUT and not backend.is_native() and not backend.is_forced()
    if is_slow:
        announce(f"there are no compiled kernels {place}, which is very slow; {backend.HOW_TO_GET_NATIVE}")
    return is_slow
