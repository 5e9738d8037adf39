"""Tokens that are found in the text before the model sees it."""

import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from tokcli.engine.models.base import Model
from tokcli.engine.pipeline.steps import Piece, Step, white_space
from tokcli.engine.text import unicode


class AddedToken(NamedTuple):
    """An added token's text, and the rules by which it is matched, as tokenizer.json names them."""

    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False
    special: bool = True


def assign_ids(tokens: Iterable[AddedToken], model: Model) -> dict[int, AddedToken]:
    """As in HF, a token has its id in the model, or else the next one past the model's entries."""
    new_ids: dict[str, int] = {}
    assigned = {}
    for token in tokens:
        if (id_ := model.id_of(token.content)) is not None:
            assigned[id_] = token
        elif token.content:
            assigned[new_ids.setdefault(token.content, model.size + len(new_ids))] = token
    return assigned


def with_ids(model: Model, added: dict[int, AddedToken]) -> Model:
    """Return the model with which the tokens, listed by id, get these ids.

    Only its own entries can stand beyond a gap.
    """
    if assign_ids((token for _, token in sorted(added.items())), model) == added:
        return model
    return model.with_tokens({token.content: id_ for id_, token in sorted(added.items())})


class FindTokens(Step):
    """Cut out the leftmost, longest spellings. With `literal_special`, special ones stay text."""

    def __init__(self, tokens: dict[str, tuple[int, AddedToken]], *, literal_special: bool) -> None:
        self.tokens = tokens
        self.literal_special = literal_special

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, sorted(self.tokens, key=len, reverse=True))))

    def stays_text(self, token: AddedToken, piece: Piece, start: int, end: int) -> bool:
        return self.literal_special

    def apply(self, piece: Piece) -> Iterator[Piece]:
        text, done = piece.text, 0
        for match in self._regex.finditer(text):
            id_, token = self.tokens[match[0]]
            start, end = match.span()
            if token.special and self.stays_text(token, piece, start, end):
                continue
            neighbours = text[max(start - 1, 0) : start] + text[end : end + 1]
            if token.single_word and any(char in unicode.chars("word") for char in neighbours):
                continue
            if token.lstrip:
                start = done + len(text[done:start].rstrip(white_space()))
            while token.rstrip and end < len(text) and text[end] in white_space():
                end += 1
            yield piece.slice(done, start)
            found = piece.slice(start, end)
            found.token_id = id_
            yield found
            done = end
        yield piece.slice(done, len(text))
