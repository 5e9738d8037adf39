"""Slices hold each document once, and counts that were saved apart train what the whole text does."""

import base64
import gzip
import json
import random

import pytest
from hard_text import hard_strings
from support import CODE, PROSE, call, read_json, refusal, run, using_backend

import tokcli
from tokcli.core.limits import LIMITS
from tokcli.corpus.blocks import blocks_in
from tokcli.corpus.listing import open_sources
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.reader import Reader
from tokcli.corpus.slices import Slice, slice_of
from tokcli.engine.counter import CounterPlan, PythonTable, WordCounter
from tokcli.engine.pipeline.stages import Stages

UNITS = [{}, {"unit": "paragraph"}, {"unit": "file"}, {"input_format": "raw"}]
UNITS += [{"separator": separator} for separator in ("<eod>", "\n\n", "aa", "\n%\n")]


def texts_of(sources, options):
    return [text for block in blocks_in(Reader(options).places(sources)) for text in block.parse().documents.texts()]


def assert_covered(path, counts, **settings):
    """The number of documents in each slice, for the last count."""
    options = ReadOptions(block_size=500, **settings)
    sources = open_sources([str(path)], [], options)
    whole = texts_of(sources, options)
    for count in counts:
        found = [texts_of(slice_of(sources, options, Slice(number, count)), options) for number in range(count)]
        assert [text for texts in found for text in texts] == whole, count
    return list(map(len, found))


@pytest.mark.parametrize("settings", UNITS, ids=str)
def test_slices_of_large_text_files(settings, tmp_path):
    LIMITS.search_window = 50
    rng = random.Random(1)
    parts = ["word ", "é猫", "a", "aa", "\n", "\n", "\r\n", " \n", "<eod>", "%", "\ufeff", "BZh91AY&SY", "x" * 200]
    for number, encoding in enumerate(["utf-8", "utf-8-sig", "utf-8"]):
        (tmp_path / f"{number}.txt").write_bytes(("w" + "".join(rng.choices(parts, k=500))).encode(encoding))
    assert_covered(tmp_path, [1, 2, 3, 7, 64, 997], **settings)


def test_a_slice_for_every_byte(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"\xef\xbb\xbfa\r\n\r\n\r\n\nb\n \n\nc%\n%\n%\n\n\naaaaa\n\n")
    for settings in UNITS:
        assert_covered(tmp_path, [1000], **settings)


def test_large_files_are_divided_evenly_and_the_rest_stay_whole(tmp_path):
    lines = [json.dumps({"text": text}) for text in hard_strings(2000)]
    random.Random(1).shuffle(lines)  # the first are longer
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    sizes = assert_covered(tmp_path, [3, 8])
    assert max(sizes) < 1.3 * min(sizes)
    (tmp_path / "b.json").write_text("[\n" + ",\n".join(lines[:300]) + "\n]")
    (tmp_path / "c.jsonl.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    (tmp_path / "d.csv").write_text("text\n" + '"two\nlines"\n' * 500)
    (tmp_path / "e.txt").write_text("wide\n" * 2000, encoding="utf-16")
    (tmp_path / "f.txt").write_bytes(b"old\r" * 20_000 + b"mac\n" * 500)
    assert_covered(tmp_path, [2, 5, 100])


@pytest.mark.parametrize("unit", ["line", "file"])
@pytest.mark.quick_cases(0)
def test_slices_of_thousands_of_tiny_files(unit, tmp_path):
    for number in range(2000):
        (tmp_path / f"{number:04}.txt").write_text(f"{number}\n" * (number % 3))
    sizes = assert_covered(tmp_path, [2999, 7], unit=unit)
    assert max(sizes) < 1.1 * min(sizes)


def test_encoded_slices_make_up_the_whole(trained, tmp_path):
    common = ["encode", PROSE, CODE, "-t", trained]
    assert b"".join(call(*common, "--slice", f"{i}/9").stdout for i in range(9)) == call(*common).stdout
    call(*common, "--slice", "1/3", "--unit", "line", "--eos", "-o", tmp_path / "a.bin")
    manifest = read_json(tmp_path / "a.bin.manifest.json")
    assert manifest["settings"]["slice"] == "1/3"
    assert PROSE.read_bytes()[manifest["inputs"][0]["start"] - 1] == ord("\n")
    pairs = ["encode", PROSE, CODE, "--target", PROSE, "--target", CODE, "-t", trained]
    assert b"".join(call(*pairs, "--slice", f"{i}/4").stdout for i in range(4)) == call(*pairs).stdout


def test_an_error_in_a_slice_names_the_line_of_the_file(trained, tmp_path):
    (tmp_path / "a.txt").write_bytes(b"fine\n" * 900 + b"\xff\n")
    for output in ([], ["--unit", "line", "-o", tmp_path / "a.bin"]):
        error = call("encode", tmp_path / "a.txt", "-t", trained, "--slice", "1/2", *output, status=1).err
        assert "line 901, byte 4500" in error


RECIPES = [
    [],
    ["--preset", "llama"],
    ["--preset", "bert", "--special", "[X]"],
    ["--model", "unigram"],
    ["--weight", f"{CODE}=2.5", "--lowercase"],
]


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
@pytest.mark.quick_cases(3)
def test_saved_counts_train_the_same_file(recipe, backend, tmp_path):
    (tmp_path / "counts").mkdir()
    for number in range(4):
        call("train", PROSE, CODE, *recipe, "--slice", f"{number}/4", "--save-counts", tmp_path / f"counts/{number}")
    for size in (700, 720):
        expected = call("train", PROSE, CODE, *recipe, "--vocab-size", size, "-o", "-").stdout
        assert call("train", tmp_path / "counts", "--vocab-size", size, "-o", "-").stdout == expected


def test_counts_mix_with_text_and_with_weights(trained, tmp_path):
    call("train", CODE, "--weight", f"{CODE}=0.5", "--save-counts", tmp_path / "a")
    call("train", tmp_path / "a", "--save-counts", tmp_path / "b")
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    (tmp_path / "b.gz").write_bytes(gzip.compress((tmp_path / "b").read_bytes()))
    size = ["--vocab-size", 500, "-o", "-"]
    expected = call("train", PROSE, CODE, "--weight", f"{CODE}=1.5", *size).stdout
    assert call("train", PROSE, tmp_path / "b.gz", "--weight", f"{tmp_path / 'b.gz'}=3", *size).stdout == expected
    trainer = tokcli.Trainer(vocab_size=500)
    trainer.add_file(tmp_path / "a", weight=3)
    trainer.add_file(PROSE)
    assert [list(merge) for merge in trainer.train().merges] == json.loads(expected)["model"]["merges"]
    for adapting in (
        ["--extend", trained, "--add", 9, "--min-frequency", 1],
        ["--prune", trained, "--vocab-size", 400],
    ):
        call("train", PROSE, *adapting[:2], "--save-counts", tmp_path / "c")
        for name, source in (("x.json", PROSE), ("y.json", tmp_path / "c")):
            call("train", source, *adapting, "-o", tmp_path / name)
        assert (tmp_path / "x.json").read_bytes() == (tmp_path / "y.json").read_bytes()


def test_counts_are_the_same_bytes_everywhere(tmp_path):
    call("train", PROSE, "-j", 2, "--save-counts", tmp_path / "a")
    with using_backend("python"):
        assert call("train", PROSE, "--save-counts", "-").stdout == (tmp_path / "a").read_bytes()


@pytest.mark.parametrize("data", [b"\1", b"\0" * 13, b"\2\0\0\0\1\0\0\0\0\0\0\0a", b"\1\0\0\0\0\0\0\0\0\0\0\0a"])
def test_bad_packed_counts_are_refused(data):
    for table in (WordCounter(CounterPlan(Stages([], []))).table, PythonTable()):
        with pytest.raises(ValueError, match="not packed"):
            table.add_packed(data, 1)


def test_counts_that_do_not_belong_together(trained, tmp_path):
    a, b, out = tmp_path / "a", tmp_path / "b", ["--vocab-size", 300, "-o", tmp_path / "out.json"]
    call("train", PROSE, "--slice", "0/3", "--save-counts", a)
    call("train", PROSE, "--lowercase", "--save-counts", b)
    assert "different pipelines" in refusal("train", a, b, *out)
    assert "differs in its normalizer" in refusal("train", a, "--lowercase", *out)
    assert "differs in its special tokens" in refusal("train", a, "--special", "the", *out)
    assert "word counts, not text" in refusal("encode", a, "-t", trained, "--errors", "replace")
    assert "word counts, not text" in refusal("train", *out, stdin=a.read_bytes())
    assert "slice 0/3 more than once" in call("train", a, a, *out, status=1).err
    warnings = call("train", a, a, *out, "--allow-lossy").err
    assert "lack 2 slices, such as 1/3" in warnings
    assert "slice 0/3 more than once" in warnings
    whole = b.read_bytes()
    for data in (whole[:-1], whole[:40], whole[:-9] + b"\1" + whole[-8:], whole.replace(b'"scale":1', b'"scale":2')):
        b.write_bytes(data)
        assert "damaged" in call("train", b, *out, status=1).err
    b.write_bytes(whole.replace(b'"version":1', b'"version":2'))
    assert "upgrade tokcli" in call("train", b, *out, status=1).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", PROSE, "--slice", "3/3"], "from 0 to N-1"),
        (["train", PROSE, "--slice", "1"], "I/N"),
        (["train", PROSE, "--slice", "0/2", "--max-words", 9], "--max-words"),
        (["train", PROSE, "--ray", "auto", "--max-words", 9], "--max-words"),
        (["train", PROSE, "--ray", "auto", "--slice", "0/2"], "leave out --slice"),
        (["train", PROSE, "--save-counts", "a", "-o", "b"], "leave out -o"),
        (["train", PROSE, "--save-counts", PROSE], "is an input too"),
        (["train", "--slice", "0/2"], "<stdin> is not one"),
        (["encode", "--text", "a", "--slice", "0/2"], "--text is not one"),
        (["encode", PROSE, "--ray", "auto"], "add -o"),
    ],
)
def test_bad_usage(arguments, message, tmp_path):
    assert message in run(*arguments, status=2, cwd=tmp_path).err


STORED_TEXT = "It's a  Test, a test of 1234 tésts.\n" * 2
STORED_VERSION_1 = {
    "gpt2": (
        "H4sIAAAAAAACA2WQTU7DMBCFQwEh9QCs0WzYGERLJaQIsWCHxJJdVUUmmQQL17Y8dn9oewCOwjnYcQNuwyThJxFeWJrvPXvezGuwz7lWZ7mN"
        "JtBwAwv0pKyBdCTAKYdaGYR0A8b6udTqBT2kJmrNqseMX6Np4QbC2rEVbtcB73GBGgTIosjYV6pVRk7mLJdSEwoIXs0zW5aEgSANPjKLhJnH"
        "Clct2Akgh7mSum3DvukUrrdoClsGXIXtDYj2u/93/cFsJkBLU0VZ4W/o6J2lOmakKDVwE+sCD0z1BByVA7FYuTCuNTlv9lJrlEuNzVoeeUDi"
        "pLKA9GoiYImqegpYZI3QssJb5xgtrS8YXfyRZtNM6vG0yr+T7YZ7SZIMkvb0ipPDbjEaX0564AEp1MXBD5D7XdmWPTcHDEc98P5GgQYddErd"
        "7qJbnHd9d2Hycfz5BcTZWpdBAgAA"
    ),
    "llama": (
        "H4sIAAAAAAACA41SzU4CMRBeFWPkKUw9eKk/KIkJId69GfFGCKm7AzaUtnZaCRIOHn0BD76Bj2F8E5/E6fJjISayh2a/n5mdfrOv3gxyJY9z"
        "E7TH6oQ9gUNpNGvUOLPSgpIaWGPCtHFDoeQzuIj82BLLWvAYQOfAeKIja7SXjhsHFnRBBjt/a7Dvtxc25UvLLVglyh5WeA9Oxw+0vJO6T+oB"
        "WVlutAftF7WdadmuS7ODno2kg1KcoYVcCjUT4hxt1jzFK8Z7QiH8cXoXoMPJZUWxiW2jXkEP/rN1OFNC94Pow2J2G5w1GAMJGISK1zbW0yow"
        "5kHXRYgBKCWGIopiWK4sipgLBeXG7scesOtAUM6Xdc5GIPsPHopuKcy4whlriRoZVxB19suUPwEx1B2VzOejTatbWZZtZ7NnBRylgKfgJAW1"
        "FJyn4CIF9RTgDh2VOaCt7yYawWu/t0rcAfrKaolYqzG9tRqKxO+vUV8f6PHws/n+AwPK9DYaAwAA"
    ),
    "bert": (
        "H4sIAAAAAAACA41STU4CMRQeCW44xtu4qUaUxGR2+LNSCQm6ImRSOg9oLG3TdkQkHMCLeALP4GE8ha8zILMgkVnM5PuZ916/149gXoSSp8IU"
        "OvjWCl7ReWk0pG0GVlpUUiOkK9DGzbmS7+giCktLLFyjC72dwEAo5DoL+BYgDa5ABjOuc4WZmFEdH7/c+a3mg5M240Ig9YZUF0oxUGaBTnCP"
        "lWtNYzjMaEzUe7r3HT79SeT1FoXkqvJTzeEQhjcPgxGwCVce97xjkxEj22N3cH+Ir9+9PcQ2uOsfYnvu/dt0RKFwPS34FLch2cJZEyOCwhdc"
        "xZMbG2hvPuZDgXmkDcCYEooan5frjZoXXGG53fEyoM8c8hzSqw6DBcrpLGCelULF5c5YS9TCuJyo8x1TXhhiYuZKis1k69ZRkiSNpHpO6oDV"
        "wVmzBtoXl50oNjeYN2qiDHVkJvUqvln7i2YOxzUxYv/z/fX5C7RNAGDjAgAA"
    ),
}


@pytest.mark.parametrize("preset", STORED_VERSION_1)
def test_stored_counts_of_version_1_still_train(preset, tmp_path):
    """They hold words as the stages before the cache leave them, so moving that division needs a migration."""
    (tmp_path / "counts").write_bytes(gzip.decompress(base64.b64decode(STORED_VERSION_1[preset])))
    (tmp_path / "a.txt").write_text(STORED_TEXT, encoding="utf-8")
    expected = call("train", tmp_path / "a.txt", "--preset", preset, "-o", "-").stdout
    assert call("train", tmp_path / "counts", "-o", "-").stdout == expected
