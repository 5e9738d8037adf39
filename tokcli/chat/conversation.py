"""A conversation in the one form that every stored form is brought to."""

import json
from typing import Any, NamedTuple

from tokcli.errors import InputError, quote

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class BadConversationError(InputError):
    """One conversation cannot be used; the others may be fine."""

    def __init__(self, message: str, cause: str | None = None) -> None:
        """`cause` is the message without what is particular to this record, so that records can be counted by it."""
        super().__init__(message)
        self.cause = cause or message


class Conversation(NamedTuple):
    """A message's content is a string, unless it has parts that are not plain text or is a tool's JSON result.

    A call's arguments are an object, and an answer that is not to be learned has a weight of 0.
    """

    messages: list[Message]
    variables: dict[str, Any]  # for the template: tools, documents, and switches such as enable_thinking

    @property
    def has_answer(self) -> bool:
        return any(map(is_learned, self.messages))

    def with_messages(self, messages: list[Message]) -> "Conversation":
        return Conversation(messages, self.variables)


class Completion(NamedTuple):
    """Two plain strings, which take no chat template."""

    prompt: str
    completion: str


class Preference(NamedTuple):
    """A preference pair, as two conversations that each include the prompt."""

    chosen: Conversation | Completion
    rejected: Conversation | Completion


def is_learned(message: Message) -> bool:
    return message["role"] == "assistant" and bool(message.get("weight", 1))


class Parts(list[dict[str, Any]]):
    """A message's content as a list of parts, which a tool's result that happens to be a list is not."""


def parsed(value: Any, what: str) -> Any:
    """Tables and some datasets keep lists and objects as strings of JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise BadConversationError(f"{what} is not valid JSON: {quote(value)}", "a field is not valid JSON") from None


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
