"""Where the answers are in the single rendering of a conversation, in their history form, for `--turns all`.

An answer's text is followed with marks, and what opens and closes a turn is learned from a made-up conversation.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from itertools import accumulate
from os.path import commonprefix
from typing import Any, NamedTuple

from tokcli.rows.chat.conversation import REASONING_KEYS, BadConversationError, Conversation, Message, Parts, is_learned
from tokcli.rows.chat.habits import TAG, Vocabulary, no_mask
from tokcli.rows.chat.literal import Span, private_character

# A conversation and whether to add the generation prompt, to text.
Render = Callable[[Conversation, bool], str]

_PROBES = ("Qzx one", "Qzx two", "Qzx three", "Qzx four")


class Marks:
    """Makes numbered marks to put into messages, and finds them again in the rendered text."""

    def __init__(self, text: str) -> None:
        """`text` is the plain rendering."""
        self._text, self._sign = text, private_character(text)

    def mark(self, number: int) -> str:
        return f"{self._sign}{number}{self._sign}"

    def find(self, marked: str) -> list[tuple[int, int]] | None:
        """Return each mark's number and place, or None if the marks have made the template do something else."""
        parts = re.split(f"{self._sign}([0-9]+){self._sign}", marked)
        if "".join(parts[::2]) != self._text:
            return None
        return list(zip(map(int, parts[1::2]), accumulate(map(len, parts[::2])), strict=False))


class Turns(NamedTuple):
    """How a template frames the assistant's text."""

    openers: list[str]
    closers: list[str]  # up to and with the end-of-turn token
    may_end_bare: bool  # the last turn has no such token


class AnswerFinder:
    """Finds the spans of a rendered conversation that the assistant is to learn."""

    def __init__(self, source: str, vocabulary: Vocabulary) -> None:
        self._source, self._eos, self._marker = source, vocabulary.eos, vocabulary.markers
        self._only_markers = re.compile(rf"(?:\s|{self._marker.pattern})*+")
        self._turns: dict[str, Turns] = {}

    def spans(self, conversation: Conversation, text: str, render: Render, has_prompt: bool) -> list[Span]:
        """Return each answer's span, from the start of the assistant's text to the end of its end-of-turn token."""
        if not conversation.has_answer:
            return []
        turns = self._turns_for(conversation, render)
        places = self._places(conversation, text, lambda marked: render(marked, has_prompt))
        spans, done, placed, history = [], 0, sorted(places), History(conversation.messages)
        for index, message in enumerate(conversation.messages):
            if message["role"] != "assistant":
                continue
            span = places.get(index)
            if span and span[0] < done:
                raise no_mask("it changes the order of the answers")
            span = span and (self._start(text, done, span[0], turns), span[1])
            calls = None
            if message.get("tool_calls"):
                later = bisect_right(placed, index)
                limit = places[placed[later]][0] if later < len(placed) else len(text)
                histories = map(conversation.with_messages, history.before(index))
                calls = self._find_calls(histories, message, index, render, turns, text, (done, limit))
            if calls:
                # Where a turn has no end of its own, the marker of the next one ends it.
                following_marker = self._marker.match(text, calls[1]) if turns.may_end_bare else None
                span = min(calls[0], (span or calls)[0]), following_marker.end() if following_marker else calls[1]
            elif span:
                following = [later["role"] for later in conversation.messages[index + 1 : index + 2]]
                may_be_open = following == ["assistant"] or (turns.may_end_bare and following != ["user"])
                span = span[0], self._end(text, span[1], turns, index, may_be_open)
            if span:
                done = span[1]
                spans += [span] * is_learned(message)
        return spans

    def may_end_bare(self, conversation: Conversation, render: Render) -> bool:
        return self._turns_for(conversation, render).may_end_bare

    def _turns_for(self, conversation: Conversation, render: Render) -> Turns:
        switches = [item for item in conversation.variables.items() if not isinstance(item[1], list | dict | str)]
        if (key := repr(switches)) not in self._turns:
            self._turns[key] = self._probe(conversation, render)
        return self._turns[key]

    def _probe(self, conversation: Conversation, render: Render) -> Turns:
        roles = ("user", "assistant") * 2
        messages = [{"role": role, "content": text} for role, text in zip(roles, _PROBES, strict=True)]
        try:
            whole = render(conversation.with_messages(messages), False)
            prompt = render(conversation.with_messages(messages[:1]), True)
        except BadConversationError:
            raise no_mask("it refuses a plain exchange between user and assistant") from None
        parts = re.split(f"({'|'.join(_PROBES)})", whole)
        if parts[1::2] != list(_PROBES):
            raise no_mask("it does not print each message once, as it is")
        first_header, between, last_header, ending = parts[2::2]
        headers = (first_header, last_header, prompt.rpartition(_PROBES[0])[2])
        ends_of_turn = {self._eos, *self._marker.findall(first_header)[:1]}
        closers = [self._closer(gap, ends_of_turn) for gap in (between, ending)]
        return Turns([*filter(None, map(self._opener, headers))], [*filter(None, closers)], not closers[1])

    def _opener(self, header: str) -> str:
        return header[max((match.start() for match in self._marker.finditer(header)), default=0) :]

    def _closer(self, gap: str, ends_of_turn: set[str | None]) -> str:
        """An answer runs to the EOS, or to what closes the user's turn too, or else to the first marker."""
        markers = list(self._marker.finditer(gap))
        last = next((match for match in markers if match[0] in ends_of_turn), markers[0] if markers else None)
        return gap[: last.end()].lstrip() if last else ""

    def _places(self, conversation: Conversation, text: str, render: Callable[[Conversation], str]) -> dict[int, Span]:
        """Return for each message the span from the first of its text that is printed to the last."""
        marks = Marks(text)
        for marks_blanks in (True, False):  # a template may test whether an answer is empty
            tails: dict[int, tuple[int, str]] = {}
            messages = [
                self._marked(message, index, marks, tails, marks_blanks) if message["role"] == "assistant" else message
                for index, message in enumerate(conversation.messages)
            ]
            found = marks.find(render(conversation.with_messages(messages)))
            if found is not None:
                break
        if found is None or len(dict(found)) < len(found):
            raise no_mask("it rewrites or repeats an answer")
        places: dict[int, Span] = {}
        for number, position in found:
            index, tail = tails[number]
            end = position + len(commonprefix((tail, text[position : position + len(tail)])).rstrip())
            places[index] = places.get(index, (position,))[0], end
        return places

    def _marked(
        self, message: Message, index: int, marks: Marks, tails: dict[int, tuple[int, str]], marks_blanks: bool
    ) -> Message:
        """`tails` gets, for each mark's number, its message and the tags that end the text right after it."""

        def mark(tail: str = "") -> str:
            tails[len(tails)] = index, tail
            return marks.mark(len(tails) - 1)

        def marked(value: Any) -> Any:
            if isinstance(value, Parts):
                return Parts(
                    part | {"text": marked(part["text"])} if part["type"] == "text" else part for part in value
                )
            if not isinstance(value, str) or not (value.strip() or (marks_blanks and not message.get("tool_calls"))):
                return value
            pieces, done = list[str](), 0
            spans = list(self._pieces(value)) or [(len(value) - len(value.lstrip()), len(value.rstrip()) or len(value))]
            for start, end in spans:
                tail = value[end:] if end == spans[-1][1] else ""
                pieces += (value[done:start], mark(), value[start:end], mark(tail))
                done = end
            return "".join(pieces) + value[done:]

        keys = [key for key in ("content", *REASONING_KEYS, "tool_plan") if key in message]
        return message | {key: marked(message[key]) for key in keys if message[key] or key == "content"}

    def _pieces(self, value: str) -> Iterator[Span]:
        """Marks stay inside white space, which a template may trim, and off tags that it may split at."""
        tags = [match.span() for match in re.finditer(TAG, value) if match[0] in self._source]
        starts, ends = (0, *(end for _, end in tags)), (*(start for start, _ in tags), len(value))
        for start, end in zip(starts, ends, strict=True):
            if core := value[start:end].strip():
                at = value.index(core, start)
                yield at, at + len(core)

    def _start(self, text: str, done: int, first: int, turns: Turns) -> int:
        """White space and tags such as <think>, between the turn's header and the first mark, are the answer's."""
        found = [(text.rfind(opener, done, first), len(opener)) for opener in turns.openers]
        start = max((at + size for at, size in found if at >= 0), default=first)
        return start if self._only_markers.fullmatch(text, start, first) else first

    def _end(self, text: str, last: int, turns: Turns, index: int, may_be_open: bool) -> int:
        run = self._only_markers.match(text, last)
        after_spaces = _SPACES.match(text, last)
        assert run and after_spaces
        for closer in turns.closers:
            if text.startswith(closer, after_spaces.end()):
                return after_spaces.end() + len(closer)
        ends = [at + len(closer) for closer in turns.closers if (at := text.find(closer, last, run.end())) >= 0]
        if not ends and turns.closers and not may_be_open:
            raise no_mask(f"nothing ends the turn of message {index + 1}")
        return min(ends, default=last)

    def _find_calls(
        self,
        histories: Iterator[Conversation],
        message: Message,
        index: int,
        render: Render,
        turns: Turns,
        text: str,
        within: Span,
    ) -> Span | None:
        """Find a message's tool calls in the text. Each history that fails is followed by a longer one."""
        for history in histories:
            try:
                calls = self._calls(history, message, render, turns)
            except BadConversationError:
                continue
            if not calls:
                return None
            if (at := text.find(calls, *within)) >= 0:
                return at, at + len(calls)
            if match := _loosely(calls, turns.closers).search(text, *within):
                return match.span()
        raise no_mask(f"the tool calls of message {index + 1} are lost in it")

    def _calls(self, history: Conversation, message: Message, render: Render, turns: Turns) -> str:
        """Return what the message's tool calls come to, from where they differ from an answer in words."""
        # A template may drop what was said beside earlier calls once an answer in words follows.
        earlier = [_only_calls(one) if one.get("tool_calls") else one for one in history.messages]

        def last_turn(**fields: Any) -> str:
            return render(history.with_messages([*earlier, {"role": "assistant", **fields}]), False)

        with_calls, in_words = last_turn(**_only_calls(message)), last_turn(content=_PROBES[1])
        if with_calls == in_words.replace(_PROBES[1], ""):
            return ""  # the template has no place for them
        start = len(commonprefix((with_calls, in_words)))
        # The two may part inside a marker, as <|START_ACTION|> and <|START_RESPONSE|> do.
        nearby = self._marker.finditer(with_calls, max(start - 64, 0), start + 64)
        turn = with_calls[next((match.start() for match in nearby if match.start() < start < match.end()), start) :]
        ending = in_words.rpartition(_PROBES[1])[2].lstrip()
        closer = next((closer for closer in turns.closers if ending.startswith(closer)), "")
        return turn.removesuffix(ending[len(closer) :]).strip("\n")  # less what is printed after any conversation


_SPACES = re.compile(r"\s*+")


class History:
    """Shortens the messages before an answer, so that rendering them takes no longer with each one.

    A round is a user's message with all that follows it. Templates tell the first call from later ones, and the
    latest round from earlier ones, so the short history keeps the ends of those two rounds.
    """

    def __init__(self, messages: list[Message]) -> None:
        self._messages = messages
        self._questions = [at for at, message in enumerate(messages) if message["role"] == "user"]
        self._answers = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        self._first_call = next((at for at in self._answers if messages[at].get("tool_calls")), 0)

    def before(self, index: int) -> Iterator[list[Message]]:
        """Yield the short history, and then the whole one."""
        latest, first = (bisect_right(self._questions, at) for at in (index, self._first_call))
        if latest:
            short = self._messages[: self._questions[0]]
            short += self._round(self._questions[first - 1], self._questions[first]) if 0 < first < latest else []
            short += self._round(self._questions[latest - 1], index)
            if len(short) < index:
                yield short
        yield self._messages[:index]

    def _round(self, start: int, stop: int) -> list[Message]:
        count = bisect_right(self._answers, stop - 1)
        kept = max(self._answers[count - 2] if count >= 2 else 0, start + 1)
        return [self._messages[start], *self._messages[kept:stop]]


def _loosely(calls: str, closers: list[str]) -> re.Pattern[str]:
    """A template may number the calls, of which a short history has fewer, and may end the last turn in its own way."""
    closer = next((closer for closer in closers if calls.endswith(closer)), "")
    body = "[0-9]+".join(map(re.escape, re.split("[0-9]+", calls.removesuffix(closer))))
    return re.compile(f"{body}(?:{'|'.join(map(re.escape, closers if closer else ()))})")


def _only_calls(message: Message) -> Message:
    return {"role": "assistant", "content": "", "tool_calls": message["tool_calls"]}
