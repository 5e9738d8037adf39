"""What every model has: a vocabulary, and a way to turn one word into tokens."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any, Self

from tokcli.core.errors import InputError, quote
from tokcli.engine.text.byte_alphabet import to_bytes

# An id, and the characters of the word that it starts and ends at.
Token = tuple[int, int, int]


def byte_token(byte: int) -> str:
    return f"<0x{byte:02X}>"


class Model(ABC):
    """A vocabulary, and an algorithm that splits a word into its tokens."""

    byte_fallback = False

    def __init__(self, vocab: dict[str, int], unk_token: str | None) -> None:
        self.vocab = vocab
        self.unk_token = unk_token
        self.hidden: frozenset[str] = frozenset()

    @abstractmethod
    def tokenize(self, word: str) -> list[Token]: ...

    def count_dropped(self, word: str) -> int:
        """Return how many of the word's characters `tokenize` leaves out."""
        return 0

    def ids_for(self, token: str) -> list[int]:
        """Return the ids that spell the text of a token from another vocabulary of the same kind."""
        return [id_ for id_, _, _ in self.tokenize(token)]

    def saving(self, token: str) -> int:
        """Return how many more tokens this one's text would take without it."""
        return 1

    @property
    def size(self) -> int:
        """This is the number of entries, from which the ids of added tokens count up."""
        return len(self.vocab)

    @property
    def largest_id(self) -> int:
        return max(self.vocab.values(), default=-1)

    @property
    def unk_id(self) -> int | None:
        return None if self.unk_token is None else self.id_of(self.unk_token)

    def id_of(self, token: str) -> int | None:
        return self.vocab.get(token)

    def short_pieces(self, longest: int) -> dict[str, int]:
        """Return some of the `pieces`, among which are all of at most this length."""
        return self.pieces

    def derived(self, name: bytes, make: Callable[[], bytes]) -> bytes | memoryview:
        """Return a table that follows from the model and this name alone. A model from the cache keeps it there."""
        return make()

    @cached_property
    def tokens(self) -> dict[int, str]:
        return dict(zip(self.vocab.values(), self.vocab, strict=True))

    @cached_property
    def pieces(self) -> dict[str, int]:
        """This is the part of the vocabulary that text can be spelled with."""
        if not self.hidden:
            return self.vocab
        return {token: id_ for token, id_ in self.vocab.items() if token not in self.hidden}

    def within_reach(self, tokens: list[str]) -> list[str]:
        """Return those of these tokens that the model may make of text. Only they need hiding."""
        return tokens

    def hiding(self, tokens: Collection[str]) -> Self:
        """Return a copy that never finds these tokens in text."""
        if not (hidden := frozenset(token for token in tokens if self.id_of(token) is not None)):
            return self
        model = copy.copy(self)
        model.hidden = hidden
        return model

    def with_vocab(self, vocab: dict[str, int]) -> Self:
        """Return a copy with the same settings."""
        model = copy.copy(self)
        model.vocab = vocab
        return model

    def with_tokens(self, tokens: dict[str, int]) -> Self:
        return self.with_vocab(self.vocab | tokens)

    def byte_ids(self) -> list[int | None]:
        return [self.id_of(byte_token(byte)) for byte in range(256)]

    def require_unk_id(self, text: str) -> int:
        if self.unk_id is None:
            raise InputError(
                f"cannot encode {quote(text)}: the vocabulary has neither it nor an unknown token; "
                "use a tokenizer that covers this text"
            )
        return self.unk_id

    def _fallback_ids(self, text: str) -> list[int]:
        """Return the tokens of the text's bytes, or nothing unless the model falls back on each of them."""
        ids = [self._byte_ids[byte] for byte in to_bytes(text)] if self.byte_fallback else [None]
        return [] if None in ids else [id_ for id_ in ids if id_ is not None]

    @cached_property
    def _byte_ids(self) -> list[int | None]:
        return self.byte_ids()

    @cached_property
    def _longest(self) -> int:
        return max(map(len, self.pieces), default=0)

    def __getstate__(self) -> dict[str, Any]:
        derived = [name for name in vars(self) if isinstance(getattr(type(self), name, None), cached_property)]
        return {name: value for name, value in vars(self).items() if name not in derived}


class WordLevel(Model):
    """A model that looks each word up whole, and gives the unknown token for any other."""

    def tokenize(self, word: str) -> list[Token]:
        return [(self.pieces[word] if word in self.pieces else self.require_unk_id(word), 0, len(word))]
