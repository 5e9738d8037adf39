"""The same bytes for any backend, block size and thread count, and nothing lost on the way."""

import random

import in_memory
import pytest
from hard_text import FRAGMENTS
from hypothesis import given
from hypothesis import strategies as st
from support import PROSE, id_rows, using_backend

import tokcli
from tokcli.core.limits import LIMITS
from tokcli.corpus.options import UNITS
from tokcli.engine.kernels import blocks, rows
from tokcli.engine.kernels import id_formatter as id_formatter
from tokcli.formats.loading import load_pipeline

pytestmark = pytest.mark.filterwarnings("ignore:(replaced|skipped|passed through|.* does not look like text)")

texts = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=120).map("".join)
mostly_text = st.lists(st.sampled_from(FRAGMENTS).map(str.encode) | st.binary(max_size=4), max_size=120).map(b"".join)
ways = st.fixed_dictionaries({"block_size": st.integers(1, 200), "jobs": st.integers(1, 4)})
formats = st.sampled_from(["ids", "tokens", "jsonl", "bin"])
backends = st.sampled_from(["native", "python"])
frames = st.fixed_dictionaries(
    {
        "bos": st.booleans(),
        "eos": st.booleans(),
        "max_length": st.none() | st.integers(2, 90),
        "pad_id": st.sampled_from([None, 3]),
    }
)


@pytest.fixture(scope="module")
def pipeline(trained):
    return load_pipeline(str(trained))


@pytest.fixture(autouse=True)
def tables_from_the_start():
    LIMITS.ids_worth_a_table = 0


@given(texts, formats, ways, backends)
def test_any_text_survives(pipeline, text, format, way, backend):
    with using_backend(backend):
        ids = b"".join(in_memory.encode(pipeline, text.encode(), format=format, unit="file", **way))
        assert in_memory.decode(pipeline, ids, input_format=format, **way) == text.encode()


@given(mostly_text, formats, ways, backends)
def test_any_bytes_survive(pipeline, data, format, way, backend):
    with using_backend(backend):
        ids = b"".join(
            in_memory.encode(pipeline, data, format=format, unit="file", input_format="raw", errors="bytes", **way)
        )
        assert in_memory.decode(pipeline, ids, input_format=format, **way) == data


@given(
    mostly_text,
    formats,
    st.sampled_from([{"unit": unit} for unit in UNITS] + [{"separator": "\n\n"}, {"separator": "aa"}]),
    st.sampled_from(["replace", "skip", "bytes"]),
    frames,
    st.sampled_from([None, 0.2]),
    ways,
    ways,
)
def test_backends_agree(pipeline, data, format, unit, errors, frame, dropout, one_way, another):
    options = {
        "format": format,
        **unit,
        "errors": errors,
        "frame": frame,
        "dropout": dropout,
        "encoding": "utf-8",
    }
    with using_backend("python"):
        expected = b"".join(in_memory.encode(pipeline, data, **options, **one_way))
    assert b"".join(in_memory.encode(pipeline, data, **options, **another)) == expected
    assert b"".join(in_memory.encode(pipeline, data, **options)) == expected


@given(mostly_text)
def test_block_kernels_equal_their_definitions(data):
    found = blocks.is_utf8(data), blocks.count_lines(data), blocks.line_ends(data)
    with using_backend("python"):
        assert (blocks.is_utf8(data), blocks.count_lines(data), blocks.line_ends(data)) == found


def test_id_parsing_equals_its_definition():
    rng = random.Random(0)
    parts = [b"1", b"23", b" ", b" ", b",", b"[", b"]", b"\n", b"\r\n", b"\t", b"-", b"4294967295", b"4294967296", b"x"]
    samples = [b"".join(rng.choices(parts, k=rng.randint(0, 6))) + rng.choice([b"\n"] * 5 + [b""]) for _ in range(3000)]
    found = list(map(rows.parse_ids, samples))
    assert 500 < found.count(None) < 2500
    with using_backend("python"):
        assert list(map(rows.parse_ids, samples)) == found


def test_a_file_equals_its_text(pipeline, trained):
    parts = in_memory.encode(pipeline, PROSE.read_bytes(), unit="file", block_size=100)
    assert len(parts) > 30
    assert id_rows(b"".join(parts).decode()) == [tokcli.load(trained).encode(PROSE.read_bytes().decode())]
