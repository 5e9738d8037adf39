"""A conversation to its text under one template, with the places of its answers and of its special tokens."""

import contextlib
from collections.abc import Hashable
from datetime import datetime
from functools import partial
from os.path import commonprefix

from tokcli.chat.answers import AnswerFinder, Render
from tokcli.chat.conversation import BadConversationError, Conversation, Parts, is_learned
from tokcli.chat.forms import Forms, switches_of
from tokcli.chat.literal import SpelledTokens
from tokcli.chat.omissions import omissions
from tokcli.chat.outline import Outline, Rendered, Shape
from tokcli.chat.sandbox import variables_in
from tokcli.chat.template import ChatTemplate, current_time
from tokcli.corpus.losses import Loss, quoted_name

_SPELLED = Loss(
    "Kept as plain text {} that the messages spell",
    "special token",
    "if they are meant as tokens, name each with --allow-special, or give --allow-special all",
    is_figure=True,
)
_MOST_REMEMBERED = 1024  # shapes, or sets of switches
_NO_VARIABLES = {"tools": None, "documents": None}
_END_MARK = "Qzx end"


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
