"""Whatever changes the data is a warning, which --strict makes a failure and --summary writes down."""

import pytest
from support import CODE, PROSE, call, hub_file, read_json, write_jsonl


@pytest.fixture
def records(tmp_path):
    """Its second line is no record."""
    (path := tmp_path / "a.jsonl").write_text('{"text": "the ferry"}\n{"txt": "late"}\n{"text": "a boat"}\n')
    return path


@pytest.mark.parametrize("name", ["train", "encode", "encode-bin", "decode", "inspect", "convert"])
def test_strict_fails_at_a_warning_and_replaces_nothing(name, records, trained, tmp_path):
    output, summary = tmp_path / ("out.bin" if name == "encode-bin" else "out"), tmp_path / "summary.json"
    skipping = [records, "--errors", "skip"]
    command = {
        "train": ["train", PROSE, *skipping, "--vocab-size", 300, "-o", output],
        "encode": ["encode", *skipping, "-t", trained, "-o", output],
        "encode-bin": ["encode", *skipping, "-t", trained, "--eos", "-o", output],
        "decode": ["decode", "--text", "1", "-t", "other", "-t", trained, "-o", output],
        "inspect": ["inspect", trained, "--corpus", *skipping, "--html", output],
        "convert": ["convert", trained, output, "--to", "gguf", "--to", "hf"],
    }[name] + ["-q", "--summary", summary]
    output.write_text("old")
    assert "warning" in call(*command, "--strict", status=1).err
    assert output.read_text() == "old"
    assert read_json(summary)["error"] and len(read_json(summary)["warnings"]) == 1
    shown = call(*command).err
    assert output.read_bytes() != b"old"
    assert read_json(summary)["error"] is None
    assert shown.splitlines() == [f"tokcli: warning: {warning}" for warning in read_json(summary)["warnings"]] != []


def test_a_skipped_record_has_a_count_and_a_place(records, trained):
    warning = call("encode", records, "-t", trained, "--errors", "skip", "-q").err
    assert "skipped 1 bad record" in warning and "a.jsonl: line 2" in warning


def test_the_summary_has_each_sources_figures(trained, tmp_path):
    call("encode", PROSE, CODE, "-t", trained, "--count", "--summary", tmp_path / "s.json")
    summary = read_json(tmp_path / "s.json")
    assert (summary["format"], summary["version"]) == ("tokcli-summary", 1)
    assert summary["sources"] == [
        {"name": str(path), "documents": 1, "bytes": path.stat().st_size}
        | {"tokens": int(call("encode", path, "-t", trained, "--count").out)}
        for path in (PROSE, CODE)
    ]


def test_a_wrong_checksum_fails_a_strict_decode(trained, tmp_path):
    call("encode", PROSE, "-t", trained, "-o", ids := tmp_path / "a.bin")
    ids.write_bytes(ids.read_bytes()[2:] + ids.read_bytes()[:2])
    command = "decode", ids, "-t", trained, "-q", "-o", tmp_path / "a.txt"
    assert "checksum" in call(*command, "--strict", status=1).err
    assert not (tmp_path / "a.txt").exists()
    assert "checksum" in call(*command).err


def test_a_flag_that_is_given_twice(trained, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"question": "why", "answer": "the ferry"}])
    result = call("encode", path, "-t", trained, "-q", "--field", "question", "--field", "answer")
    assert "--field is given more than once" in result.err and "--template" in result.err
    assert result.out == call("encode", "--text", "the ferry", "-t", trained).out
    assert call("encode", path, "-t", trained, "-q", "--field", "answer", "--field", "answer").err == ""


def test_text_that_spells_the_separator(trained, tmp_path):
    (text := tmp_path / "a.txt").write_text("plain\n<s>struck</s> and <s>more</s> text\n")
    command = "encode", text, "-t", trained, "--unit", "line", "--eos", "-q", "-o", tmp_path / "a.bin"
    warning = call(*command).err
    assert "4 special tokens" in warning and "line 2" in warning and "--literal-special" in warning
    assert read_json(tmp_path / "a.bin.manifest.json")["spelled_special_tokens"] == 4
    assert call(*command, "--literal-special").err == ""
    assert "spelled_special_tokens" not in read_json(tmp_path / "a.bin.manifest.json")


@pytest.mark.parametrize("blank_lines", [0, 5000])
def test_rendered_text_that_would_get_a_second_bos(tmp_path, blank_lines):
    (text := tmp_path / "a.txt").write_text("plain\n<s>[INST] Hi [/INST]\n" + "\n" * blank_lines + "<s>\n")
    command = "encode", text, "-t", hub_file("FacebookAI/roberta-base"), "-q"
    (warning,) = call(*command).err.splitlines()
    assert "two BOS tokens start 2 documents" in warning and "line 2" in warning and "--no-add-special" in warning
    assert call(*command, "--no-add-special").err == ""


def test_training_on_text_that_spells_an_unknown_marker(tmp_path):
    (text := tmp_path / "a.txt").write_text(PROSE.read_text().replace("\n", "<|endoftext|>\n"))
    command = "train", text, "--vocab-size", 300, "-q", "-o", tmp_path / "t.json"
    warning = call(*command).err
    assert "<|endoftext|>" in warning and "--special" in warning
    assert call(*command, "--special", "<|endoftext|>").err == ""
