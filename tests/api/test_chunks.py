"""Counting, truncating and chunking, judged by encoding the results with tokenizers."""

import random
from itertools import pairwise

import pytest
from hard_text import hard_strings
from support import CODE, GPT2, PROSE, hf, hub_file

import tokcli

MODELS = (GPT2, "google-bert/bert-base-uncased", "google-t5/t5-small")
TEXTS = [
    PROSE.read_text()[:9000],
    CODE.read_text()[:5000],
    "".join(hard_strings(80, seed=3)),
    "猫" * 900,
    "a" * 3000,
    " " * 700,
]


@pytest.fixture(scope="module", params=MODELS)
def pair(request):
    return tokcli.load(hub_file(request.param)), hf(hub_file(request.param))


def test_chunks_fit_and_leave_nothing_out(pair):
    (ours, oracle), rng = pair, random.Random(5)
    for text in TEXTS:
        for limit in (24, rng.randrange(30, 90), 400):
            overlap = rng.choice([0, 0, 3, limit // 2])
            chunks = ours.chunks(text, limit, overlap=overlap)
            assert all(chunk.text == text[chunk.start : chunk.end] for chunk in chunks)
            assert max(map(len, oracle.encode_batch([chunk.text for chunk in chunks]))) <= limit
            assert (chunks[0].start, chunks[-1].end) == (0, len(text))
            assert all(a.start < b.start <= a.end < b.end for a, b in pairwise(chunks))
            assert overlap or "".join(chunk.text for chunk in chunks) == text


def test_count_and_truncate(pair):
    ours, oracle = pair
    for text in TEXTS:
        assert ours.count(text) == len(oracle.encode(text))
        assert ours.truncate(text, ours.count(text) + 1) == text
        head, tail = ours.truncate(text, 20), ours.truncate(text, 20, side="left")
        assert (text.startswith(head), text.endswith(tail)) == (True, True)
        for part in (head, tail):
            assert part == text or 16 <= len(oracle.encode(part)) <= 20


def test_chunks_end_at_the_best_boundary_that_is_near(gpt2):
    ours, sentence = tokcli.load(gpt2), "One two three four five. "
    assert {chunk.text[-2:] for chunk in ours.chunks((sentence * 3 + "\n\n") * 9, 28)} == {"\n\n"}
    assert {chunk.text.strip()[-1] for chunk in ours.chunks(sentence * 30, 28)} == {"."}
    assert {word for chunk in ours.chunks("antidisestablishmentarianism " * 40, 28) for word in chunk.text.split()} == {
        "antidisestablishmentarianism"
    }
    first, second, *_ = ours.chunks(sentence * 30, 28, overlap=6)
    assert 0 < ours.count((sentence * 30)[second.start : first.end]) <= 6


def test_a_limit_that_cannot_be_kept(gpt2):
    ours = tokcli.load(gpt2)
    assert ours.chunks("", 5) == []
    with pytest.raises(tokcli.InputError, match="needs more than a chunk of 1 token"):
        ours.chunks("a🥰", 1)
    with pytest.raises(tokcli.UsageError, match="overlap"):
        ours.chunks("a", 5, overlap=5)
