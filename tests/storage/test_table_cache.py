"""The cache of compiled tables changes no result, whatever state it is in."""

import os
import pickle
import subprocess

import pytest
from hard_text import hard_strings
from support import PROSE, TOKCLI, call, hf, read_json, run, write_json

import tokcli
from tokcli.core.limits import LIMITS
from tokcli.storage import table_cache

TEXTS = [*hard_strings(100), "a<|endoftext|>b"]


@pytest.fixture
def entries(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKCLI_CACHE_DIR", str(tmp_path / "cache"))
    return lambda: sorted((tmp_path / "cache").glob("*/*"))


def expected_ids(path):
    return [row.ids for row in hf(path).encode_batch(TEXTS)]


def test_a_warm_start_parses_no_vocabulary_and_gives_the_same(gpt2, entries, tmp_path, monkeypatch):
    def results(name):
        ours = tokcli.load(gpt2)
        ids, parsed = ours.encode_batch(TEXTS), "vocab" in vars(ours._pipeline.model)
        ours.save(tmp_path / f"{name}.json")
        call("encode", PROSE, "-t", gpt2, "--eos", "-o", f"{tmp_path}/{name}/", "--format", "bin")
        files = (tmp_path / f"{name}.json").read_bytes(), (tmp_path / name / "manifest.json").read_bytes()
        pickled = pickle.dumps(tokcli.load(gpt2))
        assert b"cached_models" not in pickled
        literal = tokcli.load(gpt2).encode(TEXTS[-1], literal_special=True)
        return parsed, (ids, files, pickle.loads(pickled).encode_batch(TEXTS), ours.decode_batch(ids), literal)

    with monkeypatch.context() as patch:
        patch.setenv("TOKCLI_NO_CACHE", "1")
        _, plain = results("off")
    assert not entries()
    assert plain[0] == expected_ids(gpt2)
    assert results("cold") == (True, plain)
    assert results("warm") == (False, plain)


def test_entries_go_by_content(gpt2, entries, tmp_path):
    document = read_json(gpt2)
    for merges in (document["model"]["merges"], document["model"]["merges"][:900]):
        path = write_json(tmp_path / "same-name.json", document | {"model": document["model"] | {"merges": merges}})
        assert tokcli.load(path).encode_batch(TEXTS) == tokcli.load(path).encode_batch(TEXTS) == expected_ids(path)


def test_a_rank_file_with_special_tokens_beyond_a_gap(gpt2, entries, tmp_path):
    call("convert", gpt2, ranks := tmp_path / "gpt2.tiktoken")
    (companion,) = tmp_path.glob("gpt2.tiktoken?*")
    companion.write_text(companion.read_text().replace("50256", "50300"))
    expected = [[50300 if id_ == 50256 else id_ for id_ in row] for row in expected_ids(gpt2)]
    for _ in range(2):
        ours = tokcli.load(ranks)
        assert (ours.encode_batch(TEXTS), ours.vocab_size, len(ours.vocab)) == (expected, 50301, 50257)


@pytest.mark.parametrize("damage", ["empty", "short", "flipped", "swapped"])
def test_a_damaged_entry_is_made_again(damage, gpt2, entries):
    expected = tokcli.load(gpt2).encode_batch(TEXTS)
    sound = [path.read_bytes() for path in entries()]
    assert len(sound) == 4
    for at, (path, data) in enumerate(zip(entries(), sound, strict=True)):
        flipped = data[:-999] + bytes([data[-999] ^ 1]) + data[-998:]
        path.unlink()
        path.write_bytes({"empty": b"", "short": data[:-1], "flipped": flipped, "swapped": sound[at - 1]}[damage])
    assert tokcli.load(gpt2).encode_batch(TEXTS) == expected
    assert [path.read_bytes() for path in entries()] == sound


def test_a_place_that_cannot_be_written(gpt2):
    result = run("encode", "-t", gpt2, "--text", "hello world", env={"TOKCLI_CACHE_DIR": f"{PROSE}/below"})
    assert (result.out, result.err) == ("31373 995\n", "")


def test_several_writers(gpt2, entries):
    command = [*TOKCLI, "encode", "-t", gpt2, "--text", "hello world"]
    writers = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(4)]
    assert {writer.communicate()[0] for writer in writers} == {b"31373 995\n"}
    assert len(entries()) == 4


def test_the_entries_that_were_used_longest_ago_make_room(entries):
    LIMITS.table_cache = 3500
    for key in (b"a", b"b", b"c"):
        table_cache.keep(key, bytes(1000))
    for path in entries():
        os.utime(path, (1, 1))
    assert table_cache.find(b"a")
    assert table_cache.find(b"c")
    table_cache.keep(b"d", bytes(1000))
    assert [bool(table_cache.find(key)) for key in (b"a", b"b", b"c", b"d")] == [True, False, True, True]
