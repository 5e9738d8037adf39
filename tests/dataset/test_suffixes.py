"""An output is what its name says, to other programs too."""

import bz2
import gzip
import hashlib
import json
import lzma

import pyarrow.parquet
import pytest
import xxhash
from support import PROSE, call, hf, jsonl_records, lines_of, optional_module, read_json, write_jsonl

import tokcli


def unzstd(data):
    return pyarrow.input_stream(pyarrow.py_buffer(data), compression="zstd").read()


UNPACK = {".gz": gzip.decompress, ".bz2": bz2.decompress, ".xz": lzma.decompress, ".zst": unzstd}


@pytest.mark.parametrize("compression", UNPACK)
@pytest.mark.parametrize("suffix", [".jsonl", ".txt", ".bin", ".npy"])
def test_a_compressed_output(suffix, compression, trained, tmp_path):
    plain, packed = tmp_path / f"a{suffix}", tmp_path / f"a{suffix}{compression}"
    for path in (plain, packed):
        call("encode", PROSE, "-t", trained, "--strict", "-o", path)
    assert UNPACK[compression](packed.read_bytes()) == plain.read_bytes()
    call("decode", packed, "-t", trained, "--skip-special", "--strict", "-o", text := tmp_path / f"text{compression}")
    assert UNPACK[compression](text.read_bytes()) == PROSE.read_bytes()


@pytest.mark.parametrize("name", ["web.jsonl.gz", "web.bin.zst", "web.parquet"])
def test_shards_resume_and_threads(name, trained, tmp_path, monkeypatch):
    def written(folder, *flags):
        (tmp_path / folder).mkdir(exist_ok=True)
        err = call("encode", PROSE, "-t", trained, "--shard-tokens", 300, *flags, "-o", tmp_path / folder / name).err
        return {path.name: path.read_bytes() for path in (tmp_path / folder).iterdir()}, err

    files, _ = written("one", "-j", 1)
    assert f"web_000002{name[3:]}" in files
    for shard in json.loads(files[f"{name}.manifest.json"])["shards"]:
        assert shard["files"][0]["xxh3_128"] == xxhash.xxh3_128_hexdigest(files[shard["files"][0]["name"]])
    monkeypatch.setenv("TOKCLI_BLOCK_SIZE", "100")
    assert written("many", "-j", 4)[0] == files
    assert "up to date" in written("many", "--resume")[1]
    (tmp_path / "many" / f"web_000001{name[3:]}").unlink()
    assert written("many", "--resume")[0] == files
    assert (
        call("decode", tmp_path / "many" / f"{name}.manifest.json", "-t", trained, "--skip-special").stdout
        == PROSE.read_bytes()
    )


def test_datasets_loads_parquet_and_compressed_rows(trained, tmp_path):
    datasets = optional_module("datasets")
    expected = [encoding.ids for encoding in hf(trained).encode_batch(lines_of(PROSE))]
    call("encode", PROSE, "-t", trained, "--format", "parquet", "--shard-tokens", 500, "-o", f"{tmp_path}/shards/")
    call("encode", PROSE, "-t", trained, "-o", tmp_path / "a.jsonl.gz")
    paths, cache = sorted(map(str, tmp_path.glob("shards/*.parquet"))), str(tmp_path / "cache")
    assert list(datasets.Dataset.from_parquet(paths, cache_dir=cache)["input_ids"]) == expected
    assert list(datasets.Dataset.from_json(str(tmp_path / "a.jsonl.gz"), cache_dir=cache)["input_ids"]) == expected


@pytest.mark.parametrize("flags", [["--offsets"], ["--target-field", "other"], ["--max-length", 9, "--pad"]], ids=str)
def test_parquet_has_the_columns_of_json_lines(flags, trained, tmp_path):
    records = write_jsonl(tmp_path / "in.jsonl", [{"text": line, "other": line[::-1]} for line in lines_of(PROSE)])
    for name in ("a.jsonl", "a.parquet"):
        call("encode", records, "-t", trained, *flags, "-o", tmp_path / name)
    rows = pyarrow.parquet.read_table(tmp_path / "a.parquet").to_pylist()
    assert rows == jsonl_records((tmp_path / "a.jsonl").read_text())


@pytest.mark.parametrize("name", ["x.json", "x.csv", "x.pt", "x.arrow", "x.zip", "x.h5"])
def test_a_suffix_that_promises_something_else(name, trained, tmp_path):
    command = ["encode", PROSE, "-t", trained, "-q", "-o", tmp_path / name]
    assert f"what {name[1:]} promises" in call(*command, status=2).err
    assert not list(tmp_path.iterdir())
    assert call(*command, "--allow-lossy").err.startswith("tokcli: warning: ")


def test_a_format_against_the_suffix(trained, tmp_path):
    assert (
        "promises" in call("encode", PROSE, "-t", trained, "--format", "bin", "-o", tmp_path / "a.jsonl", status=2).err
    )


def test_a_compressed_tokenizer_loads(trained, tmp_path):
    tokcli.load(trained).save(tmp_path / "t.json.gz")
    assert json.loads(gzip.decompress((tmp_path / "t.json.gz").read_bytes())) == read_json(trained)
    assert tokcli.load(tmp_path / "t.json.gz").vocab == tokcli.load(trained).vocab


@pytest.mark.parametrize("format_", ["bin", "llmc", "npy", "megatron"])
@pytest.mark.parametrize("checksum", ["sha256", "xxh3"])
def test_checksums_of_blocks_that_are_written_in_any_order(checksum, format_, trained, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKCLI_BLOCK_SIZE", "64")
    call("encode", PROSE, "-t", trained, "-j", 8, "--format", format_, "--checksum", checksum, "-o", tmp_path / "a")
    manifest = read_json(next(tmp_path.glob("*manifest.json")))
    key, digest = ("sha256", hashlib.sha256) if checksum == "sha256" else ("xxh3_128", xxhash.xxh3_128)
    for entry in manifest["shards"][0]["files"]:
        assert entry[key] == digest((tmp_path / entry["name"]).read_bytes()).hexdigest()
    assert manifest["inputs"][0]["xxh3_128"] == xxhash.xxh3_128(PROSE.read_bytes()).hexdigest()
    call("decode", tmp_path, "-t", trained, "--strict", "-j", 8)
