"""Offsets, padded batches, windows, decoding and chunks from Python, each beside the library that users have for it.

Each way gets the same documents, and no document twice. It fails if two results that should be equal are not.
"""

import json
import sys
import time
from collections.abc import Callable
from itertools import islice
from typing import Any

import semchunk
import tokenizers
import transformers
from inputs import corpus, tokenizer
from processes import GPT2
from semantic_text_splitter import TextSplitter

import tokcli

BERT, ROBERTA = "google-bert/bert-base-uncased", "FacebookAI/roberta-base"
ROUNDS, DOCUMENTS, BATCH, CHUNK = 3, 640, 64, 256
Way = Callable[[list[Any]], Any]


def offsets() -> tuple[Way, Way]:
    ours, theirs = tokcli.load(tokenizer(ROBERTA)), tokenizers.Tokenizer.from_file(str(tokenizer(ROBERTA)))
    return (
        lambda texts: [one.offsets for one in ours.encode_batch_detailed(texts)],
        lambda texts: [one.offsets for one in theirs.encode_batch(texts)],
    )


def with_stand_in(name: str, **options: Any) -> tuple[Way, Way]:
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    ours = tokcli.for_transformers(theirs)
    options |= {"truncation": True, "padding": True, "return_tensors": "np"}
    return (
        lambda texts: ours(texts, **options)["input_ids"].tobytes(),
        lambda texts: theirs(texts, **options)["input_ids"].tobytes(),
    )


def chunkers() -> tuple[Way, Way, Way]:
    ours, theirs = tokcli.load(tokenizer(GPT2)), tokenizers.Tokenizer.from_file(str(tokenizer(GPT2)))
    splitter, chunker = TextSplitter.from_huggingface_tokenizer(theirs, CHUNK), semchunk.chunkerify(theirs, CHUNK)
    return lambda texts: [ours.chunks(text, CHUNK) for text in texts], splitter.chunk_all, chunker


def compare(name: str, ours: Way, theirs: Way, items: list[Any], *, are_equal: bool = True) -> None:
    seconds: dict[Way, list[float]] = {ours: [], theirs: []}
    for first in range(0, len(items), DOCUMENTS):
        results = []
        for way, times in seconds.items():
            started = time.perf_counter()
            results.append([way(items[at : at + BATCH]) for at in range(first, first + DOCUMENTS, BATCH)])
            times.append(time.perf_counter() - started)
        if are_equal and results[0] != results[1]:
            sys.exit(f"{name}: the results differ")
    mine, other = map(min, seconds.values())
    print(f"| {name} | {other * 1e3:,.0f} ms | {mine * 1e3:,.0f} ms | {other / mine:.1f} |", flush=True)


def main() -> None:
    with corpus("english.jsonl").open() as stream:
        texts = [json.loads(line)["text"] for line in islice(stream, 0, 4 * ROUNDS * DOCUMENTS, 2)]
    texts, more = texts[::2], texts[1::2]
    print(f"| {DOCUMENTS} documents | Peer | tokcli | Ratio |\n|---|---|---|---|")
    compare("Offsets as lists, RoBERTa; tokenizers 0.23", *offsets(), texts)
    compare("Padded arrays, RoBERTa; transformers", *with_stand_in(ROBERTA, max_length=512), texts)
    windows = {"max_length": 128, "stride": 32, "return_overflowing_tokens": True, "return_offsets_mapping": True}
    compare("Windows with offsets, BERT; transformers", *with_stand_in(BERT, **windows), texts)
    ours, theirs = tokcli.load(tokenizer(GPT2)), tokenizers.Tokenizer.from_file(str(tokenizer(GPT2)))
    compare("Decoding, GPT-2; tokenizers 0.23", ours.decode_batch, theirs.decode_batch, ours.encode_batch(texts))
    chunks, splitter, chunker = chunkers()
    compare(f"Chunks of {CHUNK}, GPT-2; semantic-text-splitter", chunks, splitter, texts, are_equal=False)
    compare(f"Chunks of {CHUNK}, GPT-2; semchunk", chunks, chunker, more, are_equal=False)


if __name__ == "__main__":
    main()
