"""Batches with weights, and ranks and workers that read only their own part of the files."""

import gzip
import json
from collections import Counter
from itertools import islice

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from mixtures import documents, write_source
from servers import web_server
from support import call

import tokcli
from tokcli.api.batches import pytorch
from tokcli.core.limits import LIMITS

A, B = documents("a", 4000), documents("b", 1500, (2, 30, 100))
STORED = {
    "bin": "--format bin --eos --shard-tokens 50k",
    "llmc": "--format llmc --bos --shard-tokens 70k",
    "both": "--format npy --bos --eos",
    "padded": "--format bin --max-length 500 --pad --pad-token </s>",
    "megatron": "--format megatron --eos --shard-tokens 90k",
    "ds": "--format ds --eos",
    "jsonl": "--format jsonl --shard-tokens 90k",
    "parquet": "--format parquet",
}


@pytest.fixture(scope="module")
def tokenizer(trained):
    return tokcli.load(trained)


@pytest.fixture(scope="module")
def data(tmp_path_factory, trained):
    directory = tmp_path_factory.mktemp("divided")
    lines = write_source(directory / "a.jsonl", A).read_bytes()
    write_source(directory / "b.jsonl", B)
    (directory / "a.txt").write_text("\n".join(A))
    (directory / "a.jsonl.gz").write_bytes(gzip.compress(lines))
    pyarrow.parquet.write_table(pyarrow.table({"text": A}), directory / "a.parquet", row_group_size=150)
    (directory / "many").mkdir()
    for at in range(0, len(A), 250):
        (directory / f"many/{at:05}.txt.gz").write_bytes(gzip.compress("\n".join(A[at : at + 250]).encode()))
    for name, flags in STORED.items():
        call("encode", directory / "a.jsonl", "-t", trained, *flags.split(), "-o", f"{directory}/{name}/")
    return directory


@pytest.fixture(autouse=True)
def in_small_pieces():
    LIMITS.batch_piece = 40_001
    LIMITS.batch_round = 30_000


def texts(tokenizer, batches):
    rows = (
        row[mask == 1]
        for batch in batches
        for row, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)
        if mask.any()
    )
    return tokenizer.decode_batch([row.tolist() for row in rows])


@pytest.mark.parametrize("shuffle", [0, 50])
@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.jsonl.gz", "a.parquet", "many"])
@pytest.mark.quick_cases(4)
def test_ranks_and_workers_have_each_document_once(name, shuffle, data, tokenizer, monkeypatch):
    shares = []
    for rank, workers in enumerate([1, 3, 2]):
        for worker in range(workers):
            monkeypatch.setattr(pytorch, "worker", lambda worker=worker, workers=workers: (worker, workers))
            options = {"rank": rank, "world_size": 3, "shuffle": shuffle, "seed": rank, "divide": "files"}
            batches = tokcli.padded_batches(tokenizer, data / name, batch_size=64, **options)
            batches.set_epoch(2)
            shares.append(texts(tokenizer, batches))
            assert len(shares[-1]) == pytest.approx(len(A) / 3 / workers, rel=0.15)
    assert sorted(text for share in shares for text in share) == sorted(A)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_rank_fetches_only_its_share(name, data, tokenizer, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    LIMITS.batch_piece = 1 << 22
    LIMITS.remote_head = 1 << 16 if name == "a.jsonl" else 1 << 10  # These files are tiny.
    sent = []
    for world_size in (1, 8):
        with web_server(data) as server:
            share = {"rank": world_size // 2, "world_size": world_size, "divide": "files"}
            assert list(tokcli.causal_batches(tokenizer, f"{server.url}/{name}", batch_size=64, length=512, **share))
            sent.append(
                {
                    (path, offset)
                    for path, start, size in server.sent
                    for offset in range(start // 512, (start + size) // 512)
                }
            )
    assert len(sent[1]) < 0.6 * len(sent[0])


@pytest.mark.parametrize("shuffle", [0, 100])
@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet", "many"])
def test_weights_repeat_thin_and_spread_evenly(name, shuffle, data, tokenizer):
    batches = tokcli.padded_batches(
        tokenizer, [data / name, data / "b.jsonl"], weights=[0.5, 2], batch_size=50, shuffle=shuffle
    )
    mixed = texts(tokenizer, batches)
    counts = Counter(mixed)
    assert {counts[text] for text in B} == {2} and {counts[text] for text in A} == {0, 1}
    assert sum(counts[text] for text in A) == pytest.approx(2000, abs=100)
    shares = [tenth.mean() for tenth in np.array_split(np.array([text[0] == "a" for text in mixed]), 10)]
    assert shares == pytest.approx([0.4] * 10, abs=0.06)
    batches.set_epoch(1)
    assert set(texts(tokenizer, batches)) != set(mixed)


def test_datasets_take_weights_by_path(data, tokenizer, trained, tmp_path):
    call("encode", data / "b.jsonl", "-t", trained, "--eos", "-o", tmp_path / "b.bin")
    batches = tokcli.padded_batches(
        tokenizer, [data / "ds", tmp_path / "b.bin"], weights={tmp_path / "b.bin": 3}, batch_size=9
    )
    mixed = texts(tokenizer, batches)
    assert [text for text in mixed if text[0] == "a"] == A and [text for text in mixed if text[0] == "b"] == B * 3
    assert 0.3 < np.mean([text[0] == "a" for text in mixed[:500]]) < 0.6


@pytest.mark.parametrize("shuffle", [0, 70])
@pytest.mark.parametrize("names", [["a.jsonl.gz", "b.jsonl"], ["a.parquet", "a.txt"], ["bin", "megatron"], ["ds"]])
def test_a_position_is_restored(names, shuffle, data, tokenizer):
    def new():
        options = {"weights": [1.3, 0.7][: len(names)], "shuffle": shuffle, "rank": 1, "world_size": 2}
        return tokcli.causal_batches(tokenizer, [data / name for name in names], batch_size=4, length=500, **options)

    whole = [batch["input_ids"].tobytes() for batch in new()]
    for taken in (1, len(whole) // 3, len(whole) - 2):
        list(islice(first := new(), taken))
        (second := new()).load_state_dict(json.loads(json.dumps(first.state_dict())))
        assert [batch["input_ids"].tobytes() for batch in second] == whole[taken:]


def test_long_documents_stay_whole_among_other_sources(data, tokenizer, tmp_path):
    (tmp_path / "long.txt").write_text(long := " ".join(A * 5))
    batches = tokcli.causal_batches(
        tokenizer, [tmp_path / "long.txt", data / "b.jsonl"], unit="line", weights=[1, 1], batch_size=1, length=1 << 16
    )
    found = tokenizer.decode(np.concatenate([batch["input_ids"][batch["document_ids"] > 0] for batch in batches]))
    assert sorted(found.split("</s>")) == sorted([long, *B, ""])


def test_pairs_in_two_files_are_divided(data, tokenizer):
    paths = [data / "a.txt", data / "a.txt"]
    ranks = [
        tokcli.pair_batches(tokenizer, *paths, batch_size=99, eos=False, weights=[2], rank=rank, world_size=2)
        for rank in (0, 1)
    ]
    assert Counter(text for rank in ranks for text in texts(tokenizer, rank)) == Counter(A * 2)


def test_refusals(data, tokenizer):
    for options, words in [
        ({"source": [data / "a.txt"], "weights": [1, 2]}, "each of the 1 path"),
        ({"source": data / "a.txt", "weights": {"other": 2}}, "not one of the paths"),
        ({"source": data / "a.txt", "weights": [-1]}, "a weight cannot be"),
        ({"texts": ["a"], "divide": "files"}, "need files"),
    ]:
        with pytest.raises(tokcli.UsageError, match=words):
            tokcli.padded_batches(tokenizer, batch_size=1, **options)
    saved = tokcli.padded_batches(tokenizer, data / "a.txt", batch_size=1).state_dict()
    with pytest.raises(tokcli.UsageError, match="another weights"):
        tokcli.padded_batches(tokenizer, data / "a.txt", batch_size=1, weights=[2]).load_state_dict(saved)
