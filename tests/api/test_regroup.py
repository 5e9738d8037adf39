"""Batches that are packed, or grouped by length."""

import json
import random
import re
from collections import Counter

import numpy as np
import pytest
from support import PROSE, write_jsonl

import tokcli
from tokcli.core.limits import LIMITS

pytestmark = pytest.mark.filterwarnings("ignore::tokcli.TokcliWarning")


@pytest.fixture(scope="module")
def texts():
    rng, words = random.Random(4), re.findall(r"\b[a-z]{1,6}\b", PROSE.read_text())
    return [f"{number} " + " ".join(rng.choices(words, k=rng.choice([1, 3, 8, 20, 40]))) for number in range(500)]


@pytest.fixture
def small_pools():
    LIMITS.pool_tokens = 300


def plain(batches):
    return [{name: array.tolist() for name, array in batch.items()} for batch in batches]


def sequences(batches, key="input_ids"):
    rows = [(batch[key][at], batch["document_ids"][at]) for batch in batches for at in range(len(batch[key]))]
    return sorted(row[numbers == number].tolist() for row, numbers in rows for number in range(1, numbers.max() + 1))


def test_whole_documents_are_packed(trained, texts, small_pools):
    ours = tokcli.load(trained)
    batches = list(tokcli.padded_batches(ours, texts=texts, batch_size=4, pack=256, eos=True))
    expected = sorted(ours.encode_batch(texts, eos=True))
    assert sequences(batches) == expected
    assert sequences(batches, "labels") == sorted([-100, *ids[1:]] for ids in expected)
    assert sequences(batches, "position_ids") == sorted(list(range(len(ids))) for ids in expected)
    assert {batch["input_ids"].shape for batch in batches[:-1]} == {(4, 256)}
    assert np.mean([(batch["document_ids"] > 0).mean() for batch in batches[:-1]]) > 0.97


def test_packed_conversations_from_text_and_from_a_packed_dataset(model, texts, tmp_path):
    ours, chats = (
        model("smollm2")[0],
        [[{"role": "user", "content": "a"}, {"role": "assistant", "content": text}] for text in texts],
    )
    tokcli.encode_files(
        write_jsonl(tmp_path / "a.jsonl", chats), ours, chat=True, pack=300, output=tmp_path / "o.parquet"
    )
    for source in ("a.jsonl", "o.parquet"):
        batches = list(tokcli.padded_batches(ours, tmp_path / source, chat=True, batch_size=4, pack=256))
        assert sequences(batches, "labels") == sorted(ours.encode_chat(chat).labels for chat in chats)


def test_grouping_by_length_under_a_budget(trained, texts):
    def pairs_in(batches):
        return Counter(
            (tuple(ids[mask == 1]), tuple(labels[labels >= 0]))
            for batch in batches
            for ids, mask, labels in zip(batch["input_ids"], batch["attention_mask"], batch["labels"], strict=True)
        )

    def padding(batches):
        return 1 - sum(batch["attention_mask"].sum() for batch in batches) / sum(
            batch["input_ids"].size for batch in batches
        )

    pairs = [(text, text[3:]) for text in texts]
    grouped = list(tokcli.pair_batches(trained, texts=pairs, max_tokens=400, pad_to_multiple_of=2, shuffle=True))
    usual = list(tokcli.pair_batches(trained, texts=pairs, batch_size=32, shuffle=True))
    assert pairs_in(grouped) == pairs_in(usual)
    assert max(array.size for batch in grouped for array in batch.values()) <= 400
    assert padding(grouped) < 0.25 * padding(usual)
    widths = [batch["labels"].shape[1] for batch in grouped]
    assert widths != sorted(widths)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 3, "pack": 40},
        {"batch_size": 5, "pack": 128, "shuffle": 50, "drop_last": True},
        {"max_tokens": 300, "shuffle": 50, "min_length": 5},
        {"batch_size": 37, "max_length": 20, "overflow": "split"},
    ],
    ids=str,
)
def test_every_position_can_be_restored(trained, texts, options, small_pools):
    ours = tokcli.load(trained)
    batches = tokcli.padded_batches(ours, texts=texts[:250], **options)
    states, whole = [batches.state_dict()], []
    for batch in batches:
        whole += plain([batch])
        states.append(json.loads(json.dumps(batches.state_dict())))
    assert len(whole) > 9
    for done, state in enumerate(states):
        restored = tokcli.padded_batches(ours, texts=texts[:250], **options)
        restored.load_state_dict(state)
        assert plain(restored) == whole[done:], done


def test_a_position_is_refused_under_another_grouping(trained, texts):
    first, *others = (tokcli.padded_batches(trained, texts=texts, batch_size=4, pack=size) for size in (64, 65, None))
    for other in others:
        with pytest.raises(tokcli.UsageError, match="another tokenizer or grouping"):
            other.load_state_dict(first.state_dict())
    with pytest.raises(tokcli.UsageError, match="make a new stream"):
        first.set_tokenizer(tokcli.load(trained))
