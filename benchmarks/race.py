"""tokcli against the fastest peers, as whole processes in one run. It fails if a result differs from all of theirs.

usage: race.py [--runs N] [WORD...]     only the jobs whose names hold a WORD

Qwen's, Mistral's and o200k's files are taken from $TOKCLI_TEST_DATA; without them, those jobs are left out.
A run of all the jobs draws the README's chart.
"""

import argparse
import hashlib
import json
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import chart
from inputs import HOME, corpus, tokenizer
from processes import GPT2, TOKCLI, Cost, cost_of

_HERE = Path(__file__).resolve().parent
TEST_DATA = Path(os.environ.get("TOKCLI_TEST_DATA", _HERE.parent.parent / "shared" / "data"))
_TRAINING = {
    "bpe": ["--preset", "gpt2", "--no-default-specials", "--min-frequency", "0", "--unit", "line"],
    "wordpiece": ["--model", "wordpiece"],
    "unigram": ["--model", "unigram"],
}
_HUB_NAMES = {"gpt2": GPT2, "bert": "google-bert/bert-base-uncased", "xlmr": "FacebookAI/xlm-roberta-base"}
_LOCAL_NAMES = {
    "qwen": "qwen2.5/tokenizer.json",
    "mistral": "mistral/tokenizer.json",
    "o200k": "tiktoken/o200k_base.tiktoken",
}
_COMPARED_MERGES = 31_000  # the peers' alphabets differ in size, and so the number of their merges


class Job(NamedTuple):
    kind: str
    tokenizer: str
    corpus: str
    peers: str
    is_cold: bool = False  # tokcli starts with an empty cache of tables.

    @property
    def name(self) -> str:
        action = f"{self.kind} {self.tokenizer}" if self.tokenizer else f"train {self.kind}"
        return f"{action}, {self.corpus}" + ", cold" * self.is_cold


JOBS = [
    Job("bpe", "", "english.txt", "gigabpe gigatoken"),
    Job("bpe", "", "cjk.txt", "gigabpe gigatoken"),
    Job("bpe", "", "code.txt", "gigabpe gigatoken"),
    Job("wordpiece", "", "english.txt", "tokenizers_0"),
    Job("unigram", "", "multilingual.txt", "sentencepiece"),
    Job("encode", "gpt2", "english.jsonl", "gigatoken tokenizers_1 tokie"),
    Job("encode", "gpt2", "code.txt", "gigatoken"),
    Job("encode", "qwen", "multilingual.txt", "gigatoken tokenizers_1"),
    Job("encode", "qwen", "cjk.txt", "gigatoken tokenizers_1"),
    Job("encode", "mistral", "english.jsonl", "gigatoken tokenizers_1 tokie"),
    Job("encode", "bert", "english.jsonl", "nanotoken tokenizers_1 tokie"),
    Job("encode", "xlmr", "english.jsonl", "tokie tokenizers_1"),
    Job("encode", "t5model", "english.jsonl", "sentencepiece"),
    *(Job("encode", "gpt2", name, "gigatoken") for name in ("english.parquet", "english.jsonl.zst", "files")),
    Job("pipe", "gpt2", "english.txt", "gigatoken tokenizers_1"),
    *(
        Job(
            "pipe",
            name,
            "one-line.txt",
            "tiktoken" if name == "o200k" else "gigatoken tokenizers_0 tokenizers_1",
            is_cold,
        )
        for name in ("gpt2", "qwen", "o200k")
        for is_cold in (False, True)
    ),
    Job("decode", "gpt2", "code.txt", "gigatoken"),
]


def tokenizer_path(name: str) -> Path:
    if name == "t5model":
        return tokenizer("google-t5/t5-small", "spiece.model")
    return tokenizer(_HUB_NAMES[name]) if name in _HUB_NAMES else TEST_DATA / _LOCAL_NAMES.get(name, "")


def ids_of(text: Path, model: Path) -> Path:
    ids = HOME / f"{text.stem}.gpt2.bin"
    if not ids.exists():
        cost_of([TOKCLI, "encode", text, "-t", model, "-o", ids])
    return ids


def run_tokcli(job: Job, model: Path, source: Path, output: Path) -> Cost:
    if job.kind in _TRAINING:
        return cost_of([TOKCLI, "train", source, *_TRAINING[job.kind], "-o", output])
    if job.kind == "pipe":
        cache = {"TOKCLI_CACHE_DIR": str(output.parent)} if job.is_cold else {}
        return cost_of([TOKCLI, "encode", "-t", model], source, output, **cache)
    as_the_peers = ["--no-add-special", "--allow-special", "all"] if job.kind == "encode" else []
    return cost_of([TOKCLI, job.kind, source, "-t", model, "-o", output, *as_the_peers])


def digest(job: Job, output: Path) -> str | None:
    """None where there is nothing to compare."""
    if not output.exists() or job.kind in ("wordpiece", "unigram"):
        return None
    if job.kind == "bpe":
        merges = json.loads(output.read_bytes())["model"]["merges"][:_COMPARED_MERGES]
        lines = [merge if isinstance(merge, str) else " ".join(merge) for merge in merges]
        return hashlib.sha256("\n".join(lines).encode()).hexdigest()
    with output.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def race(job: Job, runs: int) -> tuple[dict[str, Cost], dict[str, str | None]]:
    # What takes memory is done by another process, since a child's peak starts from its parent's size.
    with multiprocessing.Pool(1) as aside:
        model, source = aside.apply(tokenizer_path, [job.tokenizer]), corpus(job.corpus)
        source = ids_of(source, model) if job.kind == "decode" else source
        dtype = "uint32" if job.tokenizer in ("qwen", "xlmr") else "uint16"
        best: dict[str, Cost] = {}
        digests = {}
        for entrant in [*job.peers.split(), "tokcli"] * (
            1 if job.kind in _TRAINING else runs + 2 * (job.corpus == "one-line.txt")
        ):
            with tempfile.TemporaryDirectory() as scratch:
                output = Path(
                    scratch, "out.bin" if job.kind == "encode" else "out.json" if job.kind in _TRAINING else "out.txt"
                )
                if entrant == "tokcli":
                    cost = run_tokcli(job, model, source, output)
                else:
                    cost = cost_of(
                        [sys.executable, _HERE / "peers.py", f"{job.kind}_{entrant}", model, source, output, dtype],
                        TIKTOKEN_CACHE_DIR="",
                    )
                best[entrant] = min(cost, best.get(entrant, cost))
                digests[entrant] = aside.apply(digest, [job, output])
    return best, digests


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    differing, ratios = [], {}
    print("| Job | Fastest peer | tokcli | Ratio | Leanest peer | tokcli's memory |\n|---|---|---|---|---|---|")
    for job in (job for job in JOBS if any(word in job.name for word in arguments.words or [""])):
        if job.tokenizer in _LOCAL_NAMES and not tokenizer_path(job.tokenizer).exists():
            print(f"| {job.name} | left out: there is no {tokenizer_path(job.tokenizer)} |")
            continue
        costs, digests = race(job, arguments.runs)
        ours, result = costs.pop("tokcli"), digests.pop("tokcli")
        differing += [job.name] if result and result not in digests.values() else []
        fastest, leanest = min(costs, key=costs.__getitem__), min(cost.megabytes for cost in costs.values())
        seconds = costs[fastest].seconds
        ratios[job.name] = seconds / ours.seconds
        print(
            f"| {job.name} | {fastest}, {seconds:.2f} s | {ours.seconds:.2f} s | {seconds / ours.seconds:.1f} "
            f"| {leanest:.0f} MB | {ours.megabytes:.0f} MB |",
            flush=True,
        )
    if len(ratios) == len(JOBS) and not differing:
        chart.draw(ratios)
    sys.exit(f"tokcli's result is no peer's in {', '.join(differing)}" if differing else 0)


if __name__ == "__main__":
    main()
