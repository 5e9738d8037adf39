"""Peak memory as the input grows tenfold, and awkward input under a limit on address space."""

import gzip
import multiprocessing
import os
import random
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

from inputs import corpus, tokenizer
from processes import GPT2, TOKCLI, cost_of
from race import tokenizer_path

_UNDER_1_GB = ["sh", "-c", 'ulimit -v 1000000 && exec "$@"', "sh"]
_AWKWARD: dict[str, Callable[[], bytes]] = {
    "200 MB on one line": lambda: (corpus("english.txt").read_bytes()[: 10**8] * 2).replace(b"\n", b" "),
    "10 MB of one letter": lambda: b"a" * 10**7,
    "10 MB of spaces": lambda: b" " * 10**7,
    "10 MB of random `ACGT`": lambda: bytes(random.Random(0).choices(b"ACGT", k=10**7)),
}


def write_start(name: str, size: int, path: Path) -> None:
    with corpus(name).open("rb") as source, path.open("wb") as stream:
        stream.write(source.read(size))
        stream.write(source.readline())
    if path.suffix == ".gz":
        plain = path.replace(path.with_suffix(""))
        with plain.open("rb") as source, gzip.open(path, "wb", compresslevel=1) as packed:
            shutil.copyfileobj(source, packed)
        plain.unlink()


def read_slowly(pipe: Path) -> None:
    with pipe.open("rb") as stream:
        while stream.read(1 << 20):
            time.sleep(0.02)


def peak(name: str, suffix: str, size: int, slow_reader: bool) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        source, output = Path(scratch, f"in{suffix}"), Path(scratch, "out")
        with multiprocessing.Pool(1) as aside:  # a child's peak starts from its parent's size
            aside.apply(write_start, [name, size, source])
        if slow_reader:
            os.mkfifo(output)
            threading.Thread(target=read_slowly, args=[output], daemon=True).start()
        return cost_of([TOKCLI, "encode", source, "-t", tokenizer(GPT2), "--format", "bin"], stdout=output).megabytes


def memory() -> None:
    print("| Input | 100 MB | 1 GB |\n|---|---|---|")
    for label, name, suffix, slow_reader in (
        ("Text", "code.txt", ".txt", False),
        ("JSON Lines", "code.jsonl", ".jsonl", False),
        ("gzip", "code.txt", ".txt.gz", False),
        ("Text, with a slow reader on stdout", "code.txt", ".txt", True),
    ):
        peaks = " | ".join(f"{peak(name, suffix, size, slow_reader):.0f} MB" for size in (10**8, 10**9))
        print(f"| {label} | {peaks} |", flush=True)


def awkward(scratch: Path) -> None:
    source = scratch / "in.txt"
    jobs: dict[str, list[object]] = {
        name: ["encode", source, "-t", tokenizer_path(name), "--count"]
        for name in ("gpt2", "mistral", "bert", "xlmr")
        if tokenizer_path(name).exists()
    }
    jobs["Train BPE"] = ["train", source, "-o", scratch / "out.json"]
    print(f"\n| Seconds | {' | '.join(jobs)} |\n{'|---' * (len(jobs) + 1)}|")
    for label, content in _AWKWARD.items():
        source.write_bytes(content())
        times = " | ".join(f"{cost_of([*_UNDER_1_GB, TOKCLI, *job]).seconds:.1f}" for job in jobs.values())
        print(f"| {label} | {times} |", flush=True)


if __name__ == "__main__":
    memory()
    with tempfile.TemporaryDirectory() as directory:
        awkward(Path(directory))
