"""Hub names, against a stand-in for the Hub on the loopback address."""

import hashlib
import http.server
import json
import os
import socket
import subprocess
import sys
import threading
import time
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
from model_directories import trained_model
from safetensors.numpy import load_file, save
from support import id_rows, read_json, refusal, run, write_json
from transformers_probe import TRANSFORMERS_4

COMMIT = "1" * 40


def listing(files, folder):
    prefix = f"{folder}/" if folder else ""
    names = {prefix + name.removeprefix(prefix).split("/")[0] for name in files if name.startswith(prefix)}
    return [{"type": "file" if name in files else "directory", "path": name, "size": 1, "oid": "0"} for name in names]


@pytest.fixture
def served(trained):
    """The files of each model, by its name, and the paths that were asked for."""
    files = {"tokenizer.json": trained.read_bytes(), "tokenizer_config.json": b'{"eos_token": "<mask>"}'}
    nested = {f"text/tokenizer/{name}": data for name, data in files.items()}
    templates = {"chat_template.jinja": b"plain", "additional_chat_templates/tool_use.jinja": b"tools"}
    pieces = {"spiece.model": trained_model(), "config.json": b'{"model_type": "xlm-roberta"}'}
    models = dict.fromkeys(("open", "gated", "mirrored", "down", "slow", "limited", "unlisted"), files)
    return models | {"nested": nested, "chat": files | templates, "pieces": pieces, "gguf": {"q4.gguf": b""}}, []


@pytest.fixture
def hub(served, tmp_path):
    (models, requests), window = served, []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            path = unquote(urlsplit(self.path).path).removeprefix("/api/models")
            _, owner, model, *rest = [*path.split("/"), "", ""]
            has_token = self.headers.get("Authorization") == "Bearer secret"
            if owner != "someone" or model not in models:
                return self.answer(404, b"", "RepoNotFound")
            if model == "down":
                return self.answer(503, b"")
            if model == "limited" or (model == "unlisted" and rest[0] == "tree"):
                window.append(window[0] if window else time.monotonic() + 2)
                if time.monotonic() < window[0]:
                    return self.answer(429, b"")
            if model == "slow":
                time.sleep(3)
            if model == "gated" and not has_token:
                return self.answer(401, b"", "GatedRepo")
            if rest[1] not in ("main", "v1", COMMIT):
                return self.answer(404, b"", "RevisionNotFound")
            files, name = models[model], "/".join(filter(None, rest[2:]))
            missing = None if model == "mirrored" else "EntryNotFound"
            if rest[0] == "revision":
                siblings = [{"rfilename": name} for name in files]
                return self.answer(200, json.dumps({"id": model, "sha": COMMIT, "siblings": siblings}).encode())
            if rest[0] == "tree" and model != "mirrored":
                if "recursive=true" in self.path.lower():
                    entries = [
                        {
                            "type": "file",
                            "path": name,
                            "size": len(files[name]),
                            "oid": hashlib.sha1(files[name]).hexdigest(),
                        }
                        for name in files
                    ]
                    return self.answer(200, json.dumps(entries).encode())
                return self.answer(200, json.dumps(listing(files, name)).encode())
            return self.answer(200, files[name]) if name in files else self.answer(404, b"", missing)

        do_HEAD = do_GET

        def answer(self, status, body, error=None):
            self.send_response(status)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            if status == 429:
                self.send_header("RateLimit", '"resolvers";r=0;t=2')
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
        yield {
            "HF_ENDPOINT": address,
            "HF_HOME": str(tmp_path),
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_TOKEN": "",
            "HF_HUB_OFFLINE": "0",
        }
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


def test_a_warm_name_needs_neither_the_hub_nor_its_library_for_a_day(hub, no_network, served, tmp_path):
    eos_ids("someone/open", hub)
    served[1].clear()
    script = "import sys, tokcli; print(tokcli.load('someone/open').eos_id, 'huggingface_hub' in sys.modules)"
    warm = subprocess.run([sys.executable, "-c", script], env=os.environ | hub, capture_output=True, text=True)
    assert (warm.stdout, served[1]) == ("4 False\n", [])
    (record,) = tmp_path.glob("hub/*/.tokcli-*.json")
    write_json(record, read_json(record) | {"time": time.time() - 25 * 3600})
    assert eos_ids("someone/open", no_network) == "4\n"
    assert eos_ids("someone/open", hub) == "4\n"
    assert served[1]
    next(tmp_path.glob("hub/*/snapshots/*/tokenizer_config.json")).unlink()
    assert eos_ids("someone/open", hub) == "4\n"


def download(hub, *calls):
    script = "from huggingface_hub import hf_hub_download as one, snapshot_download as whole\n" + "\n".join(calls)
    subprocess.run([sys.executable, "-c", script], env=os.environ | hub, check=True, capture_output=True)
    return hub | {"HF_HUB_OFFLINE": "1"}


@pytest.mark.parametrize(
    ("calls", "lacking"),
    [
        (["one('someone/chat', 'tokenizer.json')"], "tokenizer_config.json"),
        (
            ["one('someone/chat', 'tokenizer.json')", "one('someone/chat', 'tokenizer_config.json')"],
            "chat_template.jinja",
        ),
        (["whole('someone/chat', ignore_patterns='additional*')"], "additional_chat_templates/tool_use.jinja"),
    ],
)
def test_a_partial_cache_is_a_stop(calls, lacking, hub):
    offline = download(hub, *calls)
    assert f"lacks {lacking}" in refusal("encode", "-t", "someone/chat", "--eos", "--text", "", env=offline)
    assert "warning" in run("encode", "-t", "someone/chat", "--text", "", "--allow-lossy", env=offline).err
    assert eos_ids("someone/chat", hub) == eos_ids("someone/chat", offline) == "4\n"


def test_another_programs_whole_cache_works_offline(hub):
    assert eos_ids("someone/open", download(hub, "whole('someone/open', allow_patterns='*.json')")) == "4\n"


@pytest.mark.parametrize("library", ["newest", "0.x"])
@pytest.mark.parametrize("model", ["limited", "unlisted"])
@pytest.mark.quick_cases(1)
def test_the_rate_limit_is_waited_out_and_is_no_warning(model, library, hub):
    hub = hub | {"TOKCLI_RETRIES": "1"} | ({"PYTHONPATH": str(TRANSFORMERS_4)} if library == "0.x" else {})
    result = run("encode", "-t", f"someone/{model}", "--eos", "--text", "", "--strict", env=hub)
    assert (result.out, result.err) == ("4\n", "tokcli: the server limits requests, and asks for a wait of 3 s\n")


@pytest.mark.parametrize("library", ["0.x", "newest"])
@pytest.mark.slow
def test_folders_templates_and_bare_files(library, hub, tmp_path):
    hub = hub | ({"PYTHONPATH": str(TRANSFORMERS_4)} if library == "0.x" else {})
    assert eos_ids("someone/nested/text/tokenizer@v1", hub) == "4\n"
    assert "owner/name/folder" in refusal("encode", "-t", "someone/nested", env=hub)
    assert "download q4.gguf" in refusal("encode", "-t", "someone/gguf", env=hub)
    assert id_rows(run("encode", "-t", "someone/pieces", "--text", "", env=hub).out) == [[0, 2]]
    run("convert", "someone/chat", f"{tmp_path}/saved/", env=hub)
    assert read_json(tmp_path / "saved/tokenizer_config.json")["chat_template"] == [
        {"name": "default", "template": "plain"},
        {"name": "tool_use", "template": "tools"},
    ]


@pytest.mark.slow
def test_a_hub_that_is_down_or_slow_is_called_so(hub):
    assert "down or busy (HTTP 503)" in refusal("encode", "-t", "someone/down", env=hub | {"TOKCLI_RETRIES": "2"})
    assert "did not answer in time" in refusal("encode", "-t", "someone/slow", env=hub | {"HF_HUB_ETAG_TIMEOUT": "1"})


@pytest.mark.slow
def test_weights_are_fetched_only_where_they_are_of_use(hub, no_network, served, tmp_path):
    (models, requests), weights = served, save({"wte.weight": np.ones((600, 2), np.float32)})
    rest = models["open"] | {"config.json": b"{}", "pytorch_model.bin": b"old", "onnx/model.onnx": b"old"}
    models["pickled"], models["adapter"] = rest, {"adapter_config.json": b"{}"}
    models["whole"] = rest | {"model.safetensors": weights}
    models["quantized"] = models["whole"] | {"config.json": b'{"quantization_config": {"bits": 4}}'}
    flags = "--special", "<new>", "--with-weights"
    for name, remedy in (
        ("pickled", "save_pretrained"),
        ("adapter", "merge_and_unload"),
        ("quantized", "quantize the"),
    ):
        assert remedy in refusal("convert", f"someone/{name}", f"{tmp_path}/out/", *flags, env=hub)
    assert not [path for path in requests if path.endswith(".safetensors")]
    for name, env in (("online", hub), ("offline", no_network)):
        run("convert", "someone/whole", f"{tmp_path}/{name}/", *flags, env=env)
        assert load_file(tmp_path / name / "model.safetensors")["wte.weight"].tolist() == [[1, 1]] * 601
    assert not [path for path in requests if path.endswith((".bin", ".onnx"))]
