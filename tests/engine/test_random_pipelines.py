"""Randomly assembled tokenizers, judged by tokenizers 0.23.3. Set TOKCLI_TEST_SEEDS to try more."""

import os

import in_memory
import pytest
from random_pipelines import is_oracle_crash, random_tokenizer
from support import hf, hub_file, id_rows, read_json, using_backend, write_json

import tokcli
from tokcli.core.limits import LIMITS
from tokcli.engine.kernels import id_formatter as id_formatter
from tokcli.formats.loading import load_pipeline

pytestmark = pytest.mark.filterwarnings("ignore:.*dropped, as in HF")
SEEDS = range(*map(int, os.environ.get("TOKCLI_TEST_SEEDS", "0 150").split()))
# Where these make one character of several, our offsets cover them all and HF's do not.
MERGING_NORMALIZERS = ("NF", "Replace", "Precompiled", "BertNormalizer")


@pytest.fixture(scope="module")
def charsmap():
    return read_json(hub_file("google-t5/t5-small"))["normalizer"]["precompiled_charsmap"]


def offsets_are_comparable(document):
    model = document["model"]
    # HF's offsets slip after a dropped character, and where byte fallback meets an affix or an unknown token.
    slips = model["type"] == "BPE" and (model["unk_token"] is None or model["byte_fallback"])
    return not slips and not any(name in str(document["normalizer"]) for name in MERGING_NORMALIZERS)


def hf_trims_a_prefix(document, token, source, ours, theirs):
    """HF trims a space that a step has put in as if the source had it, and so cuts off the character that is there."""
    steps = str([document["normalizer"], document["pre_tokenizer"]])
    inserts = "'add_prefix_space': True" in steps or "'prepend': ' '" in steps
    trims = "'trim_offsets': True" in str(document["post_processor"])
    if not (inserts and trims and token[0] in " Ġ" and ours[0] < theirs[0]):
        return False
    return ours[0] == ours[1] or (source[ours[0]] != " " and theirs[1] == max(ours[1], theirs[0]))


@pytest.mark.parametrize("seed", SEEDS)
def test_same_result_as_hf(seed, charsmap, tmp_path):
    document, new_text = random_tokenizer(seed, charsmap)
    path = write_json(tmp_path / "random.json", document)
    with using_backend("python"):
        slow = tokcli.load(path)
        texts = [(new_text(), new_text() if number % 4 == 0 else None) for number in range(30)]
        slow_ids = [slow.encode(*text) for text in texts]
    ours = tokcli.load(path)
    assert [ours.encode(*text) for text in texts] == slow_ids
    ours.save(tmp_path / "saved.json")
    oracle, saved = hf(path), hf(tmp_path / "saved.json")
    added = {token["id"] for token in document["added_tokens"]}
    for text, ids in zip(texts, slow_ids, strict=True):
        try:
            expected = oracle.encode(*text)
        except BaseException as error:
            if is_oracle_crash(error):
                continue
            raise
        found = ours.encode_detailed(*text)
        assert ids == found.ids == expected.ids == saved.encode(*text).ids, text
        assert found.word_ids == expected.word_ids
        assert found.type_ids == expected.type_ids
        assert found.special_tokens_mask == expected.special_tokens_mask
        if offsets_are_comparable(document):
            for at, (span, their_span) in enumerate(zip(found.offsets, expected.offsets, strict=True)):
                if span != their_span:
                    source = text[found.sequence_ids[at]]
                    assert hf_trims_a_prefix(document, found.tokens[at], source, span, their_span), text
        plain = [id_ for id_ in ids if id_ not in added]
        assert ours.decode(plain) == oracle.decode(plain, skip_special_tokens=False)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.quick_cases(16)
def test_a_streamed_document_equals_a_whole_one(seed, charsmap, tmp_path):
    LIMITS.ids_worth_a_table = 0
    document, new_text = random_tokenizer(seed, charsmap)
    path = write_json(tmp_path / "random.json", document)
    text = "".join(new_text(40) for _ in range(20))
    tokenizer, pipeline = tokcli.load(path), load_pipeline(str(path))
    ids = tokenizer.encode(text)
    with using_backend("python" if seed % 5 == 0 else "native"):
        written = b"".join(
            in_memory.encode(pipeline, text.encode(), unit="file", block_size=23 + seed % 40, jobs=1 + seed % 3)
        )
        assert id_rows(written.decode()) == [ids]
        skip = seed % 2 == 0
        decoded = in_memory.decode(pipeline, written, block_size=5 + seed % 50, jobs=1 + seed % 3, skip_special=skip)
    assert decoded == tokenizer.decode_bytes(ids, skip_special_tokens=skip)
