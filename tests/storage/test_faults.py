"""When the machine or the reader lets us down, no file looks complete and the old one is unharmed."""

import errno
import fcntl
import os
import resource
import subprocess
import sys
from types import SimpleNamespace

import pytest
from support import PROSE, TOKCLI, call, refusal, run

import tokcli
from tokcli.core.limits import LIMITS
from tokcli.storage import local, output


@pytest.fixture
def old(tmp_path):
    (tmp_path / "out").write_text("old")
    return tmp_path / "out"


def visible(directory):
    return {path.name: path.read_text() for path in directory.iterdir() if not path.name.startswith(".")}


@pytest.mark.parametrize("command", ["encode", "train"])
def test_no_room_for_the_output(command, old, trained):
    options = ["-t", trained] if command == "encode" else ["--vocab-size", "300"]
    result = subprocess.run(
        [*TOKCLI, command, PROSE, *options, "-o", old],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)),
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert f"cannot write {old}" in result.stderr
    assert (list(old.parent.iterdir()), old.read_text()) == ([old], "old")


@pytest.mark.parametrize(
    "command",
    [
        "encode -t {} -o out.jsonl",
        "encode -t {} --format ids --summary out.json",
        "decode -t {} -o out.txt.gz",
        "train --vocab-size 300 -o out.json",
        "train --vocab-size 300 -o out/",
        "train --save-counts out.counts",
    ],
)
def test_a_second_run_is_refused_and_a_killed_one_is_cleared_away(command, trained, tmp_path):
    arguments, text = command.format(trained).split(), b"5 6\n" if "decode" in command else PROSE.read_bytes()
    with subprocess.Popen(
        [*TOKCLI, *arguments], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0, cwd=tmp_path
    ) as first:
        first.stdin.write(text * (3_000_000 // len(text)))  # This returns only once tokcli is reading.
        assert "another run is writing out" in refusal(*arguments, stdin=text, cwd=tmp_path)
        first.kill()
    assert not [path for path in tmp_path.rglob("[!.]*") if path.is_file()]
    run(*arguments, stdin=text, cwd=tmp_path)
    assert not list(tmp_path.rglob(".*"))


def test_a_run_that_is_killed_as_it_saves_is_cleared_away(tmp_path):
    arguments = ["train", str(PROSE), "--vocab-size", "300", "-o", "out/"]
    script = "import os; from tokcli.cli.main import main; os.replace = lambda *paths: os._exit(9); main()"
    subprocess.run([sys.executable, "-c", script, *arguments], cwd=tmp_path, env=os.environ | {"TOKCLI_NO_CACHE": "1"})
    assert list(tmp_path.rglob("*.partial"))
    run(*arguments, cwd=tmp_path)
    assert not list(tmp_path.rglob(".*"))


def test_a_failed_run_leaves_no_directory_and_a_long_name_can_be_locked(trained, tmp_path):
    refusal("train", "--vocab-size", 300, "--input-format", "jsonl", "-o", f"{tmp_path}/a/b/", stdin="{broken")
    call("encode", PROSE, "-t", trained, "-o", long := tmp_path / ("n" * 255), "--format", "ids")
    assert list(tmp_path.iterdir()) == [long]


@pytest.mark.parametrize("is_supported", [True, False])
def test_macos_syncs_through_the_disks_cache(is_supported, trained, tmp_path, monkeypatch):
    calls = []

    def control(descriptor, command):
        calls.append(command)
        if not is_supported:
            raise OSError(errno.ENOTSUP, "not on a network share")

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda descriptor: calls.append("fsync"))
    with output.atomic_output(tmp_path / "out") as write:
        write(b"data")
    assert calls == ([51] if is_supported else [51, "fsync"]) * 2  # for the file, and then its directory


def test_windows_has_locks_and_stdout(trained, tmp_path, monkeypatch):
    def locking(descriptor, mode, size):
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise PermissionError from None

    def open_file(name, *arguments, real=output.io.FileIO, **keywords):
        assert not str(name).startswith("/dev/")
        return real(name, *arguments, **keywords)

    monkeypatch.setitem(sys.modules, "fcntl", None)
    monkeypatch.setitem(sys.modules, "msvcrt", SimpleNamespace(locking=locking, LK_NBLCK=2))
    monkeypatch.setattr(local, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(output, "io", SimpleNamespace(FileIO=open_file))
    command = "encode", PROSE, "-t", trained, "--strict", "-o", tmp_path / "a.bin"
    assert "lock" not in call(*command).err.replace(str(tmp_path), "")
    with output.sole_writer(str(tmp_path / "a.bin")):
        assert "another run is writing" in call(*command, status=1).err
    assert '"merges"' in call("train", PROSE, "--vocab-size", 300, "-o", "-").out


def test_a_file_system_with_no_locks_passes_strict(trained, tmp_path, monkeypatch):
    def flock(descriptor, mode):
        raise OSError(errno.ENOLCK, "no locks")

    monkeypatch.setattr(fcntl, "flock", flock)
    assert "has no locks" in call("encode", PROSE, "-t", trained, "--strict", "-o", tmp_path / "a.bin").err


@pytest.mark.parametrize("command", ["encode", "train"])
def test_an_unwritable_target_is_found_before_any_input_is_read(command, old, trained):
    options = ["-t", trained] * (command == "encode")
    with subprocess.Popen(
        [*TOKCLI, command, *options, "-o", old / "x"], stdin=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        assert process.wait(60) == 1
        assert b"cannot write" in process.stderr.read()


def test_an_input_cannot_be_the_output_by_any_route(old, trained):
    (link := old.with_name("link.txt")).symlink_to(old)
    assert "an input too" in refusal("encode", link, "-t", trained, "-o", old, status=2)
    for route in ('"$@" -o "$0" < "$0"', '"$@" --input-format text "$0" >> "$0"'):
        result = subprocess.run(
            ["sh", "-c", route, old, *TOKCLI, "encode", "-t", trained], capture_output=True, text=True
        )
        assert "an input too" in result.stderr
    assert old.read_text() == "old"


def test_the_tokenizer_cannot_be_the_output(trained):
    command = "encode", "-t", trained.parent, "--text", "a", "--format", "jsonl", "-o", trained
    assert "an input too" in refusal(*command, status=2)
    assert "an input too" in refusal("decode", "-o", trained, env={"TOKCLI_TOKENIZER": str(trained)}, status=2)


def test_devices_links_and_permissions_are_respected(old, trained):
    expected = run("encode", PROSE, "-t", trained).out
    assert run("encode", PROSE, "-t", trained, "-o", "/dev/stdout").out == expected
    run("encode", PROSE, "-t", trained, "-o", "/dev/null")
    run("train", PROSE, "--vocab-size", 300, "-o", "/dev/null")
    assert not os.path.isfile("/dev/null")
    old.chmod(0o600)
    (link := old.with_name("link")).symlink_to(old)
    run("encode", PROSE, "-t", trained, "-o", link)
    assert (link.is_symlink(), old.read_text(), old.stat().st_mode & 0o777) == (True, expected, 0o600)


def test_the_limits_on_a_tokenizer_file(tmp_path):
    (tmp_path / "id.json").write_text('{"model": {"vocab": {"a": 4000000000}, "merges": []}}')
    assert "16,777,215" in refusal("encode", "-t", tmp_path / "id.json")
    (tmp_path / "deep.json").write_text(
        '{"model": {"vocab": {}, "merges": []}, "normalizer": ' + '{"normalizers": [' * 400 + "]}" * 400 + "}"
    )
    assert "nested more than 50 deep" in refusal("encode", "-t", tmp_path / "deep.json")
    LIMITS.whole_file = 10
    with pytest.raises(tokcli.TokenizerError, match="over the limit"):
        tokcli.load(tmp_path / "id.json")
