"""Inputs and tokenizers at web addresses and on the Hub, from servers on loopback that misbehave."""

import gzip
import io
import itertools
import os
import random
import shutil
import tarfile
import time
import zipfile
from types import SimpleNamespace

import pyarrow
import pyarrow.parquet
import pytest
from mixtures import documents, files_in, write_source
from servers import web_server
from support import call, read_json, refusal, run

import tokcli
from tokcli.core.limits import LIMITS
from tokcli.storage.remote import failures

TEXTS = documents("a", 6000)
NAMES = ["a.txt", "a.jsonl", "a.jsonl.gz", "a.parquet", "a.zip", "a.tar.gz", "a.arrow", "a.csv", "empty.txt"]


@pytest.fixture(scope="module")
def site(tmp_path_factory, trained):
    root = tmp_path_factory.mktemp("site")
    (data := root / "data").mkdir()
    (data / "a.txt").write_text("\n".join(TEXTS))
    (data / "a.csv").write_text("\n".join(["text", *TEXTS]))
    (data / "empty.txt").touch()
    lines = write_source(data / "a.jsonl", TEXTS).read_bytes()
    (data / "a.jsonl.gz").write_bytes(gzip.compress(lines))
    rng = random.Random(0)
    table = pyarrow.table({"noise": [rng.randbytes(1000) for _ in TEXTS], "text": TEXTS})
    pyarrow.parquet.write_table(table, data / "a.parquet", row_group_size=1000)
    with pyarrow.ipc.new_file(data / "a.arrow", table.schema) as writer:
        writer.write_table(table, 500)
    with zipfile.ZipFile(data / "a.zip", "w") as archive:
        archive.writestr("x/a.jsonl", lines)
    with tarfile.open(data / "a.tar.gz", "w:gz") as archive:
        (info := tarfile.TarInfo("a.jsonl")).size = len(lines)
        archive.addfile(info, io.BytesIO(lines))
    for number, name in enumerate(["b/2.txt", "b/10.txt", "b.c/one two.txt", "a.txt", ".hidden"]):
        (root / "tree" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "tree" / name).write_text(TEXTS[number])
    shutil.copytree(data, root / "hub/owner/name/data")
    call("convert", trained, f"{root}/model/")
    return root


@pytest.fixture
def server(site, monkeypatch):
    LIMITS.remote_piece = 100_000
    LIMITS.first_wait = 0.001
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with web_server(site) as running:
        yield running


def ids(trained, *arguments):
    return call("encode", *arguments, "-t", trained).stdout


@pytest.mark.parametrize("gives_ranges", [True, False])
@pytest.mark.parametrize("name", NAMES)
def test_every_format_gives_the_local_bytes(name, gives_ranges, server, site, trained):
    server.gives_ranges = gives_ranges
    assert ids(trained, f"{server.url}/data/{name}") == ids(trained, site / "data" / name)


@pytest.mark.parametrize("path", ["tree/", "tree/b/*.txt", "data/*.jsonl"])
def test_directories_and_patterns_are_read_in_the_local_order(path, server, site, trained):
    assert ids(trained, f"{server.url}/{path}") == ids(trained, f"{site}/{path}") != b""


def test_a_dataset_and_its_manifest_equal_a_local_runs(server, site, trained, tmp_path):
    for root, name in ((server.url, "remote"), (site, "local")):
        flags = "--eos", "--format", "bin", "--shard-tokens", "100k", "-o", f"{tmp_path}/{name}/"
        ids(trained, f"{root}/data/a.txt", f"{root}/data/a.jsonl.gz", *flags)
    assert files_in(tmp_path / "remote") == files_in(tmp_path / "local")


def test_parquet_fetches_only_its_column_even_for_a_manifest(server, site, trained, tmp_path):
    command = "encode", f"{server.url}/data/a.parquet", "-t", trained, "--eos", "--resume", "-o", tmp_path / "a.bin"
    command += ("--allow-special", "all")  # so that its start is not read once more, to look for special tokens
    call(*command)
    assert server.bytes_sent() < (site / "data/a.parquet").stat().st_size / 8
    assert "up to date" in call(*command).err
    os.utime(site / "data/a.parquet")
    assert "up to date" not in call(*command).err


def test_slices_divide_a_file_and_fetch_about_their_share(server, site, trained):
    url = f"{server.url}/data/a.jsonl"
    parts = [ids(trained, url, "--slice", f"{number}/4") for number in range(3)]
    server.sent.clear()
    parts.append(ids(trained, url, "--slice", "3/4"))
    assert server.bytes_sent() < (site / "data/a.jsonl").stat().st_size / 2
    assert all(parts) and b"".join(parts) == ids(trained, site / "data/a.jsonl")


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet"])
def test_a_dropped_connection_goes_on_from_the_byte_that_it_reached(name, server, site, trained):
    url = f"{server.url}/data/{name}"
    expected, needed = ids(trained, site / "data" / name), ids(trained, url) and server.bytes_sent()
    server.sent.clear()
    server.fault = lambda *request: (9_000,)
    assert ids(trained, url) == expected
    assert server.bytes_sent() <= needed


def test_a_server_without_ranges_is_read_again_and_nothing_comes_twice(server, site, trained):
    drops = iter([None, (200_000,), (100_000,), (500_000,)])
    server.gives_ranges, server.fault = False, lambda *request: next(drops, None)
    assert ids(trained, f"{server.url}/data/a.jsonl") == ids(trained, site / "data/a.jsonl")


@pytest.mark.parametrize("status", [429, 500, 503])
def test_a_busy_server_is_asked_again(status, server, site, trained):
    failed = set()
    server.fault = lambda *request: None if request in failed else failed.add(request) or status
    assert ids(trained, f"{server.url}/data/a.parquet") == ids(trained, site / "data/a.parquet")
    assert len(failed) > 3


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"RateLimit": '"resolvers";r=0;t=280'}, 281),
        ({"RateLimit": '"api"; r=7; t=290, "resolvers"; t=100; r=0', "Retry-After": "5"}, 101),
        ({"Retry-After": "120"}, 120),
    ],
)
def test_a_rate_limit_is_waited_out_and_announced(headers, seconds, server, site, trained, monkeypatch):
    waits = []
    monkeypatch.setattr(failures, "time", SimpleNamespace(sleep=waits.append, monotonic=time.monotonic))
    monkeypatch.setattr(failures, "_announced_until", 0)
    server.fault_headers, server.fault = headers, lambda *request: None if len(waits) > 1 else 429
    result = call("encode", f"{server.url}/data/a.txt", "-t", trained, "--strict", "-q")
    assert (result.stdout, waits) == (ids(trained, site / "data/a.txt"), [seconds] * 2)
    assert result.err == f"tokcli: the server limits requests, and asks for a wait of {seconds} s\n"


@pytest.mark.parametrize(("fault", "words"), [(503, "HTTP 503"), ((0,), "keeps failing"), (403, "access was refused")])
def test_retries_are_bounded_and_no_output_is_left(fault, words, server, trained, tmp_path, monkeypatch):
    tries = itertools.count()
    monkeypatch.setenv("TOKCLI_RETRIES", "3")
    server.fault = lambda path, start, end: (next(tries) >= 0 and fault) if start == 300_000 else None
    result = call("encode", f"{server.url}/data/a.txt", "-t", trained, "-o", tmp_path / "ids.txt", status=1)
    assert words in result.err and "/data/a.txt" in result.err
    assert next(tries) == (1 if fault == 403 else 4)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["a.txt", "a.parquet", "a.jsonl.gz"])
def test_a_file_that_changes_meanwhile_is_an_error(name, server, site, trained):
    server.fault = lambda path, start, end: os.utime(site / "data" / name) if start else None
    assert "has changed while it was read" in call("encode", f"{server.url}/data/{name}", "-t", trained, status=1).err


@pytest.mark.parametrize("name", ["a.jsonl", "missing.jsonl", "a.csv"])
def test_credentials_appear_in_no_message_or_output(name, server, trained, tmp_path):
    url = f"{server.url}/data/{name}?token=SECRET&a=b".replace("//", "//user:SECRET@")
    flags = "--field", "text" if name != "a.csv" else "other", "--weight", f"{url}=2", "--eos", "-o", tmp_path / "a.bin"
    result = call("encode", url, "-t", trained, *flags, "--summary", tmp_path / "s.json", status=int(name != "a.jsonl"))
    trainer = call("train", url, "--vocab-size", 300, "-o", f"{tmp_path}/model/", status=None)
    report = call("inspect", trained, "--corpus", url, "--json", status=None)
    written = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert f"/data/{name}" in result.err
    assert not any(
        b"SECRET" in data for data in (*written, (result.err + trainer.err + report.out + report.err).encode())
    )


@pytest.mark.parametrize("path", ["model/", "model/tokenizer.json", "model/tokenizer.json?signature=x"])
def test_tokenizers(path, server, site):
    assert tokcli.load(f"{server.url}/{path}").encode(TEXTS[5]) == tokcli.load(site / "model").encode(TEXTS[5])


def test_what_is_missing_or_cannot_be_written_is_named(server, trained):
    with pytest.raises(tokcli.TokenizerError, match=r"/nothing\.json: no such file"):
        tokcli.load(f"{server.url}/nothing.json")
    assert "nothing matches" in call("encode", f"{server.url}/data/*.xml", "-t", trained, status=1).err
    assert "only reads" in call("encode", "--text", "a", "-t", trained, "-o", f"{server.url}/a.bin", status=1).err
    assert "unknown protocol" in call("encode", "s4://bucket/a", "-t", trained, status=2).err


@pytest.mark.parametrize(("protocol", "package"), [("s3", "s3fs"), ("gs", "gcsfs")])
def test_a_missing_extra_gives_its_install_command(protocol, package, trained, tmp_path):
    (tmp_path / f"{package}.py").write_text("raise ImportError")
    message = refusal(
        "encode", f"{protocol}://bucket/a.txt", "-t", trained, status=2, env={"PYTHONPATH": str(tmp_path)}
    )
    assert f"pip install {package}" in message


def hub_env(server, tmp_path, token):
    return {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path), "HF_TOKEN": token, "HF_HUB_OFFLINE": "0"}


@pytest.mark.parametrize(("path", "local"), [("/data/*.parquet", "a.parquet"), ("@main/data/a.jsonl.gz", "a.jsonl")])
def test_the_hub_with_a_token_and_dropped_connections(path, local, server, site, trained, tmp_path):
    server.token, server.fault = "hf_SECRET", lambda *request: (50_000,)
    result = run("encode", f"hf://datasets/owner/name{path}", "-t", trained, env=hub_env(server, tmp_path, "hf_SECRET"))
    assert result.stdout == ids(trained, site / "data" / local)
    assert server.hub_requests < 12
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size > 10_000]


def test_a_hub_directory_is_narrowed_and_recorded(server, site, trained, tmp_path):
    flags = "--glob", "*.parquet", "--eos", "-t", trained, "-o", tmp_path / "a.bin"
    run("encode", "hf://datasets/owner/name", *flags, env=hub_env(server, tmp_path, ""))
    (entry,) = read_json(tmp_path / "a.bin.manifest.json")["inputs"]
    assert entry.keys() == {"name", "bytes", "version"}
    assert (tmp_path / "a.bin").read_bytes() == ids(trained, site / "data/a.parquet", "--eos", "--format", "bin")


@pytest.mark.parametrize(("name", "most"), [("data/{}.txt", 4), ("data/{}/part.txt", 12)])
def test_many_named_files_cost_a_few_calls_of_the_hubs_api(name, most, trained, tmp_path):
    names = [name.format(number) for number in range(200)]
    for one, text in zip(names, TEXTS, strict=False):
        (path := tmp_path / "hub/owner/name" / one).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    with web_server(tmp_path) as server:
        urls = (f"hf://datasets/owner/name/{one}" for one in names)
        result = run("encode", *urls, "-t", trained, env=hub_env(server, tmp_path / "home", ""))
    assert result.stdout == ids(trained, *(tmp_path / "hub/owner/name" / one for one in names))
    assert server.api_calls <= most


def test_a_wrong_hub_token_is_not_shown(server, trained, tmp_path):
    server.token = "hf_right"
    message = refusal(
        "encode", "hf://datasets/owner/name/data", "-t", trained, env=hub_env(server, tmp_path, "hf_SECRET")
    )
    assert "HF_TOKEN" in message and "SECRET" not in message
