"""Trimming takes from a token's offsets only the spaces that the text has."""

import pytest
from support import hf, hub_file, read_json, write_json

import tokcli


@pytest.mark.parametrize("spares_prefix", [True, False])
@pytest.mark.parametrize(
    ("text", "offsets"),
    [
        ("<x>Q", [(0, 3), (3, 4)]),
        ("<x>Quick Q", [(0, 3), (3, 8), (9, 10)]),
        ("<x> Q", [(0, 3), (4, 5)]),
        ("<x>猫", [(0, 3), (3, 4), (3, 4), (3, 4)]),
        ("Quick", [(0, 5)]),
    ],
)
@pytest.mark.quick_cases(2)
def test_a_prefix_space_is_not_trimmed_from_the_text(text, offsets, spares_prefix, tmp_path):
    document = read_json(hub_file("FacebookAI/roberta-base"))
    document["pre_tokenizer"]["add_prefix_space"] = True
    document["post_processor"]["add_prefix_space"] = spares_prefix
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    document["added_tokens"].append({"id": 50265, "content": "<x>", **flags})
    path = write_json(tmp_path / "tokenizer.json", document)
    found = tokcli.load(path).encode_detailed(text)
    assert found.ids == hf(path).encode(text).ids
    assert found.offsets[1:-1] == offsets
