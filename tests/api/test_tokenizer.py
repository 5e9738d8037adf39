"""The Tokenizer object."""

import itertools
import pickle
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hard_text import hard_strings
from support import PROSE, hf, hub_file, lines_of, read_json, shared, using_backend, write_json

import tokcli

BERT, ROBERTA, T5 = "google-bert/bert-base-uncased", "FacebookAI/roberta-base", "google-t5/t5-small"
FIELDS = ["ids", "tokens", "offsets", "word_ids", "attention_mask", "special_tokens_mask"]


def fields(encoding, names=FIELDS):
    return [getattr(encoding, name) for name in names]


@pytest.mark.parametrize("name", [BERT, ROBERTA])
@pytest.mark.parametrize("strategy", ["longest_first", "only_first", "only_second"])
def test_truncation_with_stride_equals_hf(name, strategy):
    ours, oracle = tokcli.load(hub_file(name)), hf(hub_file(name))
    words = lines_of(PROSE)[0].split()
    for first, second, max_length, stride, side in itertools.product(
        (2, 5, 8), (3, 5, 8), (15, 16), (0, 1), ("right", "left")
    ):
        pair = " ".join(words[:first]), " ".join(words[-second:])
        oracle.enable_truncation(max_length, stride=stride, strategy=strategy, direction=side)
        options = {"max_length": max_length, "stride": stride, "truncation": strategy, "truncation_side": side}
        try:
            expected = oracle.encode(*pair)
        except BaseException:  # too short to cut, or a stride that never advances
            with pytest.raises(tokcli.TokcliError):
                ours.encode_detailed(*pair, **options)
            continue
        found = ours.encode_detailed(*pair, **options)
        assert fields(found, [*FIELDS, "type_ids", "sequence_ids"]) == fields(
            expected, [*FIELDS, "type_ids", "sequence_ids"]
        )
        assert list(map(fields, found.overflowing)) == list(map(fields, expected.overflowing))
        if strategy == "longest_first" and side == "right":
            assert ours.encode(*pair, max_length=max_length) == expected.ids


@pytest.mark.parametrize(("padding", "multiple", "side"), [(True, 1, "right"), (True, 8, "left"), (12, 1, "right")])
def test_padding_equals_hf(padding, multiple, side):
    ours, oracle = tokcli.load(hub_file(BERT)), hf(hub_file(BERT))
    oracle.enable_padding(direction=side, length=None if padding is True else padding, pad_to_multiple_of=multiple)
    texts = ["The ferry left.", ("Late?", "Ten minutes late."), ""]
    found = ours.encode_batch_detailed(texts, padding=padding, pad_to_multiple_of=multiple, padding_side=side)
    assert list(map(fields, found)) == list(map(fields, oracle.encode_batch(texts)))
    assert ours.encode_batch(texts, max_length=5) == [
        [101, 1996, 7115, 2187, 102],
        [101, 2397, 102, 2702, 102],
        [101, 102],
    ]


def test_padding_needs_a_token(gpt2):
    tokenizer = tokcli.load(gpt2)
    with pytest.raises(tokcli.UsageError, match="pad_id"):
        tokenizer.encode_detailed("a", padding=2)
    assert tokenizer.encode_detailed("a", padding=2, pad_id=tokenizer.eos_id).ids == [64, 50256]


def test_offsets_cover_the_whole_source():
    qwen, t5 = tokcli.load(shared("qwen2.5")), tokcli.load(hub_file(T5))
    assert qwen.encode_detailed("e\u0301 a").offsets == [(0, 2), (2, 4)]
    assert t5.encode_detailed("\x01the", add_special_tokens=False).offsets == [(1, 4)]
    assert tokcli.load(hub_file("google/flan-t5-small")).encode_detailed("to  be").offsets[:2] == [(0, 2), (2, 6)]


def test_vocabulary(gpt2):
    tokenizer = tokcli.load(gpt2)
    assert (tokenizer.vocab_size, tokenizer.token_to_id("Hello"), tokenizer.id_to_token(995)) == (
        50257,
        15496,
        "Ġworld",
    )
    assert tokenizer.token_to_id("no such token") is None
    assert tokenizer.id_to_token(50257) is None
    assert tokenizer.vocab == hf(gpt2).get_vocab()
    assert [" ".join(merge) for merge in tokenizer.merges] == read_json(gpt2)["model"]["merges"]


def test_the_stream_never_splits_a_character(gpt2):
    stream = tokcli.load(gpt2).decode_stream()
    assert [stream.step(id_) for id_ in (163, 234, 104, 163)] == ["", "", "猫", ""]
    assert stream.finish() == "\ufffd"


@pytest.mark.parametrize("name", [ROBERTA, BERT, T5, "mistral", "clip"])
def test_the_stream_adds_up_to_the_text(name):
    tokenizer = tokcli.load(hub_file(name) if "/" in name else shared(name))
    for ids in tokenizer.encode_batch(lines_of(PROSE) + hard_strings(100)):
        for skip in (False, True):
            stream = tokenizer.decode_stream(skip_special_tokens=skip)
            assert "".join(map(stream.step, ids)) + stream.finish() == tokenizer.decode(ids, skip_special_tokens=skip)


@pytest.mark.parametrize("name", [ROBERTA, T5, "mistral"])
def test_a_stream_goes_on_from_its_prompt_and_ends_before_a_stop(name):
    tokenizer, rng = tokcli.load(hub_file(name) if "/" in name else shared(name)), random.Random(0)
    for text in [*filter(None, lines_of(PROSE)), "猫 🥰🥰 and 猫 again, " * 9]:
        ids = tokenizer.encode(text, add_special_tokens=False)
        cut, whole = rng.randrange(len(ids)), tokenizer.decode(ids)
        rest = whole[len(tokenizer.decode(ids[:cut]).rstrip("\ufffd")) :]
        stop = rest[(at := rng.randrange(len(rest))) : at + rng.randint(1, 7)]
        for stops, expected in (([stop], rest[: rest.index(stop)]), ([rest[-2:] + "\0"], rest), ((), rest)):
            stream = tokenizer.decode_stream(stop=stops, prompt_ids=ids[:cut])
            assert "".join(map(stream.step, ids[cut:])) + stream.finish() == expected
            assert stream.stopped == (stops == [stop])


def test_added_tokens_decode_to_their_own_text(gpt2, tmp_path):
    document = read_json(gpt2)
    document["added_tokens"].append(document["added_tokens"][0] | {"id": 50257, "content": "été", "special": False})
    tokenizer = tokcli.load(write_json(tmp_path / "added.json", document))
    assert tokenizer.encode("un été") == [403, 220, 50257]
    assert tokenizer.decode([403, 220, 50257]) == "un été"


def test_dropped_characters_are_warned_of(tmp_path, backend):
    model = {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": [["a", "b"]]}
    path = write_json(tmp_path / "ab.json", {"model": model})
    tokenizer = tokcli.load(path)
    for _ in range(2):  # the second time from the cache
        with pytest.warns(tokcli.TokcliWarning, match="2 characters dropped"):
            assert tokenizer.encode("aXbY") == hf(path).encode("aXbY").ids == [2]


def test_a_missing_unknown_token_is_an_error(tmp_path, backend):
    path = write_json(tmp_path / "a.json", {"model": {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "?"}})
    with pytest.raises(tokcli.InputError, match="cannot encode 'b'"):
        tokcli.load(path).encode("b")


def test_dropout_is_seeded_lossless_and_the_same_on_both_backends(trained):
    tokenizer, text = tokcli.load(trained), PROSE.read_text(encoding="utf-8")
    ids = tokenizer.encode(text, dropout=0.3, seed=5)
    assert len(tokenizer.encode(text)) < len(ids) < len(text.encode()) == len(tokenizer.encode(text, dropout=1))
    assert (
        ids == tokenizer.encode_detailed(text, dropout=0.3, seed=5).ids != tokenizer.encode(text, dropout=0.3, seed=6)
    )
    assert tokenizer.decode(ids) == text
    with using_backend("python"):
        assert tokcli.load(trained).encode(text, dropout=0.3, seed=5) == ids


def test_dropout_skips_as_often_as_in_hf(gpt2):
    oracle, text = hf(gpt2), PROSE.read_text(encoding="utf-8") * 30
    oracle.model.dropout = 0.3
    assert len(tokcli.load(gpt2).encode(text, dropout=0.3)) == pytest.approx(len(oracle.encode(text)), rel=0.01)


def test_bad_arguments(trained):
    tokenizer = tokcli.load(trained)
    with pytest.raises(tokcli.InputError, match="the id 999999"):
        tokenizer.decode([5, 999999])
    with pytest.raises(tokcli.InputError, match="character 1 is the lone surrogate"):
        tokenizer.encode("a\ud83d")
    for call in (
        lambda: tokenizer.encode(b"bytes"),
        lambda: tokenizer.encode(["a", "b"], max_length=5),
        lambda: tokenizer.encode("a", max_length=2.5),
        lambda: tokenizer.encode_detailed("a", padding="max_length"),
        lambda: tokenizer.encode_detailed("a", pad_to_multiple_of=8),
        lambda: tokenizer.encode_detailed("a", truncation="only_first"),
        lambda: tokenizer.decode(5),
        lambda: tokenizer.encode_batch("one text"),
        lambda: tokenizer.encode("a", max_length=0),
        lambda: tokenizer.encode("a", dropout=2),
        lambda: tokenizer.encode_detailed("a b c d", max_length=2, stride=2),
    ):
        with pytest.raises(tokcli.UsageError):
            call()


def test_threads_share_it_and_it_pickles():
    tokenizer = tokcli.load(hub_file(T5))
    texts = [text * 200 for text in hard_strings(100)]
    expected = [encoding.ids for encoding in hf(hub_file(T5)).encode_batch(texts)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(tokenizer.encode, texts)) == expected
    assert pickle.loads(pickle.dumps(tokenizer)).encode_batch(texts) == expected


def test_no_oracle_and_no_command_line_library_is_imported(trained):
    script = f"import sys, tokcli; tokcli.load({str(trained)!r}).encode('a'); tokcli.Trainer(); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "tokcli.engine.kernels._native" in modules
    assert not {"tokenizers", "transformers", "tiktoken", "sentencepiece", "typer", "rich", "tqdm"} & set(modules)
