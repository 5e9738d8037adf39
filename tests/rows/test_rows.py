"""What becomes of a document: its columns, its length, its chunks, and the rows that it is packed into."""

import csv
import json
import random
import re
from collections import Counter
from itertools import accumulate, pairwise

import pyarrow.parquet
import pytest
from support import PROSE, call, hf, hub_file, jsonl_records, read_json, write_jsonl

import tokcli

BERT = "google-bert/bert-base-uncased"
pytestmark = pytest.mark.filterwarnings("ignore::tokcli.TokcliWarning")


@pytest.fixture(scope="module")
def records():
    rng, words = random.Random(1), re.findall(r"\b[a-z]{1,6}\b", PROSE.read_text())
    texts = [" ".join(rng.choices(words, k=rng.choice([1, 3, 8, 20, 70]))) for _ in range(300)]
    return [
        {"id": number, "text": text, "meta": {"tag": f"2024-01-{number % 9 + 1:02}"}}
        for number, text in enumerate(texts)
    ]


@pytest.fixture
def corpus(records, tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", records)


@pytest.fixture
def chats(records, tmp_path):
    turns = [
        [{"role": "user", "content": one["text"][:30]}, {"role": "assistant", "content": one["text"]}]
        for one in records
    ]
    return write_jsonl(tmp_path / "chats.jsonl", [{"id": number, "messages": one} for number, one in enumerate(turns)])


def rows(*arguments):
    return jsonl_records(call("encode", *arguments, "--format", "jsonl").out)


def unpacked(packed):
    for row in packed:
        for at, (start, end) in enumerate(pairwise(accumulate(row["seq_lengths"], initial=0))):
            yield {name: row[name][start:end] for name in ("input_ids", "labels") if name in row} | {
                "id": row["id"][at]
            }


def test_masks_and_word_ids_as_in_tokenizers(corpus, records):
    oracle = hf(hub_file(BERT))
    oracle.enable_truncation(24)
    oracle.enable_padding(length=24)
    expected = oracle.encode_batch([one["text"] for one in records])
    flags = corpus, "-t", hub_file(BERT), "--max-length", 24, "--pad"
    assert rows(*flags) == [
        {"input_ids": one.ids, "attention_mask": one.attention_mask, "labels": [id_ or -100 for id_ in one.ids]}
        for one in expected
    ]
    found = [(one["tokens"], list(map(tuple, one["offsets"])), one["word_ids"]) for one in rows(*flags, "--offsets")]
    assert found == [(one.tokens, one.offsets, one.word_ids) for one in expected]


def test_a_long_document_is_padded_and_counted_like_a_short_one(trained, monkeypatch):
    command = (
        "encode",
        PROSE,
        "--unit",
        "file",
        "-t",
        trained,
        "--eos",
        "--pad",
        "--format",
        "jsonl",
        "-q",
        "--max-length",
    )
    whole = [call(*command, limit) for limit in (50, 10**5)]
    monkeypatch.setenv("TOKCLI_BLOCK_SIZE", "500")
    assert [call(*command, limit) for limit in (50, 10**5)] == whole
    assert ("shortens 1 row," in whole[0].err, "attention_mask" in whole[1].out) == (True, True)


def test_overflow_and_min_length(trained, corpus, tmp_path):
    whole = rows(corpus, "-t", trained, "--eos", "--keep", "id")
    long = [one for one in whole if len(one["input_ids"]) > 40]

    def run(**options):
        summary = tokcli.encode_files(corpus, trained, output=tmp_path / "o.jsonl", eos=True, keep="id", **options)
        found = jsonl_records((tmp_path / "o.jsonl").read_text())
        assert (summary.rows, summary.tokens) == (len(found), sum(len(one["input_ids"]) for one in found))
        return found, summary

    found, summary = run(max_length=40)
    assert (summary.cut_rows, len(found)) == (len(long), len(whole))
    assert f"line {long[0]['id'] + 1}; that shortens {len(long)} rows" in summary.warnings[0]
    found, summary = run(max_length=40, overflow="drop")
    assert (found, summary.dropped_documents) == ([one for one in whole if one not in long], len(long))
    found, summary = run(max_length=40, overflow="split")
    assert (summary.documents, summary.warnings, max(len(one["input_ids"]) for one in found)) == (len(whole), [], 40)
    assert [id_ for one in found for id_ in one["input_ids"]] == [id_ for one in whole for id_ in one["input_ids"]]
    found, summary = run(min_length=10)
    assert found == [one for one in whole if len(one["input_ids"]) > 10]
    assert f"left out {len(whole) - len(found)} documents" in summary.notes[0] and not summary.warnings


def test_each_piece_has_the_tokenizers_template(corpus):
    pieces = rows(corpus, "-t", hub_file(BERT), "--max-length", 16, "--overflow", "split")
    assert {(one["input_ids"][0], one["input_ids"][-1]) for one in pieces} == {(101, 102)}
    own = [
        [id_ for one in found for id_ in one["input_ids"][1:-1]]
        for found in (pieces, rows(corpus, "-t", hub_file(BERT)))
    ]
    assert own[0] == own[1]


def test_keep_and_template_from_every_container(trained, records, corpus, tmp_path):
    ours = tokcli.load(trained)
    expected = [
        {"input_ids": ours.encode(f"{one['id']}\n{one['text']}"), "meta.tag": one["meta"]["tag"]} for one in records
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    (tmp_path / "a.json").write_text(json.dumps(records, indent=1))
    with open(tmp_path / "a.csv", "w", newline="") as stream:
        csv.writer(stream).writerows(
            [("id", "text", "meta.tag"), *((one["id"], one["text"], one["meta"]["tag"]) for one in records)]
        )
    trained_on = set()
    for name in ("a.jsonl", "a.parquet", "a.json", "a.csv"):
        flags = tmp_path / name, "--template", r"{id}\n{text}"
        assert rows(*flags, "-t", trained, "--keep", "meta.tag") == expected, name
        trained_on.add(call("train", *flags, "--vocab-size", 300, "-o", "-").stdout)
    assert len(trained_on) == 1


def test_kept_fields_have_their_types_in_parquet(trained, records, corpus, tmp_path):
    call(
        "encode",
        corpus,
        "-t",
        trained,
        "--keep",
        "id",
        "--keep",
        "meta",
        "--keep",
        "text",
        "-o",
        tmp_path / "o.parquet",
    )
    assert pyarrow.parquet.read_table(tmp_path / "o.parquet").drop_columns("input_ids").to_pylist() == records
    mixed = write_jsonl(tmp_path / "b.jsonl", [{"text": "a", "id": 1}, {"text": "b", "id": "x"}, {"text": "c"}])
    assert (
        "'id' does not have one type"
        in call("encode", mixed, "-t", trained, "--keep", "id", "-o", tmp_path / "p.parquet", status=1).err
    )
    result = call("encode", mixed, "-t", trained, "--keep", "id")
    assert [one["id"] for one in jsonl_records(result.out)] == [1, "x", None]
    assert "no field 'id' to keep in 1 record" in result.err
    assert "two columns 'text'" in call("encode", corpus, "-t", trained, "--chunk", 9, "--keep", "text", status=2).err


def test_pairs_keep_their_fields_when_some_are_left_out(trained, records, corpus):
    ours, flags = (
        tokcli.load(trained),
        (corpus, "-t", trained, "--field", "meta.tag", "--target-field", "text", "--keep", "id"),
    )
    found = rows(*flags, "--max-length", 30)
    expected = [(one["id"], ours.encode(one["text"], eos=True)) for one in records if ours.count(one["text"]) < 30]
    assert [(one["id"], one["labels"]) for one in found] == expected
    cut = rows(*flags, "--max-length", 30, "--overflow", "cut")
    assert [one["labels"] for one in cut] == [ours.encode(one["text"], max_length=30, eos=True) for one in records]


def test_chunks_are_those_of_the_tokenizer(records, corpus, tmp_path):
    ours = tokcli.load(hub_file(BERT))
    expected = [
        {"input_ids": ours.encode(chunk.text), **chunk._asdict(), "source": corpus.name, "id": one["id"]}
        for one in records
        for chunk in ours.chunks(one["text"], 32, overlap=4)
    ]
    said = call(
        "encode",
        corpus,
        "-t",
        hub_file(BERT),
        "--chunk",
        32,
        "--overlap",
        4,
        "--keep",
        "id",
        "-o",
        tmp_path / "o.parquet",
    ).err
    assert pyarrow.parquet.read_table(tmp_path / "o.parquet").to_pylist() == expected
    assert "300 documents" in said
    assert f"{len(expected)} chunks" in said
    whole_file = jsonl_records(call("encode", PROSE, "-t", hub_file(BERT), "--chunk", 100).out)
    assert "".join(one["text"] for one in whole_file) == PROSE.read_text()


@pytest.mark.parametrize("is_chat", [False, True])
def test_packed_rows_unpack_to_the_unpacked_ones(model, corpus, chats, is_chat, monkeypatch):
    flags = (chats, "--chat") if is_chat else (corpus,)
    flags += "-t", model("smollm2")[2], "--keep", "id"
    packed, plain = rows(*flags, "--pack", 256), rows(*flags, *["--eos"] * (not is_chat))
    assert sorted(unpacked(packed), key=lambda one: one["id"]) == plain
    assert max(len(one["input_ids"]) for one in packed) <= 256
    assert len(packed) <= 1.08 * sum(len(one["input_ids"]) for one in plain) / 256 + 1
    monkeypatch.setenv("TOKCLI_BLOCK_SIZE", "900")
    assert rows(*flags, "--pack", 256, "-j", 3) == packed
    result = call("encode", *flags, "--pack", 64, "--strict")
    assert ("documents over the limit" if is_chat else "long documents over several rows") in result.err
    if is_chat:
        plain = [one for one in plain if len(one["input_ids"]) <= 64]
        assert "raise --pack" in call("encode", *flags, "--pack", 36, status=1).err
    assert Counter(id_ for one in jsonl_records(result.out) for id_ in one["input_ids"]) == Counter(
        id_ for one in plain for id_ in one["input_ids"]
    )


@pytest.mark.parametrize(
    "options", [{"chunk": 16}, {"max_length": 16, "overflow": "split"}, {"pack": 16}, {"min_length": 9}], ids=str
)
def test_a_document_is_held_out_whole_and_a_run_resumes(trained, corpus, tmp_path, options, monkeypatch):
    monkeypatch.setenv("TOKCLI_BLOCK_SIZE", "2000")
    options = options | {"keep": "id", "val_fraction": 0.1, "shard_tokens": 4000, "format": "jsonl", "resume": True}
    summary = tokcli.encode_files(corpus, trained, output=f"{tmp_path}/d/", **options)
    ids = {}
    for split in ("train", "val"):
        kept = [one["id"] for path in tmp_path.glob(f"d/{split}*") for one in jsonl_records(path.read_text())]
        ids[split] = {id_ for value in kept for id_ in (value if "pack" in options else [value])}
    assert (ids["train"] & ids["val"], len(ids["train"] | ids["val"])) == (set(), summary.documents)
    assert abs(len(ids["val"]) - summary.documents / 10) <= 1
    again = tokcli.encode_files(corpus, trained, output=f"{tmp_path}/d/", **options)
    assert (again.is_up_to_date, again.documents, again.rows) == (True, summary.documents, summary.rows)
    files = {path: path.read_bytes() for path in tmp_path.glob("d/*")}
    (tmp_path / "d/train_000001.jsonl").unlink()
    tokcli.encode_files(corpus, trained, output=f"{tmp_path}/d/", **options)
    assert {path: path.read_bytes() for path in tmp_path.glob("d/*")} == files
    call("convert", tmp_path / "d", tmp_path / "joined.parquet")
    assert read_json(tmp_path / "joined.parquet.manifest.json")["tokens"] == summary.tokens
    assert "id" in pyarrow.parquet.read_schema(tmp_path / "joined_train.parquet").names


def test_a_source_tree_is_counted_like_wc(trained, tmp_path, monkeypatch):
    files = {
        "src/a/i.js": "let a = 1;\n",
        "src/b/i.js": "",
        "src/package.json": '{"name": "x"}\n',
        "src/out/x.js": "built",
        "src/.gitignore": "out/\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    counts = {name: tokcli.load(trained).count(text) for name, text in files.items() if ".git" not in name}

    def counted(*flags):
        lines = call("encode", "src", "-t", trained, "--count", "--per-file", *flags).out.splitlines()
        return {name: int(count) for count, name in map(str.split, lines)}

    assert counted() == counts | {"total": sum(counts.values())}
    del counts["src/out/x.js"]
    assert counted("--gitignore") == counts | {"total": sum(counts.values())}


@pytest.mark.parametrize(
    "flags",
    [
        "--overflow drop",
        "--overlap 3",
        "--per-file",
        "--pack 9 --max-length 10",
        "--pack 9 --target-field id",
        "--chunk 9 --offsets",
        "--keep id --format ids",
        "--chunk 9 --max-length 9",
        "--chunk 9 --overlap 9",
        "--allow-special all --literal-special",
        "--allow-special <x>",
        "--eos --max-length 1 --overflow split",
    ],
)
def test_flags_that_do_not_go_together(trained, corpus, flags):
    assert call("encode", corpus, "-t", trained, *flags.split(), status=2).err.count("\n") == 1


def test_packing_goes_with_padding_counting_and_binary_formats(corpus, trained, tmp_path):
    packed, flags, pad = (
        rows(corpus, "-t", trained, "--pack", 64),
        (corpus, "-t", trained, "--pack", 64),
        tokcli.load(trained).pad_id,
    )
    for row, padded in zip(packed, rows(*flags, "--pad"), strict=True):
        ids, gap = row["input_ids"], 64 - len(row["input_ids"])
        assert (padded["input_ids"], padded["seq_lengths"]) == (ids + [pad] * gap, row["seq_lengths"])
        assert (padded["attention_mask"], padded["labels"][64 - gap :]) == ([1] * len(ids) + [0] * gap, [-100] * gap)
    ids = [id_ for row in packed for id_ in row["input_ids"]]
    assert call("encode", *flags, "--count", "--seed", 1).out == f"{len(ids)}\n"
    call("encode", *flags, "-o", tmp_path / "a.bin")
    assert memoryview((tmp_path / "a.bin").read_bytes()).cast("H").tolist() == ids


def test_pairs_can_be_padded(corpus, trained):
    flags, pad = (corpus, "-t", trained, "--target-field", "text", "--max-length", 40), tokcli.load(trained).pad_id
    plain = rows(*flags)
    for row, padded in zip(plain, rows(*flags, "--pad"), strict=True):
        for column, filler in (("input_ids", pad), ("labels", -100)):
            assert padded[column] == row[column] + [filler] * (40 - len(row[column]))
    assert 0 < len(plain) < 300


def test_a_count_can_be_split(corpus, trained, tmp_path):
    counted = tokcli.encode_files(corpus, trained, count=True, val_fraction=0.1)
    written = tokcli.encode_files(corpus, trained, val_fraction=0.1, format="jsonl", output=f"{tmp_path}/split/")
    assert counted.splits == written.splits and counted.splits["val"]["documents"] == 30


def test_a_text_that_ends_in_eos_gets_no_second_one(trained):
    tokenizer = tokcli.load(trained)
    once = tokenizer.encode("hi</s>")
    assert tokenizer.encode("hi</s>", eos=True) == tokenizer.encode_detailed("hi</s>", eos=True).ids == once
    assert tokenizer.encode_batch(["hi</s>", ("a", "b</s>")], eos=True) == [once, tokenizer.encode("a", "b</s>")]


@pytest.mark.parametrize(("size", "flags"), [(5_000_000, ()), (200_000, ("--offsets",))])
def test_a_long_document_goes_to_parquet(size, flags, trained, tmp_path):
    (path := tmp_path / "a.txt").write_text(text := PROSE.read_text() * (size // PROSE.stat().st_size))
    call("encode", path, "-t", trained, "--unit", "file", *flags, "-o", tmp_path / "a.parquet", "--strict")
    [ids] = pyarrow.parquet.read_table(tmp_path / "a.parquet")["input_ids"]
    assert ids.values.to_numpy().tolist() == tokcli.load(trained).encode(text)


def test_very_long_packed_conversations_go_to_parquet(model, chats, tmp_path):
    chats.write_text(chats.read_text() * 8)
    flags = chats, "--chat", "-t", model("smollm2")[2], "--pack", 131072
    call("encode", *flags, "-o", tmp_path / "a.parquet")
    found = pyarrow.parquet.read_table(tmp_path / "a.parquet").to_pylist()
    assert found == rows(*flags) and len(found[0]["input_ids"]) > 130_000


def test_chunks_name_their_file(trained, tmp_path, monkeypatch):
    (tmp_path / "docs/more").mkdir(parents=True)
    for name in ("docs/a.md", "docs/more/b.md"):
        (tmp_path / name).write_text(f"The file {name}.")
    monkeypatch.chdir(tmp_path)
    for path in ("docs", tmp_path / "docs"):
        assert [row["source"] for row in rows(path, "-t", trained, "--chunk", 99)] == ["docs/a.md", "docs/more/b.md"]
    kept = write_jsonl(tmp_path / "a.jsonl", [{"text": "a", "source": "web"}])
    assert rows(kept, "-t", trained, "--chunk", 99, "--keep", "source")[0]["source"] == "web"
