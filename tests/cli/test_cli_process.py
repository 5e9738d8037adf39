"""tokcli as a process: pipes, signals, terminals and usage."""

import os
import pty
import random
import re
import select
import shlex
import signal
import subprocess
import sys
import termios
from functools import partial

import pytest
from support import PROSE, TOKCLI, refusal, run

import tokcli
from tokcli.cli.main import COMMANDS, command_named

PATIENCE = 60


def start(*arguments, **options):
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "bufsize": 0}
    return subprocess.Popen([*TOKCLI, *map(str, arguments)], **streams | options)


def answer(process, line):
    process.stdin.write(line)
    assert select.select([process.stdout], [], [], PATIENCE)[0], "no answer while the input is still open"
    return process.stdout.readline()


def on_a_terminal(*arguments, stream):
    controller, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    with start(*arguments, **{stream: terminal}) as process:
        os.close(terminal)
        shown = b""
        try:
            while chunk := os.read(controller, 4096):
                shown += chunk
        except OSError:
            pass  # Linux's way to say that the other end is closed
    os.close(controller)
    return process.returncode, shown.decode()


def test_the_kernels_are_built():
    assert run("--version").out == f"tokcli {tokcli.__version__} (native)\n"
    assert run("--version", env={"TOKCLI_BACKEND": "python"}).out.endswith("(python)\n")
    assert "TOKCLI_BACKEND" in refusal("--version", env={"TOKCLI_BACKEND": "gpu"}, status=2)


def test_without_kernels_large_input_gets_one_warning(trained):
    script = "import sys; sys.modules['tokcli.engine.kernels._native'] = None; from tokcli.cli.main import main; main()"

    def without_kernels(data, **env):
        command = [sys.executable, "-c", script, "encode", "-t", trained, "--count", "-q"]
        return subprocess.run(command, input=data, capture_output=True, text=True, env=os.environ | env)

    assert without_kernels("small").stderr == ""
    assert without_kernels(("x" * 63 + " ") * 100_000).stderr.count("install a C++ compiler") == 1
    assert "kernels are not built" in without_kernels("small", TOKCLI_BACKEND="native").stderr


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_line_is_answered_at_once(trained, jobs):
    with start("encode", "-t", trained, "-j", jobs) as encoder, start("decode", "-t", trained, "-j", jobs) as decoder:
        for line in (b"a\n", b"\n", b"the ferry\n"):
            assert answer(decoder, answer(encoder, line)) == line


def test_a_closed_pipe_ends_quietly(trained, tmp_path):
    (tmp_path / "big.txt").write_bytes(PROSE.read_bytes() * 2000)
    with start("encode", tmp_path / "big.txt", "-t", trained) as process:
        assert process.stdout.readline()
        process.stdout.close()
        assert (process.wait(PATIENCE), process.stderr.read()) == (0, b"")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("jobs", [1, 2])
def test_a_signal_leaves_the_old_output(number, jobs, trained, tmp_path):
    (tmp_path / "out.txt").write_text("old")
    # A shell starts its background jobs with SIGINT ignored, and tokcli would inherit that from this test.
    heed_interrupts = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with start("encode", "-t", trained, "-o", tmp_path / "out.txt", "-j", jobs, preexec_fn=heed_interrupts) as process:
        process.stdin.write(PROSE.read_bytes() * 500)  # it returns only once tokcli is reading
        process.send_signal(number)
        assert (process.wait(PATIENCE), process.stderr.read()) == (-number, b"")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out.txt", "old")]


def test_a_kernel_notices_signals_as_it_runs(trained):
    """A signal that waited for the kernel to return would be handled once, however often it was sent."""
    tokenizer, handled = tokcli.load(trained), []
    word = "".join(random.Random(0).choices("the", k=9_000_000))
    tokenizer.encode("warm")
    previous = signal.signal(signal.SIGVTALRM, lambda number, frame: handled.append(frame.f_code.co_name))
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.001, 0.001)
    try:
        tokenizer.encode(word)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    assert handled.count("encode_text") >= 5


def test_progress_bars_show_on_a_terminal_only(tmp_path):
    def train(**options):
        os.mkfifo(pipe := tmp_path / f"pipe{len(options)}")
        feeder = subprocess.Popen(["sh", "-c", '{ sleep 0.5; cat "$0"; } > "$1"', PROSE, pipe])  # bars wait 0.3 s
        arguments = "train", pipe, "--vocab-size", 400, "-o", tmp_path / "t.json"
        shown = on_a_terminal(*arguments, **options)[1] if options else run(*arguments).err
        feeder.wait()
        return shown

    assert all(
        word in train_output for train_output in [train(stream="stderr")] for word in ("counting", "merging", "Trained")
    )
    assert train().count("\n") == 1


def test_text_cannot_drive_the_terminal(trained):
    ids = run("encode", "-t", trained, "--text", "\x1b[2Jgone").out
    assert on_a_terminal("decode", "-t", trained, "--text", ids.strip(), stream="stdout") == (0, "\\x1b[2Jgone\r\n")
    assert on_a_terminal("encode", "-t", trained, "--text", "a", "--format", "bin", stream="stdout") == (2, "")


@pytest.mark.parametrize("name", COMMANDS)
def test_help_is_whole_in_80_columns_and_has_examples(name):
    command, text = command_named(name), run(name, "--help", env={"COLUMNS": "80"}).out
    assert "…" not in text
    for spec in command.declared().values():
        assert set(re.findall(r"[\w-]+", text)) >= {*spec.flags, *spec.choices}
    assert [line.strip() for line in text.splitlines() if line.startswith((" tokcli", " echo"))] == [*command.examples]
    for example in command.examples:
        (words,) = [words for words in map(shlex.split, example.split(" | ")) if words[:2] == ["tokcli", name]]
        assert command.parse(words[2:])


def test_no_color_is_honoured(trained, monkeypatch):
    monkeypatch.setenv("TERM", "xterm-256color")
    for arguments in (["--help"], ["inspect", trained, "--text", "Hello"]):
        for no_color in ("", "1"):
            monkeypatch.setenv("NO_COLOR", no_color)
            styles = re.findall(r"\x1b\[([0-9;]*)m", on_a_terminal(*arguments, stream="stdout")[1])
            assert any(int(code) >= 30 for style in styles for code in style.split(";") if code) == (not no_color)


@pytest.mark.parametrize(
    ("line", "expected"),
    [("tokcli en", ["encode"]), ("tokcli train --vocab", ["--vocab-size"]), ("tokcli encode --format l", ["llmc"])],
)
def test_shell_completion(line, expected):
    asked = {"_TOKCLI_COMPLETE": "complete_bash", "COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
    assert run(env=asked).out.split() == expected


def test_usage_errors():
    assert set(run(status=2).out.split()) >= set(COMMANDS)
    assert "--nonsense" in run("encode", "--nonsense", status=2, env={"NO_COLOR": "1"}).err
    assert "--vocab-size" in run("train", "--vocab-size", "many", status=2, env={"NO_COLOR": "1"}).err


@pytest.mark.parametrize("command", list(map(command_named, COMMANDS)))
def test_every_option_is_read_in_every_spelling(command):
    for name, spec in command.declared().items():
        text = [*spec.choices][-1] if spec.choices else {str: "-x=y", int: "-3", float: "0.5", bool: None}[spec.kind]
        value = text is None or spec.kind(text)
        expected = command({name: (value,) if spec.is_repeatable else value}).values
        for flag in spec.flags:
            for line in [[flag]] if text is None else [[flag, text], [flag + "=" * flag.startswith("--") + text]]:
                assert command.parse(line).values == expected
    assert command.parse([]).values == {}


def test_short_flags_share_a_hyphen_and_two_hyphens_end_the_flags():
    values = command_named("encode").parse(["a.txt", "-qj4", "-", "--", "-q", "--"]).values
    assert values == {"inputs": ("a.txt", "-", "-q", "--"), "quiet": True, "jobs": 4}


def in_shell(script, *arguments, **options):
    """Run a script in which "$@" is tokcli with these arguments."""
    command = ["sh", "-c", script, "sh", *TOKCLI, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def test_with_stderr_closed_the_summary_stays_out_of_the_ids(trained, tmp_path):
    expected, command = run("encode", PROSE, "-t", trained).out, ("encode", PROSE, "-t", trained)
    assert in_shell('"$@" 2>&-', *command).stdout == expected
    assert in_shell('"$@" 2>&-', *command, "-o", tmp_path / "a.txt").returncode == 0
    assert (tmp_path / "a.txt").read_text() == expected


@pytest.mark.parametrize("output", ["a.txt", "a.bin"])
def test_a_deleted_working_directory(output, trained, tmp_path):
    script = 'mkdir gone && cd gone && rmdir ../gone && "$@"'
    result = in_shell(script, "encode", PROSE, "-t", trained, "-o", output, cwd=tmp_path)
    assert result.returncode == 1 and result.stderr.startswith("tokcli: error: ") and result.stderr.count("\n") == 1
    assert in_shell(script, "encode", PROSE, "-t", trained, "-o", tmp_path / output, cwd=tmp_path).returncode == 0


@pytest.mark.parametrize("arguments", [["--help"], ["encode", "--help"], ["--version"]])
def test_help_on_a_full_disk(arguments):
    result = in_shell('"$@" > /dev/full', *arguments)
    assert result.returncode == 1 and result.stderr.startswith("tokcli: error: ") and result.stderr.count("\n") == 1
