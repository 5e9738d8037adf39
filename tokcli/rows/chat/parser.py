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
from functools import reduce
from itertools import pairwise, product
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
_HEADER_STEPS = ((Part.START, Part.WORDS), (Part.START, Part.NAME), (Part.NAME, Part.ARGUMENTS))
_OPEN_TAG = re.compile(r"<[^<>]+$")  # It has a name or a key in it, as `<parameter=` does.
_SHAPES = ("", "t", "n", "ttnnt")  # of the arguments: each is text or a number
_HARD_TEXTS = ("Zürich 猫", 'say "hi"', "it's", "two\nlines\\n", " padded ", "7", "true", "", "a, b) <i>", '{"a": 1}')
_HARD_VALUES = (-1.5, True, [1, "a"], {"k": [False, {"j": "it's"}]})
_WORD = re.compile(r"[^\\\s<>\"'(){}\[\],=]+")
_KEY = re.compile(r"[^\n<>\"'(){}\[\],=]+")
_QUOTED = re.compile(r"'(?:[^'\\]|\\.)*'", re.DOTALL)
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
        self.problem = self._learn_calls() if habits.forms.prints_calls else "it prints none"

    def parse(self, text: str, tools: Sequence[Any] | None, is_thinking: bool | None) -> Message:
        """`text` has no stop token. `is_thinking` says whether the prompt has opened the reasoning, if known."""
        if self.problem and tools:
            raise TokenizerError(
                f"this chat template's calls cannot be parsed: {self.problem}; parse the text yourself"
            )
        reasoning, text = self._reasoning(text, is_thinking)
        message, calls, key = said("assistant", ""), list[dict[str, Any]](), ""
        # Where no marker sets a call apart, a model that has no tools is only writing JSON.
        is_words = not (tools or self._marks_calls or self._markers.search(text))
        for part, value in (
            [(Part.WORDS, text)] if is_words and text.lstrip().startswith(self._call_starts) else self._parts(text)
        ):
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
        lead = self._markers.match(text)  # A model may flag its call, as with Llama's <|python_tag|>.
        is_flagged = lead and not self._marks_calls and text.startswith(self._call_starts, lead.end())
        part, at = Part.START, lead.end() if lead and is_flagged else 0
        while part is not Part.END:
            value: Any = None
            if is_read := part in (Part.START, Part.ARGUMENTS, Part.LITERAL):
                value, at = (
                    (None, at)
                    if part is Part.START
                    else _literal(text, at, self._quote, is_json=part is Part.ARGUMENTS)
                )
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
            if part is Part.NAME and self._numbers_names:  # The name with its number is then the call's id.
                yield Part.ID, next(one[0] for one in re.finditer(r"[^\s<>]+", text) if one.end() > at)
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
        self._marks_calls = all(map(markers.search, self._call_starts))
        after_name = (text for (part, _), texts in literals.items() if part is Part.NAME for text in texts)
        self._numbers_names = any(re.match(r":[0-9]", text) for text in after_name)
        every = [text for texts in literals.values() for text in texts] + [*(self._thought or ())[:2], self._header]
        own = {found for text in every for found in (*markers.findall(text), *_OPEN_TAG.findall(text))}
        own |= set(markers.findall(self._habits.template.source)).intersection(self._habits.vocabulary.added)
        self._markers, self._steps = any_of(own), defaultdict(list)
        for (part, following), texts in literals.items():
            self._steps[part] += [_Step(_pattern(text, part, following, markers), following) for text in sorted(texts)]
        self._free_header(literals)

    def _free_header(self, literals: dict[tuple[Part, Part], set[str]]) -> None:
        """Where a call's name stands in a message's header, the header's fields may come in any order."""
        for words, before, after in product(*(literals[step] for step in _HEADER_STEPS)):
            opener = next(reversed(self._habits.vocabulary.markers.findall(words)), "")
            if opener and words.endswith(opener) and after.endswith(opener) and before.strip():
                fields = f"(?:(?!{re.escape(opener)}).)*?"
                self._steps[Part.START].append(_Step(re.compile(fields + re.escape(before.strip())), Part.NAME))
                self._steps[Part.NAME].append(
                    _Step(re.compile(rf"(?=[\s<]){fields}{re.escape(opener)}"), Part.ARGUMENTS)
                )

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


def _literal(text: str, at: int, quote_: str = "", *, is_json: bool = False) -> tuple[Any, int]:
    """Read a value in JSON's spelling or in Python's, or with bare keys and the format's own quotation mark."""
    at = _skip(text, at)
    with contextlib.suppress(ValueError, RecursionError):
        return _JSON.raw_decode(text, at)
    if is_json:
        raise MalformedError(f"{quote(text[at:], 40)} is not JSON")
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
    functions = (_member_of(tool, "function") for tool in tools)
    parameters = _member_of(next((one for one in functions if _member_of(one, "name") == name), None), "parameters")
    kinds = _kinds(_member_of(parameters, "properties", key), parameters, text)
    if not kinds:
        raise MalformedError(f"the tools give {quote(name)} no type for {quote(key)}, so its type is not known")
    is_allowed = _TYPES[type(value)] in kinds or (type(value) is int and "number" in kinds)
    return text if kinds & {"string", "str"} and not is_allowed else value


def _kinds(schema: Any, root: Any, text: str, depth: int = 0) -> set[str]:
    """Return the types that a JSON schema allows for a value with this text."""
    if not isinstance(schema, dict) or depth > 8:
        return set()
    named, choices = schema.get("type"), [*(schema.get("enum") or ()), *[schema.get("const")] * ("const" in schema)]
    kinds = {kind.lower() for kind in (named if isinstance(named, list) else [named]) if isinstance(kind, str)}
    kinds |= {_TYPES.get(type(one), "string") for one in choices if one == text or not isinstance(one, str)}
    inner = [one for key in ("anyOf", "oneOf", "allOf") for one in schema.get(key) or ()]
    inner += [_member_of(root, *str(schema["$ref"]).split("/")[1:])] if "$ref" in schema else []
    return kinds.union(*(_kinds(one, root, text, depth + 1) for one in inner))


def _member_of(value: Any, *keys: str) -> Any:
    return reduce(lambda outer, key: outer.get(key) if isinstance(outer, dict) else None, keys, value)


def _wrapped(call: dict[str, Any]) -> dict[str, Any]:
    if "name" not in call:
        raise MalformedError("a call has no name")
    return {
        "id": call.get("id"),
        "type": "function",
        "function": {"name": call["name"], "arguments": call["arguments"]},
    }
