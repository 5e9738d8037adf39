"""datatrove's own reader opens our ds files, and its writer makes the same."""

import numpy as np
import pytest
from mixtures import documents, files_in, write_source
from support import GPT2, call, hub_file, optional_module, read_json

import tokcli

TEXTS = documents("a", 900)


@pytest.fixture
def written(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    call("convert", trained, "model/")
    write_source(tmp_path / "a.jsonl", TEXTS)
    return [[*row, tokcli.load(trained).eos_id] for row in tokcli.load(trained).encode_batch(TEXTS)]


@pytest.mark.slow
@pytest.mark.parametrize("width", [2, 4])
def test_datatrove_reads_the_ids_and_the_positions(width, written, tmp_path):
    optional_module("torch")
    reader = optional_module("datatrove.utils.dataset").DatatroveFolderDataset
    call("encode", "a.jsonl", "-t", "model", "--format", "ds", "--dtype", f"uint{8 * width}", "-o", "out/")
    dataset = reader(str(tmp_path / "out"), 63, filename_pattern="*.ds", token_size=width, return_positions=True)
    ids, starts = np.concatenate(written), np.concatenate([np.arange(len(row)) for row in written]) == 0
    assert len(dataset) == len(ids) // 64
    for at in range(len(dataset)):
        assert dataset[at]["input_ids"].tolist() == ids[64 * at : 64 * at + 64].tolist()
        assert (dataset[at]["positions"] == 0).tolist()[1:] == starts[64 * at + 1 : 64 * at + 64].tolist()


@pytest.mark.slow
def test_datatrove_writes_the_same_files(written, tmp_path):
    kind = optional_module("datatrove.pipeline.tokens.tokenizer").TokenizedFile
    theirs = kind("theirs", "train.ds", tokenizer_name_or_path="model", save_final_metadata=True)
    for row in written:
        theirs.write(row, None)
    theirs.close()
    call("encode", "a.jsonl", "-t", "model/tokenizer.json", "--format", "ds", "-o", "ours/")
    assert files_in(tmp_path / "theirs").items() < files_in(tmp_path / "ours").items()
    assert call("decode", "theirs", "-t", "model", "--skip-special").out.splitlines() == TEXTS


def test_shards_are_decoded_joined_and_replaced(written, tmp_path):
    flags = "a.jsonl", "-t", "model"
    for size in (5_000, 20_000):
        call("encode", *flags, "--format", "ds", "--shard-tokens", size, "-o", "out/", "--strict")
    assert call("decode", "out", "-t", "model", "--skip-special", "--strict").out.splitlines() == TEXTS
    call("convert", "out", "joined.ds")
    call("encode", *flags, "-o", "whole.ds")
    for suffix in ("", ".index", ".metadata"):
        assert (tmp_path / f"joined.ds{suffix}").read_bytes() == (tmp_path / f"whole.ds{suffix}").read_bytes()
    (tmp_path / "whole.ds.index").write_bytes((tmp_path / "whole.ds.index").read_bytes()[:-8])
    (tmp_path / "whole.ds.manifest.json").unlink()
    assert "does not fit" in call("decode", "whole.ds", "-t", "model", status=1).err


@pytest.mark.parametrize("flags", [[], ["--shard-tokens", 5000]], ids=str)
def test_the_held_out_split_is_where_no_loader_takes_it(flags, written, tmp_path):
    command = "encode", "a.jsonl", "-t", "model", "--format", "ds", *flags, "--resume", "--strict", "-o", "out/"
    call(*command, "--val-fraction", 0.3)
    splits = read_json(tmp_path / "out/manifest.json")["splits"]
    for folder, split in (("out", "train"), ("out/val", "val")):
        assert sum(path.stat().st_size for path in (tmp_path / folder).glob("*.ds")) == 2 * splits[split]["tokens"]
        assert len(list(tokcli.padded_batches("model", folder, batch_size=1))) == splits[split]["documents"]
    decoded = [call("decode", name, "-t", "model", "--skip-special", "--strict").out for name in ("out", "out/val")]
    assert sorted("".join(decoded).splitlines()) == sorted(TEXTS)
    assert "up to date" in call(*command, "--val-fraction", 0.3).err
    call("convert", "out", "joined/", "--strict")
    assert call("decode", "joined/val/val.ds", "-t", "model", "--skip-special").out == decoded[1]
    call(*command)
    assert not list(tmp_path.glob("out/val/*"))


@pytest.mark.slow
def test_datatrove_finds_no_held_out_token(written, tmp_path):
    optional_module("torch")
    reader = optional_module("datatrove.utils.dataset").DatatroveFolderDataset
    call("encode", "a.jsonl", "-t", "model", "--format", "ds", "--val-fraction", 0.3, "-o", "out/")
    splits = read_json(tmp_path / "out/manifest.json")["splits"]
    for folder, split in (("out", "train"), ("out/val", "val")):
        assert len(reader(str(tmp_path / folder), 7)) == splits[split]["tokens"] // 8


@pytest.mark.parametrize("name", ["my.json", "my.tiktoken", "absolute", "object", f"{GPT2}@main"])
def test_the_metadata_names_a_tokenizer_that_loads(name, written, trained, tmp_path):
    from transformers import AutoTokenizer

    if name.startswith("my."):
        call("convert", trained, name)
    elif "@" in name:
        hub_file(GPT2)
    given = {"absolute": tmp_path / "model", "object": tokcli.load(trained)}.get(name, name)
    tokcli.encode_files("a.jsonl", given, format="ds", output=f"{tmp_path}/out/", strict=True)
    stored = (tmp_path / "out/train.ds.metadata").read_text().partition("|")[0]
    ids = np.fromfile(tmp_path / "out/train.ds", "<u2").tolist()
    expected = AutoTokenizer.from_pretrained(stored)(TEXTS[0])["input_ids"]
    assert (ids[: len(expected)], stored.startswith("/")) == (expected, False)
    assert list(tokcli.padded_batches(given, "out", batch_size=900))
