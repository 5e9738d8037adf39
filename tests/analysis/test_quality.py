"""Wasted tokens, fairness, bigram bits, the formats that hold a tokenizer, and checks on one corpus or one role."""

import math
import random
from collections import Counter

import numpy as np
import pytest
from support import CODE, PROSE, call, hf, lines_of, refusal, write_jsonl

import tokcli
from tokcli.analysis.measure import probabilities
from tokcli.formats.registry import WRITABLE
from tokcli.rows.stages import Holdout


def first(tokenizer, **options):
    return tokcli.inspect(tokenizer, **options)["tokenizers"][0]


def test_waste(trained):
    ours, waste = tokcli.load(trained), first(trained, corpus=[PROSE, PROSE, CODE], waste=True)["waste"]
    reference = hf(trained)
    encodings = reference.encode_batch(lines_of(PROSE) * 2 + lines_of(CODE))
    uses, learned = Counter(id_ for encoding in encodings for id_ in encoding.ids), range(261, ours.vocab_size)
    expected = {
        "unused": {id_ for id_ in learned if not uses[id_]},
        "rare": {id_ for id_ in learned if 1 <= uses[id_] <= 9},
        "partial": {id_ for id_ in learned if "\ufffd" in reference.decode([id_])},
    }
    for kind, ids in expected.items():
        assert {token["id"] for token in waste[kind]} == ids
        assert waste[f"{kind}_tokens"] == len(ids) > 0
    assert "Parts of characters" in call("inspect", trained, "--waste").out


def test_gini_and_the_worst_ratio(trained, tmp_path):
    for name, size in (("a", 6), ("b", 1), ("c", 3)):
        (tmp_path / name).write_text("q" * size)
    data = first(trained, corpus=tmp_path, per_file=True, parallel=True)
    mean_difference = sum(abs(one - other) for one in (6, 1, 3) for other in (6, 1, 3)) / 9
    assert (data["gini"], data["worst_ratio"]) == (pytest.approx(mean_difference / 2 / (10 / 3)), 6)
    assert "0.333" in call("inspect", trained, "--corpus", tmp_path, "--per-file", "--parallel").out
    assert "a --corpus for each" in refusal("inspect", trained, "--corpus", PROSE, "--parallel", status=2)


def naive_kneser_ney(rows, size):
    def discount_for(counts):
        n = Counter(counts.values())
        y = n[1] / (n[1] + 2 * n[2])
        return lambda c: c and (k := min(c, 3)) - (k + 1) * y * n[k + 1] / n[k]

    pairs = Counter(pair for row in rows for pair in zip([size, *row], row, strict=False))
    contexts, totals, spared = Counter(second for _, second in pairs), Counter(), Counter()
    high, low = discount_for(pairs), discount_for(contexts)
    for (before, _), count in pairs.items():
        totals[before] += count
        spared[before] += high(count)
    uniform = sum(map(low, contexts.values())) / size

    def probability(before, id_):
        lower = (contexts[id_] - low(contexts[id_]) + uniform) / len(pairs)
        count = pairs[before, id_]
        return (count - high(count) + spared[before] * lower) / totals[before] if totals[before] else lower

    return probability


def test_bigram_bits_equal_a_naive_models(gpt2, tmp_path):
    """Some documents are long enough to come in parts, and some are empty."""
    rng, ours = random.Random(0), tokcli.load(gpt2)
    words = [ours.decode([id_]) for id_ in range(300, 30_000)]
    shares = np.cumsum([rank**-1.3 for rank in range(1, len(words) + 1)]).tolist()
    held = set(Holdout(0.1, 0).among(0, 200))
    sizes = [400_000 if number in (min(held), min(held) + 1) else rng.choice([0, 9, 60]) for number in range(200)]
    texts = ["".join(rng.choices(words, cum_weights=shares, k=size)) for size in sizes]
    rows = ours.encode_batch(texts)
    probability = naive_kneser_ney([row for at, row in enumerate(rows) if at not in held], 50257)
    bits = -sum(
        math.log2(probability(*pair)) for at in held for pair in zip([50257, *rows[at]], rows[at], strict=False)
    )
    expected = bits / sum(len(texts[at].encode()) for at in held)
    (tmp_path / "parts.txt").write_text("".join(text + "\0" for text in texts), encoding="utf-8")
    write_jsonl(tmp_path / "whole.jsonl", [{"text": text} for text in texts])
    for name, options in (("whole.jsonl", {}), ("parts.txt", {"separator": "\0", "input_format": "raw"})):
        (corpus,) = first(gpt2, corpus=tmp_path / name, bigram=True, **options)["corpora"]
        assert corpus["bigram_bits_per_byte"] == pytest.approx(expected)


@pytest.mark.parametrize("count", [3, 3000])
def test_bigram_probabilities_add_up_to_one(count):
    ids = np.random.default_rng(0).zipf(1.5, count) % 90
    pairs, counts = np.unique(ids[:-1] << 32 | ids[1:], return_counts=True)
    for before in (int(ids[0]), 99, 100):
        assert probabilities(pairs, counts, before << 32 | np.arange(100), 100).sum() == pytest.approx(1)


def test_one_document_cannot_be_held_out(trained):
    report = tokcli.inspect(trained, corpus=PROSE, unit="file", bigram=True, strict=True)
    assert report["tokenizers"][0]["corpora"][0]["bigram_bits_per_byte"] is None
    assert "too few documents" in report["notes"][0]


def test_the_formats_are_those_that_convert_accepts(trained, tmp_path):
    accepted = {
        to: call("convert", trained, f"{tmp_path}/{to}/", "--to", to, status=None).status == 0 for to in WRITABLE
    }
    assert first(trained, formats=True)["converts_to"] == accepted
    assert set(accepted.values()) == {True, False}
    call("inspect", trained, "--check", "converts_to.vocab-merges")
    call("inspect", trained, "--check", "converts_to.sentencepiece", status=1)


def test_a_check_can_name_one_corpus_or_a_role(trained, gpt2):
    command = ("inspect", trained, "--corpus", PROSE, "--corpus", CODE, "-q", "--check")
    for name in ("code", "code.txt", "corpora/code.txt", CODE):
        call(*command, f"{name}: documents==37")
    call(*command, "prose:documents==37", status=1)
    call(*command, "documents==37", status=1)
    call(*command, "eos_id==2", "--check", "waste.unused_tokens>0", "--check", "gini<1")
    assert "which is 2" in call(*command, "eos_id==3", status=1).err
    assert "which is null" in call("inspect", gpt2, "--check", "mask_id==0", status=1).err
    assert "there is no corpus 'ode'" in refusal(*command, "ode:documents>0", status=2)
    assert "not a figure of one corpus" in refusal(*command, "code:vocab_size>0", status=2)
