"""Dictionaries over a shared tokenizer, pairs, and the way back to text."""

import pickle
import random
from collections import Counter

import pytest
from support import CORPORA, PROSE, call, hf, id_rows, jsonl_records, lines_of, read_json, shared, write_json

import tokcli
from tokcli.engine.decoder import Cleaner, clean_up

PAIRS = CORPORA / "en-fr.tsv"
SPECIALS = ["<pad>", "<unk>", "<s>", "</s>"]


def ranked(base, texts):
    return Counter(
        token for text in texts for token in hf(base).encode(text, add_special_tokens=False).tokens
    ).most_common()


@pytest.fixture(scope="module")
def xlm():
    return tokcli.load(shared("xlm-enfr/codes_enfr"))


def test_the_books_ids(xlm):
    for case in read_json(shared("book-ch9/expected.json")):
        dictionary = shared(f"book-ch9/{case['lang']}_word_dict.json")
        tokenizer, ends = xlm.with_dictionary(dictionary), {"en": (3, 4), "fr": (2, 3)}[case["lang"]]
        assert tokenizer.encode(case["text"]) == case["dict_ids"]
        assert (tokenizer.pad_id, tokenizer.unk_id, tokenizer.bos_id, tokenizer.eos_id) == (0, 1, *ends)
        assert tokenizer.decode(case["dict_ids"], cleanup=True) == case["decoded"].strip()


def test_the_books_sentence_on_the_command_line(tmp_path):
    flags = ["-t", shared("xlm-enfr/codes_enfr"), "--dictionary", shared("book-ch9/en_word_dict.json")]
    ids = call("encode", *flags, "--bos", "--eos", "--text", "I don't speak French.").out
    assert ids == "3 15 100 38 377 476 574 5 4\n"
    assert call("decode", *flags, "--skip-special", "--text", ids.strip()).out == "i don 't speak french .\n"
    assert call("decode", *flags, "--skip-special", "--cleanup", "--text", ids.strip()).out == "i don't speak french.\n"


@pytest.mark.parametrize(
    ("flags", "least", "size"), [([], 1, None), (["--min-frequency", 3], 3, None), (["--vocab-size", 30], 1, 30)]
)
def test_order_and_caps(trained, tmp_path, flags, least, size):
    result = call("train", PROSE, "--dictionary-for", trained, *flags, "-o", tmp_path / "d.json")
    expected = [*SPECIALS, *(token for token, count in ranked(trained, lines_of(PROSE)) if count >= least)][:size]
    assert hf(tmp_path / "d.json").get_vocab() == {token: id_ for id_, token in enumerate(expected)}
    assert read_json(tmp_path / "d.json")["model"]["type"] == "WordLevel"
    assert ("Unknown tokens" in result.err, "warning" in result.err) == (bool(flags), False)
    rows = id_rows(call("encode", PROSE, "-t", trained, "--dictionary", tmp_path / "d.json", "--bos", "--eos").out)
    tokens = [encoding.tokens for encoding in hf(trained).encode_batch(lines_of(PROSE))]
    assert rows == [[2, *(expected.index(t) if t in expected else 1 for t in row), 3] for row in tokens]


def test_round_trip_through_binary(trained, tmp_path, backend):
    call("train", PROSE, "--unit", "file", "--dictionary-for", trained, "-o", tmp_path / "d.json")
    flags = ["-t", trained, "--dictionary", tmp_path / "d.json"]
    call("encode", PROSE, *flags, "--no-add-special", "-o", tmp_path / "a.bin")
    decoded = call("decode", tmp_path / "a.bin", *flags)
    assert (decoded.stdout, decoded.err) == (PROSE.read_bytes(), "")
    assert "another tokenizer" in call("decode", tmp_path / "a.bin", "-t", trained, status=1).err


def test_from_python(trained):
    base = tokcli.load(trained)
    trainer = tokcli.Trainer(dictionary_for=base)
    trainer.add_text("x")
    trainer.add_texts(["y", "z"], weight=3)
    trainer.add_text("z")
    tokenizer = pickle.loads(pickle.dumps(base.with_dictionary(trainer.train())))
    assert list(tokenizer.vocab) == [*SPECIALS, "z", "y", "x"]
    assert tokenizer.encode("xqz") == tokenizer.encode_detailed("xqz").ids == [6, 1, 4]
    with pytest.raises(tokcli.UsageError, match="save each"):
        tokenizer.save("never.json")
    with pytest.raises(tokcli.UsageError, match="lowercase=True"):
        tokcli.Trainer(dictionary_for=base, lowercase=True)


def test_fairseq(xlm, gpt2, tmp_path):
    (tmp_path / "dict.txt").write_text("speak 9\nfr@@ 5\nench 5\nmadeupword0000 0\n")
    tokenizer = xlm.with_dictionary(tmp_path / "dict.txt")
    assert tokenizer.encode("I speak French") == [3, 4, 5, 6]
    assert (tokenizer.bos_id, tokenizer.pad_id, tokenizer.eos_id, tokenizer.vocab_size) == (0, 1, 2, 8)
    assert tokenizer.decode([4, 5, 6]) == "speak french"
    (tmp_path / "dict.txt").write_text("995 9\n15496 5\n")  # as RoBERTa's lists GPT-2's ids
    assert tokcli.load(gpt2).with_dictionary(tmp_path / "dict.txt").encode("Hello world") == [5, 4]


def test_a_word_is_not_taken_for_a_special_token(tmp_path):
    model = {"type": "WordLevel", "vocab": {"a": 0, "PAD": 1}}
    base = tokcli.load(write_json(tmp_path / "base.json", {"model": model}))
    path = write_json(tmp_path / "d.json", {"<unk>": 0, "PAD": 1, "a": 2})
    assert base.with_dictionary(path).encode_batch(["PAD", "a"]) == [[0], [2]]


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("d.json", '{"a": 0, "b": 0}', "same id"),
        ("d.json", '{"a": "0"}', "not an id"),
        ("d.json", '{"a": 0}', "line 1: cannot encode 'b'"),
        ("dict.txt", "a 1\nb\n", "line 2"),
        ("dict.txt", "a 1\na 1\n", "twice"),
    ],
)
def test_bad_dictionaries(trained, tmp_path, name, content, problem):
    (tmp_path / name).write_text(content)
    assert problem in call("encode", "-t", trained, "--dictionary", tmp_path / name, "--text", "b", status=1).err


def test_another_tokenizers_dictionary(trained):
    with pytest.raises(tokcli.TokenizerError, match="made for"):
        tokcli.load(trained).with_dictionary(shared("book-ch9/en_word_dict.json"))


@pytest.mark.parametrize(
    ("text", "clean"),
    [
        ("i don 't know , it 's 5 % ( or less ) !", "i don't know, it's 5% (or less)!"),
        ("c 'est l' homme qu 'il a vu aujourd 'hui ?", "c'est l'homme qu'il a vu aujourd'hui?"),
        ("C ' est l ' homme aujourd ' hui .", "C'est l'homme aujourd'hui."),
        ("he said 'tis 'hello' to the boys' mother", "he said 'tis 'hello' to the boys' mother"),
        ("i do n't and don ' t\n .", "i don't and don't\n ."),
    ],
)
def test_cleanup_in_any_pieces(text, clean):
    assert clean_up(text.encode()).decode() == clean
    data, rng = f"{text} x ".encode() * 9, random.Random(0)
    cuts, cleaner = [0, *sorted(rng.sample(range(len(data)), 60))], Cleaner()
    pieces = [cleaner.feed(data[start:end]) for start, end in zip(cuts, [*cuts[1:], None], strict=True)]
    assert b"".join(pieces) + cleaner.feed(b"", is_last=True) == clean_up(data)


@pytest.fixture
def sides(tmp_path):
    pairs = [line.split("\t") for line in lines_of(PAIRS)]
    for side, name in enumerate(("en.txt", "fr.txt")):
        (tmp_path / name).write_text("".join(pair[side] + "\n" for pair in pairs))
    return pairs, tmp_path / "en.txt", tmp_path / "fr.txt"


def test_pairs_from_columns_and_from_files(trained, sides):
    pairs, english, french = sides
    rows = [[[*hf(trained).encode(text).ids, 2] for text in pair] for pair in pairs]
    limit = sorted(max(map(len, pair)) for pair in rows)[4]
    expected = [
        {"input_ids": source, "labels": target} for source, target in rows if max(len(source), len(target)) <= limit
    ]
    for inputs in ([PAIRS, "--field", 1, "--target-field", 2], [english, "--target", french]):
        result = call("encode", *inputs, "-t", trained, "--eos", "--max-length", limit)
        assert jsonl_records(result.out) == expected
        assert f"Left out {len(rows) - len(expected)} pairs" in result.err


def test_unequal_line_counts(trained, sides, tmp_path):
    _, english, french = sides
    french.write_text(french.read_text() + "un\ndeux\n")
    error = call("encode", english, "--target", french, "-t", trained, "-o", tmp_path / "o.jsonl", status=1).err
    assert f"{english} has 8 lines and {french} has 10 lines" in error
    assert not (tmp_path / "o.jsonl").exists()


def test_a_bad_line_takes_its_partner_with_it(trained, tmp_path):
    (tmp_path / "a").write_bytes(b"a\n\xff\nc\nd\n")
    (tmp_path / "b").write_bytes(b"w\nx\ny\n\xff\n")
    result = call("encode", tmp_path / "a", "--target", tmp_path / "b", "-t", trained, "--errors", "skip")
    decode = tokcli.load(trained).decode
    texts = [decode(record["input_ids"] + record["labels"]) for record in jsonl_records(result.out)]
    assert texts == ["aw</s>", "cy</s>"]
    assert "skipped 2 bad pairs" in result.err
