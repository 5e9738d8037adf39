"""A conversation in its plain form, and messages, tool calls and tools from each spelling that datasets have."""

import json
from datetime import datetime
from typing import Any, NamedTuple

import xxhash

from tokcli.core.errors import InputError, quote

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bard", "bing", "model"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),  # Its content is the call.
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "tool"), "tool"),
    "system": "system",
}
_PLAIN_ROLES = ("user", "assistant", "system", "tool")
_MASKS = ("weight", "loss", "loss_mask", "train")  # OpenAI's, ms-swift's, verl's and Axolotl's
_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA_PARTS = ("image", "image_url", "input_image", "audio", "input_audio", "video", "video_url", "file")
_PLAIN_TEXT_KEYS = frozenset(("type", "text", "cache_control", "annotations", "logprobs"))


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
    now: datetime | None = None  # It is fixed, since the renderings of one conversation are compared.

    @property
    def has_answer(self) -> bool:
        return any(map(is_learned, self.messages))

    @property
    def has_calls(self) -> bool:
        return any("tool_calls" in message for message in self.messages)

    def with_messages(self, messages: list[Message]) -> "Conversation":
        return Conversation(messages, self.variables, self.now)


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


def said(role: str, content: Any) -> Message:
    return {"role": role, "content": content}


def call_id(*seed: Any) -> str:
    """Make up an id of the form that the strictest templates ask for. The same seed gives the same one."""
    return xxhash.xxh3_64_hexdigest(json.dumps(seed).encode())[:9]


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


def is_plain_message(value: Any) -> bool:
    """Tell whether `read_messages` would leave a value as it is."""
    is_text = type(value) is dict and len(value) == 2 and type(value.get("content")) is str
    return is_text and value.get("role") in _PLAIN_ROLES


def read_messages(values: list[Any]) -> list[Message]:
    """Calls that are messages of their own join the assistant's message before them."""
    messages = list[Message]()
    for number, value in enumerate(values, 1):
        if isinstance(value, str) and value.lstrip().startswith("{"):
            value = parsed(value, f"message {number}")
        for message in [dict(value)] if is_plain_message(value) else (_message(one, number) for one in _blocks(value)):
            if message["role"] != "call":
                messages.append(message)
            elif messages and messages[-1]["role"] == "assistant":
                messages[-1]["tool_calls"] = [*messages[-1].get("tool_calls", ()), *message.get("tool_calls", ())]
            else:
                messages.append(message | {"role": "assistant"})
    return messages


def _blocks(value: Any) -> list[Any]:
    """Anthropic's layout has calls and results among a message's parts. Each result becomes a message."""
    parts = value.get("content") if isinstance(value, dict) else None
    if not (isinstance(parts, list) and {"tool_use", "tool_result"} & set(map(_kind, parts))):
        return [value]
    uses, results = ([part for part in parts if _kind(part) == kind] for kind in ("tool_use", "tool_result"))
    calls = [{"id": use.get("id"), "name": use.get("name"), "arguments": use.get("input")} for use in uses]
    rest = [part for part in parts if part not in uses and part not in results]
    answered = [said("tool", one.get("content") or "") | {"tool_call_id": one.get("tool_use_id")} for one in results]
    return answered + [value | {"content": rest, "tool_calls": calls}] * bool(rest or calls)


def _message(value: Any, number: int) -> Message:
    """As in transformers, null fields are dropped and reasoning goes by both of its usual names."""
    message = {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else {}
    if "role" not in message and "from" in message:
        message = _from_sharegpt(message, number)
    if not isinstance(role := message.get("role"), str):
        raise BadConversationError(f'message {number} has no "role" or "from": {quote(value)}', "a message has no role")
    message["role"] = _ROLES.get(role.strip().lower(), role)  # "Assistant" would be printed, and never labelled.
    if message["role"] == "call":
        message |= {"content": "", "tool_calls": message.get("content")}
    if not (
        isinstance(results := message.get("tool_responses", []), list) and all(type(one) is dict for one in results)
    ):
        raise BadConversationError(f"tool_responses of message {number} is not a list of objects")
    if not results:
        message.pop("tool_responses", None)
    if calls := _calls(message.pop("tool_calls", None) or message.pop("function_call", None), number):
        message["tool_calls"] = calls
    if "content" in message:
        message |= _content(message, number)
    reasoning = next((message[key] for key in REASONING_KEYS if message.get(key)), None)
    if "content" not in message and reasoning is None and not calls and "tools" not in message:
        problem = f'message {number} has no "content", only {quote(list(message))}'
        raise BadConversationError(problem, "a message has no content")
    if not all(_is_on(message[key], key, number) for key in _MASKS if key in message):
        message["weight"] = 0
    message = {"content": "", **message} if "content" not in message else message
    return message if reasoning is None else {"thinking": reasoning, **message, "reasoning_content": reasoning}


def read_tools(tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A bare function, as in Anthropic's, LLaMA-Factory's and OpenAI's older files, is wrapped as templates expect."""
    read = []
    for tool in tools:
        # Cohere's own layout has parameter_definitions, and its template takes that as it is.
        if "name" in tool and tool.get("type", "function") == "function" and "parameter_definitions" not in tool:
            named = {
                "parameters" if key == "input_schema" else key: item for key, item in tool.items() if key != "type"
            }
            tool = {"type": "function", "function": named}
        function = tool.get("function")
        if isinstance(function, dict) and isinstance(parameters := function.get("parameters"), str):
            tool = tool | {"function": function | {"parameters": parsed(parameters or "{}", "a tool's parameters")}}
        read.append(tool)
    return read


def has_null_parameters(tools: list[dict[str, Any]]) -> bool:
    """No schema has a parameter that is null. A table has put it there, for the tools of its other rows."""
    for value in tools:
        for key in ("function", "parameters", "properties"):
            value = member if isinstance(member := value.get(key), dict) else {}
        if None in value.values():
            return True
    return False


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return type(value)(map(without_nulls, value)) if isinstance(value, list) else value


def _from_sharegpt(message: Message, number: int) -> Message:
    speaker = str(message.pop("from")).lower()
    if speaker not in _ROLES:
        problem = f"message {number} is from {quote(speaker)}, not from human, gpt or system"
        raise BadConversationError(problem, "a message is from an unknown speaker")
    if "value" in message:
        message["content"] = message.pop("value")
    return {"role": speaker, **message}


def _calls(value: Any, number: int) -> list[dict[str, Any]]:
    what = f"a function call in message {number}"
    calls = parsed(value, what) if value else None
    return [_call(parsed(call, what), number) for call in (calls if isinstance(calls, list) else [calls]) if call]


def _call(call: Any, number: int) -> dict[str, Any]:
    if isinstance(call, dict) and call.get("function") is None and "name" in call:
        outer = {key: call[key] for key in ("id",) if key in call}
        inner = {key: item for key, item in call.items() if key not in ("id", "type", "function")}
        call = {**outer, "type": "function", "function": inner}
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        problem = f"a call in message {number} names no function: {quote(call)}"
        raise BadConversationError(problem, "a tool call names no function")
    arguments = function.get("arguments")
    # Some files have the JSON encoded twice. A string that is not JSON at all, such as code, is the argument itself.
    while isinstance(arguments, str) and arguments.lstrip().startswith(("{", '"{')):
        arguments = parsed(arguments, f"the string of arguments in message {number}")
    call = {key: item for key, item in call.items() if item is not None}
    return {**call, "function": function | {"arguments": {} if arguments in (None, "") else arguments}}


def _content(message: Message, number: int) -> Message:
    """Return the message's content, and its reasoning if that is among its parts."""
    content, is_result = message["content"], message["role"] == "tool"
    if isinstance(content, str):
        return {}
    if not isinstance(content, list | dict):
        if is_result:
            return {"content": as_json(content)}
        problem = f"the content of message {number} is {quote(content)}, not text"
        raise BadConversationError(problem, "a message's content is not text")
    items = content if isinstance(content, list) else [content]
    if is_result and not (items and all(_kind(item) in (*_TEXT_PARTS, *_MEDIA_PARTS) for item in items)):
        return {}
    if not all(isinstance(item, str) or _kind(item) for item in items):
        return {"content": as_json(content)}
    parts, thoughts = Parts(), []
    for item in items:
        part = {"type": "text", "text": item} if isinstance(item, str) else without_nulls(item)
        if part["type"] in ("thinking", "reasoning") and isinstance(
            thought := part.get("thinking", part.get("text")), str
        ):
            thoughts.append(thought)
        elif part["type"] in _TEXT_PARTS and not isinstance(part.get("text"), str):
            problem = f'a text part of message {number} has no "text", only {quote(list(part))}'
            raise BadConversationError(problem, "a message's content is not text")
        else:
            parts.append(part | {"type": "text"} if part["type"] in _TEXT_PARTS else part)
    is_text = all(part["type"] == "text" and part.keys() <= _PLAIN_TEXT_KEYS for part in parts)
    reasoning = {"reasoning_content": "".join(thoughts)} if thoughts else {}
    return {"content": text_of(parts) if is_text else parts, **reasoning}


def text_of(parts: Parts) -> str:
    return "".join(part["text"] for part in parts if part["type"] == "text")


def text_in(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else text_of(content) if isinstance(content, Parts) else ""


def _kind(item: Any) -> str | None:
    return item["type"] if isinstance(item, dict) and isinstance(item.get("type"), str) else None


def _is_on(value: Any, key: str, number: int) -> bool:
    if isinstance(value, int | float):
        return bool(value)
    if (word := str(value).strip().lower()) in ("0", "0.0", "false", "1", "1.0", "true"):
        return word in ("1", "1.0", "true")
    problem = f"{key} of message {number} is {quote(value)}, not true, false or a number"
    raise BadConversationError(problem, "a message's loss mask is not true, false or a number")
