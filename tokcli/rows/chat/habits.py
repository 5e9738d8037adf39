"""What a chat template does, learned from made-up conversations. Labels, rollouts, parsing and checks all use this.

A template is written for inference, and may print an answer one way when it is last and another way in history. What a
model writes is therefore found for each answer by itself: the rendering that ends in it, less its generation prompt.
"""

import re
from collections.abc import Collection
from datetime import datetime
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

from tokcli.rows.chat.conversation import (
    REASONING_KEYS,
    BadConversationError,
    Conversation,
    Message,
    as_json,
    said,
    text_in,
)
from tokcli.rows.chat.forms import TOOL, Forms, made_up_call, made_up_result
from tokcli.rows.chat.literal import THINK_TAGS, inline_thought
from tokcli.rows.chat.template import ChatTemplate, variables_in

# What looks like a template's marker, whether or not the tokenizer has a token for it.
TAG = r"<[^<>\s]{1,60}>|\[/?[A-Z_]{2,30}\]"
QUESTION, ANSWER, REASONING, NEXT_QUESTION = "Qzx one", "Qzx two", "Qzx thought", "Qzx three"
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_LONGEST_MARKER = 64


class Vocabulary(NamedTuple):
    """What habits have to know of the tokenizer and its model."""

    markers: re.Pattern[str]
    added: Collection[str]
    eos: str | None
    listed_stops: tuple[str, ...]  # The model's generation config has these.

    @classmethod
    def of(
        cls, guarded: Collection[str], added: Collection[str], eos: str | None, stops: tuple[str, ...]
    ) -> "Vocabulary":
        unusual = sorted((one for one in guarded if one.strip() and not re.fullmatch(TAG, one)), key=len, reverse=True)
        return cls(re.compile("|".join((*map(re.escape, unusual), TAG))), added, eos, stops)


class Ending(NamedTuple):
    """How an answer in words ends."""

    stop: str  # It is empty if the template writes none and the tokenizer has no EOS.
    trailer: str  # The template prints this after the last answer's stop token.
    in_history: str  # This marker takes the stop token's place once another message follows.
    is_supplied: bool  # The template ends the last answer with nothing, so the next turn's marker or the EOS has to.


class Thought(NamedTuple):
    """What stands before and after a model's reasoning."""

    opening: str
    closing: str
    is_message: bool = False  # The reasoning is a message of its own, so its closing is a header like any other.

    def is_opened_by(self, prompt: str) -> bool:
        return prompt[-_LONGEST_MARKER:].rstrip().endswith(self.opening.strip())

    def is_closed_by(self, prompt: str) -> bool:
        return not self.is_message and prompt[-_LONGEST_MARKER:].rstrip().endswith(self.closing.strip())

    def split(self, text: str) -> tuple[str | None, str]:
        """Return the reasoning that a text starts with, if it is closed, and the rest."""
        before, found, after = text.partition(tag := self.closing.strip())
        if not found:
            return None, text
        space_before, _, space_after = self.closing.partition(tag)
        if before.lstrip().startswith(opener := self.opening.strip()):
            before = before.lstrip().removeprefix(opener)
        before = before.removeprefix(self.opening.partition(opener)[2])
        return before.removesuffix(space_before), after.removeprefix(space_after)


class Turn(NamedTuple):
    """An answer as a model writes it, after the prompt from which it does."""

    prompt: str
    answer: str  # with its stop token
    lacks_reasoning: bool = False  # The message has some, for which there is no place.


def no_mask(reason: str) -> BadConversationError:
    problem = f"the assistant's part cannot be found under this chat template: {reason}"
    return BadConversationError(problem, re.sub("message [0-9]+", "a message", problem))


class Habits:
    """One template under one set of variables. Each habit is learned when it is first needed."""

    def __init__(
        self, template: ChatTemplate, vocabulary: Vocabulary, variables: dict[str, Any], now: datetime
    ) -> None:
        self.template, self.vocabulary, self._blank = template, vocabulary, Conversation([], variables, now)
        self.forms = Forms(template, self._blank)
        read = variables_in(template.source).intersection(_THINKING_SWITCHES)
        self._switches = () if read & variables.keys() else tuple(read)

    def render(self, conversation: Conversation, has_prompt: bool = False) -> str:
        return self.template.render(self.forms.adapted(conversation), add_generation_prompt=has_prompt)

    def made_up(self, *messages: Message, thinks: bool | None = None) -> Conversation:
        """Return a conversation of a question and these messages."""
        tools = {"tools": [TOOL]} if any("tool_calls" in message for message in messages) else {}
        conversation = Conversation([said("user", QUESTION), *messages], self._blank.variables | tools, self._blank.now)
        return conversation if thinks is None else self.switched(conversation, thinks)

    @property
    def has_free_switch(self) -> bool:
        return bool(self._switches)

    def switched(self, conversation: Conversation, thinks: bool) -> Conversation:
        """Set the template's thinking switch, unless the user has."""
        return conversation._replace(variables=dict.fromkeys(self._switches, thinks) | conversation.variables)

    def reasoning_of(self, message: Message) -> str:
        """It may have a field of its own, or stand in tags at the start of the content."""
        if reasoning := message.get("reasoning_content"):
            return str(reasoning)
        found = inline_thought(text_in(message))
        return found[1].strip() if found and THINK_TAGS[1] in self.template.source else ""

    def with_reasoning_apart(self, conversation: Conversation) -> Conversation:
        """Move reasoning that stands in tags to its own field, where the template has a place for that alone."""

        def parted(message: Message) -> Message:
            content = message["content"]
            is_open = message["role"] == "assistant" and "reasoning_content" not in message and isinstance(content, str)
            if not (is_open and content.lstrip().startswith(THINK_TAGS[0]) and (found := inline_thought(content))):
                return message
            reasoning = dict.fromkeys(REASONING_KEYS[:2] if found[1].strip() else (), found[1].strip())
            return message if self._reads_tags else message | reasoning | {"content": content[found.end() :].lstrip()}

        return conversation.with_messages(list(map(parted, conversation.messages)))

    def turn(self, conversation: Conversation, before: list[Message] | None = None, *, ends: bool = True) -> Turn:
        """Return the last message as a model writes it, after the messages `before`: by default, all the others.

        Unless it `ends`, an answer that the template leaves open stays so.
        """
        message, reasoning = conversation.messages[-1], self.reasoning_of(conversation.messages[-1])
        conversation = self.switched(conversation, bool(reasoning))
        asked = conversation.with_messages(conversation.messages[:-1] if before is None else before)
        prompt, whole = self.render(asked, True), self.render(conversation)
        follows_prompt = whole.startswith(prompt)
        answer = whole[len(prompt) :] if follows_prompt else self._printed(conversation, whole, bool(reasoning))
        if (thought := self.thought) and not (follows_prompt and _holds(answer, reasoning, message)):
            answer = _joined(thought, prompt, answer, reasoning, not _holds(answer, reasoning, message))
        answer, has_calls = self._without_trailer(answer), "tool_calls" in message and before is None
        if (stripped := answer.rstrip()).endswith(self.stops(has_calls)):
            answer = stripped
        elif ends:
            answer += self._call_ending[0] if has_calls else self.ending.stop
        return Turn(prompt, answer, not _holds(answer, reasoning, message))

    def stops(self, with_calls: bool = True) -> tuple[str, ...]:
        """Return the tokens at which generation stops."""
        own = self.ending.stop, self._call_ending[1] if with_calls else "", self.vocabulary.eos
        return tuple(dict.fromkeys(filter(None, (*own, *self.vocabulary.listed_stops))))

    @cached_property
    def ending(self) -> Ending:
        """The stop token is the marker that ends an answer both when it is last and in history, and opens no turn."""
        answer, markers, eos = said("assistant", ANSWER), self.vocabulary.markers, self.vocabulary.eos
        try:
            last = self.render(self.made_up(answer))
            followed = self.render(self.made_up(answer, said("user", NEXT_QUESTION)), True)
        except BadConversationError:
            raise no_mask("it refuses a plain exchange between user and assistant") from None
        if not re.search(f"(?s){QUESTION}.*{ANSWER}.*{NEXT_QUESTION}", followed) or ANSWER not in last:
            raise no_mask("it does not print each message as it is")
        header, _, tail = last.rpartition(QUESTION)[2].rpartition(ANSWER)
        openers, known = markers.findall(header)[1:], (eos, *self.vocabulary.listed_stops)
        later = markers.findall(followed.rpartition(ANSWER)[2].partition(NEXT_QUESTION)[0])
        own = list(markers.finditer(tail))
        own = own[: next((at for at, one in enumerate(own) if at and one[0] in openers), None)]
        if not own:
            return Ending(self._supplied(later), tail, later[0] if later else "", True)
        shared = own[: len(commonprefix([[one[0] for one in own], later]))]
        stop = next((one for one in shared or own if one[0] in known), shared[-1] if shared else own[0])
        return Ending(stop[0], tail[stop.end() :], stop[0] if shared or not later else later[0], False)

    @cached_property
    def thought(self) -> Thought | None:
        """Some templates print reasoning only beside calls, and some only take it out of earlier answers."""
        reasoning = dict.fromkeys((*REASONING_KEYS, "tool_plan"), REASONING)
        prompt = self.render(self.made_up(thinks=True), True)
        for message in (said("assistant", ANSWER), made_up_call()):
            try:
                whole = self.render(self.made_up(message | reasoning, thinks=True))
            except BadConversationError:
                continue
            before, found, after = whole.rpartition(REASONING)
            closer, openers = self.vocabulary.markers.search(after), list(self.vocabulary.markers.finditer(before))
            if found and closer and openers and not after[: closer.start()].strip():
                opening = before[len(prompt) :] if "tool_calls" not in message and before.startswith(prompt) else ""
                gap, is_answered, _ = after.partition(ANSWER)
                lead = self._lead(False).rpartition(closer[0])[2].lstrip()
                closing = gap.removesuffix(lead) if is_answered else after[: closer.end()]
                opening = opening if opening.strip() else before[openers[-1].start() :]
                return Thought(opening, closing, closing.strip() != closer[0])
        if THINK_TAGS[1] not in self.template.source and THINK_TAGS[0] not in prompt[-_LONGEST_MARKER:]:
            return None
        return (
            Thought(THINK_TAGS[0], THINK_TAGS[1])
            if prompt.endswith(THINK_TAGS[0])
            else Thought("<think>\n", "\n</think>\n\n")
        )

    @cached_property
    def keeps_history(self) -> bool:
        """This says whether each prompt starts with the one before it and the answer to that."""
        thinking = said("assistant", ANSWER) | dict.fromkeys(REASONING_KEYS, REASONING)
        for answer in (said("assistant", ANSWER), *[thinking] * bool(self.thought)):
            for messages in ([answer], [made_up_call(), made_up_result(), answer])[: 1 + self.forms.prints_calls]:
                text, whole = (
                    "",
                    self.made_up(*messages, said("user", NEXT_QUESTION), answer, thinks=answer is thinking),
                )
                for end in (at + 1 for at, one in enumerate(whole.messages) if one["role"] == "assistant"):
                    turn = self.turn(whole.with_messages(whole.messages[:end]))
                    if not self.continues(turn.prompt, text):
                        return False
                    text = turn.prompt + turn.answer
        return True

    def continues(self, prompt: str, text: str) -> int:
        """Return where a text that ends in an answer ends within a later prompt, or 0 if that does not start with it.

        In history an answer may end in another token, if that stops generation too.
        """
        if prompt.startswith(text):
            return len(text) or 1
        stop, other = self.ending.stop, self.ending.in_history
        changed = text.removesuffix(stop) + other
        return len(changed) if other in self.vocabulary.listed_stops and prompt.startswith(changed) else 0

    def shared_start(self, first: str, second: str) -> int:
        """Return the length of the start that two texts share, less a marker inside which they part."""
        size = len(commonprefix((first, second)))
        near = self.vocabulary.markers.finditer(second, max(size - _LONGEST_MARKER, 0), size + _LONGEST_MARKER)
        return next((one.start() for one in near if one.start() < size < one.end()), size)

    @cached_property
    def _call_ending(self) -> tuple[str, str]:
        """This is what calls lack if no stop token ends them, and the token that does end them."""
        stop, markers = self.ending.stop, self.vocabulary.markers
        if not self.forms.prints_calls:
            return stop, stop
        one = self._without_trailer(self.render(self.made_up(made_up_call()))).rstrip()
        if self.ending.is_supplied:
            answered = self._attempt(self.made_up(made_up_call(), made_up_result()))
            stop = self._supplied(markers.findall(answered, len(one)) if answered.startswith(one) else [])
            return stop, stop
        last = next((found[0] for found in markers.finditer(one) if found.end() == len(one)), "")
        two = self._without_trailer(self._attempt(self.made_up(made_up_call(2)))).rstrip() or one
        if not last or last == stop:
            return stop, stop
        if two.endswith(stop) and last in two:  # The template ends only a list of several calls.
            return two.rpartition(last)[2], stop
        is_stop = two.count(last) == one.count(last) and last in (self.vocabulary.listed_stops or [last])
        return (last, last) if is_stop else (stop, stop)

    @cached_property
    def _reads_tags(self) -> bool:
        """This says whether reasoning in tags can stay in the content."""
        text = self._attempt(self.made_up(said("assistant", f"<think>{REASONING}</think>{ANSWER}"), thinks=True))
        return not self.thought or (
            THINK_TAGS[1] in self.thought.closing and text.rpartition(QUESTION)[2].count(THINK_TAGS[1]) < 2
        )

    def _attempt(self, conversation: Conversation) -> str:
        try:
            return self.render(conversation)
        except BadConversationError:
            return ""

    def _supplied(self, following: list[str]) -> str:
        """Where a turn has no end of its own, a model stops by writing the marker of the next one."""
        stops = self.vocabulary.listed_stops or self.vocabulary.added
        return following[0] if following and following[0] in stops else self.vocabulary.eos or ""

    def _without_trailer(self, text: str) -> str:
        return text.removesuffix(self.ending.trailer)

    def _lead(self, thinks: bool) -> str:
        """Return what the template prints between its turn's header and an answer in words."""
        prompt = self.render(self.made_up(thinks=thinks), True)
        before = self.render(self.made_up(said("assistant", ANSWER), thinks=thinks)).rpartition(ANSWER)[0]
        lead = before[self.shared_start(prompt, before) :]
        repeated = (size for size in range(len(lead), 1, -1) if prompt.endswith(lead[:size]))
        return lead if before.startswith(prompt) else lead[next(repeated, 0) :]

    def _printed(self, conversation: Conversation, whole: str, thinks: bool) -> str:
        """Find the answer in a rendering that does not start with its prompt, beside one with a made-up answer."""
        *earlier, message = conversation.messages
        made_up = (message if "tool_responses" in message else {}) | said("assistant", ANSWER)
        before = self.render(conversation.with_messages([*earlier, made_up])).rpartition(ANSWER)[0]
        start = min(len(before.removesuffix(self._lead(thinks))), self.shared_start(before, whole))
        if not before or self.vocabulary.markers.sub("", before[start:].removesuffix(self._lead(thinks))).strip():
            raise no_mask(f"message {len(earlier) + 1} changes how those before it are printed")
        return whole[start:]


def _holds(answer: str, reasoning: str, message: Message) -> bool:
    """Tell whether an answer has the reasoning, and not only the same words in what follows that."""
    if not (reasoning := reasoning.strip()):
        return True
    words = text_in(message).rpartition(THINK_TAGS[1])[2] + as_json(
        [call["function"] for call in message.get("tool_calls", ())]
    )
    return answer.count(reasoning) > words.count(reasoning)


def _joined(thought: Thought, prompt: str, printed: str, reasoning: str, is_dropped: bool) -> str:
    """Have an answer go on from its prompt, which may have opened or closed the reasoning, and keep its reasoning."""
    own, rest = thought.split(printed)
    if own is not None and own.strip() != reasoning.strip() and own.strip():
        rest = printed  # The tag is a part of what the answer says.
    if thought.is_closed_by(prompt):
        return rest
    rest = rest.lstrip("\n") if is_dropped and thought.closing.endswith("\n") else rest
    if thought.is_opened_by(prompt):
        return reasoning + thought.closing + rest
    return thought.opening + reasoning + thought.closing + rest if is_dropped else printed
