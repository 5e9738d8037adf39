"""A short cut through the bulk of a tokenizer.json, which is most of a command's start-up.

It gives what formats/hf/model_json.py makes of the parsed file, without an object for each merge.
"""

from array import array
from itertools import compress, count
from math import isnan
from typing import NamedTuple

from tokcli.kernels.backend import is_native, native
from tokcli.models.unigram import parse_score


class Tables(NamedTuple):
    """The vocabulary and the merges or scores of a tokenizer.json, as the kernel has read them."""

    vocab: dict[str, int]
    merge_ids: "array[int]"  # as they are where the model has no prefix
    # Unigram's.
    entries: list[str]
    decimals: list[str]
    scores: list[float]


def lift_tables(data: bytes) -> tuple[bytes, Tables] | None:
    """Return the file with an empty vocabulary and no merges, and those. None where they are faulty or unusual."""
    if not (lifted := is_native() and native.lift_tables(data)):
        return None
    rest, vocab, merge_ids, entries, decimals, scores = lifted
    try:
        for at in list(compress(count(), map(isnan, scores))):
            scores[at] = parse_score(decimals[at])
    except (ValueError, IndexError):
        return None
    return rest, Tables(vocab, array("I", merge_ids), entries, decimals, scores)
