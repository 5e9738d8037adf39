"""A short cut for conversations of the same shape, such as two questions with their answers.

All that takes further renderings is learned once, for a made-up conversation of that shape. It then holds for each
conversation whose own text is that one's with the messages exchanged.
"""

import re
from bisect import bisect_right
from collections.abc import Hashable, Sequence
from itertools import accumulate
from typing import NamedTuple

from tokcli.corpus.losses import Loss
from tokcli.rows.chat.conversation import Conversation
from tokcli.rows.chat.habits import TAG
from tokcli.rows.chat.literal import THINK_TAGS, Span

_PLACEHOLDER = re.compile("(Qzx[0-9]+msg)")
_PLAIN_KEYS = frozenset(("role", "content", "weight"))
_MOST_MESSAGES = 256


class Rendered(NamedTuple):
    """A conversation as text, with the places of its answers and its special tokens."""

    text: str
    spans: list[Span]  # that are to be learned
    special_places: list[int]  # A special token that is spelled anywhere else stays text.
    lacks_stop: bool = False  # The text ends with an answer, and no token ends that.
    losses: Sequence[tuple[Loss, int]] = ()
    follows_prompts: bool = False  # The text before each span is a prompt, and must have the ids that it has alone.


class Shape(NamedTuple):
    """A plain conversation, parted into what it shares with others of its shape and its own texts."""

    key: Hashable
    cores: list[str]  # Each message's text, without the white space around it, which a template may trim.

    @classmethod
    def of(cls, conversation: Conversation, source: str) -> "Shape | None":
        """Only a conversation that is all plain text has a shape. The template may act on a tag in its `source`."""
        key, cores = list[Hashable](), []
        for message in conversation.messages:
            role, content = message["role"], message["content"]
            if not (type(content) is str and (core := content.strip()) and message.keys() <= _PLAIN_KEYS):
                return None
            if (
                role == "assistant"
                and ("<" in core or "[" in core)
                and any(tag in source or tag in THINK_TAGS for tag in re.findall(TAG, core))
            ):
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
        self.order = [int(piece[3:-3]) for piece in self._pieces[1::2]]
        self._sizes = list(map(len, self._pieces[1::2]))
        ends = list(accumulate(map(len, self._pieces)))[1::2]
        # Each place moves by as much as the messages before it have grown.
        self._edges = [(edge, bisect_right(ends, edge)) for span in made_up.spans for edge in span]
        self._places = [(place, bisect_right(ends, place)) for place in made_up.special_places]

    def text(self, cores: list[str]) -> str:
        pieces = self._pieces.copy()
        pieces[1::2] = [cores[number] for number in self.order]
        return "".join(pieces)

    def filled(self, cores: list[str]) -> Rendered:
        growth = (len(cores[number]) - size for number, size in zip(self.order, self._sizes, strict=True))
        shifts = list(accumulate(growth, initial=0))
        edges = [edge + shifts[before] for edge, before in self._edges]
        places = [place + shifts[before] for place, before in self._places]
        return Rendered(self.text(cores), list(zip(edges[::2], edges[1::2], strict=True)), places, *self._made_up[3:])
