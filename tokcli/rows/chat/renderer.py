"""A conversation to the texts of its rows under one template, with the places of their answers and their tokens.

One row serves several answers while each one's prompt and text is a prefix of it. Otherwise there are several rows.
"""

import contextlib
from collections import Counter
from collections.abc import Hashable, Iterator
from os.path import commonprefix
from typing import Any, NamedTuple

from tokcli.core.errors import flag
from tokcli.corpus.losses import Loss, quoted_name
from tokcli.rows.chat.answers import AnswerFinder, History
from tokcli.rows.chat.conversation import BadConversationError, Conversation, Message, Parts, is_learned, text_in
from tokcli.rows.chat.forms import TOOL
from tokcli.rows.chat.habits import Habits, Turn, Vocabulary
from tokcli.rows.chat.literal import THINK_TAGS, Span, SpelledTokens
from tokcli.rows.chat.omissions import LOST_REASONING, LOST_WORDS, omissions
from tokcli.rows.chat.outline import Outline, Rendered, Shape
from tokcli.rows.chat.template import ChatTemplate, current_time, variables_in

_SPELLED = Loss(
    "Kept as plain text {} that the messages spell",
    "special token",
    f"if they are meant as tokens, name each with {flag('--allow-special')}, or give {flag('--allow-special', 'all')}",
    is_figure=True,
)
NO_STOP = Loss(
    "the chat template leaves out a stop token after the last answer of {}",
    "conversation",
    f"{flag('--eos', True)} adds one",
)
_UNPROMPTED = Loss("Did not label {} that no message comes before", "answer", is_figure=True)
_MOST_REMEMBERED = 1024  # shapes, or sets of switches
_LONG = 24  # messages; beyond this, rendering each prompt from the start costs more than rendering short histories
_NO_VARIABLES = {"tools": None, "documents": None}
_END_MARK = "Qzx end"


class Request(NamedTuple):
    """What is wanted of a conversation."""

    turns: str | None  # None asks for its text alone.
    has_prompt: bool = False
    ends: bool = True  # An answer that the template leaves open gets a stop token.


class _Row(NamedTuple):
    """A text with its answers, and the conversation up to the last of them."""

    text: str
    spans: list[Span]
    conversation: Conversation


class Renderer:
    """Threads can share it."""

    def __init__(self, template: ChatTemplate, vocabulary: Vocabulary, spelled: SpelledTokens) -> None:
        self._template, self._vocabulary, self._spelled = template, vocabulary, spelled
        self._finder = AnswerFinder(template.source, vocabulary)
        self._habits: dict[str, Habits] = {}
        # True is a shape seen once, and False one with no outlines. The first outline is of the whole text.
        self._outlines: dict[Hashable, list[Outline] | bool] = {}

    def habits(self, variables: dict[str, Any]) -> Habits:
        """Of the tools, only their presence may change what a template does."""
        if variables == _NO_VARIABLES and "" in self._habits:
            return self._habits[""]
        switches = variables | {"tools": variables["tools"] and [TOOL], "documents": None}
        if (habits := self._habits.get(key := "" if switches == _NO_VARIABLES else repr(switches))) is None:
            if len(self._habits) >= _MOST_REMEMBERED:
                self._habits.clear()
            habits = self._habits[key] = Habits(self._template, self._vocabulary, switches, current_time())
        return habits

    def dated(self, conversation: Conversation) -> Conversation:
        return conversation._replace(now=current_time()) if self._template.prints_time else conversation

    def rows(self, conversation: Conversation, request: Request) -> list[Rendered]:
        """There is at least one row, and the last has the conversation's losses."""
        habits, conversation = self.habits(conversation.variables), self.dated(conversation)
        shape = Shape.of(conversation, self._template.source)
        outlines = shape and self._outlines_for(shape, conversation, habits, request)
        if not (
            shape and outlines and outlines[0].text(shape.cores) == habits.render(conversation, request.has_prompt)
        ):
            return self._studied(conversation, habits, request)
        rows = [outline.filled(shape.cores) for outline in outlines[1:]]
        if count := self._spelled.count("\0".join(shape.cores)):
            rows[-1] = rows[-1]._replace(losses=[*rows[-1].losses, (_SPELLED, count)])
        for at, row in enumerate(rows if self._spelled.allows_any else ()):
            rows[at] = row._replace(
                special_places=sorted({*row.special_places, *self._spelled.allowed_places(row.text)})
            )
        return rows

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
        habits, conversation = self.habits(conversation.variables), self.dated(conversation)
        text = habits.render(habits.forms.arranged(conversation.with_messages([*earlier, last | {"content": marked}])))
        before, found, _ = text.rpartition(_END_MARK)
        end = len(commonprefix((before, rendered.text)))
        if not found or before[end:].strip():  # The template may have trimmed the white space at its end.
            raise BadConversationError("the chat template does not print the last message, so it cannot be continued")
        spans = [(start, min(stop, end)) for start, stop in rendered.spans if start < end]
        return rendered._replace(text=rendered.text[:end], spans=spans, lacks_stop=False)

    def _outlines_for(
        self, shape: Shape, conversation: Conversation, habits: Habits, request: Request
    ) -> list[Outline]:
        """Outlines are made only for a shape that has come before, since each conversation may have its own tools."""
        known = self._outlines.get(key := (shape.key, request))
        if known is None:
            if len(self._outlines) >= _MOST_REMEMBERED:
                self._outlines.clear()
            self._outlines[key] = True
        elif known is True:
            known, made_up = False, shape.made_up(conversation)
            with contextlib.suppress(BadConversationError):
                whole = Outline(Rendered(habits.render(made_up, request.has_prompt), [], []))
                if sorted(whole.order) == list(range(len(shape.cores))):
                    known = [whole, *map(Outline, self._studied(made_up, habits, request))]
            self._outlines[key] = known
        return known if isinstance(known, list) else []

    def _studied(self, conversation: Conversation, habits: Habits, request: Request) -> list[Rendered]:
        if request.turns not in (None, "all"):
            conversation = habits.with_reasoning_apart(conversation)
        conversation, sign, spelled = self._spelled.shielded(habits.forms.arranged(conversation))
        text, losses = habits.render(conversation, request.has_prompt), Counter({_SPELLED: spelled})
        by_rule, lacks_stop = request.turns not in (None, "all") and conversation.has_answer, False
        rows = _Answers(habits, conversation, request, losses).rows() if by_rule else []
        if follows_prompts := bool(rows) and not request.has_prompt:
            rows[-1] = _with_rest(habits, conversation, rows[-1])
            losses += _omitted_before(habits, rows[-1].conversation)
        else:
            served = ((row.spans, len(commonprefix((row.text, text)))) for row in rows)
            spans = [span for found, size in served for span in found if span[1] <= size]
            if request.turns == "all":
                spans = self._finder.spans(conversation, text, habits.render, request.has_prompt)
                is_last = spans and is_learned(conversation.messages[-1]) and not text[spans[-1][1] :].strip()
                lacks_stop = bool(is_last) and self._finder.may_end_bare(conversation, habits.render)
            rows, losses = [_Row(text, spans, conversation)], Counter({_SPELLED: spelled})
            losses += omissions(conversation, lambda changed: habits.render(changed, request.has_prompt))
        for name in conversation.variables.keys() - {"tools", "documents"}:
            losses[_unread(name)] = name not in variables_in(self._template.source)
        lifted = [Rendered(*self._spelled.lifted(*row[:2], sign), lacks_stop, (), follows_prompts) for row in rows]
        return [*lifted[:-1], lifted[-1]._replace(losses=list((+losses).items()))]


class _Answers:
    """Finds each answer of a conversation that is to be learned as its model writes it, and puts them into rows."""

    def __init__(self, habits: Habits, conversation: Conversation, request: Request, losses: Counter[Loss]) -> None:
        self._habits, self._conversation, self._request, self._losses = habits, conversation, request, losses
        learned = [at for at, message in enumerate(conversation.messages) if is_learned(message)]
        self._indexes = [at for at in learned[-1 if request.turns == "last" else 0 :] if at]
        losses[_UNPROMPTED] = learned[0] == 0 and request.turns != "last"

    def rows(self) -> list[_Row]:
        is_long = len(self._conversation.messages) > _LONG and self._request.turns == "auto"
        rows = self._rows(History(self._conversation.messages)) if is_long else None
        return self._rows(None) or [] if rows is None else rows

    def _rows(self, history: History | None) -> list[_Row] | None:
        """With a `history`, the prompts within a row are guessed. Return None if a row's last proves that wrong."""
        habits, rows, lost, guesses = self._habits, list[_Row](), Counter[Loss](), dict[int, Conversation]()
        last: tuple[int, Turn] | None = None
        for index in self._indexes:
            whole = self._conversation.with_messages(self._conversation.messages[: index + 1])
            guess = self._guessed(history, *last, index) if history and last else None
            for turn in [guess] if guess else self._turns(whole):
                text, span = turn.prompt + turn.answer, (len(turn.prompt), len(turn.prompt) + len(turn.answer))
                if rows and self._request.turns == "auto" and (end := habits.continues(turn.prompt, rows[-1].text)):
                    *earlier, (start, _) = rows[-1].spans
                    rows[-1] = _Row(text, [*earlier, (start, end), span], whole)
                else:
                    rows.append(_Row(text, [span], whole))
                lost[LOST_REASONING] += turn.lacks_reasoning
                last = index, turn
            guesses |= {len(rows) - 1: whole} if guess else {}
            lost[LOST_WORDS] += _lacks_words(whole.messages[-1], turn.answer)
        for at, whole in guesses.items():
            turn = habits.turn(whole, ends=self._request.ends)
            if not rows[at].text.startswith(turn.prompt + turn.answer):
                return None
        self._losses.update(lost)
        self._losses[NO_STOP] = bool(rows) and not rows[-1].text.endswith(habits.stops(self._conversation.has_calls))
        return rows

    def _turns(self, whole: Conversation) -> Iterator[Turn]:
        """A message that holds the results of its calls has two turns: the calls, and the words after the results."""
        *earlier, message = whole.messages
        if "tool_responses" not in message:
            yield self._habits.turn(whole, ends=self._request.ends)
            return
        silent = message | {"content": ""}
        calling = {key: item for key, item in silent.items() if key != "tool_responses"}
        if "tool_calls" in message:
            yield self._habits.turn(whole.with_messages([*earlier, calling]), ends=self._request.ends)
        if message["content"] or "tool_calls" not in message:
            yield self._habits.turn(whole, [*earlier, silent], ends=self._request.ends)._replace(lacks_reasoning=False)

    def _guessed(self, history: History, last_index: int, last: Turn, index: int) -> Turn | None:
        """What follows an answer after a short history follows it after the whole, under most templates."""
        messages, short = self._conversation.messages, next(history.before(last_index))
        if any("tool_responses" in messages[at] for at in (last_index, index)):
            return None
        try:
            before, turn = (
                self._habits.turn(
                    self._conversation.with_messages(short + messages[last_index : end + 1]), ends=self._request.ends
                )
                for end in (last_index, index)
            )
        except BadConversationError:
            return None
        if before.answer != last.answer or not turn.prompt.startswith(before.prompt + before.answer):
            return None
        return turn._replace(prompt=last.prompt + turn.prompt[len(before.prompt) :])


def _lacks_words(message: Message, answer: str) -> bool:
    return "tool_calls" in message and text_in(message).rpartition(THINK_TAGS[1])[2].strip() not in answer


def _with_rest(habits: Habits, conversation: Conversation, row: _Row) -> _Row:
    """Go on to the end of the conversation's own rendering, where that starts with the row."""
    text = habits.render(habits.switched(conversation, bool(habits.reasoning_of(row.conversation.messages[-1]))))
    return row._replace(text=text) if text.startswith(row.text) else row


def _omitted_before(habits: Habits, conversation: Conversation) -> Counter[Loss]:
    """What history loses of earlier answers is no loss, since each has been learned as it was written."""

    def both(changed: Conversation) -> str:
        return habits.render(changed.with_messages(changed.messages[:-1]), True) + habits.render(changed)

    omitted = omissions(conversation, both)
    del omitted[LOST_REASONING], omitted[LOST_WORDS]
    return omitted


def _unread(variable: str) -> Loss:
    name = quoted_name(variable)
    return Loss(f"the chat template never reads the variable {name} of {{}}", "conversation", "check its spelling")
