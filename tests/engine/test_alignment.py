"""The kernels for offsets, windows, strings and decoding equal their Python definitions."""

import os
import random

import pytest
from hard_text import hard_strings
from hypothesis import given
from hypothesis import strategies as st
from random_pipelines import random_tokenizer
from support import hub_file, read_json, write_json

from tokcli.api.decoding import TextDecoder
from tokcli.core.limits import LIMITS
from tokcli.engine.aligner import AlignerPlan, PythonAligner
from tokcli.engine.encoder import EncoderPlan
from tokcli.engine.kernels.backend import native
from tokcli.engine.kernels.blocks import Documents
from tokcli.engine.models.bpe import Bpe, Dropout
from tokcli.engine.pipeline.decode_stream import TokenwiseStream
from tokcli.formats.loading import load_pipeline

SEEDS = range(*map(int, os.environ.get("TOKCLI_TEST_SEEDS", "0 150").split()))


@pytest.fixture(scope="module")
def charsmap():
    return read_json(hub_file("google-t5/t5-small"))["normalizer"]["precompiled_charsmap"]


def compare_aligners(pipeline, texts, dropout=None):
    plan = EncoderPlan(pipeline, for_dropout=dropout is not None)
    aligner_plan, documents = AlignerPlan(plan), Documents.of([text.encode() for text in texts])
    aligner, definition = aligner_plan.new_aligner(dropout), PythonAligner(aligner_plan, dropout)
    expected = definition.align(documents, 5)
    for _ in range(2):  # The second time, the cache has the words.
        assert aligner.align(documents, 5) == expected
    assert plan.new_encoder(dropout).encode(documents, 5) == expected.encoded
    for text in texts[:10]:
        one, places = Documents.of([text.encode()]), range(0, len(text), 5)
        assert aligner.align(one, 0, places) == definition.align(one, 0, places)
    return aligner_plan


@pytest.mark.parametrize("seed", SEEDS)
def test_random_pipelines_align_as_the_definition(seed, charsmap, tmp_path):
    document, new_text = random_tokenizer(seed, charsmap)
    pipeline = load_pipeline(str(write_json(tmp_path / "t.json", document)), literal_special=seed % 5 == 0)
    dropout = Dropout(0.3, seed) if isinstance(pipeline.model, Bpe) and seed % 3 == 0 else None
    compare_aligners(pipeline, [new_text() for _ in range(40)], dropout)


@pytest.mark.parametrize("name", ["FacebookAI/roberta-base", "google-bert/bert-base-uncased", "google-t5/t5-small"])
def test_published_models_align_in_the_kernels(name):
    assert compare_aligners(load_pipeline(str(hub_file(name))), hard_strings(300, seed=1)).is_compiled


@given(st.lists(st.text(st.sampled_from("aaaaaaaaaaaaaaaa\0\x7f\x80\xff\u07ff\u0800\uffff\U00010000\ud800\udfff"))))
def test_strings_are_joined_as_python_encodes_them(texts):
    try:
        expected = Documents.of([text.encode() for text in texts])[:2]
    except UnicodeEncodeError:
        expected = None
    assert native.join_texts(texts) == expected


@pytest.mark.parametrize("seed", SEEDS)
def test_decoding_equals_the_definition(seed, charsmap, tmp_path):
    LIMITS.ids_worth_a_table = 0
    pipeline = load_pipeline(str(write_json(tmp_path / "t.json", random_tokenizer(seed, charsmap)[0])))
    rng, decoder, skips = random.Random(seed), TextDecoder(pipeline), seed % 2 == 0
    rows = [rng.choices(list(pipeline.tokens), k=rng.randint(0, 6)) for _ in range(60)]
    kept = [
        [pipeline.decoder_inputs[id_] for id_ in row if not (skips and id_ in pipeline.special_ids)] for row in rows
    ]
    assert decoder.decode(rows, skips) == list(map(pipeline.decoder.decode, kept))
    expected = list(map(pipeline.decoder.decode_bytes, kept))
    assert decoder.decode(rows, skips, as_bytes=True) == expected
    stream = decoder.stream(skips)
    if isinstance(stream, TokenwiseStream):
        for row, tokens in zip(rows, kept, strict=True):
            assert "".join(map(stream.step, row)) + stream.finish() == pipeline.decoder.decode(tokens)
