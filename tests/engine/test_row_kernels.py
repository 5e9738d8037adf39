"""The kernels that fit, pack and spell rows equal their definitions."""

import random
from itertools import accumulate

import orjson
import pytest
from support import using_backend

import tokcli
from tokcli.engine.kernels.backend import native
from tokcli.engine.kernels.blocks import pack
from tokcli.engine.kernels.rows import Column, Kind, Rows, json_rows
from tokcli.engine.kernels.windows import (
    BOS,
    EOS,
    INSERTED,
    NONE,
    OVERFLOWS,
    OWN,
    SIDES,
    STRATEGIES,
    Admission,
    Truncation,
    Values,
    new_windows,
    value_lists,
)
from tokcli.rows.packing import best_fit

PATTERNS = [
    (pack([INSERTED, 5, 0, OWN]), pack([1, OWN, INSERTED, NONE, 0, OWN, 0, 3, INSERTED, 4])),
    (pack([BOS, 1, 0, OWN, EOS, 2]), pack([BOS, 1, 0, OWN, INSERTED, 7, 1, OWN, EOS, 1])),
    (pack([BOS, 1, INSERTED, 5, 0, 9, EOS, 1]), pack([1, OWN, 0, OWN, INSERTED, 7, EOS, 2])),
]


def outcome(arguments, seed, backend):
    rng, (texts, _, patterns, *_) = random.Random(seed), arguments
    try:
        windows = new_windows(*arguments)
    except tokcli.TokcliError as error:
        return str(error)
    assert isinstance(windows, native.Windows) == (backend == "native")
    windows.pad(rng.choice([0, windows.longest, 9]), rng.random() < 0.5)
    results = [windows.longest, windows.common_length(), windows.first_rows(), windows.row_ends()]
    results += [windows.too_short, windows.too_long]
    for width in (1, 2):
        own, firsts = (pack(rng.choices(range(3000), k=texts.total * width)) for _ in range(2))
        values = Values(patterns, own, rng.choice([b"", firsts]), width, 7)
        results += [windows.packed(values), column := windows.gather([values] * width)]
        if width == 1 or -1 not in memoryview(column).cast("q"):
            results.append(value_lists(column, windows.row_ends(), width))
    return results


@pytest.mark.parametrize("first_seed", range(0, 3000, 500))
def test_windows(first_seed):
    for seed in range(first_seed, first_seed + 500):
        rng = random.Random(seed)
        sizes = rng.choice([b"", bytes(rng.choices([1, 2], k=rng.randint(1, 3)))])
        texts = Rows.of([rng.choices([1, 2, 8], k=rng.randrange(12)) for _ in range(sum(sizes) or rng.randint(0, 3))])
        cut = Truncation(rng.randint(1, 14), rng.choice([0, 0, 1, 3]), rng.choice(STRATEGIES), rng.choice(SIDES))
        admission = Admission(rng.choice(OVERFLOWS), rng.choice([0, 0, 3]), rng.random() < 0.3)
        arguments = texts, sizes, rng.choice(PATTERNS), cut if seed % 5 else None, admission
        found = outcome(arguments, seed, "native")
        with using_backend("python"):
            assert found == outcome(arguments, seed, "python"), seed


def test_best_fit():
    assert best_fit(pack([2, 5, 4, 3]), 7).lists() == [[0, 1], [2, 3]]
    for seed in range(300):
        rng = random.Random(seed)
        capacity = rng.choice([1, 7, 30, 1000])
        lengths = pack(rng.choices(range(rng.randint(1, capacity + 1)), k=rng.randrange(80)))
        found = best_fit(lengths, capacity)
        with using_backend("python"):
            assert found == best_fit(lengths, capacity), seed


def test_json_rows(backend):
    rng, alphabet = random.Random(0), [*map(chr, range(0x24)), *"\\/\x7fé猫\u2028🌶"]
    makers = {
        Kind.INTEGERS: lambda: rng.choice([0, -100, 9, (1 << 31) - 1, -(1 << 31)]),
        Kind.OPTIONAL: lambda: rng.choice([None, 0, 123456]),
        Kind.SPANS: lambda: list(accumulate(rng.choices(range(999), k=2))),
        Kind.STRINGS: lambda: "".join(rng.choices(alphabet, k=rng.randrange(4))),
        Kind.JSON: lambda: {"a": [None, "\n"]},
    }
    for kind, make in makers.items():
        values = [[make() for _ in range(rng.randrange(5))] for _ in range(200)]
        column, (opening, closing) = Column.of_values(kind, values), (b"", b"") if kind is Kind.JSON else (b"[", b"]")
        expected = b"".join(orjson.dumps([row, row]) + b"\n" for row in values)
        assert json_rows([(b"[" + opening, column), (closing + b"," + opening, column)], closing + b"]\n") == expected
        assert column.values() == values
