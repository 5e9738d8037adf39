"""Hub names, against a stand-in for the Hub on the loopback address."""

import hashlib
import http.server
import socket
import threading

import pytest
from support import refusal, run

COMMIT = "1" * 40


@pytest.fixture
def hub(trained, tmp_path):
    files = {"tokenizer.json": trained.read_bytes(), "tokenizer_config.json": b'{"eos_token": "<mask>"}'}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            _, owner, model, *rest = self.path.split("/")
            has_token = self.headers.get("Authorization") == "Bearer secret"
            if owner != "someone" or model not in ("open", "gated", "mirrored"):
                return self.answer(404, b"", "RepoNotFound")
            if model == "gated" and not has_token:
                return self.answer(401, b"", "GatedRepo")
            if rest[1] not in ("main", "v1", COMMIT):
                return self.answer(404, b"", "RevisionNotFound")
            missing = None if model == "mirrored" else "EntryNotFound"
            return self.answer(200, files[rest[2]]) if rest[2] in files else self.answer(404, b"", missing)

        do_HEAD = do_GET

        def answer(self, status, body, error=None):
            self.send_response(status)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            if error:
                self.send_header("X-Error-Code", error)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        yield {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path), "HF_TOKEN": "", "HF_HUB_OFFLINE": "0"}
        server.shutdown()


@pytest.fixture
def no_network(hub):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))  # bound and not listening, so a connection is refused
        yield hub | {"HF_ENDPOINT": f"http://127.0.0.1:{unused.getsockname()[1]}"}


def eos_ids(name, env):
    result = run("encode", "-t", name, "--eos", "--text", "", env=env)
    assert result.err == ""
    return result.out


def test_a_model_is_fetched_with_its_config_and_then_works_offline(hub, no_network):
    assert eos_ids("someone/open", hub) == eos_ids("someone/open@v1", hub) == "4\n"
    assert eos_ids("someone/open", hub | {"HF_HUB_OFFLINE": "1"}) == "4\n"
    assert eos_ids("someone/open", no_network) == "4\n"


def test_a_mirror_may_answer_with_a_bare_404(hub):
    assert eos_ids("someone/mirrored", hub) == "4\n"


def test_a_gated_model_needs_a_token(hub):
    assert "gated" in refusal("encode", "-t", "someone/gated", env=hub)
    assert eos_ids("someone/gated", hub | {"HF_TOKEN": "secret"}) == "4\n"


def test_each_failure_has_its_own_message(hub, no_network):
    assert "neither a file here nor a model" in refusal("encode", "-t", "someone/typo", env=hub)
    assert "no revision v9" in refusal("encode", "-t", "someone/open@v9", env=hub)
    assert "HF_HUB_OFFLINE" in refusal("encode", "-t", "someone/open", env=hub | {"HF_HUB_OFFLINE": "1"})
    assert "cannot be reached" in refusal("encode", "-t", "someone/open", env=no_network)
    assert "no such file" in refusal("encode", "-t", "models/tokenizer.json", env=hub)


def test_a_local_path_wins(hub, trained, tmp_path):
    (tmp_path / "someone/open").mkdir(parents=True)
    (tmp_path / "someone/open/tokenizer.json").write_bytes(trained.read_bytes())
    assert run("encode", "-t", "someone/open", "--eos", "--text", "", env=hub, cwd=tmp_path).out == "2\n"
