"""Seeded random options give the same rows through the command, `encode_files`, `Tokenizer` and the batches."""

import random
import re

import pyarrow.parquet
import pytest
from support import PROSE, call, hub_file, jsonl_records, write_jsonl

import tokcli

pytestmark = pytest.mark.filterwarnings("ignore::tokcli.TokcliWarning")
WORDS = [*re.findall(r"\w+", PROSE.read_text()), "猫", "\n", "</s>", "<s>", "<|im_end|>"]


def random_text(rng):
    return " ".join(["A", *rng.choices(WORDS, k=rng.choice([0, 2, 9, 40])), *rng.choices(["end", "</s>"], [9, 1])])


def chosen(rng, **choices):
    return {name: value for name, values in choices.items() if (value := rng.choice(values)) is not None}


def as_flags(options):
    for name, value in options.items():
        yield f"--{name.replace('_', '-')}"
        yield from [value] * (value is not True)


def by_jobs(path, tokenizer, options, rng):
    """The rows of the command, which those of `encode_files` have to equal."""
    rows = jsonl_records(call("encode", path, "-t", tokenizer, "--format", "jsonl", *as_flags(options)).out)
    output = path.with_name("rows.parquet")
    tokcli.encode_files(path, tokcli.load(tokenizer), output=output, jobs=rng.randint(1, 3), **options)
    assert pyarrow.parquet.read_table(output).to_pylist() == rows
    return rows


def by_batches(path, tokenizer, options, rng, column="input_ids"):
    options |= {"batch_size": rng.randint(1, 5), "padding_side": rng.choice(["left", "right"])}
    batches = tokcli.padded_batches(tokenizer, path, **options)
    return [
        row[mask == 1].tolist() for one in batches for row, mask in zip(one[column], one["attention_mask"], strict=True)
    ]


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.quick_cases(12)
def test_texts(seed, trained, tmp_path):
    rng = random.Random(seed)
    name, texts = rng.choice([trained, hub_file("FacebookAI/roberta-base")]), [random_text(rng) for _ in range(25)]
    path, tokenizer = write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in texts]), tokcli.load(name)
    own = chosen(rng, bos=[None, True], eos=[None, True], max_length=[None, 8, 30], dropout=[None, None, 0.2])
    own |= {"seed": seed, "literal_special": True}
    options = own | chosen(
        rng, overflow=["cut", "drop", "split"] if "max_length" in own else [None], min_length=[None, None, 5]
    )
    rows = [row["input_ids"] for row in by_jobs(path, name, options, rng)]
    assert rows
    if "dropout" not in options:  # Batches give each epoch its own.
        assert by_batches(path, name, dict(options), rng) == rows
    if options.get("overflow", "cut") == "cut" and "min_length" not in options:
        assert tokenizer.encode_batch(texts, **own) == rows
        assert [encoding.ids for encoding in tokenizer.encode_batch_detailed(texts, **own)] == rows


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.quick_cases(6)
def test_conversations(seed, model, tmp_path):
    rng, (tokenizer, _, directory) = random.Random(seed), model("smollm2")
    chats = [
        [{"role": role, "content": random_text(rng)} for role in ["user", "assistant"] * rng.randint(1, 3)]
        for _ in range(9)
    ]
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": messages} for messages in chats])
    own = chosen(rng, turns=[None, "auto", "each", "last", "all"], allow_special=[None, "all"])
    options = own | {"chat": True} | rng.choice([{}, {"max_length": 330}, {"max_length": 90, "overflow": "drop"}])
    rows, expected = (
        by_jobs(path, directory, options, rng),
        [row for one in chats for row in tokenizer.encode_chat_rows(one, **own)],
    )
    assert rows == [
        {"input_ids": one.ids, "labels": one.labels} for one in expected if len(one) <= options.get("max_length", 9999)
    ]
    for column in ("input_ids", "labels"):
        assert by_batches(path, directory, dict(options), rng, column) == [row[column] for row in rows]
