"""Short strings from Python, one at a time and by the thousand, beside tokenizers 1.x and tiktoken.

No string is encoded twice by one library, and every way ends with lists of ids.
"""

import sys
import time
from collections.abc import Callable
from typing import Any

from inputs import corpus, tokenizer
from processes import GPT2

import tokcli
from tokcli.engine.pipeline.pre_tokenizers import GPT2_PATTERN
from tokcli.engine.text.byte_alphabet import unspell

ROUNDS, STRINGS, BATCH = 5, 20_000, 1000
Rows = list[list[int]]


def ways() -> dict[str, tuple[Callable[[str], list[int]], Callable[[list[str]], Rows]]]:
    sys.path.insert(0, f"{sys.prefix}/tokenizers-1")
    import tiktoken
    import tokenizers

    ours, new = tokcli.load(tokenizer(GPT2)), tokenizers.Tokenizer.from_file(str(tokenizer(GPT2))).compile()
    ranks = {unspell(token): id_ for token, id_ in ours.vocab.items() if id_ != ours.eos_id}
    ranked = tiktoken.Encoding("gpt2", pat_str=GPT2_PATTERN, mergeable_ranks=ranks, special_tokens={})
    return {
        "tokcli": (ours.encode, ours.encode_batch),
        "tokenizers 1.x": (
            lambda text: new.encode(text).ids,
            lambda texts: [row.ids for row in new.encode_batch(texts)],
        ),
        # For short strings a loop beats tiktoken's own batch call, which uses a thread pool.
        "tiktoken": (ranked.encode_ordinary, lambda texts: list(map(ranked.encode_ordinary, texts))),
    }


def microseconds_each(function: Callable[[Any], Any], items: list[Any]) -> float:
    started = time.perf_counter()
    for item in items:
        function(item)
    return (time.perf_counter() - started) / len(items) * 1e6


def main() -> None:
    lines = [line for line in corpus("english.txt").read_text(encoding="utf-8").split("\n") if 30 < len(line) < 120]
    rounds = [lines[first : first + STRINGS] for first in range(0, 2 * ROUNDS * STRINGS, STRINGS)]
    print("| Library | `encode`, one line | `encode_batch`, 1,000 lines |\n|---|---|---|")
    results = []
    for name, (encode, encode_batch) in ways().items():
        single = min(microseconds_each(encode, texts) for texts in rounds[:ROUNDS])
        batches = ([texts[at : at + BATCH] for at in range(0, STRINGS, BATCH)] for texts in rounds[ROUNDS:])
        batch = min(microseconds_each(encode_batch, texts) for texts in batches)
        print(f"| {name} | {single:.1f} µs | {batch / 1000:.2f} ms |")
        results.append(encode_batch(rounds[0]))
    sys.exit(0 if results.count(results[0]) == len(results) else "the ids differ")


if __name__ == "__main__":
    main()
