import os
import shutil
from collections import Counter
from functools import cache

import pytest
from hypothesis import settings
from support import CODE, GPT2, PROSE, ROOT, hub_file, read_json, shared, using_backend, write_json

import tokcli
from tokcli.core.limits import LIMITS

os.environ["RUST_BACKTRACE"] = "0"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["TRANSFORMERS_VERBOSITY"] = "error"
os.environ["TOKCLI_CACHE_DIR"] = str(ROOT / "build" / "test-cache")
os.environ.pop("TOKCLI_TOKENIZER", None)
tokcli.unpatch()  # Under TOKCLI_PATCH, the oracles would run on our engine.

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the later cases of a costly test as slow, so that `make test` stays short and `make test-slow` has them."""
    seen = Counter()
    for item in items:
        if marker := item.get_closest_marker("quick_cases"):
            seen[item.function] += 1
            if seen[item.function] > marker.args[0]:
                item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def usual_limits():
    """A test shrinks a limit by setting it on LIMITS, and this puts it back."""
    yield
    vars(LIMITS).clear()


@pytest.fixture(params=["native", "python"])
def backend(request):
    with using_backend(request.param):
        yield request.param


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """The path of a small tokenizer with the default recipe."""
    trainer = tokcli.Trainer(vocab_size=600)
    trainer.add_file(PROSE)
    trainer.add_file(CODE)
    path = tmp_path_factory.mktemp("trained") / "tokenizer.json"
    trainer.train().save(path)
    return path


@pytest.fixture(scope="session")
def gpt2():
    return hub_file(GPT2)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A chat model by its name: our tokenizer, transformers', and their directory."""

    @cache
    def build(name):
        from transformers import PreTrainedTokenizerFast

        directory = tmp_path_factory.mktemp(name)
        for file in ("tokenizer.json", "tokenizer_config.json"):
            source = "qwen2.5" if name.startswith("qwen") and file == "tokenizer.json" else name
            shutil.copy(
                hub_file("HuggingFaceTB/SmolLM2-135M-Instruct", file)
                if name == "smollm2"
                else shared(f"{source}/{file}"),
                directory,
            )
        if name == "qwen2":  # it has only the first three of Qwen2.5's added tokens
            document = read_json(directory / "tokenizer.json")
            write_json(directory / "tokenizer.json", document | {"added_tokens": document["added_tokens"][:3]})
        return tokcli.load(directory), PreTrainedTokenizerFast.from_pretrained(directory), directory

    return build
