"""The peers' trainers, behind the few flags of `tokcli train` that vocabularies.py uses."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from tokcli.engine.pipeline.presets import GPT4O_PATTERN

_BYTES = pre_tokenizers.ByteLevel.alphabet()
_SPECIAL_TOKENS = 5  # tokcli's default recipe has so many.


def lines_of(path: str) -> Iterator[str]:
    with open(path, encoding="utf-8", newline="\n") as stream:
        yield from (json.loads(line)["text"] for line in stream) if path.endswith(".jsonl") else stream


def byte_level() -> Tokenizer:
    tokenizer, spelling = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(GPT4O_PATTERN), "isolated"), spelling]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def main(kind: str, corpus: str, parity: list[str], vocab_size: int, o: str) -> None:
    if kind == "unigram":
        from sentencepiece import SentencePieceTrainer

        options = {"vocab_size": vocab_size, "hard_vocab_limit": False, "max_sentence_length": 1 << 16}
        SentencePieceTrainer.train(sentence_iterator=lines_of(corpus), model_prefix=Path(o).with_suffix(""), **options)
        return
    tokenizer, learned = byte_level(), vocab_size - _SPECIAL_TOKENS
    if kind == "parity":
        texts, parallel = ([lines_of(pair.split("=")[side]) for pair in parity] for side in (0, 1))
        trainer = trainers.ParityBpeTrainer(
            num_merges=learned - 256, variant="base", min_frequency=2, initial_alphabet=_BYTES
        )
        trainer.train_from_iterator(tokenizer, train_iterators=texts, dev_iterators=parallel)
    elif kind == "bpe":
        tokenizer.train_from_iterator(
            lines_of(corpus), trainers.BpeTrainer(vocab_size=learned, min_frequency=2, initial_alphabet=_BYTES)
        )
    else:
        tokenizer = Tokenizer(models.WordPiece())
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
        tokenizer.train_from_iterator(
            lines_of(corpus),
            trainers.WordPieceTrainer(vocab_size=learned + 1, min_frequency=2, special_tokens=["[UNK]"]),
        )
    tokenizer.save(o)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind")
    parser.add_argument("corpus", nargs="?")
    parser.add_argument("--parity", action="append")
    parser.add_argument("--vocab-size", type=int)
    parser.add_argument("-o")
    main(**vars(parser.parse_args()))
