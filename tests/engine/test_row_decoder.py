"""The pieces of a row, cut where `inner_span` allows and decoded apart, add up to the whole row's bytes."""

import os
import random
from itertools import pairwise

import pytest
import random_pipelines
from hard_text import hard_strings
from support import PROSE, shared, using_backend, write_json

import tokcli
from tokcli.core.limits import LIMITS
from tokcli.engine.decoder import RowDecoder, tokens_of
from tokcli.engine.kernels.blocks import pack
from tokcli.engine.kernels.id_formatter import UnknownIdError
from tokcli.engine.kernels.rows import Rows
from tokcli.formats.loading import load_pipeline

SEEDS = range(*map(int, os.environ.get("TOKCLI_TEST_SEEDS", "0 150").split()))
TOKENS = ["<unk>", *"ab .'<\né▁|", "ab", "aa", "  ", "▁a", "##b", "a</w>", "</w>", "</", "w>", "s", " do", " not", "1"]
TOKENS += [*"ĠÃ©çĮ«", "e\u0301", "<0x", "41>", "<0x41>", "<0x20>", "<0xC3>", "<0xA9>", "<0xE7>", "<0x8C>", "<0xAB>"]
FUSE, BYTES = {"type": "Fuse"}, {"type": "ByteFallback"}
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True}
CTC = {"type": "CTC", "pad_token": "<unk>", "word_delimiter_token": "|", "cleanup": True}


@pytest.fixture(autouse=True)
def always_a_table():
    LIMITS.ids_worth_a_table = 0


def replace(source, content):
    return {"type": "Replace", "pattern": {"Regex": source}, "content": content}


def strip(start, stop, content=" "):
    return {"type": "Strip", "content": content, "start": start, "stop": stop}


def pipeline_with(decoders, folder, tokens=TOKENS):
    model = {"type": "WordLevel", "unk_token": "<unk>", "vocab": {token: id_ for id_, token in enumerate(tokens)}}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [{"id": len(tokens), "content": "<é>", "special": True, **flags}]
    decoder = {"type": "Sequence", "decoders": decoders}
    document = {"version": "1.0", "added_tokens": added, "decoder": decoder, "model": model}
    return load_pipeline(str(write_json(folder / "tokenizer.json", document)))


def longest_piece(pipeline, decoder, ids, size):
    """Decode the row as a job does that gets it in parts of this size, and check the bytes."""
    cuts = [0]
    for first in range(0, len(ids), size):
        part = ids[first : first + size]
        if span := decoder.inner_span(pack(part)):
            assert 1 <= span[0] <= span[1] < len(part)
            cuts += [first + at for at in span]
    edges = list(pairwise([*cuts, len(ids)]))
    pieces = [
        decoder.decode(Rows.single(pack(ids[start:end])), b"", has_first=start == 0, has_last=end == len(ids))
        for start, end in edges
    ]
    assert b"".join(pieces) == pipeline.decoder.decode_bytes(tokens_of(pipeline, ids)), (tokens_of(pipeline, ids), cuts)
    return max(end - start for start, end in edges)


def random_step(rng):
    return rng.choice(
        [
            *(random_pipelines.decoder(rng) for _ in range(4)),
            replace(rng.choice([r" \z", r"\A ", "</w>", r"\s+\z", "é", "[^a]{2}"]), rng.choice(["", " ", "ab"])),
            replace(random_pipelines.unusual_pattern(rng), rng.choice(["", "b"])),
            strip(rng.randint(0, 2), rng.randint(0, 2), rng.choice(" aé")),
        ]
    )


@pytest.mark.parametrize("seed", SEEDS[::15])
@pytest.mark.quick_cases(3)
def test_random_decoders(seed, tmp_path):
    rng, with_cuts = random.Random(seed), 0
    for _ in range(30):
        steps = [random_step(rng) for _ in range(rng.randint(1, 3))]
        at = rng.randint(0, 1)
        steps[at:at] = rng.choice([[], [FUSE], [BYTE_LEVEL], [BYTES], [BYTES, FUSE]])
        pipeline = pipeline_with(steps, tmp_path, TOKENS + [""] * (rng.random() < 0.1))
        with using_backend(rng.choice(["native", "native", "python"])):
            decoder = RowDecoder(pipeline)
            some = rng.sample(range(pipeline.vocab_size), rng.choice([4, 10, 30]))
            rows = [rng.choices(some, k=length) for length in (0, 1, 2, 30, 60, 60)]
            wholes = [pipeline.decoder.decode_bytes(tokens_of(pipeline, row)) + b"\n" for row in rows]
            assert decoder.decode(Rows.of(rows), b"\n") == b"".join(wholes)
            longest = [longest_piece(pipeline, decoder, row, rng.choice([2, 5, 9, 20])) for row in rows]
            with_cuts += not decoder.cuts_anywhere and min(longest[-2:]) < 60
    assert with_cuts > 5


@pytest.mark.parametrize(
    ("steps", "takes_parts"),
    [
        ([BYTE_LEVEL, replace("</w>", " "), replace(r" \z", "")], True),
        ([BYTE_LEVEL, {"type": "BPEDecoder", "suffix": "</w>"}], True),
        ([BYTES, FUSE, strip(0, 1)], True),
        ([BYTES, FUSE, strip(1, 1)], False),
        ([FUSE, replace(" +", " ")], True),
        ([FUSE, strip(2, 0)], True),
        ([FUSE, replace(r"\ba\b", "b")], False),
        ([FUSE, {"type": "WordPiece", "prefix": "##", "cleanup": True}], True),
        ([BYTES, {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}], False),
        ([BYTES, strip(1, 0), FUSE], False),
        ([FUSE, BYTES], False),
        ([CTC], False),
        ([CTC, FUSE, strip(1, 1)], False),
    ],
)
def test_decoders_that_no_table_runs_alone_have_cuts(steps, takes_parts, tmp_path):
    pipeline = pipeline_with(steps, tmp_path)
    decoder, ids = RowDecoder(pipeline), random.Random(0).choices(range(pipeline.vocab_size), k=5000)
    assert longest_piece(pipeline, decoder, ids, 250) <= 250
    assert (decoder.takes_parts, decoder.cuts_anywhere) == (takes_parts, False)


def test_a_run_that_ctc_collapses_is_cut_only_if_it_is_padding(tmp_path):
    decoder = RowDecoder(pipeline_with([CTC], tmp_path))
    assert decoder.inner_span(pack([TOKENS.index("a")] * 100)) is None
    assert decoder.inner_span(pack([TOKENS.index("<unk>")] * 100))


def test_clip_is_decoded_in_pieces_in_the_kernels():
    tokenizer, pipeline = tokcli.load(shared("clip")), load_pipeline(str(shared("clip")))
    decoder = RowDecoder(pipeline)
    assert decoder.takes_parts
    # The last text has the end-of-word mark in several tokens, none of which holds it whole.
    spelled = [pipeline.token_to_id(token) for token in "</w>a"] * 400
    for ids in (*map(tokenizer.encode, (PROSE.read_text(), "the " * 2000, "".join(hard_strings(300)))), spelled):
        assert longest_piece(pipeline, decoder, ids, 100) < 200  # So each part has a cut.
    with pytest.raises(UnknownIdError):
        decoder.decode(Rows.of([[1, pipeline.vocab_size]]), b"")
