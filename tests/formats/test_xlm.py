"""XLM: BPE with word ends, after Moses."""

import shutil

import pytest
import transformers
from hard_text import hard_strings
from support import lines_of, read_json, refusal, run, shared

import tokcli


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    path = tmp_path_factory.mktemp("xlm")
    shutil.copy(shared("xlm-enfr/vocab.derived.json"), path / "vocab.json")
    shutil.copy(shared("xlm-enfr/codes_enfr"), path / "merges.txt")
    return path


@pytest.fixture(scope="module")
def oracle(directory):
    return transformers.XLMTokenizer(str(directory / "vocab.json"), str(directory / "merges.txt"))


@pytest.mark.quick_cases(0)
def test_the_books_sentences():
    for sentence in read_json(shared("book-ch9/expected.json")):
        options = ["--preset", "xlm", "--lang", sentence["lang"], "--format", "tokens", "--no-add-special"]
        result = run("encode", "-t", shared("xlm-enfr/codes_enfr"), *options, "--text", sentence["text"])
        assert result.out.split() == sentence["tokens"]


@pytest.mark.parametrize(("column", "lang"), [(0, "en"), (1, "fr")])
@pytest.mark.slow
def test_tokens_of_5000_lines(directory, oracle, column, lang):
    lines = [line.split("\t")[column] for line in lines_of(shared("en-fr/fra.txt"))[::28][:5000]]
    assert len(lines) == 5000
    found = tokcli.load(directory, lang=lang).encode_batch(lines, add_special_tokens=False)
    assert found == [oracle.convert_tokens_to_ids(oracle._tokenize(line, lang=lang)) for line in lines]


def test_hard_strings_templates_and_decoding(directory, oracle):
    ours = tokcli.load(directory)
    for text in [*hard_strings(300), "，。　、”“∶：？《》）！（；１」「０．～’…━〈〉【】％"]:
        assert ours.encode(text) == ours.encode_detailed(text).ids == oracle.encode(text), text
    assert ours.encode("Hello.", "Again?") == oracle.encode("Hello.", "Again?")
    assert ours.decode(ours.encode("Café, don’t!")) == "<s>cafe , don 't ! </s>"


def test_codes_and_counts_give_the_same_ids_as_json(directory):
    assert tokcli.load(shared("xlm-enfr"), preset="xlm").vocab == tokcli.load(directory).vocab


def test_offsets_point_into_the_text(directory):
    text = "I  don’t speak «Français» now…"
    encoding = tokcli.load(directory).encode_detailed(text, add_special_tokens=False)
    sources = [text[start:end] for start, end in encoding.offsets]
    assert sources == ["I", "don", "’t", "speak", "«", "Franç", "ais", "»", "now", "…"]


def test_saving_needs_a_directory(directory, tmp_path):
    ours = tokcli.load(directory)
    with pytest.raises(tokcli.UsageError, match="name a directory"):
        ours.save(tmp_path / "tokenizer.json")
    ours.save(tmp_path)
    assert tokcli.load(tmp_path).encode("I speak French.") == ours.encode("I speak French.")


def test_lang_is_checked(directory, trained):
    assert "'zh'" in refusal("encode", "-t", directory, "--lang", "zh", status=2)
    assert "only to XLM" in refusal("encode", "-t", trained, "--lang", "fr", status=2)
