"""A BPE model from ranked tokens, as tiktoken and SentencePiece keep them."""

from array import array
from collections.abc import Iterable
from itertools import groupby

from tokcli.errors import TokenizerError, quote
from tokcli.kernels.merge_recovery import MAX_TOKEN_LENGTH, last_splits


def recover_merges(vocab: dict[str, int], ranks: dict[str, int]) -> "tuple[array[int], list[str]]":
    """The merges' ids in order, and the tokens that no merge makes. `ranks` has the tokens that text can become."""
    if len(longest := max(ranks, key=len, default="")) > MAX_TOKEN_LENGTH:
        raise TokenizerError(f"the token {quote(longest)} is over the limit of {MAX_TOKEN_LENGTH:,} characters")
    splits = list(zip(ranks.values(), ranks, last_splits(list(ranks), list(ranks.values())), strict=True))
    # Of equal ranks the leftmost goes first, so a run of spaces grows from its start: longer left parts lead.
    merges = sorted((rank, -at, token[:at], token[at:]) for rank, token, at in splits if at)
    if len(set(ranks.values())) < len(ranks):
        _refuse_ties(merges)
    try:
        ids = array("I", [vocab[part] for _, _, left, right in merges for part in (left, right, left + right)])
    except KeyError as error:
        problem = f"{quote(error.args[0])} is part of a token but has no id of its own"
        raise TokenizerError(f"{problem}, which tokcli cannot run exactly; add it to the vocabulary") from None
    return ids, [token for _, token, at in splits if not at and len(token) > 1]


def _refuse_ties(merges: Iterable[tuple[int, int, str, str]]) -> None:
    for _, tied in groupby(merges, lambda merge: merge[0]):
        earlier: dict[str, str] = {}
        for _, _, left, right in tied:
            if right in earlier and len(set(left + earlier[right])) > 1:
                rivals = f"{quote(left + right)} and {quote(earlier[right])} overlap and have the same score"
                raise TokenizerError(f"{rivals}, which tokcli cannot run exactly; give them different scores")
            earlier.setdefault(left, left + right)
