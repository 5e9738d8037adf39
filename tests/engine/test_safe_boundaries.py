"""A document that is cut at a safe boundary has the words, and so the ids, of the whole."""

import io
import os
import random
from itertools import pairwise

import pytest
import sentencepiece
from hard_text import FRAGMENTS, hard_string
from random_pipelines import BEHAVIORS, UNUSUAL_FRAGMENTS, random_tokenizer, unusual_pattern
from support import CODE, PROSE, hub_file, lines_of, optional_module, read_json, write_json

from tokcli.engine.encoder import EncoderPlan
from tokcli.engine.kernels.blocks import Documents
from tokcli.engine.pipeline.moses import Moses
from tokcli.engine.pipeline.pre_tokenizers import GPT2_PATTERN
from tokcli.engine.pipeline.safe_boundaries import find_boundary, is_safe_boundary
from tokcli.engine.pipeline.stages import Stages
from tokcli.engine.pipeline.steps import Replace, Split
from tokcli.engine.text.pattern import Pattern
from tokcli.formats.loading import load_pipeline

SEEDS = range(*map(int, os.environ.get("TOKCLI_TEST_SEEDS", "0 150").split()))
TEXT = PROSE.read_text() + CODE.read_text()


def words(steps, text, resumes=False):
    return [(word.text, word.token_id) for word in Stages(steps, []).words(text, resumes=resumes)]


def count_safe_cuts(steps, text, context):
    """Check every place that is called safe."""
    whole, count = words(steps, text), 0
    for at in range(1, len(text)):
        if is_safe_boundary(steps, text[max(at - context, 0) : at], text[at : at + context]):
            assert words(steps, text[:at]) + words(steps, text[at:], resumes=True) == whole, (text[:at], text[at:])
            count += 1
    return count


def parts(steps, data, size):
    cuts = [0]
    for end in range(size, len(data), size):
        if found := find_boundary(steps, data[cuts[-1] : end], errors="strict"):
            cuts.append(cuts[-1] + found)
    return [data[start:end] for start, end in pairwise([*cuts, len(data)])]


def ids_in_parts(plan, text, size):
    encoder, found = plan.new_encoder(), parts(plan.stages.before_cache, text.encode(), size)
    documents = (Documents.of([part])._replace(resumes=at > 0) for at, part in enumerate(found))
    return [id_ for part in documents for id_ in encoder.encode(part).rows.lists()[0]], max(map(len, found))


@pytest.mark.parametrize("seed", SEEDS[::30])
@pytest.mark.quick_cases(1)
def test_random_patterns_with_no_automaton(seed):
    rng, with_cuts = random.Random(seed), 0
    for _ in range(60):
        pattern = Pattern.parse(unusual_pattern(rng))
        split = Split(pattern, rng.choice(BEHAVIORS), invert=rng.random() < 0.3)
        replace, last = Replace(pattern, rng.choice(["", " ", "ab"])), Split(Pattern.parse(r" ?\w+|\s"))
        steps = rng.choice([[split], [split, last], [replace, last]])
        texts = ["".join(rng.choices(UNUSUAL_FRAGMENTS, k=30)) for _ in range(4)]
        with_cuts += sum(count_safe_cuts(steps, text, rng.choice([3, 6, 12])) for text in texts) > 0
    assert with_cuts > 20


def test_random_pipelines(tmp_path):
    charsmap = read_json(hub_file("google-t5/t5-small"))["normalizer"]["precompiled_charsmap"]
    with_cuts = 0
    for seed in SEEDS:
        document, new_text = random_tokenizer(seed, charsmap)
        steps = EncoderPlan(load_pipeline(str(write_json(tmp_path / "random.json", document)))).stages.before_cache
        with_cuts += sum(count_safe_cuts(steps, new_text(30), context) for context in (2, 6, 24)) > 0
    assert with_cuts > len(SEEDS) // 5


@pytest.mark.parametrize(
    "sources",
    [
        [r"\b"],
        [r"\b\w+\b"],
        [r"\b\w+\b|\s+(?!\S)|\s+|."],
        [r"^.+$"],
        [r"(?<=\p{L}+)\s"],
        [r"\d{1,3}(?=(?:\d{3})*\b)", GPT2_PATTERN],
        [r"(?=(\d{3})+(?!\d))", GPT2_PATTERN],
        [r"(?<g>[^\s\p{N}])\k<g>{7}", GPT2_PATTERN],
    ],
    ids=lambda sources: sources[0],
)
def test_patterns_with_no_automaton_have_boundaries_that_the_release_lacked(sources):
    steps, text = [Split(Pattern.parse(source)) for source in sources], TEXT * 3
    found = parts(steps, text.encode(), 2000)
    assert max(map(len, found)) < 4000
    assert [word for at, part in enumerate(found) for word in words(steps, part.decode(), at > 0)] == words(steps, text)
    assert find_boundary(steps, text.encode(), errors="strict", as_released=True) == 0


@pytest.mark.parametrize("lang", ["en", "fr", "de", "ro"])
def test_moses(lang):
    optional_module("sacremoses")
    rng, steps = random.Random(0), [Moses(lang)]
    fragments = [
        *[" ab", " No", " cm", " ΟΣ", " Mr", " nº", " да", " DOTMULTI"] * 4,
        *".,'\"()%:-«»’`。5 \n\xa0\u0301",
        "...",
    ]
    assert sum(count_safe_cuts(steps, hard_string(rng, fragments, 14), 6) for _ in range(150)) > 150
    assert find_boundary(steps, TEXT.encode(), errors="strict") > 0
    assert find_boundary(steps, TEXT.encode(), errors="strict", as_released=True) == 0


@pytest.mark.parametrize("adds_prefix", [True, False])
@pytest.mark.parametrize("removes_spaces", [True, False])
def test_sentencepiece_bpe_in_parts(adds_prefix, removes_spaces, backend, tmp_path):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines_of(PROSE) + lines_of(CODE)),
        model_writer=model,
        model_type="bpe",
        vocab_size=900,
        add_dummy_prefix=adds_prefix,
        remove_extra_whitespaces=removes_spaces,
        minloglevel=2,
    )
    (path := tmp_path / "bpe.model").write_bytes(model.getvalue())
    text = TEXT + hard_string(random.Random(0), [*FRAGMENTS, *[" the cat", " of it"] * 20], 5000)
    oracle = sentencepiece.SentencePieceProcessor(model_file=str(path))
    plan = EncoderPlan(load_pipeline(str(path)))
    assert plan.is_compiled == (backend == "native")
    ids, longest = ids_in_parts(plan, "  " + text, 200)
    assert ids == oracle.encode("  " + text)
    assert longest < 1000


def test_sentencepiece_unigram_has_no_boundary():
    """Each sum is rounded along with the total of all that came before, so a cut between two words changes ids."""
    path = hub_file("google-t5/t5-small", "spiece.model")
    oracle, rng = sentencepiece.SentencePieceProcessor(model_file=str(path)), random.Random(0)
    lines = [" ".join("".join(rng.choices("abcdefgh0123", k=8)) for _ in range(10)) for _ in range(300)]
    text = " ".join(lines)
    assert oracle.encode(text) != [id_ for line in oracle.encode(lines) for id_ in line]
    assert ids_in_parts(EncoderPlan(load_pipeline(str(path))), text, 1000) == (oracle.encode(text), len(text))
