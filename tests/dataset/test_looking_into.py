"""Origins, damage, inspect and the contamination scan, and the ways from one dataset to another."""

import gzip
import json
import random
import re
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from mixtures import documents, write_source
from support import PROSE, call, hub_file, jsonl_records, read_json, write_jsonl

import tokcli
from tokcli.analysis.contamination import Benchmark
from tokcli.core.limits import LIMITS

A, B = documents("a", 150), documents("b", 40, (2, 30, 400))


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch, trained):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOKCLI_BLOCK_SIZE", "900")
    monkeypatch.setenv("TOKCLI_TOKENIZER", str(trained))
    LIMITS.checked_chunk, LIMITS.sidecar_page, LIMITS.counted_block = 256, 16, 2000
    write_source(tmp_path / "a.jsonl", A)
    (tmp_path / "b.txt").write_text("".join(f"{text}\n\n" for text in B))


def encode(flags, output="out/", inputs="a.jsonl b.txt --unit paragraph"):
    return call("encode", *inputs.split(), *flags.split(), "-o", output)


def traced(*arguments):
    return jsonl_records(call("decode", *arguments, "--origin", "--skip-special").out)


def text_at(record):
    return (
        A[record["line"] - 1]
        if record["source"] == "a.jsonl"
        else Path("b.txt").read_text().split("\n")[record["line"] - 1]
    )


def contents(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir() if path.name != "manifest.json"}


@pytest.mark.parametrize(
    "flags",
    [
        "--format bin --shard-tokens 700",
        "--format llmc --shard-tokens 333 --shuffle --weight b.txt=2",
        "--format npy --no-add-special --shard-tokens 999",
        "--format bin --max-length 1500 --pad --shard-tokens 50k",
        "--format megatron --val-fraction 0.2 --shard-tokens 3000",
        "--format parquet --pack 1500 --shuffle",
        "--format jsonl --pack 1500 --pad --shard-tokens 4000",
    ],
)
@pytest.mark.quick_cases(3)
def test_each_document_leads_to_its_line(flags, monkeypatch):
    encode(flags)
    found = traced("out")
    assert [record["text"] for record in found] == list(map(text_at, found))
    assert len(found) == len(A + B) + len(B) * ("weight" in flags) - 38 * ("val" in flags)
    monkeypatch.delenv("TOKCLI_BLOCK_SIZE")
    encode(flags, "again/")
    assert contents("again") == contents("out")


@pytest.mark.parametrize("flags", ["--literal-special", "--allow-special all"])
@pytest.mark.parametrize("name", [None, "google-t5/t5-small"])
@pytest.mark.quick_cases(2)
def test_a_document_that_spells_the_separator_stays_one(name, flags, trained):
    write_source(Path("c.jsonl"), ["one </s> two", "three"] * 20)
    encode(f"-t {(tokenizer := hub_file(name) if name else trained)} --format bin {flags}", inputs="c.jsonl")
    assert [(one["line"], one["text"][-3:]) for one in traced("out", "-t", tokenizer)] == list(
        enumerate(["two", "ree"] * 20, 1)
    )


def test_origins_of_slices_compressed_files_tables_and_archives(tmp_path):
    for number in range(3):
        encode(f"--slice {number}/3", f"part{number}.bin")
    (tmp_path / "parts").mkdir()
    for path in [*tmp_path.glob("part?.*"), *tmp_path.glob(".origins-*")]:
        shutil.move(path, "parts")
    call("convert", "parts", "joined.npy.gz")
    for found in (traced("parts"), traced("joined.npy.gz")):
        assert [record["text"] for record in found] == list(map(text_at, found)) == A + B
    assert traced("parts/part1.bin")[0].keys() >= {"line", "after_byte"}
    (tmp_path / "c.csv").write_text("id,text\n" + "".join(f'{at},"two\nlines {at}"\n' for at in range(300)))
    (tmp_path / "d.jsonl.gz").write_bytes(gzip.compress((tmp_path / "a.jsonl").read_bytes()))
    with tarfile.open("e.tar", "w") as archive:
        archive.add("a.jsonl"), archive.add("a.jsonl", "z.jsonl")
    encode("--format bin --allow-lossy", inputs="c.csv d.jsonl.gz e.tar")
    lines = {"c.csv": range(2, 602, 2), "d.jsonl.gz": range(1, 151), "e.tar": range(1, 301)}
    assert [(one["source"], one["line"]) for one in traced("out")] == [
        (name, at) for name in lines for at in lines[name]
    ]


def test_a_stretch_of_tokens_and_the_documents_of_a_step(trained):
    encode("--format bin --shard-tokens 500 --shuffle")
    ids, tokenizer = (
        np.concatenate([np.fromfile(path, "<u2") for path in sorted(Path("out").glob("*.bin"))]),
        tokcli.load(trained),
    )
    assert call("decode", "out", "--tokens", "480:1.1k").out == tokenizer.decode(
        ids[480:1100], skip_special_tokens=False
    )
    assert traced("out", "--documents", "7:9") == traced("out")[7:9]
    assert "below the dataset's" in call("decode", "out", "--tokens", "1G:", status=2).err
    batches = tokcli.causal_batches(tokenizer, "out", batch_size=3, length=100, shuffle=True, rank=1, world_size=2)
    for step in range(len(batches) - 1):
        batch, origins = batches[step], batches.origins(step)
        rows = zip(batch["input_ids"], batch["document_ids"], strict=True)
        pieces = [(at, row[own == number]) for at, (row, own) in enumerate(rows) for number in range(1, own.max() + 1)]
        assert [at for at, _ in pieces] == [origin["row"] for origin in origins]
        assert all(
            tokenizer.decode(ids[ids != 2]).strip("\ufffd") in text_at(one)
            for (_, ids), one in zip(pieces, origins, strict=True)
        )


def test_origins_are_small(monkeypatch):
    vars(LIMITS).clear()
    monkeypatch.delenv("TOKCLI_BLOCK_SIZE")
    Path("short.txt").write_text("a few words\n" * 20_000)
    write_source(Path("long.jsonl"), documents("a", 3000, (50, 100)))
    for inputs, flags in (("short.txt --unit line", ""), ("long.jsonl", "--shuffle")):
        encode(f"--format bin {flags}", inputs=inputs)
        assert next(Path("out").glob(".origins-*")).stat().st_size < 0.02 * Path("out/train.bin").stat().st_size


@pytest.mark.parametrize("has_sidecar", [True, False])
def test_damage_is_found_before_it_is_served(has_sidecar, trained):
    encode("--format npy --shard-tokens 4000")
    for path in () if has_sidecar else Path("out").glob(".origins-*"):
        path.unlink()
    expected = [batch["input_ids"] for batch in tokcli.causal_batches(trained, "out", batch_size=1, length=100)]
    data = bytearray((shard := Path("out/train_000001.npy")).read_bytes())
    data[128 + 2 * 3050] ^= 1
    shard.write_bytes(data)
    batches = tokcli.causal_batches(trained, "out", batch_size=1, length=100, rank=0, world_size=2)
    with pytest.raises(tokcli.InputError, match=r"train_000001\.npy .*checksum"):
        batches[35]
    assert (batches[20 if has_sidecar else 10]["input_ids"] == expected[40 if has_sidecar else 20]).all()
    assert "train_000001.npy" in tokcli.inspect("out")["datasets"][0]["problems"][0]
    assert re.search(r"failed: whole.*train_000001\.npy", call("inspect", "out", "--check", "whole", status=1).err)
    assert "checksum" in call("convert", "out", "joined.bin", "--allow-lossy", status=1).err


def test_a_tokenizer_that_has_grown_reads_the_old_shards():
    trainer = tokcli.Trainer(vocab_size=400, reserve=2)
    trainer.add_file(PROSE)
    trainer.train().save("base.json")
    encode("-t base.json --format bin")
    call("convert", "base.json", "claimed.json", "--claim", "<tool>")
    call("train", "a.jsonl", "--extend", "claimed.json", "--add", 20, "-o", "grown.json")
    np.testing.assert_equal(
        *(tokcli.causal_batches(name, "out", batch_size=2, length=50)[3] for name in ("base.json", "grown.json"))
    )
    assert "another tokenizer" in call("decode", "out", status=1).err


def test_wider_ids_are_not_decoded_as_narrow_ones(trained):
    np.array(tokcli.load(trained).encode(A[0] + A[1]), "<u4").tofile("wide.bin")
    assert "--dtype uint32" in call("decode", "wide.bin", status=1).err
    assert call("decode", "wide.bin", "--dtype", "uint32").out == A[0] + A[1]


@pytest.mark.parametrize("format_", ["bin", "llmc", "megatron", "ds", "npy"])
@pytest.mark.quick_cases(2)
def test_inspect_tells_the_same_with_and_without_a_manifest(format_, trained):
    tokcli.encode_files(["a.jsonl"], trained, format=format_, val_fraction=0.1, shard_tokens=2000, output="out/")
    (trainer := tokcli.Trainer(vocab_size=700, min_frequency=1)).add_texts(A)
    lengths = np.array([len(ids) + 1 for ids in tokcli.load(trained).encode_batch(A)])
    (ours,) = tokcli.inspect(["out", trained, other := trainer.train()])["datasets"]
    held_out = {f"held_out_{name}": value for name, value in ours["splits"]["val"].items()}
    assert ours["sources"] == [{"name": "a.jsonl", "documents": 150, "tokens": lengths.sum(), **held_out}]
    assert [one["documents"] for one in ours["lengths"]] == [
        np.count_nonzero((one["from"] <= lengths) & (lengths <= one["to"])) for one in ours["lengths"]
    ]
    assert (ours["whole"], ours["splits"]) == (True, read_json(Path("out/manifest.json"))["splits"])
    assert re.search(r"Whole +yes", call("inspect", "out").out)
    Path("out/manifest.json").unlink()
    (foreign,) = tokcli.inspect(["out", trained, other])["datasets"]
    assert [one["fits"] for report in (ours, foreign) for one in report["tokenizers"]] == [True, False] * 2
    assert foreign["separator"] == ours["separator"] | {"is_guessed": True}
    for name in ("format", "dtype", "documents", "tokens", "splits", "lengths", "whole"):
        assert foreign[name] == ours[name], name


def test_convert_goes_round_all_formats(trained):
    encode("--format bin --val-fraction 0.1 --shard-tokens 5000", "0/")
    formats = ["megatron", "jsonl", "npy", "parquet", "ds", "ids", "llmc", "bin"]
    for number, format_ in enumerate(formats):
        call("convert", number, f"{number + 1}/", "--to", format_)
        assert traced(number + 1) == traced(0), format_
    assert [data for name, data in sorted(contents("8").items()) if "bin" in name] == [
        data for name, data in sorted(contents("0").items()) if "bin" in name
    ]
    Path("1/manifest.json").unlink()
    call("convert", "1", "foreign/", "--to", "npy")
    assert [one["text"] for one in traced("foreign")] == [one["text"] for one in traced(0)]
    assert "format of a tokenizer" in call("convert", trained, "a.bin", "--to", "llmc", status=2).err
    encode("--format jsonl", "bare/")
    assert "no separator" in call("convert", "bare", "bare.bin", status=1).err


@pytest.mark.parametrize(
    "flags", ["--format npy --shard-tokens 900", "--format megatron --overflow split --max-length 50"]
)
def test_from_gives_what_the_text_would(flags, trained):
    call("train", "a.jsonl", "--vocab-size", 350, "-o", "new.json")
    encode("--format bin --val-fraction 0.1 --shard-tokens 700", "old/")
    encode(f"-t new.json --val-fraction 0.1 {flags}")
    call("encode", "old", "--from", trained, "-t", "new.json", *flags.split(), "-o", "again/")
    assert contents("again") == contents("out")
    assert "--from" in call("encode", "old", "--from", "new.json", "-o", "wrong.bin", status=1).err


@pytest.mark.parametrize(
    "flags",
    [
        "--format llmc --shard-tokens 900 --val-fraction 0.1",
        "--format megatron",
        "--format parquet --shard-tokens 2000",
    ],
)
def test_append_gives_what_one_run_would(flags):
    encode(flags, "whole/")
    encode(flags, inputs="a.jsonl")
    first = min(Path("out").glob("train*")).stat()
    assert "now has 190 documents" in encode("--append", inputs="b.txt --unit paragraph").err
    assert contents("out") == contents("whole")
    assert read_json(Path("out/manifest.json"))["splits"] == read_json(Path("whole/manifest.json"))["splits"]
    assert (min(Path("out").glob("train*")).stat().st_ino == first.st_ino) == ("shard" in flags)
    assert "already" in call("encode", "a.jsonl", "--append", "-o", "out/", status=1).err
    assert "another around" in call("encode", PROSE, "--append", "--bos", "--eos", "-o", "out/", status=2).err


@pytest.mark.parametrize("flags", ["--format bin --shard-tokens 777", "--format llmc --pad --shard-tokens 2000"])
def test_packed_rows_in_a_flat_format_are_their_documents(flags, trained):
    encode(f"{flags} --pack 1500")
    encode("--format parquet --pack 1500", "rows/")
    assert len(found := traced("out")) == len(A + B) and found == traced("rows")
    call("convert", "out", "again.jsonl")
    batches = (tokcli.padded_batches(trained, path, batch_size=200)[0] for path in ("rows", "out", "again.jsonl"))
    assert len({batch["input_ids"].tobytes() for batch in batches}) == 1


@pytest.mark.parametrize("name", ["megatron", "ids"])
def test_a_packed_row_that_is_one_document_has_its_first_origin(name, trained):
    encode(f"--format {name} --pack 1500 --shard-tokens 4000")
    found = traced("out")
    assert all(record["text"].startswith(text_at(record)) for record in found)
    assert sum(len(record["text"]) for record in found) == sum(map(len, A + B))
    call("convert", "out", "flat.bin")
    assert traced("flat.bin") == found
    assert "several texts" in call("encode", "out", "--from", trained, "-o", "new.bin", status=2).err


def test_append_keeps_sources_apart_and_takes_no_text_twice():
    for month in ("june", "july"):
        Path(month).mkdir()
        write_source(Path(month, "web.jsonl"), documents(month, 5))
    encode("--format bin", inputs="june")
    with Path("june/web.jsonl").open("a") as file:
        file.write('{"text": "One more."}\n')
    assert "add only the rest" in call("encode", "june", "--append", "-o", "out/", status=1).err
    encode("--append", inputs="july")
    encode("--append --eos --literal-special --text Hello", inputs="")
    assert [record["source"] for record in traced("out")] == ["web.jsonl"] * 5 + ["july/web.jsonl"] * 5 + ["--text"]


def test_append_refuses_other_columns_and_a_damaged_shard():
    write_jsonl(Path("kept.jsonl"), [{"text": "One.", "id": 1}])
    encode("--format parquet --keep id", inputs="kept.jsonl")
    assert "--keep" in call("encode", "a.jsonl", "--append", "-o", "out/", status=2).err
    encode("--format bin", "ids/", "a.jsonl")
    Path("ids/train.bin").write_bytes(b"\7\0" + Path("ids/train.bin").read_bytes()[2:])
    assert "checksum" in call("encode", "kept.jsonl", "--append", "--allow-lossy", "-o", "ids/", status=1).err


def test_a_last_exclamation_mark_is_not_taken_for_the_separator():
    np.array([50256, 464, 0, 1110, 13, 50256, 15496, 0], np.uint16).tofile("other.bin")
    assert tokcli.convert("other.bin", "rows.jsonl").documents == 2
    assert [row["input_ids"][1] for row in jsonl_records(Path("rows.jsonl").read_text())] == [464, 15496]


def test_the_names_of_another_tools_splits():
    encode("--format bin --val-fraction 0.2")
    Path("other").mkdir()
    for split in ("train", "val"):
        shutil.copy(f"out/{split}.bin", f"other/test_run_{split}.bin")
    assert call("decode", "other").out == call("decode", "out").out
    call("convert", "other/test_run_val.bin", "alone.npy")
    assert call("decode", "alone.npy").out == call("decode", "out/val.bin").out


def test_shares_and_held_out_data_for_each_source(trained):
    write_source(Path("c.jsonl"), documents("c", 600))
    encode("--format bin --budget a.jsonl=70% --val-fraction 0.1", inputs="a.jsonl c.jsonl")
    a, c = read_json(Path("out/manifest.json"))["sources"]
    assert (a["share"], a["epochs"]) == (pytest.approx(0.7, abs=0.01), 1) and c["epochs"] < 1
    held_out = [record["source"] for record in traced("out/val.bin")]
    assert [held_out.count(one["name"]) for one in (a, c)] == [a["held_out_documents"], c["held_out_documents"]]
    for one in (a, c):
        batches = tokcli.causal_batches(trained, "out/val.bin", origin=one["name"], batch_size=2, length=50)
        assert sum(np.count_nonzero(batch["document_ids"]) for batch in batches) == one["held_out_tokens"]
        rows = tokcli.padded_batches(trained, "out/val.bin", origin=one["name"], batch_size=999)
        assert [origin["source"] for origin in rows.origins(0)] == [one["name"]] * one["held_out_documents"]
    encode("--format bin --budget a.jsonl=25% --budget c.jsonl=75% --max-tokens 8000", inputs="a.jsonl c.jsonl")
    assert [one["tokens"] for one in read_json(Path("out/manifest.json"))["sources"]] == pytest.approx(
        [2000, 6000], abs=100
    )
    assert (
        "lower --budget"
        in call(
            "encode", "a.jsonl", "c.jsonl", "--budget", "a.jsonl=90%", "--max-tokens", "20k", "-o", "x.bin", status=2
        ).err
    )


@pytest.mark.parametrize("length", [1, 2, 5, 13])
def test_the_scan_equals_a_plain_search(length):
    rng = random.Random(length)
    words = ["".join(rng.choices("ab", k=rng.choice([1, 1, 2, 9]))) for _ in range(3000)]
    records = [words[(at := rng.randrange(2900)) : at + rng.randrange(20)] for _ in range(150)]
    for record in filter(None, records[::2]):
        record[rng.randrange(len(record))] = "c"
    letters, benchmark = "".join(words), Benchmark([[" ".join(record)] for record in records], length)
    places, runs = benchmark.found_in(letters.encode(), np.ones(150, np.bool_))
    found = ([letters.find("".join(one[at : at + length])) for at in range(len(one) - length + 1)] for one in records)
    expected = {at: min(some) for at, all_ in enumerate(found) if (some := [place for place in all_ if place >= 0])}
    assert dict(zip(benchmark.records[runs].tolist(), places.tolist(), strict=True)) == expected != {}


def test_contamination():
    words = [f"wörd{number}" for number in range(2000)]
    planted = [
        "Unrelated.",
        "ÉTÉ,  don’t\nstop—the “Straße” is 12 km long; we walk it all day",
        " ".join(words),
        "猫が好きです。毎日一緒に遊んでいます。",
    ]
    write_source(Path("c.jsonl"), planted)
    encode("--format bin --shard-tokens 777 --shuffle", inputs="a.jsonl c.jsonl")
    records = [
        {"question": "So: été don't STOP the strasse is 12 km long, we", "choices": ["walk it all", 3]},
        {"question": "été don't stop the Straße is 12 km long we walk it but not all day"},
        {"question": "Too short."},
        {"question": "猫が好きです、毎日一緒に遊んで"},
        *({"question": "-".join(words[at : at + 13]).upper()} for at in range(0, 1980, 11)),
    ]
    write_jsonl(Path("bench.jsonl"), records)
    found = json.loads(call("inspect", "out", "--contamination", "bench.jsonl", "--json").out)["datasets"][0][
        "contamination"
    ]
    assert [(one["record"], one["line"]) for one in found["found"]] == [
        (1, 2),
        (4, 4),
        *((at, 3) for at in range(5, 185)),
    ]
    assert (found["too_short"], found["share"], found["found"][0]["source"]) == (1, 182 / 184, "c.jsonl")
    result = call(
        "inspect", "out", "--contamination", "bench.jsonl", "--ngram", 12, "--check", "contamination<1%", status=1
    )
    assert "183 of 184 records" in result.out and "failed: contamination<1%" in result.err
