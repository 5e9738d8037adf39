"""Merges as they are written, to merges as ids."""

from array import array

from tokcli.kernels.backend import is_native, native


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
