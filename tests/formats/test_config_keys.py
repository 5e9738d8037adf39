"""The keys of tokenizer_config.json that change ids or a chat, against transformers."""

import jinja2
import pytest
import transformers
from model_directories import HARD, case, differing, from_hub, lay_out, mistral
from support import GPT2, PROSE, call, hf, read_json, shared
from transformers_probe import CHAT

import tokcli
from tokcli.api.tokenizer import Tokenizer
from tokcli.formats.fingerprint import fingerprint
from tokcli.formats.loading import load_pipeline, target_side
from tokcli.rows.chat.template import compile_template

TEXTS = HARD[:400]


def assert_like_transformers(directory, texts=TEXTS):
    oracle = transformers.AutoTokenizer.from_pretrained(directory)
    assert differing(texts, tokcli.load(directory).encode_batch(texts), oracle(texts)["input_ids"]) == []


def test_llamas_prefix(tmp_path):
    ours = tokcli.load(mistral(tmp_path, legacy=False))
    assert ours.encode_batch(["</s>Hello", " Hello"]) == [[1, 2, 16230], [1, 22557]]
    # transformers 5 orders merges by id, which puts Mistral's runs of spaces first, where SentencePiece has them last.
    texts = [text for text in TEXTS if "  " not in text.replace("▁", " ")]
    assert_like_transformers(tmp_path, texts)
    ours = tokcli.load(mistral(tmp_path, legacy=False, add_prefix_space=False, add_eos_token=True))
    assert ours.encode("Hello") == [1, 16230, 2]
    assert ours.decode(ours.encode(" Hello"), skip_special_tokens=True) == " Hello"
    assert_like_transformers(tmp_path, texts)


@pytest.mark.parametrize("has_prefix", [False, True])
@pytest.mark.slow
def test_llamas_prefix_wins_over_a_tokenizer_json(has_prefix, tmp_path):
    mistral(tmp_path, legacy=False, add_prefix_space=has_prefix)
    assert_like_transformers(lay_out(tmp_path, {"tokenizer.json": shared("mistral/tokenizer.json")}))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("albert", {"do_lower_case": False, "keep_accents": True, "add_prefix_space": False}),
        ("deberta", {"do_lower_case": True, "split_by_punct": True, "add_prefix_space": False}),
        ("gemma", {"add_bos_token": False, "add_eos_token": True}),
        ("t5", {"extra_ids": 3}),
        ("byt5", {"extra_ids": 3, "eos_token": "<end>"}),
        ("gpt2", {"add_eos_token": True, "split_special_tokens": True}),
        ("roberta", {"add_prefix_space": True, "cls_token": "<mask>"}),
        ("mpnet", {"do_lower_case": False, "strip_accents": True}),
    ],
)
@pytest.mark.slow
def test_switches_of_classes(name, settings, tmp_path):
    assert_like_transformers(case(name, tmp_path, **settings), [*TEXTS, "<extra_id_0> <extra_id_3>"])


@pytest.mark.parametrize(
    ("repository", "config"),
    [
        (GPT2, {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}),
        (GPT2, {"split_special_tokens": True}),
        (GPT2, {"added_tokens_decoder": {"50256": {"content": "<|endoftext|>", "rstrip": True, "special": True}}}),
        (GPT2, {"eot_token": "<|im_start|>", "extra_special_tokens": {"image_token": "<mask>"}}),
        ("google-bert/bert-base-uncased", {"tokenizer_class": "BertTokenizerFast", "do_lower_case": False}),
    ],
)
@pytest.mark.quick_cases(1)
def test_the_config_wins_over_a_tokenizer_json(repository, config, tmp_path):
    lay_out(tmp_path, from_hub(repository, "tokenizer.json"), config)
    assert_like_transformers(tmp_path, [*TEXTS, "a <|endoftext|>  b"])
    alone = [row.ids for row in hf(tmp_path / "tokenizer.json").encode_batch(TEXTS)]
    assert tokcli.load(tmp_path / "tokenizer.json").encode_batch(TEXTS) == alone


def test_flags_of_added_tokens_apply_to_sentencepiece(tmp_path):
    added = read_json(shared("mistral/tokenizer_config.json"))["added_tokens_decoder"]
    added["2"]["rstrip"] = True
    ours = tokcli.load(mistral(tmp_path, legacy=False, added_tokens_decoder=added))
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path)("</s> \n Hello")["input_ids"]
    assert ours.encode("</s> \n Hello") == expected == [1, 2, 16230]


def test_every_place_of_a_chat_template(trained, tmp_path):
    def chat(**options):
        return tokcli.load(tmp_path).encode_chat(CHAT, with_labels=False, **options).text

    def expected(**options):
        return transformers.AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(CHAT, tokenize=False, **options)

    body = "{% for m in messages %}{{ m.content }}{{ eot_token }}{% endfor %}{{ image_token }}{{ marker }}"
    named = {"image_token": "<image>", "marker": "<marker>"}
    config = {"eot_token": {"__type": "AddedToken", "content": "<eot>"}, "extra_special_tokens": named}
    lay_out(tmp_path, {"tokenizer.json": trained, "chat_template.json": {"chat_template": f"json {body}"}}, config)
    assert chat() == "json Hello there<eot>Good day.<eot><image><marker>"
    lay_out(tmp_path, {}, config | {"chat_template": f"config {body}"})
    assert chat() == expected()
    files = {"chat_template.jinja": f"file\r\n{body}", "additional_chat_templates/tool_use.jinja": f"tools {body}"}
    lay_out(tmp_path, {name: text.encode() for name, text in files.items()})
    tools = [{"type": "function", "function": {"name": "f"}}]
    with pytest.warns(tokcli.TokcliWarning, match="leaves out the tools"):
        with_tools = chat(tools=tools)
    assert (chat(), with_tools) == (expected(), expected(tools=tools))
    assert with_tools.startswith("tools ")


def test_a_processors_template_is_used(tmp_path):
    with pytest.warns(tokcli.TokcliWarning, match="leaves out 1 message with the role 'user'"):
        text = tokcli.load(case("qwen2", tmp_path)).encode_chat(CHAT[:1], add_generation_prompt=True).text
    assert text == "<|im_start|>system\n<|im_end|>\n<|im_start|>user\n<|im_end|>\n<|im_start|>assistant\n"


def test_a_dictionary_remembers_its_language(tmp_path):
    (corpus := tmp_path / "fr.txt").write_text("l'été\nqu'il\n", encoding="utf-8")
    xlm, dictionary = f"{tmp_path}/xlm/", tmp_path / "fr.json"
    call("train", corpus, PROSE, "--preset", "xlm", "--vocab-size", 900, "-o", xlm)
    call("train", corpus, "--dictionary-for", xlm, "--lang", "fr", "-o", dictionary)
    expected = tokcli.load(xlm, lang="fr").with_dictionary(dictionary).encode("l'été")
    assert 1 not in expected
    assert tokcli.load(xlm).with_dictionary(dictionary).encode("l'été") == expected
    english = load_pipeline(xlm, lang="en")
    assert Tokenizer(target_side(english, None)).with_dictionary(dictionary).encode("l'été") == expected
    assert Tokenizer(target_side(english, "fr")).encode("l'été") == tokcli.load(xlm, lang="fr").encode("l'été")
    with pytest.raises(tokcli.TokenizerError, match='was made with lang="fr"'):
        Tokenizer(english).with_dictionary(dictionary)
    assert hf(dictionary).encode("<s>").ids == [2]


@pytest.mark.parametrize(
    ("model", "generation", "expected"), [(2, 1, 2), (0, 1, 0), (None, 1, 1), (None, [1, 2], None), (None, None, None)]
)
def test_the_decoders_first_id_comes_from_the_models_configs(model, generation, expected, trained, tmp_path):
    ids = {"config.json": model, "generation_config.json": generation}
    lay_out(tmp_path, {"tokenizer.json": trained} | {name: {"decoder_start_token_id": ids[name]} for name in ids})
    for name in (tmp_path, tmp_path / "tokenizer.json"):
        pipeline = load_pipeline(str(name))
        assert pipeline.definition.decoder_start_id == expected
        assert fingerprint(pipeline) == fingerprint(load_pipeline(str(trained)))


def test_barts_decoder_starts_where_transformers_starts_it():
    expected = transformers.AutoConfig.from_pretrained("facebook/bart-large-cnn").decoder_start_token_id
    assert load_pipeline("facebook/bart-large-cnn").definition.decoder_start_id == expected == 2


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{% set ns = namespace(_n=1) %}", None),
        ("{% set ns = namespace({'__html__': 1}) %}", None),
        ("{% set ns = namespace() %}{% set ns._n = 1 %}", None),
        ("{% set a = {} %}{{ dict.update(a, b=1) }}", None),
        ("{{ dict.keys({}) }}", None),
        ("{% set ns = namespace(self=1) %}{% set ns.n = 2 %}{{ ns.self + ns.n }}", "3"),
        ("{{ dict([('a', 1)], b=2) }} {{ dict.fromkeys('a') }}", "{'a': 1, 'b': 2} {'a': None}"),
    ],
)
def test_a_template_has_the_dict_and_namespace_of_transformers(template, expected, trained):
    oracle = transformers.PreTrainedTokenizerFast(tokenizer_file=str(trained), chat_template=template)
    if expected:
        assert compile_template(template).run({}) == oracle.apply_chat_template(CHAT, tokenize=False) == expected
        return
    with pytest.raises(jinja2.TemplateError) as theirs:
        oracle.apply_chat_template(CHAT, tokenize=False)
    with pytest.raises(theirs.type):
        compile_template(template).run({})
