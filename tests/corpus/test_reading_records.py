"""JSON, CSV, TSV and Parquet, as people and programs save them."""

import csv
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from hard_text import hard_strings
from in_memory import documents
from support import CORPORA, lines_of, refusal, run

import tokcli
from tokcli.core.errors import logging_warnings

TEXTS = ["plain", "a, b; c", 'say "hi"', "two\nlines", "", "tab\there", " é猫🥰 ", "back\\slash", '"quoted" start']
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
JSON_LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


def read(text, input_format, **options):
    data = text if isinstance(text, bytes) else text.encode()
    results = [documents(data, input_format=input_format, block_size=size, **options) for size in (1, 13, 1 << 20)]
    assert results[0] == results[1] == results[2]
    return results[0]


def table(rows, **dialect):
    stream = io.StringIO()
    csv.writer(stream, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return stream.getvalue()


ROWS = [["id", "text"], *enumerate(TEXTS)]


@pytest.mark.parametrize("input_format", ["json", "jsonl"])
@pytest.mark.parametrize(
    "text",
    [
        JSON_LINES,
        "\n" + JSON_LINES.replace("\n", "\r\n \r\n"),
        JSON_LINES.replace('"text"', '"Text"').replace("\n", "\n\ufeff"),
        json.dumps(RECORDS),
        json.dumps(RECORDS, ensure_ascii=False, indent=2) + "\n",
        "".join(json.dumps(record, indent=1) for record in RECORDS),
        json.dumps(TEXTS),
    ],
    ids=range(7),
)
def test_json_in_any_arrangement(text, input_format):
    assert read(text, input_format) == TEXTS


def test_fields():
    assert read('{"a.b": "dot", "a": {"b": "path"}}', "json", field="a.b") == ["dot"]
    assert read('{"a": [{"b": "x"}, {"b": "y"}]}', "json", field="A.2.b") == ["y"]
    assert read('["en", "fr"]\n["a", "b"]\n', "jsonl", field="2") == ["fr", "b"]
    assert read('{"text": "exact", "Text": "other"}', "json") == ["exact"]
    assert read("[]", "json") == read("", "json") == read("", "csv") == read("text\n", "csv") == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[\n{"text": "é"},\n{"body": "b"}]', r"line 3, byte 18: there is no field 'text', only \['body'\]"),
        ('[\n{"text": "a"},\n{"text": "b"', "line 3, byte 29: not valid JSON .it ends too soon"),
        ('[{"text": "a"},', "ends too soon"),
        ('[\n{"text": "a"}\n{"text": "b"}]', "line 3, byte 16: not valid JSON"),
        ('{"text": broken\n{"text": "b"}\n', "line 1, byte 0: not valid JSON"),
        ('{"text": "a"}\n{"text": ' + "[" * 5000 + "]" * 5000 + "}", "line 2, byte 14: .* nested past the limit"),
        ("[" * 5000, "nested past the limit"),
        (b'[\n{"text": "caf\xe9"}]', "line 2, byte 15: 0xE9"),
    ],
    ids=range(8),
)
def test_bad_json_names_its_place(text, message):
    with pytest.raises(tokcli.InputError, match=message):
        documents(text if isinstance(text, bytes) else text.encode(), input_format="json")


@pytest.mark.parametrize(
    ("input_format", "data"),
    [("json", b'[{"text": "a"}, {"text": "\xe9"}]'), ("csv", b"text\na\n\xe9\n"), ("tsv", b"text\na\n\xe9\n")],
)
def test_every_policy_in_every_format(input_format, data):
    assert read(data, input_format, errors="skip") == ["a"]
    assert read(data, input_format, errors="replace") == ["a", "\ufffd"]
    assert read(data, input_format, errors="bytes") == ["a", "\udce9"]
    assert read(data, input_format, encoding="cp1252") == ["a", "é"]


@pytest.mark.parametrize(
    ("input_format", "text"),
    [
        ("csv", table(ROWS)),
        ("csv", table(ROWS, delimiter=";")),
        ("csv", table(ROWS, delimiter="\t")),
        ("csv", table(ROWS, quoting=csv.QUOTE_ALL)),
        ("csv", "\ufeff" + table(ROWS, lineterminator="\r\n")),
        ("csv", "sep=;\n" + table(ROWS, delimiter=";")),
        ("csv", table([[], ["ID", " Text "], [], *ROWS[1:], ["", ""], []])),
        ("csv", table([[*row, ""] for row in ROWS]).rstrip("\n")),
        ("csv", table([row[1:] for row in ROWS])),
        ("csv", table([row[1:] for row in ROWS], delimiter=";")),
        ("tsv", table(ROWS, delimiter="\t")),
        ("tsv", table([row[::-1] for row in ROWS], delimiter="\t")),
        ("tsv", table(ROWS, delimiter="\t", quoting=csv.QUOTE_ALL)),
    ],
    ids=range(13),
)
def test_tables_in_any_dialect(input_format, text):
    assert read(text, input_format) == TEXTS


@pytest.mark.parametrize(("input_format", "delimiter"), [("csv", ","), ("tsv", "\t")])
def test_hard_strings_in_a_table(input_format, delimiter):
    texts = [text + ending for text in hard_strings(300) for ending in ("", '"')]
    assert read(table([["text", "id"], *((text, 1) for text in texts)], delimiter=delimiter), input_format) == texts


def test_a_tsv_that_is_really_csv():
    assert read("id;text\n1;a, b\n", "tsv") == ["a, b"]


def test_a_title_above_the_header():
    text = "Ferry log;\nMay 2024\n;\n" + table(ROWS, delimiter=";")
    with logging_warnings() as remarks:
        assert read(text, "csv") == TEXTS
    assert remarks == ([], ["<stream>: left out 2 rows above the header"])
    with pytest.raises(tokcli.InputError, match="2 rows above the header"):
        read(text, "csv", field="2", header=True, delimiter=";")
    with pytest.raises(tokcli.InputError, match="line 1 may be a title"):
        read("Ferry log,\na,1\nb,2\n", "csv", field="1")


def test_a_tsv_with_no_header_and_bare_quotes():
    pairs = [line.split("\t") for line in lines_of(CORPORA / "en-fr.tsv")]
    pairs += [['"Open quote', "text"], ['closed"', '"Oui," dit-il.'], ['"Whole."', '"Entier."'], ['5" nail', "a\rb"]]
    text = "".join("\t".join(pair) + "\n" for pair in pairs)
    assert [read(text, "tsv", field=column) for column in "12"] == list(map(list, zip(*pairs, strict=True)))
    with pytest.raises(tokcli.InputError, match="column number from 1 if there is no header"):
        read(text, "tsv")


def test_a_column_number_with_a_header():
    for text in ("First review,n/a\nSecond,4\nThird,5\n", "review,stars\nGood,5\n", "id,text\na,b\n"):
        with pytest.raises(tokcli.InputError, match=r"line 1 may be a header.*header=False"):
            read(text, "csv", field="1")
    assert read("First review,n/a\nSecond,4\n", "csv", field="1", header=False) == ["First review", "Second"]
    assert read(table(ROWS), "csv", field="2") == TEXTS
    assert read(table(ROWS), "csv", field="2", header=False) == ["text", *TEXTS]
    assert read("en,fr\nyes,oui\n", "csv", field="2", header=True) == ["oui"]


def test_rows_that_would_lose_text_are_errors():
    for text, message in [
        ("id,text\n1,a\n2,b, and more\n", "line 3, byte 12: the row has 3 cells"),
        ("id,text\n1,a\n2\n", "line 3, byte 12: the row has 1 cell"),
        ('id,text\n1,"a" b\n', "line 2, byte 8: .* not doubled"),
        ("id,body\n1,a\n", r"only \['id', 'body'\]"),
    ]:
        with pytest.raises(tokcli.InputError, match=message):
            read(text, "csv")
    assert read("id,text\n1,a\n2,b, and more\n3,c\n", "csv", errors="skip") == ["a", "c"]
    with pytest.raises(tokcli.InputError, match="line 2, byte 8: a quote is never closed"):
        read('id,text\n1,"a\n2,b\n3,c\n', "csv", errors="skip")


@pytest.fixture
def parquet(tmp_path):
    columns = {
        "id": range(len(TEXTS)),
        "Text": TEXTS,
        "meta": [{"title": text} for text in TEXTS],
        "holes": [*TEXTS[:-1], None],
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet", row_group_size=4)
    return tmp_path / "a.parquet"


def test_parquet(parquet):
    assert documents(parquet) == documents(parquet, field="2") == documents(parquet, field="meta.title") == TEXTS
    assert documents(parquet.read_bytes(), input_format="parquet") == TEXTS
    assert documents(parquet, field="holes", errors="skip") == TEXTS[:-1]
    for field, message in [("holes", "row 9: .* null"), ("id", "row 1: .* not text"), ("body", "'meta', 'holes'")]:
        with pytest.raises(tokcli.InputError, match=message):
            documents(parquet, field=field)
    with pytest.raises(tokcli.InputError, match="cannot read it as Parquet"):
        documents(parquet.read_bytes()[:-9], input_format="parquet")


def test_each_format_gives_the_same_tokenizer_and_ids(parquet, trained, tmp_path):
    for name, text in {
        "a.jsonl": JSON_LINES,
        "a.json": json.dumps(RECORDS),
        "a.csv": table(ROWS),
        "a.tsv": table(ROWS, delimiter="\t"),
    }.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    paths = list(tmp_path.iterdir())
    assert len(paths) == 5
    assert len({run("encode", path, "-t", trained).out for path in paths}) == 1
    assert len({run("train", path, "--vocab-size", 280, "--min-frequency", 1, "-o", "-").out for path in paths}) == 1


def test_a_missing_extra_gives_the_install_command(parquet, trained, tmp_path):
    (tmp_path / "pyarrow.py").write_text("raise ImportError")
    assert "pip install pyarrow" in refusal("encode", parquet, "-t", trained, env={"PYTHONPATH": str(tmp_path)})
