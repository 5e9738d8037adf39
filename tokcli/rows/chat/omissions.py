"""What a template leaves out of a conversation. Each thing is tagged, and the tags that are not printed are counted."""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from tokcli.corpus.losses import Loss, quoted_name
from tokcli.rows.chat.conversation import REASONING_KEYS, BadConversationError, Conversation, Message, Parts

_TAG = re.compile("qzx([0-9]+)xzq", re.IGNORECASE)
_END_OF_THOUGHT = "</think>"
REMEDY = "use a template that has a place for that"


def _left_out(what: str, noun: str) -> Loss:
    return Loss(f"the chat template leaves out {what}", noun, REMEDY)


LOST_REASONING = _left_out("the reasoning of {}", "message")
_CALLS = _left_out("the tool calls of {}", "message")
LOST_WORDS = _left_out("the text beside the tool calls of {}", "message")
_VARIABLES = {name: _left_out(f"the {name} of {{}}", "conversation") for name in ("tools", "documents")}


def is_grave(loss: Loss) -> bool:
    """Without these, an answer would be learned with no cause. Without its reasoning or its aside, it still has one."""
    return loss.remedy == REMEDY and loss not in (LOST_REASONING, LOST_WORDS)


def omissions(conversation: Conversation, render: Callable[[Conversation], str]) -> Counter[Loss]:
    tagger = _Tagger()
    variables = {name: tagger.variable(name, conversation.variables[name]) for name in _VARIABLES}
    messages = [tagger.message(message, index) for index, message in enumerate(conversation.messages)]
    tagged = conversation._replace(messages=messages, variables=conversation.variables | variables)
    try:
        printed = set(map(int, _TAG.findall(render(tagged))))
    except BadConversationError:  # A template that refuses the tagged text does look at it.
        printed = set(range(len(tagger.things)))
    missing = dict.fromkeys(thing for number, thing in enumerate(tagger.things) if number not in printed)
    return Counter(loss for loss, _ in missing) + _omitted_parts(conversation, render)


class _Tagger:
    """Puts a tag on each part of a conversation, so that one which is not printed can be named."""

    def __init__(self) -> None:
        self.things: list[tuple[Loss, int]] = []  # For each tag, this has what would be lost and its message.

    def message(self, message: Message, index: int) -> Message:
        content, changes = message["content"], dict[str, Any]()
        if reasoning := message.get("reasoning_content"):
            tagged = _tagged(reasoning, self._tag(LOST_REASONING, index, reasoning))
            changes = {key: tagged for key in REASONING_KEYS if key in message}
        if calls := message.get("tool_calls"):
            changes["tool_calls"] = [self._function(call, _CALLS, index) for call in calls]
        role = LOST_WORDS if calls else _left_out(f"{{}} with the role {quoted_name(message['role'])}", "message")
        if isinstance(content, Parts):
            content = Parts(self._part(part, role, index) for part in content)
        elif isinstance(content, str) and message["role"] == "assistant" and _END_OF_THOUGHT in content:
            thought, _, answer = content.rpartition(_END_OF_THOUGHT)
            thought = _tagged(thought, self._tag(LOST_REASONING, index, thought.replace("<think>", "")))
            content = thought + _END_OF_THOUGHT + _tagged(answer, self._tag(role, index, answer))
        else:
            content = _tagged(content, self._tag(role, index, content))
        return message | changes | {"content": content}

    def variable(self, name: str, items: list[dict[str, Any]] | None) -> Any:
        loss = _VARIABLES[name]
        return items and [
            self._function(item, loss, 0) if "function" in item else _tagged(item, self._tag(loss, 0, item))
            for item in items
        ]

    def _part(self, part: dict[str, Any], loss: Loss, index: int) -> dict[str, Any]:
        is_text = part["type"] == "text"
        return part | {"text": _tagged(part["text"], self._tag(loss, index, part["text"]))} if is_text else part

    def _function(self, item: dict[str, Any], loss: Loss, index: int) -> dict[str, Any]:
        """The name is tagged, since a template that prints a function at all prints that."""
        function = item["function"]
        if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
            return item
        return item | {"function": function | {"name": name + self._tag(loss, index, name)}}

    def _tag(self, loss: Loss, index: int, value: Any) -> str:
        """A value with no text has nothing to lose, and gets no tag."""
        if _tagged(value, "?") == value:
            return ""
        self.things.append((loss, index))
        return f"qzx{len(self.things) - 1}xzq"


def _tagged(value: Any, tag: str) -> Any:
    """Put the tag at the end of each text in the value, inside any white space."""
    if isinstance(value, dict):
        return {key: _tagged(item, tag) for key, item in value.items()}
    if isinstance(value, list):
        return [_tagged(item, tag) for item in value]
    end = len(value.rstrip()) if isinstance(value, str) else 0
    return value[:end] + tag + value[end:] if end else value


def _omitted_parts(conversation: Conversation, render: Callable[[Conversation], str]) -> Counter[Loss]:
    """An image has no text to tag. It is left out if the text is the same without it."""
    contents = [message["content"] for message in conversation.messages]
    kinds = Counter(part["type"] for content in contents if isinstance(content, Parts) for part in content)
    del kinds["text"]
    omitted = Counter[Loss]()
    for kind, count in kinds.items():
        messages = [
            message | {"content": Parts(part for part in content if part["type"] != kind)}
            if isinstance(content, Parts)
            else message
            for message, content in zip(conversation.messages, contents, strict=True)
        ]
        try:
            omitted[_left_out(f"{{}} of the type {quoted_name(kind)}", "part")] = count * (
                render(conversation.with_messages(messages)) == render(conversation)
            )
        except BadConversationError:
            continue
    return omitted
