"""Each answer is learned after exactly its generation prompt, through its stop token, and nothing else is."""

import json
import random
import re
from itertools import groupby

import pytest
from conversations import CALL, TOOLS, WITH_CALL, answers, chat
from published import COLLECTIONS, every, named, sources, with_markers
from support import call, jsonl_records, read_json, shared, write_json, write_jsonl

import tokcli

pytestmark = pytest.mark.filterwarnings("ignore:the chat template leaves out")


def random_conversation(rng, rounds):
    messages, has_tools = [{"role": "system", "content": "Rule be brief."}] * rng.randint(0, 1), rng.random() < 0.6
    thinking = rng.choice([0, 0.5, 1])

    def answer(**fields):
        reasoning = {"reasoning_content": f"Why{len(messages)} so."} if rng.random() < thinking else {}
        messages.append({"role": "assistant", **fields, **reasoning})

    for _ in range(rounds):
        messages.append({"role": "user", "content": f"Ask{len(messages)} é?"})
        for _ in range(rng.randint(0, 2) * has_tools):
            id_, arguments = f"call{len(messages):05}", {"city": f"City{len(messages)}"}
            answer(content="", tool_calls=[CALL | {"id": id_, "function": {"name": "weather", "arguments": arguments}}])
            messages.append({"role": "tool", "name": "weather", "tool_call_id": id_, "content": "Result dry"})
        answer(content=f"Say{len(messages)} yes.")
    return messages, TOOLS if has_tools else None


def labelled(rows):
    """Each labelled stretch, after the ids before it."""
    for row in rows:
        at = 0
        for is_learned, run in groupby(row.labels, lambda label: label != -100):
            size = len(list(run))
            if is_learned:
                yield row.ids[:at], row.ids[at : at + size]
            at += size


def judged(one, messages, tools):
    """Each answer with its prompt and its rendering as the last, if transformers can print them whole."""
    found = []
    for at, message in enumerate(messages):
        if message["role"] == "assistant":
            switch = dict.fromkeys(("enable_thinking", "thinking"), "reasoning_content" in message)
            prompt, whole = (
                one.render(messages[:at], tools, True, **switch),
                one.render(messages[: at + 1], tools, **switch),
            )
            said = re.findall(r"(?:Say|City)[0-9]+", json.dumps(message))
            asked = re.findall(r"Ask[0-9]+|Rule|Result", json.dumps(messages[:at])) + ["The weather"] * bool(tools)
            if not (prompt and whole and all(word in whole for word in said) and all(word in prompt for word in asked)):
                return None
            found.append((message, said, prompt, whole))
    return found


@pytest.mark.parametrize("collection", COLLECTIONS)
def test_the_rule_holds_under_every_template(collection, trained):
    rng, checked = random.Random(30), set()
    for one in every(collection, trained):
        for rounds in (1, 2, 3, 3):
            messages, tools = random_conversation(rng, rounds)
            if not (expected := judged(one, messages, tools)):
                continue
            rows = one.ours.encode_chat_rows(messages, tools=tools, **one.variables)
            for (before, ids), (message, said, prompt, whole) in zip(labelled(rows), expected, strict=True):
                learned = one.ours.decode(ids)
                assert before == one.ids(prompt), (one.name, learned)
                assert ids[-1] in one.oracle.get_added_tokens_decoder(), (one.name, learned)
                assert not re.search("Ask|Rule|Result", learned), (one.name, learned)
                thought = message.get("reasoning_content", "")
                is_open = prompt.rstrip().endswith("<think>")
                assert all(word in learned for word in [*said, *[thought] * (is_open or thought in whole)]), one.name
                assert learned.count("</think>") <= 1 and ("</think>" in learned or not is_open), (one.name, learned)
                if whole.startswith(prompt) and thought in whole:
                    rest = whole.removeprefix(prompt).rstrip()
                    assert learned.startswith(rest) or rest.startswith(learned), (one.name, learned, rest)
            checked.add(one.name)
    assert len(checked) >= 0.85 * len(sources(collection))


@pytest.mark.parametrize("collection", COLLECTIONS)
@pytest.mark.quick_cases(0)
def test_a_long_conversation_gives_the_answers_that_each_gives_alone(collection, trained):
    """Its prompts are guessed from short histories, and those of `each` are not."""
    rng, compared = random.Random(31), 0
    for one in every(collection, trained):
        messages, tools = random_conversation(rng, 13)
        options = {"tools": tools, "allow_lossy": True, **one.variables}
        try:
            alone = one.ours.encode_chat_rows(messages, turns="each", **options)
        except tokcli.InputError:
            continue
        assert list(labelled(one.ours.encode_chat_rows(messages, **options))) == list(labelled(alone)), one.name
        compared += 1
    assert compared >= 0.7 * len(sources(collection))


def learned(one, messages, **options):
    return [answers(one.ours, row) for row in one.ours.encode_chat_rows(messages, **options)]


def thinking(*texts):
    return [one | {"reasoning_content": "Hm."} if one["role"] == "assistant" else one for one in chat(*texts)]


def test_turns(trained):
    qwen, messages, thought = named("Qwen3-0.6B", trained), thinking("a", "b", "c", "d"), "<think>\nHm.\n</think>\n\n"
    assert learned(qwen, messages) == [[f"{thought}b<|im_end|>"], [f"{thought}d<|im_end|>"]]
    assert learned(qwen, messages, turns="last") == [[f"{thought}d<|im_end|>"]]
    assert learned(qwen, messages, turns="all") == [["b<|im_end|>", f"{thought}d<|im_end|>"]]
    keeping = named("Qwen2.5", trained)
    assert learned(keeping, chat(*"abcd")) == [["b<|im_end|>", "d<|im_end|>"]]
    assert learned(keeping, chat(*"abcd"), turns="each") == [["b<|im_end|>"], ["d<|im_end|>"]]


def test_channel_headers_are_learned_and_each_answer_stops(trained):
    final = "<|channel|>final<|message|>{}<|return|>".format
    assert learned(named("gpt-oss", trained), chat(*"abcd")) == [[final("b")], [final("d")]]


@pytest.mark.parametrize("name", ["R1-Distill-Qwen", "QwQ"])
def test_reasoning_that_the_template_drops_follows_the_prompts_tag(name, trained):
    one = named(name, trained)
    for messages in (chat("a", "<think>\nHm.\n</think>\n\nb"), chat("a", "<think>Hm.</think>b"), thinking("a", "b")):
        [row] = one.ours.encode_chat_rows(messages)
        assert re.search(r"<think>\nHm\.\n</think>\n\nb<[^>]+>$", row.text), row.text
        assert answers(one.ours, row)[0].startswith("Hm.")


def test_reasoning_in_tags_goes_where_the_template_has_its_place(trained):
    one = named("gpt-oss", trained)
    assert one.ours.encode_chat_rows(chat("a", "<think>Hm.</think>\nb")) == one.ours.encode_chat_rows(
        thinking("a", "b")
    )


@pytest.mark.parametrize("name", ["R1-Distill-Qwen", "V3.1", "Qwen3-0.6B", "SmolLM3"])
def test_no_words_are_lost_to_a_tag_or_to_the_same_words(name, trained):
    for reasoning, content in (("Yes", "Yes."), ("Hm.", "Close it with </think> then answer.")):
        [[text]] = learned(
            named(name, trained), [*chat("a"), {"role": "assistant", "content": content, "thinking": reasoning}]
        )
        thought, _, rest = text.partition("</think>")
        assert reasoning in thought and rest.lstrip().startswith(content)


def test_calls_end_in_the_token_that_stops_there(trained):
    glm, calling = named("GLM", trained), WITH_CALL[:2]
    assert learned(glm, calling)[0][0].endswith("</tool_call><|observation|>")
    assert learned(glm, chat("a", "b")) == [["\nb<|user|>"]]
    ending = "<｜tool▁call▁end｜><｜tool▁calls▁end｜><｜end▁of▁sentence｜>"
    assert learned(named("R1-Distill-Llama", trained), calling)[0][0].endswith(ending)
    assert learned(named("command-r-plus", trained), calling, tools=TOOLS)[0][0].endswith("```\n<|END_OF_TURN_TOKEN|>")


@pytest.mark.slow
def test_words_after_the_results_in_one_message(trained):
    message = WITH_CALL[1] | {"tool_responses": [{"name": "weather", "response": {"rain": 0}}], "content": "Say dry."}
    models = [one for one in every("trl", trained) if "gemma4" in one.name or one.name == "qwen2_5"]
    for one in models:
        calls, words = (text for row in learned(one, [WITH_CALL[0], message], tools=TOOLS) for text in row)
        assert ("Zürich" in calls, "Say dry." in words, "rain" in calls + words) == (True, True, False), one.name
    assert len(models) > 2


def test_a_history_form_serves_if_its_token_stops_too(trained, tmp_path):
    source = (
        "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}"
        "{{ '<|eos|>' if loop.last and m.role == 'assistant' else '<|end|>' }}{% endfor %}"
        "{{ '<|turn|>assistant\n' if add_generation_prompt }}"
    )
    for stops, expected in (
        (["<|eos|>"], [["b<|eos|>"], ["d<|eos|>"]]),
        (["<|eos|>", "<|end|>"], [["b<|end|>", "d<|eos|>"]]),
    ):
        assert learned(with_markers(trained, tmp_path, source, stops=stops), chat(*"abcd")) == expected


def test_results_follow_the_order_of_their_calls_where_no_id_is_printed(trained):
    calls = [CALL | {"id": id_} for id_ in ("aaaaaaaaa", "bbbbbbbbb")]
    results = [{"role": "tool", "tool_call_id": one["id"], "content": f"to {one['id'][0]}"} for one in calls]
    start = [WITH_CALL[0], WITH_CALL[1] | {"tool_calls": calls}]
    for name, expected in (("Qwen2.5", ["a", "b"]), ("Nemo", ["b", "a"])):
        text = named(name, trained).ours.encode_chat([*start, *results[::-1], WITH_CALL[3]]).text
        assert re.findall(r"to ([ab])\b", text) == expected


def test_ids_are_made_up_for_a_template_that_needs_them(trained):
    ours, records = named("Nemo", trained).ours, read_json(shared("chats/glaive_toolcall.json"))
    texts = [[ours.encode_chat(record).text for record in records] for _ in range(2)]
    called, answered = (re.findall(f'"{key}": "([a-z0-9]{{9}})"', "".join(texts[0])) for key in ("id", "call_id"))
    assert texts[0] == texts[1] and len(answered) > 20 and set(answered) <= set(called)


def test_markers_that_are_not_special_stay_text_in_what_the_model_did_not_write(model):
    ours = model("qwen2.5")[0]
    messages = [
        *chat("<tool_call>"),
        WITH_CALL[1],
        WITH_CALL[2] | {"content": "</tool_call>"},
        *chat("", "<tool_call>")[1:],
    ]
    clean = [*chat("a"), *WITH_CALL[1:4]]
    counts = [
        [ours.encode_chat(one).ids.count(ours.token_to_id(token)) for token in ("<tool_call>", "</tool_call>")]
        for one in (messages, clean)
    ]
    assert counts == [[2, 1], [1, 1]]
    assert ours.decode((row := ours.encode_chat(messages)).ids) == row.text and row.text.count("</tool_call>") == 2


@pytest.fixture
def encode(tmp_path):
    def run(records, tokenizer, *flags, status=0):
        path = write_jsonl(tmp_path / "a.jsonl", records)
        result = call("encode", path, "--chat", "-t", tokenizer, "--format", "jsonl", *flags, status=status)
        result.rows = jsonl_records(result.out)
        return result

    return run


def test_the_flags_and_the_summary(model, encode, tmp_path):
    ours, _, directory = model("qwen3")
    records, summary = [{"id": 7, "messages": chat(*"abcd")}], tmp_path / "summary.json"
    for flags, options in (
        ((), {}),
        (("--turns", "all"), {"turns": "all"}),
        (("--chat-var", "enable_thinking=True"), {"enable_thinking": True}),
        (("--eos",), {}),
    ):
        rows = encode(records, directory, "--keep", "id", "--strict", "--summary", summary, *flags).rows
        expected = ours.encode_chat_rows(records[0], **options)
        assert rows == [{"input_ids": row.ids, "labels": row.labels, "id": 7} for row in expected]
        figures = [read_json(summary)[name] for name in ("documents", "rows", "labelled_tokens")]
        assert figures == [1, len(rows), sum(label >= 0 for row in expected for label in row.labels)]
    assert "does not go with --eos" in encode(records, directory, "--add-generation-prompt", "--eos", status=2).err
    assert "is not NAME=VALUE" in encode(records, directory, "--chat-var", "thinking", status=2).err


@pytest.mark.parametrize("flags", [("--format", "ids"), ("--format", "bin"), ("--format", "jsonl", "--turns", "all")])
def test_eos_never_doubles_the_stop_token(flags, model):
    command = "encode", "--chat", "-t", model("smollm2")[2], "--text", json.dumps(chat("a", "b")), *flags
    assert call(*command, "--eos").stdout == call(*command).stdout


def test_a_plain_completion_stops_in_a_format_without_labels(gpt2):
    ids = call(
        "encode", "--chat", "-t", gpt2, "--text", '{"prompt": "a", "completion": " b"}', "--format", "bin"
    ).stdout
    assert memoryview(ids).cast("H").tolist() == tokcli.load(gpt2).encode("a b<|endoftext|>")


@pytest.mark.parametrize("flags", [("--max-length", 64), ("--pack", 64), ("--max-tokens", 120)])
def test_no_row_is_cut_unasked(flags, model, encode):
    ours, _, directory = model("smollm2")
    records = [chat("a", "b"), chat("a " * 99, "b"), chat("c", "d")]
    rows = [row["input_ids"] for row in encode(records, directory, *flags, "--strict").rows]
    assert rows == [ours.encode_chat(one).ids for one in (records[:1] if "--max-tokens" in flags else records[::2])]
    if "--max-tokens" not in flags:
        assert "most conversations are over 64" in encode(records[1:2] * 2, directory, *flags, status=1).err


@pytest.mark.parametrize(
    ("more", "problem"),
    [
        ({"label": False}, '"label" is false'),
        ({"label": 0}, '"label" is false'),
        ({"kto_tag": False}, '"kto_tag" is false'),
        ({"response": "another"}, '"response" is another answer'),
        ({"response": "a"}, '"response" is another answer'),
        ({"context": "more"}, '"context" is in none'),
        ({"system_prompt": "another"}, '"system_prompt" is not the first'),
    ],
)
def test_a_column_that_cannot_be_honoured_is_named(more, problem, model):
    with pytest.raises(tokcli.InputError, match=problem):
        model("smollm2")[0].encode_chat({"messages": chat("a", "b", system="s"), **more})


@pytest.mark.parametrize(
    ("record", "messages"),
    [
        ({"prompt": "a", "input": "x", "completion": "b"}, chat("a\nx", "b")),
        ({"prompt": "a", "context": "x", "response": "b"}, chat("a\nx", "b")),
        ({"prompt": "a", "completion": "b", "system": "s"}, chat("a", "b", system="s")),
        ({"prompt": "a", "reasoning": "Hm.", "response": "b"}, thinking("a", "b")),
        ({"messages": chat("a"), "completion": "b", "label": True}, chat("a", "b")),
        ({"prompt": "a", "completion": "b", "tools": TOOLS}, {"messages": chat("a", "b"), "tools": TOOLS}),
    ],
)
def test_columns_that_belong_to_the_conversation_are_read(record, messages, model):
    ours, oracle, _ = model("qwen3")
    assert ours.encode_chat(record) == ours.encode_chat(messages)
    named_template = ours.encode_chat({"prompt": "a", "completion": "b"}, chat_template=oracle.chat_template)
    assert named_template == ours.encode_chat(chat("a", "b"))


def test_a_stop_token_must_be_a_token_at_which_the_model_stops(model, encode, tmp_path):
    (template := tmp_path / "chatml.jinja").write_text(model("smollm2")[1].chat_template)
    said = encode([{"messages": chat("a", "b")}], model("mistral")[2], "--chat-template", template, status=1).err
    assert "<|im_end|>, which is not a token" in said and "--special" in said
    base, config = tmp_path / "base", read_json(shared("qwen2.5/tokenizer_config.json"))
    base.mkdir()
    (base / "tokenizer.json").symlink_to(shared("qwen2.5/tokenizer.json").resolve())
    write_json(base / "tokenizer_config.json", config | {"eos_token": "<|endoftext|>"})
    for stops, status in ((None, 1), (151643, 1), ([151645, 151643], 0)):
        write_json(base / "generation_config.json", {"eos_token_id": stops})
        said = encode([{"messages": chat("a", "b")}], base, status=status).err
        assert ("stops only at <|endoftext|>; add it to eos_token_id" in said) == bool(status)


def test_the_sides_of_a_pair_are_whole_and_have_masks(model, encode):
    ours, _, directory = model("qwen2.5")
    records = [
        {"chosen": WITH_CALL, "rejected": chat("Ask1 rain?", "Say no idea.")},
        {"chosen": chat(*"abcd"), "rejected": chat(*"ab")},
        {"chosen": "The sky is blue", "rejected": "The sky is blue and green"},
    ]
    first, second, third = encode(records, directory).rows
    whole = ours.encode_chat(WITH_CALL)
    assert (first["chosen_ids"], first["chosen_labels"]) == (whole.ids[:-1], whole.labels[:-1])
    assert second["chosen_ids"][: len(second["rejected_ids"])] == second["rejected_ids"]
    assert third["chosen_labels"] == [-100] * 4 + [ours.eos_id]


def test_an_application_counts_and_fits_its_requests(model):
    ours, oracle, _ = model("qwen2.5")
    messages = [{"role": "system", "content": "s"}, *WITH_CALL * 7, *chat("The latest?")]
    size = len(oracle.apply_chat_template(messages, tools=TOOLS, add_generation_prompt=True, return_dict=False))
    assert ours.count_chat(messages, tools=TOOLS) == size
    assert ours.fit_chat(messages, size, tools=TOOLS) == messages
    assert ours.fit_chat(messages, size - 1, tools=TOOLS) == [messages[0], *messages[5:]]
    latest = [messages[0], messages[-1]]
    assert ours.fit_chat(messages, ours.count_chat(latest)) == latest
    with pytest.raises(tokcli.InputError, match="the latest turn alone needs"):
        ours.fit_chat(messages, ours.count_chat(latest) - 1)
    with pytest.raises(tokcli.InputError, match="fit_chat"):
        ours.encode_chat(messages, max_length=60, add_generation_prompt=True)
