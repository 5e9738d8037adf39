"""Short cuts that must change no id, such as symbols of several bytes, Unigram's word cache and cuts in words."""

import base64
import random
from array import array
from itertools import chain, pairwise

import pytest
from support import hf, read_json, using_backend, write_json

import tokcli
from tokcli.engine.kernels.backend import native
from tokcli.engine.kernels.blocks import Documents
from tokcli.engine.kernels.lowering import lower_for_bytes, lower_model, lower_steps
from tokcli.engine.kernels.rows import Rows
from tokcli.engine.models.bpe import Bpe
from tokcli.engine.models.unigram import Unigram
from tokcli.engine.pipeline.stages import with_vocab_split
from tokcli.engine.pipeline.steps import Piece, run_steps
from tokcli.engine.text.byte_alphabet import ALPHABET, spell, to_text
from tokcli.formats.ranked import plain_rank_file
from tokcli.formats.tiktoken import read_tiktoken


def trained(texts, **options):
    trainer = tokcli.Trainer(**options)
    trainer.add_texts(texts)
    return trainer.train()


@pytest.mark.parametrize("preset", ["gpt2", "gpt4", "gpt4o", "qwen2"])
def test_apostrophes_anywhere_in_a_window(preset, tmp_path):
    rng = random.Random(0)
    parts = [*"'''' sStdmlLvreax,\n1", "ll", "word"] * 9 + ["ſ", "é"]
    texts = ["".join(rng.choices(parts, k=rng.choice([5, 60, 70, 300]))) for _ in range(1500)]
    (ours := trained(texts, preset=preset, vocab_size=1500)).save(tmp_path / "tokenizer.json")
    assert ours.encode_batch(texts) == [row.ids for row in hf(tmp_path / "tokenizer.json").encode_batch(texts)]


def random_merges(rng, words, count):
    """Each merge joins two neighbours of some word, as in training, but they come in no order of frequency."""
    vocab, merges = {char: id_ for id_, char in enumerate(ALPHABET)}, []
    for _ in range(count):
        model = Bpe(vocab, array("I", chain(*merges)))
        word = rng.choice(words)
        ids = [
            token[0] for token in model.tokenize(spell(to_text(word[rng.randrange(len(word)) * rng.randrange(2) :])))
        ]
        if len(ids) > 1:
            left, right = rng.choice(list(pairwise(ids)))
            merges.append((left, right, vocab.setdefault(model.tokens[left] + model.tokens[right], len(vocab))))
    return vocab, merges


@pytest.mark.parametrize("seed", range(24))
def test_bytes_that_start_as_one_symbol(seed):
    """Merges cross the edges of characters here, and some lists are out of order or name a pair twice."""
    rng = random.Random(seed)
    parts = [*map(str.encode, rng.choice(["aab ", "一丁乁上 a", "一丁яюѐa"]) * 4), b"\x80", b"\xe4", b"\xb8"]
    words = [b"".join(rng.choices(parts, k=rng.choice([1, 2, 3, 5, 9]))) for _ in range(300)] + [parts[0] * 300]
    vocab, merges = random_merges(rng, words[:-1], rng.choice([15, 60]))
    for _ in range(seed % 3 * 2):
        merges.insert(
            rng.randrange(len(merges)), rng.choice([merges.pop, merges.__getitem__])(rng.randrange(len(merges)))
        )
    model = Bpe(vocab, array("I", chain(*merges)))
    encoder = native.Encoder([], [], lower_for_bytes(model), native.SharedCache())
    found = Rows(*encoder.encode(*Documents.of(words)[:4], 0)[:2]).lists()
    assert found == [[token[0] for token in model.tokenize(spell(to_text(word)))] for word in words]


def test_unigram_through_its_word_cache():
    """Paths nearly tie, so rounding decides among them. With large scores the total also passes its reset."""
    rng, rounding_decided = random.Random(1), 0
    pieces = ["<unk>", "▁", "a", "b", "c", "ab", "bc", "aa", "▁a", "abc", "▁ab", "ca"]
    for size in [1.1, 90.0, 4000.0] * 4:
        scores = [-size * len(piece) * (1 + rng.choice([0, 1e-7, 1e-5, 1e-3, -0.1])) for piece in pieces]
        model = Unigram.of_scores(pieces, scores, 0).in_single_precision()
        words = ["▁" + "".join(rng.choices("aaabbbccc?", k=rng.choice([0, 2, 3, 5, 7, 9, 70]))) for _ in range(40)]
        rows = [rng.choices(words, k=count) for count in (9, 300, 300)]
        texts = [*map("".join, rows), "ab" + "".join(rows[1])]
        encoder = native.Encoder([], [], lower_model(model), native.SharedCache())
        found = Rows(*encoder.encode(*Documents.of([text.encode() for text in texts])[:4], 0)[:2]).lists()
        assert found == [[token[0] for token in model.tokenize(text)] for text in texts]
        rounding_decided += found[1] != [token[0] for word in rows[1] for token in model.tokenize(word)]
    assert rounding_decided > 2


@pytest.mark.parametrize("seed", range(4))
def test_long_words_are_cut_under_ignore_merges(seed, tmp_path):
    """Some tokens have lost their merges. They count only as whole words, and never as a part of one."""
    rng = random.Random(seed)
    characters = "的一是不了人我在有他猫犬山川éя"
    words = ["".join(rng.choices(characters, k=rng.randint(1, 3))) for _ in range(25)]
    trained(words * 3, vocab_size=305, min_frequency=1).save(path := tmp_path / "tokenizer.json")
    document = read_json(path)
    document["model"] |= {"ignore_merges": True, "merges": document["model"]["merges"][:-4]}
    ours = tokcli.load(write_json(path, document))
    texts = [*words, *("".join(rng.choices(words, k=rng.randint(2, 5))) for _ in range(2000))]
    assert ours.encode_batch(texts) == [row.ids for row in hf(path).encode_batch(texts)]
    pipeline = ours._pipeline
    steps = with_vocab_split(pipeline.steps, pipeline.model).before_cache
    counter = native.Counter(lower_steps(steps), counts := native.WordCounts())
    counter.count(*Documents.of([text.encode() for text in texts])[:4], 1)
    counter.flush()
    parts = [piece.text.encode() for text in texts for piece in run_steps(steps, Piece(text))]
    assert {word for word, _ in counts.items()} == set(parts)
    assert len(parts) > 1.5 * len(texts)


@pytest.mark.parametrize("seed", range(12))
def test_the_short_cut_through_a_rank_file(seed, tmp_path):
    """It takes a file that training wrote, and leaves the others to the long way."""
    rng = random.Random(seed)
    ours = trained(["".join(rng.choices("ab cé", k=2000))], preset="gpt2", default_specials=False, vocab_size=330)
    tokens = [ours.decode_bytes([id_]) for id_ in range(330)]
    for _ in range(seed % 3):
        tokens.insert(rng.randrange(330), tokens.pop(rng.randrange(256, 330)))
    data = b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))
    assert plain_rank_file(data) or seed % 3
    quick = read_tiktoken(str(tmp_path / "ranks"), data, "gpt2", None).model
    with using_backend("python"):
        slow = read_tiktoken(str(tmp_path / "ranks"), data, "gpt2", None).model
    assert (quick.vocab, quick.merge_ids, quick.ignore_merges) == (slow.vocab, slow.merge_ids, slow.ignore_merges)
    assert not plain_rank_file(data + b"%s 330\n" % base64.b64encode(tokens[-1]))
