"""A BPE model from ranked tokens, as tiktoken and SentencePiece keep them.

They have no merges, and join whichever pair makes the best token. Whatever surrounds a token's text, the steps that
build the token are those that its text takes alone. So only one of its splits is ever used, and a list of those splits
gives the same ids.
"""

from array import array
from collections.abc import Iterable, Sequence
from itertools import compress, groupby
from operator import lt, not_

from tokcli.core.errors import TokenizerError, quote
from tokcli.engine.kernels.backend import is_native, native
from tokcli.engine.kernels.blocks import pack, unpack
from tokcli.engine.models.bpe import Bpe
from tokcli.engine.text.byte_alphabet import ALPHABET

_MAX_TOKEN_LENGTH = 4096
_NEVER = 0xFFFFFFFF


def plain_rank_file(data: bytes) -> Bpe | None:
    """This is a short cut to what formats/tiktoken.py makes of a file. It gives None if the file is unusual."""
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


def recover_merges(vocab: dict[str, int], ranks: dict[str, int]) -> "tuple[array[int], list[str]]":
    """Return the merges' ids in order, and the tokens that no merge makes.

    `ranks` has the tokens that text can become.
    """
    if len(longest := max(ranks, key=len, default="")) > _MAX_TOKEN_LENGTH:
        raise TokenizerError(f"the token {quote(longest)} is over the limit of {_MAX_TOKEN_LENGTH:,} characters")
    tokens, values = list(ranks), list(ranks.values())
    splits = last_splits(tokens, values)
    made: Iterable[tuple[str, int]] = zip(tokens, splits, strict=True)
    if not all(map(lt, values, values[1:])):
        # Of equal ranks the leftmost goes first, so a run of spaces grows from its start: longer left parts lead.
        merges = sorted((ranks[token], -at, token[:at], token[at:]) for token, at in made if at)
        _refuse_ties(merges)
        made = [(left + right, len(left)) for _, _, left, right in merges]
    try:
        ids = array("I", [vocab[part] for token, at in made if at for part in (token[:at], token[at:], token)])
    except KeyError as error:
        problem = f"{quote(error.args[0])} is part of a token but has no id of its own"
        raise TokenizerError(f"{problem}, which tokcli cannot run exactly; add it to the vocabulary") from None
    return ids, [token for token in compress(tokens, map(not_, splits)) if len(token) > 1]


def _refuse_ties(merges: Iterable[tuple[int, int, str, str]]) -> None:
    for _, tied in groupby(merges, lambda merge: merge[0]):
        earlier: dict[str, str] = {}
        for _, _, left, right in tied:
            if right in earlier and len(set(left + earlier[right])) > 1:
                rivals = f"{quote(left + right)} and {quote(earlier[right])} overlap and have the same score"
                raise TokenizerError(f"{rivals}, which tokcli cannot run exactly; give them different scores")
            earlier.setdefault(left, left + right)
