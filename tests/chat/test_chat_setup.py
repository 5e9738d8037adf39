"""`inspect` on a model's chat set-up, and on two revisions of it."""

import json

import pytest
from conversations import chat
from published import with_markers
from support import call, optional_module, read_json, write_json

import tokcli

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
FIGURES = ("parses", "markers_are_tokens", "writes_eos", "pad_is_not_eos", "one_bos", "keeps_history")


@pytest.fixture
def revision(trained, tmp_path):
    def make(name, normalizer=None, post_processor=None, **config):
        with_markers(trained, directory := tmp_path / name, CHATML + "<think></think>")
        usual = {"chat_template": CHATML, "eos_token": "<|im_end|>", "bos_token": "<|bos|>", "pad_token": "<|eos|>"}
        write_json(directory / "tokenizer_config.json", usual | config)
        document = read_json(directory / "tokenizer.json")
        if post_processor:
            bos = next(token["id"] for token in document["added_tokens"] if token["content"] == "<|bos|>")
            single = [{"SpecialToken": {"id": "<|bos|>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
            tokens = {"<|bos|>": {"id": "<|bos|>", "ids": [bos], "tokens": ["<|bos|>"]}}
            post_processor = {"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": tokens}
        write_json(
            directory / "tokenizer.json", document | {"normalizer": normalizer, "post_processor": post_processor}
        )
        return directory

    return make


@pytest.mark.parametrize(
    ("figure", "change"),
    [
        (None, {}),
        ("parses", {"chat_template": CHATML + "{% if %}"}),
        ("markers_are_tokens", {"chat_template": CHATML.replace("im_start", "im_begin")}),
        ("writes_eos", {"eos_token": "</s>"}),
        ("pad_is_not_eos", {"pad_token": "<|im_end|>"}),
        ("one_bos", {"chat_template": "{{ bos_token }}" + CHATML, "post_processor": True}),
        (
            "keeps_history",
            {
                "chat_template": CHATML.replace(
                    "{{ m.content }}", "{{ m.content if loop.last else m.content | trim ~ ' ' }}"
                )
            },
        ),
    ],
)
def test_each_fault_fails_its_own_check(figure, change, revision):
    directory = revision("a", **change)
    found = tokcli.inspect(directory)["tokenizers"][0]["chat"]
    assert [name for name in FIGURES if found[name] is False] == [figure] * bool(figure)
    shown = call("inspect", directory, "--check", f"chat.{figure or 'parses'}", status=int(bool(figure))).out
    assert "Chat" in shown and all(why.split()[0] in shown for why in found["findings"].values())


@pytest.mark.parametrize(
    ("change", "can_replace", "difference"),
    [
        ({}, True, None),
        ({"chat_template": CHATML.replace("<|im_end|>", "")}, False, "<|im_end|>"),
        ({"chat_template": "{% if %}"}, False, "line 1 of the chat template"),
        ({"eos_token": "<|eos|>"}, False, "its EOS is <|eos|>"),
        ({"pad_token": "<|im_end|>"}, False, "PAD is EOS"),
        ({"normalizer": {"type": "Lowercase"}}, False, "it reads 'Hello,' as 'hello,'"),
        ({"chat_template": "Be kind.\n" + CHATML}, True, "Be kind."),
        ({"chat_template": CHATML.partition("{{ '<|im_start|>")[0]}, False, "its generation prompt is"),
        ({"pad_token": "</s>"}, True, "its PAD is </s>"),
    ],
)
def test_two_revisions(change, can_replace, difference, revision):
    old, new = revision("old"), revision("new", **change)
    [found] = tokcli.inspect([old, new])["comparisons"]
    assert (found["can_replace"], found["same_behaviour"]) == (can_replace, difference is None)
    assert difference is None or difference in found["difference"]
    call("inspect", old, new, "--check", "same_behaviour", status=int(bool(difference)))


def test_inspect_shows_the_rows_that_encode_gives(model):
    ours, _, directory = model("qwen3")
    for flags, options in (
        ((), {}),
        (("--turns", "last", "--chat-var", "enable_thinking=true"), {"turns": "last", "enable_thinking": True}),
    ):
        report = json.loads(call("inspect", directory, "--text", json.dumps(chat(*"abcd")), "--json", *flags).out)
        assert [text["labels"] for text in report["tokenizers"][0]["texts"]] == [
            row.labels for row in ours.encode_chat_rows(chat(*"abcd"), **options)
        ]


def test_pad_may_be_the_eos_where_answers_end_in_another_token(revision):
    call("inspect", revision("a", eos_token="<|eos|>"), "--check", "chat.pad_is_not_eos")


def test_chatml_is_saved_with_its_markers(trained, tmp_path):
    call("convert", trained, f"{tmp_path}/", "--special", "<|im_start|>", "--eos-token", "<|im_end|>")
    theirs = optional_module("transformers").AutoTokenizer.from_pretrained(tmp_path)
    messages = [{"role": "user", "content": "Hi"}]
    ours = tokcli.load(tmp_path).encode_chat(messages, add_generation_prompt=True)
    assert theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"] == ours.ids
