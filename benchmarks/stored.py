"""Batches from a stored dataset beside litdata, and the contamination scan beside decoding. All on one core.

python benchmarks/stored.py batches [--tokens 1e9] [--peer PYTHON]    # PYTHON has litdata installed
python benchmarks/stored.py contamination [--bytes 1e9] [--records 10000]
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

BATCH_SIZE, LENGTH, SECONDS = 8, 1024, 8


def ours(directory: str, tokenizer: str, shuffle: bool) -> tuple[Any, Callable[[int], Any], Callable[[int], Any]]:
    import tokcli

    batches = tokcli.causal_batches(tokenizer, directory, batch_size=BATCH_SIZE, length=LENGTH, shuffle=shuffle)

    def resumed(step: int) -> Any:
        state = batches.state_dict()
        position = {"worker": 0, "file": 0, "unit": 0, "number": step * BATCH_SIZE, "taken": 0}
        batches.load_state_dict(state | {"step": step, "positions": [position]})
        return next(iter(batches))

    return batches, batches.__getitem__, resumed


def litdata(directory: str, tokenizer: str, shuffle: bool) -> tuple[Any, Callable[[int], Any], Callable[[int], Any]]:
    """It gives the ids alone, with no labels or positions, and checks no checksum."""
    from litdata import StreamingDataLoader, StreamingDataset, TokensLoader

    rows = StreamingDataset(directory, item_loader=TokensLoader(block_size=LENGTH), shuffle=shuffle)
    loader = StreamingDataLoader(rows, batch_size=BATCH_SIZE)

    def resumed(step: int) -> Any:
        state = loader.state_dict()
        state["num_samples_yielded"] = state["dataset"]["num_samples_yielded"] = step * BATCH_SIZE
        loader.load_state_dict(state)
        return next(iter(loader))

    return loader, lambda step: rows[step * BATCH_SIZE : (step + 1) * BATCH_SIZE], resumed


def timed(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def measure(name: str, directory: str, tokenizer: str, order: str) -> None:
    """The time to the first batch includes the imports, and the loading of the tokenizer."""
    (batches, at, resumed), opening = timed(globals()[name], directory, tokenizer, order == "shuffled")
    first = opening + timed(next, loop := iter(batches))[1]
    start, steps = time.perf_counter(), 0
    while time.perf_counter() - start < SECONDS and (count := sum(1 for _ in islice(loop, 100))):
        steps += count
    rate, late = steps * BATCH_SIZE * LENGTH / (time.perf_counter() - start), len(batches) * 9 // 10
    next(iter(batches))
    figures = (
        f"first batch {first:.2f} s, resuming {timed(resumed, late)[1]:.3f} s, step n {timed(at, late // 2)[1]:.3f} s"
    )
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
    print(f"{name:8}{order:11}{figures}, {rate / 1e6:.1f} million tokens a second, {peak:.0f} MB", flush=True)


def write_for_litdata(source: str, directory: str) -> None:
    import numpy as np
    from litdata import TokensLoader
    from litdata.streaming import Cache

    cache, number = Cache(directory, chunk_bytes="64MB", item_loader=TokensLoader()), 0
    for path in sorted(Path(source).glob("*.bin")):
        ids = np.fromfile(path, "<u2")
        for at in range(0, len(ids), 1 << 20):
            cache[number], number = ids[at : at + (1 << 20)], number + 1
    cache.done()
    cache.merge()


def compare_batches(given: argparse.Namespace, scratch: Path, corpus: Path, tokenizer: str) -> None:
    import tokcli

    copies = int(given.tokens / tokcli.encode_files(corpus, tokenizer, count=True).tokens) + 1
    layout = {"shard_tokens": 10**8, "no_sync": True, "allow_lossy": True}
    summary = tokcli.encode_files([corpus] * copies, tokenizer, format="bin", output=f"{scratch}/ours/", **layout)
    print(f"{summary.tokens:,} tokens in {summary.shards} shards", flush=True)
    ways = {"ours": sys.executable} | ({"litdata": given.peer} if given.peer else {})
    if given.peer:
        subprocess.run([given.peer, __file__, "write", scratch / "ours", scratch / "litdata"], check=True)
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    for order in ("sequential", "shuffled"):
        for name, python in ways.items():
            subprocess.run([python, __file__, "measure", name, scratch / name, tokenizer, order], check=True)


def compare_scan(given: argparse.Namespace, scratch: Path, corpus: Path, tokenizer: str) -> None:
    """One record in a hundred is taken from the corpus. The others have its phrases, in another order."""
    from processes import TOKCLI

    import tokcli

    rng, copies = random.Random(0), max(round(given.bytes / corpus.stat().st_size), 1)
    summary = tokcli.encode_files(
        [corpus] * copies, tokenizer, output=scratch / "a.bin", no_sync=True, allow_lossy=True
    )
    with corpus.open(encoding="utf-8") as lines:
        words = [word for line in islice(lines, 20_000) for word in json.loads(line)["text"].split()]

    def phrases(count: int, size: int) -> str:
        return " ".join(" ".join(words[(at := rng.randrange(len(words))) : at + size]) for _ in range(count))

    records = ({"question": phrases(15, 4) if number % 100 else phrases(1, 60)} for number in range(given.records))
    (scratch / "bench.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])

    def run(*arguments: Any) -> bytes:
        return subprocess.run([TOKCLI, *arguments, "-t", tokenizer, "-q"], check=True, stdout=subprocess.PIPE).stdout

    decoding = timed(run, "decode", scratch / "a.bin", "--no-sync", "-o", scratch / "a.txt")[1]
    report, scanning = timed(run, "inspect", scratch / "a.bin", "--contamination", scratch / "bench.jsonl", "--json")
    found = len(json.loads(report)["datasets"][0]["contamination"]["found"])
    print(
        f"{(summary.bytes or 0) / 1e9:.2f} GB of text: decoding {decoding:.2f} s; the scan {scanning:.2f} s,", end=" "
    )
    print(f"which is {scanning / decoding:.2f} times that, and finds {found:,} of {given.records:,} records")


def main() -> None:
    import inputs
    from processes import GPT2

    parser = argparse.ArgumentParser()
    parser.add_argument("what", choices=("batches", "contamination"))
    parser.add_argument("--tokens", type=float, default=1e9)
    parser.add_argument("--bytes", type=float, default=1e9)
    parser.add_argument("--records", type=int, default=10_000)
    parser.add_argument("--peer")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        compare = compare_batches if given.what == "batches" else compare_scan
        compare(given, Path(scratch), Path(inputs.corpus("english.jsonl")), str(inputs.tokenizer(GPT2)))


if __name__ == "__main__":
    steps: dict[str, Callable[..., None]] = {"measure": measure, "write": write_for_litdata}
    steps[sys.argv[1]](*sys.argv[2:]) if sys.argv[1:] and sys.argv[1] in steps else main()
