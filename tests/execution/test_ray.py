"""On a real Ray cluster, the results are a local run's."""

import importlib.util
import os
import random
import socket
import subprocess
import sys
import time

import pytest
import ray_cluster
from servers import s3_server
from support import CORPORA, PROSE, TOKCLI, call, optional_module, read_json, refusal, run, unavailable, write_jsonl

import tokcli
from tokcli.dataset.files import open_id_files
from tokcli.dataset.reader import Dataset

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster():
    if not importlib.util.find_spec("ray"):
        unavailable("ray is not installed; run make setup-all")
    with ray_cluster.running() as cluster:
        cluster.add_node()
        cluster.add_node()
        yield cluster


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Some twenty slices: a large text, large records, and small files."""
    directory, rng, words = tmp_path_factory.mktemp("corpus"), random.Random(1), PROSE.read_text().split()
    lines = [" ".join(rng.choices(words, k=rng.choice([0, 5, 60]))) + str(number) for number in range(90_000)]
    (directory / "a.txt").write_text("\n".join(lines))
    write_jsonl(directory / "b.jsonl", [{"text": line} for line in lines[:20_000]])
    for number in range(50):
        (directory / f"c{number}.txt").write_text(lines[number] * (number % 2))
    return directory


def on(cluster, *arguments, **options):
    return run(*arguments, "--ray", cluster.address, env=cluster.env, **options)


def started(cluster, *arguments):
    command = [*TOKCLI, *map(str, arguments), "--ray", cluster.address]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=os.environ | cluster.env, **pipes)


def wait_until(condition, process):
    deadline = time.monotonic() + 90
    while not condition():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.005)


def finished_slices(output):
    return list(output.glob(".slices/*/manifest.json"))


def ids_by_split(output):
    """What `decode` would be given, with the headers left out; the counts; and the documents' origins."""
    manifest = read_json(output / "manifest.json")
    skip = 1024 * (manifest["settings"]["format"] == "llmc")
    files = {
        split: [s["files"][0]["name"] for s in manifest["shards"] if s["split"] == split]
        for split in manifest["splits"]
    }
    listed = [file["name"] for shard in manifest["shards"] for file in (*shard["files"], shard["sidecar"])]
    assert sorted(os.listdir(output)) == sorted([*listed, "manifest.json"])
    assert all(names == sorted(names) for names in files.values())
    data = {split: b"".join((output / name).read_bytes()[skip:] for name in names) for split, names in files.items()}
    dataset = Dataset(open_id_files([str(output)], None), None)
    origins = [dataset.origin(document) for document in range(0, dataset.documents, dataset.documents // 200 + 1)]
    return data, manifest["splits"], origins


def locally(output, *arguments):
    call(*arguments, *(() if "--shard-tokens" in arguments else ("--shard-tokens", 10**9)), "-o", f"{output}/")
    return ids_by_split(output)


@pytest.mark.parametrize("recipe", [["--unit", "file", "--weight", "a.txt=0.25"], ["--model", "unigram"]], ids=str)
def test_the_trained_file_is_the_local_one(cluster, corpus, recipe):
    command = ["train", ".", *recipe, "--vocab-size", 1500, "-o", "-"]
    assert on(cluster, *command, cwd=corpus).stdout == run(*command, cwd=corpus).stdout


def test_language_parity_is_the_local_one(cluster, corpus):
    languages = ["--parity", "a.txt=c1.txt", "--parity", "b.jsonl=c3.txt"]
    command = ["train", *languages, "--vocab-size", 600, "-o", "-"]
    trained = on(cluster, *command, cwd=corpus).stdout
    assert trained == run(*command, cwd=corpus).stdout
    assert trained != run("train", "a.txt", "b.jsonl", "--vocab-size", 600, "-o", "-", cwd=corpus).stdout


def test_saved_counts_are_the_local_ones(cluster, corpus, trained):
    command = ["train", corpus, "--extend", trained, "--save-counts", "-"]
    assert on(cluster, *command).stdout == call(*command).stdout


@pytest.mark.parametrize(
    "flags",
    [
        "--shuffle --format bin --eos --unit line --val-fraction 0.01",
        "--shuffle --format ds --unit line --budget a.txt=1M --weight b.jsonl=1.5 --max-tokens 2000001",
        "--format jsonl --budget a.txt=2MB --weight b.jsonl=2 --val-fraction 0.1 --min-length 1 --dropout 0.1",
    ],
)
def test_a_mixture_is_the_local_one(cluster, corpus, trained, flags, tmp_path, monkeypatch):
    monkeypatch.chdir(corpus)
    command = ["encode", ".", "-t", trained, *flags.split()]
    on(cluster, *command, "--resume", "-o", f"{tmp_path}/ray/")
    assert ids_by_split(tmp_path / "ray") == locally(tmp_path / "local", *command)
    assert (
        read_json(tmp_path / "ray/manifest.json")["sources"] == read_json(tmp_path / "local/manifest.json")["sources"]
    )
    assert "up to date" in on(cluster, *command, "--resume", "-o", f"{tmp_path}/ray/").err


def test_a_killed_shuffle_keeps_its_encoded_slices(cluster, corpus, trained, tmp_path):
    command = ["encode", corpus, "-t", trained, "--shuffle", "--format", "ds", "--unit", "line"]
    with started(cluster, *command, "-o", f"{tmp_path}/ray/") as process:
        wait_until(lambda: len(finished_slices(tmp_path / "ray")) >= 3, process)
        process.kill()
    assert "--resume kept" in on(cluster, *command, "--resume", "-o", f"{tmp_path}/ray/").err
    assert ids_by_split(tmp_path / "ray") == locally(tmp_path / "local", *command)


def test_a_shuffle_from_a_bucket_to_a_bucket(corpus, trained, tmp_path, monkeypatch):
    """The nodes need the server's address from their start, so this has a cluster of its own."""
    optional_module("moto")
    s3fs = optional_module("s3fs")
    with s3_server(tmp_path) as env:
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        (s3 := s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)).mkdir("bucket")
        s3.put_file(corpus / "b.jsonl", "bucket/b.jsonl")
        flags = ["-t", trained, "--shuffle", "--format", "bin", "--eos", "--max-tokens", "500k"]
        with ray_cluster.running() as own:
            own.add_node()
            on(own, "encode", "s3://bucket/*.jsonl", *flags, "-o", "s3://bucket/out/")
        s3.get("bucket/out/", f"{tmp_path}/ray/", recursive=True)
    assert ids_by_split(tmp_path / "ray") == locally(tmp_path / "local", "encode", corpus / "b.jsonl", *flags)


@pytest.mark.parametrize(
    "flags",
    [
        ["--format", "bin", "--eos"],
        ["--format", "llmc", "--bos", "--unit", "line", "--val-fraction", 0.01, "--shard-tokens", 300_000],
        ["--format", "megatron", "--unit", "line", "--max-length", 9, "--dropout", 0.2],
    ],
    ids=str,
)
def test_the_shards_hold_the_local_ids(cluster, corpus, trained, flags, tmp_path):
    command = ["encode", corpus, "-t", trained, *flags]
    on(cluster, *command, "-o", f"{tmp_path}/ray/")
    assert ids_by_split(tmp_path / "ray") == locally(tmp_path / "local", *command)
    manifest = read_json(tmp_path / "ray/manifest.json")
    assert len(manifest["shards"]) > 10
    assert sum(entry["bytes"] for entry in manifest["inputs"]) == sum(path.stat().st_size for path in corpus.iterdir())
    decoded = [call("decode", tmp_path / name, "-t", trained) for name in ("ray", "local")]
    assert decoded[0].stdout == decoded[1].stdout
    assert "warning" not in decoded[0].err


def test_counts_conversations_and_pairs(cluster, corpus, trained, tmp_path):
    assert (
        on(cluster, "encode", corpus, "-t", trained, "--count").out
        == call("encode", corpus, "-t", trained, "--count").out
    )
    (tmp_path / "t").write_text("{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}")
    chats = [CORPORA / "chats.jsonl", "--chat-template", tmp_path / "t"]
    pairs = [corpus / "b.jsonl", PROSE, "--target", corpus / "b.jsonl", "--target", PROSE, "--max-length", 40]
    for number, flags in enumerate([chats, [*pairs, "--val-fraction", 0.1, "--dropout", 0.1]]):
        command = ["encode", *flags, "-t", trained, "--format", "jsonl"]
        on(cluster, *command, "-o", f"{tmp_path}/ray{number}/")
        assert ids_by_split(tmp_path / f"ray{number}") == locally(tmp_path / f"local{number}", *command)


def test_a_killed_run_resumes_and_a_finished_one_does_nothing(cluster, corpus, trained, tmp_path):
    command = ["encode", corpus, "-t", trained, "--format", "bin", "--eos", "--dropout", 0.1, "--unit", "line"]
    output = tmp_path / "ray"
    with started(cluster, *command, "-o", f"{output}/") as process:
        wait_until(lambda: len(finished_slices(output)) >= 2, process)
        process.kill()
    assert not (output / "manifest.json").exists()
    resumed = [*command, "--resume", "-o", f"{output}/"]
    assert "--resume kept" in on(cluster, *resumed).err
    expected = locally(tmp_path / "local", *command)
    assert ids_by_split(output) == expected
    assert "up to date" in on(cluster, *resumed).err
    (output / "train_000003.bin").write_bytes(b"")
    assert "up to date" not in on(cluster, *resumed).err
    assert ids_by_split(output) == expected


@pytest.mark.parametrize("command", ["train", "encode"])
def test_a_node_is_killed_in_mid_job(cluster, corpus, trained, command, tmp_path):
    # The doomed node finishes one slice and hangs in its second, so it dies with work both done and undone.
    mark = tmp_path / "mark"
    (tmp_path / "sitecustomize.py").write_text(
        "import sys, time\n"
        "def hook(event, arguments):\n"
        "    if event == 'pickle.find_class' and arguments[1] in ('CountedSlice', 'EncodedSlice'):\n"
        f"        with open({str(mark)!r}, 'a') as mark:\n"
        "            size = mark.write('x') and mark.tell()\n"
        "        time.sleep(600 * (size > 1))\n"
        "sys.addaudithook(hook)\n"
    )
    node = cluster.add_node(PYTHONPATH=str(tmp_path))
    flags = ["--vocab-size", 900] if command == "train" else ["-t", trained, "--format", "bin", "--eos"]
    arguments = [command, *[corpus] * 3, *flags]
    with started(cluster, *arguments, "-o", f"{tmp_path}/ray/") as process:
        try:
            wait_until(lambda: mark.exists() and mark.stat().st_size > 1, process)
        finally:
            cluster.kill_node(node)
        output, errors = process.communicate(timeout=120)
    assert (process.returncode, output) == (0, ""), errors  # Ray's notices would spoil a result on stdout
    if command == "train":
        assert (tmp_path / "ray/tokenizer.json").read_bytes() == call(*arguments, "-o", "-").stdout
    else:
        assert ids_by_split(tmp_path / "ray") == locally(tmp_path / "local", *arguments)


def test_bad_text_is_reported_once_with_its_place(cluster, trained, tmp_path):
    (tmp_path / "a.txt").write_bytes((b"a fine line of text\n" * 80_000 + b"\xff\n") * 2)
    command = ["encode", tmp_path / "a.txt", "-t", trained, "-o", f"{tmp_path}/out/", "--errors"]
    error = on(cluster, *command, "strict", status=1).err
    assert "line 80001, byte 1600000" in error or "line 160002, byte 3200002" in error
    assert (
        on(cluster, *command, "replace", "-q").err
        == f"tokcli: warning: replaced 2 bad bytes, first at {tmp_path}/a.txt: line 80001\n"
    )


def test_a_file_that_the_workers_cannot_see(cluster, tmp_path):
    with PROSE.open() as stream:
        private = os.dup2(stream.fileno(), 900)
    command = [*TOKCLI, "train", f"/dev/fd/{private}", "--ray", cluster.address]
    result = subprocess.run(
        command, env=os.environ | cluster.env, pass_fds=[private], capture_output=True, text=True, cwd=tmp_path
    )
    os.close(private)
    assert result.returncode == 1
    assert result.stderr.startswith(f"tokcli: error: on the node {socket.gethostname()}: /dev/fd/900 is not there")


def test_a_node_with_another_version(cluster, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import tokcli\ntokcli.__version__ = '9.9'\n")
    node = cluster.add_node(PYTHONPATH=str(tmp_path))
    try:
        assert "has tokcli 9.9" in refusal("train", PROSE, "--ray", cluster.address, env=cluster.env, cwd=tmp_path)
    finally:
        cluster.kill_node(node)


def test_workers_import_nothing_from_the_working_directory(cluster, tmp_path):
    # In a clone, they would take the sources, which have no kernels, for the installed package.
    for name in ("tokcli", "orjson", "regex"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    (tmp_path / "a.txt").write_bytes(PROSE.read_bytes())
    command = ["train", "a.txt", "--vocab-size", 400, "-o", "-"]
    as_installed = {"env": cluster.env | {"PYTHONSAFEPATH": "1"}, "cwd": tmp_path}
    assert run(*command, "--ray", cluster.address, **as_installed).stdout == run(*command, **as_installed).stdout


def test_nothing_is_uploaded_under_uv(cluster, tmp_path):
    """Ray's hook looks for `uv run` among a driver's parents, so a shell stands in under that name."""
    (tmp_path / "run").write_text('shift; "$@"; exit $?\n')
    (tmp_path / "uv").symlink_to("/bin/sh")
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "def hook(event, arguments):\n"
        "    if event == 'import' and 'uv_runtime_env_hook' in arguments[0]:\n"
        "        os._exit(7)  # before it can pack anything\n"
        "sys.addaudithook(hook)\n"
    )
    command = [tmp_path / "uv", "run", "--", *TOKCLI, "train", PROSE, "--vocab-size", "300", "--ray", cluster.address]
    environment = os.environ | cluster.env | {"PYTHONPATH": str(tmp_path), "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "1"}
    result = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    assert tokcli.load(tmp_path / "tokenizer.json").vocab_size == 300


def test_a_node_without_the_kernels_is_named(cluster, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "sys.modules['tokcli.engine.kernels._native'] = None\n"
        "import tokcli.execution.meter\n"
        "tokcli.execution.meter._LARGE_INPUT = 1\n"
    )
    node = cluster.add_node(PYTHONPATH=str(tmp_path), TOKCLI_BACKEND="")
    try:
        errors = on(cluster, "train", PROSE, "--vocab-size", 400, cwd=tmp_path).err
    finally:
        cluster.kill_node(node)
    assert f"no compiled kernels on the node {socket.gethostname()}" in errors


def test_more_cpus_than_any_node_has(cluster, tmp_path):
    assert "lower --jobs" in on(cluster, "train", PROSE, "-j", 2, status=2, cwd=tmp_path).err


def test_a_port_where_something_else_listens(cluster, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        command = [*TOKCLI, "train", PROSE, "--ray", f"127.0.0.1:{silent.getsockname()[1]}"]
        result = subprocess.run(
            command, env=os.environ | cluster.env, capture_output=True, text=True, cwd=tmp_path, timeout=90
        )
    assert (result.returncode, result.stdout) == (1, "")
    assert "not its dashboard's" in result.stderr.splitlines()[-1]


def test_no_cluster(cluster, tmp_path):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        assert "cannot reach a Ray cluster" in refusal("train", PROSE, "--ray", address, env=cluster.env, cwd=tmp_path)
    assert "HOST:PORT" in refusal("train", PROSE, "--ray", "local", status=2, cwd=tmp_path)
    script = "import sys; sys.modules['ray'] = None; from tokcli.cli.main import main; main()"
    result = subprocess.run(
        [sys.executable, "-c", script, "train", PROSE, "--ray", "auto"], capture_output=True, cwd=tmp_path
    )
    assert b'pip install ".[ray]"' in result.stderr
