"""A short cut for conversations of the same shape, such as two questions with their answers.

All that is learned about a text by rendering it again with marks is learned once, for a made-up conversation of that
shape. It then holds for each conversation whose own text is that one's with the messages exchanged.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate
from typing import NamedTuple

from tokcli.chat.answers import Span
from tokcli.chat.conversation import Conversation
from tokcli.corpus.losses import Loss

_PLACEHOLDER = re.compile("(Qzx[0-9]+msg)")
_PLAIN_KEYS = frozenset(("role", "content", "weight"))
_MOST_MESSAGES = 256


class Rendered(NamedTuple):
    """A conversation as text, with the places of its answers and its special tokens."""

    text: str
    spans: list[Span]  # that are to be learned
    special_places: list[int]  # A special token that is spelled anywhere else stays text.
    lacks_stop: bool  # The text ends with an answer, and no token ends that.
    losses: Sequence[tuple[Loss, int]]


class Shape(NamedTuple):
    """A plain conversation, parted into what it shares with others of its shape and its own texts."""

    key: Hashable
    cores: list[str]  # Each message's text, without the white space around it, which a template may trim.

    @classmethod
    def of(cls, conversation: Conversation, is_plain_answer: Callable[[str], bool]) -> "Shape | None":
        """Only a conversation that is all plain text has a shape."""
        key, cores = list[Hashable](), []
        for message in conversation.messages:
            role, content = message["role"], message["content"]
            if not (type(content) is str and (core := content.strip()) and message.keys() <= _PLAIN_KEYS):
                return None
            if role == "assistant" and not is_plain_answer(core):
                return None
            key += role, message.get("weight"), () if core is content else content.partition(core)[::2]
            cores.append(core)
        return cls((repr(conversation.variables), *key), cores) if len(cores) <= _MOST_MESSAGES else None

    def made_up(self, conversation: Conversation) -> Conversation:
        messages = [
            message | {"content": message["content"].replace(core, f"Qzx{number}msg")}
            for number, (message, core) in enumerate(zip(conversation.messages, self.cores, strict=True))
        ]
        return conversation.with_messages(messages)


class Outline:
    """The rendering of a made-up conversation, into which the texts of a real one are filled."""

    def __init__(self, made_up: Rendered) -> None:
        self._made_up, self._pieces = made_up, _PLACEHOLDER.split(made_up.text)
        self._order = [int(piece[3:-3]) for piece in self._pieces[1::2]]
        self._sizes = list(map(len, self._pieces[1::2]))
        ends = list(accumulate(map(len, self._pieces)))[1::2]
        # Each place moves by as much as the messages before it have grown.
        self._edges = [(edge, bisect_right(ends, edge)) for span in made_up.spans for edge in span]
        self._places = [(place, bisect_right(ends, place)) for place in made_up.special_places]

    def prints_each(self, count: int) -> bool:
        return sorted(self._order) == list(range(count))

    def filled(self, cores: list[str], text: str) -> Rendered | None:
        """Return None if the template has treated these messages otherwise than the made-up ones."""
        pieces = self._pieces.copy()
        pieces[1::2] = printed = [cores[number] for number in self._order]
        if "".join(pieces) != text:
            return None
        shifts = list(accumulate(map(int.__sub__, map(len, printed), self._sizes), initial=0))
        edges = [edge + shifts[before] for edge, before in self._edges]
        places = [place + shifts[before] for place, before in self._places]
        spans = list(zip(edges[::2], edges[1::2], strict=True))
        return Rendered(text, spans, places, self._made_up.lacks_stop, self._made_up.losses)
