"""What a newcomer types first gets an answer that leads on."""

import os
import pty
import re
import subprocess

import pytest
from support import CORPORA, PROSE, TOKCLI, call, run

from tokcli.cli.main import COMMANDS, command_named


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (["encode", "hello world"], "give --text 'hello world'"),
        (["encode", "Hello", "world."], "give --text 'Hello world.'"),
        (["decode", "15496", "995"], "give --text '15496 995'"),
        (["decode", "[1, 2]"], "give --text '[1, 2]'"),
        (["encode", "missing.txt"], "no such file; check the path"),
        (
            ["encode", CORPORA / "chats.jsonl"],
            "add --chat to encode or inspect conversations, or name one with --field, or read JSON as it stands with "
            "--input-format text",
        ),
        (["count", "a.txt"], "use tokcli encode --count"),
        (["encode", "--truncate", "5"], "did you mean --max-length?"),
        (["encode", "--model=m.model"], "did you mean --tokenizer?"),
        (["encode", "--input", "a.txt"], "name the files with no flag before them"),
        (["encode", "--zzz"], "see tokcli encode --help"),
        (["encode", "-qz"], "encode has no flag -z; see tokcli encode --help"),
        (["encode", "--max-length"], "--max-length needs a value; see tokcli encode --help"),
        (["encode", "--eos=yes"], "--eos takes no value; see tokcli encode --help"),
        (["--", "encode"], "the command has to come first, as in tokcli encode --help"),
        (["train", "--vocab_size=8000"], "did you mean --vocab-size?"),
        (["encode", "--dropout", "x"], "--dropout cannot be 'x'; give a number, such as 0.1"),
        (["encode", "-qj1", "--dropout", "x"], "--dropout cannot be 'x'; give a number, such as 0.1"),
        (["decode", "--dtype", "u8"], "--dtype cannot be 'u8'; choose one of uint16, uint32"),
    ],
    ids=str,
)
def test_an_error_leads_on(arguments, remedy, trained, monkeypatch):
    monkeypatch.setenv("TOKCLI_TOKENIZER", str(trained))
    result = call(*arguments, status=None)
    assert result.status
    assert result.err.endswith(f"{remedy}\n")


def test_encode_says_that_it_waits_for_the_terminal(trained):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"a\n\x04\x04")
    result = subprocess.run(
        [*TOKCLI, "encode", "-t", trained], stdin=terminal, capture_output=True, text=True, timeout=60
    )
    os.close(keyboard)
    os.close(terminal)
    assert "end with Ctrl-D" in result.stderr
    assert result.stdout == run("encode", "-t", trained, stdin="a\n").out


@pytest.mark.parametrize("name", COMMANDS)
def test_help_opens_with_the_common_flags(name, capsys):
    call(name, "--help")
    text = capsys.readouterr().out
    flags = re.findall(r"^│ (--[\w-]+)", text.partition("╰")[0], re.MULTILINE)
    assert flags == [*command_named(name).common, "--help"]
    assert "<bool>" not in text
    assert len(flags) <= 11 and len(re.findall(r"^ (?:echo .*)?tokcli ", text.partition("╭")[0], re.MULTILINE)) == 3


def test_rare_families_of_flags_have_headings_of_their_own(capsys):
    call("encode", "--help")
    panels = re.findall(r"╭─ (.*?) ─(.*?)╰", capsys.readouterr().out, re.DOTALL)
    headings = {flag: heading for heading, body in panels for flag in re.findall(r"^│ (--[\w-]+)", body, re.MULTILINE)}
    rare = [headings[flag] for flag in ("--target-field", "--dictionary", "--delimiter", "--ray")]
    assert len(set(rare)) == 4 and set(rare) == {heading for heading, _ in panels[-4:]}


def test_inspect_says_why_it_counts_fewer_tokens_than_encode(trained):
    assert "--unit file counts the line ends" in call("inspect", trained, "--corpus", PROSE).err
    whole = call("inspect", trained, "--corpus", PROSE, "--unit", "file")
    assert not whole.err
    assert f"{int(call('encode', PROSE, '-t', trained, '--count').out):,}" in whole.out


def test_each_file_keeps_its_path_and_gets_its_own_sweep(trained, tmp_path):
    (tmp_path / "node_modules/a").mkdir(parents=True)
    (tmp_path / "node_modules/a/i.js").write_text("qqqq")
    (tmp_path / "main.js").write_text("the the the")
    shown = call("inspect", trained, "--corpus", tmp_path, "--per-file", "--sweep", "--sizes", "300,400").out
    assert re.search(r"node_modules/a/i\.js +1\.00 +1\.00", shown.partition("of each corpus")[2])


def test_the_way_to_single_digits_in_gguf_works(tmp_path):
    train = ("train", PROSE, "--vocab-size", 300)
    call(*train, "--split-digits", "-o", tmp_path / "digits.json")
    for refused in ((*train, "--split-digits", "-o"), ("convert", tmp_path / "digits.json")):
        assert "--preset qwen2 --normalize none" in call(*refused, tmp_path / "t.gguf", status=None).err
    call(*train, "--preset", "qwen2", "--normalize", "none", "-o", tmp_path / "t.gguf")
