"""The definition of offsets and word ids: which characters and which word each token of a text came from."""

from itertools import takewhile
from typing import NamedTuple

from tokcli.models.bpe import Bpe
from tokcli.models.dropout import Dropout
from tokcli.models.unigram import Unigram
from tokcli.pipeline.piece import Piece, Span
from tokcli.pipeline.pipeline import Pipeline
from tokcli.pipeline.steps import Step, run_steps, white_space


class AlignedToken(NamedTuple):
    """One token, with the characters and the word that it came from."""

    id: int
    source: Span
    word_id: int
    spelling: str | None  # An added token, and Unigram's unknown token, are spelled as the text that they stand for.
    is_one_for_one: bool  # Each of its characters came from exactly one character of the source.
    is_added: bool
    added_spaces: int = 0  # So many of its leading spaces were put in by a step, and are not in the source.


def aligned_tokens(
    pipeline: Pipeline, steps: list[Step], text: str, dropout: Dropout | None
) -> tuple[list[AlignedToken], int]:
    """Return the tokens of one text, and the number of characters that the model dropped."""
    model = pipeline.model
    tokens: list[AlignedToken] = []
    dropped = 0
    spans = [(index, index + 1) for index in range(len(text))]
    for word_id, word in enumerate(run_steps(steps, Piece(text, spans, lead=1))):
        if word.token_id is not None:
            tokens.append(_token(word.token_id, word, word_id, 0, len(word.text), word.text))
            continue
        dropped += model.count_dropped(word.text)
        found = model.tokenize(word.text, dropout) if isinstance(model, Bpe) else model.tokenize(word.text)
        for id_, start, end in found:
            shows_source = id_ == model.unk_id and isinstance(model, Unigram)
            token = _token(id_, word, word_id, start, end, word.text[start:end] if shows_source else None)
            tokens.append(token._replace(added_spaces=_added_spaces(word, start, end)))
    return tokens, dropped


def trimmed(span: Span, token: str, added_spaces: int, trims: list[bool], *, is_first: bool) -> Span:
    """Leave a token's outer spaces out of its offsets, once for each post-processor that asks for that.

    A true entry of `trims` spares a single space before the first token of a window.
    """
    (start, end), spaces = span, trimmed_spaces()
    leading, trailing = len(token) - len(token.lstrip(spaces)), len(token) - len(token.rstrip(spaces))
    for spares_prefix in trims:
        if not (spares_prefix and leading == 1 and (is_first or start == 0)):
            start = min(start + max(leading - added_spaces, 0), end)
        end = max(end - trailing, start) if end >= trailing else end
    return start, end


def trimmed_spaces() -> str:
    return "Ġ" + white_space()


def _token(id_: int, word: Piece, word_id: int, start: int, end: int, spelling: str | None) -> AlignedToken:
    is_one_for_one = all(last - first == 1 for first, last in (word.spans or [])[start:end])
    return AlignedToken(id_, word.source(start, end), word_id, spelling, is_one_for_one, word.token_id is not None)


def _added_spaces(word: Piece, start: int, end: int) -> int:
    """A prefix has no source of its own, and shares that of the character after it."""
    spans, spaces = word.spans or [], takewhile(lambda at: word.text[at] in trimmed_spaces(), range(start, end))
    return sum(spans[at : at + 1] == spans[at + 1 : at + 2] for at in spaces)
