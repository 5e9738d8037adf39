"""The convert command: its proof, its refusals, its edits, and the formats that HF reads."""

import os

import pytest
from hard_text import hard_strings
from random_pipelines import random_tokenizer
from support import CODE, GPT2, PROSE, call, hf, hf1_ids, hub_file, lines_of, read_json, shared, write_json

import tokcli
from tokcli.formats.registry import WRITABLE

TEXTS = [*lines_of(PROSE), CODE.read_text(), *hard_strings(300)]
BERT = "google-bert/bert-base-uncased"


def ids_of(path):
    return [encoding.ids for encoding in hf(path).encode_batch(TEXTS)]


def small_bpe(path, tokens, merges, **more):
    model = {"type": "BPE", "vocab": {token: id_ for id_, token in enumerate(tokens)}, "merges": merges}
    return write_json(path, {"model": model, **more})


@pytest.mark.parametrize("name", [BERT, "google-t5/t5-small", "FacebookAI/roberta-base", "mistral"])
@pytest.mark.slow
def test_version_2_and_back(name, tmp_path):
    source = shared("mistral/tokenizer.json") if name == "mistral" else hub_file(name)
    call("convert", source, tmp_path / "v2.json", "--to", "hf2")
    assert read_json(tmp_path / "v2.json")["version"] == "2.0"
    assert hf1_ids(tmp_path / "v2.json", TEXTS, resave_to=tmp_path / "theirs.json") == hf1_ids(source, TEXTS)
    call("convert", tmp_path / "theirs.json", tmp_path / "v1.json")
    assert ids_of(tmp_path / "v1.json") == ids_of(source)


def test_a_version_2_file_becomes_usable_in_transformers(trained, tmp_path):
    from transformers import AutoTokenizer

    hf1_ids(trained, [], resave_to=tmp_path / "v2.json")
    call("convert", tmp_path / "v2.json", f"{tmp_path}/model/")
    loaded = AutoTokenizer.from_pretrained(tmp_path / "model")
    assert (loaded(TEXTS).input_ids, loaded.eos_token) == (ids_of(trained), "</s>")


def test_vocab_and_merges(gpt2, trained, tmp_path):
    from tokenizers import ByteLevelBPETokenizer

    call("convert", gpt2, tmp_path / "gpt2", "--to", "vocab-merges")
    assert (tmp_path / "gpt2/merges.txt").read_bytes() == hub_file(GPT2, "merges.txt").read_bytes()
    oracle = ByteLevelBPETokenizer(str(tmp_path / "gpt2/vocab.json"), str(tmp_path / "gpt2/merges.txt"))
    oracle.add_special_tokens(["<|endoftext|>"])
    assert [encoding.ids for encoding in oracle.encode_batch(TEXTS)] == ids_of(gpt2)
    call("convert", trained, tmp_path / "ours/vocab.json")
    for name in ("ours", "ours/vocab.json", "ours/merges.txt"):  # the companion has the split rule
        assert tokcli.load(tmp_path / name).encode_batch(TEXTS) == ids_of(trained)


def test_vocab_txt(tmp_path):
    call("convert", hub_file(BERT), tmp_path / "vocab.txt")
    assert (tmp_path / "vocab.txt").read_bytes() == hub_file(BERT, "vocab.txt").read_bytes()
    call("convert", tmp_path / "vocab.txt", tmp_path / "back.json")
    assert ids_of(tmp_path / "back.json") == ids_of(hub_file(BERT))


def test_a_version_1_companion_opens(tmp_path):
    """Stored as it was first written. It has to be read for good."""
    (tmp_path / "vocab.txt").write_text("?\na\n@b\n")
    companion = {
        "format": "tokcli-companion",
        "version": 1,
        "crc32": 3549845179,
        "normalizer": {"type": "Lowercase"},
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "added_tokens": [{"id": 7, "content": "<end>", "special": True}],
        "roles": {"eos": "<end>"},
        "model": {"type": "WordPiece", "unk_token": "?", "continuing_subword_prefix": "@"},
    }
    write_json(tmp_path / "vocab.txt.tokcli.json", companion)
    loaded = tokcli.load(tmp_path / "vocab.txt")
    assert (loaded.encode("AB c<end>"), loaded.eos_id) == ([1, 2, 0, 7], 7)
    (tmp_path / "vocab.txt").write_text("?\n@b\na\n")
    with pytest.raises(tokcli.TokenizerError, match="has changed since"):
        tokcli.load(tmp_path / "vocab.txt")


def test_merges_with_a_hash_or_a_space(tmp_path):
    source = small_bpe(tmp_path / "t.json", ["#", "##", "a", " ", "a "], [["#", "#"], ["a", " "]])
    error = call("convert", source, tmp_path / "out/merges.txt", status=1).err
    assert "cannot hold a merge with a space" in error
    assert "the text 'a ' gives 4 'a ', and would give 2 'a' 3 ' '" in error
    assert not (tmp_path / "out").exists()
    assert "warning: the text 'a '" in call("convert", source, tmp_path / "out/merges.txt", "--allow-lossy").err
    assert tokcli.load(tmp_path / "out").encode("###") == [1, 0]


def test_a_difference_that_only_the_corpus_shows(trained, tmp_path):
    document = read_json(trained)
    split = document["pre_tokenizer"]["pretokenizers"][0]["pattern"]
    split["Regex"] = "zebra th|" + split["Regex"]
    source = write_json(tmp_path / "t.json", document)
    (tmp_path / "corpus.txt").write_text("Nothing here.\nSome time ago a\nzebra then left.\n")
    call("convert", source, tmp_path / "a.gguf")
    error = call("convert", source, tmp_path / "b.gguf", "--verify", tmp_path / "corpus.txt", status=1).err
    assert "the text 'zebra the' gives" in error
    assert not (tmp_path / "b.gguf").exists()


@pytest.mark.parametrize("format_", ["vocab-txt", "sentencepiece", "fastbpe", "subword-nmt"])
def test_another_kind_of_model_is_refused_even_with_losses(trained, tmp_path, format_):
    assert "cannot hold" in call("convert", trained, tmp_path / "x", "--to", format_, "--allow-lossy", status=1).err


@pytest.mark.parametrize("seed", range(int(os.environ.get("TOKCLI_TEST_SEEDS", "0 4").split()[1])))
@pytest.mark.slow
def test_whatever_is_written_gives_the_same_ids(seed, tmp_path):
    """On other texts than those of the proof, for any pipeline and any format."""
    charsmap = read_json(hub_file("google-t5/t5-small"))["normalizer"]["precompiled_charsmap"]
    document, new_text = random_tokenizer(seed, charsmap)
    source, texts = write_json(tmp_path / "t.json", document), [new_text(30) for _ in range(100)]

    def rows(path):
        return call("encode", "-t", path, "--no-add-special", *(f"--text={text}" for text in texts), status=None).out

    written = []
    for format_ in WRITABLE:
        result = call("convert", source, f"{tmp_path}/{format_}/", "--to", format_, status=None)
        if result.status == 0 and "ids differ for" not in result.err:
            assert rows(tmp_path / format_) == rows(source), format_
            written.append(format_)
        assert (tmp_path / format_).exists() == (result.status == 0)
    assert "hf" in written


def test_edits_move_no_id(gpt2, tmp_path):
    from transformers import AutoTokenizer

    (tmp_path / "chat.jinja").write_text("{% for m in messages %}<|user|>{{ m.content }}{% endfor %}")
    edits = ["--add-token", "été", "--add-token", "the", "--special", "<|user|>", "--pad-token", "<pad>", "--bos"]
    call(
        "convert",
        gpt2,
        f"{tmp_path}/m/",
        *edits,
        "--pad-to-multiple-of",
        64,
        "--chat-template",
        tmp_path / "chat.jinja",
    )
    loaded = AutoTokenizer.from_pretrained(tmp_path / "m")
    assert hf(gpt2).get_vocab().items() <= loaded.get_vocab().items()
    assert (len(loaded), loaded.pad_token_id) == (50304, 50259)
    assert loaded("un été<|user|>").input_ids == [50256, 403, 220, 50257, 50258]
    assert loaded.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False) == "<|user|>a"
    assert (
        "no place for a chat"
        in call("convert", gpt2, tmp_path / "t.json", "--chat-template", tmp_path / "chat.jinja", status=1).err
    )
    assert "spells other text" in call("convert", gpt2, tmp_path / "t.json", "--add-token", "é", status=2).err


@pytest.mark.parametrize("name", ["mistral", GPT2, BERT, "google-t5/t5-small"])
@pytest.mark.quick_cases(1)
def test_an_added_token_is_found_as_after_add_tokens(name, tmp_path):
    from transformers import PreTrainedTokenizerFast

    source = shared("mistral/tokenizer.json") if name == "mistral" else hub_file(name)
    call("convert", source, f"{tmp_path}/m/", "--add-token", "Zorbix", "--strict")
    oracle, ours = PreTrainedTokenizerFast(tokenizer_file=str(source)), tokcli.load(tmp_path / "m")
    oracle.add_tokens(["Zorbix"])
    texts = ["We met Zorbix today.", "Zorbix", "zorbix (Zorbix)  Zorbixes"]
    assert ours.encode_batch(texts) == oracle(texts).input_ids
    ids = ours.encode(texts[0], add_special_tokens=False)
    assert ours.vocab_size - 1 in ids
    assert ours.decode(ids).lower() == oracle.backend_tokenizer.decode(ids).lower()
    assert "t5" in name or ours.decode(ids).lower() == texts[0].lower()  # T5's split drops the space in both.


def test_what_only_the_libraries_do_differently_is_a_note(tmp_path):
    result = call("convert", shared("mistral/tokenizer.model.v1"), f"{tmp_path}/m/", "--bos", "--strict")
    assert "ids differ for special tokens that the text spells" in result.err


def test_a_new_bos_takes_the_old_ones_place(gpt2, tmp_path):
    call("convert", hub_file(BERT), tmp_path / "a.json", "--bos-token", "<s>", "--bos")
    pair = hf(tmp_path / "a.json").encode("a", "b")
    assert (pair.tokens, pair.type_ids) == (["<s>", "a", "[SEP]", "b", "[SEP]"], [0, 0, 0, 1, 1])
    call("convert", gpt2, tmp_path / "b.json", "--bos", "--eos")
    assert hf(tmp_path / "b.json").encode("a").ids == [50256, 64, 50256]
    assert "--special" in call("convert", gpt2, tmp_path / "c.json", "--pad-token", "!", status=2).err


def test_padding_takes_no_name_twice(trained, tmp_path):
    call("convert", trained, tmp_path / "a.json", "--special", "<|unused_602|>", "--pad-to-multiple-of", 8)
    assert sorted(hf(tmp_path / "a.json").get_vocab().values()) == list(range(608))


def test_a_directory_gives_a_model_what_the_source_did(trained, tmp_path):
    from transformers import AutoTokenizer

    (tmp_path / "chat_template.jinja").write_text("old")
    (tmp_path / "new").write_text("{{ 'new' }}")
    call("convert", hub_file(BERT), tmp_path, "--special", "<x>", "--chat-template", tmp_path / "new")
    loaded = AutoTokenizer.from_pretrained(tmp_path)
    assert (loaded("a", "b").token_type_ids, loaded.chat_template) == ([0, 0, 0, 1, 1], "{{ 'new' }}")
    assert "<x>" in loaded.all_special_tokens
    call("convert", trained, tmp_path / "other.json")
    for source, target in ((tmp_path, tmp_path / "tokenizer_config.json"), (tmp_path / "other.json", tmp_path)):
        assert "input too" in call("convert", source, target, status=2).err


def test_edits_beyond_a_gap(tmp_path):
    model = {"type": "WordLevel", "vocab": {"a": 0, "b": 5}, "unk_token": "a"}
    call(
        "convert",
        write_json(tmp_path / "t.json", {"model": model}),
        tmp_path / "u.json",
        "--special",
        "<x>",
        "--pad-to-multiple-of",
        4,
    )
    assert hf(tmp_path / "u.json").get_vocab() == {"a": 0, "b": 5, "<x>": 6, "<|unused_7|>": 7}


def test_what_a_file_cannot_keep_is_said(tmp_path):
    assert (
        "no place for which token is EOS or PAD, nor for the chat template"
        in call("convert", shared("qwen2.5"), tmp_path / "t.json").err
    )


def test_usage(trained, tmp_path):
    assert "--to" in call("convert", trained, tmp_path / "out", status=2).err
    assert "SOURCE and a DEST" in call("convert", trained, status=2).err
    assert "--verify" in call("convert", trained, tmp_path / "a.json", "--field", "x", status=2).err
    assert "input too" in call("convert", trained, trained, status=2).err
