"""A conversation, from a record in the `messages` layout or in ShareGPT's."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from tokcli.errors import InputError, quote

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_LIST_KEYS = ("messages", "conversations", "conversation")
_SHAREGPT_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bard", "bing", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "tool"), "tool"),
    "system": "system",
}


class BadConversationError(InputError):
    """One conversation cannot be used; the others may be fine."""


class Conversation(NamedTuple):
    messages: list[Message]
    variables: dict[str, Any]  # for the template: tools, documents, and switches such as enable_thinking

    @property
    def has_answer(self) -> bool:
        return any(map(is_learned, self.messages))

    def with_messages(self, messages: list[Message]) -> "Conversation":
        return Conversation(messages, self.variables)


def is_learned(message: Message) -> bool:
    """A weight of 0 is how OpenAI's fine-tuning files leave an answer out."""
    return message["role"] == "assistant" and bool(message.get("weight", 1))


def parse_conversation(data: bytes, defaults: Mapping[str, Any]) -> Conversation:
    return read_conversation(_parsed(data.decode(errors="surrogateescape"), "the conversation"), defaults)


def read_conversation(record: Any, defaults: Mapping[str, Any]) -> Conversation:
    """`record` is a list of messages, or holds one. Its own variables win over `defaults`."""
    record = _plain(record)
    if not isinstance(record, dict):
        record = {"messages": record}
    key = next((key for key in _LIST_KEYS if record.get(key) is not None), None)
    if key is None:
        raise BadConversationError(f'there is no "messages" or "conversations", only {quote(list(record), 200)}')
    listed = _parsed(record[key], key)
    if not isinstance(listed, list) or not listed:
        raise BadConversationError(f"{key} is {quote(listed)}, not a list of messages")
    messages = [_message(message, number) for number, message in enumerate(listed, 1)]
    if isinstance(record.get("system"), str) and record["system"] and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": record["system"]})
    switches = _parsed(record.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    if not isinstance(switches, dict):
        raise BadConversationError(f"chat_template_kwargs is {quote(switches)}, not an object")
    lists = {name: _parsed(record[name], name) for name in ("tools", "documents") if record.get(name) not in (None, "")}
    variables = {"tools": None, "documents": None, **_plain(defaults), **switches, **lists}
    for name in ("tools", "documents"):
        value = variables[name]
        if value is not None and not (isinstance(value, list) and all(isinstance(item, dict) for item in value)):
            raise BadConversationError(f"{name} is {quote(value)}, not a list of objects")
    return Conversation(messages, variables)


def _message(value: Any, number: int) -> Message:
    """As in transformers, null fields are dropped and reasoning goes by both of its usual names."""
    message = {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else {}
    if "role" not in message and "from" in message:
        message = _from_sharegpt(message, number)
    if not isinstance(message.get("role"), str):
        raise BadConversationError(f'message {number} has no "role" or "from": {quote(value)}')
    if (role := message["role"].strip().lower()) in _SHAREGPT_ROLES.values():
        message["role"] = role  # "Assistant" would be printed, and never labelled
    if not isinstance(message.get("content", ""), str | list | dict):
        raise BadConversationError(f"the content of message {number} is {quote(message['content'])}, not text")
    reasoning = next((message[key] for key in REASONING_KEYS if key in message), None)
    if "content" not in message and reasoning is None and not message.get("tool_calls") and "tools" not in message:
        raise BadConversationError(f'message {number} has no "content", only {quote(list(message))}')
    return message if reasoning is None else {"thinking": reasoning, **message, "reasoning_content": reasoning}


def _from_sharegpt(message: Message, number: int) -> Message:
    speaker = str(message.pop("from")).lower()
    if speaker not in _SHAREGPT_ROLES:
        raise BadConversationError(f"message {number} is from {quote(speaker)}, not from human, gpt or system")
    if "value" in message:
        message["content"] = message.pop("value")
    if speaker == "function_call":
        calls = _parsed(message.get("content"), f"the function call in message {number}")
        calls = [{"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])]
        message |= {"content": "", "tool_calls": calls}
    return {"role": _SHAREGPT_ROLES[speaker], **message}


def _parsed(value: Any, what: str) -> Any:
    """Tables and some datasets keep lists as strings of JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise BadConversationError(f"{what} is not valid JSON: {quote(value)}") from None


def _plain(value: Any, depth: int = 0) -> Any:
    """Only data reaches a template: an object's methods would be a way out of the sandbox."""
    if depth > 100:
        raise BadConversationError("the conversation is nested more than 100 levels deep")
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    if isinstance(value, str):
        return str.__str__(value)
    if hasattr(value, "tolist"):
        return _plain(value.tolist(), depth + 1)
    raise BadConversationError(f"{quote(value)} is not JSON data, such as a dict, a list or a string")
