"""Superword BPE: the published rules, the sample that bounds its memory, and encoding through the word cache."""

import json
import random
from collections import Counter
from fractions import Fraction
from itertools import pairwise

import pytest
import tokenizers
import transformers
from hard_text import hard_strings
from support import CODE, GPT2, PROSE, call, hf, hf1_ids, hub_file, lines_of, read_json, refusal, run, using_backend

import tokcli
from tokcli.core.limits import LIMITS
from tokcli.engine.encoder import EncoderPlan
from tokcli.engine.kernels.backend import is_native
from tokcli.engine.kernels.blocks import Documents
from tokcli.training.text_sample import STRETCH, TextSample

PUBLISHED = r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)"
BARRED = ["one two three four five six\n", "Answer: yes\n"] * 40
LINES = [line + "\n" for line in lines_of(PROSE) + lines_of(CODE)] * 2 + BARRED
TEXTS = [*LINES[:70], "".join(LINES), "a <s> of the</s> the", *hard_strings(300)]


def trained(texts=LINES, **options):
    trainer = tokcli.Trainer(**options)
    trainer.add_texts(texts)
    return trainer.train()


def saved(tokenizer, path):
    tokenizer.save(path)
    return read_json(path)


def merged(symbols, pair):
    out = []
    for symbol in symbols:
        out[-1:] = [out[-1] + symbol] if out and (out[-1], symbol) == pair else [*out[-1:], symbol]
    return out


def naive_superwords(first_stage, count):
    spelling = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    cut = tokenizers.pre_tokenizers.Split(tokenizers.Regex(PUBLISHED), "isolated")
    split = tokenizers.pre_tokenizers.Sequence([cut, spelling]).pre_tokenize_str
    counts = Counter(chunk for line in LINES for chunk, _ in split(line))
    ids, merges, chunks = dict(first_stage["vocab"]), [], list(map(list, counts))
    for pair in first_stage["merges"]:
        chunks = [merged(chunk, tuple(pair)) for chunk in chunks]
    while len(merges) < count:
        pairs = Counter()
        for chunk, times in zip(chunks, counts.values(), strict=True):
            for pair in pairwise(chunk):
                pairs[pair] += times
        allowed = (p for p in pairs if ":Ġ" not in "".join(p) and len("".join(p).replace("Ġ", " ").split()) <= 4)
        best = min(allowed, key=lambda pair: (-pairs[pair], ids[pair[0]], ids[pair[1]]))
        ids["".join(best)] = len(ids)
        merges.append(list(best))
        chunks = [merged(chunk, best) for chunk in chunks]
    return merges


def test_the_merges_are_those_of_the_published_rules(backend, tmp_path):
    plain = saved(trained(vocab_size=500), tmp_path / "plain.json")["model"]
    document = saved(trained(vocab_size=600, superwords=100), tmp_path / "super.json")
    assert document["model"]["merges"] == plain["merges"] + naive_superwords(plain, 100)
    assert document["pre_tokenizer"]["pretokenizers"][0]["pattern"] == {"Regex": PUBLISHED}
    assert max(len(token.replace("Ġ", " ").split()) for token in document["model"]["vocab"]) == 4


@pytest.mark.parametrize(
    "options",
    [{}, {"preset": "gpt2"}, {"preset": "qwen2"}, {"digits": "3r", "whole_characters": True, "specials_last": True}],
    ids=str,
)
def test_everyone_gets_our_ids(options, tmp_path):
    ours = trained(vocab_size=800, superwords=200, **options)
    ours.save(f"{tmp_path}/model/")
    path, ids = tmp_path / "model/tokenizer.json", ours.encode_batch(TEXTS)
    assert ours.vocab_size == 800
    assert ids == [encoding.ids for encoding in hf(path).encode_batch(TEXTS)]
    assert ids == transformers.AutoTokenizer.from_pretrained(path.parent)(TEXTS)["input_ids"]
    assert ids == [encoding.ids for encoding in ours.encode_batch_detailed(TEXTS)]
    assert hf1_ids(path, LINES) == ours.encode_batch(LINES)
    assert EncoderPlan(ours._pipeline).has_phases == is_native()
    with using_backend("python"):
        trained(vocab_size=800, superwords=200, **options).save(tmp_path / "python.json")
    assert read_json(tmp_path / "python.json") == read_json(path)


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.quick_cases(6)
def test_two_phases_are_exact_for_any_list_of_merges(seed, tmp_path):
    """The lists are out of order, make a token in several ways, and may be ignored for a whole chunk."""
    rng = random.Random(seed)
    tokens, merges = ["a", "b", "Ġ", ",", "Ã", "©"], []
    while len(merges) < 60:
        left, right = (rng.choice(tokens[: rng.choice([6, len(tokens)])]) for _ in "lr")
        is_late = "Ġ" in (left + right)[1:]
        if (
            len(left + right) < 9
            and (len(merges) > 20 or not is_late)
            and ([left, right] not in merges or seed % 8 == 7)
        ):
            merges.append([left, right])
            tokens.append(left + right)
    for _ in range(seed % 3 * 4):
        merges.insert(rng.randrange(60), merges.pop(rng.randrange(60)))
    document = saved(trained(vocab_size=262, superwords=1), tmp_path / "random.json")
    vocab = dict.fromkeys([*list(document["model"]["vocab"])[:261], *tokens])
    document["model"] |= {
        "vocab": dict(zip(vocab, range(999), strict=False)),
        "merges": merges,
        "ignore_merges": seed % 2 == 1,
    }
    (tmp_path / "random.json").write_text(json.dumps(document))
    parts = ["a", "b", " ", " ", ",", "é", "ab"] * 9 + ["1", "<s>"]
    texts = ["".join(rng.choices(parts, k=rng.choice([0, 2, 4, 30, 400]))) for _ in range(300)]
    expected = [encoding.ids for encoding in hf(tmp_path / "random.json").encode_batch(texts)]
    assert tokcli.load(tmp_path / "random.json").encode_batch(texts) == expected


def sample_of(texts, size, block_size, seed=0):
    """Documents that are longer than a block come in parts."""
    sample = TextSample(size, seed)
    for text in texts:
        starts = range(0, len(text) + 1, block_size)
        for at in starts:
            part = Documents.of([text[at : at + block_size]])
            sample.add(part._replace(resumes=at > 0, continues=at != starts[-1]), Fraction(1))
    return [text for block, _ in sample.blocks() for text in block.texts() if text]


def test_the_sample_is_bounded_seeded_and_the_same_for_any_blocks():
    rng = random.Random(0)
    sizes = [STRETCH, 0, *(rng.choice([1, 90, 5000, 300_000]) for _ in range(80))]
    texts = [bytes([number]) * size for number, size in enumerate(sizes)]
    assert sample_of(texts, 1 << 30, 4096) == list(filter(None, texts))
    sample = sample_of(texts, 20 * STRETCH, 1 << 20)
    assert 19 * STRETCH < sum(map(len, sample)) <= 20 * STRETCH
    assert all(len(set(text)) == 1 for text in sample)
    assert sample[0][0] < 30 < 50 < sample[-1][0]
    assert sample == sample_of(texts, 20 * STRETCH, 4096) == sample_of(texts, 20 * STRETCH, 7777)
    assert sample != sample_of(texts, 20 * STRETCH, 4096, seed=1)


def test_a_pipe_and_any_number_of_threads_give_the_same_file(tmp_path):
    rng = random.Random(1)
    (corpus := tmp_path / "corpus.txt").write_text("".join(rng.choices(LINES, k=20_000)))
    flags = ("--vocab-size", 700, "--superwords", 150, "--superword-sample", "100kB", "--unit", "line", "-o")
    result = run("train", *flags, tmp_path / "pipe.json", "-j", 1, stdin=corpus.read_bytes())
    assert "a sample of 98.3 kB" in result.err
    call("train", corpus, *flags, tmp_path / "file.json", "-j", 3)
    call("train", corpus, *flags, tmp_path / "seed.json", "--seed", 1)
    assert read_json(tmp_path / "pipe.json") == read_json(tmp_path / "file.json") != read_json(tmp_path / "seed.json")


def test_weights_and_budgets_count_in_the_second_stage(tmp_path):
    (tmp_path / "a.txt").write_text("a b\n" * 300)
    (tmp_path / "c.txt").write_text("c d\n" * 200)
    for more, first in (((), "a"), (("--weight", "c.txt=2"), "c"), (("--budget", "a.txt=0.4kB"), "c")):
        run("train", "a.txt", "c.txt", *more, "--vocab-size", 266, "--superwords", 3, "--unit", "line", cwd=tmp_path)
        merges = read_json(tmp_path / "tokenizer.json")["model"]["merges"]
        assert next(left for left, _ in merges if left in "ac") == first


def test_extending_with_superwords(tmp_path):
    base, old = hub_file(GPT2), read_json(hub_file(GPT2))["model"]
    flags = ("--min-frequency", 1, "--strict", "--extend")
    call("train", PROSE, *flags, base, "--add", 60, "--superwords", 50, "-o", f"{tmp_path}/one/")
    call("train", CODE, *flags, tmp_path / "one", "--add", 20, "--superwords", 20, "-o", f"{tmp_path}/two/")
    ours, new_to_old = tokcli.load(tmp_path / "two"), read_json(tmp_path / "one/id_map.json")["new_to_old"]
    assert ours.vocab.items() >= old["vocab"].items()
    assert ours.vocab_size == 50257 + 80
    assert all(ours.decode_bytes([int(id_)]) == ours.decode_bytes(ids) for id_, ids in new_to_old.items())
    assert any(" " in ours.decode([int(id_)]).strip() for id_ in new_to_old)
    assert ours.encode_batch(TEXTS) == transformers.AutoTokenizer.from_pretrained(tmp_path / "two")(TEXTS)["input_ids"]
    assert "stay within words" in call("train", CODE, *flags, tmp_path / "two", "--add", 5, "-o", f"{tmp_path}/3/").err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--superwords 9 --ray auto", "leave out --ray"),
        ("--superwords 9 --save-counts counts", "--save-counts"),
        ("--superwords 9 --preset llama", "needs byte-level BPE"),
        ("--superwords 9 --model unigram", "only to BPE"),
        ("--superwords 400 --vocab-size 500", "has room for 239"),
        ("--superword-sample 1MB", "without --superwords"),
        ("--superwords 9 --superword-sample 5", "an amount of text"),
    ],
)
def test_refusals(flags, message, tmp_path):
    assert message in refusal("train", PROSE, *flags.split(), status=2, cwd=tmp_path)


def count_of_superwords(tokenizer):
    return sum(" " in tokenizer.decode([id_]).strip(" ") for id_ in range(tokenizer.vocab_size))


def test_inspect_counts_superwords(tmp_path):
    (ours := trained(vocab_size=600, superwords=100)).save(tmp_path / "super.json")
    report = " ".join(call("inspect", tmp_path / "super.json").out.split())
    assert f"{count_of_superwords(ours)} tokens of several words" in report


def test_superwords_cannot_keep_to_a_script(gpt2):
    with pytest.raises(tokcli.UsageError, match="whatever script"):
        tokcli.Trainer(extend=gpt2, add=9, superwords=5, script="Cyrillic")


def test_like_a_superword_tokenizer_learns_the_same_share(tmp_path):
    (model := trained(vocab_size=561, superwords=100)).save(path := tmp_path / "super.json")
    assert model.decode([461]).strip().count(" ")  # The second stage began with a superword.
    larger = trained(like=model, vocab_size=861)
    assert larger.merges == trained(like=model, vocab_size=861, superwords=200).merges
    assert count_of_superwords(larger) > count_of_superwords(model) > 10
    assert count_of_superwords(trained(like=model, vocab_size=600, superwords=0)) == 0
    command = ("train", PROSE, "--like", path, "--strict")
    call(*command, "--vocab-size", 500, "--superword-sample", "1MB", "-o", tmp_path / "like.json")
    assert count_of_superwords(tokcli.load(tmp_path / "like.json")) > 10
    assert "--superwords 0" in call(*command, "--save-counts", tmp_path / "counts", status=2).err
    call(*command, "--superwords", 0, "--save-counts", tmp_path / "counts")
    call("train", tmp_path / "counts", "--like", path, "--strict", "-o", tmp_path / "words.json")
    assert count_of_superwords(tokcli.load(tmp_path / "words.json")) == 0


def test_a_long_document_is_counted_in_parts_with_the_same_result():
    text = "".join(random.Random(0).choices(LINES, k=4000))
    whole = trained([text], vocab_size=700, superwords=200).merges
    LIMITS.sampled_block = STRETCH
    (sample := TextSample(1 << 30, 0)).add(Documents.of([text.encode()]), Fraction(1))
    parts = [block.data for block, _ in sample.blocks(lambda data: data.rfind(b"\n") + 1)]
    assert max(map(len, parts)) < 2 * STRETCH < len(text)
    assert b"".join(parts) == text.encode()
    assert trained([text], vocab_size=700, superwords=200).merges == whole


def test_converting_to_tiktoken_is_refused_with_its_cause(tmp_path):
    trained(vocab_size=500, superwords=50).save(path := tmp_path / "tokenizer.json")
    message = refusal("convert", path, tmp_path / "ranks.tiktoken", status=1)
    assert "tiktoken drops the text between its pattern's matches" in message
