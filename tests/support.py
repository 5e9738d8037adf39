"""Where test data and oracles are found, and how the command is run."""

import contextlib
import importlib
import io
import json
import os
import re
import subprocess
import sys
import tempfile
import warnings
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
from published_data import fetched, hub_answers

from tokcli.engine.kernels import backend

ROOT = Path(__file__).resolve().parent.parent
CORPORA = ROOT / "corpora"
PROSE, CODE = CORPORA / "prose.txt", CORPORA / "code.txt"
TOKCLI = [sys.executable, "-m", "tokcli"]
GPT2 = "openai-community/gpt2"
# tokenizers 1.x has the same import name as 0.23, so `make setup` puts it in a directory of its own.
TOKENIZERS_1 = Path(sys.prefix) / "tokenizers-1"


def unavailable(reason):
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def optional_module(name):
    try:
        return importlib.import_module(name)
    except ImportError:
        unavailable(f"{name} is not installed; run make setup-all")


def shared(name):
    path = Path(os.environ.get("TOKCLI_TEST_DATA", ROOT.parent / "shared" / "data")) / name
    return (
        path if path.exists() else fetched(name) or unavailable(f"the test data {name} is absent; see docs/testing.md")
    )


@cache
def hub_file(repository, name="tokenizer.json"):
    import huggingface_hub

    cached = huggingface_hub.try_to_load_from_cache(repository, name)
    if not (isinstance(cached, str) or os.environ.get("CI") or hub_answers()):
        pytest.skip(f"{repository} cannot be downloaded, since the Hub does not answer")
    try:
        return Path(cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(repository, name))
    except OSError as error:
        unavailable(f"{repository} cannot be downloaded: {error}")


def located(name):
    """A model that cannot be had skips the test here, before transformers asks for it."""
    return hub_file(name) and name if "/" in name else str(shared(name))


def run(*arguments, stdin=b"", status=0, env=None, cwd=None):
    """Run tokcli. The result has `stdout` as bytes, and `out` and `err` as text."""
    result = subprocess.run(
        [*TOKCLI, *map(str, arguments)],
        input=stdin.encode() if isinstance(stdin, str) else stdin,
        capture_output=True,
        env=os.environ | (env or {}),
        cwd=cwd,
        timeout=120,
    )
    result.out, result.err = result.stdout.decode(errors="replace"), result.stderr.decode()
    assert result.returncode == status, result.err
    assert "Traceback" not in result.err and "\0--" not in result.err
    return result


def call(*arguments, status=0):
    """Like `run` with no stdin, but in this process, which saves the start-up. A `status` of None takes any."""
    from tokcli.cli.main import _run

    errors, saved = io.StringIO(), os.dup(1)
    with tempfile.TemporaryFile() as output, warnings.catch_warnings(), contextlib.redirect_stderr(errors):
        os.dup2(output.fileno(), 1)
        try:
            returned = _run(list(map(str, arguments)))
        finally:
            os.dup2(saved, 1)
            os.close(saved)
        output.seek(0)
        data = output.read()
    assert status in (None, returned), errors.getvalue()
    assert "\0--" not in errors.getvalue() and not re.search(
        rb"\\u0000--?[a-z]", data
    )  # An option's name was left unspelled.
    return SimpleNamespace(status=returned, stdout=data, out=data.decode(errors="replace"), err=errors.getvalue())


def refusal(*arguments, status=1, **options):
    """The one line with which tokcli refuses."""
    lines = run(*arguments, status=status, **options).err.splitlines()
    assert len(lines) == 1, lines
    assert lines[0].startswith("tokcli: error: ")
    return lines[0]


def id_rows(text):
    return [[int(word) for word in line.split()] for line in text.splitlines()]


@contextlib.contextmanager
def using_backend(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOKCLI_BACKEND", name)
        backend.is_native.cache_clear()
        try:
            yield
        finally:
            backend.is_native.cache_clear()


def hf(path):
    """tokenizers 0.23.3, with nothing cut or padded."""
    import tokenizers

    oracle = tokenizers.Tokenizer.from_file(str(path))
    oracle.no_truncation()
    oracle.no_padding()
    return oracle


_VERSION_1_SCRIPT = """
import json, sys
sys.path.insert(0, sys.argv[1])
import tokenizers
assert tokenizers.__version__.startswith("1.")
path, texts, resaved = json.load(sys.stdin)
tokenizer = tokenizers.Tokenizer.from_file(path)
if resaved:
    tokenizer.save(resaved)
compiled = tokenizer.compile()
json.dump([compiled.encode(text).ids for text in texts], sys.stdout)
"""


def hf1_ids(path, texts, resave_to=None):
    """The ids that tokenizers 1.x gives. It can also save the file again, as version 2.0."""
    if not TOKENIZERS_1.exists():
        unavailable("tokenizers 1.x is absent; run make setup")
    request = json.dumps([str(path), texts, resave_to and str(resave_to)])
    command = [sys.executable, "-c", _VERSION_1_SCRIPT, TOKENIZERS_1]
    return json.loads(subprocess.run(command, input=request, text=True, stdout=subprocess.PIPE, check=True).stdout)


def write_json(path, document):
    path.write_text(json.dumps(document), encoding="utf-8")
    return path


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return path


def jsonl_records(text):
    return [json.loads(line) for line in text.split("\n")[:-1]]


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def lines_of(path):
    return path.read_text(encoding="utf-8").split("\n")[:-1]
