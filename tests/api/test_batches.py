"""Batches made just in time: their arrays, their order, and their position."""

import json
import multiprocessing
import pickle
import random
from itertools import islice

import numpy as np
import pytest
from support import CORPORA, PROSE, hf, hub_file, lines_of, optional_module, write_jsonl

import tokcli
from tokcli.core.limits import LIMITS

BOS, EOS, PAD = 1, 2, 3
PAIRS = CORPORA / "en-fr.tsv"


@pytest.fixture(scope="module")
def tokenizer(trained):
    return tokcli.load(trained)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    rng, words, directory = random.Random(2), PROSE.read_text().split(), tmp_path_factory.mktemp("corpus")
    texts = [f"{number} " + " ".join(rng.choices(words, k=rng.choice([0, 3, 8, 90]))) for number in range(150)]
    (directory / "a.txt").write_text("".join(text + "\n" for text in texts[:70]))
    write_jsonl(directory / "b.jsonl", [{"text": text} for text in texts[70:149]])
    (directory / "c.txt").write_text(texts[149])
    return directory, texts


def plain(batches):
    return [{name: array.tolist() for name, array in batch.items()} for batch in batches]


def rows_of(batches, key="input_ids", mask="attention_mask"):
    masks = ((batch[key], batch.get(mask, batch.get("document_ids"))) for batch in batches)
    return [row[keep > 0].tolist() for rows, mask in masks for row, keep in zip(rows, mask, strict=True)]


def documents_of(tokenizer, batches):
    return tokenizer.decode([id_ for row in rows_of(batches) for id_ in row]).split("</s>")[:-1]


@pytest.mark.parametrize("side", ["right", "left"])
def test_padded_as_hf_pads(trained, corpus, side):
    oracle, (directory, texts) = hf(trained), corpus
    oracle.enable_padding(direction=side, pad_id=PAD, pad_to_multiple_of=8)
    oracle.enable_truncation(40)
    groups = [oracle.encode_batch(texts[at : at + 16]) for at in range(0, len(texts), 16)]
    batches = tokcli.padded_batches(
        trained, directory, batch_size=16, max_length=40, pad_to_multiple_of=8, padding_side=side
    )
    with pytest.warns(tokcli.TokcliWarning, match="cut off"):
        made = list(batches)
    assert plain(made) == [
        {"input_ids": [row.ids for row in group], "attention_mask": [row.attention_mask for row in group]}
        for group in groups
    ]
    assert {array.dtype for batch in made for array in batch.values()} == {np.dtype(np.int64)}


def test_packed(trained, backend):
    tokenizer = tokcli.load(trained)
    x, y, z = (tokenizer.token_to_id(letter) for letter in "xyz")
    batches = tokcli.causal_batches(tokenizer, texts=["x", "yzyzy", "", "z"], batch_size=2, length=4)
    assert plain(batches) == [
        {
            "input_ids": [[x, EOS, y, z], [y, z, y, EOS]],
            "use_cache": False,
            "labels": [[-100, EOS, -100, z], [y, z, y, EOS]],
            "position_ids": [[0, 1, 0, 1], [0, 1, 2, 3]],
            "document_ids": [[1, 1, 2, 2], [1, 1, 1, 1]],
        },
        {
            "input_ids": [[EOS, z, EOS, PAD]],
            "use_cache": False,
            "labels": [[-100, -100, EOS, -100]],
            "position_ids": [[0, 0, 1, 0]],
            "document_ids": [[1, 2, 2, 0]],
        },
    ]
    assert (
        len(list(tokcli.causal_batches(tokenizer, texts=["x", "yzyzy", "z"], batch_size=2, length=4, drop_last=True)))
        == 1
    )


def test_long_documents_are_packed_in_parts(trained, corpus, backend):
    tokenizer = tokcli.load(trained)
    batches = tokcli.causal_batches(tokenizer, corpus[0], unit="line", batch_size=3, length=50)
    whole, LIMITS.counted_block = plain(batches), 200
    assert plain(batches) == whole
    assert documents_of(tokenizer, batches) == corpus[1]


def test_pairs(tokenizer):
    x, y, z = (tokenizer.token_to_id(letter) for letter in "xyz")
    pairs = [("x", "yz"), ("xyzyzyz", "x"), ("", "x"), ("yz", "x"), ("x", "xyzyzyz")]
    batches = plain(tokcli.pair_batches(tokenizer, texts=pairs, batch_size=8, min_length=1, max_length=4))
    assert batches == [
        {
            "input_ids": [[x, EOS, PAD], [y, z, EOS]],
            "attention_mask": [[1, 1, 0], [1, 1, 1]],
            "decoder_input_ids": [[BOS, y, z], [BOS, x, PAD]],
            "decoder_attention_mask": [[1, 1, 1], [1, 1, 0]],
            "labels": [[y, z, EOS], [x, EOS, -100]],
        }
    ]


def test_pairs_for_t5_start_from_pad():
    path, pairs = hub_file("google-t5/t5-small"), [line.split("\t") for line in lines_of(PAIRS)]
    batches, oracle = list(tokcli.pair_batches(path, PAIRS, batch_size=3)), hf(path)
    targets = [oracle.encode(target).ids for _, target in pairs]
    assert rows_of(batches) == [oracle.encode(source).ids for source, _ in pairs]
    assert rows_of(batches, "labels", "decoder_attention_mask") == targets
    assert rows_of(batches, "decoder_input_ids", "decoder_attention_mask") == [[0, *row[:-1]] for row in targets]


def test_conversations(tokenizer):
    template = "{% for m in messages %}{{ m.role }}:\n{{ m.content }}</s>{% endfor %}"
    records = [json.loads(line) for line in lines_of(CORPORA / "chats.jsonl")]
    expected = [tokenizer.encode_chat(record, chat_template=template) for record in records]
    for source in ({"source": CORPORA / "chats.jsonl"}, {"texts": records}):
        [batch] = tokcli.padded_batches(tokenizer, **source, batch_size=4, chat=True, chat_template=template)
        assert rows_of([batch]) == [encoded.ids for encoded in expected]
        assert rows_of([batch], "labels") == [encoded.labels for encoded in expected]
        assert set(batch["labels"][batch["attention_mask"] == 0]) == {-100}


def test_shuffle(tokenizer, corpus):
    def order(epoch=0, **options):
        batches = tokcli.causal_batches(
            tokenizer, corpus[0], unit="line", batch_size=2, length=64, shuffle=40, **options
        )
        batches.set_epoch(epoch)
        return documents_of(tokenizer, batches)

    assert order() == order(jobs=1) == order(jobs=3)
    orders = [corpus[1], order(), order(seed=1), order(epoch=1)]
    assert len(set(map(tuple, orders))) == 4
    assert all(sorted(texts) == sorted(corpus[1]) for texts in orders)


@pytest.mark.filterwarnings("ignore::tokcli.TokcliWarning")
@pytest.mark.parametrize("options", [{}, {"shuffle": 9, "rank": 1, "world_size": 2}, {"shuffle": 1000, "dropout": 0.3}])
@pytest.mark.parametrize("kind", ["causal", "padded", "pair"])
@pytest.mark.quick_cases(3)
def test_every_position_can_be_restored(tokenizer, corpus, kind, options):
    def make():
        if kind == "causal":
            return tokcli.causal_batches(tokenizer, corpus[0], unit="line", batch_size=3, length=111, **options)
        if kind == "padded":
            return tokcli.padded_batches(tokenizer, corpus[0], batch_size=11, **options)
        return tokcli.pair_batches(tokenizer, *[corpus[0] / "a.txt"] * 2, batch_size=4, max_length=30, **options)

    LIMITS.counted_block = 200
    batches = make()
    batches.set_epoch(3)
    states, whole = [batches.state_dict()], []
    for batch in batches:
        whole += plain([batch])
        states.append(json.loads(json.dumps(batches.state_dict())))
    assert len(whole) > 3
    for done, state in enumerate(states):
        restored = make()
        restored.load_state_dict(state)
        assert restored.epoch == 3
        assert plain(restored) == whole[done:], done
    assert plain(restored) == whole  # the next loop starts from the beginning


def test_a_position_is_for_its_own_stream(tokenizer, corpus):
    state = tokcli.padded_batches(tokenizer, corpus[0], batch_size=2).state_dict()
    for other, problem in (({"source": PROSE}, "another input"), ({"source": corpus[0], "seed": 1}, "another seed")):
        with pytest.raises(tokcli.UsageError, match=problem):
            tokcli.padded_batches(tokenizer, batch_size=2, **other).load_state_dict(state)
    for broken, problem in ((state | {"version": 3}, "upgrade"), ({}, "not a saved position")):
        with pytest.raises(tokcli.UsageError, match=problem):
            tokcli.padded_batches(tokenizer, corpus[0], batch_size=2).load_state_dict(broken)


def test_a_version_1_position_opens(tokenizer):
    """Stored as it was first written. It has to give these documents for good."""
    batches = tokcli.padded_batches(tokenizer, texts=list("abcdefgh"), batch_size=8, shuffle=4, seed=5)
    state = {
        "format": "tokcli-batches-state",
        "version": 1,
        "order": {"input": "f825b99a1a3d1c20", "shuffle": 4, "seed": 5, "rank": 0, "world_size": 1},
        "epoch": 0,
        "workers": 1,
        "positions": [{"worker": 0, "file": 0, "unit": 0, "number": 0, "taken": 3, "rest": []}],
        "next_worker": 0,
    }
    batches.load_state_dict(state)
    assert tokenizer.decode_batch(rows_of(batches)) == ["d", "g", "h", "f", "e"]


@pytest.fixture(scope="module")
def extended(tokenizer, corpus):
    trainer = tokcli.Trainer(extend=tokenizer, add=200)
    trainer.add_texts(corpus[1])
    return trainer.train()


def test_swapping_the_tokenizer(tokenizer, extended, corpus):
    batches = tokcli.causal_batches(tokenizer, corpus[0], unit="line", batch_size=2, length=64)
    iterator = iter(batches)
    before = list(islice(iterator, 10))
    batches.set_tokenizer(extended)
    ids = [id_ for row in rows_of([*before, *iterator]) for id_ in row]
    begun = [id_ for row in rows_of(before) for id_ in row][:-1].count(EOS) + 1
    encoders = [tokenizer] * begun + [extended] * (len(corpus[1]) - begun)
    assert ids == [
        id_ for encoder, text in zip(encoders, corpus[1], strict=True) for id_ in (*encoder.encode(text), EOS)
    ]
    with pytest.raises(tokcli.UsageError, match="does not keep the id 600"):
        batches.set_tokenizer(tokenizer)


@pytest.mark.parametrize("shuffle", [0, 300])
def test_a_source_that_can_be_read_only_once(tokenizer, shuffle):
    texts = [str(number) for number in range(1000)]
    batches = tokcli.causal_batches(tokenizer, texts=iter(texts), batch_size=2, length=33, shuffle=shuffle)
    made = []
    for batch in batches:
        made.append(batch)
        batches.set_tokenizer(tokenizer)
    assert plain(made) == plain(tokcli.causal_batches(tokenizer, texts=texts, batch_size=2, length=33, shuffle=shuffle))
    with pytest.raises(tokcli.UsageError, match="one loop"):
        iter(batches)


def test_blank_lines_in_turn_do_not_fall_to_one_rank(tokenizer, tmp_path):
    for file in range(5):
        (tmp_path / f"{file}.txt").write_text("".join(f"{file} {line}\n\n" for line in range(100)) + "last\n" * file)
    streams = (tokcli.padded_batches(tokenizer, tmp_path, batch_size=2, rank=rank, world_size=2) for rank in (0, 1))
    shares = [tokenizer.decode_batch(rows_of(stream)) for stream in streams]
    assert sorted(shares[0] + shares[1]) == sorted(line for path in tmp_path.iterdir() for line in lines_of(path))
    assert all(200 < share.count("") < 300 for share in shares)


def test_an_endless_source_is_read_as_needed(tokenizer):
    def endless():
        while True:
            yield "some text"

    assert (
        len(list(islice(tokcli.causal_batches(tokenizer, texts=endless(), batch_size=2, length=8, shuffle=50), 500)))
        == 500
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_running_loop_survives_a_fork(tokenizer, corpus):
    LIMITS.counted_block = 200
    batches = tokcli.causal_batches(tokenizer, corpus[0], unit="line", batch_size=2, length=64, jobs=2)
    iterator, context = iter(batches), multiprocessing.get_context("fork")
    next(iterator)
    results = context.Queue()
    child = context.Process(target=lambda: results.put(plain(iterator)), daemon=True)
    child.start()
    assert results.get(timeout=60) == plain(iterator) == plain(pickle.loads(pickle.dumps(batches)))[1:]
    child.join()


def test_errors_name_their_place(tokenizer, tmp_path):
    with pytest.raises(tokcli.InputError, match="no such file"):
        tokcli.causal_batches(tokenizer, tmp_path / "absent", batch_size=1, length=4)
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n{"txt": "b"}\n')
    with pytest.raises(tokcli.InputError, match=r"a\.jsonl: line 2"):
        list(tokcli.padded_batches(tokenizer, tmp_path / "a.jsonl", batch_size=1))
    with pytest.warns(tokcli.TokcliWarning, match="skipped 1 bad record"):
        assert len(list(tokcli.padded_batches(tokenizer, tmp_path / "a.jsonl", batch_size=1, errors="skip"))) == 1
    for options in ({"batch_size": 0}, {"batch_size": 1, "rank": 2, "world_size": 2}, {"batch_size": 1, "rank": 0}):
        with pytest.raises(tokcli.UsageError):
            tokcli.padded_batches(tokenizer, PROSE, **options)


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
@pytest.mark.slow
def test_a_dataloader_with_two_workers(tokenizer, corpus, start_method):
    data, texts = optional_module("torch.utils.data"), []
    for rank in range(2 if start_method == "fork" else 1):
        share = {"rank": rank, "world_size": 2} if start_method == "fork" else {}
        batches = tokcli.padded_batches(tokenizer, corpus[0], batch_size=8, shuffle=20, **share)
        loader = data.DataLoader(batches, batch_size=None, num_workers=2, multiprocessing_context=start_method)
        texts += tokenizer.decode_batch(rows_of(loader))
    assert sorted(texts) == sorted(corpus[1])


def test_position_and_swap_through_a_dataloader(tokenizer, extended, corpus):
    data = optional_module("torch.utils.data")

    def make(workers=2):
        batches = tokcli.padded_batches(tokenizer, corpus[0], batch_size=8, shuffle=20)
        return batches, batches.track(data.DataLoader(batches, batch_size=None, num_workers=workers))

    whole = plain(make()[1])
    batches, loop = make()
    first = list(islice(loop, 5))
    restored, rest = make()
    restored.load_state_dict(batches.state_dict())
    assert plain(first) + plain(rest) == whole
    restored, rest = make(workers=0)
    restored.load_state_dict(batches.state_dict())
    assert plain(first) + plain(rest) == whole
    with pytest.raises(tokcli.UsageError, match="track"):
        untracked, _ = make()
        untracked.load_state_dict(batches.state_dict())
        list(data.DataLoader(untracked, batch_size=None, num_workers=2))
    batches.set_tokenizer(extended)
    later = rows_of(loop)
    assert sorted(extended.decode_batch(rows_of(first) + later)) == sorted(corpus[1])
    assert later == extended.encode_batch(extended.decode_batch(later))


@pytest.mark.slow
def test_torchdatas_stateful_loader(tokenizer, corpus):
    loaders = optional_module("torchdata.stateful_dataloader")

    def make():
        batches = tokcli.causal_batches(tokenizer, corpus[0], unit="line", batch_size=4, length=64, shuffle=20)
        return loaders.StatefulDataLoader(batches, batch_size=None, num_workers=2)

    loader, restored = make(), make()
    iterator = iter(loader)
    assert len(list(islice(iterator, 5))) == 5
    restored.load_state_dict(loader.state_dict())
    assert plain(restored) == plain(iterator)
