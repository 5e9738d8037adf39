"""encode and decode, as a user runs them."""

import json
import random
import struct

import pytest
from support import CODE, CORPORA, PROSE, hf, hub_file, id_rows, lines_of, refusal, run, shared, write_json

import tokcli

BERT = "google-bert/bert-base-uncased"
RECORDS = CORPORA / "documents.jsonl"


def records(text):
    return [json.loads(line) for line in text.split("\n")[:-1]]


def test_the_main_job(tmp_path, backend):
    trained = run("train", PROSE, CODE, "--vocab-size", 500, cwd=tmp_path)
    assert "Trained 500 tokens" in trained.err
    assert "bytes per token" in trained.err
    assert "wrote tokenizer.json" in trained.err
    encoded = run("encode", stdin="Hello, wörld 猫\n", cwd=tmp_path)
    decoded = run("decode", stdin=encoded.stdout, cwd=tmp_path)
    assert (decoded.out, encoded.err, decoded.err) == ("Hello, wörld 猫\n", "", "")


def test_one_line_out_for_each_line_in(trained):
    lines = ["a\u2028b", "", "c\rd", "e\x0cf\x85", " ", "last"]
    result = run("encode", "-t", trained, stdin="\n".join(lines))
    assert id_rows(result.out) == tokcli.load(trained).encode_batch(lines)
    assert run("decode", "-t", trained, stdin=result.stdout).out == "\n".join(lines) + "\n"
    assert run("encode", "-t", trained).out == ""


@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8-sig", "\n"), ("utf-8", "\r\n"), ("utf-8", "\r"), ("utf-16", "\r\n"), ("utf-32", "\n")],
)
@pytest.mark.parametrize("clean", [PROSE, RECORDS])
def test_a_file_in_another_spelling(clean, encoding, newline, trained, tmp_path):
    path = tmp_path / f"où ça{clean.suffix.upper()}"
    path.write_text(clean.read_text(encoding="utf-8").rstrip("\n"), encoding=encoding, newline=newline)
    assert run("encode", "-t", trained, path, env={"LC_ALL": "C"}).out == run("encode", "-t", trained, clean).out


@pytest.mark.parametrize("format", ["ids", "tokens", "jsonl", "bin"])
@pytest.mark.quick_cases(1)
def test_any_file_survives(format, trained):
    text = ("\ufeff" + PROSE.read_text(encoding="utf-8").replace("\n", "\r\n") + "<s> \0\r").encode()
    shared_options = ["-t", trained, "--unit", "file"]
    for data, options in [
        (text, []),
        (b"", []),
        (b"\xff\xfe" + random.Random(0).randbytes(1_200_000), ["--input-format", "raw", "--errors", "bytes"]),
    ]:
        ids = run("encode", *shared_options, "--format", format, *options, "--no-add-special", stdin=data).stdout
        assert run("decode", *shared_options, "--input-format", format, stdin=ids).stdout == data


def test_raw_bytes_through_byte_fallback():
    options = ["-t", shared("mistral"), "--unit", "file"]
    result = run("encode", *options, "--errors", "bytes", "--no-add-special", stdin=b"caf\xe9 \xff")
    assert "passed through 2 bad bytes" in result.err
    assert run("decode", *options, stdin=result.stdout).stdout == b"caf\xe9 \xff"
    assert "every byte" in refusal("encode", "-t", hub_file(BERT), "--errors", "bytes", status=2)


def test_binary_output(gpt2, tmp_path):
    ids = [*hf(gpt2).encode(PROSE.read_bytes().decode()).ids, 50256]
    summary = run("encode", PROSE, "-t", gpt2, "-o", tmp_path / "a.bin").err
    assert (tmp_path / "a.bin").read_bytes() == struct.pack(f"<{len(ids)}H", *ids)
    assert f"{len(ids):,} tokens" in summary
    assert "a.bin (uint16)" in summary
    assert run("encode", PROSE, "-t", gpt2, "--format", "bin", "--dtype", "uint32", "-q").stdout == struct.pack(
        f"<{len(ids)}I", *ids
    )
    assert run("decode", tmp_path / "a.bin", "-t", gpt2).stdout == PROSE.read_bytes() + b"<|endoftext|>"
    assert run("encode", PROSE, "-t", gpt2, "--count").out == f"{len(ids) - 1}\n"


def test_ids_never_wrap(tmp_path):
    options = ["-t", shared("qwen2.5"), "--text", "猫", "-o", tmp_path / "a.bin"]
    assert "uint32" in refusal("encode", *options, "--dtype", "uint16", status=2)
    assert not list(tmp_path.iterdir())
    run("encode", *options)
    assert struct.unpack("<I", (tmp_path / "a.bin").read_bytes())[0] > 65535


def test_json_lines(gpt2):
    rows = [json.loads(line) for line in lines_of(RECORDS)]
    tokenizer = tokcli.load(gpt2)
    expected = tokenizer.encode_batch(row["text"] for row in rows)
    assert [] in expected
    assert id_rows(run("encode", RECORDS, "-t", gpt2).out) == expected
    titles = run("encode", "-t", gpt2, "--input-format", "jsonl", "--field", "meta.title", stdin=RECORDS.read_bytes())
    assert id_rows(titles.out) == tokenizer.encode_batch(row["meta"]["title"] for row in rows)
    assert "--input-format jsonl" in refusal("encode", "-t", gpt2, "--field", "text", status=2)
    assert "['id', 'meta', 'text']" in refusal("encode", RECORDS, "-t", gpt2, "--field", "body")


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        (b"{oops", "not valid JSON"),
        (b'{"text": null}', "not text"),
        (b'{"text": "a\\ud83d b"}', "surrogate"),
        (b'{"text": "\xe9"}', "0xE9"),
    ],
)
def test_bad_records(record, problem, gpt2):
    options = ["encode", "-t", gpt2, "--input-format", "jsonl"]
    data = b'{"text": "a", "score": NaN}\n\n' + record + b'\n{"text": "b"}\n'
    message = refusal(*options, stdin=data)
    assert "<stdin>: line 3" in message
    assert problem in message
    assert "--errors" in message
    skipped = run(*options, "--errors", "skip", stdin=data)
    assert (skipped.out, skipped.err) == (
        "64\n65\n",
        "tokcli: warning: skipped 1 bad record, first at <stdin>: line 3\n",
    )


def test_a_lone_surrogate_can_be_replaced(gpt2):
    result = run("encode", "-t", gpt2, "--input-format", "jsonl", "--errors", "replace", stdin='{"text": "a\\ud83d b"}')
    assert id_rows(result.out) == [hf(gpt2).encode("a\ufffd b").ids]
    assert "replaced 1 lone surrogate" in result.err


def test_bad_bytes(gpt2, tmp_path):
    path = tmp_path / "latin.txt"
    path.write_bytes(b"ok\ncaf\xe9\n")
    message = refusal("encode", path, "-t", gpt2, "-o", tmp_path / "out.txt")
    assert all(part in message for part in ("latin.txt: line 2, byte 6", "--encoding", "--errors"))
    assert list(tmp_path.iterdir()) == [path]
    for options, lines, warning in [
        (["--encoding", "cp1252"], ["ok", "café"], ""),
        (["--errors", "replace"], ["ok", "caf\ufffd"], f"replaced 1 bad byte, first at {path}: line 2"),
        (["--errors", "skip"], ["ok"], f"skipped 1 bad line, first at {path}: line 2"),
        (
            ["--encoding", "ascii", "--errors", "replace"],
            ["ok", "caf\ufffd"],
            f"replaced 1 bad byte, first at {path}: line 2",
        ),
    ]:
        result = run("encode", path, "-t", gpt2, "-q", *options)
        assert id_rows(result.out) == tokcli.load(gpt2).encode_batch(lines)
        assert result.err.removeprefix("tokcli: warning: ").strip() == warning
    assert "line 2, byte 6: 0xE9 is not valid ascii" in refusal("encode", path, "-t", gpt2, "--encoding", "ascii")


def test_the_place_of_a_bad_byte_far_into_a_file(trained):
    data = b"line\n" * 500_000 + b"\xff"
    for unit in ("line", "file"):
        assert "line 500001, byte 2500000" in refusal("encode", "-t", trained, "--count", "--unit", unit, stdin=data)


def test_bos_and_eos_are_ensured_once(gpt2):
    def ids(tokenizer, text, *options):
        return id_rows(run("encode", "-t", tokenizer, "--text", text, *options).out)[0]

    assert ids(gpt2, "a", "--bos", "--eos") == ids(gpt2, "a<|endoftext|>", "--bos", "--eos") == [50256, 64, 50256]
    assert ids(gpt2, "", "--bos", "--eos") == [50256, 50256]
    assert ids(shared("mistral"), "a", "--bos", "--eos") == [1, 264, 2]
    assert ids(shared("mistral"), "a", "--no-add-special") == [264]
    assert ids(shared("qwen2.5"), "a", "--eos", "--eos-token", "<|endoftext|>") == [64, 151643]
    assert "--bos-token" in refusal("encode", "-t", shared("qwen2.5"), "--bos", status=2)


def test_special_tokens_in_a_corpus_are_counted(trained):
    assert "2 special tokens; --literal-special" in run("encode", "-t", trained, stdin="<s>struck</s>").err
    assert run("encode", "-t", trained, "--literal-special", stdin="<s>struck</s>").err == ""


def test_max_length_and_pad(gpt2):
    result = run("encode", "-t", hub_file(BERT), "--max-length", 4, "--pad", stdin="a b c d\na\n")
    assert id_rows(result.out) == [[101, 1037, 1038, 102], [101, 1037, 102, 0]]
    assert "cut off 2 tokens" in result.err
    assert "--pad-token" in refusal("encode", "-t", gpt2, "--max-length", 4, "--pad", status=2)
    assert "--max-length" in refusal("encode", "-t", gpt2, "--max-length", 10**23, status=2)
    assert "no room" in refusal("encode", "-t", hub_file(BERT), "--max-length", 1, status=2)


def test_offsets():
    path = hub_file("FacebookAI/roberta-base")
    expected = [
        {"input_ids": encoding.ids, "tokens": encoding.tokens, "offsets": list(map(list, encoding.offsets))}
        | {"word_ids": encoding.word_ids}
        for encoding in hf(path).encode_batch(lines_of(PROSE))
    ]
    assert records(run("encode", PROSE, "-t", path, "--offsets").out) == expected
    options = ["encode", PROSE, "-t", path, "--format", "jsonl", "--max-length", 30, "--pad", "--dropout", 0.1]
    with_offsets = records(run(*options, "--offsets").out)
    for name in ("input_ids", "attention_mask"):
        assert [row[name] for row in with_offsets] == [row[name] for row in records(run(*options).out)]


def test_tokens_are_escaped(tmp_path):
    vocab = {"a": 0, " ": 1, "\t": 2, "\\": 3, "\x1b": 4, "\u2028": 5}
    path = write_json(tmp_path / "t.json", {"model": {"vocab": vocab, "merges": []}, "decoder": {"type": "Fuse"}})
    tokens = run("encode", "-t", path, "--format", "tokens", "--text", "".join(vocab)).out
    assert tokens == "a \\x20 \\t \\\\ \\x1b \\u2028\n"
    assert run("decode", "-t", path, "--input-format", "tokens", stdin=tokens).out == "".join(vocab) + "\n"
    assert "1 character dropped" in run("encode", "-t", path, "-q", "--text", "aXa").err


def test_decode_reads_lists_and_can_skip_special_tokens(gpt2):
    assert run("decode", "-t", gpt2, stdin="[15496, 995]\r\n\r\n64,50256").out == "Hello world\n\na<|endoftext|>\n"
    assert run("decode", "-t", gpt2, "--skip-special", "--text", "64 50256").out == "a\n"
    assert run("decode", "-t", gpt2, stdin="15496 995\r\n".encode("utf-16")).out == "Hello world\n"


def test_decode_names_what_it_cannot_read(gpt2, backend):
    many = "64 " * 5000 + "\n"
    assert "line 2: the id 999999" in refusal("decode", "-t", gpt2, stdin=many + "15496 999999 995\n")
    assert "line 2: '-100' is not an id" in refusal("decode", "-t", gpt2, stdin="1\n2 -100\n")
    assert "line 1: '99999999999' is not an id" in refusal("decode", "-t", gpt2, stdin="99999999999")
    assert "byte 2: the id 65535" in refusal("decode", "-t", gpt2, "--input-format", "bin", stdin=b"\0\0\xff\xff")
    assert "3 bytes" in refusal("decode", "-t", gpt2, "--input-format", "bin", stdin=b"\0\0\0")


def test_files_that_cannot_be_read_or_written(trained, tmp_path):
    assert "gone.txt: no such file" in refusal("encode", PROSE, tmp_path / "gone.txt", "-t", trained)
    assert "does not exist" in refusal("encode", PROSE, "-t", trained, "-o", tmp_path / "gone/out.txt")
    assert "No space left" in refusal("encode", PROSE, "-t", trained, "-o", "/dev/full")
    (tmp_path / "a.txt").write_text("a")
    assert "an input too" in refusal("encode", tmp_path / "a.txt", "-t", trained, "-o", tmp_path / "a.txt", status=2)
    assert "\\x1b[31m" in refusal("encode", "\x1b[31m", "-t", trained)
