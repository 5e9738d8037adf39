"""What 0.2.0 stored opens whole, and its positions go on under its defaults."""

import gzip
import json
import pickle
import shlex
import shutil

import pytest
import second_release
from released import SAMPLE
from second_release import BATCHES, DATASETS, STORED, batches_named, digest, digest_of_batches
from support import call, read_json

import tokcli

RECORDED = json.loads(gzip.decompress((STORED / "recorded.json.gz").read_bytes()))


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    second_release.lay_out(tmp_path)
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", DATASETS)
def test_datasets(name, tmp_path):
    paths = [name, *(tmp_path / name).glob("val.ds")]
    assert digest(call("decode", *paths, "-t", "bpe.json", "--strict").stdout) == RECORDED["texts"][name]
    call("convert", name, "joined/", "--strict")
    assert (
        read_json(tmp_path / "joined/manifest.json")["splits"] == read_json(tmp_path / name / "manifest.json")["splits"]
    )


def test_resume_encodes_a_dataset_of_older_rules_again(tmp_path):
    command = [*shlex.split(DATASETS["ds"]), "--unit", "line", "--allow-special", "all", "--resume"]
    held_out = (tmp_path / "ds/val.ds").read_bytes()
    assert "encoded again" in call(*command).err
    assert not (tmp_path / "ds/val.ds").exists() and (tmp_path / "ds/val/val.ds").read_bytes() == held_out
    assert "up to date" in call(*command).err


def test_counts():
    assert digest(call(*shlex.split(second_release.FROM_COUNTS)).stdout) == RECORDED["trained"]


def test_pickles():
    tokenizers = pickle.loads(gzip.decompress((STORED / "tokenizers.pickle.gz").read_bytes()))
    assert {name: tokenizer.encode(SAMPLE) for name, tokenizer in tokenizers.items()} == RECORDED["ids"]
    for name, tokenizer in tokenizers.items():
        assert tokenizer.decode(RECORDED["ids"][name]) == tokcli.load(name).decode(RECORDED["ids"][name])


@pytest.mark.filterwarnings("ignore::tokcli.TokcliWarning")
def test_pickled_results():
    encoding, chunks, chat, words = pickle.loads(gzip.decompress((STORED / "results.pickle.gz").read_bytes()))
    now = second_release.results(turns="all")
    assert (encoding.ids, encoding.offsets, chunks) == (now[0].ids, now[0].offsets, now[1])
    assert (chat.text, chat.ids, chat.labels) == (now[2].text, now[2].ids, now[2].labels)
    assert words.encode(SAMPLE) == now[3].encode(SAMPLE)


@pytest.mark.filterwarnings("ignore::tokcli.TokcliWarning")
@pytest.mark.parametrize("name", BATCHES)
def test_positions(name):
    recorded = RECORDED["positions"][name]
    (batches := batches_named(name)).load_state_dict(recorded["state"])
    assert digest_of_batches(batches) == recorded["rest"]
    # A position that is saved later in the same run keeps those defaults.
    (batches := batches_named(name)).load_state_dict(recorded["state"])
    first = next(iter(batches))
    (later := batches_named(name)).load_state_dict(json.loads(json.dumps(batches.state_dict())))
    assert digest_of_batches([first, *later]) == recorded["rest"]
