"""Finding a tokenizer, in each of the forms that models ship it in."""

import shutil

import pytest
import transformers
from hard_text import hard_strings
from support import GPT2, PROSE, call, hf, hub_file, read_json, refusal, run, shared, write_json

import tokcli

TEXTS = hard_strings(200)
BERT = "google-bert/bert-base-uncased"


def directory_of(path, *files):
    for file in files:
        shutil.copy(file, path / file.name)
    return path


def assert_like_transformers(directory):
    ours, oracle = tokcli.load(directory), transformers.AutoTokenizer.from_pretrained(directory)
    assert ours.encode_batch(TEXTS) == oracle(TEXTS)["input_ids"]
    assert ours.encode("a b", "c") == oracle("a b", "c")["input_ids"]
    assert (ours.pad_id, ours.mask_id) == (oracle.pad_token_id, oracle.mask_token_id)
    return ours, oracle


@pytest.mark.parametrize("config", ["qwen2", "qwen2.5", "qwen3"])
@pytest.mark.quick_cases(1)
def test_qwen_directory_with_no_tokenizer_json(config, tmp_path):
    files = shared("qwen2.5/vocab.json"), shared("qwen2.5/merges.txt"), shared(f"{config}/tokenizer_config.json")
    ours, oracle = assert_like_transformers(directory_of(tmp_path, *files))
    assert (ours.bos_id, ours.eos_id, ours.unk_id, ours.vocab_size) == (None, 151645, None, len(oracle))


@pytest.mark.parametrize(
    ("repository", "names", "settings"),
    [
        (GPT2, ["vocab.json", "merges.txt"], {}),
        (GPT2, ["vocab.json", "merges.txt"], {"add_prefix_space": True}),
        (GPT2, ["vocab.json", "merges.txt"], {"add_bos_token": True, "pad_token": "<|pad|>"}),
        ("FacebookAI/roberta-base", ["vocab.json", "merges.txt"], {}),
        (BERT, ["vocab.txt"], {}),
        (BERT, ["vocab.txt"], {"do_lower_case": False, "tokenize_chinese_chars": False, "strip_accents": True}),
    ],
)
@pytest.mark.quick_cases(2)
def test_bare_directories(repository, names, settings, tmp_path):
    directory_of(tmp_path, *(hub_file(repository, name) for name in [*names, "config.json"]))
    write_json(tmp_path / "tokenizer_config.json", settings)
    assert_like_transformers(tmp_path)


@pytest.mark.parametrize("named", ["", "vocab.json", "merges.txt"])
def test_well_known_merges_need_no_config(named, gpt2, tmp_path):
    directory_of(tmp_path, hub_file(GPT2, "vocab.json"), hub_file(GPT2, "merges.txt"))
    assert tokcli.load(tmp_path / named).encode_batch(TEXTS) == tokcli.load(gpt2).encode_batch(TEXTS)


def test_an_unknown_split_rule_is_asked_for(tmp_path):
    write_json(tmp_path / "vocab.json", {"#": 0, "##": 1})
    (tmp_path / "merges.txt").write_text("#version: 0.2\n# #\n  \n")
    assert "--preset" in refusal("encode", "-t", tmp_path)
    assert run("encode", "-t", tmp_path, "--preset", "gpt2", "--text", "###").out == "1 0\n"
    (tmp_path / "merges.txt").write_text("#version: 0.2\n# #\n# x\n")
    assert "merges.txt: line 3: the merge needs 'x'" in refusal("encode", "-t", tmp_path, "--preset", "gpt2")


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-8", "\r\n"), ("utf-16", "\r\n")])
def test_files_as_windows_saves_them(encoding, newline, trained, tmp_path):
    for source in (trained, hub_file(BERT, "vocab.txt")):
        copy = tmp_path / source.name
        copy.write_text(source.read_text(encoding="utf-8"), encoding=encoding, newline=newline)
        assert tokcli.load(copy).vocab == tokcli.load(source).vocab


def test_roles_come_from_the_config_else_from_convention(gpt2):
    mistral, bert = tokcli.load(shared("mistral")), tokcli.load(hub_file(BERT))
    assert (mistral.bos_id, mistral.eos_id, mistral.unk_id, mistral.pad_id) == (1, 2, 0, None)
    assert (bert.bos_id, bert.eos_id, bert.unk_id, bert.pad_id, bert.mask_id) == (101, 102, 100, 0, 103)
    assert tokcli.load(gpt2).eos_id == 50256
    assert tokcli.load(shared("qwen2.5/tokenizer.json")).eos_id == 151645


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"normalizer": {"type": "Sequence", "normalizers": [{"type": "Rot13"}]}}, "normalizer.normalizers[0].type"),
        ({"pre_tokenizer": {"type": "Split", "pattern": {"Regex": r"\Ga"}}}, "pre_tokenizer.pattern"),
        ({"decoder": {"type": "Strip", "start": "one"}}, "decoder.start"),
        ({"post_processor": {"type": "TemplateProcessing"}}, "post_processor.single"),
        ({"normalizer": {"type": "Precompiled", "precompiled_charsmap": "AAAA"}}, "normalizer.precompiled_charsmap"),
        ({"model": {"type": "BPE", "vocab": {"a": 0}, "merges": [["a", "a"]]}}, "model.merges[0]"),
        ({"model": {"type": "BPE", "vocab": {"a": 0}, "merges": ["a"]}}, "model.merges[0]"),
        ({"model": {"type": "BPE", "vocab": {"a": -1}, "merges": []}}, "model.vocab['a']"),
        ({"model": {"type": "Unigram", "vocab": [["a", "x"]]}}, "model.vocab[0]"),
        ({"added_tokens": [{"id": 0}]}, "added_tokens[0].content"),
        ({"added_tokens": [{"content": " "}], "normalizer": {"type": "Strip"}}, "nothing of ' '"),
        ({"version": "3.0"}, "version"),
        ({"surprise": 1}, "'surprise'"),
    ],
)
def test_what_is_broken_or_unknown_is_refused_by_path(change, expected, trained, tmp_path, backend):
    path = write_json(tmp_path / "odd.json", read_json(trained) | change)
    with pytest.raises(tokcli.TokenizerError) as error:
        tokcli.load(path)
    assert str(error.value).startswith(f"{path}: ")
    assert expected in str(error.value)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b'{"model": {"vocab": ', "line 1, column"),
        (b"", "empty"),
        (b'{"added_tokens": [{"content": "\\ud800"}], "model": {"vocab": []}}', "not valid JSON"),
        (b"[1, 2]", "expected an object"),
        (b'{"a": 1}', 'no "model"'),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><html></html>", "HTML page"),
    ],
)
def test_what_is_not_a_tokenizer_is_called_what_it_is(content, expected, tmp_path):
    (tmp_path / "t.json").write_bytes(content)
    assert expected in refusal("encode", "-t", tmp_path / "t.json")


def test_legacy_spellings(tmp_path):
    document = {
        "normalizer": {"strip_left": True, "strip_right": False},
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "str_rep": "▁", "add_prefix_space": True},
        "post_processor": {"type": "RobertaProcessing", "sep": ["b", 2], "cls": ["a", 1]},
        "decoder": {"suffix": "b"},
        "model": {"vocab": {"▁": 0, "a": 1, "b": 2, "▁a": 3}, "merges": ["#version: 0.2", "▁ a"]},
    }
    path = write_json(tmp_path / "old.json", document)
    ours, expected = tokcli.load(path), hf(path).encode(" ab", "b a")
    assert ours.encode(" ab", "b a") == expected.ids
    assert ours.decode(expected.ids) == hf(path).decode(expected.ids)


def test_an_added_tokens_id_is_the_one_that_hf_gives(trained, tmp_path):
    document = read_json(trained)
    document["added_tokens"].append(document["added_tokens"][0] | {"id": 9000, "content": "<new>"})
    path = write_json(tmp_path / "gap.json", document)
    assert tokcli.load(path).encode("<new>") == hf(path).encode("<new>").ids == [600]
    assert "listed with id 9000 but gets 600" in tokcli.inspect(path, strict=True)["notes"][0]


@pytest.mark.parametrize(("format_", "name"), [("vocab-merges", "merges.txt"), ("tiktoken", "*.tiktoken")])
def test_a_stale_companion_stops(format_, name, trained, tmp_path):
    call("train", PROSE, "--vocab-size", 400, "--special", "<a>", "-o", tmp_path / "other.json")
    for source, folder in ((trained, "old"), (tmp_path / "other.json", "new")):
        call("convert", source, f"{tmp_path / folder}/", "--to", format_)
    (stale,), (new,) = ((tmp_path / folder).glob(name) for folder in ("old", "new"))
    stale.write_bytes(new.read_bytes())
    assert "has changed since" in call("encode", "-t", tmp_path / "old", "--text", "a", "--eos", status=1).err


def test_a_companion_stops_where_the_vocabulary_has_moved_its_tokens(trained, tmp_path):
    call("convert", trained, f"{tmp_path}/", "--to", "vocab-merges")
    write_json(path := tmp_path / "vocab.json", {token: 599 - id_ for token, id_ in read_json(path).items()})
    assert "the vocabulary beside it does not" in call("encode", "-t", tmp_path, "--text", "a", status=1).err


def test_a_dictionary_of_another_tokenizer_stops(trained, tmp_path):
    call("train", PROSE, "--vocab-size", 500, "-o", other := tmp_path / "other.json")
    call("train", PROSE, "--dictionary-for", other, "-o", dictionary := tmp_path / "dictionary.json")
    command = ("encode", "--dictionary", dictionary, "--text", "a", "-t")
    call(*command, other, "--strict")
    assert "the tokenizer lacks" in call(*command, trained, status=1).err
    assert "the tokenizer lacks" in call(*command, trained, "--allow-lossy").err


def test_the_default_tokenizer(trained, tmp_path):
    expected = run("encode", "-t", trained, "--text", "the ferry").out
    assert "-t" in refusal("encode", cwd=tmp_path)
    assert run("encode", "--text", "the ferry", env={"TOKCLI_TOKENIZER": str(trained)}, cwd=tmp_path).out == expected
    assert run("encode", "--text", "the ferry", cwd=trained.parent).out == expected


def test_a_mistyped_path(trained):
    assert f"did you mean {trained}?" in refusal("encode", "-t", trained.with_name("tokeniser.json"))
