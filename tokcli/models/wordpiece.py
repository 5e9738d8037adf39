"""WordPiece: the longest piece that fits, again and again. "unaffable" is un ##aff ##able."""

from functools import cached_property

from tokcli.models.base import Model, Token


class WordPiece(Model):
    def __init__(self, vocab: dict[str, int], *, unk_token: str, prefix: str, max_word_length: int) -> None:
        super().__init__(vocab, unk_token)
        self.prefix = prefix
        self.max_word_length = max_word_length

    @cached_property
    def _longest(self) -> int:
        return max(map(len, self.pieces), default=0)

    def tokenize(self, word: str) -> list[Token]:
        tokens = self._match(word) if len(word) <= self.max_word_length else None
        return tokens or [(self.require_unk_id(word), 0, len(word))]

    def _match(self, word: str) -> list[Token] | None:
        tokens = []
        start = 0
        while start < len(word):
            prefix = self.prefix if start else ""
            for end in range(min(len(word), start + self._longest), start, -1):
                if (id_ := self.pieces.get(prefix + word[start:end])) is not None:
                    tokens.append((id_, start, end))
                    start = end
                    break
            else:
                return None
        return tokens
