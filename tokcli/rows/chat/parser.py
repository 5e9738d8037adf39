"""What a model wrote, back to a message, by a grammar that is derived from the template.

Made-up answers are rendered with a placeholder for each *part*: the words, a call's name and id, its arguments as JSON,
or each key and value. The text between two parts is then a *step* from the one kind to the other, and the steps are the
grammar. Reading takes the nearest step each time and never goes back, so it cannot take a broken call for a long value.
A grammar is used only if it gives hard made-up messages back.
"""

import ast
import contextlib
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from itertools import pairwise
from typing import Any, NamedTuple

from tokcli.core.errors import TokenizerError, UsageError, quote
from tokcli.rows.chat.conversation import REASONING_KEYS, BadConversationError, Message, said
from tokcli.rows.chat.forms import made_up_call, made_up_result
from tokcli.rows.chat.habits import ANSWER, QUESTION, Habits
from tokcli.rows.chat.literal import any_of


class Part(Enum):
    """What stands at a place in an answer."""

    START = auto()
    WORDS = auto()
    NAME = auto()
    SAME_NAME = auto()  # Some formats print a call's name twice.
    ID = auto()
    ARGUMENTS = auto()  # all of them, as one JSON object
    KEY = auto()
    TEXT = auto()  # a value that stands as it is
    LITERAL = auto()  # a value in JSON's or Python's spelling
    END = auto()


_PLACEHOLDERS = {
    Part.WORDS: ANSWER,
    Part.NAME: "qzxname[a-z]",
    Part.ID: "qzxcall0[0-9]",
    Part.KEY: "qzxkey[a-z]",
    Part.TEXT: "Qzxtext",
    Part.LITERAL: "730001",
}
_WORDS = said("assistant", ANSWER)
_SHAPES = ("", "t", "n", "ttnnt")  # of the arguments: each is text or a number
_HARD_TEXTS = ("Zürich 猫", 'say "hi"', "it's", "two\nlines\\n", " padded ", "7", "true", "", "a, b) <i>", '{"a": 1}')
_HARD_VALUES = (-1.5, True, [1, "a"], {"k": [False, {"j": "it's"}]})
_WORD = re.compile(r"[^\s<>\"'(){}\[\],=]+")
_KEY = re.compile(r"[^\n<>\"'(){}\[\],=]+")
_QUOTED = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""", re.DOTALL)
_PYTHON = {"True": True, "False": False, "None": None}
_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}
_SPACES = re.compile(r"\s*")
_JSON = json.JSONDecoder(strict=False)


class MalformedError(Exception):
    """The text does not follow the template's format."""


class _Step(NamedTuple):
    pattern: re.Pattern[str]
    to: Part


class Parser:
    """Threads can share it."""

    def __init__(self, habits: Habits) -> None:
        self._habits, self._thought = habits, habits.thought
        self._steps: dict[Part, list[_Step]] = {}
        self._is_typed_by_schema, self._quote = False, ""
        self._header = habits.render(habits.made_up(), True).rpartition(QUESTION)[2]
        self.problem: str | None = None  # why its calls cannot be read
        self._learn([[_WORDS]])
        self.problem = self._learn_calls() if habits.forms.prints_calls else None

    def parse(self, text: str, tools: Sequence[Any] | None, is_thinking: bool | None) -> Message:
        """`text` has no stop token. `is_thinking` says whether the prompt has opened the reasoning, if known."""
        if self.problem and tools:
            raise TokenizerError(
                f"this chat template's calls cannot be parsed: {self.problem}; parse the text yourself"
            )
        reasoning, text = self._reasoning(text, is_thinking)
        message, calls, key = said("assistant", ""), list[dict[str, Any]](), ""
        for part, value in self._parts(text):
            if part is Part.WORDS:
                message["content"] += value
            elif part in (Part.NAME, Part.ID):
                if not calls or part.name.lower() in calls[-1]:
                    calls.append({"arguments": {}})
                calls[-1][part.name.lower()] = value
            elif not calls or (part is Part.SAME_NAME and value != calls[-1].get("name")):
                raise MalformedError("a call has two names, or none")
            elif part is Part.ARGUMENTS:
                calls[-1]["arguments"] = value
            elif part is Part.KEY and (key := value) in calls[-1]["arguments"]:
                raise MalformedError(f"a call has the argument {quote(key)} twice")
            elif part is Part.TEXT and self._is_typed_by_schema:
                calls[-1]["arguments"][key] = _typed(value, tools, calls[-1].get("name"), key)
            elif part in (Part.TEXT, Part.LITERAL):
                calls[-1]["arguments"][key] = value
        message |= {"reasoning_content": reasoning} if reasoning.strip() else {}
        return message | ({"tool_calls": list(map(_wrapped, calls))} if calls else {})

    def _reasoning(self, text: str, is_thinking: bool | None) -> tuple[str, str]:
        if not (thought := self._thought):
            return "", text
        is_opened = is_thinking or text.lstrip().startswith(thought.opening.strip())
        reasoning, rest = thought.split(text)
        if reasoning is None and is_opened:
            raise MalformedError("the reasoning is never closed")
        is_reasoning = is_opened or is_thinking is None or not (reasoning or "").strip()
        return (reasoning or "", rest) if is_reasoning else ("", text)

    def _parts(self, text: str) -> Iterator[tuple[Part, Any]]:
        part, at = Part.START, 0
        while part is not Part.END:
            value: Any = None
            if is_read := part in (Part.START, Part.ARGUMENTS, Part.LITERAL):
                value, at = (None, at) if part is Part.START else _literal(text, at, self._quote)
            tried = (
                ((step.pattern.match if is_read else step.pattern.search)(text, at), step.to)
                for step in self._steps[part]
            )
            found = [(match, to) for match, to in tried if match]
            if not found or (part is Part.ARGUMENTS and not isinstance(value, dict)):
                raise MalformedError(f"the format breaks off at {quote(text[at:], 40)}")
            match, following = min(
                found, key=lambda one: (one[0].start(), -len(one[0][0].strip()), one[1] is Part.WORDS)
            )
            if not is_read:
                value = self._checked(part, text[at : match.start()])
            if part is not Part.START:
                yield part, value
            part, at = following, match.end()

    def _checked(self, part: Part, value: str) -> str:
        if marker := self._markers.search(value):
            raise MalformedError(f"{marker[0]} is out of place")
        if part is Part.WORDS and value.lstrip().startswith(self._call_starts):
            raise MalformedError("a call is not complete")
        if part not in (Part.WORDS, Part.TEXT) and not (_KEY if part is Part.KEY else _WORD).fullmatch(value):
            raise MalformedError(f"{quote(value, 40)} is no name")
        return value

    def _written(self, *messages: Message) -> str:
        """Return the last message as the model writes it, with its reasoning opened and with no stop token."""
        habits = self._habits
        turn = habits.turn(habits.made_up(*messages))
        opening = self._thought.opening if self._thought and self._thought.is_opened_by(turn.prompt) else ""
        return opening + turn.answer.removesuffix(next(filter(turn.answer.endswith, habits.stops()), ""))

    def _learn_calls(self) -> str | None:
        messages = [
            _calling(*shapes, words=words)
            for shape in _SHAPES
            for shapes, words in (([shape], ""), ([shape], ANSWER), ([shape, "t"], ""))
        ]
        try:
            quotes = "a \"b' \\\n"
            escapes = quotes not in self._written(_calling({"qzxkeya": quotes}))
            # An answer may start otherwise after a tool's result.
            later = ([made_up_call(), made_up_result(), one] for one in (_WORDS, _calling("t")))
            self._learn([[_WORDS], *([message] for message in messages), *later], escapes)
            problem = self._first_failure()
        except (BadConversationError, MalformedError) as error:
            problem = str(error)
        if problem:
            self._learn([[_WORDS]])
        return problem

    def _learn(self, examples: list[list[Message]], escapes: bool = False) -> None:
        literals = defaultdict[tuple[Part, Part], set[str]](set)
        for messages in examples:
            with contextlib.suppress(BadConversationError):  # Some templates take only one call.
                found = list(_placeholders(self._reasoning(self._written(*messages), False)[1], escapes))
                for (part, text), (following, _) in pairwise(found):
                    literals[part, following].add(text)
        has_json = any(part is Part.ARGUMENTS for part, _ in literals)
        self._is_typed_by_schema = not has_json and literals[Part.KEY, Part.TEXT] == literals[Part.KEY, Part.LITERAL]
        if self._is_typed_by_schema:
            del literals[Part.KEY, Part.LITERAL]
        markers = self._habits.vocabulary.markers
        starts = {
            text
            for (part, to), texts in literals.items()
            if part is Part.START and to is not Part.WORDS
            for text in texts
        }
        # A model may say something before its calls, even if the template would leave that out.
        literals[Part.WORDS, Part.NAME] |= {
            text for text in literals[Part.START, Part.NAME] if markers.match(text.strip())
        }
        self._quote = next(
            (found for text in literals[Part.KEY, Part.TEXT] for found in markers.findall(text[-8:])), ""
        )
        self._call_starts = tuple(filter(None, map(str.strip, starts)))
        every = [text for texts in literals.values() for text in texts] + [*(self._thought or ())[:2], self._header]
        self._markers, self._steps = (
            any_of({found for text in every for found in markers.findall(text)}),
            defaultdict(list),
        )
        for (part, following), texts in literals.items():
            self._steps[part] += [_Step(_pattern(text, part, following, markers), following) for text in sorted(texts)]

    def _first_failure(self) -> str | None:
        """A value that cannot be read is safe, since the answer is then marked as malformed. A changed one is not."""
        usual: list[dict[str, Any]] = [{}, {"a": "text", "b": 7}]
        for arguments in (*usual, *({"a": value} for value in (*_HARD_TEXTS, *_HARD_VALUES))):
            kinds = {key: {"type": _TYPES.get(type(value), "string")} for key, value in arguments.items()}
            tools = [{"function": {"name": "qzxnamea", "parameters": {"properties": kinds}}}]
            message: Message = _calling(arguments) | dict.fromkeys(REASONING_KEYS[:2] * (arguments == usual[1]), "Why.")
            try:
                calls = self.parse(self._written(message), tools, False).get("tool_calls", ())
            except (BadConversationError, MalformedError):
                if arguments == usual[1]:
                    raise
                continue
            if [call["function"] for call in calls] != [message["tool_calls"][0]["function"]]:
                return f"the arguments {quote(arguments)} do not come back as they were"
        return None


def _calling(*all_arguments: str | dict[str, Any], words: str = "") -> Message:
    """Make up a message with a call for each shape, or with these arguments."""
    calls = []
    for number, shape in enumerate(all_arguments):
        values = {f"qzxkey{'abcde'[at]}": "Qzxtext" if kind == "t" else 730001 for at, kind in enumerate(shape)}
        function = {"name": f"qzxname{'ab'[number]}", "arguments": shape if isinstance(shape, dict) else values}
        calls.append({"id": f"qzxcall0{number}", "type": "function", "function": function})
    return said("assistant", words) | {"tool_calls": calls}


def _placeholders(text: str, escapes: bool) -> Iterator[tuple[Part, str]]:
    """Yield each part of a made-up answer: its kind, and the text between it and the next."""
    patterns = dict(_PLACEHOLDERS)
    if escapes:  # Strings are then literals like any other value.
        patterns[Part.LITERAL] += f"|[\"']{patterns.pop(Part.TEXT)}[\"']"
    arguments = r'\{\s*"qzxkey[^{}]*\}' + r"|\{\s*\}" * bool(escapes)
    pattern = "|".join(f"(?P<{part.name}>{one})" for part, one in ({Part.ARGUMENTS: arguments} | patterns).items())
    part, at, names = Part.START, 0, set[str]()
    for match in re.finditer(pattern, text):
        yield part, text[at : match.start()]
        part, at = Part.SAME_NAME if match[0] in names else Part[match.lastgroup or ""], match.end()
        names |= {match[0]} if part is Part.NAME else set()
    yield from ((part, text[at:]), (Part.END, ""))


def _pattern(text: str, before: Part, after: Part, markers: re.Pattern[str]) -> re.Pattern[str]:
    """A model may space the text between two parts in its own way, and a number there counts the calls.

    White space beside words or a text value belongs to those, but for what the template itself puts there.
    """
    core = text.strip()
    if not core:
        space = r"\s+" if text and Part.START is not before and after is not Part.END else f"(?:{re.escape(text)})?"
        return re.compile(space + r"\Z" * (after is Part.END))
    lead, _, tail = text.partition(core)
    atoms = re.findall(rf"{markers.pattern}|[0-9]+|[^\W\d]+|\s+|.", core)
    source = f"(?:{re.escape(lead)})?" if before in (Part.WORDS, Part.TEXT) else r"\s*"
    for atom, following in pairwise((*atoms, "")):
        is_free = (
            following
            and not atom.isspace()
            and any(one in "{}[],:" or markers.fullmatch(one) for one in (atom, following))
        )
        source += (
            "[0-9]+" if atom.isdigit() else r"\s*+" if atom.isspace() else re.escape(atom) + r"\s*+" * bool(is_free)
        )
    if after in (Part.WORDS, Part.TEXT):
        return re.compile(source + (re.escape(tail) if core[-1].isalnum() else f"(?:{re.escape(tail)})?"))
    return re.compile(source + r"\s*+" + r"\Z" * (after is Part.END))


def _literal(text: str, at: int, quote_: str = "") -> tuple[Any, int]:
    """Read a value in JSON's spelling or in Python's, or with bare keys and the format's own quotation mark."""
    at = _skip(text, at)
    with contextlib.suppress(ValueError, RecursionError):
        return _JSON.raw_decode(text, at)
    if quote_ and text.startswith(quote_, at) and (end := text.find(quote_, at + len(quote_))) >= 0:
        return text[at + len(quote_) : end], end + len(quote_)
    if quoted := _QUOTED.match(text, at):
        with contextlib.suppress(ValueError, SyntaxError):
            return ast.literal_eval(quoted[0]), quoted.end()
    if word := next((word for word in _PYTHON if text.startswith(word, at)), None):
        return _PYTHON[word], at + len(word)
    closer, items = {"[": "]", "{": "}"}.get(text[at : at + 1]), list[Any]()
    while closer and text[at] in ("," if items else "[{"):
        item, at = _member(text, at + 1, quote_) if closer == "}" else _literal(text, at + 1, quote_)
        items.append(item)
        if text[(at := _skip(text, at)) : at + 1] in (closer, ""):
            if at < len(text):
                return dict(items) if closer == "}" else items, at + 1
            break
    raise MalformedError(f"{quote(text[at:], 40)} is not a value")


def _member(text: str, at: int, quote_: str) -> tuple[tuple[str, Any], int]:
    bare = re.compile(r"[\w.$-]+").match(text, _skip(text, at)) if quote_ else None
    key, at = (bare[0], bare.end()) if bare else _literal(text, at, quote_)
    if not (isinstance(key, str) and text.startswith(":", at := _skip(text, at))):
        raise MalformedError(f"{quote(text[at:], 40)} is not a key with its value")
    value, at = _literal(text, at + 1, quote_)
    return (key, value), at


def _skip(text: str, at: int) -> int:
    return spaces.end() if (spaces := _SPACES.match(text, at)) else at


def _typed(text: str, tools: Sequence[Any] | None, name: str | None, key: str) -> Any:
    """Where all values stand alike, only the tool's schema tells the number 7 from the text "7"."""
    try:
        value, end = _literal(text, 0)
    except MalformedError:
        return text
    if text[end:].strip() or isinstance(value, str):
        return text
    if tools is None:
        raise UsageError(f"{quote(text)} may be text or another value, which only the tool's schema says; give tools")
    function: dict[str, Any] = next(
        (tool["function"] for tool in tools if tool.get("function", {}).get("name") == name), {}
    )
    schema = ((function.get("parameters") or {}).get("properties") or {}).get(key)
    if not isinstance(schema, dict):
        raise MalformedError(f"no tool {quote(name)} has an argument {quote(key)}, so its type is not known")
    kinds = set[str]()
    for one in (schema, *schema.get("anyOf", ()), *schema.get("oneOf", ())):
        kinds.update([kind] if isinstance(kind := one.get("type", []), str) else kind)
        kinds.update("string" for choice in one.get("enum", ()) if choice == text)
    is_allowed = _TYPES[type(value)] in kinds or (type(value) is int and "number" in kinds)
    return text if kinds & {"string", "str"} and not is_allowed else value


def _wrapped(call: dict[str, Any]) -> dict[str, Any]:
    if "name" not in call:
        raise MalformedError("a call has no name")
    return {
        "id": call.get("id"),
        "type": "function",
        "function": {"name": call["name"], "arguments": call["arguments"]},
    }
