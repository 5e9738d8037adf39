"""The Python examples in the docs run, and their links lead somewhere."""

import re

import pytest
from support import ROOT, hub_file

import tokcli

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("code", [pytest.param(code, id=page.name) for page in PAGES for code in examples(page)])
def test_examples(code, monkeypatch):
    load = tokcli.load
    monkeypatch.setattr(tokcli, "load", lambda name: load(hub_file(name)), raising=False)
    monkeypatch.chdir(ROOT)
    exec(code, {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\(([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
