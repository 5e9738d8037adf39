"""A loss that was chosen is a warning, which --strict makes a failure and --summary writes down."""

import pytest
from support import CODE, CORPORA, PROSE, call, hub_file, read_json, write_jsonl


@pytest.fixture
def records(tmp_path):
    """Its second line is no record."""
    (path := tmp_path / "a.jsonl").write_text('{"text": "the ferry"}\n{"txt": "late"}\n{"text": "a boat"}\n')
    return path


@pytest.mark.parametrize("name", ["train", "encode", "encode-bin", "decode", "inspect", "convert"])
def test_strict_fails_at_a_warning_and_replaces_nothing(name, records, trained, tmp_path):
    output, summary = (
        tmp_path / {"encode-bin": "out.bin", "decode": "out.pt"}.get(name, "out"),
        tmp_path / "summary.json",
    )
    skipping = [records, "--errors", "skip"]
    command = {
        "train": ["train", PROSE, *skipping, "--vocab-size", 300, "-o", output],
        "encode": ["encode", *skipping, "-t", trained, "-o", output],
        "encode-bin": ["encode", *skipping, "-t", trained, "--eos", "-o", output],
        "decode": ["decode", "--text", "1", "-t", trained, "--allow-lossy", "-o", output],
        "inspect": ["inspect", trained, "--corpus", *skipping, "--html", output],
        "convert": ["convert", trained, output, "--to", "hf", "--verify", *skipping],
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


def test_a_flag_that_is_given_twice(trained, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"question": "why", "answer": "the ferry"}])
    refused = call("encode", path, "-t", trained, "--field", "question", "--field", "answer", status=2).err
    assert "--field is given as 'question' and as 'answer'" in refused and "--template" in refused
    assert call("encode", path, "-t", trained, "-q", "--field", "answer", "--field", "answer").err == ""


@pytest.mark.parametrize(
    ("name", "text", "loss"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "a\x04b\x04", "2 characters dropped"),
        ("google-t5/t5-small", "the 日本 and 語 <unk>", "2 pieces of the text became UNK"),
    ],
)
def test_the_models_own_loss_is_counted(name, text, loss, tmp_path, backend):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "plain"}, {"text": text}, {"text": "plain"}])
    for flags in ([], ["--format", "bin", "--allow-special", "all"]):
        (warning,) = call("encode", path, "-t", hub_file(name), "-q", *flags).err.splitlines()
        assert loss in warning and "a.jsonl: line 2" in warning


@pytest.mark.parametrize(
    "flags",
    [
        "--max-length 40 --overflow drop --format jsonl",
        "--min-length 30 --format jsonl",
        "--pack 16",
        "--max-tokens 1M --format bin",
        "--dtype uint32 --format llmc",
        "--target-field text --field text --max-length 40",
    ],
)
def test_what_was_asked_for_passes_strict(flags, trained):
    assert call("encode", CORPORA / "documents.jsonl", "-t", trained, *flags.split(), "--strict").stdout
