"""The form in which one template can render each thing, found by trying made-up conversations on it.

Templates disagree: some take content only as parts, and some take a call's arguments only as a string. Given the
other form, most do not fail. They print nothing, or Python's spelling of a dict, and a model would learn that.
"""

from collections.abc import Callable
from functools import cached_property
from itertools import product
from typing import Any

from tokcli.chat.conversation import BadConversationError, Conversation, Message, Parts, as_json
from tokcli.chat.messages import text_of

_PROPERTIES = {"qzx_key": {"type": "string", "description": "A key"}}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["qzx_key"]}
_TOOL = {"type": "function", "function": {"name": "qzx_tool", "description": "A tool", "parameters": _PARAMETERS}}
_ARGUMENTS, _RESULT = {"qzx_key": "Qzx value"}, {"qzx_result": "Qzx result"}
_GARBAGE = ("'text'", "'qzx_key': 'Qzx", "'qzx_result'", '\\"qzx_key')


def switches_of(variables: dict[str, Any]) -> dict[str, Any]:
    """Return the variables that may change a template's forms. Of the tools, only their presence may."""
    switches = {name: value for name, value in variables.items() if name not in ("tools", "documents")}
    return {"tools": variables["tools"] and [_TOOL], "documents": None, **switches}


class Forms:
    """Adapts conversations to one template. Each form is tried when a conversation first needs it."""

    def __init__(self, render: Callable[[Conversation], str], switches: dict[str, Any]) -> None:
        self._render, self._switches = render, switches
        self._needs_parts = dict(zip(("user", "assistant"), self._exchange_forms(), strict=True))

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
            text = self._render(Conversation(messages, self._switches))
        except BadConversationError:
            return False
        return all(word in text for word in words) and not any(garbage in text for garbage in _GARBAGE)

    def _said(self, role: str, text: str, as_parts: bool | None = None) -> Message:
        needs_parts = self._needs_parts[role] if as_parts is None else as_parts
        return {"role": role, "content": _as_parts(text) if needs_parts else text}

    def _exchange_forms(self) -> tuple[bool, bool]:
        for user, assistant in ((False, False), (True, True), (True, False), (False, True)):
            messages = [self._said("user", "Qzx one", user), self._said("assistant", "Qzx two", assistant)]
            if self._prints(messages, "Qzx one", "Qzx two"):
                return user, assistant
        return False, False

    def _role_needs_parts(self, role: str) -> bool:
        def prints(as_parts: bool) -> bool:
            said = self._said(role, "Qzx three", as_parts)
            messages = self._with_result(said) if role == "tool" else [said, self._said("user", "Qzx one")]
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

    def _call(self, needs_null: bool, needs_string: bool) -> list[Message]:
        call = {"id": "qzxcall01", "type": "function", "function": {"name": "qzx_tool", "arguments": _ARGUMENTS}}
        calling = _with_calls(self._said("assistant", "") | {"tool_calls": [call]}, True, needs_null, needs_string)
        return [self._said("user", "Qzx one"), calling]

    def _with_result(self, result: Message) -> list[Message]:
        return [*self._call(*self._call_forms), result | {"name": "qzx_tool", "tool_call_id": "qzxcall01"}]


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
