"""The examples in the docs run, and their links lead somewhere."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from support import CORPORA, GPT2, ROOT, hub_file, optional_module, shared

from tokcli.cli.main import command_named

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODELS = (GPT2, "HuggingFaceTB/SmolLM2-135M-Instruct", "google-bert/bert-base-uncased", "distilbert/distilgpt2")
# A command goes on after a backslash, or to the end of its here-document. What it prints follows.
STEP = r"(?ms)^\$ ([^\n]*<<'END'\n.*?^END\n|.*?[^\\]\n)(.*?)(?=^\$ |\Z)"


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def runnable(page):
    blocks = r"```(console|python)\n(.*?)```(?:\n\n```text\n(.*?)```)?"
    return re.findall(blocks, page.read_text(encoding="utf-8"), re.DOTALL)


def run_script(script, directory):
    """Return the status, and stdout and stderr as a terminal would show them, with no times."""
    path = os.pathsep.join((os.path.dirname(sys.executable), os.environ["PATH"]))
    environment = os.environ | {"PATH": path, "COLUMNS": "80", "NO_COLOR": "1"}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    result = subprocess.run(["bash", "-eo", "pipefail", "-c", script], cwd=directory, env=environment, **streams)
    return result.returncode, result.stdout


def comparable(output):
    return [re.sub(r"in \d+\.\d\d s", "in no time", line).rstrip() for line in output.splitlines()]


@pytest.mark.parametrize("page", [page for page in PAGES if runnable(page)], ids=lambda page: page.name)
@pytest.mark.slow
def test_examples_print_what_is_shown(page, tmp_path, monkeypatch, capsys):
    """A page's examples run in order, in one directory. A block of text right after Python is what that prints."""
    text, names = page.read_text(encoding="utf-8"), {}
    for model in MODELS:
        if model in text:
            hub_file(model)
        if re.search(rf"{model} .*--with-weights", text):  # The command would say that it downloads them.
            hub_file(model, "model.safetensors")
    if "import torch" in text or "import trl" in text:
        optional_module("torch")
    if "fra.txt" in text:
        (tmp_path / "fra.txt").symlink_to(shared("en-fr/fra.txt"))
    shutil.copytree(CORPORA, tmp_path / "corpora")
    monkeypatch.chdir(tmp_path)
    for language, block, printed in runnable(page):
        if language == "python":
            capsys.readouterr()
            exec(block, names)
            assert "print(" not in block or capsys.readouterr().out == printed
            continue
        for command, shown in re.findall(STEP, block):
            if command.startswith("export "):
                monkeypatch.setenv(*command.split()[1].split("="))
            status, output = run_script(command, tmp_path)
            assert comparable(output) == comparable(shown)
            assert bool(status) == ("tokcli: error" in shown)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_has_only_real_flags(page):
    in_tables = re.findall(r"\| `(tokcli \w+ [^`]*)`", page.read_text(encoding="utf-8"))
    scripts = "\n".join([*examples(page, "sh"), *in_tables]).replace("\\\n", "")
    for name, rest in re.findall(r"tokcli (\w+) ((?:[^|\n']|'[^']*')*)", scripts):
        assert command_named(name).parse(shlex.split(rest, comments=True)), rest


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], path
