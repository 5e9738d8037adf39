"""Special tokens that are spelled inside a message stay text, and the template's own stay tokens."""

import re
from collections.abc import Callable, Collection
from typing import Any

from tokcli.chat.conversation import BadConversationError, Conversation
from tokcli.chat.marks import Marks
from tokcli.pipeline.added_tokens import AddedToken, FindTokens
from tokcli.pipeline.piece import Piece
from tokcli.pipeline.pipeline import Pipeline
from tokcli.pipeline.steps import Step


class SpelledTokens:
    def __init__(self, special_tokens: list[str]) -> None:
        # The start of one, at the end of a text, could be completed by the text that is printed next.
        self._starts = {token[:size] for token in special_tokens for size in range(1, len(token))}
        self._initials = {token[0] for token in special_tokens}
        self._longest = max(map(len, special_tokens), default=0)
        self._whole = re.compile("|".join(map(re.escape, special_tokens)) or "(?!)")

    def positions(self, conversation: Conversation, text: str, render: Callable[[Conversation], str]) -> set[int]:
        """Where, in the rendered text, such a token starts inside something that the conversation supplied."""
        marks, count = Marks(text), 0

        def marked(value: Any) -> Any:
            nonlocal count
            if isinstance(value, dict):
                return {marked(key): marked(item) for key, item in value.items()}
            if isinstance(value, list):
                return list(map(marked, value))
            for at in reversed(self._find(value) if isinstance(value, str) else []):
                value, count = value[:at] + marks.mark() + value[at:], count + 1
            return value

        variables = {
            name: marked(value) if isinstance(value, list) else value for name, value in conversation.variables.items()
        }
        shielded = Conversation(marked(conversation.messages), variables)
        found = marks.find(render(shielded)) if count else []
        if found is None:
            raise BadConversationError("a message spells a special token, and the chat template acts on it")
        return {position for _, position in found if self._whole.match(text, position)}

    def _find(self, value: str) -> list[int]:
        if not any(map(value.__contains__, self._initials)):
            return []
        found, at = [], 0
        while match := self._whole.search(value, at):
            found.append(match.start())
            at = match.start() + 1
        end = len(value.rstrip())
        found += [start for start in range(max(end - self._longest, 0), end) if value[start:end] in self._starts]
        return sorted(set(found))


class _FindOwnTokens(FindTokens):
    def __init__(self, step: FindTokens, text: str, positions: Collection[int]) -> None:
        self.tokens, self._regex = step.tokens, step._regex
        self._text, self._positions = text, positions

    def stays_text(self, token: AddedToken, piece: Piece, start: int, end: int) -> bool:
        """So does what only the normalizer has made a token of, such as one in full-width letters."""
        at = self._text.find(token.content, *piece.source(start, end))
        return at < 0 or at in self._positions


def steps_for(pipeline: Pipeline, text: str, positions: Collection[int]) -> list[Step]:
    return [_FindOwnTokens(step, text, positions) if isinstance(step, FindTokens) else step for step in pipeline.steps]
