"""Documents to ids in a running process on one core, beside the peers. It fails if the ids differ.

usage: warm.py [--runs N] [WORD...]

Each entrant warms up on a tenth of the text, and is timed on the rest, which it has not seen. A job of
prompts is 400 documents, with one call and one list of ids for each, so the caches are nearly empty.
"""

import argparse
import hashlib
import importlib
import json
import os
import subprocess
import sys
import time
from functools import partial
from itertools import chain, islice
from typing import Any

from inputs import HOME, corpus
from processes import TOKCLI, cost_of
from race import tokenizer_path

JOBS = [
    *(("gpt2", name, "batches") for name in ("prose.jsonl", "english.jsonl", "code.jsonl")),
    *(("qwen", name, "batches") for name in ("prose.jsonl", "multilingual.txt", "cjk.txt")),
    *(("qwen", name, "prompts") for name in ("prose.jsonl", "cjk.txt")),
    ("mistral", "prose.jsonl", "batches"),
    ("superwords", "prose.jsonl", "batches"),
]
_SIZES = {"batches": (80_000, 1000), "prompts": (400, 1)}  # documents in all, and in one call
_PEERS = {"mistral": ["gigatoken", "tokenizers_1"], "superwords": ["tokenizers_1"]}  # The others cannot run these.
_ALL_PEERS = ["gigatoken", "tokenizers_1", "fastokens", "snaptokens"]


def entrant(name: str, path: str, kind: str) -> tuple[Any, Any]:
    """Return the quickest way to encode a batch, and the way to make one list of its result."""
    is_prompt = kind == "prompts"
    if name == "gigatoken":
        import awkward
        import gigatoken

        theirs = gigatoken.Tokenizer(path)
        if is_prompt:
            return lambda texts: theirs.encode(texts[0]).tolist(), list
        return theirs.encode_batch, lambda rows: awkward.flatten(rows).tolist()
    if name == "tokenizers_1":
        sys.path.insert(0, f"{sys.prefix}/tokenizers-1")
        import tokenizers

        theirs = tokenizers.Tokenizer.from_file(path).compile()
        if is_prompt:
            return lambda texts: theirs.encode(texts[0], add_special_tokens=False).ids, list
        return partial(theirs.encode_batch, add_special_tokens=False), lambda rows: [*chain(*(row.ids for row in rows))]
    if name in ("fastokens", "snaptokens"):
        import numpy as np

        theirs = importlib.import_module(name).Tokenizer.from_file(path)
        if is_prompt:
            return lambda texts: theirs.encode(texts[0]).ids, list
        return theirs.encode_batch_flat, lambda found: np.frombuffer(found[0], np.uint32).tolist()
    import tokcli

    ours = tokcli.load(path)
    if is_prompt:
        return lambda texts: ours.encode(texts[0], add_special_tokens=False), list
    return partial(ours.encode_batch_flat, add_special_tokens=False), lambda found: found[0].tolist()


def measure(name: str, path: str, source: str, kind: str) -> None:
    documents, batch_size = _SIZES[kind]
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    with open(source, encoding="utf-8", newline="\n") as stream:
        records, stretches = (
            (json.loads(line)["text"] for line in stream),
            iter(lambda: "".join(stream.readlines(4096)), ""),
        )
        texts = list(islice(records if source.endswith(".jsonl") else stretches, documents))
    batches = [texts[at : at + batch_size] for at in range(0, len(texts), batch_size)]
    (encode, flatten), warm_up = entrant(name, path, kind), len(batches) // 10 + 1
    for batch in batches[:warm_up]:
        encode(batch)
    started = time.perf_counter()
    for batch in batches[warm_up:]:
        last = encode(batch)
    seconds, size = time.perf_counter() - started, sum(len(text.encode()) for text in texts[warm_up * batch_size :])
    print(size / 1e6 / seconds, hashlib.sha256(repr(flatten(last)).encode()).hexdigest())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--runs", type=int, default=3)
    arguments, superwords = parser.parse_args(), HOME / "superwords.json"
    cost_of([TOKCLI, "train", corpus("prose.jsonl"), "--vocab-size", 64_000, "--superwords", 12_800, "-o", superwords])
    print("| Tokenizer and text | Fastest peer | tokcli | Ratio |\n|---|---|---|---|")
    for name, source, kind in JOBS:
        path, title = (
            superwords if name == "superwords" else tokenizer_path(name),
            f"{name}, {source.partition('.')[0]}" + ", prompts" * (kind == "prompts"),
        )
        if not (path.exists() and any(word in title for word in arguments.words or [""])):
            continue
        rates, digests = dict[str, float](), set()
        for one in [*_PEERS.get(name, _ALL_PEERS), "tokcli"] * arguments.runs:
            rate, digest = subprocess.check_output(
                [sys.executable, __file__, "--one", one, path, corpus(source), kind]
            ).split()
            rates[one] = max(float(rate), rates.get(one, 0))
            digests.add(digest)
        if len(digests) > 1:
            sys.exit(f"{title}: the ids differ")
        ours, fastest = rates.pop("tokcli"), max(rates, key=rates.__getitem__)
        print(
            f"| {title} | {fastest}, {rates[fastest]:.0f} MB/s | {ours:.0f} MB/s | {ours / rates[fastest]:.1f} |",
            flush=True,
        )


if __name__ == "__main__" and sys.argv[1:2] == ["--one"]:
    measure(*sys.argv[2:])
elif __name__ == "__main__":
    main()
