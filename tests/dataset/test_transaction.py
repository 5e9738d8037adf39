"""A dataset is the old one or the new one, whole, or else it is refused and --resume completes it."""

import errno
import itertools
import os
import shutil
import stat
import subprocess
import sys
import time

import pytest
from support import CODE, PROSE, TOKCLI, call, read_json, run

import tokcli
from tokcli.corpus.skipped import SIDECAR
from tokcli.dataset.sidecar import sidecar_name

CHANGES = ("pwrite", "fsync", "replace", "unlink")


def visible(directory):
    """Of the hidden files, the sidecars belong to the dataset."""
    return {name: data for name, data in everything(directory).items() if name[0] != "." or name.startswith(SIDECAR)}


def everything(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def shards(text, trained, output, *flags):
    return ["encode", text, "-t", trained, "--eos", "--unit", "line", "-q", *flags, "-o", f"{output}/"]


def fail_at(number, how, command):
    """Run the command in a child whose numbered change to the disk fails. Tell whether it made so many."""
    if not (child := os.fork()):
        calls = itertools.count()

        def failing(real):
            def change(*arguments, **keywords):
                if next(calls) != number:
                    return real(*arguments, **keywords)
                if how == "killed":
                    os._exit(9)
                raise OSError(errno.EIO, os.strerror(errno.EIO))

            return change

        try:
            for name in CHANGES:
                setattr(os, name, failing(getattr(os, name)))
            call(*command, status=None)
            os._exit(9 if next(calls) > number else 0)
        finally:
            os._exit(1)  # an error got past the command, as a traceback would
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, 9), number
    return status == 9


@pytest.mark.parametrize(
    ("how", "flags"),
    [
        ("killed", ["--format", "bin", "-j", 1]),
        ("killed", ["--format", "megatron", "--val-fraction", 0.3, "-j", 3]),
        ("error", ["--format", "jsonl", "--val-fraction", 0.3, "-j", 3]),
    ],
)
@pytest.mark.slow
def test_a_failure_at_every_write_sync_and_rename(how, flags, trained, tmp_path):
    def command(output):
        return shards(PROSE, trained, output, "--shard-tokens", 600, *flags)

    call(*shards(PROSE, trained, tmp_path / "old", "--bos", "--shard-tokens", 400, *flags))
    call(*command(tmp_path / "new"))
    old, new, outcomes = visible(tmp_path / "old"), visible(tmp_path / "new"), []
    assert len(old) > len(new) > 3
    for number in itertools.count():
        shutil.copytree(tmp_path / "old", output := tmp_path / f"run-{number}")
        if not fail_at(number, how, command(output)):
            break
        found = visible(output)
        outcomes.append("old" if found == old else "new" if found == new else "refused")
        if outcomes[-1] == "refused":
            for path in (output, output / "manifest.json", *(output / name for name in found)):
                assert "--resume" in call("decode", path, "-t", trained, status=1).err, number
            with pytest.raises(tokcli.InputError, match="resume"):
                tokcli.causal_batches(trained, output, batch_size=1, length=8)
            assert "--resume" in call("convert", output, tmp_path / "joined", status=1).err
        call(*command(output), "--resume")
        assert everything(output) == new, number
    assert set(outcomes) == {"old", "refused", "new"}
    assert outcomes.index("refused") > len(new), "the old dataset lasts until all of the new one is written"


def test_bad_input_half_way_leaves_the_old_dataset(trained, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKCLI_BLOCK_SIZE", "300")
    (text := tmp_path / "a.txt").write_bytes(PROSE.read_bytes())
    command = shards(text, trained, tmp_path / "out", "--shard-tokens", 200, "--format", "bin")
    call(*command)
    before = visible(tmp_path / "out")
    text.write_bytes(CODE.read_bytes() + b"\xff\n")
    call(*command, status=1)
    assert visible(tmp_path / "out") == before
    assert call("decode", tmp_path / "out", "-t", trained, "--strict", "-q").err == ""


@pytest.mark.parametrize("name", ["a.bin", "a.txt", "shards/"])
def test_data_is_synced_before_it_is_renamed(name, trained, tmp_path, monkeypatch):
    synced, renamed, fsync, replace = set(), [], os.fsync, os.replace
    monkeypatch.setattr(os, "fsync", lambda file: synced.add(os.fstat(file).st_ino) or fsync(file))
    monkeypatch.setattr(
        os, "replace", lambda old, new: renamed.append(os.stat(old).st_ino in synced) or replace(old, new)
    )
    command = ["encode", PROSE, "-t", trained, "-o", f"{tmp_path}/{name}", *["--shard-tokens", 500] * ("/" in name)]
    call(*command)
    assert set(renamed) == {True}
    assert (tmp_path / name if "/" in name else tmp_path).stat().st_ino in synced
    synced.clear()
    call(*command, "--no-sync")
    assert not synced


def test_a_sync_that_fails_in_mid_run_fails_the_job(trained, tmp_path, monkeypatch):
    """Only the first sync of the large file fails, as on Linux, which reports a lost write once."""
    failed, fsync, text = [], os.fsync, tmp_path / "large.txt"

    def fail_once(file):
        if os.fstat(file).st_size > 1 << 20 and not failed:
            failed.append(os.fstat(file).st_size)
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        fsync(file)

    text.write_bytes(b"\x01\x02\x03 " * 3_000_000)
    monkeypatch.setattr(os, "fsync", fail_once)
    result = call("encode", text, "-t", trained, "--eos", "-o", tmp_path / "out.bin", status=1)
    assert "out.bin" in result.err and "Input/output error" in result.err
    assert failed[0] < 24_000_000 and os.listdir(tmp_path) == ["large.txt"]


def start_writing(command, directory):
    """Start a run that waits for its input, and return once it has begun a file."""
    process = subprocess.Popen([*TOKCLI, *map(str, command)], stdin=subprocess.PIPE, bufsize=0)
    while not any(path.stat().st_size for path in directory.glob(".*.partial")):
        process.stdin.write(PROSE.read_bytes() * 100)
        time.sleep(0.01)
    return process


@pytest.mark.parametrize("name", ["a.bin", "a.txt"])
def test_a_private_file_stays_private_while_it_is_replaced(name, trained, tmp_path):
    (tmp_path / name).touch(0o600)
    with start_writing(["encode", "-t", trained, "-o", tmp_path / name], tmp_path):
        assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob(f".*-{name}.partial")} == {0o600}
    assert stat.S_IMODE((tmp_path / name).stat().st_mode) == 0o600


def test_a_second_run_is_refused_until_the_first_is_killed(trained, tmp_path):
    output = ["-t", trained, "-o", tmp_path / "a.bin"]
    with start_writing(["encode", *output], tmp_path) as first:
        assert "another run is writing" in call("encode", PROSE, *output, status=1).err
        assert (
            "another run is writing" in call("encode", PROSE, *output, "--format", "ids", "--allow-lossy", status=1).err
        )
        first.kill()
    call("encode", PROSE, *output)
    assert set(everything(tmp_path)) == {"a.bin", "a.bin.manifest.json", sidecar_name("a.bin")}


_RACER = """
import sys, tokcli
tokenizer = tokcli.load(sys.argv[1])
for output in sys.stdin:
    try:
        tokcli.encode_files(sys.argv[2], tokenizer, output=output.strip(), format="bin", shard_tokens=100)
        print("wrote", flush=True)
    except tokcli.OutputError as error:
        print(str(error)[:22], flush=True)
"""


def test_twenty_pairs_of_runs_on_one_output(trained, tmp_path):
    expected, answers = [], []
    for text in (PROSE, CODE):
        call("encode", text, "-t", trained, "--format", "bin", "--shard-tokens", 100, "-o", f"{tmp_path}/{text.stem}/")
        expected.append(everything(tmp_path / text.stem))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    racers = [subprocess.Popen([sys.executable, "-c", _RACER, trained, text], **pipes) for text in (PROSE, CODE)]
    with racers[0], racers[1]:
        for number in range(20):
            output = tmp_path / f"out-{number // 2}"  # so that every second pair meets a finished dataset
            for racer in racers:
                print(f"{output}/", file=racer.stdin, flush=True)
            pair = [racer.stdout.readline().strip() for racer in racers]
            assert everything(output) in [files for files, said in zip(expected, pair, strict=True) if said == "wrote"]
            answers += pair
    assert set(answers) == {"wrote", "another run is writing"}


@pytest.mark.parametrize(
    ("flags", "theirs"),
    [
        (["--val-fraction", 0.1, "-o", "train.jsonl"], "val.jsonl"),
        (["--shard-tokens", 300, "-o", "web.bin"], "web_000002.bin"),
        (["--format", "bin", "--shard-tokens", 300, "-o", "./"], "manifest.json"),
    ],
)
def test_a_file_that_was_not_named_is_never_replaced(flags, theirs, trained, tmp_path):
    (tmp_path / theirs).write_text("mine")
    for more in ([], ["--allow-lossy"]):
        assert theirs in run("encode", PROSE, "-t", trained, *flags, *more, cwd=tmp_path, status=1).err
    assert (tmp_path / theirs).read_text() == "mine"


def test_a_second_run_replaces_its_own_files_and_no_others(trained, tmp_path):
    command = ["encode", PROSE, "-t", trained, "--val-fraction", 0.3, "-o", tmp_path / "train.jsonl"]
    call(*command)
    call(*command, "--seed", 1)
    (tmp_path / "val.jsonl").write_text("mine")
    assert "would be lost" in call(*command, status=1).err
    assert (tmp_path / "val.jsonl").read_text() == "mine"


@pytest.mark.slow
def test_resuming_with_the_output_inside_the_input(trained, tmp_path):
    for name in ("killed", "whole"):
        (tmp_path / name).mkdir()
        shutil.copy(PROSE, tmp_path / name)
    killed, whole = (
        shards(tmp_path / name, trained, tmp_path / name / "out", "--shard-tokens", 200, "--format", "jsonl", "-j", 1)
        for name in ("killed", "whole")
    )
    for number in itertools.count():
        assert fail_at(number, "killed", killed)
        if len(visible(tmp_path / "killed/out")) > 1:
            break
    call(*killed, "--resume")
    call(*whole)
    assert everything(tmp_path / "killed/out") == everything(tmp_path / "whole/out")


def test_a_missing_shard_is_named(trained, tmp_path):
    call(*shards(PROSE, trained, tmp_path, "--shard-tokens", 300, "--format", "bin"))
    (tmp_path / "train_000002.bin").unlink()
    assert "train_000002.bin" in call("decode", *sorted(tmp_path.glob("*.bin")), "-t", trained, status=1).err
    assert "train_000002.bin" in call("decode", tmp_path, "-t", trained, status=1).err


def test_a_manifest_goes_with_its_file(trained, tmp_path):
    command = ["encode", PROSE, "-t", trained, "-o", tmp_path / "a.bin"]
    call(*command)
    assert read_json(tmp_path / "a.bin.manifest.json")["tokens"]
    call(*command, "--format", "ids", "--allow-lossy")
    assert set(everything(tmp_path)) == {"a.bin"}


def test_nothing_of_an_earlier_run_stays_to_be_read_with_the_new(trained, tmp_path):
    call(*shards(PROSE, trained, tmp_path, "--format", "bin", "--shard-tokens", 500, "--val-fraction", 0.3))
    call(*shards(PROSE, trained, tmp_path, "--format", "bin", "--strict"))
    assert set(before := everything(tmp_path)) == {"train.bin", "manifest.json", sidecar_name("train.bin")}
    assert "train.bin is of an earlier run" in call(*shards(PROSE, trained, tmp_path, "--format", "npy"), status=1).err
    (tmp_path / "train_000099.bin").write_text("mine")
    sharded = shards(PROSE, trained, tmp_path, "--format", "bin", "--shard-tokens", 500)
    assert "train_000099.bin is named like a shard" in call(*sharded, status=1).err
    assert everything(tmp_path) == before | {"train_000099.bin": b"mine"}
