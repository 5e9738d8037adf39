"""GGUF files, with llama.cpp's vectors and the gguf package as judges; and llama-tokenize where it is installed."""

import json
import shutil
import subprocess

import gguf
import pytest
from model_directories import lay_out
from support import CODE, PROSE, call, hf, hub_file, id_rows, read_json, shared

import tokcli
from tokcli.formats.gguf import metadata_file, read_metadata
from tokcli.formats.gguf_splits import RULES

NAMES = ("bert-bge", "deepseek-coder", "deepseek-llm", "falcon", "gpt-2", "llama-spm", "phi-3", "starcoder")


def vectors(name):
    texts = shared(f"llamacpp/ggml-vocab-{name}.gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    return texts, id_rows(shared(f"llamacpp/ggml-vocab-{name}.gguf.out").read_text())


def written_by_gguf(path, pre, tensors=0):
    import numpy as np

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gpt2")
    if pre:
        writer.add_tokenizer_pre(pre)
    writer.add_token_list(["a", "b", "ab"])
    writer.add_token_merges(["a b"])
    writer.add_array("some.nested", [[1.5], [2.5, 3.5]])
    for number in range(tensors):
        writer.add_tensor(f"weights{number}", np.zeros(64, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_vectors_directly_and_through_hf(name, tmp_path):
    path, (texts, rows) = shared(f"llamacpp/ggml-vocab-{name}.gguf"), vectors(name)
    assert len(rows) == 46
    assert tokcli.load(path).encode_batch(texts, add_special_tokens=False) == rows
    call("convert", path, tmp_path / "t.json")
    assert [row.ids for row in hf(tmp_path / "t.json").encode_batch(texts, add_special_tokens=False)] == rows


@pytest.mark.parametrize(
    ("source", "name", "keys"),
    [
        ("openai-community/gpt2", "gpt-2", ["model", "pre", "tokens", "token_type", "merges", "eos_token_id"]),
        ("google-bert/bert-base-uncased", "bert-bge", ["model", "tokens", "token_type", "seperator_token_id"]),
    ],
)
def test_we_write_what_llamacpps_converter_wrote(source, name, keys, tmp_path):
    call("convert", hub_file(source), tmp_path / "a.gguf")
    ours, theirs = (
        read_metadata(str(path)).values for path in (tmp_path / "a.gguf", shared(f"llamacpp/ggml-vocab-{name}.gguf"))
    )
    assert [key for key in keys if ours[f"tokenizer.ggml.{key}"] != theirs[f"tokenizer.ggml.{key}"]] == []


def test_the_gguf_package_reads_ours(trained, tmp_path):
    (tmp_path / "chat.jinja").write_text("{{ messages }}")
    call("convert", trained, tmp_path / "a.gguf", "--bos", "--chat-template", tmp_path / "chat.jinja")
    fields = {name: field.contents() for name, field in gguf.GGUFReader(tmp_path / "a.gguf").fields.items()}
    assert {name: value for name, value in fields.items() if not name.startswith("GGUF.")} == read_metadata(
        str(tmp_path / "a.gguf")
    ).values
    assert fields["tokenizer.ggml.tokens"] == list(tokcli.load(trained).vocab)
    wanted = {
        "ggml.pre": "gpt-4o",
        "ggml.add_bos_token": True,
        "ggml.bos_token_id": 1,
        "chat_template": "{{ messages }}",
    }
    assert {key: fields[f"tokenizer.{key}"] for key in wanted} == wanted


@pytest.mark.parametrize(
    ("pre", "problem"), [("future-9", "'future-9' is unknown"), (None, "names no"), ("default", "names no")]
)
def test_an_unknown_split_rule_is_refused(pre, problem, tmp_path):
    path = written_by_gguf(tmp_path / "no-suffix", pre)
    assert problem in call("encode", "-t", path, "--text", "ab", status=1).err
    assert call("encode", "-t", path, "--preset", "gpt2", "--text", "ab").out == "2\n"


def test_a_token_added_to_wordpiece_is_found_only_as_typed(tmp_path):
    call("convert", hub_file("google-bert/bert-base-uncased"), tmp_path / "a.gguf", "--add-token", "covid19")
    rows = tokcli.load(tmp_path / "a.gguf").encode_batch(["covid19", "Covid19"], add_special_tokens=False)
    assert rows == [[30522], [2522, 17258, 16147]]


def test_a_split_rule_with_no_name_is_a_loss(tmp_path):
    call("train", PROSE, "--pattern", r"\S+|\s", "--vocab-size", 400, "-o", tmp_path / "t.json")
    assert "no such split rule" in call("convert", tmp_path / "t.json", tmp_path / "a.gguf", status=1).err


def test_weights_are_neither_read_nor_lost(trained, tmp_path):
    path = written_by_gguf(tmp_path / "model.gguf", "gpt-2", tensors=1)
    with path.open("r+b") as stream:
        stream.truncate(8 << 30)
    assert tokcli.load(path).encode("ab") == [2]
    assert "weights" in call("convert", trained, path, status=1).err
    path.unlink()


@pytest.mark.parametrize("size", [4, 30, 700, 300_000])
def test_a_cut_file(size, tmp_path):
    (tmp_path / "a.gguf").write_bytes(shared("llamacpp/ggml-vocab-llama-spm.gguf").read_bytes()[:size])
    assert "download it again" in call("encode", "-t", tmp_path / "a.gguf", "--text", "a", status=1).err


@pytest.mark.parametrize(
    "flags", [[], ["--preset", "gpt4"], ["--preset", "llama"], ["--preset", "t5"], ["--preset", "bert"]]
)
def test_our_presets(flags, tmp_path):
    call("train", PROSE, CODE, *flags, "--vocab-size", 1000, "-o", tmp_path / "t.json")
    call("convert", tmp_path / "t.json", tmp_path / "a.gguf")
    expected = tokcli.load(tmp_path / "t.json").encode(CODE.read_text())
    assert tokcli.load(tmp_path / "a.gguf").encode(CODE.read_text()) == expected
    if program := shutil.which("llama-tokenize"):  # which adds an EOS only along with a BOS
        command = [program, "-m", tmp_path / "a.gguf", "-f", CODE, "--ids", "--no-escape", "--log-disable"]
        assert json.loads(subprocess.run(command, capture_output=True, check=True).stdout) == (
            expected[:-1] if "t5" in flags else expected
        )


def gguf_with(path, tokens, merges=(), **keys):
    fields = {"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "merges": list(merges)} | keys
    path.write_bytes(metadata_file({f"tokenizer.ggml.{key}": value for key, value in fields.items()}))
    return path


@pytest.mark.parametrize(("pre", "expected"), [("glm4", [2]), ("chatglm-bpe", [0, 1])])
def test_glm4_looks_whole_words_up(pre, expected, tmp_path):
    assert tokcli.load(gguf_with(tmp_path / "a.gguf", ["a", "b", "ab"], pre=pre)).encode("ab") == expected


def test_tokens_that_llamacpp_promotes(tmp_path):
    tokens = [*"</s>PRE", "</s>", "<PRE>"]
    assert tokcli.load(path := gguf_with(tmp_path / "a.gguf", tokens)).encode("</s><PRE>") == [7, 8]
    assert "'</s>' or '<PRE>' becomes one control token" in tokcli.inspect(path, strict=True)["notes"][0]
    assert tokcli.load(gguf_with(path, tokens, fim_pre_token_id=0)).encode("<PRE>") == [0, 4, 5, 6, 3]
    path = gguf_with(tmp_path / "a.gguf", [*tokens[:8], "<|tool_response>"], token_type=[1] * 7 + [3, 3])
    assert tokcli.load(path).encode("</s>") == [0, 1, 2, 3]


def test_a_promoted_token_is_a_warning_in_convert(tmp_path):
    (tmp_path / "a.txt").write_text("</s>\n" * 50)
    call("train", tmp_path / "a.txt", "--preset", "qwen2", "--pattern", r"\S+", "-o", tmp_path / "t.json")
    document = json.loads((tmp_path / "t.json").read_text())
    assert "</s>" in document["model"]["vocab"]
    document |= {"normalizer": None, "pre_tokenizer": RULES[0].pre_tokenizer}
    (tmp_path / "t.json").write_text(json.dumps(document))
    assert "llama.cpp takes for control tokens" in call("convert", tmp_path / "t.json", tmp_path / "a.gguf").err


def test_a_cased_bert_keeps_its_normalizer(tmp_path):
    call("train", PROSE, "--preset", "bert-cased", "--vocab-size", 900, "-o", tmp_path / "t.json")
    call("convert", tmp_path / "t.json", tmp_path / "a.gguf")
    assert read_metadata(str(tmp_path / "a.gguf")).values["tokenizer.ggml.normalizer.lowercase"] is False
    assert tokcli.load(tmp_path / "a.gguf").encode("The Été") == tokcli.load(tmp_path / "t.json").encode("The Été")


def test_gemma_4_is_bpe_over_characters(tmp_path):
    tokens = ["<bos>", "▁", "a", "▁a", "\n", "\n\n", "<0x62>"]
    keys = {"model": "gemma4", "bos_token_id": 0, "add_bos_token": False, "token_type": [3, 1, 1, 1, 1, 1, 6]}
    tokenizer = tokcli.load(gguf_with(tmp_path / "a.gguf", tokens, ["▁ a", "\n \n"], **keys))
    assert tokenizer.encode("a a\n\nb") == [0, 2, 3, 5, 6]
    assert tokenizer.decode([2, 3, 5, 6]) == "a a\n\nb"


@pytest.mark.parametrize(("keys", "name"), [({"model": "rwkv"}, "model 'rwkv'"), ({"pre": "mmbert"}, "'mmbert'")])
def test_what_llamacpp_runs_by_code_of_its_own_is_named(keys, name, tmp_path):
    error = call("encode", "-t", gguf_with(tmp_path / "a.gguf", ["a"], **keys), "--text", "a", status=1).err
    assert "tokcli cannot run" in error
    assert name in error


@pytest.mark.slow
def test_every_split_rule_runs_as_in_hf_and_in_llamacpp(tmp_path):
    """The vocabulary was trained across words, so that a wrong boundary shows in the ids."""
    text = "\n".join(vectors("gpt-2")[0]) + CODE.read_text()[:3000] + " 1234567 a12345" + " " * 40 + "x"
    (tmp_path / "a.txt").write_bytes(text.encode())
    flags = ["--unit", "file", "--pattern", r"[\s\S]{1,40}", "--min-frequency", 1, "--vocab-size", 2000]
    call("train", tmp_path / "a.txt", *flags, "-o", tmp_path / "t.json")
    call("convert", tmp_path / "t.json", tmp_path / "a.gguf", "--allow-lossy")
    values = read_metadata(str(tmp_path / "a.gguf")).values
    for rule in (rule for rule in RULES if rule.is_byte_level):
        (tmp_path / "a.gguf").write_bytes(metadata_file(values | {"tokenizer.ggml.pre": rule.names[0]}))
        (tokenizer := tokcli.load(tmp_path / "a.gguf")).save(tmp_path / "t.json")
        assert (ids := tokenizer.encode(text)) == hf(tmp_path / "t.json").encode(text).ids, rule.names[0]
        if (program := shutil.which("llama-tokenize")) and not rule.is_approximated:
            command = [program, "-m", tmp_path / "a.gguf", "-f", tmp_path / "a.txt", "--ids", "--no-escape"]
            result = subprocess.run(command, capture_output=True)
            assert b"unknown pre-tokenizer" in result.stderr or json.loads(result.stdout) == ids, rule.names[0]


@pytest.mark.parametrize(
    ("specials", "roles", "expected"),
    [
        (["<|im_end|>", "<|endoftext|>"], {"bos_token": None, "eos_token": "<|im_end|>"}, (601, 600)),
        (["<x>", "<end>"], {"eos_token": "<end>"}, (601, 601)),
        (["<x>", "<start>"], {"bos_token": "<start>"}, (601, 601)),
    ],
)
def test_llamacpp_is_not_left_to_take_a_comma_for_bos_or_eos(specials, roles, expected, trained, tmp_path):
    document = read_json(trained) | {"added_tokens": []}
    config = {
        "added_tokens_decoder": {600 + at: {"content": text, "special": True} for at, text in enumerate(specials)}
    }
    document["model"]["vocab"] = {token.replace("<|", "(|"): id_ for token, id_ in document["model"]["vocab"].items()}
    lay_out(tmp_path, {"tokenizer.json": document}, {"bos_token": None, "eos_token": None} | config | roles)
    call("convert", tmp_path, tmp_path / "a.gguf")
    fields = gguf.GGUFReader(tmp_path / "a.gguf").fields
    assert tuple(fields[f"tokenizer.ggml.{role}_token_id"].contents() for role in ("bos", "eos")) == expected
    assert not fields["tokenizer.ggml.add_bos_token"].contents()


def test_a_cased_bert_converts_with_no_word_of_older_releases(tmp_path):
    call("train", PROSE, "--preset", "bert-cased", "--vocab-size", 800, "-o", tmp_path / "t.json")
    assert "older" not in call("convert", tmp_path / "t.json", tmp_path / "a.gguf").err
    assert read_metadata(str(tmp_path / "a.gguf")).values["tokenizer.ggml.normalizer.lowercase"] is False
