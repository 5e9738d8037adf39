"""BPE as fastBPE, subword-nmt and XLM apply it: merges act on strings, and the vocabulary is consulted last."""

from functools import cached_property
from heapq import heapify, heappop, heappush

from tokcli.models.base import Model, Token

WORD_END = "</w>"


class FastBpe(Model):
    """Unlike `Bpe`, it may merge through, or into, strings that have no id; those become unknown."""

    ends_apart = False  # as in a tokenizer that was pickled without it

    def __init__(
        self, vocab: dict[str, int], merges: list[tuple[str, str]], unk_token: str | None, *, ends_apart: bool = False
    ) -> None:
        """With `ends_apart`, the end of a word starts as a symbol by itself."""
        super().__init__(vocab, unk_token)
        self.ends_apart = ends_apart
        self.merges = merges

    @cached_property
    def _ranks(self) -> dict[tuple[str, str], int]:
        return {pair: rank for rank, pair in enumerate(self.merges)}

    def merges_applied(self, word: str) -> list[tuple[int, str, str, str]]:
        """Return the rank, the two parts and the result of each merge, in the order that `tokenize` makes them."""
        ranks: list[int] = []
        self.tokenize(word, ranks)
        return [(rank, *self.merges[rank], "".join(self.merges[rank])) for rank in ranks]

    def tokenize(self, word: str, applied: list[int] | None = None) -> list[Token]:
        symbols = [*word, WORD_END] if self.ends_apart else [*word[:-1], word[-1] + WORD_END]
        ranks, count = self._ranks, len(symbols)
        symbols.append("")  # "" stands beyond both ends, and for what is merged
        after = list(range(1, count + 2))
        before = list(range(-1, count))
        queue = [(ranks[pair], at) for at in range(count) if (pair := (symbols[at], symbols[at + 1])) in ranks]
        heapify(queue)
        while queue:
            # A round merges every occurrence of one pair before any new pair competes.
            rank = queue[0][0]
            merged: list[int] = []
            while queue and queue[0][0] == rank:
                at = heappop(queue)[1]
                if (symbols[at], symbols[after[at]]) == self.merges[rank]:
                    symbols[at], symbols[after[at]] = "".join(self.merges[rank]), ""
                    after[at] = after[after[at]]
                    before[after[at]] = at
                    merged += (before[at], at)
                    if applied is not None:
                        applied.append(rank)
            for at in merged:
                if at >= 0 and (pair := (symbols[at], symbols[after[at]])) in ranks:
                    heappush(queue, (ranks[pair], at))
        if self.ends_apart and symbols[count - 1]:
            symbols[before[count - 1]] += symbols[count - 1]
            symbols[count - 1] = ""
        return [(self._id_of(symbols[at]), at, min(after[at], len(word))) for at in range(count) if symbols[at]]

    def _id_of(self, symbol: str) -> int:
        return self.pieces[symbol] if symbol in self.pieces else self.require_unk_id(symbol)
