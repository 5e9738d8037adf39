"""The Python examples in the docs run, and their links lead somewhere."""

import re

import pytest
from support import ROOT, hub_file, optional_module, shared

import tokcli

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\(([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
