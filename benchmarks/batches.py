"""Packed batches: the wait for the first, tokens a second, and peak memory, beside tokenizers in the same run."""

import json
import resource
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice

BATCH_SIZE, LENGTH = 8, 1024


def with_tokcli(tokenizer: str, corpus: str, shuffle: int) -> Iterator[int]:
    import tokcli

    for batch in tokcli.causal_batches(tokenizer, corpus, batch_size=BATCH_SIZE, length=LENGTH, shuffle=shuffle):
        yield int((batch["document_ids"] > 0).sum())


def with_tokenizers(tokenizer: str, corpus: str) -> Iterator[int]:
    """The usual hand-written loop, which makes the ids alone."""
    import numpy as np
    from tokenizers import Tokenizer

    encoder, held = Tokenizer.from_file(tokenizer), np.zeros(0, np.int64)
    with open(corpus, encoding="utf-8") as lines:
        while texts := [json.loads(line)["text"] for line in islice(lines, 256)]:
            rows = ([*row.ids, 0] for row in encoder.encode_batch_fast(texts))
            held = np.concatenate((held, np.fromiter(chain.from_iterable(rows), np.int64)))
            while len(held) >= BATCH_SIZE * LENGTH:
                held = held[BATCH_SIZE * LENGTH :]
                yield BATCH_SIZE * LENGTH
    yield len(held)


WAYS = {
    "tokcli": partial(with_tokcli, shuffle=0),
    "tokcli, shuffled": partial(with_tokcli, shuffle=10_000),
    "tokenizers": with_tokenizers,
}


def measure(name: str, tokenizer: str, corpus: str) -> None:
    start = time.perf_counter()
    sizes = WAYS[name](tokenizer, corpus)
    tokens, first = next(sizes), time.perf_counter() - start
    tokens += sum(sizes)
    rate, peak = tokens / (time.perf_counter() - start), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{name:16} first batch {first:.2f} s, {tokens:,} tokens, {rate / 1e6:.1f} million a second, {peak:.0f} MB")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        measure(*sys.argv[1:])
    else:
        import inputs
        from processes import GPT2

        for name in WAYS:  # each in a process of its own
            files = inputs.tokenizer(GPT2), inputs.corpus("english.jsonl")
            subprocess.run([sys.executable, __file__, name, *files], check=True)
