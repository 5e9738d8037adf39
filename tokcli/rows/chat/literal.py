"""Special tokens that are spelled inside a message stay text, and the template's own stay tokens.

A conversation is rendered a second time with private characters in its text. If nothing else has changed, they show
where that text went.
"""

import re
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from tokcli.core.errors import flag
from tokcli.rows.chat.conversation import BadConversationError, Conversation

_PRIVATE = range(0x10FFFD, 0xFFFFF, -1)

# A template looks these up, and never prints them. A special token such as mBART's tr_TR may begin with their ends.
_STRUCTURE = ("role", "type", "id", "tool_call_id")


class Found(NamedTuple):
    """Where one mark ended up in the rendered text."""

    number: int
    position: int  # in the text without marks


class Marks:
    """Makes numbered marks to put into messages, and finds them again in the rendered text."""

    def __init__(self, text: str) -> None:
        """`text` is the plain rendering."""
        self._text = text
        self.sign = next(char for char in map(chr, _PRIVATE) if char not in text)

    def mark(self, number: int = 0) -> str:
        return f"{self.sign}{number}{self.sign}"

    def find(self, marked: str) -> list[Found] | None:
        """Return None if the marks have made the template do something else."""
        parts = re.split(f"{self.sign}([0-9]+){self.sign}", marked)
        if "".join(parts[::2]) != self._text:
            return None
        found, position = [], 0
        for before, number in zip(parts[::2], parts[1::2], strict=False):
            position += len(before)
            found.append(Found(int(number), position))
        return found


class SpelledTokens:
    """Finds the special tokens that messages spell out, and tells them from the template's own."""

    def __init__(self, special_tokens: Collection[str], allowed: Collection[str] = ()) -> None:
        """A message may spell the `allowed` tokens."""
        literal = [token for token in special_tokens if token not in allowed]
        # The start of one, at the end of a text, could be completed by the text that is printed next.
        self._starts = {token[:size] for token in literal for size in range(1, len(token))}
        self._initials = {token[0] for token in literal}
        self._longest = max(map(len, literal), default=0)
        self._any, self._literal, self._allowed = map(_any_of, (special_tokens, literal, allowed))
        self.allows_any = bool(allowed)

    def all_places(self, text: str) -> list[int]:
        return [match.start() for match in self._any.finditer(text)]

    def allowed_places(self, text: str) -> list[int]:
        return [match.start() for match in self._allowed.finditer(text)]

    def count(self, text: str) -> int:
        """Count the tokens that would stay text, if a message were to say this."""
        return len(self._literal.findall(text)) if any(map(text.__contains__, self._initials)) else 0

    def places(
        self, conversation: Conversation, text: str, render: Callable[[Conversation], str]
    ) -> tuple[list[int], int]:
        """Return where the rendered text has special tokens, and how many more it only spells."""
        literals, places, at = self._literal_places(conversation, text, render), [], 0
        while match := self._any.search(text, at):
            is_literal = match.start() in literals
            places += [] if is_literal else [match.start()]
            at = match.start() + 1 if is_literal else match.end()
        return places, len(literals)

    def _literal_places(self, conversation: Conversation, text: str, render: Callable[[Conversation], str]) -> set[int]:
        """Find where such a token starts inside something that the conversation supplied."""
        marks, count = Marks(text), 0

        def marked(value: Any, *, is_text: bool = True) -> Any:
            nonlocal count
            if isinstance(value, dict):
                return {
                    marked(key, is_text=False): marked(item, is_text=key not in _STRUCTURE)
                    for key, item in value.items()
                }
            if isinstance(value, list):
                return type(value)(map(marked, value))
            for at in reversed(self._find(value, is_text) if isinstance(value, str) else []):
                value, count = value[:at] + marks.mark() + value[at:], count + 1
            return value

        variables = {
            name: marked(value) if isinstance(value, list) else value for name, value in conversation.variables.items()
        }
        shielded = Conversation(marked(conversation.messages), variables)
        found = marks.find(render(shielded)) if count else []
        if found is None:
            raise BadConversationError(
                "a message spells a special token, and the chat template acts on it, which needs "
                f"{flag('--allow-special')}"
            )
        return {position for _, position in found if self._literal.match(text, position)}

    def _find(self, value: str, with_unfinished: bool) -> list[int]:
        if not any(map(value.__contains__, self._initials)):
            return []
        found, at = [], 0
        while match := self._literal.search(value, at):
            found.append(match.start())
            at = match.start() + 1
        end = len(value.rstrip()) * with_unfinished
        found += [start for start in range(max(end - self._longest, 0), end) if value[start:end] in self._starts]
        return sorted(set(found))


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")
