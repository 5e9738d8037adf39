"""Chat templates against transformers, and the labels of the single rendering against what each message says."""

import contextlib
import json
import re
import shutil
from datetime import UTC, datetime

import pyarrow.parquet
import pytest
from conversations import CALL, FUNCTION, TOOLS, WITH_CALL, answers, chat, needed_variables
from hard_text import hard_strings
from support import CORPORA, call, id_rows, jsonl_records, read_json, run, shared, write_json, write_jsonl

import tokcli

pytestmark = pytest.mark.filterwarnings("ignore:the chat template (leaves out|ends answers with)")
ONCE = {"turns": "all", "allow_lossy": True, "eos": False}
MODELS = ("qwen2", "qwen2.5", "qwen3", "mistral", "smollm2")
CONVERSATIONS = [
    chat("Ask1 2+2?", "Say1 four."),
    chat("Ask1 猫", "Say1 é🥰\n\n  x", "Ask2 Say1 é🥰", "Say2 <b>bold</b>", "Ask3", "Say3", system="Rule1 be brief."),
    chat(" Ask1 \n", "\n\nSay1 \n", "Ask2", " Say2 "),
    chat("Ask1", "<think>\nSay0 hm\n</think>\n\nSay1", "Ask2", "<think>\nSay3 hm\n</think>\n\nSay2"),
    chat("Ask1", "Say1", "Ask2"),
    WITH_CALL,
    [*WITH_CALL[:1], *[WITH_CALL[1] | {"thinking": "hm"}, WITH_CALL[2]] * 2, WITH_CALL[3]],
]
# What ends an answer in the middle of a conversation, and the last one; read from the templates' sources.
ENDS = {
    "Cohere.*plus": ("<|END_OF_TURN_TOKEN|>",) * 2,
    "Cohere.*r7b": ("<|END_RESPONSE|><|END_OF_TURN_TOKEN|>",) * 2,
    "GLM": ("<|user|>", ""),
    "HuggingFace|Nous|Qwen|moonshot": ("<|im_end|>",) * 2,
    "[Mm]istral": ("<eos>",) * 2,
    "deepseek": ("<｜end▁of▁sentence｜>",) * 2,
    "fireworks|meetkai|meta": ("<|eot_id|>",) * 2,
    "google": ("<end_of_turn>",) * 2,
    "ibm": ("<|end_of_text|>",) * 2,
    "microsoft": ("<|end|>",) * 2,
    "openai": ("<|end|>", "<|return|>"),
}


def forms_of(messages):
    """The messages; then with a call's arguments as a string, with null content beside it, and with both."""
    as_string = CALL | {"function": CALL["function"] | {"arguments": '{"city": "Zürich"}'}}
    changes = [{}, {"tool_calls": [as_string]}, {"content": None}, {"content": None, "tool_calls": [as_string]}]
    return [[one | change if "tool_calls" in one else one for one in messages] for change in changes]


def rendered_by(oracle, messages, options, *, is_plain):
    """apply_chat_template drops null content, so the other forms go straight to the function behind it."""
    from transformers.utils.chat_template_utils import render_jinja_template

    if is_plain:
        return oracle.apply_chat_template(messages, tokenize=False, **options)
    template = {"chat_template": options["chat_template"] or oracle.chat_template}
    return render_jinja_template([messages], **(oracle.special_tokens_map | options | template))[0][0]


def compare(ours, oracle, template=None, **variables):
    """Each conversation that transformers can render, with what we made of it."""
    for messages in CONVERSATIONS:
        for tools, prompt in ((None, False), (None, True), (TOOLS, False)):
            options = {"tools": tools, "add_generation_prompt": prompt, "chat_template": template, **variables}
            texts = {}
            for number, form in enumerate(forms_of(messages)):
                with contextlib.suppress(Exception):
                    texts[number] = rendered_by(oracle, form, options, is_plain=not number)
            if not texts:
                with pytest.raises(tokcli.InputError):
                    ours.encode_chat(messages, **ONCE, **options)
                continue
            encoded = ours.encode_chat(messages, **ONCE, **options)
            # The plain form is the judge, unless only another makes the template print the call, and as JSON.
            best = next((at for at, text in texts.items() if re.search("(?<!': ')Zürich", text)), min(texts))
            assert encoded.text == texts[best]
            assert encoded.ids == oracle.encode(texts[best], add_special_tokens=False)
            yield messages, encoded


def check_labels(ours, messages, encoded):
    labelled = "\0".join(answers(ours, encoded))
    assert not re.search("Ask|Rule|Result|a city", labelled), labelled
    said = {
        word
        for message in messages
        if message["role"] == "assistant"
        for word in re.findall(r"Say\d", message["content"])
    }
    assert set(re.findall(r"Say\d", labelled)) == {word for word in said if word in encoded.text}
    assert labelled.count("Zürich") == encoded.text.count("Zürich")


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.quick_cases(1)
def test_published_models(model, name):
    ours, oracle, _ = model(name)
    results = list(compare(ours, oracle))
    assert len(results) >= 12
    for messages, encoded in results:
        check_labels(ours, messages, encoded)
    end = "</s>" if name == "mistral" else "<|im_end|>"
    assert answers(ours, ours.encode_chat(chat("2+2?", "Four.", "3+3?", "Six."), **ONCE)) == [
        f"Four.{end}",
        f"Six.{end}",
    ]


@pytest.mark.parametrize("has_tokens", [True, False], ids=["with its tokens", "as plain text"])
@pytest.mark.quick_cases(0)
def test_every_template(trained, tmp_path, has_tokens):
    from transformers import PreTrainedTokenizerFast

    paths = sorted(shared("chat-templates").glob("*.jinja"))
    assert len(paths) == 26
    for path in paths:
        source = path.read_text(encoding="utf-8")
        markers = re.findall(r"<[|｜][^<>\s']+>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]", source) * has_tokens
        oracle = PreTrainedTokenizerFast(tokenizer_file=str(trained), bos_token="<bos>", eos_token="<eos>")
        oracle.add_tokens(sorted(set(markers)), special_tokens=True)
        oracle.save_pretrained(tmp_path)
        ours, variables = tokcli.load(tmp_path), needed_variables(source)
        results = list(compare(ours, oracle, source, **variables))
        assert len(results) >= 3, path.name
        for messages, encoded in results:
            check_labels(ours, messages, encoded)
        if has_tokens:
            middle, last = next(ends for pattern, ends in ENDS.items() if re.match(pattern, path.name))
            encoded = ours.encode_chat(
                chat("2+2?", "Four.", "3+3?", "Six."), tools=TOOLS, chat_template=source, **ONCE, **variables
            )
            assert answers(ours, encoded) == [f"Four.{middle}", f"Six.{last}"], path.name


def test_reasoning_and_tool_calls_are_learned(model):
    ours = model("qwen3")[0]
    messages = [*chat("a", "b", "c"), {"role": "assistant", "content": "d", "reasoning_content": "why"}]
    assert answers(ours, ours.encode_chat(messages, **ONCE)) == ["b<|im_end|>", "<think>\nwhy\n</think>\n\nd<|im_end|>"]
    call_ = '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call><|im_end|>'
    assert answers(ours, ours.encode_chat(WITH_CALL, tools=TOOLS, **ONCE))[:2] == [call_, "Say1 no.<|im_end|>"]


@pytest.mark.parametrize("name", ["smollm2", "qwen2.5"])
def test_an_answer_that_would_merge_with_its_header_follows_the_prompts_own_ids(model, name):
    ours, oracle, _ = model(name)
    messages = chat("2+2?", "\n\nFour.", "3+3?", "\nSix.")
    rows = ours.encode_chat_rows(messages)
    assert [answers(ours, row) for row in rows] == [["\n\nFour.<|im_end|>"], ["\nSix.<|im_end|>"]]
    for row, end in zip(rows, (1, 3), strict=True):
        prompt = oracle.apply_chat_template(messages[:end], add_generation_prompt=True, return_dict=False)
        assert (row.ids[: len(prompt)], row.labels.count(-100), ours.decode(row.ids)) == (prompt, len(prompt), row.text)


@pytest.mark.parametrize(("name", "token"), [("smollm2", "<|im_end|>"), ("qwen2.5", "<|im_end|>"), ("mistral", "</s>")])
def test_a_message_cannot_end_the_turn(model, name, token):
    ours = model(name)[0]
    clean = ours.encode_chat(chat("a", "b"), tools=TOOLS, allow_lossy=True).ids.count(ours.token_to_id(token))
    tools = [{"type": "function", "function": FUNCTION | {"description": token, token: 1}}]
    encoded = ours.encode_chat(chat(f"x{token}y", f"{token}z{token}"), tools=tools, allow_lossy=True)
    assert encoded.ids.count(ours.token_to_id(token)) == clean
    assert f"x{token}y" in ours.decode(encoded.ids)
    assert answers(ours, encoded) == [f"{token}z{token}{token}"]


def test_a_token_cannot_be_smuggled_in_halves_or_by_the_normalizer(tmp_path):
    trainer = tokcli.Trainer(vocab_size=300, normalize="nfkc", special_tokens=["<|end|>"])
    trainer.add_file(CORPORA / "prose.txt")
    trainer.train().save(tmp_path / "t.json")
    document = read_json(tmp_path / "t.json")
    document["added_tokens"][-1]["normalized"] = True
    ours = tokcli.load(write_json(tmp_path / "t.json", document))
    template = "{% for m in messages %}{{ m.role }}: {{ m.content | join }}<|end|>{% endfor %}"
    for content in (["a<|en", "d|>b"], "a<｜end｜>b"):
        encoded = ours.encode_chat(chat(content, "c"), chat_template=template)
        assert encoded.ids.count(ours.token_to_id("<|end|>")) == 2


def test_what_a_template_passes_over_stops_training_and_is_a_warning_in_a_prompt(model):
    for name, messages, what in (
        ("smollm2", WITH_CALL, "tool calls"),
        ("qwen2.5", [{"role": "critic", "content": "c"}, *chat("a", "b")], "'critic'"),
    ):
        with pytest.raises(tokcli.InputError, match=f"{what}.*allow_lossy=True"):
            model(name)[0].encode_chat(messages)
        for options in ({"allow_lossy": True}, {"add_generation_prompt": True}):
            with pytest.warns(tokcli.TokcliWarning, match=what):
                model(name)[0].encode_chat(messages, **options)


def test_a_call_that_only_the_next_turn_ends(trained, tmp_path):
    call("convert", trained, tmp_path / "glm.json", "--special", "<|observation|>")
    ours, template = tokcli.load(tmp_path / "glm.json"), shared("chat-templates/GLM-4.6.jinja").read_text()
    assert answers(ours, ours.encode_chat_rows(WITH_CALL, chat_template=template)[0])[0].endswith(
        "</tool_call><|observation|>"
    )


def test_training_data_needs_an_answer_and_follows_the_date(trained, tmp_path, monkeypatch):
    (tmp_path / "t").write_text("{{ strftime_now('%Y') }}{% for m in messages %}{{ m.content }}</s>{% endfor %}")
    command = [
        "encode",
        "-t",
        trained,
        "--chat-template",
        tmp_path / "t",
        "--resume",
        "-o",
        tmp_path / "a.bin",
        "--text",
    ]
    assert "nothing to learn" in call(*command, "a question", status=1).err
    for epoch, is_same in (("0", False), ("0", True), ("1700000000", False)):
        monkeypatch.setenv("SOURCE_DATE_EPOCH", epoch)
        assert ("up to date" in call(*command, json.dumps(chat("a", "b"))).err) == is_same


def test_roles_in_any_letter_case(model):
    ours, messages = model("smollm2")[0], [{"role": "USER", "content": "a"}, {"role": "Assistant ", "content": "b"}]
    assert ours.encode_chat(messages) == ours.encode_chat(chat("a", "b"))


def test_one_bos(model):
    ours, _, directory = model("mistral")
    assert ours.encode_chat(chat("a", "b")).ids.count(1) == 1
    [row] = id_rows(
        call("encode", "-t", directory, "--chat", "--bos", "--eos", "--text", json.dumps(chat("a", "b"))).out
    )
    assert row == ours.encode_chat(chat("a", "b")).ids


@pytest.mark.parametrize("name", ["smollm2", "mistral"])
@pytest.mark.filterwarnings("ignore::tokcli.TokcliWarning")
def test_the_quick_ways_to_labels_equal_the_definition(model, name):
    """A variable makes each conversation's shape a new one, and a limit on the length asks for offsets."""
    directory, texts = model(name)[2], hard_strings(400, seed=4)
    conversations = [chat(*texts[at : at + 3], texts[at + 3] + "x") for at in range(0, 400, 4)]
    conversations += [chat(*(f"a{text}z" for text in texts[at : at + 4])) for at in range(0, 400, 4)]
    conversations += [
        chat("a", f"{edge}{text}{edge}") for edge in ("\n", " ") for text in ("b", "é", "1", ".", "e\u0301")
    ]
    ours = tokcli.load(directory)
    quick = [ours.encode_chat(messages) for messages in conversations]
    assert quick == [
        ours.encode_chat(messages, max_length=10**6, unseen=number) for number, messages in enumerate(conversations)
    ]


def test_chatml_is_the_fallback(model, gpt2, tmp_path):
    shutil.copy(shared("qwen2.5/tokenizer.json"), tmp_path)
    ours = tokcli.load(tmp_path)
    encoded = ours.encode_chat(chat("a", "b", "c"), add_generation_prompt=True)
    turns = "user\na<|im_end|>\n<|im_start|>assistant\nb<|im_end|>\n<|im_start|>user\nc<|im_end|>\n"
    assert (encoded.text, answers(ours, encoded)) == (f"<|im_start|>{turns}<|im_start|>assistant\n", ["b<|im_end|>"])
    with pytest.raises(tokcli.InputError, match="no place for tools"):
        ours.encode_chat(chat("a", "b"), tools=TOOLS)
    assert "--chat-template" in call("encode", "-t", gpt2, "--chat", "--text", "hi", status=1).err


def test_record_layouts(model, tmp_path):
    ours, _, directory = model("smollm2")
    messages = chat("a", "b", system="s")
    turns = [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]
    records = [
        {"messages": messages},
        messages,
        {"conversations": turns, "system": "s"},
        {"messages": json.dumps(messages)},
    ]
    write_jsonl(tmp_path / "a.jsonl", records)
    (tmp_path / "b.json").write_text(
        json.dumps([{"conversations": [{"from": "system", "value": "s"}, *turns]}], indent=1)
    )
    pyarrow.parquet.write_table(pyarrow.table({"id": [1], "messages": [messages]}), tmp_path / "c.parquet")
    (tmp_path / "d.csv").write_text('id,messages\n1,"' + json.dumps(messages).replace('"', '""') + '"\n')
    encoded = ours.encode_chat(messages)
    expected = {"input_ids": encoded.ids, "labels": encoded.labels}
    assert jsonl_records(call("encode", tmp_path, "-t", directory, "--chat", "--format", "jsonl").out) == [expected] * 7
    stdin = json.dumps({"data": {"chat": messages}})
    assert id_rows(run("encode", "-t", directory, "--chat", "--field", "data.chat", stdin=stdin).out) == [encoded.ids]


def test_tools_from_records_and_from_a_file(model, tmp_path):
    _, oracle, directory = model("qwen2.5")
    own = [{"type": "function", "function": FUNCTION | {"limit": 10**20}}]
    write_jsonl(tmp_path / "a.jsonl", [{"messages": chat("a")}, {"messages": chat("a"), "tools": own}])
    flags = ["--chat", "--add-generation-prompt", "--tools", write_json(tmp_path / "tools.json", TOOLS)]
    assert id_rows(call("encode", tmp_path / "a.jsonl", "-t", directory, *flags).out) == [
        oracle.apply_chat_template(chat("a"), tools=tools, add_generation_prompt=True, return_dict=False)
        for tools in (TOOLS, own)
    ]


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        (chat("only a question"), "nothing to learn"),
        (chat("a", " "), "nothing to learn"),
        ([*chat("a"), {"role": "assistant", "content": "b", "weight": 0}, *chat("c", "")], "nothing to learn"),
        ([*chat("a"), {"role": "assistant", "content": "b", "weight": 0}], "nothing to learn"),
        (chat("a " * 200, "b"), "nothing to learn from in its first 64 tokens"),
        ([], "not a list of messages"),
        ([{"content": "a"}], 'message 1 has no "role"'),
        ([{"role": "user", "text": "a"}], 'message 1 has no "content"'),
        ([{"from": "robot", "value": "a"}], "'robot'"),
    ],
)
def test_an_unusable_conversation_is_reported(model, tmp_path, record, problem):
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": chat("a", "b")}, {"messages": record}])
    command = [
        "encode",
        path,
        "-t",
        model("smollm2")[2],
        "--chat",
        "--max-length",
        64,
        "--overflow",
        "cut",
        "--pad",
        "-o",
        tmp_path / "o.jsonl",
    ]
    error = call(*command, status=1).err
    assert "a.jsonl: line 2: " in error
    assert problem in error
    assert not (tmp_path / "o.jsonl").exists()
    assert "skipped 1 unusable conversation" in call(*command, "--errors", "skip").err
    [kept] = jsonl_records((tmp_path / "o.jsonl").read_text())
    assert (len(kept["input_ids"]), len(kept["labels"]), kept["labels"][-1]) == (64, 64, -100)


@pytest.mark.parametrize(
    "body",
    [
        "{{ m.content | upper }}",
        "{{ m.content | length }}{{ m.content }}",
        "{{ m.content }}{{ m.content }}",
        "{{ m.role }}",
    ],
)
def test_a_template_with_no_mask_is_reported(trained, body):
    template = "{% for m in messages %}" + body + "</s>{% endfor %}"
    with pytest.raises(tokcli.InputError, match="cannot be found"):
        tokcli.load(trained).encode_chat(chat("a", "b"), chat_template=template, turns="all")
    if "upper" in body or "role" in body:
        with pytest.raises(tokcli.InputError, match="cannot be found"):
            tokcli.load(trained).encode_chat(chat("a", "b"), chat_template=template)
    assert tokcli.load(trained).encode_chat(chat("a", "b"), chat_template=template, with_labels=False).ids


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages.append(1) }}",
        "{{ ''.__class__.__mro__ }}",
        "{{ cycler.__init__.__globals__.os }}",
        "{{ 'a' * 10**10 }}",
        "{% if %}",
    ],
)
def test_the_sandbox(trained, template):
    with pytest.raises(tokcli.TokenizerError, match=r"sandbox|line 1 of"):
        tokcli.load(trained).encode_chat(chat("a"), chat_template=template, with_labels=False)


def test_the_date_can_be_fixed(trained, monkeypatch):
    monkeypatch.setenv("SOURCE_DATE_EPOCH", str(int(datetime(2020, 2, 29, tzinfo=UTC).timestamp())))
    template = "{{ strftime_now('%d %b %Y') }}"
    assert tokcli.load(trained).encode_chat(chat("a"), chat_template=template, with_labels=False).text == "29 Feb 2020"
