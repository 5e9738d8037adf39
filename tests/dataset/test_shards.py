"""Binary formats, shards, the held-out split and the manifest, read back without tokcli where that can be done."""

import hashlib
import random
import struct

import numpy as np
import pytest
import xxhash
from support import (
    GPT2,
    PROSE,
    call,
    hf,
    hub_file,
    id_rows,
    jsonl_records,
    lines_of,
    read_json,
    run,
    write_json,
    write_jsonl,
)

import tokcli
from tokcli.core.errors import OutputError
from tokcli.dataset.formats import format_named
from tokcli.rows.stages import Holdout

BOS, EOS = 1, 2
FORMATS = ("bin", "npy", "llmc", "megatron", "jsonl", "ids")


def megatron_documents(path):
    index = path.with_suffix(".idx").read_bytes()
    code, sequences, boundaries = struct.unpack_from("<BQQ", index, 17)
    assert len(index) == 34 + 12 * sequences + 8 * boundaries
    lengths = np.frombuffer(index, "<i4", sequences, 34)
    starts = np.frombuffer(index, "<i8", sequences, 34 + 4 * sequences)
    edges = np.frombuffer(index, "<i8", boundaries, 34 + 12 * sequences)
    data, dtype = path.read_bytes(), {8: "<u2", 4: "<i4"}[code]
    rows = [np.frombuffer(data, dtype, length, start).tolist() for length, start in zip(lengths, starts, strict=True)]
    return [[id_ for row in rows[edges[at] : edges[at + 1]] for id_ in row] for at in range(boundaries - 1)]


def rows_in(path, format_):
    if format_ == "megatron":
        return megatron_documents(path)
    if format_ == "jsonl":
        return [record["input_ids"] for record in jsonl_records(path.read_text())]
    if format_ == "ids":
        return id_rows(path.read_text())
    return [
        (np.load(path) if format_ == "npy" else np.fromfile(path, "<u2", offset=1024 * (format_ == "llmc"))).tolist()
    ]


def flat(rows):
    return [id_ for row in rows for id_ in row]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory, trained):
    rng, words = random.Random(1), PROSE.read_text().split()
    texts = [f"{number} " + " ".join(rng.choices(words, k=rng.choice([1, 5, 20, 150]))) for number in range(200)]
    path = write_jsonl(tmp_path_factory.mktemp("corpus") / "corpus.jsonl", [{"text": text} for text in texts])
    return path, texts, [[*encoding.ids, EOS] for encoding in hf(trained).encode_batch(texts)]


@pytest.fixture
def letters(tmp_path):
    vocab = {f"t{id_}": id_ for id_ in range(20)} | {"</s>": 20}
    model = {"type": "WordLevel", "vocab": vocab, "unk_token": "t0"}
    return write_json(tmp_path / "letters.json", {"model": model, "pre_tokenizer": {"type": "WhitespaceSplit"}})


def test_megatrons_test_vector(letters, tmp_path):
    call(
        "encode",
        "-t",
        letters,
        "--text",
        "t10 t11 t12",
        "--text",
        "t13 t14",
        "--format",
        "megatron",
        "-o",
        tmp_path / "v",
    )
    assert (tmp_path / "v.bin").read_bytes().hex() == "0a000b000c000d000e00"
    expected = "4d4d49444944580000 0100000000000000 08 0200000000000000 0300000000000000 03000000 02000000"
    expected += "0000000000000000 0600000000000000 0000000000000000 0100000000000000 0200000000000000"
    assert (tmp_path / "v.idx").read_bytes() == bytes.fromhex(expected)


def test_an_empty_document_has_no_sequence_in_megatron(letters, tmp_path):
    (tmp_path / "in.txt").write_text("\nt1\n\n</s>\nt2 t3\n\n")
    call(
        "encode", tmp_path / "in.txt", "-t", letters, "--unit", "line", "--format", "megatron", "-o", tmp_path / "v.bin"
    )
    assert megatron_documents(tmp_path / "v.bin") == [[], [1, 20], [], [20], [2, 3, 20], []]
    for name in ("v", "v.bin", "v.idx", "v.bin.manifest.json"):
        assert call("decode", tmp_path / name, "-t", letters).out == "\nt1 </s>\n\n</s>\nt2 t3 </s>\n\n"


@pytest.mark.parametrize(("size", "code"), [(65499, 8), (65500, 4)])
def test_megatrons_own_choice_of_width(tmp_path, size, code):
    model = {"type": "WordLevel", "vocab": {"a": 0, "z": size - 1}, "unk_token": "a"}
    call(
        "encode",
        "-t",
        write_json(tmp_path / "t.json", {"model": model}),
        "--text",
        "z",
        "--format",
        "megatron",
        "-o",
        tmp_path / "v",
    )
    assert (tmp_path / "v.idx").read_bytes()[17] == code
    assert megatron_documents(tmp_path / "v.bin") == [[size - 1]]


@pytest.mark.parametrize(("dtype", "magic", "version"), [("uint16", 20240520, 1), ("uint32", 20240801, 7)])
def test_llmc_header(trained, tmp_path, dtype, magic, version):
    call("encode", PROSE, "-t", trained, "--format", "llmc", "--bos", "--dtype", dtype, "-o", tmp_path / "a.bin")
    ids, data = [1, *hf(trained).encode(PROSE.read_text()).ids], (tmp_path / "a.bin").read_bytes()
    assert np.frombuffer(data, "<i4", 256).tolist() == [magic, version, len(ids)] + [0] * 253
    assert np.frombuffer(data, dtype, offset=1024).tolist() == ids
    with pytest.raises(OutputError, match="shard_tokens="):
        format_named("llmc").header(1 << 31, 2)


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
def test_numpy_maps_npy(trained, tmp_path, dtype):
    call("encode", PROSE, "-t", trained, "--dtype", dtype, "-o", tmp_path / "a.npy")
    mapped = np.load(tmp_path / "a.npy", mmap_mode="r")
    assert (mapped.dtype, mapped.tolist()) == (np.dtype(dtype), [*hf(trained).encode(PROSE.read_text()).ids, EOS])


@pytest.mark.parametrize("format_", ["npy", "llmc"])
def test_headers_go_through_pipes(trained, tmp_path, format_):
    piped = call("encode", PROSE, "-t", trained, "--format", format_).stdout
    call("encode", PROSE, "-t", trained, "--format", format_, "-o", tmp_path / "a")
    assert piped == (tmp_path / "a").read_bytes()
    assert run("decode", "-t", trained, "--skip-special", stdin=piped).stdout == PROSE.read_bytes()
    assert "should hold" in run("decode", "-t", trained, stdin=piped[:-2], status=1).err


@pytest.mark.parametrize(
    ("format_", "flags", "before", "after"),
    [
        ("bin", [], [], [EOS]),
        ("npy", [], [], [EOS]),
        ("megatron", [], [], [EOS]),
        ("llmc", [], [BOS], []),
        ("llmc", ["--eos"], [], [EOS]),
        ("megatron", ["--bos"], [BOS], []),
        ("bin", ["--bos", "--eos"], [BOS], [EOS]),
        ("bin", ["--no-add-special"], [], []),
        ("bin", ["--no-add-special", "--eos"], [], [EOS]),
        ("jsonl", [], [], []),
        ("ids", [], [], []),
    ],
)
def test_separators(trained, corpus, tmp_path, format_, flags, before, after):
    err = call("encode", corpus[0], "-t", trained, "--format", format_, *flags, "--strict", "-o", f"{tmp_path}/").err
    (path,) = (path for path in tmp_path.glob("train.*") if path.suffix != ".idx")
    assert flat(rows_in(path, format_)) == flat([*before, *row[:-1], *after] for row in corpus[2])
    named = "Each document ends in </s>" if after else "Each document starts with <s>"
    assert (named in err) == bool((before or after) and not flags)


@pytest.mark.parametrize("format_", FORMATS)
def test_shards_and_the_held_out_split(trained, corpus, tmp_path, format_):
    path, texts, rows = corpus
    flags = ["--format", format_, "--eos", "--shard-tokens", 500, "--val-fraction", 0.1]
    call("encode", path, "-t", trained, *flags, "-o", f"{tmp_path}/out/")
    manifest = read_json(tmp_path / "out/manifest.json")
    held = Holdout(0.1, 0).among(0, len(rows))
    chosen = {"train": [at for at in range(len(rows)) if at not in held], "val": held}
    for split, numbers in chosen.items():
        paths = sorted(path for path in (tmp_path / "out").glob(f"{split}_*") if path.suffix != ".idx")
        shards, expected = [rows_in(path, format_) for path in paths], [rows[at] for at in numbers]
        sizes = [len(flat(shard)) for shard in shards]
        if format_ in ("bin", "npy", "llmc"):
            assert flat(flat(shards)) == flat(expected)
            assert set(sizes[:-1]) == {500}
        else:
            assert flat(shards) == expected
            assert all(size <= 500 or len(shard) == 1 for size, shard in zip(sizes, shards, strict=True))
            assert all(size + len(following[0]) > 500 for size, following in zip(sizes, shards[1:], strict=False))
        assert manifest["splits"][split] == {"documents": len(numbers), "tokens": sum(sizes)}
        assert [shard["tokens"] for shard in manifest["shards"] if shard["split"] == split] == sizes
    listed = {
        file["name"]: file["xxh3_128"] for shard in manifest["shards"] for file in (*shard["files"], shard["sidecar"])
    }
    files = [file for file in (tmp_path / "out").iterdir() if file.name != "manifest.json"]
    assert listed == {file.name: xxhash.xxh3_128_hexdigest(file.read_bytes()) for file in files}
    ending = "</s>" if format_ in ("bin", "npy", "llmc") else "</s>\n"
    held_out = [path for path in sorted(tmp_path.glob("out/val_*")) if path.suffix != ".idx"]
    for paths, split in (([tmp_path / "out"], "train"), ([tmp_path / "out/manifest.json"], "train"), (held_out, "val")):
        decoded = call("decode", *paths, "-t", trained, "--strict")
        assert decoded.out == "".join(texts[at] + ending for at in chosen[split])
        assert ("Left out the held-out split" in decoded.err) == (split == "train")


def test_a_folder_with_no_manifest_gives_one_split_too(trained, corpus, tmp_path):
    call("encode", corpus[0], "-t", trained, "--val-fraction", 0.1, "-o", tmp_path / "train.bin")
    train = call("decode", tmp_path / "train.bin", "-t", trained).out
    assert call("decode", tmp_path, "-t", trained).out == train
    (tmp_path / "train.bin.manifest.json").unlink()
    assert call("decode", tmp_path, "-t", trained).out == train


def test_a_document_runs_on_across_flat_shards(tmp_path):
    """The decoder strips a document's first space, which a shard's first token must keep."""
    call("train", PROSE, "--preset", "llama", "--vocab-size", 900, "--min-frequency", 1, "-o", tmp_path / "t.json")
    call("encode", PROSE, "-t", tmp_path / "t.json", "--no-add-special", "--shard-tokens", 7, "-o", tmp_path / "a.bin")
    assert call("decode", *sorted(tmp_path.glob("a_*.bin")), "-t", tmp_path / "t.json").stdout == PROSE.read_bytes()


@pytest.mark.parametrize(
    ("output", "flags", "names"),
    [
        ("train.bin", ["--val-fraction", 0.5], ["train.bin", "train.bin.manifest.json", "val.bin"]),
        ("web.bin", ["--val-fraction", 0.5], ["web.bin.manifest.json", "web_train.bin", "web_val.bin"]),
        ("web.npy", ["--shard-tokens", 10**6], ["web.npy.manifest.json", "web_000000.npy"]),
        ("web.v1", ["--format", "megatron"], ["web.v1.bin", "web.v1.bin.manifest.json", "web.v1.idx"]),
        ("web.jsonl", [], ["web.jsonl"]),
    ],
)
def test_names(trained, corpus, tmp_path, output, flags, names):
    call("encode", corpus[0], "-t", trained, "--eos", *flags, "-o", tmp_path / output)
    assert sorted(path.name for path in tmp_path.iterdir() if not path.name.startswith(".origins-")) == names


@pytest.mark.parametrize("fraction", [0.0005, 0.1, 1 / 3, 0.9])
def test_the_held_out_share_is_exact_and_independent_of_blocks(fraction):
    holdout = Holdout(fraction, 5)
    whole = holdout.among(0, 10_000)
    assert abs(len(whole) - fraction * 10_000) <= 1
    assert whole == [start + at for start in range(0, 10_000, 40) for at in holdout.among(start, 40)]
    assert whole != Holdout(fraction, 6).among(0, 10_000)


@pytest.mark.parametrize("seed", range(12))
def test_one_document_cannot_be_divided(trained, tmp_path, seed):
    command = "encode", PROSE, "-t", trained, "--val-fraction", 0.1, "--seed", seed, "-o", tmp_path / "new/train.bin"
    assert "--unit line" in call(*command, status=2).err
    assert not list(tmp_path.iterdir())
    call(*command, "--unit", "line", "--strict")


@pytest.mark.parametrize("is_first", [True, False])
def test_a_whole_file_is_not_held_out_beside_a_few_records(trained, tmp_path, is_first):
    records = write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}] * 10)
    inputs = (PROSE, records) if is_first else (records, PROSE)
    assert (
        "--unit"
        in call("encode", *inputs, "-t", trained, "--val-fraction", 0.1, "-o", tmp_path / "a.bin", status=2).err
    )
    assert list(tmp_path.iterdir()) == [records]


def test_a_split_is_never_empty(trained, corpus, tmp_path):
    command = "encode", corpus[0], "-t", trained, "--val-fraction", 1e-6, "--seed", 1, "-o", tmp_path / "train.bin"
    assert "leaves val empty, with only 200 documents" in call(*command, status=2).err
    assert not list(tmp_path.iterdir())
    piped = run("encode", "-t", trained, "--val-fraction", 0.1, "-o", tmp_path / "train.bin", stdin="a\nb\n", status=2)
    assert "--unit" in piped.err


def test_the_manifest_does_not_depend_on_the_place(trained, corpus, tmp_path):
    for name, jobs in (("a", 1), ("b/c", 3)):
        call(
            "encode",
            corpus[0],
            "-t",
            trained,
            "--eos",
            "--shard-tokens",
            999,
            "--format",
            "bin",
            "-j",
            jobs,
            "-o",
            f"{tmp_path}/{name}/",
        )
    text = (tmp_path / "a/manifest.json").read_text()
    assert text == (tmp_path / "b/c/manifest.json").read_text()
    assert "/" not in text.replace("</s>", "")
    assert read_json(tmp_path / "a/manifest.json")["inputs"][0]["bytes"] == corpus[0].stat().st_size


def test_decode_checks_the_manifest(trained, gpt2, tmp_path):
    ids = tmp_path / "a.bin"
    call("encode", PROSE, "-t", trained, "--dtype", "uint32", "-o", ids)
    tokcli.load(trained).save(f"{tmp_path}/same/")
    same = call("decode", ids, "-t", tmp_path / "same")
    assert (same.stdout, same.err) == (PROSE.read_bytes() + b"</s>", "")

    def assert_stops(tokenizer, words):
        for output in ("-", tmp_path / "text.txt"):
            refused = call("decode", ids, "-t", tokenizer, "-o", output, status=1)
            assert words in refused.err and not refused.stdout and not (tmp_path / "text.txt").exists()
        lossy = call("decode", ids, "-t", tokenizer, "--allow-lossy")
        assert lossy.stdout and lossy.err.startswith("tokcli: warning") and words in lossy.err

    assert_stops(gpt2, "another tokenizer")
    data = ids.read_bytes()
    ids.write_bytes(data[4:8] + data[4:])
    assert_stops(trained, "checksum")
    ids.write_bytes(data[:-4])
    assert_stops(trained, f"says {len(data):,}")
    manifest = tmp_path / "a.bin.manifest.json"
    write_json(manifest, read_json(manifest) | {"version": 2})
    assert "upgrade tokcli" in call("decode", manifest, "-t", trained, status=1).err


def test_a_version_1_manifest_opens(tmp_path):
    """Stored as it was first written, with GPT-2's hash. It has to be read for good."""
    (tmp_path / "a.bin").write_bytes(struct.pack("<2I", 15496, 995))
    file = {"name": "a.bin", "bytes": 8, "sha256": hashlib.sha256((tmp_path / "a.bin").read_bytes()).hexdigest()}
    manifest = {
        "format": "tokcli-manifest",
        "version": 1,
        "tokenizer": {
            "sha256": "d1212e995ae216ba472380cbfc68c7fbc939aa8721759e6855ca6280fd1ffac9",
            "vocab_size": 50257,
        },
        "settings": {"format": "bin", "dtype": "uint32"},
        "inputs": [],
        "splits": {"train": {"documents": 1, "tokens": 2}},
        "shards": [{"split": "train", "tokens": 2, "documents": None, "files": [file]}],
    }
    result = call("decode", write_json(tmp_path / "a.bin.manifest.json", manifest), "-t", hub_file(GPT2))
    assert (result.out, result.err) == ("Hello world", "")


def test_a_manifest_is_not_part_of_the_corpus(trained, tmp_path):
    (tmp_path / "a.txt").write_bytes(PROSE.read_bytes())
    command = ["encode", tmp_path, "-t", trained, "--shard-tokens", 500, "--resume", "-o", tmp_path / "new/a.jsonl"]
    call(*command)
    assert "up to date" in call(*command).err
    assert call("encode", tmp_path, "-t", trained).out == call("encode", PROSE, "-t", trained).out


def test_a_directory_is_checked_against_its_manifest(trained, tmp_path):
    call("encode", PROSE, "-t", trained, "--format", "bin", "--shard-tokens", 500, "-o", tmp_path)
    (tmp_path / "spare.bin").write_bytes(b"a\0")
    decoded = call("decode", tmp_path, "-t", trained)
    assert (decoded.stdout, "Left out 1 file" in decoded.err) == (PROSE.read_bytes() + b"</s>", True)
    (tmp_path / "train_000001.bin").unlink()
    assert "train_000001.bin: no such file" in call("decode", tmp_path, "-t", trained, status=1).err


def test_another_runs_output_is_not_taken_for_the_held_out_split(trained, corpus, tmp_path):
    call("encode", PROSE, "-t", trained, "-o", tmp_path / "val.bin")
    assert (
        "belongs to"
        in call("encode", corpus[0], "-t", trained, "--val-fraction", 0.1, "-o", tmp_path / "train.bin", status=1).err
    )


def test_other_files_are_not_lost(trained, corpus, tmp_path):
    (tmp_path / "manifest.json").write_text("{}")
    assert "not tokcli's" in call("encode", PROSE, "-t", trained, "--shard-tokens", 9, "-o", tmp_path, status=1).err
    source = tmp_path / "a_000003.jsonl"
    source.write_bytes(corpus[0].read_bytes())
    assert (
        "input too"
        in call("encode", source, "-t", trained, "--shard-tokens", 9, "-o", tmp_path / "a.jsonl", status=2).err
    )


@pytest.mark.parametrize("dtype", ["<i8", ">u2", "<i4"])
def test_arrays_that_numpy_saved(trained, tmp_path, dtype):
    rows = [tokcli.load(trained).encode(line)[:3] for line in lines_of(PROSE) if line]
    np.save(tmp_path / "a.npy", np.array(rows, dtype))
    assert call("decode", tmp_path / "a.npy", "-t", trained).stdout == b"".join(
        tokcli.load(trained).decode_bytes(row) + b"\n" for row in rows
    )


@pytest.mark.parametrize(
    ("array", "problem"),
    [
        (np.array([5, -100]), "byte 136: the id -100"),
        (np.array([5 + (1 << 32)]), "4294967301"),
        (np.zeros(3), "float64"),
    ],
)
def test_arrays_that_are_not_ids(trained, tmp_path, array, problem):
    np.save(tmp_path / "a.npy", array)
    assert problem in call("decode", tmp_path / "a.npy", "-t", trained, status=1).err


def test_fairseqs_index_and_a_damaged_one(letters, tmp_path):
    (tmp_path / "a.bin").write_bytes(struct.pack("<3H", 1, 2, 3))
    index = b"MMIDIDX\0\0" + struct.pack("<QBQ2i2q", 1, 8, 2, 1, 2, 0, 2)
    (tmp_path / "a.idx").write_bytes(index)
    assert call("decode", tmp_path / "a.bin", "-t", letters).out == "t1\nt2 t3\n"
    (tmp_path / "a.idx").write_bytes(index[:-3])
    assert "a.idx: its size" in call("decode", tmp_path / "a.bin", "-t", letters, status=1).err


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        (["--shard-tokens", 5], "-o FILE"),
        (["--format", "megatron"], "-o PREFIX"),
        (["--shard-tokens", 0, "-o", "x"], "whole number"),
        (["--val-fraction", 1, "-o", "x"], "a share"),
        (["--count", "--resume"], "--count does not go with --resume"),
    ],
)
def test_usage(trained, flags, remedy):
    assert remedy in call("encode", PROSE, "-t", trained, *flags, status=2).err
