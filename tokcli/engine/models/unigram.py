"""Unigram: the split whose pieces have the highest total score, found by Viterbi's algorithm."""

import copy
from array import array
from functools import cached_property
from itertools import count
from typing import Any

from tokcli.engine.models.base import Model, Token

_UNKNOWN_PENALTY = 10.0
_RESET_TOTAL = 100_000.0  # SentencePiece counts from 0 again past this, to keep some precision
_POWERS_OF_TEN = [float(10**exponent) for exponent in range(309)]


def parse_score(decimal: str) -> float:
    """Return a JSON number as HF reads it: the digits as one integer, scaled by a power of ten.

    That rounds twice, so a quarter of T5's scores are off by one bit, and those bits decide ties.
    """
    whole, _, fraction = decimal.partition(".")
    if len(decimal) <= 20 and fraction.isdigit() and (digits := int(whole + fraction)):  # the usual case
        return digits / _POWERS_OF_TEN[len(fraction)]
    mantissa, _, power = decimal.lower().partition("e")
    whole, _, fraction = mantissa.partition(".")
    digits, exponent = abs(int(whole + fraction)), int(power or 0) - len(fraction)
    while digits >> 64:
        digits, exponent = digits // 10, exponent + 1
    value = float(digits)
    while exponent < -308 and value:
        value, exponent = value / 1e308, exponent + 308
    if value:
        value = value / _POWERS_OF_TEN[-exponent] if exponent < 0 else value * _POWERS_OF_TEN[exponent]
    return -value if decimal[0] == "-" else value


def _spell_score(score: float) -> str:
    """Return a JSON number that HF reads as this very score, which the shortest spelling often is not."""
    spellings = (repr(score), *(f"{score:.{digits}e}" for digits in (16, 17, 18, 19)))
    return next((spelling for spelling in spellings if parse_score(spelling) == score), repr(score))


def _to_single(value: float) -> float:
    return array("f", [value])[0]


class Unigram(Model):
    """A Unigram model, in which each piece has a score."""

    is_single_precision = False

    def __init__(
        self,
        entries: list[str],
        decimals: list[str] | None,
        *,
        unk_id: int | None,
        byte_fallback: bool,
        derived: tuple[dict[str, int], list[float]] | None = None,
    ) -> None:
        """Scores are kept as they were written, since writing a parsed one again could change it.

        `derived` is the vocabulary and the parsed scores, if they are at hand. Of equal entries, the last counts.
        With `derived`, `decimals` may be None, and they are then spelled when they are needed.
        """
        vocab, self.scores = derived or (dict(zip(entries, count())), list(map(parse_score, decimals or ())))
        super().__init__(vocab, None if unk_id is None else entries[unk_id])
        self.entries = entries
        self._decimals = decimals
        self.unk_score = min(self.scores, default=0.0) - _UNKNOWN_PENALTY
        self.byte_fallback = byte_fallback
        self._unk_id = unk_id

    @classmethod
    def of_scores(cls, entries: list[str], scores: list[float], unk_id: int | None) -> "Unigram":
        """Make a model of scores that never passed through JSON, and so were never rounded."""
        derived = dict(zip(entries, count())), scores
        return cls(entries, None, unk_id=unk_id, byte_fallback=False, derived=derived)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_decimals" if name == "decimals" else name: value for name, value in state.items()})

    @property
    def decimals(self) -> list[str]:
        if self._decimals is None:
            self._decimals = list(map(_spell_score, self.scores))
        return self._decimals

    def for_any_parser(self) -> "Unigram":
        """Return a copy whose scores are spelled so that Python reads them as HF does, where such a spelling exists."""
        model = copy.copy(self)
        model._decimals = list(self.decimals)
        for id_, score in enumerate(self.scores):
            if float(model._decimals[id_]) != score and parse_score(spelling := _spell_score(score)) == score:
                model._decimals[id_] = spelling
        return model

    def with_fallbacks(self, tokens: list[str]) -> "Unigram":
        """Return a copy with more entries, each of which scores as one unknown character does."""
        model = Unigram.of_scores(self.entries + tokens, self.scores + [self.unk_score] * len(tokens), self.unk_id)
        model.unk_score = self.unk_score
        return model

    def in_single_precision(self) -> "Unigram":
        """Return a copy that rounds each sum to 32 bits, as SentencePiece does. That decides some ties."""
        model = copy.copy(self)
        model.is_single_precision = True
        model.scores, model.unk_score = array("f", self.scores).tolist(), _to_single(self.unk_score)
        return model

    @property
    def size(self) -> int:
        return len(self.entries)

    @property
    def unk_id(self) -> int | None:
        return self._unk_id

    @cached_property
    def tokens(self) -> dict[int, str]:
        return dict(enumerate(self.entries))

    def tokenize(self, word: str) -> list[Token]:
        tokens: list[Token] = []
        for id_, start, end in self._best_path(word, self._longest):
            ids = self._ids_of_unknown(word[start:end]) if id_ == self.unk_id else [id_]
            tokens += [(id_, start, end) for id_ in ids]
        return tokens

    def saving(self, token: str) -> int:
        return len(self._best_path(token, longest=len(token) - 1)) - 1

    def _best_path(self, word: str, longest: int) -> list[Token]:
        """Neighbouring unknowns come back as one."""
        pieces, scores = self.pieces, self.scores
        totals = [0.0] * (len(word) + 1)
        last: list[tuple[int, int] | None] = [None] * (len(word) + 1)  # the id and start of the best last piece
        for start in range(len(word)):
            if self.is_single_precision and abs(offset := totals[start]) > _RESET_TOTAL:
                ahead = slice(start, start + longest + 1)
                totals[ahead] = [_to_single(total - offset) for total in totals[ahead]]
            for end in range(start + 1, min(len(word), start + max(longest, 1)) + 1):
                id_ = pieces.get(word[start:end])
                if id_ is None and end > start + 1:
                    continue
                total = totals[start] + (self.unk_score if id_ is None else scores[id_])
                total = _to_single(total) if self.is_single_precision else total
                if last[end] is None or total > totals[end]:  # so a tie keeps the longest last piece
                    totals[end] = total
                    last[end] = (self.require_unk_id(word[start]) if id_ is None else id_, start)
        path: list[Token] = []
        end = len(word)
        while step := last[end]:
            id_, start = step
            if id_ == self.unk_id and path and path[-1][0] == id_:
                end = path.pop()[2]
            path.append((id_, start, end))
            end = start
        return path[::-1]

    def _ids_of_unknown(self, run: str) -> list[int]:
        return [self.pieces[run]] if run in self.pieces else self._fallback_ids(run) or [self.require_unk_id(run)]
