"""Each short cut of the kernels gives what the plain way does. Texts are long, since some start only then."""

import json
import random
from array import array
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import orjson
import pytest
from hard_text import hard_string, hard_strings
from random_pipelines import unusual_pattern
from support import CODE, PROSE, hf, read_json, using_backend, write_json
from test_patterns import USUAL, hf_words, random_pattern

import tokcli
from tokcli.core.errors import TokenizerError
from tokcli.engine.counter import CounterPlan, WordCounter
from tokcli.engine.kernels import lowering
from tokcli.engine.kernels.backend import native
from tokcli.engine.kernels.blocks import Documents, join_texts, utf8
from tokcli.engine.kernels.lowering import scanner
from tokcli.engine.kernels.model_tables import lift_tables
from tokcli.engine.kernels.records import field_texts
from tokcli.engine.models.bpe import Bpe
from tokcli.engine.pipeline.pipeline import Pipeline
from tokcli.engine.pipeline.pre_tokenizers import GPT2_PATTERN
from tokcli.engine.pipeline.presets import GPT4O_PATTERN
from tokcli.engine.pipeline.stages import Stages, VocabSplit, with_vocab_split
from tokcli.engine.pipeline.steps import BEHAVIORS, Piece, Replace, Split, run_steps
from tokcli.engine.text.byte_alphabet import ALPHABET, spell, to_bytes, to_text
from tokcli.engine.text.pattern import Pattern
from tokcli.formats.loading import load_pipeline
from tokcli.formats.tokenizer_json import read_tokenizer_json, tokenizer_json

WIDE = "猫が好き。我们的中文分词器éя😀"


def kernel_words(step, texts):
    counter = WordCounter(CounterPlan(Stages([step], [])))
    assert counter.plan.before_cache
    counter.count(Documents.of(list(map(to_bytes, texts))))
    return dict(counter.words())


def defined_words(step, texts):
    return Counter(piece.text for text in texts for piece in run_steps([step], Piece(text)))


def runs(rng, alphabet, count):
    return "".join(rng.choice(alphabet) * rng.choice([1, 1, 1, 1, 1, 2, 3, 7, 70]) for _ in range(count))


@pytest.mark.parametrize("source", USUAL)
def test_a_long_text_is_split_as_in_hf(source):
    texts = ["".join(hard_strings(200)), *hard_strings(100), "1" * 3000 + " " * 3000 + "a"]
    expected = Counter(word for text in texts for word in hf_words(source, text))
    assert kernel_words(Split(Pattern.parse(source)), texts) == expected


def test_random_patterns_on_long_texts_with_bad_bytes():
    rng, tried = random.Random(2), Counter()
    for _ in range(150):
        pattern = Pattern.parse(random_pattern(rng) + rng.choice(["", "", "", "|a{130}"]))
        if pattern.automaton:
            tried[type(scanner(pattern.automaton))] += 1
            cut = Split(pattern, rng.choice(list(BEHAVIORS)), invert=rng.random() < 0.5)
            data = [to_bytes(runs(rng, "aabbé \n\udce2\udc80", rng.choice([1, 5, 400]))) for _ in range(8)]
            texts = list(map(to_text, data))
            assert kernel_words(cut, texts) == defined_words(cut, texts), pattern.source
    assert min(tried[native.TwoWayScanner], tried[native.PlainScanner]) > 10


def test_a_replacement_at_the_start_equals_its_definition():
    rng = random.Random(4)
    for source, content in product(["a+", " ", "é{1,2}", "[ab]+(?!é)", "(?:a|ab)"], ["", "▁"]):
        step = Replace(Pattern.parse(r"\A" + source), content)
        assert lowering.lower_steps([step])
        texts = [hard_string(rng, "aabé ", 4) for _ in range(60)]
        assert kernel_words(step, texts) == defined_words(step, texts)


def test_random_lookaheads_on_long_texts_with_bad_bytes():
    rng, tried = random.Random(3), 0
    for _ in range(400):
        pattern = Pattern.parse(unusual_pattern(rng))
        split = Split(pattern, rng.choice(list(BEHAVIORS)), invert=rng.random() < 0.5)
        if not pattern.automaton and lowering.lower_steps([split]):
            tried += 1
            texts = [to_text(to_bytes(runs(rng, "aabbé 1\n\udce2\udc80", size))) for size in (1, 5, 400)]
            assert kernel_words(split, texts) == defined_words(split, texts), pattern.source
    assert tried > 20


@pytest.mark.parametrize("source", lowering._QUICK_SPLITS)
@pytest.mark.quick_cases(2)
def test_the_vector_split_equals_the_pattern(source):
    rng = random.Random(3)
    alphabets = [
        "aB1 \n/;",
        " \t\r\n\va.",
        "astrevmldLS' 1",
        list(map(chr, range(128))),
        "aB 1\n(" * 30 + "é\xa0٣\u0301",
        "aB s'\n/!éÉяЯ猫猫。«ǅʰſ\u0301\u093f",
        "яЯ猫。 '1" * 9 + "😀𐐀\u3000２\u0e31",
    ]
    for alphabet in alphabets:
        texts = [runs(rng, alphabet, rng.randint(1, 60)) for _ in range(150)]
        texts += ["".join(rng.choices(alphabet, k=size)) for size in (*range(1, 140), 3000)]
        expected = Counter(word for text in texts for word in hf_words(source, text))
        assert kernel_words(Split(Pattern.parse(source)), texts) == expected


@pytest.mark.parametrize("source", lowering._QUICK_SPLITS)
@pytest.mark.quick_cases(3)
def test_the_vector_split_with_a_vocabulary_s_cuts_and_bad_bytes(source):
    rng, alphabet = random.Random(9), "猫犬山яЯю。、«'s \u0301\u093fA😀"
    tokens = ["猫犬", "山山", "яю", "。、", "😀😀"]
    vocab = [*ALPHABET, *map(spell, tokens), spell(to_text("犬山".encode()[2:4]))]
    model = Bpe({token: id_ for id_, token in enumerate(vocab)}, array("I"))
    step = VocabSplit(model, Split(Pattern.parse(source)), is_spelled=True)
    bad = [b"\xe7", b"\xe7\x8c", b"\x80", b"\xd1", b"\xc0\x80", b"\xe0\x91\x8f", b"\xed\xa0\x80", b"\xff"]
    parts = [*map(str.encode, alphabet * 9), *bad]
    texts = [to_text(b"".join(rng.choices(parts, k=size))) for size in range(1, 150)]
    texts += [runs(rng, alphabet, 12) for _ in range(40)] + ["猫犬犬" * 4000 + "Ab's"]
    assert kernel_words(step, texts) == defined_words(step, texts)


def test_the_vector_split_knows_every_character_of_two_and_three_bytes():
    characters = [chr(point) for point in range(0x80, 0x10000) if point >> 11 != 0xD800 >> 11]
    text = "".join(f"a{char}!{char}B{char}\n" for char in characters[:0x3100] + characters[0x3100::7])
    for source in (GPT2_PATTERN, GPT4O_PATTERN):
        assert kernel_words(Split(Pattern.parse(source)), [text]) == Counter(hf_words(source, text))


def test_strings_become_utf8_as_in_python():
    rng = random.Random(10)
    for alphabet in ["a\x7f\x80ÿ", "a" * 40 + "é", "a\u07ff\u0800\ud7ff\ue000\uffff", "aé猫\U00010000\U0010ffff"]:
        texts = ["".join(rng.choices(alphabet, k=size)) for size in (*range(110), 5000)]
        assert list(map(utf8, texts)) == list(join_texts(texts).texts()) == list(map(str.encode, texts))
    assert [native.utf8("я" * 50 + lone + end) for lone in "\udfff\ud800" for end in ("", "😀")] == [None] * 4


@pytest.fixture(scope="module", params=[{}, {"preset": "llama"}], ids=["bytes", "characters"])
def with_wide_tokens(request, tmp_path_factory):
    rng, trainer = random.Random(4), tokcli.Trainer(vocab_size=900, **request.param)
    trainer.add_file(PROSE)
    trainer.add_text("".join(rng.choices([WIDE[at : at + 3] for at in range(len(WIDE))], k=3000)))
    path = tmp_path_factory.mktemp("wide") / "tokenizer.json"
    trainer.train().save(path)
    return path


def test_severed_words_keep_their_ids(with_wide_tokens):
    rng, pipeline = random.Random(5), load_pipeline(str(with_wide_tokens))
    step = with_vocab_split(pipeline.steps, pipeline.model).before_cache[-1]
    assert isinstance(step, VocabSplit)
    texts = [hard_string(rng, WIDE * 3 + "the ▁.,\n犬", 80) for _ in range(300)]
    with_bad_bytes = [*texts, "猫\udce7\udc8c猫a\udc80b\udce7 é\udc80"]
    words = kernel_words(step, with_bad_bytes)
    assert words == defined_words(step, with_bad_bytes)
    assert sum(words.values()) > 2 * sum(len(text.split()) for text in texts)
    expected = [encoding.ids for encoding in hf(with_wide_tokens).encode_batch(texts)]
    assert tokcli.load(with_wide_tokens).encode_batch(texts) == expected


def test_threads_share_a_cache_that_fills_and_grows(trained):
    rng, tokenizer = random.Random(6), tokcli.load(trained)
    words = ["".join(rng.choices("etaoinsh", k=rng.choice([2, 5, 9, 14, 15, 16, 40]))) for _ in range(60_000)]
    texts = [" ".join(rng.choices(words, k=size)) for size in [30, 300] * 40 + [3000] * 40]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(tokenizer.encode, texts))
    assert found == [encoding.ids for encoding in hf(trained).encode_batch_fast(texts)]


def test_merges_under_the_first_floor_are_found_again():
    """One word outweighs the rest, so the first guess of the rarest merge is far too high."""

    def merges():
        trainer = tokcli.Trainer(vocab_size=500, min_frequency=1)
        trainer.add_text("abcdefgh " * 20_000, weight=1000)
        trainer.add_file(CODE)
        return trainer.train().merges

    with using_backend("python"):
        expected = merges()
    assert merges() == expected
    assert len(expected) == 500 - 261


def damaged(rng, data):
    at = rng.randrange(len(data))
    insert = rng.choice(
        [b"", b'"', b"\\", b",", b"}", b"[", b"0", b"-", b"e", b".", b" ", b"\t", b"\xff", b"\\ud83d", b"\0"]
    )
    return data[:at] + insert + data[at + rng.randint(0, 1) :]


def field_by_orjson(line):
    return Documents.of([orjson.loads(line)["text"].encode()])


def test_json_fields_are_read_as_orjson_reads_them():
    rng, read = random.Random(7), 0
    others = [None, True, -0.5e-7, 10, [], {}, {"text": [1, {"a": "\\"}]}, "/\b\f\r"]
    for text in hard_strings(3000):
        record = {"id": rng.choice(others), "text": text * rng.choice([1, 9]), "téxt": rng.choice(others)}
        line = json.dumps(record, ensure_ascii=rng.random() < 0.5).encode()
        assert list(field_texts(line + b"\r\n" + line, "text").texts()) == [record["text"].encode()] * 2
        line = damaged(rng, line)
        found = field_texts(line, "text")
        assert found is None or found == field_by_orjson(line), line
        read += found is not None
    assert 500 < read < 2500
    assert field_texts(b'{"text": "a", "text": "b"}', "text") is None


def test_escapes_are_read_wherever_they_lie_in_a_window():
    rng = random.Random(8)
    for _ in range(2000):
        text = "".join(rng.choices('\\"\n\t\x01éa', [3, 3, 3, 3, 0.1, 1, rng.choice([1, 40])], k=rng.randrange(400)))
        line = json.dumps({"text": text, "more": "a" * rng.randrange(200)}, ensure_ascii=False).encode()
        assert list(field_texts(line, "text").texts()) == [text.encode()]
        line = damaged(rng, line)
        assert (found := field_texts(line, "text")) is None or found == field_by_orjson(line), line


@pytest.mark.filterwarnings("ignore::tokcli.TokcliWarning")
@pytest.mark.parametrize("model", ["bpe", "wordpiece", "unigram", "word"])
def test_lifted_tables_equal_parsed_ones(model, tmp_path):
    def outcome(data):
        try:
            definition = read_tokenizer_json(data)
        except TokenizerError as error:
            return str(error)
        return (
            definition.model.vocab,
            getattr(definition.model, "scores", None),
            definition.added_tokens,
            saved(definition),
        )

    def saved(definition):
        try:
            return tokenizer_json(Pipeline(definition))
        except TokenizerError as error:
            return str(error)

    rng, trainer = random.Random(8), tokcli.Trainer(model=model, vocab_size=700, min_frequency=1)
    trainer.add_file(PROSE)
    trainer.train().save(tmp_path / "a.json")
    document = read_json(tmp_path / "a.json")
    if model == "unigram":
        for entry, score in zip(
            document["model"]["vocab"][9:], [-0.0, -1.5e-7, -9.123456954956055, -0.00012345678901234567], strict=False
        ):
            entry[1] = score
    spellings = [write_json(tmp_path / "b.json", document).read_bytes()]
    if model == "bpe":
        document["model"]["merges"] = list(map(" ".join, document["model"]["merges"]))
    spellings.append(json.dumps(document, ensure_ascii=False, separators=(",", ":")).encode())
    assert all(map(lift_tables, spellings))
    for data in [*spellings, *(damaged(rng, rng.choice(spellings)) for _ in range(200))]:
        with using_backend("python"):
            expected = outcome(data)
        assert outcome(data) == expected
