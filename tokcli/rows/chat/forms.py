"""The form in which one template can render each thing, found by trying made-up conversations on it.

Templates disagree: some take content only as parts, and some take a call's arguments only as a string. Given the other
form, most do not fail. They print nothing, or Python's spelling of a dict, and a model would learn that.
"""

import re
from functools import cached_property
from itertools import groupby, product
from typing import Any

from tokcli.rows.chat.conversation import (
    BadConversationError,
    Conversation,
    Message,
    Parts,
    as_json,
    call_id,
    said,
    text_of,
)
from tokcli.rows.chat.template import ChatTemplate

_PROPERTIES = {"qzx_key": {"type": "string", "description": "A key"}}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["qzx_key"]}
TOOL = {"type": "function", "function": {"name": "qzx_tool", "description": "A tool", "parameters": _PARAMETERS}}
_ARGUMENTS, _RESULT = {"qzx_key": "Qzx value"}, {"qzx_result": "Qzx result"}
_GARBAGE = ("'text'", "'qzx_key': 'Qzx", "'qzx_result'", '\\"qzx_key')
_ID = "qzxcall01"


def made_up_call(count: int = 1, id_: str | None = _ID) -> Message:
    call = {"type": "function", "function": {"name": "qzx_tool", "arguments": _ARGUMENTS}}
    return said("assistant", "") | {"tool_calls": [call | ({"id": id_} if id_ else {})] * count}


def made_up_result(id_: str | None = _ID) -> Message:
    return said("tool", "Qzx result") | {"name": "qzx_tool"} | ({"tool_call_id": id_} if id_ else {})


class Forms:
    """Adapts conversations to one template. Each form is tried when a conversation first needs it."""

    def __init__(self, template: ChatTemplate, blank: Conversation) -> None:
        """`blank` has the variables to try things with."""
        self._template, self._blank = template, blank
        self._needs_parts = dict(zip(("user", "assistant"), self._exchange_forms(), strict=True))

    def arranged(self, conversation: Conversation) -> Conversation:
        """Give calls and results the order and the ids that the template needs to print each beside the other."""
        messages = conversation.messages
        if not conversation.has_calls:
            return conversation
        if "tool_responses" not in self._template.source:
            messages = [part for message in messages for part in _with_own_results(message)]
        messages = messages if self._prints_ids else _in_order_of_calls(messages)
        return conversation.with_messages(_with_ids(messages) if self._needs_ids else messages)

    def adapted(self, conversation: Conversation) -> Conversation:
        return conversation.with_messages(list(map(self._message, conversation.messages)))

    def _message(self, message: Message) -> Message:
        role, content = message["role"], message["content"]
        if role not in self._needs_parts:
            self._needs_parts[role] = self._role_needs_parts(role)
        if isinstance(content, Parts):
            content = list(content) if self._takes_parts else text_of(content)
        elif not isinstance(content, str) and not self._takes_results:
            content = as_json(content)
        if isinstance(content, str) and self._needs_parts[role]:
            content = _as_parts(content)
        if "tool_calls" in message:
            is_silent = message["content"] == ""
            return _with_calls(message | {"content": content}, is_silent, *self._call_forms)
        return message if content is message["content"] else message | {"content": content}

    def _prints(self, messages: list[Message], *words: str) -> bool:
        try:
            text = self._template.render(self._blank.with_messages(messages))
        except BadConversationError:
            return False
        return all(word in text for word in words) and not any(garbage in text for garbage in _GARBAGE)

    def _said(self, role: str, text: str, as_parts: bool | None = None) -> Message:
        needs_parts = self._needs_parts.get(role) if as_parts is None else as_parts
        return said(role, _as_parts(text) if needs_parts else text)

    def _exchange_forms(self) -> tuple[bool, bool]:
        for user, assistant in ((False, False), (True, True), (True, False), (False, True)):
            messages = [self._said("user", "Qzx one", user), self._said("assistant", "Qzx two", assistant)]
            if self._prints(messages, "Qzx one", "Qzx two"):
                return user, assistant
        return False, False

    def _role_needs_parts(self, role: str) -> bool:
        def prints(as_parts: bool) -> bool:
            one = self._said(role, "Qzx three", as_parts)
            messages = self._with_result(one) if role == "tool" else [one, self._said("user", "Qzx one")]
            return self._prints(messages, "Qzx three")

        return not prints(False) and (prints(True) or self._needs_parts["user"])

    @cached_property
    def _takes_parts(self) -> bool:
        return self._needs_parts["user"] or self._prints([self._said("user", "Qzx one", True)], "Qzx one")

    @cached_property
    def _takes_results(self) -> bool:
        """This says whether a tool's result may be an object."""
        return self._prints(self._with_result({"role": "tool", "content": _RESULT}), "qzx_result", "Qzx result")

    @cached_property
    def _call_forms(self) -> tuple[bool, bool]:
        """This says whether a call with no words beside it needs null content, and whether its arguments must be a
        string.
        """
        for needs_null, needs_string in product((False, True), repeat=2):
            if self._prints(self._call(needs_null, needs_string), "qzx_tool", "Qzx value"):
                return needs_null, needs_string
        return False, False

    @cached_property
    def prints_calls(self) -> bool:
        return self._prints(self._call(*self._call_forms), "Qzx value")

    @cached_property
    def prints_each_call(self) -> bool:
        question, calling = self._call(*self._call_forms)
        [call] = calling["tool_calls"]
        second = call | {"id": "qzxcall02", "function": call["function"] | {"name": "qzx_second"}}
        return self._prints([question, calling | {"tool_calls": [call, second]}], "qzx_second")

    @cached_property
    def _prints_ids(self) -> bool:
        return self._prints(self._with_result(self._said("tool", "Qzx result")), _ID)

    @cached_property
    def _needs_ids(self) -> bool:
        result = self._said("tool", "Qzx result")
        usual, *others = (self._prints(self._with_result(result, id_)) for id_ in (_ID, None, "call_qzx"))
        return usual and not all(others)

    def _call(self, needs_null: bool, needs_string: bool, id_: str | None = _ID) -> list[Message]:
        calling = _with_calls(made_up_call(id_=id_) | self._said("assistant", ""), True, needs_null, needs_string)
        return [self._said("user", "Qzx one"), calling]

    def _with_result(self, result: Message, id_: str | None = _ID) -> list[Message]:
        return [*self._call(*self._call_forms, id_), made_up_result(id_) | result]


def _as_parts(text: str) -> list[dict[str, Any]]:
    return [{"type": "text", "text": text}]


def _with_calls(message: Message, is_silent: bool, needs_null: bool, needs_string: bool) -> Message:
    if needs_null and is_silent:
        message = message | {"content": None}
    if not needs_string:
        return message
    return message | {"tool_calls": list(map(_with_string_arguments, message["tool_calls"]))}


def _with_string_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    return call | {
        "function": call["function"] | {"arguments": arguments if isinstance(arguments, str) else as_json(arguments)}
    }


def _with_own_results(message: Message) -> list[Message]:
    """Part a message that has calls, their results and the words after those, as Gemma's datasets do."""
    if "tool_responses" not in message:
        return [message]
    calling = {key: item for key, item in message.items() if key != "tool_responses"} | {"content": ""}
    results = [said("tool", one.get("response", "")) | {"name": one.get("name")} for one in message["tool_responses"]]
    after: Message = {key: message[key] for key in ("role", "content", "weight") if key in message}
    return [calling, *results, *[after] * bool(message["content"])]


def _in_order_of_calls(messages: list[Message]) -> list[Message]:
    ordered, places = list[Message](), dict[Any, int]()
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        some = list(run)
        if not is_result:
            places = {str(call.get("id")): at for at, call in enumerate(some[-1].get("tool_calls", ()))}
        elif all(str(result.get("tool_call_id")) in places for result in some):
            some.sort(key=lambda result: places[str(result.get("tool_call_id"))])
        ordered += some
    return ordered


def _with_ids(messages: list[Message]) -> list[Message]:
    """Give each call an id of nine letters and digits, and each result that of its call."""
    changed, waiting = list[Message](), list[tuple[Any, str]]()
    for number, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            waiting = [
                (call.get("id"), _usable(call.get("id"), call_id(number, at, call))) for at, call in enumerate(calls)
            ]
            message = message | {
                "tool_calls": [one | {"id": id_} for one, (_, id_) in zip(calls, waiting, strict=True)]
            }
        elif message["role"] == "tool":
            old = message.get("tool_call_id")
            at = next((at for at, (id_, _) in enumerate(waiting) if id_ == old), 0)
            message = message | {"tool_call_id": waiting.pop(at)[1] if waiting else _usable(old, call_id(old))}
        changed.append(message)
    return changed


def _usable(id_: Any, other: str) -> str:
    """An id that others refer to gives the same one wherever it stands."""
    return other if id_ is None else str(id_) if re.fullmatch("[A-Za-z0-9]{9}", str(id_)) else call_id(id_)
