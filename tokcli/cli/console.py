"""What the commands print: data on stdout; progress, summaries, warnings and errors on stderr."""

import contextlib
import io
import os
import re
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

from tokcli.corpus.sources import Source, identity
from tokcli.errors import UsageError
from tokcli.progress import Progress, no_progress
from tokcli.storage.output import Write, atomic_output, reporting_failure, writer

_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_CONTROL_BYTES = re.compile(rb"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]|\r(?!\n)|\xc2[\x80-\x9f]")
_BYTE_STAGES = ("counting", "encoding", "decoding")
_QUIET_START = 0.3  # seconds; a job that ends sooner shows no bar, and does not import tqdm

_started = time.monotonic()
_bar: Any = None


def say(line: str) -> None:
    """Paths and tokens may hold control characters, which a terminal would obey."""
    line = _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], line)
    if _bar is not None:
        _bar.clear()
    with contextlib.suppress(OSError):
        print(line, file=sys.stderr, flush=True)


def seconds() -> str:
    return f"{time.monotonic() - _started:.2f} s"


def size(count: int) -> str:
    for unit, scale in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} B"


def is_stdout(path: str | None) -> bool:
    return path in (None, "-")


def refuse_to_overwrite(output: str | None, sources: Sequence[Source], other_inputs: Sequence[str] = ()) -> None:
    inputs = {source.identity for source in sources} | {_identity(path) for path in other_inputs}
    target = _identity(1 if output is None or is_stdout(output) else output)
    if target and target in inputs:
        raise UsageError(f"{output or 'stdout'} is an input too, and would be lost; write to another file")


def _identity(file: str | int) -> tuple[int, int] | None:
    try:
        return identity(os.stat(file))
    except OSError:
        return None


@contextlib.contextmanager
def output(path: str | None) -> Iterator[Write]:
    if path is not None and not is_stdout(path):
        with atomic_output(path) as write:
            yield write
        return
    with reporting_failure("<stdout>"):
        write = writer(io.FileIO(1, "wb", closefd=False), "<stdout>")
    yield (lambda data: write(_harmless(data))) if os.isatty(1) else write


def _harmless(data: bytes) -> bytes:
    return _CONTROL_BYTES.sub(lambda match: b"\\x%02x" % match[0][-1], data)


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
