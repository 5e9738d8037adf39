"""A long document's offsets are found in parts, and its row is the one that the whole gives."""

import random

import pytest
from random_pipelines import random_tokenizer
from support import PROSE, call, hf, hub_file, jsonl_records, read_json, write_json, write_jsonl

from tokcli.core.limits import LIMITS


def use_small_parts():
    LIMITS.offsets_part = 3000
    LIMITS.offsets_context = 600


@pytest.mark.parametrize("name", ["openai-community/gpt2", "google-bert/bert-base-uncased", "FacebookAI/roberta-base"])
def test_the_row_is_that_of_tokenizers(name, tmp_path):
    (tmp_path / "a.txt").write_text(text := PROSE.read_text() * (4 * LIMITS.offsets_part // PROSE.stat().st_size + 1))
    (row,) = jsonl_records(call("encode", tmp_path / "a.txt", "-t", hub_file(name), "--unit", "file", "--offsets").out)
    expected = hf(hub_file(name)).encode(text)
    assert (row["input_ids"], row["tokens"], row["word_ids"]) == (expected.ids, expected.tokens, expected.word_ids)
    assert row["offsets"] == list(map(list, expected.offsets))


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.quick_cases(10)
def test_parts_change_no_byte(seed, tmp_path):
    charsmap, rng = read_json(hub_file("google-t5/t5-small"))["normalizer"]["precompiled_charsmap"], random.Random(seed)
    document, new_text = random_tokenizer(seed, charsmap)
    long = " ".join(rng.choices([*(new_text() for _ in range(50)), *PROSE.read_text().split()[:100]], k=1500))
    records = [{"text": text, "n": [len(text)]} for text in ("a b", long, "", long[:5000] + " " * 7000)]
    command = "encode", write_jsonl(tmp_path / "a.jsonl", records), "--offsets", "--keep", "n", "-q"
    command += "-t", write_json(tmp_path / "t.json", document)
    whole = call(*command, status=None)
    use_small_parts()
    parted = call(*command, status=None)
    assert (parted.status, parted.err) == (whole.status, whole.err)
    assert parted.stdout.split(b",") == whole.stdout.split(b",")
