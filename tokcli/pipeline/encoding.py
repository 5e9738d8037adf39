"""Tokens with all that is known about each, and their truncation, arrangement and padding."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from tokcli.errors import InputError, UsageError, require_choice
from tokcli.models.bpe import Bpe
from tokcli.models.dropout import Dropout
from tokcli.models.unigram import Unigram
from tokcli.pipeline.piece import Piece
from tokcli.pipeline.pipeline import Pipeline
from tokcli.pipeline.post_processors import Inserted, Item
from tokcli.pipeline.steps import Step, run_steps, white_space

STRATEGIES = ("longest_first", "only_first", "only_second")
SIDES = ("right", "left")


@dataclass(frozen=True)
class Encoding:
    """One entry per token in each list. Offsets count characters of the text that the token came from."""

    ids: list[int]
    tokens: list[str]
    offsets: list[tuple[int, int]]
    word_ids: list[int | None]
    sequence_ids: list[int | None]
    type_ids: list[int]
    attention_mask: list[int]
    special_tokens_mask: list[int]
    overflowing: list["Encoding"]

    def __len__(self) -> int:
        return len(self.ids)


class Entry(NamedTuple):
    id: int
    token: str
    offsets: tuple[int, int] = (0, 0)
    word_id: int | None = None
    sequence_id: int | None = None
    type_id: int = 0
    attention: int = 1
    added_spaces: int = 0  # So many of the token's leading spaces were put in by a step, and are not in the source.


@dataclass(frozen=True)
class Truncation:
    max_length: int
    stride: int = 0
    strategy: str = "longest_first"
    side: str = "right"

    def __post_init__(self) -> None:
        require_choice("truncation", self.strategy, STRATEGIES)
        require_choice("truncation side", self.side, SIDES)
        if self.stride < 0:
            raise UsageError(f"the stride cannot be {self.stride}; give 0 or more")

    def room(self, inserted: int) -> int:
        if self.max_length < max(inserted, 1):
            raise UsageError(f"a maximum length of {self.max_length} leaves no room; give {inserted + 1} or more")
        return self.max_length - inserted

    def lengths(self, lengths: list[int], inserted: int) -> list[int]:
        """How many tokens of each text to keep."""
        room = self.room(inserted)
        excess = sum(lengths) - room
        if excess <= 0 or room == 0:
            return [min(length, room) for length in lengths]
        if self.strategy == "longest_first" and len(lengths) == 2:
            shorter = min(*lengths, room // 2)
            return [shorter, room - shorter] if lengths[0] <= lengths[1] else [room - shorter, shorter]
        chosen = int(self.strategy == "only_second")
        if chosen >= len(lengths) or lengths[chosen] <= excess:
            raise InputError(f"{self.strategy} cannot remove {excess} tokens; use longest_first")
        return [length - excess * (index == chosen) for index, length in enumerate(lengths)]

    def windows(self, total: int, length: int) -> list[slice]:
        """The tokens that are kept, then those that overflow; each window repeats `stride` tokens."""
        if length >= total or length == 0:
            return [slice(0, length)] + [slice(0, total)] * (length < total)
        if self.stride >= length:
            raise UsageError(f"a stride of {self.stride} never advances; give less than {length}")
        starts = range(0, total - self.stride, length - self.stride)
        if self.side == "right":
            return [slice(start, start + length) for start in starts]
        return [slice(max(total - start - length, 0), total - start) for start in starts]


def entries(
    pipeline: Pipeline, text: str, dropout: Dropout | None, steps: list[Step] | None = None
) -> tuple[list[Entry], int]:
    """The tokens of one text, and the number of characters that the model dropped."""
    if pipeline.base:
        found_entries, lost = entries(pipeline.base, text, dropout, steps)
        ids = [pipeline.renumbered(entry.id) for entry in found_entries]
        pairs = zip(ids, found_entries, strict=True)
        return [entry._replace(id=id_, token=pipeline.tokens[id_]) for id_, entry in pairs], lost
    model, tokens, trims = pipeline.model, pipeline.tokens, pipeline.template.trims
    result: list[Entry] = []
    dropped = 0
    spans = [(index, index + 1) for index in range(len(text))]
    for word_id, word in enumerate(run_steps(steps or pipeline.steps, Piece(text, spans, lead=1))):
        if word.token_id is not None:
            result.append(Entry(word.token_id, word.text, word.source(0, len(word.text)), word_id))
            continue
        dropped += model.count_dropped(word.text)
        found = model.tokenize(word.text, dropout) if isinstance(model, Bpe) else model.tokenize(word.text)
        for id_, start, end in found:
            shows_source = id_ == model.unk_id and isinstance(model, Unigram)
            token = word.text[start:end] if shows_source else model.tokens.get(id_, tokens[id_])
            added = _added_spaces(word, start, end) if trims else 0
            result.append(Entry(id_, token, word.source(start, end), word_id, added_spaces=added))
    return result, dropped


def _added_spaces(word: Piece, start: int, end: int) -> int:
    """A prefix has no source of its own, and shares that of the character after it."""
    spans, spaces = word.spans or [], takewhile(lambda at: word.text[at] in _spaces(), range(start, end))
    return sum(spans[at : at + 1] == spans[at + 1 : at + 2] for at in spaces)


def _spaces() -> str:
    return "Ġ" + white_space()


def arrange(
    pipeline: Pipeline, texts: list[list[Entry]], items: list[Item], truncation: Truncation | None
) -> list[list[Entry]]:
    """The texts in their template: first what is kept, then each overflowing window."""
    windows = [[text] for text in texts]
    if truncation:
        lengths = truncation.lengths(list(map(len, texts)), sum(isinstance(item, Inserted) for item in items))
        pairs = zip(texts, lengths, strict=True)
        windows = [[text[part] for part in truncation.windows(len(text), length)] for text, length in pairs]
    windows = [[trimmed(pipeline, window) for window in text] for text in windows]
    first, second = windows[0], windows[1] if len(windows) == 2 else [[]]
    choices = [(first[0], second[0])]
    choices += [(left, right) for left in first[1:] for right in second]
    choices += [(first[0], right) for right in second[1:]]
    return [[entry for item in items for entry in _fill(item, choice)] for choice in choices]


def arrange_ids(texts: list[list[int]], items: list[Item], truncation: Truncation | None) -> list[int]:
    lengths = list(map(len, texts))
    if truncation:
        lengths = truncation.lengths(lengths, sum(isinstance(item, Inserted) for item in items))
    kept = [text[:length] for text, length in zip(texts, lengths, strict=True)]
    return [id_ for item in items for id_ in ([item.id] if isinstance(item, Inserted) else kept[item.sequence])]


def pad(
    batch: list[list[list[Entry]]], length: int, multiple: int, side: str, filler: Entry
) -> list[list[list[Entry]]]:
    if multiple < 1:
        raise UsageError(f"cannot pad to a multiple of {multiple}; give 1 or more")
    length += -length % multiple

    def padded(window: list[Entry]) -> list[Entry]:
        padding = [filler] * (length - len(window))
        return window + padding if side == "right" else padding + window

    return [list(map(padded, windows)) for windows in batch]


def _fill(item: Item, texts: tuple[list[Entry], list[Entry]]) -> list[Entry]:
    if isinstance(item, Inserted):
        return [Entry(item.id, item.token, type_id=item.type_id)]
    return [Entry(*entry[:4], item.sequence, item.type_id) for entry in texts[item.sequence]]


def trimmed(pipeline: Pipeline, window: list[Entry]) -> list[Entry]:
    """Give offsets that leave out each token's outer spaces, if the post-processor asks for that."""
    for spare_prefix in pipeline.template.trims:
        window = list(_trim_once(window, spare_prefix))
    return window


def _trim_once(window: list[Entry], spare_prefix: bool) -> Iterable[Entry]:
    spaces = _spaces()
    for index, entry in enumerate(window):
        (start, end), token = entry.offsets, entry.token
        leading, trailing = len(token) - len(token.lstrip(spaces)), len(token) - len(token.rstrip(spaces))
        if not (spare_prefix and leading == 1 and (index == 0 or start == 0)):
            start = min(start + max(leading - entry.added_spaces, 0), end)
        yield entry._replace(offsets=(start, max(end - trailing, start) if end >= trailing else end))


def to_encoding(windows: list[list[Entry]]) -> Encoding:
    kept = windows[0]
    return Encoding(
        ids=[entry.id for entry in kept],
        tokens=[entry.token for entry in kept],
        offsets=[entry.offsets for entry in kept],
        word_ids=[entry.word_id for entry in kept],
        sequence_ids=[entry.sequence_id for entry in kept],
        type_ids=[entry.type_id for entry in kept],
        attention_mask=[entry.attention for entry in kept],
        special_tokens_mask=[int(entry.sequence_id is None) for entry in kept],
        overflowing=[to_encoding([window]) for window in windows[1:]],
    )
