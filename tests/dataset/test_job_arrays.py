"""The slices of a job array are one dataset."""

import pytest
from support import PROSE, call, read_json

SUFFIXES = {
    "bin": ".bin",
    "megatron": ".bin",
    "npy": ".npy",
    "jsonl": ".jsonl.gz",
    "parquet": ".parquet",
    "ids": ".txt",
}


def encode(trained, output, *flags, status=0):
    return call("encode", PROSE, "-t", trained, "--eos", "--unit", "line", *flags, "-o", output, status=status)


def sliced(trained, folder, format_="bin", *flags, numbers=range(11)):
    folder.mkdir(exist_ok=True)
    for number in numbers:
        output = folder / f"part{number}{SUFFIXES[format_]}"
        encode(trained, output, "--slice", f"{number}/11", "--format", format_, *flags)
    return folder


def test_one_slice_cannot_replace_another(trained, tmp_path):
    flags = [f"{tmp_path}/", "--shard-tokens", 300, "--format", "bin", "--slice"]
    encode(trained, *flags, "0/2")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert f"-o {tmp_path}/part1.bin" in encode(trained, *flags, "1/2", status=1).err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    encode(trained, *flags, "0/2")


@pytest.mark.parametrize("format_", SUFFIXES)
@pytest.mark.quick_cases(2)
def test_slices_decode_and_join_as_the_whole(format_, trained, tmp_path):
    folder = sliced(trained, tmp_path / "slices", format_, "--shard-tokens", 100)
    whole, joined = tmp_path / "whole", tmp_path / "joined"
    for place in (whole, joined):
        place.mkdir()
    name = f"all{SUFFIXES[format_]}"
    encode(trained, whole / name, "--format", format_, "--checksum", "xxh3")
    text = call("decode", whole / name, "-t", trained).stdout
    assert call("decode", folder, "-t", trained, "--strict").stdout == text
    call("convert", folder, joined / name, "--strict")
    # The origins are the same, though each slice is an input of its own.
    assert len({call("decode", place / name, "-t", trained, "--origin").stdout for place in (whole, joined)}) == 1
    for path in whole.glob("all*"):
        if path.name.endswith("manifest.json"):
            ours, theirs = read_json(joined / path.name), read_json(path)
            del ours["shards"][0]["sidecar"], theirs["shards"][0]["sidecar"]
            assert [ours[key] for key in ("tokens", "documents", "shards")] == [
                theirs[key] for key in ("tokens", "documents", "shards")
            ]
        else:
            assert (joined / path.name).read_bytes() == path.read_bytes()


def test_each_slice_may_have_a_folder(trained, tmp_path):
    for number in range(3):
        encode(trained, f"{tmp_path}/{number}/", "--slice", f"{number}/3", "--format", "bin", "--shard-tokens", 200)
    assert call("decode", tmp_path, "-t", trained, "--skip-special", "--strict").out == PROSE.read_text().replace(
        "\n", ""
    )


def test_missing_slices_are_named(trained, tmp_path):
    folder = sliced(trained, tmp_path / "slices", numbers=[0, 1, *range(3, 10)])
    assert "lacks 2 slices: 2/11, 10/11" in call("decode", folder, "-t", trained, status=1).err
    assert "lacks 2 slices" in call("convert", folder, tmp_path / "all.bin", status=1).err
    assert not (tmp_path / "all.bin").exists()
    call("convert", folder, tmp_path / "all.bin", "--allow-lossy")


def test_slices_of_different_jobs_are_not_joined(trained, tmp_path):
    sliced(trained, tmp_path / "slices")
    sliced(trained, tmp_path / "slices", "bin", "--bos", numbers=[4])
    assert "not slices of one job" in call("convert", tmp_path / "slices", tmp_path / "all.bin", status=1).err


def test_a_damaged_slice_is_not_joined(trained, tmp_path):
    part = sliced(trained, tmp_path / "slices") / "part3.bin"
    part.write_bytes(bytes(part.stat().st_size))
    assert "part3.bin does not have the checksum" in call("convert", part.parent, tmp_path / "all.bin", status=1).err
    assert not (tmp_path / "all.bin").exists()


def test_a_joined_file_needs_a_suffix(trained, tmp_path):
    sliced(trained, tmp_path / "slices")
    assert "end it in .bin" in call("convert", tmp_path / "slices", tmp_path / "name", status=2).err
    assert "promises" in call("convert", tmp_path / "slices", tmp_path / "name.pt", status=2).err
