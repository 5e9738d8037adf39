"""The shipped tables against tokenizers 0.23.3. `make check-unicode` asks about every code point again."""

import random

import pytest
from support import hub_file, read_json
from tokenizers import Regex, normalizers, pre_tokenizers
from tokenizers import Tokenizer as HfTokenizer

from tokcli.engine.pipeline.normalizers import normalizer_steps
from tokcli.engine.pipeline.pre_tokenizers import pre_tokenizer_steps
from tokcli.engine.pipeline.spec import Spec
from tokcli.engine.pipeline.steps import Piece, run_steps
from tokcli.engine.text import unicode

# Beyond these planes there are only ideographs, tags and private use, of which the edges are enough.
POINTS = [*range(0xD800), *range(0xE000, 0x20000), *range(0x2F800, 0x2FA20), *range(0xE0000, 0xE0200)]
POINTS += [point for edge in unicode.chars("bert_chinese").edges for point in (edge - 1, edge)]
TEXT = "".join(map(chr, POINTS))


def normalize(steps, text):
    return "".join(piece.text for piece in run_steps(steps, Piece(text)))


@pytest.mark.parametrize("name", ["L", "N", "P", "M", "S", "Lu", "Ll", "Lo", "Han", "Cyrillic", r"\w", r"\s", r"\d"])
def test_pattern_classes(name):
    others = normalizers.Replace(Regex((name if "\\" in name else rf"\p{{{name}}}") + "+"), "").normalize_str(TEXT)
    members = unicode.pattern_class(name)
    assert "".join(char for char in TEXT if char not in members) == others


@pytest.mark.parametrize("name", ["NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents", "Nmt", "BertNormalizer"])
def test_normalizers(name):
    steps = normalizer_steps(Spec({"type": name}, ""))
    shuffled = "".join(random.Random(0).choices([*unicode.chars("NFC_joiners"), *"aeo\u0915\u1100" * 100], k=20_000))
    for text in (TEXT, shuffled):
        assert normalize(steps, text) == getattr(normalizers, name)().normalize_str(text)


@pytest.mark.parametrize("name", ["Whitespace", "BertPreTokenizer", "Digits", "Punctuation", "UnicodeScripts"])
def test_pre_tokenizers(name):
    words = run_steps(pre_tokenizer_steps(Spec({"type": name}, "")), Piece(TEXT))
    assert [word.text for word in words] == [word for word, _ in getattr(pre_tokenizers, name)().pre_tokenize_str(TEXT)]


def test_precompiled_normalizer_and_its_graphemes():
    path = hub_file("google-t5/t5-small")
    steps = normalizer_steps(Spec(read_json(path)["normalizer"], ""))
    oracle = HfTokenizer.from_file(str(path)).normalizer
    glue = "\u0301\u0301\u200d\u094d\u093c\u0958क©™😀🇫\u0600\r\n\t\u1100\u3131\u1161\u11a8가ＡªaΩ\xa0\ufe0f\uff9e\u0e33"
    for text in (TEXT, "".join(random.Random(0).choices(glue, k=100_000))):
        assert normalize(steps, text) == oracle.normalize_str(text)
