"""Merges for a vocabulary that has none: tiktoken's and SentencePiece's join whichever pair makes the best token.

Whatever surrounds a token's text, the steps that build the token are those that its text takes alone. So only one
of its splits is ever used, and a list of those splits gives the same ids.
"""

from array import array
from collections.abc import Sequence

from tokcli.kernels.backend import is_native, native
from tokcli.kernels.blocks import pack, unpack
from tokcli.models.bpe import Bpe
from tokcli.text.byte_alphabet import ALPHABET

MAX_TOKEN_LENGTH = 4096
_NEVER = 0xFFFFFFFF


def plain_rank_file(data: bytes) -> Bpe | None:
    """This is a short cut to what formats/tiktoken/ranks.py makes of a file. It gives None if the file is unusual."""
    found = native.plain_rank_file(data, list(map(ord, ALPHABET))) if is_native() else None
    return Bpe(found[0], array("I", found[1])) if found else None


def last_splits(tokens: Sequence[str], ranks: Sequence[int]) -> Sequence[int]:
    """Return for each token the length of the left part of the merge that makes it, or 0 if none does.

    The lowest rank goes first, and the leftmost of equal ranks.
    """
    if is_native():
        return unpack(native.last_splits(list(tokens), pack(ranks)))
    rank_of = dict(zip(tokens, ranks, strict=True))
    return array("I", (_last_split(token, rank_of) for token in tokens))


def _last_split(token: str, rank_of: dict[str, int]) -> int:
    parts = list(token)
    ranks = [rank_of.get(token[at : at + 2], _NEVER) for at in range(len(token) - 1)]
    while len(parts) > 2:
        at = ranks.index(min(ranks))
        if ranks.pop(at) == _NEVER:
            return 0
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
        for pair in (at - 1, at):
            if 0 <= pair < len(ranks):
                ranks[pair] = rank_of.get(parts[pair] + parts[pair + 1], _NEVER)
    return len(parts[0]) if len(parts) == 2 else 0
