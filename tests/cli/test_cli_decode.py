"""What decode reads, and what it writes."""

import pytest
from support import CORPORA, call, jsonl_records

DOCUMENTS = CORPORA / "documents.jsonl"
TEXTS = [record["text"] for record in jsonl_records(DOCUMENTS.read_text(encoding="utf-8"))]


@pytest.mark.parametrize("name", ["a.bin", "a.npy", "a.jsonl", "a.parquet", "a.ids"])
def test_a_jsonl_output_has_a_record_for_each_document(name, trained, tmp_path):
    call("encode", DOCUMENTS, "-t", trained, "-o", tmp_path / name)
    call("decode", tmp_path / name, "-t", trained, "--skip-special", "-o", tmp_path / "back.jsonl", "--strict")
    assert jsonl_records((tmp_path / "back.jsonl").read_text(encoding="utf-8")) == [{"text": text} for text in TEXTS]


def test_format_names_the_output(trained, tmp_path):
    call("encode", DOCUMENTS, "-t", trained, "-o", tmp_path / "a.ids")
    records = jsonl_records(call("decode", tmp_path / "a.ids", "-t", trained, "--format", "jsonl").out)
    assert [record["text"] for record in records] == TEXTS
    call("decode", tmp_path / "a.ids", "-t", trained, "--format", "text", "-o", tmp_path / "plain.jsonl")
    assert (tmp_path / "plain.jsonl").read_text(encoding="utf-8") == "".join(f"{text}\n" for text in TEXTS)


def test_a_format_that_could_be_either_sides_is_not_guessed(trained, tmp_path):
    call("encode", DOCUMENTS, "-t", trained, "-o", tmp_path / "a.jsonl")
    command = "decode", tmp_path / "a.jsonl", "-t", trained, "--format", "jsonl"
    assert "--input-format jsonl" in call(*command, status=2).err
    assert len(jsonl_records(call(*command, "--input-format", "jsonl").out)) == len(TEXTS)


@pytest.mark.parametrize("name", ["pairs.jsonl", "pairs.parquet"])
def test_preference_pairs_decode(name, model, tmp_path):
    tokenizer, _, path = model("smollm2")
    call("encode", CORPORA / "preferences.jsonl", "--chat", "-t", path, "-o", tmp_path / "rows.jsonl")
    call("encode", CORPORA / "preferences.jsonl", "--chat", "-t", path, "-o", tmp_path / name)
    rows = jsonl_records((tmp_path / "rows.jsonl").read_text())
    pairs = [{side: tokenizer.decode(row[f"{side}_ids"]) for side in ("chosen", "rejected")} for row in rows]
    assert call("decode", tmp_path / name, "-t", path).out == "".join(
        f"{one}\n" for pair in pairs for one in pair.values()
    )
    call("decode", tmp_path / name, "-t", path, "-o", tmp_path / "back.jsonl")
    assert jsonl_records((tmp_path / "back.jsonl").read_text(encoding="utf-8")) == pairs


@pytest.mark.parametrize("name", ["sft.jsonl", "sft.parquet"])
def test_the_labels_decode_to_what_is_learned(name, model, tmp_path):
    path = model("smollm2")[2]
    call("encode", CORPORA / "chats.jsonl", "--chat", "-t", path, "-o", tmp_path / name)
    assert call("decode", tmp_path / name, "-t", path, "--field", "labels").out.splitlines() == [
        "At 6:35, if the cook is on board.<|im_end|>",
        "Environ 2 900.<|im_end|>Trois cent douze.<|im_end|>",
    ]
    assert "input_ids" in call("decode", tmp_path / name, "-t", path, "--field", "absent", status=1).err
