"""The comparison of two tokenizers, which `inspect` and `convert` share with saving."""

from tokcli.formats.equivalence import Comparison, encode_or_none, shrunk, spelled_row, vocabulary_difference

__all__ = ["Comparison", "encode_or_none", "shrunk", "spelled_row", "vocabulary_difference"]
