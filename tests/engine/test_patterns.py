"""Patterns match as Oniguruma's do, in Python and as compiled tables."""

import os
import random
from collections import Counter

import pytest
import tiktoken
import tokenizers
from hard_text import hard_string, hard_strings
from random_pipelines import UNUSUAL_FRAGMENTS, is_oracle_crash, unusual_pattern

from tokcli.core.errors import InputError, TokenizerError
from tokcli.core.limits import LIMITS
from tokcli.engine.counter import CounterPlan, WordCounter
from tokcli.engine.kernels.blocks import Documents
from tokcli.engine.pipeline import presets
from tokcli.engine.pipeline.pre_tokenizers import GPT2_PATTERN
from tokcli.engine.pipeline.stages import Stages
from tokcli.engine.pipeline.steps import Piece, Split, run_steps
from tokcli.engine.text.pattern import Pattern
from tokcli.engine.text.pattern_syntax import Parser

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
    r"(?<g>[^\s\p{N}])\k<g>{7}",
    r"(.)\1|(\w)(\w)\k<-2>|(?:(a)|b)\4",
    r"(?'n'\p{L}+) \k'n'",
    r"(?<=a+)b|(?<!\s\w*)\d|(?<=\bt)h",
    r"\R",
    r"\R\n|\N\O",
    r"\X",
    r"(a*)*b|(?:\s?)+x|(?:a|){2}c",
    "(?x) \\b a + (?# a comment ) b ? # another \n | [ ] \\  | (?-x: t)",
]
FROM_THE_RIGHT = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"
DIGITS_FROM_THE_RIGHT = [FROM_THE_RIGHT, r"\d{1,3}(?=(?:\d{3})*\b)", r"(?=(\d{3})+(?!\d))"]
DIGITS_FROM_THE_RIGHT += [
    source.replace(r"\p{N}{1,3}", FROM_THE_RIGHT) for source in (presets.LLAMA3_PATTERN, presets.GPT4O_PATTERN)
]
SEEDS = range(int(os.environ.get("TOKCLI_TEST_SEEDS", "0 150").split()[1]) // 30)


def hf_words(source, text, behavior="isolated"):
    split = tokenizers.pre_tokenizers.Split(tokenizers.Regex(source), behavior)
    return [word for word, _ in split.pre_tokenize_str(text)]


def hf_gives_up(source, text):
    """Oniguruma has a limit on backtracking, at which tokenizers panics."""
    try:
        hf_words(source, text)
    except BaseException as error:
        if is_oracle_crash(error):
            return True
        raise
    return False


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
    for _ in range(300):
        assert_splits_like_hf(random_pattern(rng), [hard_string(rng, "aabbé \n", 16) for _ in range(10)])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.quick_cases(1)
def test_random_patterns_that_no_plain_table_runs_split_like_hf(seed):
    if seed % 2:  # These texts are short, so `re` would else run many of the patterns.
        LIMITS.linear_run = 0
    rng, engines = random.Random(seed), Counter()
    for _ in range(150):
        source = unusual_pattern(rng)
        pattern = Pattern.parse(source)
        engines[type(pattern.any_automaton).__name__] += 1
        texts = [hard_string(rng, UNUSUAL_FRAGMENTS, 16) for _ in range(10)]
        assert_splits_like_hf(source, [text for text in texts if not hf_gives_up(source, text)])
    assert min(engines["LookaheadAutomaton"], engines["NoneType"]) > 5


def test_graphemes_are_those_of_hf():
    parts = [*"a\r\n\0\u0600\u0301\u0903\u200d©🥰🇫🇷\u1100\u1161\u11a8가각क\u094d\u1acf\U00011a3a\U00016d67\U0001f3fb"]
    rng = random.Random(0)
    texts = [hard_string(rng, parts, 10) for _ in range(1500)] + hard_strings(200)
    for source in (r"\X", r".\X", r"\X{2}(?=a)"):
        assert_splits_like_hf(source, texts)


@pytest.mark.parametrize("source", DIGITS_FROM_THE_RIGHT)
def test_digits_grouped_from_the_right_run_in_the_kernels(source):
    """Backtracking would read this run of digits 700,000 times."""
    plan = CounterPlan(Stages([Split(Pattern.parse(source))], []))
    assert plan.before_cache is not None
    counter = WordCounter(plan)
    counter.count(Documents.of([b"1" + b"234" * 700_000]))
    assert list(counter.words()) == [("1", 1), ("234", 700_000)]
    rng = random.Random(0)
    assert_splits_like_hf(source, [hard_string(rng, [*"0123456789٣²a_ ,\n", "12345"], 30) for _ in range(300)])
    assert_splits_like_hf(source, [*hard_strings(100), "".join(hard_strings(500))])


@pytest.mark.parametrize(
    "source",
    [
        *[r"(?s).", r"(?i:ss)", r"(?i:ß)", r"\p{Klingon}", "(a", "[a", "*", r"a\Kb"],
        *[r"\1(a)", r"(a\1)", r"(?i)(a)\1", r"(a)(?<=\1)", r"(?<=(a))\1", r"(?<n>a)\1", r"(?<n>a)(?<n>b)\k<n>"],
    ],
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


def test_a_costly_pattern_runs_as_a_table():
    """Backtracking would need 2 ** 100,000 steps."""
    assert list(Pattern.parse("(a+)+b").spans("a" * 100_000 + " ab")) == [(100_001, 100_003)]


@pytest.mark.parametrize("source", [r"(?<=x)(a|aa)+b", r"^x?a*a*a*a*a*a*b", r"(?<=x)(?:(a|aa)+b)?"])
def test_a_costly_pattern_with_no_table_meets_the_time_limit(source):
    LIMITS.pattern_seconds = 0.05
    assert_splits_like_hf(source, ["xaaab", "xaaa b"])
    with pytest.raises(InputError, match=r"over its limit of time or memory on a text of 3,003 characters"):
        list(Pattern.parse(source).spans("x" + "a" * 3000 + " b"))


def test_one_repeat_meets_the_time_limit_on_a_long_run():
    """Each of these spaces starts an attempt that reads all the rest."""
    LIMITS.pattern_seconds = 0.05
    LIMITS.pattern_seconds_per_character = 0
    with pytest.raises(InputError, match="over its limit of time"):
        list(Pattern.parse(r"\B\s+\d").spans(" " * 100_000 + "x1"))


@pytest.mark.parametrize("source", [r"\b\w+", r"\b", r"\b\w*?", r"\b(?:a+b*)?"])
@pytest.mark.quick_cases(0)
def test_matches_run_on_from_batch_to_batch(source):
    assert_splits_like_hf(source, ["ab c, " * 2000, "ab c, " * 2000 + "a" * 600])


@pytest.mark.parametrize("source", ["[" + "a" * 30_000 + "]", r"\b(?:a{10000}){10000}"], ids=["long", "unrolled"])
def test_a_huge_pattern_is_refused(source):
    with pytest.raises(TokenizerError, match="over the limit"):
        Pattern.parse(source)


def test_a_failing_scan_over_a_long_run_is_not_repeated():
    """Rescanning from each of these spaces would take hours."""
    counter = WordCounter(CounterPlan(Stages([Split(Pattern.parse(r"\s+$"))], [])))
    text = " " * 2_000_000 + "x"
    counter.count(Documents.of([text.encode()]))
    assert list(counter.words()) == [(text, 1)]
