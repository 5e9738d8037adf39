"""The members of an archive are read as a directory's files are."""

import io
import json
import lzma
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pyarrow.parquet
import pytest
from in_memory import documents
from support import PROSE, call

import tokcli
from tokcli.core.errors import logging_warnings

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


@pytest.fixture
def pages(tmp_path):
    (folder := tmp_path / "pages").mkdir()
    (folder / "a.txt").write_text("one\ntwo")
    (folder / "b.jsonl").write_text(json.dumps({"text": "three\nlines"}) + "\n")
    (folder / "c.txt.xz").write_bytes(lzma.compress("猫\n".encode()))
    (folder / "d.txt").write_text("wide\n", "utf-16")
    pyarrow.parquet.write_table(pyarrow.table({"text": ["row"]}), folder / "e.parquet")
    (folder / "empty.txt").touch()
    (folder / ".hidden").write_text("left out")
    return folder


@pytest.mark.parametrize("kind", ["tar", "gztar", "bztar", "xztar", "zip"])
def test_an_archive_equals_its_directory(kind, pages, tmp_path):
    archive = tmp_path / "packed"
    if kind == "zip":
        with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as packed:
            for path in sorted(pages.iterdir()):
                packed.write(path, path.name)
    else:
        shutil.move(shutil.make_archive(archive, kind, tmp_path, "pages"), archive)
    expected = ["one", "two", "three\nlines", "猫", "wide", "row"]
    assert documents(pages) == documents(archive) == documents(archive.read_bytes(), block_size=7) == expected


def tar_of(members):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return stream.getvalue()


def test_glob_and_binary_members(trained, tmp_path):
    (tmp_path / "a.tar").write_bytes(tar_of({"a.txt": b"a\n", "b.md": b"b\n", "c.png": b"\x89PNG\0\0\0"}))
    with logging_warnings() as remarks:
        assert documents(tmp_path / "a.tar") == ["a", "b"]
    assert remarks == ([], [f"Skipped 1 binary file: {tmp_path}/a.tar!/c.png"])
    assert call("encode", tmp_path / "a.tar", "-t", trained, "--glob", "*.md", "--format", "tokens").out == "b\n"


def test_an_error_names_the_member():
    with pytest.raises(tokcli.InputError, match=r"!/in/b.txt: line 2"):
        documents(tar_of({"a.txt": b"a\n", "in/b.txt": b"b\n\xff\n"}))


@pytest.mark.parametrize("end", [700, 1024 + 3000, 512 + 4096 + 512 + 100])
def test_an_archive_that_is_cut_short(end):
    data = tar_of({"a.txt": b"line\n" * 800, "b.txt": b"line\n" * 800})
    with pytest.raises(tokcli.InputError, match="again"):
        documents(data[:end])


def test_zstd_with_a_long_window():
    options = {zstd.CompressionParameter.window_log: 31, zstd.CompressionParameter.enable_long_distance_matching: 1}
    compressor = zstd.ZstdCompressor(options=options)
    data = compressor.compress(b"a\nb\n") + compressor.flush()
    with pytest.raises(zstd.ZstdError, match="memory"):
        zstd.decompress(data)
    assert documents(data) == ["a", "b"]


def test_a_git_lfs_pointer_is_named(trained, tmp_path):
    pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "a" * 64 + "\nsize 12345\n"
    for name in ("a.txt", "a.parquet", "a.jsonl.gz"):
        (tmp_path / name).write_text(pointer)
        assert "git lfs pull" in call("encode", tmp_path / name, "-t", trained, status=1).err
    shutil.copy(PROSE, tmp_path)
    assert "(like 2 more) is a Git LFS pointer" in call("encode", tmp_path, "-t", trained, status=1).err
    assert call("encode", tmp_path, "-t", trained, "--allow-lossy").out == call("encode", PROSE, "-t", trained).out
    with pytest.raises(tokcli.InputError, match="git lfs pull"):
        documents(tar_of({"a.parquet": pointer.encode(), "b.txt": b"b"}))
    assert documents(tar_of({"logo.png": pointer.encode(), "b.txt": b"b"})) == ["b"]


def test_an_archive_with_no_text(tmp_path):
    (tmp_path / "a.tar").write_bytes(tar_of({"c.png": b"\x89PNG\0\0\0"}))
    for path in (tmp_path / "a.tar", tmp_path):
        with pytest.raises(tokcli.InputError, match=r"a.tar holds no text files.*c.png"):
            documents(path)
    (tmp_path / "b.txt").write_text("b")
    assert documents(tmp_path) == ["b"]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("text", ["hi", "wide text", "Достопримечательности Петербурга"])
def test_wide_text_with_no_bom(text, encoding, tmp_path):
    data = f"{text}\n".encode(encoding)
    (tmp_path / "a.txt").write_bytes(data)
    (tmp_path / "b.txt").write_bytes(b"")
    for source in (data, tmp_path / "a.txt", tmp_path, tar_of({"a.txt": data, "b.txt": b""})):
        with pytest.raises(tokcli.InputError, match=r"does not look like text.*utf-16-le"):
            documents(source, for_training=True)
        assert documents(source, encoding=encoding) == [text]


def test_a_stray_nul_is_text(tmp_path):
    (tmp_path / "a.txt").write_bytes(data := b"one stray \0 byte")
    assert documents(data) == documents(tmp_path) == [data.decode()]
    assert documents(b"\0a\0") == ["\0a\0"]
    with pytest.raises(tokcli.InputError, match="does not look like text"):
        documents("wide text".encode("utf-16-le"))


def test_a_folder_of_documents_that_cannot_be_read(tmp_path):
    (tmp_path / "index.txt").write_text("index")
    (tmp_path / "a.pdf").write_bytes(b"%PDF-1.7")
    assert documents(tmp_path) == ["index"]
    (tmp_path / "b.docx").write_bytes(b"PK\3\4\0\0")
    with pytest.raises(tokcli.InputError, match="2 files such as PDF"):
        documents(tmp_path)


@pytest.mark.parametrize("jobs", [1, 3])
@pytest.mark.parametrize("change", ["replaced", "emptied", "rewritten", "grown"])
def test_a_file_is_read_as_it_was_or_the_run_fails(change, jobs, trained, tmp_path):
    """The run waits on its output pipe while its input is changed."""
    (path := tmp_path / "in.txt").write_bytes(text := PROSE.read_bytes() * 300)
    command = [sys.executable, "-m", "tokcli", "encode", path, "-t", trained, "-j", str(jobs), "-q"]
    expected, environment = call(*command[3:]).stdout, {"TOKCLI_BLOCK_SIZE": "4000"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment) as process:
        start = process.stdout.read(10)
        if change == "replaced":
            (tmp_path / "new").write_bytes(text.upper())
            (tmp_path / "new").replace(path)
        else:
            with path.open("r+b" if change == "rewritten" else "ab" if change == "grown" else "wb") as file:
                file.write(text.upper() * (change != "emptied"))
        ids, error = start + process.stdout.read(), process.stderr.read()
    assert ids == expected if process.returncode == 0 else b"in.txt" in error and b"while" in error
    assert process.returncode == 1 or change == "replaced"
