"""Words are split wherever no token could span the place, and so no merge of BPE either.

The parts repeat far more often than long words do, so the word cache has their ids. That matters for Chinese and
Japanese, and for SentencePiece's BPE, which has no split of its own.
"""

import re
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise, product

from tokcli.models.base import Model
from tokcli.models.bpe import Bpe
from tokcli.pipeline.piece import Piece
from tokcli.pipeline.rewrites import CharMap
from tokcli.pipeline.stages import Stages, divide
from tokcli.pipeline.steps import ByteLevel, Split, Step
from tokcli.text.byte_alphabet import ALPHABET, to_bytes, to_text, unspell
from tokcli.text.charset import CharSet

_CHARACTER = re.compile(rb".[\x80-\xbf]*", re.DOTALL)  # or the part of one that a token holds
_EDGE = b"\0"


class VocabSplit(Step):
    """The step that splits between any two characters that stand side by side in no token."""

    def __init__(self, model: Bpe, after: Split | None, *, is_spelled: bool, marker: str = "") -> None:
        """`after` runs first. `marker` is what a space is going to become."""
        self.model, self.after, self.is_spelled, self.marker = model, after, is_spelled, marker

    def apply(self, piece: Piece) -> Iterator[Piece]:
        for word in self.after.apply(piece) if self.after else [piece]:
            cuts = (at for at, pair in enumerate(pairwise(map(to_bytes, word.text)), 1) if self._parts(*pair))
            yield from (word.slice(start, end) for start, end in pairwise((0, *cuts, len(word.text))))

    def _parts(self, left: bytes, right: bytes) -> bool:
        if (left[-1], right[0]) in self._adjacent_pairs:
            return False
        if _is_wide(left) and _is_wide(right):
            edges = (_wide_key(_EDGE, right), _wide_key(left, _EDGE)) if self._edges else ()
            return all(
                key not in self._adjacent_pairs and key not in self._edges for key in (_wide_key(left, right), *edges)
            )
        return not self.after and (left.isascii() or right.isascii()) and not 0x80 <= right[0] < 0xC0

    @cached_property
    def _edges(self) -> set[int]:
        """Under ignore_merges, no part of a word may spell a token that the merges do not make."""
        if not self.model.ignore_merges:
            return set()
        plain = self.model.with_vocab(self.model.vocab)
        plain.ignore_merges = False
        whole = (
            token for token, id_ in plain.pieces.items() if token and plain.tokenize(token) != [(id_, 0, len(token))]
        )
        texts = [to_text(unspell(token)) for token in whole]
        pairs = [(_EDGE, to_bytes(text[0])) for text in texts] + [(to_bytes(text[-1]), _EDGE) for text in texts]
        return {_wide_key(*pair) for pair in pairs if any(map(_is_wide, pair))}

    @cached_property
    def _adjacent_pairs(self) -> set[tuple[int, int] | int]:
        """This holds a hash for two whole characters of several bytes, and else the two bytes that touch."""
        spellings = {to_bytes(self.marker): [to_bytes(self.marker), b" "]}
        tokens = map(unspell if self.is_spelled else to_bytes, self.model.vocab)
        pairs = {pair for token in tokens for pair in pairwise(_CHARACTER.findall(token))}
        return {
            _wide_key(left, right) if _is_wide(left) and _is_wide(right) else (left[-1], right[0])
            for pair in pairs
            for left, right in product(*(spellings.get(char, [char]) for char in pair))
        }


def _is_wide(char: bytes) -> bool:
    return len(char) > 1 and len(to_text(char)) == 1


def _wide_key(left: bytes, right: bytes) -> int:
    """Pairs that share a key are all kept together, which costs a little speed and changes no id."""
    return (ord(left.decode()) << 32 | ord(right.decode())) * 0x9E3779B97F4A7C15 % (1 << 64) >> 45


def with_vocab_split(steps: list[Step], model: Model) -> Stages | None:
    """Return the steps with a `VocabSplit` before the cache, where the model is sure to give the same ids."""
    if not isinstance(model, Bpe) or model.prefix or model.suffix:
        return None
    before_cache, after_cache = divide(steps, None)
    # An unknown character is dropped or fused, after which its neighbours might merge; so none may be unknown.
    if [type(step) for step in after_cache] == [ByteLevel] and isinstance(split := before_cache[-1], Split):
        is_whole = None not in map(model.id_of, ALPHABET) and model.hidden.isdisjoint(ALPHABET)
        return (
            Stages([*before_cache[:-1], VocabSplit(model, split, is_spelled=True)], after_cache) if is_whole else None
        )
    byte_ids = set(model.byte_ids()) if model.byte_fallback else {None}
    if (
        after_cache
        or model.ignore_merges
        or None in byte_ids
        or not byte_ids.isdisjoint(model.merge_ids)
        or (before_cache and isinstance(before_cache[-1], Split))
    ):
        return None
    last = before_cache[-1] if before_cache else None
    if isinstance(last, CharMap) and last.changes == CharSet.of(" ") and len(marker := last.rewrite(" ")) == 1:
        return Stages([*before_cache[:-1], VocabSplit(model, None, is_spelled=False, marker=marker)], [last])
    return Stages([*before_cache, VocabSplit(model, None, is_spelled=False)], [])
