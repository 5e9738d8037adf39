"""A run that is stopped anywhere and resumed leaves the bytes of an unbroken one."""

import itertools
import os
import random
import signal
import subprocess
import time

import pyarrow.parquet
import pytest
from support import PROSE, TOKCLI, call, run, write_jsonl

from tokcli.engine.encoder import NativeEncoder


class KilledError(BaseException):
    pass


def contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def stamps(directory):
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in directory.iterdir()}


@pytest.fixture
def small_blocks(monkeypatch):
    def use(size):
        monkeypatch.setenv("TOKCLI_BLOCK_SIZE", str(size))

    use(400)
    return use


@pytest.fixture
def inputs(tmp_path):
    rng, words = random.Random(3), PROSE.read_text().split()
    texts = [" ".join(rng.choices(words, k=rng.choice([0, 2, 10, 10, 200]))) for _ in range(150)]
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.txt").write_text("\n".join(texts[:60]) + "\n")
    pyarrow.parquet.write_table(pyarrow.table({"text": texts[60:80]}), tmp_path / "in/b.parquet")
    write_jsonl(tmp_path / "in/c.jsonl", [{"text": text} for text in texts[80:]])
    return tmp_path / "in"


def stopped(after, *arguments):
    """Stop the run at the system call that writes a block, after so many of them."""
    pwrite, calls = os.pwrite, itertools.count()

    def failing(*arguments):
        if next(calls) >= after:
            raise KilledError
        return pwrite(*arguments)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KilledError):
        patch.setattr(os, "pwrite", failing)
        call(*arguments, "-j", 1)


@pytest.mark.parametrize(
    "flags",
    [
        ["--format", "bin"],
        ["--format", "llmc", "--unit", "line", "--val-fraction", 0.2],
        ["--format", "megatron", "--unit", "line", "--val-fraction", 0.02],
        ["--format", "jsonl", "--val-fraction", 0.3],
        ["--format", "npy", "--dropout", 0.2],
        ["--format", "ids", "--dropout", 0.2],
        ["--format", "megatron", "--max-length", 300],
    ],
    ids=lambda flags: "".join(map(str, flags[1:])),
)
@pytest.mark.quick_cases(2)
def test_stopped_anywhere(trained, inputs, tmp_path, small_blocks, flags):
    command = ["encode", inputs, "-t", trained, "--eos", "--shard-tokens", 900, *flags, "-o"]
    small_blocks(1 << 20)
    call(*command, f"{tmp_path}/whole/")
    small_blocks(400)
    for first, second in ((0, 9), (7, 20), (21, 1), (35, 3)):
        output = tmp_path / f"stopped-{first}"
        stopped(first, *command, f"{output}/")
        stopped(second, *command, f"{output}/", "--resume")
        finished = {name: stamp for name, stamp in stamps(output).items() if not name.startswith(".")}
        count = sum(not name.endswith(".idx") for name in finished)
        assert (f"kept {count} finished" in call(*command, output, "--resume").err) == bool(count)
        assert contents(output) == contents(tmp_path / "whole")
        assert finished.items() <= stamps(output).items()


def test_finished_text_is_not_encoded_again(trained, inputs, tmp_path, small_blocks, monkeypatch):
    output = f"{tmp_path}/o/"
    command = ["encode", inputs / "a.txt", "-t", trained, "--shard-tokens", 300, "--format", "bin", "-o", output]
    size, sizes, encode = (inputs / "a.txt").stat().st_size, [], NativeEncoder.encode
    stopped(size // 200, *command)
    # No output shows how much work was done, so this test has to look inside.
    monkeypatch.setattr(NativeEncoder, "encode", lambda *a: sizes.append(len(a[1].data)) or encode(*a))
    assert "did not finish" in call("decode", output, "-t", trained, status=1).err
    call(*command, "--resume")
    assert 0 < sum(sizes) < size / 2


@pytest.mark.parametrize("jobs", [1, 2, 64])
def test_another_number_of_threads_keeps_the_shards(trained, tmp_path, jobs):
    """The input is large enough for one, two and 64 threads each to read it in blocks of another size."""
    text = tmp_path / "large.txt"
    text.write_bytes(PROSE.read_bytes() * (36_000_000 // PROSE.stat().st_size))
    command = ["encode", text, "-t", trained, "--format", "bin", "--shard-tokens", 2_000_000, "--no-sync", "-o"]
    call(*command, f"{tmp_path}/whole/", "-j", jobs)
    stopped(9, *command, f"{tmp_path}/stopped/")
    count = len(list((tmp_path / "stopped").glob("[!.]*")))
    assert count and f"kept {count} finished" in call(*command, tmp_path / "stopped", "--resume", "-j", jobs).err
    assert contents(tmp_path / "stopped") == contents(tmp_path / "whole")


@pytest.mark.parametrize("change", ["text", "parquet", "shard", "missing", "journal", "flag"])
@pytest.mark.quick_cases(2)
def test_a_change_after_the_stop_is_noticed(trained, inputs, tmp_path, small_blocks, change):
    command = ["encode", inputs, "-t", trained, "--eos", "--shard-tokens", 900, "--format", "bin", "-o"]
    stopped(70, *command, f"{tmp_path}/out/")
    if change == "text":
        (inputs / "a.txt").write_bytes((inputs / "a.txt").read_bytes().replace(b"e", b"a", 1))
    elif change == "parquet":
        table = pyarrow.parquet.read_table(inputs / "b.parquet")
        pyarrow.parquet.write_table(table.take(list(range(len(table)))[::-1]), inputs / "b.parquet")
    elif change == "shard":
        (tmp_path / "out/train_000002.bin").write_bytes(bytes(1800))
    elif change == "missing":
        (tmp_path / "out/train_000001.bin").unlink()
    elif change == "journal":
        journal = next((tmp_path / "out").glob(".*journal"))
        journal.write_bytes(journal.read_bytes()[:-30])
    else:
        command[6] = 5000
    call(*command, tmp_path / "out", "--resume")
    call(*command, f"{tmp_path}/whole/")
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


@pytest.mark.parametrize("flags", [[], ["--shard-tokens", 900]])
def test_up_to_date(trained, inputs, tmp_path, flags):
    output = tmp_path / "out"
    output.mkdir()
    command = ["encode", inputs, "-t", trained, "--eos", *flags, "-o", output / "a.bin", "--resume"]
    call(*command)
    before, files = stamps(output), contents(output)
    os.utime(inputs / "a.txt")
    assert "is up to date" in call(*command).err
    assert stamps(output) == before
    min(output.glob("*.bin")).unlink()
    assert "up to date" not in call(*command).err
    assert contents(output) == files
    (inputs / "a.txt").write_bytes((inputs / "a.txt").read_bytes().replace(b"e", b"a", 1))
    assert "up to date" not in call(*command).err
    assert "up to date" not in call(*command, "--bos").err


def test_a_failure_before_the_first_shard_leaves_the_old_output(trained, inputs, tmp_path):
    command = [
        "encode",
        inputs,
        "-t",
        trained,
        "--eos",
        "--shard-tokens",
        900,
        "--format",
        "bin",
        "-o",
        f"{tmp_path}/o/",
    ]
    call(*command)
    before = contents(tmp_path / "o")
    (inputs / "a.txt").write_bytes(b"\xff")
    call(*command, status=1)
    assert contents(tmp_path / "o") == before


def test_a_pipe_cannot_be_resumed(trained, tmp_path):
    assert "save it to a file" in run("encode", "-t", trained, "--resume", "-o", tmp_path / "a.bin", status=2).err


@pytest.mark.quick_cases(0)
def test_really_killed(trained, tmp_path):
    (tmp_path / "big.txt").write_bytes(PROSE.read_bytes() * 4000)
    command = ["encode", tmp_path / "big.txt", "-t", trained, "--shard-tokens", 30_000, "--format", "llmc", "-o"]
    process = subprocess.Popen([*TOKCLI, *map(str, command), f"{tmp_path}/out/"])
    while process.poll() is None and not (tmp_path / "out/train_000003.bin").exists():
        time.sleep(0.001)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    assert "--resume kept" in call(*command, tmp_path / "out", "--resume").err
    call(*command, f"{tmp_path}/whole/")
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")
