"""The folders that datasets come in: their splits, their cards, and the files that are no longer theirs."""

import json
import os
import shutil
from pathlib import Path

import pyarrow.parquet
import pytest
from in_memory import documents, texts_in
from servers import web_server
from support import ROOT, call, optional_module

import tokcli
from tokcli.corpus.blocks import blocks_in
from tokcli.corpus.listing import open_sources
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.reader import Reader
from tokcli.corpus.sources import Source
from tokcli.jobs.inputs import holders
from tokcli.storage.input import InputFile

CARD = "---\nlicense: mit\nconfigs:\n- config_name: default\n---\n"


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(names):
    """Each file's one document is its name."""
    for name in names.split():
        (path := Path("ds", name)).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".parquet"):
            pyarrow.parquet.write_table(pyarrow.table({"text": [name]}), path)
        else:
            path.write_text(json.dumps({"text": name}) if ".json" in name else name)


def packed(kind):
    return "ds" if kind == "folder" else "ds/**" if kind == "pattern" else shutil.make_archive("all", kind, ".", "ds")


def learned(*paths, globs=()):
    options = ReadOptions(for_training=True)
    return [text.decode() for text in texts_in(blocks_in(Reader(options).places(open_sources(paths, globs, options))))]


every_way = pytest.mark.parametrize("kind", ["folder", "pattern", "zip", "gztar"])


@every_way
@pytest.mark.parametrize(
    "names",
    [
        "train.jsonl test.jsonl LICENSE",
        "wiki.train.raw wiki.valid.raw wiki.test.raw README",
        "train.txt val.txt prepare.py",
        "data/train-00000-of-00001.parquet data/validation-00000-of-00001.parquet README.md",
        "train/pos/0_9.txt train/neg/1_2.txt test/pos/0_8.txt imdb.vocab",
        "train/00.jsonl val.jsonl",
        "train/a.py test/b.py",
        "training_data/TrainSet.en training_data/DevSet.en",
        "split=train/a.parquet split=test/a.parquet",
        "web_train.jsonl lambada_test.jsonl extra.jsonl",
    ],
)
def test_splits_are_not_trained_on_as_one(names, kind):
    write(names)
    with pytest.raises(tokcli.InputError, match=r"holds the splits .*train"):
        learned(packed(kind))
    assert names.split()[1] in documents(packed(kind))


@every_way
@pytest.mark.parametrize(
    "names",
    [
        "train.py test.py README.md LICENSE",
        "src/train/loop.py src/test/loop.py setup.py tests/test_train.py tests/data/train.txt tests/data/test.txt",
        "a.py b.py c.py d.py requirements-train.txt requirements-dev.txt conf/train.yaml conf/test.yaml",
        "a.py b.py c.py d.py test/a.txt test/a.txt.gz",
        "docs/training.md docs/testing.md",
        "night_train.txt driving_test.txt",
        "constraints.jsonl latest.jsonl",
        "train-0.jsonl train-1.jsonl",
        " ".join(["train.txt", "test.txt", *(f"word{number}.txt" for number in range(30))]),
    ],
    ids=range(9),
)
def test_other_trees_are_no_splits(names, kind):
    write(names)
    assert sorted(learned(packed(kind))) == sorted(names.split())


def test_our_own_source_is_no_dataset():
    assert len(open_sources([str(ROOT / "tokcli"), str(ROOT / "tests")], [], ReadOptions(for_training=True))) > 100


@pytest.mark.parametrize("kind", ["folder", "zip", "gztar"])
@pytest.mark.parametrize("names", ["a.train.txt a.test.txt", "train/a.txt test/a.txt", "train.jsonl dev.jsonl"])
def test_the_stop_shows_how_to_choose(names, kind, trained):
    write(names)
    command = ["encode", packed(kind), "-t", trained, "-o", "x.bin"]
    glob = call(*command, status=1).err.split("'")[1]
    assert not os.path.exists("x.bin")
    assert learned(packed(kind), globs=[glob]) == names.split()[:1]
    assert "warning" in call(*command, "--allow-lossy").err
    assert "splits" not in call(*command[:-2], "--count", "--strict").err


def test_named_files_are_a_choice_unless_a_wildcard_gave_them():
    write("test.jsonl train.jsonl valid.jsonl")
    with pytest.raises(tokcli.InputError, match="test, train, valid"):
        learned("ds/test.jsonl", "ds/train.jsonl", "ds/valid.jsonl")
    assert learned("ds/train.jsonl", "ds/valid.jsonl") == ["train.jsonl", "valid.jsonl"]
    assert len(learned("ds/train.jsonl", "ds/valid.jsonl", "ds/test.jsonl")) == 3
    with pytest.raises(tokcli.InputError, match="splits"):
        tokcli.Trainer().add_file("ds")


def test_splits_at_a_url(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    write("train.txt test.txt")
    packed("zip")
    with web_server(tmp_path) as server:
        for url in (f"file://{tmp_path}/ds", f"file://{tmp_path}/ds/*.txt", f"{server.url}/all.zip"):
            with pytest.raises(tokcli.InputError, match="splits test, train"):
                learned(url)


@every_way
@pytest.mark.parametrize("data", ["a.jsonl", "train.txt"])
def test_a_card_and_a_licence_are_no_data(data, kind, trained):
    write(f"{data} LICENSE README.md citation.bib dataset_infos.json")
    assert documents(packed(kind)) == [data]
    assert "Left out" in call("encode", packed(kind), "-t", trained, "--strict", "-o", "ids").err


def test_a_card_shows_that_texts_and_scripts_are_a_dataset():
    write("a.txt LICENSE")
    assert documents("ds") == ["LICENSE", "a.txt"]
    Path("ds/README.md").write_text(CARD)
    assert documents("ds") == ["a.txt"]
    write("b.jsonl load.py")
    assert documents("ds") == ["a.txt", "b.jsonl"]


def test_save_to_disk_gives_what_load_from_disk_gives():
    datasets = optional_module("datasets")
    datasets.Dataset.from_dict({"text": list("uvwxyz")}).save_to_disk("ds", num_shards=3)
    datasets.Dataset.from_dict({"text": list("abc")}).save_to_disk("ds", num_shards=2)
    datasets.load_from_disk("ds").map(lambda row: {"text": row["text"].upper()})
    arrows, expected = sorted(map(str, Path("ds").glob("*.arrow"))), list(datasets.load_from_disk("ds")["text"])
    assert (len(arrows), expected) == (6, list("abc"))
    for paths in (["ds"], ["ds/*.arrow"], arrows, [packed("zip")], [Path("ds").resolve().as_uri()]):
        assert learned(*paths) == expected
    assert learned("ds", globs=["*.arrow"]) == expected
    assert learned(arrows[0]) == list("ABC")
    with pytest.raises(tokcli.InputError, match=r"cache-.*unpack the archive"):
        learned(packed("tar"))
    os.remove("ds/data-00001-of-00002.arrow")
    with pytest.raises(tokcli.InputError, match=r"data-00001-of-00002\.arrow is missing"):
        learned("ds")


def test_a_dataset_dict_gives_the_splits_that_it_lists():
    datasets = optional_module("datasets")
    train, test = (datasets.Dataset.from_dict({"text": [text]}) for text in "ab")
    datasets.DatasetDict(train=train, test=test).save_to_disk("ds")
    assert documents("ds") == documents(packed("tar")) == ["b", "a"]
    with pytest.raises(tokcli.InputError, match="splits test, train"):
        learned("ds")
    datasets.DatasetDict(train=train).save_to_disk("ds")
    assert (learned("ds"), learned("ds/test")) == (["a"], ["b"])


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("Delta", "_delta_log/00000000000000000000.json part-0.parquet part-1.parquet"),
        ("Delta", "_delta_log/00000000000000000000.json y=1/m=1/part-0.parquet y=1/m=1/part-1.parquet"),
        ("Iceberg", "metadata/v1.metadata.json data/y=1/a.parquet data/y=1/b.parquet"),
    ],
)
def test_a_table_with_a_log_is_refused(kind, names):
    write(names)
    _, first, second = (f"ds/{name}" for name in names.split())
    for paths in (["ds"], ["ds/**/*.parquet"], [os.path.dirname(first)], [first, second], [packed("zip")]):
        with pytest.raises(tokcli.InputError, match=f"{kind} table"):
            learned(*paths, globs=["*.parquet"] * (len(paths) == 1))
    assert learned(first) == names.split()[1:2]


def test_the_nearest_path_holds_each_file():
    files = ["/c/a/x.txt", "/c/a/b/y.txt", "/c/ab/z.md", "/c/ab/w.txt", "s3://bucket/k/v.txt"]
    sources = [Source.of(InputFile(path, 1, None, 0)) for path in files]
    paths = ["/c/a/", "/c/a/b", "/c/a*/*.md", "s3://bucket"]
    assert holders("--weight", paths, ["/c"], sources) == [*paths[:3], None, paths[3]]
