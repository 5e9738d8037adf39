"""What a second thread gains, what share of a job no more threads could take, and what one core does in a second."""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from inputs import HOME, corpus, tokenizer
from processes import GPT2, TOKCLI, best_seconds, cost_of, remove_outputs
from race import ids_of, tokenizer_path

_PYTHON_SAMPLE = 2_000_000  # bytes


def print_shares(arguments: list[str]) -> None:
    """Run a command in this process, and print the shares of its CPU time that only one thread at a time can take.

    The serial share is the ordered stage, which is the main thread from the first block to the end, with the pool's
    lock and the reading of the longest stream. A checksum is serial too, but runs beside the work, and is given apart.
    """
    from tokcli.cli.main import _run
    from tokcli.execution.threads import _Pool
    from tokcli.storage.checksums import Checksum

    locked, reading, hashing, starts = [], Counter(), Counter(), []

    def watch(owner: type, name: str, note: Callable[..., object]) -> None:
        method = getattr(owner, name)

        def timed(*values: Any) -> Any:
            started = time.thread_time()
            try:
                return method(*values)
            finally:
                note(time.thread_time() - started, *values)

        setattr(owner, name, timed)

    watch(_Pool, "start", lambda seconds, pool: starts.append((time.thread_time(), time.process_time())))
    watch(_Pool, "_take_turn", lambda seconds, pool: locked.append(seconds))
    watch(_Pool, "_read", lambda seconds, pool, lane: reading.update({lane.outcomes: seconds * lane.is_stream}))
    watch(Checksum, "_hash_waiting", lambda seconds, checksum: hashing.update({checksum: seconds}))
    if _run([*arguments, "-q", "-j", "2"]):
        sys.exit(1)
    ordered, total = time.thread_time() - starts[0][0], time.process_time() - starts[0][1]
    serial = ordered + sum(locked) + max(reading.values())
    print(json.dumps([serial / total, max(hashing.values(), default=0) / total]))


def packed(name: str) -> Path:
    """Return the code as Parquet or under zstd."""
    import pyarrow
    import pyarrow.json
    import pyarrow.parquet

    path, records = HOME / name, corpus("code.jsonl")
    if not path.exists():
        unfinished = HOME / f"{name}.unfinished"
        if path.suffix == ".parquet":
            pyarrow.parquet.write_table(pyarrow.json.read_json(records), unfinished, 1000)
        else:
            with records.open("rb") as source, pyarrow.CompressedOutputStream(unfinished, "zstd") as stream:
                shutil.copyfileobj(source, stream)
        unfinished.replace(path)
    return path


def threads(scratch: Path) -> None:
    gpt2, text, records = tokenizer(GPT2), corpus("code.txt"), corpus("code.jsonl")
    # Syncing waits for the disk, which no thread can hurry.
    encoding, one_file = ["-t", gpt2, "--eos", "--no-sync"], ["-o", scratch / "out.bin"]
    shards = [*encoding, "--format", "bin", "--shard-tokens", 10**7, "-o", f"{scratch}/out/"]
    # The fewest merges that can be asked for leave little but the counting.
    counting = ["--preset", "gpt2", "--vocab-size", "258", "-o", scratch / "out.json"]
    jobs: dict[str, list[object]] = {
        "Text to shards": ["encode", text, *shards],
        "JSON Lines to shards": ["encode", records, *shards],
        "Parquet to shards": ["encode", packed("code.parquet"), *shards],
        "Text to one `.bin`": ["encode", text, *encoding, *one_file],
        "The same, `--checksum sha256`": ["encode", text, *encoding, "--checksum", "sha256", *one_file],
        "One zstd stream to shards": ["encode", packed("code.jsonl.zst"), *shards],
        "Count words": ["train", text, *counting],
        "Decode a `.bin`": ["decode", ids_of(text, gpt2), "-t", gpt2, "--no-sync", "-o", scratch / "out.txt"],
    }
    print("\n| 1 GB of code | One thread | Two | Gain | Serial share | Longest checksum |\n|---|---|---|---|---|---|")
    for name, arguments in jobs.items():
        serial, checksum = json.loads(subprocess.check_output([sys.executable, __file__, *map(str, arguments)]))
        remove_outputs(scratch)
        times = [[best_seconds([TOKCLI, *arguments, "-j", count], scratch, 1) for count in (1, 2)] for _ in range(2)]
        one, two = map(min, zip(*times, strict=True))
        print(f"| {name} | {one:.2f} s | {two:.2f} s | {one / two:.2f} | {serial:.1%} | {checksum:.1%} |", flush=True)


def many_threads() -> None:
    """Threads share the word cache, so more of them should take no more CPU time."""
    print("| CPU time and memory | -j 2 | -j 32 |\n|---|---|---|")
    for name, text in (("gpt2", "code.txt"), ("qwen", "multilingual.txt")):
        if (model := tokenizer_path(name)).exists():
            command = [TOKCLI, "encode", corpus(text), "-t", model, "--count", "-j"]
            runs = zip(*([cost_of([*command, count]) for count in (2, 32)] for _ in range(3)), strict=True)
            costs = (min(some, key=lambda cost: cost.cpu_seconds) for some in runs)
            print(f"| {name}, {text} |", *(f"{cost.cpu_seconds:.2f} s, {cost.megabytes:.0f} MB |" for cost in costs))


def cores(scratch: Path) -> None:
    """The time for the first bytes is taken off, and with it start-up."""
    models = {name: tokenizer_path(name) for name in ("gpt2", "qwen", "mistral", "bert", "xlmr")}
    for name, flags in {"trained, default": [], "trained, --preset gpt2": ["--preset", "gpt2"]}.items():
        models[name] = scratch / f"trained{len(flags)}.json"
        cost_of([TOKCLI, "train", corpus("english.txt"), *flags, "-o", models[name]])
    names = ("english.txt", "multilingual.txt", "cjk.txt", "code.txt")
    sample = scratch / "sample.txt"
    with corpus("english.txt").open(encoding="utf-8") as stream:
        sample.write_text(stream.read(_PYTHON_SAMPLE), encoding="utf-8")

    def rate(model: Path, text: Path, runs: int, **env: str) -> float:
        whole, start = (
            best_seconds([TOKCLI, "encode", path, "-t", model, "--count", "-j", 1], scratch, runs, **env)
            for path in (text, corpus("one-line.txt"))
        )
        return text.stat().st_size / (whole - start) / 1e6

    print(f"\n| MB/s on one core | {' | '.join(Path(name).stem for name in names)} | Pure Python |\n{'|---' * 6}|")
    for name, model in models.items():
        if model.exists():
            rates = " | ".join(f"{rate(model, corpus(text), 2):.0f}" for text in names)
            print(f"| {name} | {rates} | {rate(model, sample, 1, TOKCLI_BACKEND='python'):.2f} |", flush=True)
    slow = best_seconds(
        [TOKCLI, "train", sample, "--vocab-size", 8000, "-o", scratch / "out.json"], scratch, 1, TOKCLI_BACKEND="python"
    )
    print(f"\nPure Python trains 8,000 tokens of BPE on 2 MB in {slow:.1f} s.")


if __name__ == "__main__" and len(sys.argv) > 1:
    print_shares(sys.argv[1:])
elif __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        many_threads()
        threads(Path(directory))
        cores(Path(directory))
