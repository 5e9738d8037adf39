"""Published tokenizers give the ids, offsets and text that tokenizers 0.23.3 gives."""

from functools import cache

import in_memory
import pytest
import transformers
from hard_text import hard_strings
from support import CODE, GPT2, PROSE, hf, hf1_ids, hub_file, id_rows, lines_of, read_json, run, shared, using_backend

import tokcli
from tokcli.formats.loading import load_pipeline

pytestmark = pytest.mark.filterwarnings("ignore:.*dropped, as in HF")
ON_THE_HUB = [
    GPT2,
    "FacebookAI/roberta-base",
    "google-bert/bert-base-uncased",
    "google-bert/bert-base-multilingual-cased",
    "FacebookAI/xlm-roberta-base",
    "google-t5/t5-small",
    "google/flan-t5-small",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
]


@pytest.fixture(scope="module", params=[*ON_THE_HUB, "qwen2.5", "mistral", "clip"])
def published(request, tmp_path_factory):
    """What a user would name, our tokenizer, the file that HF runs, and HF's tokenizer."""
    name = request.param
    source = hub_file(name) if name in ON_THE_HUB else shared(name)
    path = source if name in ON_THE_HUB else source / "tokenizer.json"
    if name == "clip":
        path = tmp_path_factory.mktemp("clip") / "clip.json"
        transformers.AutoTokenizer.from_pretrained(source).backend_tokenizer.save(str(path))
    return source, tokcli.load(source), path, hf(path)


@cache
def documents():
    files = [*sorted(shared("udhr").glob("*.txt")), CODE, PROSE]
    assert len(files) == 31
    return [path.read_text(encoding="utf-8") for path in files]


@cache
def short_texts():
    return [line for document in documents() for line in document.split("\n")[2:40:3]] + hard_strings(600)


@pytest.mark.quick_cases(2)
def test_ids(published):
    _, ours, _, oracle = published
    texts = documents() + short_texts()
    assert ours.encode_batch(texts) == [encoding.ids for encoding in oracle.encode_batch(texts)]


@pytest.mark.quick_cases(2)
def test_ids_on_the_python_backend(published):
    _, ours, _, oracle = published
    with using_backend("python"):
        slow = tokcli.Tokenizer(ours._pipeline)
        assert slow.encode_batch(short_texts()) == [encoding.ids for encoding in oracle.encode_batch(short_texts())]


@pytest.mark.quick_cases(2)
def test_tokens_offsets_and_word_ids(published):
    _, ours, _, oracle = published
    for text in short_texts():
        found, expected = ours.encode_detailed(text), oracle.encode(text)
        assert (found.ids, found.tokens, found.word_ids) == (expected.ids, expected.tokens, expected.word_ids)
        if found.offsets != expected.offsets:
            assert has_listed_difference(ours, oracle, text), text


def has_listed_difference(ours, oracle, text):
    """HF's offsets miss part of a token's source only where characters are merged, reordered or deleted."""
    if oracle.normalizer is None:
        return ours.decode(ours.encode(text)) != text
    whole = oracle.normalizer.normalize_str(text)
    # Between two letters, so that a rule for the start of a text does not count.
    alone = [oracle.normalizer.normalize_str(f"|{char}|").partition("|")[2][:-1] for char in text]
    return "".join(alone) != whole or ("Precompiled" in str(oracle.normalizer) and "" in alone)


@pytest.mark.quick_cases(2)
def test_decoded_text(published):
    source, ours, _, oracle = published
    for ids in ours.encode_batch(documents() + short_texts()):
        for skip in (False, True):
            expected = oracle.decode(ids, skip_special_tokens=skip)
            if source.name == "clip":  # CLIPTokenizer does this outside its tokenizer.json
                expected = expected.replace("</w>", " ").removesuffix(" ")
            assert ours.decode(ids, skip_special_tokens=skip) == expected


@pytest.mark.slow
def test_a_whole_file_streams_in_the_kernels(published):
    _, ours, _, oracle = published
    assert ours._encoder.plan.is_compiled
    text = "".join(documents())
    parts = in_memory.encode(ours._pipeline, text.encode(), unit="file", block_size=20_000, jobs=2)
    assert len(parts) > 25
    ids = oracle.encode(text).ids
    assert id_rows(b"".join(parts).decode()) == [ids]
    assert in_memory.decode(ours._pipeline, b"".join(parts), block_size=30_000, jobs=2) == ours.decode_bytes(ids)


@pytest.mark.quick_cases(2)
@pytest.mark.filterwarnings("ignore:.* has no place for the EOS token")
def test_load_then_save_changes_no_id(published, tmp_path):
    _, ours, _, _ = published
    ours.save(tmp_path / "saved.json")
    texts = [*short_texts(), "-------", "1xxx"]
    assert [encoding.ids for encoding in hf(tmp_path / "saved.json").encode_batch(texts)] == ours.encode_batch(texts)


@pytest.mark.slow
def test_the_file_that_version_1_saves(published, tmp_path):
    _, ours, path, _ = published
    hf1_ids(path, [], resave_to=tmp_path / "v2.json")
    assert read_json(tmp_path / "v2.json")["version"] == "2.0"
    upgraded = tokcli.load(tmp_path / "v2.json")
    expected = ours.encode_batch(short_texts())
    assert upgraded.encode_batch(short_texts()) == expected
    upgraded.save(tmp_path / "v1.json")
    assert [encoding.ids for encoding in hf(tmp_path / "v1.json").encode_batch(short_texts())] == expected


@pytest.mark.parametrize(
    ("vectors", "name"),
    [("gpt-2", GPT2), ("bert-bge", ON_THE_HUB[2]), ("roberta-bpe", ON_THE_HUB[1]), ("qwen2", "qwen2.5/tokenizer.json")],
)
@pytest.mark.quick_cases(2)
def test_llama_cpp_vectors(vectors, name, backend):
    texts = (
        shared(f"llamacpp/ggml-vocab-{vectors}.gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    )
    expected = id_rows(shared(f"llamacpp/ggml-vocab-{vectors}.gguf.out").read_text())
    tokenizer = tokcli.load(hub_file(name) if name in ON_THE_HUB else shared(name))
    assert len(texts) == 46
    assert tokenizer.encode_batch(texts, add_special_tokens=False) == expected


@pytest.mark.parametrize("name", ON_THE_HUB)
@pytest.mark.slow
def test_by_name_from_the_hub(name):
    oracle, texts = hf(hub_file(name)), hard_strings(200)
    assert tokcli.load(name).encode_batch(texts) == [encoding.ids for encoding in oracle.encode_batch(texts)]


def test_scores_are_rounded_as_hf_rounds_them():
    tokens = tokcli.load(hub_file("google-t5/t5-small")).encode_detailed("-------", add_special_tokens=False).tokens
    assert tokens == ["▁", "---", "---", "-"]


def test_a_million_spaces(gpt2):
    text = " " * 1_000_000 + "x"
    assert id_rows(run("encode", "-t", gpt2, stdin=text).out) == [hf(gpt2).encode(text).ids]


def test_saved_truncation_and_padding_are_not_applied():
    pipeline = load_pipeline(str(hub_file("sentence-transformers/all-MiniLM-L6-v2")))
    assert pipeline.definition.components["truncation"]["max_length"] == 128
    rows = id_rows(b"".join(in_memory.encode(pipeline, b"word " * 1000 + b"\nword\n")).decode())
    assert list(map(len, rows)) == [1002, 3]


def test_literal_special_tokens_stay_text(gpt2, backend):
    assert (
        run("encode", "-t", gpt2, "--literal-special", "--text", "a<|endoftext|>b").out
        == "64 27 91 437 1659 5239 91 29 65\n"
    )
    t5 = tokcli.load(hub_file("google-t5/t5-small"))
    ids = t5.encode("a</s>b", literal_special=True)
    assert ids.index(1) == len(ids) - 1
    assert t5.encode("a</s>b").count(1) == 2


def test_lines_of_a_file(gpt2):
    expected = [encoding.ids for encoding in hf(gpt2).encode_batch(lines_of(PROSE))]
    assert id_rows(run("encode", PROSE, "-t", gpt2).out) == expected
