"""datatrove's own reader opens our ds files, and its writer makes the same."""

import numpy as np
import pytest
from mixtures import documents, files_in, write_source
from support import call, optional_module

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
    call("encode", "a.jsonl", "-t", "model", "--eos", "--format", "ds", "--dtype", f"uint{8 * width}", "-o", "out/")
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
    call("encode", "a.jsonl", "-t", "model/tokenizer.json", "--eos", "--format", "ds", "-o", "ours/")
    assert files_in(tmp_path / "theirs").items() < files_in(tmp_path / "ours").items()
    assert call("decode", "theirs", "-t", "model", "--skip-special").out.splitlines() == TEXTS


def test_shards_are_decoded_joined_and_replaced(written, tmp_path):
    flags = "a.jsonl", "-t", "model", "--eos"
    for size in (5_000, 20_000):
        call("encode", *flags, "--format", "ds", "--shard-tokens", size, "-o", "out/", "--strict")
    assert call("decode", "out", "-t", "model", "--skip-special", "--strict").out.splitlines() == TEXTS
    call("convert", "out", "joined.ds")
    call("encode", *flags, "-o", "whole.ds")
    for suffix in ("", ".index", ".metadata"):
        assert (tmp_path / f"joined.ds{suffix}").read_bytes() == (tmp_path / f"whole.ds{suffix}").read_bytes()
    (tmp_path / "whole.ds.index").write_bytes((tmp_path / "whole.ds.index").read_bytes()[:-8])
    assert "does not fit" in call("decode", "whole.ds", "-t", "model", status=1).err
