"""One order for an epoch, whatever the ranks and the workers, and stored data that is read at any step."""

import json
import struct
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from mixtures import documents, write_source
from servers import web_server
from support import call, optional_module

import tokcli
from tokcli.api.batches import pytorch
from tokcli.api.batches.stored import Order, permuted
from tokcli.core.limits import LIMITS

pytestmark = pytest.mark.filterwarnings("ignore::tokcli.TokcliWarning")

EOS = 2
A, B = documents("a", 131), documents("b", 65, (2, 30, 100))
CAUSAL = {"length": 96}
WAYS = {
    "stored": ("a", CAUSAL | {"shuffle": True}),
    "text": ("a.jsonl", CAUSAL | {"shuffle": True}),
    "stored with weights": (["a", "b"], CAUSAL | {"weights": [1, 2]}),
    "text with weights": (["a.jsonl", "b.jsonl"], CAUSAL | {"weights": [1, 2], "shuffle": 9}),
    "stored documents": ("a", {"shuffle": True}),
    "documents": ("a.jsonl", {"max_length": 40, "overflow": "split"}),
    "stored and packed": ("b", {"pack": 128, "shuffle": True}),
    "packed": ("b.jsonl", {"pack": 128}),
}


@pytest.fixture(scope="module")
def tokenizer(trained):
    return tokcli.load(trained)


@pytest.fixture(scope="module")
def data(tmp_path_factory, tokenizer):
    directory = tmp_path_factory.mktemp("order")
    for name, texts, format_ in (("a", A, "npy"), ("b", B, "megatron")):
        source = write_source(directory / f"{name}.jsonl", texts)
        tokcli.encode_files(source, tokenizer, format=format_, shard_tokens=1500, output=f"{directory}/{name}/")
    return directory


@pytest.fixture(autouse=True)
def in_data(data, monkeypatch):
    monkeypatch.chdir(data)
    LIMITS.shuffled_piece, LIMITS.pool_tokens, LIMITS.batch_round = 700, 500, 3000


def rows(batch):
    mask = batch.get("attention_mask", batch.get("document_ids"))
    return [tuple(row[keep > 0].tolist()) for row, keep in zip(batch["input_ids"], mask, strict=True) if keep.any()]


def make(tokenizer, way, ranks=1, rank=0):
    source, options = WAYS[way]
    function = tokcli.causal_batches if "length" in options else tokcli.padded_batches
    return function(tokenizer, source, batch_size=12 // ranks, rank=rank, world_size=ranks, seed=4, **options)


def steps(streams):
    """The strict zip is the check that all ranks have equally many."""
    return [sorted(row for batch in step for row in rows(batch)) for step in zip(*streams, strict=True)]


@pytest.mark.parametrize("way", WAYS)
def test_every_step_has_the_same_rows_on_any_cluster(way, tokenizer, monkeypatch):
    whole = steps([make(tokenizer, way)])
    assert len(whole) > 3
    assert steps([make(tokenizer, way, 12, rank) for rank in range(12)]) == whole
    first = [make(tokenizer, way, 2, rank) for rank in range(2)]
    assert steps([islice(batches, 2) for batches in first]) == whole[:2]
    saved = json.dumps(first[0].state_dict())
    assert saved == json.dumps(first[1].state_dict()) and len(saved) < 450
    later = [make(tokenizer, way, 3, rank) for rank in range(3)]
    for batches in later:
        batches.load_state_dict(json.loads(saved))
    assert steps(later) == whole[2:]
    for number in range(3):
        monkeypatch.setattr(pytorch, "worker", lambda number=number: (number, 3))
        assert steps([make(tokenizer, way)]) == whole[number::3]


@pytest.mark.parametrize("way", WAYS)
def test_no_token_is_lost(way, tokenizer):
    source, options = WAYS[way]
    texts = A + B * 2 if "weights" in options else A if source[0] == "a" else B
    found = Counter(id_ for step in steps([make(tokenizer, way)]) for row in step for id_ in row if id_ != EOS)
    assert found == Counter(id_ for ids in tokenizer.encode_batch(texts) for id_ in ids)


def test_a_rank_with_no_row_left_gets_padding_that_teaches_nothing(tokenizer):
    *_, last = tokcli.causal_batches(tokenizer, texts=["x"], batch_size=2, length=4, rank=1, world_size=2)
    assert (last["labels"].tolist(), last["document_ids"].tolist()) == ([[-100] * 4], [[0] * 4])
    options = {"batch_size": 4, "drop_last": True, "world_size": 2}
    for source in ("b", "b.jsonl"):
        assert [len(list(tokcli.padded_batches(tokenizer, source, rank=rank, **options))) for rank in (0, 1)] == [8, 8]


@pytest.mark.parametrize("way", ["stored", "stored with weights", "stored documents"])
def test_any_step_at_once(way, tokenizer):
    (batches := make(tokenizer, way, 3, 2)).set_epoch(5)
    whole = list(map(rows, batches))
    assert [rows(batches[step]) for step in range(len(batches))] == whole and rows(batches[-1]) == whole[-1]
    with pytest.raises(IndexError):
        batches[len(whole)]
    with pytest.raises(tokcli.UsageError, match="encode the text first"):
        len(make(tokenizer, "text"))


def test_the_shuffle_is_a_permutation_of_all_and_differs_by_key():
    for size in (1, 2, 3, 17, 1000):
        assert sorted(permuted(index, size, 7) for index in range(size)) == list(range(size))
    first, second = (np.array([permuted(index, 10**9, key) for index in range(2000)]) for key in (1, 2))
    assert np.histogram(first, 10, (0, 10**9))[0].min() > 150
    assert max(abs(np.corrcoef(first[1:], first[:-1])[0, 1]), abs(np.corrcoef(first, second)[0, 1])) < 0.08


@pytest.mark.parametrize("shuffles", [False, True])
def test_weights_repeat_and_thin_evenly(shuffles):
    order = Order([400, 100, 0, 50, 1000], [1, 2.5, 1, 1, 0.3], 3, shuffles=shuffles)
    items = list(map(order.item, range(order.size)))
    counts = [Counter(Counter(item for at, item in items if at == source).values()) for source in range(5)]
    assert counts == [{1: 400}, {2: 50, 3: 50}, {}, {1: 50}, {1: 300}]
    assert all(abs(sum(at == 1 for at, _ in items[start : start + 40]) - 10) <= 2 for start in range(0, 1000, 40))


def test_a_dict_or_a_config_file_is_a_mixture(tokenizer, tmp_path, data):
    def share_of_a(source):
        found = [row for batch in tokcli.padded_batches(tokenizer, source, batch_size=50) for row in rows(batch)]
        return sum(len(row) + 1 for row in found if tokenizer.decode(row)[0] == "a") / sum(
            len(row) + 1 for row in found
        )

    assert (
        share_of_a({"a": 1, "b": 3}) == share_of_a([{"path": "a"}, {"path": "b", "weight": 3}]) < share_of_a(["a", "b"])
    )
    assert share_of_a({"a": "30%", "b": "70%"}) == pytest.approx(0.3, abs=0.05)
    config = tmp_path / "mix.toml"
    config.write_text(f'[[source]]\npath = "{data}/a.jsonl"\nbudget = "30%"\n[[source]]\npath = "{data}/b.jsonl"')
    assert share_of_a(config) == pytest.approx(0.3, abs=0.07)
    with pytest.raises(tokcli.UsageError, match="add up to 90%"):
        share_of_a({"a": "30%", "b": "60%"})


def foreign(directory, kind, sequences):
    """Write the files as their own tools do, with no manifest."""
    ids = np.concatenate([[*ids, EOS] for ids in sequences])
    if kind == "nanogpt":
        ids.astype("<u2").tofile(directory / "train.bin")
        ids[:9].astype("<u2").tofile(directory / "val.bin")
    elif kind == "uint32":
        ids.astype("<u4").tofile(directory / "train.bin")
    elif kind == "npy":
        np.save(directory / "ids.npy", ids.astype(np.int64))
    elif kind == "llmc":
        for number, part in enumerate(np.array_split(ids, 3)):
            header = struct.pack("<3i", 20240520, 1, len(part)).ljust(1024, b"\0")
            (directory / f"web_train_{number}.bin").write_bytes(header + part.astype("<u2").tobytes())
    elif kind == "ds":
        ids.astype("<u2").tofile(directory / "0.ds")
        np.cumsum([len(ids) + 1 for ids in sequences]).astype("<u8").tofile(directory / "0.ds.index")
    else:  # Megatron's tool appends no EOS unless it is asked to.
        lengths = np.array(list(map(len, sequences)), "<i4")
        np.concatenate(sequences).astype("<u2").tofile(directory / "web.bin")
        header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(lengths), len(lengths) + 1)
        tables = lengths, 2 * (lengths.cumsum(dtype="<i8") - lengths), np.arange(len(lengths) + 1, dtype="<i8")
        (directory / "web.idx").write_bytes(header + b"".join(table.tobytes() for table in tables))


@pytest.mark.parametrize("kind", ["nanogpt", "uint32", "npy", "llmc", "ds", "megatron"])
def test_other_tools_files(kind, tokenizer, tmp_path):
    foreign(tmp_path, kind, tokenizer.encode_batch(A))
    (tmp_path / "README.md").write_text("These are tokens.")
    for function, options in ((tokcli.causal_batches, CAUSAL), (tokcli.padded_batches, {})):
        ours, expected = (list(function(tokenizer, one, batch_size=5, **options)) for one in (tmp_path, "a.jsonl"))
        np.testing.assert_equal(ours, expected)


def test_ids_of_a_larger_tokenizer_are_refused(tokenizer, tmp_path):
    np.array([5, 6, EOS, 700, EOS], "<u2").tofile(tmp_path / "a.bin")
    with pytest.raises(tokcli.InputError, match=r"a\.bin: token 3 is 700"):
        tokcli.causal_batches(tokenizer, tmp_path / "a.bin", batch_size=1, length=2)[0]


def test_notes_beside_the_shards_are_not_data_and_a_corpus_is(tokenizer, tmp_path):
    call("encode", "a.jsonl", "-t", tokenizer_path(tokenizer, tmp_path), "-o", tmp_path / "a.bin")
    for name in ("README.md", "log.txt"):
        (tmp_path / name).write_text("Made on Monday.")
    assert len(tokcli.padded_batches(tokenizer, tmp_path, batch_size=1)) == len(A)
    for name in ("README.md", "log.txt", "tokenizer.json"):
        (tmp_path / name).unlink()
    write_source(tmp_path / "a.jsonl", A[:3])
    assert len(list(tokcli.padded_batches(tokenizer, tmp_path, batch_size=1))) == 3


def tokenizer_path(tokenizer, directory):
    tokenizer.save(directory / "tokenizer.json")
    return directory / "tokenizer.json"


def test_the_rank_is_read_when_the_loop_starts(tokenizer, monkeypatch):
    batches = tokcli.padded_batches(tokenizer, "b", batch_size=1)
    monkeypatch.setattr(pytorch, "rank", lambda: (1, 5))
    assert len(list(batches)) == len(B) // 5


def test_a_dataset_at_a_url(tokenizer, data, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with web_server(data) as server:
        options = {"batch_size": 6, "shuffle": True, **CAUSAL}
        np.testing.assert_equal(
            *(list(tokcli.causal_batches(tokenizer, one, **options)) for one in ("a", f"{server.url}/a/"))
        )


@pytest.mark.slow
def test_persistent_workers_follow_the_epoch_and_an_untracked_position_is_an_error(tokenizer):
    data = optional_module("torch.utils.data")
    batches, alone = make(tokenizer, "stored"), make(tokenizer, "stored")
    loader = data.DataLoader(batches, batch_size=None, num_workers=2, persistent_workers=True)
    for epoch in (0, 3):
        batches.set_epoch(epoch), alone.set_epoch(epoch)
        assert steps([loader]) == steps([alone])
    with pytest.raises(tokcli.UsageError, match="track"):
        batches.state_dict()
    batches.load_state_dict(alone.state_dict())
    with pytest.raises(tokcli.UsageError, match="persistent"):
        list(loader)
