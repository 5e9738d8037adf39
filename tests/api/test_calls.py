"""The Tokenizer's calls for arrays, large batches, words and places."""

import multiprocessing
import pickle

import numpy as np
import pytest
from hard_text import hard_strings
from support import PROSE, call, hf, hub_file, optional_module

import tokcli

BERT = "google-bert/bert-base-uncased"
LARGE = PROSE.read_text().splitlines() * (1 + (1 << 20) // PROSE.stat().st_size)


@pytest.fixture(scope="module")
def tokenizer(trained):
    return tokcli.load(trained)


@pytest.mark.parametrize("texts", [[], [""], hard_strings(60, seed=1), [("a b", "c"), ("", "d e")]], ids=len)
def test_flat_arrays(trained, texts, backend):
    ids, offsets = tokcli.load(trained).encode_batch_flat(texts)
    expected = [one.ids for one in hf(trained).encode_batch(texts)]
    assert (ids.dtype, offsets.dtype, len(offsets)) == (np.uint32, np.uint64, len(texts) + 1)
    assert [row.tolist() for row in np.split(ids, offsets[1:].astype(int))[:-1]] == expected


@pytest.mark.parametrize("jobs", [1, 3, None])
@pytest.mark.quick_cases(1)
def test_large_batches_on_any_number_of_threads(trained, tokenizer, jobs):
    expected = hf(trained).encode_batch(LARGE)
    assert tokenizer.encode_batch(LARGE, jobs=jobs) == [one.ids for one in expected]
    assert [one.offsets for one in tokenizer.encode_batch_detailed(LARGE, jobs=jobs)] == [
        one.offsets for one in expected
    ]
    assert tokenizer.encode_batch(LARGE, jobs=jobs, dropout=0.3) == tokenizer.encode_batch(LARGE, jobs=1, dropout=0.3)


def test_a_forked_child_encodes_on_threads_of_its_own(tokenizer):
    expected, context = tokenizer.encode_batch(LARGE, jobs=2), multiprocessing.get_context("fork")
    child = context.Process(target=lambda: exit(tokenizer.encode_batch(LARGE, jobs=2) != expected))
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_in_the_workers_of_a_data_loader(tokenizer):
    data = optional_module("torch.utils.data")
    expected = tokenizer.encode_batch(LARGE, jobs=2)
    loader = data.DataLoader(LARGE, len(LARGE) // 2 + 1, num_workers=2, collate_fn=tokenizer.encode_batch)
    assert [row for batch in loader for row in batch] == expected


def test_bos_and_eos(trained, tokenizer):
    for text in ("a b", "<s>a b</s>", ""):
        ids = tokenizer.encode(text, bos=True, eos=True, max_length=9)
        assert (ids[0], ids[-1], ids.count(tokenizer.bos_id), ids.count(tokenizer.eos_id)) == (
            tokenizer.bos_id,
            tokenizer.eos_id,
            1,
            1,
        )
        assert ids == list(map(int, call("encode", "-t", trained, "--bos", "--eos", "--text", text).out.split()))


def test_words_and_places_as_in_tokenizers():
    ours, oracle = tokcli.load(hub_file(BERT)), hf(hub_file(BERT))
    words = ["New", "Yorkers", "don't", "", "tokenize"]
    for inputs, is_split in ((("Unbelievably naïve, 猫!", "and more"), False), ((words, words[::-1]), True)):
        mine = ours.encode_detailed(*inputs, is_split_into_words=is_split)
        theirs = oracle.encode(*inputs, is_pretokenized=is_split)
        assert (mine.ids, mine.offsets, mine.word_ids) == (theirs.ids, theirs.offsets, theirs.word_ids)
        for at in range(30):
            assert mine.token_to_chars(at) == theirs.token_to_chars(at)
            for sequence in (0, 1):
                assert mine.char_to_token(at, sequence) == theirs.char_to_token(at, sequence)
                assert mine.word_to_tokens(at, sequence) == theirs.word_to_tokens(at, sequence)


def test_decoding_arrays(tokenizer):
    rows = np.array([tokenizer.encode(PROSE.read_text()[start:])[:300] for start in range(30)])
    texts = [tokenizer.decode(row.tolist()) for row in rows]
    assert tokenizer.decode_batch(rows) == [tokenizer.decode(row.astype(np.uint16)) for row in rows] == texts
    with pytest.raises(tokcli.InputError, match="use decode_batch"):
        tokenizer.decode(rows)
    with pytest.raises(tokcli.InputError, match=r"-100.* label"):
        tokenizer.decode([5, -100])


def test_decoding_tensors(tokenizer):
    torch, text = optional_module("torch"), "Streams of 猫 and é."
    ids, stream = torch.tensor(tokenizer.encode(text)), tokenizer.decode_stream()
    assert (
        [tokenizer.decode(ids), "".join(stream.step(id_) or "" for id_ in ids)]
        == tokenizer.decode_batch(ids.repeat(2, 1))
        == [text] * 2
    )
    with pytest.raises(tokcli.InputError, match="use decode_batch"):
        tokenizer.decode(ids[None])


def test_a_trainer_saves_the_id_map_as_the_command_does(trained, tmp_path):
    trainer = tokcli.Trainer(extend=trained, add=5)
    trainer.add_file(PROSE)
    pickle.loads(pickle.dumps(trainer.train())).save(f"{tmp_path}/python/")
    call("train", PROSE, "--extend", trained, "--add", 5, "-o", f"{tmp_path}/command/")
    assert (tmp_path / "python/id_map.json").read_bytes() == (tmp_path / "command/id_map.json").read_bytes()
