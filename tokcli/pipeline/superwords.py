"""Superword BPE in two phases, so that the word cache works for it too.

Such a tokenizer hands its model whole phrases, or *chunks*, which hardly repeat. But none of its early merges spans the
start of a word. Since the merge of lowest rank always comes first, a chunk reaches the same state as its words do by
themselves under the early merges. That state comes from the cache, and only the late merges see the whole chunk.
"""

from typing import NamedTuple

from tokcli.models.base import Model
from tokcli.models.bpe import Bpe
from tokcli.pipeline.stages import unsplit_marker
from tokcli.pipeline.steps import ByteLevel, Step
from tokcli.pipeline.vocab_split import VocabSplit
from tokcli.text.byte_alphabet import ALPHABET

_SPACE = ALPHABET[ord(" ")]
_WHITE_SPACE = frozenset(ALPHABET[byte] for byte in b" \t\n\v\f\r")


class Phases(NamedTuple):
    """A superword model as two: the early merges, which stay within words, and the late ones."""

    early: Bpe
    late: Bpe

    @property
    def word_split(self) -> VocabSplit:
        return split_for(self.early)


def split_for(model: Bpe) -> VocabSplit:
    """Return the step that cuts bytes wherever none of this byte-level model's tokens could span the place."""
    return VocabSplit(model, None, is_spelled=True)


def phases_of(steps: list[Step], model: Model) -> Phases | None:
    """Divide the merges, if the steps end in ByteLevel and leave the words of a phrase together."""
    if not (steps and isinstance(steps[-1], ByteLevel) and spells_every_byte(model) and unsplit_marker(steps)):
        return None
    assert isinstance(model, Bpe)
    merges, tokens = model.merge_ids, model.tokens  # Each merge is three ids: left, right and result.
    pairs = list(zip(merges[::3], merges[1::3], strict=True))
    if len(set(pairs)) < len(pairs):  # A pair that is listed twice has only its later rank.
        return None
    count = next(
        (at for at, (left, right) in enumerate(pairs) if _joins_words(tokens[left], tokens[right])), len(pairs)
    )
    early_merges, late_merges = merges[: 3 * count], merges[3 * count :]
    early_vocab = {char: model.vocab[char] for char in ALPHABET} | {tokens[id_]: id_ for id_ in early_merges[2::3]}
    early = model.with_merges(early_vocab, early_merges)
    early.ignore_merges = False
    # In a list that is out of order, a late merge can make a token that an early one is waiting for.
    is_in_order = set(late_merges[2::3]).isdisjoint(early_merges)
    late = early.with_merges(early_vocab, late_merges if is_in_order else merges)
    return Phases(early, late)


def spells_every_byte(model: Model) -> bool:
    """Only then does a part of a word start from the same symbols as it does within the word."""
    if not isinstance(model, Bpe) or model.prefix or model.suffix or model.hidden:
        return False
    return all(char in model.vocab for char in ALPHABET)


def _joins_words(left: str, right: str) -> bool:
    return right.startswith(_SPACE) and left[-1:] not in _WHITE_SPACE
