"""OpenAI's names for its encodings and models, against a server on the loopback address."""

import hashlib
import http.server
import threading

import pytest
import tiktoken
from model_directories import HARD, differing
from support import call, shared
from tiktoken.load import load_tiktoken_bpe
from tiktoken_ext import openai_public

import tokcli
from tokcli.formats.openai import ENCODINGS, encoding_named


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """What the server sends for each path, and the paths that were asked for."""
    files = {f"/{path.name}": path.read_bytes() for path in shared("tiktoken").iterdir()}
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(200 if self.path in files else 404)
            self.end_headers()
            self.wfile.write(files.get(self.path, b""))

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("TOKCLI_ENCODINGS_URL", f"http://127.0.0.1:{running.server_port}")
        monkeypatch.setenv("TOKCLI_CACHE_DIR", str(tmp_path / "ours"))
        monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(tmp_path / "theirs"))
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        yield files, requests
        running.shutdown()


def described_by_tiktoken(name, monkeypatch):
    """tiktoken's arguments for the encoding, with the address and hash of the ranks in place of the ranks."""
    monkeypatch.setattr(openai_public, "load_tiktoken_bpe", lambda url, expected_hash: (url, expected_hash))
    return getattr(openai_public, name)()


def test_the_names_are_tiktokens(monkeypatch):
    assert ENCODINGS.keys() == openai_public.ENCODING_CONSTRUCTORS.keys() - {"gpt2"}
    for name, ours in ENCODINGS.items():
        theirs = described_by_tiktoken(name, monkeypatch)
        url, sha256 = theirs["mergeable_ranks"]
        assert (url.rpartition("/")[2], sha256) == (f"{ours.name}.tiktoken", ours.sha256)
        theirs["special_tokens"].pop("<|reserved_200018|>", None)  # a second name for <|endofprompt|>
        assert {token: id_ for id_, token in ours.specials.items()} == theirs["special_tokens"]
    for model in (
        *tiktoken.model.MODEL_TO_ENCODING,
        *(f"{prefix}x" for prefix in tiktoken.model.MODEL_PREFIX_TO_ENCODING),
    ):
        name = tiktoken.encoding_name_for_model(model)
        assert encoding_named(model) == (None if model == "gpt2" else ENCODINGS[name.replace("gpt2", "r50k_base")])


@pytest.mark.parametrize("name", ["o200k_harmony", "cl100k_base"])
@pytest.mark.slow
def test_ids_are_tiktokens(name, monkeypatch):
    ranks = load_tiktoken_bpe(str(shared(f"tiktoken/{ENCODINGS[name].name}.tiktoken")))
    oracle = tiktoken.Encoding(**described_by_tiktoken(name, monkeypatch) | {"mergeable_ranks": ranks})
    ours, texts = tokcli.load(name), [*HARD, "<|start|>user<|message|>Hi<|end|>"]
    assert differing(texts, ours.encode_batch(texts), [oracle.encode(t, allowed_special="all") for t in texts]) == []
    assert ours.vocab_size == oracle.n_vocab
    assert name != "o200k_harmony" or ours.encode("<|start|>") == [200006]


def test_one_download_is_kept(server):
    assert tokcli.load("r50k_base").encode("Hello") == tokcli.load("davinci").encode("Hello") == [15496]
    assert server[1] == ["/r50k_base.tiktoken"]


def test_tiktokens_cache_is_used(server, tmp_path, monkeypatch):
    url, _ = described_by_tiktoken("r50k_base", monkeypatch)["mergeable_ranks"]
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs" / hashlib.sha1(url.encode()).hexdigest()).write_bytes(server[0]["/r50k_base.tiktoken"])
    assert (tokcli.load("r50k_base").encode("Hello"), server[1]) == ([15496], [])


def test_failures_say_where_to_put_the_file(server, tmp_path, monkeypatch):
    def error(name):
        return call("encode", "-t", name, "--text", "a", status=1).err

    place = tmp_path / "ours/r50k_base.tiktoken"
    server[0]["/r50k_base.tiktoken"] = server[0]["/r50k_base.tiktoken"][:-20]
    assert "does not have the known SHA-256" in error("r50k_base")
    assert not place.exists()
    assert "its download failed (Not Found)" in error("p50k_base")
    server[1].clear()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert f"r50k_base.tiktoken as {place}" in error("r50k_base")
    place.parent.mkdir()
    place.write_bytes(shared("tiktoken/r50k_base.tiktoken").read_bytes())
    assert (tokcli.load("r50k_base").encode("Hello"), server[1]) == ([15496], [])


def test_a_local_path_wins(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gpt-4o").write_bytes(trained.read_bytes())
    assert tokcli.load("gpt-4o").vocab_size == 600
