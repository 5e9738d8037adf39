"""Tokens that are spelled inside a message stay text, and the template's own stay tokens.

Each such spelling gets a private character after its first, so that no template can take it for a marker. The text is
rendered so, and the characters then show which spellings came from the messages.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Collection, Iterable
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from tokcli.rows.chat.conversation import Conversation, as_json

Span = tuple[int, int]

THINK_TAGS = ("<think>", "</think>")
# Reasoning at the start of a message's content. The prompt may have had its opening tag.
_INLINE_THOUGHT = re.compile(r"\s*(?:<think>)?((?:(?!<think>).)*?)</think>", re.DOTALL)
_PRIVATE = range(0x10FFFD, 0xFFFFF, -1)
# A template looks these up, and never prints them. A special token such as mBART's tr_TR may begin with their ends.
_STRUCTURE = ("role", "type", "id", "tool_call_id")


def inline_thought(content: str) -> re.Match[str] | None:
    return _INLINE_THOUGHT.match(content) if THINK_TAGS[1] in content else None


def private_character(text: str) -> str:
    return next(char for char in map(chr, _PRIVATE) if char not in text)


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


class Shielded(NamedTuple):
    """A conversation in which so many `spellings` of tokens are broken by the `sign`."""

    conversation: Conversation
    sign: str = ""
    spellings: int = 0


class _Spellings:
    """Finds where a text spells any of some tokens."""

    def __init__(self, tokens: Collection[str]) -> None:
        self.pattern, self._initials = any_of(tokens), {token[0] for token in tokens}
        # The start of one, at the end of a text, could be completed by the text that is printed next.
        self._starts = {token[:size] for token in tokens for size in range(1, len(token))}
        self._longest = max(map(len, tokens), default=0)

    def whole(self, text: str) -> list[int]:
        found, at = list[int](), 0 if any(map(text.__contains__, self._initials)) else len(text)
        while match := self.pattern.search(text, at):
            found.append(match.start())
            at = match.start() + 1
        return found

    def unfinished(self, text: str) -> list[int]:
        end = len(text.rstrip())
        return [start for start in range(max(end - self._longest, 0), end) if text[start:end] in self._starts]


class SpelledTokens:
    """Tells the tokens that messages spell out from the template's own."""

    def __init__(self, special: set[str], markers: set[str], allowed: Collection[str], *, has_think_tags: bool) -> None:
        """`markers` are the added tokens that a template writes. A message may spell the `allowed` tokens.

        A model does write markers that are not special, and the tags around its reasoning. A template that
        `has_think_tags` would cut an answer at any later one.
        """
        self.tokens, self._allowed = special | markers, any_of(allowed)
        self._any, self._by_others = any_of(self.tokens), _Spellings(self.tokens - set(allowed))
        tags = set(THINK_TAGS if has_think_tags else ())
        self._in_thought, self._by_model = (_Spellings(one - set(allowed)) for one in (special - tags, special | tags))
        self.allows_any = bool(allowed)

    def all_places(self, text: str) -> list[int]:
        return [match.start() for match in self._any.finditer(text)]

    def allowed_places(self, text: str) -> list[int]:
        return [match.start() for match in self._allowed.finditer(text)]

    def count(self, text: str) -> int:
        """Count the tokens that would stay text, if a user were to say this."""
        return len(self._by_others.whole(text))

    def broken(self, text: str, sign: str) -> str:
        return _with_sign(text, self._by_others.whole(text), sign)

    def shielded(self, conversation: Conversation) -> Shielded:
        sign, count = "", 0

        def walk(value: Any, spellings: _Spellings, is_text: bool = True) -> Any:
            nonlocal sign, count
            if isinstance(value, dict):
                return {walk(k, spellings, False): walk(v, spellings, k not in _STRUCTURE) for k, v in value.items()}
            if isinstance(value, list):
                return type(value)(walk(item, spellings) for item in value)
            if not isinstance(value, str):
                return value
            found = spellings.whole(value)
            if not (places := sorted({*found, *(spellings.unfinished(value) if is_text else ())})):
                return value
            sign = sign or private_character(as_json([conversation.messages, conversation.variables]))
            count += len(found)
            return _with_sign(value, places, sign)

        def message(one: dict[str, Any]) -> dict[str, Any]:
            if one["role"] != "assistant":
                return dict(walk(one, self._by_others))
            own = {
                k: walk(v, self._by_others if k == "tool_responses" else self._by_model, k not in _STRUCTURE)
                for k, v in one.items()
                if k != "content"
            }
            content = one["content"]
            if "reasoning_content" in one or not (isinstance(content, str) and (thought := inline_thought(content))):
                return own | {"content": walk(content, self._by_model)}
            return own | {
                "content": walk(thought[0], self._in_thought) + walk(content[thought.end() :], self._by_model)
            }

        lists = {k: walk(v, self._by_others) for k, v in conversation.variables.items() if isinstance(v, list)}
        changed = conversation._replace(
            messages=list(map(message, conversation.messages)), variables=conversation.variables | lists
        )
        return Shielded(changed, sign, count)

    def lifted(self, text: str, spans: list[Span], sign: str) -> tuple[str, list[Span], list[int]]:
        """Return the text and the spans without the signs, and the places of the tokens that are meant."""
        if not sign:
            return text, spans, self.all_places(text)
        # A template that prints JSON or Python's spelling of a value may have escaped the sign.
        parts = re.split(f"({any_of((sign, json.dumps(sign)[1:-1], repr(sign)[1:-1])).pattern})", text)
        text, starts = "".join(parts[::2]), list(accumulate(map(len, parts)))[:-1:2]
        shifts = list(accumulate(map(len, parts[1::2]), initial=0))
        literals, places, at = {start - shift - 1 for start, shift in zip(starts, shifts, strict=False)}, [], 0
        while match := self._any.search(text, at):
            is_literal = match.start() in literals
            places += [] if is_literal else [match.start()]
            at = match.start() + 1 if is_literal else match.end()
        moved = [
            (start - shifts[bisect_left(starts, start)], end - shifts[bisect_left(starts, end)]) for start, end in spans
        ]
        return text, moved, places


def _with_sign(text: str, places: list[int], sign: str) -> str:
    cuts = [0, *(place + 1 for place in places), len(text)]
    return sign.join(text[start:end] for start, end in pairwise(cuts))
