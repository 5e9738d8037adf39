"""What a call is given to encode: texts or pairs, each of them a string or a list of words."""

from collections.abc import Iterable
from itertools import accumulate, chain
from typing import Any, NamedTuple

from tokcli.errors import UsageError, quote
from tokcli.kernels.blocks import pack, unpack
from tokcli.kernels.strings import total_length
from tokcli.runtime.aligner import Aligned
from tokcli.runtime.encoder import Encoded


class Examples(NamedTuple):
    """The input of one call, flattened to a list of strings, with what is needed to regroup them."""

    strings: list[str]  # Each is encoded by itself.
    characters: int
    sizes: bytes = b""  # This counts the texts of each example, and is empty if each has one.
    word_counts: list[int] | None = None  # This counts the strings of each text, if texts are lists of words.

    @classmethod
    def of(cls, items: Iterable[Any], is_split_into_words: bool = False, *, is_strict: bool = False) -> "Examples":
        """With `is_strict`, a single text may not stand in a list of its own, as in HF."""
        if isinstance(items, str):
            raise UsageError("a batch is a list of texts, not one text; put it in a list")
        listed = list(items)
        if is_split_into_words:
            return cls._of_words(listed)
        if (characters := total_length(listed)) is not None:
            return cls(listed, characters)
        texts, sizes = cls._ungrouped(listed, [isinstance(item, tuple | list) for item in listed], is_strict)
        return cls.of_strings(texts)._replace(sizes=sizes)

    @classmethod
    def of_strings(cls, strings: list[Any]) -> "Examples":
        if (characters := total_length(strings)) is None:
            raise UsageError(f"expected a string, found {quote(next(s for s in strings if not isinstance(s, str)))}")
        return cls(strings, characters)

    @staticmethod
    def _ungrouped(items: list[Any], is_group: list[bool], is_strict: bool) -> tuple[list[Any], bytes]:
        groups = [item if is_so else (item,) for item, is_so in zip(items, is_group, strict=True)]
        sizes = list(map(len, groups))
        if not set(sizes) <= {1, 2} or (is_strict and sizes.count(2) < sum(is_group)):
            raise UsageError(
                "each item of a batch is a text or a pair of texts; for words, add is_split_into_words=True"
            )
        return list(chain.from_iterable(groups)), bytes(sizes) if 2 in sizes else b""

    @classmethod
    def _of_words(cls, items: list[Any]) -> "Examples":
        is_pair = [
            isinstance(item, tuple | list) and bool(item) and isinstance(item[0], tuple | list) for item in items
        ]
        texts, sizes = cls._ungrouped(items, is_pair, True)
        for text in texts:
            if not isinstance(text, tuple | list):
                raise UsageError(f"expected a list of words, found {quote(text)}; or leave out is_split_into_words")
        return cls.of_strings(list(chain.from_iterable(texts)))._replace(sizes=sizes, word_counts=list(map(len, texts)))

    def by_text(self, encoded: Encoded) -> Encoded:
        """Make one row of the rows of each text's words."""
        if self.word_counts is None:
            return encoded
        ends = map((0, *unpack(encoded.rows.ends)).__getitem__, accumulate(self.word_counts))
        return encoded._replace(rows=encoded.rows._replace(ends=pack(ends)))

    def aligned_by_text(self, aligned: Aligned) -> Aligned:
        """As in HF, a token's word id is its word's place in the list, and its offsets count within that word."""
        if self.word_counts is None:
            return aligned
        import numpy as np

        counts = np.array(self.word_counts, np.int64)
        starts = np.cumsum(counts) - counts
        places = np.arange(len(self.strings)) - np.repeat(starts, counts)
        lengths = np.diff(np.frombuffer(aligned.encoded.rows.ends, np.uint32).astype(np.int64), prepend=0)
        is_plain = (b"\0" not in aligned.is_plain[at : at + count] for at, count in zip(starts, counts, strict=True))
        return aligned._replace(
            encoded=self.by_text(aligned.encoded),
            word_ids=np.repeat(places, lengths).astype(np.uint32).tobytes(),
            is_plain=bytes(is_plain),
        )
