"""The stand-in gives transformers' own results, in versions 4.57 and 5."""

import copy
import gzip
import os
import pickle
import shutil
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import random_calls
import tokenizers
import transformers
from random_pipelines import random_tokenizer
from support import GPT2, hub_file, located, optional_module, read_json, shared, unavailable, write_json

import tokcli
from tokcli.api.integrations.transformers_engine import Link
from tokcli.core.limits import LIMITS

BERT, ROBERTA, T5 = "google-bert/bert-base-uncased", "FacebookAI/roberta-base", "google-t5/t5-small"
SEEDS = range(*map(int, os.environ.get("TOKCLI_TEST_SEEDS", "0 80").split()))


@pytest.fixture(scope="module")
def charsmap():
    return read_json(hub_file(T5))["normalizer"]["precompiled_charsmap"]


@pytest.fixture
def bert():
    return tokcli.for_transformers(located(BERT))


@pytest.mark.parametrize("name", [BERT, ROBERTA, T5, "mistral", pytest.param("qwen2.5", marks=pytest.mark.slow)])
@pytest.mark.quick_cases(1)
def test_random_calls(name):
    random_calls.compare_model(located(name), 200)


@pytest.mark.slow
def test_random_calls_in_version_4():
    if not (directory := Path(sys.prefix) / "transformers-4").exists():
        unavailable("transformers 4 is absent; run make setup")
    command = [sys.executable, random_calls.__file__, directory, "200", BERT, GPT2, T5, located("mistral")]
    assert subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.startswith("4.57.")


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.quick_cases(20)
def test_random_pipelines(seed, charsmap, tmp_path):
    LIMITS.ids_worth_a_table = 0
    document, new_text = random_tokenizer(seed, charsmap)
    path = write_json(tmp_path / "t.json", document)
    original = transformers.PreTrainedTokenizerFast(tokenizer_file=str(path), pad_token="<pad>")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*stays on its original backend")
        stand_in = tokcli.for_transformers(original)
    assert random_calls.compare(original, stand_in, new_text, seed, 25) > 0


def test_broken_bytes_are_decoded_as_transformers_decodes_them():
    LIMITS.ids_worth_a_table = 0
    original = transformers.AutoTokenizer.from_pretrained(located("mistral"))
    ids = [6895, 13, 243, 162, 143, 185, 243, 162, 143]
    assert tokcli.for_transformers(original).decode(ids) == original.decode(ids) == "Hot" + "\ufffd" * 8


def test_it_is_the_models_class_and_leaves_the_original_alone(tmp_path):
    original = transformers.AutoTokenizer.from_pretrained(located(BERT))
    real, stand_in = type(original), tokcli.for_transformers(original)
    assert isinstance(stand_in, real)
    assert type(original) is real
    assert tokcli.for_transformers(stand_in) is stand_in
    assert isinstance(stand_in.backend_tokenizer, tokenizers.Tokenizer)
    for name, tokenizer in (("original", original), ("stand-in", stand_in)):
        tokenizer(["a", "b c"], padding=True, truncation=True, max_length=9)
        tokenizer.save_pretrained(tmp_path / name)
    for file in (tmp_path / "original").iterdir():
        assert (tmp_path / "stand-in" / file.name).read_bytes() == file.read_bytes()
    copies = copy.copy(stand_in), copy.deepcopy(stand_in), pickle.loads(pickle.dumps(stand_in))
    for twin in (*copies, type(stand_in).from_pretrained(tmp_path / "stand-in")):
        assert type(twin) is type(stand_in)
        assert twin("Hello")["input_ids"] == [101, 7592, 102]
    stand_in.add_tokens(["zzz"])
    assert len(stand_in) == len(original) + 1


def test_the_engine_does_the_work(bert, monkeypatch):
    def refuse(*arguments, **options):
        raise AssertionError("transformers was asked")

    bert.decode(list(range(5000)))
    for name in ("_encode_plus", "_decode"):
        monkeypatch.setattr(transformers.PreTrainedTokenizerFast, name, refuse)
    batch = bert(["a b", "c"], ["d", "e"], padding=True, return_offsets_mapping=True, return_tensors="np")
    assert batch.word_ids(0) == [None, 0, 1, None, 0, None]
    assert bert.batch_decode(batch["input_ids"], skip_special_tokens=True) == ["a b d", "c e"]
    assert bert.tokenize("unaffable") == ["una", "##ffa", "##ble"]


def test_changes_to_the_backend_are_followed(bert):
    assert bert.tokenize("Hello") == ["hello"]
    bert.backend_tokenizer.normalizer.lowercase = False
    assert bert.tokenize("Hello") == ["[UNK]"]
    kept = bert.backend_tokenizer
    assert bert.encode("a") == [101, 1037, 102]
    kept.post_processor = tokenizers.processors.TemplateProcessing("$A [SEP]", None, [("[SEP]", 102)])
    assert bert.encode("a") == [1037, 102]
    kept.add_tokens(["a b"])
    assert bert.encode("a b") == [30522, 102]


def test_a_model_with_other_merges_is_followed():
    vocab = {"a": 0, "b": 1, "ab": 2}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("a", "b")]))
    tokenizer = tokcli.for_transformers(transformers.PreTrainedTokenizerFast(tokenizer_object=backend))
    assert tokenizer.encode("ab") == [2]
    tokenizer.backend_tokenizer.model = tokenizers.models.BPE(vocab, [])
    assert tokenizer.encode("ab") == [0, 1]


def test_reading_and_shallow_copies_cost_no_search_for_changes(bert, monkeypatch):
    twin, searches, refresh = copy.copy(bert), [], Link.refresh
    twin.add_tokens(["a b"])
    assert bert.encode("a b") == [101, 30522, 102]
    monkeypatch.setattr(Link, "refresh", lambda *arguments: searches.append(refresh(*arguments)))
    for one in (bert, twin):
        assert (len(one), one.sep_token_id, one.decode(1037), one.vocab_size) == (30523, 102, "a", 30522)
        assert one.convert_tokens_to_string(one.convert_ids_to_tokens(one.encode("b"))) == "[CLS] b [SEP]"
    assert not searches


def test_what_cannot_run_exactly_stays_with_one_warning(bert):
    class Upper:
        def normalize(self, text):
            text.uppercase()

    bert.backend_tokenizer.normalizer = tokenizers.normalizers.Normalizer.custom(Upper())
    with pytest.warns(tokcli.TokcliWarning, match="stays on its original backend") as caught:
        assert bert.tokenize("a 1") == bert.tokenize("b 1") == ["[UNK]", "1"]
    assert len(caught) == 1
    with pytest.warns(tokcli.TokcliWarning, match="ByT5Tokenizer stays on its original backend"):
        assert tokcli.for_transformers(transformers.ByT5Tokenizer()).encode("a") == [100, 1]


def test_threads_may_call_it_with_different_settings(bert):
    def lengths(size):
        return {len(bert("a " * 50, truncation=True, max_length=size)["input_ids"]) for _ in range(200)}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lengths, range(5, 13))) == [{size} for size in range(5, 13)]


def test_chat_templates_and_tokcli_tokenizers(tmp_path, trained):
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(shared(f"mistral/{file}"), tmp_path)
    original = transformers.AutoTokenizer.from_pretrained(tmp_path)
    chats = [[{"role": "user", "content": text}] for text in ("a", "b c é")]
    assert tokcli.for_transformers(tmp_path).apply_chat_template(chats) == original.apply_chat_template(chats)
    ours = tokcli.load(trained)
    assert tokcli.for_transformers(ours).encode("Hello world") == ours.encode("Hello world")
    with pytest.raises(tokcli.UsageError, match="expected a tokenizer or its name"):
        tokcli.for_transformers(5)


def test_tensors_go_to_the_default_device(bert):
    with optional_module("torch").device("meta"):
        batch = bert(["a", "b c"], padding=True, return_length=True, return_offsets_mapping=True, return_tensors="pt")
    assert random_calls.is_ours(batch)
    assert {tensor.device.type for tensor in batch.values()} == {"meta"}


def wrapped(tokenizer):
    """Give a shallow copy a class that pickles in its own way, as vLLM does."""

    class Wrapper(type(tokenizer)):
        def __reduce__(self):
            return wrapped, (tokenizer,)

    twin = copy.copy(tokenizer)
    twin.__class__ = Wrapper
    return twin


def test_a_subclass_decides_how_it_is_copied(bert):
    class Derived(type(bert)):
        pass

    wrapper, derived = wrapped(bert), copy.copy(bert)
    derived.__class__ = Derived
    twins = copy.copy(wrapper), copy.deepcopy(wrapper), pickle.loads(pickle.dumps(wrapper)), copy.deepcopy(derived)
    assert [type(twin).__name__ for twin in twins] == ["Wrapper"] * 3 + ["Derived"]
    for twin in twins:
        assert random_calls.is_ours(batch := twin("Hello"))
        assert batch["input_ids"] == [101, 7592, 102]


def test_encodings_are_the_librarys_own(bert):
    def results(tokenizer):
        batch = tokenizer(["Hello wörld", "a b"], add_special_tokens=False)
        made = tokenizer.backend_tokenizer.post_process(batch[0], batch[1]), tokenizers.Encoding.merge(batch.encodings)
        batch[0].truncate(1)
        return [(one.ids, one.offsets, one.sequence_ids) for one in made], batch.tokens(), type(batch), type(batch[1])

    assert results(bert) == results(transformers.AutoTokenizer.from_pretrained(BERT))


def test_pickles_of_the_second_release_open():
    """0.2.0 made the file, from a tokenizer of three words and an encoding of the bytes and "ab"."""
    words, encoding = pickle.loads(gzip.decompress((Path(__file__).parent / "stand-ins-0.2.pickle.gz").read_bytes()))
    for tokenizer in (words, copy.deepcopy(words)):
        assert random_calls.is_ours(batch := tokenizer("b a c"))
        assert batch["input_ids"] == [2, 1, 0]
    assert type(encoding).__name__ == "StandInEncoding"
    assert encoding.encode("abc") == [256, 99]
