"""A conversation to its text under one template, with the places of its answers and of its special tokens.

Made-up conversations show the form in which the template can render each thing. Templates disagree: some take content
only as parts, and some take a call's arguments only as a string. Given the other form, most do not fail. They print
nothing, or Python's spelling of a dict, and a model would learn that.

To find what a template leaves out, each thing is tagged, and the tags that are not printed are counted.
"""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Hashable
from datetime import datetime
from functools import cached_property, partial
from itertools import product
from os.path import commonprefix
from typing import Any

from tokcli.core.errors import flag
from tokcli.corpus.losses import Loss, quoted_name
from tokcli.rows.chat.answers import AnswerFinder, Outline, Render, Rendered, Shape
from tokcli.rows.chat.conversation import (
    REASONING_KEYS,
    BadConversationError,
    Conversation,
    Message,
    Parts,
    as_json,
    is_learned,
    text_of,
)
from tokcli.rows.chat.literal import SpelledTokens
from tokcli.rows.chat.template import ChatTemplate, current_time, variables_in

_PROPERTIES = {"qzx_key": {"type": "string", "description": "A key"}}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["qzx_key"]}
_TOOL = {"type": "function", "function": {"name": "qzx_tool", "description": "A tool", "parameters": _PARAMETERS}}
_ARGUMENTS, _RESULT = {"qzx_key": "Qzx value"}, {"qzx_result": "Qzx result"}
_GARBAGE = ("'text'", "'qzx_key': 'Qzx", "'qzx_result'", '\\"qzx_key')

_TAG = re.compile("qzx([0-9]+)xzq", re.IGNORECASE)
_END_OF_THOUGHT = "</think>"

_SPELLED = Loss(
    "Kept as plain text {} that the messages spell",
    "special token",
    f"if they are meant as tokens, name each with {flag('--allow-special')}, or give {flag('--allow-special', 'all')}",
    is_figure=True,
)
_MOST_REMEMBERED = 1024  # shapes, or sets of switches
_NO_VARIABLES = {"tools": None, "documents": None}
_END_MARK = "Qzx end"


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


def _left_out(what: str, noun: str) -> Loss:
    return Loss(f"the chat template leaves out {what}", noun, "use a template that has a place for that")


_REASONING = _left_out("the reasoning of {}", "message")
_CALLS = _left_out("the tool calls of {}", "message")
_BESIDE_CALLS = _left_out("the text beside the tool calls of {}", "message")
_VARIABLES = {name: _left_out(f"the {name} of {{}}", "conversation") for name in ("tools", "documents")}


def omissions(conversation: Conversation, text: str, render: Callable[[Conversation], str]) -> Counter[Loss]:
    """`text` is what `render` gives for the conversation."""
    tagger = _Tagger()
    variables = {name: tagger.variable(name, conversation.variables[name]) for name in _VARIABLES}
    messages = [tagger.message(message, index) for index, message in enumerate(conversation.messages)]
    try:
        printed = set(map(int, _TAG.findall(render(Conversation(messages, conversation.variables | variables)))))
    except BadConversationError:  # A template that refuses the tagged text does look at it.
        printed = set(range(len(tagger.things)))
    missing = dict.fromkeys(thing for number, thing in enumerate(tagger.things) if number not in printed)
    return Counter(loss for loss, _ in missing) + _omitted_parts(conversation, text, render)


class _Tagger:
    """Puts a tag on each part of a conversation, so that one which is not printed can be named."""

    def __init__(self) -> None:
        self.things: list[tuple[Loss, int]] = []  # For each tag, this has what would be lost and its message.

    def message(self, message: Message, index: int) -> Message:
        content, changes = message["content"], dict[str, Any]()
        if reasoning := message.get("reasoning_content"):
            tagged = _tagged(reasoning, self._tag(_REASONING, index, reasoning))
            changes = {key: tagged for key in REASONING_KEYS if key in message}
        if calls := message.get("tool_calls"):
            changes["tool_calls"] = [self._function(call, _CALLS, index) for call in calls]
        role = _BESIDE_CALLS if calls else _left_out(f"{{}} with the role {quoted_name(message['role'])}", "message")
        if isinstance(content, Parts):
            content = Parts(self._part(part, role, index) for part in content)
        elif isinstance(content, str) and message["role"] == "assistant" and _END_OF_THOUGHT in content:
            thought, _, answer = content.rpartition(_END_OF_THOUGHT)
            thought = _tagged(thought, self._tag(_REASONING, index, thought.replace("<think>", "")))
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


def _omitted_parts(conversation: Conversation, text: str, render: Callable[[Conversation], str]) -> Counter[Loss]:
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
                render(conversation.with_messages(messages)) == text
            )
        except BadConversationError:
            continue
    return omitted


class Renderer:
    """Threads can share it."""

    def __init__(self, template: ChatTemplate, special_tokens: list[str], spelled: SpelledTokens) -> None:
        self._template, self._spelled = template, spelled
        self._finder = AnswerFinder(template.source, special_tokens, template.tokens.get("eos_token"))
        self._forms: dict[str, Forms] = {}
        self._usual_render: Render | None = None
        self._outlines: dict[Hashable, Outline | bool] = {}  # True is a shape seen once, and False one with no outline.

    def render(self, conversation: Conversation, *, has_prompt: bool, with_labels: bool) -> Rendered:
        render = self._render_for(conversation)
        text, shape = render(conversation, has_prompt), Shape.of(conversation, self._finder.is_plain)
        outline = shape and self._outline(shape, conversation, render, has_prompt, with_labels)
        if not (shape and outline and (rendered := outline.filled(shape.cores, text))):
            return self._studied(conversation, text, render, has_prompt, with_labels)
        if count := self._spelled.count("\0".join(shape.cores)):
            rendered = rendered._replace(losses=[*rendered.losses, (_SPELLED, count)])
        if self._spelled.allows_any:
            places = {*rendered.special_places, *self._spelled.allowed_places(text)}
            rendered = rendered._replace(special_places=sorted(places))
        return rendered

    def continued(self, conversation: Conversation, rendered: Rendered) -> Rendered:
        """Cut the text where the last message's own ends, so that a model goes on with it."""
        *earlier, last = conversation.messages
        content = last["content"]
        if isinstance(content, Parts):
            marked = Parts([*content, {"type": "text", "text": _END_MARK}])
        elif isinstance(content, str):
            marked = content + _END_MARK  # type: ignore[assignment]
        else:
            raise BadConversationError("the last message has no text to go on with")
        text = self._render_for(conversation)(conversation.with_messages([*earlier, last | {"content": marked}]), False)
        before, found, _ = text.rpartition(_END_MARK)
        end = len(commonprefix((before, rendered.text)))
        if not found or before[end:].strip():  # The template may have trimmed the white space at its end.
            raise BadConversationError("the chat template does not print the last message, so it cannot be continued")
        spans = [(start, min(stop, end)) for start, stop in rendered.spans if start < end]
        return rendered._replace(text=rendered.text[:end], spans=spans, lacks_stop=False)

    def _render_for(self, conversation: Conversation) -> Render:
        if self._usual_render and conversation.variables == _NO_VARIABLES:
            return self._usual_render
        now, switches = current_time(), switches_of(conversation.variables)
        if (forms := self._forms.get(key := repr(switches))) is None:
            if len(self._forms) >= _MOST_REMEMBERED:
                self._forms.clear()
            forms = self._forms[key] = Forms(partial(self._template.render, now=now), switches)
        render = partial(self._adapted_text, forms, now)
        if conversation.variables == _NO_VARIABLES and not self._template.prints_time:
            self._usual_render = render
        return render

    def _adapted_text(self, forms: Forms, now: datetime, conversation: Conversation, has_prompt: bool) -> str:
        return self._template.render(forms.adapted(conversation), now, add_generation_prompt=has_prompt)

    def _outline(
        self, shape: Shape, conversation: Conversation, render: Render, has_prompt: bool, with_labels: bool
    ) -> Outline | None:
        """An outline is made only for a shape that has come before, since each conversation may have its own tools."""
        known = self._outlines.get(key := (shape.key, has_prompt, with_labels))
        if known is None:
            if len(self._outlines) >= _MOST_REMEMBERED:
                self._outlines.clear()
            self._outlines[key] = True
        elif known is True:
            known, made_up = False, shape.made_up(conversation)
            with contextlib.suppress(BadConversationError):
                outline = Outline(self._studied(made_up, render(made_up, has_prompt), render, has_prompt, with_labels))
                known = outline if outline.prints_each(len(shape.cores)) else False
            self._outlines[key] = known
        return known if isinstance(known, Outline) else None

    def _studied(
        self, conversation: Conversation, text: str, render: Render, has_prompt: bool, with_labels: bool
    ) -> Rendered:
        def text_of(changed: Conversation) -> str:
            return render(changed, has_prompt)

        spans = self._finder.spans(conversation, text, render, has_prompt) if with_labels else []
        ends_with_answer = spans and is_learned(conversation.messages[-1]) and not text[spans[-1][1] :].strip()
        lacks_stop = bool(ends_with_answer) and self._finder.may_end_bare(conversation, render)
        places, spelled = self._spelled.places(conversation, text, text_of)
        losses = omissions(conversation, text, text_of)
        losses[_SPELLED] = spelled
        for name in conversation.variables.keys() - {"tools", "documents"}:
            losses[_unread(name)] = name not in variables_in(self._template.source)
        return Rendered(text, spans, places, lacks_stop, list((+losses).items()))


def _unread(variable: str) -> Loss:
    name = quoted_name(variable)
    return Loss(f"the chat template never reads the variable {name} of {{}}", "conversation", "check its spelling")
