"""A valid table is read by its standard, whatever its cells hold."""

import csv
import io
import json
import random

import pyarrow
import pyarrow.csv
import pytest
from in_memory import documents
from support import call, id_rows, using_backend

import tokcli
from tokcli.corpus.options import ReadOptions
from tokcli.corpus.reader import Reader
from tokcli.corpus.sources import Source
from tokcli.engine.kernels.records import cell_texts, records_end, rows_end

PIECES = ["a", "word", " ", " ", ",", ";", "; ", "\t", "|", '"', '""', "\n", "\r\n", "\r", "é猫", "1", "2.5", "'", "\\"]


def by_csv(rows, **dialect):
    stream = io.StringIO()
    csv.writer(stream, **dialect).writerows(rows)
    return stream.getvalue().encode()


def by_pyarrow(rows, names, delimiter):
    stream, columns = io.BytesIO(), list(zip(*rows, strict=True))
    options = pyarrow.csv.WriteOptions(include_header=names is not None, delimiter=delimiter)
    pyarrow.csv.write_csv(pyarrow.table(columns, names=names or list(map(str, range(len(columns))))), stream, options)
    return stream.getvalue()


@pytest.mark.parametrize("by_name", [True, False])
@pytest.mark.parametrize("writer", ["csv", "csv, all quoted", "pyarrow", "pyarrow, tabs"])
@pytest.mark.quick_cases(2)
def test_random_tables_come_back_or_are_refused_as_ambiguous(writer, by_name):
    rng, refused, trials = random.Random(f"{writer} {by_name}"), 0, 400
    for _ in range(trials):
        width, pieces = rng.randint(1, 4), rng.sample(PIECES, rng.randint(1, 8))
        rows = [
            ["".join(rng.choices(pieces, k=rng.randint(0, 5))) for _ in range(width)] for _ in range(rng.randint(1, 9))
        ]
        column, names = rng.randrange(width), [f"name{at}" for at in range(width)] if by_name else None
        if writer.startswith("csv"):
            data = by_csv([names] * by_name + rows, quoting=csv.QUOTE_ALL if "all" in writer else csv.QUOTE_MINIMAL)
        else:
            data = by_pyarrow(rows, names, "\t" if "tabs" in writer else ",")
        options = {"field": names[column]} if by_name else {"field": str(column + 1), "header": False}
        options |= {"input_format": "tsv" if "tabs" in writer else "csv", "block_size": rng.choice([5, 1 << 20])}
        try:
            found = documents(data, **options)
        except tokcli.InputError as error:
            refused += 1
            assert "ambiguous" in str(error), data
            found = documents(data, delimiter=",", **options)
        assert found == [row[column] for row in rows], data
    assert refused < trials / 20


def test_another_delimiter_inside_quotes_is_text():
    assert documents(b'1,"a; b; c"\n2,"d; e; f"\n', input_format="csv", field="2") == ["a; b; c", "d; e; f"]


def test_a_quoted_line_end_is_kept():
    assert documents(b'id,text\r\n1,"a\r\nb"\r\n', input_format="csv") == ["a\r\nb"]


def test_the_delimiter_settles_an_ambiguous_table():
    options = {"input_format": "csv", "field": "1", "header": False}
    with pytest.raises(tokcli.InputError, match=r"ambiguous.*delimiter"):
        documents(b"a;b\nc;d\n", **options)
    assert documents(b"a;b\nc;d\n", delimiter=";", **options) == ["a", "c"]
    assert documents(b"a;b\nc;d\n", delimiter=",", **options) == ["a;b", "c;d"]


@pytest.mark.parametrize("data", [b"Hello, you;Bonjour, toi\n", b"a;b\n" * 9, b"a|b;c\n" * 9, b"Hello, you\nBye\n"])
def test_a_delimiter_is_not_guessed_for_a_column_number(data):
    with pytest.raises(tokcli.InputError, match=r"ambiguous.*delimiter"):
        documents(data, input_format="csv", field="1")


def test_the_only_delimiter_that_fits_is_known():
    assert documents(b"Hello, you;Bonjour, toi\nBye;Salut\n", input_format="csv", field="1") == ["Hello, you", "Bye"]
    assert documents(b"a;b\nc;d\n", input_format="csv", field="2") == ["b", "d"]


def test_empty_rows_pass_a_strict_run(trained, tmp_path):
    (tmp_path / "a.csv").write_text("id,text\n1,a\n\n,\n,\n")
    assert call("encode", tmp_path / "a.csv", "-t", trained, "--format", "tokens", "--strict").out == "a\n"


def test_the_table_kernels_give_what_python_does():
    rng, parts = (
        random.Random(0),
        [b"a", b"bc", b",", b",", b'"', b'""', b'"x,\n"', b"\n", b"\r\n", b"\r", b" ", b"\xff"],
    )
    samples = [b"".join(rng.choices(parts, k=rng.randint(0, 9))) for _ in range(6000)]

    regular = [data for data in samples if data and cell_texts(data, ",", [1, 0], 2, 5)]
    assert len(regular) > 100

    def results():
        yield from ((rows_end(data, ",", False), rows_end(data, ",", True)) for data in samples)
        options = ReadOptions("csv", field="b", target_field="a", delimiter=",")
        for data in regular:
            source = Source.of_stream(io.BytesIO(b"a,b\n" + data))
            for block in (unparsed.parse() for unparsed in Reader(options).blocks(source)):
                yield list(block.documents.texts()), list(block.origins[0].lines)

    native = list(results())
    with using_backend("python"):
        assert list(results()) == native


def test_the_json_kernels_equal_their_definitions():
    rng = random.Random(0)

    def outcome(data, size):
        try:
            return documents(data, input_format="json", block_size=size)
        except tokcli.InputError as error:
            return str(error)

    for _ in range(400):
        records = [{"n": [1, {"text": "]"}], "text": "".join(rng.choices([*PIECES, "]", "}"], k=4))} for _ in range(4)]
        data = bytearray(json.dumps(records, indent=rng.choice([None, 1]), ensure_ascii=rng.random() < 0.5).encode())
        if is_damaged := rng.random() < 0.5:
            data[rng.randrange(len(data))] = rng.choice(b'[]{},"\\ x')
        data, size, end = bytes(data), rng.choice([9, 60, 1 << 20]), rng.randrange(len(data))
        native = outcome(data, size), records_end(data[:end], False), records_end(data[1:end], True)
        with using_backend("python"):
            assert (outcome(data, size), records_end(data[:end], False), records_end(data[1:end], True)) == native
        assert is_damaged or native[0] == [record["text"] for record in records]


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
def test_rows_that_end_with_cr_may_have_lf_in_their_cells(trained, tmp_path, name):
    (tmp_path / name).write_bytes(b'id,text\r1,"two\nlines"\r2,one\r'.replace(b",", b"," if "csv" in name else b"\t"))
    assert id_rows(call("encode", tmp_path / name, "-t", trained).out) == tokcli.load(trained).encode_batch(
        ["two\nlines", "one"]
    )
