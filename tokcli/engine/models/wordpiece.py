"""WordPiece: the longest piece that fits, again and again. "unaffable" is un ##aff ##able."""

from tokcli.engine.models.base import Model, Token


class WordPiece(Model):
    """A WordPiece model, in which pieces that continue a word have a prefix."""

    def __init__(self, vocab: dict[str, int], *, unk_token: str, prefix: str, max_word_length: int) -> None:
        super().__init__(vocab, unk_token)
        self.prefix = prefix
        self.max_word_length = max_word_length

    def tokenize(self, word: str) -> list[Token]:
        tokens = self._match(word) if len(word) <= self.max_word_length else None
        return tokens or [(self.require_unk_id(word), 0, len(word))]

    def saving(self, token: str) -> int:
        return len(self._split_token(token) or token) - 1

    def ids_for(self, token: str) -> list[int]:
        return [id_ for id_, _, _ in self._split_token(token) or ()] or [self.require_unk_id(token)]

    def _split_token(self, token: str) -> list[Token] | None:
        return self._match(token, len(self.prefix) * token.startswith(self.prefix), without=token)

    def _match(self, word: str, start: int = 0, without: str = "") -> list[Token] | None:
        tokens = []
        while start < len(word):
            prefix = self.prefix if start else ""
            for end in range(min(len(word), start + self._longest), start, -1):
                if (piece := prefix + word[start:end]) in self.pieces and piece != without:
                    tokens.append((self.pieces[piece], start, end))
                    start = end
                    break
            else:
                return None
        return tokens
