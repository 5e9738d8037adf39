"""Rank files, with tiktoken as the judge."""

import base64
import random

import pytest
import tiktoken
from hard_text import hard_strings
from support import CODE, PROSE, call, hf, lines_of, read_json, shared, using_backend, write_json
from tiktoken_ext import openai_public

import tokcli
from tokcli.engine.text.byte_alphabet import ALPHABET
from tokcli.formats.ranked import last_splits

TEXTS = [*lines_of(PROSE), CODE.read_text(), "1234567", "<|endofprompt|> <|fim_middle|>", *hard_strings(1000)]
QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def ranks_in(path):
    return {base64.b64decode(token): int(rank) for token, rank in map(bytes.split, path.read_bytes().splitlines())}


def write_ranks(path, tokens):
    tokens = [*(bytes([byte]) for byte in range(256)), *tokens]
    path.write_bytes(b"".join(b"%b %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens)))
    return path


def judge(path, pattern, specials):
    encoding = tiktoken.Encoding("test", pat_str=pattern, mergeable_ranks=ranks_in(path), special_tokens=specials)
    return lambda texts: [encoding.encode(text, allowed_special="all") for text in texts]


@pytest.mark.parametrize("name", ["r50k_base", "cl100k_base", "o200k_base", "qwen"])
@pytest.mark.slow
def test_known_ranks_give_tiktokens_ids_in_hf(name, tmp_path, monkeypatch):
    path = shared(f"tiktoken/{name}.tiktoken")
    monkeypatch.setattr(openai_public, "load_tiktoken_bpe", lambda *arguments, **options: {})
    qwen = {
        "pat_str": QWEN_PATTERN,
        "special_tokens": {"<|endoftext|>": 151643, "<|im_start|>": 151644, "<|im_end|>": 151645},
    }
    facts = qwen if name == "qwen" else getattr(openai_public, name)()
    assert call("convert", path, tmp_path / "t.json", "-q").err == ""
    oracle = hf(tmp_path / "t.json")
    assert [row.ids for row in oracle.encode_batch(TEXTS)] == judge(path, facts["pat_str"], facts["special_tokens"])(
        TEXTS
    )
    assert {token: oracle.token_to_id(token) for token in facts["special_tokens"]} == facts["special_tokens"]


def test_gpt2_and_its_ranks_are_one(gpt2, tmp_path):
    call("convert", gpt2, tmp_path / "a.tiktoken")
    assert (tmp_path / "a.tiktoken").read_bytes() == shared("tiktoken/r50k_base.tiktoken").read_bytes()
    (tmp_path / "other-name").write_bytes((tmp_path / "a.tiktoken").read_bytes().replace(b"\n", b"\r\n"))
    loaded = tokcli.load(tmp_path / "other-name")
    assert (loaded.merges, loaded.eos_id) == (tokcli.load(gpt2).merges, 50256)
    with pytest.warns(tokcli.TokcliWarning, match="is r50k"):
        tokcli.load(tmp_path / "other-name", preset="gpt4")


@pytest.mark.parametrize("which", ["gpt2", "trained"])
def test_our_ranks_in_tiktoken(which, request, tmp_path):
    source = request.getfixturevalue(which)
    call("convert", source, tmp_path / "a.tiktoken")
    beside = read_json(tmp_path / "a.tiktoken.tokcli.json")
    expected = tokcli.load(source).encode_batch(TEXTS)
    assert judge(tmp_path / "a.tiktoken", beside["pat_str"], beside["special_tokens"])(TEXTS) == expected
    assert tokcli.load(tmp_path / "a.tiktoken").encode_batch(TEXTS) == expected


def test_the_pattern_is_never_guessed(tmp_path):
    path = write_ranks(tmp_path / "ranks", [b"12", b"123", b"1234", b"34"])
    assert "--pattern" in call("encode", "-t", path, "--text", "a", status=1).err
    for flags in (["--pattern", r"\p{N}{1,3}+|\D"], ["--preset", "gpt4"]):
        assert call("encode", "-t", path, *flags, "--text", "1234").out == "257 52\n"
    assert "dropped" in call("encode", "-t", path, "--pattern", r"\d+", "--text", "1 2").err


@pytest.mark.parametrize("seed", range(20))
def test_any_ranks(seed, tmp_path, backend):
    """In any order, so that some tokens have several splits and some have none."""
    rng = random.Random(seed)
    tokens = list(dict.fromkeys(bytes(rng.choices(b"abc", k=rng.randint(2, 5))) for _ in range(40)))
    texts = ["".join(rng.choices("abc ", (5, 5, 5, 1), k=30)) for _ in range(100)]
    path = write_ranks(tmp_path / "a.tiktoken", tokens)
    assert tokcli.load(path, pattern=r"\S+|\s").encode_batch(texts) == judge(path, r"\S+|\s", {})(texts)


def test_the_kernel_equals_its_definition():
    rng = random.Random(0)
    tokens = list(dict.fromkeys("".join(rng.choices("aé猫", k=rng.randint(0, 6))) for _ in range(300)))
    ranks = [rng.randrange(40) for _ in tokens]
    with using_backend("python"):
        expected = list(last_splits(tokens, ranks))
    assert list(last_splits(tokens, ranks)) == expected
    assert 0 < expected.count(0) < len(expected)


def test_a_token_that_ranks_reach_another_way_is_refused(tmp_path):
    vocab = {token: id_ for id_, token in enumerate([*ALPHABET, "bc", "ab", "abc"])}
    model = {"type": "BPE", "vocab": vocab, "merges": [["b", "c"], ["a", "b"], ["ab", "c"]]}
    bytes_ = {"type": "ByteLevel", "add_prefix_space": False}
    source = write_json(tmp_path / "t.json", {"model": model, "pre_tokenizer": bytes_, "decoder": bytes_})
    error = call("convert", source, tmp_path / "a.tiktoken", status=1).err
    assert "the text 'abc' gives 97 'a' 256 'bc', and would give 258 'abc'" in error
    assert [path.name for path in tmp_path.iterdir()] == ["t.json"]


def test_a_normalizer_is_a_loss_and_a_template_a_warning(tmp_path):
    call("train", PROSE, "--normalize", "nfc", "--vocab-size", 300, "-o", tmp_path / "nfc.json")
    assert "has no normalizer" in call("convert", tmp_path / "nfc.json", tmp_path / "a.tiktoken", status=1).err
    call("train", PROSE, "--preset", "roberta", "--vocab-size", 300, "-o", tmp_path / "roberta.json")
    assert "`<s> TEXT </s>`" in call("convert", tmp_path / "roberta.json", tmp_path / "a.tiktoken").err


@pytest.mark.parametrize(
    ("line", "problem"), [(b"YQ== 300\n", "line 257"), (b"YWI 300\n", "line 257"), (b"YWI= 5\n", "repeats 1 rank")]
)
def test_bad_ranks(tmp_path, line, problem):
    path = write_ranks(tmp_path / "a.tiktoken", [])
    path.write_bytes(path.read_bytes() + line)
    assert problem in call("encode", "-t", path, "--preset", "gpt2", "--text", "a", status=1).err
