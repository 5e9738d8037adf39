""".model files, with sentencepiece as the judge."""

import io
import random
import shutil
import unicodedata

import pytest
import sentencepiece
from hard_text import hard_strings
from support import CODE, PROSE, call, hf, hub_file, lines_of, shared, write_json

import tokcli

PLAIN = [*lines_of(PROSE), *lines_of(CODE), "  a  b ", "", " "]
HARD = [*PLAIN, "1xxx", "a</s>b", "Ａ\u0301", "ｶﾞ", "a\n\nb[SEP]猫 ▁", *hard_strings(1500)]


def published(name):
    if name == "mistral":
        return shared("mistral/tokenizer.model.v1")
    return hub_file(
        *{
            "t5": ("google-t5/t5-small", "spiece.model"),
            "xlmr": ("FacebookAI/xlm-roberta-base", "sentencepiece.bpe.model"),
        }[name]
    )


def judge(path):
    return sentencepiece.SentencePieceProcessor(model_file=str(path))


def trained_by_sentencepiece(path, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PLAIN),
        model_writer=model,
        vocab_size=800,
        hard_vocab_limit=False,
        minloglevel=2,
        **options,
    )
    path.write_bytes(model.getvalue())
    return path


@pytest.mark.parametrize("name", ["mistral", "t5", "xlmr"])
@pytest.mark.slow
def test_published_models(name):
    oracle, ours = judge(published(name)), tokcli.load(published(name))
    udhr = [path.read_text(encoding="utf-8") for path in sorted(shared("udhr").glob("*.txt"))]
    texts = [*HARD, *udhr, " ".join(udhr[:8])]  # the last one's score passes SentencePiece's reset
    assert len(udhr) == 29
    assert ours.encode_batch(texts) == oracle.encode(texts)
    assert (ours.vocab_size, ours.eos_id, ours.unk_id) == (len(oracle), oracle.eos_id(), oracle.unk_id())
    rows = oracle.encode(HARD)
    assert ours.decode_batch(rows) == oracle.decode(rows)


@pytest.mark.parametrize("model_type", ["unigram", "bpe"])
@pytest.mark.parametrize(
    "options",
    [
        {"user_defined_symbols": ["[SEP]", "\n\n", "ｶ", "猫"], "control_symbols": ["<mask>"]},
        {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False},
        {"add_dummy_prefix": False, "normalization_rule_name": "nmt_nfkc_cf", "split_by_whitespace": False},
        {"normalization_rule_name": "identity", "unk_id": 3, "pad_id": 0},
    ],
    ids=["symbols", "bytes", "no prefix", "identity"],
)
@pytest.mark.quick_cases(4)
def test_each_option(model_type, options, tmp_path, backend):
    path = trained_by_sentencepiece(tmp_path / "m", model_type=model_type, **options)
    texts = [*HARD[:400], PROSE.read_text() * 9]
    assert tokcli.load(path).encode_batch(texts) == judge(path).encode(texts)


def streamed(tokenizer, ids):
    stream = tokenizer.decode_stream()
    return "".join(map(stream.step, ids)) + stream.finish()


@pytest.mark.parametrize("name", ["", "tokenizer.json", "tokenizer.model.v1"])
def test_broken_bytes_spare_their_neighbours(name, backend):
    oracle, ours, rng = judge(published("mistral")), tokcli.load(shared("mistral") / name), random.Random(0)
    rows = [[6895, 13, 243, 162, 143, 185, 243, 162, 143]]
    assert ours.decode(rows[0]) == "Hot\n🌶\ufffd\ufffd\ufffd"
    rows += [[6895, *rng.choices([13, 243, 162, 143, 185, 198, 172, 240, 227, 264], k=12)] for _ in range(400)]
    assert ours.decode_batch(rows) == [streamed(ours, row) for row in rows] == oracle.decode(rows)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"unk_surface": "", "add_dummy_prefix": False},
        {"unk_surface": "[▁?]", "byte_fallback": True, "remove_extra_whitespaces": False, "model_type": "bpe"},
        {"denormalization_rule_tsv": "rules.tsv", "byte_fallback": True},
    ],
    ids=["usual", "no surface", "own surface", "denormalizer"],
)
def test_decoding_gives_the_librarys_text(options, tmp_path, backend, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rules = {"t": "T", "th": "þ", "the b": "猫", "e e": "", "\u2047": "?"}
    spelled = ("\t".join(" ".join(f"{ord(char):X}" for char in side) for side in rule) for rule in rules.items())
    (tmp_path / "rules.tsv").write_text("\n".join(spelled))
    oracle, ours = judge(path := trained_by_sentencepiece(tmp_path / "m.model", **options)), tokcli.load(path)
    rows = [*oracle.encode([*PLAIN, "猫", "the boat 猫 at the end th", "a猫b"]), [0], [0, *oracle.encode("a")]]
    expected = oracle.decode(rows)
    assert ours.decode_batch(rows) == [streamed(ours, row) for row in rows] == expected
    (tmp_path / "ids").write_text("".join(" ".join(map(str, row)) + "\n" for row in rows))
    assert call("decode", "ids", "-t", path, "--strict").out == "".join(f"{text}\n" for text in expected)
    call("convert", path, tmp_path / "again.model")
    assert judge(tmp_path / "again.model").decode(rows) == expected


@pytest.mark.parametrize("options", [{"model_type": "char"}, {"treat_whitespace_as_suffix": True}])
def test_what_cannot_be_run_is_named(options, tmp_path):
    with pytest.raises(tokcli.TokenizerError, match="cannot run"):
        tokcli.load(trained_by_sentencepiece(tmp_path / "m.model", **options))


@pytest.mark.parametrize("size", [3, 5000, -20])
def test_a_cut_file(size, tmp_path):
    (tmp_path / "a.model").write_bytes(published("mistral").read_bytes()[:size])
    assert "download it again" in call("encode", "-t", tmp_path / "a.model", "--text", "a", status=1).err


@pytest.mark.parametrize("name", ["mistral", "t5"])
@pytest.mark.slow
def test_to_hf_and_back(name, tmp_path):
    warnings = call("convert", published(name), tmp_path / "t.json", "--verify", PROSE).err
    assert "special tokens that the text spells" in warnings
    assert ("combining characters" in warnings, "ties between splits" in warnings) == (name == "t5",) * 2
    assert [row.ids for row in hf(tmp_path / "t.json").encode_batch(PLAIN)] == judge(published(name)).encode(PLAIN)
    call("convert", tmp_path / "t.json", tmp_path / "back.model")
    assert judge(tmp_path / "back.model").encode(HARD) == judge(published(name)).encode(HARD)


@pytest.mark.parametrize("name", ["mistral", "t5"])
@pytest.mark.slow
def test_published_json_to_model(name, tmp_path):
    source = shared("mistral/tokenizer.json") if name == "mistral" else hub_file("google-t5/t5-small")
    assert "no place for the post-processor" in call("convert", source, tmp_path / "a.model").err
    assert judge(tmp_path / "a.model").encode(PLAIN) == judge(published(name)).encode(PLAIN)


@pytest.mark.parametrize("flags", [["--preset", "llama"], ["--preset", "t5"], ["--preset", "llama", "--lowercase"]])
def test_our_presets(flags, tmp_path):
    call("train", PROSE, CODE, *flags, "--vocab-size", 1000, "-o", tmp_path / "t.json")
    call("convert", tmp_path / "t.json", tmp_path / "t.model", "--verify", PROSE)
    texts = [*PLAIN, *(unicodedata.normalize("NFD", text) for text in PLAIN[:12]), "Ａ\u0301 ﬁ\u3000ｶﾞ\x85x\x01"]
    oracle, ours = judge(tmp_path / "t.model"), tokcli.load(tmp_path / "t.json")
    assert oracle.encode(texts) == ours.encode_batch(texts, add_special_tokens=False)
    assert oracle.encode(HARD) == tokcli.load(tmp_path / "t.model").encode_batch(HARD)
    assert (oracle.eos_id(), oracle.pad_id()) == (ours.eos_id, ours.pad_id)


@pytest.mark.parametrize("model_type", ["unigram", "bpe"])
def test_user_symbols_bring_no_prefix_in_hf(model_type, tmp_path):
    options = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "byte_fallback": True}
    path = trained_by_sentencepiece(
        tmp_path / "m", model_type=model_type, user_defined_symbols=["er", "▁▁", "a|.", "\n"], **options
    )
    texts = [*PLAIN, "ferry a|.  b\nc"]
    call("convert", path, tmp_path / "t.json", "--verify", PROSE)
    assert [row.ids for row in hf(tmp_path / "t.json").encode_batch(texts)] == judge(path).encode(texts)
    call("convert", tmp_path / "t.json", tmp_path / "back.model")
    assert judge(tmp_path / "back.model").encode(texts) == judge(path).encode(texts)


def test_only_special_tokens_are_excused(tmp_path):
    assert (
        "the text 'a b'"
        in call("convert", published("mistral"), tmp_path / "a.model", "--add-token", "a b", status=1).err
    )


def test_llamacpp_cannot_merge_spaces_without_a_prefix(tmp_path):
    path = trained_by_sentencepiece(tmp_path / "m", add_dummy_prefix=False)
    assert "the text " in call("convert", path, tmp_path / "a.gguf", status=1).err


def test_a_real_difference_is_not_taken_for_the_librarys(tmp_path):
    pieces = [["<unk>", 0], ["▁", -1], ["1", -2], ["2", -2], ["12", -2.5]]
    stages = [{"type": "Metaspace"}, {"type": "Digits", "individual_digits": True}]
    document = {
        "model": {"type": "Unigram", "unk_id": 0, "vocab": pieces},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": stages},
    }
    assert "the text " in call("convert", write_json(tmp_path / "t.json", document), tmp_path / "t.model", status=1).err


def test_a_model_directory_runs_as_in_transformers(tmp_path):
    shutil.copy(published("mistral"), tmp_path / "tokenizer.model")
    shutil.copy(shared("mistral/tokenizer_config.json"), tmp_path)
    assert tokcli.load(tmp_path).encode_batch(HARD) == [
        row.ids for row in hf(shared("mistral/tokenizer.json")).encode_batch(HARD)
    ]
    write_json(tmp_path / "tokenizer_config.json", {"tokenizer_class": "XLMRobertaTokenizer"})
    with pytest.raises(tokcli.TokenizerError, match="other ids"):
        tokcli.load(tmp_path)
