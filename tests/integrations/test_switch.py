"""Under the switch, the libraries' own objects run on the engine, and nothing else about them changes."""

import copy
import inspect
import logging
import os
import pickle
import random
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiktoken
import tokenizers
import transformers
from random_calls import is_ours, outcome, switched
from random_pipelines import random_tokenizer
from support import GPT2, ROOT, hub_file, located, optional_module, read_json, unavailable, write_json

import tokcli
from tokcli.api.integrations.tokenizers_stream import DecodeStream
from tokcli.api.integrations.transformers_engine import link_of

BERT = "google-bert/bert-base-uncased"
RANKS = {bytes([byte]): byte for byte in range(256)} | {b"ab": 256}


def encoding(kind=tiktoken.Encoding, ranks=RANKS):
    return kind("test", pat_str=r"(?s).+", mergeable_ranks=ranks, special_tokens={"<s>": 300})


def has_our_core(one):
    return type(one._core_bpe).__module__.startswith("tokcli")


@pytest.fixture
def python(tmp_path):
    """Runs a program in a Python that has the start-up hook, whether or not the package's own is installed."""
    shutil.copy(ROOT / "tokcli/api/integrations/tokcli_patch.pth", tmp_path)
    (tmp_path / "sitecustomize.py").write_text(f"import site; site.addsitedir({str(tmp_path)!r})")

    def run(program, *arguments, path=(), **variables):
        (tmp_path / "program.py").write_text(program)
        variables["PYTHONPATH"] = os.pathsep.join(map(str, (tmp_path, *path)))
        command = [sys.executable, tmp_path / "program.py", *arguments]
        return subprocess.check_output(command, env=os.environ | variables, text=True).split()

    return run


def test_objects_keep_their_class_and_their_pickle():
    def described(tokenizer):
        batch = tokenizer(["a", "b c"], padding=True, truncation=True, max_length=9)
        pickles = pickle.dumps(tokenizer), b"tokcli" in pickle.dumps(batch), pickle.dumps(encoding())
        return is_ours(batch), type(tokenizer), list(vars(tokenizer)), inspect.signature(tokenizer), pickles

    earlier = transformers.AutoTokenizer.from_pretrained(located(BERT))
    was_ours, *expected = described(earlier)
    with switched():
        assert (was_ours, described(earlier)) == (False, (True, *expected))
        made = transformers.BertTokenizer(vocab={"[UNK]": 0, "a": 1})
        for tokenizer in (transformers.AutoTokenizer.from_pretrained(BERT), made, copy.deepcopy(made)):
            assert type(tokenizer) is transformers.BertTokenizer
            assert is_ours(tokenizer("a"))


def test_unpatch_leaves_the_libraries_as_they_were():
    def state():
        classes = transformers.PreTrainedTokenizerFast, tiktoken.Encoding
        return [dict(vars(one)) for one in classes], list(sys.meta_path), os.environ.get("TOKCLI_PATCH")

    before = state()
    with switched():
        tokcli.patch()
        words, bytewise = transformers.BertTokenizer(vocab={"[UNK]": 0, "a": 1}), encoding()
        assert (is_ours(words("a")), has_our_core(bytewise)) == (True, True)
    tokcli.unpatch()
    assert state() == before
    assert (is_ours(words("a")), has_our_core(bytewise)) == (False, False)
    words.add_tokens(["b"])
    expected = words.encode("a b")
    with switched():
        assert words.encode("a b") == expected


def test_what_cannot_run_exactly_is_left_alone(caplog):
    class Reversed(transformers.BertTokenizer):
        def _convert_encoding(self, *arguments, **options):
            data, encodings = super()._convert_encoding(*arguments, **options)
            return {key: [row[::-1] for row in rows] for key, rows in data.items()}, encodings

    class Doubled(tiktoken.Encoding):
        def encode_ordinary(self, text):
            return super().encode_ordinary(text) * 2

    def results():
        backend = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1, "ab": 2}, [("a", "b")], dropout=1.0))
        ranks = dict(RANKS)
        changed, replaced = encoding(ranks=ranks), encoding()
        ranks[b"abc"] = 257
        replaced._core_bpe = encoding(ranks=ranks)._core_bpe
        return (
            transformers.PreTrainedTokenizerFast(tokenizer_object=backend).encode("ab"),
            Reversed(vocab={"[UNK]": 0, "a": 1}).encode("a"),
            transformers.ByT5Tokenizer().encode("a"),
            encoding(ranks={b"a": 0}).encode_batch(["aa"]),
            encoding(Doubled).encode_ordinary_batch(["ab"]),
            [one.encode("abc") for one in (changed, replaced)],
        )

    expected = results()
    with switched(), caplog.at_level(logging.INFO, "tokcli"):
        assert results() == expected
    assert [message.split(" stays")[0] for message in caplog.messages] == ["TokenizersBackend", "'test'"]


IMPORTS = """
import sys
print([name for name in sys.modules if name.startswith(("tokcli", "tiktoken", "numpy"))] == [], "numpy" in sys.modules)
import tiktoken
ranks = {bytes([byte]): byte for byte in range(256)}
print(type(tiktoken.Encoding("a", pat_str="(?s).", mergeable_ranks=ranks, special_tokens={})._core_bpe).__name__)
"""


@pytest.mark.parametrize(("value", "expected"), [("1", "False False _Core"), ("0", "True False CoreBPE")])
def test_the_variable(python, value, expected):
    assert python(IMPORTS, TOKCLI_PATCH=value) == expected.split()


def test_an_unknown_release_is_still_imported(python, tmp_path):
    (tmp_path / "tiktoken.py").write_text("answer = 42")
    assert python("import tiktoken; print(tiktoken.answer)", TOKCLI_PATCH="1") == ["42"]


WORKERS = """
import sys, tokcli

class Encode:
    def __init__(self, tokenizer):
        self.tokenizer = tokenizer

    def __call__(self, texts):
        return {"kind": [type(self.tokenizer(list(texts)).encodings).__name__] * len(texts)}

if __name__ == "__main__":
    tokcli.patch()
    import torch, transformers
    encode = Encode(transformers.AutoTokenizer.from_pretrained(sys.argv[1]))
    print(transformers.__version__[0], *encode(["a"])["kind"])
    for start in sys.argv[2:]:
        if start == "map":
            import datasets
            data = datasets.Dataset.from_dict({"text": ["a", "b"]})
            print(*set(data.map(encode, input_columns="text", batched=True, num_proc=2)["kind"]))
        else:
            loader = torch.utils.data.DataLoader(["a"], collate_fn=encode, num_workers=1, multiprocessing_context=start)
            print(*next(iter(loader))["kind"])
"""


@pytest.mark.slow
def test_it_holds_in_workers(python):
    optional_module("torch"), optional_module("datasets")
    assert python(WORKERS, located(BERT), "fork", "spawn", "map") == ["5", *["RowEncodings"] * 4]


@pytest.mark.slow
def test_version_4_is_adapted_when_it_is_imported(python):
    optional_module("torch")
    if not (directory := Path(sys.prefix) / "transformers-4").exists():
        unavailable("transformers 4 is absent; run make setup")
    assert python(WORKERS, located(BERT), "fork", path=[directory]) == ["4", *["RowEncodings"] * 2]


def test_the_entry_point_gives_vllm_its_mode(monkeypatch):
    """vLLM is too large for the tests. benchmarks/switch.py runs the real one."""
    loaders, renderers = SimpleNamespace(tokenizers={}), SimpleNamespace(renderers={"hf": ("hf", "HfRenderer")})
    monkeypatch.setitem(sys.modules, "vllm.tokenizers.registry", SimpleNamespace(TokenizerRegistry=loaders))
    monkeypatch.setitem(sys.modules, "vllm.renderers.registry", SimpleNamespace(RENDERER_REGISTRY=renderers))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    module, name = project["entry-points"]["vllm.general_plugins"]["tokcli"].split(":")
    for _ in range(2):
        getattr(optional_module(module), name)()
    assert loaders.tokenizers == {"tokcli": ("tokcli.api.integrations.vllm_mode", "Loader")}
    assert renderers.renderers["tokcli"] == renderers.renderers["hf"]
    assert "TOKCLI_PATCH" not in os.environ


def compare_streams(backend, choices, seed, count):
    rng = random.Random(seed)
    for _ in range(count):
        prompt, ids = (rng.choices(choices, k=rng.randint(0, 25)) for _ in range(2))
        options = {"ids": rng.choice([None, prompt]), "skip_special_tokens": rng.random() < 0.5}
        ours, theirs = DecodeStream(**options), tokenizers.decoders.DecodeStream(**options)
        for id_ in ids:
            id_ = rng.choice([[id_, id_], [], -1, 1 << 30]) if rng.random() < 0.03 else id_
            found, expected = (outcome(lambda one=one, id_=id_: one.step(backend, id_)) for one in (ours, theirs))
            assert found == expected, (options, ids, id_)


def test_a_stream_gives_the_librarys_steps():
    backend = tokenizers.Tokenizer.from_file(str(hub_file(GPT2)))
    choices = [*range(256), *[50256] * 20, *backend.encode("Naïve 猫 \ufffd 👍 text, and more of it. " * 30).ids]
    compare_streams(backend, choices, 0, 300)
    assert link_of(backend).current.engine.inner_texts[290] == " and"
    assert len(link_of(backend).current.engine.inner_texts) > 100


def test_streams_of_random_pipelines(tmp_path):
    charsmap = read_json(hub_file("google-t5/t5-small"))["normalizer"]["precompiled_charsmap"]
    for seed in range(*map(int, os.environ.get("TOKCLI_TEST_SEEDS", "0 60").split())):
        path = write_json(tmp_path / "t.json", random_tokenizer(seed, charsmap)[0])
        backend = tokenizers.Tokenizer.from_file(str(path))
        compare_streams(backend, range(backend.get_vocab_size() + 1), seed, 30)
