"""The kernels check the tables that they are given."""

import ast
import re
from array import array

import numpy as np
import pytest
from support import ROOT

from tokcli.engine.kernels.backend import native
from tokcli.engine.kernels.blocks import pack
from tokcli.engine.kernels.lowering import lower_model
from tokcli.engine.models.bpe import Bpe

MOVES, APART = [0, 0, 2, 0], [False] * 4


def encoder():
    return native.Encoder([], [], native.WordLevel({"a": 0}, 0), native.SharedCache())


@pytest.mark.parametrize(
    "call",
    [
        lambda: native.PlainScanner([0], [0], [0, 0, 99, 0], APART),
        lambda: native.PlainScanner([0], [7], MOVES, APART),
        lambda: native.PlainScanner([0, 0x200000], [0, 0], MOVES, APART),
        lambda: native.TwoWayScanner([5, 0], [0, 0], [], []),
        lambda: native.TwoWayScanner([0], [200], [], []),
        lambda: native.Bpe([(97, 4, 0)], b"", native.merge_table(b"", set()), {}, None, [], "", "", False, False),
        lambda: native.Bpe([], b"", b"not a table here", {}, None, [], "", "", False, False),
        lambda: native.Bpe([], b"", native.merge_table(bytes(12), set()), {}, None, [], "", "", False, False),
        lambda: native.ByteBpe(lower_model(Bpe({"a": 0}, array("I"))), [0] * 256, b"no units", {}),
        lambda: native.VocabScanner(None, b"not a table"),
        lambda: native.FindTokens({"a": 0}, [(1 << 31, False, False, False, False)], False, [], []),
        lambda: native.ByteLevel(["a"]),
        lambda: native.Rewrite([0, 0x200000], [], [], [""] * 128, bytes, bytes),
        lambda: native.FindTokens({"a": 3}, [], False, [], []),
        lambda: native.Unigram({"a": 3}, [0.0], 0.0, None, [], False),
        lambda: native.last_splits(["a"], b""),
        lambda: native.pack_documents(pack([1]), b"", 4, 0),
        lambda: native.count_text(b"ab", pack([9]), 0, []),
        lambda: native.count_changed(b"ab", pack([2]), 3, b""),
        lambda: encoder().encode(b"ab", pack([9]), 0, False, 0),
        lambda: encoder().encode(b"ab", pack([2, 1]), 0, False, 0),
        lambda: encoder().encode(b"ab", pack([2]), 3, False, 0),
        lambda: native.drop_ids(pack([1]), pack([5]), []),
        lambda: native.Windows(pack([1]), pack([2]), b"", (b"", b""), None, (0, 0, False)),
        lambda: native.Windows(pack([1]), pack([1]), b"", (pack([4, 1, 0, 0]), b""), None, (0, 0, False)),
        lambda: native.best_fit(pack([9]), 8),
        lambda: native.json_rows([(b"", 0, pack([1]), pack([2]))], b""),
        lambda: native.IdFormatter("").spell(pack([1]), pack([1]), b"", b"", True, True),
        lambda: native.Lattice(native.Words(["ab"]), native.Words(["a"])),
        lambda: native.Lattice(native.Words(["a"]), native.Words(["a"])).expected_counts([]),
    ],
)
def test_a_bad_table_is_refused(call):
    with pytest.raises(ValueError, match=r"\w"):
        call()


def test_a_scanner_that_never_matches_still_covers_the_text():
    cut = native.Split(native.PlainScanner([0], [0], MOVES, APART), [True, True])
    assert native.Encoder([cut], [], native.WordLevel({"ab": 5}, 0), native.SharedCache()).encode_text(b"ab") == (
        [5],
        0,
    )


@pytest.mark.parametrize(
    "ids",
    [pack([7, 9]), bytearray(pack([7, 9])), array("I", [7, 9]), np.array([7, 9], np.uint32)],
)
def test_a_view_takes_its_elements_or_their_bytes(ids):
    assert native.row_lists(ids, pack([1, 2])) == [[7], [9]]


@pytest.mark.parametrize(
    "ids",
    [
        pytest.param(bytes(7), id="cut short"),
        pytest.param(memoryview(bytes(9))[1:], id="misaligned"),
        pytest.param(np.arange(4, dtype=np.uint32)[::2], id="scattered"),
        pytest.param(np.ones(2, np.uint64), id="wider"),
        pytest.param(np.ones(2, np.int32), id="signed"),
        pytest.param(np.ones(2, np.float32), id="floats"),
        pytest.param(np.ones(2, ">u4"), id="big-endian"),
        pytest.param([1, 2], id="no buffer"),
    ],
)
def test_a_view_refuses_anything_else(ids):
    with pytest.raises(TypeError, match=r"View\[uint32\]"):
        native.row_lists(ids, pack([1]))


def test_the_stub_gives_each_view_the_type_that_the_kernel_takes():
    views, stubbed, compiled = re.compile(r"View\[(\w+)\]").findall, {}, {}
    for node in ast.parse((ROOT / "tokcli/engine/kernels/_native.pyi").read_text()).body:
        owner, members = (getattr(native, node.name), node.body) if isinstance(node, ast.ClassDef) else (native, [node])
        for function in (member for member in members if isinstance(member, ast.FunctionDef)):
            stubbed[owner, function.name] = views(ast.unparse(function))
            compiled[owner, function.name] = views(getattr(owner, function.name).__doc__ or "")
    assert stubbed == compiled
    assert compiled[native, "widen"] == ["uint16"]
