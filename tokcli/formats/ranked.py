"""A BPE model from ranked tokens, as tiktoken and SentencePiece keep them."""

from array import array
from collections.abc import Iterable
from itertools import compress, groupby
from operator import lt, not_

from tokcli.errors import TokenizerError, quote
from tokcli.kernels.merge_recovery import MAX_TOKEN_LENGTH, last_splits


def recover_merges(vocab: dict[str, int], ranks: dict[str, int]) -> "tuple[array[int], list[str]]":
    """Return the merges' ids in order, and the tokens that no merge makes.

    `ranks` has the tokens that text can become.
    """
    if len(longest := max(ranks, key=len, default="")) > MAX_TOKEN_LENGTH:
        raise TokenizerError(f"the token {quote(longest)} is over the limit of {MAX_TOKEN_LENGTH:,} characters")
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
