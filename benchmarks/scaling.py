"""What a second thread gains, what share of a job no more threads could take, and what one core does in a second."""

import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

from inputs import corpus, tokenizer
from processes import GPT2, TOKCLI, best_seconds, cost_of
from race import ids_of, tokenizer_path

_PYTHON_SAMPLE = 2_000_000  # bytes


def timed_stages(arguments: list[object]) -> Counter[str]:
    """Seconds on one thread: in framing and in writing, which threads take turns at, and in the shared work."""
    from tokcli.cli.main import _run

    seconds: Counter[str] = Counter()

    def timed_map(new_worker: Callable[[], Callable[[Any], Any]], items: Iterable[Any], threads: int) -> Iterator[Any]:
        work, last = new_worker(), time.perf_counter()

        def note(stage: str) -> None:
            nonlocal last
            seconds[stage] -= last - (last := time.perf_counter())

        for item in items:
            note("framing")
            result = work(item)
            note("work")
            yield result
            note("writing")

    for name in ("encode", "decode", "counting"):
        vars(import_module(f"tokcli.engine.{name}"))["ordered_map"] = timed_map
    if _run([*map(str, arguments), "-q", "-j", "1"]):
        sys.exit(1)
    return seconds


def threads(scratch: Path) -> None:
    gpt2, text, records = tokenizer(GPT2), corpus("code.txt"), corpus("code.jsonl")
    # The fewest merges that can be asked for leave little but the counting.
    counting = ["--preset", "gpt2", "--vocab-size", "258", "-o", scratch / "out.json"]
    jobs: dict[str, list[object]] = {
        "Encode text to .bin": ["encode", text, "-t", gpt2, "-o", scratch / "out.bin"],
        "Encode JSON Lines to .bin": ["encode", records, "-t", gpt2, "--eos", "-o", scratch / "out.bin"],
        "Count the tokens of text": ["encode", text, "-t", gpt2, "--count", "-o", scratch / "out.txt"],
        "Count the words of text": ["train", text, *counting],
        "Count the words of JSON Lines": ["train", records, *counting],
        "Decode .bin": ["decode", ids_of(text, gpt2), "-t", gpt2, "-o", scratch / "out.txt"],
    }
    print("| 1 GB of code | One thread | Two | Gain | Framing | Writing | MB/s a core |\n|---|---|---|---|---|---|---|")
    for name, arguments in jobs.items():
        stages = timed_stages(arguments)
        one, two = (best_seconds([TOKCLI, *arguments, "-j", count], scratch) for count in (1, 2))
        shares = " | ".join(f"{stages[stage] / stages.total():.1%}" for stage in ("framing", "writing"))
        rate = text.stat().st_size / stages.total() / 1e6
        print(f"| {name} | {one:.2f} s | {two:.2f} s | {one / two:.2f} | {shares} | {rate:.0f} |", flush=True)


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


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        threads(Path(directory))
        cores(Path(directory))
