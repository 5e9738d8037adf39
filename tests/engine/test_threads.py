"""Threads that share the kernels' tables get what one thread gets. `make test-threads` runs these under TSan."""

import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import write_json

import tokcli
from tokcli.engine.counter import CounterPlan, WordCounter
from tokcli.engine.decoder import RowDecoder
from tokcli.engine.encoder import EncoderPlan
from tokcli.engine.kernels.blocks import Documents
from tokcli.engine.kernels.rows import Rows
from tokcli.engine.pipeline.stages import divide
from tokcli.formats.loading import load_pipeline

THREADS = 4
LETTERS = "abcdefghijklmnopqrstuvwxyz"


def on_threads(work):
    """Call `work` with each thread's number, on threads that start together, and return the results."""
    start = threading.Barrier(THREADS)

    def run(number):
        start.wait()
        return work(number)

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(run, range(THREADS)))


def random_texts(seed, count, words):
    """Make texts whose words recur, of sizes that the cache keeps in a slot and in its store."""
    rng = random.Random(seed)
    known = [
        "".join(rng.choices(LETTERS + "é猫", k=rng.choice([1, 2, 3, 3, 5, 9, 20]))) for _ in range(count * words // 3)
    ]
    return [" ".join(rng.choices(known, k=words)) for _ in range(count)]


@pytest.fixture(scope="module")
def letters(tmp_path_factory):
    """This tokenizer gives each letter its code point, so the right ids are known without any cache."""
    model = {"type": "BPE", "vocab": {letter: ord(letter) for letter in LETTERS + "é猫"}, "merges": []}
    document = {"version": "1.0", "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}
    return write_json(tmp_path_factory.mktemp("letters") / "tokenizer.json", document)


def code_points(text):
    return text.replace(" ", "").encode("utf-32-le")


@pytest.mark.parametrize("seed", range(3))
def test_threads_share_a_word_cache_as_it_fills_and_grows(letters, seed):
    plan = EncoderPlan(load_pipeline(str(letters)))
    texts = random_texts(seed, 12, 8000)

    def work(number):
        encoder = plan.new_encoder()
        order = texts[number:] + texts[:number]
        return [encoder.encode(Documents.of([text.encode()])).rows.ids == code_points(text) for text in order]

    assert on_threads(work) == [[True] * len(texts)] * THREADS


def test_threads_share_a_tokenizer(trained):
    texts = random_texts(3, 8, 3000)
    expected = tokcli.load(trained).encode_batch(texts)
    shared = tokcli.load(trained)

    def work(number):
        rows = [shared.encode(text) for text in texts]
        return rows, shared.encode_batch(texts), [shared.decode(row) for row in rows]

    assert on_threads(work) == [(expected, expected, texts)] * THREADS


def distinct_words(first, count):
    """Spell each of these numbers as a word of five letters."""
    digits = np.arange(first, first + count)[:, None] // 26 ** np.arange(5) % 26 + ord("a")
    return np.hstack([digits, np.full((count, 1), ord(" "))]).astype(np.uint8).tobytes()


@pytest.mark.slow
def test_a_full_word_cache_starts_again(letters):
    plan = EncoderPlan(load_pipeline(str(letters)))
    block, first, blocks = 50_000, 30, 56

    def is_right(encoder, data):
        return encoder.encode(Documents.of([data])).rows.ids == code_points(data.decode())

    def work(number):
        encoder = plan.new_encoder()
        return all(
            is_right(encoder, distinct_words(at * block, block)) for at in range(first + number, blocks, THREADS)
        )

    # One thread brings the table to its largest size, since other threads would go on with the old one meanwhile.
    assert all(is_right(plan.new_encoder(), distinct_words(at * block, block)) for at in range(first))
    assert plan._cache.restarts == 0
    assert on_threads(work) == [True] * THREADS
    assert plan._cache.restarts == 1
    # The first words went with the old table, and are encoded and found again in the new one.
    assert on_threads(lambda number: is_right(plan.new_encoder(), distinct_words(0, block) * 2)) == [True] * THREADS


def test_threads_share_word_counts(letters):
    totals = WordCounter(CounterPlan(divide(load_pipeline(str(letters)).steps, None)))
    # A thread's own table fills with these, and is emptied into the shared one while the others count.
    texts = [distinct_words(0, 120_000).decode(), *random_texts(4, 4, 10_000)]

    def work(number):
        counter = totals.for_thread()
        for text in texts:
            counter.count(*Documents.of([text.encode()])[:4], number + 1)
            assert len(totals.table) <= len(expected)
        counter.flush()

    expected = Counter(word for text in texts for word in text.split())
    on_threads(work)
    weight = sum(range(1, THREADS + 1))
    assert dict(totals.words()) == {word: count * weight for word, count in expected.items()}


def test_threads_share_an_id_formatter(trained):
    texts = random_texts(5, 4, 3000)
    rows = Rows.of(tokcli.load(trained).encode_batch(texts))
    decoder = RowDecoder(load_pipeline(str(trained)))
    expected = "".join(text + "\n" for text in texts).encode()
    assert on_threads(lambda number: {decoder.decode(rows, b"\n") for _ in range(5)}) == [{expected}] * THREADS


def test_aligners_that_share_a_cache(trained):
    texts, shared = random_texts(9, 200, 40), tokcli.load(trained)

    def aligned(tokenizer):
        return [(one.ids, one.offsets, one.word_ids) for one in tokenizer.encode_batch_detailed(texts)]

    assert on_threads(lambda number: aligned(shared)) == [aligned(tokcli.load(trained))] * THREADS
