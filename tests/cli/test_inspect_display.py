"""inspect in a terminal and as a page: it fits, it lines up, and text stays text."""

import os
import re
import shutil
import subprocess
import unicodedata
from html.parser import HTMLParser

import pytest
from support import PROSE, call, hub_file, shared, unavailable

from tokcli.analysis.layout import short_names

HOSTILE = [
    "</script><script>document.title='run'</script>",
    "<img src=x onerror=\"document.title='run'\">",
    "</style></svg>{{7*7}}",
    "[bold red]x[/] :smile:",
    "\x1b[31m\x1b]0;title\x07\x9b1m\u202e",
]


def width(line):
    """In a terminal's cells."""
    return sum(0 if unicodedata.category(c)[0] == "M" else 1 + (unicodedata.east_asian_width(c) in "WF") for c in line)


@pytest.fixture(autouse=True)
def plain_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("TERM", "xterm-256color")
    for name in ("NO_COLOR", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def hostile(trained, tmp_path):
    """Arguments that put such text in the vocabulary, the corpus, the text and the names."""
    tokenizer, corpus = tmp_path / "<b>[red]\x1b[1m.json", tmp_path / "<img src=y>[link=z]\x1b[2J.txt"
    specials = [f"--special={token}" for token in HOSTILE]
    call("convert", trained, tokenizer, *specials, "--bos-token", HOSTILE[1], "--bos", "--allow-lossy")
    corpus.write_text("\n".join(HOSTILE * 50))
    looks = ["--text", " ".join(HOSTILE), "--explain", "--find", "script"]
    return [
        tokenizer,
        hub_file("google-bert/bert-base-uncased"),
        "--corpus",
        corpus,
        "--corpus",
        PROSE,
        *looks,
        "--sweep",
    ]


@pytest.mark.slow
def test_four_tokenizers_on_29_languages_fit_80_columns(gpt2):
    names = [gpt2, shared("qwen2.5"), hub_file("FacebookAI/xlm-roberta-base"), hub_file("google-t5/t5-small")]
    lines = call("inspect", *names, "--corpus", shared("udhr"), "--per-file").out.split("\n")
    assert max(map(width, lines)) <= 80
    assert lines[1].split()[:2] == ["gpt2", "qwen2.5"]
    assert len({width(line) for line in lines[1:32]}) == 1
    japanese = next(line for line in lines if line.startswith("jpn")).split()
    assert len(japanese) == 13
    assert (japanese[4][-1], japanese[10][-1], japanese[11], japanese[12]) == ("*", "!", "49%", "0%")


def test_one_tokenizer_takes_one_screen(gpt2):
    lines = call("inspect", gpt2).out.splitlines()
    assert len(lines) <= 24
    assert max(map(width, lines)) <= 80


def test_ids_stand_under_their_tokens(gpt2, trained):
    text = "日本語のテキスト 한국어 مَرحَبًا 🥰👩‍🔬☀️ e\u0301 a│b·" * 3 + "-" * 200
    lines = call("inspect", gpt2, trained, "--text", text).out.split("\n")
    edges = [[width(line[:at]) for at, char in enumerate(line) if char == "│"] for line in lines if "│" in line]
    assert len(edges) > 10
    assert edges[::2] == edges[1::2]
    assert max(map(width, lines)) <= 80


def test_colour(gpt2, monkeypatch):
    assert call("inspect", gpt2, "--text", "a cat").out == "gpt2: 2 tokens\n│a │·cat│\n│64│3797│\n"
    monkeypatch.setenv("FORCE_COLOR", "1")
    backgrounds = re.findall(r"\x1b\[30;48;5;(\d+)m([^\x1b]*)", call("inspect", gpt2, "--text", "a cat").out)
    assert [text for _, text in backgrounds] == ["a", " cat"]
    assert backgrounds[0][0] != backgrounds[1][0]
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b" not in call("inspect", gpt2, "--text", "a cat").out


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_text_stays_text_in_a_terminal(hostile, flags):
    for arguments in (hostile, hostile[:2], [hostile[0], "--list", "vocab"]):
        result = call("inspect", *arguments, *flags)
        assert not re.search("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]", result.out + result.err)
        assert "[bold red]x[/] :smile:" in " ".join(result.out.split()) or arguments == hostile[:2]


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def test_the_page_in_chromium(hostile, tmp_path):
    browser = shutil.which("chromium") or unavailable("chromium is not installed")
    call("inspect", *hostile, "--html", tmp_path / "page.html", "-q")
    source = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert not re.search(r"url\(|@import|https?:", source)
    assert "prefers-color-scheme: dark" in source
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path}/profile"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    command = [browser, *flags, "--dump-dom", (tmp_path / "page.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()
    page = Page(dom)
    assert not {"script", "img", "link", "iframe", "a"} & set(page.tags)
    assert not {"src", "href", "onerror"} & page.attributes
    assert "<title>run" not in dom
    assert all(token in page.text for token in HOSTILE[:4])
    assert (page.tags.count("svg"), page.tags.count("polyline")) == (4, 5)
    for heading in (
        "Parity by corpus",
        "Rank against",
        "Document lengths",
        "Compression against",
        "Can replace",
        "Lossless",
    ):
        assert heading in page.text


def test_short_names():
    paths = ["a/x/tokenizer.json", "b/x/tokenizer.json", "tokenizer.json", "org/gpt2", "org/gpt2", "/data/fr.txt"]
    assert short_names(paths) == ["a/x", "b/x", "tokenizer", "gpt2", "gpt2 (2)", "fr"]
