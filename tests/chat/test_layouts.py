"""Alpaca, prompts with completions and preference pairs, and the options of a chat."""

import csv
import json
import shutil

import pyarrow.parquet
import pytest
from conversations import answers, chat
from support import call, jsonl_records, read_json, shared, write_jsonl

import tokcli
from tokcli.core.limits import LIMITS

QUESTION, GOOD, BAD = chat("Hi", "Hello", "2+2?"), chat("", "Four.")[1:], chat("", "Five, I think.")[1:]


@pytest.fixture
def encode(model, tmp_path):
    def run(records, *flags, name="smollm2", status=0):
        path = write_jsonl(tmp_path / "a.jsonl", records) if isinstance(records, list) else records
        result = call("encode", path, "--chat", "-t", model(name)[2], "--format", "jsonl", "-q", *flags, status=status)
        result.rows = jsonl_records(result.out)
        return result

    return run


def row_of(encoded):
    return {"input_ids": encoded.ids, "labels": encoded.labels}


def test_alpaca_in_every_container(model, encode, tmp_path):
    records = read_json(shared("chats/alpaca.json"))
    asked = ["\n".join(filter(None, (one["instruction"], one["input"]))) for one in records]
    expected = [
        row_of(model("smollm2")[0].encode_chat(chat(ask, one["output"])))
        for ask, one in zip(asked, records, strict=True)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    with open(tmp_path / "a.csv", "w", newline="", encoding="utf-8") as stream:
        writer = csv.DictWriter(stream, list(records[0]))
        writer.writeheader()
        writer.writerows(records)
    for path in (shared("chats/alpaca.json"), tmp_path / "a.parquet", tmp_path / "a.csv"):
        assert encode(path).rows == expected, path


def test_dollys_names_and_a_prompt_with_a_response(model, encode):
    records = [{"instruction": "a", "Context": "b", "response": "c"}, {"prompt": "a\nb", "response": "c"}]
    assert encode(records).rows == [row_of(model("smollm2")[0].encode_chat(chat("a\nb", "c")))] * 2


def test_real_tool_calls_are_learned_as_json(model, encode):
    result = encode(shared("chats/glaive_toolcall.json"), name="qwen2.5")
    texts = [model("qwen2.5")[0].decode(label for label in row["labels"] if label >= 0) for row in result.rows]
    calls = [json.loads(part.partition("</tool_call>")[0]) for text in texts for part in text.split("<tool_call>")[1:]]
    assert (result.err, bool(calls)) == ("", True)
    assert all(isinstance(one["arguments"], dict) for one in calls)


def test_plain_strings_take_no_template(model, encode, gpt2):
    ours, oracle, _ = model("mistral")
    record = {"prompt": "The sky is", "completion": " blue."}
    [row] = (result := encode([record], name="mistral")).rows
    assert (row["input_ids"], result.err) == ([*oracle("The sky is blue.")["input_ids"], ours.eos_id], "")
    assert row["labels"] == [-100] * 4 + row["input_ids"][4:]
    assert "no stop token ends 1 plain completion" in encode([record], "--no-add-special", name="mistral").err
    base = tokcli.load(gpt2)
    assert answers(base, base.encode_chat(record, eos=True)) == [" blue.<|endoftext|>"]
    assert "one to avoid" in encode([record | {"label": False}], status=1).err


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": QUESTION, "chosen": GOOD, "rejected": BAD},
        {"chosen": QUESTION + GOOD, "rejected": QUESTION + BAD},
        {"prompt": "Hi", "chosen": QUESTION + GOOD, "rejected": QUESTION + BAD},
        {"prompt": QUESTION, "chosen": QUESTION + GOOD, "rejected": QUESTION + BAD},
        {"instruction": "2+2?", "history": [["Hi", "Hello"]], "chosen": "Four.", "rejected": "Five, I think."},
        {"messages": QUESTION, "chosen": {"from": "gpt", "value": "Four."}, "rejected": BAD[0]},
    ],
)
def test_preference_pairs(model, encode, record):
    ours = model("smollm2")[0]
    prompt = ours.encode_chat(QUESTION, add_generation_prompt=True)
    texts = {"prompt": prompt.text, "chosen": "Four.<|im_end|>", "rejected": "Five, I think.<|im_end|>"}
    ids = {f"{side}_ids": prompt.ids + ours.encode(texts[side]) for side in ("chosen", "rejected")}
    labels = {f"{side}_labels": [-100] * len(prompt) + ours.encode(texts[side]) for side in ("chosen", "rejected")}
    assert encode([record]).rows == [texts | ids | labels]
    for side, answer in (("chosen", GOOD), ("rejected", BAD)):
        assert encode([record], "--field", side).rows[0]["input_ids"] == ours.encode_chat(QUESTION + answer).ids


def test_pairs_of_strings_take_the_template_if_there_is_one(encode, tmp_path):
    explicit = {"prompt": "The sky is", "chosen": " blue.", "rejected": " green."}
    implicit = {"chosen": "The sky is blue.", "rejected": "The sky is green."}
    as_messages = {"prompt": chat("The sky is"), **{side: chat("", explicit[side])[1:] for side in implicit}}
    first, second, plain = encode([explicit, as_messages, implicit], name="mistral").rows
    assert (first, first["prompt"]) == (second, "[INST] The sky is [/INST]")
    assert (explicit.items() <= plain.items(), plain["chosen_ids"][0], plain["chosen_labels"][-1]) == (True, 1, 2)
    flags = "--chat", "-t", shared("mistral/tokenizer.json"), "--format", "jsonl"
    shutil.copy(flags[2], tmp_path / "bare.json")
    bare = call(
        "encode", write_jsonl(tmp_path / "b.jsonl", [explicit]), "--chat", "-t", tmp_path / "bare.json", *flags[3:]
    )
    assert jsonl_records(bare.out) == [plain]


def test_a_pair_beside_messages(encode):
    pair = {"prompt": "Hi", "chosen": QUESTION + GOOD, "rejected": QUESTION + BAD}
    record = pair | {"messages": QUESTION + GOOD}
    assert "--field chosen,rejected" in encode([record], status=1).err
    assert encode([record], "--field", "messages").err == ""
    assert encode([record], "--field", "chosen,rejected").rows == encode([pair]).rows


def test_pairs_are_never_cut_or_mixed(encode, monkeypatch):
    pair = {"prompt": QUESTION, "chosen": GOOD, "rejected": BAD}
    size = len(encode([pair]).rows[0]["rejected_ids"])
    assert len(encode([pair], "--max-length", size).rows) == 1
    assert encode([pair], "--max-length", size - 1, "--strict").rows == []
    assert "cannot be packed" in encode([pair], "--pack", 99, status=1).err
    for block_size in ("10", "100000"):
        monkeypatch.setenv("TOKCLI_BLOCK_SIZE", block_size)
        assert "line 2: preference pairs and single" in encode([pair, chat("a", "b")], status=1).err


def test_an_answer_that_the_template_leaves_open(tmp_path, trained):
    ours, source = tokcli.load(trained), shared("chat-templates/GLM-4.6.jinja").read_text()
    with pytest.warns(tokcli.TokcliWarning, match="stop token .* eos=True adds one"):
        ours.encode_chat(chat("a", "b"), chat_template=source, eos=False)
    assert answers(ours, ours.encode_chat(chat("a", "b"), chat_template=source)) == ["\nb</s>"]
    flags = "-t", trained, "--chat-template", shared("chat-templates/GLM-4.6.jinja"), "--format", "jsonl"
    [row] = jsonl_records(call("encode", "--text", json.dumps(chat("a", "b")), *flags).out)
    assert (row["input_ids"].count(ours.eos_id), row["labels"][-1]) == (1, ours.eos_id)


def test_special_tokens_can_be_allowed(model, encode, tmp_path):
    ours, records = model("qwen2.5")[0], [chat("<|box_start|>", "<|quad_start|>4<|quad_end|>")] * 3
    tokens = "<|box_start|>", "<|quad_start|>", "<|quad_end|>"
    for flags, expected in (((), [0, 0, 0]), (("<|quad_start|>", "<|quad_end|>"), [0, 1, 1]), (("all",), [1, 1, 1])):
        allowing = (f"--allow-special={flag}" for flag in flags)
        result = encode(records, *allowing, "--strict", "--summary", tmp_path / "s.json", name="qwen2.5")
        assert [[row["input_ids"].count(ours.token_to_id(token)) for token in tokens] for row in result.rows] == [
            expected
        ] * 3
        spelled = 3 * expected.count(0)
        notes = "".join(json.loads((tmp_path / "s.json").read_text())["notes"])
        assert (f"Kept as plain text {spelled} special tokens" in notes) if spelled else not notes
    assert "not a special token" in encode(records, "--allow-special", "<x>", status=2).err


def test_skipped_records_are_counted_by_cause(encode, tmp_path):
    path = write_jsonl(
        tmp_path / "b.jsonl", [chat("a", "b"), chat("a"), [{"content": "x"}], chat("b"), [{"content": "y"}]]
    )
    path.write_text(path.read_text() + '{"messages": [\n')
    said = [
        line.removeprefix("tokcli: warning: skipped ") for line in encode(path, "--errors", "skip").err.splitlines()
    ]
    assert said == [
        f"2 unusable conversations, first at {path}: line 3; a message has no role",
        f"1 unusable conversation, first at {path}: line 6; the record is not valid JSON",
        f"2 unusable conversations, first at {path}: line 2; "
        "there is nothing to learn from: the assistant says nothing",
    ]


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "mistral"])
def test_the_options_of_encode_chat(model, name):
    ours, oracle, _ = model(name)
    for start in ("The answer is", "The answer is "):
        continued = ours.encode_chat(chat("a", start), continue_final_message=True)
        assert continued.text == oracle.apply_chat_template(
            chat("a", start), continue_final_message=True, tokenize=False
        )
        assert continued.labels[-1] == continued.ids[-1] != ours.eos_id
    whole = ours.encode_chat(chat("a", "b c d e f"))
    cut = ours.encode_chat(chat("a", "b c d e f"), max_length=len(whole) - 3)
    assert (cut.ids, cut.labels, whole.text.startswith(cut.text), "f" in cut.text[-3:]) == (
        whole.ids[:-3],
        whole.labels[:-3],
        True,
        False,
    )
    with pytest.warns(tokcli.TokcliWarning, match="nothing to learn from in the conversation's first 2 tokens"):
        assert len(ours.encode_chat(chat("a", "b"), max_length=2)) == 2
    with pytest.warns(tokcli.TokcliWarning, match="never reads the variable 'add_generation_promt'"):
        ours.encode_chat(chat("a", "b"), add_generation_promt=True)


@pytest.mark.parametrize(
    ("template", "limit"),
    [
        ("{% set n = namespace(s='a') %}{% for i in range(40) %}{% set n.s = n.s ~ n.s %}{% endfor %}", "characters"),
        ("{% set n = namespace(s=[1]) %}{% for i in range(40) %}{% set n.s = n.s + n.s %}{% endfor %}", "items"),
        ("{% macro f(s) %}{{ f(s + s) }}{% endmacro %}{{ f('a') }}", "characters"),
        ("{% for i in range(99999) %}{% for j in range(99999) %}text{% endfor %}{% endfor %}", "characters"),
        ("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", "0.2 seconds"),
    ],
)
def test_a_template_has_limits(trained, template, limit):
    LIMITS.template_value = 100_000
    LIMITS.template_seconds = 0.2 if "seconds" in limit else 60
    with pytest.raises(tokcli.TokenizerError, match=limit):
        tokcli.load(trained).encode_chat(chat("a"), chat_template=template, with_labels=False)


def test_inspect_gives_lengths_and_the_labelled_share(model, encode, tmp_path):
    rows = encode([chat("a " * size, "b " * (size % 7) + "c") for size in range(100)]).rows
    lengths, labelled = (
        sorted(len(row["labels"]) for row in rows),
        sum(label >= 0 for row in rows for label in row["labels"]),
    )
    flags = model("smollm2")[2], "--corpus", tmp_path / "a.jsonl", "--chat"
    [found] = json.loads(call("inspect", *flags, "--json").out)["tokenizers"][0]["chats"]
    percentiles = {f"p{percent}": lengths[percent - 1] for percent in (50, 75, 90, 95, 99)}
    assert found["lengths"] == {"min": lengths[0], **percentiles, "max": lengths[-1]}
    assert (found["conversations"], found["labelled_share"]) == (100, labelled / sum(lengths))
    assert "99% fit in" in call("inspect", *flags, "--check", f"lengths.p99<={lengths[98]}").out
    call("inspect", *flags, "--check", f"lengths.max<{lengths[-1]}", status=1)


@pytest.mark.parametrize(
    ("record", "answer"),
    [
        ({"question": "2+2?", "answer": "Add them.\n#### 4"}, "Add them.\n#### 4"),
        ({"question": "2+2?", "answer": 4}, "4"),
        ({"query": "2+2?", "response": "Four.", "type": "sums"}, "Four."),
        ({"input": "2+2?", "output": "Four."}, "Four."),
        ({"question": "2+2?", "passage": "2+2", "answer": "Four."}, "Four."),
        ({"problem": "2+2?", "solution": "Add them, for 4.", "answer": "4"}, "Add them, for 4."),
    ],
)
def test_a_question_with_its_answer(record, answer, model, encode):
    assert encode([record], "--strict").rows == [row_of(model("smollm2")[0].encode_chat(chat("2+2?", answer)))]


@pytest.mark.parametrize("beside", [{"choices": ["3", "4"]}, {"passage": "Ann has 3, and Bo has 4."}])
def test_a_question_is_not_taught_without_what_it_asks_about(beside, encode):
    record = {"question": "Which is even?", "answer": 1} | beside
    assert f'"{next(iter(beside))}" would be lost' in encode([record], status=1).err


def test_a_pair_keeps_a_prompt_that_is_called_input(model, encode, tmp_path):
    sides = {"chosen": "Four.", "rejected": "Five."}
    assert encode([{"prompt": "2+2?"} | sides]).rows == encode([{"input": "2+2?"} | sides]).rows
    found = call("inspect", model("smollm2")[2], "--corpus", tmp_path / "a.jsonl", "--chat", "--json").out
    assert [json.loads(found)["tokenizers"][0]["chats"][0][name] for name in ("conversations", "rows")] == [1, 2]


def test_inspect_takes_the_flags_that_it_advises(model, tmp_path):
    path, name = write_jsonl(tmp_path / "a.jsonl", [{"messages": chat("a<|im_end|>", "b")}]), model("smollm2")[2]
    for given in (("--corpus", path), ("--text", path.read_text())):
        before = call("inspect", name, "--chat", *given)
        after = call("inspect", name, "--chat", *given, "--allow-special", "all")
        assert "--allow-special all" in before.err and after.err == "" and before.out != after.out
    (tmp_path / "tools.json").write_text(json.dumps([{"name": "ferry_times", "parameters": {}}]))
    flags = "--chat", "--text", "Hi", "--json", "--tools", tmp_path / "tools.json"
    assert (
        "ferry_times"
        in json.loads(call("inspect", model("qwen2.5")[2], *flags).out)["tokenizers"][0]["texts"][0]["text"]
    )
