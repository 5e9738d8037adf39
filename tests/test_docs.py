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


@pytest.mark.parametrize("page", [ROOT / "README.md", ROOT / "docs/recipes.md"], ids=lambda page: page.name)
@pytest.mark.slow
def test_commands_run(page, tmp_path):
    """In order, in one directory. The README's first block is the way to get here."""
    for model in (GPT2, "HuggingFaceTB/SmolLM2-135M-Instruct"):
        hub_file(model)
    shutil.copytree(CORPORA, tmp_path / "corpora")
    path = os.pathsep.join((os.path.dirname(sys.executable), os.environ["PATH"]))
    scripts = [script for script in examples(page, "sh") if "make demo" not in script]
    assert scripts
    for script in scripts:
        command = ["bash", "-eo", "pipefail", "-c", script]
        result = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PATH": path}, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        assert "warning" not in result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_has_only_real_flags(page):
    for name, rest in re.findall(
        r"tokcli (\w+) ((?:[^|\n']|'[^']*')*)", "".join(examples(page, "sh")).replace("\\\n", "")
    ):
        assert command_named(name).parse(shlex.split(rest, comments=True)), rest


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\(([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
