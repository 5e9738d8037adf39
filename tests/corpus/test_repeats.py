"""A source that would be read twice is found from the listing."""

import gzip
import shutil
from pathlib import Path

import pytest

import tokcli
from tokcli.corpus.blocks import blocks_in
from tokcli.corpus.dataset_folders import refuse_repeats
from tokcli.corpus.listing import open_sources
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.reader import Reader


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("d/n.jsonl", "d/m.jsonl", "e/n.jsonl", "x.c", "x.h", "x.en", "x.fr"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text('{"text": "a", "title": "b"}\n')
    Path("e/n.jsonl.gz").write_bytes(gzip.compress(b'{"text": "a"}\n'))
    Path("e/n.csv").write_text("text\na\n")
    Path("soft.jsonl").symlink_to("d/n.jsonl")
    Path("hard.jsonl").hardlink_to("d/n.jsonl")
    shutil.make_archive("d", "gztar", ".", "d")


def listed(paths):
    return open_sources(paths.split(), [], ReadOptions())


@pytest.mark.parametrize(
    "paths",
    [
        "d/n.jsonl d/n.jsonl",
        "d/n.jsonl ./d/../d/n.jsonl",
        "d d/n.jsonl",
        "d soft.jsonl",
        "d hard.jsonl",
        "e/n.jsonl ./e/n.jsonl.gz",
        "e/n.jsonl.gz e/n.csv",
        "d d.tar.gz",
    ],
)
def test_a_source_that_is_read_twice(paths):
    with pytest.raises(tokcli.InputError, match=r"read twice|again, so"):
        refuse_repeats(listed(paths))


def test_other_files_and_other_fields_are_no_repeats():
    sources = listed("d e/n.jsonl x.c x.h x.en x.fr")
    assert refuse_repeats([*sources, sources[0]._replace(options=ReadOptions(field="title"))]) is None


@pytest.mark.parametrize("paths", ["e", "e/n.j*", "e/n.jsonl e/n.jsonl.gz", "e.zip"])
def test_a_compressed_copy_is_not_trained_on(paths):
    shutil.make_archive("e", "zip", "e")
    options = ReadOptions(for_training=True)
    with pytest.raises(tokcli.InputError, match=r"n.jsonl.gz seems to hold .*n.jsonl again"):
        list(blocks_in(Reader(options).places(open_sources(paths.split(), [], options))))
