"""Mistral's own files, against mistral-common; and SentencePiece's symbols that hold spaces."""

from importlib.resources import files

import pytest
import sentencepiece
from mistral_common.tokens.tokenizers.sentencepiece import SentencePieceTokenizer
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from model_directories import HARD, differing, lay_out, trained_model, udhr_lines
from support import call, read_json, write_json

import tokcli

MISTRAL_DATA = files("mistral_common") / "data"
TEKKEN = MISTRAL_DATA / "tekken_240911.json"


def assert_like(oracle, ours):
    texts = [*HARD, *udhr_lines(), "[INST] a [REFERENCE_DOC_1]"]
    expected = [oracle.encode(text, bos=False, eos=False) for text in texts]
    assert differing(texts, ours.encode_batch(texts), expected) == []
    assert (ours.vocab_size, ours.bos_id, ours.eos_id) == (oracle.n_words, oracle.bos_id, oracle.eos_id)


@pytest.mark.slow
def test_tekken(tmp_path):
    ours, oracle = tokcli.load(lay_out(tmp_path / "a", {"tekken.json": TEKKEN})), Tekkenizer.from_file(TEKKEN)
    assert ours.encode("Hello world") == [22177, 4304]
    assert [ours.id_to_token(id_) for id_ in range(1000)] == list(map(oracle.id_to_piece, range(1000)))
    assert_like(oracle, ours)
    assert "only HF finds" in call("convert", TEKKEN, f"{tmp_path}/hf/").err
    assert tokcli.load(tmp_path / "hf").encode("[INST]Hello world") == [3, 22177, 4304]


def test_a_tekken_file_with_its_own_special_tokens(tmp_path):
    document = read_json(TEKKEN)
    specials = [
        {"rank": rank, "token_str": text, "is_control": True} for rank, text in enumerate(["<unk>", "<s>", "</s>"])
    ]
    config = document["config"] | {"version": "v11", "default_vocab_size": 2000, "default_num_special_tokens": 10}
    document = {"config": config, "vocab": document["vocab"][:3000], "special_tokens": specials}
    path = write_json(tmp_path / "renamed.json", document)
    assert_like(Tekkenizer.from_file(path), tokcli.load(path))
    lay_out(tmp_path / "model", {"tekken.json": path}, {"tokenizer_class": "LlamaTokenizer"})
    assert tokcli.load(tmp_path / "model").encode("</s>") == [1, 2]
    document["vocab"][300]["rank"] = 7
    with pytest.raises(tokcli.TokenizerError, match=r"vocab\[300\]"):
        tokcli.load(write_json(path, document))


@pytest.mark.parametrize(
    "name", ["mistral_instruct_tokenizer_240323.model.v3", "mistral_instruct_tokenizer_241114.model.v7"]
)
@pytest.mark.slow
def test_versioned_models(name, tmp_path):
    lay_out(tmp_path, {f"tokenizer.model.{name[-2:]}": MISTRAL_DATA / name, "params.json": {"dim": 8}})
    assert_like(SentencePieceTokenizer(MISTRAL_DATA / name), tokcli.load(tmp_path))


@pytest.mark.parametrize("model_type", ["unigram", "bpe"])
@pytest.mark.parametrize("options", [{}, {"normalization_rule_name": "identity", "add_dummy_prefix": False}], ids=str)
def test_spaces_inside_a_user_symbol_stay(model_type, options, tmp_path, backend):
    model = trained_model(model_type=model_type, user_defined_symbols=("  ", "a   b"), **options)
    ours = tokcli.load(lay_out(tmp_path, {"a.model": model}) / "a.model")
    texts = ["a  b", "c   b", "a   b", "  a", "a\t  b", "a    b  ", *HARD[:500]]
    expected = sentencepiece.SentencePieceProcessor(model_proto=model).encode(texts)
    assert differing(texts, ours.encode_batch(texts), expected) == []
    assert ours.encode_detailed("a  b").ids == expected[0]
