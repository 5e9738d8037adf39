"""A conversation while a model takes part in it: its ids only grow, and what the model wrote is read back.

Rendering the history again would change it: sampled ids need not be the canonical ones, and templates rewrite earlier
answers. So only what follows the latest answer is rendered, after a short made-up history.
"""

from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from functools import lru_cache
from itertools import groupby
from operator import index
from typing import Any

from tokcli.core.errors import InputError, TokenizerError, UsageError, quote
from tokcli.engine.kernels.blocks import unpack
from tokcli.rows.chat.conversation import (
    BadConversationError,
    Conversation,
    Message,
    call_id,
    read_messages,
    said,
)
from tokcli.rows.chat.encoder import ChatEncoder, ChatOptions
from tokcli.rows.chat.forms import made_up_call, made_up_result
from tokcli.rows.chat.habits import ANSWER, QUESTION, Habits, no_mask
from tokcli.rows.chat.layouts import Example, plain
from tokcli.rows.chat.literal import any_of, private_character
from tokcli.rows.chat.omissions import is_grave, omissions
from tokcli.rows.chat.outline import Rendered
from tokcli.rows.chat.parser import MalformedError, Parser

_NO_NAME = "qzx_unnamed"
_parser_for = lru_cache(32)(Parser)


class Responses:
    """Reads what a model wrote under one template, with these variables."""

    def __init__(self, chat: ChatEncoder, variables: dict[str, Any]) -> None:
        self._chat, self._tools = chat, variables["tools"]
        self.habits = habits = chat.renderer_for(variables).habits(variables)
        ids = (chat.pipeline.token_to_id(token) for token in habits.stops() if token in habits.vocabulary.added)
        self.stop_ids = [id_ for id_ in ids if id_ is not None]

    def unpadded(self, ids: list[int]) -> list[int]:
        """`generate` pads the shorter rows of a batch after their stop token."""
        end = next((at + 1 for at, id_ in enumerate(ids) if id_ in self.stop_ids), len(ids))
        return ids[:end] if {*self.stop_ids, self._chat.pipeline.role_id("pad")}.issuperset(ids[end:]) else ids

    def parse(self, ids: list[int], prompt: str | None, *seed: int) -> Message:
        """`prompt` is the text that the ids follow, or its end, if that is known."""
        ids = self.unpadded(ids)
        has_stop = bool(ids) and ids[-1] in self.stop_ids
        text, sign = self._text(ids := ids[: len(ids) - has_stop])
        try:
            for id_ in (id_ for id_ in ids if id_ not in self._chat.pipeline.tokens or id_ in self.stop_ids):
                raise MalformedError(
                    f"the id {id_} " + ("stops generation" if id_ in self.stop_ids else "has no token")
                )
            message = _parser_for(self.habits).parse(text, self._tools, self._is_thinking(prompt, has_stop))
        except (MalformedError, RecursionError) as error:
            message = said("assistant", text) | {"malformed": str(error)}
        for at, call in enumerate(message.get("tool_calls", ())):
            call["id"] = call["id"] or call_id(*seed, at, call)
        without_signs: Message = _without(sign, message)
        return without_signs

    def text(self, ids: list[int]) -> str:
        text, sign = self._text([id_ for id_ in ids if id_ not in self.stop_ids])
        return text.replace(sign, "")

    def _text(self, ids: list[int]) -> tuple[str, str]:
        """A marker that is spelled in ordinary tokens is broken by a sign, so that it cannot fake a call."""
        pipeline, runs = self._chat.pipeline, []
        spelled = pipeline.token_bytes(pipeline.tokens.keys() & set(ids))
        for is_added, run in groupby(ids, pipeline.added.__contains__):
            runs.append((is_added, b"".join(spelled.get(id_, b"\xff") for id_ in run).decode(errors="replace")))
        sign = private_character("".join(text for _, text in runs))
        return "".join(text if is_added else self._chat.spelled.broken(text, sign) for is_added, text in runs), sign

    def _is_thinking(self, prompt: str | None, has_stop: bool) -> bool | None:
        """With no prompt to go by, the thinking switch may have been either way, unless the answer was cut off."""
        habits = self.habits
        if not (thought := habits.thought):
            return False
        if prompt is not None:
            return thought.is_opened_by(prompt)
        on, off, usual = (
            thought.is_opened_by(habits.render(habits.made_up(thinks=one), True)) for one in (True, False, None)
        )
        return usual if on == off or (usual and not has_stop) else None


def _without(sign: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {_without(sign, key): _without(sign, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without(sign, item) for item in value]
    return value.replace(sign, "") if isinstance(value, str) else value


def as_ids(ids: Iterable[int]) -> list[int]:
    try:
        return list(map(index, ids.tolist() if hasattr(ids, "tolist") else ids))
    except TypeError:
        raise InputError(f"expected the ids of one answer, found {quote(ids)}; give a list of numbers") from None


class Rollout:
    """Made by `Tokenizer.rollout`.

    `ids` is the next prompt, and always starts with all that it has been. `mask` is 1 for each id that was sampled,
    `stop_ids` are those at which to stop sampling, and `messages` is the conversation so far.
    """

    def __init__(self, chat: ChatEncoder, example: Example) -> None:
        if not isinstance(conversation := example.content, Conversation):
            raise InputError("a rollout starts from messages; give a list of them")
        [prompt] = chat.encodings(example, ChatOptions(add_generation_prompt=True, with_labels=False))
        self._chat, self._responses = chat, Responses(chat, conversation.variables)
        self.ids, self.mask, self.stop_ids = prompt.ids, [0] * len(prompt.ids), self._responses.stop_ids
        self.messages: list[Message] = list(conversation.messages)
        first = self.messages[:1] if self.messages[0]["role"] in ("system", "developer") else []
        self._start = chat.renderer_for(conversation.variables).dated(conversation.with_messages(first))
        self._prompt, self._sampled = prompt.text, list[int]()
        self._printed_kinds: set[tuple[str, type]] = {("user", str)}
        self._calls = sum(len(message.get("tool_calls", ())) for message in self.messages)  # before the latest answer

    def add_sampled(self, ids: Iterable[int]) -> Message:
        """Append ids, less their padding, and return their message. More may follow ids that were cut off."""
        responses = self._responses
        ids = responses.unpadded(as_ids(ids))
        if not ids or self._has_stopped:
            raise UsageError("the answer has ended; call add_messages first" if ids else "there are no ids; give some")
        if self._sampled:
            self.messages.pop()
        self.ids += ids
        self.mask += [1] * len(ids)
        self._sampled += ids
        try:
            message = responses.parse(self._sampled, self._prompt, len(self.messages))
        except (TokenizerError, UsageError) as error:  # The rollout has to go on, even where it cannot be read.
            message = said("assistant", responses.text(self._sampled)) | {"malformed": str(error)}
        self.messages.append(message)
        return message

    def add_messages(self, messages: Sequence[Mapping[str, Any]] | Mapping[str, Any]) -> list[int]:
        """Append what follows the latest answer, through the next generation prompt, and return those ids."""
        added = read_messages(plain([messages] if isinstance(messages, Mapping) else messages))
        if not self._sampled:
            raise UsageError("the ids end in a generation prompt; call add_sampled first, with the model's answer")
        if not added or any(message["role"] == "assistant" for message in added):
            raise UsageError("give one or more messages that are not the assistant's; its own come by add_sampled")
        stop = self._chat.pipeline.tokens[self._sampled[-1]] if self._has_stopped else ""
        rendered = self._bridge(added := self._tied_to_calls(added), stop)
        ids = unpack(self._chat.finder.following(rendered, stop).ids).tolist()
        self.ids += ids
        self.mask += [0] * len(ids)
        self._calls += len(self.messages[-1].get("tool_calls", ()))
        self.messages += added
        self._prompt, self._sampled = rendered.text, []
        return ids

    def __copy__(self) -> "Rollout":
        """A copy goes on by itself, so that several answers can be sampled after one prompt."""
        return deepcopy(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Rollout":
        other = object.__new__(Rollout)
        vars(other).update(vars(self))
        other.ids, other.mask, other._sampled = self.ids[:], self.mask[:], self._sampled[:]
        other.messages, other._printed_kinds = deepcopy(self.messages, memo), set(self._printed_kinds)
        return other

    @property
    def _has_stopped(self) -> bool:
        return bool(self._sampled) and self._sampled[-1] in self.stop_ids

    def _tied_to_calls(self, added: list[Message]) -> list[Message]:
        """A result that names no call answers the next one."""
        waiting = {call["id"]: call["function"]["name"] for call in self.messages[-1].get("tool_calls", ())}
        names, tied = dict(waiting), []
        for message in added:
            if message["role"] == "tool" and (id_ := message.get("tool_call_id", next(iter(waiting), None))) in names:
                waiting.pop(id_, None)
                message = {"name": names[id_], "tool_call_id": id_} | message
            tied.append(message)
        return tied

    def _require_printed(self, conversation: Conversation, added: list[Message]) -> None:
        habits, kinds = self._responses.habits, {(one["role"], type(one["content"])) for one in added}
        if not kinds <= self._printed_kinds:
            before = conversation.with_messages(conversation.messages[: -len(added)])
            lost = omissions(conversation, lambda one: habits.render(one, True)) - omissions(before, habits.render)
            for loss in filter(is_grave, lost):
                raise InputError(f"{loss.message.format(f'a {loss.noun}')}; {loss.remedy}")
            self._printed_kinds |= {kind for kind in kinds if kind[1] is str}

    def _bridge(self, added: list[Message], stop: str) -> Rendered:
        """Return the text from the end of the latest answer on. An answer with no `stop` is closed first."""
        habits, answer = self._responses.habits, self._stand_in(added)
        earlier = [said("user", QUESTION), *_steps(self._calls if _counts_calls(habits) else min(self._calls, 1))]
        conversation = habits.forms.arranged(
            self._start.with_messages([*self._start.messages, *earlier, answer, *added])
        )
        self._require_printed(conversation, added)
        arranged = next(one for one in reversed(conversation.messages) if one["role"] == "assistant")
        conversation, sign, _ = self._chat.spelled.shielded(conversation)
        _, found, rest = habits.render(conversation, True).partition(ANSWER)
        if not found:
            raise no_mask("it does not print the calls that these results answer")
        # What the model has written of the answer's closing is the same in history. Its stop token may not be.
        own = habits.turn(conversation.with_messages(conversation.messages[: -len(added)])).answer.rpartition(ANSWER)[2]
        own = own.removesuffix(next(filter(own.endswith, habits.stops()), ""))
        rest = rest[habits.shared_start(own, rest) :] if stop or "tool_calls" in answer else rest
        ending = any_of(filter(None, (*habits.stops(), habits.ending.in_history))).match(rest.lstrip())
        opens_turn = ending and habits.ending.is_supplied and ending[0] != stop
        rest = rest.lstrip()[ending.end() :] if stop and ending and not opens_turn else rest
        for own_call, call in zip(answer.get("tool_calls", ()), arranged.get("tool_calls", ()), strict=True):
            rest = rest.replace(
                call["id"], own_call["id"]
            )  # The template may have refused the id that the model wrote.
        if _NO_NAME in rest:
            raise UsageError('the answer has no call that could be read, so give each result its tool\'s "name"')
        return Rendered(*self._chat.spelled.lifted(rest, [], sign))

    def _stand_in(self, added: list[Message]) -> Message:
        """Make up an answer that ends in a mark. A template may look up the names and the ids of its calls."""
        results = [message for message in added if message["role"] == "tool"]
        if not (results and self._responses.habits.forms.prints_calls):
            return said("assistant", ANSWER)
        calls = self.messages[-1].get("tool_calls") or [
            {
                "id": one.get("tool_call_id", call_id("result", at)),
                "type": "function",
                "function": {"name": one.get("name", _NO_NAME)},
            }
            for at, one in enumerate(results)
        ]
        marked = len(calls) - 1 if self._responses.habits.forms.prints_each_call else 0
        return said("assistant", "") | {
            "tool_calls": [
                call | {"function": call["function"] | {"arguments": {"qzx_key": ANSWER if at == marked else "Qzx"}}}
                for at, call in enumerate(calls[: marked + 1])
            ]
        }


@lru_cache(32)
def _counts_calls(habits: Habits) -> bool:
    """Tell whether what a template prints after a call depends on how many came before."""
    try:
        texts = [habits.render(habits.made_up(*_steps(count)), True) for count in (2, 3)]
    except BadConversationError:
        return False
    return len({text.rpartition("Qzx value")[2] for text in texts}) > 1


def _steps(count: int) -> list[Message]:
    """Make up so many calls with their results. The last has the same id for any count."""
    return [one for id_ in map(call_id, range(count, 0, -1)) for one in (made_up_call(id_=id_), made_up_result(id_))]
