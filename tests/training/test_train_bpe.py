"""Byte-level BPE training, judged by HF's BpeTrainer."""

import random
from array import array

import pytest
import tokenizers
from hard_text import hard_strings
from support import CODE, CORPORA, PROSE, hf, hf1_ids, lines_of, read_json, refusal, run, shared, write_json

import tokcli
from tokcli.engine.counter import CounterPlan, WordCounter
from tokcli.engine.models.bpe import Bpe
from tokcli.engine.pipeline.stages import Stages
from tokcli.training.bpe import Learners

# Under NFC, tokenizers 1.x reorders this mark and 0.23, which knows only Unicode 9, does not.
NEW_MARK = "\U0001e5ee"


def train(*texts, **options):
    trainer = tokcli.Trainer(**options)
    trainer.add_texts(texts)
    return trainer.train()


def hf_model(like, files, **options):
    """What HF learns with the same pipeline and special tokens."""
    document = read_json(like)
    specials = [token["content"] for token in document["added_tokens"]]
    oracle = hf(
        write_json(
            like.with_name("empty.json"),
            document | {"added_tokens": [], "model": {"type": "BPE", "vocab": {}, "merges": []}},
        )
    )
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=specials, initial_alphabet=alphabet, show_progress=False, **options
    )
    oracle.train(list(map(str, files)), trainer)
    oracle.save(str(like.with_name("hf.json")))
    return read_json(like.with_name("hf.json"))["model"]


@pytest.mark.parametrize("preset", [[], *(["--preset", name] for name in ("gpt2", "gpt4", "gpt4o", "qwen2"))], ids=str)
@pytest.mark.quick_cases(1)
def test_the_same_vocabulary_and_merges_as_hf(preset, tmp_path):
    files, path = [tmp_path / "udhr.txt", CODE], tmp_path / "ours.json"
    files[0].write_bytes(b"".join(file.read_bytes() + b"\n" for file in sorted(shared("udhr").glob("*.txt"))))
    run("train", *files, *preset, "--unit", "line", "--vocab-size", 6000, "-o", path)
    assert read_json(path)["model"] == hf_model(path, files, vocab_size=6000, min_frequency=2)
    texts = lines_of(PROSE) + hard_strings(200)
    ids = tokcli.load(path).encode_batch(texts)
    assert ids == [encoding.ids for encoding in hf(path).encode_batch(texts)]
    texts = [text for text in texts if NEW_MARK not in text]
    assert tokcli.load(path).encode_batch(texts) == hf1_ids(path, texts)


@pytest.mark.quick_cases(1)
def test_tiny_random_corpora_give_the_same_merges_as_hf(backend, tmp_path):
    rng = random.Random(0)
    corpus, path = tmp_path / "corpus.txt", tmp_path / "ours.json"
    for _ in range(80):
        corpus.write_text(
            "".join(rng.choices(["a", "a", "b", "ab", "é", " ", "\n"], k=rng.randint(1, 80))) + "\n", "utf-8"
        )
        options = {"vocab_size": rng.randint(257, 300), "min_frequency": rng.randint(0, 3)}
        trainer = tokcli.Trainer(preset="gpt2", **options)
        trainer.add_file(corpus, unit="line")
        trainer.train().save(path)
        assert read_json(path)["model"] == hf_model(path, [corpus], **options)


def test_the_default_is_lossless_and_adds_nothing(trained):
    tokenizer = tokcli.load(trained)
    assert [tokenizer.id_to_token(id_) for id_ in range(5)] == ["<unk>", "<s>", "</s>", "<pad>", "<mask>"]
    assert tokenizer.encode("") == []
    for text in ["hi 猫\tok", *hard_strings(200)]:
        assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.quick_cases(0)
def test_one_long_unbroken_line():
    """A trainer that rescans the word for each merge would need hours."""
    line = "".join(random.Random(0).choices("ACGT", k=2_000_000))
    tokenizer = train(line, vocab_size=20_000)
    assert tokenizer.vocab_size == 20_000
    assert len(tokenizer.encode(line)) < len(line) / 5


def test_counts_do_not_wrap(backend):
    counter = WordCounter(CounterPlan(Stages([], [])))
    counter.table.add(b"aa", 3_000_000_000)
    counter.table.add(b"bc", 5)
    learner = Learners(Bpe({"a": 0, "b": 1, "c": 2}, array("I")), [1, 1, 1], 10, 2).of(counter, 1)
    assert learner.take_best() == (0, 0, 3_000_000_000)


def learned(tmp_path, text, *options):
    run("train", "-o", tmp_path / "t.json", "--vocab-size", 400, *options, stdin=text)
    tokenizer = tokcli.load(tmp_path / "t.json")
    return [tokenizer.decode([tokenizer.token_to_id(left + right)]) for left, right in tokenizer.merges]


def test_special_tokens_are_not_learned(tmp_path):
    tokens = learned(tmp_path, "cat<|endoftext|>dog\n" * 50, "--special", "<|endoftext|>")
    assert sorted(tokens) == ["at", "cat", "do", "dog"]
    assert tokcli.load(tmp_path / "t.json").encode("<|endoftext|>") == [5]


def test_the_length_cap_means_what_it_says(tmp_path, backend):
    assert max(map(len, learned(tmp_path, "abcdefgh\n" * 50, "--max-token-length", 4))) == 4


def test_long_lines_are_trained_on(tmp_path):
    assert " zebra" in learned(tmp_path, " zebra" * 1000)


def test_the_field_is_learned_and_not_the_json(tmp_path):
    tokens = learned(tmp_path, "", CORPORA / "documents.jsonl")
    assert " sails" in tokens
    assert not any("text" in token or '":' in token for token in tokens)


def test_sizes_that_cannot_be_honoured(tmp_path):
    assert "--vocab-size 261 or more" in refusal("train", "--vocab-size", 5, stdin="abcdefghij", cwd=tmp_path, status=2)
    assert "--vocab-size 25 or more" in refusal(
        "train", "--preset", "bert", "--vocab-size", 5, stdin="abcdefghij", cwd=tmp_path, status=2
    )
    result = run("train", "--vocab-size", 8000, "--strict", stdin="one two three", cwd=tmp_path)
    assert "too small for 8,000 tokens, so the vocabulary has 262" in result.err
    assert tokcli.load(tmp_path).vocab_size == 262


def test_bad_corpora_leave_no_output(tmp_path):
    assert "gone.txt: no such file" in refusal("train", "gone.txt", cwd=tmp_path)
    assert "<stdin>: there is no text" in refusal("train", cwd=tmp_path)
    assert "line 2, byte 6" in refusal("train", stdin=b"ok\ncaf\xe9\n", cwd=tmp_path)
    assert "does not exist" in refusal("train", PROSE, "-o", "gone/t.json", cwd=tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_models_tokenizer_is_not_overwritten_by_default(tmp_path):
    for name in ("tokenizer.json", "config.json"):
        (tmp_path / name).write_text("{}")
    assert "-o" in refusal("train", PROSE, cwd=tmp_path)
    assert (tmp_path / "tokenizer.json").read_text() == "{}"
