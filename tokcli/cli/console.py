"""What the commands print on stderr: progress, summaries, warnings and errors."""

import contextlib
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

from tokcli.core.errors import without_credentials
from tokcli.core.progress import Progress, no_progress

_CONTROLS = "[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
_BYTE_STAGES = ("counting", "encoding", "decoding", "joining", "sampling", "mixing", "writing")
_QUIET_START = 0.3  # seconds; a job that ends sooner shows no bar, and does not import tqdm

_started = time.monotonic()
_bar: Any = None


def say(line: str) -> None:
    """Paths and tokens may hold control characters, which a terminal would obey."""
    line = re.sub(_CONTROLS, lambda match: ascii(match[0])[1:-1], without_credentials(line))
    if _bar is not None:
        _bar.clear()
    with contextlib.suppress(OSError):
        print(line, file=sys.stderr, flush=True)


def say_all(lines: Iterable[str]) -> None:
    for line in lines:
        say(line)


def seconds() -> str:
    return f"{time.monotonic() - _started:.2f} s"


@contextlib.contextmanager
def progress_bars(*, wanted: bool) -> Iterator[Progress]:
    if not (wanted and os.isatty(2)):
        yield no_progress
        return

    def show(stage: str, done: int, total: int | None) -> None:
        global _bar
        if _bar is None and time.monotonic() - _started < _QUIET_START:
            return
        if _bar is None or _bar.desc != stage:
            from tqdm import tqdm

            _close_bar()
            unit = "B" if stage in _BYTE_STAGES else ""
            _bar = tqdm(desc=stage, total=total, initial=done, unit=unit, unit_scale=True, leave=False)
        _bar.update(done - _bar.n)

    try:
        yield show
    finally:
        _close_bar()


def _close_bar() -> None:
    global _bar
    if _bar is not None:
        _bar.close()
        _bar = None
