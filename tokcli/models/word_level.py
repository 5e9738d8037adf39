"""One token for each whole word."""

from tokcli.models.base import Model, Token


class WordLevel(Model):
    """A model that looks each word up whole, and gives the unknown token for any other."""

    def tokenize(self, word: str) -> list[Token]:
        return [(self.pieces[word] if word in self.pieces else self.require_unk_id(word), 0, len(word))]
