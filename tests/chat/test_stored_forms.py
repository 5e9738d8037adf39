"""Every way of storing a conversation gives what the plain one gives, under every template."""

import json
import re
import warnings
from collections import Counter

import pyarrow.parquet
import pytest
from conversations import CALL, FUNCTION, TOOLS, WITH_CALL, answers, chat, needed_variables
from published import sources
from support import call, jsonl_records, write_jsonl

import tokcli
from tokcli.rows.chat import answers as answer_finding

TALK = chat("Ask1 2+2?", "Say1 four.", "Ask2 3+3?", "Say2 six.", system="Rule1 be brief.")
MASKED = [*TALK[:2], TALK[2] | {"weight": 0}, *TALK[3:]]
ARGUMENTS = json.dumps(CALL["function"]["arguments"])
GARBAGE = r"""'type':|'city': 'Z|\\"city\\": \\"Z|None|u00fc"""


def each(messages, change):
    return [change(message) for message in messages]


def in_parts(message):
    text = message["content"]
    return message | {"content": [{"type": "text", "text": text[:3]}, {"type": "text", "text": text[3:]}]}


def calling(**fields):
    return {"messages": [WITH_CALL[0], {"role": "assistant", **fields}, *WITH_CALL[2:]], "tools": TOOLS}


def with_arguments(arguments):
    return [CALL | {"function": {"name": "weather", "arguments": arguments}}]


SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt"}
NO_ID = {"type": "function", "function": CALL["function"]}
OLD_RESULT = {"role": "function", "content": "Result1 sunny"}
# Each plain record, with the other ways to store it.
FORMS = [
    (
        {"messages": TALK},
        {
            "other names of the roles": {"messages": each(TALK, lambda one: one | {"role": SPEAKERS[one["role"]]})},
            "a system prompt and a response": {
                "system_prompt": TALK[0]["content"],
                "messages": TALK[1:4],
                "response": "Say2 six.",
            },
            "a prompt with its history": {
                "system": [{"type": "text", "text": "Rule1 be brief."}],
                "history": TALK[1:3],
                "prompt": "Ask2 3+3?",
                "response": "Say2 six.",
            },
            "parts": {"messages": each(TALK, in_parts)},
            "no calls": {"messages": each(TALK, lambda one: one | {"tool_calls": [], "name": None}), "tools": []},
            "strings of JSON": {"messages": each(TALK, json.dumps)},
            "ShareGPT": {
                "conversations": each(TALK, lambda one: {"from": SPEAKERS[one["role"]], "value": one["content"]})
            },
            "Alpaca": {
                "system": "Rule1 be brief.",
                "history": [["Ask1 2+2?", "Say1 four."]],
                "instruction": "Ask2 3+3?",
                "input": "",
                "output": "Say2 six.",
            },
        },
    ),
    (
        {"messages": MASKED},
        {
            "prompt and completion": {"prompt": TALK[:4], "completion": TALK[4:]},
            "chosen": {"prompt": TALK[:4], "chosen": "Say2 six."},
            **{
                key: {"messages": [*TALK[:2], TALK[2] | {key: value}, *TALK[3:]]}
                for key, value in (("loss", False), ("loss_mask", 0), ("train", "false"))
            },
        },
    ),
    (
        {"messages": WITH_CALL, "tools": TOOLS},
        {
            "string arguments": calling(content="", tool_calls=with_arguments(ARGUMENTS)),
            "arguments encoded twice": calling(content="", tool_calls=with_arguments(json.dumps(ARGUMENTS))),
            "null content": calling(content=None, tool_calls=[CALL]),
            "no content": calling(tool_calls=[CALL]),
            "calls as a string": calling(content=[], tool_calls=json.dumps([CALL])),
            "flat call": calling(content="", tool_calls=[{"id": CALL["id"], **CALL["function"]}]),
            "the role tool_call": {
                "messages": [WITH_CALL[0], {"role": "tool_call", "content": json.dumps(CALL)}, *WITH_CALL[2:]],
                "tools": TOOLS,
            },
            "bare tools": {"messages": WITH_CALL, "tools": json.dumps([FUNCTION])},
            "parts with calls": {"messages": each(WITH_CALL, in_parts), "tools": TOOLS},
        },
    ),
    (
        {
            "messages": [
                *WITH_CALL[:2],
                {key: item for key, item in WITH_CALL[2].items() if key != "name"},
                *WITH_CALL[3:],
            ],
            "tools": TOOLS,
        },
        {
            "Anthropic's": {
                "messages": [
                    WITH_CALL[0],
                    {
                        "role": "assistant",
                        "content": [
                            {"type": "tool_use", "id": CALL["id"], "name": "weather", "input": {"city": "Zürich"}}
                        ],
                    },
                    {
                        "role": "user",
                        "content": [{"type": "tool_result", "tool_use_id": CALL["id"], "content": "Result1 sunny"}],
                    },
                    *WITH_CALL[3:],
                ],
                "tools": [{"input_schema" if key == "parameters" else key: item for key, item in FUNCTION.items()}],
            }
        },
    ),
    (
        {
            "messages": [
                *chat("Ask1"),
                WITH_CALL[1] | {"tool_calls": [NO_ID]},
                OLD_RESULT | {"role": "tool"},
                WITH_CALL[3],
            ],
            "tools": TOOLS,
        },
        {
            "function_call": {
                "messages": [
                    *chat("Ask1"),
                    {
                        "role": "assistant",
                        "content": None,
                        "function_call": {"name": "weather", "arguments": ARGUMENTS},
                    },
                    OLD_RESULT,
                    WITH_CALL[3],
                ],
                "functions": [FUNCTION],
            }
        },
    ),
]


def outcome(tokenizer, record, source, turns="all"):
    """The encoding or the refusal, and the warnings."""
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "the chat template ends answers")  # This vocabulary has no markers.
        try:
            result = tokenizer.encode_chat(
                record, chat_template=source, turns=turns, allow_lossy=True, **needed_variables(source)
            )
        except tokcli.InputError as error:
            result = str(error)
    return result, [str(warning.message) for warning in said]


@pytest.fixture(scope="module")
def tokenizer(trained):
    return tokcli.load(trained)


@pytest.mark.parametrize("collection", ["shared", pytest.param("trl", marks=pytest.mark.slow)])
def test_each_stored_form_gives_the_plain_forms_result(tokenizer, collection):
    counts = Counter()
    for name, source in sources(collection).items():
        counts["templates"] += 1
        for plain, others in FORMS:
            expected, said = outcome(tokenizer, plain, source)
            for form, record in others.items():
                assert outcome(tokenizer, record, source) == (expected, said), (name, form)
            counts["refused" if isinstance(expected, str) else "warned" if said else "same"] += len(others)
            if isinstance(expected, str):
                assert expected.startswith("the chat template cannot render"), name
                continue
            labelled = " ".join(answers(tokenizer, expected))
            assert not re.search(f"Ask|Rule|Result|{GARBAGE}", labelled), (name, labelled)
            assert ("Say1" in labelled) == (plain["messages"] is not MASKED), name
            if "tools" in plain:
                assert ("Zürich" in labelled) != any("leaves out the tool calls" in line for line in said), name
    print(collection, dict(counts))
    assert counts["templates"] >= 26
    assert counts["refused"] < counts["same"] / 4


@pytest.mark.parametrize("collection", ["shared", pytest.param("trl", marks=pytest.mark.slow)])
@pytest.mark.quick_cases(0)
def test_calls_are_found_from_a_short_history_as_from_the_whole(tokenizer, collection, monkeypatch):
    step = WITH_CALL[1:3]
    messages = [*chat("Ask0", "Say0"), *[*chat("Ask1"), *step * 4, WITH_CALL[3]] * 3, *chat("Ask2"), *step * 3, step[0]]
    record, templates = {"messages": messages, "tools": TOOLS}, sources(collection)
    short = {name: outcome(tokenizer, record, source) for name, source in templates.items()}
    monkeypatch.setattr(answer_finding.History, "before", lambda self, index: iter([self._messages[:index]]))
    for name, source in templates.items():
        assert short[name] == outcome(tokenizer, record, source), name


def test_the_work_for_tool_calls_is_linear(model):
    """A template that prints the time counts here how many messages it is given."""
    ours, oracle, _ = model("qwen2.5")
    source = "{% for m in messages %}{% set _ = strftime_now('') %}{% endfor %}" + oracle.chat_template

    def messages_rendered(count):
        calls = []
        with pytest.MonkeyPatch.context() as patch:
            now = type("Time", (), {"strftime": staticmethod(calls.append)})
            patch.setattr("tokcli.rows.chat.renderer.current_time", lambda: now)
            ours.encode_chat(WITH_CALL[:4] * count, tools=TOOLS, chat_template=source)
        return len(calls)

    assert messages_rendered(200) < 2.1 * messages_rendered(100)


def test_a_template_that_takes_only_parts(tokenizer):
    source = (
        "{% for m in messages %}{{ m.role }}:{% for part in m.content %}"
        "{% if part.type == 'text' %}{{ part.text }}{% elif part.type == 'image' %}<image>{% endif %}"
        "{% endfor %}</s>{% endfor %}"
    )
    question = [{"type": "image"}, {"type": "text", "text": "a"}, {"type": "audio"}, {"type": "audio"}]
    encoded, said = outcome(tokenizer, chat(question, "b"), source)
    assert (encoded.text, answers(tokenizer, encoded)) == ("user:<image>a</s>assistant:b</s>", ["b</s>"])
    assert [line.partition(";")[0] for line in said] == ["the chat template leaves out 2 parts of the type 'audio'"]


@pytest.mark.parametrize(
    ("name", "record", "warning"),
    [
        (
            "qwen2.5",
            [*chat("a"), {"role": "assistant", "content": "b", "reasoning_content": "c"}],
            "the reasoning of 2 messages",
        ),
        (
            "mistral",
            [*chat("a"), {"role": "assistant", "content": "b", "thinking": "c"}],
            "the reasoning of 2 messages",
        ),
        ("smollm2", {"messages": chat("a", "b"), "tools": TOOLS}, "the tools of 2 conversations"),
        ("smollm2", {"messages": chat("a", "b"), "documents": [{"text": "c"}]}, "the documents of 2 conversations"),
        ("smollm2", WITH_CALL, "the tool calls of 2 messages"),
        ("qwen2.5", [{"role": "critic", "content": "c"}, *chat("a", "b")], "2 messages with the role 'critic'"),
        ("qwen2.5", chat([{"type": "image"}, {"type": "text", "text": "a"}], "b"), "2 parts of the type 'image'"),
    ],
)
def test_what_a_template_drops_is_counted(model, tmp_path, name, record, warning):
    path = write_jsonl(tmp_path / "a.jsonl", [chat("a", "b"), record, chat("c", "d"), record])
    said = call("encode", path, "--chat", "-t", model(name)[2], "--format", "jsonl", "-q", "--allow-lossy").err
    refusal = call(
        "encode", path, "--chat", "-t", model(name)[2], "--format", "jsonl", status=int("reasoning" not in warning)
    )
    assert f"{path}: line 2" in refusal.err
    assert said.count("\n") == 1
    assert f"the chat template leaves out {warning}, first at {path}: line 2; " in said


@pytest.mark.parametrize("as_json", [False, True], ids=["structs", "arrow.json"])
def test_parquet_gives_the_ids_of_json_lines(model, tmp_path, as_json):
    stock = {
        "name": "stock",
        "description": "A price",
        "parameters": {"type": "object", "properties": {"ticker": {"type": "string"}}},
    }
    asks = {"id": "call2", "type": "function", "function": {"name": "stock", "arguments": {"ticker": "X"}}}
    records = [
        {"messages": WITH_CALL, "tools": TOOLS},
        {
            "messages": [*chat("a"), WITH_CALL[1] | {"tool_calls": [asks]}],
            "tools": [{"type": "function", "function": stock}],
        },
    ]
    table = pyarrow.Table.from_pylist(records)
    exported = write_jsonl(tmp_path / "exported.jsonl", table.to_pylist())
    if as_json:
        kind = pyarrow.list_(pyarrow.json_())
        texts = {name: pyarrow.array([list(map(json.dumps, one[name])) for one in records]) for name in records[0]}
        table = pyarrow.table({name: column.cast(kind) for name, column in texts.items()})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    results = [
        jsonl_records(call("encode", path, "--chat", "-t", model("qwen2.5")[2], "--format", "jsonl").out)
        for path in (write_jsonl(tmp_path / "a.jsonl", records), tmp_path / "a.parquet", exported)
    ]
    assert len(results[0]) == 2
    assert results == [results[0]] * 3


def test_a_result_that_is_an_object_is_printed_as_json(model):
    ours, result = model("qwen2.5")[0], {"sunny": True, "city": "Zürich"}
    as_object, as_text = (
        [*WITH_CALL[:2], WITH_CALL[2] | {"content": one}, WITH_CALL[3]]
        for one in (result, json.dumps(result, ensure_ascii=False))
    )
    assert ours.encode_chat(as_object) == ours.encode_chat(as_text)
