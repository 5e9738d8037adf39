"""Units, archives, directories and pipes."""

import bz2
import gzip
import io
import lzma
import os
import random
import subprocess
import sys
from importlib import import_module

import in_memory
import pytest
from in_memory import documents
from support import CODE, CORPORA, PROSE, id_rows, lines_of, refusal, run

import tokcli
from tokcli.core.limits import LIMITS
from tokcli.corpus.blocks import blocks_in
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.reader import Reader
from tokcli.corpus.sources import Source
from tokcli.formats.loading import load_pipeline

zstd = import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
ARCHIVES = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress, ".zst": zstd.compress}
BLOCK_SIZES = [1, 2, 3, 7, 1 << 20]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("ending", ["", "\n"])
def test_units(newline, ending):
    def found(text, **options):
        results = [
            documents((text + ending).replace("\n", newline).encode(), block_size=size, **options)
            for size in BLOCK_SIZES
        ]
        assert all(result == results[0] for result in results)
        return results[0]

    assert found("\ufeffa\n\n b") == ["a", "", " b"]
    assert found("\n \na\nb\n \t\n\n\n  c\n\nd \n ", unit="paragraph") == ["a\nb", "  c", "d "]
    assert found("<|x|>a\n<|x|><|x|>b", separator="<|x|>") == ["a" + newline, "", "b"]
    inner = "\n" if newline == "\r" else newline  # A lone CR has to stand for the separator's LF.
    assert found("a\n--\nb\nc\n--\nd", separator="\n--\n") == ["a", f"b{inner}c", "d"]
    assert found("a|b|", separator="|") == ["a", "b"]
    assert found("xaaay", separator="aa") == ["x", "ay"]


def test_a_separator_keeps_each_cr(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"a\r\nb\r<SEP>\rc\r\n<SEP>d\r\n")
    for size in BLOCK_SIZES:
        assert documents(tmp_path / "a.txt", separator="<SEP>", block_size=size) == ["a\r\nb\r", "\rc\r\n", "d"]
    assert documents(b"a\rb", separator="\r") == ["a", "b"]


def test_raw_input_detects_nothing():
    assert documents(b"\xef\xbb\xbfa\r\nb", input_format="raw") == ["\ufeffa\r", "b"]
    archive = gzip.compress(b"a")
    with pytest.warns(tokcli.TokcliWarning, match="passed through"):
        tokcli.Trainer().add_stream(io.BytesIO(archive), input_format="raw", errors="bytes")
    assert documents(archive, input_format="raw", errors="bytes", unit="file") == [
        archive.decode(errors="surrogateescape")
    ]


@pytest.mark.parametrize("options", [{}, {"unit": "paragraph"}, {"separator": "\n\n"}], ids=str)
def test_a_long_document_streams_in_any_unit(options, trained):
    line = " ".join(lines_of(PROSE) * 5)
    data = f"short\r\n\r\n{line}\r\n\r\n{line}".encode()
    parts = in_memory.encode(load_pipeline(str(trained)), data, block_size=1500, jobs=2, frame={"eos": True}, **options)
    assert max(map(len, parts)) < len(b"".join(parts)) / 10
    expected = tokcli.load(trained).encode_batch(documents(data, **options))
    assert id_rows(b"".join(parts).decode()) == [[*ids, 2] for ids in expected]


def test_the_separator_flag_takes_escapes(trained):
    assert (
        run("encode", "-t", trained, "--separator", r"\t\0", stdin="a\t\0b").out
        == run("encode", "-t", trained, stdin="a\nb").out
    )
    assert "give one" in refusal("encode", "-t", trained, "--separator", "x", "--unit", "line", status=2)


@pytest.mark.parametrize("suffix", ARCHIVES)
def test_archives(suffix, trained, tmp_path):
    def archive(data):  # in two members, which part a character
        return ARCHIVES[suffix](data[:1017]) + ARCHIVES[suffix](b"") + ARCHIVES[suffix](data[1017:])

    for size in (5, 1000, 1 << 20):
        assert documents(archive(PROSE.read_bytes()), block_size=size) == lines_of(PROSE)
    assert (
        run("encode", "-t", trained, stdin=archive(PROSE.read_bytes())).out == run("encode", "-t", trained, PROSE).out
    )
    records = tmp_path / f"records.jsonl{suffix}".upper()
    records.write_bytes(archive((CORPORA / "documents.jsonl").read_text(encoding="utf-8").encode("utf-16")))
    assert documents(records) == documents(CORPORA / "documents.jsonl")


@pytest.mark.parametrize("suffix", ARCHIVES)
@pytest.mark.parametrize("errors", ["strict", "skip"])
def test_a_damaged_archive_is_never_a_shorter_corpus(suffix, errors, tmp_path):
    member, path = ARCHIVES[suffix](b"one\ntwo\n"), tmp_path / f"a.txt{suffix}"
    cuts = [(member * 2)[:end] for end in range(2 * len(member)) if end != len(member)]
    for data in (*cuts, member + b"x" + member[1:], member + b"trailing text\n" * 9):
        path.write_bytes(data)
        with pytest.raises(tokcli.InputError, match=r"cut short|damaged"):
            documents(path, errors=errors)


def test_id_files_may_be_compressed(trained, tmp_path):
    for name, format in (("a.bin.gz", "bin"), ("a.jsonl.gz", "jsonl"), ("a.gz", "ids")):
        ids = run("encode", PROSE, "-t", trained, "--unit", "file", "--format", format, "--no-add-special").stdout
        (tmp_path / name).write_bytes(gzip.compress(ids))
        assert run("decode", tmp_path / name, "-t", trained, "--unit", "file").stdout == PROSE.read_bytes()


@pytest.fixture
def tree(tmp_path):
    files = {
        "b.txt": b"b\n",
        "a/é z.TXT": "é\n".encode("utf-16"),
        "a/deep/c.jsonl.gz": gzip.compress(b'{"text": "c"}'),
        "empty.txt": b"",
        "picture.png": b"\x89PNG\0\0",
        "pictures.tar.gz": gzip.compress(b"name\0\0\0"),
        ".hidden.txt": b"hidden\n",
        ".git/config": b"hidden\n",
    }
    for name, data in files.items():
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / name).write_bytes(data)
    (tmp_path / "data/a/loop").symlink_to(tmp_path / "data")
    return tmp_path / "data"


def test_directories(tree, trained):
    def read(*options):
        result = run("encode", tree, "-t", trained, "-q", *options, env={"LC_ALL": "C"})
        return tokcli.load(trained).decode_batch(id_rows(result.out)), result.err

    assert read("--strict") == (["c", "é", "b"], "")
    assert (
        f"Skipped 2 binary files: {tree}/picture.png, {tree}/pictures.tar.gz"
        in run("encode", tree, "-t", trained, "-o", tree.parent / "ids").err
    )
    assert read("--glob", "*.txt") == read("--glob", "**/*.txt") == (["é", "b"], "")
    assert read("--glob", "a/*.txt", "--glob", "*.jsonl.gz") == (["c", "é"], "")
    assert "--glob" in refusal("encode", tree, "-t", trained, "--glob", "*.md")
    assert "--glob" in refusal("encode", PROSE, "-t", trained, "--glob", "*.txt", status=2)
    assert "an input too" in refusal("encode", tree, "-t", trained, "--glob", "*.txt", "-o", tree / "b.txt", status=2)


def test_a_weight_can_name_a_directory(tmp_path):
    (tmp_path / "all/code").mkdir(parents=True)
    (tmp_path / "all/prose.txt").write_bytes(PROSE.read_bytes())
    (tmp_path / "all/code/code.txt").write_bytes(CODE.read_bytes())
    run("train", "all", "--weight", "all/code=3", "--vocab-size", 400, "-o", "a.json", cwd=tmp_path)
    run("train", PROSE, CODE, CODE, CODE, "--vocab-size", 400, "-o", "b.json", cwd=tmp_path)
    assert (tmp_path / "a.json").read_bytes() == (tmp_path / "b.json").read_bytes()


def test_a_named_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with subprocess.Popen(["sh", "-c", 'cat "$0" > "$1"', PROSE, tmp_path / "pipe"]):
        assert documents(tmp_path / "pipe") == lines_of(PROSE)


@pytest.mark.parametrize(
    ("data", "kind"),
    [
        (b'{"text": "a"}\n', "jsonl"),
        (b'\xef\xbb\xbf\n{ "text" : "a"}', "jsonl"),
        (b'[\n {\n  "text": "a"\n }\n]', "jsonl"),
        (gzip.compress(b'{"text": "a"}\n', mtime=0), "jsonl"),
        (b"id,text\n1,a\n", "csv"),
        (b"text\tid\r\na\t1\r\n", "tsv"),
    ],
    ids=range(6),
)
def test_records_from_a_pipe_are_not_trained_on_as_text(data, kind):
    with pytest.raises(tokcli.InputError, match=f'looks like records.*input_format="{kind}"'):
        documents(data, for_training=True)
    assert documents(data, for_training=True, input_format=kind) == ["a"]
    assert documents(data, for_training=True, input_format="text") == documents(data)


def test_records_with_no_suffix(trained, tmp_path):
    assert "--input-format jsonl" in refusal("encode", "-t", trained, "-o", tmp_path / "p.bin", stdin='{"text": "a"}')
    assert not os.listdir(tmp_path)
    (tmp_path / "app.js.map").write_text(text := '{"version": 3, "names": []}')
    assert documents(tmp_path, for_training=True) == [text]
    (tmp_path / "part-00000").write_text('{"body": "a"}\n{"body": "b"}\n')
    with pytest.raises(tokcli.InputError, match="part-00000 looks like records"):
        documents(tmp_path, for_training=True)


@pytest.mark.parametrize(
    ("start", "options"),
    [
        (b"", {}),
        (b"", {"unit": "file"}),
        (b'{"text": "', {"input_format": "jsonl"}),
        (b'[\n"', {"input_format": "json"}),
        (b'text\n"', {"input_format": "csv"}),
    ],
)
def test_the_limit_on_a_record(start, options):
    LIMITS.record = 100_000
    data = start + bytes(random.Random(0).choices(b"ab", k=300_000))
    with pytest.raises(tokcli.InputError, match=r"line \d, byte \d: .* over the limit"):
        documents(data, block_size=1000, **options)


@pytest.mark.parametrize("place", [0, 1, 2])
@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize(
    ("name", "start", "record", "between", "end", "filling", "options"),
    [
        ("a.txt", "", "%s", "\n", "", "word ", {}),
        ("a.txt", "", "%s", "<S>", "\n", "a <\n", {"separator": "<S>"}),
        ("a.txt", "", "%s", "\n\n", "", "a\nb", {"unit": "paragraph"}),
        ("a.jsonl", "", '{"text": "%s"}', "\n", "\n", "word ", {}),
        ("a.json", "[\n", '{"n": [{}], "text": "%s"}', ",\n", "]", '\\"],}\\\\', {}),
        ("a.csv", "id,text\n", '1,"%s"', "\n", "", 'a,""\n', {}),
        ("a.csv", "id,text\n", "1,%s", "\r\n", "\r\n", 'a"', {}),
        ("a.tsv", "id\ttext\n", "1\t%s", "\n", "", "word ", {}),
    ],
    ids=range(8),
)
def test_a_record_over_the_limit_is_skipped(
    name, start, record, between, end, filling, options, suffix, place, tmp_path
):
    LIMITS.record = 20_000
    texts = ["a", "b"]
    texts.insert(place, filling * 20_000)
    text = start + between.join(record % text for text in texts) + end
    (path := tmp_path / (name + suffix)).write_bytes((gzip.compress if suffix else bytes)(text.encode()))
    for size in (997, 1000):
        reader = Reader(ReadOptions(errors="skip", block_size=size, **options))
        blocks = [block.parse() for block in blocks_in(reader.places([Source.of_file(str(path))]))]
        assert in_memory.texts_in(blocks) == [b"a", b"b"]
        assert [count for block in blocks for count in block.losses.counts.values()] == [1]
        last = next(block for block in reversed(blocks) if block.documents.size)
        if place < 2:
            assert str(last.locate(last.documents.size - 1)).endswith(
                f"line {text.count(chr(10), 0, text.rindex('b')) + 1}"
            )


@pytest.mark.parametrize("kind", ["text", "tsv", "csv"])
@pytest.mark.parametrize("size", [7, 900, 1500])
def test_the_limit_for_skipping_is_exact(kind, size):
    LIMITS.record = 20_000
    data = f"text\n{'a' * 19_999}\n{'b' * 20_000}\nc\n".encode()
    found = documents(data, input_format=kind, errors="skip", block_size=size)
    assert found == ["text"] * (kind == "text") + ["a" * 19_999, "c"]


def test_a_quote_that_never_closes_is_not_skipped():
    LIMITS.record = 20_000
    with pytest.raises(tokcli.InputError, match=r"line 2, .* over the limit"):
        documents(b'id,text\n1,"a\n' + b"2,b\n" * 9000, input_format="csv", errors="skip", block_size=1000)
