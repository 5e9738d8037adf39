"""In training data, text that spells a special token stays text. Asked for a text's ids, tokcli gives the library's."""

import gzip
import json
import random

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from support import (
    GPT2,
    PROSE,
    call,
    hf,
    hub_file,
    id_rows,
    jsonl_records,
    lines_of,
    run,
    shared,
    write_json,
    write_jsonl,
)

import tokcli

PRICE = "Price: <s>$20</s> $10"
PLAIN = [{"text": "one"}, {"text": "two"}]


@pytest.fixture(scope="module")
def mistral():
    return shared("mistral")


@pytest.fixture(scope="module")
def oracles(mistral):
    """tokenizers, as it finds special tokens and as it leaves them."""
    finding, literal = (hf(mistral / "tokenizer.json") for _ in range(2))
    literal.encode_special_tokens = True
    return finding, literal


def rows(*arguments):
    return [row["input_ids"] for row in jsonl_records(call("encode", *arguments, "--format", "jsonl", "--strict").out)]


@pytest.mark.parametrize("others", [[], PLAIN])
def test_it_stays_text_in_every_kind_of_training_data(mistral, oracles, others, tmp_path, backend):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": PRICE}, *others])
    expected = [oracles[1].encode(text).ids for text in (PRICE, *(record["text"] for record in others))]
    joined = [id_ for row in expected for id_ in (*row, 2)]
    assert rows(path, "-t", mistral) == expected
    call("encode", path, "-t", mistral, "--strict", "-o", tmp_path / "a.bin")
    assert np.fromfile(tmp_path / "a.bin", "<u2").tolist() == joined
    for source in ({"source": path}, {"texts": [PRICE, *(record["text"] for record in others)]}):
        (batch,) = tokcli.causal_batches(mistral, **source, batch_size=1, length=len(joined))
        assert batch["input_ids"][0].tolist() == joined
    if others:
        pairs = jsonl_records(call("encode", path, "-t", mistral, "--field", "text", "--target-field", "text").out)
        assert pairs == [{"input_ids": row, "labels": [*row, 2]} for row in expected]


def test_asking_for_ids_gives_the_librarys(mistral, oracles, tmp_path):
    path, expected = write_jsonl(tmp_path / "a.jsonl", [{"text": PRICE}] * 3), oracles[0].encode(PRICE).ids
    assert id_rows(call("encode", path, "-t", mistral, "--strict").out) == [expected] * 3
    assert rows(path, "-t", mistral, "--offsets") == [expected] * 3
    assert rows("--text", PRICE, "-t", mistral) == [expected]
    assert int(call("encode", path, "-t", mistral, "--count", "--strict").out) == 3 * len(expected)
    assert tokcli.load(mistral).encode(PRICE) == expected


def test_tokens_are_allowed_one_by_one_or_all(mistral, oracles, tmp_path, backend):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": PRICE}, *PLAIN])
    assert rows(path, "-t", mistral, "--allow-special", "all")[0] == oracles[0].encode(PRICE).ids
    (row, *_) = rows(path, "-t", mistral, "--allow-special", "</s>")
    assert (row.count(1), row.count(2)) == (1, 1)
    assert id_rows(call("encode", path, "-t", mistral, "--allow-special", "</s>").out)[0] == row
    first, *_ = tokcli.padded_batches(mistral, path, batch_size=1, allow_special="</s>")
    assert first["input_ids"][0].tolist() == row


def test_sentencepiece_finds_a_token_only_where_it_is_allowed(tmp_path, backend):
    import sentencepiece

    model = hub_file("google-t5/t5-small", "spiece.model")
    oracle, path = sentencepiece.SentencePieceProcessor(str(model)), tmp_path / "a.jsonl"
    write_jsonl(path, [{"text": "one</s> two"}, *PLAIN])
    flags = path, "-t", model, "--no-add-special", "-q", "--format", "jsonl"
    assert jsonl_records(call("encode", *flags).out)[0]["input_ids"] == oracle.encode("one</s> two")
    assert rows(*flags, "--allow-special", "</s>")[0] == [*oracle.encode("one"), 1, *oracle.encode("two")]


def test_a_document_that_has_its_bos_and_eos_gets_no_second(mistral, oracles, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "<s>one</s>"}] * 2)
    call("encode", path, "-t", mistral, "--allow-special", "all", "--strict", "-o", tmp_path / "a.bin")
    assert np.fromfile(tmp_path / "a.bin", "<u2").tolist() == oracles[0].encode("<s>one</s>").ids[1:] * 2


def test_a_templates_tokens_stay_tokens_and_a_fields_stay_text(gpt2, tmp_path, backend):
    rng, oracle, end = random.Random(0), hf(gpt2), "<|endoftext|>"
    oracle.encode_special_tokens = True
    pieces = ["é猫", " the", "\n", "a", "<|endof", "text|>", *["b"] * 30, end]
    records = [{name: "".join(rng.choices(pieces, k=rng.randrange(6))) for name in "qa"} for _ in range(300)]
    assert any(end in record["q"] for record in records)
    path, template = write_jsonl(tmp_path / "a.jsonl", records), f"Q: {{q}}{end}{{a}}."
    expected = [[*oracle.encode(f"Q: {one['q']}").ids, 50256, *oracle.encode(f"{one['a']}.").ids] for one in records]
    summary = tokcli.encode_files(path, gpt2, template=template, output=tmp_path / "o.jsonl", resume=True, strict=True)
    assert [row["input_ids"] for row in jsonl_records((tmp_path / "o.jsonl").read_text())] == expected
    assert summary.bytes == sum(len(template.format(**record).encode()) for record in records)
    assert json.loads((tmp_path / "o.jsonl.manifest.json").read_text())["settings"]["reading"]["template"] == template
    batches = tokcli.padded_batches(gpt2, path, template=template, batch_size=1)
    assert [batch["input_ids"][0].tolist() for batch in batches] == expected
    assert "--allow-special" in call("encode", path, "-t", gpt2, "--template", template, "--chunk", 9, status=2).err


def test_one_sources_template_allows_nothing_in_another(gpt2, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "a <|endoftext|> b"}, *PLAIN])
    tokcli.encode_files([{"path": path, "template": "{text}<|endoftext|>"}, path], gpt2, output=tmp_path / "o.jsonl")
    assert [row["input_ids"].count(50256) for row in jsonl_records((tmp_path / "o.jsonl").read_text())] == [1] * 3 + [
        0
    ] * 3


STORIES = "One day.\n<|endoftext|>\nAnother day.\n"
MEANT = {
    "a.txt": STORIES.encode(),
    "crlf.txt": STORIES.replace("\n", "\r\n").encode(),
    "a.txt.gz": gzip.compress(STORIES.encode()),
    "late.txt": PROSE.read_bytes() * 200 + STORIES.encode() + PROSE.read_bytes() * 200,
    "inline.txt": b"One day.<|endoftext|>Another day.<|endoftext|>The last",
    "a.jsonl": b'{"text": "a<|endoftext|>"}\n{"text": "b\\u003c|endoftext|>"}\n{"text": "c"}\n',
}


@pytest.mark.parametrize("name", [*MEANT, "a.parquet"])
def test_tokens_that_seem_meant_are_a_stop(name, gpt2, tmp_path):
    if name in MEANT:
        (tmp_path / name).write_bytes(MEANT[name])
    else:
        pyarrow.parquet.write_table(pyarrow.table({"text": [STORIES, "a", "b"]}), tmp_path / name)
    command = "encode", PROSE, tmp_path / name, "-t", gpt2, "-o", tmp_path / "out/train.bin", "--shard-tokens", 99
    command = command[:1] + command[1 + (name == "late.txt") :]  # Of each later input, less is sampled.
    refused = call(*command, status=1).err
    assert name in refused and "--allow-special '<|endoftext|>'" in refused and "--literal-special" in refused
    assert not (tmp_path / "out").exists()
    with pytest.raises(tokcli.InputError, match="literal_special=True"):
        list(tokcli.causal_batches(gpt2, tmp_path / name, batch_size=1, length=8))
    if name != "late.txt":
        call(*command, "--literal-special", "--strict")
        call(*command, "--allow-special", "<|endoftext|>", "--strict")
        assert "warning" in call(*command, "--allow-lossy").err


def test_a_pipe_and_an_iterator_are_checked_too(gpt2):
    refused = run("encode", "-t", gpt2, "--format", "bin", stdin=STORIES, status=1)
    assert "stands alone on a line" in refused.err and not refused.stdout
    for texts in (iter([STORIES]), [STORIES]):
        with pytest.raises(tokcli.InputError, match="alone on a line"):
            list(tokcli.padded_batches(gpt2, texts=texts, batch_size=1))
    piped = run("encode", "-t", gpt2, "--format", "bin", "--strict", stdin=PROSE.read_bytes() * 600).stdout
    assert np.frombuffer(piped, "<u2").tolist() == tokcli.load(gpt2).encode(PROSE.read_text() * 600, eos=True)


def test_a_separator_is_no_text(gpt2, tmp_path):
    (tmp_path / "a.txt").write_text(STORIES)
    assert len(rows(tmp_path / "a.txt", "-t", gpt2, "--separator", "<|endoftext|>")) == 2


def test_a_mention_is_no_stop(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join([*lines_of(PROSE), 'END = "<|endoftext|>"', "more"]))
    assert rows(tmp_path / "a.txt", "-t", hub_file(GPT2), "--pack", 4096)[0].count(50256) == 1


def test_a_special_token_that_a_merge_makes_stays_text_too(tmp_path, backend):
    model = {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2, "<x>": 3}, "merges": [["a", "b"]]}
    special = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    added = [{"id": 2, "content": "ab", **special}, {"id": 3, "content": "<x>", **special}]
    tokenizer = write_json(tmp_path / "t.json", {"model": model, "added_tokens": added})
    assert rows(write_jsonl(tmp_path / "a.jsonl", [{"text": "bab"}]), "-t", tokenizer, "--literal-special") == [
        [1, 0, 1]
    ]
