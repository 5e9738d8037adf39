"""Parquet and Arrow."""

import datetime

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from in_memory import documents

import tokcli
from tokcli.corpus.blocks import blocks_in
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.reader import Reader
from tokcli.corpus.sources import Source

TEXTS = ["the quick fox", "", "two\r\nlines", "猫"] * 50


@pytest.mark.parametrize(
    "kind", [pyarrow.string(), pyarrow.large_string(), pyarrow.string_view(), "dictionary"], ids=str
)
def test_arrow_is_read_like_parquet(kind, tmp_path):
    column = pyarrow.array(TEXTS).dictionary_encode() if kind == "dictionary" else pyarrow.array(TEXTS, kind)
    table = pyarrow.table({"id": range(len(TEXTS)), "text": column})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", row_group_size=30)
    pyarrow.feather.write_feather(table, tmp_path / "b.feather", chunksize=70)
    with pyarrow.ipc.new_stream(tmp_path / "c.arrow", table.schema) as stream:
        stream.write_table(table.slice(0, 3))
        stream.write_table(table.slice(3))
    assert documents(tmp_path, block_size=100) == documents(tmp_path) == TEXTS * 3


def test_a_damaged_page_is_an_error(tmp_path):
    path, table = tmp_path / "a.parquet", pyarrow.table({"text": TEXTS})
    pyarrow.parquet.write_table(table, path, compression="none", write_page_checksum=True, write_statistics=False)
    path.write_bytes(path.read_bytes().replace(b"quick", b"quack"))
    with pytest.raises(tokcli.InputError, match=r"a\.parquet: row 1: .*copy it again"):
        documents(path)


def test_only_the_needed_columns_are_read(tmp_path):
    columns = {
        "when": pyarrow.array([1 << 62, 0], pyarrow.timestamp("us")),
        "day": [datetime.date(2020, 1, 1), None],
        "blob": [b"\xff", None],
        "tags": [["a"], []],
        "text": ["a", "b"],
        "meta": [{"title": "c", "raw": b"\xff"}, {"title": "d", "raw": b""}],
        "pairs": pyarrow.array([[("en", "e")], [("de", "x"), ("en", "f")]], pyarrow.map_(*[pyarrow.string()] * 2)),
    }
    table = pyarrow.table(columns).append_column("tags", [[1, 2]])
    pyarrow.parquet.write_table(table, path := tmp_path / "a.parquet")
    found = [documents(path, field=field) for field in (None, "meta.title", "pairs.en")]
    assert found == [["a", "b"], ["c", "d"], ["e", "f"]]


@pytest.mark.parametrize("is_repeated", [True, False])
def test_batches_are_bounded_by_their_decoded_bytes(is_repeated, tmp_path):
    """A page is the least that can be read, so the distinct rows are written in small ones."""
    texts = ["x" * 400_000] * 300 if is_repeated else ["short"] * 50_000 + [f"{n}" * 100_000 for n in range(300)]
    path, layout = tmp_path / "a.parquet", {} if is_repeated else {"write_batch_size": 4}
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), path, compression="zstd", **layout)
    sizes, peak, before = [], 0, pyarrow.total_allocated_bytes()
    for block in blocks_in(Reader(ReadOptions()).places([Source.of_file(str(path))])):
        sizes.append(len(block.parse().documents.data))
        peak = max(peak, pyarrow.total_allocated_bytes() - before)
    assert sum(sizes) == sum(map(len, texts))
    assert max(sizes) < 2 << 20
    assert peak < sum(sizes) // 2
