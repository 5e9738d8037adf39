"""A short cut through the bulk of a tokenizer.json, which is most of a command's start-up.

It gives what formats/model_json.py makes of the parsed file, without an object for each merge.
"""

from array import array
from itertools import compress, count
from math import isnan
from typing import NamedTuple

from tokcli.engine.kernels.backend import is_native, native
from tokcli.engine.models.unigram import parse_score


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


def split_merge(merge: object) -> list[str] | None:
    """Return the two parts of `["a", "b"]` or `"a b"`."""
    parts = merge.split(" ") if isinstance(merge, str) else merge
    is_pair = isinstance(parts, list) and len(parts) == 2 and all(isinstance(part, str) for part in parts)
    return parts if is_pair and isinstance(parts, list) else None


def resolve_merges(vocab: dict[str, int], merges: list[object], prefix: str) -> "array[int]":
    """Left, right and result for each merge, up to the first that is malformed or not in the vocabulary."""
    if is_native():
        return array("I", native.resolve_merges(vocab, merges, len(prefix)))
    ids = array("I")
    for merge in merges:
        try:
            left, right = split_merge(merge) or []
            ids.extend((vocab[left], vocab[right], vocab[left + right[len(prefix) :]]))
        except (KeyError, ValueError):
            break
    return ids
