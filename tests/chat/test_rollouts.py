"""Rollouts only append, and what a model wrote is read back as the message that it is."""

import copy
import random
from collections import Counter

import pytest
from conversations import CALL, TOOLS, WITH_CALL, chat
from published import COLLECTIONS, every, named, with_markers
from support import hub_file, optional_module

import tokcli

pytestmark = pytest.mark.filterwarnings("ignore:the chat template")
VALUES = {
    "string": ["Brest", "São Paulo 猫", 'a "b" c', "l'île", "x\ny", "12", "null", "a, b: (c)", "C:\\dir", "<b>hi</b>"],
    "integer": [0, -12],
    "number": [2.5],
    "boolean": [True, False],
    "array": [[], ["a b", 2]],
    "object": [{}, {"a": {"b": [1, "c"]}}],
}
PROPERTIES = {f"{kind}_{number}": {"type": kind, "description": "Some"} for kind in VALUES for number in (1, 2)}
NAMES = ("get_weather", "fs.read-file", "allocate")
MANY_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "A tool",
            "parameters": {"type": "object", "properties": PROPERTIES, "required": []},
        },
    }
    for name in NAMES
]


def random_answer(rng, calls, thinks):
    def call(number):
        keys = sorted(rng.sample(sorted(PROPERTIES), rng.randint(0, 3)))
        arguments = {key: rng.choice(VALUES[PROPERTIES[key]["type"]]) for key in keys}
        return {
            "id": f"call{rng.randrange(9999):04}{number}",
            "type": "function",
            "function": {"name": rng.choice(NAMES), "arguments": arguments},
        }

    words = "" if calls else rng.choice(["Yes.", "Two\n\nlines, {a} [b].", "猫 <i>x</i>"])
    message = {"role": "assistant", "content": words} | ({"reasoning_content": "Let me\nsee."} if thinks else {})
    return message | ({"tool_calls": [call(number) for number in range(calls)]} if calls else {})


def essentials(message):
    return (
        message["content"],
        message.get("reasoning_content"),
        [one["function"] for one in message.get("tool_calls", ())],
    )


def written(one, messages, tools, **variables):
    """The ids that a model would sample for the last message, if the template has a place for all of it."""
    try:
        row = one.ours.encode_chat(messages, tools=tools, turns="last", **one.variables, **variables)
    except tokcli.InputError:
        return None
    ids = [label for label in row.labels if label != -100]
    return ids if messages[-1].get("reasoning_content", "") in one.ours.decode(ids) else None


@pytest.mark.parametrize("collection", COLLECTIONS)
def test_a_rendered_message_is_parsed_as_itself(collection, trained):
    rng, outcomes = random.Random(30), {}
    for one in every(collection, trained):
        for calls in (0, 0, 1, 1, 1, 2, 2, 3):
            message = random_answer(rng, calls, rng.random() < 0.4)
            if not (ids := written(one, [*chat("Go"), message], MANY_TOOLS)):
                continue
            try:
                parsed = one.ours.parse_response(ids, tools=MANY_TOOLS, **one.variables)
            except tokcli.TokenizerError as error:
                parsed = {"malformed": str(error)}
            assert "malformed" in parsed or essentials(parsed) == essentials(message), (one.name, one.ours.decode(ids))
            if calls:
                outcomes[one.name] = outcomes.get(one.name) or parsed.get("malformed")
    print(len(outcomes), {name: why for name, why in outcomes.items() if why})
    assert len(outcomes) >= 15 and Counter(outcomes.values())[None] >= 0.9 * len(outcomes)


@pytest.mark.parametrize("collection", COLLECTIONS)
def test_ids_only_grow_and_are_the_full_rendering_where_history_is_kept(collection, trained):
    rng, counts = random.Random(31), Counter()
    for one in every(collection, trained):
        tools = TOOLS if written(one, WITH_CALL, TOOLS) else None
        messages, is_kept = chat("Go", system="Be brief." * rng.randint(0, 1)), True
        if not one.render(messages, tools, True):
            messages = messages[-1:]
        if not (written(one, [*messages, WITH_CALL[3]], tools) and "Go" in (one.render(messages, tools, True) or "")):
            continue
        rollout = one.ours.rollout(messages, tools=tools, **one.variables)
        assert rollout.ids == one.ids(one.render(messages, tools, True)), one.name
        for turn, calls in enumerate([1, 0, 1, 1, 0]):
            id_ = f"call0000{turn}"
            answer = WITH_CALL[1] | {"tool_calls": [CALL | {"id": id_}]} if calls and tools else WITH_CALL[3]
            thinks = one.render(messages, tools, True) != one.render(
                messages, tools, True, enable_thinking=False, thinking=False
            )
            sampled = written(one, [*messages, answer], tools, enable_thinking=thinks, thinking=thinks)
            before, parsed = [*rollout.ids, *sampled], rollout.add_sampled(sampled)
            assert essentials(parsed) == essentials(answer), (one.name, parsed)
            id_ = parsed["tool_calls"][0]["id"] if "tool_calls" in parsed else None
            added = WITH_CALL[2] | {"tool_call_id": id_} if id_ else {"role": "user", "content": f"Ask{turn}"}
            bridge, messages = rollout.add_messages([added]), [*messages, parsed, added]
            assert rollout.ids == before + bridge and added["content"] in one.ours.decode(bridge), one.name
            assert rollout.mask[len(before) - len(sampled) :] == [1] * len(sampled) + [0] * len(bridge)
            assert sampled[-1] in rollout.stop_ids and rollout.messages == messages
            if full := one.render(messages, tools, True):
                assert full.endswith(one.ours.decode(bridge)), (one.name, one.ours.decode(bridge), full)
                if is_kept := is_kept and full.startswith(one.ours.decode(before)):
                    assert one.ours.decode(rollout.ids) == full, one.name
        counts["kept" if is_kept else "rewritten"] += 1
    print(dict(counts))
    assert counts["kept"] >= 8 and counts["rewritten"] >= 8


def test_sampled_ids_are_never_changed(model):
    ours = model("qwen2.5")[0]
    end, letters = ours.token_to_id("<|im_end|>"), [id_ for letter in "Hello" for id_ in ours.encode(letter)]
    broken = ours.encode('<tool_call>\n{"name": "weather", "arguments": {"city": }\n</tool_call>')
    for sampled, content, is_malformed, closing in (
        ([*letters, end], "Hello", False, ""),
        (letters, "Hello", False, "<|im_end|>"),
        ([*broken, end], ours.decode(broken), True, ""),
        ([*letters, 10**6, end], "Hello\ufffd", True, ""),
    ):
        rollout = ours.rollout(chat("Hi"), tools=TOOLS)
        start, message = list(rollout.ids), rollout.add_sampled(sampled)
        assert (message["content"], "malformed" in message, "tool_calls" in message) == (content, is_malformed, False)
        rollout.add_messages(chat("<|im_end|>"))
        bridge = rollout.ids[len(start) + len(sampled) :]
        assert rollout.ids[: len(start) + len(sampled)] == start + sampled and sum(rollout.mask) == len(sampled)
        assert ours.decode(bridge) == f"{closing}\n<|im_start|>user\n<|im_end|><|im_end|>\n<|im_start|>assistant\n"
        assert bridge.count(end) == 1 + bool(closing)


def test_an_answer_may_come_in_parts_and_turns_alternate(model):
    ours = model("qwen2.5")[0]
    rollout, ids = ours.rollout(chat("Hi")), ours.encode("Good day.<|im_end|>")
    with pytest.raises(tokcli.UsageError, match="call add_sampled first"):
        rollout.add_messages(chat("More"))
    rollout.add_sampled(ids[:1])
    assert rollout.add_sampled(ids[1:]) == rollout.messages[1] == {"role": "assistant", "content": "Good day."}
    with pytest.raises(tokcli.UsageError, match="call add_messages first"):
        rollout.add_sampled(ids)


def test_a_turn_renders_the_same_amount_after_any_history(model, monkeypatch):
    ours, oracle, _ = model("qwen2.5")
    source, rendered = "{% for m in messages %}{% set _ = strftime_now('') %}{% endfor %}" + oracle.chat_template, []
    now = type("Time", (), {"strftime": staticmethod(rendered.append)})
    monkeypatch.setattr("tokcli.rows.chat.renderer.current_time", lambda: now)
    rollout, counts = ours.rollout(chat("Hi"), tools=TOOLS, chat_template=source), []
    sampled = [
        label for label in ours.encode_chat(WITH_CALL[:2], tools=TOOLS, chat_template=source).labels if label >= 0
    ]
    for _ in range(30):
        rendered.clear()
        rollout.add_sampled(sampled)
        rollout.add_messages([WITH_CALL[2]])
        counts.append(len(rendered))
    assert counts[2] > 0 and set(counts[2:]) == {counts[2]}


def test_a_marker_that_is_spelled_fakes_no_call(model):
    ours, text = model("qwen2.5")[0], '<tool_call>\n{"name": "weather", "arguments": {"city": "Bern"}}\n</tool_call>'
    assert ours.parse_response(ours.encode(text))["tool_calls"][0]["function"]["arguments"] == {"city": "Bern"}
    spelled = [id_ for character in text for id_ in ours.encode(character)]
    assert ours.parse_response(spelled, tools=TOOLS) == {"role": "assistant", "content": text}


@pytest.mark.parametrize("collection", COLLECTIONS)
@pytest.mark.quick_cases(0)
def test_a_call_that_is_cut_off_is_never_another_call(collection, trained):
    rng, cuts = random.Random(32), 0
    for one in every(collection, trained):
        message = random_answer(rng, 1, False)
        ids = written(one, [*chat("Go"), message], MANY_TOOLS) or []
        for size in rng.sample(range(1, len(ids)), min(len(ids) - 1, 8)) if ids else ():
            try:
                parsed = one.ours.parse_response(ids[:size], tools=MANY_TOOLS, **one.variables)
            except tokcli.TokenizerError:
                continue
            assert essentials(parsed)[2] in ([], essentials(message)[2]), (one.name, one.ours.decode(ids[:size]))
            cuts += 1
    assert cuts > 100


def test_types_come_from_the_schema_where_values_stand_alike(trained):
    coder = named("Qwen3-Coder", trained).ours
    text = "<tool_call>\n<function=allocate>\n<parameter={}>\n7\n</parameter>\n</function>\n</tool_call>".format
    for key, value in (("string_1", "7"), ("integer_1", 7)):
        assert essentials(coder.parse_response(coder.encode(text(key)), tools=MANY_TOOLS))[2][0]["arguments"] == {
            key: value
        }
    assert "type is not known" in coder.parse_response(coder.encode(text("other")), tools=MANY_TOOLS)["malformed"]
    with pytest.raises(tokcli.UsageError, match="give tools"):
        coder.parse_response(coder.encode(text("string_1")))


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"$ref": "#/$defs/Code"}, "7"),
        ({"allOf": [{"type": "STRING"}]}, "7"),
        ({"const": 7}, 7),
        ({"type": None}, None),
    ],
)
def test_a_schema_is_followed_to_its_type(schema, value, trained):
    coder, parameters = (
        named("Qwen3-Coder", trained).ours,
        {"properties": {"a": schema}, "$defs": {"Code": {"enum": ["7"]}}},
    )
    ids = coder.encode("<tool_call>\n<function=f>\n<parameter=a>\n7\n</parameter>\n</function>\n</tool_call>")
    parsed = coder.parse_response(ids, tools=[{"name": "f", "description": "", "parameters": parameters}])
    assert essentials(parsed)[2] == [{"name": "f", "arguments": {"a": value}}] * (value is not None)


_ARGUMENTS = '{"city": "Bern"}'


@pytest.mark.parametrize(
    ("name", "text", "is_call"),
    [
        (
            "Llama-3.1-8B-Instruct",
            f'<|python_tag|>{{"name": "weather", "parameters": {_ARGUMENTS}}}<|eot_id|><|eos|>',
            True,
        ),
        (
            "gpt-oss",
            f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{_ARGUMENTS}<|call|>",
            True,
        ),
        ("Qwen2.5", '<tool_call>{\n "name":"weather","arguments":{"city":"Bern"}\n}</tool_call>', True),
        ("Llama-3.1-8B-Instruct", '<|python_tag|>search.call(query="Bern")', False),
        ("Qwen2.5", '<tool_call>\n{"name": "weather", "arguments": {"city": "C:\\new\\dir"}}\n</tool_call>', False),
        (
            "Coder",
            "<tool_call>\n<function=weather>\n<parameter=city>\nX\n<parameter=a>\n3\n</parameter>\n</function>\n</tool_call>",
            False,
        ),
    ],
)
def test_what_models_write_beside_the_templates_form_is_a_call_or_is_marked(name, text, is_call, trained):
    ours = named(name, trained).ours
    parsed = ours.parse_response(ours.encode(text), tools=TOOLS)
    assert (essentials(parsed)[2], "malformed" in parsed) == (
        [{"name": "weather", "arguments": {"city": "Bern"}}] * is_call,
        not is_call,
    )


def test_json_is_only_words_for_a_model_with_no_tools(trained):
    ours, text = named("Llama-3.1-8B-Instruct", trained).ours, '{"name": "resnet", "parameters": {"layers": 50}}'
    assert ours.parse_response(ours.encode(text)) == {"role": "assistant", "content": text}


@pytest.mark.parametrize(
    ("name", "old", "new", "expected"),
    [
        ("Kimi", "", "", "Return of functions.weather:0"),
        ("Small-3.2", "call12345", "abc", "[TOOL_RESULTS]abc["),
        ("r7b", "", "", '"tool_call_id": "0"'),
    ],
)
def test_a_result_is_tied_to_the_call_that_the_model_wrote(name, old, new, expected, trained):
    one = named(name, trained)
    rollout = one.ours.rollout(WITH_CALL[:1], tools=TOOLS)
    rollout.add_sampled(one.ids(one.ours.decode(written(one, WITH_CALL[:2], TOOLS)).replace(old, new)))
    assert expected in one.ours.decode(rollout.add_messages([{"role": "tool", "content": "Dry"}]))


@pytest.mark.parametrize(
    ("name", "problem"), [("Phi-3.5", "leaves out a message with the role 'tool'"), ("gpt-oss", '"name"')]
)
def test_a_result_that_cannot_be_printed_is_an_error(name, problem, trained):
    rollout = named(name, trained).ours.rollout(WITH_CALL[:1])
    rollout.add_sampled([100, rollout.stop_ids[0]])
    before = list(rollout.ids)
    with pytest.raises(tokcli.TokcliError, match=problem):
        rollout.add_messages([{"role": "tool", "content": "Dry"}])
    assert rollout.ids == before


def test_a_format_beyond_the_parser_is_named(trained, tmp_path):
    source = (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}{% for c in m.tool_calls or [] %}"
        "{{ c.function.name }} {{ c.function.arguments.values() | join(' ') }}{% endfor %}<|eos|>{% endfor %}"
        "{{ 'assistant:' if add_generation_prompt }}"
    )
    with pytest.raises(tokcli.TokenizerError, match="it prints none"):
        named("SmolLM3", trained).ours.parse_response([100], tools=TOOLS)
    ours = with_markers(trained, tmp_path, source).ours
    with pytest.raises(tokcli.TokenizerError, match="calls cannot be parsed"):
        ours.parse_response(ours.encode("weather Bern"), tools=TOOLS)
    assert (
        "cannot be parsed" in ours.rollout(chat("a"), tools=TOOLS).add_sampled(ours.encode("weather Bern"))["malformed"]
    )


def test_reasoning_that_is_never_closed_is_marked(trained):
    ours = named("R1-Distill-Qwen", trained).ours
    assert essentials(ours.parse_response(ours.encode("Hm.\n</think>\n\nYes."))) == ("Yes.", "Hm.", [])
    assert ours.parse_response(ours.encode("Hm, so")) == {
        "role": "assistant",
        "content": "Hm, so",
        "malformed": "the reasoning is never closed",
    }


@pytest.mark.slow
def test_a_real_model_generates_through_a_rollout():
    torch, transformers = optional_module("torch"), optional_module("transformers")
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    hub_file(name, "model.safetensors")
    language_model, oracle = (
        transformers.AutoModelForCausalLM.from_pretrained(name),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    rollout, said = tokcli.load(name).rollout(chat("What is the capital of France?")), []
    for country in ("Italy", "Japan", None):
        prompt = torch.tensor([rollout.ids])
        ids = language_model.generate(prompt, max_new_tokens=12, do_sample=False, eos_token_id=rollout.stop_ids)[0]
        said.append(rollout.add_sampled(ids[len(rollout.ids) :])["content"])
        if country:
            rollout.add_messages(chat(f"What is the capital of {country}?"))
            assert rollout.ids == oracle.apply_chat_template(
                rollout.messages, add_generation_prompt=True, return_dict=False
            )
    assert [city in text for city, text in zip(("Paris", "Rome", "Tokyo"), said, strict=True)] == [True] * 3, said


def test_padding_after_the_stop_token_is_not_learned(trained):
    ours = named("Qwen2.5", trained).ours
    exact, padded = (ours.rollout(chat("Hi")) for _ in range(2))
    answer = [*ours.encode("Hello"), exact.stop_ids[0]]
    exact.add_sampled(answer)
    padded.add_sampled([*answer, *[exact.stop_ids[-1]] * 3])
    assert padded.add_messages(chat("More")) == exact.add_messages(chat("More"))
    assert (padded.ids, padded.mask, sum(padded.mask)) == (exact.ids, exact.mask, len(answer))


@pytest.mark.parametrize("fork", [copy.copy, copy.deepcopy])
def test_a_copy_goes_on_by_itself(fork, trained):
    ours = named("Qwen2.5", trained).ours
    first, alone = (ours.rollout(chat("Hi")) for _ in range(2))
    for rollout in (first, alone):
        rollout.add_sampled(ours.encode("Well"))
    second = fork(first)
    for rollout, words in ((first, ", yes."), (second, ", no."), (alone, ", no.")):
        rollout.add_sampled([*ours.encode(words), rollout.stop_ids[0]])
        rollout.add_messages(chat("Why?"))
    assert (second.ids, second.mask, second.messages) == (alone.ids, alone.mask, alone.messages)
    assert first.messages[1]["content"] == "Well, yes."


def test_a_path_is_not_taken_for_a_template(trained):
    with pytest.raises(tokcli.UsageError, match="give the text of a template"):
        tokcli.load(trained).rollout(chat("Hi"), chat_template="templates/qwen.jinja")
