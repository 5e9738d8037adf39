"""Conversations, and tokenizers for them, that the chat tests share."""

from itertools import groupby

PROPERTIES = {"city": {"type": "string", "description": "Its <name> & 国"}}
FUNCTION = {
    "name": "weather",
    "description": "The weather in a city",
    "parameters": {"type": "object", "properties": PROPERTIES, "required": ["city"]},
}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"id": "call12345", "type": "function", "function": {"name": "weather", "arguments": {"city": "Zürich"}}}


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + turns


WITH_CALL = [
    *chat("Ask1 rain?"),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "name": "weather", "tool_call_id": "call12345", "content": "Result1 sunny"},
    {"role": "assistant", "content": "Say1 no."},
    *chat("Ask2 sure?", "Say2 yes."),
]


def answers(tokenizer, encoded):
    assert all(label in (-100, id_) for label, id_ in zip(encoded.labels, encoded.ids, strict=True))
    runs = groupby(encoded.labels, lambda label: label != -100)
    return [tokenizer.decode(run) for is_labelled, run in runs if is_labelled]


def needed_variables(source):
    """FireFunction's template fails without these."""
    return {"functions": "[]", "datetime": "today"} if "+ datetime" in source else {}
