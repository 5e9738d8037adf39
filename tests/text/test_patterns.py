"""Patterns match as Oniguruma's do, in Python and as compiled tables."""

import random

import pytest
import tiktoken
import tokenizers
from hard_text import hard_string, hard_strings

from tokcli.errors import TokenizerError
from tokcli.kernels.blocks import Documents
from tokcli.pipeline import presets
from tokcli.pipeline.piece import Piece
from tokcli.pipeline.pre_tokenizers import GPT2_PATTERN
from tokcli.pipeline.stages import Stages
from tokcli.pipeline.steps import Split, run_steps
from tokcli.runtime.counter import CounterPlan, WordCounter
from tokcli.text.pattern import Pattern
from tokcli.text.pattern_syntax import Parser

USUAL = [GPT2_PATTERN, presets.GPT4_PATTERN, presets.GPT4O_PATTERN, presets.QWEN2_PATTERN, presets.CLIP_PATTERN]
USUAL += [
    r" ?[^(\s|[.,!?…。，、।۔،])]+",
    r"[\p{Han}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lo}&&[^\p{Han}]]+|\s+",
    r"[!\"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+| ?[\p{P}\p{S}]+[\r\n]*",
    r"[一-龥ࠀ-一가-퟿]+",
    r"\s+$",
    r"\p{N}{1,3}+",
    r"\w+|[\w]|\h+|\x{41}|\u00e9",
    r"[[:alpha:]]+|[[:^punct:]]|\p{Alpha}|\p{^L}\P{N}",
    r"(?m).{2}|a{,2}b|a{2}?c",
    r"(?i)[a-f]+|k|\x{3c3}",
]
UNUSUAL = [
    r"^\s*",
    r"\b\w",
    r"\B.",
    r"a*",
    r".\Z",
    r"\A.|.\z",
    r"(?<=a|bc)\p{L}",
    r"(?>a|ab)c",
    r"\d{1,3}(?=(?:\d{3})*\b)",
]


def hf_words(source, text, behavior="isolated"):
    split = tokenizers.pre_tokenizers.Split(tokenizers.Regex(source), behavior)
    return [word for word, _ in split.pre_tokenize_str(text)]


def assert_splits_like_hf(source, texts):
    for behavior in ("Isolated", "Removed"):
        cut = Split(Pattern.parse(source), behavior)
        plan = CounterPlan(Stages([cut], []))
        for text in texts:
            expected = hf_words(source, text, behavior.lower())
            assert [piece.text for piece in run_steps([cut], Piece(text))] == expected, (source, text)
            counter = WordCounter(plan)
            counter.count(Documents.of([text.encode()]))
            assert dict(counter.words()) == {word: expected.count(word) for word in expected}, (source, text)


@pytest.mark.parametrize("source", USUAL + UNUSUAL)
def test_splits_like_hf(source):
    assert (Pattern.parse(source).automaton is not None) == (source in USUAL)
    assert_splits_like_hf(source, hard_strings(300))


def random_pattern(rng, depth=0):
    def atom():
        if depth < 2 and rng.random() < 0.25:
            return f"(?:{random_pattern(rng, depth + 1)})"
        return rng.choice(["a", "b", "é", " ", r"\s", r"\S", "[ab]", "[^a]", "."])

    def sequence():
        repeats = ["", "", "", "?", "*", "+", "{1,2}", "{2}", "+?", "*?", "++", "?+", "*+"]
        items = [atom() + rng.choice(repeats) for _ in range(rng.randint(0, 2))]
        items.insert(rng.randint(0, len(items)), atom())
        return "".join(items) + rng.choice(["", "", "", "(?!a)", r"(?=\s)", "$"])

    return "|".join(sequence() for _ in range(rng.randint(1, 3)))


def test_random_patterns_split_like_hf():
    rng = random.Random(1)
    refusals = []
    for _ in range(300):
        try:
            assert_splits_like_hf(random_pattern(rng), [hard_string(rng, "aabbé \n", 16) for _ in range(10)])
        except TokenizerError as error:
            refusals.append(str(error))
    assert len(refusals) < 50
    assert all("limit on a pattern's cost" in refusal for refusal in refusals)


@pytest.mark.parametrize(
    "source", [r"(a)\1", r"(?s).", r"(?i:ss)", r"(?i:ß)", r"\X", r"(?<=a+)b", r"(a*)*", r"\p{Klingon}", "(a", "[a", "*"]
)
def test_what_cannot_be_run_exactly_is_refused(source):
    with pytest.raises(TokenizerError, match="cannot run exactly"):
        Pattern.parse(source)


@pytest.mark.parametrize("source", [r"\p{N}{1,3}+|\s++$|^a|\w{2}?|(?s:.)", r"(?:ab){1,2}+a|\W+|[\w-]"])
def test_fancy_patterns_are_respelled_to_match_as_in_tiktoken(source):
    pattern = Pattern.parse(Parser(source, fancy=True).respell())
    for text in hard_strings(200):
        matches = [text[start:end].encode() for start, end in pattern.spans(text)]
        # Only a piece that tiktoken also finds whole comes out as one token.
        ranks = {token: rank for rank, token in enumerate(dict.fromkeys([*(bytes([b]) for b in range(256)), *matches]))}
        oracle = tiktoken.Encoding("", pat_str=source, mergeable_ranks=ranks, special_tokens={})
        assert oracle.encode_ordinary(text) == [ranks[match] for match in matches]


def test_a_costly_pattern_runs_as_a_table_or_is_refused():
    """Backtracking would need 2 ** 100,000 steps."""
    assert list(Pattern.parse("(a+)+b").spans("a" * 100_000 + " ab")) == [(100_001, 100_003)]
    for source in (r"\b(a+)+b", r"(?<=x)(a|aa)+b", r"^a*a*a*a*b", "[" + "a" * 30_000 + "]"):
        with pytest.raises(TokenizerError, match="over the limit"):
            Pattern.parse(source)


def test_a_failing_scan_over_a_long_run_is_not_repeated():
    """Rescanning from each of these spaces would take hours."""
    counter = WordCounter(CounterPlan(Stages([Split(Pattern.parse(r"\s+$"))], [])))
    text = " " * 2_000_000 + "x"
    counter.count(Documents.of([text.encode()]))
    assert list(counter.words()) == [(text, 1)]
