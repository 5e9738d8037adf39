"""The tokens of a text or a pair, with all that is known about each."""

from dataclasses import dataclass, fields
from typing import Any, Protocol


class Batch(Protocol):
    """The columns of a whole call, from which an Encoding takes its own row."""

    def lists(self, name: str) -> list[list[Any]]:
        """Return one of `Encoding`'s fields for every row."""


@dataclass(frozen=True)
class Encoding:
    """One encoded text or pair. Each list has an entry per token, and offsets count characters."""

    ids: list[int]
    tokens: list[str]
    offsets: list[tuple[int, int]]
    word_ids: list[int | None]
    sequence_ids: list[int | None]
    type_ids: list[int]
    attention_mask: list[int]
    special_tokens_mask: list[int]
    overflowing: list["Encoding"]

    def char_to_token(self, char_index: int, sequence_index: int = 0) -> int | None:
        """Return the index of the first token that covers this character, or None if no token does.

        `sequence_index` is 1 for the second text of a pair.
        """
        tokens = enumerate(zip(self.offsets, self.sequence_ids, strict=True))
        found = (at for at, ((start, end), text) in tokens if start <= char_index < end and text == sequence_index)
        return next(found, None)

    def token_to_chars(self, token_index: int) -> tuple[int, int] | None:
        """Return a token's offsets, or None if no token of the text has this index."""
        is_of_text = 0 <= token_index < len(self.ids) and self.sequence_ids[token_index] is not None
        return self.offsets[token_index] if is_of_text else None

    def word_to_tokens(self, word_index: int, sequence_index: int = 0) -> tuple[int, int] | None:
        """Return the index of a word's first token and the index after its last, or None if it has no tokens."""
        tokens = enumerate(zip(self.word_ids, self.sequence_ids, strict=True))
        found = [at for at, place in tokens if place == (word_index, sequence_index)]
        return (found[0], found[-1] + 1) if found else None

    def __len__(self) -> int:
        return len(self.ids)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


def encodings_of(batch: Batch, rows: range) -> list[Encoding]:
    """Return an `Encoding` for each of these rows. Its lists are made when they are first read."""
    encodings = [object.__new__(Encoding) for _ in rows]
    for row, encoding in zip(rows, encodings, strict=True):
        encoding.__dict__["_place"] = batch, row
    return encodings


class _LazyField:
    """Like `cached_property`, this is consulted only while the instance has no value of its own."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, encoding: Encoding | None, owner: type) -> Any:
        if encoding is None:
            return self
        values = encoding.__dict__
        batch, row = values["_place"]
        value = values[self._name] = batch.lists(self._name)[row]
        return value


for _field in fields(Encoding):
    setattr(Encoding, _field.name, _LazyField(_field.name))
