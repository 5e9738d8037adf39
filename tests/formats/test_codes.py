"""subword-nmt's and fastBPE's codes, with subword-nmt as the judge; and fairseq's dict.txt."""

import io

import pytest
from subword_nmt.apply_bpe import BPE
from subword_nmt.get_vocab import get_vocab
from subword_nmt.learn_bpe import learn_bpe
from support import CODE, PROSE, call, hf, lines_of, shared

import tokcli

LINES = [*lines_of(PROSE), *lines_of(CODE)]


def marked(tokens):
    return " ".join(token.removesuffix("</w>") if token.endswith("</w>") else f"{token}@@" for token in tokens)


def ours(tokenizer, lines):
    return [marked(map(tokenizer.id_to_token, row)) for row in tokenizer.encode_batch(lines)]


def theirs(codes, lines):
    return list(map(BPE(io.StringIO(codes)).segment, lines))


@pytest.fixture
def learned(tmp_path):
    """Codes and their vocabulary, from subword-nmt."""
    codes, vocab, lines = io.StringIO(), io.StringIO(), [*LINES, "a\tb a\tb x\xa0y x\xa0y"]
    learn_bpe(io.StringIO("\n".join(lines)), codes, 300)
    get_vocab(io.StringIO("\n".join(theirs(codes.getvalue(), lines))), vocab)
    (tmp_path / "bpe.codes").write_text(codes.getvalue())
    (tmp_path / "bpe.vocab").write_text(vocab.getvalue())
    return codes.getvalue(), [*lines, *(line[::-1] for line in lines)]


@pytest.mark.parametrize("start", ["", "\ufeff"])
def test_we_apply_its_codes(learned, tmp_path, start):
    codes, lines = learned
    (tmp_path / "bpe.codes").write_text(start + codes)
    assert ours(tokcli.load(tmp_path / "bpe.codes"), lines) == theirs(codes, lines)
    call("convert", tmp_path / "bpe.codes", tmp_path / "t.json")
    assert [marked(row.tokens) for row in hf(tmp_path / "t.json").encode_batch(lines)] == theirs(codes, lines)


@pytest.mark.parametrize(
    "codes",
    [
        "l o\nlo w\nlow </w>\ne r\nw </w>\n",
        "#version: 0.2\nb c\na b\nb c\nab c</w>\n# #\n",
        "#version: 0.2\nab a\na b\na b</w>\n",
    ],
    ids=["version 0.1", "a repeat", "rounds"],
)
def test_codes_with_no_vocabulary(codes, tmp_path):
    (tmp_path / "c").write_text(codes)
    lines = ["low lower slow w lo", "abc abcd ###", "ababx é"]
    assert ours(tokcli.load(tmp_path / "c"), lines) == theirs(codes, lines)
    assert "no vocabulary" in tokcli.inspect(tmp_path / "c", strict=True)["notes"][0]


def test_it_applies_our_codes(tmp_path):
    call("train", PROSE, CODE, "--preset", "fastbpe", "--vocab-size", 1200, "-o", tmp_path / "t.json")
    call("convert", tmp_path / "t.json", tmp_path / "nmt", "--to", "subword-nmt")
    call("convert", tmp_path / "nmt", tmp_path / "fast", "--to", "fastbpe")
    lines = [" ".join(line.split()) for line in LINES if "<s>" not in line]
    source, codes = tokcli.load(tmp_path / "t.json"), (tmp_path / "nmt").read_text()
    assert theirs(codes, lines) == ours(source, lines)
    assert [line.rpartition(" ")[0] for line in lines_of(tmp_path / "fast")] == codes.split("\n")[1:-1]
    assert tokcli.load(tmp_path / "fast").encode_batch(LINES) == source.encode_batch(LINES)


@pytest.mark.slow
def test_xlm(tmp_path):
    codes = shared("xlm-enfr/codes_enfr")
    call("convert", codes, tmp_path / "nmt", "--to", "subword-nmt")
    assert theirs((tmp_path / "nmt").read_text(), ["french"]) == ["fr@@ ench"]
    assert tokcli.load(tmp_path / "nmt").encode("Don't!") == tokcli.load(codes).encode("Don't!")


def test_fairseq(tmp_path):
    (tmp_path / "d").write_text("the 9\nlo@@ 5\nw 5\n  \n")
    assert call("encode", "-t", tmp_path / "d", "--text", "the lo@@ w x").out == "4 5 6 3 2\n"
    call("convert", tmp_path / "d", tmp_path / "t.json")
    assert hf(tmp_path / "t.json").encode("the lo@@ w x").ids == [4, 5, 6, 3, 2]
    call("convert", tmp_path / "t.json", tmp_path / "dict.txt")
    assert (tmp_path / "dict.txt").read_text() == "the 3\nlo@@ 2\nw 1\n"


def test_fairseqs_fixed_ids_would_move_ours(tmp_path):
    (tmp_path / "a.txt").write_text("b a b a b\n")
    call(
        "train",
        tmp_path / "a.txt",
        "--model",
        "word",
        "--no-default-specials",
        "--special",
        "<unk>",
        "-o",
        tmp_path / "t.json",
    )
    assert "ids would move" in call("convert", tmp_path / "t.json", tmp_path / "dict.txt", status=1).err
    call("convert", tmp_path / "t.json", tmp_path / "dict.txt", "--allow-lossy")
    assert (tmp_path / "dict.txt").read_text() == "b 2\na 1\n"
