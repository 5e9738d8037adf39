"""The examples in the docs run, and their links lead somewhere."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from support import CORPORA, GPT2, ROOT, hub_file, optional_module, shared

import tokcli
from tokcli.cli.main import command_named

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("code", [pytest.param(code, id=page.name) for page in PAGES for code in examples(page)])
@pytest.mark.slow
def test_examples(code, monkeypatch, tmp_path):
    load = tokcli.load

    def load_from_cache(name):
        if (tmp_path / name).exists():
            return load(name)
        hub_file(name, "tokenizer_config.json")
        return load(hub_file(name))

    monkeypatch.setattr(tokcli, "load", load_from_cache, raising=False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "corpora").symlink_to(ROOT / "corpora")
    if "fra.txt" in code:
        (tmp_path / "fra.txt").symlink_to(shared("en-fr/fra.txt"))
    if "import torch" in code:
        optional_module("torch")
    exec(code, {})


def run_script(script, directory):
    """Return the status, and stdout and stderr as a terminal would show them, with no times."""
    path = os.pathsep.join((os.path.dirname(sys.executable), os.environ["PATH"]))
    environment = os.environ | {"PATH": path, "COLUMNS": "80", "NO_COLOR": "1"}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    result = subprocess.run(["bash", "-eo", "pipefail", "-c", script], cwd=directory, env=environment, **streams)
    return result.returncode, result.stdout


def comparable(output):
    return [re.sub(r"in \d+\.\d\d s", "in no time", line).rstrip() for line in output.splitlines()]


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page, "console")], ids=lambda page: page.name)
@pytest.mark.slow
def test_commands_print_what_is_shown(page, tmp_path):
    """A page's commands run in order, in one directory. The recipes run too, though they show no output."""
    for model in (GPT2, "HuggingFaceTB/SmolLM2-135M-Instruct"):
        hub_file(model)
    shutil.copytree(CORPORA, tmp_path / "corpora")
    for language, block in re.findall(r"```(sh|console)\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
        if language == "sh" and page.name == "recipes.md":
            status, output = run_script(block, tmp_path)
            assert (status, "warning" in output) == (0, False), output
        for step in re.split(r"(?m)^\$ ", block)[1:] if language == "console" else ():
            command, _, shown = step.partition("\n")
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
    targets = re.findall(r"\]\(([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
