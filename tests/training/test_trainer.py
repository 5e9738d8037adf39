"""The Trainer object, weights and the bound on words."""

import io
import random
import re

import pytest
from support import CODE, PROSE, lines_of, run

import tokcli
from tokcli.core.errors import logging_warnings
from tokcli.core.limits import LIMITS


def merges_after(add, **options):
    trainer = tokcli.Trainer(vocab_size=400, **options)
    add(trainer)
    return trainer.train().merges


def test_hello_world():
    trainer = tokcli.Trainer(model="bpe", vocab_size=1000)
    trainer.add_text("hello world")
    trainer.add_text("hello there")
    tokenizer = trainer.train()
    assert tokenizer.encode_detailed("hello").tokens == ["hello"]
    assert tokenizer.decode(tokenizer.encode("hello world")) == "hello world"


def test_every_kind_of_input_gives_the_same_result(backend):
    expected = merges_after(lambda trainer: trainer.add_file(PROSE))
    lines = [line + "\n" for line in lines_of(PROSE)]
    assert merges_after(lambda trainer: trainer.add_text("".join(lines))) == expected
    by_line = merges_after(lambda trainer: trainer.add_file(PROSE, unit="line"))
    assert merges_after(lambda trainer: trainer.add_texts(iter(lines))) == by_line
    assert merges_after(lambda trainer: list(map(trainer.add_text, lines))) == by_line
    for stream in (io.BytesIO(PROSE.read_bytes()), io.StringIO("".join(lines))):
        assert merges_after(lambda trainer, stream=stream: trainer.add_stream(stream)) == expected
        assert not stream.closed


def test_a_stream_is_read_in_pieces():
    sizes = []

    class Stream(io.BytesIO):
        def read(self, size=-1):
            sizes.append(size)
            return super().read(size)

    tokcli.Trainer().add_stream(Stream(PROSE.read_bytes() * 1000))
    assert len(sizes) > 3
    assert all(0 <= size <= 1 << 20 for size in sizes)


@pytest.mark.parametrize("model", ["bpe", "wordpiece", "unigram"])
def test_training_again_needs_no_second_count(model):
    again, once = (tokcli.Trainer(model, 950, min_frequency=1) for _ in range(2))
    again.add_file(PROSE)
    first = again.train(900)
    again.add_file(CODE)
    once.add_file(PROSE)
    once.add_file(CODE)
    assert first.vocab_size == 900
    assert again.train().vocab == once.train().vocab != first.vocab


def test_nothing_added_and_a_failed_file_adds_nothing(tmp_path):
    trainer = tokcli.Trainer()
    (tmp_path / "bad.txt").write_bytes(PROSE.read_bytes() * 1000 + b"\xff")
    with pytest.raises(tokcli.InputError, match="0xFF"):
        trainer.add_file(tmp_path / "bad.txt")
    with pytest.raises(tokcli.InputError, match="no text to train on"):
        trainer.train()


def test_a_weight_equals_repeating_the_source(tmp_path, backend):
    def trained(*arguments):
        run("train", *arguments, "--vocab-size", 500, "-o", tmp_path / "t.json")
        return tokcli.load(tmp_path / "t.json").merges

    thrice = trained(PROSE, CODE, CODE, CODE, "--allow-lossy")
    assert trained(PROSE, CODE, "--weight", f"{CODE}=3") == thrice != trained(PROSE, CODE)
    twice = trained(PROSE, PROSE, CODE, "--min-frequency", 4, "--allow-lossy")
    assert trained(PROSE, CODE, "--weight", f"{CODE}=0.5") == twice


def test_max_words_keeps_the_commonest_and_says_so(tmp_path, backend):
    result = run(
        "train",
        "--max-words",
        2,
        "--strict",
        "-o",
        tmp_path / "t.json",
        stdin=" aa" * 5 + " bb" * 4 + " cc cc dd",
    )
    assert "dropped 2 rare words, with 3 occurrences" in result.err
    assert {"Ġaa", "Ġbb", "Ġcc"} & set(tokcli.load(tmp_path / "t.json").vocab) == {"Ġaa", "Ġbb"}


def test_max_words_repeats_however_the_input_arrives():
    LIMITS.counted_block = 500
    LIMITS.blocks_between_drops = 3
    rng = random.Random(0)
    data = "".join("".join(rng.choices("abcdef", k=3)) + rng.choice(" \n") for _ in range(5000)).encode()

    class Trickle(io.BytesIO):
        def read(self, size=-1):
            return super().read(min(size, rng.randint(1, 300)))

    def bounded(stream, jobs):
        with logging_warnings() as remarks:
            merges = merges_after(lambda trainer: trainer.add_stream(stream), max_words=200, jobs=jobs)
        assert re.search(r"dropped \d,\d\d\d rare words", remarks.notes[0])  # so some more than once
        return merges, remarks.notes

    assert bounded(io.BytesIO(data), 1) == bounded(Trickle(data), 3)
