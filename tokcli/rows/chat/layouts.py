"""What a record holds: messages, ShareGPT, Alpaca, a question or a prompt with its answer, or a preference pair."""

import contextlib
import json
from collections.abc import Collection, Mapping, Sequence
from os.path import commonprefix
from typing import Any, Literal, NamedTuple, TypeGuard

from tokcli.core.errors import UsageError, flag, quote
from tokcli.corpus.options import BESIDE_QUESTION, MESSAGE_FIELDS, SIDES
from tokcli.corpus.readers.json_values import load_record
from tokcli.corpus.readers.records import BadRecordError
from tokcli.rows.chat.conversation import (
    REASONING_KEYS,
    BadConversationError,
    Completion,
    Conversation,
    Message,
    Preference,
    has_null_parameters,
    is_plain_message,
    parsed,
    read_messages,
    read_tools,
    said,
    text_in,
    without_nulls,
)

Record = dict[str, Any]
# Which prompts with answers take the chat template, where all are strings. The others are encoded as they stand.
Templated = Literal["none", "pairs", "all"]

_VERDICTS = ("label", "kto_tag")
_ANSWERS = ("completion", "output", "response")
_QUESTIONS = ("question", "problem", "query")
_SOLUTIONS = ("solution", "answer")  # A worked solution comes before its result.
_BESIDE_PROMPT = ("input", "context", "history")
_NEED_TEMPLATE = ("system", "system_prompt", "tools", "functions", "documents", *_BESIDE_PROMPT, *REASONING_KEYS)
_DEEPEST = 100
_TOO_DEEP = f"the conversation is nested more than {_DEEPEST} levels deep"
_LAYOUTS = '"messages", "conversations", "instruction", "prompt", "question" or "chosen"'


class Example(NamedTuple):
    """The conversation or the preference pair that one record holds."""

    content: Conversation | Completion | Preference
    has_unread_pair: bool = False  # The record has a whole conversation, and a preference pair beside it.


def parse_example(data: bytes, defaults: Mapping[str, Any], templated: Templated = "none") -> Example:
    try:
        record = load_record(data)
        if type(record) is dict and len(record) == 1 and _are_plain(messages := record.get("messages")):
            return Example(_conversation(record, messages, defaults))
        record = load_record(data, keeps_numbers=True)
    except BadRecordError as error:
        raise BadConversationError(error.problem, "the record is not valid JSON") from None
    return _example(plain(record) if data.count(b"{") + data.count(b"[") > _DEEPEST else record, defaults, templated)


def read_example(record: Any, defaults: Mapping[str, Any], templated: Templated = "none") -> Example:
    """`record` is a list of messages, or holds one. Its own variables win over `defaults`."""
    return _example(plain(record), plain(defaults), templated)


def variables_of(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return a template's variables as a conversation has them."""
    return _conversation({}, [said("user", "")], plain(given)).variables


def turn_starts(messages: Sequence[Any]) -> list[int]:
    """Return where each turn starts: at a user's message that is no tool's result, or after the system's."""
    roles = [read_messages([one])[0]["role"] for one in plain(messages)]
    first = next((at for at, role in enumerate(roles) if role not in ("system", "developer")), 0)
    return sorted({first, *(at for at, role in enumerate(roles) if role == "user")})


def template_variables(given: Any) -> dict[str, Any]:
    """Read a dict, or one or more of NAME=VALUE. Such a value is JSON if it can be, and else a string."""
    if isinstance(given, Mapping):
        return dict(plain(given))
    variables = {}
    for one in [given] if isinstance(given, str) else given or ():
        name, equals, value = str(one).partition("=")
        if not (equals and name.isidentifier()):
            raise UsageError(f"{flag('--chat-var')} {quote(one)} is not NAME=VALUE; write enable_thinking=false")
        try:  # To a template, the string "False" would be true.
            variables[name] = json.loads(value.lower() if value in ("True", "False") else value)
        except ValueError:
            variables[name] = value
    return variables


def plain(value: Any, depth: int = 0) -> Any:
    """Only data reaches a template: an object's methods would be a way out of the sandbox."""
    if depth > _DEEPEST:
        raise BadConversationError(_TOO_DEEP)
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, Mapping):
        return {plain(key): plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, depth + 1) for item in value]
    if isinstance(value, str):
        return str.__str__(value)
    if hasattr(value, "tolist"):
        return plain(value.tolist(), depth + 1)
    raise BadConversationError(f"{quote(value)} is not JSON data, such as a dict, a list or a string")


def _are_plain(messages: Any) -> TypeGuard[list[Message]]:
    """Most records need nothing done to them, and have no numbers to keep exact and no depth to check."""
    return type(messages) is list and bool(messages) and all(map(is_plain_message, messages))


def _example(record: Any, defaults: Mapping[str, Any], templated: Templated) -> Example:
    record = record if isinstance(record, dict) else {"messages": record}
    names = record = {key: value for key, value in record.items() if value is not None}
    record = {str(key).strip().casefold(): value for key, value in record.items()} | record  # as in a table's header
    key = next((key for key in MESSAGE_FIELDS if key in record), None)
    if key and isinstance(listed := parsed(record[key], key), dict) and listed.keys() - {"role", "from", "content"}:
        return _example({name: value for name, value in record.items() if name != key} | listed, defaults, templated)
    has_pair = isinstance(record.get("chosen"), str | list | dict)
    needs_template = defaults.get("tools") or any(map(record.get, _NEED_TEMPLATE))
    is_templated = needs_template or templated == "all" or (templated == "pairs" and has_pair)
    messages = _messages(listed, key) if key else _prompt(record, bool(is_templated))
    is_whole = bool(key) and isinstance(messages, list) and messages[-1]["role"] == "assistant"
    if has_pair and not is_whole:
        return Example(_preference(record, messages, defaults))
    if messages is None:
        problem = f"there is no {_LAYOUTS}, only {quote(list(names), 200)}; rename the fields"
        raise BadConversationError(problem, f"there is no {_LAYOUTS}")
    for verdict in _VERDICTS:
        if str(record.get(verdict)).strip().lower() in ("false", "0", "0.0"):
            raise BadConversationError(f'"{verdict}" is false, so its answer is one to avoid')
    answers = _ANSWERS if key or _prompt_name(record) in ("instruction", "prompt") else (*_ANSWERS, *_SOLUTIONS)
    answer = next((name for name in answers if name in record and not (key and record[name] == "")), None)
    if answer == "completion" and not is_whole:
        return Example(_answered(record, messages, record[answer], answer, defaults))
    messages = _turn(messages, "user", "prompt") if isinstance(messages, str) else messages
    if answer and not is_whole:
        reply = _unwrapped(record[answer]) if key else record[answer]
        messages += _turn(
            str(reply) if answer in _SOLUTIONS and type(reply) in (int, float) else reply, "assistant", answer
        )
    elif answer and isinstance(text := record[answer], str) and not _is_said(text, messages, ("assistant",)):
        raise _unread(answer, "is another answer than the last message")
    for column in filter(record.get, ("context", "history") if key else ()):
        if isinstance(text := record[column], str | list) and text != "[]" and not _is_said(str(text), messages):
            raise _unread(column, "is in none of the messages")
    return Example(_conversation(record, messages, defaults), has_pair)


def _is_said(
    text: str, messages: list[Message], roles: Collection[str] = ("system", "user", "assistant", "tool")
) -> bool:
    return any(text.strip() in text_in(message) for message in messages if message["role"] in roles)


def _unread(column: str, reason: str) -> BadConversationError:
    remedy = f"take it out, or name the messages with {flag('--field')}" if column in _ANSWERS else "take it out"
    return BadConversationError(f'"{column}" {reason}, and would be lost; {remedy}', f'"{column}" {reason}')


def _prompt_name(record: Record) -> str:
    alone = "input" if record.get("input") else "prompt"
    return next((name for name in ("instruction", "prompt", *_QUESTIONS) if name in record), alone)


def _prompt(record: Record, is_templated: bool) -> list[Message] | str | None:
    """Return the prompt of a record with no list of messages. One that stays a string takes no template."""
    if (name := _prompt_name(record)) in _QUESTIONS:
        for column in filter(record.get, BESIDE_QUESTION):
            if not (isinstance(text := record[column], str) and text.strip() in str(record[name])):
                problem = f'"{column}" would be lost'
                raise BadConversationError(f'{problem}; write it into the {name}, or as text into "context"', problem)
    prompt = record.get(name) if name != "prompt" else _unwrapped(record.get(name))
    if prompt is None or (name == "prompt" and isinstance(prompt, str) and not is_templated):
        return prompt
    if name == "prompt" and not isinstance(prompt, str):
        for column in filter(record.get, _BESIDE_PROMPT):
            raise _unread(column, "has no place beside a prompt of messages")
        return _turn(prompt, "user", name)
    pieces = prompt, "" if name == "input" else record.get("input", ""), record.get("context", "")
    history = parsed(record.get("history") or [], "history")
    if not all(isinstance(piece, str) for piece in pieces):
        raise BadConversationError(f"{name} and input are not both text")
    if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        history = [said(role, text) for pair in history for role, text in zip(("user", "assistant"), pair, strict=True)]
    elif not (isinstance(history, list) and all(isinstance(message, dict) for message in history)):
        raise BadConversationError("history is not a list of messages, or of pairs of an instruction and its output")
    # Some files repeat the input in their prompt.
    asked = "\n".join(filter(None, (prompt, *(one for one in pieces[1:] if name != "prompt" or one not in prompt))))
    return _messages([*history, said("user", asked)], "history")


def _preference(
    record: Record, prompt: list[Message] | str | None, defaults: Mapping[str, Any]
) -> Preference | Conversation | Completion:
    """A record that has only its chosen side gives that."""
    answers = {side: _unwrapped(record[side]) for side in SIDES if side in record}
    if prompt is None and all(isinstance(answer, str) for answer in answers.values()):
        for column in filter(record.get, ("system", "system_prompt", "tools")):
            raise _unread(column, "has no place beside texts that repeat their prompt")
        # Each side repeats the prompt. The space before their first difference belongs to the word after it.
        prompt = commonprefix(list(answers.values())).removesuffix(" ") if len(answers) > 1 else ""
        answers = {side: answer[len(prompt) :] for side, answer in answers.items()}
    chosen, *others = (_answered(record, prompt, answer, side, defaults) for side, answer in answers.items())
    if not others:
        return chosen
    if not (isinstance(chosen, Conversation) and isinstance(others[0], Conversation)):
        if type(chosen) is not type(others[0]):
            raise BadConversationError("one side of the pair is plain text, and the other is messages")
        return Preference(chosen, others[0])
    sides = chosen, others[0]
    pairs = zip(chosen.messages[:-1], others[0].messages[:-1], strict=False)
    shared = next((at for at, pair in enumerate((*pairs, (0, 1))) if pair[0] != pair[1]))
    return Preference(*(side.with_messages(_masked(side.messages[:shared]) + side.messages[shared:]) for side in sides))


def _answered(
    record: Record, prompt: list[Message] | str | None, answer: Any, name: str, defaults: Mapping[str, Any]
) -> Conversation | Completion:
    """Only the answer is learned, and not what the assistant says in the prompt."""
    if isinstance(answer := _unwrapped(answer), str) and isinstance(prompt, str):
        return Completion(prompt, answer)
    answers = _turn(answer, "assistant", name)
    is_one_question = isinstance(prompt, str) or isinstance(record.get(_prompt_name(record)), str)
    if prompt is None or (is_one_question and answers[0]["role"] != "assistant"):
        return _conversation(record, answers, defaults)  # The answer's messages begin with the prompt.
    before = _turn(prompt, "user", "prompt") if isinstance(prompt, str) else prompt
    answers = answers[len(before) :] if answers[: len(before)] == before else answers
    return _conversation(record, _masked(before) + answers, defaults)


def _masked(messages: list[Message]) -> list[Message]:
    return [message | {"weight": 0} if message["role"] == "assistant" else message for message in messages]


def _unwrapped(value: Any) -> Any:
    """A table's cell holds messages as JSON. Any other string is text, even if it looks like JSON."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            found = json.loads(value)
            items = found if isinstance(found, list) else [found]
            shapes = {"role", "content"}, {"role", "tool_calls"}, {"from", "value"}
            if items and all(isinstance(item, dict) and any(keys <= item.keys() for keys in shapes) for item in items):
                return found
    return value


def _turn(value: Any, role: str, name: str) -> list[Message]:
    if isinstance(value, str):
        return [said(role, value)]
    return _messages([value] if isinstance(value, dict) else value, name)


def _messages(listed: Any, name: str) -> list[Message]:
    if not isinstance(listed, list) or not listed:
        raise BadConversationError(
            f"{name} is {quote(listed)}, not a list of messages", f"{name} is not a list of messages"
        )
    return read_messages(listed)


def _conversation(record: Record, messages: list[Message], defaults: Mapping[str, Any]) -> Conversation:
    system = record.get("system") or record.get("system_prompt")
    if system and isinstance(system, str | list) and messages[0]["role"] != "system":
        messages = [*read_messages([said("system", system)]), *messages]
    elif isinstance(system, str) and system.strip() not in text_in(messages[0]):
        raise _unread("system" if record.get("system") else "system_prompt", "is not the first message's text")
    reasoning, last = next(filter(None, map(record.get, REASONING_KEYS)), None), messages[-1]
    is_new = isinstance(reasoning, str) and not (last.get("reasoning_content") or "</think>" in text_in(last))
    # Beside a pair, such a column is the judge's reason for the choice.
    if is_new and last["role"] == "assistant" and "chosen" not in record:
        messages = [*messages[:-1], last | dict.fromkeys(REASONING_KEYS[:2], reasoning)]
    switches = parsed(record.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    if not isinstance(switches, dict):
        problem = f"chat_template_kwargs is {quote(switches)}, not an object"
        raise BadConversationError(problem, "chat_template_kwargs is not an object")
    variables = {"tools": None, "documents": None, **defaults, **switches}
    for name, own in (("tools", record.get("tools", record.get("functions"))), ("documents", record.get("documents"))):
        if (value := variables[name] if own in (None, "") else own) is not None:
            variables[name] = _objects(value, name) or None  # Some templates would announce an empty list of tools.
    if variables["tools"]:
        variables["tools"] = read_tools(variables["tools"])
        if has_null_parameters(variables["tools"]):
            variables["tools"], messages = without_nulls(variables["tools"]), without_nulls(messages)
    return Conversation(messages, variables)


def _objects(value: Any, name: str) -> list[dict[str, Any]]:
    items = parsed(value, name)
    if isinstance(items, list):
        items = [parsed(item, name) if isinstance(item, str) and item.lstrip()[:1] == "{" else item for item in items]
        if all(isinstance(item, dict) for item in items):
            return list(items)
    raise BadConversationError(f"{name} is {quote(value)}, not a list of objects", f"{name} is not a list of objects")
