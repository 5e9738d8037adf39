"""Reading and writing a bucket, on a real S3 server on loopback."""

import gzip
import itertools
import os
import subprocess
import time

import pytest
from mixtures import documents, files_in, write_source
from servers import flaky_proxy, s3_server
from support import PROSE, TOKCLI, call, optional_module, refusal

import tokcli
from tokcli.core.limits import LIMITS
from tokcli.storage.output import sole_writer
from tokcli.storage.remote import clients, store

TEXTS = documents("a", 5000)
_numbers = itertools.count()


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    optional_module("moto")
    s3fs = optional_module("s3fs")
    with s3_server(tmp_path_factory.mktemp("s3")) as env, pytest.MonkeyPatch.context() as patch:
        for name, value in env.items():
            patch.setenv(name, value)
        yield s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)
        clients._clients.clear()


@pytest.fixture
def bucket(s3):
    LIMITS.remote_piece, LIMITS.lock_beat = 200_000, 0.2
    s3.mkdir(name := f"bucket-{next(_numbers)}")
    return f"s3://{name}"


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    directory = tmp_path_factory.mktemp("corpus")
    lines = write_source(directory / "a.jsonl", TEXTS).read_bytes()
    (directory / "b").mkdir()
    (directory / "b/c d.jsonl.gz").write_bytes(gzip.compress(lines))
    return directory


def objects_in(s3, url):
    return {os.path.basename(name): s3.cat_file(name) for name in sorted(s3.find(url))}


@pytest.mark.parametrize(
    "flags",
    [
        "--format bin --shard-tokens 200k --val-fraction 0.01",
        "--format megatron --shuffle --shard-tokens 300k",
        "--format ds --shard-tokens 400k",
        "--format parquet --shard-tokens 400k",
    ],
)
@pytest.mark.slow
def test_from_a_bucket_to_a_bucket_gives_the_local_files(flags, s3, bucket, corpus, trained, tmp_path):
    s3.put(f"{corpus}/", f"{bucket}/in/", recursive=True)
    for source, output in ((f"{bucket}/in", f"{bucket}/out/"), (corpus, f"{tmp_path}/")):
        call("encode", source, "-t", trained, "--eos", *flags.split(), "-o", output)
    ours, local = objects_in(s3, f"{bucket}/out"), files_in(tmp_path)
    if "--shuffle" in flags:  # A source is named by its URL.
        ours["manifest.json"] = ours["manifest.json"].replace(f"{bucket}/in".encode(), corpus.name.encode())
    assert ours == local
    assert (
        call("decode", f"{bucket}/out/", "-t", trained, "--strict").stdout
        == call("decode", tmp_path, "-t", trained).stdout
    )


def test_the_manifest_comes_last_and_a_second_run_replaces_the_whole(s3, bucket, corpus, trained, monkeypatch):
    command = "encode", corpus, "-t", trained, "--eos", "--format", "bin", "-o", f"{bucket}/out/"
    call(*command, "--shard-tokens", "150k")
    old, moved, move = objects_in(s3, bucket), [], store.RemoteStore.move

    def watched(self, url, name):
        assert not s3.exists(f"{bucket}/out/manifest.json")
        moved.append(os.path.basename(name))
        move(self, url, name)

    monkeypatch.setattr(store.RemoteStore, "move", watched)
    call(*command, "--shard-tokens", "400k")
    new = objects_in(s3, bucket)
    assert moved[-1] == "manifest.json" and sorted(moved) == sorted(new) and len(new) < len(old)
    assert "up to date" in call(*command, "--shard-tokens", "400k", "--resume").err


def test_a_failed_run_leaves_the_old_dataset(s3, bucket, corpus, trained, tmp_path):
    flags = "-t", trained, "--eos", "--format", "bin", "--shard-tokens", "100k", "-o", f"{bucket}/out/"
    call("encode", corpus / "a.jsonl", *flags)
    old = objects_in(s3, bucket)
    (tmp_path / "bad.jsonl").write_text("{broken\n")
    call("encode", corpus / "b", corpus / "a.jsonl", tmp_path / "bad.jsonl", *flags, status=1)
    assert {name: data for name, data in objects_in(s3, bucket).items() if name in old or name[0] != "."} == old


@pytest.mark.slow
def test_a_killed_run_is_resumed_in_the_bucket(s3, bucket, corpus, trained, tmp_path):
    command = ["encode", *[str(corpus)] * 6, "-t", str(trained), "--eos", "--format", "bin", "--shard-tokens", "200k"]
    with subprocess.Popen([*TOKCLI, *command, "-o", f"{bucket}/out/"]) as process:
        while process.poll() is None and not s3.exists(f"{bucket}/out/train_000006.bin"):
            time.sleep(0.01)
        process.kill()
    assert "did not finish" in call("decode", f"{bucket}/out/", "-t", trained, status=1).err
    assert "--resume kept" in call(*command, "--resume", "-o", f"{bucket}/out/").err
    call(*command, "-o", f"{tmp_path}/")
    assert objects_in(s3, bucket) == files_in(tmp_path)


def test_a_second_writer_and_a_strangers_file_are_refused(s3, bucket, trained):
    command = (
        "encode",
        PROSE,
        "-t",
        trained,
        "--unit",
        "line",
        "--eos",
        "--val-fraction",
        0.1,
        "-o",
        f"{bucket}/train.bin",
    )
    with sole_writer(f"{bucket}/train.bin"):
        assert "another run is writing" in call(*command, status=1).err
    s3.pipe_file(f"{bucket}/val.bin", b"mine")
    assert "would be lost" in call(*command, status=1).err
    assert objects_in(s3, bucket) == {"val.bin": b"mine"}
    assert (
        "is an input too" in call("encode", f"{bucket}/val.bin", "-t", trained, "-o", f"{bucket}/val.bin", status=2).err
    )


def test_an_object_that_changes_meanwhile_is_an_error(s3, bucket, corpus, trained, monkeypatch):
    data, read = (corpus / "a.jsonl").read_bytes(), clients.Client.read
    s3.pipe_file(url := f"{bucket}/a.jsonl", data)

    def changing(self, entry, start, end):
        if start == 400_000:
            s3.pipe_file(url, data.replace(b"a1", b"b1"))
        return read(self, entry, start, end)

    monkeypatch.setattr(clients.Client, "read", changing)
    assert "has changed while it was read" in call("encode", url, "-t", trained, status=1).err


def test_tokenizers_and_plain_outputs(s3, bucket, corpus, tmp_path):
    s3.put(f"{corpus}/", f"{bucket}/in/", recursive=True)
    for source, output in ((f"{bucket}/in/*.jsonl", f"{bucket}/model/"), (corpus / "a.jsonl", f"{tmp_path}/")):
        call("train", source, "--vocab-size", 400, "-o", output)
    ours = objects_in(s3, f"{bucket}/model")
    assert ours | {"training.json": ours["training.json"].replace(f"{bucket}/in/".encode(), b"")} == files_in(tmp_path)
    call("convert", f"{bucket}/model", f"{bucket}/model.tiktoken")
    call("encode", PROSE, "-t", f"{bucket}/model.tiktoken", "-o", f"{bucket}/ids.jsonl.gz")
    call("decode", f"{bucket}/ids.jsonl.gz", "-t", f"{bucket}/model/tokenizer.json", "-o", f"{bucket}/prose.txt")
    assert s3.cat_file(f"{bucket}/prose.txt") == PROSE.read_bytes()


def test_batches_read_shards_from_a_bucket(bucket, corpus, trained):
    call(
        "encode",
        corpus / "a.jsonl",
        "-t",
        trained,
        "--eos",
        "--format",
        "npy",
        "--shard-tokens",
        "200k",
        "-o",
        f"{bucket}/",
    )
    tokenizer = tokcli.load(trained)
    ranks = (tokcli.padded_batches(tokenizer, bucket, batch_size=1, rank=rank, world_size=2) for rank in range(2))
    assert [tokenizer.decode(batch["input_ids"][0]) for step in zip(*ranks, strict=True) for batch in step] == TEXTS


@pytest.mark.parametrize(("method", "name"), [("HEAD", "in.txt"), ("GET", "in.txt"), ("PUT", "out"), ("PUT", ".lock")])
def test_a_failing_bucket_is_asked_again(method, name, s3, bucket, trained, monkeypatch):
    s3.put_file(PROSE, f"{bucket}/in.txt")
    command, failed = ("encode", f"{bucket}/in.txt", "-t", trained, "-o", f"{bucket}/out"), []

    def fault(asked, path):
        return asked == method and path.endswith(name) and len(failed) < 20 and not failed.append(path) and 500

    with flaky_proxy(os.environ["AWS_ENDPOINT_URL"]) as proxy, monkeypatch.context() as patch:
        proxy.fault = fault
        LIMITS.longest_wait = 0.001
        patch.setenv("AWS_ENDPOINT_URL_S3", proxy.url)
        patch.setenv("AWS_MAX_ATTEMPTS", "1")
        patch.setattr(clients, "_clients", {})
        patch.setenv("TOKCLI_RETRIES", "2")
        assert "(HTTP 500); try again later, or raise TOKCLI_RETRIES" in call(*command, status=1).err
        patch.setenv("TOKCLI_RETRIES", "50")
        call(*command)
    assert len(failed) == 20
    assert objects_in(s3, bucket) == {"in.txt": PROSE.read_bytes(), "out": call("encode", PROSE, "-t", trained).stdout}


def test_missing_buckets_and_credentials_are_named(s3, bucket, trained):
    assert "no such file" in call("encode", f"{bucket}/nothing.txt", "-t", trained, status=1).err
    assert "bucket does not exist" in call("encode", PROSE, "-t", trained, "-o", "s3://nothing/a.bin", status=1).err
    no_keys = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}
    assert "FSSPEC_S3_ANON" in refusal("encode", f"{bucket}/a.txt", "-t", trained, env=no_keys)
