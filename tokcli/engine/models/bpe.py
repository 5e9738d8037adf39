"""Byte-pair encoding: start from characters and apply the merge of lowest rank, leftmost first.

With the merges (a, a) and (aa, b), "aaab" goes from a a a b to aa a b, and stops there.

Dropout is seeded. Its generator is SplitMix64, which C++ repeats bit for bit.
"""

from array import array
from collections.abc import Iterator
from functools import cached_property
from heapq import heapify, heappop, heappush
from itertools import compress

from tokcli.engine.models.base import Model, Token

WORD_END = "</w>"

_MASK = (1 << 64) - 1
_MERGED_AWAY = -1


def mix(value: int) -> int:
    value &= _MASK
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK
    return value ^ value >> 31


class Dropout:
    """Decides at random which merges are skipped, in a way that a seed and a document's number repeat."""

    def __init__(self, probability: float, seed: int) -> None:
        self.threshold = round(probability * (1 << 32))
        self.seed = seed & _MASK
        self._state = 0

    def copy(self, seed_offset: int = 0) -> "Dropout":
        return Dropout(self.threshold / (1 << 32), self.seed + seed_offset)

    def begin_document(self, number: int) -> None:
        """Each document has its own stream, so the result does not depend on how work is shared."""
        self._state = mix(mix(self.seed) + number)

    def skips(self) -> bool:
        self._state = self._state + 0x9E3779B97F4A7C15 & _MASK
        return mix(self._state) >> 32 < self.threshold


class Bpe(Model):
    """A BPE model, whose merges are held as the ids of a left token, a right token and their result."""

    def __init__(
        self,
        vocab: dict[str, int],
        merge_ids: "array[int]",
        *,
        unk_token: str | None = None,
        prefix: str = "",
        suffix: str = "",
        fuse_unk: bool = False,
        byte_fallback: bool = False,
        ignore_merges: bool = False,
        dropout: float = 0.0,
    ) -> None:
        """`merge_ids` holds three ids for each merge, in order of rank: left, right and result."""
        super().__init__(vocab, unk_token)
        self.merge_ids = merge_ids
        self.prefix = prefix
        self.suffix = suffix
        self.fuse_unk = fuse_unk
        self.byte_fallback = byte_fallback
        self.ignore_merges = ignore_merges
        self.dropout = dropout

    @property
    def merges(self) -> list[tuple[str, str]]:
        lefts, rights = (map(self.tokens.__getitem__, self.merge_ids[side::3]) for side in (0, 1))
        return list(zip(lefts, rights, strict=True))

    @property
    def hidden_ids(self) -> list[int]:
        return [self.vocab[token] for token in self.hidden]

    def within_reach(self, tokens: list[str]) -> list[str]:
        """As a rule no merge makes a special token. The model then stays as it is, with its cached tables."""
        own = [token for token in tokens if self.id_of(token) is not None]
        if self.ignore_merges or not own:
            return own

        def are_made() -> bytes:
            results, longest = set(self.merge_ids[2::3]), len(self.prefix) + 1 + len(self.suffix)
            return bytes(len(token) <= longest or self.id_of(token) in results for token in own)

        return list(compress(own, self.derived(ascii(["made", own]).encode(), are_made)))

    def with_merges(self, vocab: dict[str, int], merge_ids: "array[int]") -> "Bpe":
        model = self.with_vocab(vocab)
        model.merge_ids = merge_ids
        return model

    def tokenize(self, word: str, dropout: Dropout | None = None) -> list[Token]:
        if self.ignore_merges and dropout is None and word in self.pieces:
            return [(self.pieces[word], 0, len(word))]
        return self._merge(self._symbols(word), dropout)

    def merges_applied(self, word: str) -> list[tuple[int, str, str, str]]:
        """Return the rank, the two parts and the result of each merge, in the order that `tokenize` makes them."""
        ranks: list[int] = []
        if not (self.ignore_merges and word in self.pieces):
            self._merge(self._symbols(word), None, applied=ranks)
        triples = (self.merge_ids[3 * rank : 3 * rank + 3] for rank in ranks)
        return [(rank, *map(self.tokens.__getitem__, ids)) for rank, ids in zip(ranks, triples, strict=True)]  # type: ignore[misc]

    def count_dropped(self, word: str) -> int:
        if self.unk_token is not None or (self.ignore_merges and word in self.pieces):
            return 0
        return sum(not self._ids_of(symbol) for symbol in self._spellings(word))

    def ids_for(self, token: str) -> list[int]:
        return super().ids_for(token.removeprefix(self.prefix).removesuffix(self.suffix))

    def last_merge(self, token: str) -> tuple[int, int] | None:
        """Return the two tokens that this one is made from when its own text is encoded, if it is made at all."""
        continues, ends = token.startswith(self.prefix), token.endswith(self.suffix)
        text = token.removeprefix(self.prefix).removesuffix(self.suffix)
        spellings = [self.prefix * (continues or at > 0) + char for at, char in enumerate(text)]
        spellings[-1:] = [spelling + self.suffix * ends for spelling in spellings[-1:]]
        if not all(spelling in self.vocab for spelling in spellings):
            return None
        symbols = [(self.vocab[spelling], at, at + 1) for at, spelling in enumerate(spellings)]
        parts = tuple(part[0] for part in self._merge(symbols, None, stop_before=self.vocab[token]))
        return (parts[0], parts[1]) if parts in self._ranks else None

    def triples(self) -> Iterator[tuple[int, int, int]]:
        return zip(self.merge_ids[::3], self.merge_ids[1::3], self.merge_ids[2::3], strict=True)

    @cached_property
    def _ranks(self) -> dict[tuple[int, int], int]:
        hidden = set(self.hidden_ids)
        triples = enumerate(self.triples())
        return {(left, right): rank for rank, (left, right, result) in triples if result not in hidden}

    def _spellings(self, word: str) -> list[str]:
        symbols = [word[0], *(self.prefix + char for char in word[1:])]
        symbols[-1] += self.suffix
        return symbols

    def _ids_of(self, symbol: str) -> list[int]:
        # As in HF, the fallback spells out the prefix and the suffix too.
        return [self.pieces[symbol]] if symbol in self.pieces else self._fallback_ids(symbol)

    def _symbols(self, word: str) -> list[Token]:
        symbols: list[Token] = []
        unknown: list[Token] = []  # held back until a known character; in HF, fallback bytes overtake it
        for index, symbol in enumerate(self._spellings(word)):
            if symbol in self.pieces:
                symbols += (*unknown, (self.pieces[symbol], index, index + 1))
                unknown = []
            elif ids := self._ids_of(symbol):
                symbols += [(id_, index, index + 1) for id_ in ids]
            elif unknown and self.fuse_unk:
                unknown = [(unknown[0][0], unknown[0][1], index + 1)]
            elif self.unk_token is not None:
                symbols += unknown
                unknown = [(self.require_unk_id(word[index]), index, index + 1)]
        return symbols + unknown

    def _merge(
        self,
        symbols: list[Token],
        dropout: Dropout | None,
        stop_before: int | None = None,
        applied: list[int] | None = None,
    ) -> list[Token]:
        ranks, count = self._ranks, len(symbols)
        ids = [symbol[0] for symbol in symbols] + [_MERGED_AWAY]  # the extra entry stands beyond both ends
        after = list(range(1, count + 2))
        before = list(range(-1, count))
        queue = [(ranks[pair], at) for at in range(count) if (pair := (ids[at], ids[at + 1])) in ranks]
        heapify(queue)
        skipped = []
        while queue:
            rank, at = heappop(queue)
            if dropout and dropout.skips():  # as in HF, even an entry that has gone stale draws a number
                skipped.append((rank, at))
                continue
            while skipped:
                heappush(queue, skipped.pop())
            if ranks.get((ids[at], ids[after[at]])) != rank:
                continue
            if self.merge_ids[3 * rank + 2] == stop_before:
                break
            if applied is not None:
                applied.append(rank)
            ids[at], ids[after[at]] = self.merge_ids[3 * rank + 2], _MERGED_AWAY
            after[at] = after[after[at]]
            before[after[at]] = at
            for left, right in ((before[at], at), (at, after[at])):
                if (pair := (ids[left], ids[right])) in ranks:
                    heappush(queue, (ranks[pair], left))
        kept = (at for at in range(count) if ids[at] != _MERGED_AWAY)
        return [(ids[at], symbols[at][1], max(symbols[at][2], symbols[after[at] - 1][2])) for at in kept]


class FastBpe(Model):
    """BPE as fastBPE, subword-nmt and XLM apply it: merges act on strings, and the vocabulary is consulted last.

    Unlike `Bpe`, it may merge through, or into, strings that have no id; those become unknown.
    """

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
