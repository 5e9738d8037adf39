"""When the machine or the reader lets us down, no file looks complete and the old one is unharmed."""

import os
import resource
import signal
import subprocess

import pytest
from support import PROSE, TOKCLI, refusal, run

import tokcli
from tokcli.formats import text_files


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


def test_a_killed_job_leaves_only_a_hidden_partial_file(old, trained):
    with subprocess.Popen([*TOKCLI, "encode", "-t", trained, "-o", old], stdin=subprocess.PIPE, bufsize=0) as process:
        process.stdin.write(PROSE.read_bytes() * 2000)
        process.send_signal(signal.SIGKILL)
    assert visible(old.parent) == {"out": "old"}
    assert [path.suffix for path in old.parent.iterdir() if path != old] == [".partial"]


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
    assert "an input too" in refusal("encode", "-t", trained.parent, "--text", "a", "-o", trained, status=2)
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


def test_the_limits_on_a_tokenizer_file(tmp_path, monkeypatch):
    (tmp_path / "id.json").write_text('{"model": {"vocab": {"a": 4000000000}, "merges": []}}')
    assert "16,777,215" in refusal("encode", "-t", tmp_path / "id.json")
    (tmp_path / "deep.json").write_text(
        '{"model": {"vocab": {}, "merges": []}, "normalizer": ' + '{"normalizers": [' * 400 + "]}" * 400 + "}"
    )
    assert "nested more than 50 deep" in refusal("encode", "-t", tmp_path / "deep.json")
    monkeypatch.setattr(text_files, "MAX_FILE_BYTES", 10)
    with pytest.raises(tokcli.TokenizerError, match="over the limit"):
        tokcli.load(tmp_path / "id.json")
