"""Timing a whole process."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

TOKCLI = Path(sys.executable).with_name("tokcli")
GPT2 = "openai-community/gpt2"


class Cost(NamedTuple):
    seconds: float
    megabytes: float  # at the peak, which is never below this process's own
    cpu_seconds: float


def cost_of(command: Sequence[object], stdin: Path | None = None, stdout: Path | None = None, **env: str) -> Cost:
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | env
    with open(stdin or os.devnull) as source, open(stdout or os.devnull, "w") as sink, tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdin=source, stdout=sink, stderr=log, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        if status:
            log.seek(0)
            sys.exit(f"{' '.join(map(str, command))} failed:\n{log.read()[-2000:].decode(errors='replace')}")
    return Cost(seconds, usage.ru_maxrss / 1024, usage.ru_utime + usage.ru_stime)


def best_seconds(command: Sequence[object], scratch: Path, runs: int = 3, **env: str) -> float:
    times = []
    for _ in range(runs):
        times.append(cost_of(command, **env).seconds)
        remove_outputs(scratch)
    return min(times)


def remove_outputs(scratch: Path) -> None:
    """Remove what a run has left as out*, since replacing a large file takes time of its own."""
    for path in scratch.glob("out*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
