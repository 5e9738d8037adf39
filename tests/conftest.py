import os

import pytest
from hypothesis import settings
from support import CODE, GPT2, PROSE, hub_file, using_backend

import tokcli

os.environ["RUST_BACKTRACE"] = "0"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["TRANSFORMERS_VERBOSITY"] = "error"
os.environ.pop("TOKCLI_TOKENIZER", None)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")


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
