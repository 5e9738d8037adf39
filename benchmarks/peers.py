"""Each peer doing each job, the quickest way that it has. race.py runs this, once for each time that it takes.

usage: peers.py FUNCTION TOKENIZER INPUT OUTPUT DTYPE

It imports next to nothing itself, since start-up is timed too.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from typing import Any

VOCAB_SIZE = 32_000


def _new_tokenizers() -> Any:
    """1.x has the same import name as 0.23, so it is installed in a directory of its own."""
    sys.path.insert(0, f"{sys.prefix}/tokenizers-1")
    import tokenizers

    return tokenizers


def _in_groups(items: list[str], size: int) -> Iterator[list[str]]:
    return (items[first : first + size] for first in range(0, len(items), size))


def _documents(path: str) -> list[str]:
    import json

    with open(path, encoding="utf-8", newline="\n") as stream:
        return [json.loads(line)["text"] for line in stream] if path.endswith(".jsonl") else [stream.read()]


def _file_source(library: Any, path: str) -> Any:
    import os

    if os.path.isdir(path):
        return library.TextFileSource([f"{path}/{name}" for name in sorted(os.listdir(path))])
    if path.endswith(".parquet"):
        return library.ParquetFileSource([path])
    return (library.JsonlFileSource if ".jsonl" in path else library.TextFileSource)([path])


def _lines(path: str) -> list[str]:
    with open(path, encoding="utf-8", newline="\n") as stream:
        return stream.read().removesuffix("\n").split("\n")


def _write_rows(rows: Iterable[list[int]], path: str) -> None:
    with open(path, "w") as stream:
        for row in rows:
            stream.write(" ".join(map(str, row)) + "\n")


def encode_gigatoken(tokenizer: str, source: str, output: str, dtype: str) -> None:
    import awkward
    import gigatoken

    rows = gigatoken.Tokenizer(tokenizer).encode_files(_file_source(gigatoken, source))
    awkward.to_numpy(awkward.flatten(rows)).astype(dtype).tofile(output)


def encode_nanotoken(tokenizer: str, source: str, output: str, dtype: str) -> None:
    import nanotoken

    encoded = nanotoken.Tokenizer(tokenizer).encode_files(_file_source(nanotoken, source), add_special_tokens=False)
    encoded.ids.astype(dtype).tofile(output)


def encode_tokie(tokenizer: str, source: str, output: str, dtype: str) -> None:
    import tokie

    ids, *_ = tokie.Tokenizer.from_json(tokenizer).encode_batch_flat(_documents(source), add_special_tokens=False)
    ids.astype(dtype).tofile(output)


def encode_tokenizers_1(tokenizer: str, source: str, output: str, dtype: str) -> None:
    import numpy as np

    encoder = _new_tokenizers().Tokenizer.from_file(tokenizer).compile()
    with open(output, "wb") as stream:
        for texts in _in_groups(_documents(source), 2000):
            rows = [np.from_dlpack(row.ids_dlpack) for row in encoder.encode_batch(texts, add_special_tokens=False)]
            stream.write(np.concatenate(rows).astype(dtype))


def encode_sentencepiece(tokenizer: str, source: str, output: str, dtype: str) -> None:
    import numpy as np
    import sentencepiece

    encode = sentencepiece.SentencePieceProcessor(tokenizer).encode
    with open(output, "wb") as stream:
        for texts in _in_groups(_documents(source), 1000):
            stream.writelines(np.array(row, dtype) for row in encode(texts))


def pipe_tiktoken(tokenizer: str, source: str, output: str, dtype: str) -> None:
    """The ranks come from the file, and all else from tiktoken's own description of o200k_base."""
    import tiktoken.load
    from tiktoken_ext import openai_public

    openai_public.load_tiktoken_bpe = lambda *_, **__: tiktoken.load.load_tiktoken_bpe(tokenizer)
    _write_rows(map(tiktoken.Encoding(**openai_public.o200k_base()).encode, _lines(source)), output)


def pipe_gigatoken(tokenizer: str, source: str, output: str, dtype: str) -> None:
    import gigatoken

    with open(source, "rb") as stream:
        lines = stream.read().removesuffix(b"\n").split(b"\n")
    _write_rows(gigatoken.Tokenizer(tokenizer).encode_batch_list(lines), output)


def pipe_tokenizers_0(tokenizer: str, source: str, output: str, dtype: str) -> None:
    import tokenizers

    encode = tokenizers.Tokenizer.from_file(tokenizer).encode_batch_fast
    _write_rows((row.ids for lines in _in_groups(_lines(source), 10_000) for row in encode(lines)), output)


def pipe_tokenizers_1(tokenizer: str, source: str, output: str, dtype: str) -> None:
    encode = _new_tokenizers().Tokenizer.from_file(tokenizer).compile().encode_batch
    _write_rows((row.ids for lines in _in_groups(_lines(source), 10_000) for row in encode(lines)), output)


def decode_gigatoken(tokenizer: str, source: str, output: str, dtype: str) -> None:
    import gigatoken
    import numpy as np

    with open(output, "wb") as stream:
        stream.write(gigatoken.Tokenizer(tokenizer).decode(np.fromfile(source, dtype).astype(np.uint32)))


def bpe_gigabpe(tokenizer: str, source: str, output: str, dtype: str) -> None:
    import gigabpe

    gigabpe.train_tokenizer([source], output=output, vocab_size=VOCAB_SIZE, pretokenizer="bytelevel")


def bpe_gigatoken(tokenizer: str, source: str, output: str, dtype: str) -> None:
    from pathlib import Path

    import gigatoken

    gigatoken.train_bpe(Path(source), VOCAB_SIZE, [])


def wordpiece_tokenizers_0(tokenizer: str, source: str, output: str, dtype: str) -> None:
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

    bert = Tokenizer(models.WordPiece())
    bert.normalizer, bert.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    bert.train([source], trainers.WordPieceTrainer(vocab_size=VOCAB_SIZE))


def unigram_sentencepiece(tokenizer: str, source: str, output: str, dtype: str) -> None:
    import os

    from sentencepiece import SentencePieceTrainer

    SentencePieceTrainer.train(input=source, model_prefix=output, vocab_size=VOCAB_SIZE, num_threads=os.cpu_count())


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
