"""What a new model's tokenizer needs: digit groups, whole characters, the place of special tokens, and placeholders."""

import codecs
import random

import pytest
import transformers
from hard_text import hard_strings
from support import CODE, GPT2, PROSE, call, hf, hub_file, lines_of, read_json, refusal, shared, using_backend

import tokcli

RNG = random.Random(0)
NUMBERS = [f"pay {RNG.choice(['1234567', '1000', '25'])} now\n" for _ in range(200)]
RUSSIAN = [" ".join("".join(RNG.choices("оеаинтсж", k=3)) for _ in range(9)) + "\n" for _ in range(200)]
CHINESE = ["".join(RNG.choices("的一是不了人我在有他们", k=20)) + "\n" for _ in range(200)]
LINES = [line + "\n" for line in lines_of(PROSE) + lines_of(CODE)] * 2
TEXTS = LINES[:66] + NUMBERS[:9] + CHINESE[:3] + hard_strings(100)
GROUPS = {"1": "1 2 3 4 5 6 7", "2": "12 34 56 7", "3": "123 456 7", "3r": "1 234 567"}


def trained(texts, directory, **options):
    """Train on both backends, and check the result against tokenizers and transformers."""

    def train():
        trainer = tokcli.Trainer(**options)
        trainer.add_texts(texts)
        return trainer.train()

    (ours := train()).save(f"{directory}/")
    if options.get("model") != "unigram" and "extend" not in options:
        with using_backend("python"):
            assert train().vocab == ours.vocab
    ids = ours.encode_batch(TEXTS)
    assert ids == [encoding.ids for encoding in hf(directory / "tokenizer.json").encode_batch(TEXTS)]
    assert ids == transformers.AutoTokenizer.from_pretrained(directory)(TEXTS)["input_ids"]
    return ours


@pytest.mark.parametrize("digits", GROUPS)
@pytest.mark.parametrize("preset", [None, "gpt2", "qwen2", "llama", "bert"])
def test_digits(digits, preset, tmp_path):
    ours = trained(NUMBERS + LINES, tmp_path, vocab_size=800, preset=preset, digits=digits)
    tokens = [ours.id_to_token(id_) for id_ in ours.encode("pay 1234567")]
    assert [token for token in tokens if token.isdigit()] == GROUPS[digits].split()


def test_whole_characters(tmp_path):
    def straddling(tokenizer):
        texts = [tokenizer.decode_bytes([id_]) for id_ in range(261, tokenizer.vocab_size)]
        return [
            t
            for t in texts
            if codecs.utf_8_decode(t, "replace", False) not in (("", 0), (t.decode(errors="ignore"), len(t)))
        ]

    corpus = CHINESE + RUSSIAN
    assert straddling(trained(corpus, tmp_path / "plain", vocab_size=400))
    assert not straddling(whole := trained(corpus, tmp_path / "whole", vocab_size=400, whole_characters=True))
    assert len(whole.encode("的")) == 1


@pytest.mark.parametrize(
    "recipe", [{}, {"preset": "roberta"}, {"preset": "llama"}, {"preset": "bert"}, {"model": "unigram"}], ids=str
)
def test_specials_last_reserve_and_claim(recipe, tmp_path):
    options = {"vocab_size": 900, "special_tokens": ["<|user|>"], **recipe}
    plain = trained(LINES, tmp_path / "plain", **options | {"vocab_size": 897})
    ours = trained(LINES, tmp_path / "last", **options, specials_last=True, reserve=3)
    last = ["<|user|>", "<|reserved_0|>", "<|reserved_1|>", "<|reserved_2|>"]
    assert [ours.id_to_token(id_) for id_ in range(896, 900)] == last
    assert ours.vocab_size == 900
    assert ours.pad_id > 880
    for text in TEXTS[:70]:
        assert list(map(ours.id_to_token, ours.encode(text))) == list(map(plain.id_to_token, plain.encode(text)))

    call(
        "convert",
        tmp_path / "last",
        f"{tmp_path}/claimed/",
        "--claim",
        "<|tool|>",
        "--claim",
        "<|end|>",
        "--eos-token",
        "<|end|>",
    )
    claimed, auto = tokcli.load(tmp_path / "claimed"), transformers.AutoTokenizer.from_pretrained(tmp_path / "claimed")
    assert (claimed.vocab_size, len(auto), claimed.eos_id, auto.eos_token_id) == (900, 900, 898, 898)
    assert 897 in claimed.encode("a<|tool|>b")
    assert (
        claimed.encode_batch([*TEXTS, "a<|tool|>b<|reserved_0|>"])
        == auto([*TEXTS, "a<|tool|>b<|reserved_0|>"])["input_ids"]
    )
    again = ("convert", tmp_path / "claimed", tmp_path / "again.json", "--claim")
    assert "has the id 897 already" in refusal(*again, "<|tool|>", status=2)
    assert "no free placeholder" in refusal(*again, "<|a|>", "--claim", "<|b|>", status=2)


def test_claiming_a_published_placeholder(tmp_path):
    call("convert", hub_file("google-bert/bert-base-uncased"), f"{tmp_path}/", "--claim", "[ENT]")
    auto = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert auto("a [ENT]")["input_ids"] == tokcli.load(tmp_path).encode("a [ENT]") == [101, 1037, 1, 102]
    assert len(auto) == 30522


def test_a_preset_with_chatmls_markers_saves_that_template_and_its_stops(tmp_path):
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    for _ in range(2):  # The second run finds the files of the first.
        call("train", PROSE, "--preset", "qwen2", "--vocab-size", 300, "-o", f"{tmp_path}/model/", "--strict")
    call("convert", tmp_path / "model", f"{tmp_path}/copy/", "--strict")
    for directory in (tmp_path / "model", tmp_path / "copy"):
        auto, ours = transformers.AutoTokenizer.from_pretrained(directory), tokcli.load(directory)
        assert ours.encode_chat(messages).ids == auto.apply_chat_template(messages, return_dict=False)
        stops = transformers.GenerationConfig.from_pretrained(directory).eos_token_id
        assert auto.convert_ids_to_tokens(stops) == ["<|im_end|>", "<|endoftext|>"]
    (own := tmp_path / "copy/generation_config.json").write_text('{"eos_token_id": 2, "temperature": 0.5}')
    call("convert", tmp_path / "model", f"{tmp_path}/copy/")
    assert "temperature" in own.read_text()


def test_a_templates_markers_become_tokens(tmp_path):
    template = shared("chat-templates/Qwen-Qwen3-0.6B.jinja")
    call("train", PROSE, "--preset", "qwen2", "--vocab-size", 300, "--chat-template", template, "-o", f"{tmp_path}/a/")
    auto, tags = (
        transformers.AutoTokenizer.from_pretrained(tmp_path / "a"),
        "<think></think><tool_call></tool_response>",
    )
    assert (len(auto), len(auto.encode(tags)), auto.decode(auto.encode(tags), skip_special_tokens=True)) == (
        300,
        4,
        tags,
    )
    call("inspect", tmp_path / "a", "--check", "chat.markers_are_tokens", "--check", "chat.writes_eos")
    command = "convert", shared("mistral"), f"{tmp_path}/b/", "--chat-template", template
    remedy = call(*command, status=2).err.partition("add its markers with ")[2].partition(". --allow-lossy")[0]
    call(*command, *remedy.split())
    assert len(tokcli.load(tmp_path / "b").encode("<|im_end|>", add_special_tokens=False)) == 1


def test_chat_template(tmp_path):
    (template := tmp_path / "chat.jinja").write_text("{% for m in messages %}<|turn|>{{ m.content }}{% endfor %}")
    command = ("train", PROSE, "--vocab-size", 300, "--chat-template", template, "-o")
    assert "warning" not in call(*command, f"{tmp_path}/model/", "--special", "<|turn|>").err
    auto = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    assert auto.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False) == "<|turn|>hi"
    call(*command, f"{tmp_path}/plain/", "--strict")
    assert (tmp_path / "plain/tokenizer.json").read_bytes() == (tmp_path / "model/tokenizer.json").read_bytes()
    assert "no place for a chat template" in refusal(*command, tmp_path / "bare.json", status=2)


@pytest.mark.parametrize("base", [GPT2, "google-bert/bert-base-cased", "google-t5/t5-small"])
def test_a_script_leaves_other_languages_alone(base):
    old, others = tokcli.load(hub_file(base)), LINES + CHINESE + ["ελληνικά հայերեն"]
    others = [line for line in others if not any("а" <= char <= "я" for char in line.lower())]
    extended = []
    for script in ((), "Cyrillic"):
        trainer = tokcli.Trainer(extend=old, add=300, script=script)
        trainer.add_texts(RUSSIAN + others * 3)
        extended.append(trainer.train())
    assert extended[0].encode_batch(others) != old.encode_batch(others) == extended[1].encode_batch(others)
    assert extended[1].count("".join(RUSSIAN)) < 0.8 * old.count("".join(RUSSIAN))


def test_the_summary_tells_of_ascii_tokens_and_of_roles_that_moved(tmp_path):
    extend = (
        "train",
        PROSE,
        CODE,
        "--extend",
        hub_file(GPT2),
        "--add",
        30,
        "--reserve",
        2,
        "-o",
        tmp_path / "more.json",
    )
    result = call(*extend, "--summary", tmp_path / "summary")
    more = tokcli.load(tmp_path / "more.json")
    count = sum(more.decode_bytes([id_]).isascii() for id_ in range(50257, 50285))
    assert 0 < count == read_json(tmp_path / "summary")["new_ascii_tokens"] < 28
    assert f"include {count} in plain ASCII" in result.err
    assert len(read_json(tmp_path / "more.id_map.json")["new_to_old"]) == 30
    result = call("train", PROSE, "--prune", hub_file(GPT2), "--vocab-size", 1000, "-o", f"{tmp_path}/less/")
    assert "EOS from 50256 to 999" in result.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--digits 3 --split-digits", "together with --digits"),
        ("--digits 3 --pattern \\p{L}+|.", "cannot undo"),
        ("--whole-characters --preset llama", "whole ones"),
        ("--script Han", "only with --extend"),
        ("--reserve 900 --vocab-size 1000", "has room for 739"),
    ],
)
def test_refusals(flags, message, tmp_path):
    assert message in refusal("train", PROSE, *flags.split(), status=2, cwd=tmp_path)


def test_an_unknown_script_is_refused(gpt2):
    with pytest.raises(tokcli.UsageError, match="such as Cyrillic"):
        tokcli.Trainer(extend=gpt2, add=5, script="Russian")
