"""Small files share a block, and give what the general reader gives for each."""

import gzip
import os
import random

import pytest
from hard_text import hard_strings
from in_memory import documents

import tokcli
from tokcli.corpus.blocks import blocks_in
from tokcli.corpus.listing import open_sources
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.reader import Reader
from tokcli.storage.input import InputFile, file_starts


def test_a_thousand_files_make_one_block(tmp_path):
    for number in range(1000):
        (tmp_path / f"{number:04}.txt").write_text(f"file {number}\n")
    options = ReadOptions()
    (block,) = blocks_in(Reader(options).places(open_sources([str(tmp_path)], [], options)))
    assert list(block.parse().documents.texts()) == [b"file %d" % number for number in range(1000)]
    assert str(block.parse().locate(999)).startswith(str(tmp_path / "0999.txt"))


@pytest.mark.parametrize("unit", ["line", "paragraph", "file"])
def test_the_same_documents_as_one_file_at_a_time(unit, backend, tmp_path):
    rng, texts, expected = random.Random(unit), [text.replace("\0", "") for text in hard_strings(100)], []
    for number in range(300):
        text = "a" + rng.choice(["\n", "\r\n", "\n\n"]).join(rng.sample(texts, 3)) if number % 50 else ""
        data = text.encode(rng.choice(["utf-8"] * 4 + ["utf-8-sig", "utf-16"]))
        data, suffix = rng.choice([(data, "txt"), (data, "md"), (gzip.compress(data), "txt.gz")])
        (tmp_path / f"{number:03}.{suffix}").write_bytes(data)
        expected += documents(data, unit=unit)
    assert documents(tmp_path, unit=unit) == expected


def test_a_file_that_changes_after_it_was_listed_is_refused(backend, tmp_path):
    for name in "abc":
        (tmp_path / name).write_text("some text\n")
    sources = open_sources([str(tmp_path)], [], ReadOptions())
    (tmp_path / "b").write_text("some\n")
    with pytest.raises(tokcli.InputError, match="b has become shorter"):
        list(blocks_in(Reader(ReadOptions()).places(sources)))


@pytest.mark.parametrize("limit", [0, 1, 5, 6, 100])
def test_the_kernel_reads_what_the_general_reader_does(limit, tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "é").write_bytes(b"hello")
    (tmp_path / os.fsdecode(b"\xff")).write_bytes(b"a\0b" * 99)
    (tmp_path / "link").symlink_to("é")
    (tmp_path / "broken").symlink_to("nothing")
    (tmp_path / "folder").mkdir()
    os.mkfifo(tmp_path / "pipe")
    paths = sorted(map(str, tmp_path.iterdir()))
    found = {path: start for path, start in zip(paths, file_starts(paths, limit), strict=True) if start}
    assert set(map(os.path.basename, found)) == ({"é", os.fsdecode(b"\xff"), "link"} if limit else set())
    for path, start in found.items():
        assert start == (InputFile.at(path)[1:], InputFile.at(path).read(0, limit))


def test_a_pointer_among_binary_files_is_found(backend, tmp_path):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"
    (tmp_path / "a.parquet").write_text(pointer)
    with pytest.raises(tokcli.InputError, match="is a Git LFS pointer"):
        open_sources([str(tmp_path)], [], ReadOptions())
